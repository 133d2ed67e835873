//! Retrying, rendering and discarding an outstanding delivery.

use super::{ReplayOptions, Selection};
use crate::delivery::{Delivery, DeliveryState, ReasonCode, Seq};
use crate::rules::receipts::ReceiptKind;
use crate::rules::{Contacts, PreparedEvent, render_delivery_body};
use crate::settings::{Destination, DestinationConfig, Route};

#[derive(Clone, Copy, Debug)]
pub enum OperatorAction {
    /// Makes a delivery due now, with a new retry schedule. For a placeholder, routes its event again.
    Retry,
    /// As `Retry`, with the body rendered again from the current `body` setting.
    Render,
    /// Sends a completed delivery again, and retries an outstanding one.
    Replay(ReplayOptions),
    /// Completes an outstanding delivery without sending it. A delta requires [`AppliedStatus`].
    Discard(Option<AppliedStatus>),
}

/// Whether the operator has applied a delivery manually.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppliedStatus {
    Manually,
    NotApplied,
}

/// The status of a delivery's receipt in the destination's database.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ReceiptStatus {
    /// No [`ReceiptQuery`] applies.
    #[default]
    NotQueried,
    /// The discard is recorded in the database, so no further attempt can have an effect.
    Written,
    Absent,
    Present,
    Unreadable(String),
    /// The delivery was attempted after its receipt was queried.
    Outdated,
}

/// The access to a receipt that must precede a discard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiptQuery {
    /// Records the discard, which stops an attempt in flight and survives a restore of the store.
    Write { kind: ReceiptKind, total: Option<i64> },
    /// Only reads, so that the delivery can still be replayed.
    Probe,
}

pub struct ActionContext<'a> {
    /// Absent if it is no longer in the settings.
    pub destination: Option<&'a Destination>,
    pub selection: Selection,
    pub receipt: &'a ReceiptStatus,
    pub now_ms: i64,
}

#[derive(Debug)]
pub enum ActionPlan {
    /// Replace the delivery's row. Nothing else changes.
    Update(Box<Delivery>),
    /// Route the placeholder's event again through its route.
    Reroute,
    /// Call [`rerender_delivery`].
    Render,
    /// Discard it after [`release_once_key`](super::release_once_key).
    DiscardAndReleaseKey,
    /// Call [`plan_rollback`](super::plan_rollback).
    DiscardAndRollBack,
}

/// Each message follows "delivery N".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ActionError {
    #[error("is already {}", .0.name())]
    Completed(DeliveryState),
    #[error("is being sent; repeat the action when that attempt has ended")]
    InFlight,
    #[error("waits behind an earlier one of its object; retry or discard that one")]
    Blocked,
    #[error("is held for a stale event, so it is sent only by its number: `hookonce retry {0}`")]
    HeldForNumber(Seq),
    #[error(
        "stands for a route that made no delivery, so no key or sum would record what you applied; pause its destination, retry it, then discard the new delivery as applied"
    )]
    PlaceholderApplied,
    #[error(
        "changes a balance by {0}; pass `--applied` if that was applied by hand, or `--not-applied`"
    )]
    AppliedUnspecified(i64),
    #[error(
        "was applied: the database has its receipt. Run `hookonce retry {0}` to record that, which applies nothing again"
    )]
    AlreadyApplied(Seq),
    #[error(
        "had an attempt with an unknown outcome, so it may be applied, and its receipt cannot be read: {0}"
    )]
    ReceiptUnreadable(String),
    #[error(
        "needs a receipt to be discarded as applied, or a restored store would apply it again, and none can be written: {0}"
    )]
    ReceiptUnwritable(String),
    #[error(
        "had an attempt with an unknown outcome, so its receiver may have acted on the stored body, and its id cannot get another"
    )]
    BodyMayBeReceived,
    #[error("is a replay, which always has the body of its original")]
    ReplayBodyFixed,
    #[error("cannot be rendered again: {0}")]
    RenderFailed(String),
}

impl OperatorAction {
    /// As the audit log records it.
    pub fn get_audit_name(self) -> &'static str {
        match self {
            OperatorAction::Retry => "retry",
            OperatorAction::Render => "retry with a new body",
            OperatorAction::Replay(ReplayOptions { new_effect: true, .. }) => {
                "replay as a new effect"
            }
            OperatorAction::Replay(ReplayOptions { old_versions: true, .. }) => {
                "replay, old versions too"
            }
            OperatorAction::Replay(_) => "replay",
            OperatorAction::Discard(None) => "discard",
            OperatorAction::Discard(Some(AppliedStatus::Manually)) => "discard as applied by hand",
            OperatorAction::Discard(Some(AppliedStatus::NotApplied)) => "discard as not applied",
        }
    }
}

/// For a delivery to a destination with receipts. Nothing is queried for a discard that is rejected.
pub fn plan_receipt_query(
    delivery: &Delivery,
    applied: Option<AppliedStatus>,
    now_ms: i64,
) -> Option<ReceiptQuery> {
    if delivery.is_placeholder || validate_idle(delivery, now_ms).is_err() {
        return None;
    }
    match (applied, delivery.get_issued_amount()) {
        (Some(AppliedStatus::Manually), _) => Some(ReceiptQuery::Write {
            kind: ReceiptKind::ManuallyApplied,
            total: delivery.amount.map(|amount| amount.total),
        }),
        (Some(AppliedStatus::NotApplied), Some(amount)) => Some(ReceiptQuery::Write {
            kind: ReceiptKind::Discarded,
            total: Some(amount.total.wrapping_sub(amount.delta)),
        }),
        (_, None) if delivery.replay_of.is_none() && delivery.has_unknown_outcome() => {
            Some(ReceiptQuery::Probe)
        }
        _ => None,
    }
}

