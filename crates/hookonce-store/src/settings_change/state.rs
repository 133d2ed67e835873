//! Loading what a settings change is planned against.
//!
//! `check` reads a store that is not migrated yet, so these statements must work on every format.

use hookonce_core::delivery::DeliveryState;
use hookonce_core::rules::settings_change::{OutstandingDeltas, StoredState};
use hookonce_core::settings::{Settings, SettingsHistory};

use crate::backend::sql::Sql;
use crate::counters::{EVENT_COUNTER, ISSUED_COUNTER, StoredCounters};
use crate::{Result, metadata};

pub const HISTORY_METADATA_NAME: &str = "settings_history";
pub const OUTSTANDING_STATES: [DeliveryState; 3] =
    [DeliveryState::Pending, DeliveryState::Dead, DeliveryState::InDoubt];

pub fn load_history(sql: &mut dyn Sql) -> Result<Option<SettingsHistory>> {
    metadata::load_json(sql, HISTORY_METADATA_NAME)
}

/// Leaves `last_seq` and `now_ms` at 0.
pub fn load_stored_state(sql: &mut dyn Sql, settings: &Settings) -> Result<StoredState> {
    let counters = StoredCounters::load_counters(sql)?;
    let list_names = |counter| counters.list_counts(counter).map(|(name, _)| name.to_owned());
    let started = "SELECT name FROM facts WHERE name LIKE 'started:%'";
    let mut state = StoredState {
        history: load_history(sql)?,
        sources_with_events: list_names(EVENT_COUNTER).collect(),
        scopes_with_state: list_names(ISSUED_COUNTER).collect(),
        destinations_with_outstanding: (OUTSTANDING_STATES.iter())
            .flat_map(|state| list_names(state.name()))
            .collect(),
        destinations_with_delivered: list_names(DeliveryState::Delivered.name()).collect(),
        started_names: sql.query_column(started, &[])?.into_iter().collect(),
        ..StoredState::default()
    };
    if state.history.is_none() {
        let select = "SELECT substr(name, 10), at_ms FROM facts WHERE name LIKE 'database:%'";
        let times =
            sql.collect_rows(select, &[], |row| Ok((row.take_value()?, row.take_value()?)))?;
        state.format_1_database_times = times.into_iter().collect();
    }
    // Only a settings change needs `outstanding_deltas`, and loading them scans the whole backlog.
    let is_unchanged =
        state.history.as_ref().is_some_and(|it| it.fingerprint == settings.compute_fingerprint());
    let mut destinations = state.destinations_with_outstanding.iter();
    if !is_unchanged || destinations.any(|name| settings.find_destination(name).is_none()) {
        state.outstanding_deltas = list_outstanding_deltas(sql)?;
    }
    Ok(state)
}

fn list_outstanding_deltas(sql: &mut dyn Sql) -> Result<Vec<OutstandingDeltas>> {
    let select = "SELECT route, destination, min(seq),
            min(CASE WHEN unknown_outcomes > 0 OR lease IS NOT NULL THEN seq END)
        FROM owed WHERE ordinal IS NOT NULL AND replay_of IS NULL GROUP BY route, destination";
    sql.collect_rows(select, &[], |row| {
        Ok(OutstandingDeltas {
            route: row.take_value()?,
            destination: row.take_value()?,
            first_seq: row.take_value()?,
            first_unknown_seq: row.take_value()?,
        })
    })
}
