//! Moves one destination's deliveries from the store to its transport, and the results back.
//!
//! Each destination has its own dispatcher, with its own limits, so a slow one delays no other. It has
//! one store request in flight at a time; attempts that finish meanwhile are settled by the next.

mod throttle;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use hookonce_core::delivery::{AttemptOutcome, Transition, get_next_transition};
use hookonce_core::settings::Destination;
use hookonce_store::{
    ClaimedDelivery, LEASE_DURATION, Lease, SettleAndClaimRequest, SettleAndClaimResponse,
    Settlement, Store, StoreError, Topic,
};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::destinations::{BatchSendResult, Transport};
use crate::dispatch::throttle::DestinationThrottle;
use crate::health::DestinationHealth;
use crate::metrics::Metrics;

/// The limits on the number of prefetched deliveries, and on the total size of claimed ones.
const PREFETCH_COUNT_MAX: usize = 2048;
const CLAIMED_BYTES_MAX: usize = 16 << 20;
const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_secs(3);
/// An older claim is released unsent: this node may have been suspended, and another may have sent the
/// delivery and its successors since.
const CLAIM_AGE_MAX: Duration = Duration::from_secs(LEASE_DURATION.as_secs() / 2);
/// The interval at which a cluster node polls for deliveries that other nodes stored.
pub(crate) const CLUSTER_POLL_INTERVAL: Duration = Duration::from_millis(250);
const STORE_RETRY_DELAY: Duration = Duration::from_millis(500);

pub struct Dispatcher {
    store: Store,
    destination: Arc<Destination>,
    transport: Arc<dyn Transport>,
    metrics: Metrics,
    health: DestinationHealth,
    throttle: DestinationThrottle,
    /// Deliveries that are claimed and not yet started, each with the time of its claim request.
    queue: VecDeque<(ClaimedDelivery, Instant)>,
    /// The leases of in-flight attempts, each with the time of its last renewal.
    in_flight_leases: HashMap<Lease, Instant>,
    /// The number of transport calls that `in_flight_leases` belong to.
    in_flight_call_count: usize,
    /// The total body size of queued and in-flight deliveries.
    claimed_bytes: usize,
    /// The settlements for the next store request.
    settlements: Vec<Settlement>,
    pause_reason: Option<String>,
    /// When the store may have something to claim.
    next_claim_at: Option<Instant>,
    /// Nothing is claimed before this time, because the whole destination is in backoff.
    held_until: Instant,
    /// No store request starts before this time, because the last one failed.
    store_retry_at: Instant,
    /// The store's clock, and when it was read.
    clock: (i64, Instant),
}

/// The state to restore if a store request fails.
struct PendingStoreRequest {
    started_at: Instant,
    settlements: Vec<Settlement>,
    pause_reason: Option<String>,
    is_claiming: bool,
}

type CompletedStoreRequest = (PendingStoreRequest, Result<SettleAndClaimResponse, StoreError>);

impl Dispatcher {
    pub fn new(
        store: Store,
        destination: Arc<Destination>,
        transport: Arc<dyn Transport>,
        metrics: Metrics,
        health: DestinationHealth,
    ) -> Dispatcher {
        let now = Instant::now();
        Dispatcher {
            throttle: DestinationThrottle::new(&destination.policy),
            store,
            destination,
            transport,
            metrics,
            health,
            queue: VecDeque::new(),
            in_flight_leases: HashMap::new(),
            in_flight_call_count: 0,
            claimed_bytes: 0,
            settlements: Vec::new(),
            pause_reason: None,
            next_claim_at: Some(now),
            held_until: now,
            store_retry_at: now,
            clock: (0, now),
        }
    }

    pub fn transport(&self) -> &Arc<dyn Transport> {
        &self.transport
    }

    /// Returns once `stop` is cancelled and every in-flight attempt has been recorded.
    pub async fn run_until_cancelled(mut self, stop: CancellationToken) {
        let notifier = self.store.watch_topic(Topic::Destination(self.destination.name.clone()));
        let mut notified = Box::pin(notifier.notified());
        let mut stopped = Box::pin(stop.cancelled().fuse());
        let mut timer = Box::pin(tokio::time::sleep(Duration::ZERO));
        let mut store_request: Fuse<BoxFuture<CompletedStoreRequest>> = Fuse::terminated();
        let mut attempts = FuturesUnordered::new();
        loop {
            let is_stopping = stopped.is_terminated();
            if is_stopping {
                self.release_queued_leases();
            }
            while self.in_flight_call_count < self.transport.get_batch_limits().concurrency
                && let Some(attempt) = self.start_next_attempt()
            {
                attempts.push(attempt);
            }
            let due = store_request
                .is_terminated()
                .then(|| self.get_next_store_request_time(is_stopping))
                .flatten();
            match due {
                Some(due) if due <= Instant::now() => {
                    store_request = self.start_store_request(is_stopping).fuse()
                }
                Some(due) => timer.as_mut().reset(due),
                None if is_stopping && store_request.is_terminated() => return,
                None => {}
            }
            let is_idle = store_request.is_terminated();
            tokio::select! {
                biased;
                (pending, result) = &mut store_request, if !is_idle => self.handle_store_response(pending, result),
                () = &mut notified => {
                    notified.set(notifier.notified());
                    self.schedule_claim(Instant::now());
                }
                () = &mut stopped, if !is_stopping => {}
                Some((batch, batch_result)) = attempts.next() => self.handle_batch_result(batch, batch_result),
                () = &mut timer, if is_idle && due.is_some() => {}
            }
        }
    }

