//! Signed requests to one source's gateway, and their retries.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hookonce_core::paygate::{ApiSettings, ResponseClass, SignedRequest, calculate_retry_delay};
use hookonce_core::settings::{Secret, SourceWithRoutes};
use hookonce_store::{Clock, create_system_clock};
use http::{Method, Response, StatusCode, header};
use reqwest::Url;
use serde::de::IgnoredAny;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::destinations::http::parse_retry_after;
use crate::http_client::{HttpClient, HttpResult};

pub(super) const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
/// The minimum timeout of an attempt, however close the deadline is.
const ATTEMPT_TIMEOUT_MIN: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct PaygateApi {
    pub(super) client: Arc<dyn HttpClient>,
    clock: Clock,
    pub(super) source_with_routes: Arc<SourceWithRoutes>,
    base_url: Url,
    key: Secret,
    secret: Secret,
}

pub(super) struct PaygateRequest {
    pub method: Method,
    pub url: Url,
    /// Empty for a read.
    pub idempotency_key: String,
    pub slip_token: Option<String>,
    /// A successful response is an order, so a proxy's page with status 200 counts as no response.
    pub is_order_creation: bool,
    pub content_type: String,
    pub body: Bytes,
}

/// No retry starts after `deadline`, or once `stop` is cancelled.
#[derive(Clone, Copy)]
pub(super) struct RetryDeadline<'a> {
    pub deadline: Instant,
    pub stop: &'a CancellationToken,
}

impl RetryDeadline<'_> {
    pub fn get_attempt_timeout(self) -> Duration {
        let remaining = self.deadline.saturating_duration_since(Instant::now());
        remaining.clamp(ATTEMPT_TIMEOUT_MIN, ATTEMPT_TIMEOUT)
    }

    /// Sleeps for `delay` and returns true, unless no further attempt may begin after it.
    pub async fn wait_for_retry(self, delay: Duration) -> bool {
        Instant::now() + delay <= self.deadline
            && self.stop.run_until_cancelled(tokio::time::sleep(delay)).await.is_some()
    }
}

/// The result of the latest attempt at a request.
pub(super) struct CallAttempt {
    /// The response and its class, if there was a response.
    pub response: Option<(Response<Bytes>, ResponseClass)>,
    /// A description for the operator. It contains nothing from the body except an error code.
    pub detail: String,
    /// How long to wait before another attempt.
    pub retry_delay: Duration,
}

impl CallAttempt {
    pub fn is_retryable(&self) -> bool {
        matches!(self.response, None | Some((_, ResponseClass::Retry(_))))
    }

    /// Whether the gateway itself rate-limited the attempt, which therefore had no effect.
    pub fn is_throttled(&self) -> bool {
        matches!(&self.response, Some((response, ResponseClass::Retry(failure)))
            if response.status() == StatusCode::TOO_MANY_REQUESTS && failure.code.is_some())
    }
}

impl PaygateRequest {
    pub fn from_url(url: Url) -> PaygateRequest {
        let (key, content_type, body) = Default::default();
        PaygateRequest {
            method: Method::GET,
            url,
            idempotency_key: key,
            slip_token: None,
            is_order_creation: false,
            content_type,
            body,
        }
    }
}

impl PaygateApi {
    /// `None` for a source without `api_url`, `api_key` and `api_secret`.
    pub fn new(
        client: reqwest::Client,
        source_with_routes: &Arc<SourceWithRoutes>,
    ) -> Option<PaygateApi> {
        PaygateApi::with_client(Arc::new(client), create_system_clock(), source_with_routes)
    }

    pub fn with_client(
        client: Arc<dyn HttpClient>,
        clock: Clock,
        source_with_routes: &Arc<SourceWithRoutes>,
    ) -> Option<PaygateApi> {
        let settings = source_with_routes.source.settings();
        let base = settings.api_url.as_ref()?.parse().ok()?;
        let key = settings.api_key.clone()?;
        let secret = settings.api_secret.clone()?;
        Some(PaygateApi {
            client,
            clock,
            source_with_routes: source_with_routes.clone(),
            base_url: base,
            key,
            secret,
        })
    }

    pub(super) fn now_ms(&self) -> i64 {
        (self.clock)()
    }

    pub(super) fn settings(&self) -> &ApiSettings {
        &self.source_with_routes.source.settings().api
    }

