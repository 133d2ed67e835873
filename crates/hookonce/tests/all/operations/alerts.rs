//! Alerts, which are delivered through an ordinary destination.

use std::collections::BTreeSet;

use super::*;

on_both_stores!(
    each_alert_type_is_sent_once,
    failing_delivery_is_reported_from_its_second_attempt,
    source_that_fails_every_signature_is_reported_until_it_accepts_an_event,
);

async fn each_alert_type_is_sent_once(backend: StoreBackend) {
    let app = MockApp::start_with_status(500).await;
    let oncall = MockReceiver::start_server().await;
    let store = backend.create_store_setting();
    let base_settings = format!(
        "{store}{}{}retry = []\n{}[destinations.queue]\ntype = 'pull'\n{}",
        build_source_settings(),
        build_http_destination("app", &app.receiver.url),
        build_route("shop", "shop", "app"),
        build_route("line", "line", "queue"),
    );
    let alerts = "[alerts]\nto = 'oncall'\nbacklog = '300ms'\nbad_signatures = 3\nbad_tokens = 1\ndisk_free_mib = 999999999999\n\
        when = 'hook.type != \"backlog\" || event.subject == \"queue\"'\nbody = '{\"kind\": hook.type, \"text\": event.message}'";
    let mut gateway = Gateway::start(
        &(base_settings.clone() + &build_http_destination("oncall", &oncall.url) + alerts),
    )
    .await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 5)).await;
    gateway.create_sender("shop").send_expecting_ack("{}").await;
    send_texts(&gateway, 0..1).await;
    for source in ["line", "line", "line", "hookonce.alerts"] {
        let unsigned =
            gateway.client.post(gateway.build_public_url(&format!("/in/{source}"))).body("{}");
        assert_eq!(
            unsigned.send().await.unwrap().status(),
            if source == "line" { 401 } else { 404 }
        );
    }

    let wrong_token =
        gateway.client.get(gateway.build_admin_url("/api/events")).bearer_auth("wrong");
    assert_eq!(fetch_status(wrong_token).await, 401);

    let mut expected = BTreeSet::from(
        ["backlog", "bad_signatures", "bad_tokens", "dead_letters", "quarantine"].map(String::from),
    );
    expected.extend((backend == StoreBackend::Embedded).then(|| "low_disk".into()));
    let received_alerts: Vec<_> = oncall
        .wait_for_requests(expected.len())
        .await
        .iter()
        .map(|alert| alert.parse_json())
        .collect();
    assert_eq!(BTreeSet::from_iter(collect_field(&received_alerts, "kind")), expected);
    assert!(
        collect_field(&received_alerts, "text")
            .iter()
            .any(|text| text.starts_with("app has 1 dead letter."))
    );

    // A restart does not resend the alerts. The new `paused` alert shows that they were evaluated again.
    gateway.stop_process().await;
    gateway.restart().await;
    run_command_line(&gateway, "pause app").await.expect_success();
    let last = oncall.wait_for_requests(expected.len() + 1).await.pop().unwrap();
    assert_eq!(
        (oncall.get_request_count(), &last.parse_json()["kind"]),
        (expected.len() + 1, &"paused".into())
    );

    gateway.stop_process().await;
    gateway.write_settings(&base_settings);
    gateway.restart().await;
}

#[tokio::test]
async fn invalid_alert_settings_are_reported_with_cause() {
    for (alerts, cause) in [
        ("to = 'pager'", "no destination `pager`"),
        ("backlog = '1m'", "`to`"),
        ("to = 'app'\nlag = 1", "`lag`"),
    ] {
        let gateway = Gateway::new_stopped(
            &(build_forwarding_settings("http://127.0.0.1:1", "") + "[alerts]\n" + alerts),
        );
        let error = run_command_line(&gateway, "check").await.expect_failure();
        assert!(error.contains(cause), "{error}");
    }
}

async fn list_alert_types(gateway: &Gateway) -> Vec<String> {
    collect_field(&gateway.list_items("/api/attention").await, "type")
}

