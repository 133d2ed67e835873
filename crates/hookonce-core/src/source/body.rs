//! Reads a request's body, which is JSON or a form.

use std::collections::BTreeMap;

use hookonce_expr::json::{Json, JsonError};

use crate::event::{Headers, ParsedEvent};

pub const FORM_CONTENT_TYPE: &str = "application/x-www-form-urlencoded";
/// Maximum number of fields in a form.
pub const FORM_FIELDS_MAX: usize = 10_000;

/// Also inspects `body`, because the content type is unsigned and `curl -d` labels JSON as a form.
pub fn is_form(body: &[u8], headers: &Headers) -> bool {
    !matches!(body.trim_ascii_start().first(), Some(b'{' | b'['))
        && body.contains(&b'=')
        && headers.get("content-type").is_none_or(is_form_content_type)
}

pub fn is_form_content_type(content_type: &str) -> bool {
    content_type.to_lowercase().starts_with(FORM_CONTENT_TYPE)
}

pub fn has_too_many_fields(form: &[u8]) -> bool {
    memchr::memchr_iter(b'&', form).nth(FORM_FIELDS_MAX - 1).is_some()
}

/// Parses `form` as a map. If it has the field `json_field`, that field's JSON is the event.
pub fn read_form(form: &[u8], json_field: Option<&str>) -> Result<ParsedEvent, String> {
    if has_too_many_fields(form) {
        return Err(format!("its form has more than {FORM_FIELDS_MAX} fields"));
    }
    let read = || -> Result<ParsedEvent, JsonError> {
        let fields: BTreeMap<_, _> = form_urlencoded::parse(form).collect();
        let request = Json::from_bytes(&serde_json::to_vec(&fields)?)?;
        Ok(match json_field.and_then(|name| fields.get(name)) {
            Some(inner) => {
                ParsedEvent { event: Json::from_bytes(inner.as_bytes())?, request: Some(request) }
            }
            None => ParsedEvent { event: request, request: None },
        })
    };
    read().map_err(|error| error.to_string())
}
