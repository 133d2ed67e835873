//! Subtracting a delta that was never applied from its balance.
//!
//! A delivery's `delta` never changes, because an operator may already have applied it manually. A
//! later delta is kept or superseded, and one new delta, the correction, compensates for the
//! difference.

use foldhash::HashMap;

use crate::delivery::{Delivery, DeliveryState, DeltaAmount, ReasonCode, Seq};
use crate::key::Key;
use crate::rules::routing::{build_blank_delivery, issue_delta};
use crate::rules::{BalanceState, PreparedEvent, StateCache, TransactionContext};
use crate::settings::Route;

#[derive(Debug, Default)]
pub struct Rollback {
    /// The delta itself and those that it supersedes, as they are to be stored.
    pub discarded: Vec<Delivery>,
    /// Later deltas whose `total` has changed, so that their bodies must be rendered again.
    pub recalculated: Vec<Delivery>,
    pub correction: Option<Correction>,
}

/// The total that a later event of the object still requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Correction {
    ToTotal {
        total: i64,
        event: Seq,
        /// No delta after this event's was discarded, so the newest event has the same total.
        is_current: bool,
    },
    /// The later delta has been pruned.
    Unknown,
}

/// `known_deltas` are stored deltas of the same object and scope, in any state, oldest first.
/// A later one that is missing from them is treated as applied.
pub fn plan_rollback(
    delivery: &Delivery,
    cause: &str,
    known_deltas: &[Delivery],
    balance: &mut BalanceState,
    has_receipts: bool,
) -> Rollback {
    let mut rollback = Rollback::default();
    let Some(amount) = delivery.get_issued_amount() else { return rollback };
    let by_ordinal: HashMap<_, _> = known_deltas
        .iter()
        .filter_map(|delta| delta.get_issued_amount().map(|it| (it.ordinal, (delta, it))))
        .collect();
    // Receipts prove that a rejected attempt had no effect. Other receivers have seen its body.
    let is_unapplied = |later: &Delivery| {
        later.state.is_outstanding()
            && !later.has_unknown_outcome()
            && (has_receipts || later.first_claimed_ms.is_none())
    };
    let mut unapplied = Vec::new();
    let mut is_current = true;
    for ordinal in (amount.ordinal + 1..=balance.delta_count).rev() {
        let Some(&(later, later_amount)) = by_ordinal.get(&ordinal) else {
            rollback.correction.get_or_insert(Correction::Unknown);
            break;
        };
        if later.is_cancelled() {
            is_current &= later.reason_code != Some(ReasonCode::NotApplied);
            continue;
        }
        if later.event != delivery.event {
            let total = later_amount.total;
            rollback.correction.get_or_insert(Correction::ToTotal {
                total,
                event: later.event,
                is_current,
            });
        }
        if !is_unapplied(later) {
            break;
        }
        unapplied.push((later, later_amount));
    }
    let unapplied_sum = unapplied.iter().fold(0i64, |sum, (_, it)| sum.wrapping_add(it.delta));
    balance.total = balance.total.wrapping_sub(amount.delta).wrapping_sub(unapplied_sum);

    let reason = format!(
        "{cause}, so it is subtracted from its balance. A later event of its object, or a reroute, issues the difference again"
    );
    rollback.discarded.push(delivery.clone().into_discarded(&reason, Some(ReasonCode::NotApplied)));
    for (later, later_amount) in unapplied.into_iter().rev() {
        let total = balance.total.wrapping_add(later_amount.delta);
        let allowed_totals =
            balance.total.min(later_amount.total)..=balance.total.max(later_amount.total);
        // Supersede a correction for the same event, and any delta that would overshoot its own total.
        if later.event == delivery.event || !allowed_totals.contains(&total) {
            let reason = format!("superseded, since delivery {} was discarded", delivery.seq);
            rollback.discarded.push(later.clone().into_discarded(&reason, None));
            continue;
        }
        balance.total = total;
        if total != later_amount.total {
            let amount = Some(DeltaAmount { total, ..later_amount });
            rollback.recalculated.push(Delivery { amount, ..later.clone() });
        }
    }
    rollback.correction.take_if(
        |correction| matches!(correction, Correction::ToTotal { total, .. } if *total == balance.total),
    );
    rollback
}

/// Issues the delta that brings `object` to `total`, with a body made from stored event `event`.
pub fn issue_correction(
    route: &Route,
    object: Key,
    total: i64,
    (event, prepared_event): (Seq, &PreparedEvent),
    state_cache: &mut StateCache,
    transaction: &mut TransactionContext,
) -> Result<Delivery, String> {
    let blank = build_blank_delivery(route, event, transaction);
    let delta =
        issue_delta(blank, route, prepared_event.build_hook(false), object, total, state_cache)?;
    let ordering_key = state_cache.get_object_mut(object).ordering_key.filter(|_| route.ordered);
    Ok(Delivery { seq: transaction.allocate_seq(), ordering_key, ..delta })
}

/// The dead letter for a correction that cannot be issued, so that the wrong total stays visible.
pub fn report_failed_correction(
    route: &Route,
    object: Key,
    event: Seq,
    cause: &str,
    transaction: &mut TransactionContext,
) -> Delivery {
    let seq = transaction.allocate_seq();
    let reason = format!(
        "the balance may differ from its object's newest state, and no correction can be issued: {cause}. Reroute the object's newest event or have it sent again, then discard this delivery"
    );
    Delivery {
        seq,
        id: object.derive_delivery_id(&["unrouted", &route.name, &seq.to_string()]),
        state: DeliveryState::Dead,
        reason: Some(reason),
        is_placeholder: true,
        ..build_blank_delivery(route, event, transaction)
    }
}
