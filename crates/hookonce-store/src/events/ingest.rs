//! Storing incoming events, together with the rules' decisions for them.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use hookonce_core::delivery::{ReasonCode, Seq};
use hookonce_core::rules::{
    self, EventDecision, EventOutcome, PreparedEvent, SkipReason, SkippedRoute,
};

use crate::backend::sql::{Value, encode_json_list, values};
use crate::counters::{EVENT_COUNTER, ISSUED_COUNTER};
use crate::events::{BODY_COLUMNS, COLUMNS, EventRecord, to_body_values};
use crate::writer::Job;
use crate::writer::transaction::Txn;
use crate::{Result, Store, StoreError};

/// The result of ingesting one event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IngestedEvent {
    pub seq: Seq,
    pub outcome: EventOutcome,
    pub delivery_count: usize,
    /// How many routes skipped their effect because its `once` key was already used.
    pub skipped_count: usize,
    /// How many routes failed on it, and left a dead letter.
    pub failure_count: usize,
}

impl IngestedEvent {
    pub(crate) fn from_decision(decision: &EventDecision) -> IngestedEvent {
        let failures =
            decision.deliveries.iter().filter(|delivery| delivery.is_placeholder).count();
        IngestedEvent {
            seq: decision.seq,
            outcome: decision.outcome,
            delivery_count: decision.deliveries.len() - failures,
            skipped_count: decision
                .skipped_routes
                .iter()
                .filter(|note| matches!(note.why, SkipReason::Once { .. }))
                .count(),
            failure_count: failures,
        }
    }
}

impl Store {
    /// Atomically saves the events with their keys, versions and deliveries. `Ok` means that they are
    /// durable and may be acknowledged. `permit` is dropped when they are freed, even if the caller has
    /// stopped waiting.
    pub async fn ingest_events(
        &self,
        prepared_events: Vec<PreparedEvent>,
        permit: Box<dyn Send>,
    ) -> Result<Vec<IngestedEvent>> {
        let (ingested, _others) =
            self.submit_job(|reply| Job::Ingest(prepared_events, reply, permit)).await?;
        Ok(ingested)
    }
}

