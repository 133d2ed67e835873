//! `store copy`.

use hookonce_core::sql_template::Dialect;
use hookonce_testkit::servers::Postgres;

use crate::support::*;

#[tokio::test]
async fn copied_store_keeps_keys_versions_balances_and_pending_deliveries() {
    let wallet_database = WalletDatabase::new(Dialect::Sqlite);
    let server = Postgres::get_shared();
    let settings = build_source_settings() + &wallet_database.build_settings("");
    let url = server.get_url(&server.create_database());
    let mut gateway = Gateway::start(&settings).await;
    let shop = gateway.create_sender("shop");
    let line = gateway.create_sender("line");
    shop.send_expecting_ack(build_order_event("w1-a", 5, 100)).await;
    let line_events: Vec<_> =
        (0..2500).map(|index| build_line_text_event(&format!(r"{index}\u0000"), "ไทย")).collect();
    line.send_expecting_ack(build_line_batch(&line_events)).await;
    gateway.wait_until_drained().await;
    gateway.run_command(&["pause", "books"]).await.expect_success();
    shop.send_expecting_ack(build_order_event("w2-b", 1, 40)).await;
    shop.send_expecting_ack(build_order_event("w2-b", 2, 45)).await;

    let copy = ["store", "copy", "--to", &url];
    assert!(gateway.run_command(&copy).await.expect_failure().contains("in use"));
    gateway.kill_process();
    assert!(gateway.run_command(&copy).await.expect_success().contains("2503"));
    assert!(gateway.run_command(&copy).await.expect_failure().contains("not empty"));

    gateway.write_settings(&format!("store = '{url}'\n{settings}"));
    gateway.restart().await;
    line.send_expecting_ack(build_line_batch(&line_events)).await;
    for event in [
        build_order_event("w1-a", 5, 100),
        build_order_event("w1-a", 4, 999),
        build_order_event("w1-a", 6, 130),
    ] {
        shop.send_expecting_ack(event).await;
    }
    assert_eq!(gateway.get_metric("events_total", "duplicate").await, 2501);
    assert_eq!(gateway.get_metric("events_total", "stale").await, 1);
    assert_eq!(wallet_database.query_total(), 100);
    gateway.run_command(&["resume", "books"]).await.expect_success();
    gateway.wait_until_drained().await;
    assert_eq!(wallet_database.query_balances(), [("w1".into(), 130), ("w2".into(), 45)].into());
}
