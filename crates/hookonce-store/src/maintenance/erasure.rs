//! Erasing an event's content while keeping its keys.

use hookonce_core::delivery::{Delivery, Seq};
use hookonce_core::event::Payload;
use hookonce_core::key::Key;
use hookonce_core::rules::{EventOutcome, PreparedEvent};
use hookonce_core::settings::Route;
use memchr::memmem::Finder;
use serde_json::Value;

use crate::backend::sql::values;
use crate::deliveries::leases::get_default_body;
use crate::events::{self, BODY_COLUMNS, to_body_values};
use crate::maintenance::redaction::has_sendable_content;
use crate::outbound::calls;
use crate::writer::transaction::Txn;
use crate::{
    ActionReport, Call, CallState, EventRecord, Page, Result, Store, StoreError, deliveries,
};

/// A shorter contact key could match an unrelated order number, so bodies are not searched for it.
pub const SEARCHABLE_KEY_BYTES_MIN: usize = 12;
const SCAN_ROW_COUNT: usize = 1000;
/// Few enough that the largest calls fit in memory together.
const SCAN_CALL_COUNT: usize = 100;
/// Followed by a call's `seq`, names the metadata entry that defers its erasure until it is resolved.
const DEFERRED_ERASURE_PREFIX: &str = "erase_call:";

/// What an erasure did to the outbound calls that it matched.
#[derive(Debug, Default)]
pub struct ErasedCalls {
    pub erased_count: usize,
    /// These keep their bodies until they are resolved or their keys expire.
    pub unresolved: Vec<Seq>,
}

impl Store {
    /// The next page of events whose routes request this contact, or that contain `key` as a string.
    pub async fn list_contact_events(&self, key: String, after: Seq) -> Result<Page<Seq>> {
        let settings = self.get_settings();
        self.run_read(move |sql| {
            let select = "SELECT seq, CAST(length(body) AS BIGINT) FROM bodies WHERE seq > ?1 ORDER BY seq LIMIT ?2";
            let sizes = sql.collect_rows(select, &values![after, SCAN_ROW_COUNT], |row| Ok((row.take_value()?, row.take_value()?)))?;
            let seqs = events::limit_to_read_size(sizes);
            let finder = KeyFinder::new(&key);
            let contact = Key::from_contact(&key);
            let mut payloads = events::load_payloads(sql, &seqs)?;
            let mut items = Vec::new();
            for event in events::load_records(sql, &seqs)? {
                let Some(payload) = payloads.remove(&event.seq) else { continue };
                let contains_key = finder.as_ref().is_some_and(|finder| finder.has_match(&payload.body));
                let event_source = settings.find_source(&event.source).filter(|event_source| event_source.routes.iter().any(Route::uses_contacts));
                if contains_key || event_source.is_some_and(|event_source| {
                    let identified = event_source.source.identify_event(payload);
                    PreparedEvent::new(event_source.clone(), identified, event.received_ms, None).contact_keys.contains(&contact)
                }) {
                    items.push(event.seq);
                }
            }
            Ok(Page { items, next: seqs.last().copied() })
        })
        .await
    }

    /// Every stored event about the objects that have this id, oldest first. An object's history
    /// ends at its first pruned event, so the events that outlive pruning are also looked up directly.
    pub async fn list_events_of_object(
        &self,
        id: String,
        source: Option<String>,
    ) -> Result<Vec<Seq>> {
        let mut seqs = self.list_object_history(id.clone(), source.clone()).await?;
        let select = "SELECT seq, source FROM events WHERE outcome = 'quarantined' AND object = ?1
            UNION ALL SELECT seq, source FROM events WHERE object = ?1
                AND seq IN (SELECT event FROM owed UNION ALL SELECT event FROM unconfirmed)";
        let protected = self.run_read(move |sql| {
            sql.collect_rows(select, &values![&id], |row| {
                Ok((row.take_value::<Seq>()?, row.take_value::<String>()?))
            })
        });
        let settings = self.get_settings();
        for (seq, stored_name) in protected.await? {
            let name = settings.find_source(&stored_name).map(|event_source| event_source.name());
            if source.is_none() || source.as_deref() == name {
                seqs.push(seq);
            }
        }
        seqs.sort_unstable();
        seqs.dedup();
        Ok(seqs)
    }

