//! Planning a change of settings against what a store holds.
//!
//! A start, a reload, `check` and `doctor` all call [`plan_settings_change`].

mod keys;
mod records;

use std::collections::{BTreeMap, BTreeSet};

use keys::KeySetting;
pub use keys::{KeyChange, KeyEvidence, StoredKeys, list_key_changes};

use crate::delivery::Seq;
use crate::settings::{ALERTS, Route, Settings, SettingsHistory, Start};

/// The store snapshot that the plan depends on.
#[derive(Debug, Default)]
pub struct StoredState {
    /// Absent until settings are first adopted in this store format.
    pub history: Option<SettingsHistory>,
    /// The stored names of the sources that have events.
    pub sources_with_events: BTreeSet<String>,
    /// The scopes that have `once` keys or balances.
    pub scopes_with_state: BTreeSet<String>,
    pub destinations_with_outstanding: BTreeSet<String>,
    pub destinations_with_delivered: BTreeSet<String>,
    /// Those of [`format_started_name`] that are recorded.
    pub started_names: BTreeSet<String>,
    pub outstanding_deltas: Vec<OutstandingDeltas>,
    /// Without a history: since when each scope has led to its present database.
    pub format_1_database_times: BTreeMap<String, i64>,
    pub last_seq: Seq,
    pub now_ms: i64,
}

/// A summary of one route's outstanding deltas to one destination.
#[derive(Debug)]
pub struct OutstandingDeltas {
    pub route: String,
    pub destination: String,
    pub first_seq: Seq,
    /// The first that may have had its effect.
    pub first_unknown_seq: Option<Seq>,
}

#[derive(Debug, Default)]
pub struct SettingsPlan {
    /// What to record.
    pub history: SettingsHistory,
    pub retired_sources: Vec<String>,
    pub retired_scopes: Vec<String>,
    /// Their outstanding deliveries are discarded, and their deltas subtracted.
    pub retired_destinations: Vec<String>,
    /// Maps each former name to the current name.
    pub renamed_destinations: BTreeMap<String, String>,
    pub renamed_routes: BTreeMap<String, String>,
    pub moved_routes: Vec<MovedRoute>,
    /// The scopes whose earlier receipts no longer describe their state.
    pub revised_scopes: Vec<String>,
    /// Those of [`format_started_name`] to record.
    pub started_names: Vec<String>,
    /// What the operator should know of the change, one sentence each.
    pub warnings: Vec<String>,
}

/// A route whose earlier effects went to another destination.
#[derive(Debug)]
pub struct MovedRoute {
    pub previous_destination: String,
    pub destination: String,
    /// Why the destination must be paused. Absent where receipts can show whether it has the effects.
    pub pause_reason: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum SettingsChangeError {
    #[error(
        "the store holds {state} of {subject} `{name}`, which is not in the settings. To keep them, put it back or add \
         `renamed_from = \"{name}\"` to the {subject} that replaces it. To drop them, add `retired = [\"{subject}s.{name}\"]` at the top of the file"
    )]
    Orphaned { subject: &'static str, name: String, state: &'static str },
    #[error(
        "route `{route}` is new, but its source `{source_name}` has history, so it could repeat what was already done. \
         Load that with `hookonce import --route {route}`, or add `start = \"empty\"` to the route if nothing was"
    )]
    UnstartedRoute { route: String, source_name: String },
    #[error(
        "destination `{destination}` cannot be retired: delivery {seq} is a balance delta with an unknown outcome. \
         With the previous settings, discard it with `--applied` or `--not-applied`"
    )]
    UnknownDelta { destination: String, seq: Seq },
    #[error(
        "route `{route}` cannot start empty: delivery {seq} is a delta from before it was retired. \
         With the previous settings, retry or discard it"
    )]
    ResidualDelta { route: String, seq: Seq },
    #[error(
        "route `{route}` cannot leave destination `{destination}`, where its delta {seq} is still outstanding. \
         With the previous settings, let its deltas be delivered or discard them; or retire that destination"
    )]
    DeltaAtPreviousDestination { route: String, destination: String, seq: Seq },
    #[error(
        "{descriptions}. Undo the change, or accept that with `accepted_changes = {tokens:?}` at the top of the file"
    )]
    KeysChanged { descriptions: String, tokens: Vec<String> },
}

/// The name of the record that a scope has the history of its source, from the start or by import.
pub fn format_started_name(settings: &Settings, route: &Route) -> String {
    let source = settings.sources[&route.settings.from].get_stored_name();
    let state_kind = if route.settings.once.is_some() { "once" } else { "balance" };
    format!("started:{}:{state_kind}:{source}", route.scope)
}

/// `key_changes` are those of [`list_key_changes`], with their evidence from the stored bodies.
pub fn plan_settings_change(
    settings: &Settings,
    state: &StoredState,
    key_changes: &[KeyChange],
) -> Result<SettingsPlan, SettingsChangeError> {
    let mut plan = SettingsPlan::default();
    plan_retirements(settings, state, &mut plan)?;
    let mut reset_scopes = plan.retired_scopes.clone();
    for route in settings.iter_routes().filter(|route| route.is_stateful()) {
        validate_destination_kept(route, state, &plan)?;
        // Format 1 kept a retired route's totals, and did not record that it was retired.
        if validate_start(settings, route, state)? && route.settings.balance.is_some() {
            reset_scopes.push(route.scope.clone());
        }
        plan.started_names.push(format_started_name(settings, route));
    }
    let accepted = keys::select_accepted(settings, key_changes)?;
    plan.warnings.extend(
        accepted
            .iter()
            .map(|change| format!("this change is accepted: {}", change.describe_risk())),
    );
    records::record_settings(settings, state, &accepted, &mut plan);
    plan.revised_scopes.clone_from(&plan.retired_scopes);
    for change in accepted.iter().filter(|change| change.setting == KeySetting::Version) {
        let routes = settings.sources[&change.source].routes.iter();
        let balance_routes = routes.filter(|route| route.settings.balance.is_some());
        plan.revised_scopes.extend(balance_routes.map(|route| route.scope.clone()));
    }
    reset_scopes.sort_unstable();
    reset_scopes.dedup();
    for scope in reset_scopes {
        *plan.history.generations.entry(scope).or_default() += 1;
    }
    let pause_reasons = plan.moved_routes.iter().filter_map(|moved| {
        let reason = moved.pause_reason.as_ref()?;
        Some(format!("destination `{}` is paused: {reason}", moved.destination))
    });
    plan.warnings.extend(pause_reasons.collect::<Vec<_>>());
    Ok(plan)
}

