//! The response to a webhook request, and what is stored of the request.

use futures_util::future::join_all;
use hookonce_sandbox::paygate::{ControlCommand, PaygateMock, PaygateOptions};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::support::*;

on_both_stores!(
    concurrent_duplicates_create_one_delivery,
    bytes_pass_through_unchanged,
    invalid_event_does_not_fail_its_batch,
    large_numeric_ids_keep_full_precision,
    nul_in_event_id_is_preserved,
    client_disconnects_leave_no_partial_state,
);

async fn concurrent_duplicates_create_one_delivery(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway = backend.start_gateway(&build_forwarding_settings(&app.url, "")).await;
    let line = gateway.create_sender("line");

    let copies = (0..64)
        .map(|_| line.send_webhook(build_line_batch(&[build_line_text_event("e1", "hello")])));
    assert_eq!(join_all(copies).await, [200; 64]);
    gateway.wait_until_drained().await;

    assert_eq!(app.list_header_values("hookonce-event-id"), ["e1"]);
    assert_eq!(gateway.get_metric("events_total", "accepted").await, 1);
    assert_eq!(gateway.get_metric("events_total", "duplicate").await, 63);
    assert_eq!(gateway.list_items("/api/events").await[0]["repeats"], 63);
}

async fn bytes_pass_through_unchanged(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway =
        backend.start_gateway(&build_forwarding_settings(&app.url, "concurrency = 1")).await;
    let bodies = [
        r#"{"id":"a","note":"ขอบคุณ \uD83D\uDE4F"}"#,
        "{\"z\":1, \"id\":\"b\", \"a\":2.50}\r\n",
        r#"{"id":"c","note":"a\u0000b","price":10.10}"#,
    ];
    for body in bodies {
        gateway.create_sender("shop").send_expecting_ack(body).await;
    }
    let sent: Vec<_> =
        app.wait_for_requests(3).await.into_iter().map(|request| request.body).collect();
    assert_eq!(sent, bodies);
}

