//! Retrying, rendering, replaying and discarding deliveries.

use hookonce_core::delivery::{Delivery, DeliveryState, Seq};
use hookonce_core::rules::EventOutcome;
use hookonce_core::rules::operator::{
    ActionContext, ActionError, ActionPlan, OperatorAction, RerouteRequest, Selection, plan_action,
    rerender_delivery,
};

use super::receipt_queries::ReceiptResults;
use super::{ActionReport, find_route};
use crate::writer::transaction::Txn;
use crate::{Result, Store, StoreError, deliveries, events};

/// One action, with what was read for it outside the transaction.
struct ActionRequest {
    action: OperatorAction,
    selection: Selection,
    receipts: ReceiptResults,
}

impl Store {
    /// Applies `action` to at most a few hundred deliveries that a filter selected. With `state`, those
    /// that are no longer in that state are skipped.
    pub async fn apply_bulk_action(
        &self,
        seqs: Vec<Seq>,
        state: Option<DeliveryState>,
        action: OperatorAction,
    ) -> Result<ActionReport> {
        self.apply_action(seqs, state, action, Selection::ByFilter).await
    }

    pub async fn apply_single_action(
        &self,
        seq: Seq,
        action: OperatorAction,
    ) -> Result<ActionReport> {
        let report = self.apply_action(vec![seq], None, action, Selection::ByNumber).await?;
        let missing = || StoreError::NotFound(format!("there is no delivery {seq}"));
        Some(report.require_success()?)
            .filter(|report| !report.succeeded.is_empty())
            .ok_or_else(missing)
    }

    async fn apply_action(
        &self,
        seqs: Vec<Seq>,
        state: Option<DeliveryState>,
        action: OperatorAction,
        selection: Selection,
    ) -> Result<ActionReport> {
        let receipts = match action {
            OperatorAction::Discard(applied) => self.query_receipts(&seqs, state, applied).await?,
            _ => ReceiptResults::default(),
        };
        let request = ActionRequest { action, selection, receipts };
        let actor = self.1;
        self.run_write(move |txn| {
            let mut rows = deliveries::find_deliveries(txn.get_sql(), &seqs)?;
            rows.retain(|row| {
                state.is_none_or(|state| row.state.to_public() == state)
                    || request.receipts.is_written(row.seq)
            });
            let mut report = txn.apply_action(rows, &request)?;
            report.succeeded.sort_unstable();
            txn.audit_bulk_action(actor, action.get_audit_name(), "delivery", &report.succeeded)?;
            txn.report_new_placeholders(&mut report)?;
            Ok(report)
        })
        .await
    }
}

