//! `import`.

use hookonce_core::sql_template::Dialect;

use crate::support::*;

on_both_stores!(imported_balances_are_not_credited_again);

async fn run_import(
    gateway: &Gateway,
    route: &str,
    csv: impl AsRef<[u8]>,
    flags: &[&str],
) -> CommandOutput {
    std::fs::write(gateway.resolve_path("old.csv"), csv).unwrap();
    gateway.run_command(&[&["import", "old.csv", "--route", route], flags].concat()).await
}

async fn imported_balances_are_not_credited_again(backend: StoreBackend) {
    let wallet_database = WalletDatabase::new(Dialect::Sqlite);
    let mut gateway = Gateway::new_stopped(
        &(backend.create_store_setting()
            + &build_source_settings()
            + &wallet_database.build_settings("")),
    );
    let csv = "\u{feff}Deposits\r\n\r\nKey;Baht;Version\r\nw1-a;฿1.200,50;3\r\nw2-b;5,00;3\r\nw3-c;9,00;3\r\n";
    assert!(
        run_import(&gateway, "wallet", csv, &["--amount", "baht"])
            .await
            .expect_success()
            .contains("3 of them")
    );
    assert!(
        run_import(&gateway, "wallet", csv, &["--amount", "baht"])
            .await
            .expect_success()
            .contains("0 of them")
    );

    gateway.restart().await;
    let resent = build_order_event("w1-a", 3, 120_050);
    let late = build_order_event("w2-b", 1, 0);
    let reversed = build_order_event("w3-c", 4, 0);
    for event in [resent, late, reversed, build_order_event("w4-new", 1, 70)] {
        gateway.create_sender("shop").send_expecting_ack(event).await;
    }
    gateway.wait_until_drained().await;
    assert_eq!(wallet_database.query_balances(), [("w3".into(), -900), ("w4".into(), 70)].into());

    gateway.stop_process().await;
    let conflicting_import =
        run_import(&gateway, "wallet", "key,balance,version\nw5-e,1,1\nw4-new,80,1\n", &[]).await;
    assert!(conflicting_import.expect_failure().contains("issued 70 for `w4-new`"));
    gateway.restart().await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("w5-e", 1, 1)).await;
    gateway.wait_until_drained().await;
    assert_eq!(wallet_database.query_balances()["w5"], 1);
}

#[tokio::test]
async fn import_allows_once_route_on_source_with_history() {
    let app = MockReceiver::start_server().await;
    let mut gateway = Gateway::start(&build_source_settings()).await;
    let shop = gateway.create_sender("shop");
    shop.send_expecting_ack(build_order_event("1042", 1, 1)).await;
    gateway.stop_process().await;
    let once = build_http_destination("app", &app.url)
        + &build_route("order", "shop", "app")
        + "once = 'event.data.id'";
    gateway.write_settings(&(build_source_settings() + &once));
    assert!(
        gateway
            .run_command(&["serve"])
            .await
            .expect_failure()
            .contains("hookonce import --route order")
    );

    run_import(&gateway, "order", "Order No\n1042\n1043\n1042\n", &["--key", "order no"])
        .await
        .expect_success();
    gateway.restart().await;
    for object in ["1042", "1043", "1044"] {
        shop.send_expecting_ack(build_order_event(object, 2, 1)).await;
    }
    gateway.wait_until_drained().await;
    assert_eq!(app.list_header_values("hookonce-object"), ["1044"]);
}

#[tokio::test]
async fn ambiguous_file_is_rejected_with_cause() {
    let gateway = Gateway::new_stopped(
        &(build_source_settings() + &WalletDatabase::new(Dialect::Sqlite).build_settings("")),
    );
    for (csv, cause) in [
        ("key,balance\na,100\n", "--no-late-events"),
        ("key,balance,version\na,500.00,1\n", "--amount"),
        ("key,balance,version\na,1,1\na,2,2\n", "lines 2 and 3"),
        ("key,balance,version\na,1,settled\n", "line 2: the version `settled`"),
        ("id,balance,version\na,1,1\n", "--key"),
    ] {
        let error = run_import(&gateway, "wallet", csv, &[]).await.expect_failure();
        assert!(error.contains(cause), "{csv}: {error}");
    }
    assert!(!gateway.resolve_path("hookonce-data").exists());
}

#[tokio::test]
async fn row_older_than_stored_reversal_is_rejected_with_working_remedy() {
    let wallet_database = WalletDatabase::new(Dialect::Sqlite);
    let mut gateway =
        Gateway::start(&(build_source_settings() + &wallet_database.build_settings(""))).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("w1-a", 3, 0)).await;
    let event = gateway.list_items("/api/events").await[0]["seq"].to_string();
    gateway.stop_process().await;
    let flags = ["--amount", "dinar", "--minor-digits", "3"];
    let rejection = run_import(&gateway, "wallet", "key,dinar,version\nw1-a,0.5,2\n", &flags)
        .await
        .expect_failure();
    assert!(rejection.contains(&format!("hookonce reroute {event}")), "{rejection}");

    run_import(&gateway, "wallet", "key,dinar,version\nw1-a,0.5,3\n", &flags)
        .await
        .expect_success();
    gateway.restart().await;
    gateway.run_command(&["reroute", &event]).await.expect_success();
    gateway.wait_until_drained().await;
    assert_eq!(wallet_database.query_total(), -500);
}
