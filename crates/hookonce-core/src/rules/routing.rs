//! Creates the deliveries of an event. A route changes state only after its delivery is fully built.
//!
//! A route that cannot create its delivery leaves a placeholder: a delivery with `is_placeholder`
//! set and no body, key or ordering key. An operator resolves it by rerouting the event.

use super::body::{HookVariable, render_delivery_body};
use super::operator::Selection;
use super::prepared_event::PlannedEffect;
use super::{
    EventDecision, PreparedEvent, SkipReason, SkippedRoute, StateCache, StateEntry,
    TransactionContext,
};
use crate::delivery::{Delivery, DeliveryState, DeltaAmount, ReasonCode, Seq};
use crate::key::Key;
use crate::settings::{Route, Stale};

/// A newly acquired `once` key, and the stale events that were held for it.
#[derive(Debug)]
pub struct FulfilledHold {
    pub key: Key,
    pub held_events: Vec<Seq>,
}

enum RouteDecision {
    Create(Box<Delivery>),
    Skip(SkipReason),
    AlreadyCreated,
    KeepPlaceholder(Seq),
}

/// What one route does with one event, given the event's staleness.
#[derive(Clone, Copy, PartialEq)]
enum StalePolicy {
    /// The event is fresh, or an operator has released it.
    TreatAsFresh,
    Deliver,
    /// Hold the event if its `once` key is free.
    Hold,
    Skip,
}

/// One route's evaluation of one event.
struct RouteEvaluation<'a> {
    prepared_event: &'a PreparedEvent,
    route: &'a Route,
    policy: StalePolicy,
    decision: &'a mut EventDecision,
    state_cache: &'a mut StateCache,
    transaction: TransactionContext,
}

pub(super) fn route_event(
    prepared_event: &PreparedEvent,
    is_stale: bool,
    decision: &mut EventDecision,
    state_cache: &mut StateCache,
    transaction: &mut TransactionContext,
) {
    for plan in &prepared_event.plans {
        let route = &prepared_event.source.routes[plan.route_index];
        let policy = choose_stale_policy(prepared_event, route, is_stale);
        if plan.assumes_stale != (policy == StalePolicy::Deliver) {
            continue;
        }
        let mut evaluation = RouteEvaluation {
            prepared_event,
            route,
            policy,
            decision,
            state_cache,
            transaction: *transaction,
        };
        let route_decision = match &plan.effect {
            _ if policy == StalePolicy::Skip => Ok(RouteDecision::Skip(SkipReason::Stale)),
            Ok(effect) => evaluation.evaluate_effect(effect),
            Err(failure) => Err(failure.clone()),
        };
        let mut delivery = match route_decision {
            Ok(RouteDecision::Create(delivery)) => *delivery,
            Ok(RouteDecision::AlreadyCreated) => continue,
            Ok(RouteDecision::KeepPlaceholder(seq)) => {
                decision.kept_placeholders.push(seq);
                continue;
            }
            Ok(RouteDecision::Skip(skip_reason)) => {
                decision
                    .skipped_routes
                    .push(SkippedRoute { route: route.name.clone(), why: skip_reason });
                continue;
            }
            Err(failure) => evaluation.build_dead_letter(failure),
        };
        delivery.seq = transaction.allocate_seq();
        if let Some(key) =
            prepared_event.object_key.filter(|_| route.ordered && !delivery.is_placeholder)
        {
            delivery.ordering_key = state_cache.get_object_mut(key).ordering_key;
        }
        decision.deliveries.push(delivery);
    }
}

/// The id of the placeholder for a `route` that failed on `event`.
pub fn derive_placeholder_id(event: Key, route: &Route) -> String {
    event.derive_delivery_id(&["unrouted", &route.name])
}

pub(super) fn build_blank_delivery(
    route: &Route,
    event: Seq,
    transaction: &TransactionContext,
) -> Delivery {
    Delivery {
        event,
        route: route.name.clone(),
        destination: route.destination.name.clone(),
        is_dry_run: route.destination.is_dry_run(),
        due_ms: transaction.now_ms,
        created_ms: transaction.now_ms,
        ..Delivery::default()
    }
}

