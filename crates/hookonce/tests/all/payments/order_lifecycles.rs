//! Seeded deposits and withdrawals through the shop, the gateway and the sandbox, with duplicates,
//! reordering, lost responses and kills. `LIVES` sets the number of orders, and `SEED` the random seed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use hookonce_core::sql_template::Dialect;
use hookonce_sandbox::paygate::PaygateOptions;
use hookonce_testkit::servers::Postgres;
use serde_json::json;
use tokio::task::JoinSet;

use super::payment_fixture::NEVER_STORED;
use super::shop::{PhpServer, ShopFixture};
use crate::support::*;

const USER_COUNT: u64 = 20;
const OPENING_BALANCE_MINOR: i64 = 1_000_000_000;
const CONCURRENT_PAYER_COUNT: usize = 4;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_books_match_on_the_embedded_store_and_mariadb() {
    let fixture = run_order_lifecycles("", Dialect::MySql).await;
    assert!(fixture.merchant.gateway.has_text_on_disk(r#""qr_payload":"""#));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn ledgers_match_on_postgres() {
    let server = Postgres::get_shared();
    let store = Postgres::get_shared().create_database();
    run_order_lifecycles(&format!("store = '{}'\n", server.get_url(&store)), Dialect::Postgres)
        .await;
    let count_bodies_containing = |text: &str| {
        let selects = ["bodies", "owed", "ended", "calls"]
            .map(|table| format!("SELECT body FROM hookonce.{table}"));
        server.execute_sql(
            &store,
            &format!(
                "SELECT count(*) FROM ({}) AS kept WHERE position('{text}' IN body) > 0",
                selects.join(" UNION ALL ")
            ),
        )
    };
    assert_ne!(count_bodies_containing(r#""qr_payload":"""#), "0");
    assert_eq!(NEVER_STORED.map(count_bodies_containing), ["0", "0"]);
}

async fn run_order_lifecycles(store: &str, dialect: Dialect) -> ShopFixture {
    let order_count = get_env_count("LIVES", 120);
    let seed = get_env_count("SEED", 1);
    println!("SEED={seed}");
    let options =
        PaygateOptions { seed: Some(seed), random_lifecycles: true, ..PaygateOptions::default() };
    let mut fixture = ShopFixture::start_with_recipe(store, dialect, options).await;
    let wallets: Vec<_> =
        (0..USER_COUNT).map(|user| format!("('u{user}', {OPENING_BALANCE_MINOR})")).collect();
    fixture.database.execute_sql(&format!(
        "INSERT INTO wallets (user_id, minor) VALUES {}",
        wallets.join(", ")
    ));
    // Too little for all of the withdrawals, so that the last ones get HTTP 402.
    fixture.merchant.control_sandbox(json!({"do": "fund", "amount_minor": order_count * 10_000}));

    let started = Arc::new(AtomicU64::new(0));
    let mut payers = JoinSet::new();
    for _ in 0..CONCURRENT_PAYER_COUNT {
        payers.spawn(submit_orders(fixture.serve_shop().await, started.clone(), order_count, seed));
    }
    for restart_threshold in
        (1..order_count).step_by(250.min(order_count as usize / 4).max(1)).skip(1)
    {
        wait_until("the payers have gone on", async || {
            started.load(Ordering::SeqCst) >= restart_threshold
        })
        .await;
        fixture.merchant.gateway.restart().await;
    }
    payers.join_all().await;
    let pending_count_query = "SELECT (SELECT count(pending_request) FROM topups) + (SELECT count(pending_request) FROM withdrawals)";
    wait_until("every call has an answer", async || {
        assert!(
            fixture.build_php_command().arg("retry.php").status().await.unwrap().success(),
            "{}",
            fixture.read_php_log()
        );
        fixture.database.execute_sql(pending_count_query) == "0"
    })
    .await;
    fixture.merchant.control_sandbox(json!({"do": "jump", "seconds": 3600}));
    fixture.wait_for_effects().await;
    fixture.merchant.control_sandbox(json!({"do": "jump", "seconds": 4 * 24 * 3600}));
    fixture.wait_for_effects().await;
    assert_ledgers_match(&fixture, order_count).await;
    fixture
}

/// Submits the shop's forms, some of them twice, until `order_count` orders have started.
async fn submit_orders(shop: PhpServer, started: Arc<AtomicU64>, order_count: u64, seed: u64) {
    let client = hookonce_engine::build_http_client().unwrap();
    loop {
        let order_index = started.fetch_add(1, Ordering::SeqCst);
        if order_index >= order_count {
            return;
        }
        let mut rng = Rng::with_seed(seed ^ (order_index << 32));
        let page = if rng.u8(..3) == 0 { "withdrawals" } else { "topups" };
        let user = rng.u64(..USER_COUNT);
        let baht = rng.u32(1..1000);
        let form = format!(
            "reference=r{order_index}&amount={baht}&bank=004&account=5550001234&name=%E0%B8%81"
        );
        for _ in 0..1 + u8::from(rng.u8(..4) == 0) {
            let request = client
                .post(format!("{}/{page}", shop.url))
                .header("cookie", format!("user=u{user}"));
            let request = request.header("content-type", "application/x-www-form-urlencoded");
            assert_eq!(request.body(form.clone()).send().await.unwrap().status(), 303);
        }
    }
}

async fn assert_ledgers_match(fixture: &ShopFixture, order_count: u64) {
    let ledger = fixture.merchant.get_ledger();
    let gateway = &fixture.merchant.gateway;
    let query_integer =
        |select: &str| fixture.database.execute_sql(select).parse::<i64>().expect(select);
    for user in (0..USER_COUNT).map(|user| format!("u{user}")) {
        let expected = OPENING_BALANCE_MINOR + ledger["users_minor"][&user].as_i64().unwrap_or(0);
        assert_eq!(
            query_integer(&format!("SELECT minor FROM wallets WHERE user_id = '{user}'")),
            expected,
            "{user}"
        );
    }
    assert_eq!(ledger["merchant_total_minor"], query_integer("SELECT minor FROM merchant_total"));

    let rejected = query_integer("SELECT count(*) FROM withdrawals WHERE status = 'refused'");
    let deposits = query_integer("SELECT count(deposit_id) FROM topups WHERE is_terminal");
    let withdrawals = query_integer("SELECT count(withdrawal_id) FROM withdrawals WHERE is_closed");
    assert_eq!([&ledger["deposits"], &ledger["withdrawals"]], [deposits, withdrawals]);
    assert_eq!(
        (&ledger["repeated_references"], deposits + withdrawals + rejected),
        (&json!({}), order_count as i64)
    );
    assert_eq!(
        query_integer("SELECT sum(amount_minor) FROM withdrawal_fills"),
        query_integer("SELECT sum(filled_minor) FROM withdrawals")
    );
    for query in
        ["calls", "deliveries?state=dead", "deliveries?state=in_doubt", "events?state=quarantined"]
    {
        assert_eq!(
            gateway.list_items(&format!("/api/{query}")).await,
            [(); 0].map(|()| json!(null)),
            "{query}"
        );
    }
    assert!(NEVER_STORED.iter().all(|text| !gateway.has_text_on_disk(text)));
    assert_eq!(fixture.read_php_log(), "");

    // A run without stale events and lost responses would not have exercised fault handling.
    let stale_count = gateway.list_items("/api/events?state=stale").await.len();
    let lost_response_count = &ledger["replies_lost"];
    assert!(stale_count > 0 && *lost_response_count != 0, "{ledger}");
    println!(
        "{deposits} deposits, {withdrawals} withdrawals, {rejected} refused, {lost_response_count} replies lost; webhooks: {}",
        ledger["webhooks"]
    );
}
