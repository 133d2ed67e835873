//! An event, as a source passes it to the rules.

use std::ops::Range;

use bytes::Bytes;
use hookonce_expr::json::Json;
use hookonce_expr::{Scope, Value, Var};
use jiff::Timestamp;

use crate::settings::Period;
use crate::version::Version;

/// Maximum length of an id, type, kind, object or `once` key.
pub const KEY_BYTES_MAX: usize = 4096;

/// The id prefix of an object state that was polled rather than received.
pub const POLLED_ID_PREFIX: &str = "poll:";

/// A verified, redacted and identified event.
#[derive(Debug)]
pub struct Event {
    /// The dedupe key within the source. An event without one is identified by a digest of its redacted
    /// bytes and has a `quarantine_reason`, so that its duplicates are quarantined only once.
    pub id: String,
    /// Two real events can share `id`, so a second copy is quarantined instead of dropped.
    pub is_id_ambiguous: bool,
    /// A second dedupe key, made of signed content, for senders whose id is not signed.
    pub guard: Option<String>,
    pub content: Option<SignedContent>,
    pub event_type: Option<String>,
    pub time: Option<Timestamp>,
    /// The object's kind. An event can have a kind without naming an object.
    pub kind: Option<String>,
    pub object: Option<String>,
    pub version: Option<Version>,
    /// The order whose ownership must be confirmed before this event is routed.
    pub order: Option<Order>,
    pub subject: Option<Subject>,
    /// Why the event is quarantined. Its readable fields are still filled in.
    pub quarantine_reason: Option<String>,
    pub payload: Payload,
    /// `None` only if the body is unreadable, in which case `quarantine_reason` is set.
    pub parsed: Option<ParsedEvent>,
}

/// Content that a duplicate and a new event can both have under a new id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SignedContent {
    pub digest: String,
    /// If `digest` is already stored, only an operator can distinguish this event from a replay.
    pub is_ambiguous: bool,
    /// A copy that arrives longer than this after the previous copy is a new event.
    pub retry_window: Option<Period>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order {
    pub kind: String,
    pub id: String,
}

/// Content that its author can withdraw, such as a chat message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    pub id: String,
    /// Whether this event withdraws the content instead of containing it.
    pub withdrawn: bool,
}

/// What is stored of an event's request: enough to identify, route and send it again.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Payload {
    pub headers: Headers,
    /// The redacted request body, without the other events of its batch.
    pub body: Bytes,
    /// The byte range of the event in `body`.
    pub span: Range<usize>,
}

impl Payload {
    pub fn get_event_bytes(&self) -> Bytes {
        self.body.slice(self.span.clone())
    }
}

/// The request headers that hold no credential, as lines of `name:value` with lower-case names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers(pub String);

impl Headers {
    /// No escaping is needed, since HTTP forbids line breaks in `name` and `value`.
    pub fn push(&mut self, name: &str, value: &str) {
        self.0.extend([name, ":", value, "\n"]);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.lines().filter_map(|line| line.split_once(':'))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|(key, _)| *key == name).map(|(_, value)| value)
    }
}

/// The parsed JSON that expressions are evaluated against.
#[derive(Debug)]
pub struct ParsedEvent {
    pub event: Json,
    /// Absent when the event is the whole request.
    pub request: Option<Json>,
}

/// The variables `event`, `request` and `headers`.
#[derive(Clone, Copy)]
pub struct EventScope<'a> {
    pub parsed: &'a ParsedEvent,
    pub headers: &'a Headers,
}

impl Scope for EventScope<'_> {
    fn get_variable(&self, var: Var) -> Option<Value<'_>> {
        self.to_variable_value(var)
    }
}

impl<'a> EventScope<'a> {
    pub fn to_variable_value(self, var: Var) -> Option<Value<'a>> {
        let ParsedEvent { event, request } = self.parsed;
        match var {
            Var::Event => Some(event.get_root().into()),
            Var::Request => Some(request.as_ref().unwrap_or(event).get_root().into()),
            Var::Headers => Some(Value::from_entries(
                self.headers.iter().map(|(name, value)| (name, value.into())),
            )),
            _ => None,
        }
    }
}
