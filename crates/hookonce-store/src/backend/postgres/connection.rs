//! [`Sql`] on one PostgreSQL connection, driven from the calling thread.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join, maybe_done, try_join_all};
use hookonce_core::settings::Secret;
use hookonce_sql::ConnectError;
use hookonce_sql::postgres::{describe_error, open_connection};
use tokio::runtime::Runtime;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, SimpleQueryMessage};

use super::values::{
    BorrowedParameter, BoxedParameter, EncodedParameter, bind_value, borrow_parameters,
    build_insert, translate_sql,
};
use crate::backend::sql::{Reader, Row, Sql, Value};
use crate::{Result, StoreError};

/// A server that does not respond within this time is treated as unavailable.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);

/// A migration reads whole tables.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(3600);

const PIPELINE_DEPTH_MAX: usize = 8;
const CONNECTION_LOST_MESSAGE: &str = "the connection was lost";

/// Every statement has an index to use. The planner would ignore it whenever a queue has just grown or
/// shrunk a thousandfold and the statistics are stale.
pub const SETUP_SQL: &str =
    "SET LOCAL search_path = hookonce; SET LOCAL jit = off; SET LOCAL enable_seqscan = off;
    SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off";

pub struct Connection {
    url: Secret,
    client: Option<Arc<Client>>,
    /// The statements whose responses have not been read.
    pipelined: Vec<BoxFuture<'static, Result<u64, tokio_postgres::Error>>>,
    /// Present until the drop.
    runtime: Option<Runtime>,
}

pub struct PostgresFailure {
    pub code: Option<SqlState>,
    /// It happened on a connection that had been used before.
    pub is_connection_reused: bool,
    error: StoreError,
}

impl From<PostgresFailure> for StoreError {
    fn from(failure: PostgresFailure) -> StoreError {
        failure.error
    }
}

pub type TypedQuery<'a> = (&'a str, &'a [BorrowedParameter<'a>]);

/// The responses to [`Connection::start_transaction`].
pub struct StartResponse {
    pub last_row: Vec<Option<String>>,
    pub rows: Vec<tokio_postgres::Row>,
}

