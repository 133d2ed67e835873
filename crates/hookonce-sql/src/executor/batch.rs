//! Divides a batch into transactions, so that effects share commits but not failures.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::{SqlExecutor, build_unreadable_row_error, find_written_receipt};
use crate::database::{BatchResult, SqlEffect, SqlEffectOutcome};
use crate::receipts::{DatabaseMarker, NewReceipt, StoredReceipt};
use crate::session::{BoundStatement, SqlSession, SqlSessionError};
use crate::{precision, value};

/// The maximum number of effects in one transaction.
pub(super) const BATCH_SIZE_MAX: usize = 512;
/// A transaction locks the user's rows, so `batch_size` is reduced after one that takes longer than this.
const TRANSACTION_DURATION_TARGET: Duration = Duration::from_millis(250);

/// The state that the transactions of one `apply` call share.
struct BatchState<'a> {
    marker: Option<&'a DatabaseMarker>,
    /// The marker's `repeats` after the last confirmed commit.
    transaction_count: Option<i64>,
    /// The effects whose COMMIT got no response and is still unresolved, each with that error.
    unknown_causes: HashMap<&'a str, String>,
}

/// How a transaction ended, if no step returned an error.
enum Completion {
    Committed(Vec<SqlEffectOutcome>),
    DatabaseBehind,
    /// The statements were still running at the timeout.
    TimedOut,
}

/// Why a transaction did not commit, and the index of the effect that caused it, if known.
struct TransactionFailure {
    error: SqlSessionError,
    failed_effect_index: Option<usize>,
}

impl From<SqlSessionError> for TransactionFailure {
    fn from(fault: SqlSessionError) -> Self {
        Self { error: fault, failed_effect_index: None }
    }
}

impl<S: SqlSession> SqlExecutor<S> {
    pub async fn apply_effects(
        &mut self,
        effects: &[SqlEffect],
        marker: Option<&DatabaseMarker>,
    ) -> BatchResult {
        let apply_start = Instant::now();
        let mut state =
            BatchState { marker, transaction_count: None, unknown_causes: HashMap::new() };
        let mut outcomes = Vec::with_capacity(effects.len());
        // Reconnect once: the connection may have closed while idle, or only a response was lost.
        let mut may_reconnect = true;
        while outcomes.len() < effects.len() {
            let batch = take_distinct_prefix(&effects[outcomes.len()..], self.batch_size);
            let transaction_start = Instant::now();
            match self.run_transaction(batch, &mut state).await {
                Ok(Completion::Committed(committed)) => {
                    self.adjust_batch_size(committed.len(), transaction_start.elapsed());
                    outcomes.extend(committed);
                }
                Ok(Completion::DatabaseBehind) => {
                    outcomes.resize(effects.len(), SqlEffectOutcome::DatabaseBehind)
                }
                Ok(Completion::TimedOut) => {
                    let reason = format!(
                        "its statements took over {:?}, the destination's timeout",
                        self.options.timeout
                    );
                    // The slow effect is unknown. Index 1 makes the next transaction run the first effect
                    // alone.
                    let failure = TransactionFailure {
                        error: SqlSessionError::Rejected(reason),
                        failed_effect_index: Some(1),
                    };
                    outcomes.extend(self.isolate_failure(failure, batch.len()));
                }
                Err(TransactionFailure { error: SqlSessionError::Unavailable(cause), .. }) => {
                    if !std::mem::take(&mut may_reconnect)
                        || apply_start.elapsed() > self.options.timeout
                    {
                        outcomes.resize(
                            effects.len(),
                            SqlEffectOutcome::Unreachable { cause, is_unknown: false },
                        );
                    }
                }
                Err(failure) => outcomes.extend(self.isolate_failure(failure, batch.len())),
            }
            if apply_start.elapsed() > self.options.timeout {
                let reason = "the deliveries before it took up the destination's timeout";
                outcomes.resize(effects.len(), SqlEffectOutcome::Deferred(reason.to_owned()));
            }
        }
        for (effect, outcome) in effects.iter().zip(&mut outcomes) {
            if let Some(cause) = state.unknown_causes.get(effect.id.as_str()) {
                *outcome = SqlEffectOutcome::Unreachable { cause: cause.clone(), is_unknown: true };
            }
        }
        BatchResult { outcomes, transaction_count: state.transaction_count }
    }

    fn adjust_batch_size(&mut self, effect_count: usize, duration: Duration) {
        let next_size = if duration > TRANSACTION_DURATION_TARGET {
            effect_count / 2
        } else {
            self.batch_size.max(effect_count * 2)
        };
        self.batch_size = next_size.clamp(1, BATCH_SIZE_MAX);
    }

    /// Returns the outcomes that a failed transaction determines, and sets `batch_size` to isolate the
    /// failure.
    fn isolate_failure(
        &mut self,
        TransactionFailure { error: fault, failed_effect_index }: TransactionFailure,
        effect_count: usize,
    ) -> Vec<SqlEffectOutcome> {
        // An error is attributed to an effect only if it is first in its transaction, so that no other
        // effect can be the cause.
        let is_first = effect_count == 1 || failed_effect_index == Some(0);
        self.batch_size = failed_effect_index.unwrap_or(effect_count / 2).max(1);
        match fault {
            SqlSessionError::Rejected(reason) if is_first => vec![SqlEffectOutcome::Failed(reason)],
            SqlSessionError::Contended(reason) if is_first => {
                vec![SqlEffectOutcome::Deferred(reason)]
            }
            SqlSessionError::Contended(reason) if failed_effect_index.is_none() => {
                vec![SqlEffectOutcome::Deferred(reason); effect_count]
            }
            _ => Vec::new(),
        }
    }

