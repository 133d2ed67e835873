use std::time::Duration;

use hookonce_expr::json::parse_scalar;
use serde_json::Value;

/// What one response of the gateway means for the call.
#[derive(Debug, Clone, PartialEq)]
pub enum ResponseClass {
    /// Any 2xx. A 202 is a real order too.
    Success,
    /// Retryable under the same idempotency key.
    Retry(GatewayErrorBody),
    /// The gateway processed and rejected the order, so none exists under this key.
    Rejected(GatewayErrorBody),
    /// Rejected before processing, as with invalid credentials. This attempt had no effect, but an earlier
    /// one whose response was lost may have had.
    RejectedBeforeProcessing(GatewayErrorBody),
}

/// The gateway's error object. Every field is `None` when a proxy responded instead.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GatewayErrorBody {
    pub code: Option<String>,
    pub retryable: Option<bool>,
    pub retry_after_seconds: Option<f64>,
    pub request_id: Option<String>,
}

/// The stored part of a rejection, which is replayed to a later caller with the same key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResponseCode {
    pub status: u16,
    pub code: String,
}

impl GatewayErrorBody {
    /// Parses each field separately, so that one of an unexpected type does not discard the others.
    fn from_body(body: &[u8]) -> GatewayErrorBody {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let error = &body["error"];
        GatewayErrorBody {
            // Proxies have errors of this shape too, but with the status as their code.
            code: error["code"].as_str().map(Into::into),
            retryable: parse_scalar(&error["retryable"]),
            retry_after_seconds: parse_scalar(&error["retry_after_seconds"]),
            request_id: error.get("request_id").filter(|id| !id.is_null()).and_then(parse_scalar),
        }
    }

    fn is_order_error(&self) -> bool {
        self.code.as_ref().is_some_and(|code| !code.starts_with("idempotency_"))
    }

    /// The text that is shown for a response.
    pub fn format_message(&self, status: u16) -> String {
        let mut text = format!("HTTP {status}");
        text.extend(self.code.as_ref().map(|code| format!(" {code:.100}")));
        text.extend(self.request_id.as_ref().map(|id| format!(", request_id {id:.100}")));
        text
    }

    pub fn to_response_code(&self, status: u16) -> Option<ResponseCode> {
        Some(ResponseCode { status, code: format!("{:.100}", self.code.as_ref()?) })
    }
}

impl ResponseClass {
    pub fn from_response(status: u16, body: &[u8]) -> Self {
        if (200..300).contains(&status) {
            return Self::Success;
        }
        let failure = GatewayErrorBody::from_body(body);
        let is_in_flight = failure.code.as_deref() == Some("idempotency_in_flight");
        match (failure.retryable.or(is_in_flight.then_some(true)), status) {
            (Some(true), _) | (None, 408 | 429 | 500..) => Self::Retry(failure),
            (_, 402 | 409 | 410 | 422) if failure.is_order_error() => Self::Rejected(failure),
            _ => Self::RejectedBeforeProcessing(failure),
        }
    }

    /// Reclassifies a response that the gateway caches and replays for its key. A 500 may have occurred at
    /// any stage of processing, so it does not prove that no order exists.
    pub fn reclassify_as_cached(self, status: u16) -> Self {
        match self {
            Self::Retry(failure) if matches!(status, 429 | 503) && failure.is_order_error() => {
                Self::Rejected(failure)
            }
            other => other,
        }
    }

    pub fn get_error_body(&self) -> Option<&GatewayErrorBody> {
        match self {
            Self::Success => None,
            Self::Retry(failure)
            | Self::Rejected(failure)
            | Self::RejectedBeforeProcessing(failure) => Some(failure),
        }
    }
}

/// Returns the delay after `attempt_count` attempts: `retry_after_seconds`, or else exponential backoff.
pub fn calculate_retry_delay(attempt_count: u32, retry_after_seconds: Option<f64>) -> Duration {
    let backoff = Duration::from_millis(50 << attempt_count.min(6));
    let requested_delay =
        retry_after_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    requested_delay
        .filter(|delay| !delay.is_zero())
        .unwrap_or(backoff)
        .min(Duration::from_secs(3600))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify_error(status: u16, code: &str, retryable: bool) -> ResponseClass {
        let body = format!(r#"{{"error":{{"code":"{code}","retryable":{retryable}}}}}"#);
        ResponseClass::from_response(status, body.as_bytes())
    }

    #[test]
    fn every_2xx_succeeds() {
        for status in [200, 201, 202] {
            assert_eq!(ResponseClass::from_response(status, b"{}"), ResponseClass::Success);
        }
    }

    #[test]
    fn retryable_flag_takes_precedence_over_status() {
        assert!(matches!(classify_error(422, "never_heard_of", true), ResponseClass::Retry(_)));
        assert!(matches!(
            classify_error(409, "idempotency_in_flight", true),
            ResponseClass::Retry(_)
        ));
        assert!(matches!(
            classify_error(503, "closed_for_good", false),
            ResponseClass::RejectedBeforeProcessing(_)
        ));
        assert!(matches!(
            ResponseClass::from_response(502, b"<h1>Bad gateway"),
            ResponseClass::Retry(_)
        ));
    }

    #[test]
    fn error_fields_may_be_missing_or_have_other_types() {
        let in_flight = br#"{"error":{"code":"idempotency_in_flight","retry_after_seconds":"1"}}"#;
        let ResponseClass::Retry(failure) = ResponseClass::from_response(409, in_flight) else {
            panic!("not retried")
        };
        assert_eq!(failure.retry_after_seconds, Some(1.0));
        let with_numeric_id = ResponseClass::from_response(
            402,
            br#"{"error":{"code":"no","request_id":123,"retry_after_seconds":0}}"#,
        );
        assert_eq!(
            ResponseClass::from_response(409, br#"{"error":{"code":409}}"#),
            ResponseClass::RejectedBeforeProcessing(GatewayErrorBody::default())
        );
        assert!(
            matches!(with_numeric_id, ResponseClass::Rejected(error) if error.format_message(402).ends_with("123"))
        );
    }

    #[test]
    fn only_rejection_after_processing_proves_that_no_order_exists() {
        assert!(matches!(
            classify_error(402, "insufficient_balance", false),
            ResponseClass::Rejected(_)
        ));
        assert!(matches!(
            classify_error(401, "invalid_signature", false),
            ResponseClass::RejectedBeforeProcessing(_)
        ));
        assert!(matches!(
            classify_error(409, "idempotency_key_reused", false),
            ResponseClass::RejectedBeforeProcessing(_)
        ));
        assert!(matches!(
            ResponseClass::from_response(410, b"<h1>Gone"),
            ResponseClass::RejectedBeforeProcessing(_)
        ));
    }

    #[test]
    fn only_cached_429_or_503_about_the_order_is_a_rejection() {
        let is_rejected = |status, code| {
            matches!(
                classify_error(status, code, true).reclassify_as_cached(status),
                ResponseClass::Rejected(_)
            )
        };
        assert!(is_rejected(503, "busy") && is_rejected(429, "rate_limited"));
        assert!(!is_rejected(500, "internal_error") && !is_rejected(503, "idempotency_in_flight"));
    }

    #[test]
    fn retry_delay_uses_retry_after_or_capped_exponential_backoff() {
        assert_eq!(calculate_retry_delay(1, Some(2.0)), Duration::from_secs(2));
        let delays =
            [1, 2, 6, 99].map(|attempts| calculate_retry_delay(attempts, Some(-1.0)).as_millis());
        assert_eq!(delays, [100, 200, 3200, 3200]);
    }
}
