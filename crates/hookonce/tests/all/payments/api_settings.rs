//! Settings alone support a payment gateway that differs in every detail that its guide leaves
//! unspecified.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use aws_lc_rs::{digest, hmac};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use hookonce_core::paygate::ApiSettings;
use hookonce_core::source::Encoding::{Base64, Base64url};
use hookonce_sandbox::paygate::PaygateMock;
use hookonce_testkit::{ReceivedRequest, get_repository_path};
use serde_json::{Value, json};

use super::orders::build_settled_event;
use super::payment_fixture::*;
use crate::support::*;

const SECRET: &str = "00ff00ff00ff00ff";
const SLIP_TOKEN: &str = "capability-of-the-deposit";

const CUSTOM_KEY_SETTINGS: &str = r#"
    keys_list     = 'answer.result.map(key, {"kid": key.name, "x": key.public})'
    keys_encoding = "hex"
"#;
const CUSTOM_API_SETTINGS: &str = r#"
    version             = "7"
    signed_lines        = ["{timestamp}|{nonce}|{version}|{method} {path}?{query}|{idempotency_key}|{body_sha256}", ""]
    digest_encoding     = "base64"
    secret_encoding     = "hex"
    signature_format    = "hmac {signature}"
    signature_encoding  = "base64url"
    timestamp_header    = "X-Time"
    milliseconds        = true
    nonce_header        = "X-Once"
    new_deposit_path    = "/v1/pay/deposit-orders"
    withdrawals_path    = "/v1/pay/payouts"
    new_withdrawal_path = "/v1/pay/payouts/new"
    order               = 'answer.result'
    reference_fields    = ["merchant_reference", "external_id"]
    unknown_order       = [410]
    slip_token_field    = "upload.capability"
    slip_token_header   = "X-Upload"
    remembers_failures  = true
    poll_after          = "200ms"
    test_vectors        = '''answer.result.map(it, {"name": it.title, "secret": it.key, "method": it.verb, "path": it.uri,
      "timestamp": it.time, "nonce": it.once, "version": "7", "signed_text": it.text, "signature": it.expected})'''
"#;

/// Returns the signed text and the signature header's value.
fn sign_api_request(
    [time, nonce, version, method, target, key]: [&str; 6],
    body: &[u8],
) -> (String, String) {
    let query_separator = if target.contains('?') { "" } else { "?" };
    let body = digest::digest(&digest::SHA256, body);
    let body = Base64.encode_bytes(body.as_ref());
    let text =
        format!("{time}|{nonce}|{version}|{method} {target}{query_separator}|{key}|{body}\n");
    let key = hmac::Key::new(hmac::HMAC_SHA256, &hex::decode(SECRET).unwrap());
    let tag = Base64url.encode_bytes(hmac::sign(&key, text.as_bytes()).as_ref());
    (text, format!("hmac {tag}"))
}

fn is_signed(request: &ReceivedRequest) -> bool {
    let [time, nonce, version, key] =
        ["x-time", "x-once", "pg-version", "idempotency-key"].map(|name| request.get_header(name));
    let method = if key.is_empty() { "GET" } else { "POST" };
    let now_ms = jiff::Timestamp::now().as_millisecond();
    time.parse().is_ok_and(|ms: i64| ms.abs_diff(now_ms) < 300_000)
        && request.get_header("authorization") == "Bearer sk_test_sandbox"
        && request.get_header("pg-signature")
            == sign_api_request([time, nonce, version, method, &request.path, key], &request.body).1
}

fn build_error_response(status: u16, code: &str, is_replay: bool) -> Response {
    let error = json!({"error": {"code": code, "retryable": status == 503}});
    let replay = is_replay.then_some([("idempotent-replay", "true")]);
    (StatusCode::from_u16(status).unwrap(), replay, error.to_string()).into_response()
}

/// The deposit is settled once it has a slip. The first idempotency key of a payout fails permanently.
fn handle_api_request(
    request: &ReceivedRequest,
    keys: &Value,
    seen: &mut HashSet<String>,
) -> Response {
    let key = request.get_header("idempotency-key");
    let upload = json!({"capability": SLIP_TOKEN});
    let deposit = |is_paid| {
        let mut paid = build_settled_event("dep_1", 50_000)["data"]["object"].take();
        paid["upload"] = upload.clone();
        let open = json!({"id": "dep_1", "status": "matched", "version": 1, "upload": upload});
        if is_paid { paid } else { open }
    };
    let result = match request.path.split('?').next().unwrap() {
        "/v1/webhooks/signing-keys" => keys.clone(),
        "/v1/webhooks/test-vectors" => {
            let (text, expected) =
                sign_api_request(["1000", "n", "7", "GET", "/v1/pay/banks", ""], b"");
            json!([{"title": "a read", "key": SECRET, "verb": "GET", "uri": "/v1/pay/banks",
                    "time": "1000", "once": "n", "text": text, "expected": expected}])
        }
        _ if !is_signed(request) => return build_error_response(401, "invalid_signature", false),
        "/v1/pay/banks" | "/v1/pay/quote" => json!([]),
        "/v1/pay/deposit-orders" => deposit(false),
        "/v1/pay/deposits/dep_1" => deposit(seen.contains("slip")),
        "/v1/pay/deposits/dep_1/slip" if request.get_header("x-upload") == SLIP_TOKEN => {
            json!(seen.insert("slip".into()))
        }
        "/v1/pay/payouts/new" if seen.insert("payout".into()) => {
            seen.insert(key.into());
            return build_error_response(503, "busy", false);
        }
        "/v1/pay/payouts/new" if seen.contains(key) => {
            return build_error_response(503, "busy", true);
        }
        "/v1/pay/payouts/new" | "/v1/pay/payouts/wdr_1" => {
            json!({"id": "wdr_1", "status": "processing", "version": 1, "external_id": "w1"})
        }
        _ => return build_error_response(410, "no_such_order", false),
    };
    json!({"result": result}).to_string().into_response()
}

