//! SQLite, whose calls block and so run on Tokio's blocking threads.

use std::sync::Arc;

use hookonce_core::sql_template::{CompiledQuery, Dialect};
use parking_lot::Mutex;
use rusqlite::types::{Assign, Null};
use rusqlite::{
    Connection, ErrorCode, InterruptHandle, OpenFlags, OptionalExtension, Row, ToSql,
    params_from_iter,
};

use crate::database::UserDatabaseOptions;
use crate::precision::{Precision, TableColumn};
use crate::receipts::{self, DatabaseMarker, NewReceipt, StoredReceipt, build_receipts_ddl};
use crate::session::{BoundStatement, LOCK_TIMEOUT, SqlSession, SqlSessionError};
use crate::value::BindValue;

const WRITE_RECEIPT: &str = "
    INSERT INTO hookonce_receipts (id, total, version) VALUES (?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET repeats = repeats + 1,
      version = CASE WHEN id = ? THEN max(coalesce(version, ''), excluded.version) ELSE version END
    RETURNING id, total, version, repeats";

pub(crate) struct SqliteSession {
    connection: Arc<Mutex<Connection>>,
    interrupt: InterruptHandle,
}

impl SqlSession for SqliteSession {
    async fn open_connection(options: &UserDatabaseOptions) -> Result<Self, String> {
        let (_, path) = options.url.trim().split_once("://").unwrap_or_default();
        // A missing file is not created, because it indicates a mistyped path.
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags)
            .map_err(|_| format!("cannot open {path}; the database must exist and be writable"))?;
        let interrupt = connection.get_interrupt_handle();
        let session = Self { connection: Arc::new(Mutex::new(connection)), interrupt };
        let ready = session.run_blocking(|connection| {
            connection.busy_timeout(LOCK_TIMEOUT)?;
            connection.set_prepared_statement_cache_capacity(256);
            // EXTRA, because the user's journal mode is not changed and may require it.
            connection.execute_batch(
                "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON",
            )
        });
        ready.await.map_err(|error| format!("cannot use {path}: {error}"))?;
        Ok(session)
    }

    async fn find_receipts_table(&mut self) -> Result<bool, SqlSessionError> {
        self.run_blocking(|connection| {
            let exists = connection
                .prepare("SELECT 1 FROM pragma_table_info(?)")?
                .exists([receipts::TABLE_NAME])?;
            if exists {
                connection.execute_batch(receipts::PROBE_QUERY)?;
            }
            Ok(exists)
        })
        .await
    }

    async fn create_receipts_table(&mut self) -> Result<(), SqlSessionError> {
        Ok(self
            .run_blocking(|connection| {
                connection.execute_batch(&build_receipts_ddl(Dialect::Sqlite))
            })
            .await?)
    }

    async fn check_create_privilege(&mut self) -> Result<(), SqlSessionError> {
        self.check_write_privileges().await
    }

    /// SQLite opens a write-protected file read-only, without an error.
    async fn check_write_privileges(&mut self) -> Result<(), SqlSessionError> {
        if self.run_blocking(|connection| connection.is_readonly(rusqlite::MAIN_DB)).await? {
            return Err(SqlSessionError::Rejected("the database file is read-only".to_owned()));
        }
        Ok(())
    }

    async fn begin_with_receipts(
        &mut self,
        receipts: &[NewReceipt],
        marker: Option<&DatabaseMarker>,
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        let receipts = receipts.to_vec();
        let marker_id = marker.map(|marker| marker.id.clone());
        let written = self.run_blocking(move |connection| {
            connection.execute_batch("BEGIN IMMEDIATE")?;
            let mut upsert = connection.prepare_cached(WRITE_RECEIPT)?;
            let write_receipt = |receipt: NewReceipt| {
                let values = (receipt.id, receipt.total, receipt.version, &marker_id);
                upsert.query_one(values, decode_receipt)
            };
            receipts.into_iter().map(write_receipt).collect::<Result<_, _>>()
        });
        Ok(written.await?)
    }

    async fn list_columns(&mut self, table: &str) -> Result<Vec<TableColumn>, SqlSessionError> {
        let table = table
            .strip_prefix("main.")
            .unwrap_or(table)
            .trim_matches(['`', '"', '[', ']'])
            .to_owned();
        let columns = self.run_blocking(move |connection| {
            let mut select =
                connection.prepare_cached("SELECT name, upper(type) FROM pragma_table_info(?)")?;
            let decode_column = |row: &Row| {
                Ok(TableColumn {
                    name: row.get(0)?,
                    precision: get_precision(&row.get::<_, String>(1)?),
                })
            };
            select.query_map([table], decode_column)?.collect::<Result<_, _>>()
        });
        Ok(columns.await?)
    }

    async fn execute_statements(
        &mut self,
        calls: &Arc<[BoundStatement]>,
    ) -> Result<(), (usize, SqlSessionError)> {
        let calls = calls.clone();
        self.run_blocking(move |connection| {
            let mut calls = calls.iter().enumerate();
            calls.try_for_each(|(call_index, call)| {
                execute_statement(connection, call).map_err(|error| (call_index, error))
            })
        })
        .await
    }

    async fn commit_transaction(&mut self) -> Result<(), SqlSessionError> {
        Ok(self.run_blocking(|connection| connection.execute_batch("COMMIT")).await?)
    }

    async fn roll_back_transaction(&mut self) -> Result<(), SqlSessionError> {
        // Some errors have ended the transaction already.
        let roll_back = |connection: &Connection| match connection.is_autocommit() {
            true => Ok(()),
            false => connection.execute_batch("ROLLBACK"),
        };
        Ok(self.run_blocking(roll_back).await?)
    }

    async fn read_receipts(
        &mut self,
        ids: &[String],
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        let ids = ids.to_vec();
        let found = self.run_blocking(move |connection| {
            let mut select = connection
                .prepare_cached(&format!("{} WHERE id = ?", receipts::SELECT_RECEIPTS))?;
            let read_receipt = |id| select.query_one([id], decode_receipt).optional().transpose();
            ids.into_iter().filter_map(read_receipt).collect::<Result<_, _>>()
        });
        Ok(found.await?)
    }

    async fn list_balance_receipts(
        &mut self,
        after_id: &str,
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        let after_id = after_id.to_owned();
        let page = self.run_blocking(move |connection| {
            let mut select = connection.prepare_cached(&receipts::build_page_query("?"))?;
            select.query_map([after_id], decode_receipt)?.collect::<Result<_, _>>()
        });
        Ok(page.await?)
    }

    async fn check_query(&mut self, query: &CompiledQuery) -> Result<(), SqlSessionError> {
        let text = query.render_sql(|_| '?');
        Ok(self.run_blocking(move |connection| connection.prepare(&text).map(drop)).await?)
    }
}

