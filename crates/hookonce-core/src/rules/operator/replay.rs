//! Sending a completed delivery again. The replay is a new delivery with the same bytes.

use crate::delivery::{Delivery, DeliveryState, ReasonCode};
use crate::key::Key;
use crate::rules::TransactionContext;
use crate::settings::Destination;

#[derive(Clone, Copy, Debug, Default)]
pub struct ReplayOptions {
    /// Gives it a new id, so that a receiver which has acted on it acts again.
    pub new_effect: bool,
    /// Sends it although its object has a newer version.
    pub old_versions: bool,
}

/// What a delivery and its earlier replays have done under one id.
#[derive(Clone, Copy, Default)]
pub struct EffectHistory {
    /// Upper bound on the number of past and future effects.
    effect_count_max: i64,
    /// The start time of the first possible effect.
    first_effect_ms: Option<i64>,
    is_applied_manually: bool,
}

pub struct ReplayContext<'a> {
    /// Absent if it is no longer in the settings.
    pub destination: Option<&'a Destination>,
    /// The history of the delivery's earlier replays.
    pub history: EffectHistory,
    /// When an operator last accepted the destination's database without some of its receipts.
    pub database_accepted_ms: Option<i64>,
    pub is_event_body_stored: bool,
    /// The object's newest version, if it belongs to another event.
    pub newer_version: Option<&'a str>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReplayError {
    #[error("it is still outstanding under its own id; retry it")]
    Outstanding,
    #[error("it never had a body to send")]
    NoBody,
    #[error("its content was erased")]
    Erased,
    #[error("its body has been pruned")]
    Pruned,
    #[error("a balance's delta is never a new effect, or the deltas would not add up")]
    DeltaAsNewEffect,
    #[error("its delta was applied by hand or taken out of the balance, so it would count twice")]
    DeltaDiscarded,
    #[error(
        "it was applied by hand, so nothing would stop a second effect; pass `--new-effect` if you want one"
    )]
    AppliedManually,
    #[error(
        "destination `{0}` may have it already, and can count a second copy; pass `--new-effect` to send it anyway"
    )]
    MayCountTwice(String),
    #[error(
        "`resume` has since accepted the database as having it, perhaps without its receipt, so it could count twice; if it is lacking, use `hookonce repair --since`"
    )]
    AcceptedWithoutReceipt,
    #[error("its object is now at version {0}; pass `--old-versions` to send it anyway")]
    NewerVersion(String),
    #[error("its destination is no longer in the settings")]
    NoDestination,
}

impl EffectHistory {
    pub fn add_delivery(&mut self, delivery: &Delivery) {
        let was_sent = delivery.state == DeliveryState::Delivered
            && delivery.reason_code != Some(ReasonCode::DryRun);
        // A replay's count includes those of the rows before it.
        let effect_count =
            delivery.unknown_outcome_count + i64::from(was_sent || delivery.state.is_outstanding());
        let started_ms = delivery.first_claimed_ms.unwrap_or(delivery.created_ms);
        let started_ms = (effect_count > 0).then_some(started_ms);
        self.effect_count_max = self.effect_count_max.max(effect_count);
        self.first_effect_ms = self.first_effect_ms.into_iter().chain(started_ms).min();
        self.is_applied_manually |= delivery.reason_code == Some(ReasonCode::AppliedManually);
    }
}

pub fn plan_replay(
    original: Delivery,
    options: ReplayOptions,
    mut context: ReplayContext,
    transaction: &mut TransactionContext,
) -> Result<Delivery, ReplayError> {
    context.history.add_delivery(&original);
    let destination = validate_replay(&original, options, &context)?;
    let seq = transaction.allocate_seq();
    // Include the time, since a restored store reuses sequence numbers.
    let build_id = |key: Key| {
        key.derive_delivery_id(&[&original.id, &format!("{seq} {}", transaction.now_ms)])
    };
    let new_id = Key::from_delivery_id(&original.id).filter(|_| options.new_effect).map(build_id);
    // What an earlier attempt may have done still counts for the same id.
    let history = if new_id.is_none() { context.history } else { EffectHistory::default() };
    Ok(Delivery {
        seq,
        first_claimed_ms: history.first_effect_ms,
        unknown_outcome_count: history.effect_count_max,
        id: new_id.unwrap_or(original.id),
        destination: destination.name.clone(),
        is_dry_run: destination.is_dry_run(),
        replay_of: Some(original.seq),
        event: original.event,
        route: original.route,
        ordering_key: original.ordering_key,
        effect: original.effect,
        amount: original.amount,
        body: original.body,
        size_bytes: original.size_bytes,
        due_ms: transaction.now_ms,
        created_ms: transaction.now_ms,
        ..Delivery::default()
    })
}

fn validate_replay<'a>(
    original: &Delivery,
    options: ReplayOptions,
    context: &ReplayContext<'a>,
) -> Result<&'a Destination, ReplayError> {
    let is_delta = original.amount.is_some();
    let error = match (context.destination, context.newer_version) {
        _ if original.state.is_outstanding() => ReplayError::Outstanding,
        _ if original.is_placeholder || original.awaited_contact.is_some() => ReplayError::NoBody,
        _ if original.is_erased => ReplayError::Erased,
        _ if !context.is_event_body_stored => ReplayError::Pruned,
        _ if is_delta && options.new_effect => ReplayError::DeltaAsNewEffect,
        _ if is_delta && original.state == DeliveryState::Discarded => ReplayError::DeltaDiscarded,
        _ if context.history.is_applied_manually && !options.new_effect => {
            ReplayError::AppliedManually
        }
        _ if original.state == DeliveryState::Delivered
            && context
                .database_accepted_ms
                .is_some_and(|accepted_ms| original.changed_ms <= accepted_ms)
            && !options.new_effect =>
        {
            ReplayError::AcceptedWithoutReceipt
        }
        (_, Some(version)) if !options.old_versions => ReplayError::NewerVersion(version.into()),
        (None, _) => ReplayError::NoDestination,
        (Some(destination), _)
            if destination.may_count_duplicates()
                && context.history.effect_count_max > 0
                && !options.new_effect =>
        {
            ReplayError::MayCountTwice(destination.name.clone())
        }
        (Some(destination), _) => return Ok(destination),
    };
    Err(error)
}
