//! The responses of `/out`.

use std::time::Duration;

use bytes::Bytes;
use hookonce_core::paygate::{FingerprintError, ResponseCode};
use hookonce_store::StoreError;
use http::{HeaderValue, Response, StatusCode, header};
use serde_json::json;

/// The header `hookonce-outcome`, which is all that a caller needs to decide what to do.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OutcomeHeader {
    Done,
    /// It had no effect, and the caller may release what it holds.
    Rejected,
    /// The caller must retry the call, and release nothing meanwhile.
    Unknown,
}

/// An error response that Hookonce generates. It has the format of the gateway's errors.
#[derive(Debug, thiserror::Error)]
pub enum OutboundError {
    #[error("no source of this name has `api_url`, `api_key` and `api_secret`")]
    UnknownSource,
    #[error("the gateway takes only GET and POST")]
    MethodNotAllowed,
    #[error(
        "write the gateway's path plainly, like /out/pay/v1/pay/deposits, without `..`, `//` or a `/` at the end"
    )]
    InvalidPath,
    #[error("`Idempotency-Key` must be 1 to 255 visible ASCII characters")]
    InvalidKey,
    #[error(transparent)]
    InvalidContent(#[from] FingerprintError),
    #[error("the body is over {0} bytes")]
    TooLarge(usize),
    #[error("the body did not arrive whole and in time")]
    Incomplete,
    #[error(
        "send a `merchant_reference` or an `Idempotency-Key`; without one, two real orders could look like one call made twice"
    )]
    MissingReference,
    #[error("this `Idempotency-Key` was first used with another path or content")]
    KeyReused,
    #[error(
        "call {0} has this `merchant_reference` and its outcome is unknown; repeat that call, with its own content and key, until it has an answer"
    )]
    ReferenceUnresolved(i64),
    #[error(
        "call {0} has made a withdrawal with this `merchant_reference`, so nothing was sent; for a second payout use a new reference, or an `Idempotency-Key` of its own"
    )]
    ReferenceUsed(i64),
    #[error(
        "call {0} is so old that the gateway may have forgotten its key, so sending it again could make a second order; see `hookonce calls`"
    )]
    KeyExpired(i64),
    #[error(
        "the gateway has refused the call under this `Idempotency-Key` ({detail}), so it was not sent again; to try afresh, use a new key"
    )]
    PreviouslyRejected { detail: String, response: Option<ResponseCode> },
    #[error("the outcome is unknown ({detail}); it is safe to repeat this same call")]
    Unknown { detail: String, retry_delay: Duration },
    #[error("too many calls are under way; repeat this one")]
    Overloaded,
    #[error("nothing was sent this time, because {0}")]
    Store(#[from] StoreError),
}

impl OutboundError {
    pub(super) fn with_unknown_outcome(detail: String) -> OutboundError {
        OutboundError::Unknown { detail, retry_delay: Duration::from_secs(1) }
    }

    /// Whether the request was rejected by validation, before the store was consulted.
    pub(super) fn is_invalid_request(&self) -> bool {
        matches!(
            self,
            OutboundError::MethodNotAllowed
                | OutboundError::InvalidPath
                | OutboundError::InvalidContent(_)
                | OutboundError::TooLarge(_)
        )
    }

    pub fn into_response(self) -> Response<Bytes> {
        use OutcomeHeader::{Rejected, Unknown};
        let (status, code, outcome) = match &self {
            OutboundError::UnknownSource => (StatusCode::NOT_FOUND, "unknown_source", Unknown),
            OutboundError::MethodNotAllowed => {
                (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", Rejected)
            }
            OutboundError::InvalidPath
            | OutboundError::InvalidKey
            | OutboundError::InvalidContent(_) => {
                (StatusCode::BAD_REQUEST, "invalid_request", Rejected)
            }
            OutboundError::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "too_large", Rejected),
            OutboundError::Incomplete => (StatusCode::REQUEST_TIMEOUT, "incomplete", Unknown),
            OutboundError::MissingReference => {
                (StatusCode::BAD_REQUEST, "idempotency_key_required", Rejected)
            }
            OutboundError::KeyReused => (StatusCode::CONFLICT, "idempotency_key_reused", Unknown),
            OutboundError::ReferenceUnresolved(_) => {
                (StatusCode::CONFLICT, "reference_unresolved", Unknown)
            }
            // Not `refused`: what the caller holds for this reference has been paid out.
            OutboundError::ReferenceUsed(_) => (StatusCode::CONFLICT, "reference_used", Unknown),
            OutboundError::KeyExpired(_) => {
                (StatusCode::CONFLICT, "idempotency_key_expired", Unknown)
            }
            OutboundError::PreviouslyRejected { response, .. } => {
                let (status, code) = response
                    .as_ref()
                    .map_or((409, "refused"), |stored| (stored.status, &stored.code));
                (StatusCode::from_u16(status).unwrap_or(StatusCode::CONFLICT), code, Rejected)
            }
            OutboundError::Unknown { .. } => {
                (StatusCode::GATEWAY_TIMEOUT, "outcome_unknown", Unknown)
            }
            OutboundError::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "overloaded", Unknown),
            OutboundError::Store(_) => {
                (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable", Unknown)
            }
        };
        let seconds = match self {
            OutboundError::Unknown { retry_delay, .. } => {
                Some(retry_delay.as_millis().div_ceil(1000) as u64)
            }
            OutboundError::Incomplete | OutboundError::Overloaded | OutboundError::Store(_) => {
                Some(1)
            }
            _ => None,
        };
        let error = json!({
            "code": code, "message": self.to_string(),
            "retryable": seconds.is_some(), "retry_after_seconds": seconds,
        });
        let mut response = Response::new(json!({"error": error}).to_string().into());
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.extend(seconds.map(|seconds| (header::RETRY_AFTER, seconds.into())));
        if matches!(self, OutboundError::PreviouslyRejected { .. }) {
            headers.insert("idempotent-replay", HeaderValue::from_static("true"));
        }
        add_outcome_header(response, outcome)
    }
}

/// Adds `outcome` to the gateway's response, and removes the connection-specific headers.
pub(super) fn add_outcome_header(
    response: Response<Bytes>,
    outcome: OutcomeHeader,
) -> Response<Bytes> {
    let (head, body) = response.into_parts();
    let mut response = Response::new(body);
    *response.status_mut() = head.status;
    let headers = response.headers_mut();
    *headers = head.headers;
    for name in ["connection", "keep-alive", "transfer-encoding", "content-length", "set-cookie"] {
        headers.remove(name);
    }
    let outcome = match outcome {
        OutcomeHeader::Done => "done",
        OutcomeHeader::Rejected => "refused",
        OutcomeHeader::Unknown => "unknown",
    };
    headers.insert("hookonce-outcome", HeaderValue::from_static(outcome));
    // It may hold a QR payload.
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
