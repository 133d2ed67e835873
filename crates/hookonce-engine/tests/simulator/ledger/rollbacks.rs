//! Rollbacks of the store and of the database, one at a time.

use std::path::PathBuf;

use hookonce_core::delivery::DeliveryState;

use super::LedgerScenario;
use super::operator::SettingsVariant;
use crate::InjectedBug;

#[derive(Default)]
pub struct Snapshots {
    /// A backup of the store, with the settings of its time.
    store: Option<(PathBuf, SettingsVariant)>,
    has_database: bool,
    pub has_rolled_back_store: bool,
}

impl LedgerScenario {
    pub async fn take_snapshot(&mut self) {
        if self.simulation.rng.bool() {
            self.snapshots.store = Some((self.simulation.create_backup(), self.variant));
        } else if self.simulation.node.is_verified() {
            self.database.execute_sql(
                "DROP TABLE IF EXISTS saved_credits; CREATE TABLE saved_credits AS SELECT * FROM credits;
                 DROP TABLE IF EXISTS saved_receipts; CREATE TABLE saved_receipts AS SELECT * FROM hookonce_receipts",
            );
            self.snapshots.has_database = true;
        }
    }

    /// Deletes the store, copies an older one back, or restores one.
    pub async fn roll_back_store(&mut self) {
        let Some((backup, variant)) = self.snapshots.store.clone() else { return };
        // The database's snapshot would lack effects that the store then no longer has.
        self.snapshots.has_database = false;
        self.snapshots.has_rolled_back_store = true;
        self.variant = variant;
        self.simulation.settings =
            self.simulation.parse_settings(&variant.build_settings(&self.database));
        if self.bug == InjectedBug::UndetectedStoreRollback {
            self.database.execute_sql(
                "UPDATE hookonce_receipts SET version = printf('%020d', 0) WHERE id LIKE 'marker%'",
            );
        }
        match self.simulation.rng.u8(..4) {
            0 if self.bug == InjectedBug::None => {
                self.simulation.restart_node(|store| std::fs::remove_dir_all(store).unwrap()).await;
                self.count_case("store deletions");
            }
            1 if self.bug == InjectedBug::None => {
                self.simulation.restore_paused(&backup).await;
                self.resume_after_restore().await;
                self.count_case("restores");
            }
            _ => {
                let copy_back = |store: &std::path::Path| {
                    std::fs::remove_dir_all(store).unwrap();
                    std::fs::create_dir(store).unwrap();
                    std::fs::copy(&backup, store.join("hookonce.db")).unwrap();
                };
                self.simulation.restart_node(copy_back).await;
                self.count_case("store rollbacks");
            }
        }
    }

    async fn resume_after_restore(&mut self) {
        let store = &self.simulation.node.store;
        let destination = self.variant.get_destination();
        let reason = store.get_pause_reason(&destination).await.unwrap().expect("a restore pauses");
        if !reason.contains("lost a delta") {
            store.set_paused(destination, None).await.unwrap();
        }
    }

    /// The operator repairs what the gateway reports, and keeps what was applied by hand.
    pub async fn roll_back_database(&mut self) {
        if !self.snapshots.has_database || !self.simulation.node.is_verified() {
            return;
        }
        // The store's snapshot would have outstanding deliveries whose discards the database no longer
        // records.
        self.snapshots.store = None;
        self.snapshots.has_database = false;
        let rolled_back = if self.bug == InjectedBug::UndetectedDatabaseRollback {
            "id LIKE 'dlv%'"
        } else {
            "1"
        };
        let delivered_count =
            self.simulation.list_deliveries(Some(DeliveryState::Delivered)).await.len();
        let roll_back = |_: &std::path::Path| {
            self.database.execute_sql(&format!(
                "DELETE FROM credits; INSERT INTO credits SELECT * FROM saved_credits;
                 DELETE FROM hookonce_receipts WHERE {rolled_back};
                 INSERT INTO hookonce_receipts SELECT * FROM saved_receipts WHERE {rolled_back}"
            ));
        };
        self.simulation.restart_node(roll_back).await;
        self.destination_state.lock().unwrap().is_database_down = false;
        self.simulation.run_step().await;
        self.count_case("database rollbacks");
        let store = self.simulation.node.store.clone();
        let destination = self.variant.get_destination();
        if store.is_database_behind(&destination).await.unwrap() {
            let report = store.repair_database(&destination, None, false).await.unwrap();
            assert!(
                report.unrebuildable.is_empty() && report.rebuilt.len() <= delivered_count,
                "{report:?}"
            );
            report.rebuilt.iter().for_each(|_| self.count_case("repaired effects"));
            // The gateway cannot detect that the snapshot is newer than the receipts which it once
            // adopted.
            assert!(report.is_resumed || self.snapshots.has_rolled_back_store, "{report:?}");
            store.set_paused(destination, None).await.unwrap();
        }
    }
}
