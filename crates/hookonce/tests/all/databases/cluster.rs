//! Several nodes on one PostgreSQL store.

use std::collections::{HashMap, HashSet};

use futures_util::future::join_all;
use hookonce_core::sql_template::Dialect;
use hookonce_testkit::servers::{PgBouncer, Postgres};

use crate::support::*;

/// Starts `count` nodes concurrently, on a database that none has migrated.
async fn start_nodes(count: usize, settings: &str) -> Vec<Gateway> {
    join_all((0..count).map(|_| Gateway::start(settings))).await
}

fn build_cluster_settings(store: &str, app: &MockReceiver, books: &WalletDatabase) -> String {
    let retry = build_retry_setting("200ms");
    format!(
        "store = '{store}'\n{}{}",
        build_forwarding_settings(&app.url, &retry),
        books.build_settings(&retry)
    )
}

fn start_load(nodes: &[Gateway]) -> LoadGenerator {
    LoadGenerator::start(nodes.iter().map(|node| node.create_sender("shop")).collect(), 0)
}

/// Asserts that every event arrived under one id, and that each object's versions first arrived in order.
fn assert_effects(app: &MockReceiver, books: &WalletDatabase, order_count: u64) {
    assert_eq!(books.query_balances(), WalletDatabase::calculate_expected_balances(0..order_count));
    let mut ids = HashMap::new();
    let mut versions = HashMap::new();
    for request in app.list_requests() {
        let [event, id, object, version] =
            ["hookonce-event-id", "webhook-id", "hookonce-object", "hookonce-version"]
                .map(|name| request.get_header(name).to_owned());
        match ids.insert(event, id.clone()) {
            Some(earlier) => assert_eq!(earlier, id),
            None => assert!(versions.insert(object, version.clone()) < Some(version)),
        }
    }
    assert_eq!(
        ids.len(),
        (0..order_count)
            .map(|order_index| WalletDatabase::build_order_events(order_index).len())
            .sum::<usize>()
    );
    assert_eq!(ids.values().collect::<HashSet<_>>().len(), ids.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn three_nodes_survive_kill_suspension_and_database_restart() {
    let mut server = Postgres::start_server();
    let books = WalletDatabase::new(Dialect::Postgres);
    // Slow responses keep leases open on every node.
    let app =
        MockReceiver::with_handler(async |_, _| tokio::time::sleep(from_millis(100)).await).await;
    let mut nodes =
        start_nodes(3, &build_cluster_settings(&server.get_url("postgres"), &app, &books)).await;
    let load = start_load(&nodes);
    let step = get_env_count("CREDITS", 400) / 4;
    load.wait_for_more_orders(step).await;
    nodes[0].kill_process();
    nodes[1].send_signal("STOP");
    load.wait_for_more_orders(16).await;
    // The remaining node completes the others' deliveries, after the suspended node's leases expire.
    nodes[2].wait_until_drained().await;
    nodes[1].send_signal("CONT");
    nodes[0].restart().await;
    load.wait_for_more_orders(step).await;
    server.restart_server();
    load.wait_for_more_orders(2 * step).await;
    let order_count = load.finish_orders().await;
    nodes[1].wait_until_drained().await;
    assert_effects(&app, &books, order_count);
}

#[tokio::test(flavor = "multi_thread")]
async fn node_resumed_after_lease_expiry_cannot_overwrite_completed_delivery() {
    // The first attempt fails, but its node reads the response only after another node has delivered.
    let (status_sender, status_receiver) = tokio::sync::oneshot::channel();
    let app = MockReceiver::with_first_response(async { status_receiver.await.unwrap() }).await;
    let settings = StoreBackend::Postgres.create_store_setting()
        + &build_forwarding_settings(&app.url, "retry = []");
    let mut suspended_node = Gateway::start(&settings).await;
    suspended_node.create_sender("shop").send_expecting_ack(build_order_event("a", 1, 1)).await;
    app.wait_for_requests(1).await;
    suspended_node.send_signal("STOP");
    let other = Gateway::start(&settings).await;
    other.wait_until_drained().await;
    status_sender.send(reqwest::StatusCode::BAD_GATEWAY).unwrap();
    suspended_node.send_signal("CONT");
    suspended_node.stop_process().await;
    assert_eq!(other.list_items("/api/deliveries").await[0]["state"], "delivered");
}

#[tokio::test(flavor = "multi_thread")]
async fn store_works_through_pgbouncer_with_long_running_snapshot() {
    let server = Postgres::get_shared();
    let app = MockReceiver::start_server().await;
    let books = WalletDatabase::new(Dialect::Sqlite);
    let pooler = PgBouncer::start_server(server);
    let database = server.create_database();
    let nodes =
        start_nodes(2, &build_cluster_settings(&pooler.get_url(&database), &app, &books)).await;
    let snapshot_client =
        hookonce_sql::postgres::open_connection(&server.get_url(&database)).await.unwrap();
    let snapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM hookonce.owed";
    snapshot_client.batch_execute(snapshot).await.unwrap();
    let load = start_load(&nodes);
    load.wait_for_orders(300).await;
    let order_count = load.finish_orders().await;
    nodes[0].wait_until_drained().await;
    assert_effects(&app, &books, order_count);
    assert_eq!(server.execute_sql(&database, "SELECT count(*) FROM hookonce.owed"), "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn node_with_outdated_routes_becomes_unready() {
    let app = MockReceiver::start_server().await;
    let old_settings =
        StoreBackend::Postgres.create_store_setting() + &build_forwarding_settings(&app.url, "");
    let new_settings = old_settings.clone() + &build_route("second", "shop", "app");
    let mut old = Gateway::start(&old_settings).await;
    let new = Gateway::start(&new_settings).await;
    assert_eq!(old.create_sender("shop").send_webhook(build_order_event("a", 1, 1)).await, 503);
    assert!(!old.is_ready().await);

    // Restarting the outdated node does not revert the settings change.
    old.kill_process();
    let log_offset = old.read_log().len();
    old.spawn_process();
    wait_until("it says why", async || {
        old.read_log()[log_offset..].contains("this node is unready")
    })
    .await;
    new.create_sender("shop").send_expecting_ack(build_order_event("a", 1, 1)).await;

    old.write_settings(&new_settings);
    old.restart().await;
    old.create_sender("shop").send_expecting_ack(build_order_event("b", 1, 1)).await;
    old.wait_until_drained().await;
    assert_eq!(app.list_header_values("webhook-id").into_iter().collect::<HashSet<_>>().len(), 4);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn sequence_lagging_after_replication_is_advanced() {
    let server = Postgres::get_shared();
    let database = server.create_database();
    let mut gateway = Gateway::start(&format!(
        "store = '{}'\n{}",
        server.get_url(&database),
        build_source_settings()
    ))
    .await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("first", 1, 1)).await;
    server.execute_sql(&database, "UPDATE hookonce.events SET seq = seq + 100000");
    gateway.stop_process().await;
    server.execute_sql(&database, "ALTER SEQUENCE hookonce.seq_counter RESTART");
    gateway.restart().await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("second", 1, 1)).await;
    assert_eq!(gateway.list_items("/api/events").await[1]["id"], "second-v1");
}
