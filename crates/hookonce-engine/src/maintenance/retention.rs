//! Runs the store's pruning in the background, and reports what delays it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hookonce_core::settings::RetentionSettings;
use hookonce_store::{PruneStep, QuarantineUsage, Result};
use jiff::Timestamp;

use crate::Engine;
use crate::maintenance::alerts::AlertType;

/// The time between two passes, unless bodies are kept so briefly that it must be less.
const PASS_INTERVAL_MAX: Duration = Duration::from_secs(300);
const PASS_INTERVAL_MIN: Duration = Duration::from_millis(250);
/// The most running time that the retention clock loses when the last node stops.
const TICK_INTERVAL_MAX: Duration = Duration::from_secs(60);
const HOUR_MS: i64 = 3_600_000;

impl Engine {
    pub(crate) async fn run_pruning_loop(self: Arc<Self>) {
        let interval = self.settings().server.keep.bodies.0 / 4;
        let interval = interval.clamp(PASS_INTERVAL_MIN, PASS_INTERVAL_MAX);
        loop {
            let Err(error) = self.run_pruning_passes(interval).await;
            tracing::warn!(%error, "pruning stopped; it will start again");
            tokio::time::sleep(interval.min(TICK_INTERVAL_MAX)).await;
        }
    }

    async fn run_pruning_passes(&self, interval: Duration) -> Result<Infallible> {
        let mut time = self.retention_clock.record_elapsed_time().await?;
        let skew_ms = Timestamp::now().as_millisecond() - time.wall_ms();
        if skew_ms.abs() > HOUR_MS {
            tracing::warn!(
                skew_seconds = skew_ms / 1000,
                "this node's clock differs from the store's clock; pruning ignores it"
            );
        }
        loop {
            let mut next_step = Some(PruneStep::default());
            while let Some(step) = next_step {
                let started = Instant::now();
                next_step = self.store.run_prune_step(step, time.clone()).await?;
                // Sleeping as long as a step took leaves ingest at least half of the writer.
                tokio::time::sleep(started.elapsed()).await;
            }
            let tick_count = interval.div_duration_f64(TICK_INTERVAL_MAX).ceil() as u32;
            for _ in 0..tick_count {
                tokio::time::sleep(interval / tick_count).await;
                time = self.retention_clock.record_elapsed_time().await?;
            }
        }
    }

    pub(crate) async fn add_retention_alerts(
        &self,
        add: &mut impl FnMut(AlertType, &str, String),
    ) -> Result<()> {
        let retention = self.settings().server.keep;
        for (source, usage) in self.store.get_quarantine_usage().await? {
            add(AlertType::Quarantine, &source, describe_quarantine(&source, &usage, &retention));
        }
        if let Some(delay_ms) = self.store.get_pruning_delay_ms().await? {
            let gap = match delay_ms / HOUR_MS {
                hours @ ..48 => format!("{hours} h"),
                hours => format!("{} days", hours / 24),
            };
            let message = format!(
                "Pruning is held back: the store's clock is {gap} ahead of the time that the gateway has seen pass. Check the clock. If the gateway was only stopped, this ends within 7 days of running."
            );
            add(AlertType::PruningDelayed, "store", message);
        }
        Ok(())
    }
}

fn describe_quarantine(
    source: &str,
    usage: &QuarantineUsage,
    retention: &RetentionSettings,
) -> String {
    let count = usage.unresolved_count;
    let noun = if count == 1 { "event" } else { "events" };
    let quota = retention.quarantined;
    let mut message = format!(
        "{source} has {count} {noun} in quarantine, of a quota of {quota}. Read why, then route again or erase."
    );
    if let overflow_count @ 1.. = count.saturating_sub(quota) {
        message += &format!(
            " The newest {overflow_count} will be erased after `keep.bodies`, unless you resolve some or raise `keep.quarantined`."
        );
    }
    if let erased_count @ 1.. = usage.overflow_erased_count {
        message += &format!(" Erased over the quota so far: {erased_count}.");
    }
    message
}
