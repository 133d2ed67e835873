//! A user's database of wallets, credited by the source `shop`.

use std::collections::BTreeMap;

use hookonce_core::sql_template::Dialect;
use hookonce_testkit::servers::TestDatabase;

use super::{build_order_event, build_route};

const WALLET_COUNT: u64 = 20;

pub struct WalletDatabase {
    pub database: TestDatabase,
}

impl WalletDatabase {
    pub fn new(dialect: Dialect) -> WalletDatabase {
        WalletDatabase::with_database(TestDatabase::with_shared_server(dialect))
    }

    pub fn with_database(database: TestDatabase) -> WalletDatabase {
        let rows: Vec<_> = (0..WALLET_COUNT).map(|wallet| format!("('w{wallet}', 0)")).collect();
        database.execute_sql(&format!(
            "CREATE TABLE wallets (name varchar(20) PRIMARY KEY, minor bigint NOT NULL);
             INSERT INTO wallets VALUES {}",
            rows.join(",")
        ));
        WalletDatabase { database }
    }

    /// Settings for the destination `books`, with `destination_keys`, and the route `wallet`, to which
    /// the caller can append keys. An order `w3-…` belongs to the wallet `w3`.
    pub fn build_settings(&self, destination_keys: &str) -> String {
        format!(
            r#"
            [destinations.books]
            type = "sql"
            url = "{}"
            {destination_keys}
            {}
            balance = 'event.data.amount'
            body = '{{"wallet": hook.object.split("-")[0], "delta": delta}}'
            sql = "UPDATE wallets SET minor = minor + :delta WHERE name = :wallet"
            "#,
            self.database.get_url(),
            build_route("wallet", "shop", "books"),
        )
    }

    /// The nonzero balances, by wallet name.
    pub fn query_balances(&self) -> BTreeMap<String, i64> {
        let rows = self.database.execute_sql("SELECT name, minor FROM wallets WHERE minor <> 0");
        let cells = rows.lines().map(|row| row.split_once('\t').unwrap());
        cells.map(|(name, minor)| (name.into(), minor.parse().unwrap())).collect()
    }

    pub fn query_total(&self) -> i64 {
        self.query_balances().values().sum()
    }

    /// The events of order `order_index`. One order in five has a second event, a partial reversal.
    pub fn build_order_events(order_index: u64) -> Vec<String> {
        let object = format!("w{}-{order_index}", order_index % WALLET_COUNT);
        let amounts =
            [1000 + order_index as i64].into_iter().chain((order_index % 25 < 5).then_some(7));
        (1..)
            .zip(amounts)
            .map(|(version, amount)| build_order_event(&object, version, amount))
            .collect()
    }

    /// The balances after all events of `orders` are applied.
    pub fn calculate_expected_balances(
        orders: impl IntoIterator<Item = u64>,
    ) -> BTreeMap<String, i64> {
        let mut wallets = BTreeMap::new();
        for order_index in orders {
            let amount = if order_index % 25 < 5 { 7 } else { 1000 + order_index as i64 };
            *wallets.entry(format!("w{}", order_index % WALLET_COUNT)).or_default() += amount;
        }
        wallets
    }
}
