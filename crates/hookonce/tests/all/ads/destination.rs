//! How the `meta` destination handles each of Meta's responses.

use hookonce_sandbox::meta::{InvalidBatchMode, MetaFault};
use serde_json::{Value, json};

use super::*;

const HOUR_MS: i64 = 3_600_000;

fn collect_states(deliveries: &[Value]) -> Vec<&str> {
    deliveries.iter().map(|delivery| delivery["state"].as_str().unwrap()).collect()
}

/// Sends `reports` while the destination is paused, so that they form one batch, and then drains it.
async fn send_report_batch(shop: &AdsFixture, reports: impl IntoIterator<Item = Value>) {
    shop.gateway.post_json("/api/destinations/ads/pause", json!({})).await;
    for (order, overrides) in reports.into_iter().enumerate() {
        shop.report_sale(order, overrides).await;
    }
    shop.gateway.post_json("/api/destinations/ads/resume", json!({})).await;
    shop.gateway.wait_until_drained().await;
}

#[tokio::test]
async fn dry_run_shows_event_and_sends_nothing() {
    let shop = AdsFixture::start(StoreBackend::Embedded, "dry_run = true").await;
    shop.gateway
        .run_command(&["send", "shop", "--file", "sale.json", "--copies", "3"])
        .await
        .expect_success();
    let seq = shop.wait_for_reason("dry run").await["seq"].to_string();
    assert!(
        shop.gateway.run_command(&["deliveries", &seq]).await.expect_success().contains(PHONE_HASH)
    );
    let tap =
        shop.gateway.run_command(&["send", "line", "--event", "tap.txt"]).await.expect_success();
    assert!(tap.contains("waiting for its contact"), "{tap}");
    assert_eq!((shop.meta.get_counters().requests, shop.list_deliveries().await.len()), (0, 2));
}

#[tokio::test]
async fn invalid_event_is_excluded_from_its_batch() {
    let shop = AdsFixture::start(StoreBackend::Embedded, "").await;
    let week_ago = jiff::Timestamp::now().as_second() - 7 * 86_400;
    let reports = [json!({}), json!({"timestamp": week_ago}), json!({"amount": "-1"}), json!({})];
    send_report_batch(&shop, reports).await;
    let deliveries = shop.list_deliveries().await;
    assert_eq!(collect_states(&deliveries), ["delivered", "dead", "dead", "delivered"]);
    assert!(deliveries[1]["reason"].as_str().unwrap().contains("7 days"));
    assert!(deliveries[2]["reason"].as_str().unwrap().contains("custom_data.value"));
    assert_eq!((shop.meta.get_counters().requests, shop.count_meta_events("Purchase")), (1, 2));
}

#[tokio::test]
async fn rejected_batch_is_retried_as_single_events() {
    for (bad_batch, copies) in
        [(InvalidBatchMode::KeepNothing, 7), (InvalidBatchMode::KeepValid, 14)]
    {
        let shop = AdsFixture::start(StoreBackend::Embedded, "retry = []").await;
        shop.meta.update_options(|meta| meta.bad_batch = bad_batch);
        shop.meta.inject_faults([MetaFault::RefuseLast]);
        send_report_batch(&shop, vec![json!({}); 8]).await;
        let deliveries = shop.list_deliveries().await;
        assert_eq!(collect_states(&deliveries), [&["delivered"; 7][..], &["dead"]].concat());
        assert!(deliveries.iter().all(|delivery| delivery["unknown_outcomes"] == 1));
        assert_eq!(
            (shop.meta.get_counters().requests, shop.count_meta_events("Purchase")),
            (9, copies)
        );
    }
}

#[tokio::test]
async fn throttling_consumes_no_retry_and_transient_error_is_retried() {
    let shop = AdsFixture::start(StoreBackend::Embedded, "retry = ['10ms']").await;
    let throttles = [MetaFault::Throttle, MetaFault::TooManyRequests, MetaFault::Throttle];
    shop.meta.inject_faults(throttles.into_iter().chain([MetaFault::StoreThenFail]));
    send_report_batch(&shop, [json!({})]).await;
    let delivery = &shop.list_deliveries().await[0];
    assert_eq!((&delivery["state"], &delivery["attempts"]), (&json!("delivered"), &json!(5)));
    assert_eq!(delivery["unknown_outcomes"], 1);
    assert_eq!(shop.gateway.get_metric("unknown_outcome_resends_total", "ads").await, 1);
}

