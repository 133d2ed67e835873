//! A PostgreSQL store whose server crashes, fails over or drops its connections.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use hookonce_testkit::proxy::{LostMessage, start_proxy};
use hookonce_testkit::servers::{Postgres, ServerOptions};

use super::harness::FaultHarness;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn crashes_lose_nothing_when_server_disables_synchronous_commit() {
    let settings = &["synchronous_commit=off", "wal_writer_delay=10s"];
    let mut server =
        Postgres::start_with_options(ServerOptions { settings, ..ServerOptions::default() });
    let harness = FaultHarness::start(&format!("store = '{}'", server.get_url("postgres"))).await;
    let crashes = get_env_count("OUTAGES", 3);
    for _ in 0..crashes {
        harness.load.wait_for_more_orders(100).await;
        server.restart_server();
    }
    harness.collect_report().await.assert_exactly_once("PostgreSQL crash and restart", crashes);
}

/// The `store` setting that lists both `primary` and `standby`.
fn build_failover_store_setting(primary: &Postgres, standby: &Postgres) -> String {
    let url = primary.get_url("postgres");
    let (server, database) = url.rsplit_once('/').unwrap();
    format!("store = '{server},127.0.0.1:{}/{database}'\n", standby.port())
}

#[tokio::test(flavor = "multi_thread")]
async fn failover_to_synchronous_standby_loses_nothing() {
    let mut primary = Postgres::start_server();
    let standby = primary.start_synchronous_standby();
    let harness = FaultHarness::start(&build_failover_store_setting(&primary, &standby)).await;
    let orders = get_env_count("CREDITS", 400);
    harness.load.wait_for_orders(orders / 2).await;
    primary.kill_server();
    standby.promote_standby();
    harness.load.wait_for_orders(orders).await;
    harness.collect_report().await.assert_exactly_once("PostgreSQL failover", 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn dropped_connections_lose_and_duplicate_nothing() {
    for (lose, description) in
        [(LostMessage::Request, "before a commit"), (LostMessage::Response, "before its reply")]
    {
        let server = Postgres::get_shared();
        let remaining_faults = Arc::new(AtomicUsize::new(0));
        let url =
            start_proxy(&server.get_url(&server.create_database()), lose, remaining_faults.clone())
                .await;
        let harness = FaultHarness::start(&format!("store = '{url}'")).await;
        let cuts = get_env_count("OUTAGES", 5);
        for _ in 0..cuts {
            harness.load.wait_for_more_orders(20).await;
            remaining_faults.store(1, SeqCst);
            wait_until("a commit is cut", async || {
                harness.gateway.is_ready().await && remaining_faults.load(SeqCst) == 0
            })
            .await;
        }
        harness
            .collect_report()
            .await
            .assert_exactly_once(&format!("PostgreSQL connection cut {description}"), cuts);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_event_nor_duplicate_is_acknowledged_before_replication() {
    let mut primary = Postgres::start_server();
    let mut standby = primary.start_synchronous_standby();
    let gateway = Gateway::start(
        &(build_failover_store_setting(&primary, &standby) + &build_source_settings()),
    )
    .await;
    let shop = gateway.create_sender("shop");
    standby.kill_server();
    // A cancelled commit remains committed on the primary, and reports success to its client.
    let cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    for _original_and_duplicate in 0..2 {
        let shop = shop.clone();
        let response =
            tokio::spawn(async move { shop.send_webhook(build_order_event("a", 1, 1)).await });
        wait_until("it is answered", async || {
            primary.execute_sql("postgres", cancel);
            response.is_finished()
        })
        .await;
        assert_eq!(response.await.unwrap(), 503);
        assert_eq!(primary.execute_sql("postgres", "SELECT count(*) FROM hookonce.events"), "1");
    }
    primary.kill_server();
    standby.restart_server();
    standby.promote_standby();
    shop.send_with_retries(build_order_event("a", 1, 1)).await;
    assert_eq!(
        standby.execute_sql("postgres", "SELECT count(*), max(repeats) FROM hookonce.events"),
        "1\t0"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn delivery_committed_out_of_order_is_not_skipped() {
    let server = Postgres::get_shared();
    let app = MockReceiver::start_server().await;
    let database = server.create_database();
    let store = format!("store = '{}'\n", server.get_url(&database));
    let gateway = Gateway::start(&(store + &build_forwarding_settings(&app.url, ""))).await;
    gateway.run_command(&["pause", "app"]).await.expect_success();
    gateway.create_sender("shop").send_expecting_ack(build_order_event("early", 1, 1)).await;
    // Nodes commit in `seq` order, so the late commit is simulated with SQL.
    server.execute_sql(
        &database,
        "CREATE TABLE late AS TABLE hookonce.owed; DELETE FROM hookonce.owed",
    );
    gateway.run_command(&["resume", "app"]).await.expect_success();
    gateway.create_sender("shop").send_expecting_ack(build_order_event("later", 1, 1)).await;
    app.wait_for_requests(1).await;
    server.execute_sql(&database, "INSERT INTO hookonce.owed TABLE late");
    gateway.wait_until_drained().await;
    assert_eq!(app.list_header_values("hookonce-event-id"), ["later-v1", "early-v1"]);
}