impl Connection {
    pub fn open_connection(url: &Secret) -> Result<Connection> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = Some(runtime.map_err(|error| StoreError::Unavailable(error.to_string()))?);
        Ok(Connection { url: url.clone(), client: None, pipelined: Vec::new(), runtime })
    }

    pub fn close_connection(&mut self) {
        self.client = None;
        self.pipelined.clear();
        // The socket is closed by the connection's task, which runs only inside `block_on`.
        self.runtime.iter().for_each(|runtime| runtime.block_on(tokio::task::yield_now()));
    }

    /// Runs a script that starts a transaction, and then a query, connecting if need be.
    pub fn start_transaction(
        &mut self,
        script: &str,
        query: Option<TypedQuery>,
    ) -> Result<StartResponse, PostgresFailure> {
        let is_reused = self.client.is_some();
        if let (false, Some(runtime)) = (is_reused, &self.runtime) {
            self.client =
                Some(runtime.block_on(open_connection(self.url.expose())).map(Arc::new).map_err(
                    |error| {
                        let kind = if matches!(error, ConnectError::Url(_)) {
                            StoreError::Rejected
                        } else {
                            StoreError::Unavailable
                        };
                        PostgresFailure {
                            code: None,
                            is_connection_reused: is_reused,
                            error: kind(error.to_string()),
                        }
                    },
                )?);
        }
        let combined = async |client: &Client| {
            let rows = async {
                let Some((sql, values)) = query else { return Ok(Vec::new()) };
                client.query_typed(sql, values).await
            };
            // The script's error takes precedence, since the query's would only report the earlier failure.
            let (messages, rows) = join(client.simple_query(script), rows).await;
            Ok((messages?, rows?))
        };
        let (messages, rows) = self
            .call_client(combined)
            .map_err(|failure| PostgresFailure { is_connection_reused: is_reused, ..failure })?;
        let row = messages.iter().rev().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|column| row.get(column).map(String::from)).collect())
            }
            _ => None,
        });
        Ok(StartResponse { last_row: row.unwrap_or_default(), rows })
    }

    pub fn run_migration(&mut self, script: &str) -> Result<()> {
        let run = async |client: &Client| client.batch_execute(script).await;
        Ok(self.call_with_timeout(MIGRATION_TIMEOUT, run)?)
    }

    pub fn commit_transaction(&mut self, before: &str) -> Result<()> {
        self.execute_script(&format!("{before} COMMIT"))
    }

    pub fn query_typed(
        &mut self,
        sql: &str,
        values: &[BorrowedParameter],
    ) -> Result<Vec<tokio_postgres::Row>> {
        Ok(self.call_client(async |client| client.query_typed(sql, values).await)?)
    }

    /// Does not wait for the response, so the server executes it while the next statement is prepared.
    pub fn pipeline_statement(&mut self, sql: String, values: Vec<BoxedParameter>) -> Result<()> {
        let values =
            values.into_iter().map(EncodedParameter::from_parameter).collect::<Result<Vec<_>>>()?;
        if self.pipelined.len() >= PIPELINE_DEPTH_MAX {
            self.call_client(async |_| Ok(()))?;
        }
        let (Some(runtime), Some(client)) = (&self.runtime, self.client.clone()) else {
            return Err(StoreError::Unavailable(CONNECTION_LOST_MESSAGE.into()));
        };
        let mut statement = Box::pin(maybe_done(async move {
            let typed = values.iter().map(|(value, kind)| (value as _, kind.clone()));
            client.execute_typed(&sql, &typed.collect::<Vec<_>>()).await
        }));
        // The first poll passes it to the connection's task, which sends it during `yield_now`.
        runtime.block_on(async {
            let _ = futures_util::poll!(&mut statement);
            tokio::task::yield_now().await;
        });
        self.pipelined.push(Box::pin(async move {
            (&mut statement).await;
            statement.as_mut().take_output().expect("it was just awaited")
        }));
        Ok(())
    }

    /// Also fails if any pipelined statement before it failed.
    fn call_client<T>(
        &mut self,
        call: impl AsyncFnOnce(&Client) -> Result<T, tokio_postgres::Error>,
    ) -> Result<T, PostgresFailure> {
        self.call_with_timeout(RESPONSE_TIMEOUT, call)
    }

    fn call_with_timeout<T>(
        &mut self,
        timeout: Duration,
        call: impl AsyncFnOnce(&Client) -> Result<T, tokio_postgres::Error>,
    ) -> Result<T, PostgresFailure> {
        let build_failure = |code, message| PostgresFailure {
            code,
            is_connection_reused: false,
            error: StoreError::Unavailable(message),
        };
        let (Some(runtime), Some(client)) = (&self.runtime, &self.client) else {
            return Err(build_failure(None, CONNECTION_LOST_MESSAGE.into()));
        };
        let earlier = try_join_all(self.pipelined.drain(..));
        let combined = async {
            let (earlier, result) = join(earlier, call(client)).await;
            earlier.and(result)
        };
        match runtime.block_on(async { tokio::time::timeout(timeout, combined).await }) {
            Ok(result) => {
                result.map_err(|error| build_failure(error.code().cloned(), describe_error(&error)))
            }
            Err(_) => {
                Err(build_failure(None, format!("PostgreSQL did not answer within {timeout:?}")))
            }
        }
    }
}

impl Drop for Connection {
    /// A plain drop would panic when it happens inside another runtime.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Sql for Connection {
    fn query_rows(
        &mut self,
        sql: &str,
        values: &[Value],
        on_row: &mut dyn FnMut(&mut Row) -> Result<()>,
    ) -> Result<()> {
        let bound: Vec<_> = values.iter().map(bind_value).collect();
        self.query_typed(&translate_sql(sql, values), &borrow_parameters(&bound))?
            .iter()
            .try_for_each(|row| on_row(&mut Row::new(row)))
    }

    fn execute_statement(&mut self, sql: &str, values: &[Value]) -> Result<u64> {
        if values.iter().any(|value| matches!(value, Value::Ints([]))) {
            return Ok(0);
        }
        let sql = translate_sql(sql, values);
        let bound = values.iter().map(bind_value).collect::<Vec<_>>();
        Ok(self.call_client(async |client| {
            client.execute_typed(&sql, &borrow_parameters(&bound)).await
        })?)
    }

    fn insert_rows(&mut self, table: &str, columns: &str, values: &[Value]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        let (sql, bound) = build_insert(table, columns, values);
        self.pipeline_statement(sql, bound)
    }

    fn execute_script(&mut self, sql: &str) -> Result<()> {
        Ok(self.call_client(async |client| client.batch_execute(sql).await)?)
    }
}

impl Reader for Connection {
    fn begin_snapshot(&mut self) -> Result<()> {
        self.start_transaction(
            &format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {SETUP_SQL}"),
            None,
        )?;
        Ok(())
    }

    fn end_snapshot(&mut self) -> Result<()> {
        self.execute_script("ROLLBACK")
    }
}
