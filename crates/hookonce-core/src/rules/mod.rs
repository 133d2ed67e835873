//! The rules: given a batch of events and the stored state of their keys, what to write.
//!
//! A store loads [`PreparedEvent::list_keys`] into a [`StateCache`], calls [`evaluate_events`], and
//! commits the result together with the changed entries. Nothing else decides whether an event has an
//! effect. Operator actions, settings changes and recovery from receipts are decided in the same way.

mod body;
pub mod operator;
mod prepared_event;
pub mod receipts;
mod replay_detection;
mod routing;
pub mod settings_change;
mod state;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;

pub use body::{Contacts, HookVariable, RouteScope, render_delivery_body};
pub use prepared_event::{PreparedEvent, RerouteContext};
pub use routing::{FulfilledHold, derive_placeholder_id};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use state::{BalanceState, ObjectState, StateCache, StateEntry};

use crate::delivery::{Delivery, ReasonCode, Seq};
use crate::event::POLLED_ID_PREFIX;
use crate::version::Version;

named_enum! {
    #[schemars(rename = "Outcome")]
    pub enum EventOutcome {
        Accepted = "accepted",
        Duplicate = "duplicate",
        Stale = "stale",
        Quarantined = "quarantined",
        /// Stored, and routed only after the ownership of its order is confirmed.
        Unconfirmed = "unconfirmed",
    }
}

/// What to write for one event.
#[derive(Debug)]
pub struct EventDecision {
    /// The event's sequence number. For a duplicate, that of the original.
    pub seq: Seq,
    /// Replaces the event's id, which an earlier event already has.
    pub distinct_id: Option<String>,
    pub outcome: EventOutcome,
    pub reason: Option<String>,
    pub reason_code: Option<ReasonCode>,
    /// The event that arrived before this one for the same object.
    pub previous: Option<Seq>,
    pub deliveries: Vec<Delivery>,
    pub skipped_routes: Vec<SkippedRoute>,
    /// Events whose content must now be erased.
    pub events_to_erase: Vec<Seq>,
    pub fulfilled_holds: Vec<FulfilledHold>,
    /// The placeholders of a rerouted event that stay as they are.
    pub kept_placeholders: Vec<Seq>,
}

/// Why a route whose filters matched made no delivery.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Note")]
pub struct SkippedRoute {
    pub route: String,
    #[serde(flatten)]
    pub why: SkipReason,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "why", rename_all = "snake_case")]
#[schemars(rename = "Why")]
pub enum SkipReason {
    /// The `once` key was taken by event `first`, or by an import if there is none.
    Once { key: String, first: Option<Seq> },
    /// The balance was already `total`.
    Unchanged { total: i64 },
    /// A newer version of the object had arrived.
    Stale,
}

/// The current time and the last allocated sequence number of one transaction.
#[derive(Clone, Copy, Debug)]
pub struct TransactionContext {
    pub now_ms: i64,
    pub last_seq: Seq,
}

impl TransactionContext {
    pub fn allocate_seq(&mut self) -> Seq {
        self.last_seq += 1;
        self.last_seq
    }
}

/// Evaluates `batch` in order. Each event observes the changes of earlier ones in `state_cache`.
pub fn evaluate_events(
    batch: &[PreparedEvent],
    state_cache: &mut StateCache,
    transaction: &mut TransactionContext,
) -> Vec<EventDecision> {
    batch
        .iter()
        .map(|prepared_event| evaluate_event(prepared_event, state_cache, transaction))
        .collect()
}

