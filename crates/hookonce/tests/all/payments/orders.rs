//! Confirmation of order ownership, and polling of orders whose webhooks do not arrive.

use serde_json::{Value, json};

use super::payment_fixture::*;
use crate::support::*;

on_both_stores!(
    externally_created_order_is_confirmed_before_it_has_effects,
    validly_signed_webhook_of_another_merchant_is_quarantined,
    order_without_webhooks_is_polled_and_late_webhook_has_no_effect,
);

pub fn build_settled_event(deposit: &str, amount: i64) -> Value {
    json!({"id": format!("evt_{deposit}"), "type": "deposit.settled", "data": {"object": {
        "id": deposit, "status": "settled", "version": 3, "is_terminal": true,
        "ordered_amount_minor": amount, "transferred_amount_minor": amount,
        "amount_received_minor": amount, "fee_total_minor": 0, "credited_amount_minor": amount,
    }}})
}

async fn externally_created_order_is_confirmed_before_it_has_effects(backend: StoreBackend) {
    let mut merchant = PaymentFixture::start_with_sandbox(backend, "").await;
    let other_gateway = Gateway::start(&build_merchant_settings(merchant.sandbox.url(), "")).await;
    let deposit = post_out_call(&other_gateway, "deposits", &build_order_body("r1", 50_000)).await;
    merchant.inject_fault("read", "unavailable", 1000);
    merchant
        .apply_order_action(deposit.get_order_id(), json!({"action": "slip", "verdict": "good"}));
    wait_until("a read has failed", async || {
        merchant.gateway.read_log().contains("HTTP 503")
            && merchant.get_ledger()["webhooks"]["owed"] == 0
    })
    .await;
    merchant.gateway.restart().await;
    assert_eq!(merchant.gateway.list_items("/api/events?state=unconfirmed").await.len(), 2);
    assert!(merchant.list_deltas().await.is_empty());

    merchant.inject_fault("read", "unavailable", 0);
    merchant.wait_for_confirmations().await;
    merchant.apply_order_action(deposit.get_order_id(), json!({"action": "reverse"}));
    merchant.wait_for_webhooks().await;
    assert_eq!(merchant.list_deltas().await, [50_000, -50_000]);
    assert_eq!(merchant.get_ledger()["order_reads"], 1);
    wait_until("each event is counted", async || {
        merchant.gateway.get_metric("events_total", "").await == 3
    })
    .await;
}

async fn validly_signed_webhook_of_another_merchant_is_quarantined(backend: StoreBackend) {
    let merchant = PaymentFixture::start_with_sandbox(backend, "").await;
    for deposit in ["dep_theirs", "..", "../banks", "x?y=ก"] {
        let mut event = build_settled_event(deposit, 50_000);
        event["id"] = format!("evt_{}", deposit.len()).into();
        assert_eq!(merchant.send_webhook(&event).await, 200);
    }
    wait_until("all are quarantined", async || {
        merchant.gateway.get_metric("events_total", "quarantined").await == 4
    })
    .await;
    let events = merchant.gateway.list_items("/api/events?state=quarantined").await;
    assert!(events[0]["reason"].as_str().unwrap().contains("another merchant"));
    assert!(merchant.list_deltas().await.is_empty());
}

#[tokio::test]
async fn html_page_with_status_200_does_not_confirm_an_order() {
    let merchant = PaymentFixture::start_with_sandbox(
        StoreBackend::Embedded,
        "deposits_path = '/checkout'\n[alerts]\nto = 'app'\nbacklog = '1ms'",
    )
    .await;
    merchant.send_webhook(&build_settled_event("dep_theirs", 50_000)).await;
    wait_until("it has asked", async || {
        merchant.gateway.read_log().contains("the answer is not this order")
    })
    .await;
    assert_eq!(
        merchant.gateway.list_items("/api/events?source=pay").await[0]["state"],
        "unconfirmed"
    );
    assert!(
        merchant
            .gateway
            .run_command(&["status"])
            .await
            .expect_success()
            .contains("pay cannot confirm orders")
    );
}

#[tokio::test]
async fn proxy_404_leaves_an_order_unconfirmed() {
    let proxy = MockReceiver::with_handler(|_, _| async { reqwest::StatusCode::NOT_FOUND }).await;
    let sandbox =
        hookonce_sandbox::paygate::PaygateMock::start_server(Default::default()).await.unwrap();
    let keys = format!("keys_url = '{}/v1/webhooks/signing-keys'\napi_key =", sandbox.url());
    let gateway =
        Gateway::start(&build_merchant_settings(&proxy.url, "").replace("api_key =", &keys)).await;
    let merchant = PaymentFixture::from_parts(gateway, sandbox);
    assert_eq!(merchant.send_webhook(&build_settled_event("dep_ours", 50_000)).await, 200);
    proxy.wait_for_requests(2).await;
    assert_eq!(merchant.gateway.list_items("/api/events").await[0]["state"], "unconfirmed");
}

