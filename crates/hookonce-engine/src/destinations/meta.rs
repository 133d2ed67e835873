//! The `meta` destination: Meta's Conversions API.
//!
//! Meta cannot be asked whether it has an event, and may count a second copy. So every attempt that
//! may have left a copy there is recorded as an unknown outcome.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use hookonce_core::delivery::{Attempt, AttemptCode, AttemptOutcome, Delivery};
use hookonce_core::meta::{self, MetaError, MetaResponseClass, MetaSettings, RESEND_WINDOW_MS};
use hookonce_core::settings::{Destination, MetaDestination, Secret};
use hookonce_store::ClaimedDelivery;
use http::{Request, header};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{BatchLimits, BatchSendResult, Transport};
use crate::health::DestinationHealth;
use crate::http_client::HttpClient;

/// Few calls, so that a backlog forms batches and a crash leaves few events in doubt.
const PARALLEL_MAX: usize = 4;
const BACKOFF_MIN: Duration = Duration::from_millis(50);
/// A held queue is retried at least this often, so that it resumes soon after the fix.
const HOLD_BACKOFF_MAX: Duration = Duration::from_secs(60);
/// Meta's limits count the calls of the last hour.
const THROTTLE_BACKOFF_MAX: Duration = Duration::from_secs(3600);

type DeliveryResult = (AttemptOutcome, Option<Attempt>);

pub struct MetaTransport {
    client: Arc<dyn HttpClient>,
    url: reqwest::Url,
    health: DestinationHealth,
    destination: Arc<Destination>,
    settings: MetaSettings,
    token: Secret,
    backoff: Mutex<Backoff>,
}

/// The backoff of the whole destination, after Meta has held or throttled a request.
struct Backoff {
    /// The number of backoffs since the last success.
    count: usize,
    until: Instant,
}

impl MetaTransport {
    pub fn new(
        client: Arc<dyn HttpClient>,
        health: DestinationHealth,
        destination: Arc<Destination>,
        meta: &MetaDestination,
    ) -> anyhow::Result<MetaTransport> {
        Ok(MetaTransport {
            client,
            url: meta.settings.build_events_url().parse()?,
            health,
            destination,
            settings: meta.settings.clone(),
            token: Secret::new(meta.access_token.expose().trim()),
            backoff: Mutex::new(Backoff { count: 0, until: Instant::now() }),
        })
    }

    async fn send_batch(&self, batch: &[ClaimedDelivery], now_ms: i64) -> BatchSendResult {
        let started = Instant::now();
        let (individual, batched): (Vec<_>, Vec<_>) =
            (0..batch.len()).partition(|index| is_sent_individually(&batch[*index].delivery));
        let groups = [batched].into_iter().chain(individual.into_iter().map(|index| vec![index]));
        // Individually sent events queue behind one another, so each is checked at the time of its own
        // send.
        let posts = stream::iter(groups).map(|group| async move {
            self.send_group(batch, group, now_ms + started.elapsed().as_millis() as i64).await
        });
        let mut results = posts.buffer_unordered(PARALLEL_MAX).concat().await;
        results.sort_by_key(|(index, _)| *index);
        let results = results.into_iter().map(|(_, outcome)| outcome).collect();
        BatchSendResult { results, backoff: self.get_remaining_backoff() }
    }

    /// Sends the deliveries at the indexes `group` in one request, except those that must be withheld.
    async fn send_group(
        &self,
        batch: &[ClaimedDelivery],
        mut group: Vec<usize>,
        now_ms: i64,
    ) -> Vec<(usize, DeliveryResult)> {
        let mut results = Vec::new();
        group.retain(|&index| {
            self.check_before_send(&batch[index], now_ms)
                .map(|outcome| results.push((index, outcome)))
                .is_none()
        });
        if !group.is_empty() {
            let outcome =
                self.post_events(group.iter().map(|&index| &batch[index].body[..]).collect()).await;
            let build_result = |index: usize| {
                (index, self.mark_final_failure_in_doubt(&batch[index].delivery, outcome.clone()))
            };
            results.extend(group.into_iter().map(build_result));
        }
        results
    }

