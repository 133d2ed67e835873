//! Keeps random keys from costing a page write each.
//!
//! A transaction appends its changes to `memory_log`, and they are served from a map until enough have
//! accumulated. Then they are merged into `memory` in key order, a slice with each commit, so that a page
//! is written once for many keys. On startup the log is loaded into the map.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use hookonce_core::key::Key;
use hookonce_core::rules::{StateCache, StateEntry};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Connection;
use crate::backend::sql::{EntryCallback, Sql, values};
use crate::{Result, build_corruption_error};

/// A merge starts at this many keys. Two such sets bound the memory use and the startup time.
const MERGE_THRESHOLD_KEYS: usize = if cfg!(test) { 64 } else { 450_000 };
/// An idle store merges sooner, to free memory.
const IDLE_MERGE_THRESHOLD_KEYS: usize = MERGE_THRESHOLD_KEYS / 32;
const IDLE_MERGE_KEY_COUNT: usize = MERGE_THRESHOLD_KEYS / 64;

/// Empty for a deleted key.
type EncodedEntry = SmallVec<u8, 16>;

#[derive(Default)]
pub struct StateLog {
    recent: HashMap<Key, EncodedEntry>,
    /// Older than `recent`, and in descending order, since it is merged from the end.
    merging: Vec<(Key, EncodedEntry)>,
    /// The last row of the log that `merging` covers.
    merging_through: i64,
    /// The kinds of the objects in both, so that one is found by its id without a scan.
    kinds: HashSet<[u8; 4]>,
}

/// The log as the writer shares it with searches. It is `None` after a store failure, until it is reloaded
/// from disk.
#[derive(Clone, Default)]
pub struct SharedStateLog(Arc<Mutex<Option<StateLog>>>);

impl SharedStateLog {
    /// A change must be committed before `operation` returns, or a search could miss a key that is being
    /// merged into the table.
    pub fn with_log<S: Sql + ?Sized, T>(
        &self,
        db: &mut S,
        operation: impl FnOnce(&mut StateLog, &mut S) -> Result<T>,
    ) -> Result<T> {
        let mut slot = self.0.lock();
        match &mut *slot {
            Some(log) => operation(log, db),
            None => operation(slot.insert(StateLog::load_log(db)?), db),
        }
    }

    pub fn discard_log(&self) {
        *self.0.lock() = None;
    }

    pub fn get_idle_merge_delay(&self) -> Option<Duration> {
        self.0.lock().as_ref()?.get_idle_merge_delay()
    }

    /// The unmerged changes to `keys`, and to `objects` of any kind.
    pub fn find_unmerged_changes(
        &self,
        db: &mut dyn Sql,
        keys: &[Key],
        objects: &[Key],
    ) -> Result<Vec<(Key, Bytes)>> {
        self.with_log(db, |log, _| {
            let objects =
                objects.iter().flat_map(|key| log.kinds.iter().map(|kind| key.with_kind(*kind)));
            let change = |key| Some((key, Bytes::copy_from_slice(log.get_unmerged_entry(key)?)));
            Ok(keys.iter().copied().chain(objects).filter_map(change).collect())
        })
    }
}

impl StateLog {
    fn load_log(db: &mut (impl Sql + ?Sized)) -> Result<StateLog> {
        let mut log = StateLog::default();
        db.query_rows("SELECT changes FROM memory_log ORDER BY position", &[], &mut |row| {
            let changes: Bytes = row.take_value()?;
            let mut rest = &changes[..];
            while !rest.is_empty() {
                let (key, entry) = read_change(&mut rest)
                    .ok_or_else(|| build_corruption_error("the table `memory_log`"))?;
                log.insert_entry(key, entry.into());
            }
            Ok(())
        })?;
        Ok(log)
    }

