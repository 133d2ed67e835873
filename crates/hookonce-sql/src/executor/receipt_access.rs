//! Reads and writes receipts without running any effect.

use std::slice;
use std::time::Duration;

use super::{SqlExecutor, find_written_receipt, run_with_timeout};
use crate::receipts::{NewReceipt, StoredReceipt};
use crate::session::{SqlSession, SqlSessionError};

/// The maximum number of ids in one SELECT.
const CHUNK_ID_COUNT: usize = 500;
/// One page of balance receipts can require a scan of all the receipts that have no `total`.
const PAGE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
enum ReceiptSelection<'a> {
    Ids(&'a [String]),
    BalancesAfter(&'a str),
}

impl<S: SqlSession> SqlExecutor<S> {
    pub async fn read_receipts(&mut self, ids: &[String]) -> Result<Vec<StoredReceipt>, String> {
        let mut distinct_ids = ids.to_vec();
        distinct_ids.sort_unstable();
        distinct_ids.dedup();
        let mut receipts = Vec::new();
        for chunk in distinct_ids.chunks(CHUNK_ID_COUNT) {
            receipts.extend(self.select_receipts(ReceiptSelection::Ids(chunk)).await?);
        }
        Ok(receipts)
    }

    pub async fn list_balance_receipts(
        &mut self,
        after_id: &str,
    ) -> Result<Vec<StoredReceipt>, String> {
        self.select_receipts(ReceiptSelection::BalancesAfter(after_id)).await
    }

    pub async fn write_receipt(
        &mut self,
        receipt: NewReceipt,
        commit: bool,
    ) -> Result<Option<StoredReceipt>, String> {
        let was_idle = self.idle_session.is_some();
        let result = match self.begin_receipt(&receipt).await {
            Err(SqlSessionError::Unavailable(_)) if was_idle => self.begin_receipt(&receipt).await,
            result => result,
        };
        let (mut session, written) = result.map_err(SqlSessionError::into_reason)?;
        if commit && written.repeats == 0 {
            // Not retried: the retry would report this call's own receipt as an earlier one.
            self.run_step_with_timeout(session.commit_transaction()).await.map_err(|error| {
                format!(
                    "the commit of receipt {} was not confirmed: {}",
                    receipt.id,
                    error.into_reason()
                )
            })?;
            self.idle_session = Some(session);
        } else if self.run_step_with_timeout(session.roll_back_transaction()).await.is_ok() {
            self.idle_session = Some(session);
        }
        Ok((written.repeats > 0).then(|| StoredReceipt { repeats: written.repeats - 1, ..written }))
    }

    /// Returns a session in the transaction that has written `receipt`, and the row as written.
    async fn begin_receipt(
        &mut self,
        receipt: &NewReceipt,
    ) -> Result<(S, StoredReceipt), SqlSessionError> {
        let mut session = self.take_session().await?;
        let written = self.begin_transaction(&mut session, slice::from_ref(receipt), None).await?;
        Ok((session, find_written_receipt(&written, &receipt.id)?.clone()))
    }

    async fn select_receipts(
        &mut self,
        selection: ReceiptSelection<'_>,
    ) -> Result<Vec<StoredReceipt>, String> {
        // The connection may have closed, or the table may have been dropped, while the session was idle.
        if let Some(session) = self.idle_session.take()
            && let Ok(receipts) = self.select_in_session(session, selection).await
        {
            return Ok(receipts);
        }
        let mut session = self.open_connection().await.map_err(SqlSessionError::into_reason)?;
        if !self.find_receipts_table(&mut session).await.map_err(SqlSessionError::into_reason)? {
            return Ok(Vec::new());
        }
        self.select_in_session(session, selection).await.map_err(SqlSessionError::into_reason)
    }

    async fn select_in_session(
        &mut self,
        mut session: S,
        selection: ReceiptSelection<'_>,
    ) -> Result<Vec<StoredReceipt>, SqlSessionError> {
        let receipts = match selection {
            ReceiptSelection::Ids(ids) => {
                self.run_step_with_timeout(session.read_receipts(ids)).await?
            }
            ReceiptSelection::BalancesAfter(after_id) => {
                run_with_timeout(PAGE_TIMEOUT, session.list_balance_receipts(after_id)).await?
            }
        };
        self.idle_session = Some(session);
        Ok(receipts)
    }
}
