//! A gateway in front of the payment sandbox.

use hookonce_sandbox::paygate::{PaygateMock, PaygateOptions};
use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::support::*;

pub const APP_TOKEN: &str = "app-token-of-the-tests";
/// Substrings of every sandbox QR payload and of every slip token, respectively. Neither may be stored.
pub const NEVER_STORED: [&str; 2] = ["SANDBOX.UNPAYABLE", "slt_"];

pub struct PaymentFixture {
    pub gateway: Gateway,
    pub sandbox: PaygateMock,
}

#[derive(Debug)]
pub struct OutResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Value,
}

/// Builds the source `pay`, with `api_settings` in its `api` table, and a `balance` route to a `pull`
/// destination.
pub fn build_merchant_settings(api_url: &str, api_settings: &str) -> String {
    format!(
        r#"
        app_token = "{APP_TOKEN}"
        [sources.pay]
        provider = "paygate"
        api_url = "{api_url}"
        api_key = "sk_test_sandbox"
        api_secret = "sandbox-secret"
        [sources.pay.api]
        {api_settings}
        [destinations.app]
        type = "pull"
        [routes.wallet]
        from = "pay"
        to = "app"
        kind = "deposit"
        balance = 'event.data.object.status == "settled" ? event.data.object.amount_received_minor : 0'
        body = '{{"delta": delta}}'
        "#
    )
}

/// The body of a deposit or of a withdrawal.
pub fn build_order_body(reference: &str, amount_minor: i64) -> Value {
    let account = json!({"bank_code": "004", "account_number": "5550001234", "account_name_th": "ทดสอบ ระบบ"});
    json!({
        "amount_minor": amount_minor, "currency": "THB", "merchant_reference": reference,
        "end_user_ref": "u1", "sender": account, "recipient": account, "client": {"ip": "192.0.2.1"},
    })
}

/// A request to `/out`, below `/v1/pay/`.
pub fn build_out_request(gateway: &Gateway, method: Method, path: &str) -> RequestBuilder {
    let url = gateway.build_admin_url(&format!("/out/pay/v1/pay/{path}"));
    gateway.client.request(method, url).bearer_auth(APP_TOKEN)
}

pub async fn post_out_call(gateway: &Gateway, path: &str, body: &Value) -> OutResponse {
    OutResponse::from_request(build_out_request(gateway, Method::POST, path).json(body)).await
}

impl OutResponse {
    pub async fn from_request(request: RequestBuilder) -> OutResponse {
        let response = request.send().await.unwrap();
        let status = response.status().as_u16();
        let headers = response.headers().clone();
        OutResponse { status, headers, body: response.json().await.unwrap_or_default() }
    }

    /// The status, `hookonce-outcome`, and the error's code if there is one.
    pub fn get_response_summary(&self) -> (u16, &str, &str) {
        (
            self.status,
            self.get_header("hookonce-outcome"),
            self.body["error"]["code"].as_str().unwrap_or(""),
        )
    }

    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    #[track_caller]
    pub fn get_order_id(&self) -> &str {
        self.body["id"].as_str().unwrap_or_else(|| panic!("{self:?}"))
    }
}

impl PaymentFixture {
    pub async fn start_with_sandbox(backend: StoreBackend, api_settings: &str) -> PaymentFixture {
        let sandbox = PaygateMock::start_server(PaygateOptions::default()).await.unwrap();
        PaymentFixture::from_parts(
            backend.start_gateway(&build_merchant_settings(sandbox.url(), api_settings)).await,
            sandbox,
        )
    }

    pub fn from_parts(gateway: Gateway, sandbox: PaygateMock) -> PaymentFixture {
        let merchant = PaymentFixture { gateway, sandbox };
        merchant.control_sandbox(
            json!({"do": "webhook-url", "url": merchant.gateway.build_public_url("/in/pay")}),
        );
        merchant
    }

    pub fn control_sandbox(&self, control: Value) -> Value {
        self.sandbox.execute_control(serde_json::from_value(control).unwrap()).unwrap()
    }

    /// `action` is like `{"action": "settle"}`.
    pub fn apply_order_action(&self, order: &str, mut action: Value) {
        (action["do"], action["id"]) = ("order".into(), order.into());
        self.control_sandbox(action);
    }

    pub fn inject_fault(&self, call: &str, fault: &str, times: u32) {
        self.control_sandbox(json!({"do": "fail", "call": call, "fault": fault, "times": times}));
    }

    pub fn get_ledger(&self) -> Value {
        self.control_sandbox(json!({"do": "books"}))
    }

    pub async fn post_call(&self, path: &str, body: &Value) -> OutResponse {
        post_out_call(&self.gateway, path, body).await
    }

    /// Posts a webhook signed with the sandbox's key, and returns the HTTP status.
    pub async fn send_webhook(&self, body: &Value) -> u16 {
        fetch_status(self.gateway.build_paygate_webhook(&self.sandbox, body)).await
    }

    /// The sandbox's webhooks about one object, oldest first.
    pub fn list_webhooks(&self, object: &str) -> Vec<Value> {
        let webhooks = self.control_sandbox(json!({"do": "events"}));
        webhooks
            .as_array()
            .unwrap()
            .iter()
            .filter(|webhook| webhook["data"]["object"]["id"] == object)
            .cloned()
            .collect()
    }

    /// Waits until every webhook is acknowledged and routed.
    pub async fn wait_for_webhooks(&self) {
        wait_until("every webhook is acknowledged", async || {
            self.get_ledger()["webhooks"]["owed"] == 0
        })
        .await;
        self.wait_for_confirmations().await;
    }

    pub async fn wait_for_confirmations(&self) {
        wait_until("every order is confirmed", async || {
            self.gateway.list_items("/api/events?state=unconfirmed").await.is_empty()
        })
        .await;
    }

    /// The deltas that routes have issued.
    pub async fn list_deltas(&self) -> Vec<i64> {
        self.gateway
            .list_items("/api/deliveries")
            .await
            .iter()
            .filter_map(|delivery| delivery["delta"].as_i64())
            .collect()
    }
}
