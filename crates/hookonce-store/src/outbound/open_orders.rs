//! Orders that are not yet terminal, and when to poll the gateway for each.
//!
//! Storing a webhook does not update them. An order is updated from its webhooks when it becomes due.

use std::time::Duration;

use hookonce_core::event::Order;
use hookonce_core::key::Key;
use hookonce_core::paygate::{OrderStatus, calculate_poll_delay};
use hookonce_core::rules::StateEntry;

use crate::backend::sql::values;
use crate::writer::transaction::Txn;
use crate::{Result, Store, events};

/// An order to poll.
#[derive(Clone, Debug)]
pub struct OrderToPoll {
    pub order: Order,
    /// The newest version that does not need to be reported.
    pub version: i64,
    /// How many times it was polled since it last changed.
    pub poll_count: usize,
}

impl Store {
    /// When the next of a source's open orders is due.
    pub async fn get_next_poll_ms(&self, source: String) -> Result<Option<i64>> {
        let select = "SELECT min(due_ms) FROM open_orders WHERE source = ?1";
        self.run_read(move |sql| sql.query_scalar(select, &values![&source])).await
    }

    /// Reads up to `count_max` due orders, and returns those that no webhook has updated. Their next poll
    /// is already scheduled, so that no other node polls them too.
    pub async fn claim_orders_to_poll(
        &self,
        source: String,
        count_max: usize,
    ) -> Result<Vec<OrderToPoll>> {
        self.run_write(move |txn| {
            let select = "SELECT kind, id, status, version, polls FROM open_orders
                WHERE source = ?1 AND due_ms <= ?2 ORDER BY due_ms LIMIT ?3";
            let now_ms = txn.now_ms();
            let due = txn.get_sql().collect_rows(
                select,
                &values![&source, now_ms, count_max],
                |row| {
                    let order = Order { kind: row.take_value()?, id: row.take_value()? };
                    Ok((
                        order,
                        row.take_value::<String>()?,
                        row.take_value()?,
                        row.take_value::<usize>()?,
                    ))
                },
            )?;
            let mut orders_to_poll = Vec::new();
            for (order, status, version, polls) in due {
                match txn.load_newest_status(&source, &order)? {
                    Some((newest, _)) if newest.is_terminal => {
                        txn.unwatch_order(&source, &order)?
                    }
                    Some((newest, received_ms)) if newest.version > version => {
                        txn.schedule_poll(
                            &source,
                            &order,
                            &newest.status,
                            newest.version,
                            0,
                            received_ms,
                        )?;
                    }
                    _ => {
                        txn.schedule_poll(&source, &order, &status, version, polls + 1, now_ms)?;
                        orders_to_poll.push(OrderToPoll { order, version, poll_count: polls });
                    }
                }
            }
            Ok(orders_to_poll)
        })
        .await
    }

    /// Moves an order that awaited liquidity to the slow polling schedule.
    pub async fn clear_order_status(&self, source: &str, order: &Order) -> Result<()> {
        let key = Key::from_order(source, order);
        let update = "UPDATE open_orders SET status = '' WHERE order_key = ?1";
        self.run_write(move |txn| txn.get_sql().execute_statement(update, &values![&key]).map(drop))
            .await
    }

    pub async fn unwatch_order(&self, source: String, order: Order) -> Result<()> {
        self.run_write(move |txn| txn.unwatch_order(&source, &order)).await
    }
}

impl Txn<'_> {
    /// Starts to watch an order, unless it is being watched or its kind is not polled.
    pub fn watch_order(
        &mut self,
        source: &str,
        order: &Order,
        status: &str,
        version: i64,
    ) -> Result<()> {
        let event_source = self.settings.find_source(source);
        if event_source.is_some_and(|event_source| {
            !event_source.source.settings().api.is_polled_kind(&order.kind)
        }) {
            return Ok(());
        }
        let insert =
            "INSERT INTO open_orders VALUES (?1, ?2, ?3, ?4, ?5, ?6, 0, ?7) ON CONFLICT DO NOTHING";
        let key = Key::from_order(source, order);
        let due_ms = self.now_ms() + self.get_poll_delay_ms(source, status, 0);
        let row = values![&key, source, &order.kind, &order.id, status, version, due_ms];
        self.get_sql().execute_statement(insert, &row).map(drop)
    }

    fn schedule_poll(
        &mut self,
        source: &str,
        order: &Order,
        status: &str,
        version: i64,
        polls: usize,
        since_ms: i64,
    ) -> Result<()> {
        let update = "UPDATE open_orders SET status = ?2, version = ?3, polls = ?4, due_ms = ?5 WHERE order_key = ?1";
        let key = Key::from_order(source, order);
        let due_ms = since_ms + self.get_poll_delay_ms(source, status, polls);
        self.get_sql()
            .execute_statement(update, &values![&key, status, version, polls, due_ms])
            .map(drop)
    }

    fn unwatch_order(&mut self, source: &str, order: &Order) -> Result<()> {
        let key = Key::from_order(source, order);
        self.get_sql()
            .execute_statement("DELETE FROM open_orders WHERE order_key = ?1", &values![&key])
            .map(drop)
    }

    fn get_poll_delay_ms(&self, source: &str, status: &str, polls: usize) -> i64 {
        let event_source = self.settings.find_source(source);
        let poll_after = event_source
            .map_or(Duration::ZERO, |event_source| event_source.source.settings().api.poll_after.0);
        calculate_poll_delay(status, polls, poll_after).as_millis() as i64
    }

    /// The status in the order's newest stored event, and that event's `received_ms`.
    fn load_newest_status(
        &mut self,
        source: &str,
        order: &Order,
    ) -> Result<Option<(OrderStatus, i64)>> {
        let key = Key::from_object(source, Some(&order.kind), &order.id);
        self.load_entries([key])?;
        let Some(StateEntry::Object(object)) = self.state_cache.get_entry(key) else {
            return Ok(None);
        };
        let seqs = Vec::from_iter(object.newest_version.as_ref().map(|(_, seq)| *seq));
        let payload = events::load_payloads(self.get_sql(), &seqs)?.into_values().next();
        let order_status =
            payload.and_then(|payload| OrderStatus::from_webhook(&payload.get_event_bytes()));
        Ok(order_status
            .zip(events::load_records(self.get_sql(), &seqs)?.pop().map(|event| event.received_ms)))
    }
}
