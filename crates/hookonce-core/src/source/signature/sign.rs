//! Signs a request as its provider would.

use bytes::Bytes;
use hookonce_expr::json::{Json, JsonRef};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use jiff::Timestamp;
use serde_json::json;

use super::location::{FieldPath, ValueLocation};
use super::scheme::Scheme;
use super::template::{MessageSegment, TemplateValues};
use super::{SignatureKey, Verifier, jwt, key};
use crate::source::redact::apply_edits;
use crate::source::split::Splitter;
use crate::source::{Algorithm, Request};

const NO_SIGNING_KEY_MESSAGE: &str =
    "only the provider has the private key that signs its requests";

impl Verifier {
    pub fn can_sign(&self) -> bool {
        self.list_signers().any(|(scheme, _)| !scheme.send_only)
    }

    fn list_signers(&self) -> impl Iterator<Item = (&Scheme, &SignatureKey)> {
        self.schemes
            .iter()
            .filter_map(|scheme| Some((scheme, &scheme.keys[scheme.signing_key_index?])))
    }

    pub fn build_query(&self, body: &[u8]) -> Option<String> {
        let (scheme, _) = self.list_signers().next()?;
        let by_hash =
            scheme.signed.has_segment(&MessageSegment::Form) && Json::from_bytes(body).is_ok();
        by_hash.then(|| format!("bodySHA256={}", hex::encode(key::compute_sha256(body, &[]))))
    }

    /// Adds signatures to `headers`, and returns `body`, which some schemes modify. A handler may read
    /// any of its provider's signatures, so every location is signed.
    pub fn sign_request(
        &self,
        headers: &mut HeaderMap,
        mut body: Bytes,
        splitter: &Splitter,
        url: &str,
        now: Timestamp,
    ) -> Result<Bytes, String> {
        let mut signed_locations = Vec::new();
        for (scheme, key) in self.list_signers() {
            // A further field, such as a parent account's signature, is renewed but never added.
            let is_required = match &scheme.location {
                ValueLocation::Field(path) if !signed_locations.is_empty() => splitter
                    .find_events(&parse_body(&body)?)?
                    .into_iter()
                    .any(|it| path.read_field(it).is_some()),
                _ => true,
            };
            if is_required && !signed_locations.contains(&&scheme.location) {
                body = scheme.sign_request(key, headers, body, splitter, url, now)?;
                headers.extend(scheme.send_with.clone());
                signed_locations.push(&scheme.location);
            }
        }
        if signed_locations.is_empty() { Err(NO_SIGNING_KEY_MESSAGE.into()) } else { Ok(body) }
    }
}

impl Scheme {
    fn sign_request(
        &self,
        key: &SignatureKey,
        headers: &mut HeaderMap,
        mut body: Bytes,
        splitter: &Splitter,
        url: &str,
        now: Timestamp,
    ) -> Result<Bytes, String> {
        if let (Algorithm::JwtHs256, ValueLocation::Field(path)) = (self.algorithm, &self.location)
        {
            return wrap_in_token(&body, path, key);
        }
        let count = if self.milliseconds { now.as_millisecond() } else { now.as_second() };
        let timestamp = &if self.rfc3339 { format!("{now:.0}") } else { count.to_string() };
        match &self.timestamp {
            Some(ValueLocation::Header(name)) => set_header(headers, name, timestamp)?,
            Some(ValueLocation::Field(path)) => {
                // A timestamp next to a signature is a string; among an event's own fields it is a
                // number.
                let value = if self.needs_parsed_body() || self.rfc3339 {
                    json!(timestamp)
                } else {
                    json!(count)
                };
                body = set_field_in_events(&body, splitter, path, |_| Ok(value.to_string()))?;
            }
            None => {}
        }
        for name in self.signed.list_headers() {
            if !headers.contains_key(name) {
                let digest = key::compute_sha256(&body, &[]);
                set_header(headers, name, &format!("msg_{}", hex::encode(&digest.as_ref()[..16])))?;
            }
        }
        let request = Request { method: &Method::POST, query: "", headers, body: &body };
        let signature = |event: Option<JsonRef>| {
            let message =
                self.signed.render_message(TemplateValues { request, url, timestamp, event });
            let bytes = key
                .sign_message(&message.map_err(|error| error.to_string())?)
                .ok_or(NO_SIGNING_KEY_MESSAGE)?;
            Ok::<_, String>(self.format.format_entries(
                &self.encoding.encode_bytes(&bytes),
                timestamp,
                "1",
            ))
        };
        match &self.location {
            ValueLocation::Field(path) => set_field_in_events(&body, splitter, path, |event| {
                Ok(json!(signature(Some(event))?).to_string())
            }),
            ValueLocation::Header(name) => {
                let json = self.needs_parsed_body().then(|| parse_body(&body)).transpose()?;
                let signature = signature(json.as_ref().map(Json::get_root))?;
                set_header(headers, name, &signature)?;
                Ok(body)
            }
        }
    }
}

fn set_header(headers: &mut HeaderMap, name: &HeaderName, value: &str) -> Result<(), String> {
    let value = HeaderValue::try_from(value);
    headers.insert(name, value.map_err(|_| "the secret has a character that no header can hold")?);
    Ok(())
}

fn parse_body(body: &[u8]) -> Result<Json, String> {
    Json::from_bytes(body).map_err(|error| format!("the body cannot be signed: {error}"))
}

fn set_field_in_events(
    body: &[u8],
    splitter: &Splitter,
    path: &FieldPath,
    json: impl Fn(JsonRef) -> Result<String, String>,
) -> Result<Bytes, String> {
    let request = parse_body(body)?;
    let edits =
        splitter.find_events(&request)?.into_iter().map(|e| Ok(path.build_edit(e, &json(e)?)));
    Ok(apply_edits(body, &edits.collect::<Result<Vec<_>, String>>()?).into())
}

/// The body is the claims, as they are stored, or a request that already carries them.
fn wrap_in_token(body: &[u8], path: &FieldPath, key: &SignatureKey) -> Result<Bytes, String> {
    let existing_claims =
        path.read_field(parse_body(body)?.get_root()).and_then(|token| jwt::decode_claims(&token));
    let token = jwt::sign_claims(existing_claims.as_deref().unwrap_or(body), key)
        .ok_or(NO_SIGNING_KEY_MESSAGE)?;
    let edit = path.build_edit(parse_body(b"{}")?.get_root(), &json!(token).to_string());
    Ok(apply_edits(b"{}", &[edit]).into())
}
