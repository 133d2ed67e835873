//! Protects the admin listener against cross-site requests and script injection from a sender's text.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::access::get_header_text;
use crate::{AdminState, ApiError};

/// With Trusted Types and no policy, the browser rejects any conversion of text into markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// Names with these suffixes cannot be registered in public DNS.
const PRIVATE_DOMAIN_SUFFIXES: [&str; 4] = [".localhost", ".local", ".internal", ".svc"];

pub async fn enforce_browser_security(
    State(admin): State<AdminState>,
    request: Request,
    next: Next,
) -> Response {
    let host = get_header_text(request.headers(), header::HOST);
    if !is_allowed_host(host, &admin.engine.settings().server.admin_hosts) {
        let message = "the Host header names another site; if that name is this gateway's, add it to `admin_hosts`";
        return ApiError::new(StatusCode::FORBIDDEN, message).into_response();
    }
    let mut response = next.run(request).await;
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Prevents DNS rebinding: a site whose name resolves to this machine would share the console's origin.
fn is_allowed_host(host: &str, admin_hosts: &[String]) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return host.is_empty() };
    let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || !name.contains('.')
        || PRIVATE_DOMAIN_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
        || admin_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(&name))
}
