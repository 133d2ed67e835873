//! A wall clock that jumps.

use hookonce_core::settings::StoreLocation;
use hookonce_testkit::servers::Postgres;
use hookonce_testkit::shim::{FaultSwitch, Shim};
use reqwest::Method;
use serde_json::json;

use super::harness::FaultHarness;
use crate::operations::{MockApp, run_command_line, send_texts};
use crate::support::*;

const DAY_SECONDS: i64 = 86_400;

#[tokio::test(flavor = "multi_thread")]
async fn clock_jumps_in_either_direction_lose_and_duplicate_nothing() {
    let harness = FaultHarness::start("").await;
    let jumps = get_env_count("JUMPS", 6);
    let line = harness.gateway.create_sender("line");
    for jump in 0..jumps {
        harness.load.wait_for_more_orders(50).await;
        let offset =
            [200, -200, 3600, -3600, 400 * DAY_SECONDS, -400 * DAY_SECONDS][jump as usize % 6];
        harness.shim.set_switch(FaultSwitch::ClockOffsetSeconds, offset);
        // With more than five minutes of skew, only a provider that signs no timestamp is accepted.
        line.send_expecting_ack(build_line_batch(&[build_line_text_event(
            &jump.to_string(),
            "hello",
        )]))
        .await;
        harness.gateway.wait_until_drained().await;
        harness.shim.set_switch(FaultSwitch::ClockOffsetSeconds, 0);
    }
    harness
        .collect_report()
        .await
        .assert_exactly_once("Clock jump, 200 s to 400 days either way", jumps);
}

#[tokio::test]
async fn retry_scheduled_under_fast_clock_runs_after_correction() {
    let app = MockApp::start_with_status(502).await;
    let retry = build_retry_setting("1s");
    let shim = Shim::default();
    let mut gateway = Gateway::new_stopped(&build_forwarding_settings(&app.receiver.url, &retry));
    shim.set_switch(FaultSwitch::ClockOffsetSeconds, 30 * DAY_SECONDS);
    gateway.env = shim.get_env_vars();
    gateway.restart().await;
    gateway
        .create_sender("line")
        .send_expecting_ack(build_line_batch(&[build_line_text_event("1", "hello")]))
        .await;
    app.receiver.wait_for_requests(2).await;
    shim.set_switch(FaultSwitch::ClockOffsetSeconds, 0);
    app.set_status(200);
    gateway.wait_until_drained().await;
    assert_eq!(gateway.list_items("/api/deliveries").await[0]["state"], "delivered");
}

on_both_stores!(
    starts_under_a_fast_clock_prune_nothing,
    first_start_on_an_older_store_under_a_fast_clock_prunes_nothing,
    gateway_stopped_for_months_resumes_pruning,
);

/// Runs `statements` on the store of a stopped gateway.
fn run_store_sql(gateway: &Gateway, statements: &str) {
    match gateway.load_settings().store {
        StoreLocation::Directory(_) => gateway.open_database().execute_batch(statements).unwrap(),
        StoreLocation::Postgres(url) => {
            let database = url.expose().rsplit('/').next().unwrap().split('?').next().unwrap();
            Postgres::get_shared()
                .execute_sql(database, &format!("SET search_path = hookonce; {statements}"));
        }
    }
}

/// Advances the store's clock by `days` from the next start. PostgreSQL's clock cannot be set, so for
/// that backend all stored timestamps are shifted back instead.
fn advance_store_clock(gateway: &mut Gateway, backend: StoreBackend, shim: &Shim, days: i64) {
    gateway.kill_process();
    gateway.env = shim.get_env_vars();
    shim.set_switch(FaultSwitch::ClockOffsetSeconds, days * DAY_SECONDS);
    if backend == StoreBackend::Postgres {
        let shift_ms = days * DAY_SECONDS * 1000;
        let shift_field =
            |name| format!("'{name}', (value::jsonb->>'{name}')::bigint - {shift_ms}");
        let fields = ["trusted_ms", "wall_ms", "origin_ms"].map(shift_field).join(",");
        run_store_sql(gateway, &format!(
            "UPDATE events SET received_ms = received_ms - {shift_ms};
             UPDATE contacts SET expires_ms = expires_ms - {shift_ms};
             UPDATE facts SET value = (value::bigint - {shift_ms})::text WHERE name = 'trusted_ms';
             UPDATE facts SET value = (value::jsonb || jsonb_build_object({fields}))::text WHERE name = 'retention_clock'"
        ));
    }
}

