//! Detects an event whose signed content is already stored under another id, from a sender whose
//! distinct events can share content. Neither dropping nor routing it is safe, so it is quarantined for
//! an operator.

use super::{PreparedEvent, StateCache, StateEntry};
use crate::delivery::Seq;

/// Records the signed content of event `seq`, and returns the quarantine reason if it may be a replay.
pub(super) fn detect_replay(
    prepared_event: &PreparedEvent,
    seq: Seq,
    state_cache: &mut StateCache,
    now_ms: i64,
) -> Option<String> {
    let (key, content) = prepared_event.content_key.zip(prepared_event.event.content.as_ref())?;
    let current = StateEntry::Content { first_seq: seq, received_ms: now_ms };
    let Some(&StateEntry::Content { first_seq, received_ms }) = state_cache.get_entry(key) else {
        state_cache.set_entry(key, current);
        return None;
    };
    if let Some(retry_window) = content.retry_window {
        // This copy may be a new event with retries of its own, so the window restarts.
        state_cache.set_entry(key, current);
        if now_ms - received_ms > retry_window.as_millis() {
            return None;
        }
    }
    let guard_window = prepared_event.source.source.settings().guard_within;
    let is_late =
        guard_window.is_some_and(|guard_window| now_ms - received_ms > guard_window.as_millis());
    (content.is_ambiguous || is_late).then(|| {
        format!(
            "it may be a replay: event {first_seq} had the same signed content. If the sender did send both, route this one again"
        )
    })
}

#[test]
fn content_key_and_entry_encoding_are_stable() {
    let key = crate::key::Key::from_content("shop", "digest");
    assert_eq!(hex::encode(key.0), "567655b46b91d980988c6091e989997b");
    assert_eq!(
        StateEntry::from_bytes(&[5, 2, 4]),
        Some(StateEntry::Content { first_seq: 1, received_ms: 2 })
    );
}
