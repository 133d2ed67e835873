//! This node's metrics of the last 24 hours, for the console's charts. They are kept in memory only;
//! scrape `/metrics` to persist them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hookonce_core::delivery::DeliveryState;
use hookonce_core::rules::EventOutcome;
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::Engine;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);
const SAMPLES_MAX: usize = 24 * 360;

/// Counts since the last sample, over all sources.
#[derive(Default)]
pub(crate) struct SampleCounters {
    events: [AtomicU64; EventOutcome::ALL.len()],
    rejected_count: AtomicU64,
    response_count: AtomicU64,
    latency_total_micros: AtomicU64,
    latency_max_micros: AtomicU64,
}

#[derive(Default)]
pub(crate) struct SampleHistory(Mutex<VecDeque<Sample>>);

/// The metrics of one time interval.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    /// The start of the interval.
    pub start_ms: i64,
    events: [u64; EventOutcome::ALL.len()],
    pub rejected_count: u64,
    /// The number of acknowledged requests. The next two fields are their total and maximum latency.
    pub response_count: u64,
    pub latency_total_micros: u64,
    pub latency_max_micros: u64,
    /// The highest observed number of pending deliveries.
    pub pending_count_max: i64,
}

impl SampleCounters {
    pub fn count_events(&self, outcome: EventOutcome, event_count: u64) {
        self.events[outcome as usize].fetch_add(event_count, Relaxed);
    }

    pub fn record_rejection(&self) {
        self.rejected_count.fetch_add(1, Relaxed);
    }

    pub fn record_acknowledgement(&self, latency: Duration) {
        self.response_count.fetch_add(1, Relaxed);
        self.latency_total_micros.fetch_add(latency.as_micros() as u64, Relaxed);
        self.latency_max_micros.fetch_max(latency.as_micros() as u64, Relaxed);
    }

    fn take_sample(&self, start_ms: i64, pending_count: i64) -> Sample {
        let take = |total: &AtomicU64| total.swap(0, Relaxed);
        Sample {
            start_ms,
            events: self.events.each_ref().map(take),
            rejected_count: take(&self.rejected_count),
            response_count: take(&self.response_count),
            latency_total_micros: take(&self.latency_total_micros),
            latency_max_micros: take(&self.latency_max_micros),
            pending_count_max: pending_count,
        }
    }
}

impl Sample {
    pub fn get_event_count(&self, outcome: EventOutcome) -> u64 {
        self.events[outcome as usize]
    }

    fn merge_sample(&mut self, other: &Sample) {
        self.events.iter_mut().zip(other.events).for_each(|(sum, count)| *sum += count);
        self.rejected_count += other.rejected_count;
        self.response_count += other.response_count;
        self.latency_total_micros += other.latency_total_micros;
        self.latency_max_micros = self.latency_max_micros.max(other.latency_max_micros);
        self.pending_count_max = self.pending_count_max.max(other.pending_count_max);
    }
}

impl Engine {
    /// The last `count` intervals of length `step`, oldest first. The last one is incomplete.
    pub async fn get_history(&self, count: usize, step: Duration) -> Vec<Sample> {
        let step_ms = step.max(SAMPLE_INTERVAL).as_millis() as i64;
        let first_index = self.record_sample().await / step_ms + 1 - count as i64;
        let bucket = |index| Sample { start_ms: index * step_ms, ..Sample::default() };
        let mut buckets: Vec<_> = (first_index..).take(count).map(bucket).collect();
        for sample in self.history.0.lock().iter() {
            if let Some(bucket) =
                buckets.get_mut((sample.start_ms / step_ms - first_index) as usize)
            {
                bucket.merge_sample(sample);
            }
        }
        buckets
    }

    pub(crate) async fn run_sampling_loop(self: Arc<Self>) {
        loop {
            // Sample in the middle of each interval, so that a late timer leaves no interval without a
            // sample.
            let interval_ms = SAMPLE_INTERVAL.as_millis() as i64;
            let wait_ms =
                interval_ms - (self.record_sample().await + interval_ms / 2) % interval_ms;
            tokio::time::sleep(Duration::from_millis(wait_ms as u64)).await;
        }
    }

    /// Returns the current time in Unix milliseconds.
    async fn record_sample(&self) -> i64 {
        let counters = self.store.get_counters().await.unwrap_or_default();
        let settings = self.settings();
        let pending = |name: &String| counters.get_delivery_count(name, DeliveryState::Pending);
        let now_ms = Timestamp::now().as_millisecond();
        let interval_ms = SAMPLE_INTERVAL.as_millis();
        let start_ms = now_ms - now_ms % interval_ms as i64;
        let sample = self
            .metrics
            .sample_counters()
            .take_sample(start_ms, settings.destinations.keys().map(pending).sum());
        let mut samples = self.history.0.lock();
        match samples.back_mut() {
            Some(last) if last.start_ms == start_ms => last.merge_sample(&sample),
            _ => samples.push_back(sample),
        }
        if samples.len() > SAMPLES_MAX {
            samples.pop_front();
        }
        now_ms
    }
}
