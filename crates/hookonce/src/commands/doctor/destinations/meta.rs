//! Checks a `meta` destination by reading its dataset. No event is sent, since even a test event counts.

use std::time::Duration;

use anyhow::{Context, bail};
use hookonce_core::meta::{MetaResponseClass, classify_response};
use hookonce_core::settings::MetaDestination;
use reqwest::header::HeaderMap;
use serde_json::Value;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const BODY_BYTES_MAX: usize = 64 << 10;

#[derive(Debug, PartialEq)]
pub enum MetaAccessStatus {
    Confirmed,
    /// The response shows neither that sending works nor that it fails.
    Unconfirmed(String),
}

pub async fn check_access(destination: &MetaDestination) -> anyhow::Result<MetaAccessStatus> {
    let settings = &destination.settings;
    let api_url = settings.api_url.trim_end_matches('/');
    let url = format!("{api_url}/{}/{}?fields=id", settings.api_version, settings.dataset_id);
    let token = destination.access_token.expose().trim();
    let request = hookonce_engine::build_http_client()?.get(url).bearer_auth(token);
    let response = request.timeout(REQUEST_TIMEOUT).send().await;
    let mut response =
        response.map_err(reqwest::Error::without_url).context("cannot reach Meta")?;
    let mut body = Vec::new();
    while body.len() < BODY_BYTES_MAX
        && let Some(chunk) = response.chunk().await.context("cannot read Meta's response")?
    {
        body.extend_from_slice(&chunk);
    }
    classify_access(response.status().as_u16(), &body, token)
}

fn classify_access(status: u16, body: &[u8], token: &str) -> anyhow::Result<MetaAccessStatus> {
    let mut json: Value = serde_json::from_slice(body).unwrap_or_default();
    if status == 200 && json["id"].is_string() {
        return Ok(MetaAccessStatus::Confirmed);
    }
    // An error message can quote the token.
    for pointer in ["/error/message", "/error/error_user_msg"] {
        if let Some(Value::String(text)) = json.pointer_mut(pointer) {
            *text = text.replace(token, "[access_token]");
        }
    }
    let code = json["error"]["code"].as_i64();
    match (classify_response(status, &HeaderMap::new(), json.to_string().as_bytes(), 0), code) {
        // A token can have permission to send events without permission to read the dataset.
        (MetaResponseClass::Hold { .. }, Some(code @ (3 | 10 | 200..=299)))
        | (MetaResponseClass::Invalid { .. }, Some(code)) => {
            Ok(MetaAccessStatus::Unconfirmed(format!(
                "the access token may not read the dataset (code {code}), so its permission to send is unconfirmed"
            )))
        }
        (MetaResponseClass::Hold { reason }, _) => bail!(reason),
        (MetaResponseClass::RetryLater { reason, .. }, _) => {
            Ok(MetaAccessStatus::Unconfirmed(reason))
        }
        _ => bail!(
            "reading the dataset returned HTTP {status} without its id; check `api_url`, or try again"
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn classify_error(code: i64, message: &str) -> anyhow::Result<MetaAccessStatus> {
        let body = json!({"error": {"code": code, "message": message}});
        classify_access(400, body.to_string().as_bytes(), "secret-token")
    }

    #[test]
    fn missing_read_permission_and_throttling_are_not_errors() {
        for code in [100, 200, 17] {
            assert!(
                matches!(classify_error(code, "refused"), Ok(MetaAccessStatus::Unconfirmed(_))),
                "{code}"
            );
        }
    }

    #[test]
    fn error_does_not_quote_token() {
        let error = classify_error(190, "Malformed access token secret-token").unwrap_err();
        assert!(error.to_string().ends_with("Malformed access token [access_token])"), "{error}");
    }

    #[test]
    fn response_from_another_server_is_an_error() {
        assert!(classify_access(200, b"<html></html>", "secret-token").is_err());
    }
}
