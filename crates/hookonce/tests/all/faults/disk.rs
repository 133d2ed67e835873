//! A full disk, and a sync that fails.

use std::os::unix::fs::FileExt;

use hookonce_testkit::shim::{FaultSwitch, Shim};
use serde_json::json;

use super::harness::FaultHarness;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn full_disk_returns_503_and_recovers() {
    assert_recovery_from_disk_fault("Full disk", FaultSwitch::DiskFull).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn failing_fsync_returns_503_and_recovers() {
    assert_recovery_from_disk_fault("Failing fsync", FaultSwitch::SyncFails).await;
}

async fn assert_recovery_from_disk_fault(fault: &str, switch: FaultSwitch) {
    let mut harness = FaultHarness::start("").await;
    let outage_count = get_env_count("OUTAGES", 3);
    let line = harness.gateway.create_sender("line");
    let store = harness.gateway.resolve_path("hookonce-data");
    harness.track_store_writes();
    harness.gateway.restart().await;
    let mut large_events = Vec::new();
    let text = "x".repeat(600_000);
    let mut build_next_event = || {
        large_events.push(build_line_batch(&[build_line_text_event(
            &large_events.len().to_string(),
            &text,
        )]));
        large_events[large_events.len() - 1].clone()
    };
    for _ in 0..outage_count {
        harness.load.wait_for_more_orders(50).await;
        // These events start a checkpoint, so that the fault occurs during one.
        for _ in 0..fastrand::usize(..5) {
            line.send_with_retries(build_next_event()).await;
        }
        harness.shim.set_switch(switch, 1);
        // On a full disk the store's files still have free space, and a checkpoint can free more.
        let mut rejected_event = None;
        for _ in 0..if matches!(switch, FaultSwitch::DiskFull) { 200 } else { 1 } {
            let event = build_next_event();
            let post = || line.build_signed_request(event.clone(), jiff::Timestamp::now()).send();
            let responses = [post().await.unwrap(), post().await.unwrap()];
            if responses.iter().all(|response| response.status() == 503) {
                assert!(responses[1].headers().contains_key("retry-after"));
                rejected_event = Some(event);
                break;
            }
            assert!(responses.iter().any(|response| response.status() == 200));
        }
        harness.shim.set_switch(switch, 0);
        line.send_with_retries(rejected_event.expect("an event and its repeat are refused")).await;
        wait_until("it is ready again", async || harness.gateway.is_ready().await).await;
    }
    // Pages that a failed fsync dropped remain in the page cache, and are lost only at the power cut.
    harness.load.wait_for_more_orders(50).await;
    harness.gateway.kill_process();
    harness.shim.simulate_power_loss(&store, 100);
    harness.gateway.restart().await;
    for event in &large_events {
        line.send_expecting_ack(event.clone()).await;
    }
    let duplicate_count =
        harness.gateway.get_metric("events_total", r#"source="line",outcome="duplicate""#).await;
    assert_eq!(duplicate_count, large_events.len() as i64);
    harness.collect_report().await.assert_exactly_once(fault, outage_count);
}

/// The failed fsync drops pages that SQLite considers checkpointed. Unless they are copied again, their
/// last durable copy is lost when the WAL is reused.
#[tokio::test]
async fn checkpoint_with_failed_fsync_is_retried_before_wal_reuse() {
    let shim = Shim::default();
    let mut gateway = Gateway::start(&build_source_settings()).await;
    let shop = gateway.create_sender("shop");
    let store = gateway.resolve_path("hookonce-data");
    gateway.kill_process();
    shim.track_store(&store);
    gateway.env = shim.get_env_vars();
    gateway.restart().await;
    let mut sent = Vec::new();
    let mut send_event = async || {
        let event = json!({"id": sent.len(), "filler": "x".repeat(600_000)}).to_string();
        shop.send_with_retries(event.clone()).await;
        sent.push(event);
    };

    // This reader stops the checkpoint after the first event. SQLite itself calls fsync, and would detect
    // the failure, only in a checkpoint that reaches the end of the WAL.
    send_event().await;
    let reader = gateway.open_database();
    reader.execute_batch("BEGIN; SELECT count(*) FROM events").unwrap();
    shim.set_switch(FaultSwitch::DatabaseSyncFailsOnce, 1);
    wait_until("a checkpoint's sync fails", async || {
        send_event().await;
        !shim.is_set(FaultSwitch::DatabaseSyncFailsOnce)
    })
    .await;
    drop(reader);

    let wal = std::fs::File::open(store.join("hookonce.db-wal")).unwrap();
    // The salt changes each time the WAL is reset.
    let read_salt = || {
        let mut salt = [0; 8];
        wal.read_exact_at(&mut salt, 16).unwrap();
        salt
    };
    let first_salt = read_salt();
    wait_until("the WAL is reused", async || {
        let is_reused = read_salt() != first_salt;
        // This commit makes the WAL reset durable.
        send_event().await;
        is_reused
    })
    .await;
    gateway.kill_process();
    shim.simulate_power_loss(&store, 100);

    gateway.restart().await;
    let events = gateway.list_items("/api/events?limit=1000").await;
    assert_eq!(events.len(), sent.len());
    for (event, body) in events.iter().zip(sent) {
        let stored = gateway.get_json(&format!("/api/events/{}", event["seq"])).await;
        assert!(stored["body"] == body, "event {} is damaged", event["id"]);
    }
}
