//! Owns the connection to one database, and applies a timeout to every operation on it.

mod batch;
mod receipt_access;

use std::time::Duration;

use hookonce_core::sql_template::CompiledQuery;
use tokio::time::timeout;

use crate::database::{ReceiptsTable, SqlCheckReport, UserDatabaseOptions};
use crate::receipts::{self, DatabaseMarker, NewReceipt, StoredReceipt};
use crate::session::{SqlSession, SqlSessionError};

pub(crate) struct SqlExecutor<S> {
    options: UserDatabaseOptions,
    /// A session that is outside a transaction and has found the receipts table.
    idle_session: Option<S>,
    /// The maximum number of effects in the next transaction. It shrinks after a failure and then doubles,
    /// which keeps the re-executed work linear however many effects fail.
    batch_size: usize,
}

impl<S: SqlSession> SqlExecutor<S> {
    pub fn new(options: UserDatabaseOptions) -> Self {
        Self { options, idle_session: None, batch_size: batch::BATCH_SIZE_MAX }
    }

    pub async fn check_setup(
        &mut self,
        queries: &[&CompiledQuery],
    ) -> Result<SqlCheckReport, String> {
        let mut session = self.open_connection().await.map_err(SqlSessionError::into_reason)?;
        let receipts_table =
            self.check_receipts_table(&mut session).await.map_err(SqlSessionError::into_reason);
        let exposure = self
            .run_step_with_timeout(session.describe_exposure())
            .await
            .map_err(SqlSessionError::into_reason)?;
        let mut statements = Vec::new();
        for query in queries {
            statements.push(
                self.run_step_with_timeout(session.check_query(query))
                    .await
                    .map_err(SqlSessionError::into_reason),
            );
        }
        let warnings = self
            .run_step_with_timeout(session.list_warnings())
            .await
            .map_err(SqlSessionError::into_reason)?;
        Ok(SqlCheckReport { receipts_table, exposure, statements, warnings })
    }

    async fn check_receipts_table(
        &self,
        session: &mut S,
    ) -> Result<ReceiptsTable, SqlSessionError> {
        if self.find_receipts_table(session).await? {
            self.run_step_with_timeout(session.check_write_privileges())
                .await
                .map_err(to_unusable_table)?;
            return Ok(ReceiptsTable::Present);
        }
        self.run_step_with_timeout(session.check_create_privilege()).await.map_err(|fault| {
            let cause = format!("it is missing and cannot be created: {}", fault.into_reason());
            SqlSessionError::Unavailable(receipts::describe_unusable_table(&cause))
        })?;
        Ok(ReceiptsTable::Creatable)
    }

    async fn take_session(&mut self) -> Result<S, SqlSessionError> {
        match self.idle_session.take() {
            Some(session) => Ok(session),
            None => self.open_session().await,
        }
    }

    /// Connects, and creates the receipts table if it is missing.
    async fn open_session(&self) -> Result<S, SqlSessionError> {
        let mut session = self.open_connection().await?;
        if !self.find_receipts_table(&mut session).await? {
            self.run_step_with_timeout(session.create_receipts_table())
                .await
                .map_err(to_unusable_table)?;
            // Another role may have created it first.
            self.find_receipts_table(&mut session).await?;
        }
        Ok(session)
    }

    async fn open_connection(&self) -> Result<S, SqlSessionError> {
        self.run_step_with_timeout(async {
            S::open_connection(&self.options).await.map_err(SqlSessionError::Unavailable)
        })
        .await
    }

    async fn find_receipts_table(&self, session: &mut S) -> Result<bool, SqlSessionError> {
        self.run_step_with_timeout(session.find_receipts_table()).await.map_err(to_unusable_table)
    }

    async fn begin_transaction(
        &self,
        session: &mut S,
        receipts: &[NewReceipt],
        marker: Option<&DatabaseMarker>,
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        self.run_step_with_timeout(session.begin_with_receipts(receipts, marker)).await.map_err(
            |fault| match fault {
                SqlSessionError::Rejected(_) => to_unusable_table(fault),
                other => other,
            },
        )
    }

    async fn run_step_with_timeout<T>(
        &self,
        step: impl Future<Output = Result<T, SqlSessionError>>,
    ) -> Result<T, SqlSessionError> {
        run_with_timeout(self.options.timeout, step).await
    }
}

async fn run_with_timeout<T>(
    limit: Duration,
    step: impl Future<Output = Result<T, SqlSessionError>>,
) -> Result<T, SqlSessionError> {
    let timed_out =
        |_| Err(SqlSessionError::Unavailable(format!("the database did not answer in {limit:?}")));
    timeout(limit, step).await.unwrap_or_else(timed_out)
}

/// An error on the receipts table is not caused by an effect, so it must not consume attempts.
fn to_unusable_table(fault: SqlSessionError) -> SqlSessionError {
    SqlSessionError::Unavailable(receipts::describe_unusable_table(&fault.into_reason()))
}

/// Returns the row `id` from the result of `begin_transaction`.
fn find_written_receipt<'a>(
    written: &'a [StoredReceipt],
    id: &str,
) -> Result<&'a StoredReceipt, SqlSessionError> {
    written.iter().find(|receipt| receipt.id == id).ok_or_else(build_unreadable_row_error)
}

fn build_unreadable_row_error() -> SqlSessionError {
    SqlSessionError::Unavailable(receipts::describe_unusable_table(
        "a row written to it cannot be read back",
    ))
}