impl Txn<'_> {
    fn apply_action(
        &mut self,
        mut rows: Vec<Delivery>,
        request: &ActionRequest,
    ) -> Result<ActionReport> {
        let mut report = ActionReport::default();
        if let OperatorAction::Replay(options) = request.action {
            let originals =
                rows.extract_if(.., |row| options.new_effect || !row.state.is_outstanding());
            self.replay_deliveries(originals.collect(), options, &mut report)?;
        }
        let mut old_rows = Vec::new();
        let mut new_rows = Vec::new();
        let mut dependent_seqs = Vec::new();
        for row in rows {
            match self.plan_action(&row, request) {
                Ok(ActionPlan::Update(new_row)) => {
                    report.succeeded.push(row.seq);
                    old_rows.push(row);
                    new_rows.push(*new_row);
                }
                Ok(_) => dependent_seqs.push(row.seq),
                Err(error) => drop(report.record_result::<()>(row.seq, Err(error))?),
            }
        }
        self.delete_deliveries(&old_rows)?;
        self.insert_deliveries(&new_rows)?;
        // Newest first, so that no correction is issued for a delta that is discarded next.
        if matches!(request.action, OperatorAction::Discard(_)) {
            dependent_seqs.reverse();
        }
        for seq in dependent_seqs {
            let created = report.record_result(seq, self.apply_dependent_action(seq, request))?;
            report.created.extend(created.into_iter().flatten());
        }
        Ok(report)
    }

    fn plan_action(&self, delivery: &Delivery, request: &ActionRequest) -> Result<ActionPlan> {
        let context = ActionContext {
            destination: self.settings.find_destination(&delivery.destination).map(AsRef::as_ref),
            selection: request.selection,
            receipt: &request.receipts.get_status(delivery),
            now_ms: self.now_ms(),
        };
        plan_action(delivery, request.action, &context)
            .map_err(|error| build_rejection(delivery, &error))
    }

    /// An action that changes more than its own row. Returns the deliveries that a retry created. The
    /// delivery is read again, since an earlier action may have changed it.
    fn apply_dependent_action(&mut self, seq: Seq, request: &ActionRequest) -> Result<Vec<Seq>> {
        let mut delivery = deliveries::load_delivery(self.get_sql(), seq)?;
        match self.plan_action(&delivery, request)? {
            ActionPlan::Update(updated) => self.replace_deliveries(&[*updated])?,
            ActionPlan::Reroute => return self.retry_placeholder(&delivery, request.selection),
            ActionPlan::Render => self.render_delivery_again(&delivery)?,
            ActionPlan::DiscardAndRollBack => {
                self.roll_back_delta(&delivery, "it was not applied")?
            }
            ActionPlan::DiscardAndReleaseKey => {
                self.delete_deliveries([&delivery])?;
                self.release_once_key(&mut delivery)?;
                let reason = match delivery.effect {
                    Some(_) => {
                        "discarded by an operator; its key stays taken, since the destination may have it"
                    }
                    None => "discarded by an operator",
                };
                self.insert_deliveries(&[delivery.into_discarded(reason, None)])?;
            }
        }
        Ok(Vec::new())
    }

    /// Returns the route's outstanding deliveries of the event, which include a new failure.
    fn retry_placeholder(&mut self, delivery: &Delivery, selection: Selection) -> Result<Vec<Seq>> {
        let route = find_route(&self.settings, delivery)?.name.clone();
        let first_new_seq = self.context.last_seq + 1;
        let request = RerouteRequest { route: Some(route), selection, is_confirmed: true };
        self.reroute_event(delivery.event, &request)?;
        let mut seqs = deliveries::list_delivery_seqs(self.get_sql(), "owed", &[delivery.event])?;
        seqs.retain(|seq| *seq >= first_new_seq || *seq == delivery.seq);
        Ok(seqs)
    }

    /// A retry that results in another placeholder has delivered nothing, so it must not count as a
    /// success.
    fn report_new_placeholders(&mut self, report: &mut ActionReport) -> Result<()> {
        for created in deliveries::load_outstanding(self.get_sql(), &report.created)? {
            if created.is_placeholder {
                let reason = created.reason.unwrap_or_default();
                let state = created.state.name();
                report.rejected.push((
                    created.seq,
                    format!(
                        "event {} was routed again, but delivery {} is {state}: {reason}",
                        created.event, created.seq
                    ),
                ));
                report.succeeded.pop();
            }
        }
        Ok(())
    }

    fn render_delivery_again(&mut self, delivery: &Delivery) -> Result<()> {
        let settings = self.settings.clone();
        let route = find_route(&settings, delivery)?;
        let stored = events::load_stored_event(self.get_sql(), delivery.event)?;
        let is_stale = stored.record.outcome == EventOutcome::Stale;
        let prepared_event = self.prepare_stored_event(stored, None)?;
        let contacts = &self.state_cache.contacts;
        let rendered =
            rerender_delivery(delivery, route, &prepared_event, is_stale, contacts, self.now_ms());
        self.replace_deliveries(&[rendered.map_err(|error| build_rejection(delivery, &error))?])
    }
}

fn build_rejection(delivery: &Delivery, error: &ActionError) -> StoreError {
    StoreError::Rejected(format!("delivery {} {error}", delivery.seq))
}
