use std::collections::BTreeMap;

use hookonce_expr::parse_decimal;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use rust_decimal::Decimal;
use serde::Serialize;
use serde_json::value::RawValue;

use super::MetaSettings;
use super::user_data::{self, UserData};

const EVENT_BYTES_MAX: usize = 256 * 1024;

const ACTION_SOURCES: [&str; 9] = [
    "chat",
    "website",
    "app",
    "email",
    "phone_call",
    "physical_store",
    "system_generated",
    "business_messaging",
    "other",
];

const OPTIONAL_FIELDS: [&str; 12] = [
    "event_source_url",
    "referrer_url",
    "opt_out",
    "data_processing_options",
    "data_processing_options_country",
    "data_processing_options_state",
    "app_data",
    "messaging_channel",
    "original_event_data",
    "attribution_data",
    "customer_segmentation",
    "advertiser_tracking_enabled",
];

/// An object's fields as raw JSON, so that no number is rounded.
pub(super) type RawFields = BTreeMap<String, Box<RawValue>>;

/// Why an event cannot be sent to Meta. No message contains personal data.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum MetaError {
    #[error("the event for Meta is over 256 KiB; send only what describes the sale")]
    TooLarge,
    #[error("`{field}` {problem}")]
    Field { field: String, problem: &'static str },
    #[error(
        "a phone number has no calling code; set the destination's `default_country`, such as \"TH\""
    )]
    MissingCountry,
    #[error(
        "`user_data` holds too little for Meta to accept; give it a phone, an e-mail address, an `fbc` or an `external_id`{}",
        if omitted_fields.is_empty() { String::new() } else { format!(" (empty, unreadable or unknown: {})", omitted_fields.join(", ")) }
    )]
    TooLittleUserData { omitted_fields: Vec<String> },
    #[error("`event_time` is more than 7 days ago, and Meta takes nothing older")]
    TooOld,
    #[error("`event_time` is in the future; check the clocks of the sender and of this machine")]
    InFuture,
}

impl MetaError {
    pub(super) fn from_field(field: impl Into<String>, problem: &'static str) -> Self {
        Self::Field { field: field.into(), problem }
    }
}

#[derive(Serialize)]
struct MetaEvent {
    event_name: String,
    event_time: i64,
    event_id: String,
    action_source: String,
    user_data: UserData,
    #[serde(skip_serializing_if = "RawFields::is_empty")]
    custom_data: RawFields,
    #[serde(flatten)]
    optional: RawFields,
}

/// Converts a route's body to the bytes of one Conversions API event: normalised, hashed, validated, and
/// with its id and time fixed. These bytes are stored, and every attempt sends them unchanged.
pub fn prepare_event(
    body_json: &[u8],
    default_event_id: &str,
    default_time_ms: i64,
    settings: &MetaSettings,
) -> Result<Vec<u8>, MetaError> {
    if body_json.len() > EVENT_BYTES_MAX {
        return Err(MetaError::TooLarge);
    }
    let mut fields = parse_object(body_json, "body")?;
    let event_name = take_text(&mut fields, "event_name")?.ok_or_else(|| {
        MetaError::from_field(
            "event_name",
            "is missing; the route's `body` must name the event, such as \"Purchase\"",
        )
    })?;
    let time = parse_event_time(fields.remove("event_time").as_deref(), default_time_ms)?;
    let user = take_object(&mut fields, "user_data")?;
    let event = MetaEvent {
        event_time: time.as_second(),
        event_id: take_text(&mut fields, "event_id")?.unwrap_or_else(|| default_event_id.into()),
        action_source: take_text(&mut fields, "action_source")?.unwrap_or_default(),
        user_data: user_data::prepare_user_data(
            &user,
            settings.find_default_region(),
            TimeZone::UTC.to_datetime(time).year(),
        )?,
        custom_data: normalise_custom_data(take_object(&mut fields, "custom_data")?, &event_name)?,
        event_name,
        optional: fields,
    };
    check_optional_fields(&event.optional)?;
    check_action_source(&event)?;
    Ok(serde_json::to_vec(&event).expect("text keys and raw JSON always serialise"))
}

fn parse_object(json: &[u8], name: &str) -> Result<RawFields, MetaError> {
    let mut fields: RawFields = serde_json::from_slice(json)
        .map_err(|_| MetaError::from_field(name, "must be a JSON object"))?;
    fields.retain(|_, value| value.get() != "null");
    Ok(fields)
}

fn take_object(fields: &mut RawFields, name: &str) -> Result<RawFields, MetaError> {
    fields.remove(name).map_or(Ok(RawFields::new()), |raw| parse_object(raw.get().as_bytes(), name))
}

fn take_text(fields: &mut RawFields, name: &str) -> Result<Option<String>, MetaError> {
    let text = |raw: Box<RawValue>| {
        read_trimmed_text(&raw)
            .ok_or_else(|| MetaError::from_field(name, "must be text, and not empty"))
    };
    fields.remove(name).map(text).transpose()
}

