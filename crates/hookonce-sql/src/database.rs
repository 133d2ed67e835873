//! The public interface to the user's database.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hookonce_core::settings::{Destination, SqlSettings};
use hookonce_core::sql_template::{CompiledQuery, Dialect};

use crate::database_url::ConnectError;
use crate::executor::SqlExecutor;
use crate::mysql::MySqlSession;
use crate::postgres::PostgresSession;
use crate::receipts::{DatabaseMarker, NewReceipt, StoredReceipt};
use crate::sqlite::SqliteSession;

/// The user's database. It holds one connection, opened when needed.
pub struct UserDatabase(SqlBackend);

enum SqlBackend {
    Postgres(SqlExecutor<PostgresSession>),
    MySql(SqlExecutor<MySqlSession>),
    Sqlite(SqlExecutor<SqliteSession>),
}

/// Evaluates `$body` with `$executor` bound to the executor of whichever backend `$database` has.
macro_rules! with_executor {
    ($database:expr, |$executor:ident| $body:expr) => {
        match &mut $database.0 {
            SqlBackend::Postgres($executor) => $body,
            SqlBackend::MySql($executor) => $body,
            SqlBackend::Sqlite($executor) => $body,
        }
    };
}

#[derive(Clone)]
pub struct UserDatabaseOptions {
    pub url: String,
    /// The timeout for each step of a transaction. A batch also begins no new transaction after this
    /// duration.
    pub timeout: Duration,
}

/// One delivery to apply.
#[derive(Clone)]
pub struct SqlEffect {
    pub id: String,
    /// The object's sum once this effect is applied, on a `balance` route.
    pub total: Option<i64>,
    /// The object's version behind that sum.
    pub version: Option<String>,
    pub queries: Arc<[CompiledQuery]>,
    /// A JSON object, whose fields fill the parameters.
    pub body: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SqlEffectOutcome {
    Applied,
    AlreadyApplied,
    /// The receipt with this id was written for another total. Nothing was run.
    InDoubt {
        receipt_total: Option<i64>,
    },
    /// It is certain that the effect has not happened.
    Failed(String),
    /// A deadlock, a lock timeout or the batch's timeout occurred. The effect itself is not the cause.
    Deferred(String),
    /// The connection or the receipts table is unusable.
    Unreachable {
        cause: String,
        /// COMMIT was sent without a response, and no later transaction resolved its outcome.
        /// Otherwise this call has not applied the effect.
        is_unknown: bool,
    },
    /// The [`DatabaseMarker`] is missing, or counts fewer transactions than expected. Nothing was run.
    DatabaseBehind,
}

/// The result of [`UserDatabase::apply_effects`].
#[derive(Clone, Debug, PartialEq)]
pub struct BatchResult {
    /// One for each effect, in order.
    pub outcomes: Vec<SqlEffectOutcome>,
    /// The marker's `repeats` after the last transaction that is known to have committed.
    pub transaction_count: Option<i64>,
}

/// The result of [`UserDatabase::check_setup`].
#[derive(Debug)]
pub struct SqlCheckReport {
    /// An error says why effects could not write their receipts.
    pub receipts_table: Result<ReceiptsTable, String>,
    /// Which other roles can change or empty the receipts table, with the remedy.
    pub exposure: Option<String>,
    /// For each statement, in the order given, why it cannot run.
    pub statements: Vec<Result<(), String>>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReceiptsTable {
    Present,
    /// It is missing, and this role may create it.
    Creatable,
}

impl UserDatabase {
    pub fn new(options: UserDatabaseOptions) -> Result<Self, ConnectError> {
        let unknown = "it must begin with postgres://, mysql:// or sqlite://";
        Ok(Self(
            match Dialect::from_url(&options.url)
                .ok_or_else(|| ConnectError::Url(unknown.to_owned()))?
            {
                Dialect::Postgres => SqlBackend::Postgres(SqlExecutor::new(options)),
                Dialect::MySql => SqlBackend::MySql(SqlExecutor::new(options)),
                Dialect::Sqlite => SqlBackend::Sqlite(SqlExecutor::new(options)),
            },
        ))
    }

    /// Creates the database handle for `destination`. It does not connect yet.
    pub fn from_destination(
        destination: &Destination,
        sql: &SqlSettings,
    ) -> Result<Self, ConnectError> {
        let timeout = destination.policy.timeout.0;
        Self::new(UserDatabaseOptions { url: sql.url.expose().into(), timeout })
    }

    /// Returns those of `ids` that have a receipt, in any order. A missing table has none.
    pub async fn read_receipts(&mut self, ids: &[String]) -> Result<Vec<StoredReceipt>, String> {
        with_executor!(self, |executor| executor.read_receipts(ids).await)
    }

    /// Returns the next page of receipts that have a `total`, ordered by id.
    /// The page is empty once `after_id` is the last. A missing table has none.
    pub async fn list_balance_receipts(
        &mut self,
        after_id: &str,
    ) -> Result<Vec<StoredReceipt>, String> {
        with_executor!(self, |executor| executor.list_balance_receipts(after_id).await)
    }

    /// Durably inserts the row of a [`DatabaseMarker`], with `repeats` 0. An existing row is not changed.
    pub async fn create_marker(&mut self, id: &str, stamp: i64) -> Result<(), String> {
        let receipt = NewReceipt::for_marker(id, stamp);
        with_executor!(self, |executor| executor.write_receipt(receipt, true).await).map(drop)
    }

    /// Inserts a receipt without running statements, after any transaction in flight on `id` has ended.
    ///
    /// If `id` has a receipt, returns it and changes nothing. Without `commit` the insert is rolled
    /// back, which makes the call a probe. After an error the receipt may have been committed.
    pub async fn write_receipt(
        &mut self,
        id: &str,
        total: Option<i64>,
        version: Option<&str>,
        commit: bool,
    ) -> Result<Option<StoredReceipt>, String> {
        let receipt = NewReceipt { id: id.to_owned(), total, version: version.map(str::to_owned) };
        with_executor!(self, |executor| executor.write_receipt(receipt, commit).await)
    }

    /// Applies the effects in order, many to a transaction, and returns an outcome for each.
    ///
    /// An effect that is not applied does not block later ones. Dropping the future is as safe as a crash.
    /// Every transaction verifies and advances `marker` before it runs a statement.
    pub async fn apply_effects(
        &mut self,
        effects: &[SqlEffect],
        marker: Option<&DatabaseMarker>,
    ) -> BatchResult {
        with_executor!(self, |executor| executor.apply_effects(effects, marker).await)
    }

    /// Inspects the receipts table, and prepares statements without running them. It changes nothing.
    pub async fn check_setup(
        &mut self,
        queries: &[&CompiledQuery],
    ) -> Result<SqlCheckReport, String> {
        with_executor!(self, |executor| executor.check_setup(queries).await)
    }
}
