//! Pages of events and deliveries.
//!
//! Filters have no indexes, which would slow every write. Instead a page scans a bounded range of the
//! store, so it can be short or empty and still have a `next`.

use hookonce_core::delivery::{Delivery, DeliveryState, Seq};
use hookonce_core::rules::EventOutcome;

use crate::backend::sql::{Row, Sql, Value, values};
use crate::events::{self, EventRecord};
use crate::{Result, Store, deliveries};

/// How many rows of a table one page scans.
const SCAN_ROWS_MAX: usize = 25_000;
/// The rows of a partial index are not adjacent, so each costs a separate read.
const INDEX_SCAN_ROWS_MAX: usize = 2500;
const PENDING_SCAN_ROWS_MAX: usize = 2000;

#[derive(Debug)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `before` of the next page, or its `after` where the oldest come first. Absent at the end.
    pub next: Option<Seq>,
}

/// Which part of the store to list.
#[derive(Clone, Copy, Debug, Default)]
pub struct ListRange {
    pub since_ms: Option<i64>,
    /// Exclusive.
    pub until_ms: Option<i64>,
    /// Lists only rows with a higher `seq`, oldest first.
    pub after: Option<Seq>,
}

#[derive(Clone, Debug, Default)]
pub struct EventFilter {
    pub source: Option<String>,
    pub event_type: Option<String>,
    pub outcome: Option<EventOutcome>,
    pub range: ListRange,
}

#[derive(Clone, Debug, Default)]
pub struct DeliveryFilter {
    pub destination: Option<String>,
    pub route: Option<String>,
    pub state: Option<DeliveryState>,
    pub without_replays: bool,
    pub range: ListRange,
}

impl Store {
    pub async fn list_events(
        &self,
        filter: EventFilter,
        before: Option<Seq>,
        count_max: usize,
    ) -> Result<Page<EventRecord>> {
        self.run_read(move |sql| {
            let mut scan = PageScan::new(sql, filter.range, "received_ms", before, count_max)?;
            scan.add_condition("source =", &filter.source);
            scan.add_condition("type =", &filter.event_type);
            match filter.outcome {
                Some(EventOutcome::Quarantined) => {
                    scan.index_condition = "AND outcome = 'quarantined'"
                }
                outcome => scan.add_condition("outcome =", outcome.map(EventOutcome::name)),
            }
            scan.load_page(sql, "events", events::COLUMNS, EventRecord::from_row, |event| event.seq)
        })
        .await
    }

    /// The deliveries come without their bodies.
    pub async fn list_deliveries(
        &self,
        filter: DeliveryFilter,
        before: Option<Seq>,
        count_max: usize,
    ) -> Result<Page<Delivery>> {
        self.run_read(move |sql| {
            let mut scan = PageScan::new(sql, filter.range, "created_ms", before, count_max)?;
            scan.add_condition("destination =", &filter.destination);
            scan.add_condition("route =", &filter.route);
            scan.condition.extend(filter.without_replays.then_some(" AND replay_of IS NULL"));
            match filter.state {
                Some(DeliveryState::Pending) => {
                    scan.condition += " AND state IN ('pending', 'held')"
                }
                state => scan.add_condition("state =", state.map(DeliveryState::name)),
            }
            scan.index_condition = match filter.state {
                Some(DeliveryState::Dead) => "AND state = 'dead'",
                Some(DeliveryState::InDoubt) => "AND state = 'in_doubt'",
                _ => "",
            };
            let columns = deliveries::format_columns_without_body();
            let rank = |seq: Seq| if scan.is_ascending { seq } else { -seq };
            let mut merged = Page { items: Vec::new(), next: None };
            for (table, is_outstanding) in [("owed", true), ("ended", false)] {
                if filter.state.is_none_or(|state| state.is_outstanding() == is_outstanding) {
                    let page =
                        scan.load_page(sql, table, &columns, deliveries::read_delivery, |row| {
                            row.seq
                        })?;
                    merged.items.extend(page.items);
                    merged.next =
                        merged.next.into_iter().chain(page.next).min_by_key(|seq| rank(*seq));
                }
            }
            // Only the range that was scanned in both tables is complete.
            merged.items.retain(|row| merged.next.is_none_or(|next| rank(row.seq) <= rank(next)));
            merged.items.sort_by_key(|delivery| rank(delivery.seq));
            if merged.items.len() > count_max {
                merged.items.truncate(count_max);
                merged.next = merged.items.last().map(|delivery| delivery.seq);
            }
            Ok(merged)
        })
        .await
    }