/// The sandbox only provides the webhook signing key.
async fn start_custom_api() -> (MockReceiver, PaygateMock) {
    let sandbox = PaygateMock::start_server(Default::default()).await.unwrap();
    let client = hookonce_engine::build_http_client().unwrap();
    let sandbox_keys = OutResponse::from_request(
        client.get(format!("{}/v1/webhooks/signing-keys", sandbox.url())),
    )
    .await;
    let key = &sandbox_keys.body["keys"][0];
    let public = hex::encode(Base64url.decode_text(key["x"].as_str().unwrap()).unwrap());
    let keys = json!([{"name": key["kid"], "public": public}]);
    let seen = Arc::<Mutex<_>>::default();
    let api = MockReceiver::with_handler(move |request, _| {
        std::future::ready(handle_api_request(&request, &keys, &mut seen.lock().unwrap()))
    });
    (api.await, sandbox)
}

fn build_custom_api_settings(api: &MockReceiver, api_table: &str) -> String {
    build_merchant_settings(&api.url, api_table)
        .replace(r#""sandbox-secret""#, &format!("'{SECRET}'{CUSTOM_KEY_SETTINGS}"))
}

#[tokio::test]
async fn deposit_and_payout_succeed_with_custom_api_settings() {
    let (api, sandbox) = start_custom_api().await;
    let merchant = PaymentFixture::from_parts(
        Gateway::start(&build_custom_api_settings(&api, CUSTOM_API_SETTINGS)).await,
        sandbox,
    );
    let gateway = &merchant.gateway;
    assert_eq!(
        gateway.run_command(&["doctor"]).await.expect_success().matches("agrees").count(),
        4
    );

    assert_eq!(
        merchant.post_call("deposit-orders", &build_order_body("r1", 50_000)).await.status,
        200
    );
    assert_eq!(gateway.list_items("/api/calls?state=done").await[0]["order"], "dep_1");
    let slip = merchant.post_call("deposits/dep_1/slip", &json!({"image": "UElDVFVSRSE="})).await;
    assert_eq!(slip.get_response_summary(), (200, "done", ""));
    wait_until("polling has credited it", async || merchant.list_deltas().await == [50_000]).await;
    assert!(
        gateway.has_text_on_disk("dep_1")
            && !gateway.has_text_on_disk(SLIP_TOKEN)
            && !gateway.has_text_on_disk("UElDVFVSRSE")
    );

    assert_eq!(merchant.send_webhook(&build_settled_event("dep_theirs", 50_000)).await, 200);
    wait_until("it is disowned", async || {
        gateway.get_metric("events_total", "quarantined").await == 1
    })
    .await;

    let payout = |minor: i64| json!({"external_id": "w1", "amount_minor": minor});
    assert_eq!(
        merchant.post_call("payouts/new", &payout(100)).await.get_response_summary(),
        (503, "refused", "busy")
    );
    assert_eq!(
        merchant.post_call("payouts/new", &payout(100)).await.get_response_summary(),
        (200, "done", "")
    );
    assert_eq!(
        merchant.post_call("payouts/new", &payout(200)).await.get_response_summary().2,
        "reference_used"
    );
    wait_until("the payout is polled", async || {
        gateway.list_items("/api/events").await.iter().any(|event| event["id"] == "poll:wdr_1:1")
    })
    .await;
}

#[tokio::test]
async fn doctor_names_the_setting_that_differs() {
    let (api, _sandbox) = start_custom_api().await;
    for (omitted_setting, remedy) in [
        ("digest_encoding", "`api.digest_encoding`"),
        ("signature_format", "change `api.signature_format`"),
        ("secret_encoding", "`api.secret_encoding`"),
        ("milliseconds", "`api.milliseconds`"),
    ] {
        let table: Vec<_> =
            CUSTOM_API_SETTINGS.lines().filter(|line| !line.contains(omitted_setting)).collect();
        let run = Gateway::new_stopped(&build_custom_api_settings(&api, &table.join("\n")))
            .run_command(&["doctor"])
            .await;
        assert!(run.code == 1 && run.stdout.contains(remedy), "{omitted_setting}: {run:?}");
    }
    let run =
        Gateway::new_stopped(&build_merchant_settings(&api.url, "")).run_command(&["doctor"]).await;
    assert!(
        run.stdout.contains("`api.test_vectors`") && run.stdout.contains("`keys_list`"),
        "{run:?}"
    );
}

#[test]
fn documented_api_defaults_match_the_code() {
    let page = std::fs::read_to_string(get_repository_path("docs/payments.md")).unwrap();
    let table = page.split("[sources.pay.api]\n").nth(1).unwrap().split("```").next().unwrap();
    let mut documented: ApiSettings = toml::from_str(table).unwrap();
    assert_eq!(documented.new_deposit_path.take().as_ref(), Some(&documented.deposits_path));
    assert_eq!(documented.new_withdrawal_path.take().as_ref(), Some(&documented.withdrawals_path));
    assert_eq!(format!("{documented:?}"), format!("{:?}", ApiSettings::default()));
}
