//! The rows of `owed` and `ended`. A delivery changes state by being deleted and reinserted, so that one
//! code path maintains its table, the counters and the ordering keys.

pub mod claim;
pub mod contact_wait;
pub mod failures;
pub mod leases;
pub mod pause;

use foldhash::{HashMap, HashSet};
use hookonce_core::delivery::{Delivery, DeliveryState, DeltaAmount, ReasonCode, Seq};

use crate::backend::sql::{Row, Sql, Value, encode_json_list, values};
use crate::writer::transaction::Txn;
use crate::{Result, Store, StoreError};

pub const COLUMNS: &str = "seq, id, event, route, destination, state, reason, reason_code, due_ms, lease, lane, effect, delta, total, ordinal, size, awaits, unrouted, erased, replay_of, is_dry_run, attempts, waits_spent, unknown_outcomes, history, created_ms, first_claimed_ms, changed_ms, body";

/// The indexes by event omit a delivery whose `seq` exceeds its event's by at most this much.
const UNINDEXED_SEQ_DISTANCE: Seq = 3;

/// [`COLUMNS`] with NULL in place of `body`, for a query that must not load bodies.
pub fn format_columns_without_body() -> String {
    COLUMNS.replace(", body", ", NULL")
}

/// Reads [`COLUMNS`].
pub fn read_delivery(row: &mut Row) -> Result<Delivery> {
    Ok(Delivery {
        seq: row.take_value()?,
        id: row.take_value()?,
        event: row.take_value()?,
        route: row.take_value()?,
        destination: row.take_value()?,
        state: row.take_named()?,
        reason: row.take_value()?,
        reason_code: row.take_optional_named()?,
        due_ms: row.take_value()?,
        lease: row.take_value()?,
        ordering_key: row.take_value()?,
        effect: row.take_value()?,
        amount: match (row.take_value()?, row.take_value()?, row.take_value()?) {
            (Some(delta), Some(total), Some(ordinal)) => {
                Some(DeltaAmount { delta, total, ordinal })
            }
            _ => None,
        },
        size_bytes: row.take_value()?,
        awaited_contact: row.take_value()?,
        is_placeholder: row.take_value()?,
        is_erased: row.take_value()?,
        replay_of: row.take_value()?,
        is_dry_run: row.take_value()?,
        attempt_count: row.take_value()?,
        retry_count: row.take_value()?,
        unknown_outcome_count: row.take_value()?,
        history: row.take_list()?,
        created_ms: row.take_value()?,
        first_claimed_ms: row.take_value()?,
        changed_ms: row.take_value()?,
        body: row.take_value()?,
    })
}

fn to_row_values<'a>(
    delivery: &'a Delivery,
    history: &'a Option<String>,
    now_ms: i64,
) -> [Value<'a>; 29] {
    let get_amount_field = |part: fn(DeltaAmount) -> i64| delivery.amount.map(part);
    let body =
        if delivery.is_erased && !delivery.state.is_outstanding() { &None } else { &delivery.body };
    values![
        delivery.seq,
        &delivery.id,
        delivery.event,
        &delivery.route,
        &delivery.destination,
        delivery.state.name(),
        &delivery.reason,
        delivery.reason_code.map(ReasonCode::name),
        delivery.due_ms,
        delivery.lease,
        delivery.ordering_key,
        &delivery.effect,
        get_amount_field(|fields| fields.delta),
        get_amount_field(|fields| fields.total),
        get_amount_field(|fields| fields.ordinal),
        delivery.size_bytes,
        &delivery.awaited_contact,
        delivery.is_placeholder,
        delivery.is_erased,
        delivery.replay_of,
        delivery.is_dry_run,
        delivery.attempt_count,
        delivery.retry_count,
        delivery.unknown_outcome_count,
        history,
        delivery.created_ms,
        delivery.first_claimed_ms,
        now_ms,
        body,
    ]
}

pub fn load_outstanding(sql: &mut dyn Sql, seqs: &[Seq]) -> Result<Vec<Delivery>> {
    sql.collect_rows(
        &format!("SELECT {COLUMNS} FROM owed WHERE seq = ?1"),
        &values![seqs],
        read_delivery,
    )
}

/// Outstanding and completed deliveries, oldest first.
pub fn find_deliveries(sql: &mut dyn Sql, seqs: &[Seq]) -> Result<Vec<Delivery>> {
    let mut found = Vec::new();
    for table in ["owed", "ended"] {
        let select = format!("SELECT {COLUMNS} FROM {table} WHERE seq = ?1");
        found.extend(sql.collect_rows(&select, &values![seqs], read_delivery)?);
    }
    found.sort_by_key(|delivery| delivery.seq);
    Ok(found)
}

