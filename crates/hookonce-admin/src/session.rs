//! Logging in to the console.
//!
//! A session is two values signed with the token: a cookie that scripts cannot read, and a proof that only
//! the console's origin can read. Every request needs both, so another site cannot forge a request, and
//! another port of this host, which also receives the cookie, cannot use it. Sessions are stateless: every
//! node can verify one, and changing the token invalidates them all.

use std::time::Duration;

use aws_lc_rs::hmac;
use axum::extract::rejection::JsonRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Json, Router};
use hookonce_core::settings::Secret;
use hookonce_engine::bad_tokens::Credential;
use jiff::Timestamp;
use serde::Deserialize;

use crate::access::get_header_text;
use crate::{AccessLevel, AdminState, ApiError};

const SESSION_TTL: Duration = Duration::from_secs(12 * 3600);
const PROOF_HEADER: HeaderName = HeaderName::from_static("hookonce-proof");
/// Logins are unauthenticated, and a throttled one is held in memory until it is rejected.
const LOGIN_BODY_BYTES_MAX: usize = 16 << 10;

#[derive(Deserialize)]
struct LoginRequest {
    /// A token, or the ticket of a link.
    token: String,
}

/// Returns a login link that is valid for `ttl`. `base` is like `http://127.0.0.1:8081`.
pub fn build_login_link(base: &str, token: &Secret, ttl: Duration) -> String {
    // The ticket is in the URL fragment, so it appears in no server log.
    format!("{}/#/login/{}", base.trim_end_matches('/'), issue_ticket(token, "link", ttl))
}

pub fn build_router() -> Router<AdminState> {
    let handlers = post(log_in).delete(log_out).layer(DefaultBodyLimit::max(LOGIN_BODY_BYTES_MAX));
    Router::new().route("/api/session", handlers)
}

/// Whether the request presents a session, valid or not. A logged-out console sends an empty proof.
pub fn has_credentials(headers: &HeaderMap) -> bool {
    !get_header_text(headers, PROOF_HEADER).is_empty() && headers.contains_key(header::COOKIE)
}

pub fn is_logged_in(headers: &HeaderMap, token: &Secret) -> bool {
    let cookies = get_header_text(headers, header::COOKIE).split(';');
    let mut cookies = cookies.filter_map(|cookie| cookie.trim().split_once('='));
    cookies.any(|(name, value)| {
        name == get_cookie_name(headers)
            && is_valid_ticket(value, token, "session")
            && compute_signature(token, "proof", value)
                .is_equal_to(get_header_text(headers, PROOF_HEADER).as_bytes())
    })
}

/// Accepts only JSON, which a form on another site cannot send.
async fn log_in(
    State(admin): State<AdminState>,
    headers: HeaderMap,
    login: Result<Json<LoginRequest>, JsonRejection>,
) -> Result<impl IntoResponse, ApiError> {
    let Json(login) = login.map_err(|error| ApiError::new(error.status(), error.body_text()))?;
    let presented = login.token.trim();
    let is_presented = |token: &Secret| {
        token.is_equal_to(presented.as_bytes()) || is_valid_ticket(presented, token, "link")
    };
    let Some((token, access)) =
        admin.find_token(is_presented).filter(|(_, access)| *access != AccessLevel::App)
    else {
        if !presented.is_empty() {
            admin.engine.throttle_bad_token(Credential::Login).await;
        }
        let message = "that token is wrong, or that link has expired";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, message));
    };
    let session = issue_ticket(&token, "session", SESSION_TTL);
    let proof = compute_signature(&token, "proof", &session);
    let body =
        serde_json::json!({"proof": proof.expose(), "can_act": access == AccessLevel::Write});
    Ok((build_set_cookie_header(&headers, &session, SESSION_TTL), Json(body)))
}

async fn log_out(headers: HeaderMap) -> impl IntoResponse {
    (build_set_cookie_header(&headers, "", Duration::ZERO), Json(serde_json::json!({})))
}

fn build_set_cookie_header(
    headers: &HeaderMap,
    value: &str,
    ttl: Duration,
) -> [(HeaderName, String); 1] {
    // Detect TLS from the browser's `Origin` header, since a proxy may terminate TLS.
    let secure = if get_header_text(headers, header::ORIGIN).starts_with("https:") {
        "; Secure"
    } else {
        ""
    };
    let name = get_cookie_name(headers);
    let seconds = ttl.as_secs();
    [(
        header::SET_COOKIE,
        format!("{name}={value}; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}"),
    )]
}

/// The name includes the port, so that two gateways on one host do not log each other out.
fn get_cookie_name(headers: &HeaderMap) -> String {
    let port = get_header_text(headers, header::HOST)
        .rsplit(':')
        .next()
        .and_then(|port| port.parse::<u16>().ok());
    format!("hookonce-{}", port.unwrap_or(0))
}

fn issue_ticket(token: &Secret, purpose: &str, ttl: Duration) -> String {
    let expiry = (Timestamp::now().as_millisecond() + ttl.as_millis() as i64).to_string();
    format!("{expiry}.{}", compute_signature(token, purpose, &expiry).expose())
}

fn is_valid_ticket(ticket: &str, token: &Secret, purpose: &str) -> bool {
    ticket.split_once('.').is_some_and(|(expiry, signature)| {
        compute_signature(token, purpose, expiry).is_equal_to(signature.as_bytes())
            && expiry.parse().is_ok_and(|expiry: i64| expiry > Timestamp::now().as_millisecond())
    })
}

fn compute_signature(token: &Secret, purpose: &str, text: &str) -> Secret {
    let key = hmac::Key::new(hmac::HMAC_SHA256, token.expose().as_bytes());
    Secret::new(hex::encode(hmac::sign(&key, format!("{purpose} {text}").as_bytes())))
}
