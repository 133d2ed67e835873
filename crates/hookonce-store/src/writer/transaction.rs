//! One write transaction. The other modules add their operations to it.

use std::sync::Arc;

use hookonce_core::key::Key;
use hookonce_core::rules::{StateCache, StateEntry, TransactionContext};
use hookonce_core::settings::Settings;

use crate::backend::sql::{Backend, Sql, values};
use crate::counters::StoredCounters;
use crate::{Result, SharedStoreState, StoreError, Topic, build_corruption_error};

/// A clock regression smaller than this only delays deliveries by the same amount.
const CLOCK_REGRESSION_TOLERANCE_MS: i64 = 1000;

pub struct Txn<'a> {
    pub backend: &'a mut dyn Backend,
    pub context: TransactionContext,
    pub state_cache: StateCache,
    pub settings: Arc<Settings>,
    /// The pending changes to the stored counters.
    pub counters: StoredCounters,
    /// The fingerprint of this node's settings.
    pub fingerprint: Arc<str>,
    /// The fingerprint of the active settings, if other nodes can change them.
    pub active_fingerprint: Option<String>,
    /// The last sequence number allocated before this transaction.
    pub initial_last_seq: i64,
    pub has_enqueued: bool,
    topics: Vec<Topic>,
}

impl<'a> Txn<'a> {
    /// Begins a transaction and loads the entries of `keys`.
    pub fn begin_with_keys(
        backend: &'a mut dyn Backend,
        shared: &SharedStoreState,
        keys: impl IntoIterator<Item = Key>,
    ) -> Result<Txn<'a>> {
        let mut state_cache = StateCache::default();
        let keys = state_cache.track_keys(keys);
        let start = match &keys[..] {
            [] => backend.begin_transaction()?,
            keys => {
                backend.begin_and_load_entries(keys, &mut build_entry_loader(&mut state_cache))?
            }
        };
        let (settings, fingerprint) = shared.get_settings();
        let mut txn = Txn {
            backend,
            context: start.context,
            state_cache,
            settings,
            counters: StoredCounters::default(),
            fingerprint,
            active_fingerprint: start.settings_fingerprint,
            initial_last_seq: start.context.last_seq,
            has_enqueued: false,
            topics: Vec::new(),
        };
        if start.previous_ms - start.context.now_ms > CLOCK_REGRESSION_TOLERANCE_MS {
            txn.shift_due_times()?;
        }
        Ok(txn)
    }

    /// Returns the topics to notify.
    pub fn commit_transaction(mut self) -> Result<Vec<Topic>> {
        self.save_counters()?;
        self.backend.commit_transaction(
            &self.state_cache,
            (self.context.last_seq > self.initial_last_seq).then_some(self.context),
        )?;
        Ok(self.topics)
    }

    pub fn get_sql(&mut self) -> &mut dyn Sql {
        self.backend.get_sql()
    }

    pub fn now_ms(&self) -> i64 {
        self.context.now_ms
    }

    /// Loads the entries of `keys` into `state_cache`, where the rules can read and change them.
    pub fn load_entries(&mut self, keys: impl IntoIterator<Item = Key>) -> Result<()> {
        let keys = self.state_cache.track_keys(keys);
        if keys.is_empty() {
            return Ok(());
        }
        self.backend.load_entries(&keys, &mut build_entry_loader(&mut self.state_cache))
    }

    /// Whether other nodes may be writing too.
    pub fn is_shared(&self) -> bool {
        self.active_fingerprint.is_some()
    }

    pub fn check_settings_current(&self) -> Result<()> {
        match &self.active_fingerprint {
            Some(active_fingerprint) if **active_fingerprint != *self.fingerprint => {
                Err(StoreError::Outdated)
            }
            _ => Ok(()),
        }
    }

    pub fn notify_topic(&mut self, topic: Topic) {
        if !self.topics.contains(&topic) {
            self.topics.push(topic);
        }
    }

    pub fn notify_destination(&mut self, name: &str) {
        if !self
            .topics
            .iter()
            .any(|topic| matches!(topic, Topic::Destination(notified) if notified == name))
        {
            self.topics.push(Topic::Destination(name.into()));
        }
    }

    /// Without this, correcting a clock that was ahead would leave deliveries due far in the future.
    fn shift_due_times(&mut self) -> Result<()> {
        tracing::warn!("the clock went back; waiting deliveries are moved with it");
        let now_ms = self.now_ms();
        let shift = "UPDATE owed SET due_ms = due_ms - changed_ms + ?1, changed_ms = ?1 WHERE changed_ms > ?1";
        self.get_sql().execute_statement(shift, &values![now_ms])?;
        self.context.allocate_seq();
        self.settings.clone().destinations.keys().for_each(|name| self.notify_destination(name));
        Ok(())
    }
}

fn build_entry_loader(state_cache: &mut StateCache) -> impl FnMut(Key, &[u8]) -> Result<()> {
    |key, encoded| {
        state_cache.insert_loaded(
            key,
            StateEntry::from_bytes(encoded)
                .ok_or_else(|| build_corruption_error("a remembered key"))?,
        );
        Ok(())
    }
}