fn evaluate_event(
    prepared_event: &PreparedEvent,
    state_cache: &mut StateCache,
    transaction: &mut TransactionContext,
) -> EventDecision {
    let stored_seq = prepared_event.reroute.as_ref().map(|reroute| reroute.seq);
    let original = prepared_event
        .list_event_keys()
        .find_map(|key| state_cache.find_event_seq(key).filter(|seq| Some(*seq) != stored_seq));
    // Identical signed content is a duplicate, however ambiguous its id is.
    let has_known_guard = || {
        prepared_event.guard_key.is_some_and(|guard| state_cache.find_event_seq(guard).is_some())
    };
    let same_id_seq = original.filter(|_| {
        prepared_event.event.is_id_ambiguous && stored_seq.is_none() && !has_known_guard()
    });
    let original = original.filter(|_| same_id_seq.is_none());
    let seq = original.or(stored_seq).unwrap_or_else(|| transaction.allocate_seq());
    let mut decision = EventDecision {
        seq,
        distinct_id: same_id_seq.map(|_| format!("{}#{seq}", prepared_event.event.id)),
        outcome: EventOutcome::Duplicate,
        reason: None,
        reason_code: None,
        previous: None,
        deliveries: Vec::new(),
        skipped_routes: Vec::new(),
        events_to_erase: Vec::new(),
        fulfilled_holds: Vec::new(),
        kept_placeholders: Vec::new(),
    };
    if let Some(original) = original {
        // A retry may have a new signature. Record its guard, so that it cannot be replayed as another
        // event.
        if let Some(guard) =
            prepared_event.guard_key.filter(|guard| state_cache.get_entry(*guard).is_none())
        {
            state_cache.set_entry(guard, StateEntry::Event(original));
        }
        return decision;
    }
    if same_id_seq.is_none() {
        state_cache.set_entry(prepared_event.key, StateEntry::Event(seq));
    }
    if let Some(guard) = prepared_event.guard_key {
        state_cache.set_entry(guard, StateEntry::Event(seq));
    }
    decision.events_to_erase = update_subject_state(prepared_event, seq, state_cache);
    let replay_reason = match same_id_seq {
        Some(first) => Some(format!(
            "it may be a replay: event {first} had the same id, which the sender also gives to distinct events. If both are real, run `hookonce reroute {seq}`"
        )),
        None => {
            replay_detection::detect_replay(prepared_event, seq, state_cache, transaction.now_ms)
        }
    };

    // Until its order is confirmed, an event may belong to another merchant, so it acquires no `once`
    // key and changes no balance. Its version applies only if it has a `quarantine_reason`: a malformed
    // reversal must still make an older `settled` event stale. The version of a possible replay never
    // applies, since it could come from an unsigned header.
    let is_confirmed =
        prepared_event.order_key.is_none_or(|key| state_cache.get_entry(key).is_some());
    let applies_version = replay_reason.is_none()
        && (is_confirmed || prepared_event.event.quarantine_reason.is_some());
    let is_stale = update_object_state(prepared_event, applies_version, &mut decision, state_cache);
    decision.reason_code = replay_reason.is_some().then_some(ReasonCode::PossibleReplay);
    decision.outcome = match replay_reason
        .or_else(|| prepared_event.event.quarantine_reason.clone())
    {
        Some(cause) => {
            decision.reason = Some(cause);
            EventOutcome::Quarantined
        }
        None if !is_confirmed => EventOutcome::Unconfirmed,
        None => {
            routing::route_event(prepared_event, is_stale, &mut decision, state_cache, transaction);
            if is_stale { EventOutcome::Stale } else { EventOutcome::Accepted }
        }
    };
    decision
}

/// Adds the event to its object's history. If `applies_version`, also compares and records its version.
/// Returns whether the event is stale.
fn update_object_state(
    prepared_event: &PreparedEvent,
    applies_version: bool,
    decision: &mut EventDecision,
    state_cache: &mut StateCache,
) -> bool {
    let Some(key) = prepared_event.object_key else { return false };
    let object = state_cache.get_object_mut(key);
    let seq = decision.seq;
    if !prepared_event.reroute.as_ref().is_some_and(|reroute| reroute.is_in_history) {
        decision.previous = object.last_event_seq.replace(seq);
    }
    object.ordering_key.get_or_insert(seq);
    let Some(version) = prepared_event.event.version.as_ref().filter(|_| applies_version) else {
        return false;
    };
    let is_stale = object.get_newest(&prepared_event.source).is_some_and(|(newest, newest_seq)| {
        match Version::from_text(newest)
            .map_or(Ordering::Greater, |newest| version.compare_to(&newest))
        {
            Ordering::Equal if newest_seq == ObjectState::LOST => false,
            // For equal versions, the later event wins, even if the earlier one is rerouted.
            Ordering::Equal if newest_seq != seq => {
                prepared_event.source.source.has_unique_versions() || newest_seq > seq
            }
            order => order.is_lt(),
        }
    });
    match object.get_newest(&prepared_event.source) {
        Some((newest, _)) if is_stale => {
            decision.reason = Some(format!("version {newest} arrived before it"))
        }
        // A poll result may have fewer fields than a webhook, so a webhook of this version must not be
        // stale.
        _ if prepared_event.event.quarantine_reason.is_some()
            && prepared_event.event.id.starts_with(POLLED_ID_PREFIX) =>
        {
            object.set_newest(&prepared_event.source, version, ObjectState::LOST);
        }
        _ => object.set_newest(&prepared_event.source, version, seq),
    }
    is_stale
}

fn update_subject_state(
    prepared_event: &PreparedEvent,
    seq: Seq,
    state_cache: &mut StateCache,
) -> Vec<Seq> {
    let (Some(key), Some(subject)) = (prepared_event.subject_key, &prepared_event.event.subject)
    else {
        return Vec::new();
    };
    let (mut events, withdrawn) = match state_cache.get_entry(key) {
        Some(StateEntry::Subject { events, withdrawn }) => {
            (events.clone(), *withdrawn || subject.withdrawn)
        }
        _ => (Vec::new(), subject.withdrawn),
    };
    if !subject.withdrawn && !events.contains(&seq) {
        events.push(seq);
    }
    let events_to_erase = if withdrawn { std::mem::take(&mut events) } else { Vec::new() };
    state_cache.set_entry(key, StateEntry::Subject { events, withdrawn });
    events_to_erase
}
