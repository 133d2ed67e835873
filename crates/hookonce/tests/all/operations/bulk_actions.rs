//! Bulk actions by filter, rerouting, erasure, and the audit log.

use serde_json::json;

use super::*;

on_both_stores!(
    bulk_action_is_previewed_and_then_applied,
    dead_letters_created_after_preview_are_not_affected,
    one_rejection_does_not_abort_bulk_action,
    replanned_deltas_keep_timestamps_in_seq_order,
    quarantined_events_are_rerouted_after_settings_fix,
    stored_events_are_rerouted_through_new_route_once,
    erasing_object_keeps_its_keys_and_outstanding_deliveries,
    erasing_contact_erases_only_its_events,
);

async fn bulk_action_is_previewed_and_then_applied(backend: StoreBackend) {
    let app = MockApp::start_with_status(500).await;
    let gateway =
        backend.start_gateway(&build_forwarding_settings(&app.receiver.url, "retry = []")).await;
    send_texts(&gateway, 0..1100).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 5)).await;
    gateway.wait_until_drained().await;
    app.set_status(200);

    assert_eq!(
        run_command_line(&gateway, "retry --route line --preview").await.expect_success(),
        "1100 dead deliveries match\n"
    );
    assert!(
        run_command_line(&gateway, "retry --route line")
            .await
            .expect_failure()
            .contains("add --yes")
    );
    assert_eq!(run_command_line(&gateway, "retry").await.code, 2);
    assert_eq!(run_json_command(&gateway, "retry --until 1h --yes").await["matched"], 0);
    assert_eq!(
        (get_delivery_count(&gateway, "dead").await, app.receiver.get_request_count()),
        (1101, 1101)
    );

    assert_eq!(
        run_json_command(&gateway, "retry --route line --since 1h --yes").await["done"],
        1100
    );
    assert_eq!(run_json_command(&gateway, "discard --destination app --yes").await["done"], 1);
    gateway.wait_until_drained().await;
    let counts = (
        get_delivery_count(&gateway, "delivered").await,
        get_delivery_count(&gateway, "discarded").await,
    );
    assert_eq!((counts, app.receiver.get_request_count()), ((1100, 1), 2201));

    gateway.post_json("/api/destinations/app/pause", json!({})).await;
    let log = gateway.list_items("/api/audit").await;
    let retried = log.iter().filter(|entry| entry["action"] == "retry");
    let seq_counts = retried.map(|entry| entry["detail"].as_str().unwrap().split(',').count());
    assert_eq!(seq_counts.sum::<usize>(), 1100);
    let last = &log[log.len() - 2..];
    assert_eq!(
        (collect_field(last, "action"), collect_field(last, "actor")),
        (vec!["discard".into(), "pause".into()], vec!["command line".into(), "api".into()])
    );
}

async fn dead_letters_created_after_preview_are_not_affected(backend: StoreBackend) {
    let app = MockApp::start_with_status(500).await;
    let gateway =
        backend.start_gateway(&build_forwarding_settings(&app.receiver.url, "retry = []")).await;
    send_texts(&gateway, 0..3).await;
    gateway.wait_until_drained().await;
    let preview = gateway.post_json("/api/deliveries/discard", json!({"preview": true})).await;
    send_texts(&gateway, 3..5).await;
    gateway.wait_until_drained().await;
    let done =
        gateway.post_json("/api/deliveries/discard", json!({"cursor": preview["start"]})).await;
    assert_eq!(
        (&preview["matched"], &done["done"], get_delivery_count(&gateway, "dead").await),
        (&json!(3), &json!(3), 2)
    );
}

async fn one_rejection_does_not_abort_bulk_action(backend: StoreBackend) {
    let app = MockApp::start_with_status(500).await;
    let settings = build_source_settings()
        + &build_http_destination("app", &app.receiver.url)
        + "retry = []\n"
        + &build_route("line", "line", "app");
    let gateway = backend
        .start_gateway(
            &(settings + &build_route("wallet", "shop", "app") + "balance = 'event.data.amount'"),
        )
        .await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 500)).await;
    send_texts(&gateway, 0..2).await;
    gateway.wait_until_drained().await;

    let partial_discard = run_command_line(&gateway, "discard --state dead --yes").await;
    assert!(partial_discard.stdout.contains("2 done, 1 refused"), "{partial_discard:?}");
    assert!(partial_discard.expect_failure().contains("applied by hand"));
    assert_eq!(get_delivery_count(&gateway, "dead").await, 1);
    run_command_line(&gateway, "discard --state dead --not-applied --yes").await.expect_success();
    assert_eq!(
        run_json_command(&gateway, "objects o1").await["objects"][0]["balances"][0]["total"],
        0
    );
}

