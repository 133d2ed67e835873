//! Settings changes on a store with history.

use hookonce_core::sql_template::Dialect;
use hookonce_sandbox::meta::MetaMock;
use serde_json::json;

use super::*;

on_both_stores!(
    changed_database_pauses_destination_until_resumed,
    renamed_destination_stays_paused_and_leaves_no_stale_gauge,
    dry_run_deliveries_can_be_replayed,
);

async fn changed_database_pauses_destination_until_resumed(backend: StoreBackend) {
    let trial = WalletDatabase::new(Dialect::Sqlite);
    let real = WalletDatabase::new(Dialect::Sqlite);
    let common = backend.create_store_setting() + &build_source_settings();
    let mut gateway = Gateway::start(&(common.clone() + &trial.build_settings(""))).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("w1-a", 1, 500)).await;
    gateway.wait_until_drained().await;
    gateway.restart().await;
    assert_eq!(gateway.list_items("/api/destinations").await[0]["state"], "running");

    gateway.write_settings(&(common + &real.build_settings("")));
    gateway.restart().await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("w1-a", 2, 100)).await;
    assert_eq!(gateway.list_items("/api/destinations").await[0]["state"], "paused");
    assert!(
        run_command_line(&gateway, "status")
            .await
            .expect_success()
            .contains("names another database")
    );
    assert_eq!(real.query_total(), 0);

    run_command_line(&gateway, "replay --destination books --old-versions --yes")
        .await
        .expect_success();
    run_command_line(&gateway, "resume books").await.expect_success();
    gateway.wait_until_drained().await;
    assert_eq!((trial.query_total(), real.query_total()), (500, 100));
    gateway.restart().await;
    assert_eq!(gateway.list_items("/api/destinations").await[0]["state"], "running");
}

#[tokio::test]
async fn database_change_is_detected_despite_rename_and_not_for_moved_directory() {
    let settings = |directory: &str, name: &str, file: &str| {
        let books =
            format!("[destinations.{name}]\ntype = 'sql'\nurl = 'sqlite://{directory}/{file}'\n");
        let route = build_route("all", "shop", name) + "body = '{}'\nsql = 'SELECT 1'";
        format!("store = '{directory}/store'\n{}{books}{route}", build_source_settings())
    };
    let mut gateway = Gateway::new_stopped(&settings("a", "trial", "trial.db"));
    std::fs::create_dir(gateway.resolve_path("a")).unwrap();
    for file in ["a/trial.db", "a/real.db"] {
        std::fs::write(gateway.resolve_path(file), "").unwrap();
    }
    gateway.restart().await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 500)).await;
    gateway.wait_until_drained().await;
    gateway.stop_process().await;
    std::fs::rename(gateway.resolve_path("a"), gateway.resolve_path("b")).unwrap();
    for (name, file, state) in [("trial", "trial.db", "running"), ("books", "real.db", "paused")] {
        gateway.write_settings(&settings("b", name, file));
        gateway.restart().await;
        assert_eq!(gateway.list_items("/api/destinations").await[0]["state"], state);
    }
}

async fn renamed_destination_stays_paused_and_leaves_no_stale_gauge(backend: StoreBackend) {
    let common = backend.create_store_setting() + &build_source_settings();
    let mut gateway = Gateway::start(&format!("{common}[destinations.old]\ntype = 'pull'")).await;
    run_command_line(&gateway, "pause old").await.expect_success();
    let get_paused_gauge =
        async |gateway: &Gateway, name| gateway.get_metric("destination_paused", name).await;
    assert_eq!(get_paused_gauge(&gateway, "old").await, 1);
    gateway.write_settings(&format!(
        "{common}[destinations.new]\ntype = 'pull'\nrenamed_from = 'old'"
    ));
    gateway.send_signal("HUP");
    wait_until("it has reloaded", async || gateway.read_log().contains("reloaded")).await;
    assert_eq!(
        (get_paused_gauge(&gateway, "old").await, get_paused_gauge(&gateway, "new").await),
        (0, 1)
    );

    run_command_line(&gateway, "resume new").await.expect_success();
    gateway.restart().await;
    assert_eq!(get_paused_gauge(&gateway, "new").await, 0);
}

#[tokio::test]
async fn renamed_source_still_reports_quarantined_events() {
    let mut gateway = Gateway::start(&build_source_settings()).await;
    gateway.create_sender("shop").send_expecting_ack("{}").await;
    let renamed = "[sources.store]\nrenamed_from = 'shop'";
    gateway.write_settings(&build_source_settings().replace("[sources.shop]", renamed));
    gateway.restart().await;
    assert!(
        run_command_line(&gateway, "status")
            .await
            .expect_success()
            .contains("store has 1 event in quarantine")
    );
}

/// Settings that send a Purchase for each object of `shop` to the mock server `meta`.
fn build_purchase_settings(meta: &MetaMock, keys: &str) -> String {
    format!(
        r#"{}[destinations.ads]
        type = "meta"
        dataset_id = "1"
        api_url = "{}"
        {keys}
        {}once = 'hook.object'
        body = '''{{"event_name": "Purchase", "action_source": "chat", "user_data": {{"phone": "+66812345678"}},
                   "custom_data": {{"currency": "THB", "value": event.data.amount}}}}'''"#,
        build_source_settings(),
        meta.url(),
        build_route("purchase", "shop", "ads"),
    )
}

async fn start_meta_with_token(token: &str) -> MetaMock {
    let options =
        hookonce_sandbox::meta::MetaOptions { token: Some(token.into()), ..Default::default() };
    MetaMock::start_server(([127, 0, 0, 1], 0).into(), options).await.unwrap()
}

async fn dry_run_deliveries_can_be_replayed(backend: StoreBackend) {
    let meta = start_meta_with_token("right").await;
    let store = backend.create_store_setting();
    let settings = |is_dry_run| {
        store.clone()
            + &build_purchase_settings(
                &meta,
                &format!("access_token = 'right'\ndry_run = {is_dry_run}"),
            )
    };
    let mut gateway = Gateway::start(&settings(true)).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 590)).await;
    gateway.wait_until_drained().await;
    let status = run_command_line(&gateway, "status --check").await;
    assert!(status.code == 3 && status.stdout.contains("nothing reaches Meta"), "{status:?}");
    let get_effect_state = async |gateway: &Gateway| {
        gateway.list_items("/api/routes/purchase/effects").await[0]["state"].clone()
    };
    assert_eq!(get_effect_state(&gateway).await, "discarded");

    gateway.write_settings(&settings(false));
    gateway.restart().await;
    let count_purchases = async |options: &str| {
        let replay =
            run_command_line(&gateway, &format!("replay --destination ads --yes{options}")).await;
        gateway.wait_until_drained().await;
        (replay.code, meta.get_counters().counted["Purchase"])
    };
    assert_eq!(count_purchases("").await, (0, 1));
    assert_eq!(get_effect_state(&gateway).await, json!("delivered"));
    assert_eq!(count_purchases("").await, (1, 1), "Meta would count the second copy");
    assert_eq!(count_purchases(" --new-effect").await, (0, 2));
}

#[tokio::test]
async fn destination_with_expired_meta_token_is_shown_as_held() {
    let meta = start_meta_with_token("right").await;
    let gateway = Gateway::start(&build_purchase_settings(&meta, "access_token = 'expired'")).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 590)).await;
    wait_until("it is held", async || {
        gateway.list_items("/api/destinations").await[0]["state"] == "held"
    })
    .await;
}
