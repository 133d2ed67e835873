//! Versions, `once` and `balance`, from a sender to a destination.

use futures_util::future::join_all;
use reqwest::StatusCode;
use serde_json::json;

use crate::support::*;

on_both_stores!(
    older_version_is_stale_and_equal_version_is_not,
    several_events_of_one_order_have_one_effect,
    deltas_sum_to_balance_of_newest_version,
    routing_failure_can_be_retried_after_expression_is_fixed,
    discarding_delta_replans_later_deltas,
);

fn build_route_settings(app: &MockReceiver, keys: &str) -> String {
    build_source_settings()
        + &build_http_destination("app", &app.url)
        + "retry = []\n"
        + &build_route("main", "shop", "app")
        + keys
}

const BALANCE: &str = "balance = 'event.data.amount'\nbody = '{\"delta\": delta}'\n";

fn collect_deltas(app: &MockReceiver) -> Vec<i64> {
    app.list_requests()
        .iter()
        .map(|request| request.parse_json()["delta"].as_i64().unwrap())
        .collect()
}

async fn older_version_is_stale_and_equal_version_is_not(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let audit = MockReceiver::start_server().await;
    let audit_settings = build_http_destination("audit", &audit.url)
        + &build_route("all", "shop", "audit")
        + "stale = 'deliver'\n";
    let gateway = backend.start_gateway(&(build_route_settings(&app, "") + &audit_settings)).await;
    let shop = gateway.create_sender("shop");
    shop.send_expecting_ack(build_order_event("o1", 9, 100)).await;
    shop.send_expecting_ack(build_order_event("o1", 6, 100)).await;
    shop.send_expecting_ack(build_order_event("o1", 9, 100).replace("o1-v9", "same-second")).await;
    gateway.wait_until_drained().await;

    assert_eq!(app.list_header_values("hookonce-event-id"), ["o1-v9", "same-second"]);
    assert_eq!(audit.list_header_values("hookonce-stale"), ["", "true", ""]);
    assert_eq!(gateway.get_metric("events_total", "stale").await, 1);
}

async fn several_events_of_one_order_have_one_effect(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway = backend.start_gateway(&build_route_settings(&app, "once = 'event.order'")).await;
    let shop = gateway.create_sender("shop");
    let events = [("paid", json!(1042)), ("completed", json!("1042")), ("invoiced", json!(1042))];
    join_all(
        events.map(|(id, order)| {
            shop.send_expecting_ack(json!({"id": id, "order": order}).to_string())
        }),
    )
    .await;
    gateway.wait_until_drained().await;

    assert_eq!(app.get_request_count(), 1);
    assert_eq!(gateway.get_metric("effects_withheld_total", "").await, 2);
}

async fn deltas_sum_to_balance_of_newest_version(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway = backend.start_gateway(&build_route_settings(&app, BALANCE)).await;
    for (version, amount) in [(1, 0), (3, 500), (2, 200), (3, 500), (4, 500), (6, 0), (5, 500)] {
        gateway
            .create_sender("shop")
            .send_expecting_ack(build_order_event("o1", version, amount))
            .await;
    }
    gateway.wait_until_drained().await;

    assert_eq!(collect_deltas(&app), [500, -500]);
    assert_eq!(app.list_header_values("hookonce-total"), ["500", "0"]);
}

async fn routing_failure_can_be_retried_after_expression_is_fixed(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let store = backend.create_store_setting();
    let typo = build_route_settings(&app, &BALANCE.replace("amount", "amuont"));
    let mut gateway = Gateway::start(&(store.clone() + &typo)).await;
    for (object, version, amount) in [("a", 1, 100), ("b", 1, 200)] {
        gateway
            .create_sender("shop")
            .send_expecting_ack(build_order_event(object, version, amount))
            .await;
    }
    let dead = gateway.list_items("/api/deliveries?state=dead").await;
    assert!(dead[0]["reason"].as_str().unwrap().contains("amuont"), "{dead:?}");

    gateway.write_settings(&(store + &build_route_settings(&app, BALANCE)));
    gateway.restart().await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("b", 2, 250)).await;
    gateway.wait_until_drained().await;
    for delivery in dead {
        gateway.run_command(&["retry", &delivery["seq"].to_string()]).await.expect_success();
    }
    gateway.wait_until_drained().await;

    assert_eq!(collect_deltas(&app), [250, 100], "version 1 of `b` has become stale");
    assert_eq!(gateway.get_metric("deliveries", "dead").await, 0);
}

async fn discarding_delta_replans_later_deltas(backend: StoreBackend) {
    let reject_first_version = async |request: hookonce_testkit::ReceivedRequest, _| match request
        .get_header("hookonce-version")
    {
        "1" => StatusCode::CONFLICT,
        _ => StatusCode::OK,
    };
    let app = MockReceiver::with_handler(reject_first_version).await;
    let gateway = backend.start_gateway(&build_route_settings(&app, BALANCE)).await;
    for (object, version, amount) in [("a", 1, 100), ("a", 2, 130), ("b", 1, 100), ("b", 2, 170)] {
        gateway
            .create_sender("shop")
            .send_expecting_ack(build_order_event(object, version, amount))
            .await;
    }
    wait_until("both die", async || gateway.get_metric("deliveries", "dead").await == 2).await;
    let dead = gateway.list_items("/api/deliveries?state=dead").await;
    let [a, b] = [0, 1].map(|index| dead[index]["seq"].to_string());

    assert!(
        gateway.run_command(&["discard", &a]).await.expect_failure().contains("applied by hand")
    );
    gateway.run_command(&["discard", &a, "--applied"]).await.expect_success();
    app.wait_for_requests(3).await;
    gateway.run_command(&["discard", &b, "--not-applied"]).await.expect_success();
    gateway.wait_until_drained().await;

    assert_eq!(collect_deltas(&app)[2..], [30, 70, 100]);
}
