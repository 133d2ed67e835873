//! The `http` and `pull` destinations.

use std::future::{pending, ready};

use futures_util::future::join_all;
use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::operations::MockApp;
use crate::support::*;

on_both_stores!(
    retry_has_same_id_and_body,
    dead_delivery_blocks_its_object_until_retried_or_discarded,
    paused_destination_loses_no_deliveries,
    pull_consumer_leases_acknowledges_and_releases,
);

async fn retry_has_same_id_and_body(backend: StoreBackend) {
    let fails_once = |_| MockReceiver::with_first_response(ready(StatusCode::BAD_GATEWAY));
    let apps = join_all([0; 3].map(fails_once)).await;
    let mut settings = build_source_settings();
    for (index, app) in apps.iter().enumerate() {
        settings +=
            &(build_http_destination(&format!("app{index}"), &app.url) + "retry = ['50ms']\n");
        settings += &build_route(&format!("route{index}"), "shop", &format!("app{index}"));
    }
    let gateway = backend.start_gateway(&settings).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 7, 100)).await;
    gateway.wait_until_drained().await;

    for (index, app) in apps.iter().enumerate() {
        let [first, second] = &app.list_requests()[..] else { panic!("{:?}", app.list_requests()) };
        assert_eq!(
            (first.get_header("webhook-id"), &first.body),
            (second.get_header("webhook-id"), &second.body)
        );
        assert_eq!(first.get_header("idempotency-key"), first.get_header("webhook-id"));
        assert_eq!(app.list_header_values("hookonce-attempt"), ["1", "2"]);
        let names = ["route", "event-id", "event-type", "object", "version", "stale"];
        let values = names.map(|name| second.get_header(&format!("hookonce-{name}")));
        assert_eq!(values, [&format!("route{index}"), "o1-v7", "order.updated", "o1", "7", ""]);
    }
    assert_ne!(apps[0].list_header_values("webhook-id"), apps[1].list_header_values("webhook-id"));
}

async fn dead_delivery_blocks_its_object_until_retried_or_discarded(backend: StoreBackend) {
    let failing_app = MockApp::start_with_status(500).await;
    let app = &failing_app.receiver;
    let gateway =
        backend.start_gateway(&build_forwarding_settings(&app.url, "retry = ['10ms']")).await;
    let shop = gateway.create_sender("shop");
    for (object, version) in [("a", 1), ("b", 1), ("a", 2), ("b", 2)] {
        shop.send_expecting_ack(build_order_event(object, version, 100)).await;
    }
    wait_until("both die", async || gateway.get_metric("deliveries", "dead").await == 2).await;
    failing_app.set_status(200);
    shop.send_expecting_ack(build_order_event("c", 1, 100)).await;
    app.wait_for_requests(5).await;

    let listed =
        gateway.run_command(&["deliveries", "--state", "dead", "--json"]).await.expect_success();
    let dead: Vec<Value> = serde_json::from_str(&listed).unwrap();
    assert_eq!(dead[0]["reason"], "HTTP 500");
    gateway.run_command(&["retry", dead[1]["id"].as_str().unwrap()]).await.expect_success();
    app.wait_for_requests(7).await;
    gateway.run_command(&["discard", &dead[0]["seq"].to_string()]).await.expect_success();
    gateway.wait_until_drained().await;

    assert_eq!(app.list_header_values("hookonce-event-id")[4..], ["c-v1", "a-v1", "a-v2", "b-v2"]);
    assert_eq!(gateway.get_metric("deliveries", "dead").await, 0);
    assert_eq!(gateway.get_metric("deliveries", "discarded").await, 1);
}

async fn paused_destination_loses_no_deliveries(backend: StoreBackend) {
    let app = MockReceiver::with_first_response(ready(StatusCode::GONE)).await;
    let mut gateway =
        backend.start_gateway(&build_forwarding_settings(&app.url, "retry = []")).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 100)).await;
    wait_until("410 pauses it", async || gateway.get_metric("destination_paused", "").await == 1)
        .await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o2", 1, 100)).await;
    gateway.restart().await;
    assert!(gateway.run_command(&["status"]).await.expect_success().contains("HTTP 410"));
    assert_eq!(
        (app.get_request_count(), gateway.get_metric("deliveries", "pending").await),
        (1, 2)
    );

    gateway.run_command(&["resume", "app"]).await.expect_success();
    gateway.wait_until_drained().await;
    assert_eq!(
        (app.get_request_count(), gateway.get_metric("deliveries", "delivered").await),
        (3, 2)
    );
}

#[tokio::test]
async fn redirect_fails_unless_status_is_listed_in_success() {
    let login = MockReceiver::start_server().await;
    let location = format!("{}/login", login.url);
    let redirect_target = location.clone();
    let app = MockReceiver::with_handler(move |_, _| {
        ready((StatusCode::FOUND, [("location", redirect_target.clone())]))
    })
    .await;
    let lenient = build_http_destination("lenient", &app.url)
        + "success = [302]\n"
        + &build_route("also", "shop", "lenient");
    let gateway =
        Gateway::start(&(build_forwarding_settings(&app.url, "retry = []") + &lenient)).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 100)).await;
    gateway.wait_until_drained().await;

    let dead = gateway.list_items("/api/deliveries?state=dead").await;
    assert_eq!((dead.len(), &dead[0]["destination"]), (1, &json!("app")));
    assert!(dead[0]["reason"].as_str().unwrap().contains(&location));
    assert_eq!(login.get_request_count(), 0);
}