async fn invalid_event_does_not_fail_its_batch(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway =
        backend.start_gateway(&build_forwarding_settings(&app.url, "concurrency = 1")).await;
    let valid_events = [
        build_line_text_event("e1", "hello"),
        build_line_text_event("e2", r"cut \ud83d"),
        r#"{"type":"hologram","webhookEventId":"e3"}"#.into(),
        r#"{"type":"follow","webhookEventId":"e4"}"#.into(),
    ];
    let keyless =
        [1, 2].map(|index| format!(r#"{{"type":"follow","webhookEventId":null,"n":{index}}}"#));
    let batch = build_line_batch(&[&valid_events[..2], &keyless, &valid_events[2..]].concat());
    gateway.create_sender("line").send_expecting_ack(batch.clone()).await;
    gateway.create_sender("line").send_expecting_ack(batch).await;
    gateway.create_sender("line").send_expecting_ack("{not json").await;
    gateway.wait_until_drained().await;

    assert_eq!(
        app.list_requests().into_iter().map(|request| request.body).collect::<Vec<_>>(),
        valid_events
    );
    let quarantined = gateway.list_items("/api/events?state=quarantined").await;
    assert_eq!(quarantined.len(), 3, "{quarantined:?}");
    assert!(quarantined.iter().all(|event| event["reason"].is_string()));
}

async fn large_numeric_ids_keep_full_precision(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway =
        backend.start_gateway(&build_forwarding_settings(&app.url, "concurrency = 1")).await;
    let ids = ["9007199254740992", "9007199254740993", "1234567890123456789012345"];
    for id in ids {
        gateway.create_sender("shop").send_expecting_ack(format!(r#"{{"id":{id}}}"#)).await;
        gateway.create_sender("shop").send_expecting_ack(format!(r#"{{"id":"{id}"}}"#)).await;
    }
    gateway.wait_until_drained().await;
    assert_eq!(app.list_header_values("hookonce-event-id"), ids);
}

async fn nul_in_event_id_is_preserved(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway =
        backend.start_gateway(&build_forwarding_settings(&app.url, "concurrency = 1")).await;
    for id in [r"e\u00001", r"e\u00002", r"e\u00001", r"e\u00011"] {
        gateway.create_sender("shop").send_expecting_ack(format!(r#"{{"id":"{id}"}}"#)).await;
    }
    gateway.wait_until_drained().await;
    assert_eq!(app.list_header_values("hookonce-event-id"), ["e%001", "e%002", "e%011"]);
    let events = gateway.list_items("/api/events").await;
    let ids: Vec<_> = events.iter().map(|event| event["id"].as_str().unwrap()).collect();
    assert_eq!(ids, ["e\u{0}1", "e\u{0}2", "e\u{1}1"]);
}

async fn client_disconnects_leave_no_partial_state(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway = backend.start_gateway(&build_forwarding_settings(&app.url, "")).await;
    let shop = gateway.create_sender("shop");
    let mut random = fastrand::Rng::with_seed(1);
    let bodies: Vec<_> =
        (0..200).map(|index| build_order_event(&format!("o{index}"), 1, 100)).collect();
    for chunk in bodies.chunks(20) {
        let pick_timeout = |_| std::time::Duration::from_micros(random.u64(..8000));
        let attempts = chunk.iter().zip(chunk.iter().map(pick_timeout));
        join_all(
            attempts.map(|(body, timeout)| {
                tokio::time::timeout(timeout, shop.send_webhook(body.clone()))
            }),
        )
        .await;
    }
    join_all(bodies.iter().map(|body| shop.send_expecting_ack(body.clone()))).await;
    gateway.wait_until_drained().await;
    assert_eq!(app.get_request_count(), 200);
}

#[tokio::test]
async fn rejected_requests_return_expected_status_and_store_nothing() {
    let settings = format!("body_bytes_max = 100000\n{}", build_source_settings());
    let gateway = Gateway::start(&settings).await;
    let shop = gateway.create_sender("shop");
    let body = build_order_event("secret-order", 1, 100);
    let offset_timestamp = |seconds| Timestamp::now() + SignedDuration::from_secs(seconds);
    let post = |path: &str| gateway.client.post(gateway.build_public_url(path));
    for (request, expected) in
        [
            (post("/in/shop").body(body.clone()), 401),
            (
                shop.build_signed_request(body.clone(), offset_timestamp(0))
                    .body(build_order_event("secret-order", 1, 999)),
                401,
            ),
            (shop.build_signed_request(body.clone(), offset_timestamp(330)), 400),
            (shop.build_signed_request(body.clone(), offset_timestamp(-330)), 400),
            (shop.build_signed_request(vec![b' '; 100_001], offset_timestamp(0)), 413),
            (post("/in/nobody").body(body.clone()), 404),
            (post("/api/events"), 404),
            (gateway.client.get(gateway.build_public_url("/metrics")), 404),
            (gateway.client.get(gateway.build_public_url("/healthz")), 200),
            (gateway.client.get(gateway.build_admin_url("/api/events")), 401),
            (gateway.client.get(gateway.build_admin_url("/api/events")).bearer_auth("guess"), 401),
        ]
    {
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), expected, "{response:?}");
    }
    gateway.create_sender("line").send_expecting_ack(build_line_batch(&[""; 0])).await;

    assert_eq!(gateway.list_items("/api/events").await.len(), 0);
    assert_eq!(gateway.get_metric("requests_rejected_total", "").await, 6);
    let causes = gateway.get_json("/api/rejections").await.to_string();
    assert!(causes.contains("clock"), "{causes}");
    for text in [causes, gateway.read_log()] {
        assert!(!text.contains("secret-order") && !text.contains(&SHOP_SECRET[6..]), "{text}");
    }
    for skew in [2, 270, -270] {
        assert_eq!(
            shop.build_signed_request(body.clone(), offset_timestamp(skew))
                .send()
                .await
                .unwrap()
                .status(),
            200
        );
    }
}

#[tokio::test]
async fn large_body_and_large_batch_are_accepted() {
    let app = MockReceiver::start_server().await;
    let gateway = Gateway::start(&build_forwarding_settings(&app.url, "")).await;
    let large = json!({"id": "large", "filler": "ก".repeat(1_700_000)}).to_string();
    gateway.create_sender("shop").send_expecting_ack(large.clone()).await;
    assert!(app.wait_for_requests(1).await[0].body == large);

    let events: Vec<_> =
        (0..1000).map(|index| build_line_text_event(&format!("e{index}"), "hello")).collect();
    gateway.create_sender("line").send_expecting_ack(build_line_batch(&events)).await;
    gateway.wait_until_drained().await;
    assert_eq!(app.get_request_count(), 1001);
}

fn build_paygate_settings(api_url: &str, app: &MockReceiver) -> String {
    let source = format!("[sources.pay]\nprovider = 'paygate'\napi_url = '{api_url}'\n");
    source
        + "confirm_orders = false\n"
        + &build_http_destination("app", &app.url)
        + &build_route("all", "pay", "app")
}

/// A request that the sandbox has signed with its current key.
fn build_deposit_webhook(
    gateway: &Gateway,
    paygate: &PaygateMock,
    id: &str,
    credited: i64,
) -> reqwest::RequestBuilder {
    let object = json!({
        "id": format!("dep_{id}"), "status": "settled", "version": 2, "qr_payload": "00020101-PRIVATE",
        "ordered_amount_minor": 500, "transferred_amount_minor": 500, "amount_received_minor": 500,
        "fee_total_minor": 10, "credited_amount_minor": credited,
    });
    let event = json!({"id": id, "type": "deposit.settled", "data": {"object": object}});
    gateway.build_paygate_webhook(paygate, &event)
}

#[tokio::test]
async fn paygate_events_are_redacted_and_their_amounts_checked() {
    let app = MockReceiver::start_server().await;
    let paygate = PaygateMock::start_server(PaygateOptions::default()).await.unwrap();
    let mut gateway = Gateway::start(&build_paygate_settings(paygate.url(), &app)).await;

    assert_eq!(fetch_status(build_deposit_webhook(&gateway, &paygate, "good", 490)).await, 200);
    assert_eq!(fetch_status(build_deposit_webhook(&gateway, &paygate, "wrong", 500)).await, 200);
    gateway.wait_until_drained().await;

    assert_eq!(app.list_header_values("hookonce-event-id"), ["good"]);
    assert_eq!(gateway.list_items("/api/events?state=quarantined").await[0]["id"], "wrong");
    gateway.kill_process();
    assert!(gateway.has_text_on_disk("dep_good") && !gateway.has_text_on_disk("PRIVATE"));
    assert!(!app.list_requests()[0].parse_json().to_string().contains("PRIVATE"));
}

#[tokio::test]
async fn signing_keys_follow_a_rotation_and_survive_a_restart() {
    let app = MockReceiver::start_server().await;
    let paygate = PaygateMock::start_server(PaygateOptions::default()).await.unwrap();
    let mut gateway = Gateway::start(&build_paygate_settings(paygate.url(), &app)).await;
    assert_eq!(fetch_status(build_deposit_webhook(&gateway, &paygate, "before", 490)).await, 200);

    paygate.execute_control(ControlCommand::RotateKey { now: true }).unwrap();
    let accepted =
        async || fetch_status(build_deposit_webhook(&gateway, &paygate, "after", 490)).await == 200;
    wait_until("the new key is fetched", accepted).await;

    let other_paygate = PaygateMock::start_server(PaygateOptions::default()).await.unwrap();
    let later = build_deposit_webhook(&gateway, &paygate, "later", 490);
    let forged = build_deposit_webhook(&gateway, &other_paygate, "forged", 490);
    drop(paygate);
    gateway.restart().await;
    assert_eq!(fetch_status(later).await, 200);
    assert_ne!(fetch_status(forged).await, 200);
    assert_eq!(gateway.list_items("/api/events").await.len(), 3);
}

#[tokio::test]
async fn missing_signing_keys_return_503() {
    let app = MockReceiver::start_server().await;
    let paygate = PaygateMock::start_server(PaygateOptions::default()).await.unwrap();
    let failing_key_server =
        MockReceiver::with_handler(async |_, _| reqwest::StatusCode::BAD_GATEWAY).await;
    let gateway = Gateway::start(&build_paygate_settings(&failing_key_server.url, &app)).await;

    let response = build_deposit_webhook(&gateway, &paygate, "first", 490).send().await.unwrap();
    assert_eq!(response.status(), 503);
    assert!(response.headers().contains_key("retry-after"));
    assert_eq!(gateway.list_items("/api/events").await.len(), 0);
}
