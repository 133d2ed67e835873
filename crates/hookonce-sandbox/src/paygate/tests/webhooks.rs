use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::*;

type RecordedWebhooks = Arc<Mutex<Vec<(HeaderMap, String)>>>;

async fn start_receiver(merchant: &MerchantFixture, status: StatusCode) -> RecordedWebhooks {
    let received = RecordedWebhooks::default();
    let log = received.clone();
    let app = axum::Router::new().fallback(async move |headers: HeaderMap, body: String| {
        log.lock().push((headers, body));
        status
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    merchant.execute_control(json!({"do": "webhook-url", "url": url}));
    received
}

/// Verifies a webhook as the provider's guide specifies, and returns the `kid` of its signing key.
async fn verify_webhook(
    merchant: &MerchantFixture,
    (headers, body): (HeaderMap, String),
) -> String {
    let parts = headers["x-pg-signature"].to_str().unwrap().split(',');
    let parts: std::collections::HashMap<_, _> =
        parts.filter_map(|part| part.split_once('=')).collect();
    let url = format!("{}/v1/webhooks/signing-keys", merchant.sandbox.url());
    let list = GatewayTestResponse::from_request(merchant.client.get(url)).await.body;
    let key =
        list["keys"].as_array().unwrap().iter().find(|key| key["kid"] == parts["kid"]).unwrap();
    let decode = |text: &str| URL_SAFE_NO_PAD.decode(text).unwrap();
    let text = format!("v1.{}.{}.{body}", parts["t"], headers["x-pg-event-id"].to_str().unwrap());
    let key = UnparsedPublicKey::new(&ED25519, decode(key["x"].as_str().unwrap()));
    key.verify(text.as_bytes(), &decode(parts["s"])).unwrap();
    assert!(parts["t"].parse::<i64>().unwrap().abs_diff(jiff::Timestamp::now().as_second()) < 300);
    parts["kid"].into()
}

#[tokio::test]
async fn new_key_is_announced_with_old_key_and_activates_after_seven_days() {
    let merchant = MerchantFixture::start_sandbox().await;
    let received = start_receiver(&merchant, StatusCode::OK).await;
    let get_signing_key_id = async |index: usize| {
        wait_until(|| received.lock().len() > index).await;
        let webhook = received.lock()[index].clone();
        verify_webhook(&merchant, webhook).await
    };
    let next_key_id = merchant.execute_control(json!({"do": "rotate-key"}))["kid"].clone();
    assert_ne!(get_signing_key_id(0).await, next_key_id);
    assert_eq!(merchant.list_events()[0]["data"]["object"]["kid"], next_key_id);
    assert_eq!(
        get_minutes_until(&merchant.list_events()[0]["data"]["object"]["starts_at"]),
        7 * 24 * 60
    );

    merchant.advance_clock(7 * 24 * HOUR);
    merchant.execute_control(json!({"do": "resend", "event_id": merchant.list_events()[0]["id"]}));
    assert_eq!(get_signing_key_id(1).await, next_key_id);
}

#[tokio::test]
async fn rejected_webhook_is_retried_eleven_times_over_92_hours() {
    let merchant = MerchantFixture::start_sandbox().await;
    let received = start_receiver(&merchant, StatusCode::SERVICE_UNAVAILABLE).await;
    merchant.execute_control(json!({"do": "rotate-key"}));
    merchant.advance_clock(92 * HOUR + 30 * 60);
    wait_until(|| merchant.get_ledger_report()["webhooks"]["failed_attempts"] == 11).await;
    assert_eq!(merchant.get_ledger_report()["webhooks"]["owed"], 1);
    merchant.advance_clock(6 * 60);
    wait_until(|| merchant.get_ledger_report()["webhooks"]["given_up"] == 1).await;
    assert_eq!(received.lock().len(), 12);
}

#[tokio::test]
async fn each_retry_uses_its_configured_delay() {
    let expected_seconds = [5, 15, 40, 300, 1800, 7200, 21_600, 43_200, 86_400, 86_400, 86_400];
    assert!(
        PaygateOptions::default()
            .retry_delays
            .iter()
            .map(|wait| wait.0.as_secs())
            .eq(expected_seconds)
    );
    let retry_waits = ["1h", "3h"].map(|wait| wait.parse().unwrap()).into();
    let merchant = MerchantFixture::start_with_options(PaygateOptions {
        retry_delays: retry_waits,
        ..PaygateOptions::default()
    })
    .await;
    let received = start_receiver(&merchant, StatusCode::SERVICE_UNAVAILABLE).await;
    merchant.execute_control(json!({"do": "rotate-key"}));
    for (hours, attempts) in [(0, 1), (1, 2), (2, 2), (1, 3)] {
        merchant.advance_clock(hours * HOUR);
        wait_until(|| merchant.get_ledger_report()["webhooks"]["failed_attempts"] == attempts)
            .await;
        tokio::time::sleep(Duration::from_millis(50)).await;
        assert_eq!(received.lock().len(), attempts);
    }
    assert_eq!(merchant.get_ledger_report()["webhooks"]["given_up"], 1);
}

#[tokio::test]
async fn seeded_faults_duplicate_and_reorder_webhooks_without_loss() {
    let merchant = MerchantFixture::start_with_options(PaygateOptions {
        seed: Some(7),
        ..PaygateOptions::default()
    })
    .await;
    merchant.execute_control(json!({"do": "fund", "amount_minor": 1_000_000}));
    for index in 0..10 {
        merchant.execute_control(json!({"do": "next", "script": "seven-fills"}));
        let mut body = build_order(7000);
        body["merchant_reference"] = json!(format!("r{index}"));
        merchant
            .sandbox
            .shared
            .update_gateway(|gateway| gateway.create_withdrawal(body.to_string().as_bytes()))
            .unwrap();
    }
    merchant.advance_clock(60);
    let received = start_receiver(&merchant, StatusCode::OK).await;
    wait_until(|| merchant.get_ledger_report()["webhooks"]["owed"] == 0).await;

    let mut versions = std::collections::HashMap::<String, Vec<u64>>::new();
    for (_, body) in received.lock().iter() {
        let object = &serde_json::from_str::<Value>(body).unwrap()["data"]["object"];
        versions
            .entry(get_id(object).into())
            .or_default()
            .push(object["version"].as_u64().unwrap());
    }
    assert!(versions.values().any(|received_versions| !received_versions.is_sorted()));
    assert!(versions.values().any(|received_versions| received_versions.len() > 8));
    let expected_versions = [2, 3, 4, 5, 6, 7, 8, 10];
    assert!(versions.values().all(|received_versions| {
        expected_versions.iter().all(|version| received_versions.contains(version))
    }));
}
