//! A delivery of one effect to one destination, and its state transitions.

use std::time::Duration;

use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::key::Key;
use crate::settings::Period;

/// A sequence number. Events, deliveries and leases share one increasing sequence.
pub type Seq = i64;

/// Maximum length of `Delivery::history`, which retains the first attempt and the latest ones.
const HISTORY_MAX: usize = 20;
/// Upper bound for `Retry-After`, since a larger value is probably an error.
const RETRY_AFTER_MAX: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delivery {
    pub seq: Seq,
    pub id: String,
    pub event: Seq,
    pub route: String,
    pub destination: String,
    pub state: DeliveryState,
    /// The reason for `state`, if it needs an explanation.
    pub reason: Option<String>,
    /// The part of `reason` that the rules depend on.
    pub reason_code: Option<ReasonCode>,
    /// The earliest time of the next claim. While `lease` is set, this is the lease's expiry time.
    pub due_ms: i64,
    pub lease: Option<Seq>,
    /// Deliveries with the same destination and ordering key are sent one at a time, in `seq` order.
    pub ordering_key: Option<Seq>,
    /// The `once` value, or the object of a balance.
    pub effect: Option<String>,
    pub amount: Option<DeltaAmount>,
    /// Absent when the event's own bytes are sent.
    pub body: Option<Bytes>,
    /// The size of what is sent, so that a claim can be bounded before bodies are read.
    pub size_bytes: i64,
    /// The key of a missing contact that is required to render `body`.
    pub awaited_contact: Option<Key>,
    /// It is a placeholder for a route that produced no delivery, so there is nothing to send.
    pub is_placeholder: bool,
    /// Its event's content was withdrawn, so `body` is dropped on completion.
    pub is_erased: bool,
    /// The original delivery, if this is a replay. A replay does not count towards a balance's total.
    pub replay_of: Option<Seq>,
    /// It was created while its destination was in a dry run, so it is never sent.
    pub is_dry_run: bool,
    pub attempt_count: i64,
    /// The number of consumed entries of the destination's `retry` schedule.
    pub retry_count: i64,
    /// The number of attempts that may have had an effect without confirmation: timeouts and crashes.
    pub unknown_outcome_count: i64,
    pub history: Vec<Attempt>,
    pub created_ms: i64,
    pub first_claimed_ms: Option<i64>,
    pub changed_ms: i64,
}

/// The amounts of a `balance` delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaAmount {
    pub delta: i64,
    pub total: i64,
    /// The 1-based index among the deltas of its object and scope.
    pub ordinal: i64,
}

named_enum! {
    #[derive(Default)]
    #[schemars(rename = "State")]
    pub enum DeliveryState {
        #[default]
        Pending = "pending",
        /// Pending, but blocked by an earlier delivery of its object.
        Blocked = "held",
        Dead = "dead",
        /// Whether it had its effect is unknown, so an operator must resolve it.
        InDoubt = "in_doubt",
        Delivered = "delivered",
        Discarded = "discarded",
    }
}

named_enum! {
    /// The stored reasons that affect later decisions. The accompanying `reason` text is only
    /// displayed.
    pub enum ReasonCode {
        /// A discarded delivery whose effect an operator applied.
        AppliedManually = "applied_by_hand",
        /// A discarded delta that was subtracted from its balance.
        NotApplied = "not_applied",
        /// A delivery that was marked as delivered without being sent.
        DryRun = "dry_run",
        /// A placeholder for a stale event whose `once` key is free.
        StaleHeld = "stale_held",
        /// A placeholder for a route that failed on an event which was already stale.
        FailedWhileStale = "failed_while_stale",
        /// A placeholder for an event that left a restored balance unchanged.
        BalanceUnverified = "balance_unverified",
        /// A quarantined event that may duplicate an earlier one.
        PossibleReplay = "possible_replay",
    }
}

impl DeliveryState {
    pub fn is_outstanding(self) -> bool {
        !matches!(self, DeliveryState::Delivered | DeliveryState::Discarded)
    }

    /// The user-visible state, in which `Blocked` is reported as `Pending`.
    pub fn to_public(self) -> DeliveryState {
        if self == DeliveryState::Blocked { DeliveryState::Pending } else { self }
    }
}

/// One delivery attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Attempt {
    /// The completion time, in Unix milliseconds. Set by the store.
    pub at_ms: i64,
    pub took_ms: i64,
    /// The HTTP status, if there was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The start of the response, or the error.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// Whether the attempt failed with an unknown outcome, so that it may have had its effect.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unknown: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<AttemptCode>,
}

/// The results of an attempt that affect later decisions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AttemptCode {
    /// Nothing was sent.
    DryRun,
    /// The destination rejected its batch, so it is sent alone from now on.
    BatchRejected,
    /// A resend was held for an operator, after this many unknown outcomes.
    ResendHeld(i64),
}

/// The classification of a destination's response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttemptOutcome {
    Accepted,
    /// This delivery failed, and may succeed later.
    Failed {
        retry_after: Option<Duration>,
    },
    /// The destination or its proxy is overloaded or too slow. A single delivery can cause this.
    Unavailable {
        retry_after: Option<Duration>,
    },
    /// The connection failed, which cannot be caused by the delivery.
    Unreachable,
    /// Nothing can be delivered at present, for a reason unrelated to this delivery.
    Postponed(Duration),
    /// A permanent failure: the delivery cannot succeed unchanged.
    Rejected,
    InDoubt,
    /// The destination accepts no further deliveries until an operator resumes it.
    Gone,
}

