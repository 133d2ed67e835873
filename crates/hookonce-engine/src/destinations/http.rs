//! The `http` destination.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hookonce_core::delivery::{Attempt, AttemptOutcome};
use hookonce_core::event::Headers;
use hookonce_core::rules::EventOutcome;
use hookonce_core::settings::{Destination, HttpSettings, Settings};
use hookonce_core::source::standard_webhooks::Signer;
use hookonce_store::ClaimedDelivery;
use http::{HeaderMap, HeaderName, HeaderValue, Method, header};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{BatchLimits, BatchSendResult, Transport};
use crate::http_client::TransportError;

/// This much of a response is read, so that its connection can be used again.
const RESPONSE_BYTES_MAX: usize = 64 << 10;
/// This much of a failure's response is kept.
const DETAIL_CHARS_MAX: usize = 300;
/// A longer id is omitted from the headers, since servers reject requests whose head is too large.
const HEADER_BYTES_MAX: usize = 1024;

pub struct HttpTransport {
    client: reqwest::Client,
    settings: Arc<Settings>,
    destination: Arc<Destination>,
    url: reqwest::Url,
    /// From a user name and password in the URL.
    credentials: HeaderMap,
    /// Absent with `sign = "source"`.
    signer: Option<Signer>,
    signed_url: Option<String>,
    success_statuses: Option<Vec<u16>>,
    is_failing: AtomicBool,
}

impl HttpTransport {
    pub fn new(
        client: reqwest::Client,
        settings: Arc<Settings>,
        destination: Arc<Destination>,
        http: &HttpSettings,
    ) -> anyhow::Result<HttpTransport> {
        let template =
            client.post(http.url.expose()).build().map_err(reqwest::Error::without_url)?;
        let signer = (!destination.signs_as_source())
            .then(|| Signer::new(&http.secret))
            .transpose()
            .map_err(anyhow::Error::msg)?;
        let url = template.url().clone();
        let credentials = template.headers().clone();
        let success = http.success.clone();
        Ok(HttpTransport {
            client,
            settings,
            destination,
            url,
            credentials,
            signer,
            signed_url: http.signed_url.clone(),
            success_statuses: success,
            is_failing: AtomicBool::new(false),
        })
    }

    async fn attempt_delivery(&self, work: &ClaimedDelivery) -> (AttemptOutcome, Option<Attempt>) {
        let started = Instant::now();
        let (outcome, mut attempt) = match self.build_request(work) {
            Ok(request) => self.post_request(request).await,
            Err(detail) => (AttemptOutcome::Rejected, Attempt { detail, ..Attempt::default() }),
        };
        attempt.took_ms = started.elapsed().as_millis() as i64;
        let failed = outcome != AttemptOutcome::Accepted;
        if !self.is_failing.swap(failed, Ordering::Relaxed) && failed {
            // A response can quote the event, so only an error of our own is logged.
            let cause = attempt
                .status
                .map_or_else(|| attempt.detail.clone(), |status| format!("HTTP {status}"));
            tracing::warn!(destination = self.destination.name, cause, "attempts are failing");
        }
        (outcome, Some(attempt))
    }

    fn build_request(&self, work: &ClaimedDelivery) -> Result<reqwest::Request, String> {
        let (url, mut headers, body) = self.sign_delivery(work, Timestamp::now())?;
        headers.extend(self.credentials.clone());
        for (name, value) in build_delivery_headers(work) {
            headers.insert(
                HeaderName::from_static(name),
                value.try_into().map_err(|_| format!("`{name}` is not valid"))?,
            );
        }
        let mut request = reqwest::Request::new(Method::POST, url);
        (*request.headers_mut(), *request.body_mut()) = (headers, Some(body.into()));
        *request.timeout_mut() = Some(self.destination.policy.timeout.0);
        Ok(request)
    }

