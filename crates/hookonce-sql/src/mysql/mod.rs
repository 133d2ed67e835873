//! MySQL and MariaDB.

mod bind;
mod columns;
mod connect;
mod storage_engines;

use std::collections::HashSet;
use std::sync::Arc;

use hookonce_core::sql_template::{CompiledQuery, Dialect};
use mysql_async::consts::ColumnType::{
    self, MYSQL_TYPE_DATE, MYSQL_TYPE_DATETIME, MYSQL_TYPE_TIMESTAMP,
};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Error, Row, from_row_opt};

use crate::database::UserDatabaseOptions;
use crate::database_url::format_error_chain;
use crate::precision::TableColumn;
use crate::receipts::{self, DatabaseMarker, NewReceipt, StoredReceipt, build_receipts_ddl};
use crate::session::{BoundStatement, SqlSession, SqlSessionError};

const NO_SUCH_TABLE: u16 = 1146;
const BAD_VALUE: u16 = 1292;
const TEMPORAL_TYPES: [ColumnType; 3] =
    [MYSQL_TYPE_DATE, MYSQL_TYPE_DATETIME, MYSQL_TYPE_TIMESTAMP];

pub(crate) struct MySqlSession {
    connection: Conn,
    /// The `targets` whose tables are verified to be transactional.
    verified_targets: HashSet<Vec<String>>,
}

impl SqlSession for MySqlSession {
    async fn open_connection(options: &UserDatabaseOptions) -> Result<Self, String> {
        let connection =
            connect::open_connection(options).await.map_err(|error| error.to_string())?;
        Ok(Self { connection, verified_targets: HashSet::new() })
    }

    async fn find_receipts_table(&mut self) -> Result<bool, SqlSessionError> {
        match self.connection.query_drop(receipts::PROBE_QUERY).await {
            Err(error) if get_error_code(&error) == Some(NO_SUCH_TABLE) => return Ok(false),
            result => result?,
        }
        self.verify_transactional(&[receipts::TABLE_NAME.to_owned()]).await.map(|()| true)
    }

    async fn create_receipts_table(&mut self) -> Result<(), SqlSessionError> {
        Ok(self.connection.query_drop(build_receipts_ddl(Dialect::MySql)).await?)
    }

    /// The server checks privileges when it prepares a statement.
    async fn check_create_privilege(&mut self) -> Result<(), SqlSessionError> {
        Ok(self.connection.prep(build_receipts_ddl(Dialect::MySql)).await.map(drop)?)
    }

    async fn check_write_privileges(&mut self) -> Result<(), SqlSessionError> {
        let upsert = "INSERT INTO hookonce_receipts (id, total, version) VALUES (?, ?, ?)
                      ON DUPLICATE KEY UPDATE repeats = repeats + 1, version = version";
        Ok(self.connection.prep(upsert).await.map(drop)?)
    }

    async fn begin_with_receipts(
        &mut self,
        receipts: &[NewReceipt],
        marker: Option<&DatabaseMarker>,
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        let mut rows: Vec<_> = receipts.iter().map(format_row).collect();
        // All nodes lock receipts in the same order, to avoid deadlocks.
        rows.sort_unstable();
        let mut upsert = format!(
            "INSERT INTO hookonce_receipts (id, total, version) VALUES {} ON DUPLICATE KEY UPDATE repeats = repeats + 1",
            rows.join(","),
        );
        if let Some(marker) = marker {
            upsert += &format!(
                ", version = IF(id = {}, GREATEST(COALESCE(version, ''), '{}'), version)",
                format_id(&marker.id),
                receipts::format_stamp(marker.stamp),
            );
        }
        self.connection.query_drop("BEGIN").await?;
        self.connection.query_drop(upsert).await?;
        let select = build_select(receipts.iter().map(|receipt| receipt.id.as_str()));
        self.connection.query(select).await?.into_iter().map(decode_receipt).collect()
    }