    /// Returns the result for a delivery that must not be sent, or `None` if it may be sent.
    fn check_before_send(&self, work: &ClaimedDelivery, now_ms: i64) -> Option<DeliveryResult> {
        let delivery = &work.delivery;
        if let Some(attempt) = hold_resend(work) {
            return Some((AttemptOutcome::InDoubt, Some(attempt)));
        }
        let may_be_delivered = delivery.unknown_outcome_count > 0;
        let deadline_ms = now_ms + self.destination.policy.timeout.as_millis();
        let is_past_resend_window =
            deadline_ms - delivery.first_claimed_ms.unwrap_or(now_ms) > RESEND_WINDOW_MS;
        let (outcome, detail) = match meta::check_age(&work.body, now_ms) {
            _ if may_be_delivered && is_past_resend_window => (
                AttemptOutcome::InDoubt,
                "Meta may have it already, and would not recognise a copy more than 48 hours after \
                 the first attempt; retry it to risk counting it twice, or discard it"
                    .into(),
            ),
            Err(error @ MetaError::InFuture) => (AttemptOutcome::Failed { retry_after: None }, error.to_string()),
            Err(error) if may_be_delivered => (AttemptOutcome::InDoubt, format!("Meta may have it; {error}")),
            Err(error) => (AttemptOutcome::Rejected, error.to_string()),
            Ok(()) if self.settings.dry_run || delivery.is_dry_run => {
                tracing::info!(
                    destination = self.destination.name,
                    "dry run: nothing was sent; see `hookonce deliveries {}`",
                    delivery.seq
                );
                let detail = "dry run: nothing was sent".into();
                let code = Some(AttemptCode::DryRun);
                return Some((AttemptOutcome::Accepted, Some(Attempt { detail, code, ..Attempt::default() })));
            }
            Ok(()) => return None,
        };
        Some((outcome, Some(Attempt { detail, ..Attempt::default() })))
    }

    /// One request, whose outcome is that of each event in it.
    async fn post_events(&self, events: Vec<&[u8]>) -> DeliveryResult {
        const RETRY_IMMEDIATELY: AttemptOutcome = AttemptOutcome::Postponed(Duration::ZERO);
        if self.get_remaining_backoff().is_some() {
            return (RETRY_IMMEDIATELY, None);
        }
        let started = Instant::now();
        let count = events.len();
        let request = Request::post(self.url.as_str())
            .header(header::AUTHORIZATION, format!("Bearer {}", self.token.expose()))
            .header(header::CONTENT_TYPE, "application/json")
            .body(meta::build_request_body(events, &self.settings).into());
        let result =
            self.client.send_with_timeout(request, self.destination.policy.timeout.0).await;
        let took_ms = started.elapsed().as_millis() as i64;
        let response = match result {
            Ok(response) => response,
            Err(error) => {
                let (outcome, attempt) = error.into_outcome();
                return (outcome, Some(Attempt { took_ms, ..attempt }));
            }
        };
        let status = response.status().as_u16();
        // Meta quotes a malformed token in its response.
        let body = String::from_utf8_lossy(response.body()).replace(self.token.expose(), "<token>");
        let mut code = None;
        let (outcome, detail, unknown) =
            match meta::classify_response(status, response.headers(), body.as_bytes(), count) {
                MetaResponseClass::Accepted => {
                    self.backoff.lock().count = 0;
                    self.health.set_hold_cause(&self.destination.name, None);
                    (AttemptOutcome::Accepted, String::new(), false)
                }
                MetaResponseClass::Invalid { reason, .. } if count == 1 => {
                    (AttemptOutcome::Rejected, reason, false)
                }
                // Bisecting the batch would leave one more copy of its valid events at every step.
                MetaResponseClass::Invalid { reason, others_may_be_kept } => {
                    code = Some(AttemptCode::BatchRejected);
                    let detail = format!("its batch was refused, so it is sent alone: {reason}");
                    (RETRY_IMMEDIATELY, detail, others_may_be_kept)
                }
                MetaResponseClass::Hold { reason } => {
                    self.start_backoff(None, HOLD_BACKOFF_MAX, &reason);
                    self.health.set_hold_cause(&self.destination.name, Some(&reason));
                    (RETRY_IMMEDIATELY, format!("the queue is held: {reason}"), false)
                }
                MetaResponseClass::RetryLater { reason, retry_after: wait } => {
                    self.start_backoff(wait, THROTTLE_BACKOFF_MAX, &reason);
                    (RETRY_IMMEDIATELY, reason, false)
                }
                MetaResponseClass::Unknown { reason } => {
                    (AttemptOutcome::Failed { retry_after: None }, reason, true)
                }
            };
        (outcome, Some(Attempt { took_ms, status: Some(status), detail, unknown, code, at_ms: 0 }))
    }

