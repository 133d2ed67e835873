use std::collections::BTreeMap;
use std::time::Duration;

use hookonce_expr::json::parse_scalar;
use http::HeaderMap;
use serde::Deserialize;
use serde_json::Value;

const RETRY_AFTER_MAX: Duration = Duration::from_secs(24 * 3600);
const MESSAGE_CHARS_MAX: usize = 300;

/// What Meta's response to one request means for the events in it.
#[derive(Debug, PartialEq, Eq)]
pub enum MetaResponseClass {
    Accepted,
    /// At least one event is invalid, and the response does not identify it.
    Invalid {
        reason: String,
        others_may_be_kept: bool,
    },
    /// No event was accepted, and none will be until the token, dataset or version is fixed.
    Hold {
        reason: String,
    },
    /// No event was accepted. `retry_after` is the delay that Meta specified, if any.
    RetryLater {
        reason: String,
        retry_after: Option<Duration>,
    },
    /// The events may or may not have been accepted.
    Unknown {
        reason: String,
    },
}

struct GraphApiError {
    code: i64,
    error_subcode: Option<i64>,
    is_transient: Option<bool>,
    message: Option<String>,
    error_user_msg: Option<String>,
}

/// Classifies the response to a request with `sent_count` events. Meta's error code takes precedence over
/// `status`, since throttling and transient failures also have status 400.
pub fn classify_response(
    status: u16,
    headers: &HeaderMap,
    body: &[u8],
    sent_count: usize,
) -> MetaResponseClass {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    if let Some(error) = GraphApiError::from_json(&body["error"]) {
        return classify_error(&error, status, headers);
    }
    match (status, parse_scalar::<usize>(&body["events_received"])) {
        (200..=299, Some(received_count)) if received_count == sent_count => {
            MetaResponseClass::Accepted
        }
        (200..=299, Some(received_count)) => MetaResponseClass::Unknown {
            reason: format!("Meta confirmed {received_count} of {sent_count} events"),
        },
        (429, _) => MetaResponseClass::RetryLater {
            reason: "Meta is throttling (HTTP 429)".into(),
            retry_after: parse_retry_after(headers),
        },
        (413, _) => MetaResponseClass::Invalid {
            reason: "the request is too large (HTTP 413)".into(),
            others_may_be_kept: false,
        },
        // The error may still come from Meta, which keeps the valid events of a rejected batch.
        (400, _) if body["error"].is_object() => MetaResponseClass::Invalid {
            reason: "the event was refused without an error code (HTTP 400)".into(),
            others_may_be_kept: true,
        },
        (300..=407 | 409..=499, _) => MetaResponseClass::Hold {
            reason: format!(
                "HTTP {status} came without Meta's error code; check `api_url` and any proxy on the way"
            ),
        },
        _ => MetaResponseClass::Unknown {
            reason: format!("HTTP {status} came without Meta's receipt"),
        },
    }
}

fn classify_error(error: &GraphApiError, status: u16, headers: &HeaderMap) -> MetaResponseClass {
    let description = error.format_message();
    let hold =
        |remedy: &str| MetaResponseClass::Hold { reason: format!("{remedy} ({description})") };
    let retry_later = |cause: &str| MetaResponseClass::RetryLater {
        reason: format!("{cause} ({description})"),
        retry_after: parse_retry_after(headers),
    };
    let requires_proof =
        error.message.as_ref().is_some_and(|message| message.contains("appsecret_proof"));
    match (error.code, error.error_subcode) {
        (102 | 104 | 190, _) => hold(
            "the access token is invalid or has expired; make a new one in Events Manager and set `access_token`",
        ),
        (3 | 10 | 200..=299, _) => {
            hold("the access token may not write to this dataset; check its permissions")
        }
        (100, Some(33)) | (803 | 2500, _) => {
            hold("the dataset does not exist or the token cannot see it; check `dataset_id`")
        }
        (12 | 2635, _) => hold("this version of the Graph API has ended; raise `api_version`"),
        (100, _) if requires_proof => {
            hold("the token's app demands `appsecret_proof`; use a token made in Events Manager")
        }
        (4 | 17 | 32 | 613 | 80000..=80014, _) => retry_later("Meta is throttling"),
        (341 | 368, _) => retry_later("Meta has blocked this app for a while"),
        (1 | 2, _) => MetaResponseClass::Unknown { reason: format!("Meta failed ({description})") },
        _ if status == 429 => retry_later("Meta is throttling"),
        (100, subcode) if error.is_transient != Some(true) => MetaResponseClass::Invalid {
            reason: format!("Meta refused the event ({description})"),
            // An event that is too old is the only error for which Meta guarantees that no event is kept.
            others_may_be_kept: subcode != Some(2_804_003),
        },
        _ => MetaResponseClass::Unknown { reason: format!("Meta failed ({description})") },
    }
}

