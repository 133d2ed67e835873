//! Behaviour that the payment gateway's guide allows, but that the sandbox never produces.

use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use hookonce_sandbox::paygate::PaygateMock;
use serde_json::{Value, json};

use super::orders::build_settled_event;
use super::payment_fixture::*;
use crate::support::*;

/// A status, whether it is marked as a replay, and a body.
type MockApiResponse = (u16, bool, String);

/// A mock payment API that returns the most recently set response for every POST and for every read.
struct MockApiFixture {
    merchant: PaymentFixture,
    api: MockReceiver,
    responses: Arc<Mutex<[MockApiResponse; 2]>>,
}

fn build_mock_error(status: u16, code: &str, retryable: bool) -> MockApiResponse {
    (status, false, json!({"error": {"code": code, "retryable": retryable}}).to_string())
}

fn build_mock_order(order: &Value) -> MockApiResponse {
    (200, false, order.to_string())
}

fn build_paid_event(changes: Value) -> Value {
    let mut event = build_settled_event("dep_1", 50_000);
    event["data"]["object"].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    event
}

impl MockApiFixture {
    async fn start_with_mock_api(api_table: &str) -> MockApiFixture {
        let responses =
            Arc::new(Mutex::new([(); 2].map(|()| build_mock_error(404, "not_found", false))));
        let shared = responses.clone();
        let api = MockReceiver::with_handler(move |request, _| {
            let is_read = request.get_header("idempotency-key").is_empty();
            let (status, replay, body) = shared.lock().unwrap()[usize::from(is_read)].clone();
            let replay = replay.then_some([("idempotent-replay", "true")]);
            std::future::ready((StatusCode::from_u16(status).unwrap(), replay, body))
        });
        let api = api.await;
        let sandbox = PaygateMock::start_server(Default::default()).await.unwrap();
        let keys = format!("keys_url = '{}/v1/webhooks/signing-keys'\napi_key =", sandbox.url());
        let settings = build_merchant_settings(&api.url, api_table).replace("api_key =", &keys);
        let settings =
            settings.replace(r#"{"delta": delta}"#, "event.data.object.merchant_reference");
        MockApiFixture {
            merchant: PaymentFixture::from_parts(Gateway::start(&settings).await, sandbox),
            api,
            responses,
        }
    }

    async fn post_with_response(
        &self,
        path: &str,
        response: MockApiResponse,
        order: &Value,
    ) -> OutResponse {
        self.responses.lock().unwrap()[0] = response;
        self.merchant.post_call(path, order).await
    }

    fn set_read_response(&self, response: MockApiResponse) {
        self.responses.lock().unwrap()[1] = response;
    }

    /// Waits until a read that started after this call has completed.
    async fn wait_for_read(&self) {
        self.api.wait_for_requests(self.api.get_request_count() + 2).await;
    }

    async fn open_deposit(&self) {
        let open = json!({"id": "dep_1", "status": "pending", "version": 1});
        assert_eq!(
            self.post_with_response(
                "deposits",
                build_mock_order(&open),
                &build_order_body("r1", 50_000)
            )
            .await
            .status,
            200
        );
    }

    async fn wait_for_credit(&self) {
        wait_until("it is credited", async || self.merchant.list_deltas().await == [50_000]).await;
        assert!(self.merchant.gateway.list_items("/api/deliveries?state=dead").await.is_empty());
    }
}

#[tokio::test]
async fn replayed_5xx_or_proxy_page_leaves_the_outcome_unknown() {
    let fixture = MockApiFixture::start_with_mock_api("wait = '100ms'").await;
    let order = build_order_body("w1", 100);
    let server_error = build_mock_error(503, "internal", false);
    for response in
        [server_error.clone(), (503, true, server_error.2), (200, false, "<html>".into())]
    {
        assert_eq!(
            fixture
                .post_with_response("withdrawals", response, &order)
                .await
                .get_response_summary()
                .1,
            "unknown"
        );
        assert_eq!(fixture.merchant.gateway.list_items("/api/calls").await.len(), 1);
    }
    let keys = fixture.api.list_header_values("idempotency-key");
    assert!(keys.iter().all(|key| *key == keys[0]));
    let empty =
        fixture.post_with_response("withdrawals", (202, false, String::new()), &order).await;
    assert_eq!(empty.get_response_summary(), (202, "done", ""));
}

#[tokio::test]
async fn rejection_after_rate_limiting_is_definitive() {
    let fixture = MockApiFixture::start_with_mock_api("wait = '500ms'").await;
    let order = build_order_body("w1", 100);
    assert_eq!(
        fixture
            .post_with_response("withdrawals", build_mock_error(429, "slow_down", true), &order)
            .await
            .status,
        504
    );
    let rejected = fixture
        .post_with_response("withdrawals", build_mock_error(400, "invalid_account", false), &order)
        .await;
    assert_eq!(rejected.get_response_summary(), (400, "refused", "invalid_account"));
}

on_both_stores!(polling_continues_after_a_404_and_supplies_the_reference);

async fn polling_continues_after_a_404_and_supplies_the_reference(backend: StoreBackend) {
    let mut fixture = MockApiFixture::start_with_mock_api("poll_after = '100ms'").await;
    fixture.merchant.gateway.edit_settings(|text| backend.create_store_setting() + &text);
    fixture.merchant.gateway.restart().await;
    fixture.open_deposit().await;
    fixture.wait_for_read().await;
    fixture.set_read_response(build_mock_order(
        &build_paid_event(json!({"merchant_reference": null}))["data"]["object"],
    ));
    fixture.wait_for_credit().await;
    let leased = fixture.merchant.gateway.post_json("/api/pull/app/lease", json!({})).await;
    assert_eq!(leased["deliveries"][0]["body"], r#""r1""#);
}

#[tokio::test]
async fn read_without_amounts_blocks_an_older_webhook_but_not_the_same_version() {
    let fixture = MockApiFixture::start_with_mock_api("poll_after = '100ms'").await;
    fixture.set_read_response(build_mock_order(
        &json!({"id": "dep_1", "status": "settled", "version": 3}),
    ));
    fixture.open_deposit().await;
    let gateway = &fixture.merchant.gateway;
    wait_until("it is quarantined", async || {
        gateway.get_metric("events_total", "quarantined").await == 1
    })
    .await;
    gateway.run_command(&["reroute", "--state", "quarantined", "--yes"]).await.expect_success();
    let mut older = build_paid_event(json!({"merchant_reference": "r1", "version": 2}));
    older["id"] = "evt_older".into();
    assert_eq!(fixture.merchant.send_webhook(&older).await, 200);
    assert!(fixture.merchant.list_deltas().await.is_empty());
    assert_eq!(
        fixture.merchant.send_webhook(&build_paid_event(json!({"merchant_reference": "r1"}))).await,
        200
    );
    fixture.wait_for_credit().await;
}

#[tokio::test]
async fn read_without_refund_amount_does_not_block_the_webhook() {
    let fixture = MockApiFixture::start_with_mock_api("poll_after = '100ms'").await;
    let mut expired = json!({"id": "wdr_1", "status": "expired", "version": 2, "is_terminal": true, "refunded_minor": null});
    fixture.set_read_response(build_mock_order(&expired));
    fixture
        .post_with_response(
            "withdrawals",
            build_mock_order(&json!({"id": "wdr_1"})),
            &build_order_body("w1", 100),
        )
        .await;
    let gateway = &fixture.merchant.gateway;
    wait_until("it is quarantined", async || {
        gateway.get_metric("events_total", "quarantined").await == 1
    })
    .await;
    expired["refunded_minor"] = 100.into();
    fixture
        .merchant
        .send_webhook(
            &json!({"id": "e", "type": "withdrawal.expired", "data": {"object": expired}}),
        )
        .await;
    assert_eq!(gateway.list_items("/api/events").await[1]["state"], "accepted");
}

#[tokio::test]
async fn status_omits_old_unresolved_cancellations_but_not_payouts() {
    let mut fixture = MockApiFixture::start_with_mock_api("wait = '100ms'").await;
    for path in ["withdrawals", "deposits/dep_1/cancel"] {
        fixture
            .post_with_response(
                path,
                build_mock_error(503, "busy", true),
                &build_order_body("w1", 100),
            )
            .await;
    }
    let gateway = &mut fixture.merchant.gateway;
    for (minutes, expected) in [(2, "2 outbound calls"), (24 * 60, "1 outbound call ")] {
        gateway.stop_process().await;
        let backdate_sql = "UPDATE calls SET created_ms = created_ms - ?1 * 60000";
        gateway.open_database().execute(backdate_sql, [minutes]).unwrap();
        gateway.restart().await;
        assert!(
            gateway.run_command(&["status"]).await.expect_success().contains(expected),
            "{expected}"
        );
    }
}

#[tokio::test]
async fn webhook_that_precedes_its_call_response_is_not_quarantined() {
    let fixture = MockApiFixture::start_with_mock_api("wait = '100ms'").await;
    assert_eq!(
        fixture
            .post_with_response(
                "deposits",
                build_mock_error(503, "busy", true),
                &build_order_body("r1", 50_000)
            )
            .await
            .status,
        504
    );
    assert_eq!(
        fixture.merchant.send_webhook(&build_paid_event(json!({"merchant_reference": "r1"}))).await,
        200
    );
    fixture.wait_for_read().await;
    assert_eq!(fixture.merchant.gateway.list_items("/api/events").await[0]["state"], "unconfirmed");

    fixture.set_read_response(build_mock_order(&build_paid_event(json!({}))["data"]["object"]));
    fixture.wait_for_credit().await;
    assert!(fixture.merchant.gateway.list_items("/api/calls").await.is_empty());
}

#[tokio::test]
async fn order_reported_after_its_call_was_closed_blocks_its_reference() {
    let merchant =
        PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "wait = '100ms'").await;
    merchant.control_sandbox(json!({"do": "fund", "amount_minor": 1_000_000}));
    merchant.control_sandbox(json!({"do": "hold"}));
    merchant.inject_fault("withdrawal", "lose-reply", 1000);
    assert_eq!(merchant.post_call("withdrawals", &build_order_body("w1", 100)).await.status, 504);
    merchant.inject_fault("withdrawal", "lose-reply", 0);
    let call = merchant.gateway.list_items("/api/calls").await[0]["seq"].to_string();
    merchant.gateway.run_command(&["calls", "--close", &call]).await.expect_success();
    merchant.control_sandbox(json!({"do": "jump", "seconds": 60}));
    merchant.control_sandbox(json!({"do": "release"}));
    merchant.wait_for_webhooks().await;
    assert_eq!(
        merchant
            .post_call("withdrawals", &build_order_body("w1", 200))
            .await
            .get_response_summary()
            .2,
        "reference_used"
    );
}

#[tokio::test]
async fn order_of_another_kind_is_confirmed_once_its_path_is_set() {
    let mut fixture = MockApiFixture::start_with_mock_api("").await;
    let order = "order = '[event.type.split(\".\")[0], event.data.object.id]'\napi_key =";
    fixture.merchant.gateway.edit_settings(|text| text.replace("api_key =", order));
    fixture.merchant.gateway.restart().await;
    let refund = json!({"id": "rfd_1", "status": "paid", "version": 1});
    fixture.set_read_response(build_mock_order(&refund));
    let event = json!({"id": "evt_1", "type": "refund.paid", "data": {"object": refund}});
    assert_eq!(fixture.merchant.send_webhook(&event).await, 200);
    fixture.merchant.wait_for_confirmations().await;
    let quarantined =
        &fixture.merchant.gateway.list_items("/api/events?state=quarantined").await[0];
    let reason = quarantined["reason"].as_str().unwrap();
    assert!(reason.contains("add `refund` to `api.other_order_paths`"), "{reason}");
    assert_eq!(fixture.api.get_request_count(), 0);

    let api_table = "[sources.pay.api]\nother_order_paths = { refund = '/v1/pay/refunds' }";
    fixture.merchant.gateway.edit_settings(|text| text.replace("[sources.pay.api]", api_table));
    fixture.merchant.gateway.restart().await;
    fixture
        .merchant
        .gateway
        .run_command(&["reroute", "--state", "quarantined", "--yes"])
        .await
        .expect_success();
    fixture.merchant.wait_for_confirmations().await;
    assert_eq!(fixture.merchant.gateway.list_items("/api/events").await[0]["state"], "accepted");
    assert_eq!(fixture.api.list_requests()[0].path, "/v1/pay/refunds/rfd_1");
    let select = "SELECT count(*) FROM open_orders";
    assert_eq!(
        fixture.merchant.gateway.open_database().query_row(select, [], |row| row.get(0)),
        Ok(0)
    );
}

#[tokio::test]
async fn polling_continues_after_a_404_for_a_long_silent_order() {
    let mut fixture = MockApiFixture::start_with_mock_api("poll_after = '100ms'").await;
    fixture.open_deposit().await;
    fixture.merchant.gateway.stop_process().await;
    let update = "UPDATE open_orders SET polls = 1000";
    assert_eq!(fixture.merchant.gateway.open_database().execute(update, []), Ok(1));
    fixture.merchant.gateway.restart().await;
    fixture.wait_for_read().await;
    fixture.set_read_response(build_mock_order(
        &build_paid_event(json!({"merchant_reference": "r1"}))["data"]["object"],
    ));
    fixture.wait_for_credit().await;
}
