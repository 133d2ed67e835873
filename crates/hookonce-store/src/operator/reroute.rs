//! Routing stored events again.

use hookonce_core::delivery::Seq;
use hookonce_core::rules::operator::{
    RerouteError, RerouteRequest, Selection, finish_reroute, is_stored_id_final,
    validate_no_discarded_payment, validate_reroute,
};
use hookonce_core::rules::{PreparedEvent, RerouteContext};

use crate::backend::sql::values;
use crate::queries::search;
use crate::writer::transaction::Txn;
use crate::{
    ActionReport, IngestedEvent, Result, Store, StoreError, StoredEvent, deliveries, events,
};

impl Store {
    /// Identifies and routes a few dozen stored events under the current settings. Staleness is evaluated
    /// again, and no existing delivery is duplicated.
    pub async fn reroute_events(
        &self,
        events: Vec<Seq>,
        request: RerouteRequest,
    ) -> Result<ActionReport> {
        let actor = self.1;
        self.run_write(move |txn| {
            let mut report = ActionReport::default();
            let previous_seq = txn.context.last_seq;
            for seq in events {
                let validated = txn.validate_reroute(seq, &request);
                report.record_result(
                    seq,
                    validated.and_then(|()| txn.reroute_event(seq, &request)),
                )?;
            }
            let select = "SELECT seq FROM owed WHERE seq > ?1 ORDER BY seq";
            report.created = txn.get_sql().query_column(select, &values![previous_seq])?;
            let through = request.route.map(|name| format!(" through {name}")).unwrap_or_default();
            txn.audit_bulk_action(
                actor,
                &format!("route again{through}"),
                "event",
                &report.succeeded,
            )?;
            Ok(report)
        })
        .await
    }
}

impl Txn<'_> {
    /// A reroute that no operator has requested, so it releases nothing that is held.
    pub fn reroute_automatically(
        &mut self,
        seq: Seq,
        route: Option<String>,
    ) -> Result<IngestedEvent> {
        let request = RerouteRequest { route, selection: Selection::ByFilter, is_confirmed: true };
        self.reroute_event(seq, &request)
    }

    fn validate_reroute(&mut self, seq: Seq, request: &RerouteRequest) -> Result<()> {
        let Some(event) = events::load_records(self.get_sql(), &[seq])?.pop() else {
            return Ok(());
        };
        validate_reroute(event.outcome, event.reason_code, request)
            .map_err(|it| build_rejection(seq, &it))
    }

    pub(super) fn reroute_event(
        &mut self,
        seq: Seq,
        request: &RerouteRequest,
    ) -> Result<IngestedEvent> {
        self.check_settings_current()?;
        let stored = self.load_unerased_event(seq)?;
        let previous = stored.record.clone();
        let settings = self.settings.clone();
        let get_current_name = |name: &str| settings.find_route(name).map(|route| &route.name);
        let is_rerun = |name: &str| {
            request.route.is_none() || get_current_name(name) == request.route.as_ref()
        };
        let mut reroute_context = RerouteContext {
            seq,
            is_in_history: false,
            delivery_ids: Vec::new(),
            route: request.route.clone(),
            placeholders: Vec::new(),
            selection: request.selection,
        };
        for mut delivery in deliveries::list_by_events(self.get_sql(), &[seq])? {
            if !delivery.is_placeholder {
                reroute_context.delivery_ids.push(delivery.id);
            } else if delivery.state.is_outstanding() && is_rerun(&delivery.route) {
                delivery.route =
                    get_current_name(&delivery.route).unwrap_or(&delivery.route).clone();
                reroute_context.placeholders.push(delivery);
            }
        }
        let batch = [self.prepare_stored_event(stored, Some(reroute_context))?];
        if !request.is_confirmed {
            self.validate_no_discarded_payment(seq, &batch[0])?;
        }

        let mut decisions = self.evaluate_events(&batch)?;
        let decision = &mut decisions[0];
        let ingested = IngestedEvent::from_decision(decision);
        let other_notes = previous.notes.iter().filter(|note| !is_rerun(&note.route)).cloned();
        let completed =
            finish_reroute(&batch[0], decision, previous.outcome, other_notes.collect());
        decision.previous = decision.previous.or(previous.previous);
        self.replace_deliveries(&completed)?;
        self.get_sql().execute_statement("DELETE FROM events WHERE seq = ?1", &values![seq])?;
        self.get_sql()
            .execute_statement("DELETE FROM unconfirmed WHERE event = ?1", &values![seq])?;
        self.insert_events(&[(&batch[0], decision)], Some(&previous))?;
        self.apply_decisions(&batch, decisions)?;
        Ok(ingested)
    }

    fn validate_no_discarded_payment(
        &mut self,
        seq: Seq,
        prepared_event: &PreparedEvent,
    ) -> Result<()> {
        self.load_entries(prepared_event.object_key)?;
        let object = prepared_event.object_key.and_then(|key| self.state_cache.find_object(key));
        let Some(object) = object.cloned() else { return Ok(()) };
        let load_deliveries =
            || search::list_object_deliveries(self.get_sql(), object.last_event_seq);
        validate_no_discarded_payment(seq, prepared_event, &object, load_deliveries)?
            .map_err(|error| build_rejection(seq, &error))
    }

    /// Loads and prepares event `seq`, to render a body from it.
    pub fn load_prepared_event(&mut self, seq: Seq) -> Result<PreparedEvent> {
        let stored = self.load_unerased_event(seq)?;
        self.prepare_stored_event(stored, None)
    }

    fn load_unerased_event(&mut self, seq: Seq) -> Result<StoredEvent> {
        let stored = events::load_stored_event(self.get_sql(), seq)?;
        if stored.record.erased {
            return Err(StoreError::Rejected(format!(
                "event {seq} cannot be routed again: its content was erased"
            )));
        }
        Ok(stored)
    }

    /// Prepares a stored event for the rules, and loads the contacts that its routes request.
    pub fn prepare_stored_event(
        &mut self,
        stored: StoredEvent,
        mut reroute_context: Option<RerouteContext>,
    ) -> Result<PreparedEvent> {
        let StoredEvent { record, payload } = stored;
        let build_error = |cause: &str| {
            StoreError::Rejected(format!("event {} cannot be routed: {cause}", record.seq))
        };
        let event_source = self.settings.find_source(&record.source).cloned();
        let event_source =
            event_source.ok_or_else(|| build_error("its source is no longer in the settings"))?;
        let payload = payload.ok_or_else(|| build_error("its body has been pruned"))?;
        let mut event = event_source.source.identify_event(payload);
        if is_stored_id_final(record.seq, &record.id, record.outcome) {
            event.id = record.id;
        }
        if let Some(reroute_context) = &mut reroute_context {
            reroute_context.is_in_history = record.object.is_some()
                && (&record.kind, &record.object) == (&event.kind, &event.object);
        }
        let prepared_event =
            PreparedEvent::new(event_source, event, record.received_ms, reroute_context);
        self.load_contacts(prepared_event.contact_keys.iter().copied())?;
        Ok(prepared_event)
    }
}

fn build_rejection(seq: Seq, error: &RerouteError) -> StoreError {
    StoreError::Rejected(format!("event {seq} {error}"))
}