impl Txn<'_> {
    pub fn ingest_events(&mut self, batch: &[PreparedEvent]) -> Result<Vec<IngestedEvent>> {
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        let decisions = self.evaluate_events(batch)?;
        let (duplicates, new_events): (Vec<_>, Vec<_>) = batch
            .iter()
            .zip(&decisions)
            .partition(|(_, decision)| decision.outcome == EventOutcome::Duplicate);
        self.insert_events(&new_events, None)?;
        let bodies = new_events.iter().flat_map(|(prepared_event, decision)| {
            to_body_values(decision.seq, &prepared_event.event.payload)
        });
        self.get_sql().insert_rows("bodies", BODY_COLUMNS, &bodies.collect::<Vec<_>>())?;
        new_events.iter().for_each(|(prepared_event, _)| {
            self.counters.add_count(EVENT_COUNTER, prepared_event.source.get_stored_name(), 1)
        });
        self.count_duplicates(duplicates.iter().map(|(_, decision)| decision.seq))?;
        self.apply_decisions(batch, decisions)
    }

    /// Rejects events that were identified just before the settings were reloaded.
    pub fn check_sources_current(&self, batch: &[PreparedEvent]) -> Result<()> {
        let is_current = |prepared_event: &PreparedEvent| {
            self.settings
                .sources
                .get(prepared_event.source.name())
                .is_some_and(|event_source| Arc::ptr_eq(event_source, &prepared_event.source))
        };
        if batch.iter().all(is_current) { Ok(()) } else { Err(StoreError::Outdated) }
    }

    pub fn evaluate_events(&mut self, batch: &[PreparedEvent]) -> Result<Vec<EventDecision>> {
        self.load_entries(batch.iter().flat_map(PreparedEvent::list_keys))?;
        self.load_contacts(
            batch.iter().flat_map(|prepared_event| prepared_event.contact_keys.iter().copied()),
        )?;
        // Increment `last_seq` to force a durable write, so that a duplicate is acknowledged only after the
        // disk or the standby has confirmed the transaction.
        self.context.allocate_seq();
        Ok(rules::evaluate_events(batch, &mut self.state_cache, &mut self.context))
    }

    /// Writes the effects of `decisions` other than the events' own rows.
    pub fn apply_decisions(
        &mut self,
        batch: &[PreparedEvent],
        decisions: Vec<EventDecision>,
    ) -> Result<Vec<IngestedEvent>> {
        let ingested = decisions.iter().map(IngestedEvent::from_decision).collect();
        let mut deliveries = Vec::new();
        let mut withdrawn_seqs = Vec::new();
        let mut skipped_routes = Vec::new();
        let mut fulfilled_holds = Vec::new();
        for (prepared_event, decision) in batch.iter().zip(decisions) {
            if decision.outcome == EventOutcome::Unconfirmed {
                self.insert_unconfirmed_event(decision.seq, prepared_event)?;
            }
            for delivery in decision.deliveries.iter().filter(|delivery| delivery.effect.is_some())
            {
                let route =
                    prepared_event.source.routes.iter().find(|route| route.name == delivery.route);
                route
                    .into_iter()
                    .for_each(|route| self.counters.add_count(ISSUED_COUNTER, &route.scope, 1));
            }
            deliveries.extend(decision.deliveries);
            if self.settings.uses_contacts && decision.outcome == EventOutcome::Accepted {
                skipped_routes.extend(
                    decision
                        .skipped_routes
                        .into_iter()
                        .map(|it| (decision.seq, prepared_event, it)),
                );
            }
            withdrawn_seqs.extend(decision.events_to_erase);
            fulfilled_holds.extend(decision.fulfilled_holds);
        }
        self.enqueue_deliveries(deliveries)?;
        fulfilled_holds.iter().try_for_each(|hold| self.discard_held_deliveries(hold))?;
        for (seq, prepared_event, SkippedRoute { route, why: reason }) in skipped_routes {
            if let SkipReason::Once { key, first: Some(first) } = reason
                && let Some(route) = prepared_event.source.routes.iter().find(|it| it.name == route)
            {
                self.transfer_once_key((seq, prepared_event), route, (first, &key))?;
            }
        }
        withdrawn_seqs.into_iter().try_for_each(|seq| self.withdraw_content(seq))?;
        Ok(ingested)
    }

    /// `old` is the row that an event had before it was rerouted.
    pub fn insert_events(
        &mut self,
        events: &[(&PreparedEvent, &EventDecision)],
        old: Option<&EventRecord>,
    ) -> Result<()> {
        let texts: Vec<_> = events
            .iter()
            .map(|(prepared_event, decision)| {
                (
                    prepared_event.event.version.as_ref().map(ToString::to_string),
                    encode_json_list(&decision.skipped_routes),
                )
            })
            .collect();
        let (received_ms, duplicate_count, last_duplicate_ms) = old
            .map_or((self.now_ms(), 0, None), |old| {
                (old.received_ms, old.duplicate_count, old.last_duplicate_ms)
            });
        let rows =
            events.iter().zip(&texts).flat_map(|((prepared_event, decision), (version, notes))| {
                let event = &prepared_event.event;
                values![
                    decision.seq,
                    prepared_event.source.name(),
                    decision.distinct_id.as_ref().unwrap_or(&event.id),
                    &event.event_type,
                    &event.kind,
                    &event.object,
                    version,
                    event.time.map(|time| time.as_millisecond()),
                    received_ms,
                    decision.outcome.name(),
                    &decision.reason,
                    decision.reason_code.map(ReasonCode::name),
                    notes,
                    decision.previous,
                    &prepared_event.guard_key,
                    duplicate_count,
                    last_duplicate_ms,
                    false,
                ]
            });
        self.get_sql().insert_rows("events", COLUMNS, &rows.collect::<Vec<Value>>())
    }

    fn count_duplicates(&mut self, originals: impl Iterator<Item = Seq>) -> Result<()> {
        let mut counts = HashMap::<Seq, i64>::default();
        originals.for_each(|seq| *counts.entry(seq).or_default() += 1);
        let mut by_count = BTreeMap::<i64, Vec<Seq>>::new();
        counts.into_iter().for_each(|(seq, count)| by_count.entry(count).or_default().push(seq));
        let update = "UPDATE events SET repeats = repeats + ?2, repeated_ms = ?3 WHERE seq = ?1";
        let now_ms = self.now_ms();
        by_count.iter().try_for_each(|(count, seqs)| {
            self.get_sql().execute_statement(update, &values![seqs, *count, now_ms]).map(drop)
        })
    }
}
