//! The keys, other than `id`, by which a replay or a retry is recognised.

use super::Source;
use super::identify::{evaluate_key, is_condition_true, is_condition_true_or_unknown};
use super::signature::VerifiedContent;
use crate::event::{Event, SignedContent};

impl Source {
    /// Derives `guard` and `content` from what was signed.
    pub(super) fn add_guards(&self, events: &mut [Event], proof: &VerifiedContent) {
        let settings = &self.settings;
        let tracks_content = settings.guard_doubt.is_some()
            || settings.guard_check.is_some()
            || settings.guard_within.is_some();
        for (index, event) in events.iter_mut().enumerate() {
            let Some(signed_digest) = proof.get_guard_digest(index) else { return };
            let stable_key = settings.guard_by.as_ref().and_then(|expr| evaluate_key(expr, event));
            let digest = stable_key.unwrap_or(signed_digest);
            let is_ambiguous = settings
                .guard_doubt
                .as_ref()
                .is_some_and(|test| is_condition_true_or_unknown(test, event));
            if tracks_content {
                let needs_review = is_ambiguous
                    || settings
                        .guard_check
                        .as_ref()
                        .is_some_and(|test| !is_condition_true(test, event));
                event.content = Some(SignedContent {
                    digest: digest.clone(),
                    is_ambiguous: needs_review,
                    retry_window: None,
                });
            }
            // A known `guard` makes the event a duplicate, so ambiguous content gets none.
            if !is_ambiguous {
                let suffix =
                    settings.guard_with.as_ref().and_then(|expr| evaluate_key(expr, event));
                event.guard =
                    Some(suffix.map(|suffix| format!("{digest}:{suffix}")).unwrap_or(digest));
            }
        }
    }

    /// Derives `content` from `retry_key`. Content from `add_guards` takes precedence, because an
    /// event has one content key and stores may already hold that one.
    pub(super) fn add_retry_keys(&self, events: &mut [Event]) {
        let Some(retry_key) = &self.settings.retry_key else { return };
        for event in events.iter_mut().filter(|event| event.content.is_none()) {
            event.content = evaluate_key(retry_key, event).map(|digest| SignedContent {
                digest,
                is_ambiguous: true,
                retry_window: self.settings.retry_window,
            });
        }
    }
}
