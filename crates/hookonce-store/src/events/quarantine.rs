//! Quarantined events that are neither rerouted nor erased, and the quota that bounds them.
//!
//! A source's oldest `keep.quarantined` such events are never pruned. Newer ones are erased once
//! they are older than `keep.bodies`, so a flood cannot displace what was waiting before it, and
//! `status` reports the overflow for that long before anything is lost.

use std::collections::BTreeMap;

use hookonce_core::delivery::Seq;
use hookonce_core::settings::Settings;

use crate::backend::sql::{Sql, values};
use crate::{ActionReport, Page, Result, RetentionTime, Store, StoredCounters, events};

/// The SQL condition for such an event.
pub const UNRESOLVED_CONDITION: &str = "outcome = 'quarantined' AND erased = 0";
/// The counter of the events that were erased over the quota, by the source's name in `events`.
const OVERFLOW_COUNTER: &str = "quarantine_overflow";
const OVERFLOW_REASON: &str =
    "erased unresolved: its source had more quarantined events than `keep.quarantined`";
const OVERFLOW_ROWS_MAX: usize = 200;
const PAGE_ROWS: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct QuarantineUsage {
    pub unresolved_count: usize,
    /// How many events have ever been erased because they were over the quota.
    pub overflow_erased_count: i64,
    /// The names that its events were stored under, of which a renamed source has several.
    stored_names: Vec<String>,
}

impl Store {
    /// The usage of each source that has unresolved events, by its current name.
    pub async fn get_quarantine_usage(&self) -> Result<BTreeMap<String, QuarantineUsage>> {
        let settings = self.get_settings();
        self.run_read(move |sql| count_unresolved(sql, &settings)).await
    }

    /// The next page of the unresolved events of `source`, oldest first.
    pub async fn list_unresolved_events(&self, source: String, after: Seq) -> Result<Page<Seq>> {
        let settings = self.get_settings();
        let select = format!(
            "SELECT seq, source FROM events WHERE outcome = 'quarantined' AND seq > ?1 AND erased = 0
             ORDER BY seq LIMIT {PAGE_ROWS}"
        );
        self.run_read(move |sql| {
            let mut rows = sql.collect_rows(&select, &values![after], |row| {
                Ok((row.take_value()?, row.take_value::<String>()?))
            })?;
            let next = rows.get(PAGE_ROWS - 1).map(|(seq, _)| *seq);
            rows.retain(|(_, name)| get_current_name(&settings, name) == source);
            Ok(Page { items: rows.into_iter().map(|(seq, _)| seq).collect(), next })
        })
        .await
    }

    /// Erases some expired events that are over their source's quota. Returns whether there were any.
    pub(crate) async fn prune_quarantine_overflow(&self, time: &RetentionTime) -> Result<bool> {
        let retention = self.get_settings().server.keep;
        let mut has_erased = false;
        for (source, usage) in self.get_quarantine_usage().await? {
            if usage.unresolved_count <= retention.quarantined {
                continue;
            }
            let overflow =
                self.run_read(move |sql| list_overflow(sql, &usage, retention.quarantined));
            let mut overflow = overflow.await?;
            overflow.retain(|(seq, received_ms)| {
                time.is_expired(*seq, *received_ms, retention.bodies.as_millis())
            });
            if overflow.is_empty() {
                continue;
            }
            let event_count =
                self.erase_overflow(overflow.iter().map(|(seq, _)| *seq).collect()).await?;
            if event_count > 0 {
                tracing::warn!(
                    source,
                    event_count,
                    "erased quarantined events over `keep.quarantined`"
                );
                has_erased = true;
            }
        }
        Ok(has_erased)
    }

    async fn erase_overflow(&self, seqs: Vec<Seq>) -> Result<usize> {
        self.run_write(move |txn| {
            // An operator may have resolved one since it was chosen.
            let select =
                format!("SELECT seq FROM events WHERE seq = ?1 AND {UNRESOLVED_CONDITION}");
            let seqs = txn.get_sql().query_column(&select, &values![&seqs])?;
            let mut report = ActionReport::default();
            for event in events::load_records(txn.get_sql(), &seqs)? {
                if report.record_result(event.seq, txn.erase_event(&event))?.is_some() {
                    txn.counters.add_count(OVERFLOW_COUNTER, &event.source, 1);
                }
            }
            let update = "UPDATE events SET reason = ?2 WHERE seq = ?1";
            txn.get_sql()
                .execute_statement(update, &values![&report.succeeded, OVERFLOW_REASON])?;
            txn.audit_bulk_action(
                "retention",
                "erase over the quarantine quota",
                "event",
                &report.succeeded,
            )?;
            Ok(report.succeeded.len())
        })
        .await
    }
}

fn count_unresolved(
    sql: &mut dyn Sql,
    settings: &Settings,
) -> Result<BTreeMap<String, QuarantineUsage>> {
    let select =
        format!("SELECT source, count(*) FROM events WHERE {UNRESOLVED_CONDITION} GROUP BY source");
    let mut usages = BTreeMap::<String, QuarantineUsage>::new();
    for (name, count) in sql.collect_rows(&select, &[], |row| {
        Ok((row.take_value::<String>()?, row.take_value::<usize>()?))
    })? {
        let usage = usages.entry(get_current_name(settings, &name).into()).or_default();
        usage.unresolved_count += count;
        usage.stored_names.push(name);
    }
    if !usages.is_empty() {
        for (name, count) in StoredCounters::load_counters(sql)?.list_counts(OVERFLOW_COUNTER) {
            if let Some(usage) = usages.get_mut(get_current_name(settings, name)) {
                usage.overflow_erased_count += count;
            }
        }
    }
    Ok(usages)
}

/// The number and `received_ms` of the oldest events over `quota`.
fn list_overflow(
    sql: &mut dyn Sql,
    usage: &QuarantineUsage,
    quota: usize,
) -> Result<Vec<(Seq, i64)>> {
    let names: Vec<_> = usage.stored_names.iter().map(Into::into).collect();
    let placeholders: Vec<_> = (1..=names.len()).map(|index| format!("?{index}")).collect();
    let select = format!(
        "SELECT seq, received_ms FROM events WHERE {UNRESOLVED_CONDITION} AND source IN ({})
         ORDER BY seq LIMIT {OVERFLOW_ROWS_MAX} OFFSET {quota}",
        placeholders.join(",")
    );
    sql.collect_rows(&select, &names, |row| Ok((row.take_value()?, row.take_value()?)))
}

fn get_current_name<'a>(settings: &'a Settings, stored_name: &'a str) -> &'a str {
    settings.find_source(stored_name).map_or(stored_name, |event_source| event_source.name())
}
