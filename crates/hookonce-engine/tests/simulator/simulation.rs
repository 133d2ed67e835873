//! What all scenarios share: a gateway that can crash, a virtual clock and operator actions.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use hookonce_core::delivery::{Delivery, DeliveryState};
use hookonce_core::rules::operator::{OperatorAction, ReplayOptions};
use hookonce_core::settings::{Destination, Settings};
use hookonce_engine::destinations::Transport;
use hookonce_store::{DeliveryFilter, PruneStep, Store};

use crate::network::SimulatedNetwork;
use crate::node::{Node, VirtualClock};

pub const STEP_COUNT: usize = 400;
pub const HOUR: Duration = Duration::from_secs(3600);
pub const HOUR_MS: i64 = 3_600_000;
pub const WEEK_MS: i64 = 7 * 24 * HOUR_MS;

type TransportFactory = dyn Fn(&Store, &Arc<Destination>) -> Arc<dyn Transport>;

pub struct Simulation {
    pub rng: Rng,
    pub time: Arc<VirtualClock>,
    pub settings: Arc<Settings>,
    pub node: Node,
    pub network: Option<Arc<SimulatedNetwork>>,
    pub crash_count: usize,
    pub restore_count: usize,
    pub replay_count: usize,
    pub rejected_replay_count: usize,
    transport_factory: Box<TransportFactory>,
    directory: tempfile::TempDir,
}

impl Simulation {
    pub async fn new(
        rng: Rng,
        time: Arc<VirtualClock>,
        settings: &str,
        transport_factory: impl Fn(&Store, &Arc<Destination>) -> Arc<dyn Transport> + 'static,
    ) -> Simulation {
        // No power failure is simulated, so waiting for a disk would test nothing.
        let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let file = directory.path().join("hookonce.toml");
        let settings = Arc::new(Settings::from_toml(settings, &file, &()).unwrap());
        let node = Node::start_node(&settings, &time, &transport_factory).await;
        let (network, crash_count, restore_count, replay_count, rejected_replay_count) =
            Default::default();
        let transport_factory = Box::new(transport_factory);
        Simulation {
            rng,
            time,
            settings,
            node,
            network,
            crash_count,
            restore_count,
            replay_count,
            rejected_replay_count,
            transport_factory,
            directory,
        }
    }

    pub async fn run_step(&mut self) {
        self.node.run_step().await;
        self.network.iter().for_each(|network| network.poll_requests());
    }

    pub async fn advance_clock_randomly(&mut self) {
        let duration_ms = self.rng.choice([1, 50, 50, 1000, 1000, 4000, 70_000]).unwrap();
        self.time.advance_by(Duration::from_millis(duration_ms)).await;
    }

    /// Runs 30 steps of 900 ms each, with no other action between them.
    pub async fn run_idle_steps(&mut self) {
        for _ in 0..30 {
            self.run_step().await;
            self.time.advance_by(Duration::from_millis(900)).await;
        }
    }

    /// Runs until every outstanding delivery needs an operator, or is blocked by one that does.
    pub async fn drain_deliveries(&mut self) {
        for round in 0..100 {
            self.run_idle_steps().await;
            let outstanding = self.list_deliveries(Some(DeliveryState::Pending)).await;
            if outstanding.iter().all(|delivery| delivery.state == DeliveryState::Blocked) {
                return;
            }
            self.time.advance_by(Duration::from_secs(if round % 2 == 1 { 4000 } else { 0 })).await;
        }
        panic!(
            "work did not finish: {:?}",
            self.list_deliveries(Some(DeliveryState::Pending)).await.last()
        );
    }

    /// Like `drain_deliveries`, but also retries dead letters.
    pub async fn deliver_all(&mut self) {
        for _ in 0..20 {
            self.drain_deliveries().await;
            if self.retry_deliveries(DeliveryState::Dead).await.is_empty() {
                return;
            }
        }
        panic!("work did not finish: deliveries keep dying");
    }

    pub async fn crash_and_restart(&mut self) {
        self.crash_count += 1;
        self.restart_node(|_| ()).await;
    }

    pub fn parse_settings(&self, text: &str) -> Arc<Settings> {
        Arc::new(
            Settings::from_toml(text, &self.directory.path().join("hookonce.toml"), &()).unwrap(),
        )
    }

