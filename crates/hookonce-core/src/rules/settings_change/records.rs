//! The history that a plan records, and the renames and moves that follow from the previous one.

use std::collections::BTreeMap;

use hookonce_expr::Expr;

use super::keys::{KeyChange, KeySetting};
use super::{MovedRoute, SettingsPlan, StoredState};
use crate::key::Key;
use crate::settings::{
    ExpressionRecord, Route, RouteRecord, Settings, SettingsHistory, SourceRecord, SourceWithRoutes,
};
use crate::source::{Preset, SourceSettings};

/// Fills `plan.history`, `plan.renamed_routes` and `plan.moved_routes`.
pub(super) fn record_settings(
    settings: &Settings,
    state: &StoredState,
    accepted: &[&KeyChange],
    plan: &mut SettingsPlan,
) {
    let previous = state.history.clone().unwrap_or_default();
    let mut history = SettingsHistory {
        fingerprint: settings.compute_fingerprint(),
        routes: BTreeMap::new(),
        ..previous.clone()
    };
    let mut renamed_sources = BTreeMap::new();
    for source in settings.sources.values() {
        let record = history.sources.entry(source.get_stored_name().into()).or_default();
        if !record.name.is_empty() && record.name != source.name() {
            renamed_sources.insert(record.name.clone(), source.name().to_owned());
        }
        update_source_record(record, source, state, accepted);
    }
    for route in settings.iter_routes() {
        let previous_route = find_previous_route(&previous, settings, route);
        if let Some((name, _)) = previous_route.filter(|(name, _)| *name != route.name) {
            plan.renamed_routes.insert(name.into(), route.name.clone());
        }
        let previous_record = previous_route.map(|(_, record)| record);
        let record = build_route_record(settings, route, previous_record, state, accepted);
        let moved = previous_record.and_then(|it| detect_move(route, it, state, plan));
        plan.moved_routes.extend(moved);
        history.routes.insert(route.name.clone(), record);
    }
    let former_names = &mut history.former_names;
    add_renames(&mut former_names.sources, &renamed_sources);
    add_renames(&mut former_names.routes, &plan.renamed_routes);
    add_renames(&mut former_names.destinations, &plan.renamed_destinations);
    plan.history = history;
}

/// The record of the route's predecessor in its scope, with the name that it had.
pub(super) fn find_previous_route<'a>(
    history: &'a SettingsHistory,
    settings: &Settings,
    route: &Route,
) -> Option<(&'a str, &'a RouteRecord)> {
    let in_scope = || history.routes.iter().filter(|(_, record)| record.scope == route.scope);
    let source = settings.sources[&route.settings.from].get_stored_name();
    let is_removed = |name: &str| {
        settings.iter_routes().all(|other| other.name != name || other.scope != route.scope)
    };
    let removed = || in_scope().filter(|(name, _)| is_removed(name));
    let first_name = route.settings.renamed_from.as_ref();
    let found = in_scope()
        .find(|(name, _)| **name == route.name)
        .or_else(|| {
            removed().find(|(name, _)| {
                let former_name = first_name.and_then(|it| history.former_names.routes.get(it));
                first_name == Some(name) || former_name == Some(name)
            })
        })
        .or_else(|| removed().find(|(_, record)| record.source == source))
        .or_else(|| removed().next());
    found.map(|(name, record)| (name.as_str(), record))
}

pub(super) fn record_key_expressions(
    source: &SourceWithRoutes,
) -> BTreeMap<String, ExpressionRecord> {
    let settings = source.source.settings();
    let preset = settings.provider.as_deref().and_then(|name| Preset::from_name(name).ok());
    let records = KeySetting::SOURCE_SETTINGS.into_iter().filter_map(|setting| {
        let canonical_text = get_expression(settings, setting)?.to_canonical_text();
        let supplier = preset.as_ref().filter(|preset| {
            let supplied = get_expression(&preset.settings, setting);
            supplied.is_some_and(|expr| expr.to_canonical_text() == canonical_text)
        });
        let preset = supplier.map(|preset| preset.name.to_owned());
        Some((setting.name().to_owned(), ExpressionRecord { canonical_text, preset }))
    });
    records.collect()
}

