//! Balances under operator actions, settings changes, lost commit responses and rollbacks of the store
//! or the database. The ledger invariant is asserted after every step.

mod checks;
mod operator;
mod rollbacks;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use hookonce_core::delivery::DeliveryState;
use hookonce_core::event::Payload;
use hookonce_core::rules::PreparedEvent;
use hookonce_core::sql_template::Dialect;
use hookonce_testkit::servers::TestDatabase;
use operator::SettingsVariant;
use rollbacks::Snapshots;
use serde_json::json;

use crate::destinations::{DestinationState, FlakyTransport};
use crate::node::VirtualClock;
use crate::simulation::{STEP_COUNT, Simulation};
use crate::{CaseCounts, InjectedBug};

const OBJECT_COUNT: usize = 3;
const CASES: [&str; 14] = [
    "invariant checks",
    "discards as applied",
    "discards as not applied",
    "discards rejected for a receipt",
    "reroutes",
    "renders",
    "route renames",
    "destination retirements",
    "rejected settings",
    "store rollbacks",
    "store deletions",
    "restores",
    "database rollbacks",
    "repaired effects",
];

struct LedgerScenario {
    simulation: Simulation,
    database: TestDatabase,
    destination_state: Arc<Mutex<DestinationState>>,
    bug: InjectedBug,
    variant: SettingsVariant,
    snapshots: Snapshots,
    /// Each object's balance at each version, from version 1.
    balances: [Vec<i64>; OBJECT_COUNT],
    case_counts: BTreeMap<&'static str, usize>,
}

pub async fn run_scenario(seed: u64, bug: InjectedBug) -> CaseCounts {
    let mut rng = Rng::with_seed(seed);
    let database = TestDatabase::with_shared_server(Dialect::Sqlite);
    database.execute_sql(
        "CREATE TABLE credits (object text, delta integer); CREATE TABLE manual_credits (object text, delta integer)",
    );
    let variant = SettingsVariant { is_ordered: rng.u8(..3) > 0, ..SettingsVariant::default() };
    let destination_state = Arc::new(Mutex::new(DestinationState::new(&mut rng)));
    let settings = variant.build_settings(&database);
    let simulation = Simulation::new(
        rng,
        VirtualClock::new(),
        &settings,
        FlakyTransport::build_factory(&destination_state),
    )
    .await;
    let mut ledger = LedgerScenario {
        simulation,
        database,
        destination_state,
        bug,
        variant,
        snapshots: Snapshots::default(),
        balances: Default::default(),
        case_counts: CASES.map(|case| (case, 0)).into(),
    };
    ledger.simulation.run_step().await;
    if ledger.run_steps().await {
        ledger.drain_and_verify().await;
    }
    ledger.simulation.node.simulate_crash().await;
    ledger.case_counts.into_iter().collect()
}

impl LedgerScenario {
    /// Returns false if the gateway has paused for a balance that it cannot determine.
    async fn run_steps(&mut self) -> bool {
        for _ in 0..STEP_COUNT {
            match self.simulation.rng.u8(..200) {
                0..50 => self.send_new_state().await,
                50..60 => self.resend_old_state().await,
                60..115 => self.simulation.advance_clock_randomly().await,
                115..119 => self.simulation.crash_and_restart().await,
                119..125 => self.toggle_outage().await,
                125..145 => self.discard_delivery().await,
                145..149 => self.reroute_event().await,
                149..153 => self.retry_delivery().await,
                153..156 => self.simulation.replay_random_deliveries().await,
                156..162 => self.change_settings().await,
                162..168 => self.take_snapshot().await,
                168..172 => self.roll_back_store().await,
                172..175 => self.roll_back_database().await,
                _ => {}
            }
            self.simulation.run_step().await;
            if self.is_paused_in_doubt().await {
                return false;
            }
            if self.simulation.node.is_verified() {
                self.assert_invariant().await;
            }
        }
        true
    }

    /// Once every newest state is sent and rerouted, each wallet has exactly its expected balance.
    async fn drain_and_verify(&mut self) {
        *self.destination_state.lock().unwrap() = DestinationState::default();
        self.simulation.run_step().await;
        if self.is_paused_in_doubt().await {
            return;
        }
        self.simulation.node.store.set_paused(self.variant.get_destination(), None).await.unwrap();
        for object in 0..OBJECT_COUNT {
            if let Some(event) = self.send_state(object, self.balances[object].len()).await {
                self.reroute_by_number(event).await;
            }
        }
        self.simulation.deliver_all().await;
        assert_eq!(self.simulation.list_deliveries(Some(DeliveryState::InDoubt)).await, []);
        self.assert_invariant().await;
        let expected =
            self.balances.each_ref().map(|balances| balances.last().copied().unwrap_or(0));
        assert_eq!(self.read_applied_totals(), expected, "the wallets have the newest worths");
    }

    fn count_case(&mut self, case: &'static str) {
        *self.case_counts.get_mut(case).expect("the case is listed") += 1;
    }

    async fn send_new_state(&mut self) {
        let object = self.simulation.rng.usize(..OBJECT_COUNT);
        self.balances[object].push(self.simulation.rng.i64(0..8) * 100);
        self.send_state(object, self.balances[object].len()).await;
    }

    async fn resend_old_state(&mut self) {
        let object = self.simulation.rng.usize(..OBJECT_COUNT);
        let version = self.simulation.rng.usize(..=self.balances[object].len());
        self.send_state(object, version).await;
    }

    /// Returns the event's number. There is no version 0.
    async fn send_state(&mut self, object: usize, version: usize) -> Option<i64> {
        let balance = self.balances[object][version.checked_sub(1)?];
        let id = format!("{object}-{version}");
        let event =
            json!({"id": id, "object": object.to_string(), "version": version, "worth": balance});
        let body = bytes::Bytes::from(event.to_string());
        let source_with_routes = self.simulation.settings.sources["s"].clone();
        let event = source_with_routes.source.identify_event(Payload {
            span: 0..body.len(),
            body,
            ..Payload::default()
        });
        let prepared_event =
            PreparedEvent::new(source_with_routes, event, self.simulation.time.now_ms(), None);
        Some(
            self.simulation
                .node
                .store
                .ingest_events(vec![prepared_event], Box::new(()))
                .await
                .unwrap()[0]
                .seq,
        )
    }

    /// Deliveries accumulate while the destination is paused, and a restarted node cannot verify its link
    /// while the database is down.
    async fn toggle_outage(&mut self) {
        let reason = (self.simulation.rng.u8(..3) == 0).then(|| operator::PAUSE_REASON.to_owned());
        self.simulation
            .node
            .store
            .set_paused(self.variant.get_destination(), reason)
            .await
            .unwrap();
        self.destination_state.lock().unwrap().is_database_down = self.simulation.rng.u8(..4) == 0;
    }
}
