//! The cause and the fix for each kind of failure.

use super::TrialFinding;

/// The likely cause of a finding, and its fix.
pub type Advice = (&'static str, &'static str);

pub fn build_finding(seen: String, (cause, fix): Advice) -> TrialFinding {
    TrialFinding { seen, cause, fix }
}

pub const NO_DEDUPE: Advice = (
    "the handler does not recognise an event that it has seen",
    "store each event's id under a unique constraint, in the same transaction as its effect",
);
pub const BODY_KEY: Advice = (
    "the key comes from the request's bytes, which are not the event's identity",
    "take the key from each event's id (`hookonce providers NAME` shows it), not from a hash of the body",
);
pub const RACE: Advice = (
    "the handler looks the id up and stores it afterwards, so copies that arrive together all pass",
    "let a unique constraint decide: insert the id first, in the same transaction as the effect",
);
pub const LOST_EVENT: Advice = (
    "an event was taken for a repeat, or its id was stored and its work then dropped",
    "key on the event's id alone, and commit that id in the same transaction as the effect",
);
pub const UNVERIFIED: Advice = (
    "the signature is not checked before the handler acts, so anybody can cause effects",
    "verify the raw body first, and answer 401 if the signature is missing or wrong",
);
pub const STALE_STATE: Advice = (
    "the handler applies states in the order of arrival",
    "store each object's version with it, and ignore an event whose version is lower",
);
pub const REJECTED_DUPLICATE: Advice = (
    "a repeat is treated as an error, so the sender keeps retrying and may switch the endpoint off",
    "answer a repeat as the first copy was answered: catch the unique violation and return 200",
);

pub const PARTIAL_BATCH: Advice = (
    "only part of a batch is handled, or one repeat ends the whole batch",
    "go through every event of a request, and decide for each whether it is a repeat",
);
