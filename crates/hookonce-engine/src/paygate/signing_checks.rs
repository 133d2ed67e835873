//! Checks that a source's signing matches the gateway's, without moving any money.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use hookonce_core::paygate::{ResponseClass, SignedRequest};
use hookonce_core::source::{self, KeyList};
use http::{HeaderMap, Method};
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::api::{PaygateApi, PaygateRequest};

const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

impl PaygateApi {
    /// Returns each check's name and result. An error has the cause and the remedy.
    pub async fn run_signing_checks(&self) -> Vec<(String, anyhow::Result<()>)> {
        let mut checks = Vec::new();
        match self.fetch_test_vectors().await {
            Ok(vectors) => checks.extend(vectors.iter().map(|vector| {
                let result = match vector.get("method") {
                    Some(_) => self.check_request_vector(vector),
                    None => self.check_webhook_vector(vector),
                };
                (format!("test vector {}", vector["name"]), result)
            })),
            Err(error) => checks.push(("test vectors".into(), Err(error))),
        }
        // A source whose `secret` is the public key does not need the key list.
        let source = &self.source_with_routes.source;
        if let Some(list) = source.key_list().filter(|_| source.settings().secret.is_none()) {
            checks.push(("signing keys".into(), self.check_signing_keys(list).await));
        }
        for (path, query) in [
            ("/v1/pay/banks", None),
            ("/v1/pay/quote", Some("channel=withdrawal&amount_minor=10000")),
        ] {
            checks
                .push((format!("signed GET {path}"), self.fetch_json(path, query).await.map(drop)));
        }
        checks
    }

    async fn fetch_test_vectors(&self) -> anyhow::Result<Vec<Value>> {
        let body = self.fetch_json("/v1/webhooks/test-vectors", None).await?;
        let list = self.settings().test_vectors.evaluate_on_response(&body).unwrap_or_default();
        let vectors =
            serde_json::from_slice(&list).ok().filter(|vectors: &Vec<_>| !vectors.is_empty());
        vectors.context("the answer has no list of them where `api.test_vectors` says")
    }

    async fn check_signing_keys(&self, list: &KeyList) -> anyhow::Result<()> {
        let request = http::Request::get(&list.url).body(Bytes::new());
        let response = self
            .client
            .send_with_timeout(request, CHECK_TIMEOUT)
            .await
            .map_err(|error| anyhow!(error.detail))?;
        ensure!(response.status().is_success(), "HTTP {}; check `api_url`", response.status());
        list.parse_response(response.body()).map(drop).map_err(anyhow::Error::msg)
    }

    async fn fetch_json(&self, path: &str, query: Option<&str>) -> anyhow::Result<Bytes> {
        let attempt = self
            .attempt_request(
                &PaygateRequest::from_url(self.build_url(path, query)),
                CHECK_TIMEOUT,
                1,
            )
            .await;
        match attempt.response {
            Some((response, ResponseClass::Success)) => {
                serde_json::from_slice::<IgnoredAny>(response.body())
                    .context("the answer is not JSON; check `api_url`")?;
                Ok(response.into_body())
            }
            Some((response, _)) if response.status() == 401 => {
                bail!(
                    "{}; check `api_key`, `api_secret`, `api.signed_lines`, `api.milliseconds` and this machine's clock",
                    attempt.detail
                )
            }
            _ => bail!("{}; check `api_url`", attempt.detail),
        }
    }

    fn check_request_vector(&self, vector: &Value) -> anyhow::Result<()> {
        let text = |name: &str| vector[name].as_str().unwrap_or_default();
        let request = SignedRequest {
            method: text("method"),
            path: text("path"),
            query: text("query"),
            timestamp: text("timestamp"),
            nonce: text("nonce"),
            version: text("version"),
            idempotency_key: text("idempotency_key"),
            body: text("body").as_bytes(),
        };
        let settings = self.settings();
        let signature = settings.sign_request(text("secret"), &request).unwrap_or_default();
        let ours = settings.build_signed_text(&request);
        let theirs = text("signed_text");
        ensure!(
            signature == text("signature") || ours == theirs,
            "we sign {ours:?} and the gateway signs {theirs:?}; change `api.signed_lines` or `api.digest_encoding`"
        );
        ensure!(
            signature == text("signature"),
            "of the same text we make {signature:?} and the gateway {:?}; change \
             `api.signature_format`, `api.signature_encoding` or `api.secret_encoding`",
            text("signature")
        );
        Ok(())
    }

    fn check_webhook_vector(&self, vector: &Value) -> anyhow::Result<()> {
        let text = |name: &str| vector[name].as_str().unwrap_or_default();
        let list =
            self.source_with_routes.source.key_list().context("the source has no `keys_url`")?;
        let keys = list.parse_keys(&[vector["key"].clone()]).map_err(anyhow::Error::msg)?;
        let mut headers = HeaderMap::new();
        headers.insert("x-pg-event-id", text("event_id").parse()?);
        headers.insert("x-pg-signature", text("signature").parse()?);
        let body = Bytes::from(text("body").to_owned());
        let request =
            source::Request { method: &Method::POST, query: "", headers: &headers, body: &body };
        let signed_at = Timestamp::from_second(text("timestamp").parse()?)?;
        self.source_with_routes
            .source
            .verify_signature(&request, &keys, signed_at)
            .context("check the source's `signature`")
    }
}