    async fn list_columns(&mut self, table: &str) -> Result<Vec<TableColumn>, SqlSessionError> {
        columns::list_columns(&mut self.connection, table).await
    }

    async fn execute_statements(
        &mut self,
        calls: &Arc<[BoundStatement]>,
    ) -> Result<(), (usize, SqlSessionError)> {
        for (call_index, call) in calls.iter().enumerate() {
            self.execute_statement(call).await.map_err(|error| (call_index, error))?;
        }
        Ok(())
    }

    async fn commit_transaction(&mut self) -> Result<(), SqlSessionError> {
        // MySQL has no deferred constraints, so an error here is not caused by an effect, and does not
        // prove a rollback.
        self.connection
            .query_drop("COMMIT")
            .await
            .map_err(|error| SqlSessionError::Unavailable(describe_error(&error)))
    }

    async fn roll_back_transaction(&mut self) -> Result<(), SqlSessionError> {
        Ok(self.connection.query_drop("ROLLBACK").await?)
    }

    async fn check_query(&mut self, query: &CompiledQuery) -> Result<(), SqlSessionError> {
        self.connection.prep(query.render_sql(|_| '?')).await?;
        self.verify_transactional(&query.target_names).await
    }

    async fn read_receipts(
        &mut self,
        ids: &[String],
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        let select = build_select(ids.iter().map(String::as_str));
        self.connection.query(select).await?.into_iter().map(decode_receipt).collect()
    }

    async fn list_balance_receipts(
        &mut self,
        after_id: &str,
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        let rows = self.connection.exec(receipts::build_page_query("?"), (after_id,)).await?;
        rows.into_iter().map(decode_receipt).collect()
    }

    async fn list_warnings(&mut self) -> Result<Vec<String>, SqlSessionError> {
        let select_warnings = "
            SELECT 'innodb_flush_log_at_trx_commit is off, so a power cut can lose effects; set it to 1'
              FROM DUAL WHERE @@innodb_flush_log_at_trx_commit IN (0, 2)
            UNION ALL SELECT 'this server is read-only' FROM DUAL WHERE @@read_only";
        Ok(self.connection.query(select_warnings).await?)
    }
}

impl MySqlSession {
    async fn verify_transactional(&mut self, targets: &[String]) -> Result<(), SqlSessionError> {
        if !self.verified_targets.contains(targets) {
            storage_engines::require_transactions(&mut self.connection, targets).await?;
            self.verified_targets.insert(targets.to_vec());
        }
        Ok(())
    }

    async fn execute_statement(&mut self, call: &BoundStatement) -> Result<(), SqlSessionError> {
        self.verify_transactional(&call.get_query().target_names).await?;
        if !bind::has_time(call) {
            return call
                .check_matched_row_count(self.execute_and_count_rows(call, |_| false).await?);
        }
        // MySQL reports which parameters are temporal. MariaDB shows it only by an error, or in a SELECT by
        // a warning. In both cases the statement is rolled back and rerun with the values converted.
        let statement = self.connection.prep(call.get_query().render_sql(|_| '?')).await?;
        let is_time = |index: usize| {
            statement
                .params()
                .get(index)
                .is_some_and(|param| TEMPORAL_TYPES.contains(&param.column_type()))
        };
        self.connection.query_drop("SAVEPOINT hookonce_statement").await?;
        let matched = match self.execute_and_count_rows(call, is_time).await {
            Ok(_) if self.has_time_warning().await? => {
                self.connection.query_drop("ROLLBACK TO hookonce_statement").await?;
                self.execute_and_count_rows(call, |_| true).await
            }
            Err(error) if get_error_code(&error) == Some(BAD_VALUE) => {
                self.execute_and_count_rows(call, |_| true).await
            }
            result => result,
        };
        call.check_matched_row_count(matched?)
    }

