//! Replay of completed deliveries.

use hookonce_core::sql_template::Dialect;

use super::*;

on_both_stores!(
    replay_keeps_id_unless_new_effect_is_requested,
    old_version_is_not_replayed_over_newer_version,
    replay_cannot_credit_twice,
    discarding_replay_does_not_change_balance,
    manually_applied_replay_is_not_replayed_again,
);

async fn replay_keeps_id_unless_new_effect_is_requested(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway = backend.start_gateway(&build_forwarding_settings(&app.url, "")).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 5)).await;
    gateway.wait_until_drained().await;
    let id = app.list_header_values("webhook-id").remove(0);
    run_command_line(&gateway, "pause app").await.expect_success();
    for flags in ["", "", " --new-effect", " --new-effect"] {
        run_command_line(&gateway, &format!("replay {id}{flags}")).await.expect_success();
    }
    // The second replay counts the first, which is still pending. The resend limits for Meta depend on
    // this count.
    let waiting = gateway.list_items("/api/deliveries?state=pending").await;
    let unknown_counts: Vec<_> = waiting.iter().map(|replay| &replay["unknown_outcomes"]).collect();
    assert_eq!(unknown_counts, [1, 2, 0, 0]);
    run_command_line(&gateway, "resume app").await.expect_success();
    gateway.wait_until_drained().await;
    // The earlier replays are not themselves replayed.
    assert_eq!(run_json_command(&gateway, "replay --route shop --yes").await["made"], 1);
    gateway.wait_until_drained().await;

    let ids = app.list_header_values("webhook-id");
    assert_eq!(
        ids.iter().map(|other| *other == id).collect::<Vec<_>>(),
        [true, true, true, false, false, true]
    );
    assert_ne!(ids[3], ids[4]);
    assert!(
        app.list_requests().iter().all(|request| request.body == build_order_event("o1", 1, 5))
    );
    assert_eq!(
        run_json_command(&gateway, &format!("deliveries {}", ids[4])).await["state"],
        "delivered"
    );
}

async fn old_version_is_not_replayed_over_newer_version(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway = backend.start_gateway(&build_forwarding_settings(&app.url, "")).await;
    for version in [1, 2] {
        gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", version, 5)).await;
    }
    gateway.wait_until_drained().await;
    assert!(
        run_command_line(&gateway, "replay --since 1h --yes")
            .await
            .expect_failure()
            .contains("now at version 2")
    );
    run_command_line(&gateway, "replay --since 1h --old-versions --yes").await.expect_success();
    gateway.wait_until_drained().await;
    assert_eq!(app.list_header_values("hookonce-version"), ["1", "2", "2", "1", "2"]);
}

async fn replay_cannot_credit_twice(backend: StoreBackend) {
    let wallet_database = WalletDatabase::new(Dialect::Sqlite);
    let gateway = backend
        .start_gateway(&(build_source_settings() + &wallet_database.build_settings("")))
        .await;
    for event in (0..10).flat_map(WalletDatabase::build_order_events) {
        gateway.create_sender("shop").send_expecting_ack(event).await;
    }
    gateway.wait_until_drained().await;
    assert_eq!(
        run_json_command(&gateway, "replay --route wallet --old-versions --yes").await["made"],
        15
    );
    assert!(
        run_command_line(&gateway, "replay --route wallet --new-effect --yes")
            .await
            .expect_failure()
            .contains("never a new effect")
    );
    gateway.wait_until_drained().await;
    assert_eq!(
        (get_delivery_count(&gateway, "delivered").await, wallet_database.query_balances()),
        (30, WalletDatabase::calculate_expected_balances(0..10))
    );
}

async fn discarding_replay_does_not_change_balance(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let wallet = build_route("wallet", "shop", "app") + "balance = 'event.data.amount'";
    let gateway = backend
        .start_gateway(
            &(build_source_settings() + &build_http_destination("app", &app.url) + &wallet),
        )
        .await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 500)).await;
    gateway.wait_until_drained().await;
    run_command_line(&gateway, "pause app").await.expect_success();
    run_command_line(&gateway, "replay --route wallet --yes").await.expect_success();
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 2, 700)).await;
    assert_eq!(
        run_json_command(&gateway, "discard --state pending --not-applied --yes").await["done"],
        2
    );
    assert_eq!(
        run_json_command(&gateway, "objects o1").await["objects"][0]["balances"][0]["total"],
        500
    );
    assert!(
        run_command_line(&gateway, "replay --state discarded --yes")
            .await
            .expect_failure()
            .contains("would count twice")
    );
}

async fn manually_applied_replay_is_not_replayed_again(backend: StoreBackend) {
    let app = MockApp::start_with_status(500).await;
    let gateway =
        backend.start_gateway(&build_forwarding_settings(&app.receiver.url, "retry = []")).await;
    send_texts(&gateway, 0..1).await;
    gateway.wait_until_drained().await;
    run_command_line(&gateway, "discard --state dead --yes").await.expect_success();
    run_command_line(&gateway, "replay --state discarded --yes").await.expect_success();
    gateway.wait_until_drained().await;
    run_command_line(&gateway, "discard --state dead --applied --yes").await.expect_success();
    let second_replay = run_command_line(&gateway, "replay --state discarded --yes").await;
    assert!(second_replay.expect_failure().contains("applied by hand"));
}
