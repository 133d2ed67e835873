//! Credits reach the user's database exactly once.

use hookonce_core::sql_template::Dialect;
use hookonce_testkit::servers::TestDatabase;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn credits_survive_kills_on_postgres() {
    credits_survive_kills(Dialect::Postgres).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn credits_survive_kills_on_mariadb() {
    credits_survive_kills(Dialect::MySql).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn credits_survive_kills_on_sqlite() {
    credits_survive_kills(Dialect::Sqlite).await;
}

async fn credits_survive_kills(dialect: Dialect) {
    let credits = get_env_count("CREDITS", 1000);
    let kills = get_env_count("KILLS", 10);
    let mut wallet_database =
        WalletDatabase::with_database(TestDatabase::with_dedicated_server(dialect));
    let retry = build_retry_setting("300ms");
    let mut gateway =
        Gateway::start(&(build_source_settings() + &wallet_database.build_settings(&retry))).await;
    let load = LoadGenerator::start(vec![gateway.create_sender("shop")], 0);
    for kill in 1..=kills {
        load.wait_for_orders(credits * kill / kills).await;
        if kill % 10 == 5 {
            wallet_database.database.crash_and_restart();
        }
        gateway.restart().await;
    }
    let order_count = load.finish_orders().await;
    gateway.wait_until_drained().await;

    assert_eq!(
        wallet_database.query_balances(),
        WalletDatabase::calculate_expected_balances(0..order_count)
    );
    let duplicate_count = wallet_database
        .database
        .execute_sql("SELECT count(*) FROM hookonce_receipts WHERE repeats > 0");
    println!(
        "{dialect:?}: {order_count} orders, {kills} kills; receipts stopped {duplicate_count} second credits"
    );
}

#[tokio::test]
async fn rolled_back_store_directory_credits_nothing_twice() {
    let wallet_database = WalletDatabase::new(Dialect::Postgres);
    let mut gateway =
        Gateway::start(&(build_source_settings() + &wallet_database.build_settings(""))).await;
    let shop = gateway.create_sender("shop");
    let store_directory = gateway.resolve_path("hookonce-data");
    let backup_directory = gateway.resolve_path("saved");
    shop.send_expecting_ack(build_order_event("w1-a", 1, 100)).await;
    gateway.stop_process().await;
    copy_directory(&store_directory, &backup_directory);
    let later_events = [
        build_order_event("w1-a", 2, 300),
        build_order_event("w2-b", 1, 50),
        build_order_event("w3-c", 1, 70),
    ];
    gateway.restart().await;
    for event in later_events.iter().cloned().chain([build_order_event("w3-c", 2, 0)]) {
        shop.send_expecting_ack(event).await;
    }
    gateway.wait_until_drained().await;
    assert_eq!(wallet_database.query_total(), 350);

    gateway.stop_process().await;
    copy_directory(&backup_directory, &store_directory);
    gateway.restart().await;
    for event in &later_events[..2] {
        shop.send_expecting_ack(event.clone()).await;
    }
    // The sender skips a version, so the first delta differs from the one before the rollback.
    shop.send_expecting_ack(build_order_event("w3-c", 3, 90)).await;
    gateway.wait_until_drained().await;

    assert_eq!(
        wallet_database.query_balances(),
        [("w1".into(), 300), ("w2".into(), 50), ("w3".into(), 90)].into()
    );
    gateway.run_command(&["status", "--check"]).await.expect_success();
}

#[tokio::test]
async fn credit_for_missing_wallet_is_dead_lettered_and_blocks_no_other() {
    let wallet_database = WalletDatabase::new(Dialect::MySql);
    let gateway = Gateway::start(
        &(build_source_settings() + &wallet_database.build_settings("retry = ['10ms']")),
    )
    .await;
    let shop = gateway.create_sender("shop");
    shop.send_expecting_ack(build_order_event("nobody-1", 1, 500)).await;
    shop.send_expecting_ack(build_order_event("w1-1", 1, 20)).await;
    gateway.wait_until_drained().await;
    assert_eq!(wallet_database.query_total(), 20);

    let dead = &gateway.list_items("/api/deliveries?state=dead").await[0];
    assert!(dead["reason"].as_str().unwrap().contains("row"), "{dead}");
    wallet_database.database.execute_sql("INSERT INTO wallets VALUES ('nobody', 0)");
    gateway.run_command(&["retry", dead["id"].as_str().unwrap()]).await.expect_success();
    gateway.wait_until_drained().await;
    assert_eq!(wallet_database.query_total(), 520);
}

#[tokio::test]
async fn doctor_prepares_each_statement_and_runs_none() {
    for dialect in [Dialect::Postgres, Dialect::MySql, Dialect::Sqlite] {
        let wallet_database = WalletDatabase::new(dialect);
        let settings = build_source_settings() + &wallet_database.build_settings("");
        let gateway = Gateway::new_stopped(&settings);
        assert!(
            gateway
                .run_command(&["doctor"])
                .await
                .expect_success()
                .contains("route wallet, statement 1")
        );

        gateway.write_settings(&settings.replace("UPDATE wallets", "UPDATE walets"));
        let run = gateway.run_command(&["doctor"]).await;
        assert!(run.code == 1 && run.stdout.contains("walets"), "{run:?}");
        assert_eq!(wallet_database.query_total(), 0);
    }
}

#[tokio::test]
async fn sql_parameter_missing_from_body_fails_check() {
    let settings =
        build_source_settings() + &WalletDatabase::new(Dialect::Sqlite).build_settings("");
    let gateway = Gateway::new_stopped(&settings.replace(":delta", ":amount"));
    assert!(
        gateway.run_command(&["check"]).await.expect_failure().contains("nothing fills `:amount`")
    );
}

#[tokio::test]
async fn printed_receipts_ddl_creates_usable_table() {
    let wallet_database = WalletDatabase::new(Dialect::MySql);
    let mut gateway =
        Gateway::new_stopped(&(build_source_settings() + &wallet_database.build_settings("")));
    wallet_database
        .database
        .execute_sql(&gateway.run_command(&["receipts", "mysql"]).await.expect_success());
    assert_eq!(wallet_database.database.execute_sql("SELECT count(*) FROM hookonce_receipts"), "0");
    gateway.restart().await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("w1-1", 1, 20)).await;
    gateway.wait_until_drained().await;
    assert_eq!(
        wallet_database
            .database
            .execute_sql("SELECT total FROM hookonce_receipts WHERE id LIKE 'dlv%'"),
        "20"
    );
}
