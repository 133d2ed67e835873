//! Reading and writing the receipts of deliveries that are about to be discarded.

use std::sync::Arc;

use foldhash::HashMap;
use hookonce_core::delivery::{Delivery, DeliveryState, Seq};
use hookonce_core::key::Key;
use hookonce_core::rules::operator::{
    AppliedStatus, ReceiptQuery, ReceiptStatus, plan_receipt_query,
};
use hookonce_core::rules::receipts::ReceiptKind;
use hookonce_core::settings::Destination;
use hookonce_sql::{DatabaseMarker, SqlEffect, SqlEffectOutcome, UserDatabase};

use crate::receipts::{build_empty_effect, open_database};
use crate::writer::transaction::Txn;
use crate::{Result, Store, deliveries, events};

/// Each status with the delivery as it was when its receipt was queried.
#[derive(Default)]
pub struct ReceiptResults(HashMap<Seq, (Delivery, ReceiptStatus)>);

struct PlannedQuery {
    delivery: Delivery,
    query: ReceiptQuery,
    /// What follows the kind in the receipt's `version`.
    detail: Option<String>,
}

impl ReceiptResults {
    pub fn is_written(&self, seq: Seq) -> bool {
        self.0.get(&seq).is_some_and(|(_, status)| *status == ReceiptStatus::Written)
    }

    pub fn get_status(&self, delivery: &Delivery) -> ReceiptStatus {
        let get_progress = |it: &Delivery| (it.attempt_count, it.unknown_outcome_count, it.lease);
        match self.0.get(&delivery.seq) {
            Some((_, ReceiptStatus::Written)) => ReceiptStatus::Written,
            Some((queried, _)) if get_progress(queried) != get_progress(delivery) => {
                ReceiptStatus::Outdated
            }
            Some((_, status)) => status.clone(),
            None => ReceiptStatus::NotQueried,
        }
    }
}

impl Store {
    pub(super) async fn query_receipts(
        &self,
        seqs: &[Seq],
        state: Option<DeliveryState>,
        applied: Option<AppliedStatus>,
    ) -> Result<ReceiptResults> {
        let seqs = seqs.to_vec();
        let mut rows = self.run_read(move |sql| deliveries::load_outstanding(sql, &seqs)).await?;
        rows.retain(|row| state.is_none_or(|state| row.state.to_public() == state));
        let mut results = ReceiptResults::default();
        for destination in self.get_settings().destinations.values().filter(|it| it.has_receipts())
        {
            let own_rows: Vec<_> =
                rows.extract_if(.., |row| row.destination == destination.name).collect();
            let seqs = own_rows.iter().map(|row| row.seq).collect();
            let needs_query =
                own_rows.iter().any(|row| plan_receipt_query(row, applied, i64::MAX).is_some());
            // An attempt that begins after this read makes the status outdated.
            results.0.extend(
                own_rows.into_iter().map(|row| (row.seq, (row, ReceiptStatus::NotQueried))),
            );
            if needs_query {
                self.query_destination(destination, seqs, applied, &mut results).await?;
            }
        }
        Ok(results)
    }

    async fn query_destination(
        &self,
        destination: &Arc<Destination>,
        seqs: Vec<Seq>,
        applied: Option<AppliedStatus>,
        results: &mut ReceiptResults,
    ) -> Result<()> {
        let mut database = open_database(destination)?;
        // A store that is behind must first recover from the receipts, or it would discard from a wrong
        // total.
        let verification = self.verify_link(destination, &mut database, None).await;
        let report = verification.as_ref().ok().map(|verification| verification.report.clone());
        let name = destination.name.clone();
        let plan = self.run_write(move |txn| {
            let mut queries = Vec::new();
            for delivery in deliveries::load_outstanding(txn.get_sql(), &seqs)? {
                if let Some(query) = plan_receipt_query(&delivery, applied, txn.now_ms()) {
                    let detail = txn.load_receipt_detail(&delivery, query)?;
                    queries.push(PlannedQuery { delivery, query, detail });
                }
            }
            Ok((queries, txn.issue_marker(&name, report.as_ref())?))
        });
        let (queries, marker) = plan.await?;
        let statuses = match verification {
            Ok(_) => run_queries(&mut database, &queries, marker.as_ref()).await,
            Err(error) => vec![ReceiptStatus::Unreadable(error.to_string()); queries.len()],
        };
        for (PlannedQuery { delivery, .. }, status) in queries.into_iter().zip(statuses) {
            results.0.insert(delivery.seq, (delivery, status));
        }
        Ok(())
    }
}

impl Txn<'_> {
    fn load_receipt_detail(
        &mut self,
        delivery: &Delivery,
        query: ReceiptQuery,
    ) -> Result<Option<String>> {
        let ReceiptQuery::Write { kind: ReceiptKind::Discarded, .. } = query else {
            return Ok(events::load_records(self.get_sql(), &[delivery.event])?
                .pop()
                .and_then(|it| it.version));
        };
        let Some(key) = Key::from_delivery_id(&delivery.id) else { return Ok(None) };
        self.load_entries([key])?;
        let mut object = self.state_cache.find_object(key).cloned().unwrap_or_default();
        Ok(object.find_issuer_mut(delivery).map(|balance| balance.delta_count.to_string()))
    }
}

async fn run_queries(
    database: &mut UserDatabase,
    queries: &[PlannedQuery],
    marker: Option<&DatabaseMarker>,
) -> Vec<ReceiptStatus> {
    let writes: Vec<_> = queries.iter().filter_map(build_write).collect();
    let mut outcomes = database.apply_effects(&writes, marker).await.outcomes.into_iter();
    let mut statuses = Vec::new();
    for PlannedQuery { delivery, query, .. } in queries {
        statuses.push(match query {
            ReceiptQuery::Write { kind, .. } => {
                classify_write(delivery, *kind, outcomes.next().expect("each write has an outcome"))
            }
            ReceiptQuery::Probe => {
                match database.write_receipt(&delivery.id, None, None, false).await {
                    Ok(Some(_)) => ReceiptStatus::Present,
                    Ok(None) => ReceiptStatus::Absent,
                    Err(cause) => ReceiptStatus::Unreadable(cause),
                }
            }
        });
    }
    statuses
}

fn build_write(planned: &PlannedQuery) -> Option<SqlEffect> {
    let ReceiptQuery::Write { kind, total } = planned.query else { return None };
    Some(build_empty_effect(planned.delivery.id.clone(), total, kind, planned.detail.as_deref()))
}

fn classify_write(
    delivery: &Delivery,
    kind: ReceiptKind,
    outcome: SqlEffectOutcome,
) -> ReceiptStatus {
    let applied_total = delivery.amount.map(|amount| amount.total);
    match outcome {
        SqlEffectOutcome::InDoubt { receipt_total }
            if kind == ReceiptKind::Discarded && receipt_total == applied_total =>
        {
            ReceiptStatus::Present
        }
        SqlEffectOutcome::Applied
        | SqlEffectOutcome::AlreadyApplied
        | SqlEffectOutcome::InDoubt { .. } => ReceiptStatus::Written,
        SqlEffectOutcome::Failed(cause)
        | SqlEffectOutcome::Deferred(cause)
        | SqlEffectOutcome::Unreachable { cause, .. } => ReceiptStatus::Unreadable(cause),
        SqlEffectOutcome::DatabaseBehind => {
            ReceiptStatus::Unreadable("the database has just gone back in time".into())
        }
    }
}
