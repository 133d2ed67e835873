//! Determines which new deliveries a lost store may already have sent, for destinations without
//! receipts.

use serde::{Deserialize, Serialize};

use crate::delivery::Delivery;

/// The period that a store lost in a rollback. Its JSON form is stored.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LostPeriod {
    /// The time of the backup, or 0 if that is unknown.
    pub start_ms: i64,
    /// When the rollback was noticed.
    pub end_ms: i64,
    /// When the operator resumed the destination. Absent while senders resend the lost events.
    pub resumed_ms: Option<i64>,
}

impl LostPeriod {
    /// The earliest time at which the lost store may have sent `delivery`, unless it cannot have.
    /// An event without its own time counts as resent if it arrived before the destination was resumed.
    pub fn find_earliest_send_ms(
        &self,
        delivery: &Delivery,
        event_time_ms: Option<i64>,
        received_ms: i64,
    ) -> Option<i64> {
        let is_first_attempt = delivery.first_claimed_ms.is_none()
            && delivery.unknown_outcome_count == 0
            && delivery.replay_of.is_none();
        match event_time_ms {
            _ if !is_first_attempt || delivery.is_dry_run => None,
            Some(time_ms) => (time_ms <= self.end_ms).then_some(time_ms),
            None => self
                .resumed_ms
                .is_none_or(|resumed_ms| received_ms <= resumed_ms)
                .then_some(self.start_ms),
        }
    }
}