#[tokio::test]
async fn throttle_delay_from_meta_holds_entire_queue() {
    let shop = AdsFixture::start(StoreBackend::Embedded, "retry = ['10ms']").await;
    shop.meta.inject_faults([MetaFault::ThrottleForAMinute]);
    shop.report_sale(1, json!({})).await;
    shop.wait_for_reason("throttling").await;
    shop.report_sale(2, json!({})).await;
    tokio::time::sleep(from_millis(300)).await;
    assert!(shop.gateway.read_log().contains("held for 60s"));
    assert_eq!(shop.meta.get_counters().requests, 1);
}

#[tokio::test]
async fn wrong_dataset_holds_queue_is_reported_and_recovers_automatically() {
    let shop = AdsFixture::start(StoreBackend::Embedded, "retry = ['10ms']").await;
    shop.meta.update_options(|meta| meta.dataset_id = Some("999".into()));
    shop.report_sale(1, json!({})).await;
    wait_until("it has tried past its retries", async || shop.meta.get_counters().unauthorised > 3)
        .await;
    assert_eq!(shop.wait_for_reason("check `dataset_id`").await["state"], "pending");
    assert!(
        shop.gateway.run_command(&["status"]).await.stdout.contains("ads is held: the dataset")
    );
    assert_eq!(shop.gateway.get_metric("destination_held", "ads").await, 1);
    shop.meta.update_options(|meta| meta.dataset_id = None);
    shop.gateway.wait_until_drained().await;
    assert_eq!(shop.count_meta_events("Purchase"), 1);
    assert_eq!(shop.gateway.get_metric("destination_held", "ads").await, 0);
}

#[tokio::test]
async fn token_in_meta_error_is_redacted() {
    let error =
        json!({"error": {"code": 190, "message": format!("Malformed access token {META_TOKEN}")}});
    let graph = MockReceiver::with_handler(move |_, _| std::future::ready(error.to_string())).await;
    let mut shop = AdsFixture::new_stopped(StoreBackend::Embedded, "").await;
    shop.gateway.edit_settings(|settings| settings.replace(shop.meta.url(), &graph.url));
    shop.gateway.restart().await;
    shop.report_sale(1, json!({})).await;
    shop.wait_for_reason("Malformed access token <token>").await;
    assert!(!shop.gateway.read_log().contains(META_TOKEN));
    assert_eq!(graph.list_requests()[0].path, "/v26.0/1234567890/events");
}

#[tokio::test]
async fn unknown_outcome_after_last_retry_is_in_doubt() {
    let shop = AdsFixture::start(StoreBackend::Embedded, "retry = []").await;
    shop.meta.inject_faults([MetaFault::StoreThenReset]);
    send_report_batch(&shop, [json!({})]).await;
    assert_eq!(collect_states(&shop.list_deliveries().await), ["in_doubt"]);
}

#[tokio::test]
async fn unknown_outcome_requires_manual_retry_after_48_hours() {
    for (fault, hours, resent) in [
        (MetaFault::StoreThenFail, 47, true),
        (MetaFault::StoreThenFail, 49, false),
        (MetaFault::ThrottleForAMinute, 49, true),
    ] {
        let mut shop = AdsFixture::start(StoreBackend::Embedded, "retry = ['1h']").await;
        shop.meta.inject_faults([fault]);
        shop.report_sale(1, json!({})).await;
        let seq = shop.wait_for_reason("Meta").await["seq"].to_string();
        shop.gateway.stop_process().await;
        let backdate_sql =
            "UPDATE owed SET first_claimed_ms = first_claimed_ms - ?1, due_ms = changed_ms";
        assert_eq!(
            shop.gateway.open_database().execute(backdate_sql, [hours * HOUR_MS]).unwrap(),
            1
        );
        shop.gateway.restart().await;
        shop.gateway.wait_until_drained().await;
        if !resent {
            assert_eq!(shop.wait_for_reason("48 hours").await["state"], "in_doubt");
            assert_eq!(shop.meta.get_counters().requests, 1);
            shop.gateway.run_command(&["retry", &seq]).await.expect_success();
            shop.gateway.wait_until_drained().await;
        }
        assert_eq!(collect_states(&shop.list_deliveries().await), ["delivered"]);
        assert_eq!(shop.meta.get_counters().requests, 2);
    }
}

#[tokio::test]
async fn crash_counts_unknown_outcome_only_for_in_flight_delivery() {
    let mut shop =
        AdsFixture::start(StoreBackend::Embedded, "concurrency = 1\ntimeout = '2m'").await;
    shop.meta.inject_faults([MetaFault::StoreThenHang]);
    shop.report_sale(0, json!({})).await;
    wait_until("the first sale is at Meta", async || shop.count_meta_events("Purchase") == 1).await;
    for order in 1..4 {
        shop.report_sale(order, json!({})).await;
    }
    shop.gateway.restart().await;
    shop.gateway.wait_until_drained().await;
    let deliveries = shop.list_deliveries().await;
    let unknown_outcomes: Vec<_> =
        deliveries.iter().map(|delivery| &delivery["unknown_outcomes"]).collect();
    assert_eq!(
        (unknown_outcomes, shop.count_meta_events("Purchase")),
        ([1, 0, 0, 0].map(Value::from).iter().collect(), 5)
    );
}

