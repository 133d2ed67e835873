//! One destination's rate limiter and circuit breaker.

use std::time::Duration;

use hookonce_core::delivery::{AttemptOutcome, Seq};
use hookonce_core::settings::DeliveryPolicy;
use tokio::time::Instant;

/// The breaker opens once this many distinct deliveries in a row find the destination unavailable.
const BREAKER_FAILURE_THRESHOLD: usize = 5;
/// The limit on credit for unused time, which covers a claim's latency and allows no burst.
const RATE_CREDIT_MAX: Duration = Duration::from_millis(50);

pub struct DestinationThrottle {
    /// The time between two attempts, if there is a rate limit.
    interval: Option<Duration>,
    next_permit_at: Instant,
    /// The time between probes. Without retries there are no attempts to save, and no breaker.
    probe_interval: Option<Duration>,
    /// The deliveries that have failed since the destination was last available.
    failed_deliveries: Vec<Seq>,
}

impl DestinationThrottle {
    pub fn new(policy: &DeliveryPolicy) -> DestinationThrottle {
        DestinationThrottle {
            interval: policy.rate.map(|rate| rate.interval),
            next_permit_at: Instant::now(),
            probe_interval: policy.retry.first().map(|wait| wait.0),
            failed_deliveries: Vec::new(),
        }
    }

    /// While the breaker is open, one delivery at a time is sent, as a probe.
    pub fn is_down(&self) -> bool {
        self.failed_deliveries.len() == BREAKER_FAILURE_THRESHOLD
    }

    /// With a rate limit, claimed deliveries must start immediately, or they would be sent in a burst.
    pub fn is_rate_limited(&self) -> bool {
        self.interval.is_some()
    }

    pub fn next_permit_at(&self) -> Instant {
        self.next_permit_at
    }

    /// How many attempts the rate limit lets start at `now`.
    pub fn count_available_permits(&self, now: Instant) -> usize {
        let Some(interval) = self.interval else { return usize::MAX };
        let unused = now.checked_duration_since(self.next_permit_at);
        unused.map_or(0, |unused| {
            1 + (unused.min(RATE_CREDIT_MAX).as_nanos() / interval.as_nanos()) as usize
        })
    }

    pub fn consume_permits(&mut self, count: usize, claimed_at: Instant) {
        if let Some(interval) = self.interval.filter(|_| count > 0) {
            let unused =
                claimed_at.saturating_duration_since(self.next_permit_at).min(RATE_CREDIT_MAX);
            self.next_permit_at = claimed_at - unused + interval * count as u32;
        }
    }

    /// Updates the breaker. Returns the outcome to apply to `delivery`, and the destination's backoff.
    pub fn record_outcome(
        &mut self,
        delivery: Seq,
        outcome: AttemptOutcome,
    ) -> (AttemptOutcome, Option<Duration>) {
        match outcome {
            AttemptOutcome::Unreachable | AttemptOutcome::Unavailable { .. } => {
                let is_new_failure = !self.is_down() && !self.failed_deliveries.contains(&delivery);
                self.failed_deliveries
                    .extend(self.probe_interval.filter(|_| is_new_failure).map(|_| delivery));
            }
            AttemptOutcome::Postponed(_) | AttemptOutcome::Rejected => {}
            _ => self.failed_deliveries.clear(),
        }
        let backoff = self.probe_interval.filter(|_| self.is_down());
        match outcome {
            // Any other failure may be specific to this delivery, so even a probe keeps its retry
            // schedule.
            AttemptOutcome::Unreachable if backoff.is_some() => {
                (AttemptOutcome::Postponed(Duration::ZERO), backoff)
            }
            outcome => (outcome, backoff),
        }
    }
}

#[cfg(test)]
mod tests {
    use hookonce_core::settings::Rate;

    use super::*;

    #[test]
    fn breaker_opens_only_after_consecutive_failures_of_distinct_deliveries() {
        let mut throttle = DestinationThrottle::new(&DeliveryPolicy::default());
        for delivery in [1, 1, 1, 1, 1, 1, 2, 3, 4] {
            assert_eq!(
                throttle.record_outcome(delivery, AttemptOutcome::Unreachable),
                (AttemptOutcome::Unreachable, None)
            );
        }
        throttle.record_outcome(5, AttemptOutcome::Failed { retry_after: None });
        (1..5).for_each(|delivery| {
            assert_eq!(throttle.record_outcome(delivery, AttemptOutcome::Unreachable).1, None)
        });
        let postponed = (AttemptOutcome::Postponed(Duration::ZERO), Some(Duration::from_secs(5)));
        assert_eq!(throttle.record_outcome(5, AttemptOutcome::Unreachable), postponed);
        let unavailable = AttemptOutcome::Unavailable { retry_after: None };
        assert_eq!(throttle.record_outcome(6, unavailable.clone()), (unavailable, postponed.1));
        assert_eq!(
            throttle.record_outcome(7, AttemptOutcome::Accepted),
            (AttemptOutcome::Accepted, None)
        );
    }

    #[test]
    fn rate_limit_is_reached_and_not_exceeded_after_idle_period() {
        for (rate, expected) in [("1000/s", 10_000), ("120/m", 20), ("5/10s", 5)] {
            let rate = Some(Rate::try_from(rate.to_owned()).unwrap());
            let mut throttle =
                DestinationThrottle::new(&DeliveryPolicy { rate, ..DeliveryPolicy::default() });
            let start = Instant::now() + Duration::from_secs(3600);
            let mut sent_count = 0;
            for ms in (0..9_940).step_by(7) {
                let now = start + Duration::from_millis(ms);
                sent_count += throttle.count_available_permits(now);
                throttle.consume_permits(throttle.count_available_permits(now), now);
            }
            assert!(
                (expected - expected / 100..=expected).contains(&sent_count),
                "{rate:?}: {sent_count}"
            );
        }
    }
}