/// All deliveries of `events`, oldest first.
pub fn list_by_events(sql: &mut dyn Sql, events: &[Seq]) -> Result<Vec<Delivery>> {
    let seqs =
        [list_delivery_seqs(sql, "owed", events)?, list_delivery_seqs(sql, "ended", events)?]
            .concat();
    find_deliveries(sql, &seqs)
}

/// The deliveries of these events that are in `table`.
pub fn list_delivery_seqs(sql: &mut dyn Sql, table: &str, events: &[Seq]) -> Result<Vec<Seq>> {
    Ok(list_event_delivery_pairs(sql, table, events)?.into_iter().map(|(_, seq)| seq).collect())
}

/// The deliveries of `events` that are in `table`, as pairs of event and delivery `seq`.
pub fn list_event_delivery_pairs(
    sql: &mut dyn Sql,
    table: &str,
    events: &[Seq],
) -> Result<Vec<(Seq, Seq)>> {
    let mut nearby_seqs: Vec<_> = events
        .iter()
        .flat_map(|event| (1..=UNINDEXED_SEQ_DISTANCE).map(|offset| event.saturating_add(offset)))
        .collect();
    nearby_seqs.sort_unstable();
    nearby_seqs.dedup();
    let pair = |row: &mut Row| Ok((row.take_value()?, row.take_value()?));
    let select = format!("SELECT event, seq FROM {table} WHERE seq = ?1");
    let mut pairs: Vec<(Seq, Seq)> = sql.collect_rows(&select, &values![&nearby_seqs], pair)?;
    let requested_events: HashSet<_> = events.iter().collect();
    pairs.retain(|(event, seq)| {
        requested_events.contains(event) && *seq <= event + UNINDEXED_SEQ_DISTANCE
    });
    let select = format!(
        "SELECT event, seq FROM {table} WHERE event = ?1 AND seq > event + {UNINDEXED_SEQ_DISTANCE}"
    );
    pairs.extend(sql.collect_rows(&select, &values![events], pair)?);
    Ok(pairs)
}

pub fn load_delivery(sql: &mut dyn Sql, seq: Seq) -> Result<Delivery> {
    find_deliveries(sql, &[seq])?
        .pop()
        .ok_or_else(|| StoreError::NotFound(format!("there is no delivery {seq}")))
}

impl Store {
    pub async fn get_delivery(&self, seq: Seq) -> Result<Delivery> {
        self.run_read(move |sql| load_delivery(sql, seq)).await
    }

    pub async fn list_event_deliveries(&self, events: Vec<Seq>) -> Result<Vec<Delivery>> {
        self.run_read(move |sql| list_by_events(sql, &events)).await
    }
}