    fn sign_delivery(
        &self,
        work: &ClaimedDelivery,
        now: Timestamp,
    ) -> Result<(reqwest::Url, HeaderMap, Bytes), String> {
        let Some(signer) = &self.signer else {
            let source_with_routes = self
                .settings
                .find_source(&work.event.record.source)
                .ok_or("its source is no longer in the settings")?;
            // Standard Webhooks signs this header, and of two with one name the first counts.
            let mut headers = Headers::default();
            headers.push("webhook-id", &work.delivery.id);
            headers.0.extend(work.event.payload.iter().map(|payload| &*payload.headers.0));
            let url = self.signed_url.as_deref().unwrap_or(self.url.as_str());
            let signed =
                source_with_routes.source.sign_request(work.body.clone(), &headers, url, now)?;
            return Ok((signed.build_url(&self.url), signed.headers, signed.body));
        };
        let mut headers = HeaderMap::with_capacity(16);
        let signature = signer.sign_message(&work.delivery.id, now.as_second(), &work.body);
        headers.insert("webhook-timestamp", now.as_second().into());
        headers.insert(
            "webhook-signature",
            signature.try_into().map_err(|_| "the signature is not valid in a header")?,
        );
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(detect_content_type(work)));
        Ok((self.url.clone(), headers, work.body.clone()))
    }

    async fn post_request(&self, request: reqwest::Request) -> (AttemptOutcome, Attempt) {
        let response = match self.client.execute(request).await {
            Ok(response) => response,
            Err(error) => return TransportError::from(error).into_outcome(),
        };
        let status = response.status();
        let mut attempt = Attempt { status: Some(status.as_u16()), ..Attempt::default() };
        if self
            .success_statuses
            .as_ref()
            .map_or(status.is_success(), |success| success.contains(&status.as_u16()))
        {
            read_body_prefix(response, RESPONSE_BYTES_MAX).await;
            return (AttemptOutcome::Accepted, attempt);
        }
        let text = |name| {
            response
                .headers()
                .get(name)
                .map(|value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let retry_after = text(header::RETRY_AFTER).and_then(|text| parse_retry_after(&text));
        let redirect = text(header::LOCATION).filter(|_| status.is_redirection());
        let body = read_body_prefix(response, RESPONSE_BYTES_MAX).await;
        let detail = redirect.map_or_else(
            || String::from_utf8_lossy(&body).into_owned(),
            |location| format!("redirected to {location}, which is not followed"),
        );
        attempt.detail = detail.trim().chars().take(DETAIL_CHARS_MAX).collect();
        attempt.unknown = matches!(status.as_u16(), 500 | 502 | 504);
        let outcome = match status.as_u16() {
            410 => AttemptOutcome::Gone,
            // A 500 is not among them: the application ran, and failed on this delivery.
            429 | 502..=504 => AttemptOutcome::Unavailable { retry_after },
            _ => AttemptOutcome::Failed { retry_after },
        };
        (outcome, attempt)
    }
}

impl Transport for HttpTransport {
    fn get_batch_limits(&self) -> BatchLimits {
        BatchLimits {
            batch_max: 1,
            concurrency: self.destination.policy.concurrency,
            can_prefetch: true,
        }
    }

    fn send_deliveries<'a>(
        &'a self,
        batch: &'a [ClaimedDelivery],
        _: i64,
    ) -> BoxFuture<'a, BatchSendResult> {
        async {
            BatchSendResult { results: vec![self.attempt_delivery(&batch[0]).await], backoff: None }
        }
        .boxed()
    }
}

/// The metadata headers of a delivery. A sender's text in them is percent-encoded where it is not
/// printable ASCII.
pub fn build_delivery_headers(
    work: &ClaimedDelivery,
) -> impl Iterator<Item = (&'static str, String)> {
    let delivery = &work.delivery;
    let event = &work.event.record;
    let text = |text: &Option<String>| text.as_deref().map(percent_encode);
    let headers = [
        ("webhook-id", Some(delivery.id.clone())),
        ("idempotency-key", Some(delivery.id.clone())),
        ("hookonce-route", Some(delivery.route.clone())),
        ("hookonce-event-id", Some(percent_encode(&event.id))),
        ("hookonce-event-type", text(&event.event_type)),
        ("hookonce-attempt", Some((delivery.attempt_count + 1).to_string())),
        ("hookonce-object", text(&event.object)),
        ("hookonce-version", text(&event.version)),
        ("hookonce-total", delivery.amount.map(|amount| amount.total.to_string())),
        ("hookonce-stale", (event.outcome == EventOutcome::Stale).then(|| "true".into())),
    ];
    headers.into_iter().filter_map(|(name, value)| {
        Some((name, value.filter(|value| value.len() <= HEADER_BYTES_MAX)?))
    })
}

/// An event's original body is JSON, unless its sender posted a form.
pub fn detect_content_type(work: &ClaimedDelivery) -> &'static str {
    const FORM: &str = "application/x-www-form-urlencoded";
    let original_type =
        work.event.payload.as_ref().and_then(|payload| payload.headers.get("content-type"));
    let is_original_body =
        work.delivery.body.is_none() && !work.body.trim_ascii_start().starts_with(b"{");
    if is_original_body
        && original_type.is_some_and(|original_type| original_type.starts_with(FORM))
    {
        FORM
    } else {
        "application/json"
    }
}

/// As much of a response as arrives, up to about `bytes_max`.
pub async fn read_body_prefix(mut response: reqwest::Response, bytes_max: usize) -> Vec<u8> {
    let mut body = Vec::new();
    while body.len() < bytes_max
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend_from_slice(&chunk);
    }
    body
}

/// `Retry-After` is a number of seconds or a date.
pub fn parse_retry_after(text: &str) -> Option<Duration> {
    text.trim().parse().map(Duration::from_secs).ok().or_else(|| {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
        date.duration_since(Timestamp::now()).try_into().ok()
    })
}

fn percent_encode(text: &str) -> String {
    const ESCAPED_BYTES: &AsciiSet = &CONTROLS.add(b'%');
    let mut encoded = utf8_percent_encode(text, ESCAPED_BYTES).to_string();
    // HTTP strips whitespace at either end of a header value.
    if encoded.ends_with(' ') {
        encoded.replace_range(encoded.len() - 1.., "%20");
    }
    if encoded.starts_with(' ') {
        encoded.replace_range(..1, "%20");
    }
    encoded
}
