//! Search by external ids. Each id maps to a state key, so a search costs a few lookups regardless of the
//! store's size, and needs no index of its own.

use std::collections::BTreeMap;

use hookonce_core::delivery::{Delivery, Seq};
use hookonce_core::key::Key;
use hookonce_core::rules::{ObjectState, StateEntry};
use hookonce_core::settings::Settings;

use crate::backend::sql::{Sql, values};
use crate::events::{self, EventRecord};
use crate::{Result, SharedStoreState, Store, build_corruption_error, deliveries};

/// This many of an object's latest events are shown.
const HISTORY_EVENTS_MAX: usize = 200;
/// A delta is found by its id among this many of its object's latest events.
const DELTAS_MAX: usize = 2000;

/// Everything that matches one search text.
#[derive(Debug, Default)]
pub struct SearchMatches {
    /// The events that have it as their id, or that took it as a `once` key.
    pub events: Vec<EventRecord>,
    /// The objects that have it as their id.
    pub objects: Vec<ObjectMatch>,
    /// The deliveries that have it as their id or `once` key.
    pub deliveries: Vec<Delivery>,
    /// The scopes that hold it as a `once` key whose event was pruned, or that was imported.
    pub scopes_without_event: Vec<String>,
}

#[derive(Debug)]
pub struct ObjectMatch {
    pub source: String,
    pub state: ObjectState,
    /// In order of arrival.
    pub events: Vec<EventRecord>,
    /// There are earlier events than these.
    pub is_truncated: bool,
}

impl Store {
    pub async fn search_by_id(&self, text: &str) -> Result<SearchMatches> {
        let shared = self.0.shared.clone();
        let settings = self.get_settings();
        let text = text.to_owned();
        self.run_read(move |sql| {
            let once_routes = settings.iter_routes().filter(|route| route.settings.once.is_some());
            let scopes: BTreeMap<_, _> = once_routes
                .map(|route| (Key::from_once(&route.scope, &text), &route.scope))
                .collect();
            let event_sources = settings.sources.values().chain(&settings.alerts);
            let events = event_sources
                .map(|event_source| Key::from_event(event_source.get_stored_name(), &text));
            let delivery_key = Key::from_delivery_id(&text);
            let sources = map_object_keys_to_sources(&settings, &text);
            let keys: Vec<_> = events.chain(scopes.keys().copied()).chain(delivery_key).collect();
            let objects: Vec<_> = sources.keys().copied().collect();

            let mut results = SearchMatches::default();
            for (key, entry) in shared.load_entries(sql, &keys, &objects)? {
                let seqs = match &entry {
                    StateEntry::Event(seq)
                    | StateEntry::Once(Some(seq))
                    | StateEntry::OnceInGeneration { event: Some(seq), .. } => vec![*seq],
                    StateEntry::OnceHeld { events } => events.clone(),
                    StateEntry::Object(object) if Some(key) == delivery_key => {
                        load_object_history(sql, object.last_event_seq, DELTAS_MAX)?
                    }
                    StateEntry::Object(object) => {
                        load_object_history(sql, object.last_event_seq, HISTORY_EVENTS_MAX)?
                    }
                    _ => Vec::new(),
                };
                if Some(key) == delivery_key {
                    let created = deliveries::list_by_events(sql, &seqs)?;
                    results
                        .deliveries
                        .extend(created.into_iter().filter(|delivery| delivery.id == text));
                    continue;
                }
                let mut events = events::load_records(sql, &seqs)?;
                events.sort_by_key(|event| event.seq);
                if let StateEntry::Object(state) = entry {
                    let source = sources[&key.with_lowest_kind()].into();
                    let is_truncated = events.len() == HISTORY_EVENTS_MAX;
                    results.objects.push(ObjectMatch { source, state, events, is_truncated });
                    continue;
                }
                if let Some(scope) = scopes.get(&key) {
                    let created = deliveries::list_by_events(sql, &seqs)?.into_iter();
                    results.deliveries.extend(
                        created.filter(|delivery| Key::from_delivery_id(&delivery.id) == Some(key)),
                    );
                    results
                        .scopes_without_event
                        .extend(events.is_empty().then(|| scope.to_string()));
                }
                results.events.extend(events);
            }
            results.events.sort_by_key(|event| event.seq);
            results.events.dedup_by_key(|event| event.seq);
            Ok(results)
        })
        .await
    }