pub(super) fn digest_key_inputs(source: &SourceWithRoutes) -> String {
    let settings = source.source.settings();
    let expressions = [&settings.event_type, &settings.time];
    let inputs = serde_json::json!([
        expressions.map(|expr| expr.as_ref().map(Expr::to_canonical_text)),
        [settings.split.as_deref(), settings.redact.as_deref()],
        settings.form_field,
    ]);
    hex::encode(Key::derive_id_suffix(&[&inputs.to_string()]))
}

fn get_expression(settings: &SourceSettings, setting: KeySetting) -> Option<&Expr> {
    match setting {
        KeySetting::Id => settings.id.as_ref(),
        KeySetting::Kind => settings.kind.as_ref(),
        KeySetting::Object => settings.object.as_ref(),
        KeySetting::Version => settings.version.as_ref(),
        KeySetting::Once | KeySetting::From | KeySetting::RouteKind => None,
    }
}

fn update_source_record(
    record: &mut SourceRecord,
    source: &SourceWithRoutes,
    state: &StoredState,
    accepted: &[&KeyChange],
) {
    record.name = source.name().into();
    record.key_expressions = record_key_expressions(source);
    record.input_digest = digest_key_inputs(source);
    for change in accepted.iter().filter(|it| it.route.is_none() && it.source == source.name()) {
        record.rekeyed_at_seq = state.last_seq;
        record.version_generation += u32::from(change.setting == KeySetting::Version);
    }
}

fn build_route_record(
    settings: &Settings,
    route: &Route,
    previous: Option<&RouteRecord>,
    state: &StoredState,
    accepted: &[&KeyChange],
) -> RouteRecord {
    let is_rekeyed = accepted.iter().any(|change| change.route.as_ref() == Some(&route.name));
    let added_ms = state.format_1_database_times.get(&route.scope).copied().unwrap_or(state.now_ms);
    let receipts_since_ms = previous.and_then(|it| it.receipts_since_ms).unwrap_or(added_ms);
    RouteRecord {
        scope: route.scope.clone(),
        source: settings.sources[&route.settings.from].get_stored_name().into(),
        destination: route.destination.name.clone(),
        once: route.settings.once.as_ref().map(Expr::to_canonical_text),
        is_balance: route.settings.balance.is_some(),
        kind: route.settings.kind.clone(),
        rekeyed_at_seq: match previous {
            _ if is_rekeyed => state.last_seq,
            Some(previous) => previous.rekeyed_at_seq,
            None => 0,
        },
        receipts_since_ms: route.destination.has_receipts().then_some(receipts_since_ms),
    }
}

fn detect_move(
    route: &Route,
    previous: &RouteRecord,
    state: &StoredState,
    plan: &SettingsPlan,
) -> Option<MovedRoute> {
    let renamed = plan.renamed_destinations.get(&previous.destination);
    let is_same_name = *renamed.unwrap_or(&previous.destination) == route.destination.name;
    let had_receipts = previous.receipts_since_ms.is_some();
    let has_receipts = route.destination.has_receipts();
    let has_delivered = state.destinations_with_delivered.contains(&previous.destination);
    if !has_delivered || (is_same_name && had_receipts == has_receipts) {
        return None;
    }
    let is_verifiable = had_receipts && has_receipts;
    let has_balances = previous.is_balance && state.scopes_with_state.contains(&route.scope);
    let pause_reason = (!is_verifiable).then(|| {
        format!(
            "route `{}` sent its earlier deltas elsewhere, and their reversals would come here. Make sure that this destination has the same totals, then resume it",
            route.name
        )
    });
    (is_verifiable || has_balances).then(|| MovedRoute {
        previous_destination: previous.destination.clone(),
        destination: route.destination.name.clone(),
        pause_reason,
    })
}

/// Keeps every former name mapped to the current name, through any number of renames.
fn add_renames(former_names: &mut BTreeMap<String, String>, renames: &BTreeMap<String, String>) {
    for current_name in former_names.values_mut() {
        if let Some(new_name) = renames.get(current_name) {
            current_name.clone_from(new_name);
        }
    }
    former_names.extend(renames.clone());
    former_names.retain(|former_name, current_name| former_name != current_name);
}