    /// `path` is already percent-encoded.
    pub(super) fn build_url(&self, path: &str, query: Option<&str>) -> Url {
        let mut url = self.base_url.clone();
        url.set_path(&format!("{}{path}", self.base_url.path().trim_end_matches('/')));
        url.set_query(query);
        url
    }

    /// Retries a read until the response is final or `deadline` allows no further attempt.
    pub(super) async fn send_with_retries(
        &self,
        request: &PaygateRequest,
        deadline: RetryDeadline<'_>,
    ) -> CallAttempt {
        let mut attempt_count = 0;
        loop {
            attempt_count += 1;
            let attempt =
                self.attempt_request(request, deadline.get_attempt_timeout(), attempt_count).await;
            if !attempt.is_retryable() || !deadline.wait_for_retry(attempt.retry_delay).await {
                return attempt;
            }
        }
    }

    pub(super) async fn attempt_request(
        &self,
        request: &PaygateRequest,
        timeout: Duration,
        attempt_count: u32,
    ) -> CallAttempt {
        let mut retry_after_seconds = None;
        let (last, detail) = match self.sign_and_send(request, timeout).await {
            Ok(response)
                if request.is_order_creation
                    && response.status().is_success()
                    && !response.body().is_empty()
                    && serde_json::from_slice::<IgnoredAny>(response.body()).is_err() =>
            {
                (
                    None,
                    format!(
                        "HTTP {} without an order; check `api_url`",
                        response.status().as_u16()
                    ),
                )
            }
            Ok(response) => {
                let mut class =
                    ResponseClass::from_response(response.status().as_u16(), response.body());
                if self.settings().remembers_failures && is_replay(&response) {
                    class = class.reclassify_as_cached(response.status().as_u16());
                }
                let failure = class.get_error_body().cloned().unwrap_or_default();
                let header = response.headers().get(header::RETRY_AFTER);
                let header = header.and_then(|value| parse_retry_after(value.to_str().ok()?));
                retry_after_seconds =
                    failure.retry_after_seconds.or(header.map(|wait| wait.as_secs_f64()));
                let detail = failure.format_message(response.status().as_u16());
                (Some((response, class)), detail)
            }
            Err(error) => (None, error.detail),
        };
        if !matches!(last, Some((_, ResponseClass::Success))) {
            let source = self.source_with_routes.name();
            let path = request.url.path();
            tracing::warn!(source, path, detail, "a call to the gateway failed");
        }
        CallAttempt {
            response: last,
            detail,
            retry_delay: calculate_retry_delay(attempt_count, retry_after_seconds),
        }
    }

    async fn sign_and_send(&self, request: &PaygateRequest, timeout: Duration) -> HttpResult {
        let (settings, PaygateRequest { method, url, idempotency_key: key, body, .. }) =
            (self.settings(), request);
        let now_ms = self.now_ms();
        let timestamp = if settings.milliseconds { now_ms } else { now_ms / 1000 }.to_string();
        let nonce = format!("{now_ms:x}{:016x}", fastrand::u64(..));
        let signed = SignedRequest {
            method: method.as_str(),
            path: url.path(),
            query: url.query().unwrap_or_default(),
            timestamp: &timestamp,
            nonce: &nonce,
            version: &settings.version,
            idempotency_key: key,
            body,
        };
        let signature = settings.sign_request(self.secret.expose(), &signed);
        let token = request.slip_token.as_deref();
        let is_bearer = settings.slip_token_header.eq_ignore_ascii_case("authorization");
        let bearer = token.filter(|_| is_bearer).unwrap_or(self.key.expose());
        let mut head = http::Request::builder()
            .method(method)
            .uri(url.as_str())
            .header(header::AUTHORIZATION, format!("Bearer {bearer}"))
            .header("pg-signature", signature.expect("the secret was checked at the start"))
            .header("pg-version", &settings.version)
            .header(&settings.timestamp_header, &timestamp)
            .header(&settings.nonce_header, &nonce);
        if let Some(token) = token.filter(|_| !is_bearer) {
            head = head.header(&settings.slip_token_header, token);
        }
        if method == Method::POST {
            head = head
                .header("idempotency-key", key)
                .header(header::CONTENT_TYPE, &request.content_type)
                .header(header::CONTENT_LENGTH, body.len());
        }
        self.client.send_with_timeout(head.body(body.clone()), timeout).await
    }
}

/// Whether the response is a replay of the gateway's first response for this idempotency key.
pub(super) fn is_replay(response: &Response<Bytes>) -> bool {
    response.headers().get("idempotent-replay").is_some_and(|value| value == "true")
}