fn plan_retirements(
    settings: &Settings,
    state: &StoredState,
    plan: &mut SettingsPlan,
) -> Result<(), SettingsChangeError> {
    let require_retired = |subject, name: &String, state| {
        if settings.server.retired.contains(&format!("{subject}s.{name}")) {
            return Ok(name.clone());
        }
        Err(SettingsChangeError::Orphaned { subject, name: name.clone(), state })
    };
    for source_name in &state.sources_with_events {
        if source_name != ALERTS
            && settings.sources.values().all(|source| source.get_stored_name() != source_name)
        {
            plan.retired_sources.push(require_retired(
                "source",
                source_name,
                "event keys and versions",
            )?);
        }
    }
    for scope in &state.scopes_with_state {
        if !settings.iter_routes().any(|route| route.is_stateful() && route.scope == *scope) {
            plan.retired_scopes.push(require_retired("route", scope, "`once` keys or balances")?);
            plan.warnings.push(format!("the `once` keys and balances of `{scope}` are dropped"));
        }
    }
    for destination in settings.destinations.values() {
        let former_name = destination.policy.renamed_from.clone();
        if let Some(name) = former_name.filter(|name| !settings.destinations.contains_key(name)) {
            plan.renamed_destinations.insert(name, destination.name.clone());
        }
    }
    for name in &state.destinations_with_outstanding {
        if settings.destinations.contains_key(name) || plan.renamed_destinations.contains_key(name)
        {
            continue;
        }
        let outstanding = "deliveries that are still outstanding";
        plan.retired_destinations.push(require_retired("destination", name, outstanding)?);
        plan.warnings.push(format!(
            "the outstanding deliveries of `{name}` are discarded, and their deltas are subtracted from their balances"
        ));
        // A total that is about to be dropped need not be right.
        let is_kept = |deltas: &&OutstandingDeltas| {
            let scope = find_recorded_scope(state, &deltas.route);
            deltas.destination == *name && !plan.retired_scopes.iter().any(|it| it == scope)
        };
        let mut kept_deltas = state.outstanding_deltas.iter().filter(is_kept);
        if let Some(seq) = kept_deltas.find_map(|deltas| deltas.first_unknown_seq) {
            return Err(SettingsChangeError::UnknownDelta { destination: name.clone(), seq });
        }
    }
    Ok(())
}

/// A delta that stays with the previous destination would be reversed at the new one.
fn validate_destination_kept(
    route: &Route,
    state: &StoredState,
    plan: &SettingsPlan,
) -> Result<(), SettingsChangeError> {
    let is_at_previous_destination = |deltas: &&OutstandingDeltas| {
        let destination =
            plan.renamed_destinations.get(&deltas.destination).unwrap_or(&deltas.destination);
        let record = state.history.as_ref().and_then(|history| history.routes.get(&deltas.route));
        let is_moved = record
            .is_some_and(|it| it.scope == route.scope && it.destination == deltas.destination);
        is_moved
            && *destination != route.destination.name
            && !plan.retired_destinations.contains(destination)
    };
    match state.outstanding_deltas.iter().find(is_at_previous_destination) {
        Some(deltas) => Err(SettingsChangeError::DeltaAtPreviousDestination {
            route: route.name.clone(),
            destination: deltas.destination.clone(),
            seq: deltas.first_seq,
        }),
        None => Ok(()),
    }
}

fn find_recorded_scope<'a>(state: &'a StoredState, route_name: &'a str) -> &'a str {
    let record = state.history.as_ref().and_then(|history| history.routes.get(route_name));
    record.map_or(route_name, |record| &record.scope)
}

/// A stateful route that is added to a source with history would duplicate completed effects. Returns
/// whether the route starts empty now, so that residual state of its scope must be ignored.
fn validate_start(
    settings: &Settings,
    route: &Route,
    state: &StoredState,
) -> Result<bool, SettingsChangeError> {
    let source = settings.sources[&route.settings.from].get_stored_name();
    if !state.sources_with_events.contains(source)
        || state.started_names.contains(&format_started_name(settings, route))
    {
        return Ok(false);
    }
    if route.settings.start != Some(Start::Empty) {
        let source_name = route.settings.from.clone();
        return Err(SettingsChangeError::UnstartedRoute { route: route.name.clone(), source_name });
    }
    if state.scopes_with_state.contains(&route.scope) {
        return Ok(false);
    }
    let is_same_route = |deltas: &&OutstandingDeltas| {
        [&route.name, &route.scope].contains(&&deltas.route)
            && settings.find_destination(&deltas.destination).is_some()
    };
    match state.outstanding_deltas.iter().find(is_same_route) {
        Some(deltas) => Err(SettingsChangeError::ResidualDelta {
            route: route.name.clone(),
            seq: deltas.first_seq,
        }),
        None => Ok(true),
    }
}