async fn failing_delivery_is_reported_from_its_second_attempt(backend: StoreBackend) {
    let app = MockApp::start_with_status(500).await;
    let mut gateway = backend
        .start_gateway(&build_forwarding_settings(&app.receiver.url, "retry = ['1h', '1h']"))
        .await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 500)).await;
    let wait_for_attempts = async |gateway: &Gateway, attempt_count: i64| {
        wait_until("the attempt is recorded", async || {
            gateway.list_items("/api/deliveries").await[0]["attempts"] == attempt_count
        })
        .await;
    };
    wait_for_attempts(&gateway, 1).await;
    run_command_line(&gateway, "status --check").await.expect_success();

    let retry = format!("retry {}", gateway.list_items("/api/deliveries").await[0]["seq"]);
    run_command_line(&gateway, &retry).await.expect_success();
    wait_for_attempts(&gateway, 2).await;
    gateway.restart().await;
    assert_eq!(list_alert_types(&gateway).await, ["failing_deliveries"]);
    assert_eq!(run_command_line(&gateway, "status --check").await.code, 3);

    app.set_status(200);
    run_command_line(&gateway, &retry).await.expect_success();
    gateway.wait_until_drained().await;
    run_command_line(&gateway, "status --check").await.expect_success();
}

#[tokio::test]
async fn single_failure_is_reported_after_a_minute() {
    let app = MockApp::start_with_status(500).await;
    let mut gateway =
        Gateway::start(&build_forwarding_settings(&app.receiver.url, "retry = ['1h']")).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 500)).await;
    app.receiver.wait_for_requests(1).await;
    gateway.stop_process().await;
    let update = "UPDATE owed SET first_claimed_ms = first_claimed_ms - 60000";
    assert_eq!(gateway.open_database().execute(update, []), Ok(1));
    gateway.restart().await;
    assert_eq!(list_alert_types(&gateway).await, ["failing_deliveries"]);
}

async fn send_bad_signatures(gateway: &Gateway, request_count: usize) {
    for _ in 0..request_count {
        let request = gateway.client.post(gateway.build_public_url("/in/line"));
        assert_eq!(fetch_status(request.header("x-line-signature", "AAAA").body("{}")).await, 401);
    }
}

async fn source_that_fails_every_signature_is_reported_until_it_accepts_an_event(
    backend: StoreBackend,
) {
    let settings = backend.create_store_setting() + &build_source_settings();
    let mut gateway = Gateway::start(&settings).await;
    send_bad_signatures(&gateway, 2).await;
    send_texts(&gateway, 0..1).await;
    // Each restart clears the rejection log, as a long interval between requests does.
    for _ in 0..3 {
        run_command_line(&gateway, "status --check").await.expect_success();
        send_bad_signatures(&gateway, 1).await;
        gateway.stop_process().await;
        gateway.restart().await;
    }
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 500)).await;
    assert_eq!(list_alert_types(&gateway).await, ["bad_signatures"]);
    assert_eq!(run_command_line(&gateway, "status --check").await.code, 3);

    let other_node = match backend {
        StoreBackend::Postgres => &Gateway::start(&settings).await,
        StoreBackend::Embedded => &gateway,
    };
    assert_eq!(list_alert_types(other_node).await, ["bad_signatures"]);
    send_texts(other_node, 1..2).await;
    wait_until("the alert clears", async || list_alert_types(&gateway).await.is_empty()).await;
}

#[tokio::test]
async fn further_bad_signatures_cause_no_write() {
    let gateway = Gateway::start(&build_source_settings()).await;
    let mut write_times = Vec::new();
    for request_count in [3, 50] {
        send_bad_signatures(&gateway, request_count).await;
        assert_eq!(list_alert_types(&gateway).await, ["bad_signatures"]);
        let select = "SELECT at_ms FROM facts WHERE name = 'signature_failures:line'";
        write_times.push(
            gateway.open_database().query_row(select, [], |row| row.get::<_, i64>(0)).unwrap(),
        );
    }
    assert_eq!(write_times[0], write_times[1]);
}