    fn start_next_attempt(
        &mut self,
    ) -> Option<impl Future<Output = (Vec<ClaimedDelivery>, BatchSendResult)> + use<>> {
        if self.queue.front()?.1.elapsed() > CLAIM_AGE_MAX {
            self.release_queued_leases();
            return None;
        }
        let count = self.queue.len().min(self.transport.get_batch_limits().batch_max);
        self.in_flight_leases
            .extend(self.queue.range(..count).map(|(work, claimed_at)| (work.lease, *claimed_at)));
        let batch: Vec<_> = self.queue.drain(..count).map(|(work, _)| work).collect();
        self.in_flight_call_count += 1;
        let transport = self.transport.clone();
        let now_ms = self.now_ms();
        Some(async move {
            let batch_result = transport.send_deliveries(&batch, now_ms).await;
            let batch_result = batch_result.validate_result_count(batch.len());
            (batch, batch_result)
        })
    }

    fn handle_batch_result(&mut self, batch: Vec<ClaimedDelivery>, batch_result: BatchSendResult) {
        self.in_flight_call_count -= 1;
        let name = &self.destination.name;
        let now_ms = self.now_ms();
        let was_down = self.throttle.is_down();
        let mut backoff = None;
        for (work, (mut outcome, attempt)) in batch.into_iter().zip(batch_result.results) {
            let delivery = &work.delivery;
            (outcome, backoff) = self.throttle.record_outcome(delivery.seq, outcome);
            let step = get_next_transition(
                &outcome,
                &self.destination.policy.retry,
                delivery.retry_count,
                fastrand::i8(-100..=100),
            );
            if attempt.is_some() {
                let age = Duration::from_millis((now_ms - delivery.created_ms).max(0) as u64);
                self.metrics.record_attempt(name, step, delivery.unknown_outcome_count > 0, age);
            }
            if matches!(step, Transition::Dead | Transition::InDoubt) {
                tracing::warn!(
                    destination = name,
                    delivery = delivery.id,
                    ?step,
                    "a delivery needs an operator; see `hookonce deliveries {}`",
                    delivery.seq
                );
            }
            if outcome == AttemptOutcome::Gone {
                self.pause_reason = Some(format!(
                    "it answered {}",
                    attempt.as_ref().map(|attempt| attempt.format_summary()).unwrap_or_default()
                ));
                tracing::warn!(
                    destination = name,
                    "the destination is gone and has been paused; see `hookonce resume`"
                );
            }
            self.in_flight_leases.remove(&work.lease);
            self.claimed_bytes -= work.body.len();
            self.settlements.push(Settlement { lease: work.lease, transition: step, attempt });
        }
        if self.throttle.is_down() != was_down {
            self.health.set_down(name, !was_down);
        }
        let hold = batch_result.backoff.max(backoff);
        if let Some(backoff) = hold {
            self.held_until = self.held_until.max(Instant::now() + backoff);
        }
        if hold.is_some() || self.pause_reason.is_some() {
            self.release_queued_leases();
        }
    }

    /// Releases the deliveries that are claimed and not started.
    fn release_queued_leases(&mut self) {
        for (work, _) in self.queue.drain(..) {
            self.claimed_bytes -= work.body.len();
            self.settlements.push(Settlement {
                lease: work.lease,
                transition: Transition::Release(Duration::ZERO),
                attempt: None,
            });
        }
    }