    /// A final failure after an unknown outcome is in doubt, since `dead` would imply that Meta lacks the
    /// event.
    fn mark_final_failure_in_doubt(
        &self,
        delivery: &Delivery,
        (outcome, attempt): DeliveryResult,
    ) -> DeliveryResult {
        let is_last = delivery.retry_count as usize >= self.destination.policy.retry.len();
        let may_be_delivered =
            delivery.unknown_outcome_count > 0 || attempt.as_ref().is_some_and(|last| last.unknown);
        match outcome {
            AttemptOutcome::Failed { .. }
            | AttemptOutcome::Unavailable { .. }
            | AttemptOutcome::Unreachable
                if is_last && may_be_delivered =>
            {
                (AttemptOutcome::InDoubt, attempt)
            }
            outcome => (outcome, attempt),
        }
    }

    /// Backs off the whole queue by the `retry` schedule. No delivery uses a retry, since none caused the
    /// error.
    fn start_backoff(&self, requested_delay: Option<Duration>, delay_max: Duration, cause: &str) {
        let mut backoff = self.backoff.lock();
        let now = Instant::now();
        let schedule = &self.destination.policy.retry;
        let scheduled_delay =
            schedule.get(backoff.count).or(schedule.last()).map_or(delay_max, |wait| wait.0);
        let wait = requested_delay.unwrap_or(scheduled_delay.clamp(BACKOFF_MIN, delay_max));
        // Concurrent calls are rejected together, and count as one backoff.
        if backoff.until <= now {
            backoff.count += 1;
            let destination = &self.destination.name;
            tracing::warn!(destination, cause, "the queue is held for {wait:?}");
        } else if requested_delay.is_none() {
            return;
        }
        backoff.until = backoff.until.max(now + wait);
    }

    fn get_remaining_backoff(&self) -> Option<Duration> {
        self.backoff
            .lock()
            .until
            .checked_duration_since(Instant::now())
            .filter(|remaining| !remaining.is_zero())
    }
}

/// Holds an event that Meta would count twice until an operator retries it. The attempt's `code`
/// identifies that retry, and includes `unknown_outcomes`, so that one retry covers no later unknown
/// outcome.
fn hold_resend(work: &ClaimedDelivery) -> Option<Attempt> {
    let Delivery { unknown_outcome_count: unknown_outcomes, history, .. } = &work.delivery;
    if *unknown_outcomes == 0 || meta::is_deduplicated(&work.body) {
        return None;
    }
    let detail = format!(
        "Meta may have it already (unknown outcomes: {unknown_outcomes}), and counts every copy of a \
         `business_messaging` event; retry it to risk counting it twice, or discard it"
    );
    let code = Some(AttemptCode::ResendHeld(*unknown_outcomes));
    let is_new = history.iter().all(|attempt| attempt.code != code);
    is_new.then(|| Attempt { detail, code, ..Attempt::default() })
}

fn is_sent_individually(delivery: &Delivery) -> bool {
    delivery.history.iter().any(|attempt| attempt.code == Some(AttemptCode::BatchRejected))
}

impl Transport for MetaTransport {
    fn get_batch_limits(&self) -> BatchLimits {
        let parallel = self.destination.policy.concurrency.min(PARALLEL_MAX);
        BatchLimits {
            batch_max: self.settings.batch_max,
            concurrency: parallel,
            can_prefetch: false,
        }
    }

    fn send_deliveries<'a>(
        &'a self,
        batch: &'a [ClaimedDelivery],
        now_ms: i64,
    ) -> BoxFuture<'a, BatchSendResult> {
        self.send_batch(batch, now_ms).boxed()
    }
}