impl Txn<'_> {
    /// Deletes outstanding deliveries, as they were read, so that they can be changed and passed to
    /// [`insert_deliveries`](Self::insert_deliveries).
    pub fn delete_deliveries<'d>(
        &mut self,
        deliveries: impl IntoIterator<Item = &'d Delivery>,
    ) -> Result<()> {
        let mut seqs = Vec::new();
        for delivery in deliveries {
            self.counters.add_count(delivery.state.to_public().name(), &delivery.destination, -1);
            seqs.push(delivery.seq);
        }
        self.get_sql()
            .execute_statement("DELETE FROM owed WHERE seq = ?1", &values![&seqs])
            .map(drop)
    }

    /// Discards outstanding deliveries, as they were read, for a reason that has no code.
    pub fn discard_deliveries(&mut self, deliveries: Vec<Delivery>, reason: &str) -> Result<()> {
        self.delete_deliveries(&deliveries)?;
        let discard = |delivery: Delivery| delivery.into_discarded(reason, None);
        self.insert_deliveries(&deliveries.into_iter().map(discard).collect::<Vec<_>>())
    }

    /// Stores new contents of outstanding deliveries that keep their numbers.
    pub fn replace_deliveries(&mut self, deliveries: &[Delivery]) -> Result<()> {
        let seqs: Vec<_> = deliveries.iter().map(|delivery| delivery.seq).collect();
        let stored = load_outstanding(self.get_sql(), &seqs)?;
        self.delete_deliveries(&stored)?;
        self.insert_deliveries(deliveries)
    }

    /// Inserts deliveries that keep their position within their ordering keys, and unblocks the successors
    /// of the completed ones.
    pub fn insert_deliveries(&mut self, deliveries: &[Delivery]) -> Result<()> {
        self.insert_delivery_rows(deliveries)?;
        self.unblock_next_deliveries(
            deliveries.iter().filter(|delivery| !delivery.state.is_outstanding()),
        )
    }

    /// Unblocks the first outstanding delivery of each ordering key that `removed` has left.
    pub fn unblock_next_deliveries<'d>(
        &mut self,
        removed: impl Iterator<Item = &'d Delivery>,
    ) -> Result<()> {
        for (destination, ordering_keys) in group_ordering_keys(removed) {
            let heads: Vec<_> = self
                .find_first_outstanding(destination, &ordering_keys)?
                .into_iter()
                .map(|(_, head)| head)
                .collect();
            let release = "UPDATE owed SET state = 'pending', changed_ms = ?2,
                due_ms = CASE WHEN due_ms < ?2 THEN ?2 ELSE due_ms END WHERE seq = ?1 AND state = 'held'";
            let now_ms = self.now_ms();
            if self.get_sql().execute_statement(release, &values![&heads, now_ms])? > 0 {
                self.notify_destination(destination);
            }
        }
        Ok(())
    }

    /// Inserts new deliveries, each as the last of its ordering key.
    pub fn enqueue_deliveries(&mut self, mut deliveries: Vec<Delivery>) -> Result<()> {
        let mut occupied_keys = HashSet::default();
        // An ordering key created in this transaction has no rows before the first `enqueue_deliveries`.
        let has_enqueued = std::mem::replace(&mut self.has_enqueued, true);
        let with_existing_key = deliveries.iter().filter(|delivery| {
            delivery
                .ordering_key
                .is_some_and(|ordering_key| has_enqueued || ordering_key <= self.initial_last_seq)
        });
        for (destination, ordering_keys) in group_ordering_keys(with_existing_key) {
            occupied_keys.extend(
                self.find_first_outstanding(destination, &ordering_keys)?
                    .into_iter()
                    .map(|(ordering_key, _)| (destination.to_owned(), ordering_key)),
            );
        }
        for delivery in &mut deliveries {
            if delivery.ordering_key.is_some_and(|ordering_key| {
                !occupied_keys.insert((delivery.destination.clone(), ordering_key))
            }) {
                delivery.state = DeliveryState::Blocked;
            }
        }
        self.insert_delivery_rows(&deliveries)
    }

    fn insert_delivery_rows(&mut self, deliveries: &[Delivery]) -> Result<()> {
        let deliveries = &*self.redact_erased(deliveries);
        let histories: Vec<_> =
            deliveries.iter().map(|delivery| encode_json_list(&delivery.history)).collect();
        let mut outstanding = Vec::new();
        let mut completed = Vec::new();
        for (delivery, history) in deliveries.iter().zip(&histories) {
            let rows =
                if delivery.state.is_outstanding() { &mut outstanding } else { &mut completed };
            rows.extend(to_row_values(delivery, history, self.now_ms()));
            self.counters.add_count(delivery.state.to_public().name(), &delivery.destination, 1);
            if delivery.state == DeliveryState::Pending && delivery.lease.is_none() {
                self.notify_destination(&delivery.destination);
            }
        }
        self.get_sql().insert_rows("owed", COLUMNS, &outstanding)?;
        self.get_sql().insert_rows("ended", COLUMNS, &completed)
    }

    /// Each of `ordering_keys` that has an outstanding delivery, with the `seq` of the first.
    fn find_first_outstanding(
        &mut self,
        destination: &str,
        ordering_keys: &[Seq],
    ) -> Result<Vec<(Seq, Seq)>> {
        let select = "SELECT value, (SELECT min(seq) FROM owed WHERE lane = value AND destination = ?2) FROM each(?1)";
        let rows =
            self.get_sql().collect_rows(select, &values![ordering_keys, destination], |row| {
                Ok((row.take_value()?, row.take_value::<Option<Seq>>()?))
            })?;
        Ok(rows
            .into_iter()
            .filter_map(|(ordering_key, head)| Some((ordering_key, head?)))
            .collect())
    }
}

fn group_ordering_keys<'a>(
    deliveries: impl Iterator<Item = &'a Delivery>,
) -> HashMap<&'a str, Vec<Seq>> {
    let mut ordering_keys = HashMap::<_, Vec<_>>::default();
    for delivery in deliveries {
        if let Some(ordering_key) = delivery.ordering_key {
            ordering_keys.entry(&*delivery.destination).or_default().push(ordering_key);
        }
    }
    for keys in ordering_keys.values_mut() {
        keys.sort_unstable();
        keys.dedup();
    }
    ordering_keys
}