    /// The deliveries of these events that keep their bytes through an erasure, without those bytes.
    pub async fn list_deliveries_holding_content(&self, events: &[Seq]) -> Result<Vec<Delivery>> {
        let mut holding = Vec::new();
        for events in events.chunks(SCAN_ROW_COUNT).map(<[Seq]>::to_vec) {
            let columns = deliveries::format_columns_without_body();
            let select = format!("SELECT {columns} FROM owed WHERE seq = ?1");
            let outstanding = self.run_read(move |sql| {
                let seqs = deliveries::list_delivery_seqs(sql, "owed", &events)?;
                sql.collect_rows(&select, &values![&seqs], deliveries::read_delivery)
            });
            holding.extend(outstanding.await?.into_iter().filter(has_sendable_content));
        }
        holding.sort_by_key(|delivery| delivery.seq);
        Ok(holding)
    }

    /// Erases the bodies of the calls that name this person.
    pub async fn erase_calls_of_contact(&self, key: &str) -> Result<ErasedCalls> {
        let finder = KeyFinder::new(key);
        self.erase_calls(|_, body| {
            let fields: Value = serde_json::from_slice(body).unwrap_or_default();
            fields["end_user_ref"] == key
                || finder.as_ref().is_some_and(|finder| finder.has_match(body))
        })
        .await
    }

    /// Erases the bodies of the calls about this order.
    pub async fn erase_calls_of_order(
        &self,
        id: &str,
        source: Option<&str>,
    ) -> Result<ErasedCalls> {
        let settings = self.get_settings();
        let source = source.map(|name| {
            settings.find_source(name).map_or(name, |event_source| event_source.get_stored_name())
        });
        self.erase_calls(|call, _| {
            source.is_none_or(|source| source == call.source)
                && (call.order.as_deref() == Some(id)
                    || call.path.split('/').any(|part| part == id))
        })
        .await
    }

    /// An unresolved call keeps its body, since only those bytes may be sent under its key.
    async fn erase_calls(&self, is_match: impl Fn(&Call, &[u8]) -> bool) -> Result<ErasedCalls> {
        const NEXT: &str = "seq > ?1 AND body IS NOT NULL ORDER BY seq LIMIT ?2";
        let mut result = ErasedCalls::default();
        let mut after = 0;
        loop {
            let mut page = self
                .run_read(move |sql| calls::find_calls(sql, NEXT, &values![after, SCAN_CALL_COUNT]))
                .await?;
            let Some(last) = page.last() else { return Ok(result) };
            after = last.seq;
            page.retain(|call| call.body.as_ref().is_some_and(|body| is_match(call, body)));
            if page.is_empty() {
                continue;
            }
            let (unresolved, resolved): (Vec<_>, Vec<_>) =
                page.into_iter().partition(|call| call.state == CallState::Unresolved);
            let seqs: Vec<_> = resolved.iter().map(|call| call.seq).collect();
            result.erased_count += seqs.len();
            result.unresolved.extend(unresolved.iter().map(|call| call.seq));
            let actor = self.1;
            self.run_write(move |txn| {
                for call in unresolved {
                    txn.set_metadata(
                        &format!("{DEFERRED_ERASURE_PREFIX}{}", call.seq),
                        &call.seq.to_string(),
                    )?;
                }
                txn.erase_call_bodies(actor, &seqs)
            })
            .await?;
        }
    }

    /// Erases the bodies of calls that were unresolved when they were erased, and no longer are.
    /// Returns whether there were any.
    pub(crate) async fn complete_deferred_call_erasures(&self) -> Result<bool> {
        let select = format!(
            "SELECT seq FROM calls WHERE (state <> 'unresolved' OR body IS NULL) AND seq IN
             (SELECT CAST(value AS BIGINT) FROM facts WHERE name LIKE '{DEFERRED_ERASURE_PREFIX}%') LIMIT {SCAN_CALL_COUNT}"
        );
        let seqs: Vec<Seq> = self.run_read(move |sql| sql.query_column(&select, &[])).await?;
        if seqs.is_empty() {
            return Ok(false);
        }
        self.run_write(move |txn| {
            for seq in &seqs {
                txn.delete_metadata(&format!("{DEFERRED_ERASURE_PREFIX}{seq}"))?;
            }
            txn.backend.request_purge();
            txn.erase_call_bodies("retention", &seqs).map(|()| true)
        })
        .await
    }

    /// Erases the bodies of a few dozen events, and all content derived from them. Their keys are kept.
    /// Call [`purge_deleted_content`](Self::purge_deleted_content) after the last of them.
    pub async fn erase_events(&self, events: Vec<Seq>) -> Result<ActionReport> {
        let actor = self.1;
        self.run_write(move |txn| {
            let mut report = ActionReport::default();
            for event in events::load_records(txn.get_sql(), &events)? {
                report.record_result(event.seq, txn.erase_event(&event))?;
            }
            txn.audit_bulk_action(actor, "erase", "event", &report.succeeded).map(|()| report)
        })
        .await
    }
}