    async fn run_transaction<'a>(
        &mut self,
        effects: &'a [SqlEffect],
        state: &mut BatchState<'a>,
    ) -> Result<Completion, TransactionFailure> {
        let mut session = self.take_session().await?;
        let result = self.run_steps(&mut session, effects, state).await;
        let reusable = match &result {
            Ok(Completion::Committed(_)) => true,
            Ok(Completion::TimedOut)
            | Err(TransactionFailure { error: SqlSessionError::Unavailable(_), .. }) => false,
            Ok(Completion::DatabaseBehind) | Err(_) => {
                self.run_step_with_timeout(session.roll_back_transaction()).await.is_ok()
            }
        };
        self.idle_session = reusable.then_some(session);
        result
    }

    async fn run_steps<'a>(
        &self,
        session: &mut S,
        effects: &'a [SqlEffect],
        state: &mut BatchState<'a>,
    ) -> Result<Completion, TransactionFailure> {
        let mut receipts: Vec<_> = effects.iter().map(NewReceipt::for_effect).collect();
        receipts
            .extend(state.marker.map(|marker| NewReceipt::for_marker(&marker.id, marker.stamp)));
        let written = self.begin_transaction(session, &receipts, state.marker).await?;
        let mut transaction_count = None;
        if let Some(marker) = state.marker {
            // A missing row has just been inserted with `repeats` 0, so it fails this check too.
            let count = find_written_receipt(&written, &marker.id)?.repeats;
            if count <= marker.transaction_count_min.max(state.transaction_count.unwrap_or(0)) {
                return Ok(Completion::DatabaseBehind);
            }
            transaction_count = Some(count);
        }
        let outcomes = derive_outcomes(effects, &written)?;
        // `begin_with_receipts` waited for any earlier transaction, so a new receipt proves that it rolled back.
        for (effect, outcome) in effects.iter().zip(&outcomes) {
            if *outcome == SqlEffectOutcome::Applied {
                state.unknown_causes.remove(effect.id.as_str());
            }
        }
        let calls = bind_effects(effects, &outcomes)?;
        let run_calls = async {
            precision::check_calls(session, &calls).await?;
            session.execute_statements(&calls).await
        };
        let Ok(result) = timeout(self.options.timeout, run_calls).await else {
            return Ok(Completion::TimedOut);
        };
        result.map_err(|(call_index, fault)| attribute_failure(&calls[call_index], fault))?;
        let ids = effects.iter().map(|effect| effect.id.as_str());
        if let Err(fault) = self.run_step_with_timeout(session.commit_transaction()).await {
            if let SqlSessionError::Unavailable(cause) = &fault {
                state.unknown_causes.extend(ids.map(|id| (id, cause.clone())));
            }
            return Err(fault.into());
        }
        for id in ids {
            state.unknown_causes.remove(id);
        }
        state.transaction_count = transaction_count;
        Ok(Completion::Committed(outcomes))
    }
}

/// Returns the longest prefix of at most `count_max` effects with distinct ids. A duplicate goes into the
/// next transaction, where it finds the first receipt.
fn take_distinct_prefix(effects: &[SqlEffect], count_max: usize) -> &[SqlEffect] {
    let mut seen = HashSet::new();
    &effects[..effects.iter().take(count_max).take_while(|effect| seen.insert(&effect.id)).count()]
}

fn derive_outcomes(
    effects: &[SqlEffect],
    receipts: &[StoredReceipt],
) -> Result<Vec<SqlEffectOutcome>, SqlSessionError> {
    let by_id: HashMap<_, _> = receipts.iter().map(|receipt| (&receipt.id, receipt)).collect();
    let outcome = |effect: &SqlEffect| match by_id.get(&effect.id) {
        None => Err(build_unreadable_row_error()),
        Some(StoredReceipt { repeats: 0, .. }) => Ok(SqlEffectOutcome::Applied),
        Some(receipt) if receipt.total == effect.total => Ok(SqlEffectOutcome::AlreadyApplied),
        Some(receipt) => Ok(SqlEffectOutcome::InDoubt { receipt_total: receipt.total }),
    };
    effects.iter().map(outcome).collect()
}

/// Values are read only after the receipts, so an already applied effect is never reported as failed.
fn bind_effects(
    effects: &[SqlEffect],
    outcomes: &[SqlEffectOutcome],
) -> Result<Arc<[BoundStatement]>, TransactionFailure> {
    let mut calls = Vec::with_capacity(effects.len());
    let unapplied = effects
        .iter()
        .enumerate()
        .filter(|(effect_index, _)| outcomes[*effect_index] == SqlEffectOutcome::Applied);
    for (effect_index, effect) in unapplied {
        let values = value::read_parameters(&effect.body, &effect.queries).map_err(|reason| {
            TransactionFailure {
                error: SqlSessionError::Rejected(reason),
                failed_effect_index: Some(effect_index),
            }
        })?;
        calls.extend(values.into_iter().enumerate().map(|(statement, values)| BoundStatement {
            effect_index,
            queries: effect.queries.clone(),
            statement_index: statement,
            values,
        }));
    }
    Ok(calls.into())
}

fn attribute_failure(call: &BoundStatement, fault: SqlSessionError) -> TransactionFailure {
    let fault = match fault {
        SqlSessionError::Rejected(reason) => SqlSessionError::Rejected(format!(
            "statement {} failed: {reason}",
            call.statement_index + 1
        )),
        other => other,
    };
    TransactionFailure { error: fault, failed_effect_index: Some(call.effect_index) }
}
