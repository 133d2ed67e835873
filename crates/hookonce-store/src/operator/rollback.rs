//! Discarding a delta that was not applied.

use hookonce_core::delivery::{Delivery, Seq};
use hookonce_core::key::Key;
use hookonce_core::rules::operator::{
    Correction, issue_correction, plan_rollback, report_failed_correction,
};
use hookonce_core::rules::{EventOutcome, render_delivery_body};
use hookonce_core::settings::Route;
use hookonce_expr::Var;

use crate::queries::search;
use crate::writer::transaction::Txn;
use crate::{Result, StoreError, build_corruption_error, events};

impl Txn<'_> {
    pub fn roll_back_delta(&mut self, delivery: &Delivery, cause: &str) -> Result<()> {
        let key = Key::from_delivery_id(&delivery.id)
            .ok_or_else(|| build_corruption_error("a delivery's id"))?;
        self.load_entries([key])?;
        let mut object = self.state_cache.get_object_mut(key).clone();
        let last_event = object.last_event_seq;
        let balance =
            object.find_issuer_mut(delivery).ok_or_else(|| build_corruption_error("a balance"))?;
        let mut known_deltas = Vec::new();
        if delivery.amount.is_some_and(|amount| amount.ordinal < balance.delta_count) {
            known_deltas = search::list_object_deliveries(self.get_sql(), last_event)?;
            known_deltas.retain(|other| other.is_delta_of(balance.parse_scope().0));
        }
        let settings = self.settings.clone();
        let destination = settings.find_destination(&delivery.destination);
        let has_receipts = destination.is_some_and(|it| it.has_receipts());
        let rollback = plan_rollback(delivery, cause, &known_deltas, balance, has_receipts);
        *self.state_cache.get_object_mut(key) = object;

        // A retired route's total has been dropped, so nothing corrects it.
        let route =
            settings.find_route(&delivery.route).filter(|it| delivery.is_delta_of(&it.scope));
        let mut changed_rows = rollback.discarded;
        for later in rollback.recalculated {
            match route.map(|route| self.render_new_total(later, route)) {
                Some(Ok(rendered)) => changed_rows.push(rendered),
                // It keeps its stored body, and its `delta` is still right.
                Some(Err(StoreError::Rejected(_))) | None => {}
                Some(Err(error)) => return Err(error),
            }
        }
        self.replace_deliveries(&changed_rows)?;
        let Some((route, correction)) = route.zip(rollback.correction) else { return Ok(()) };
        let created = match self.issue_correction(route, key, correction) {
            Err(StoreError::Rejected(cause) | StoreError::NotFound(cause)) => {
                report_failed_correction(route, key, delivery.event, &cause, &mut self.context)
            }
            result => result?,
        };
        self.enqueue_deliveries(vec![created])
    }

    fn render_new_total(&mut self, mut delivery: Delivery, route: &Route) -> Result<Delivery> {
        if route.settings.body.as_ref().is_some_and(|body| body.uses_variable(Var::Total)) {
            let prepared_event = self.load_prepared_event(delivery.event)?;
            let now_ms = self.now_ms();
            render_delivery_body(
                &mut delivery,
                route,
                prepared_event.build_hook(false),
                &self.state_cache.contacts,
                now_ms,
            )
            .map_err(StoreError::Rejected)?;
        }
        Ok(delivery)
    }

    fn issue_correction(
        &mut self,
        route: &Route,
        object: Key,
        correction: Correction,
    ) -> Result<Delivery> {
        let Correction::ToTotal { total, event, is_current } = correction else {
            return Err(StoreError::Rejected("the object's later deltas have been pruned".into()));
        };
        // The correction is queued last for the object, so it should carry the newest version.
        if let Some(newest) = self.find_newest_routed_event(route, object)?.filter(|_| is_current) {
            match self.issue_delta_from_event(route, object, total, newest) {
                Err(StoreError::Rejected(_)) => {}
                result => return result,
            }
        }
        self.issue_delta_from_event(route, object, total, event)
    }

    /// The event with the object's highest version, unless no route has seen it.
    pub fn find_newest_routed_event(&mut self, route: &Route, object: Key) -> Result<Option<Seq>> {
        let event_source = &self.settings.sources[&route.settings.from];
        let newest =
            self.state_cache.find_object(object).and_then(|it| it.get_newest(event_source));
        let Some((_, seq)) = newest else { return Ok(None) };
        let record = events::load_records(self.get_sql(), &[seq])?.pop();
        Ok(record.filter(|record| record.outcome == EventOutcome::Accepted).map(|_| seq))
    }

    fn issue_delta_from_event(
        &mut self,
        route: &Route,
        object: Key,
        total: i64,
        event: Seq,
    ) -> Result<Delivery> {
        let prepared_event = self.load_prepared_event(event)?;
        issue_correction(
            route,
            object,
            total,
            (event, &prepared_event),
            &mut self.state_cache,
            &mut self.context,
        )
        .map_err(StoreError::Rejected)
    }
}
