/// Runs each test on every database, or with `on servers` on all but SQLite.
macro_rules! suite {
    ($($test:ident),*; on servers: $($networked:ident),*) => {
        suite!(@module postgres, SqlFixture::new(Dialect::Postgres), $($test,)* $($networked,)*);
        suite!(@module pgbouncer, SqlFixture::with_pooler(), $($test,)* $($networked,)*);
        suite!(@module mariadb, SqlFixture::new(Dialect::MySql), $($test,)* $($networked,)*);
        suite!(@module sqlite, SqlFixture::new(Dialect::Sqlite), $($test,)*);
    };
    (@module $name:ident, $bench:expr, $($test:ident,)*) => {
        mod $name {
            use super::*;
            $(
                #[tokio::test]
                async fn $test() {
                    super::$test($bench).await;
                }
            )*
        }
    };
}

mod access;
mod connection;
mod dialect_specific;
mod precision;
mod receipts;
mod suite;

use std::sync::Arc;
use std::time::Duration;

use hookonce_core::sql_template::{CompiledQuery, Dialect, ExpectedRows, Statement, Statements};
use hookonce_sql::{SqlEffect, SqlEffectOutcome, UserDatabase, UserDatabaseOptions};
use hookonce_testkit::servers::{PgBouncer, TestDatabase};

const CREDIT_SQL: &str = "UPDATE wallets SET minor = minor + :delta WHERE name = :name";

/// A database with the wallets `a`, `b` and `c`, each with balance 0.
struct SqlFixture {
    shop: TestDatabase,
    url: String,
    _pooler: Option<PgBouncer>,
}

impl SqlFixture {
    fn new(dialect: Dialect) -> Self {
        let shop = TestDatabase::with_shared_server(dialect);
        shop.execute_sql(
            "CREATE TABLE wallets (name varchar(40) PRIMARY KEY, minor bigint NOT NULL CHECK (minor >= 0));
             INSERT INTO wallets VALUES ('a', 0), ('b', 0), ('c', 0)",
        );
        Self { url: shop.get_url(), shop, _pooler: None }
    }

    fn with_pooler() -> Self {
        let fixture = Self::new(Dialect::Postgres);
        let pooler = PgBouncer::start_server(hookonce_testkit::servers::Postgres::get_shared());
        let url = pooler.get_url(fixture.url.rsplit('/').next().unwrap());
        Self { url, _pooler: Some(pooler), ..fixture }
    }

    fn open_database(&self) -> UserDatabase {
        open_database(&self.url, 120)
    }

    fn read_balances(&self) -> String {
        self.shop.execute_sql("SELECT minor FROM wallets ORDER BY name").replace('\n', " ")
    }

    fn compile_queries(&self, statements: &[&str], rows: ExpectedRows) -> Arc<[CompiledQuery]> {
        let statements = statements.iter().map(|sql| Statement { sql: (*sql).to_owned(), rows });
        Statements(statements.collect()).compile_queries(self.shop.dialect).unwrap().into()
    }

    fn build_effect(&self, id: &str, sql: &str, body: &str) -> SqlEffect {
        let queries = self.compile_queries(&[sql], ExpectedRows::One);
        SqlEffect {
            id: id.to_owned(),
            total: None,
            version: None,
            queries,
            body: body.to_owned().into(),
        }
    }

    fn build_credit(&self, id: &str, name: &str, delta: i64) -> SqlEffect {
        self.build_effect(id, CREDIT_SQL, &format!(r#"{{"name": "{name}", "delta": {delta}}}"#))
    }

    /// Applies a statement under an id that was never used.
    async fn apply_statement(&self, sql: &str, body: &str) -> SqlEffectOutcome {
        let id = fastrand::u64(..).to_string();
        self.open_database().apply_unmarked(&[self.build_effect(&id, sql, body)]).await.remove(0)
    }
}

trait ApplyUnmarked {
    /// Applies `effects` without a marker.
    async fn apply_unmarked(&mut self, effects: &[SqlEffect]) -> Vec<SqlEffectOutcome>;
}

impl ApplyUnmarked for UserDatabase {
    async fn apply_unmarked(&mut self, effects: &[SqlEffect]) -> Vec<SqlEffectOutcome> {
        let result = self.apply_effects(effects, None).await;
        assert_eq!(result.transaction_count, None);
        result.outcomes
    }
}

fn open_database(url: &str, timeout_seconds: u64) -> UserDatabase {
    let timeout = Duration::from_secs(timeout_seconds);
    UserDatabase::new(UserDatabaseOptions { url: url.to_owned(), timeout }).unwrap()
}

#[track_caller]
fn assert_failed(outcome: &SqlEffectOutcome, cause: &str) {
    assert!(
        matches!(outcome, SqlEffectOutcome::Failed(reason) if reason.contains(cause)),
        "{outcome:?}"
    );
}
