//! Quarantined events are kept until they are resolved, within a quota.

use serde_json::json;

use super::*;

on_both_stores!(
    quarantined_event_is_kept_until_it_is_resolved,
    newest_events_over_the_quota_are_erased_and_reported,
    quarantine_count_is_exact_beyond_ten_thousand,
);

/// Sends events without an id or an object to the source `line`.
async fn send_invalid_events(gateway: &Gateway, numbers: Range<usize>) {
    let events: Vec<_> = numbers.map(|number| format!(r#"{{"n":{number}}}"#)).collect();
    for chunk in events.chunks(1000) {
        gateway.create_sender("line").send_expecting_ack(build_line_batch(chunk)).await;
    }
}

async fn list_body_presence(gateway: &Gateway) -> Vec<bool> {
    let mut presence = Vec::new();
    for event in gateway.list_items("/api/events").await {
        presence.push(
            gateway.get_json(&format!("/api/events/{}", event["seq"])).await["body"].is_string(),
        );
    }
    presence
}

async fn wait_for_event_count(gateway: &Gateway, count: usize) {
    wait_until("the other events are pruned", async || {
        gateway.list_items("/api/events").await.len() == count
    })
    .await;
}

async fn quarantined_event_is_kept_until_it_is_resolved(backend: StoreBackend) {
    let gateway = backend
        .start_gateway(&format!(
            "keep = {{ bodies = '200ms', keys = '200ms' }}\n{}",
            build_source_settings()
        ))
        .await;
    gateway
        .create_sender("shop")
        .send_expecting_ack(r#"{"id":"odd","data":{"id":"o1","version":"new"}}"#)
        .await;
    send_invalid_events(&gateway, 0..1).await;
    // Pruning this one breaks the chain from the object to its quarantined event.
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 2, 5)).await;
    wait_for_event_count(&gateway, 2).await;
    assert_eq!(list_body_presence(&gateway).await, [true, true]);
    let status = run_command_line(&gateway, "status").await.expect_success();
    for source in ["shop", "line"] {
        let expected = format!("{source} has 1 event in quarantine, of a quota of 100000");
        assert!(status.contains(&expected), "{status}");
    }

    assert_eq!(run_json_command(&gateway, "erase --object o1 --yes").await["done"], 1);
    wait_for_event_count(&gateway, 1).await;
    assert_eq!(collect_field(&gateway.list_items("/api/attention").await, "subject"), ["line"]);
}

async fn newest_events_over_the_quota_are_erased_and_reported(backend: StoreBackend) {
    let mut gateway = backend
        .start_gateway(&format!(
            "keep = {{ bodies = '1h', quarantined = 2 }}\n{}",
            build_source_settings()
        ))
        .await;
    send_invalid_events(&gateway, 0..5).await;
    gateway.create_sender("shop").send_expecting_ack("{}").await;
    let status = run_command_line(&gateway, "status").await.expect_success();
    assert!(
        status.contains("5 events in quarantine, of a quota of 2") && status.contains("newest 3"),
        "{status}"
    );

    gateway.edit_settings(|settings| settings.replace("'1h'", "'200ms'"));
    gateway.restart().await;
    wait_until("the overflow is erased", async || {
        list_body_presence(&gateway).await == [true, true, false, false, false, true]
    })
    .await;
    assert!(
        run_command_line(&gateway, "status")
            .await
            .expect_success()
            .contains("over the quota so far: 3")
    );
    assert!(
        collect_field(&gateway.list_items("/api/events").await, "reason")[2]
            .contains("keep.quarantined")
    );
    assert!(
        run_command_line(&gateway, "audit")
            .await
            .expect_success()
            .contains("over the quarantine quota")
    );
}

async fn quarantine_count_is_exact_beyond_ten_thousand(backend: StoreBackend) {
    let gateway = backend.start_gateway(&build_source_settings()).await;
    for body in ["{}", r#"{"n":1}"#] {
        gateway.create_sender("shop").send_expecting_ack(body).await;
    }
    send_invalid_events(&gateway, 0..10_050).await;
    let status = run_command_line(&gateway, "status").await.expect_success();
    assert!(
        status.contains("line has 10050 events") && status.contains("shop has 2 events"),
        "{status}"
    );

    let erased =
        gateway.post_json("/api/erase/quarantine", json!({"filter": {"source": "shop"}})).await;
    assert_eq!(erased["done"], 2);
    assert_eq!(collect_field(&gateway.list_items("/api/attention").await, "subject"), ["line"]);
}
