//! The variables of a route's expressions, and the rendering of a delivery's body.

use std::cell::RefCell;

use foldhash::HashMap;
use hookonce_expr::json::Json;
use hookonce_expr::{Scope, Value, Var};
use jiff::Timestamp;

use crate::delivery::{Delivery, DeltaAmount};
use crate::event::{Event, EventScope};
use crate::key::Key;
use crate::meta;
use crate::settings::{DestinationConfig, Route};

/// The variable `hook`.
#[derive(Clone, Copy)]
pub struct HookVariable<'a> {
    pub source: &'a str,
    pub event: &'a Event,
    pub received_ms: i64,
    pub stale: bool,
}

pub struct RouteScope<'a> {
    pub hook: HookVariable<'a>,
    pub amount: Option<DeltaAmount>,
    pub contacts: &'a Contacts,
}

/// The loaded contacts, and the keys of failed lookups by expressions.
#[derive(Debug, Default)]
pub struct Contacts {
    pub found: HashMap<Key, Json>,
    missing: RefCell<Vec<Key>>,
}

impl Contacts {
    pub fn take_missing(&self) -> Vec<Key> {
        self.missing.take()
    }
}

/// Renders `delivery.body`. If a contact is missing and `contact_wait` has not elapsed, sets
/// `delivery.awaited_contact` instead.
pub fn render_delivery_body(
    delivery: &mut Delivery,
    route: &Route,
    hook: HookVariable,
    contacts: &Contacts,
    now_ms: i64,
) -> Result<(), String> {
    let Some(body) = &route.settings.body else {
        (delivery.size_bytes, delivery.awaited_contact) =
            (hook.event.payload.body.len() as i64, None);
        return Ok(());
    };
    let scope = RouteScope { hook, amount: delivery.amount, contacts };
    let json = body.evaluate_value(&scope).map(|value| value.to_json());
    let deadline_ms = delivery.created_ms + route.destination.policy.contact_wait.as_millis();
    let missing = contacts.take_missing().first().copied();
    if missing.is_some() && now_ms < deadline_ms {
        (delivery.awaited_contact, delivery.due_ms) = (missing, deadline_ms);
        delivery.reason = Some("waiting for its contact".into());
        return Ok(());
    }
    let hint = if missing.is_some() { "; its contact is missing" } else { "" };
    let mut json = json.map_err(|error| format!("`body` failed: {error}{hint}"))?;
    if let DestinationConfig::Meta(ads) = &route.destination.target {
        let once = route.settings.once.as_ref().and(delivery.effect.as_deref());
        json = meta::prepare_event(
            &json,
            once.unwrap_or(&delivery.id),
            hook.get_time().as_millisecond(),
            &ads.settings,
        )
        .map_err(|error| format!("`body` is not an event that Meta takes: {error}{hint}"))?;
    }
    (delivery.size_bytes, delivery.body) = (json.len() as i64, Some(json.into()));
    (delivery.awaited_contact, delivery.reason) = (None, None);
    Ok(())
}

impl<'a> HookVariable<'a> {
    fn get_time(&self) -> Timestamp {
        self.event
            .time
            .unwrap_or_else(|| Timestamp::from_millisecond(self.received_ms).unwrap_or_default())
    }

    fn to_value(self) -> Value<'a> {
        let text = |text: &'a Option<String>| text.as_deref().map_or(Value::Null, Value::from);
        Value::from_entries([
            ("source", self.source.into()),
            ("id", self.event.id.as_str().into()),
            ("type", text(&self.event.event_type)),
            ("kind", text(&self.event.kind)),
            ("object", text(&self.event.object)),
            (
                "version",
                self.event.version.as_ref().map_or(Value::Null, |version| version.to_value()),
            ),
            ("time", Value::Time(self.get_time())),
            ("stale", Value::Bool(self.stale)),
        ])
    }
}

impl Scope for RouteScope<'_> {
    fn get_variable(&self, var: Var) -> Option<Value<'_>> {
        let event = self.hook.event;
        match var {
            Var::Hook => Some(self.hook.to_value()),
            Var::Delta => self.amount.map(|amount| Value::Int(amount.delta)),
            Var::Total => self.amount.map(|amount| Value::Int(amount.total)),
            _ => EventScope { parsed: event.parsed.as_ref()?, headers: &event.payload.headers }
                .to_variable_value(var),
        }
    }

    fn get_contact(&self, key: &str) -> Option<Value<'_>> {
        let key = Key::from_contact(key);
        let found = self.contacts.found.get(&key);
        self.contacts.missing.borrow_mut().extend(found.is_none().then_some(key));
        found.map(|json| json.get_root().into())
    }
}
