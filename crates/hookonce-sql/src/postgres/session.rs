//! No session state outlives a transaction, so a pooler may assign each one to a different server session.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use futures_util::future::maybe_done;
use hookonce_core::sql_template::{CompiledQuery, Dialect};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error, Row, Statement};

use super::{access, describe_error, open_connection};
use crate::database::UserDatabaseOptions;
use crate::precision::{Precision, TableColumn};
use crate::receipts::{self, DatabaseMarker, NewReceipt, StoredReceipt, build_receipts_ddl};
use crate::session::{
    BoundStatement, IDLE_TRANSACTION_TIMEOUT, LOCK_TIMEOUT, SqlSession, SqlSessionError,
};
use crate::value::BindValue;

/// Serializes the transactions of all nodes. Their batches would otherwise deadlock on the user's rows, and
/// the server takes a second to detect each deadlock. The key is "hookrcpt" in ASCII.
const ACQUIRE_ADVISORY_LOCK: &str = "SELECT pg_advisory_xact_lock(7525356009630691444)";

const WRITE_RECEIPTS: &str = "
    INSERT INTO hookonce_receipts AS receipt (id, total, version) SELECT * FROM unnest($1, $2, $3)
    ON CONFLICT (id) DO UPDATE SET repeats = receipt.repeats + 1,
      version = CASE WHEN receipt.id = $4 THEN greatest(receipt.version, excluded.version)
                     ELSE receipt.version END
    RETURNING id, total, version, repeats";

/// Each column with the decimal places that it keeps, or NULL. A domain is resolved to its base type.
const SELECT_COLUMN_SCALES: &str = "
    WITH RECURSIVE typed (number, name, type_id, modifier) AS (
      SELECT attnum, attname::text, atttypid, atttypmod FROM pg_attribute
      WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
      UNION ALL SELECT number, name, typbasetype, typtypmod
      FROM typed JOIN pg_type ON pg_type.oid = type_id AND typtype = 'd')
    SELECT name, CASE WHEN type_id = 'money'::regtype THEN scale(0::money::numeric)
                      ELSE information_schema._pg_numeric_scale(type_id, modifier) END
    FROM typed JOIN pg_type ON pg_type.oid = type_id AND typtype <> 'd' ORDER BY number";

pub(crate) struct PostgresSession {
    client: Client,
    begin_sql: String,
}

impl SqlSession for PostgresSession {
    async fn open_connection(options: &UserDatabaseOptions) -> Result<Self, String> {
        let client = open_connection(&options.url).await.map_err(|error| error.to_string())?;
        // `statement_timeout` cancels work that the client has abandoned, so it must exceed
        // `options.timeout`.
        let begin = format!(
            "BEGIN;
             SET LOCAL idle_in_transaction_session_timeout = {};
             SET LOCAL statement_timeout = {};
             SELECT set_config('synchronous_commit', 'on', true)
               WHERE current_setting('synchronous_commit') IN ('off', 'local');
             {ACQUIRE_ADVISORY_LOCK};
             SET LOCAL lock_timeout = {}",
            IDLE_TRANSACTION_TIMEOUT.as_millis(),
            (options.timeout.as_millis() + 100).min(i32::MAX as u128),
            LOCK_TIMEOUT.as_millis(),
        );
        Ok(Self { client, begin_sql: begin })
    }

    async fn find_receipts_table(&mut self) -> Result<bool, SqlSessionError> {
        match self.client.batch_execute(receipts::PROBE_QUERY).await {
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => return Ok(false),
            result => result?,
        }
        access::require_visible_receipts(&self.client).await.map(|()| true)
    }

    async fn check_create_privilege(&mut self) -> Result<(), SqlSessionError> {
        access::check_create_privilege(&self.client).await
    }

    async fn check_write_privileges(&mut self) -> Result<(), SqlSessionError> {
        access::check_write_privileges(&self.client).await
    }

    async fn describe_exposure(&mut self) -> Result<Option<String>, SqlSessionError> {
        access::describe_exposure(&self.client).await
    }

