//! Event traces: why each route did or did not create a delivery.

use hookonce_core::delivery::Delivery;
use hookonce_core::event::{Event, Payload};
use hookonce_core::rules::{Contacts, EventOutcome, HookVariable, RouteScope, SkipReason};
use hookonce_core::settings::{Route, Settings, SourceWithRoutes};
use hookonce_store::EventRecord;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::deliveries::DeliveryView;
use super::events::EventView;
use super::{ApiResult, run_blocking};
use crate::AdminState;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Story")]
pub struct EventTrace {
    #[serde(flatten)]
    pub event: EventView,
    pub deliveries: Vec<DeliveryView>,
    /// The routes of its source that made no delivery.
    pub silent_routes: Vec<SkippedRouteView>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Silence")]
pub struct SkippedRouteView {
    pub route: String,
    pub why: String,
}

/// A stored event, parsed again with the current settings.
pub(super) struct ReparsedEvent<'a> {
    record: &'a EventRecord,
    source: &'a SourceWithRoutes,
    event: Event,
    contacts: Contacts,
}

impl<'a> ReparsedEvent<'a> {
    pub fn new(
        record: &'a EventRecord,
        source: &'a SourceWithRoutes,
        payload: Payload,
    ) -> ReparsedEvent<'a> {
        let event = Event { id: record.id.clone(), ..source.source.identify_event(payload) };
        ReparsedEvent { record, source, event, contacts: Contacts::default() }
    }

    pub fn build_scope(&self) -> RouteScope<'_> {
        let received_ms = self.record.received_ms;
        let stale = self.record.outcome == EventOutcome::Stale;
        let hook =
            HookVariable { source: self.source.name(), event: &self.event, received_ms, stale };
        RouteScope { hook, amount: None, contacts: &self.contacts }
    }
}

pub(super) async fn build_event_traces(
    admin: &AdminState,
    events: Vec<EventRecord>,
) -> ApiResult<Vec<EventTrace>> {
    let store = &admin.store;
    let settings = admin.engine.settings();
    let seqs: Vec<_> = events.iter().map(|event| event.seq).collect();
    let (mut deliveries, mut payloads) =
        tokio::try_join!(store.list_event_deliveries(seqs.clone()), store.get_payloads(seqs))?;
    let build_trace = move |event: EventRecord| {
        let event_deliveries: Vec<_> =
            deliveries.extract_if(.., |delivery| delivery.event == event.seq).collect();
        let payload = payloads.remove(&event.seq).filter(|_| !event.erased);
        EventTrace {
            silent_routes: list_skipped_routes(&settings, &event, payload, &event_deliveries),
            deliveries: event_deliveries.into_iter().map(DeliveryView::from).collect(),
            event: event.into(),
        }
    };
    run_blocking(|| events.into_iter().map(build_trace).collect()).await
}

fn list_skipped_routes(
    settings: &Settings,
    event: &EventRecord,
    payload: Option<Payload>,
    deliveries: &[Delivery],
) -> Vec<SkippedRouteView> {
    let Some(source) = settings.find_source(&event.source) else { return Vec::new() };
    let reparsed = std::cell::LazyCell::new(|| {
        payload.map(|payload| ReparsedEvent::new(event, source, payload))
    });
    let explain_route = |route: &Route| {
        let is_same_route =
            |name: &str| settings.find_route(name).is_some_and(|it| it.name == route.name);
        if deliveries.iter().any(|delivery| is_same_route(&delivery.route)) {
            return None;
        }
        let note = event.notes.iter().find(|note| is_same_route(&note.route));
        let reason = match (note.map(|note| &note.why), &route.settings.kind, event.outcome) {
            (Some(reason), ..) => describe_skip_reason(reason),
            (_, Some(kind), _) if event.kind.as_ref() != Some(kind) => {
                format!("it takes only the kind {kind}")
            }
            (.., EventOutcome::Quarantined) => "the event is quarantined".into(),
            (.., EventOutcome::Unconfirmed) => "the order is not yet confirmed as yours".into(),
            (.., EventOutcome::Duplicate) => "the event is a repeat".into(),
            _ => explain_unmatched_route(route, event, reparsed.as_ref()).into(),
        };
        Some(SkippedRouteView { route: route.name.clone(), why: reason })
    };
    source.routes.iter().filter_map(explain_route).collect()
}

fn describe_skip_reason(reason: &SkipReason) -> String {
    match reason {
        SkipReason::Once { key, first: Some(first) } => {
            format!("event {first} had already taken the key {key}")
        }
        SkipReason::Once { key, first: None } => {
            format!("the key {key} was imported as already done")
        }
        SkipReason::Unchanged { total } => format!("the balance stays at {total}"),
        SkipReason::Stale => "a newer version had arrived".into(),
    }
}

/// A `when` filter that does not match leaves no record, so it is evaluated again here.
fn explain_unmatched_route(
    route: &Route,
    event: &EventRecord,
    reparsed: Option<&ReparsedEvent>,
) -> &'static str {
    match (&route.settings.when, reparsed) {
        (Some(_), None) => "its `when` did not hold, or it was added later",
        (Some(when), Some(reparsed))
            if when.evaluate_condition(&reparsed.build_scope()) != Ok(true) =>
        {
            "its `when` does not hold"
        }
        _ if route.settings.balance.is_some() && event.object.is_none() => {
            "the event has no object"
        }
        _ => "it was added or changed after the event came",
    }
}
