//! Imports the `once` keys and balances that an earlier system has applied.

use std::sync::Arc;

use hookonce_core::key::Key;
use hookonce_core::rules::settings_change::format_started_name;
use hookonce_core::rules::{FulfilledHold, ObjectState, StateEntry};
use hookonce_core::settings::{Route, SourceWithRoutes};
use hookonce_core::version::Version;

use crate::counters::ISSUED_COUNTER;
use crate::queries::search;
use crate::writer::transaction::Txn;
use crate::{Result, Store, StoreError};

/// Other nodes wait for each transaction, so each imports at most this many effects.
const CHUNK_SIZE: usize = 5000;
/// A total that replaces a restored one skips this many ordinals, which the lost store may have used.
const SKIPPED_ORDINAL_COUNT: i64 = 1000;

/// One effect that has happened.
#[derive(Debug)]
pub struct ImportedEffect {
    /// The `once` value, or the object's id.
    pub name: String,
    /// What a `balance` route has issued for the object.
    pub total: i64,
    /// The object's version that this total reflects.
    pub version: Option<Version>,
}

struct ImportJob {
    source: Arc<SourceWithRoutes>,
    route_name: String,
    /// The kind of a `balance` route's objects.
    kind: Option<String>,
    effects: Vec<ImportedEffect>,
}

impl Store {
    /// Returns how many of `effects` were new. Nothing is written if one of them contradicts what the route
    /// has issued. An interrupted import can be run again.
    pub async fn import_effects(
        &self,
        route: &str,
        kind: Option<String>,
        effects: Vec<ImportedEffect>,
        progress: impl Fn(usize),
    ) -> Result<usize> {
        let settings = self.get_settings();
        let unknown = || StoreError::NotFound(format!("there is no route `{route}`"));
        let route = settings.find_route(route).ok_or_else(unknown)?;
        let event_source = settings.sources[&route.settings.from].clone();
        let import = Arc::new(ImportJob {
            source: event_source,
            route_name: route.name.clone(),
            kind,
            effects,
        });
        let starts = (0..import.effects.len()).step_by(CHUNK_SIZE);
        for start in starts.clone().filter(|_| route.settings.balance.is_some()) {
            let import = import.clone();
            self.run_write(move |txn| txn.check_import(&import, start)).await?;
        }
        let mut new_count = 0;
        for start in starts {
            let import = import.clone();
            new_count += self.run_write(move |txn| txn.import_chunk(&import, start)).await?;
            progress(start);
        }
        let metadata_name = format_started_name(&settings, route);
        let scope = route.scope.clone();
        let detail = format!("route {}, with {new_count} new keys or balances", route.name);
        self.run_write(move |txn| {
            txn.insert_audit_entry("command line", "import", &detail)?;
            if new_count > 0 {
                txn.increment_revision(&scope)?;
            }
            txn.set_metadata(&metadata_name, "").map(|()| new_count)
        })
        .await
    }
}

impl ImportJob {
    fn get_route(&self) -> &Route {
        let mut routes = self.source.routes.iter();
        routes.find(|route| route.name == self.route_name).expect("the feed is the route's")
    }

    fn get_chunk(&self, start: usize) -> Vec<(Key, &ImportedEffect)> {
        let route = self.get_route();
        let key = |name| match route.settings.balance {
            Some(_) => Key::from_object(self.source.get_stored_name(), self.kind.as_deref(), name),
            None => Key::from_once(&route.scope, name),
        };
        self.effects[start..]
            .iter()
            .take(CHUNK_SIZE)
            .map(|effect| (key(&effect.name), effect))
            .collect()
    }
}

impl Txn<'_> {
    /// Returns whether the route's totals are restored ones, which the import replaces.
    fn check_import(&mut self, import: &ImportJob, start: usize) -> Result<bool> {
        let route = import.get_route();
        let chunk = import.get_chunk(start);
        self.load_entries(chunk.iter().map(|(key, _)| *key).chain(route.restored_key))?;
        let is_restored =
            route.restored_key.is_some_and(|key| self.state_cache.get_entry(key).is_some());
        for (key, effect) in chunk {
            let Some(object) = self.state_cache.find_object(key).cloned() else { continue };
            let balance = object.find_balance(route);
            if let Some(balance) =
                balance.filter(|balance| balance.delta_count > 0 && balance.total != effect.total)
                && (!is_restored || self.has_outstanding_delta(&object, route)?)
            {
                return Err(StoreError::Rejected(format!(
                    "the route has itself issued {} for `{}`, and the file says {}; find out which is right, and leave that row out",
                    balance.total, effect.name, effect.total
                )));
            }
            // The newer event has been routed already, and nothing would issue the difference.
            if let (Some((newest, event @ 1..)), Some(version)) =
                (object.get_newest(&import.source), &effect.version)
                && !is_restored
                && balance.is_none_or(|balance| balance.total != effect.total)
                && Version::from_text(newest)
                    .is_some_and(|newest| version.compare_to(&newest).is_lt())
            {
                return Err(StoreError::Rejected(format!(
                    "the file has `{}` at version {version}, but event {event} has brought version {newest}, which may have changed its worth. \
                     Write {newest} in that row and import again; then `hookonce reroute {event}` issues any difference",
                    effect.name
                )));
            }
        }
        Ok(is_restored)
    }

    fn has_outstanding_delta(&mut self, object: &ObjectState, route: &Route) -> Result<bool> {
        let deliveries = search::list_object_deliveries(self.get_sql(), object.last_event_seq)?;
        Ok(deliveries.iter().any(|it| it.state.is_outstanding() && it.is_delta_of(&route.scope)))
    }

    fn import_chunk(&mut self, import: &ImportJob, start: usize) -> Result<usize> {
        // Another node may have issued a delta since the first pass. This also loads the keys' entries.
        let is_restored = self.check_import(import, start)?;
        let route = import.get_route();
        let mut new_count = 0;
        for (key, effect) in import.get_chunk(start) {
            new_count += usize::from(match route.settings.balance {
                Some(_) => self.import_balance(import, key, effect, is_restored),
                None => self.import_once_key(route, key)?,
            });
        }
        self.counters.add_count(ISSUED_COUNTER, &route.scope, new_count as i64);
        Ok(new_count)
    }

    fn import_once_key(&mut self, route: &Route, key: Key) -> Result<bool> {
        let entry = self.state_cache.get_entry(key);
        if entry.is_some_and(|entry| entry.get_once_owner(route).is_some()) {
            return Ok(false);
        }
        let held_events = entry.map_or(&[][..], StateEntry::get_held_events).to_vec();
        self.state_cache.set_entry(key, StateEntry::new_once(route, None));
        if !held_events.is_empty() {
            self.discard_held_deliveries(&FulfilledHold { key, held_events })?;
        }
        Ok(true)
    }

    fn import_balance(
        &mut self,
        import: &ImportJob,
        key: Key,
        effect: &ImportedEffect,
        is_restored: bool,
    ) -> bool {
        let object = self.state_cache.get_object_mut(key);
        if let Some(version) = &effect.version {
            object.advance_version(&import.source, version, ObjectState::IMPORTED);
        }
        let balance = object.get_balance_mut(import.get_route());
        if is_restored {
            balance.delta_count += SKIPPED_ORDINAL_COUNT;
        }
        std::mem::replace(&mut balance.total, effect.total) != effect.total
    }
}
