//! Contacts: the application's data about a person, which `contact(key)` reads.

use std::borrow::Cow;
use std::collections::BTreeMap;

use hookonce_core::settings::Period;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{ApiResult, EmptyBody, OperationRegistry, format_timestamp};
use crate::AccessLevel::App;
use crate::{AdminState, ApiError};

const CONTACT_BYTES_MAX: usize = 16 << 10;
/// The lifetime of Meta's click cookie.
const TTL_DEFAULT: Period = Period::from_days(90);
const TTL_MAX: Period = Period::from_days(730);

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation(
        "PUT /api/contacts/{key}",
        App,
        "Store a contact, replacing any earlier one",
        put_contact,
    );
    api.add_operation("GET /api/contacts/{key}", App, "Show a contact", get_contact);
    api.add_operation("DELETE /api/contacts/{key}", App, "Delete a contact", delete_contact);
}

/// Values are stored as raw JSON, so that a long number loses no precision.
#[derive(Debug, Serialize, Deserialize)]
pub struct ContactFields(BTreeMap<String, Box<RawValue>>);

#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "Contact")]
pub struct ContactView {
    pub data: ContactFields,
    pub expires_at: String,
}

#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "Deleted")]
pub struct DeleteContactResponse {
    /// Whether the contact existed.
    pub deleted: bool,
}

async fn put_contact(
    admin: AdminState,
    key: String,
    ContactFields(mut fields): ContactFields,
) -> ApiResult<EmptyBody> {
    let ttl = fields.remove("expires_in").map(|ttl| serde_json::from_str(ttl.get()));
    let ttl = ttl.unwrap_or(Ok(TTL_DEFAULT)).ok();
    let ttl = ttl.filter(|ttl| !ttl.0.is_zero() && *ttl <= TTL_MAX).ok_or_else(|| {
        ApiError::bad_request(r#"write `expires_in` like "12h" or "30d", up to "730d""#)
    })?;
    // An empty contact would release a waiting sale that a later, complete contact could still match.
    if fields.is_empty() {
        return Err(ApiError::bad_request(r#"send what you know, such as {"phone": "…"}"#));
    }
    let data = serde_json::to_vec(&fields).expect("names and raw JSON always serialise");
    if data.len() > CONTACT_BYTES_MAX {
        return Err(ApiError::bad_request(format!(
            "a contact holds at most {CONTACT_BYTES_MAX} bytes"
        )));
    }
    admin.store.put_contact(&key, data.into(), ttl.0).await?;
    Ok(EmptyBody {})
}

async fn get_contact(admin: AdminState, key: String, _: EmptyBody) -> ApiResult<ContactView> {
    let found = admin.store.get_contact(&key).await?.and_then(|(data, expires_ms)| {
        Some(ContactView {
            data: serde_json::from_slice(&data).ok()?,
            expires_at: format_timestamp(expires_ms),
        })
    });
    found.ok_or_else(|| ApiError::not_found("there is no such contact, or it has expired"))
}

async fn delete_contact(
    admin: AdminState,
    key: String,
    _: EmptyBody,
) -> ApiResult<DeleteContactResponse> {
    Ok(DeleteContactResponse { deleted: admin.store.delete_contact(&key).await? })
}

impl JsonSchema for ContactFields {
    fn schema_name() -> Cow<'static, str> {
        "ContactFields".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "object",
            "description": "Any fields, in plain text. Meta reads `phone`, `email`, `fbc` and the like.",
            "properties": {
                "expires_in": {"type": "string", "default": "90d", "writeOnly": true},
            },
        })
    }
}
