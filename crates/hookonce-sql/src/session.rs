//! The steps of a transaction, which each backend implements in its SQL dialect.

use std::sync::Arc;
use std::time::Duration;

use hookonce_core::sql_template::{CompiledQuery, ExpectedRows};

use crate::database::UserDatabaseOptions;
use crate::precision::TableColumn;
use crate::receipts::{DatabaseMarker, NewReceipt, StoredReceipt};
use crate::value::BindValue;

/// How long an effect waits for a row that the application has locked, before it is deferred.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// The server aborts a transaction that has been idle this long, to release its row locks.
pub(crate) const IDLE_TRANSACTION_TIMEOUT: Duration = Duration::from_secs(10);

/// One connection. Dropping it rolls back.
pub(crate) trait SqlSession: Sized + Send {
    fn open_connection(
        options: &UserDatabaseOptions,
    ) -> impl Future<Output = Result<Self, String>> + Send;

    /// Returns whether the receipts table exists. Fails if it exists and cannot be used safely.
    fn find_receipts_table(&mut self)
    -> impl Future<Output = Result<bool, SqlSessionError>> + Send;

    /// Creates the receipts table, unless another node has just done so.
    fn create_receipts_table(&mut self)
    -> impl Future<Output = Result<(), SqlSessionError>> + Send;

    /// Fails unless this role may create the receipts table. It creates nothing.
    fn check_create_privilege(
        &mut self,
    ) -> impl Future<Output = Result<(), SqlSessionError>> + Send;

    /// Fails unless this role may insert and update receipts. It writes nothing.
    fn check_write_privileges(
        &mut self,
    ) -> impl Future<Output = Result<(), SqlSessionError>> + Send;

    /// Names the other roles that can change or empty the receipts table, and the remedy.
    fn describe_exposure(
        &mut self,
    ) -> impl Future<Output = Result<Option<String>, SqlSessionError>> + Send {
        async { Ok(None) }
    }

    /// Begins a transaction and inserts each of `receipts`, or increments its `repeats` if it exists.
    /// If the existing row is that of `marker`, also raises its `version` to the marker's stamp.
    /// Returns the rows as written, in any order.
    fn begin_with_receipts(
        &mut self,
        receipts: &[NewReceipt],
        marker: Option<&DatabaseMarker>,
    ) -> impl Future<Output = Result<Vec<StoredReceipt>, SqlSessionError>> + Send;

    /// Returns the columns of `table`, an SQL name, in the order that an INSERT fills them.
    /// A table that does not exist has none.
    fn list_columns(
        &mut self,
        table: &str,
    ) -> impl Future<Output = Result<Vec<TableColumn>, SqlSessionError>> + Send;

    /// Executes `calls` in order. An error has the index of the first call that failed.
    fn execute_statements(
        &mut self,
        calls: &Arc<[BoundStatement]>,
    ) -> impl Future<Output = Result<(), (usize, SqlSessionError)>> + Send;

    fn commit_transaction(&mut self) -> impl Future<Output = Result<(), SqlSessionError>> + Send;

    fn roll_back_transaction(&mut self)
    -> impl Future<Output = Result<(), SqlSessionError>> + Send;

    /// Validates `query` on the database without executing it.
    fn check_query(
        &mut self,
        query: &CompiledQuery,
    ) -> impl Future<Output = Result<(), SqlSessionError>> + Send;

    /// Reads by primary key. `ids` is not empty.
    fn read_receipts(
        &mut self,
        ids: &[String],
    ) -> impl Future<Output = Result<Vec<StoredReceipt>, SqlSessionError>> + Send;

    /// Runs [`build_page_query`](crate::receipts::build_page_query).
    fn list_balance_receipts(
        &mut self,
        after_id: &str,
    ) -> impl Future<Output = Result<Vec<StoredReceipt>, SqlSessionError>> + Send;

    /// Returns warnings about server settings that can lose a commit or prevent writes.
    fn list_warnings(
        &mut self,
    ) -> impl Future<Output = Result<Vec<String>, SqlSessionError>> + Send {
        async { Ok(Vec::new()) }
    }
}

/// One statement of one effect, with its values.
pub(crate) struct BoundStatement {
    /// The effect's index in its transaction.
    pub effect_index: usize,
    pub queries: Arc<[CompiledQuery]>,
    pub statement_index: usize,
    pub values: Vec<BindValue>,
}

pub(crate) enum SqlSessionError {
    /// The database rejected the effect.
    Rejected(String),
    /// A lock conflict or a deadlock with another transaction.
    Contended(String),
    /// The connection or the server is currently unavailable.
    Unavailable(String),
}

impl BoundStatement {
    pub fn get_query(&self) -> &CompiledQuery {
        &self.queries[self.statement_index]
    }

    pub fn check_matched_row_count(&self, matched_rows: u64) -> Result<(), SqlSessionError> {
        if matched_rows == 1 || self.get_query().rows == ExpectedRows::Any {
            return Ok(());
        }
        Err(SqlSessionError::Rejected(format!(
            "it matched {matched_rows} rows and must match exactly one, so nothing was changed \
             (`rows = \"any\"` lifts that rule)"
        )))
    }
}

impl SqlSessionError {
    pub fn into_reason(self) -> String {
        let (Self::Rejected(reason) | Self::Contended(reason) | Self::Unavailable(reason)) = self;
        reason
    }
}