async fn starts_under_a_fast_clock_prune_nothing(backend: StoreBackend) {
    assert_fast_clock_prunes_nothing(backend, false).await;
}

async fn first_start_on_an_older_store_under_a_fast_clock_prunes_nothing(backend: StoreBackend) {
    assert_fast_clock_prunes_nothing(backend, true).await;
}

async fn assert_fast_clock_prunes_nothing(backend: StoreBackend, is_older_store: bool) {
    let shim = Shim::default();
    let mut gateway = backend
        .start_gateway(&format!("keep = {{ bodies = '1s' }}\n{}", build_source_settings()))
        .await;
    send_texts(&gateway, 0..3).await;
    let contact =
        gateway.build_admin_request(Method::PUT, "/api/contacts/u1").json(&json!({"phone": "1"}));
    assert_eq!(fetch_status(contact).await, 200);
    gateway.kill_process();
    if is_older_store {
        run_store_sql(
            &gateway,
            "DELETE FROM facts WHERE name IN ('retention_clock', 'trusted_ms')",
        );
    }
    advance_store_clock(&mut gateway, backend, &shim, 400);
    for _ in 0..3 {
        gateway.restart().await;
    }
    // A later body is pruned only by a later pass, so after two bodies a complete pass has run.
    for index in 3..5 {
        send_texts(&gateway, index..index + 1).await;
        let path = format!("/api/events/{}", gateway.list_items("/api/events").await[index]["seq"]);
        wait_until("the body is pruned", async || gateway.get_json(&path).await["body"].is_null())
            .await;
    }
    assert!(gateway.read_log().contains("clock leapt ahead"));
    let alerts = gateway.list_items("/api/attention").await;
    assert!(alerts.iter().any(|alert| alert["type"] == "pruning_delayed"), "{alerts:?}");
    assert_eq!(run_command_line(&gateway, "status --check").await.code, 3);

    advance_store_clock(
        &mut gateway,
        backend,
        &shim,
        if backend == StoreBackend::Postgres { -400 } else { 0 },
    );
    gateway.restart().await;
    send_texts(&gateway, 0..3).await;
    assert_eq!(gateway.get_metric("events_total", "duplicate").await, 3);
    assert_eq!(gateway.get_json("/api/contacts/u1").await["data"]["phone"], "1");
    assert_eq!(gateway.list_items("/api/attention").await.len(), 0);
}

async fn gateway_stopped_for_months_resumes_pruning(backend: StoreBackend) {
    let shim = Shim::default();
    let mut gateway = backend
        .start_gateway(&format!(
            "keep = {{ bodies = '1h', keys = '1h' }}\n{}",
            build_source_settings()
        ))
        .await;
    send_texts(&gateway, 0..3).await;
    advance_store_clock(&mut gateway, backend, &shim, 200);
    gateway.edit_settings(|settings| settings.replace("'1h'", "'1s'"));
    gateway.restart().await;
    wait_until("every event is pruned", async || {
        gateway.list_items("/api/events").await.is_empty()
    })
    .await;
    assert_eq!(gateway.list_items("/api/attention").await.len(), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn node_with_a_fast_clock_prunes_nothing_of_its_cluster() {
    let settings = format!(
        "{}keep = {{ bodies = '1s' }}\n{}",
        StoreBackend::Postgres.create_store_setting(),
        build_source_settings()
    );
    let healthy = Gateway::start(&settings).await;
    let shim = Shim::default();
    shim.set_switch(FaultSwitch::ClockOffsetSeconds, 400 * DAY_SECONDS);
    let mut fast = Gateway::new_stopped(&settings);
    fast.env = shim.get_env_vars();
    send_texts(&healthy, 0..3).await;
    fast.restart().await;
    drop(healthy);
    for index in 3..5 {
        send_texts(&fast, index..index + 1).await;
        let path = format!("/api/events/{}", fast.list_items("/api/events").await[index]["seq"]);
        wait_until("the body is pruned", async || fast.get_json(&path).await["body"].is_null())
            .await;
    }
    send_texts(&fast, 0..3).await;
    assert_eq!(fast.get_metric("events_total", "duplicate").await, 3);
    assert!(fast.read_log().contains("this node's clock differs"));
}