/// Makes `delivery` the delta that brings the balance of `object` to `total`.
pub(super) fn issue_delta(
    mut delivery: Delivery,
    route: &Route,
    hook: HookVariable,
    object: Key,
    total: i64,
    state_cache: &mut StateCache,
) -> Result<Delivery, String> {
    let balance = state_cache.get_object_mut(object).get_balance_mut(route);
    let delta = total.checked_sub(balance.total).ok_or("`balance` failed: the delta overflows")?;
    let ordinal = balance.delta_count + 1;
    delivery.id = object.derive_delivery_id(&[&route.scope, &ordinal.to_string()]);
    delivery.effect.clone_from(&hook.event.object);
    delivery.amount = Some(DeltaAmount { delta, total, ordinal });
    let now_ms = delivery.created_ms;
    render_delivery_body(&mut delivery, route, hook, &state_cache.contacts, now_ms)?;
    let balance = state_cache.get_object_mut(object).get_balance_mut(route);
    balance.total = total;
    balance.delta_count = ordinal;
    Ok(delivery)
}

fn find_placeholder<'a>(prepared_event: &'a PreparedEvent, route: &Route) -> Option<&'a Delivery> {
    prepared_event
        .reroute
        .as_ref()?
        .placeholders
        .iter()
        .find(|delivery| delivery.route == route.name)
}

fn choose_stale_policy(
    prepared_event: &PreparedEvent,
    route: &Route,
    is_stale: bool,
) -> StalePolicy {
    let configured = route.settings.stale;
    match configured {
        _ if !is_stale => return StalePolicy::TreatAsFresh,
        Some(Stale::Deliver) => return StalePolicy::Deliver,
        _ if route.settings.once.is_none() => return StalePolicy::Skip,
        _ => {}
    }
    let is_by_number = prepared_event
        .reroute
        .as_ref()
        .is_some_and(|reroute| reroute.selection == Selection::ByNumber);
    match (find_placeholder(prepared_event, route).map(|delivery| delivery.reason_code), configured)
    {
        (Some(Some(ReasonCode::StaleHeld)), _) if is_by_number => StalePolicy::TreatAsFresh,
        (None | Some(Some(ReasonCode::FailedWhileStale)), Some(_)) => StalePolicy::Skip,
        // The route failed while the event was fresh, so only that failure kept it from acquiring the
        // key.
        (Some(None), None) if is_by_number => StalePolicy::TreatAsFresh,
        _ => StalePolicy::Hold,
    }
}

