//! The rules' persistent state, by key. The encoding of [`StateEntry`] is part of the store format.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::Contacts;
use crate::delivery::{Delivery, Seq};
use crate::key::Key;
use crate::settings::{Route, SourceWithRoutes};
use crate::version::Version;

/// Variants and fields are stored by position: add new variants at the end, and change none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StateEntry {
    Event(Seq),
    Object(ObjectState),
    /// The event that owns a `once` key, or `None` if the key was imported.
    Once(Option<Seq>),
    /// The order's ownership is confirmed.
    Order,
    /// The events that contain a subject's content, until it is withdrawn.
    Subject {
        events: Vec<Seq>,
        withdrawn: bool,
    },
    /// The first event with a given signed content, and the time of its receipt.
    Content {
        first_seq: Seq,
        received_ms: i64,
    },
    /// As `Once`, for a scope whose generation is above 0.
    OnceInGeneration {
        event: Option<Seq>,
        generation: u32,
    },
    /// A free `once` key, with the stale events that are held for it.
    OnceHeld {
        events: Vec<Seq>,
    },
    /// A scope whose balances may be behind their destination. `last_seq` is the restored store's.
    RestoredScope {
        last_seq: Seq,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectState {
    /// The sequence number of its first event, which is the ordering key of its ordered deliveries.
    pub ordering_key: Option<Seq>,
    /// Its most recently received event. Each event links to the previous one.
    pub last_event_seq: Option<Seq>,
    /// The highest version and its event. See [`ObjectState::get_newest`].
    pub newest_version: Option<(String, Seq)>,
    pub balances: Vec<BalanceState>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BalanceState {
    /// Followed by `#` and its generation, if that is above 0.
    scope: String,
    /// The sum of the deltas issued.
    pub total: i64,
    /// The number of deltas issued. It never decreases, so no delivery id is reused.
    pub delta_count: i64,
}

/// The part of the stored state that one transaction works on.
#[derive(Debug, Default)]
pub struct StateCache {
    slots: HashMap<Key, CacheSlot>,
    pub contacts: Contacts,
}

#[derive(Debug, Default)]
struct CacheSlot {
    entry: Option<StateEntry>,
    is_stored: bool,
    is_dirty: bool,
}

impl StateEntry {
    /// The entry of a `once` key that `event` acquires for `route`. `event` is `None` for an import.
    pub fn new_once(route: &Route, event: Option<Seq>) -> StateEntry {
        match route.generation.get_value() {
            0 => StateEntry::Once(event),
            generation => StateEntry::OnceInGeneration { event, generation },
        }
    }

    /// Returns the owning event if this is a `once` key that is acquired for `route`.
    pub fn get_once_owner(&self, route: &Route) -> Option<Option<Seq>> {
        let (owner, generation) = match *self {
            StateEntry::Once(event) => (event, 0),
            StateEntry::OnceInGeneration { event, generation } => (event, generation),
            _ => return None,
        };
        (generation == route.generation.get_value()).then_some(owner)
    }

    pub fn get_held_events(&self) -> &[Seq] {
        if let StateEntry::OnceHeld { events } = self { events } else { &[] }
    }

    pub fn to_bytes(&self) -> SmallVec<u8, 16> {
        let mut encoded = SmallVec::new();
        postcard::to_extend(self, &mut encoded).expect("an entry always serialises");
        encoded
    }

    /// Checks the variant tag without decoding the entry.
    pub fn is_object(encoded: &[u8]) -> bool {
        encoded.first() == Some(&1)
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<StateEntry> {
        postcard::from_bytes(bytes).ok()
    }
}

impl ObjectState {
    /// Sentinel for the event of an imported version.
    pub const IMPORTED: Seq = 0;
    /// Sentinel for the event of a version that was lost in a restore, or is known only from a
    /// quarantined poll result. An event with that version is not stale, since routes may not have
    /// processed it.
    pub const LOST: Seq = -1;

    /// The highest version and its event, unless the source's `version` has changed since.
    /// Above generation 0 the stored text is `<generation>@<version>`.
    pub fn get_newest(&self, source: &SourceWithRoutes) -> Option<(&str, Seq)> {
        let (text, event_seq) = self.newest_version.as_ref()?;
        let (generation, version) = match text.split_once('@') {
            Some((generation, version)) => (generation.parse().ok()?, version),
            None => (0, text.as_str()),
        };
        (generation == source.version_generation.get_value()).then_some((version, *event_seq))
    }

    pub fn set_newest(&mut self, source: &SourceWithRoutes, version: &Version, event_seq: Seq) {
        let text = match source.version_generation.get_value() {
            0 => version.to_string(),
            generation => format!("{generation}@{version}"),
        };
        self.newest_version = Some((text, event_seq));
    }

    /// Records `version`, which no stored event has, if it is the highest.
    pub fn advance_version(
        &mut self,
        source: &SourceWithRoutes,
        version: &Version,
        event_seq: Seq,
    ) {
        let newest = self.get_newest(source).and_then(|(text, _)| Version::from_text(text));
        if newest.is_none_or(|newest| version.compare_to(&newest).is_gt()) {
            self.set_newest(source, version, event_seq);
        }
    }

    pub fn find_balance(&self, route: &Route) -> Option<&BalanceState> {
        let name = (route.scope.as_str(), route.generation.get_value());
        self.balances.iter().find(|balance| balance.parse_scope() == name)
    }

    /// The balance that issued `delta`, even if its route was removed from the settings.
    pub fn find_issuer_mut(&mut self, delta: &Delivery) -> Option<&mut BalanceState> {
        self.balances.iter_mut().find(|balance| delta.is_delta_of(balance.parse_scope().0))
    }

    /// A balance of an earlier generation restarts at 0, and keeps `delta_count` so that no id is
    /// reused.
    pub fn get_balance_mut(&mut self, route: &Route) -> &mut BalanceState {
        let scope = route.scope.as_str();
        let generation = route.generation.get_value();
        let index = self.balances.iter().position(|balance| balance.parse_scope().0 == scope);
        let index = index.unwrap_or_else(|| {
            self.balances.push(BalanceState { scope: scope.into(), total: 0, delta_count: 0 });
            self.balances.len() - 1
        });
        let balance = &mut self.balances[index];
        if balance.parse_scope().1 < generation {
            balance.scope = format!("{scope}#{generation}");
            balance.total = 0;
        }
        balance
    }
}

impl BalanceState {
    /// Its scope and generation.
    pub fn parse_scope(&self) -> (&str, u32) {
        match self.scope.split_once('#') {
            Some((scope, generation)) => (scope, generation.parse().unwrap_or(0)),
            None => (&self.scope, 0),
        }
    }
}

impl StateCache {
    /// Starts tracking `keys`, and returns those that must be loaded from the store.
    pub fn track_keys(&mut self, keys: impl IntoIterator<Item = Key>) -> Vec<Key> {
        let mut new_keys: Vec<_> =
            keys.into_iter().filter(|key| !self.slots.contains_key(key)).collect();
        self.slots.reserve(new_keys.len());
        new_keys.retain(|key| self.slots.insert(*key, CacheSlot::default()).is_none());
        new_keys
    }

    /// Caches the stored `entry` of a tracked `key`.
    pub fn insert_loaded(&mut self, key: Key, entry: StateEntry) {
        self.slots.insert(key, CacheSlot { entry: Some(entry), is_stored: true, is_dirty: false });
    }

    /// Panics if `key` is not tracked, since returning `None` would treat a duplicate as a new event.
    pub fn get_entry(&self, key: Key) -> Option<&StateEntry> {
        self.slots[&key].entry.as_ref()
    }

    pub fn find_event_seq(&self, key: Key) -> Option<Seq> {
        if let Some(StateEntry::Event(seq)) = self.get_entry(key) { Some(*seq) } else { None }
    }

    pub fn find_object(&self, key: Key) -> Option<&ObjectState> {
        if let Some(StateEntry::Object(object)) = self.get_entry(key) { Some(object) } else { None }
    }

    pub fn set_entry(&mut self, key: Key, entry: StateEntry) {
        *self.get_entry_mut(key) = Some(entry);
    }

    pub fn remove_entry(&mut self, key: Key) {
        *self.get_entry_mut(key) = None;
    }

    /// Returns the object at `key` for modification, and creates it if it is absent.
    pub fn get_object_mut(&mut self, key: Key) -> &mut ObjectState {
        match self
            .get_entry_mut(key)
            .get_or_insert_with(|| StateEntry::Object(ObjectState::default()))
        {
            StateEntry::Object(object) => object,
            _ => unreachable!("only objects are stored under object keys"),
        }
    }

    /// Each changed key with its entry, and whether the store already has a row for it.
    pub fn list_changes(&self) -> impl Iterator<Item = (Key, Option<&StateEntry>, bool)> {
        let changed = self.slots.iter().filter(|(_, slot)| slot.is_dirty);
        changed.map(|(key, slot)| (*key, slot.entry.as_ref(), slot.is_stored))
    }

    fn get_entry_mut(&mut self, key: Key) -> &mut Option<StateEntry> {
        let slot = self.slots.get_mut(&key).expect("a key is looked up before it is changed");
        slot.is_dirty = true;
        &mut slot.entry
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes follow postcard's wire specification, which release 1 of that crate wrote.
    #[test]
    fn stored_entries_decode_and_encode_unchanged() {
        let object = ObjectState {
            ordering_key: Some(2),
            last_event_seq: Some(300),
            newest_version: Some(("5".into(), ObjectState::LOST)),
            balances: vec![BalanceState { scope: "w".into(), total: -500, delta_count: 2 }],
        };
        let cases: [(&[u8], StateEntry); 10] = [
            (&[0, 0xd8, 4], StateEntry::Event(300)),
            (
                &[1, 1, 4, 1, 0xd8, 4, 1, 1, b'5', 1, 1, 1, b'w', 0xe7, 7, 4],
                StateEntry::Object(object),
            ),
            (&[2, 0], StateEntry::Once(None)),
            (&[2, 1, 14], StateEntry::Once(Some(7))),
            (&[3], StateEntry::Order),
            (&[4, 2, 2, 4, 1], StateEntry::Subject { events: vec![1, 2], withdrawn: true }),
            (&[5, 2, 4], StateEntry::Content { first_seq: 1, received_ms: 2 }),
            (&[6, 1, 14, 3], StateEntry::OnceInGeneration { event: Some(7), generation: 3 }),
            (&[7, 1, 14], StateEntry::OnceHeld { events: vec![7] }),
            (&[8, 14], StateEntry::RestoredScope { last_seq: 7 }),
        ];
        for (bytes, entry) in cases {
            assert_eq!(&entry.to_bytes()[..], bytes);
            assert_eq!(StateEntry::from_bytes(bytes), Some(entry));
        }
    }
}