    pub fn load_entries(
        &self,
        db: &Connection,
        keys: &[Key],
        on_entry: &mut EntryCallback,
    ) -> Result<()> {
        let mut select = db.raw.prepare_cached("SELECT entry FROM memory WHERE key = ?1")?;
        for &key in keys {
            match self.get_unmerged_entry(key) {
                Some(entry) if entry.is_empty() => {}
                Some(entry) => on_entry(key, entry)?,
                None => {
                    if let Some(row) = select.query([&key.0[..]])?.next()? {
                        on_entry(
                            key,
                            row.get_ref(0)?
                                .as_blob()
                                .map_err(|_| build_corruption_error("the table `memory`"))?,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }

    /// The map is ahead of the disk from here until the commit, so a store failure must discard it.
    pub fn append_changes(&mut self, db: &mut Connection, state_cache: &StateCache) -> Result<()> {
        let mut changes = Vec::new();
        let mut count = 0;
        for (key, entry, _) in state_cache.list_changes() {
            let entry = entry.map(StateEntry::to_bytes).unwrap_or_default();
            changes.extend(key.0);
            changes.extend((entry.len() as u32).to_le_bytes());
            changes.extend(&entry);
            self.insert_entry(key, entry);
            count += 1;
        }
        if count == 0 {
            return Ok(());
        }
        db.execute_statement(
            "INSERT INTO memory_log (changes) VALUES (?1)",
            &values![&changes[..]],
        )?;
        if self.recent.len() >= MERGE_THRESHOLD_KEYS {
            self.start_merge(db)?;
        }
        // Slightly faster than keys arrive, so that one merge completes before the next is due.
        self.merge_entries(db, count + count / 8 + 1)
    }

    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.merging.is_empty()
    }

    fn get_idle_merge_delay(&self) -> Option<Duration> {
        if !self.merging.is_empty() {
            // Long enough that a busy store, whose commits do the merging, never gets here.
            return Some(Duration::from_millis(20));
        }
        (self.recent.len() > IDLE_MERGE_THRESHOLD_KEYS).then_some(Duration::from_secs(2))
    }

    pub fn merge_while_idle(&mut self, db: &mut Connection) -> Result<()> {
        self.start_merge(db)?;
        self.recent.shrink_to_fit();
        self.merge_entries(db, IDLE_MERGE_KEY_COUNT)
    }

    fn insert_entry(&mut self, key: Key, entry: EncodedEntry) {
        self.kinds.extend(StateEntry::is_object(&entry).then(|| key.get_kind_suffix()));
        self.recent.insert(key, entry);
    }

    fn get_unmerged_entry(&self, key: Key) -> Option<&EncodedEntry> {
        self.recent.get(&key).or_else(|| {
            let position = self.merging.binary_search_by(|(other, _)| key.cmp(other)).ok()?;
            Some(&self.merging[position].1)
        })
    }

    fn start_merge(&mut self, db: &mut dyn Sql) -> Result<()> {
        if self.merging.is_empty() {
            self.merging_through =
                db.query_scalar("SELECT max(position) FROM memory_log", &[])?.unwrap_or(0);
            self.merging = self.recent.drain().collect();
            let objects = self.merging.iter().filter(|(_, entry)| StateEntry::is_object(entry));
            self.kinds = objects.map(|(key, _)| key.get_kind_suffix()).collect();
            self.merging
                .sort_unstable_by_key(|(key, _)| std::cmp::Reverse(u128::from_be_bytes(key.0)));
        }
        Ok(())
    }

    fn merge_entries(&mut self, db: &mut Connection, count: usize) -> Result<()> {
        if self.merging.is_empty() {
            return Ok(());
        }
        let mut replace = db.raw.prepare_cached("INSERT OR REPLACE INTO memory VALUES (?1, ?2)")?;
        let mut delete = db.raw.prepare_cached("DELETE FROM memory WHERE key = ?1")?;
        for (key, entry) in self.merging.drain(self.merging.len().saturating_sub(count)..).rev() {
            if entry.is_empty() {
                delete.execute([&key.0[..]])
            } else {
                replace.execute([&key.0[..], &entry[..]])
            }?;
        }
        if self.merging.is_empty() {
            self.merging = Vec::new();
            db.raw
                .execute("DELETE FROM memory_log WHERE position <= ?1", [self.merging_through])?;
        }
        Ok(())
    }
}

fn read_change<'a>(rest: &mut &'a [u8]) -> Option<(Key, &'a [u8])> {
    let key = Key::from_slice(rest.split_off(..16)?)?;
    let length = u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?);
    Some((key, rest.split_off(..length as usize)?))
}
