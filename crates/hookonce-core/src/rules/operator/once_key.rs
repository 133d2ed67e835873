//! Passing a `once` key from a delivery that has had no effect to another event.

use crate::delivery::{Delivery, ReasonCode, Seq};
use crate::key::Key;
use crate::meta;
use crate::rules::{PreparedEvent, StateCache, derive_placeholder_id, render_delivery_body};
use crate::settings::{DestinationConfig, Route};

/// Turns `delivery` into a placeholder and frees its key, unless it may have had its effect.
/// `state_cache` must track the key in the delivery's id. Returns whether the key was freed.
pub fn release_once_key(
    delivery: &mut Delivery,
    route: &Route,
    event_key: Key,
    state_cache: &mut StateCache,
) -> bool {
    let Some(key) = Key::from_delivery_id(&delivery.id) else { return false };
    let owner = state_cache.get_entry(key).and_then(|entry| entry.get_once_owner(route));
    if delivery.has_unknown_outcome() || owner != Some(Some(delivery.event)) {
        return false;
    }
    state_cache.remove_entry(key);
    delivery.id = derive_placeholder_id(event_key, route);
    delivery.effect = None;
    delivery.awaited_contact = None;
    delivery.ordering_key = None;
    delivery.is_placeholder = true;
    true
}

/// Whether event `seq` may acquire the key of `waiting`, a delivery that waits for a contact, because
/// its own body lacks no contact. `state_cache` must hold the contacts of both.
pub fn can_preempt_once_key(
    waiting: &Delivery,
    seq: Seq,
    prepared_event: &PreparedEvent,
    route: &Route,
    state_cache: &StateCache,
    now_ms: i64,
) -> bool {
    let object = prepared_event.object_key.and_then(|key| state_cache.find_object(key));
    let newest = object.and_then(|object| object.get_newest(&prepared_event.source));
    // A newer version in the same batch would keep it from taking the key once that is free.
    let is_stale = newest.is_some_and(|(_, newest_seq)| newest_seq != seq);
    let lacks_contact =
        waiting.awaited_contact.is_some_and(|key| !state_cache.contacts.found.contains_key(&key));
    // A sale from the dry run must not be reported through a later event.
    let is_dry_run_over = waiting.is_dry_run && !route.destination.is_dry_run();
    if is_stale || !lacks_contact || waiting.unknown_outcome_count > 0 || is_dry_run_over {
        return false;
    }
    let mut candidate = Delivery { awaited_contact: None, created_ms: now_ms, ..waiting.clone() };
    let rendered = render_delivery_body(
        &mut candidate,
        route,
        prepared_event.build_hook(false),
        &state_cache.contacts,
        now_ms,
    );
    let identifies_person = |body: &[u8]| match route.destination.target {
        DestinationConfig::Meta(_) => meta::can_be_matched(body),
        _ => true,
    };
    rendered.is_ok()
        && candidate.awaited_contact.is_none()
        && candidate.body.as_deref().is_none_or(identifies_person)
}

/// Whether `delivery` is a held placeholder that is completed by the acquisition of `key`.
pub fn is_fulfilled_by(delivery: &Delivery, key: Key) -> bool {
    delivery.state.is_outstanding()
        && delivery.reason_code == Some(ReasonCode::StaleHeld)
        && Key::from_delivery_id(&delivery.id) == Some(key)
}