/// Returns a trimmed string, or a number's original digits.
pub(super) fn read_trimmed_text(raw: &RawValue) -> Option<String> {
    if raw.get().starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
        return Some(raw.get().into());
    }
    let text: String = serde_json::from_str(raw.get()).ok()?;
    // Text copied out of a chat often carries zero-width spaces and direction marks.
    let is_invisible =
        |c: char| matches!(c, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{feff}');
    let text =
        text.trim_matches(|character: char| character.is_whitespace() || is_invisible(character));
    (!text.is_empty()).then(|| text.into())
}

fn parse_event_time(raw_time: Option<&RawValue>, default_ms: i64) -> Result<Timestamp, MetaError> {
    // As seconds this is the year 5138, and as milliseconds 1973, so the unit is unambiguous.
    const MILLISECONDS_THRESHOLD: i64 = 100_000_000_000;
    let parse_timestamp = |text: String| match text.parse::<i64>() {
        Ok(number) if number >= MILLISECONDS_THRESHOLD => Timestamp::from_millisecond(number).ok(),
        Ok(number) => Timestamp::from_second(number).ok(),
        Err(_) => text.parse().ok(),
    };
    raw_time
        .map_or_else(
            || Timestamp::from_millisecond(default_ms).ok(),
            |raw| read_trimmed_text(raw).and_then(parse_timestamp),
        )
        .ok_or_else(|| {
            MetaError::from_field(
                "event_time",
                "must be whole Unix seconds or milliseconds, or a time with its offset",
            )
        })
}

fn normalise_custom_data(mut data: RawFields, event_name: &str) -> Result<RawFields, MetaError> {
    let to_raw_value = |json: String| {
        RawValue::from_string(json).expect("a decimal or three letters in quotes is JSON")
    };
    if let Some(value) = data.get_mut("value") {
        let amount = read_trimmed_text(value).as_deref().and_then(parse_decimal);
        let amount = amount.filter(|amount| *amount >= Decimal::ZERO).ok_or_else(|| {
            MetaError::from_field(
                "custom_data.value",
                "must be an amount in major units, such as 590.50, and not negative",
            )
        })?;
        *value = to_raw_value(amount.to_string());
    }
    if let Some(currency) = data.get_mut("currency") {
        let code = read_trimmed_text(currency)
            .filter(|code| code.len() == 3 && code.bytes().all(|byte| byte.is_ascii_alphabetic()))
            .ok_or_else(|| {
                MetaError::from_field(
                    "custom_data.currency",
                    "must be a three-letter code, such as \"THB\"",
                )
            })?;
        *currency = to_raw_value(format!("\"{}\"", code.to_uppercase()));
    }
    if event_name == "Purchase"
        && let Some(missing) =
            ["value", "currency"].into_iter().find(|name| !data.contains_key(*name))
    {
        return Err(MetaError::from_field(
            format!("custom_data.{missing}"),
            "is missing, and a Purchase needs it",
        ));
    }
    let has_ids = |items: Vec<RawFields>| items.iter().all(|item| item.contains_key("id"));
    if data
        .get("contents")
        .is_some_and(|contents| !serde_json::from_str(contents.get()).is_ok_and(has_ids))
    {
        return Err(MetaError::from_field(
            "custom_data.contents",
            "must be a list of objects, each with an `id`",
        ));
    }
    Ok(data)
}

// A misplaced field, such as a phone number outside `user_data`, would be sent to Meta unhashed.
fn check_optional_fields(fields: &RawFields) -> Result<(), MetaError> {
    match fields.keys().find(|name| !OPTIONAL_FIELDS.contains(&name.as_str())) {
        Some(name) => Err(MetaError::from_field(
            name,
            "is not a field of a Meta event; what is known of the buyer goes in `user_data`, and of the sale in `custom_data`",
        )),
        None => Ok(()),
    }
}

fn check_action_source(event: &MetaEvent) -> Result<(), MetaError> {
    let is_missing = |name: &str| !event.optional.contains_key(name);
    let (field, problem) = match event.action_source.as_str() {
        "website" if is_missing("event_source_url") => {
            ("event_source_url", "is missing, and a `website` event needs it")
        }
        "website" if !event.user_data.contains_key("client_user_agent") => {
            ("user_data.client_user_agent", "is missing, and a `website` event needs it")
        }
        "app" if is_missing("app_data") => ("app_data", "is missing, and an `app` event needs it"),
        "business_messaging" if is_missing("messaging_channel") => (
            "messaging_channel",
            "is missing: `business_messaging` is for Meta's own messengers, and a sale in LINE is \"chat\"",
        ),
        known if ACTION_SOURCES.contains(&known) => return Ok(()),
        _ => (
            "action_source",
            "must be one of Meta's values: \"chat\" for a sale in LINE, \"website\", \"physical_store\", …",
        ),
    };
    Err(MetaError::from_field(field, problem))
}
