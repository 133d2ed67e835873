//! A mock application and a real SQLite database, with latency and failures before or after an effect.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hookonce_core::delivery::{Attempt, AttemptOutcome};
use hookonce_core::rules::receipts::LinkReport;
use hookonce_core::settings::Destination;
use hookonce_engine::destinations::sql::SqlTransport;
use hookonce_engine::destinations::{BatchLimits, BatchSendResult, Transport};
use hookonce_store::{ClaimedDelivery, Store};

/// The state of the destinations, which survives gateway crashes.
#[derive(Default)]
pub struct DestinationState {
    pub rng: Rng,
    pub failure_percent: u8,
    /// The deliveries that the application received, by id.
    pub received: BTreeMap<String, ClaimedDelivery>,
    /// The newest version of each object that the route `state` has delivered.
    pub versions: BTreeMap<String, u64>,
    /// The database accepts no connection, so no link is verified.
    pub is_database_down: bool,
    pub duplicate_attempt_count: usize,
    /// With `InjectedBug::LateReceipt`, the receipts that were written after their effects.
    pub late_receipts: Option<HashSet<String>>,
}

impl DestinationState {
    pub fn new(rng: &mut Rng) -> DestinationState {
        let failure_percent = rng.choice([2, 10, 40]).unwrap();
        DestinationState { failure_percent, rng: rng.fork(), ..DestinationState::default() }
    }
}

pub struct FlakyTransport {
    state: Arc<Mutex<DestinationState>>,
    /// Absent for the application.
    sql: Option<SqlTransport>,
}

impl Transport for FlakyTransport {
    fn get_batch_limits(&self) -> BatchLimits {
        let application_limits = BatchLimits { batch_max: 1, concurrency: 3, can_prefetch: true };
        self.sql.as_ref().map_or(application_limits, SqlTransport::get_batch_limits)
    }

    fn send_deliveries<'a>(
        &'a self,
        batch: &'a [ClaimedDelivery],
        now_ms: i64,
    ) -> BoxFuture<'a, BatchSendResult> {
        async move {
            if let Some(failure) = self.simulate_transit(batch.len()).await {
                return failure;
            }
            // The real transport would verify the link here, which the next step does instead.
            if self.sql.as_ref().is_some_and(|sql| sql.find_marker(batch).is_none()) {
                let postponed = (AttemptOutcome::Postponed(Duration::from_millis(1)), None);
                return BatchSendResult {
                    results: vec![postponed; batch.len()],
                    ..BatchSendResult::default()
                };
            }
            let batch_result = match &self.sql {
                Some(sql) => self.apply_sql_batch(sql, batch, now_ms),
                None => self.receive_delivery(&batch[0]),
            };
            if let Some(failure) = self.simulate_transit(batch.len()).await {
                return failure;
            }
            if let (Some(receipts), Some(_)) = (&mut self.lock_state().late_receipts, &self.sql) {
                receipts.extend(batch.iter().map(|work| work.delivery.id.clone()));
            }
            batch_result
        }
        .boxed()
    }

    fn get_link_report(&self) -> Option<LinkReport> {
        self.sql.as_ref()?.get_link_report()
    }

    fn invalidate_link(&self) {
        self.sql.iter().for_each(SqlTransport::invalidate_link);
    }

    fn verify_link(&self) -> BoxFuture<'_, ()> {
        match self.sql.as_ref().filter(|_| !self.lock_state().is_database_down) {
            Some(sql) => sql.verify_link(),
            None => std::future::ready(()).boxed(),
        }
    }
}

impl FlakyTransport {
    /// Returns a factory of transports that share `state`.
    pub fn build_factory(
        state: &Arc<Mutex<DestinationState>>,
    ) -> impl Fn(&Store, &Arc<Destination>) -> Arc<dyn Transport> + use<> {
        let state = state.clone();
        move |store, destination| {
            let build_sql = || {
                SqlTransport::new(store.clone(), store.get_settings(), destination.clone()).unwrap()
            };
            let sql = destination.has_receipts().then(build_sql);
            Arc::new(FlakyTransport { state: state.clone(), sql })
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, DestinationState> {
        self.state.lock().unwrap()
    }

    /// Simulates one direction of a request. Its latency may exceed a lease, and it may fail.
    async fn simulate_transit(&self, count: usize) -> Option<BatchSendResult> {
        let (wait_ms, failure) = {
            let DestinationState { rng, failure_percent, .. } = &mut *self.lock_state();
            let kinds = [AttemptOutcome::Failed { retry_after: None }, AttemptOutcome::Unreachable];
            let failure = rng.choice(kinds).filter(|_| rng.u8(..100) < *failure_percent);
            (rng.choice([0, 0, 0, 0, 30, 30, 800, 14_000]).unwrap(), failure)
        };
        tokio::time::sleep(Duration::from_millis(wait_ms)).await;
        let attempt = Attempt { detail: "it broke".into(), unknown: true, ..Attempt::default() };
        Some(BatchSendResult {
            results: vec![(failure?, Some(attempt)); count],
            ..BatchSendResult::default()
        })
    }

    fn receive_delivery(&self, work: &ClaimedDelivery) -> BatchSendResult {
        let mut state = self.lock_state();
        let event = &work.event.record;
        if let Some(first) = state.received.insert(work.delivery.id.clone(), work.clone()) {
            assert_eq!(first.body, work.body, "promise 5: one id came with two bodies");
            state.duplicate_attempt_count += 1;
        } else if work.delivery.route == "state" {
            let body: serde_json::Value = serde_json::from_slice(&work.body).unwrap();
            let version = body["version"].as_u64();
            let previous_version =
                state.versions.insert(event.object.clone().unwrap(), version.unwrap());
            assert!(
                previous_version < version,
                "promise 4: version {version:?} came after {previous_version:?}"
            );
        }
        BatchSendResult {
            results: vec![(AttemptOutcome::Accepted, Some(Attempt::default()))],
            ..BatchSendResult::default()
        }
    }

    /// Runs the real transport to completion on a real clock, so that it is one simulation step.
    fn apply_sql_batch(
        &self,
        sql: &SqlTransport,
        batch: &[ClaimedDelivery],
        now_ms: i64,
    ) -> BatchSendResult {
        let mut batch = batch.to_vec();
        if let DestinationState { late_receipts: Some(receipts), rng, .. } = &mut *self.lock_state()
        {
            for work in batch.iter_mut() {
                let id = &mut work.delivery.id;
                *id =
                    if receipts.contains(id) { id.clone() } else { format!("{id}{}", rng.u64(..)) };
            }
        }
        let run_transport = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(sql.send_deliveries(&batch, now_ms))
        };
        std::thread::scope(|scope| scope.spawn(run_transport).join().unwrap())
    }
}