async fn replanned_deltas_keep_timestamps_in_seq_order(backend: StoreBackend) {
    let wallet = build_route("wallet", "shop", "queue") + "balance = 'event.data.amount'";
    let gateway = backend
        .start_gateway(
            &(build_source_settings() + "[destinations.queue]\ntype = 'pull'\n" + &wallet),
        )
        .await;
    for (object, version, amount) in [("o1", 1, 500), ("o1", 2, 700), ("o2", 1, 5)] {
        gateway
            .create_sender("shop")
            .send_expecting_ack(build_order_event(object, version, amount))
            .await;
        tokio::time::sleep(from_millis(2)).await;
    }
    let first = &gateway.list_items("/api/deliveries").await[0]["seq"];
    run_command_line(&gateway, &format!("discard {first} --not-applied")).await.expect_success();
    let deliveries = gateway.list_items("/api/deliveries").await;
    assert_eq!(collect_field(&deliveries, "delta"), ["500", "200", "5", "500"]);
    assert!(collect_field(&deliveries, "created_at").is_sorted(), "{deliveries:?}");
}

async fn quarantined_events_are_rerouted_after_settings_fix(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let store = backend.create_store_setting();
    let settings = |limit: u32| {
        let check = format!("check = 'event.data.amount < {limit}'\n[sources.line]");
        store.clone() + &build_forwarding_settings(&app.url, "").replace("[sources.line]", &check)
    };
    let mut gateway = Gateway::start(&settings(100)).await;
    for (object, amount) in [("o1", 50), ("o2", 500), ("o3", 5000)] {
        gateway
            .create_sender("shop")
            .send_expecting_ack(build_order_event(object, 1, amount))
            .await;
    }
    assert!(
        run_command_line(&gateway, "status")
            .await
            .expect_success()
            .contains("shop has 2 events in quarantine")
    );
    gateway.wait_until_drained().await;
    gateway.write_settings(&settings(1000));
    gateway.restart().await;

    let done = run_json_command(&gateway, "reroute --state quarantined --yes").await;
    assert_eq!((&done["matched"], &done["made"]), (&json!(2), &json!(1)));
    gateway.wait_until_drained().await;
    assert_eq!(app.list_header_values("hookonce-object"), ["o1", "o2"]);
    assert_eq!(
        collect_field(&gateway.list_items("/api/events?state=quarantined").await, "object"),
        ["o3"]
    );
}

async fn stored_events_are_rerouted_through_new_route_once(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let store = backend.create_store_setting();
    let mut gateway = Gateway::start(&(store.clone() + &build_source_settings())).await;
    for (object, version) in [("o1", 1), ("o1", 2), ("o2", 1)] {
        gateway
            .create_sender("shop")
            .send_expecting_ack(build_order_event(object, version, 5))
            .await;
    }
    send_texts(&gateway, 0..1).await;
    gateway.write_settings(&(store + &build_forwarding_settings(&app.url, "concurrency = 1")));
    gateway.restart().await;
    assert!(
        run_command_line(&gateway, "objects o2")
            .await
            .expect_success()
            .contains("shop did not fire: it was added or changed after")
    );

    assert!(
        run_command_line(&gateway, "reroute --route nope --yes")
            .await
            .expect_failure()
            .contains("no route `nope`")
    );
    assert!(
        run_command_line(&gateway, "reroute --route shop --source line --yes")
            .await
            .expect_failure()
            .contains("reads `shop`")
    );
    for expected_count in [2, 0] {
        assert_eq!(
            run_json_command(&gateway, "reroute --route shop --yes").await["made"],
            expected_count
        );
    }
    gateway.wait_until_drained().await;
    assert_eq!(app.list_header_values("hookonce-event-id"), ["o1-v2", "o2-v1"]);
}

