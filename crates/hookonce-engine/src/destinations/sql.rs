//! The `sql` destination. It applies nothing until the store and the database are found to agree.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hookonce_core::delivery::{Attempt, AttemptOutcome};
use hookonce_core::rules::receipts::LinkReport;
use hookonce_core::settings::{Destination, Settings};
use hookonce_sql::{DatabaseMarker, SqlEffect, SqlEffectOutcome, UserDatabase};
use hookonce_store::{ClaimedDelivery, ReceiptError, Store, open_database};
use tokio::sync::{Mutex, watch};

use super::{BatchLimits, BatchSendResult, Transport};

const BATCH_MAX: usize = 512;
/// A delivery that was blocked by a lock is retried within this time.
const LOCK_RETRY_DELAY_MAX_MS: u64 = 500;
/// The bounds of the backoff between verifications that fail, or that find the database behind.
const VERIFY_INTERVAL_MIN: Duration = Duration::from_millis(250);
const VERIFY_INTERVAL_MAX: Duration = Duration::from_secs(5);

pub struct SqlTransport {
    store: Store,
    settings: Arc<Settings>,
    destination: Arc<Destination>,
    database: Mutex<UserDatabase>,
    /// Absent until the first verification.
    link_report: watch::Sender<Option<LinkReport>>,
    /// Whether the last batch had a failure, so that an outage is logged once.
    is_failing: AtomicBool,
}

impl SqlTransport {
    pub fn new(
        store: Store,
        settings: Arc<Settings>,
        destination: Arc<Destination>,
    ) -> anyhow::Result<SqlTransport> {
        Ok(SqlTransport {
            database: Mutex::new(open_database(&destination)?),
            store,
            settings,
            destination,
            link_report: watch::Sender::new(None),
            is_failing: AtomicBool::new(false),
        })
    }

    /// The marker of the batch's latest claim, if every claim in it was made under a verified link.
    pub fn find_marker<'a>(&self, batch: &'a [ClaimedDelivery]) -> Option<&'a DatabaseMarker> {
        let report = self.get_link_report().filter(|report| report.is_verified)?;
        let is_valid = |work: &ClaimedDelivery| {
            work.marker.as_ref().is_some_and(|marker| marker.id == report.marker_id)
        };
        batch.iter().all(is_valid).then_some(batch.last()?.marker.as_deref()?)
    }

    async fn verify_if_needed(&self) -> Result<(), ReceiptError> {
        let mut database = self.database.lock().await;
        let previous = self.get_link_report();
        if !is_verified(&previous) {
            let verification = self.store.verify_link(&self.destination, &mut database, previous);
            self.link_report.send_replace(Some(verification.await?.report));
        }
        Ok(())
    }

    /// Uses the route's current statements, so an error in them is fixed by a reload and a retry.
    fn build_effect(&self, work: &ClaimedDelivery) -> Option<SqlEffect> {
        let route = self.settings.find_route(&work.delivery.route)?;
        (route.destination.name == self.destination.name).then(|| SqlEffect {
            id: work.delivery.id.clone(),
            total: work.delivery.amount.map(|amount| amount.total),
            version: work.delivery.amount.and_then(|_| work.event.record.version.clone()),
            queries: route.queries.clone(),
            body: work.body.clone(),
        })
    }

    async fn send_batch(&self, batch: &[ClaimedDelivery]) -> BatchSendResult {
        let effects: Vec<_> = batch.iter().map(|work| self.build_effect(work)).collect();
        let has_routes: Vec<_> = effects.iter().map(Option::is_some).collect();
        let effects: Vec<_> = effects.into_iter().flatten().collect();
        let started = Instant::now();
        let outcomes = match self.find_marker(batch) {
            Some(marker) => self.apply_effects(&effects, marker).await,
            None => match self.verify_if_needed().await {
                Err(ReceiptError::Database(cause)) => {
                    vec![SqlEffectOutcome::Unreachable { cause, is_unknown: false }; effects.len()]
                }
                // They are claimed again, this time with a marker.
                Ok(()) => return postpone_batch(batch, Duration::ZERO),
                Err(ReceiptError::Store(_)) => return postpone_batch(batch, VERIFY_INTERVAL_MIN),
            },
        };
        let took_ms = started.elapsed().as_millis() as i64;

        let cause = outcomes.iter().find_map(describe_failure);
        if !self.is_failing.swap(cause.is_some(), Ordering::Relaxed) && cause.is_some() {
            tracing::warn!(destination = self.destination.name, cause, "attempts are failing");
        }
        let mut outcomes = outcomes.into_iter();
        let results = batch.iter().zip(has_routes).map(|(work, has_route)| {
            let (reply, attempt) = match has_route.then(|| outcomes.next()).flatten() {
                Some(outcome) => classify_outcome(outcome, work),
                None => (AttemptOutcome::Rejected, Some(report_missing_route(work))),
            };
            (reply, attempt.map(|attempt| Attempt { took_ms, ..attempt }))
        });
        BatchSendResult { results: results.collect(), ..BatchSendResult::default() }
    }

    async fn apply_effects(
        &self,
        effects: &[SqlEffect],
        marker: &DatabaseMarker,
    ) -> Vec<SqlEffectOutcome> {
        let mut database = self.database.lock().await;
        // The batch may have been claimed before the store recorded this node's last transaction.
        let seen_count = self.get_link_report().map_or(0, |report| report.transaction_count);
        let transaction_count_min = marker.transaction_count_min.max(seen_count);
        let marker = DatabaseMarker { transaction_count_min, ..marker.clone() };
        let result = database.apply_effects(effects, Some(&marker)).await;
        let is_link_lost = |outcome: &SqlEffectOutcome| {
            matches!(
                outcome,
                SqlEffectOutcome::Unreachable { .. } | SqlEffectOutcome::DatabaseBehind
            )
        };
        self.link_report.send_modify(|report| {
            if let Some(report) = report.as_mut().filter(|report| report.marker_id == marker.id) {
                report.stamp = report.stamp.max(marker.stamp);
                report.transaction_count =
                    result.transaction_count.unwrap_or(transaction_count_min);
                report.is_verified &= !result.outcomes.iter().any(is_link_lost);
            }
        });
        result.outcomes
    }
}

