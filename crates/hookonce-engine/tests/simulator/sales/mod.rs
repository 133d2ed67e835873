//! Delivery of sales to Meta, through the real transport and the sandbox's dataset.

mod checks;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use checks::SalesChecker;
use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hookonce_core::delivery::DeliveryState;
use hookonce_core::settings::DestinationConfig;
use hookonce_engine::destinations::{self, BatchLimits, BatchSendResult, Transport};
use hookonce_sandbox::meta::{InvalidBatchMode, MetaFault, MetaMock, MetaOptions};
use hookonce_store::ClaimedDelivery;
use serde_json::{Value, json};

use crate::network::{RecordedRequest, SimulatedNetwork};
use crate::node::{VirtualClock, block_on};
use crate::senders::SimulatedSender;
use crate::simulation::{HOUR, STEP_COUNT, Simulation};
use crate::{CaseCounts, InjectedBug};

const SALE_COUNT: usize = 40;

const SETTINGS: &str = r#"
    sources.s = { provider = "line", secret = "secret", id = 'event.id', type = '"sale"', time = 'null', object = 'null' }
    destinations.ads = { type = "meta", api_url = "http://127.0.0.1:9", dataset_id = "1", access_token = "token", batch_max = 12, concurrency = 2, contact_wait = "1h", retry = ["5s", "1m", "1h"] }
    routes.purchase = { from = "s", to = "ads", once = 'event.sale', body = '{"event_name": "Purchase", "action_source": event.via, "messaging_channel": "messenger", "user_data": contact(event.sale), "custom_data": {"currency": "THB", "value": event.sale}}' }
"#;

const FAULTS: [MetaFault; 10] = [
    MetaFault::Throttle,
    MetaFault::TooManyRequests,
    MetaFault::ThrottleForAMinute,
    MetaFault::BadGateway,
    MetaFault::RefuseLast,
    MetaFault::RefuseLast,
    MetaFault::RefuseLast,
    MetaFault::StoreThenHang,
    MetaFault::StoreThenReset,
    MetaFault::StoreThenFail,
];

struct SalesBackup {
    file: PathBuf,
    event_count: usize,
    /// The sales whose bodies it has.
    sales: BTreeSet<usize>,
}

async fn set_up_scenario(
    seed: u64,
    bug: InjectedBug,
) -> (Simulation, SimulatedSender, SalesChecker) {
    let mut rng = Rng::with_seed(seed);
    let time = VirtualClock::new();
    let bad_batch =
        rng.choice([InvalidBatchMode::KeepValid, InvalidBatchMode::KeepNothing]).unwrap();
    let options = MetaOptions { token: Some("token".into()), bad_batch, ..MetaOptions::default() };
    let (meta, routes) = MetaMock::new_in_process(options, time.to_store_clock());
    let network = SimulatedNetwork::with_routes(routes, &time, &mut rng);
    let client = network.clone();
    let mut simulation = Simulation::new(rng, time, SETTINGS, move |_, destination| {
        let DestinationConfig::Meta(ads) = &destination.target else { unreachable!() };
        let inner = destinations::meta::MetaTransport::new(
            client.clone(),
            Default::default(),
            destination.clone(),
            ads,
        );
        Arc::new(BugInjectingTransport { inner: inner.unwrap(), bug })
    })
    .await;
    simulation.network = Some(network.clone());
    let senders = SimulatedSender::new(generate_sale_events(&mut simulation.rng), &simulation);
    (simulation, senders, SalesChecker::new(meta, network))
}

pub async fn run_scenario(seed: u64, bug: InjectedBug) -> CaseCounts {
    let (mut simulation, mut senders, mut checker) = set_up_scenario(seed, bug).await;
    let mut backup = None;
    let mut late_contacts = 0;
    for step in 0..STEP_COUNT {
        match simulation.rng.u8(..200) {
            0..30 => senders.send_random_batch(&mut simulation, step),
            30..55 => {
                let current_index = SALE_COUNT * step / STEP_COUNT;
                late_contacts += put_contacts(
                    &mut simulation,
                    current_index.saturating_sub(4)..current_index + 4,
                )
                .await;
            }
            55..115 => simulation.advance_clock_randomly().await,
            115..121 => {
                simulation
                    .time
                    .advance_by(HOUR * simulation.rng.choice([2, 20, 30, 47, 49, 130]).unwrap())
                    .await
            }
            121..127 => simulation.crash_and_restart().await,
            127..139 => checker.meta.inject_faults(simulation.rng.choice(FAULTS)),
            139..147 => checker.network.get_network_faults().randomize_faults(),
            147..150 => {
                checker.record_retries(&simulation.retry_deliveries(DeliveryState::Dead).await)
            }
            150..152 => {
                checker.record_retries(&simulation.retry_deliveries(DeliveryState::InDoubt).await)
            }
            152..154 => simulation.replay_random_deliveries().await,
            // Only a run without a restore can compare Meta's copy count with the unknown outcomes.
            154..156 if seed.is_multiple_of(2) => {
                let rendered = simulation
                    .list_deliveries(None)
                    .await
                    .into_iter()
                    .filter(|delivery| delivery.body.is_some());
                let sales =
                    rendered.filter_map(|delivery| checks::get_sale_number(&delivery)).collect();
                backup = Some(SalesBackup {
                    file: simulation.create_backup(),
                    event_count: senders.send_order.len(),
                    sales,
                });
            }
            156 if let Some(backup) = &backup => {
                simulation.restore_and_resume(&backup.file).await;
                senders.resend_after(backup.event_count, &mut simulation);
                checker.record_restore((0..SALE_COUNT).filter(|sale| !backup.sales.contains(sale)));
            }
            _ => {}
        }
        simulation.run_step().await;
        checker.check_requests();
    }

    send_all_without_faults(&mut simulation, &mut senders, &checker).await;
    simulation.drain_deliveries().await;
    for state in [DeliveryState::Dead, DeliveryState::InDoubt] {
        checker.check_requests();
        checker.record_retries(&simulation.retry_deliveries(state).await);
    }
    simulation.drain_deliveries().await;
    checker.check_requests();

    let mut cases = checker.check_final_state(
        SALE_COUNT,
        &simulation.list_deliveries_and_check_counters().await,
        simulation.restore_count,
    );
    simulation.node.simulate_crash().await;
    cases.extend([
        ("contacts that came late", late_contacts),
        ("crashes", simulation.crash_count),
        ("restores", simulation.restore_count),
        ("replays rejected", simulation.rejected_replay_count),
    ]);
    cases
}