#[tokio::test]
async fn own_order_needs_no_read_and_webhook_resolves_an_unresolved_call() {
    let merchant =
        PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "wait = '100ms'").await;
    let own = merchant.post_call("deposits", &build_order_body("r1", 50_000)).await;
    merchant.apply_order_action(own.get_order_id(), json!({"action": "settle"}));
    merchant.wait_for_webhooks().await;
    assert_eq!(
        (merchant.list_deltas().await, &merchant.get_ledger()["order_reads"]),
        (vec![50_000], &json!(0))
    );

    merchant.control_sandbox(json!({"do": "next", "script": "paid"}));
    merchant.inject_fault("deposit", "lose-reply", 1000);
    assert_eq!(merchant.post_call("deposits", &build_order_body("r2", 70_000)).await.status, 504);
    wait_until("it is credited", async || merchant.list_deltas().await == [50_000, 70_000]).await;
    assert!(merchant.gateway.list_items("/api/calls").await.is_empty());
}

async fn order_without_webhooks_is_polled_and_late_webhook_has_no_effect(backend: StoreBackend) {
    let mut merchant = PaymentFixture::start_with_sandbox(backend, "poll_after = '200ms'").await;
    merchant.control_sandbox(json!({"do": "hold"}));
    let deposit = merchant.post_call("deposits", &build_order_body("r1", 50_000)).await;
    wait_until("it has asked twice", async || {
        merchant.get_ledger()["order_reads"].as_u64() >= Some(2)
    })
    .await;
    assert!(merchant.gateway.list_items("/api/events").await.is_empty());

    merchant.gateway.restart().await;
    merchant
        .apply_order_action(deposit.get_order_id(), json!({"action": "slip", "verdict": "good"}));
    wait_until("it is credited", async || merchant.list_deltas().await == [50_000]).await;
    merchant.control_sandbox(json!({"do": "release"}));
    merchant.wait_for_webhooks().await;
    let events = merchant.gateway.list_items("/api/events").await;
    assert_eq!(
        [&events[0]["id"], &events[0]["type"]],
        [&format!("poll:{}:3", deposit.get_order_id()), "deposit.settled"]
    );
    assert_eq!(
        events.iter().map(|event| &event["state"]).collect::<Vec<_>>(),
        ["accepted", "stale", "stale"]
    );
    assert_eq!(merchant.list_deltas().await, [50_000]);
    assert!(NEVER_STORED.iter().all(|text| !merchant.gateway.has_text_on_disk(text)));
}

#[tokio::test]
async fn deposit_awaiting_liquidity_is_polled_soon_and_closed_deposit_is_not() {
    let merchant = PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "").await;
    let mut deposits = Vec::new();
    for reference in ["told", "silent"] {
        merchant.control_sandbox(json!({"do": "next", "script": {"waiting": true}}));
        deposits.push(merchant.post_call("deposits", &build_order_body(reference, 50_000)).await);
    }
    merchant.apply_order_action(deposits[0].get_order_id(), json!({"action": "cancel"}));
    merchant.wait_for_webhooks().await;
    merchant.control_sandbox(json!({"do": "hold"}));
    merchant.apply_order_action(deposits[1].get_order_id(), json!({"action": "match"}));
    let polled = format!("poll:{}:2", deposits[1].get_order_id());
    wait_until("it is fetched", async || {
        merchant.gateway.list_items("/api/events").await.iter().any(|event| event["id"] == polled)
    })
    .await;
    assert_eq!(merchant.gateway.list_items("/api/events").await.len(), 2);
}

#[tokio::test]
async fn events_are_retained_a_month_by_default_and_version_survives_pruning() {
    let defaults = Gateway::new_stopped(&build_merchant_settings("http://127.0.0.1:9", ""))
        .load_settings()
        .server
        .keep;
    assert!(defaults.keys.0.min(defaults.bodies.0).as_secs() >= 31 * 24 * 3600);

    let sandbox =
        hookonce_sandbox::paygate::PaygateMock::start_server(Default::default()).await.unwrap();
    let short_retention = format!(
        "keep = {{ bodies = '1s', keys = '1s' }}{}",
        build_merchant_settings(sandbox.url(), "")
    );
    let app = MockReceiver::start_server().await;
    let short_retention = short_retention.replace(
        r#"type = "pull""#,
        &format!("type = 'http'\nurl = '{}'\nsecret = '{APP_SECRET}'", app.url),
    );
    let merchant = PaymentFixture::from_parts(Gateway::start(&short_retention).await, sandbox);
    let deposit = merchant.post_call("deposits", &build_order_body("r1", 50_000)).await;
    merchant.apply_order_action(deposit.get_order_id(), json!({"action": "settle"}));
    app.wait_for_requests(1).await;
    wait_until("it is pruned", async || {
        merchant.gateway.list_items("/api/events").await.is_empty()
    })
    .await;
    assert_eq!(
        merchant.send_webhook(&merchant.list_webhooks(deposit.get_order_id())[0]).await,
        200
    );
    assert_eq!(merchant.gateway.get_metric("events_total", "stale").await, 1);
}
