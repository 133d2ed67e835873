//! Routing a stored event again.

use super::Selection;
use crate::delivery::{Delivery, ReasonCode, Seq};
use crate::rules::prepared_event::PlannedEffect;
use crate::rules::{EventDecision, EventOutcome, ObjectState, PreparedEvent, SkippedRoute};

#[derive(Clone, Debug)]
pub struct RerouteRequest {
    /// The one route to run. Default: all.
    pub route: Option<String>,
    pub selection: Selection,
    /// The operator accepts that an amount which was discarded as not applied is issued again.
    pub is_confirmed: bool,
}

/// Each message follows "event N".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RerouteError {
    #[error("may be a replay, so it is routed only by its number")]
    PossibleReplay,
    #[error(
        "is quarantined, so no route has seen it and route `{0}` alone would leave the others out; reroute it without `--route`"
    )]
    QuarantinedForOneRoute(String),
    #[error(
        "would issue {delta:+} through route `{route}`, although delivery {discarded} was discarded as not applied; to issue it, reroute the event by its number with `--yes`"
    )]
    IssuesDiscardedAmount { route: String, delta: i64, discarded: Seq },
}

pub fn validate_reroute(
    outcome: EventOutcome,
    reason_code: Option<ReasonCode>,
    request: &RerouteRequest,
) -> Result<(), RerouteError> {
    match (&request.route, request.selection) {
        // Selecting by filter, as after a corrected `check`, does not confirm that a possible replay is
        // genuine.
        (_, Selection::ByFilter) if reason_code == Some(ReasonCode::PossibleReplay) => {
            Err(RerouteError::PossibleReplay)
        }
        (Some(route), _) if outcome == EventOutcome::Quarantined => {
            Err(RerouteError::QuarantinedForOneRoute(route.clone()))
        }
        _ => Ok(()),
    }
}

/// Rejects an unconfirmed reroute of event `seq` that would issue what an operator discarded.
/// `load_deliveries` returns those of the event's object, and is called only if a delta is due.
pub fn validate_no_discarded_payment<E>(
    seq: Seq,
    prepared_event: &PreparedEvent,
    object: &ObjectState,
    load_deliveries: impl FnOnce() -> Result<Vec<Delivery>, E>,
) -> Result<Result<(), RerouteError>, E> {
    let is_newest =
        object.get_newest(&prepared_event.source).is_some_and(|(_, newest_seq)| newest_seq == seq);
    let due_deltas = prepared_event.plans.iter().filter_map(|plan| {
        let route = &prepared_event.source.routes[plan.route_index];
        let (Ok(PlannedEffect::Balance(total)), balance) =
            (&plan.effect, object.find_balance(route)?)
        else {
            return None;
        };
        (is_newest && *total != balance.total).then(|| (route, total.wrapping_sub(balance.total)))
    });
    let due_deltas: Vec<_> = due_deltas.collect();
    if due_deltas.is_empty() {
        return Ok(Ok(()));
    }
    let deliveries = load_deliveries()?;
    for (route, delta) in due_deltas {
        let is_discarded_delta = |delivery: &&Delivery| {
            delivery.reason_code == Some(ReasonCode::NotApplied)
                && delivery.is_delta_of(&route.scope)
        };
        if let Some(discarded) = deliveries.iter().rev().find(is_discarded_delta) {
            let route = route.name.clone();
            let discarded = discarded.seq;
            return Ok(Err(RerouteError::IssuesDiscardedAmount { route, delta, discarded }));
        }
    }
    Ok(Ok(()))
}

/// A polled state's id is not in its body, and a new id would make its effects new too. Only a
/// quarantined event is identified again, unless it was stored under a distinct id.
pub fn is_stored_id_final(seq: Seq, stored_id: &str, outcome: EventOutcome) -> bool {
    outcome != EventOutcome::Quarantined || stored_id.ends_with(&format!("#{seq}"))
}

/// Merges the event's earlier record into `decision`, and returns the completed placeholders to store.
/// `other_skipped_routes` are the entries of the routes that were not run.
pub fn finish_reroute(
    prepared_event: &PreparedEvent,
    decision: &mut EventDecision,
    previous_outcome: EventOutcome,
    other_skipped_routes: Vec<SkippedRoute>,
) -> Vec<Delivery> {
    let Some(reroute) = &prepared_event.reroute else { return Vec::new() };
    let mut completed = Vec::new();
    if matches!(decision.outcome, EventOutcome::Accepted | EventOutcome::Stale) {
        let replaced =
            reroute.placeholders.iter().filter(|it| !decision.kept_placeholders.contains(&it.seq));
        for placeholder in replaced {
            let successor = decision.deliveries.iter().find(|it| it.route == placeholder.route);
            let reason = match successor {
                Some(successor) => format!("replaced by delivery {}", successor.seq),
                None if decision.outcome == EventOutcome::Stale => {
                    "its event was routed again and made nothing, since it is stale".into()
                }
                None => "its event was routed again and made nothing".into(),
            };
            completed.push(placeholder.clone().into_discarded(&reason, None));
        }
    }
    if decision.outcome == EventOutcome::Duplicate {
        let original = std::mem::replace(&mut decision.seq, reroute.seq);
        decision.reason =
            Some(format!("once its id could be read, it proved a repeat of event {original}"));
    }
    // An event that was fresh on receipt stays `Accepted`; `skipped_routes` records the stale result.
    if (previous_outcome, decision.outcome) == (EventOutcome::Accepted, EventOutcome::Stale) {
        decision.outcome = EventOutcome::Accepted;
        decision.reason = None;
    }
    decision.skipped_routes.extend(other_skipped_routes);
    completed
}