/// Finds a contact's key as a JSON string.
struct KeyFinder {
    key: String,
    literal_finder: Finder<'static>,
}

impl KeyFinder {
    /// Returns `None` if `key` is shorter than [`SEARCHABLE_KEY_BYTES_MIN`].
    fn new(key: &str) -> Option<KeyFinder> {
        let plain = Finder::new(&Value::from(key).to_string()).into_owned();
        (key.len() >= SEARCHABLE_KEY_BYTES_MIN)
            .then(|| KeyFinder { key: key.into(), literal_finder: plain })
    }

    /// PHP and Python write Thai text with escapes.
    fn has_match(&self, body: &[u8]) -> bool {
        self.literal_finder.find(body).is_some()
            || (body.contains(&b'\\')
                && serde_json::from_slice(body).is_ok_and(|it| self.has_match_in_json(&it)))
    }

    fn has_match_in_json(&self, value: &Value) -> bool {
        match value {
            Value::Array(items) => items.iter().any(|item| self.has_match_in_json(item)),
            Value::Object(fields) => fields.values().any(|field| self.has_match_in_json(field)),
            other => *other == *self.key,
        }
    }
}

impl Txn<'_> {
    /// Blanks the content that the event's author has withdrawn.
    pub fn withdraw_content(&mut self, seq: Seq) -> Result<()> {
        let Some(record) = events::load_records(self.get_sql(), &[seq])?.pop() else {
            return Ok(());
        };
        let event_source = self.settings.find_source(&record.source).cloned();
        let created = deliveries::list_by_events(self.get_sql(), &[seq])?;
        self.backend.request_purge();
        self.erase_content(&record, created, |payload| {
            event_source.map(|event_source| event_source.source.erase_content(payload))
        })
    }

    fn erase_call_bodies(&mut self, actor: &str, seqs: &[Seq]) -> Result<()> {
        self.get_sql()
            .execute_statement("UPDATE calls SET body = NULL WHERE seq = ?1", &values![seqs])?;
        self.audit_bulk_action(actor, "erase", "call", seqs)
    }

    pub fn erase_event(&mut self, event: &EventRecord) -> Result<()> {
        let seq = event.seq;
        let created = deliveries::list_by_events(self.get_sql(), &[seq])?;
        let is_unrendered = |delivery: &&Delivery| {
            delivery.state.is_outstanding()
                && (delivery.is_placeholder || delivery.awaited_contact.is_some())
        };
        let cause = match created.iter().find(is_unrendered).map(|delivery| delivery.seq) {
            Some(delivery) => format!(
                "delivery {delivery} still has to be made from it; retry or discard that first"
            ),
            None if event.outcome == EventOutcome::Unconfirmed => {
                "it waits for its order to be confirmed".into()
            }
            None => return self.erase_content(event, created, |_| None),
        };
        Err(StoreError::Rejected(format!("event {seq} cannot be erased yet: {cause}")))
    }

    /// Replaces the stored body with the result of `blank`, if any. An outstanding delivery first gets a
    /// copy of its bytes, which is deleted when it completes.
    fn erase_content(
        &mut self,
        event: &EventRecord,
        created: Vec<Delivery>,
        blank: impl FnOnce(&Payload) -> Option<Payload>,
    ) -> Result<()> {
        let seq = event.seq;
        let payload = events::load_payloads(self.get_sql(), &[seq])?.remove(&seq);
        for delivery in created {
            if delivery.state.is_outstanding() {
                let destination = self.settings.destinations.get(&delivery.destination);
                let copy = destination
                    .zip(payload.as_ref())
                    .filter(|_| has_sendable_content(&delivery))
                    .map(|(destination, payload)| get_default_body(destination, payload));
                let update = "UPDATE owed SET body = coalesce(body, ?2) WHERE seq = ?1";
                self.get_sql().execute_statement(update, &values![delivery.seq, &copy])?;
            } else {
                self.get_sql().execute_statement(
                    "UPDATE ended SET body = NULL WHERE seq = ?1",
                    &values![delivery.seq],
                )?;
            }
            self.redact_stored_delivery(delivery)?;
        }
        self.redact_stored_event(event)?;
        self.get_sql().execute_statement("DELETE FROM bodies WHERE seq = ?1", &values![seq])?;
        match payload.as_ref().and_then(blank) {
            Some(blanked) => {
                self.get_sql().insert_rows("bodies", BODY_COLUMNS, &to_body_values(seq, &blanked))
            }
            None => Ok(()),
        }
    }
}