impl Transport for SqlTransport {
    /// One connection: a second would only wait for the first one's row locks.
    fn get_batch_limits(&self) -> BatchLimits {
        BatchLimits { batch_max: BATCH_MAX, concurrency: 1, can_prefetch: true }
    }

    fn send_deliveries<'a>(
        &'a self,
        batch: &'a [ClaimedDelivery],
        _: i64,
    ) -> BoxFuture<'a, BatchSendResult> {
        self.send_batch(batch).boxed()
    }

    fn get_link_report(&self) -> Option<LinkReport> {
        self.link_report.borrow().clone()
    }

    fn invalidate_link(&self) {
        self.link_report
            .send_modify(|report| report.iter_mut().for_each(|link| link.is_verified = false));
    }

    /// A failure is reported by the next delivery that it affects.
    fn verify_link(&self) -> BoxFuture<'_, ()> {
        self.verify_if_needed().map(drop).boxed()
    }

    fn run_link_verification_loop(&self) -> BoxFuture<'_, ()> {
        async {
            let mut reports = self.link_report.subscribe();
            while reports.wait_for(|report| !is_verified(report)).await.is_ok() {
                let mut interval = VERIFY_INTERVAL_MIN;
                self.verify_link().await;
                while !is_verified(&self.get_link_report()) {
                    tokio::time::sleep(interval).await;
                    interval = VERIFY_INTERVAL_MAX.min(2 * interval);
                    self.verify_link().await;
                }
            }
        }
        .boxed()
    }
}

fn is_verified(report: &Option<LinkReport>) -> bool {
    report.as_ref().is_some_and(|report| report.is_verified)
}

fn postpone_batch(batch: &[ClaimedDelivery], delay: Duration) -> BatchSendResult {
    BatchSendResult {
        results: vec![(AttemptOutcome::Postponed(delay), None); batch.len()],
        ..BatchSendResult::default()
    }
}

fn classify_outcome(
    outcome: SqlEffectOutcome,
    work: &ClaimedDelivery,
) -> (AttemptOutcome, Option<Attempt>) {
    let attempt = |detail, unknown| Some(Attempt { detail, unknown, ..Attempt::default() });
    match outcome {
        SqlEffectOutcome::Applied => (AttemptOutcome::Accepted, attempt(String::new(), false)),
        SqlEffectOutcome::AlreadyApplied => {
            (AttemptOutcome::Accepted, attempt("its receipt was there already".into(), false))
        }
        SqlEffectOutcome::InDoubt { receipt_total } => {
            let text = |total: Option<i64>| total.map_or("none".into(), |total| total.to_string());
            let detail = format!(
                "its receipt has the total {}, not {}, so a discard was interrupted or another store issues the same balance. Discard it with `--not-applied`, or correct the balance by hand and discard it with `--applied`",
                text(receipt_total),
                text(work.delivery.amount.map(|amount| amount.total)),
            );
            (AttemptOutcome::InDoubt, attempt(detail, false))
        }
        SqlEffectOutcome::Failed(detail) => {
            (AttemptOutcome::Failed { retry_after: None }, attempt(detail, false))
        }
        SqlEffectOutcome::Unreachable { cause, is_unknown } => {
            (AttemptOutcome::Unreachable, attempt(cause, is_unknown))
        }
        // The delay is random, so that two nodes do not deadlock again.
        SqlEffectOutcome::Deferred(_) => (
            AttemptOutcome::Postponed(Duration::from_millis(fastrand::u64(
                ..LOCK_RETRY_DELAY_MAX_MS,
            ))),
            None,
        ),
        SqlEffectOutcome::DatabaseBehind => (AttemptOutcome::Postponed(Duration::ZERO), None),
    }
}

fn report_missing_route(work: &ClaimedDelivery) -> Attempt {
    let detail = format!(
        "its route `{}` no longer leads here, so its statements are unknown; put the route back and retry, or discard it",
        work.delivery.route
    );
    Attempt { detail, ..Attempt::default() }
}

/// What may be logged of a failure. A rejection can quote the values, so it stays with the delivery.
fn describe_failure(outcome: &SqlEffectOutcome) -> Option<&str> {
    match outcome {
        SqlEffectOutcome::Unreachable { cause, .. } => Some(cause),
        SqlEffectOutcome::Deferred(_) => Some("it waits for a lock in the database"),
        SqlEffectOutcome::Failed(_) => {
            Some("the database refused a statement; see `hookonce deliveries`")
        }
        _ => None,
    }
}
