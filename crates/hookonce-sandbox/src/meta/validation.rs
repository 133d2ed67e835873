//! Meta's validation rules for an event.

use serde_json::Value;

pub const TOO_OLD_SUBCODE: u32 = 2_804_003;
const WEEK_SECONDS: i64 = 7 * 24 * 3600;

const HASHED_FIELDS: [&str; 10] = ["em", "ph", "fn", "ln", "db", "ge", "ct", "st", "zp", "country"];
const UNHASHED_FIELDS: [&str; 4] = ["fbc", "fbp", "client_ip_address", "client_user_agent"];
const INSUFFICIENT_FIELD_SETS: [&str; 4] =
    ["ct country st zp ge client_user_agent", "db client_user_agent", "fn ge", "ln ge"];

/// An `error_subcode` of error code 100, and its message.
pub type MetaValidationError = (u32, &'static str);

/// Meta publishes no list of subcodes, so this made-up subcode replaces every unknown one.
pub const fn build_validation_error(text: &'static str) -> MetaValidationError {
    (2_804_999, text)
}

pub fn check_event(event: &Value, now: i64) -> Result<(), MetaValidationError> {
    let require =
        |condition: bool, error: MetaValidationError| if condition { Ok(()) } else { Err(error) };
    let time = event["event_time"]
        .as_i64()
        .ok_or(build_validation_error("event_time must be an integer"))?;
    require(time >= now - WEEK_SECONDS, (TOO_OLD_SUBCODE, "event_time is more than 7 days ago"))?;
    require(time <= now + 600, (2_804_004, "event_time is in the future"))?;
    require(
        event["event_name"].as_str().is_some_and(|name| !name.is_empty()),
        build_validation_error("event_name is required"),
    )?;
    check_user(&event["user_data"])?;
    check_source(event)?;

    let custom_data = &event["custom_data"];
    let has_price = custom_data["value"].is_number()
        && custom_data["currency"].as_str().is_some_and(|code| code.len() == 3);
    require(
        has_price || event["event_name"] != "Purchase",
        build_validation_error("a Purchase needs a value and a currency"),
    )?;
    let has_valid_contents = custom_data["contents"]
        .as_array()
        .is_some_and(|items| items.iter().all(|item| !item["id"].is_null()));
    require(
        has_valid_contents || custom_data["contents"].is_null(),
        (2_804_008, "contents must be a list of objects with an id"),
    )
}

fn check_user(user: &Value) -> Result<(), MetaValidationError> {
    let user = user.as_object().ok_or(build_validation_error("user_data is required"))?;
    let is_hash = |value: &Value| {
        value.as_str().is_some_and(|text| {
            text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        })
    };
    for (key, value) in user {
        let hashed = value
            .as_array()
            .map_or(is_hash(value), |values| !values.is_empty() && values.iter().all(is_hash));
        if HASHED_FIELDS.contains(&key.as_str()) && !hashed {
            return Err(build_validation_error(
                "personal values must be hashed with SHA-256, in lower-case hex",
            ));
        } else if UNHASHED_FIELDS.contains(&key.as_str()) && hashed {
            return Err(build_validation_error(
                "cookies, the IP address and the user agent must not be hashed",
            ));
        }
    }
    if INSUFFICIENT_FIELD_SETS
        .iter()
        .any(|set| user.keys().all(|key| set.split(' ').any(|field| field == key)))
    {
        return Err((2_804_050, "there is too little customer information to match"));
    }
    Ok(())
}

fn check_source(event: &Value) -> Result<(), MetaValidationError> {
    let complete = match event["action_source"].as_str().unwrap_or_default() {
        "website" => {
            event["event_source_url"].is_string()
                && event["user_data"]["client_user_agent"].is_string()
        }
        "business_messaging" => matches!(
            event["messaging_channel"].as_str(),
            Some("messenger" | "instagram" | "whatsapp")
        ),
        "app" => event["app_data"]["extinfo"].is_array(),
        "chat" | "physical_store" | "email" | "phone_call" | "system_generated" | "other" => true,
        _ => return Err(build_validation_error("action_source is missing or unknown")),
    };
    if complete {
        Ok(())
    } else {
        Err(build_validation_error("the event lacks a field that its action_source needs"))
    }
}
