//! The checks and the request body of each delivery attempt.

use rust_decimal::Decimal;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{MetaError, MetaSettings};

/// How long after the first attempt Meta may still recognise a duplicate.
pub const RESEND_WINDOW_MS: i64 = 48 * 3600 * 1000;

// One event that exceeds Meta's age limit in transit fails its whole request, so allow a five-minute
// margin.
const AGE_MAX_SECONDS: i64 = 7 * 24 * 3600 - 300;
const CLOCK_SKEW_SECONDS: i64 = 300;

/// The fields that are read back from a prepared event.
#[derive(Debug, PartialEq, Eq)]
pub struct EventSummary {
    pub event_name: String,
    pub event_id: String,
    /// Unix seconds.
    pub event_time: i64,
    /// In major units.
    pub value: Option<Decimal>,
}

impl EventSummary {
    /// `None` unless the bytes came from [`super::prepare_event`].
    pub fn from_prepared(prepared: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct StoredEventFields<'a> {
            event_name: String,
            event_id: String,
            event_time: i64,
            #[serde(borrow)]
            custom_data: Option<StoredCustomData<'a>>,
        }
        #[derive(Deserialize)]
        struct StoredCustomData<'a> {
            #[serde(borrow)]
            value: Option<&'a RawValue>,
        }
        let StoredEventFields { event_name, event_id, event_time, custom_data } =
            serde_json::from_slice(prepared).ok()?;
        let value = custom_data.and_then(|sale| sale.value?.get().parse().ok());
        Some(Self { event_name, event_id, event_time, value })
    }
}

/// Checks that the event's age at `now_ms` is within Meta's limits.
pub fn check_age(prepared: &[u8], now_ms: i64) -> Result<(), MetaError> {
    let event = EventSummary::from_prepared(prepared).ok_or_else(|| {
        MetaError::from_field(
            "body",
            "was not made for a `meta` destination; route the event again",
        )
    })?;
    match (now_ms / 1000).saturating_sub(event.event_time) {
        age if age > AGE_MAX_SECONDS => Err(MetaError::TooOld),
        age if age < -CLOCK_SKEW_SECONDS => Err(MetaError::InFuture),
        _ => Ok(()),
    }
}

/// Whether Meta may deduplicate a prepared event. It does not for `business_messaging`.
pub fn is_deduplicated(prepared: &[u8]) -> bool {
    let event: serde_json::Value = serde_json::from_slice(prepared).unwrap_or_default();
    event["action_source"] != "business_messaging"
}

/// Whether `user_data` has an identifier other than `external_id`.
pub fn can_be_matched(prepared: &[u8]) -> bool {
    let event: serde_json::Value = serde_json::from_slice(prepared).unwrap_or_default();
    event["user_data"].as_object().is_some_and(|data| data.keys().any(|name| name != "external_id"))
}

/// Builds the request body, with the bytes of each prepared event unchanged.
pub fn build_request_body<'a>(
    events: impl IntoIterator<Item = &'a [u8]>,
    settings: &MetaSettings,
) -> Vec<u8> {
    let mut body = b"{\"data\":[".to_vec();
    body.extend(events.into_iter().collect::<Vec<_>>().join(&b','));
    body.push(b']');
    if let Some(code) = &settings.test_event_code {
        body.extend(
            format!(",\"test_event_code\":{}", serde_json::Value::from(code.as_str())).bytes(),
        );
    }
    body.push(b'}');
    body
}