async fn erasing_object_keeps_its_keys_and_outstanding_deliveries(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway = backend.start_gateway(&build_forwarding_settings(&app.url, "")).await;
    let shop = gateway.create_sender("shop");
    shop.send_expecting_ack(build_order_event("o1", 1, 777_001)).await;
    shop.send_expecting_ack(build_order_event("o2", 1, 5)).await;
    gateway.wait_until_drained().await;
    run_command_line(&gateway, "pause app").await.expect_success();
    shop.send_expecting_ack(build_order_event("o1", 2, 777_002)).await;

    let misspelt = run_command_line(&gateway, "erase --object o1 --source shpo --yes").await;
    assert!(misspelt.expect_failure().contains("no source `shpo`"));
    assert_eq!(
        run_json_command(&gateway, "erase --object o1 --source line --yes").await["matched"],
        0
    );
    assert_eq!(run_json_command(&gateway, "erase --object o1 --yes").await["done"], 2);
    for (id, is_erased) in [("o1-v1", true), ("o1-v2", true), ("o2-v1", false)] {
        assert_eq!(
            run_json_command(&gateway, &format!("events {id}")).await["body"].is_null(),
            is_erased
        );
    }
    shop.send_expecting_ack(build_order_event("o1", 1, 777_001)).await;
    run_command_line(&gateway, "resume app").await.expect_success();
    gateway.wait_until_drained().await;
    assert_eq!(
        (app.get_request_count(), &app.list_requests()[2].parse_json()["data"]["amount"]),
        (3, &json!(777_002))
    );
    let id = &app.list_header_values("webhook-id")[2];
    assert!(
        run_command_line(&gateway, &format!("replay {id}"))
            .await
            .expect_failure()
            .contains("erased")
    );

    run_command_line(&gateway, "backup all.db").await.expect_success();
    let backup_text =
        String::from_utf8_lossy(&std::fs::read(gateway.resolve_path("all.db")).unwrap())
            .into_owned();
    assert!(backup_text.contains(r#""amount":5"#) && !backup_text.contains(r#""amount":777"#));
}

async fn erasing_contact_erases_only_its_events(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let body = "body = 'contact(string(event.data.amount))'\n";
    let gateway = backend
        .start_gateway(
            &(build_source_settings()
                + &build_http_destination("app", &app.url)
                + &build_route("who", "shop", "app")
                + body),
        )
        .await;
    let build_contact_request =
        |method, key| gateway.build_admin_request(method, &format!("/api/contacts/{key}"));
    for key in ["41", "42"] {
        build_contact_request(reqwest::Method::PUT, key)
            .json(&json!({"phone": key}))
            .send()
            .await
            .unwrap();
    }
    gateway.create_sender("shop").send_expecting_ack(build_order_event("42", 1, 41)).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o2", 1, 42)).await;
    let user = "U4af4980629b1a2c3d4e5f60718293a4b";
    let texts =
        [build_line_text_event("e1", user), build_line_text_event("e2", &format!("{user}0"))];
    gateway.create_sender("line").send_expecting_ack(build_line_batch(&texts)).await;
    gateway.wait_until_drained().await;

    assert_eq!(run_json_command(&gateway, "erase --contact 42 --preview").await["matched"], 1);
    assert_eq!(
        build_contact_request(reqwest::Method::GET, "42").send().await.unwrap().status(),
        200
    );
    for key in ["42", user] {
        run_command_line(&gateway, &format!("erase --contact {key} --yes")).await.expect_success();
    }
    assert_eq!(
        collect_field(&gateway.list_items("/api/events").await, "erased"),
        ["false", "true", "true", "false"]
    );
    assert_eq!(
        build_contact_request(reqwest::Method::GET, "42").send().await.unwrap().status(),
        404
    );
    let delivery_seq = &gateway.list_items("/api/deliveries").await[1]["seq"];
    assert_eq!(
        gateway.get_json(&format!("/api/deliveries/{delivery_seq}")).await["body"],
        Value::Null
    );
    assert!(!run_command_line(&gateway, "audit").await.expect_success().contains(user));
}