/// The state transition of a leased delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    Delivered,
    /// Consumes one entry of the `retry` schedule.
    Retry(Duration),
    /// Releases the lease without incrementing `retry_count`.
    Release(Duration),
    /// Extends the lease to this duration from now.
    Renew(Duration),
    Dead,
    InDoubt,
}

/// `jitter` is a random value from -100 to 100 that changes the delay by up to 10% in either direction.
pub fn get_next_transition(
    outcome: &AttemptOutcome,
    retry_delays: &[Period],
    retry_count: i64,
    jitter: i8,
) -> Transition {
    let jittered = |delay: &Period| delay.0 * (1000 + i32::from(jitter)) as u32 / 1000;
    match (outcome, retry_delays.get(retry_count as usize)) {
        (AttemptOutcome::Accepted, _) => Transition::Delivered,
        (AttemptOutcome::Postponed(delay), _) => Transition::Release(*delay),
        (AttemptOutcome::Gone, _) => Transition::Release(Duration::ZERO),
        (AttemptOutcome::InDoubt, _) => Transition::InDoubt,
        (AttemptOutcome::Rejected, _) | (_, None) => Transition::Dead,
        (AttemptOutcome::Unreachable, Some(delay)) => Transition::Retry(jittered(delay)),
        (
            AttemptOutcome::Failed { retry_after } | AttemptOutcome::Unavailable { retry_after },
            Some(delay),
        ) => Transition::Retry(
            jittered(delay).max(retry_after.unwrap_or_default().min(RETRY_AFTER_MAX)),
        ),
    }
}

impl Delivery {
    /// The amount that counts towards the balance's total, or `None` for a replay.
    pub fn get_issued_amount(&self) -> Option<DeltaAmount> {
        self.amount.filter(|_| self.replay_of.is_none())
    }

    /// Whether `scope` issued this delta. A delta's id is derived from its scope and ordinal.
    pub fn is_delta_of(&self, scope: &str) -> bool {
        self.get_issued_amount().is_some_and(|amount| {
            let id_end = Key::derive_id_suffix(&[scope, &amount.ordinal.to_string()]);
            Key::parse_id_suffix(&self.id) == Some(id_end)
        })
    }

    /// Whether an attempt, finished or not, may have had its effect.
    pub fn has_unknown_outcome(&self) -> bool {
        self.unknown_outcome_count > 0 || self.lease.is_some()
    }

    /// Whether it was discarded without having its effect.
    pub fn is_cancelled(&self) -> bool {
        self.state == DeliveryState::Discarded
            && self.reason_code != Some(ReasonCode::AppliedManually)
    }

    pub fn into_discarded(self, reason: &str, reason_code: Option<ReasonCode>) -> Delivery {
        let reason = Some(reason.into());
        Delivery { state: DeliveryState::Discarded, reason, reason_code, lease: None, ..self }
    }

    pub fn apply_transition(
        &mut self,
        transition: Transition,
        attempt: Option<Attempt>,
        now_ms: i64,
    ) {
        if let Some(attempt) = attempt {
            self.attempt_count += 1;
            self.unknown_outcome_count += i64::from(attempt.unknown);
            let is_plain_success = transition == Transition::Delivered && attempt.detail.is_empty();
            self.reason = (!is_plain_success).then(|| attempt.format_summary());
            self.reason_code =
                (attempt.code == Some(AttemptCode::DryRun)).then_some(ReasonCode::DryRun);
            if self.history.len() == HISTORY_MAX {
                self.history.remove(1);
            }
            self.history.push(Attempt { at_ms: now_ms, ..attempt });
        }
        let (state, delay) = match transition {
            Transition::Retry(delay) | Transition::Release(delay) | Transition::Renew(delay) => {
                (DeliveryState::Pending, delay)
            }
            Transition::Delivered => (DeliveryState::Delivered, Duration::ZERO),
            Transition::Dead => (DeliveryState::Dead, Duration::ZERO),
            Transition::InDoubt => (DeliveryState::InDoubt, Duration::ZERO),
        };
        self.retry_count += i64::from(matches!(transition, Transition::Retry(_)));
        self.lease = self.lease.filter(|_| matches!(transition, Transition::Renew(_)));
        (self.state, self.due_ms) = (state, now_ms.saturating_add(delay.as_millis() as i64));
    }
}

impl Attempt {
    pub fn format_summary(&self) -> String {
        match self.status {
            Some(status) if self.detail.is_empty() => format!("HTTP {status}"),
            Some(status) => format!("HTTP {status}: {}", self.detail),
            None => self.detail.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_follow_retry_schedule_until_dead() {
        let retry_delays = [Period::from_seconds(10), Period::from_seconds(60)];
        let seconds = Duration::from_secs;
        let failed =
            |after: Option<u64>| AttemptOutcome::Failed { retry_after: after.map(seconds) };
        for (outcome, retry_count, jitter, expected) in [
            (failed(None), 0, -100, Transition::Retry(seconds(9))),
            (failed(None), 1, 100, Transition::Retry(seconds(66))),
            (failed(Some(30)), 0, -100, Transition::Retry(seconds(30))),
            (failed(Some(u64::MAX)), 0, 0, Transition::Retry(RETRY_AFTER_MAX)),
            (failed(None), 2, 0, Transition::Dead),
            (AttemptOutcome::Gone, 2, 0, Transition::Release(Duration::ZERO)),
        ] {
            assert_eq!(get_next_transition(&outcome, &retry_delays, retry_count, jitter), expected);
        }
    }
}