impl SqliteSession {
    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> T + Send + 'static,
    ) -> T {
        let connection = self.connection.clone();
        let task = move || work(&connection.lock());
        match tokio::task::spawn_blocking(task).await {
            Ok(result) => result,
            // The runtime is shutting down, and is about to drop this task too.
            Err(error) if error.is_cancelled() => std::future::pending().await,
            Err(error) => std::panic::resume_unwind(error.into_panic()),
        }
    }
}

impl Drop for SqliteSession {
    /// A statement that exceeded the timeout would otherwise keep the database locked.
    fn drop(&mut self) {
        self.interrupt.interrupt();
    }
}

/// Applies SQLite's rules for type affinity. INTEGER and NUMERIC affinity convert text to a float.
fn get_precision(declared_type: &str) -> Precision {
    let other_affinities = ["CHAR", "CLOB", "TEXT", "BLOB", "REAL", "FLOA", "DOUB", "ANY"];
    let has_other_affinity = declared_type.is_empty()
        || other_affinities.iter().any(|part| declared_type.contains(part));
    if has_other_affinity && !declared_type.contains("INT") {
        Precision::Unchecked
    } else {
        Precision::Float
    }
}

fn decode_receipt(row: &Row) -> rusqlite::Result<StoredReceipt> {
    Ok(StoredReceipt {
        id: row.get(0)?,
        total: row.get(1)?,
        version: row.get(2)?,
        repeats: row.get(3)?,
    })
}

fn execute_statement(
    connection: &Connection,
    call: &BoundStatement,
) -> Result<(), SqlSessionError> {
    let mut statement = connection.prepare_cached(&call.get_query().render_sql(|_| '?'))?;
    let is_read_only = statement.readonly();
    let mut rows = statement.query(params_from_iter(&call.values))?;
    let mut returned_row_count = 0;
    while rows.next()?.is_some() {
        returned_row_count += 1;
    }
    call.check_matched_row_count(if is_read_only {
        returned_row_count
    } else {
        connection.changes()
    })
}

impl ToSql for BindValue {
    fn to_sql(&self, parameter: Assign) -> rusqlite::Result<()> {
        match self {
            BindValue::Null => Null.to_sql(parameter),
            BindValue::Bool(boolean) => boolean.to_sql(parameter),
            BindValue::Integer(number) => number.to_sql(parameter),
            // SQLite has no decimals. As text the digits survive, unless the column's type converts them.
            BindValue::Decimal(text) | BindValue::Text(text) | BindValue::Json(text) => {
                text.to_sql(parameter)
            }
        }
    }
}

impl From<rusqlite::Error> for SqlSessionError {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::*;
        let reason = error.to_string();
        match error.sqlite_error_code() {
            Some(DatabaseBusy | DatabaseLocked) => SqlSessionError::Contended(reason),
            Some(
                DiskFull
                | SystemIoFailure
                | CannotOpen
                | ReadOnly
                | DatabaseCorrupt
                | NotADatabase
                | OutOfMemory
                | FileLockingProtocolFailed
                | PermissionDenied,
            ) => SqlSessionError::Unavailable(reason),
            _ => SqlSessionError::Rejected(reason),
        }
    }
}
