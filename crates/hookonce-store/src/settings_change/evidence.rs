//! Evaluating changed key expressions on the stored bodies, newest first.
//!
//! `check` reads a store that is not migrated yet, so these statements must work on every format.

use foldhash::HashMap;
use hookonce_core::delivery::Seq;
use hookonce_core::rules::settings_change::{
    KeyChange, SettingsPlan, StoredKeys, StoredState, list_key_changes, plan_settings_change,
};
use hookonce_core::rules::{EventOutcome, SkipReason, SkippedRoute};
use hookonce_core::settings::Settings;

use super::state::load_stored_state;
use crate::backend::sql::{Sql, values};
use crate::counters::{EVENT_COUNTER, StoredCounters};
use crate::{Result, StoreError, deliveries, events};

const PAGE_SIZE: usize = 1000;
/// For a setting that was not edited, only this many of the newest bodies are searched for a key.
const SAMPLED_BODY_COUNT_MAX: usize = 20_000;

pub struct EvidenceScan {
    changes: Vec<KeyChange>,
    /// The bodies that remain lie strictly between these numbers.
    after_seq: Seq,
    before_seq: Seq,
    /// The newest body when the scan started.
    newest_seq: Seq,
    body_count: usize,
    /// The number of unerased bodies of each source, by its current name.
    body_count_by_source: HashMap<String, i64>,
}

/// The columns of `events` that keys are compared with.
struct KeyRow {
    seq: Seq,
    source: String,
    id: String,
    kind: Option<String>,
    object: Option<String>,
    version: Option<String>,
    received_ms: i64,
    outcome: EventOutcome,
    notes: Vec<SkippedRoute>,
}

impl EvidenceScan {
    /// Binds the stored history to `settings`, so that former names resolve.
    pub fn new(sql: &mut dyn Sql, settings: &Settings) -> Result<EvidenceScan> {
        let state = load_stored_state(sql, settings)?;
        let changes = list_key_changes(settings, &state);
        settings.bind_history(state.history.unwrap_or_default());
        let newest_seq = sql.query_scalar("SELECT max(seq) FROM bodies", &[])?.unwrap_or(0);
        Ok(EvidenceScan {
            changes,
            after_seq: 0,
            before_seq: newest_seq + 1,
            newest_seq,
            body_count: 0,
            body_count_by_source: HashMap::default(),
        })
    }

    pub fn is_finished(&self) -> bool {
        let is_searched = |change: &KeyChange| {
            change.needs_evidence()
                && (change.needs_full_scan() || self.body_count < SAMPLED_BODY_COUNT_MAX)
        };
        self.before_seq <= self.after_seq || !self.changes.iter().any(is_searched)
    }

    pub fn read_page(&mut self, sql: &mut dyn Sql, settings: &Settings) -> Result<()> {
        let select = "SELECT seq, CAST(length(body) AS BIGINT) FROM bodies
            WHERE seq > ?1 AND seq < ?2 ORDER BY seq DESC LIMIT ?3";
        let bounds = values![self.after_seq, self.before_seq, PAGE_SIZE];
        let sizes =
            sql.collect_rows(select, &bounds, |row| Ok((row.take_value()?, row.take_value()?)))?;
        let seqs = events::limit_to_read_size(sizes);
        self.before_seq = seqs.last().copied().unwrap_or(self.after_seq);
        self.body_count += seqs.len();

        let mut payloads = events::load_payloads(sql, &seqs)?;
        let mut once_keys = load_once_keys(sql, &seqs)?;
        for row in load_key_rows(sql, &seqs)? {
            let Some(event_source) = settings.find_source(&row.source) else { continue };
            *self.body_count_by_source.entry(event_source.name().into()).or_default() += 1;
            let changes = self.changes.iter_mut();
            let mut changes = changes
                .filter(|it| it.source == event_source.name() && it.needs_evidence())
                .peekable();
            let is_identified =
                !matches!(row.outcome, EventOutcome::Quarantined | EventOutcome::Duplicate);
            let payload = payloads.remove(&row.seq).filter(|_| is_identified);
            let Some(payload) = payload.filter(|_| changes.peek().is_some()) else { continue };
            let mut once_keys = once_keys.remove(&row.seq).unwrap_or_default();
            once_keys.extend(row.notes.into_iter().filter_map(|note| match note.why {
                SkipReason::Once { key, .. } => Some((note.route, key)),
                _ => None,
            }));
            let stored = StoredKeys {
                seq: row.seq,
                id: &row.id,
                kind: row.kind.as_deref(),
                object: row.object.as_deref(),
                version: row.version.as_deref(),
                received_ms: row.received_ms,
                once_keys: &once_keys,
            };
            let event = event_source.source.identify_event(payload);
            changes.for_each(|change| change.add_evidence(settings, &stored, &event));
        }
        Ok(())
    }

    /// Reads the bodies that were stored since the scan started, and plans against `state`.
    pub fn plan_change(
        mut self,
        sql: &mut dyn Sql,
        settings: &Settings,
        state: &StoredState,
    ) -> Result<SettingsPlan> {
        let mut changes = list_key_changes(settings, state);
        for change in &mut changes {
            if let Some(scanned) = self.changes.iter().find(|it| it.token == change.token) {
                change.evidence = scanned.evidence.clone();
            }
        }
        self.changes = changes;
        self.after_seq = self.newest_seq;
        self.before_seq = Seq::MAX;
        while !self.is_finished() {
            self.read_page(sql, settings)?;
        }
        for change in &mut self.changes {
            let event_count = StoredCounters::load_counters(sql)?
                .get_count(EVENT_COUNTER, settings.sources[&change.source].get_stored_name());
            if self.body_count_by_source.get(&change.source).copied().unwrap_or(0) >= event_count {
                change.mark_history_complete();
            }
        }
        plan_settings_change(settings, state, &self.changes)
            .map_err(|error| StoreError::Rejected(error.to_string()))
    }
}

/// Newest first. An erased event's body no longer shows its keys.
fn load_key_rows(sql: &mut dyn Sql, seqs: &[Seq]) -> Result<Vec<KeyRow>> {
    let select = "SELECT seq, source, id, kind, object, version, received_ms, outcome, notes
        FROM events WHERE seq = ?1 AND erased = 0";
    let mut rows = sql.collect_rows(select, &values![seqs], |row| {
        Ok(KeyRow {
            seq: row.take_value()?,
            source: row.take_value()?,
            id: row.take_value()?,
            kind: row.take_value()?,
            object: row.take_value()?,
            version: row.take_value()?,
            received_ms: row.take_value()?,
            outcome: row.take_named()?,
            notes: row.take_list()?,
        })
    })?;
    rows.sort_unstable_by_key(|row| std::cmp::Reverse(row.seq));
    Ok(rows)
}

/// The route names and `once` keys of each event's deliveries.
fn load_once_keys(
    sql: &mut dyn Sql,
    events: &[Seq],
) -> Result<HashMap<Seq, Vec<(String, String)>>> {
    let mut keys = HashMap::<Seq, Vec<_>>::default();
    for table in ["owed", "ended"] {
        let seqs = deliveries::list_delivery_seqs(sql, table, events)?;
        let select = format!(
            "SELECT event, route, effect FROM {table} WHERE seq = ?1 AND effect IS NOT NULL AND delta IS NULL"
        );
        sql.collect_rows(&select, &values![&seqs], |row| {
            keys.entry(row.take_value()?).or_default().push((row.take_value()?, row.take_value()?));
            Ok(())
        })?;
    }
    Ok(keys)
}
