//! The data that `reconcile` and the rollout gate read and store.

use foldhash::{HashMap, HashSet};
use hookonce_core::delivery::{DeliveryState, DeltaAmount, ReasonCode, Seq};
use hookonce_core::key::Key;
use hookonce_core::paygate::DayResult;
use hookonce_core::rules::StateEntry;

use crate::backend::sql::values;
use crate::{Page, Result, Store, StoreError, build_corruption_error};

/// How many sequence numbers one page of effects scans.
const SCAN_SEQ_RANGE: Seq = 50_000;
/// The `under_review` rate is computed from at most this many of the newest events.
const REVIEW_EVENTS_MAX: usize = 10_000;

/// A delivery that has a `once` key or changes a balance.
#[derive(Clone, Debug)]
pub struct RecordedEffect {
    pub key: String,
    pub amount: Option<DeltaAmount>,
    /// One that an operator applied by hand, or replayed with success, counts as delivered. A dry run
    /// counts as discarded.
    pub state: DeliveryState,
    /// When its event happened.
    pub time_ms: i64,
    pub created_ms: i64,
    pub unknown_outcomes: i64,
    pub body: Option<bytes::Bytes>,
}

impl Store {
    /// The effects of `routes` in one `seq` range of the store. Pages go from newest to oldest.
    pub async fn list_effects(
        &self,
        routes: Vec<String>,
        before: Option<Seq>,
        with_bodies: bool,
    ) -> Result<Page<RecordedEffect>> {
        self.run_read(move |sql| {
            let mut seq_max = None;
            for table in ["owed", "ended"] {
                let select = format!("SELECT max(seq) FROM {table} WHERE seq < ?1");
                seq_max = seq_max.max(sql.query_scalar::<Seq>(&select, &values![before.unwrap_or(Seq::MAX)])?);
            }
            let Some(seq_max) = seq_max else { return Ok(Page { items: Vec::new(), next: None }) };
            let seq_min = seq_max - SCAN_SEQ_RANGE;
            let mut items = Vec::new();
            let body = if with_bodies { "body" } else { "NULL" };
            let had_effect = format!(
                "(reason_code = '{}' OR state = 'delivered' AND coalesce(reason_code, '') <> '{}')",
                ReasonCode::AppliedManually.name(),
                ReasonCode::DryRun.name(),
            );
            for (table, route) in routes.iter().flat_map(|route| [("owed", route), ("ended", route)]) {
                let select = format!(
                    "SELECT effect, delta, total, ordinal,
                    CASE WHEN state NOT IN ('delivered', 'discarded') THEN state
                        WHEN {had_effect} OR delta IS NULL AND EXISTS (
                            SELECT 1 FROM ended AS again WHERE again.event = d.event AND again.route = d.route
                            AND again.replay_of IS NOT NULL AND {had_effect}
                        ) THEN 'delivered' ELSE 'discarded' END,
                    coalesce((SELECT coalesce(time_ms, received_ms) FROM events WHERE seq = d.event), created_ms),
                    created_ms, unknown_outcomes, {body}
                    FROM {table} AS d WHERE seq <= ?1 AND seq >= ?2 AND route = ?3 AND effect IS NOT NULL AND replay_of IS NULL"
                );
                items.extend(sql.collect_rows(&select, &values![seq_max, seq_min, route], |row| {
                    Ok(RecordedEffect {
                        key: row.take_value()?,
                        amount: match (row.take_value()?, row.take_value()?, row.take_value()?) {
                            (Some(delta), Some(total), Some(ordinal)) => Some(DeltaAmount { delta, total, ordinal }),
                            _ => None,
                        },
                        state: row.take_named::<DeliveryState>()?.to_public(),
                        time_ms: row.take_value()?,
                        created_ms: row.take_value()?,
                        unknown_outcomes: row.take_value()?,
                        body: row.take_value()?,
                    })
                })?);
            }
            Ok(Page { items, next: (seq_min > 0).then_some(seq_min) })
        })
        .await
    }

