//! Events that wait until their order is confirmed to belong to this merchant.

use hookonce_core::delivery::Seq;
use hookonce_core::event::Order;
use hookonce_core::key::Key;
use hookonce_core::rules::{EventOutcome, PreparedEvent, StateEntry};

use crate::backend::sql::values;
use crate::writer::transaction::Txn;
use crate::{IngestedEvent, Result, Store, StoreError, Topic};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnconfirmedOrder {
    /// Its first waiting event.
    pub event: Seq,
    pub source: String,
    pub order: Order,
}

impl Store {
    /// Up to `count_max` orders whose first waiting event comes after `after`, oldest first.
    pub async fn list_unconfirmed_orders(
        &self,
        after: Seq,
        count_max: usize,
    ) -> Result<Vec<UnconfirmedOrder>> {
        let select = "SELECT event, source, kind, id FROM unconfirmed AS u WHERE event > ?1
            AND event = (SELECT min(event) FROM unconfirmed WHERE order_key = u.order_key) ORDER BY event LIMIT ?2";
        self.run_read(move |sql| {
            sql.collect_rows(select, &values![after, count_max], |row| {
                Ok(UnconfirmedOrder {
                    event: row.take_value()?,
                    source: row.take_value()?,
                    order: Order { kind: row.take_value()?, id: row.take_value()? },
                })
            })
        })
        .await
    }

    /// Records that the order is this merchant's, and routes its waiting events in their order of arrival.
    /// `reference` is that of the call that would have created it.
    pub async fn confirm_order(
        &self,
        source: String,
        order: Order,
        status: String,
        reference: Option<Key>,
    ) -> Result<Vec<IngestedEvent>> {
        self.run_write(move |txn| {
            let ingested = txn.confirm_order(&source, &order)?;
            // If no event was waiting, the order's own call has confirmed it in the meantime.
            if !ingested.is_empty() {
                txn.resolve_call(reference, &order)?;
                txn.watch_order(&source, &order, &status, 0)?;
            }
            Ok(ingested)
        })
        .await
    }

    /// Quarantines the order's waiting events, and returns how many there were.
    pub async fn quarantine_order_events(
        &self,
        source: String,
        order: Order,
        reason: String,
    ) -> Result<usize> {
        self.run_write(move |txn| {
            let waiting = txn.list_waiting_events(txn.get_order_key(&source, &order)?)?;
            let update = "UPDATE events SET outcome = ?2, reason = ?3 WHERE seq = ?1";
            txn.get_sql().execute_statement(
                update,
                &values![&waiting, EventOutcome::Quarantined.name(), &reason],
            )?;
            txn.get_sql().execute_statement(
                "DELETE FROM unconfirmed WHERE event = ?1",
                &values![&waiting],
            )?;
            Ok(waiting.len())
        })
        .await
    }
}

impl Txn<'_> {
    pub fn insert_unconfirmed_event(
        &mut self,
        event: Seq,
        prepared_event: &PreparedEvent,
    ) -> Result<()> {
        let Some(order) = &prepared_event.event.order else { return Ok(()) };
        self.notify_topic(Topic::Orders);
        let row = values![
            event,
            &prepared_event.order_key,
            prepared_event.source.name(),
            &order.kind,
            &order.id
        ];
        self.get_sql().insert_rows("unconfirmed", "event, order_key, source, kind, id", &row)
    }

    pub fn confirm_order(&mut self, source: &str, order: &Order) -> Result<Vec<IngestedEvent>> {
        let key = self.get_order_key(source, order)?;
        self.load_entries([key])?;
        self.state_cache.set_entry(key, StateEntry::Order);
        self.list_waiting_events(key)?
            .into_iter()
            .map(|event| self.reroute_automatically(event, None))
            .collect()
    }

    fn get_order_key(&self, source: &str, order: &Order) -> Result<Key> {
        let event_source = self
            .settings
            .find_source(source)
            .ok_or_else(|| StoreError::NotFound(format!("there is no source `{source}`")))?;
        Ok(Key::from_order(event_source.get_stored_name(), order))
    }

    fn list_waiting_events(&mut self, order: Key) -> Result<Vec<Seq>> {
        self.get_sql().query_column(
            "SELECT event FROM unconfirmed WHERE order_key = ?1 ORDER BY event",
            &values![&order],
        )
    }
}