    /// Whether the last statement truncated a text value while parsing it as a time.
    async fn has_time_warning(&mut self) -> Result<bool, Error> {
        if self.connection.get_warnings() == 0 {
            return Ok(false);
        }
        let warnings: Vec<(String, u16, String)> = self.connection.query("SHOW WARNINGS").await?;
        Ok(warnings.iter().any(|(_, code, message)| *code == BAD_VALUE && message.contains("time")))
    }

    async fn execute_and_count_rows(
        &mut self,
        call: &BoundStatement,
        expects_time: impl Fn(usize) -> bool,
    ) -> Result<u64, Error> {
        let (text, values) = bind::bind_statement(call, expects_time);
        let result = self.connection.exec_iter(text, values).await?;
        if !result.columns_ref().is_empty() {
            return result.reduce_and_drop(0, |count, _: Row| count + 1).await;
        }
        let affected = result.affected_rows();
        // Only a statement that can write several rows reports its "Records".
        let records = result
            .info()
            .strip_prefix("Records: ")
            .and_then(|rest| rest.split(' ').next()?.parse().ok());
        result.drop_result().await?;
        Ok(if call.get_query().overwrites_rows {
            records.unwrap_or(affected.min(1))
        } else {
            affected
        })
    }
}

/// Ids are sent as hexadecimal literals, because a prepared statement for each batch size would fill the
/// server's cache.
fn format_id(id: &str) -> String {
    format!("x'{}'", hex::encode(id))
}

fn format_row(receipt: &NewReceipt) -> String {
    let total = receipt.total.map_or_else(|| "NULL".to_owned(), |total| total.to_string());
    let version = match &receipt.version {
        Some(version) => format!("_utf8mb4 x'{}'", hex::encode(version)),
        None => "NULL".to_owned(),
    };
    format!("({},{total},{version})", format_id(&receipt.id))
}

fn build_select<'a>(ids: impl Iterator<Item = &'a str>) -> String {
    let literals: Vec<_> = ids.map(format_id).collect();
    format!("{} WHERE id IN ({})", receipts::SELECT_RECEIPTS, literals.join(","))
}

fn decode_receipt(row: Row) -> Result<StoredReceipt, SqlSessionError> {
    match from_row_opt(row) {
        Ok((id, total, version, repeats)) => Ok(StoredReceipt { id, total, version, repeats }),
        Err(_) => Err(SqlSessionError::Rejected("its columns have other types".to_owned())),
    }
}

fn get_error_code(error: &Error) -> Option<u16> {
    match error {
        Error::Server(error) => Some(error.code),
        _ => None,
    }
}

fn describe_error(error: &Error) -> String {
    match error {
        Error::Server(error) => format!("{} (error {})", error.message, error.code),
        other => format_error_chain(other),
    }
}

impl From<Error> for SqlSessionError {
    fn from(error: Error) -> Self {
        use mysql_async::DriverError::{PacketTooLarge, StmtParamsMismatch};
        let reason = describe_error(&error);
        match &error {
            Error::Server(error) => match error.code {
                // A row changed under the snapshot, a lock wait timed out, a deadlock.
                1020 | 1205 | 1213 => SqlSessionError::Contended(reason),
                // A packet over `max_allowed_packet`, which would be just as large next time.
                1153 => SqlSessionError::Rejected(reason),
                // A full disk or table, no memory, a read-only server, a killed connection.
                1021 | 1037 | 1041 | 1114 | 1290 | 1792 | 1836 | 1927 => {
                    SqlSessionError::Unavailable(reason)
                }
                _ if error.state.starts_with("08") => SqlSessionError::Unavailable(reason),
                _ => SqlSessionError::Rejected(reason),
            },
            Error::Driver(PacketTooLarge | StmtParamsMismatch { .. }) => {
                SqlSessionError::Rejected(reason)
            }
            _ if reason.contains("acket is larger than") => SqlSessionError::Rejected(reason),
            _ => SqlSessionError::Unavailable(reason),
        }
    }
}