    /// The number of deliveries that keeps the transport busy until the next store response, estimated
    /// from the number that it finished during the last store request.
    fn get_claim_capacity(&self) -> usize {
        let limits = self.transport.get_batch_limits();
        let capacity = if self.throttle.is_down() {
            usize::from(self.in_flight_call_count == 0)
        } else if limits.can_prefetch && !self.throttle.is_rate_limited() {
            let prefetch_count = (2 * self.settlements.len()).min(PREFETCH_COUNT_MAX);
            (limits.concurrency * limits.batch_max + prefetch_count)
                .saturating_sub(self.in_flight_leases.len())
        } else {
            (limits.concurrency - self.in_flight_call_count) * limits.batch_max
        };
        let capacity = capacity.saturating_sub(self.queue.len());
        if self.claimed_bytes < CLAIMED_BYTES_MAX { capacity } else { 0 }
    }

    fn get_next_claim_time(&self, is_stopping: bool) -> Option<Instant> {
        let not_before = self.held_until.max(self.throttle.next_permit_at());
        self.next_claim_at
            .filter(|_| !is_stopping && self.get_claim_capacity() > 0)
            .map(|claim_at| claim_at.max(not_before))
    }

    fn get_next_store_request_time(&self, is_stopping: bool) -> Option<Instant> {
        if !self.settlements.is_empty() {
            return Some(self.store_retry_at);
        }
        let renewal =
            self.in_flight_leases.values().min().map(|renewed| *renewed + LEASE_RENEWAL_INTERVAL);
        renewal
            .into_iter()
            .chain(self.get_next_claim_time(is_stopping))
            .min()
            .map(|due| due.max(self.store_retry_at))
    }

    fn start_store_request(
        &mut self,
        is_stopping: bool,
    ) -> BoxFuture<'static, CompletedStoreRequest> {
        let now = Instant::now();
        // A settlement can unblock a held delivery, and claiming in the same transaction saves a commit.
        let can_claim = !is_stopping && self.held_until <= now;
        let count_max = if can_claim {
            self.get_claim_capacity().min(self.throttle.count_available_permits(now))
        } else {
            0
        };
        if count_max > 0 {
            self.next_claim_at = None;
        }
        if self
            .queue
            .front()
            .is_some_and(|(_, claimed_at)| now - *claimed_at > LEASE_RENEWAL_INTERVAL)
        {
            self.release_queued_leases();
        }
        let pending = PendingStoreRequest {
            started_at: now,
            settlements: std::mem::take(&mut self.settlements),
            pause_reason: self.pause_reason.take(),
            is_claiming: count_max > 0,
        };
        let mut settlements = pending.settlements.clone();
        for (lease, renewed_at) in self
            .in_flight_leases
            .iter_mut()
            .filter(|(_, renewed_at)| now - **renewed_at >= LEASE_RENEWAL_INTERVAL)
        {
            settlements.push(Settlement {
                lease: *lease,
                transition: Transition::Renew(LEASE_DURATION),
                attempt: None,
            });
            *renewed_at = now;
        }
        let request = SettleAndClaimRequest {
            settlements,
            pause_reason: pending.pause_reason.clone(),
            link_report: self.transport.get_link_report(),
            count_max,
            ..SettleAndClaimRequest::new(self.destination.clone())
        };
        let store = self.store.clone();
        async move { (pending, store.settle_and_claim(request).await) }.boxed()
    }

    fn handle_store_response(
        &mut self,
        pending: PendingStoreRequest,
        result: Result<SettleAndClaimResponse, StoreError>,
    ) {
        let now = Instant::now();
        let Ok(claimed) = result else {
            // If the commit did succeed, these leases are invalid and settling them again has no effect.
            self.settlements.extend(pending.settlements);
            self.pause_reason = self.pause_reason.take().or(pending.pause_reason);
            self.store_retry_at = now + STORE_RETRY_DELAY;
            return self.schedule_claim(now);
        };
        if claimed.is_link_stale {
            self.transport.invalidate_link();
        }
        self.clock = (claimed.now_ms, now);
        self.throttle.consume_permits(claimed.deliveries.len(), pending.started_at);
        self.claimed_bytes += claimed.deliveries.iter().map(|work| work.body.len()).sum::<usize>();
        self.queue.extend(claimed.deliveries.into_iter().map(|work| (work, pending.started_at)));
        if claimed.pause_reason.is_some() || self.pause_reason.is_some() || self.held_until > now {
            self.release_queued_leases();
        }
        let poll_interval = self.store.is_shared().then_some(CLUSTER_POLL_INTERVAL);
        if let Some(wait) =
            claimed.next_due.into_iter().chain(poll_interval).min().filter(|_| pending.is_claiming)
        {
            self.schedule_claim(now + wait);
        }
    }

    fn schedule_claim(&mut self, deadline: Instant) {
        self.next_claim_at =
            Some(self.next_claim_at.map_or(deadline, |scheduled| scheduled.min(deadline)));
    }

    fn now_ms(&self) -> i64 {
        self.clock.0 + self.clock.1.elapsed().as_millis() as i64
    }
}
