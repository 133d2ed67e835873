//! An event before it is stored, with everything that can be computed without reading stored state.

use std::sync::Arc;

use hookonce_expr::{EvalError, Expr, fail_evaluation};
use smallvec::SmallVec;

use super::body::{Contacts, HookVariable, RouteScope};
use super::operator::Selection;
use crate::delivery::{Delivery, DeltaAmount, Seq};
use crate::event::{Event, KEY_BYTES_MAX};
use crate::key::Key;
use crate::settings::{Route, SourceWithRoutes, Stale};

#[derive(Debug)]
pub struct PreparedEvent {
    pub source: Arc<SourceWithRoutes>,
    pub event: Event,
    /// The time of first receipt, which is the fallback for an event without `time`.
    pub received_ms: i64,
    pub reroute: Option<RerouteContext>,
    pub key: Key,
    pub guard_key: Option<Key>,
    pub content_key: Option<Key>,
    pub object_key: Option<Key>,
    pub order_key: Option<Key>,
    pub subject_key: Option<Key>,
    /// The keys of the contacts that the routes' `body` expressions look up.
    pub contact_keys: Vec<Key>,
    pub(super) plans: SmallVec<RoutePlan, 1>,
}

/// The context of a stored event that is being rerouted.
#[derive(Debug)]
pub struct RerouteContext {
    pub seq: Seq,
    /// Whether the event is already in its object's history.
    pub is_in_history: bool,
    /// The ids of the event's existing deliveries, which must not be created again.
    pub delivery_ids: Vec<String>,
    /// The one route to run. Default: all.
    pub route: Option<String>,
    /// Its outstanding placeholders in the routes that are run, each under the current route name.
    pub placeholders: Vec<Delivery>,
    pub selection: Selection,
}

/// One route's planned effect, which applies if the event's staleness equals `assumes_stale`.
#[derive(Debug)]
pub(super) struct RoutePlan {
    pub route_index: usize,
    pub assumes_stale: bool,
    pub effect: Result<PlannedEffect, String>,
}

#[derive(Debug)]
pub(super) enum PlannedEffect {
    Deliver,
    Once(String, Key),
    Balance(i64),
}

impl PreparedEvent {
    /// Evaluates the routes' filters and keys on the request's task, so that the store's single writer
    /// has every key in advance and does not spend time on them.
    pub fn new(
        source: Arc<SourceWithRoutes>,
        event: Event,
        received_ms: i64,
        reroute: Option<RerouteContext>,
    ) -> PreparedEvent {
        let source_name = source.get_stored_name();
        let mut prepared_event = PreparedEvent {
            key: Key::from_event(source_name, &event.id),
            guard_key: event.guard.as_ref().map(|guard| Key::from_guard(source_name, guard)),
            content_key: event
                .content
                .as_ref()
                .map(|content| Key::from_content(source_name, &content.digest)),
            object_key: event
                .object
                .as_ref()
                .map(|id| Key::from_object(source_name, event.kind.as_deref(), id)),
            order_key: event.order.as_ref().map(|order| Key::from_order(source_name, order)),
            subject_key: event
                .subject
                .as_ref()
                .map(|subject| Key::from_subject(source_name, &subject.id)),
            contact_keys: Vec::new(),
            plans: SmallVec::new(),
            source,
            event,
            received_ms,
            reroute,
        };
        if prepared_event.event.quarantine_reason.is_none() {
            let empty_contacts = Contacts::default();
            prepared_event.plans = prepared_event.plan_routes(&empty_contacts);
            prepared_event.contact_keys = empty_contacts.take_missing();
        }
        prepared_event
    }

    /// Every key that the rules may read or write for this event.
    pub fn list_keys(&self) -> impl Iterator<Item = Key> {
        let route_keys = self.plans.iter().filter_map(|plan| match plan.effect {
            Ok(PlannedEffect::Once(_, key)) => Some(key),
            Ok(PlannedEffect::Balance(_)) => self.source.routes[plan.route_index].restored_key,
            _ => None,
        });
        let others = [self.content_key, self.object_key, self.order_key, self.subject_key];
        self.list_event_keys().chain(others.into_iter().flatten()).chain(route_keys)
    }

    pub fn list_event_keys(&self) -> impl Iterator<Item = Key> + use<> {
        [self.key].into_iter().chain(self.guard_key)
    }

    pub fn build_hook(&self, stale: bool) -> HookVariable<'_> {
        HookVariable {
            source: self.source.name(),
            event: &self.event,
            received_ms: self.received_ms,
            stale,
        }
    }

    fn plan_routes(&self, contacts: &Contacts) -> SmallVec<RoutePlan, 1> {
        let only_route = self.reroute.as_ref().and_then(|reroute| reroute.route.as_ref());
        let mut plans = SmallVec::new();
        for (route_index, route) in self.source.routes.iter().enumerate() {
            let settings = &route.settings;
            let is_other_kind = settings.kind.is_some() && settings.kind != self.event.kind;
            if is_other_kind || only_route.is_some_and(|only_route| *only_route != route.name) {
                continue;
            }
            let delivers_stale =
                settings.stale == Some(Stale::Deliver) && self.event.version.is_some();
            for stale in [false].into_iter().chain(delivers_stale.then_some(true)) {
                let amount = Some(DeltaAmount { delta: 0, total: 0, ordinal: 0 });
                let scope = RouteScope { hook: self.build_hook(stale), amount, contacts };
                let Some(effect) = plan_effect(route, &scope).transpose() else { continue };
                if let Some(body) = settings.body.as_ref().filter(|_| route.uses_contacts()) {
                    // Evaluated only to record the contact keys that `body` looks up.
                    let _ = body.evaluate_value(&scope);
                }
                plans.push(RoutePlan { route_index, assumes_stale: stale, effect });
            }
        }
        plans
    }
}

fn plan_effect(route: &Route, scope: &RouteScope) -> Result<Option<PlannedEffect>, String> {
    let settings = &route.settings;
    let format_error =
        |field: &'static str| move |error: EvalError| format!("`{field}` failed: {error}");
    if let Some(when) = &settings.when
        && !when.evaluate_condition(scope).map_err(format_error("when"))?
    {
        return Ok(None);
    }
    if let Some(once) = &settings.once {
        let value = evaluate_once_value(once, scope).map_err(format_error("once"))?;
        let key = Key::from_once(&route.scope, &value);
        return Ok(Some(PlannedEffect::Once(value, key)));
    }
    let Some(balance) = &settings.balance else { return Ok(Some(PlannedEffect::Deliver)) };
    let total = balance
        .evaluate_value(scope)
        .and_then(|value| value.to_int())
        .map_err(format_error("balance"))?;
    let event = scope.hook.event;
    match event.object.is_some() && event.version.is_some() {
        true => Ok(Some(PlannedEffect::Balance(total))),
        false if total == 0 => Ok(None),
        false => Err("`balance` failed: the event has no object or no version".into()),
    }
}

fn evaluate_once_value(once: &Expr, scope: &RouteScope) -> Result<String, EvalError> {
    let value = once.evaluate_value(scope)?.to_key()?;
    if value.len() > KEY_BYTES_MAX {
        return fail_evaluation(format!(
            "the key is longer than {KEY_BYTES_MAX} bytes; wrap it in sha256()"
        ));
    }
    Ok(value)
}
