//! Applying settings: all stored state must have an owner in them, and all nodes must agree.

mod apply;
mod evidence;
mod state;

use std::sync::Arc;

use evidence::EvidenceScan;
use hookonce_core::rules::settings_change::SettingsPlan;
use hookonce_core::settings::{DestinationConfig, Settings, StoreLocation};
pub use state::load_history;

use crate::backend::sql::{Reader, values};
use crate::backend::{postgres, sqlite};
use crate::deliveries::leases::LEASE_DURATION;
use crate::writer::Writer;
use crate::writer::transaction::Txn;
use crate::{Result, Store, metadata, schema};

/// Settings count as in use if a node has recorded a heartbeat for them within this time.
const HEARTBEAT_TIMEOUT_MS: i64 = 6000;

/// Plans `settings` against their store as [`Store::apply_settings`] does, and changes nothing. Returns the
/// plan's notes, or `None` if there is no store yet. It blocks.
pub fn preview_settings(settings: &Settings) -> Result<Option<Vec<String>>> {
    let mut reader: Box<dyn Reader> = match &settings.store {
        StoreLocation::Directory(directory) if !directory.join(sqlite::DATABASE_FILE).exists() => {
            return Ok(None);
        }
        StoreLocation::Directory(directory) => Box::new(sqlite::open_inspector(directory)?),
        StoreLocation::Postgres(url) => Box::new(postgres::Connection::open_connection(url)?),
    };
    reader.begin_snapshot()?;
    let format = match &settings.store {
        StoreLocation::Directory(_) => sqlite::read_format(&mut *reader)?,
        StoreLocation::Postgres(_) => postgres::read_format(&mut *reader)?,
    };
    if format == 0 {
        return Ok(None);
    }
    schema::validate_format(&mut *reader, format)?;
    let mut scan = EvidenceScan::new(&mut *reader, settings)?;
    while !scan.is_finished() {
        // A long snapshot would prevent a running gateway from reusing its WAL.
        reader.end_snapshot()?;
        reader.begin_snapshot()?;
        scan.read_page(&mut *reader, settings)?;
    }
    let state = state::load_stored_state(&mut *reader, settings)?;
    Ok(Some(scan.plan_change(&mut *reader, settings, &state)?.warnings))
}

impl Store {
    /// Plans `settings` against the stored state, and activates them for this store and its cluster.
    /// Returns the plan's notes.
    ///
    /// Settings that newer ones have replaced are [`Outdated`](crate::StoreError::Outdated) for as
    /// long as a node runs the newer ones, so that an old node that restarts cannot undo a change.
    pub async fn apply_settings(&self, settings: Arc<Settings>) -> Result<Vec<String>> {
        let scanned = settings.clone();
        let mut scan = self.run_read(move |sql| EvidenceScan::new(sql, &scanned)).await?;
        while !scan.is_finished() {
            let scanned = settings.clone();
            scan = self.run_read(move |sql| scan.read_page(sql, &scanned).map(|()| scan)).await?;
        }
        let adopted = (settings.clone(), Arc::<str>::from(settings.compute_fingerprint()));
        let shared = self.0.shared.clone();
        let adopt = move |writer: &mut Writer| {
            let plan = writer.run_transaction(|txn| {
                // A node whose settings are active may replace them with any others, including earlier
                // ones.
                let is_node_current = txn.check_settings_current().is_ok();
                (txn.settings, txn.fingerprint) = adopted.clone();
                if !is_node_current {
                    txn.reject_replaced_settings()?;
                }
                txn.apply_settings(scan)
            })?;
            settings.bind_history(plan.history);
            // A rename may have moved deliveries behind a claim cursor.
            writer.claim_cursors = Default::default();
            // On the writer thread, so that no transaction runs between the commit and this update.
            shared.settings.store(Arc::new(adopted));
            Ok(plan.warnings)
        };
        self.with_writer(adopt).await
    }

    /// Succeeds if an event could be stored now. In a cluster it also records this node's heartbeat.
    pub async fn probe_write(&self) -> Result<()> {
        self.run_write(|txn| {
            txn.check_settings_current()?;
            txn.context.allocate_seq();
            txn.set_metadata(&format!("seen:{}", txn.fingerprint), "")
        })
        .await
    }

    /// Expires the leases that the embedded store's previous process held when it exited.
    pub async fn expire_orphaned_leases(&self) -> Result<()> {
        self.run_write(|txn| {
            let update = "UPDATE owed SET due_ms = ?2 WHERE destination = ?1 AND state = 'pending'
                AND due_ms > ?2 AND due_ms <= ?3 AND lease IS NOT NULL";
            let settings = txn.settings.clone();
            let now_ms = txn.now_ms();
            for destination in settings
                .destinations
                .values()
                .filter(|destination| !matches!(destination.target, DestinationConfig::Pull))
            {
                txn.get_sql().execute_statement(
                    update,
                    &values![
                        &destination.name,
                        now_ms,
                        now_ms + 2 * LEASE_DURATION.as_millis() as i64
                    ],
                )?;
            }
            Ok(())
        })
        .await
    }
}

impl Txn<'_> {
    fn reject_replaced_settings(&mut self) -> Result<()> {
        let heartbeat_name = format!("seen:{}", self.fingerprint);
        if let (Err(outdated), Some(active_fingerprint)) =
            (self.check_settings_current(), self.active_fingerprint.clone())
            && metadata::load_metadata(self.get_sql(), &heartbeat_name)?.is_some()
            && metadata::load_metadata(self.get_sql(), &format!("seen:{active_fingerprint}"))?
                .is_some_and(|metadata| {
                    (self.context.now_ms - metadata.updated_ms).abs() < HEARTBEAT_TIMEOUT_MS
                })
        {
            return Err(outdated);
        }
        Ok(())
    }

    fn apply_settings(&mut self, scan: EvidenceScan) -> Result<SettingsPlan> {
        let settings = self.settings.clone();
        let mut state = state::load_stored_state(self.get_sql(), &settings)?;
        state.last_seq = self.context.last_seq;
        state.now_ms = self.now_ms();
        let plan = scan.plan_change(self.get_sql(), &settings, &state)?;
        self.apply_settings_plan(&plan, &state)?;
        self.set_metadata(&format!("seen:{}", self.fingerprint), "")?;
        self.set_metadata("settings", &self.fingerprint.clone())?;
        Ok(plan)
    }
}
