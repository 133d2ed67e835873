//! Balances remain correct through operator actions, settings changes and restores.

mod actions;
mod rollbacks;
mod settings_changes;
mod stale;

use hookonce_core::sql_template::Dialect;
use serde_json::Value;

use crate::operations::{MockApp, collect_field, run_command_line};
use crate::support::*;

const DIALECTS: [Dialect; 3] = [Dialect::Postgres, Dialect::MySql, Dialect::Sqlite];

/// A gateway whose `balance` route `wallet` writes to the `sql` destination `books`.
struct LedgerFixture {
    gateway: Gateway,
    wallet_database: WalletDatabase,
}

impl LedgerFixture {
    async fn start_with_defaults(backend: StoreBackend, dialect: Dialect) -> LedgerFixture {
        LedgerFixture::start_with_route_keys(backend, dialect, "").await
    }

    /// `route_keys` is appended to the route, and may contain further TOML tables.
    async fn start_with_route_keys(
        backend: StoreBackend,
        dialect: Dialect,
        route_keys: &str,
    ) -> LedgerFixture {
        let books = WalletDatabase::new(dialect);
        let gateway = backend
            .start_gateway(&(build_source_settings() + &books.build_settings("") + route_keys))
            .await;
        LedgerFixture { gateway, wallet_database: books }
    }

    async fn send_state(&self, object: &str, version: u64, amount: i64) {
        self.gateway
            .create_sender("shop")
            .send_expecting_ack(build_order_event(object, version, amount))
            .await;
    }

    /// Also waits until no delivery is pending.
    async fn apply_state(&self, object: &str, version: u64, amount: i64) {
        self.send_state(object, version, amount).await;
        self.gateway.wait_until_drained().await;
    }

    async fn run_command_line(&self, line: &str) -> CommandOutput {
        run_command_line(&self.gateway, line).await
    }

    fn replace_in_settings(&self, old: &str, new: &str) {
        self.gateway.edit_settings(|text| {
            assert!(text.contains(old), "the settings have no {old}");
            text.replace(old, new)
        });
    }

    fn add_top_level_line(&self, line: &str) {
        self.gateway.edit_settings(|text| format!("{line}\n{text}"));
    }

    /// Makes a SQLite wallet database reject every update by `delta`.
    fn reject_delta(&self, delta: i64) {
        self.wallet_database.database.execute_sql(&format!(
            "CREATE TRIGGER reject_delta BEFORE UPDATE ON wallets WHEN new.minor - old.minor = {delta}
             BEGIN SELECT raise(ABORT, 'rejected'); END"
        ));
    }

    /// The `seq` of each delivery in `state`, oldest first.
    async fn list_seqs(&self, state: &str) -> Vec<String> {
        collect_field(
            &self.gateway.list_items(&format!("/api/deliveries?state={state}")).await,
            "seq",
        )
    }

    async fn get_destination(&self) -> Value {
        self.gateway.list_items("/api/destinations").await.remove(0)
    }

    async fn assert_healthy_total(&self, expected: i64) {
        self.gateway.wait_until_drained().await;
        assert_eq!(
            self.wallet_database.query_total(),
            expected,
            "{:?}",
            self.wallet_database.database.dialect
        );
        self.run_command_line("status --check").await.expect_success();
    }

    /// Returns what `status` prints.
    async fn assert_needs_attention(&self) -> String {
        let status = self.run_command_line("status --check").await;
        assert_eq!(status.code, 3, "{status:?}");
        status.stdout
    }
}

/// The top-level `accepted_changes` line that `error` suggests.
fn extract_accepting_line(error: &str) -> &str {
    error.split('`').find(|part| part.starts_with("accepted_changes")).expect(error)
}