/// Few seeds reach this case, since it needs more individually sent events than the concurrency limit.
#[test]
fn resend_window_can_expire_while_rejected_batch_is_sent_individually() {
    block_on(async {
        let (mut simulation, mut senders, mut checker) =
            set_up_scenario(1, InjectedBug::None).await;
        send_all_without_faults(&mut simulation, &mut senders, &checker).await;
        checker.meta.inject_faults([MetaFault::RefuseLast; 4]);
        let is_single =
            |request: &RecordedRequest| checks::parse_request_events(request).len() == 1;
        for step in 0.. {
            assert!(step < STEP_COUNT, "no event was sent alone");
            simulation.run_step().await;
            if checker.network.lock_request_log().iter().any(is_single) {
                break;
            }
        }
        simulation.time.advance_by(49 * HOUR).await;
        simulation.drain_deliveries().await;
        checker.check_requests();
        let in_doubt = simulation.list_deliveries(Some(DeliveryState::InDoubt)).await;
        assert!(
            in_doubt.iter().any(|delivery| delivery.reason.as_ref().unwrap().contains("48 hours"))
        );
    });
}

/// Clears the faults, and sends every contact and sale.
async fn send_all_without_faults(
    simulation: &mut Simulation,
    senders: &mut SimulatedSender,
    checker: &SalesChecker,
) {
    checker.network.get_network_faults().clear_faults();
    checker.meta.clear_faults();
    for sale in 0..SALE_COUNT {
        put_contact(simulation, sale).await;
    }
    senders.send_unacknowledged(simulation);
}

/// Some sales have two events. Some are made in Messenger, where Meta counts every copy.
fn generate_sale_events(rng: &mut Rng) -> Vec<Value> {
    let mut events = Vec::new();
    for sale in 0..SALE_COUNT {
        let via = if rng.u8(..6) == 0 { "business_messaging" } else { "chat" };
        let build_event =
            |index| json!({"id": format!("{sale}-{index}"), "sale": sale, "via": via});
        events.extend((0..rng.u8(1..=2)).map(build_event));
    }
    events
}

/// Stores the contacts of a few of `sales`, and returns how many deliveries were waiting for them.
async fn put_contacts(simulation: &mut Simulation, sales: std::ops::Range<usize>) -> usize {
    let sales = simulation.rng.choose_multiple(sales, 3);
    let pending = simulation.list_deliveries(Some(DeliveryState::Pending)).await;
    for sale in &sales {
        put_contact(simulation, *sale).await;
    }
    let waiting = pending.iter().filter(|delivery| delivery.awaited_contact.is_some());
    waiting.filter_map(checks::get_sale_number).filter(|sale| sales.contains(sale)).count()
}

/// The contact differs on each call, so a body that was rendered twice would differ too.
async fn put_contact(simulation: &mut Simulation, sale: usize) {
    let contact = json!({"email": format!("{}@example.com", simulation.rng.u32(..))}).to_string();
    simulation
        .node
        .store
        .put_contact(&sale.to_string(), contact.into(), 9000 * HOUR)
        .await
        .unwrap();
}

struct BugInjectingTransport {
    inner: destinations::meta::MetaTransport,
    bug: InjectedBug,
}

impl Transport for BugInjectingTransport {
    fn get_batch_limits(&self) -> BatchLimits {
        self.inner.get_batch_limits()
    }

    fn send_deliveries<'a>(
        &'a self,
        batch: &'a [ClaimedDelivery],
        now_ms: i64,
    ) -> BoxFuture<'a, BatchSendResult> {
        let mut batch = batch.to_vec();
        for work in &mut batch {
            match self.bug {
                InjectedBug::LostUnknownOutcome => work.delivery.unknown_outcome_count = 0,
                InjectedBug::RerenderedBody => {
                    let mut event: Value = serde_json::from_slice(&work.body).unwrap();
                    event["event_time"] = (now_ms / 1000).into();
                    work.body = event.to_string().into();
                }
                _ => {}
            }
        }
        async move { self.inner.send_deliveries(&batch, now_ms).await }.boxed()
    }
}