    /// Restarts under new settings, unless the store rejects them.
    pub async fn change_settings(&mut self, text: &str) -> Result<(), hookonce_store::StoreError> {
        let settings = self.parse_settings(text);
        self.node.store.apply_settings(settings.clone()).await?;
        self.settings = settings;
        self.restart_node(|_| ()).await;
        Ok(())
    }

    /// `while_stopped` is called with the store's directory.
    pub async fn restart_node(&mut self, while_stopped: impl FnOnce(&Path)) {
        self.node.simulate_crash().await;
        while_stopped(&self.directory.path().join("hookonce-data"));
        self.node = Node::start_node(&self.settings, &self.time, &self.transport_factory).await;
    }

    pub async fn list_deliveries(&self, state: Option<DeliveryState>) -> Vec<Delivery> {
        let filter = DeliveryFilter { state, ..Default::default() };
        self.node.store.list_deliveries(filter, None, 10_000).await.unwrap().items
    }

    /// Returns the deliveries as they were before the retry.
    pub async fn retry_deliveries(&mut self, state: DeliveryState) -> Vec<Delivery> {
        let deliveries = self.list_deliveries(Some(state)).await;
        for delivery in &deliveries {
            assert!(delivery.reason.is_some(), "promise 6: {delivery:?} has no reason");
            self.node.store.apply_single_action(delivery.seq, OperatorAction::Retry).await.unwrap();
        }
        deliveries
    }

    pub async fn replay_random_deliveries(&mut self) {
        let mut seqs: Vec<_> = self
            .list_deliveries(Some(DeliveryState::Delivered))
            .await
            .iter()
            .map(|delivery| delivery.seq)
            .collect();
        seqs.retain(|_| self.rng.u8(..6) == 0);
        let result = self
            .node
            .store
            .apply_bulk_action(seqs, None, OperatorAction::Replay(ReplayOptions::default()))
            .await;
        let result = result.unwrap();
        self.replay_count += result.succeeded.len();
        self.rejected_replay_count += result.rejected.len();
    }

    /// Returns the number of deleted deliveries.
    pub async fn prune_store(&mut self) -> usize {
        let initial_count = self.list_deliveries(None).await.len();
        let mut step = Some(PruneStep::default());
        while let Some(next) = step {
            step = self.node.store.run_prune_step(next, self.time.now_ms()).await.unwrap();
        }
        initial_count - self.list_deliveries(None).await.len()
    }

    pub fn create_backup(&mut self) -> PathBuf {
        let file = self.directory.path().join(format!("backup-{}", self.rng.u64(..)));
        hookonce_store::create_backup(&self.settings.store, &file, &|_, _| ()).unwrap();
        file
    }

    pub async fn restore_paused(&mut self, file: &Path) {
        self.restore_count += 1;
        let settings = self.settings.clone();
        let clock = self.time.to_store_clock();
        self.restart_node(|store| {
            std::fs::remove_dir_all(store).unwrap();
            hookonce_store::restore_backup(settings, file, clock, &|_, _| ()).unwrap();
        })
        .await;
    }

    pub async fn restore_and_resume(&mut self, file: &Path) {
        self.restore_paused(file).await;
        for name in self.settings.destinations.keys() {
            assert!(self.node.store.get_pause_reason(name).await.unwrap().is_some());
            self.node.store.set_paused(name.clone(), None).await.unwrap();
        }
    }

    /// Returns every delivery, after asserting that the store's counters match them.
    pub async fn list_deliveries_and_check_counters(&self) -> Vec<Delivery> {
        let counters = self.node.store.get_counters().await.unwrap();
        let rows = self.list_deliveries(None).await;
        for name in self.settings.destinations.keys() {
            for state in [DeliveryState::Pending, DeliveryState::Dead, DeliveryState::InDoubt] {
                let listed =
                    rows.iter().filter(|row| row.destination == *name && row.state == state);
                let counted = counters.get_delivery_count(name, state) as usize;
                assert_eq!(counted, listed.count(), "promise 6: {state:?} deliveries of {name}");
            }
        }
        rows
    }
}