    /// Every stored event about the objects that have this id, oldest first.
    pub async fn list_object_history(
        &self,
        id: String,
        source: Option<String>,
    ) -> Result<Vec<Seq>> {
        let shared = self.0.shared.clone();
        let settings = self.get_settings();
        self.run_read(move |sql| {
            let mut sources = map_object_keys_to_sources(&settings, &id);
            sources.retain(|_, name| source.as_ref().is_none_or(|source| source == name));
            let mut event_seqs = Vec::new();
            for entry in
                shared.load_entries(sql, &[], &Vec::from_iter(sources.into_keys()))?.values()
            {
                let StateEntry::Object(object) = entry else { continue };
                // An event that was rerouted may now belong to another object.
                let select = "SELECT seq FROM events WHERE seq = ?1 AND object = ?2";
                let seqs = load_object_history(sql, object.last_event_seq, i64::MAX as usize)?;
                event_seqs.extend(sql.query_column::<Seq>(select, &values![&seqs, &id])?);
            }
            event_seqs.sort_unstable();
            Ok(event_seqs)
        })
        .await
    }
}

impl SharedStoreState {
    /// The entries of `keys`, and of `objects` of any kind. This must be the first read on `sql`: a key
    /// that was merged out of the log is visible only in a later snapshot.
    pub(crate) fn load_entries(
        &self,
        sql: &mut dyn Sql,
        keys: &[Key],
        objects: &[Key],
    ) -> Result<BTreeMap<Key, StateEntry>> {
        let unmerged = self
            .state_log
            .get()
            .map(|log| log.find_unmerged_changes(sql, keys, objects))
            .transpose()?;
        let of_object = |first: &Key| (*first, first.with_kind([0xff; 4]));
        let mut encoded = BTreeMap::new();
        for (first, last) in
            keys.iter().map(|key| (*key, *key)).chain(objects.iter().map(of_object))
        {
            let select = "SELECT key, entry FROM memory WHERE key BETWEEN ?1 AND ?2";
            encoded.extend(sql.collect_rows(select, &values![&first, &last], |row| {
                Ok((row.take_value::<Key>()?, row.take_value::<bytes::Bytes>()?))
            })?);
        }
        encoded.extend(unmerged.into_iter().flatten());
        let kept = encoded.into_iter().filter(|(_, entry)| !entry.is_empty());
        let entries = kept.map(|(key, entry)| Some((key, StateEntry::from_bytes(&entry)?)));
        entries.collect::<Option<_>>().ok_or_else(|| build_corruption_error("a remembered key"))
    }
}

/// Each source's name, under the key that its objects with this id start from.
fn map_object_keys_to_sources<'a>(settings: &'a Settings, id: &str) -> BTreeMap<Key, &'a str> {
    let event_sources =
        settings.sources.values().filter(|event_source| event_source.source.has_object());
    event_sources
        .map(|event_source| {
            (
                Key::from_object(event_source.get_stored_name(), None, id).with_lowest_kind(),
                event_source.name(),
            )
        })
        .collect()
}

/// The deliveries of the latest events of the object whose last event is `last_event`, oldest first.
pub fn list_object_deliveries(sql: &mut dyn Sql, last_event: Option<Seq>) -> Result<Vec<Delivery>> {
    let events = load_object_history(sql, last_event, DELTAS_MAX)?;
    deliveries::list_by_events(sql, &events)
}

/// The object's latest events. The oldest of them may have been pruned.
fn load_object_history(
    sql: &mut dyn Sql,
    last_event: Option<Seq>,
    count_max: usize,
) -> Result<Vec<Seq>> {
    let select = "WITH RECURSIVE chain(seq) AS (SELECT CAST(?1 AS BIGINT) UNION
        SELECT (SELECT previous FROM events WHERE events.seq = chain.seq) FROM chain WHERE chain.seq IS NOT NULL)
        SELECT seq FROM chain WHERE seq IS NOT NULL LIMIT ?2";
    sql.query_column(select, &values![last_event, count_max])
}
