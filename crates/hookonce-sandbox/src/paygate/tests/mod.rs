//! Tests of the mock gateway through its merchant HTTP API.

mod calls;
mod orders;
mod webhooks;

use std::time::Duration;

use hookonce_core::paygate::{API_VERSION, ApiSettings, SignedRequest};
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::gateway::generate_id;
use super::*;

const HOUR: u32 = 3600;

struct MerchantFixture {
    sandbox: PaygateMock,
    client: reqwest::Client,
}

#[derive(Debug, PartialEq)]
struct GatewayTestResponse {
    status: u16,
    replayed: bool,
    body: Value,
}

impl GatewayTestResponse {
    async fn from_request(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        let replayed =
            response.headers().get("idempotent-replay").is_some_and(|value| value == "true");
        Self { status: response.status().as_u16(), replayed, body: response.json().await.unwrap() }
    }

    fn get_error(&self) -> (u16, &str) {
        assert!(self.body["error"]["request_id"].is_string(), "{self:?}");
        (self.status, self.body["error"]["code"].as_str().unwrap())
    }
}

fn build_order(amount_minor: i64) -> Value {
    let account = json!({"bank_code": "004", "account_number": "0000001234", "account_name_th": "ทดสอบ ระบบ"});
    json!({
        "amount_minor": amount_minor, "currency": "THB", "merchant_reference": generate_id("ref"),
        "end_user_ref": "u1", "sender": account, "recipient": account,
    })
}

/// Returns the minutes until `time`, rounded to the nearest ten.
fn get_minutes_until(time: &Value) -> i64 {
    let time: jiff::Timestamp = time.as_str().unwrap().parse().unwrap();
    (time.as_second() - jiff::Timestamp::now().as_second() + 300).div_euclid(600) * 10
}

fn get_id(object: &Value) -> &str {
    object["id"].as_str().unwrap()
}

async fn wait_until(mut condition: impl FnMut() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect("it never happened");
}

impl MerchantFixture {
    async fn start_sandbox() -> Self {
        Self::start_with_options(PaygateOptions::default()).await
    }

    async fn start_with_options(options: PaygateOptions) -> Self {
        Self {
            sandbox: PaygateMock::start_server(options).await.unwrap(),
            client: sender::build_client().unwrap(),
        }
    }

    fn execute_control(&self, control: Value) -> Value {
        self.sandbox.execute_control(serde_json::from_value(control).unwrap()).unwrap()
    }

    fn advance_clock(&self, seconds: u32) {
        self.execute_control(json!({"do": "jump", "seconds": seconds}));
    }

    fn build_signed_request(
        &self,
        method: &str,
        target: &str,
        key: &str,
        body: String,
    ) -> RequestBuilder {
        self.build_signed_request_with(
            jiff::Timestamp::now().as_second(),
            API_VERSION,
            method,
            target,
            key,
            body,
        )
    }

    fn build_signed_request_with(
        &self,
        time: i64,
        version: &str,
        method: &str,
        target: &str,
        key: &str,
        body: String,
    ) -> RequestBuilder {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let timestamp = &time.to_string();
        let nonce = &generate_id("n");
        let request = SignedRequest {
            method,
            path,
            query,
            timestamp,
            nonce,
            version,
            idempotency_key: key,
            body: body.as_bytes(),
        };
        self.client
            .request(method.parse().unwrap(), format!("{}{target}", self.sandbox.url()))
            .bearer_auth(DEFAULT_API_KEY)
            .header(
                "pg-signature",
                ApiSettings::default().sign_request("sandbox-secret", &request).unwrap(),
            )
            .header("pg-timestamp", timestamp)
            .header("pg-nonce", nonce)
            .header("pg-version", version)
            .header("idempotency-key", key)
            .body(body)
    }

    async fn get_json(&self, path: &str) -> Value {
        GatewayTestResponse::from_request(self.build_signed_request(
            "GET",
            &format!("/v1/pay/{path}"),
            "",
            String::new(),
        ))
        .await
        .body
    }

    async fn post_json(&self, path: &str, key: &str, body: &Value) -> GatewayTestResponse {
        GatewayTestResponse::from_request(self.build_signed_request(
            "POST",
            &format!("/v1/pay/{path}"),
            key,
            body.to_string(),
        ))
        .await
    }

    async fn create_order(
        &self,
        path: &str,
        script: &str,
        amount_minor: i64,
    ) -> GatewayTestResponse {
        self.execute_control(json!({"do": "next", "script": script}));
        self.post_json(path, &generate_id("key"), &build_order(amount_minor)).await
    }

    async fn create_deposit(&self, script: &str) -> Value {
        self.create_order("deposits", script, 50_000).await.body
    }

    async fn fetch_deposit(&self, deposit: &Value) -> Value {
        self.get_json(&format!("deposits/{}", get_id(deposit))).await
    }

    fn build_slip_request(&self, deposit: &Value, key: &str) -> RequestBuilder {
        let url = format!("{}/v1/pay/deposits/{}/slip", self.sandbox.url(), get_id(deposit));
        let token = deposit["slip_token"].as_str().unwrap();
        self.client.post(url).bearer_auth(token).header("idempotency-key", key)
    }

    /// Uploads a slip and returns the deposit's state after the verdict.
    async fn upload_slip(&self, deposit: &Value, base64: &str) -> Value {
        let request =
            self.build_slip_request(deposit, &generate_id("key")).json(&json!({"image": base64}));
        assert_eq!(GatewayTestResponse::from_request(request).await.status, 202);
        self.advance_clock(60);
        self.fetch_deposit(deposit).await
    }

    fn list_events(&self) -> Vec<Value> {
        serde_json::from_value(self.execute_control(json!({"do": "events"}))).unwrap()
    }

    fn list_event_types(&self) -> Vec<String> {
        self.list_events().iter().map(|event| event["type"].as_str().unwrap().into()).collect()
    }

    async fn fetch_balance_buckets(&self) -> [i64; 3] {
        let balance = self.get_json("balance").await;
        ["available_minor", "pending_clearing_minor", "reserved_minor"]
            .map(|bucket| balance[bucket].as_i64().unwrap())
    }

    fn get_ledger_report(&self) -> Value {
        self.execute_control(json!({"do": "books"}))
    }
}
