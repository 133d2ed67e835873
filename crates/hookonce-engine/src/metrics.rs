//! What `/metrics` reports. Every label's value comes from the settings or from our own code.

use std::sync::Arc;
use std::time::Duration;

use hookonce_core::delivery::{DeliveryState, Transition};
use hookonce_core::rules::EventOutcome;
use hookonce_core::settings::Settings;
use hookonce_store::{IngestedEvent, Store};
use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::bad_tokens::Credential;
use crate::health::DestinationHealth;
use crate::maintenance::sample_history::SampleCounters;

type Labels<const N: usize> = [(&'static str, String); N];

#[derive(Clone)]
pub struct Metrics(Arc<Families>);

struct Families {
    registry: Registry,
    events: Family<Labels<2>, Counter>,
    rejected: Family<Labels<2>, Counter>,
    bad_tokens: Family<Labels<1>, Counter>,
    withheld: Family<Labels<1>, Counter>,
    acknowledgement: Family<Labels<1>, Histogram>,
    attempts: Family<Labels<2>, Counter>,
    resends: Family<Labels<1>, Counter>,
    delivery: Family<Labels<1>, Histogram>,
    deliveries: Family<Labels<2>, Gauge>,
    oldest_pending_age: Family<Labels<1>, Gauge>,
    paused: Family<Labels<1>, Gauge>,
    down: Family<Labels<1>, Gauge>,
    held: Family<Labels<1>, Gauge>,
    sample_counters: SampleCounters,
}

fn build_source_label(name: &str) -> Labels<1> {
    [("source", name.into())]
}

fn build_destination_label(name: &str) -> Labels<1> {
    [("destination", name.into())]
}

fn build_credential_label(credential: Credential) -> Labels<1> {
    [("credential", credential.name().into())]
}

fn append_label([first]: Labels<1>, label: &'static str, value: &str) -> Labels<2> {
    [first, (label, value.into())]
}

fn register_metric<M: Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Metrics {
        let mut registry = Registry::with_prefix("hookonce");
        macro_rules! family {
            ($name:literal, $help:literal) => {
                register_metric(&mut registry, $name, $help, Family::default())
            };
            ($name:literal, $help:literal, $buckets:expr) => {{
                let histogram: fn() -> Histogram = || Histogram::new($buckets);
                register_metric(
                    &mut registry,
                    $name,
                    $help,
                    Family::new_with_constructor(histogram),
                )
            }};
        }
        Metrics(Arc::new(Families {
            events: family!("events", "Events that arrived"),
            rejected: family!("requests_rejected", "Requests that were not acknowledged"),
            bad_tokens: family!("bad_tokens", "Wrong credentials on the admin listener"),
            withheld: family!(
                "effects_withheld",
                "Effects withheld because their `once` key was taken"
            ),
            acknowledgement: family!(
                "acknowledgement_seconds",
                "From a request's arrival to its 2xx",
                exponential_buckets(0.0005, 2.0, 14)
            ),
            attempts: family!("attempts", "Attempts at deliveries"),
            resends: family!(
                "unknown_outcome_resends",
                "Attempts at a delivery that an earlier one may have made"
            ),
            delivery: family!(
                "delivery_seconds",
                "From storing a delivery to its success",
                exponential_buckets(0.001, 4.0, 15)
            ),
            deliveries: family!("deliveries", "Deliveries in the store"),
            oldest_pending_age: family!(
                "oldest_pending_seconds",
                "The age of the oldest pending delivery"
            ),
            paused: family!("destination_paused", "1 while the destination is paused"),
            held: family!(
                "destination_held",
                "1 while the destination refuses our token or settings"
            ),
            down: family!(
                "destination_down",
                "1 while this node's breaker lets only probes through"
            ),
            sample_counters: SampleCounters::default(),
            registry,
        }))
    }
}

impl Metrics {
    /// Starts the counters at 0, since a series that appears at 1 shows no increase.
    pub(crate) fn initialize_series(&self, settings: &Settings) {
        // A destination that a reload has renamed or retired must not go on showing its last state.
        self.clear_store_gauges();
        self.0.down.clear();
        self.0.held.clear();
        for credential in Credential::ALL.iter() {
            self.0.bad_tokens.get_or_create(&build_credential_label(*credential)).inc_by(0);
        }
        for source in settings.sources.keys() {
            for outcome in
                EventOutcome::ALL.iter().filter(|outcome| **outcome != EventOutcome::Unconfirmed)
            {
                self.count_events(source, *outcome, 0);
            }
            self.0.withheld.get_or_create(&build_source_label(source)).inc_by(0);
        }
        for destination in settings.destinations.keys() {
            self.0.resends.get_or_create(&build_destination_label(destination)).inc_by(0);
        }
    }

    pub(crate) fn sample_counters(&self) -> &SampleCounters {
        &self.0.sample_counters
    }

    /// An unconfirmed event is counted later, when its order is confirmed or quarantined.
    pub fn record_ingested_events(&self, source: &str, events: &[IngestedEvent]) {
        for event in events.iter().filter(|event| event.outcome != EventOutcome::Unconfirmed) {
            self.count_events(source, event.outcome, 1);
            if event.skipped_count > 0 {
                self.0
                    .withheld
                    .get_or_create(&build_source_label(source))
                    .inc_by(event.skipped_count as u64);
            }
            if event.outcome == EventOutcome::Quarantined || event.failure_count > 0 {
                tracing::warn!(
                    source,
                    event = event.seq,
                    "an event was quarantined, or a route failed on it; see `hookonce events {}`",
                    event.seq
                );
            }
        }
    }

    pub fn count_events(&self, source: &str, outcome: EventOutcome, event_count: u64) {
        self.0.sample_counters.count_events(outcome, event_count);
        self.0
            .events
            .get_or_create(&append_label(build_source_label(source), "outcome", outcome.name()))
            .inc_by(event_count);
    }

    pub(crate) fn record_acknowledgement(&self, source: &str, latency: Duration) {
        self.0.sample_counters.record_acknowledgement(latency);
        self.0
            .acknowledgement
            .get_or_create(&build_source_label(source))
            .observe(latency.as_secs_f64());
    }

    pub(crate) fn record_rejection(&self, source: &str, reason: &str) {
        self.0.sample_counters.record_rejection();
        self.0
            .rejected
            .get_or_create(&append_label(build_source_label(source), "reason", reason))
            .inc();
    }

    pub(crate) fn count_bad_token(&self, credential: Credential) {
        self.0.bad_tokens.get_or_create(&build_credential_label(credential)).inc();
    }

    /// `age` is how long ago the delivery was stored.
    pub(crate) fn record_attempt(
        &self,
        destination: &str,
        step: Transition,
        is_resend: bool,
        age: Duration,
    ) {
        let result = if step == Transition::Delivered { "delivered" } else { "failed" };
        self.0
            .attempts
            .get_or_create(&append_label(build_destination_label(destination), "result", result))
            .inc();
        if is_resend {
            self.0.resends.get_or_create(&build_destination_label(destination)).inc();
        }
        if step == Transition::Delivered {
            self.0
                .delivery
                .get_or_create(&build_destination_label(destination))
                .observe(age.as_secs_f64());
        }
    }

    /// The OpenMetrics text. While the store is down its gauges are left out rather than left stale.
    pub async fn render_openmetrics(&self, store: &Store, health: &DestinationHealth) -> String {
        for name in store.get_settings().destinations.keys() {
            let status = health.get_status(name);
            let label = build_destination_label(name);
            self.0.down.get_or_create(&label).set(status.is_down.into());
            self.0.held.get_or_create(&label).set(status.hold_cause.is_some().into());
        }
        let read = tokio::time::timeout(Duration::from_secs(3), self.read_gauges(store));
        if !matches!(read.await, Ok(Ok(()))) {
            self.clear_store_gauges();
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.0.registry)
            .expect("a string takes any text");
        text
    }

    fn clear_store_gauges(&self) {
        self.0.deliveries.clear();
        self.0.oldest_pending_age.clear();
        self.0.paused.clear();
    }

    async fn read_gauges(&self, store: &Store) -> hookonce_store::Result<()> {
        let counters = store.get_counters().await?;
        for name in store.get_settings().destinations.keys() {
            for state in DeliveryState::ALL.iter().filter(|state| state.to_public() == **state) {
                self.0
                    .deliveries
                    .get_or_create(&append_label(
                        build_destination_label(name),
                        "state",
                        state.name(),
                    ))
                    .set(counters.get_delivery_count(name, *state));
            }
            let oldest_ms = store.get_oldest_pending_ms(name.clone()).await?;
            let paused = store.get_pause_reason(name).await?.is_some();
            let age = oldest_ms.map_or(0, |oldest_ms| {
                (Timestamp::now().as_millisecond() - oldest_ms).max(0) / 1000
            });
            self.0.oldest_pending_age.get_or_create(&build_destination_label(name)).set(age);
            self.0.paused.get_or_create(&build_destination_label(name)).set(paused.into());
        }
        Ok(())
    }
}