/// A replay of a completed delivery is planned by [`plan_replay`](super::plan_replay) instead.
pub fn plan_action(
    delivery: &Delivery,
    action: OperatorAction,
    context: &ActionContext,
) -> Result<ActionPlan, ActionError> {
    match validate_idle(delivery, context.now_ms) {
        Err(ActionError::InFlight) if *context.receipt == ReceiptStatus::Written => {}
        result => result?,
    }
    match action {
        OperatorAction::Discard(applied) => plan_discard(delivery, applied, context),
        _ if delivery.reason_code == Some(ReasonCode::StaleHeld)
            && context.selection == Selection::ByFilter =>
        {
            Err(ActionError::HeldForNumber(delivery.seq))
        }
        _ if delivery.is_placeholder => Ok(ActionPlan::Reroute),
        OperatorAction::Render if delivery.replay_of.is_some() => Err(ActionError::ReplayBodyFixed),
        OperatorAction::Render if delivery.is_erased => {
            Err(ActionError::RenderFailed("its event was erased".into()))
        }
        OperatorAction::Render if may_have_been_received(delivery, context.destination) => {
            Err(ActionError::BodyMayBeReceived)
        }
        OperatorAction::Render => Ok(ActionPlan::Render),
        _ if delivery.state == DeliveryState::Blocked => Err(ActionError::Blocked),
        _ => Ok(ActionPlan::Update(Box::new(schedule_retry(delivery.clone(), context.now_ms)))),
    }
}

/// Renders `delivery` from the current `body` setting, with the same id, `delta` and `total`.
pub fn rerender_delivery(
    delivery: &Delivery,
    route: &Route,
    prepared_event: &PreparedEvent,
    is_stale: bool,
    contacts: &Contacts,
    now_ms: i64,
) -> Result<Delivery, ActionError> {
    let mut rendered = Delivery { body: None, ..delivery.clone() };
    if rendered.state != DeliveryState::Blocked {
        rendered = schedule_retry(rendered, now_ms);
    }
    render_delivery_body(
        &mut rendered,
        route,
        prepared_event.build_hook(is_stale),
        contacts,
        now_ms,
    )
    .map_err(ActionError::RenderFailed)?;
    Ok(rendered)
}

fn validate_idle(delivery: &Delivery, now_ms: i64) -> Result<(), ActionError> {
    if !delivery.state.is_outstanding() {
        return Err(ActionError::Completed(delivery.state));
    }
    if delivery.lease.is_some() && delivery.due_ms > now_ms {
        return Err(ActionError::InFlight);
    }
    Ok(())
}

fn plan_discard(
    delivery: &Delivery,
    applied: Option<AppliedStatus>,
    context: &ActionContext,
) -> Result<ActionPlan, ActionError> {
    let discard =
        |reason, code| ActionPlan::Update(Box::new(delivery.clone().into_discarded(reason, code)));
    match (applied, context.receipt) {
        (_, ReceiptStatus::Outdated) => return Err(ActionError::InFlight),
        (Some(AppliedStatus::Manually), _) if delivery.is_placeholder => {
            return Err(ActionError::PlaceholderApplied);
        }
        (Some(AppliedStatus::Manually), ReceiptStatus::Unreadable(cause)) => {
            return Err(ActionError::ReceiptUnwritable(cause.clone()));
        }
        (Some(AppliedStatus::Manually), _) => {
            return Ok(discard("applied by hand", Some(ReasonCode::AppliedManually)));
        }
        (_, ReceiptStatus::Present) => return Err(ActionError::AlreadyApplied(delivery.seq)),
        (_, ReceiptStatus::Unreadable(cause)) if delivery.has_unknown_outcome() => {
            return Err(ActionError::ReceiptUnreadable(cause.clone()));
        }
        _ => {}
    }
    // Only a new delivery can correct what such a destination has rejected.
    let frees_key = delivery.replay_of.is_none()
        && context.destination.is_some_and(Destination::may_count_duplicates);
    match (applied, delivery.get_issued_amount()) {
        (None, Some(amount)) => Err(ActionError::AppliedUnspecified(amount.delta)),
        (Some(_), Some(_)) => Ok(ActionPlan::DiscardAndRollBack),
        (Some(_), None) if frees_key => Ok(ActionPlan::DiscardAndReleaseKey),
        (_, None) => Ok(discard("discarded by an operator", None)),
    }
}

fn may_have_been_received(delivery: &Delivery, destination: Option<&Destination>) -> bool {
    let is_pulled = destination.is_some_and(|it| matches!(it.target, DestinationConfig::Pull));
    delivery.has_unknown_outcome() || (is_pulled && delivery.first_claimed_ms.is_some())
}

fn schedule_retry(delivery: Delivery, now_ms: i64) -> Delivery {
    Delivery {
        state: DeliveryState::Pending,
        due_ms: now_ms,
        retry_count: 0,
        // The operator accepts the risk of a second copy, so the resend window restarts.
        first_claimed_ms: delivery
            .first_claimed_ms
            .filter(|_| delivery.state != DeliveryState::InDoubt),
        ..delivery
    }
}
