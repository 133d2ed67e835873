//! A mock provider that signs with the source's own secret.

use std::sync::Arc;

use bytes::Bytes;
use hookonce_core::event::Headers;
use hookonce_core::settings::SourceWithRoutes;
use jiff::Timestamp;

use super::wait_until;

#[derive(Clone)]
pub struct WebhookSender {
    pub client: reqwest::Client,
    pub source_with_routes: Arc<SourceWithRoutes>,
    pub url: String,
}

impl WebhookSender {
    /// Returns the status, or 0 if there was no response.
    pub async fn send_webhook(&self, body: impl Into<Bytes>) -> u16 {
        let response = self.build_signed_request(body, Timestamp::now()).send().await;
        response.map_or(0, |response| response.status().as_u16())
    }

    /// Sends `body` and asserts status 200.
    pub async fn send_expecting_ack(&self, body: impl Into<Bytes>) {
        assert_eq!(self.send_webhook(body).await, 200);
    }

    /// Retries the request until it is acknowledged, as a provider does.
    pub async fn send_with_retries(&self, body: impl Into<Bytes>) {
        let sender = self.clone();
        let body = body.into();
        // A closure that borrowed `self` and `body` would not be `Send`.
        wait_until("an event is acknowledged", async move || {
            sender.send_webhook(body.clone()).await == 200
        })
        .await;
    }

    pub fn build_signed_request(
        &self,
        body: impl Into<Bytes>,
        timestamp: Timestamp,
    ) -> reqwest::RequestBuilder {
        let mut headers = Headers::default();
        headers.push("webhook-id", &format!("msg_{}", fastrand::u64(..)));
        let signed = self
            .source_with_routes
            .source
            .sign_request(body.into(), &headers, &self.url, timestamp)
            .unwrap();
        self.client.post(&self.url).headers(signed.headers).body(signed.body)
    }
}