    /// The keys in `names` that the state of `route` records as applied. That state outlives their
    /// deliveries.
    pub async fn filter_applied_keys(
        &self,
        route: String,
        names: Vec<String>,
    ) -> Result<Vec<String>> {
        let shared = self.0.shared.clone();
        let settings = self.get_settings();
        self.run_read(move |sql| {
            let route = settings.find_route(&route).ok_or(StoreError::Outdated)?;
            let source = settings.sources[&route.settings.from].get_stored_name();
            let is_once = route.settings.once.is_some();
            let key = |name: &str| match is_once {
                true => Key::from_once(&route.scope, name),
                false => Key::from_object(source, None, name).with_lowest_kind(),
            };
            let keys: Vec<_> = names.iter().map(|name| key(name)).collect();
            let (once, objects) = if is_once { (&keys[..], &[][..]) } else { (&[][..], &keys[..]) };
            let has_effect = |(key, entry): (Key, StateEntry)| match entry {
                StateEntry::Object(object) => object
                    .find_balance(route)
                    .filter(|it| it.total != 0)
                    .map(|_| key.with_lowest_kind()),
                once => once.get_once_owner(route).map(|_| key),
            };
            let found: HashSet<_> = shared
                .load_entries(sql, once, objects)?
                .into_iter()
                .filter_map(has_effect)
                .collect();
            Ok(names.into_iter().filter(|name| found.contains(&key(name))).collect())
        })
        .await
    }

    /// Replaces the stored results of `scope` for `days`.
    pub async fn save_reconciliation(&self, scope: String, days: Vec<DayResult>) -> Result<()> {
        let actor = self.1;
        self.run_write(move |txn| {
            txn.insert_audit_entry(actor, "reconcile", &format!("route {scope}"))?;
            let upsert = "INSERT INTO reconciliations VALUES (?1, ?2, ?3, ?4, ?5)
                ON CONFLICT (scope, day) DO UPDATE SET matched = ?3, differences = ?4, finished = ?5";
            days.iter().try_for_each(|result| {
                let (day, [matched, differences]) = (result.day.to_string(), [result.matched, result.differences].map(i64::from));
                txn.get_sql().execute_statement(upsert, &values![&scope, &day, matched, differences, result.finished]).map(drop)
            })
        })
        .await
    }

    /// A scope's results, newest first.
    pub async fn list_reconciliations(
        &self,
        scope: String,
        count_max: usize,
    ) -> Result<Vec<DayResult>> {
        let select = "SELECT day, matched, differences, finished FROM reconciliations WHERE scope = ?1 ORDER BY day DESC LIMIT ?2";
        self.run_read(move |sql| {
            sql.collect_rows(select, &values![&scope, count_max], |row| {
                Ok(DayResult {
                    day: row
                        .take_value::<String>()?
                        .parse()
                        .map_err(|_| build_corruption_error("a row"))?,
                    matched: row.take_value::<i64>()? as u32,
                    differences: row.take_value::<i64>()? as u32,
                    finished: row.take_value()?,
                })
            })
        })
        .await
    }

    /// How many of a source's deposits have been settled or put under review since `since_ms`, and how many
    /// of those were ever under review.
    pub async fn count_reviewed_deposits(
        &self,
        source: String,
        since_ms: i64,
    ) -> Result<(usize, usize)> {
        let select = "SELECT object, type FROM
            (SELECT source, object, type, outcome, received_ms FROM events
             WHERE type = 'deposit.settled' OR type = 'deposit.under_review' ORDER BY seq DESC LIMIT ?3) AS verdicts
            WHERE source = ?1 AND received_ms >= ?2 AND outcome IN ('accepted', 'stale')";
        self.run_read(move |sql| {
            let mut reviewed = HashMap::<Option<String>, bool>::default();
            sql.query_rows(select, &values![&source, since_ms, REVIEW_EVENTS_MAX], &mut |row| {
                let was_reviewed = reviewed.entry(row.take_value()?).or_default();
                *was_reviewed |= row.take_value::<String>()? == "deposit.under_review";
                Ok(())
            })?;
            Ok((reviewed.len(), reviewed.values().filter(|was_reviewed| **was_reviewed).count()))
        })
        .await
    }
}
