//! A gateway under load, with senders, an HTTP application and a database, and the final effect counts.

use std::collections::{HashMap, HashSet};

use futures_util::StreamExt;
use hookonce_core::sql_template::Dialect;
use hookonce_testkit::shim::Shim;

use crate::support::*;

/// The table `ledger` has no unique key, so a duplicate effect appears as a second row.
const LEDGER_ROUTE_KEYS: &str = r#"
    body = '{"id": hook.id}'
    sql = "INSERT INTO ledger VALUES (:id)"
    stale = "deliver"
    "#;

pub struct FaultHarness {
    pub gateway: Gateway,
    pub shim: Shim,
    pub load: LoadGenerator,
    app: MockReceiver,
    wallet_database: WalletDatabase,
}

#[derive(Debug)]
pub struct FaultReport {
    pub acknowledged_count: usize,
    /// Acknowledged, and then missing from the store, the application or the database.
    pub lost_count: usize,
    /// The lost events that the store accepted as new when they were resent.
    pub missing_from_store_count: usize,
    /// Duplicate rows in the database, and additional `webhook-id`s for one event at the application.
    pub duplicated_count: usize,
    are_balances_correct: bool,
    in_doubt_count: i64,
}

impl FaultHarness {
    /// `top_level_keys` is prepended to the settings.
    pub async fn start(top_level_keys: &str) -> FaultHarness {
        let app = MockReceiver::start_server().await;
        let books = WalletDatabase::new(Dialect::Sqlite);
        let shim = Shim::default();
        books.database.execute_sql("CREATE TABLE ledger (event text)");
        let retry = build_retry_setting("200ms");
        let mut gateway = Gateway::new_stopped(&format!(
            "{top_level_keys}\n{}{}{}{LEDGER_ROUTE_KEYS}",
            build_forwarding_settings(&app.url, &retry),
            books.build_settings(&retry),
            build_route("ledger", "shop", "books")
        ));
        gateway.env = shim.get_env_vars();
        gateway.restart().await;
        FaultHarness {
            load: LoadGenerator::start(vec![gateway.create_sender("shop")], 0),
            gateway,
            shim,
            app,
            wallet_database: books,
        }
    }

    /// Kills the gateway. From its next start, the shim tracks writes and can simulate a power cut.
    pub fn track_store_writes(&mut self) {
        self.gateway.kill_process();
        self.shim.track_store(&self.gateway.resolve_path("hookonce-data"));
    }

    pub async fn collect_report(self) -> FaultReport {
        let FaultHarness { gateway, load, app, wallet_database: books, shim: _shim } = self;
        let order_count = load.finish_orders().await;
        // A store that has lost events produces deltas that contradict their receipts. Those are in
        // doubt, and block their objects' later deliveries until an operator resolves them.
        let count_deliveries = async |state| gateway.get_metric("deliveries", state).await;
        wait_until("no delivery is pending, or one is in doubt", async || {
            gateway.is_drained().await || count_deliveries("in_doubt").await > 0
        })
        .await;
        let in_doubt = count_deliveries("in_doubt").await;
        let events: Vec<_> =
            (0..order_count).flat_map(WalletDatabase::build_order_events).collect();
        let wallets_exact =
            books.query_balances() == WalletDatabase::calculate_expected_balances(0..order_count);

        let mut ids = HashMap::<_, HashSet<_>>::new();
        for request in app
            .list_requests()
            .iter()
            .filter(|request| request.get_header("hookonce-route") == "shop")
        {
            let [event, id] =
                ["hookonce-event-id", "webhook-id"].map(|name| request.get_header(name));
            ids.entry(event.to_owned()).or_default().insert(id.to_owned());
        }
        let counts =
            books.database.execute_sql("SELECT count(*), count(DISTINCT event) FROM ledger");
        let counts: Vec<usize> = counts.split('\t').map(|count| count.parse().unwrap()).collect();
        let duplicated_count =
            counts[0] - counts[1] + ids.values().map(|ids| ids.len() - 1).sum::<usize>();

        // An event that the store lost after its effect is detected only by resending it.
        let count_duplicates = async || gateway.get_metric("events_total", "duplicate").await;
        let shop = gateway.create_sender("shop");
        let before = count_duplicates().await;
        let resend = futures_util::stream::iter(&events);
        resend.for_each_concurrent(32, |event| shop.send_with_retries(event.clone())).await;
        let deduplicated_count = (count_duplicates().await - before) as usize;

        let lost = events.len() - deduplicated_count.min(ids.len()).min(counts[1]);
        let missing_from_store_count = events.len().saturating_sub(deduplicated_count);
        FaultReport {
            acknowledged_count: events.len(),
            lost_count: lost,
            missing_from_store_count,
            duplicated_count,
            are_balances_correct: wallets_exact,
            in_doubt_count: in_doubt,
        }
    }
}

impl FaultReport {
    /// Also prints the row for `fault` in docs/faults.md.
    #[track_caller]
    pub fn assert_exactly_once(&self, fault: &str, fault_count: u64) {
        println!(
            "| {fault} | {fault_count} | {} | {} | {} |",
            self.acknowledged_count, self.lost_count, self.duplicated_count
        );
        let actual = (
            self.lost_count,
            self.duplicated_count,
            self.in_doubt_count,
            self.are_balances_correct,
        );
        assert!(actual == (0, 0, 0, true), "{self:?}");
    }
}