#[tokio::test]
async fn messaging_event_with_unknown_outcome_requires_manual_retry() {
    let mut shop =
        AdsFixture::new_stopped(StoreBackend::Embedded, "retry = ['10ms', '10ms']").await;
    let messaging = r#""business_messaging", "messaging_channel": "whatsapp""#;
    let ids = r#"{"ctwa_clid": "c", "whatsapp_business_account_id": "42", "phone""#;
    shop.gateway.edit_settings(|settings| {
        settings.replace(r#""chat""#, messaging).replace(r#"{"phone""#, ids)
    });
    shop.gateway.restart().await;
    shop.meta.inject_faults([MetaFault::StoreThenFail]);
    send_report_batch(&shop, [json!({})]).await;
    let delivery = shop.wait_for_reason("counts every copy").await;
    assert_eq!((&delivery["state"], shop.meta.get_counters().requests), (&json!("in_doubt"), 1));

    shop.gateway.run_command(&["retry", &delivery["seq"].to_string()]).await.expect_success();
    shop.gateway.wait_until_drained().await;
    assert_eq!(collect_states(&shop.list_deliveries().await), ["delivered"]);
    assert_eq!(shop.list_meta_events()[0]["user_data"]["whatsapp_business_account_id"], "42");
}

#[tokio::test]
async fn connect_timeout_is_not_an_unknown_outcome() {
    // A listener whose accept queue is full does not respond to further connection attempts.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(get_ephemeral_address()).unwrap();
    let listener = socket.listen(1).unwrap();
    let address = listener.local_addr().unwrap();
    let connect = |_| std::net::TcpStream::connect_timeout(&address, from_millis(500)).ok();
    let _queued_connections: Vec<_> = (0..16).map_while(connect).collect();

    let mut shop =
        AdsFixture::new_stopped(StoreBackend::Embedded, "retry = []\ntimeout = '30s'").await;
    shop.gateway
        .edit_settings(|settings| settings.replace(shop.meta.url(), &format!("http://{address}")));
    shop.gateway.restart().await;
    send_report_batch(&shop, [json!({})]).await;
    let delivery = &shop.list_deliveries().await[0];
    assert_eq!((&delivery["state"], &delivery["unknown_outcomes"]), (&json!("dead"), &json!(0)));
}

#[tokio::test]
async fn sale_that_a_restore_lost_is_resent_only_within_the_deduplication_window() {
    let build_report = |age_hours: i64| json!({"timestamp": jiff::Timestamp::now().as_second() - age_hours * HOUR_MS / 1000});
    for (backup_age_hours, undated_state) in [(1, "delivered"), (72, "in_doubt")] {
        let mut shop = AdsFixture::start(StoreBackend::Embedded, "").await;
        shop.gateway.run_command(&["backup", "night.db"]).await.expect_success();
        let reports = [build_report(60), build_report(1), json!({})];
        send_report_batch(&shop, reports.clone()).await;
        shop.gateway.kill_process();
        fs::remove_dir_all(shop.gateway.resolve_path("hookonce-data")).unwrap();
        let backup = rusqlite::Connection::open(shop.gateway.resolve_path("night.db")).unwrap();
        let backdate = "UPDATE head SET clock_ms = clock_ms - ?1";
        backup.execute(backdate, [backup_age_hours * HOUR_MS]).unwrap();
        backup.close().unwrap();
        shop.gateway.run_command(&["restore", "night.db"]).await.expect_success();
        shop.gateway.restart().await;

        send_report_batch(&shop, reports).await;
        shop.report_sale("new", json!({})).await;
        shop.gateway.wait_until_drained().await;
        let deliveries = shop.list_deliveries().await;
        assert_eq!(
            collect_states(&deliveries),
            ["in_doubt", "delivered", undated_state, "delivered"]
        );
        let unknown_counts: Vec<_> =
            deliveries.iter().map(|delivery| &delivery["unknown_outcomes"]).collect();
        assert_eq!(unknown_counts, [1, 1, 1, 0]);

        shop.gateway
            .run_command(&["retry", &deliveries[0]["seq"].to_string()])
            .await
            .expect_success();
        shop.gateway.wait_until_drained().await;
        assert_eq!(shop.list_deliveries().await[0]["state"], "delivered");
    }
}
