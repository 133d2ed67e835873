//! Responses: the acknowledgement of events, and the responses to endpoint verification handshakes.

use aws_lc_rs::hmac;
use bytes::Bytes;
use hookonce_expr::Value;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, Response, StatusCode};

use super::{
    BuiltinHandshake, Encoding, Request, Source, SourceSettings, VerificationError, body, identify,
};
use crate::event::{Event, Headers};
use crate::setting_values::ValidationError;

/// Maximum size of an unsigned body that is parsed to detect a handshake.
const UNSIGNED_BYTES_MAX: usize = 1024;

#[derive(Debug)]
pub struct Ack {
    status: StatusCode,
    content_type: Option<HeaderValue>,
    body: Bytes,
}

impl Ack {
    pub fn new(settings: &SourceSettings) -> Result<Ack, ValidationError> {
        if settings.handshake.as_ref().is_some_and(|h| h.when.is_none() && h.builtin.is_none()) {
            return Err(ValidationError::new(
                "handshake",
                "set `when`, to say which request is one",
            ));
        }
        let ack = settings.ack.clone().unwrap_or_default();
        let status = StatusCode::from_u16(ack.status.unwrap_or(200)).ok();
        let status = status.filter(StatusCode::is_success);
        let content_type = ack.content_type.map(HeaderValue::try_from).transpose();
        Ok(Ack {
            status: status
                .ok_or_else(|| ValidationError::new("ack", "`status` must be 200 to 299"))?,
            content_type: content_type.map_err(|_| {
                ValidationError::new("ack", "write `content_type` like \"text/plain\"")
            })?,
            body: ack.body.unwrap_or_default().into(),
        })
    }

    pub fn build_response(&self) -> Response<Bytes> {
        let mut response = Response::new(self.body.clone());
        *response.status_mut() = self.status;
        if let Some(content_type) = &self.content_type {
            response.headers_mut().insert(CONTENT_TYPE, content_type.clone());
        }
        response
    }
}

impl Source {
    pub(super) fn handle_unsigned_handshake(
        &self,
        request: &Request,
    ) -> Result<Option<Response<Bytes>>, VerificationError> {
        let Some(handshake) = &self.settings.handshake else { return Ok(None) };
        Ok(match handshake.builtin {
            Some(BuiltinHandshake::Meta) if request.method == Method::GET => {
                Some(self.handle_meta_challenge(request.query)?)
            }
            Some(BuiltinHandshake::Slack) if is_ssl_check(request.body) => {
                Some(self.ack.build_response())
            }
            Some(BuiltinHandshake::StandardWebhooks) => self.handle_standard_challenge(request),
            _ if handshake.unsigned && request.body.len() <= UNSIGNED_BYTES_MAX => {
                let events = self.parse_events(request.body, Headers::default());
                events.first().and_then(|event| self.handle_handshake_event(event))
            }
            _ => None,
        })
    }

    pub(super) fn handle_handshake_event(&self, event: &Event) -> Option<Response<Bytes>> {
        let handshake = self.settings.handshake.as_ref()?;
        if !identify::is_condition_true(handshake.when.as_ref()?, event) {
            return None;
        }
        let Some(reply) = &handshake.reply else { return Some(self.ack.build_response()) };
        let scope = identify::get_event_scope(event)?;
        Some(match reply.evaluate_value(&scope).ok()? {
            // This signs an arbitrary `token`, so it must never respond to an unsigned request.
            Value::Text(token) if handshake.builtin == Some(BuiltinHandshake::Zoom) => {
                let key = self.verifier.get_first_key().filter(|_| !handshake.unsigned)?;
                let signed = hex::encode(compute_hmac_sha256(key.bytes(), token.as_bytes()));
                let reply = serde_json::json!({"plainToken": token, "encryptedToken": signed});
                build_challenge_response("application/json", reply.to_string())
            }
            Value::Text(text) => build_challenge_response("text/plain", text.into_owned()),
            other => build_challenge_response("application/json", other.to_json()),
        })
    }

    fn handle_meta_challenge(&self, query: &str) -> Result<Response<Bytes>, VerificationError> {
        let get_parameter = |expected_name| {
            form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == expected_name)
        };
        let (Some((_, challenge)), Some((_, mode))) =
            (get_parameter("hub.challenge"), get_parameter("hub.mode"))
        else {
            return Err(VerificationError::MethodNotAllowed);
        };
        match (&self.settings.verify_token, get_parameter("hub.verify_token")) {
            (Some(expected_token), Some((_, received_token)))
                if mode == "subscribe"
                    && !received_token.is_empty()
                    && expected_token.is_equal_to(received_token.as_bytes()) =>
            {
                Ok(build_challenge_response("text/plain", challenge.into_owned()))
            }
            _ => Err(VerificationError::WrongVerifyToken),
        }
    }

    /// The response is signed with a derived key, so it cannot be used as an event's signature.
    fn handle_standard_challenge(&self, request: &Request) -> Option<Response<Bytes>> {
        let challenge = request.headers.get("webhook-challenge")?;
        let key = self.verifier.get_first_key()?;
        let (version, key) = match &self.settings.endpoint_id {
            Some(id) if key.is_public() => ("v2a", [key.bytes(), b".", id.as_bytes()].concat()),
            None if key.is_public() => return Some(self.ack.build_response()),
            _ => ("v1", key.bytes().to_vec()),
        };
        let proof = compute_hmac_sha256(
            compute_hmac_sha256(&key, b"wev-v1").as_ref(),
            challenge.as_bytes(),
        );
        let proof = format!("{version},{}", Encoding::Base64.encode_bytes(proof.as_ref()));
        let mut response = self.ack.build_response();
        response.headers_mut().insert("webhook-challenge-response", proof.parse().ok()?);
        Some(response)
    }
}

/// Slack tests the certificate of a command's URL with an unsigned form.
fn is_ssl_check(request_body: &[u8]) -> bool {
    request_body.len() <= UNSIGNED_BYTES_MAX
        && body::is_form(request_body, &Headers::default())
        && form_urlencoded::parse(request_body)
            .any(|(name, value)| name == "ssl_check" && value == "1")
}

fn compute_hmac_sha256(key: &[u8], message: &[u8]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message)
}

/// `body` echoes request input, so `nosniff` keeps browsers from interpreting it as HTML.
fn build_challenge_response(content_type: &'static str, body: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
