//! Mock LINE and payment gateway senders, which post the same requests to the gateway and the naive handler.

use std::sync::Arc;

use anyhow::{Context, ensure};
use hookonce_core::event::Headers;
use hookonce_core::settings::SourceWithRoutes;
use hookonce_core::source::SignedWebhook;
use hookonce_sandbox::paygate::{ControlCommand, PaygateMock, ScriptAction};
use jiff::Timestamp;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use tokio::task::JoinSet;

pub struct DemoSenders {
    pub http: reqwest::Client,
    /// The gateway's public address, and the naive handler's.
    pub target_urls: [String; 2],
    /// The gateway's `/out/pay`, and its token.
    pub out_url_and_token: (String, String),
    pub line_source: Arc<SourceWithRoutes>,
    pub paygate: PaygateMock,
}

#[derive(Clone)]
pub struct DemoWebhook {
    source: &'static str,
    headers: HeaderMap,
    body: Vec<u8>,
}

impl DemoSenders {
    /// Posts all `webhooks` concurrently to both `target_urls`.
    pub async fn send_webhooks(&self, webhooks: &[DemoWebhook]) -> anyhow::Result<()> {
        let mut posts = JoinSet::new();
        for (target, webhook) in self
            .target_urls
            .iter()
            .flat_map(|url| webhooks.iter().map(move |webhook| (url, webhook)))
        {
            let request = self.http.post(format!("{target}/in/{}", webhook.source));
            posts.spawn(request.headers(webhook.headers.clone()).body(webhook.body.clone()).send());
        }
        Ok(posts.join_all().await.into_iter().try_for_each(|response| response.map(drop))?)
    }

    /// Builds the LINE postback webhook that places `order`.
    pub fn build_postback(
        &self,
        event: &str,
        order: &str,
        redelivery: bool,
    ) -> anyhow::Result<DemoWebhook> {
        let now = Timestamp::now();
        let body = json!({"destination": "U0000000000000000000000000000demo", "events": [{
            "type": "postback", "webhookEventId": event, "timestamp": now.as_millisecond(),
            "deliveryContext": {"isRedelivery": redelivery}, "mode": "active",
            "source": {"type": "user", "userId": "U000000000000000000000000customer"},
            "postback": {"data": format!("action=order&item=ชาไทย&order={order}")},
        }]});
        let signed = self.line_source.source.sign_request(
            body.to_string().into(),
            &Headers::default(),
            "",
            now,
        );
        let SignedWebhook { headers, body, .. } = signed.map_err(anyhow::Error::msg)?;
        Ok(DemoWebhook { source: "line", headers, body: body.into() })
    }

    /// Creates a deposit through `/out`, applies `actions` to it, and returns its id.
    pub async fn create_deposit(
        &self,
        user: &str,
        amount_minor: i64,
        actions: &[ScriptAction],
    ) -> anyhow::Result<String> {
        let order = json!({
            "amount_minor": amount_minor, "currency": "THB", "merchant_reference": user, "end_user_ref": user,
            "sender": {"bank_code": "004", "account_number": "0000001234", "account_name_th": "ทดสอบ ระบบ"},
        });
        let call = self
            .http
            .post(format!("{}/v1/pay/deposits", self.out_url_and_token.0))
            .bearer_auth(&self.out_url_and_token.1);
        let response = call.json(&order).send().await?;
        ensure!(
            response.status().is_success(),
            "the deposit was refused: {}",
            response.text().await?
        );
        let id = response.json::<Value>().await?["id"]
            .as_str()
            .context("a deposit has an id")?
            .to_owned();
        for action in actions {
            self.paygate.execute_control(ControlCommand::Order {
                id: id.clone(),
                action: action.clone(),
            })?;
        }
        Ok(id)
    }

    /// Builds the correctly signed webhook that reports `status` for `deposit`.
    pub fn build_deposit_webhook(
        &self,
        deposit: &str,
        status: &str,
    ) -> anyhow::Result<DemoWebhook> {
        let events = self.paygate.execute_control(ControlCommand::Events)?;
        let kind = format!("deposit.{status}");
        let mut candidates = events.as_array().into_iter().flatten();
        let event = candidates
            .find(|event| event["type"] == kind && event["data"]["object"]["id"] == deposit);
        let event = event.with_context(|| format!("the sandbox sent no {kind}"))?;
        let id = event["id"].as_str().unwrap_or_default();
        let body = serde_json::to_vec(event)?;
        let signature = self.paygate.sign_webhook(id, Timestamp::now().as_second(), &body);
        let mut headers = HeaderMap::new();
        headers.insert("content-type", "application/json".parse()?);
        headers.insert("x-pg-event-id", id.parse()?);
        headers.insert("x-pg-signature", signature.parse()?);
        Ok(DemoWebhook { source: "pay", headers, body })
    }
}

impl DemoWebhook {
    /// Replaces the deposit id and the user in the body, and keeps the original signature.
    pub fn into_forged(mut self, deposit: &str, user: &str) -> anyhow::Result<DemoWebhook> {
        let mut event: Value = serde_json::from_slice(&self.body)?;
        event["data"]["object"]["id"] = deposit.into();
        event["data"]["object"]["merchant_reference"] = user.into();
        self.body = serde_json::to_vec(&event)?;
        Ok(self)
    }
}
