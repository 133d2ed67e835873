use std::time::Duration;

/// The status of a deposit that got 202 and has no legs yet.
const AWAITING_LIQUIDITY: &str = "awaiting_liquidity";

/// The schedule in the gateway's guide. The last delay repeats.
const AWAITING_DELAY_SECONDS: [u64; 4] = [3, 5, 10, 30];
/// Multiples of `poll_after`, for an open order that webhooks should update. An expired deposit stays open
/// for a day, so the delays grow.
const BACKOFF_FACTORS: [u32; 4] = [1, 2, 6, 12];

/// Returns the delay before the next poll of an open order that was polled `poll_count` times since it last
/// changed.
pub fn calculate_poll_delay(status: &str, poll_count: usize, poll_after: Duration) -> Duration {
    match status {
        AWAITING_LIQUIDITY => Duration::from_secs(AWAITING_DELAY_SECONDS[poll_count.min(3)]),
        _ => poll_after.saturating_mul(BACKOFF_FACTORS[poll_count.min(3)]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awaiting_orders_follow_the_guide_and_other_orders_back_off() {
        let poll_after = Duration::from_secs(300);
        let list_delays = |status| {
            [0, 1, 2, 3, 4]
                .map(|poll_count| calculate_poll_delay(status, poll_count, poll_after).as_secs())
        };
        assert_eq!(list_delays(AWAITING_LIQUIDITY), [3, 5, 10, 30, 30]);
        assert_eq!(list_delays("matched"), [300, 600, 1800, 3600, 3600]);
    }
}
