//! Request authentication. The signed text is built independently of Hookonce's signer, which the sandbox
//! tests.

use std::collections::{HashSet, VecDeque};

use aws_lc_rs::{constant_time, digest, hmac};
use axum::http::request::Parts;
use hookonce_core::paygate::API_VERSION;
use serde_json::json;

use super::gateway::GatewayState;
use super::response::GatewayResponse;

const WINDOW_SECONDS: i64 = 300;

/// The nonces whose timestamps could still be accepted.
#[derive(Default)]
pub struct Nonces {
    seen: HashSet<String>,
    by_age: VecDeque<(i64, String)>,
}

impl Nonces {
    fn insert_nonce(&mut self, nonce: &str, now: i64) -> bool {
        while let Some((_, expired_nonce)) =
            self.by_age.pop_front_if(|(seen_time, _)| now - *seen_time > 2 * WINDOW_SECONDS)
        {
            self.seen.remove(&expired_nonce);
        }
        self.by_age.push_back((now, nonce.into()));
        self.seen.insert(nonce.into())
    }
}

pub fn get_header<'a>(request: &'a Parts, name: &str) -> &'a str {
    request.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

pub fn has_bearer(request: &Parts, token: &str) -> bool {
    is_equal_constant_time(get_header(request, "authorization"), &format!("Bearer {token}"))
}

fn is_equal_constant_time(given: &str, expected: &str) -> bool {
    constant_time::verify_slices_are_equal(given.as_bytes(), expected.as_bytes()).is_ok()
}

/// Returns the signed text and its signature. `head` is the seven lines taken from the request line and
/// headers.
fn sign_request(secret: &str, head: [&str; 7], body: &[u8]) -> (String, String) {
    let body = hex::encode(digest::digest(&digest::SHA256, body));
    let text = format!("v1\n{}\n{body}", head.join("\n"));
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), text.as_bytes());
    (text, format!("v1={}", hex::encode(tag)))
}

impl GatewayState {
    pub fn authenticate_request(
        &mut self,
        request: &Parts,
        body: &[u8],
    ) -> Result<(), GatewayResponse> {
        let reject = |code, message: &str| Err(GatewayResponse::new_rejection(401, code, message));
        if !has_bearer(request, &self.options.api_key) {
            return reject("invalid_api_key", "send `Authorization: Bearer <api key>`");
        }
        let [timestamp, nonce, version, key] =
            ["pg-timestamp", "pg-nonce", "pg-version", "idempotency-key"]
                .map(|name| get_header(request, name));
        let method = request.method.as_str();
        let uri = &request.uri;
        let head = [method, uri.path(), uri.query().unwrap_or(""), timestamp, nonce, version, key];
        let (text, signature) = sign_request(&self.options.api_secret, head, body);
        if !is_equal_constant_time(get_header(request, "pg-signature"), &signature) {
            return reject("invalid_signature", &format!("the text to sign was {text:?}"));
        }
        let now = self.clock.get_unix_seconds();
        if !timestamp
            .parse()
            .is_ok_and(|seconds: i64| seconds.abs_diff(now) <= WINDOW_SECONDS as u64)
        {
            return reject("timestamp_out_of_range", "PG-Timestamp is more than 300 s away");
        }
        if nonce.is_empty() || !self.nonces.insert_nonce(nonce, now) {
            return reject("nonce_replayed", "send a new PG-Nonce with every attempt");
        }
        if version != API_VERSION {
            return Err(GatewayResponse::new_rejection(
                400,
                "unsupported_version",
                format!("use {API_VERSION}"),
            ));
        }
        Ok(())
    }

    /// The vectors use their own secret, so they need no authentication and do not reveal `api_secret`.
    pub fn build_test_vectors(&self) -> GatewayResponse {
        let secret = "test-vector-secret";
        let timestamp = "1767225600";
        let nonce = "test-vector-nonce";
        let request = |name, method, path, query, key, body: &str| {
            let head = [method, path, query, timestamp, nonce, API_VERSION, key];
            let (text, signature) = sign_request(secret, head, body.as_bytes());
            json!({
                "name": name, "secret": secret, "method": method, "path": path, "query": query,
                "timestamp": timestamp, "nonce": nonce, "version": API_VERSION,
                "idempotency_key": key, "body": body, "signed_text": text, "signature": signature,
            })
        };
        let query = "channel=withdrawal&amount_minor=50000";
        let order = r#"{"amount_minor":50000,"sender":{"account_name_th":"ทดสอบ ระบบ"}}"#;
        let key = self.keys.get_current_key();
        let body = r#"{"id":"evt_vector","type":"test.vector"}"#;
        GatewayResponse::from_items([
            request("signed_get", "GET", "/v1/pay/quote", query, "", ""),
            request("signed_post", "POST", "/v1/pay/deposits", "", "test-vector-key", order),
            json!({
                "name": "signed_webhook", "key": key.to_public_jwk(), "event_id": "evt_vector",
                "timestamp": timestamp, "body": body,
                "signature": key.sign_webhook("evt_vector", 1_767_225_600, body.as_bytes()),
            }),
        ])
    }
}