    async fn create_receipts_table(&mut self) -> Result<(), SqlSessionError> {
        let statements =
            format!("{ACQUIRE_ADVISORY_LOCK}; {}", build_receipts_ddl(Dialect::Postgres));
        Ok(self.client.batch_execute(&statements).await?)
    }

    async fn begin_with_receipts(
        &mut self,
        receipts: &[NewReceipt],
        marker: Option<&DatabaseMarker>,
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        // Not pipelined with the receipts: if BEGIN itself were cancelled, they would commit alone.
        self.client
            .batch_execute(&self.begin_sql)
            .await
            .map_err(|error| SqlSessionError::Unavailable(describe_error(&error)))?;
        let ids: Vec<_> = receipts.iter().map(|receipt| receipt.id.as_str()).collect();
        let totals: Vec<_> = receipts.iter().map(|receipt| receipt.total).collect();
        let versions: Vec<_> = receipts.iter().map(|receipt| receipt.version.as_deref()).collect();
        let marker_id = marker.map(|marker| marker.id.as_str());
        let values: [(&(dyn ToSql + Sync), _); 4] = [
            (&ids, Type::TEXT_ARRAY),
            (&totals, Type::INT8_ARRAY),
            (&versions, Type::TEXT_ARRAY),
            (&marker_id, Type::TEXT),
        ];
        self.client.query_typed(WRITE_RECEIPTS, &values).await?.iter().map(decode_receipt).collect()
    }

    async fn list_columns(&mut self, table: &str) -> Result<Vec<TableColumn>, SqlSessionError> {
        let rows = self.client.query_typed(SELECT_COLUMN_SCALES, &[(&table, Type::TEXT)]).await?;
        let decode_column = |row: &Row| {
            let scale: Option<i32> = row.try_get(1)?;
            let precision =
                scale.map_or(Precision::Unchecked, |scale| Precision::Scale(scale.into()));
            Ok(TableColumn { name: row.try_get(0)?, precision })
        };
        rows.iter().map(decode_column).collect()
    }

    async fn execute_statements(
        &mut self,
        calls: &Arc<[BoundStatement]>,
    ) -> Result<(), (usize, SqlSessionError)> {
        // These close when they are dropped, which is before the transaction ends.
        let mut prepared = HashMap::new();
        for (call_index, call) in calls.iter().enumerate() {
            if let Entry::Vacant(entry) = prepared.entry(get_query_key(call)) {
                entry.insert(
                    self.prepare_query(call.get_query())
                        .await
                        .map_err(|error| (call_index, error))?,
                );
            }
        }
        // A request is sent on its first poll, so this pipelines all of them, in order, before any response
        // is read.
        let mut responses = Vec::with_capacity(calls.len());
        for call in calls.iter() {
            let mut response = Box::pin(maybe_done(
                self.client.execute_raw(&prepared[&get_query_key(call)], &call.values),
            ));
            let _ = futures_util::poll!(&mut response);
            responses.push(response);
        }
        for (call_index, (call, mut response)) in calls.iter().zip(responses).enumerate() {
            (&mut response).await;
            let matched = response.as_mut().take_output().expect("the reply was just awaited");
            matched
                .map_err(SqlSessionError::from)
                .and_then(|rows| call.check_matched_row_count(rows))
                .map_err(|error| (call_index, error))?;
        }
        Ok(())
    }

    async fn commit_transaction(&mut self) -> Result<(), SqlSessionError> {
        // A deferred constraint or trigger can reject the commit. After any other error the outcome is
        // unknown.
        self.client.batch_execute("COMMIT").await.map_err(|error| {
            match get_sqlstate_class(&error) {
                Some("22" | "23" | "40" | "42" | "55" | "P0") => error.into(),
                _ => SqlSessionError::Unavailable(describe_error(&error)),
            }
        })
    }

    async fn roll_back_transaction(&mut self) -> Result<(), SqlSessionError> {
        Ok(self.client.batch_execute("ROLLBACK").await?)
    }

    async fn check_query(&mut self, query: &CompiledQuery) -> Result<(), SqlSessionError> {
        self.client.batch_execute("BEGIN").await?;
        let result = self.check_in_transaction(query).await;
        self.roll_back_transaction().await?;
        result
    }