    /// The highest `seq` of any event or delivery.
    pub async fn get_latest_seq(&self) -> Result<Seq> {
        let select = "SELECT max(seq) FROM (SELECT max(seq) AS seq FROM events
            UNION ALL SELECT max(seq) FROM owed UNION ALL SELECT max(seq) FROM ended) AS each";
        self.run_read(|sql| Ok(sql.query_scalar(select, &[])?.unwrap_or(0))).await
    }

    /// The creation time of the oldest pending delivery to `destination`. In a long queue, only the first
    /// rows by `due_ms` and the first by `seq` are scanned.
    pub async fn get_oldest_pending_ms(&self, destination: String) -> Result<Option<i64>> {
        let select = "SELECT min(created_ms) FROM (
            SELECT created_ms FROM (SELECT created_ms FROM owed WHERE destination = ?1 AND state = 'pending'
                ORDER BY due_ms, seq LIMIT ?2) AS due
            UNION ALL SELECT created_ms FROM (SELECT created_ms, destination, state FROM owed ORDER BY seq LIMIT ?2) AS stored
                WHERE destination = ?1 AND state = 'pending') AS either";
        self.run_read(move |sql| {
            sql.query_scalar(select, &values![&destination, PENDING_SCAN_ROWS_MAX])
        })
        .await
    }
}

/// The last event received before `time_ms` and the first that was not. `seq` increases with time, so a
/// binary search replaces an index.
pub fn find_seqs_around_time(sql: &mut dyn Sql, time_ms: i64) -> Result<(Seq, Seq)> {
    let select = "SELECT seq, received_ms FROM events WHERE seq >= ?1 ORDER BY seq LIMIT 1";
    let mut earlier = 0;
    let mut later = Seq::MAX;
    let mut upper_bound: Seq = sql.query_scalar("SELECT max(seq) FROM events", &[])?.unwrap_or(0);
    while earlier < upper_bound {
        let middle = earlier + (upper_bound - earlier + 1) / 2;
        let next = sql.collect_rows(select, &values![middle], |row| {
            Ok((row.take_value()?, row.take_value::<i64>()?))
        })?;
        match next[..] {
            [(seq, received_ms)] if received_ms < time_ms => earlier = seq,
            [(seq, _)] => (later, upper_bound) = (seq, middle - 1),
            _ => break,
        }
    }
    Ok((earlier, later))
}

struct PageScan<'a> {
    /// Both are exclusive.
    bounds: (Seq, Seq),
    is_ascending: bool,
    count_max: usize,
    /// The condition of a partial index. Only its rows count towards the scan limit.
    index_condition: &'static str,
    condition: String,
    values: Vec<Value<'a>>,
}

impl<'a> PageScan<'a> {
    fn new(
        sql: &mut dyn Sql,
        range: ListRange,
        time_column: &str,
        before: Option<Seq>,
        count_max: usize,
    ) -> Result<PageScan<'a>> {
        let mut bounds = (range.after.unwrap_or(0), before.unwrap_or(Seq::MAX));
        if let Some(since_ms) = range.since_ms {
            bounds.0 = bounds.0.max(find_seqs_around_time(sql, since_ms)?.0);
        }
        if let Some(until_ms) = range.until_ms {
            bounds.1 = bounds.1.min(find_seqs_around_time(sql, until_ms)?.1);
        }
        let is_ascending = range.after.is_some();
        let condition = String::new();
        let mut scan = PageScan {
            bounds,
            is_ascending,
            count_max,
            index_condition: "",
            condition,
            values: Vec::new(),
        };
        scan.add_condition(&format!("{time_column} >="), range.since_ms);
        scan.add_condition(&format!("{time_column} <"), range.until_ms);
        Ok(scan)
    }

    /// Does nothing for a null.
    fn add_condition(&mut self, comparison: &str, value: impl Into<Value<'a>>) {
        let value = value.into();
        if !matches!(value, Value::Int(None) | Value::Text(None)) {
            self.values.push(value);
            self.condition += &format!(" AND {comparison} ?{}", self.values.len() + 3);
        }
    }

    fn load_page<T>(
        &self,
        sql: &mut dyn Sql,
        table: &str,
        columns: &str,
        read: fn(&mut Row) -> Result<T>,
        seq: fn(&T) -> Seq,
    ) -> Result<Page<T>> {
        let PageScan {
            bounds: (mut after, mut before), index_condition: index, ref condition, ..
        } = *self;
        let rows = format!("FROM {table} WHERE seq > ?1 AND seq < ?2 {index}");
        let order = if self.is_ascending { "ORDER BY seq" } else { "ORDER BY seq DESC" };
        let mut next = None;
        if !condition.is_empty() {
            let row_limit = if index.is_empty() { SCAN_ROWS_MAX } else { INDEX_SCAN_ROWS_MAX };
            let boundary = format!("SELECT seq {rows} {order} LIMIT 1 OFFSET {row_limit}");
            next = sql.query_scalar::<Seq>(&boundary, &values![after, before])?;
        }
        match next {
            Some(boundary) if self.is_ascending => before = boundary + 1,
            Some(boundary) => after = boundary - 1,
            None => {}
        }
        let select = format!("SELECT {columns} {rows}{condition} {order} LIMIT ?3");
        let bounds = values![after, before, self.count_max + 1];
        let mut items = sql.collect_rows(&select, &[&bounds[..], &self.values].concat(), read)?;
        if items.len() > self.count_max {
            items.truncate(self.count_max);
            next = items.last().map(seq);
        }
        Ok(Page { items, next })
    }
}