impl RouteEvaluation<'_> {
    fn evaluate_effect(&mut self, effect: &PlannedEffect) -> Result<RouteDecision, String> {
        match effect {
            PlannedEffect::Deliver => self.evaluate_stateless(),
            PlannedEffect::Once(value, key) => self.evaluate_once(value, *key),
            PlannedEffect::Balance(total) => self.evaluate_balance(*total),
        }
    }

    fn evaluate_stateless(&mut self) -> Result<RouteDecision, String> {
        let id = self.prepared_event.key.derive_delivery_id(&[&self.route.scope]);
        if self
            .prepared_event
            .reroute
            .as_ref()
            .is_some_and(|reroute| reroute.delivery_ids.contains(&id))
        {
            return Ok(RouteDecision::AlreadyCreated);
        }
        self.render_body(Delivery { id, ..self.build_blank_delivery() })
    }

    fn evaluate_once(&mut self, value: &str, key: Key) -> Result<RouteDecision, String> {
        let event = self.decision.seq;
        let entry = self.state_cache.get_entry(key);
        match entry.and_then(|entry| entry.get_once_owner(self.route)) {
            Some(first) if first == Some(event) && self.prepared_event.reroute.is_some() => {
                return Ok(RouteDecision::AlreadyCreated);
            }
            Some(_) if self.policy == StalePolicy::Hold => {
                return Ok(RouteDecision::Skip(SkipReason::Stale));
            }
            Some(first) => {
                return Ok(RouteDecision::Skip(SkipReason::Once { key: value.into(), first }));
            }
            None => {}
        }
        let held_events = entry.map_or(&[][..], StateEntry::get_held_events).to_vec();
        if self.policy == StalePolicy::Hold {
            return Ok(self.hold_stale_event(value, key, held_events));
        }
        // The receipts of a retired route must not stop the effects of its successor.
        let id = match self.route.generation.get_value() {
            0 => key.derive_delivery_id(&[&self.route.scope]),
            generation => key.derive_delivery_id(&[&self.route.scope, &format!("#{generation}")]),
        };
        let route_decision = self.render_body(Delivery {
            id,
            effect: Some(value.into()),
            ..self.build_blank_delivery()
        })?;
        self.state_cache.set_entry(key, StateEntry::new_once(self.route, Some(event)));
        if !held_events.is_empty() {
            self.decision.fulfilled_holds.push(FulfilledHold { key, held_events });
        }
        Ok(route_decision)
    }

    fn hold_stale_event(
        &mut self,
        value: &str,
        key: Key,
        mut held_events: Vec<Seq>,
    ) -> RouteDecision {
        let event = self.decision.seq;
        let id = key.derive_delivery_id(&["held", &self.route.name, &event.to_string()]);
        if let Some(held) =
            find_placeholder(self.prepared_event, self.route).filter(|held| held.id == id)
        {
            return RouteDecision::KeepPlaceholder(held.seq);
        }
        if !held_events.contains(&event) {
            held_events.push(event);
        }
        self.state_cache.set_entry(key, StateEntry::OnceHeld { events: held_events });
        let reason = format!(
            "its event is stale, but no event has taken the `once` key {value}. If the effect is still due, retry this delivery by its number; otherwise discard it. Set `stale` on the route to decide this in advance"
        );
        let placeholder = self.build_placeholder(DeliveryState::InDoubt, reason);
        RouteDecision::Create(Box::new(Delivery {
            id,
            reason_code: Some(ReasonCode::StaleHeld),
            ..placeholder
        }))
    }

    fn evaluate_balance(&mut self, total: i64) -> Result<RouteDecision, String> {
        let key = self.prepared_event.object_key.expect("a balance is planned only for an object");
        if self.state_cache.get_object_mut(key).get_balance_mut(self.route).total == total {
            return Ok(self.evaluate_unchanged_balance(total));
        }
        let hook = self.prepared_event.build_hook(false);
        let delta = issue_delta(
            self.build_blank_delivery(),
            self.route,
            hook,
            key,
            total,
            self.state_cache,
        )?;
        Ok(RouteDecision::Create(Box::new(delta)))
    }

    /// After a restore, an unchanged total may hide the reversal of a credit that the store lost.
    fn evaluate_unchanged_balance(&self, total: i64) -> RouteDecision {
        let is_first_since_restore =
            match self.route.restored_key.and_then(|key| self.state_cache.get_entry(key)) {
                Some(StateEntry::RestoredScope { last_seq }) => {
                    self.decision.previous.is_none_or(|previous| previous <= *last_seq)
                }
                _ => false,
            };
        if !is_first_since_restore || self.prepared_event.reroute.is_some() {
            return RouteDecision::Skip(SkipReason::Unchanged { total });
        }
        let reason = format!(
            "the restored store already has the total {total} for this object, but the destination may have received a delta after the backup. If its total is {total}, discard this delivery. Otherwise load its total with `hookonce import --route {}` and retry",
            self.route.name
        );
        let placeholder = self.build_placeholder(DeliveryState::InDoubt, reason);
        RouteDecision::Create(Box::new(Delivery {
            reason_code: Some(ReasonCode::BalanceUnverified),
            ..placeholder
        }))
    }

    fn render_body(&self, mut delivery: Delivery) -> Result<RouteDecision, String> {
        let hook = self.prepared_event.build_hook(self.policy == StalePolicy::Deliver);
        render_delivery_body(
            &mut delivery,
            self.route,
            hook,
            &self.state_cache.contacts,
            self.transaction.now_ms,
        )?;
        Ok(RouteDecision::Create(Box::new(delivery)))
    }

    fn build_dead_letter(&self, failure: String) -> Delivery {
        // A second failure does not change whether the event was stale at the first.
        let reason_code = match find_placeholder(self.prepared_event, self.route) {
            Some(previous) => previous.reason_code.map(|_| ReasonCode::FailedWhileStale),
            None => (self.policy == StalePolicy::Hold).then_some(ReasonCode::FailedWhileStale),
        };
        Delivery { reason_code, ..self.build_placeholder(DeliveryState::Dead, failure) }
    }

    fn build_placeholder(&self, state: DeliveryState, reason: String) -> Delivery {
        let id = derive_placeholder_id(self.prepared_event.key, self.route);
        Delivery {
            id,
            state,
            reason: Some(reason),
            is_placeholder: true,
            ..self.build_blank_delivery()
        }
    }

    fn build_blank_delivery(&self) -> Delivery {
        let mut delivery = build_blank_delivery(self.route, self.decision.seq, &self.transaction);
        let placeholder = find_placeholder(self.prepared_event, self.route);
        delivery.is_dry_run |= placeholder.is_some_and(|placeholder| placeholder.is_dry_run);
        delivery
    }
}