#[tokio::test]
async fn retry_after_extends_retry_delay() {
    let respond_rate_limited =
        async |_, _| (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "7200")]);
    let app = MockReceiver::with_handler(respond_rate_limited).await;
    let gateway = Gateway::start(&build_forwarding_settings(&app.url, "retry = ['10ms']")).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 100)).await;
    wait_until("it fails", async || {
        gateway.list_items("/api/deliveries").await[0]["attempts"] == 1
    })
    .await;

    let delivery = &gateway.list_items("/api/deliveries").await[0];
    let parse_timestamp =
        |field: &str| delivery[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert_eq!(
        parse_timestamp("next_attempt_at").duration_since(parse_timestamp("changed_at")).as_secs(),
        7200
    );
}

#[tokio::test]
async fn unresponsive_destination_is_limited_to_its_concurrency_and_blocks_no_other() {
    let unresponsive_app = MockReceiver::with_handler(|_, _| pending::<StatusCode>()).await;
    let app = MockReceiver::start_server().await;
    let other = build_http_destination("stuck", &unresponsive_app.url)
        + "concurrency = 3\ntimeout = '10m'\n";
    let settings =
        build_forwarding_settings(&app.url, "") + &other + &build_route("also", "shop", "stuck");
    let gateway = Gateway::start(&settings).await;
    let shop = gateway.create_sender("shop");
    join_all(
        (0..200)
            .map(|index| shop.send_expecting_ack(build_order_event(&format!("o{index}"), 1, 100))),
    )
    .await;

    app.wait_for_requests(200).await;
    assert_eq!(unresponsive_app.wait_for_requests(3).await.len(), 3);
}

#[tokio::test]
async fn timeout_counts_as_unknown_outcome() {
    let app = MockReceiver::with_first_response(pending()).await;
    let keys = format!("timeout = '2s'\n{}", build_retry_setting("10ms"));
    let gateway = Gateway::start(&build_forwarding_settings(&app.url, &keys)).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 100)).await;
    gateway.wait_until_drained().await;

    // On a busy machine a later attempt can time out too.
    let delivery = &gateway.list_items("/api/deliveries").await[0];
    let timeouts = delivery["attempts"].as_u64().unwrap() - 1;
    assert!(delivery["state"] == "delivered" && timeouts > 0, "{delivery}");
    assert_eq!(delivery["unknown_outcomes"], timeouts);
}

#[tokio::test]
async fn sigterm_completes_in_flight_attempt() {
    let (status_sender, status_receiver) = tokio::sync::oneshot::channel();
    let app = MockReceiver::with_first_response(async { status_receiver.await.unwrap() }).await;
    let mut gateway = Gateway::start(&build_forwarding_settings(&app.url, "")).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 100)).await;
    app.wait_for_requests(1).await;

    gateway.send_signal("TERM");
    wait_until("it has closed its doors", async || !gateway.is_ready().await).await;
    // Long enough for a gateway that did not wait for the attempt to exit.
    tokio::time::sleep(from_millis(500)).await;
    status_sender.send(StatusCode::OK).expect("the gateway still waits for the answer");
    assert!(gateway.wait_for_exit().await.success());
    gateway.restart().await;
    gateway.wait_until_drained().await;
    assert_eq!(app.get_request_count(), 1);
}

async fn pull_consumer_leases_acknowledges_and_releases(backend: StoreBackend) {
    let gateway = backend
        .start_gateway(&(build_source_settings() + &build_pull_settings("queue", "shop")))
        .await;
    let call_pull_api = async |action: &str, input| {
        gateway.post_json(&format!("/api/pull/queue/{action}"), input).await
    };
    let lease =
        async |input| call_pull_api("lease", input).await["deliveries"].as_array().unwrap().clone();
    let get_event_id = |delivery: &Value| delivery["headers"]["hookonce-event-id"].clone();

    let send = async {
        let shop = gateway.create_sender("shop");
        shop.send_expecting_ack(build_order_event("o1", 1, 100)).await;
        shop.send_expecting_ack(build_order_event("o1", 2, 200)).await;
    };
    let (first, ()) = tokio::join!(lease(json!({"wait_seconds": 60, "lease_seconds": 1})), send);
    assert_eq!((first.len(), &first[0]["body"]), (1, &json!(build_order_event("o1", 1, 100))));

    let second_lease = lease(json!({"wait_seconds": 60})).await;
    assert_eq!(
        (second_lease.len(), &second_lease[0]["id"]),
        (1, &first[0]["id"]),
        "its lease ran out"
    );
    let late_ack = call_pull_api("ack", json!({"leases": [first[0]["lease"]]})).await;
    assert_eq!(late_ack["void"], json!([first[0]["lease"]]));
    assert_eq!(lease(json!({})).await.len(), 0, "the second version waits for the first");

    call_pull_api("release", json!({"leases": [second_lease[0]["lease"]]})).await;
    for expected in ["o1-v1", "o1-v2"] {
        let leased = lease(json!({})).await;
        assert_eq!(leased.iter().map(get_event_id).collect::<Vec<_>>(), [expected]);
        assert_eq!(
            call_pull_api("ack", json!({"leases": [leased[0]["lease"]]})).await["void"],
            json!([])
        );
    }
    assert_eq!(gateway.get_metric("deliveries", "delivered").await, 2);
}
