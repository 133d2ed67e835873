use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use serde::Serialize;
use serde_json::value::RawValue;

use super::event::{MetaError, RawFields, read_trimmed_text};
use super::region::Region;
use super::{normalise, phone};

pub type UserData = BTreeMap<&'static str, Identifier>;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Identifier {
    Hashes(Vec<String>),
    Plain(String),
}

/// Meta's key for each hashed value, and the aliases that a contact may use.
const HASHED_FIELDS: [(&str, &[&str]); 11] = [
    ("em", &["email", "emails"]),
    ("ph", &["phone", "phones"]),
    ("fn", &["first_name"]),
    ("ln", &["last_name"]),
    ("db", &["date_of_birth", "birthday"]),
    ("ge", &["gender"]),
    ("ct", &["city"]),
    ("st", &["state", "province"]),
    ("zp", &["zip", "zip_code", "postcode", "postal_code"]),
    ("country", &["country_code"]),
    ("external_id", &[]),
];

const UNHASHED_FIELDS: [&str; 16] = [
    "fbc",
    "fbp",
    "client_ip_address",
    "client_user_agent",
    "ctwa_clid",
    "lead_id",
    "fb_login_id",
    "subscription_id",
    "anon_id",
    "madid",
    "page_id",
    "page_scoped_user_id",
    "ig_account_id",
    "ig_sid",
    "instagram_business_account_id",
    "whatsapp_business_account_id",
];

/// Meta rejects an event whose keys are a subset of one of these.
const INSUFFICIENT_KEY_SETS: [&[&str]; 4] = [
    &["ct", "country", "st", "zp", "ge", "client_user_agent"],
    &["db", "client_user_agent"],
    &["fn", "ge"],
    &["ln", "ge"],
];

const VALUES_MAX: usize = 100;

/// Normalises and hashes the fields that Meta can match. All others are omitted: a contact may contain
/// private notes, and an invalid e-mail address must not fail an event that has a phone number.
pub fn prepare_user_data(
    fields: &RawFields,
    default_region: Option<&Region>,
    current_year: i16,
) -> Result<UserData, MetaError> {
    let mut user = UserData::new();
    let mut omitted_fields = Vec::new();
    for (name, raw) in fields {
        let hashed =
            HASHED_FIELDS.iter().find(|(key, names)| key == name || names.contains(&name.as_str()));
        let used = if let Some((key, _)) = hashed {
            add_hashes(&mut user, key, hash_values(key, raw, default_region, current_year)?)
        } else if let Some((key, value)) = read_unhashed_field(name, raw) {
            user.insert(key, Identifier::Plain(value));
            true
        } else {
            false
        };
        if !used {
            omitted_fields.push(name.clone());
        }
    }
    if INSUFFICIENT_KEY_SETS.iter().any(|set| user.keys().all(|key| set.contains(key))) {
        return Err(MetaError::TooLittleUserData { omitted_fields });
    }
    Ok(user)
}

fn add_hashes(user: &mut UserData, key: &'static str, hashes: Vec<String>) -> bool {
    if hashes.is_empty() {
        return false;
    }
    if let Identifier::Hashes(all_hashes) =
        user.entry(key).or_insert(Identifier::Hashes(Vec::new()))
    {
        all_hashes.extend(hashes);
        all_hashes.sort();
        all_hashes.dedup();
    }
    true
}

fn hash_values(
    key: &str,
    raw: &RawValue,
    default_region: Option<&Region>,
    current_year: i16,
) -> Result<Vec<String>, MetaError> {
    let values = serde_json::from_str::<Vec<&RawValue>>(raw.get()).unwrap_or_else(|_| vec![raw]);
    if values.len() > VALUES_MAX {
        return Err(MetaError::from_field(format!("user_data.{key}"), "has more than 100 values"));
    }
    let mut hashes = Vec::new();
    for text in values.into_iter().filter_map(read_trimmed_text) {
        if text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            hashes.push(text.to_lowercase());
        } else if let Some(normalised) = normalise_value(key, text, default_region, current_year)? {
            hashes.push(hex::encode(digest(&SHA256, normalised.as_bytes())));
        }
    }
    Ok(hashes)
}

fn normalise_value(
    key: &str,
    text: String,
    default_region: Option<&Region>,
    current_year: i16,
) -> Result<Option<String>, MetaError> {
    Ok(match key {
        "em" => normalise::normalise_email(&text),
        "ph" => phone::normalise_phone_number(&text, default_region)
            .map_err(|_| MetaError::MissingCountry)?,
        "fn" | "ln" => normalise::normalise_name(&text),
        "db" => normalise::normalise_birth_date(&text, default_region, current_year),
        "ge" => normalise::normalise_gender(&text),
        "ct" => normalise::normalise_location(&text),
        "st" => normalise::normalise_state(&text),
        "zp" => normalise::normalise_postcode(&text),
        "country" => normalise::normalise_country(&text),
        _ => Some(text),
    })
}

fn read_unhashed_field(name: &str, raw: &RawValue) -> Option<(&'static str, String)> {
    let key = UNHASHED_FIELDS.into_iter().find(|key| *key == name)?;
    let text = read_trimmed_text(raw)?;
    let value = match key {
        "fbc" | "fbp" => normalise::validate_cookie(&text)?,
        "client_ip_address" => text.parse::<std::net::IpAddr>().is_ok().then_some(text)?,
        _ => text,
    };
    Some((key, value))
}