    async fn read_receipts(
        &mut self,
        ids: &[String],
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        let select = format!("{} WHERE id = ANY ($1)", receipts::SELECT_RECEIPTS);
        self.select_receipts(&select, (&ids, Type::TEXT_ARRAY)).await
    }

    async fn list_balance_receipts(
        &mut self,
        after_id: &str,
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        let select = receipts::build_page_query("$1");
        self.select_receipts(&select, (&after_id, Type::TEXT)).await
    }

    async fn list_warnings(&mut self) -> Result<Vec<String>, SqlSessionError> {
        let select_warnings = "
            SELECT 'the server runs with fsync off, so a power cut can lose effects'
              WHERE current_setting('fsync') = 'off'
            UNION ALL SELECT 'this server is a standby, which takes no writes' WHERE pg_is_in_recovery()";
        Ok(self
            .client
            .query_typed(select_warnings, &[])
            .await?
            .iter()
            .map(|row| row.get(0))
            .collect())
    }
}

impl PostgresSession {
    async fn select_receipts(
        &self,
        select: &str,
        parameter: (&(dyn ToSql + Sync), Type),
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        let rows = self.client.query_typed(select, &[parameter]).await?;
        // A policy may have changed since the connection was opened.
        access::require_visible_receipts(&self.client).await?;
        rows.iter().map(decode_receipt).collect()
    }

    async fn prepare_query(&self, query: &CompiledQuery) -> Result<Statement, SqlSessionError> {
        self.client.prepare(&render_query(query)).await.map_err(|error| match error.code() {
            Some(&SqlState::INDETERMINATE_DATATYPE | &SqlState::AMBIGUOUS_FUNCTION) => {
                SqlSessionError::Rejected(format!(
                    "{}; give the parameter a type, as in `:name::text` (in order they are :{})",
                    describe_error(&error),
                    query.parameters.join(", :"),
                ))
            }
            _ => error.into(),
        })
    }

    async fn check_in_transaction(&self, query: &CompiledQuery) -> Result<(), SqlSessionError> {
        let statement = self.prepare_query(query).await?;
        // Preparing does not check privileges, but EXPLAIN does. Its other errors are caused by the NULL
        // parameters.
        let nulls: Vec<_> = statement
            .params()
            .iter()
            .map(|parameter_type| (&BindValue::Null as _, parameter_type.clone()))
            .collect();
        match self.client.execute_typed(&format!("EXPLAIN {}", render_query(query)), &nulls).await {
            Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                Err(error.into())
            }
            _ => Ok(()),
        }
    }
}

fn decode_receipt(row: &Row) -> Result<StoredReceipt, SqlSessionError> {
    Ok(StoredReceipt {
        id: row.try_get(0)?,
        total: row.try_get(1)?,
        version: row.try_get(2)?,
        repeats: row.try_get(3)?,
    })
}

fn render_query(query: &CompiledQuery) -> String {
    query.render_sql(|index| format!("${}", index + 1))
}

/// Effects of one route share their queries, so the memory address identifies a query.
fn get_query_key(call: &BoundStatement) -> usize {
    std::ptr::from_ref(call.get_query()).addr()
}

fn get_sqlstate_class(error: &Error) -> Option<&str> {
    error.code()?.code().get(..2)
}

impl From<Error> for SqlSessionError {
    fn from(error: Error) -> Self {
        let reason = describe_error(&error);
        match (get_sqlstate_class(&error), error.code().map(SqlState::code)) {
            (Some("40"), _) | (_, Some("55P03")) => SqlSessionError::Contended(reason),
            (_, Some("57014")) => SqlSessionError::Rejected(reason),
            // The connection, a read-only server, resources, shutdown, and statement names that a pooler mixed up.
            (Some("08" | "25" | "26" | "53" | "57" | "58"), _) | (_, Some("42P05")) => {
                SqlSessionError::Unavailable(reason)
            }
            (Some(_), _) => SqlSessionError::Rejected(reason),
            (None, _) if reason.starts_with("error serializing parameter") => {
                SqlSessionError::Rejected(reason)
            }
            (None, _) => SqlSessionError::Unavailable(reason),
        }
    }
}