impl GraphApiError {
    /// Parses each field separately, so that one of an unexpected type does not discard the others.
    fn from_json(error: &Value) -> Option<GraphApiError> {
        let text = |name: &str| error[name].as_str().map(String::from);
        Some(GraphApiError {
            code: parse_scalar(&error["code"])?,
            error_subcode: parse_scalar(&error["error_subcode"]),
            is_transient: parse_scalar(&error["is_transient"]),
            message: text("message"),
            error_user_msg: text("error_user_msg"),
        })
    }

    fn format_message(&self) -> String {
        let subcode = self.error_subcode.map(|subcode| format!("/{subcode}")).unwrap_or_default();
        let text =
            self.error_user_msg.as_deref().or(self.message.as_deref()).unwrap_or("no message");
        let text: String = text
            .chars()
            .filter(|character| !character.is_control())
            .take(MESSAGE_CHARS_MAX)
            .collect();
        format!("code {}{subcode}: {text}", self.code)
    }
}

fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    #[derive(Deserialize)]
    struct Usage {
        #[serde(default, rename = "estimated_time_to_regain_access")]
        minutes: u64,
    }
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let usage = header("x-business-use-case-usage")
        .and_then(|json| serde_json::from_str::<BTreeMap<String, Vec<Usage>>>(json).ok())
        .and_then(|usage| {
            usage.into_values().flatten().map(|usage| usage.minutes.saturating_mul(60)).max()
        });
    let seconds = usage.max(header("retry-after").and_then(|text| text.trim().parse().ok()))?;
    (seconds > 0).then(|| Duration::from_secs(seconds).min(RETRY_AFTER_MAX))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn get_response_class(status: u16, body: impl ToString) -> &'static str {
        match classify_response(status, &HeaderMap::new(), body.to_string().as_bytes(), 2) {
            MetaResponseClass::Accepted => "accepted",
            MetaResponseClass::Invalid { others_may_be_kept: true, .. } => "invalid, others kept",
            MetaResponseClass::Invalid { .. } => "invalid",
            MetaResponseClass::Hold { .. } => "hold",
            MetaResponseClass::RetryLater { .. } => "later",
            MetaResponseClass::Unknown { .. } => "unknown",
        }
    }

    #[test]
    fn error_code_takes_precedence_over_status_and_type() {
        for (code, subcode, expected) in [
            (190, Some(463), "hold"),
            (200, None, "hold"),
            (100, Some(33), "hold"),
            (17, None, "later"),
            (80004, None, "later"),
            (368, None, "later"),
            (2, None, "unknown"),
            (77777, None, "unknown"),
            (100, Some(2_804_003), "invalid"),
            (100, Some(2_804_050), "invalid, others kept"),
        ] {
            let error = json!({"type": "OAuthException", "code": code, "error_subcode": subcode, "is_transient": false});
            for status in [200, 400, 500] {
                assert_eq!(
                    get_response_class(status, json!({"error": error})),
                    expected,
                    "{code} under {status}"
                );
            }
        }
        assert_eq!(
            get_response_class(400, json!({"error": {"code": 100, "is_transient": true}})),
            "unknown"
        );
        assert_eq!(
            get_response_class(
                400,
                json!({"error": {"code": 100, "message": "Invalid appsecret_proof"}})
            ),
            "hold"
        );
    }

    #[test]
    fn error_with_unexpected_fields_does_not_hold_the_queue() {
        let quoted = json!({"code": "100", "error_subcode": "2804003", "is_transient": "false"});
        assert_eq!(get_response_class(400, json!({"error": quoted})), "invalid");
        assert_eq!(
            get_response_class(400, json!({"error": {"message": "No"}})),
            "invalid, others kept"
        );
    }

    #[test]
    fn success_requires_confirmation_of_every_event() {
        assert_eq!(get_response_class(200, json!({"events_received": 2})), "accepted");
        assert_eq!(get_response_class(200, json!({"events_received": 1})), "unknown");
        assert_eq!(get_response_class(200, "<html>Log in to the wifi</html>"), "unknown");
        assert_eq!(get_response_class(200, "[2,null]"), "unknown");
        assert_eq!(get_response_class(502, ""), "unknown");
        assert_eq!(get_response_class(302, ""), "hold");
        assert_eq!(get_response_class(429, ""), "later");
    }

    #[test]
    fn retry_after_in_minutes_is_capped_at_one_day() {
        let wait = |minutes: u64| {
            let usage = json!({"1": [{"estimated_time_to_regain_access": minutes}]}).to_string();
            parse_retry_after(&HeaderMap::from_iter([(
                "x-business-use-case-usage".parse().unwrap(),
                usage.parse().unwrap(),
            )]))
        };
        assert_eq!(wait(0), None);
        assert_eq!(wait(3), Some(Duration::from_secs(180)));
        assert_eq!(wait(u64::MAX), Some(RETRY_AFTER_MAX));
    }
}
