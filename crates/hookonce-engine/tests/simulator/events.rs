//! Delivery of versioned events to an application and a database, checked against the six promises.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use hookonce_core::delivery::DeliveryState;
use hookonce_core::sql_template::Dialect;
use hookonce_testkit::servers::TestDatabase;
use serde_json::{Value, json};

use crate::destinations::{DestinationState, FlakyTransport};
use crate::node::VirtualClock;
use crate::senders::SimulatedSender;
use crate::simulation::{HOUR, STEP_COUNT, Simulation};
use crate::{CaseCounts, InjectedBug};

const OBJECT_COUNT: usize = 20;

const SETTINGS: &str = r#"
    sources.s = { provider = "line", secret = "secret", id = 'event.id', type = '"change"', time = 'null', object = 'event.object', version = 'VERSION' }
    destinations.app = { type = "http", url = "http://127.0.0.1:9", sign = "source", retry = ["5s", "1m", "1h"] }
    destinations.books = { type = "sql", url = "SHOP", retry = ["1s", "1h"] }
    routes.all = { from = "s", to = "app", stale = "deliver", ordered = false, body = 'event' }
    routes.state = { from = "s", to = "app", body = 'event' }
    routes.order = { from = "s", to = "books", stale = "deliver", once = 'event.order', sql = "INSERT INTO orders VALUES (:order)" }
    routes.wallet = { from = "s", to = "books", balance = 'event.worth', body = '{"object": hook.object, "delta": delta}', sql = "INSERT INTO credits VALUES (:object, :delta)" }
"#;

pub async fn run_scenario(seed: u64, bug: InjectedBug) -> CaseCounts {
    let mut rng = Rng::with_seed(seed);
    let database = TestDatabase::with_shared_server(Dialect::Sqlite);
    database.execute_sql(
        "CREATE TABLE orders (name text); CREATE TABLE credits (object text, delta integer)",
    );
    let version = if bug == InjectedBug::NoVersionGuard { "0" } else { "event.version" };
    let settings = SETTINGS.replace("VERSION", version).replace("SHOP", &database.get_url());
    let late_receipts = (bug == InjectedBug::LateReceipt).then(Default::default);
    let destination_state =
        Arc::new(Mutex::new(DestinationState { late_receipts, ..DestinationState::new(&mut rng) }));
    let mut simulation = Simulation::new(
        rng,
        VirtualClock::new(),
        &settings,
        FlakyTransport::build_factory(&destination_state),
    )
    .await;
    let mut senders = SimulatedSender::new(generate_events(&mut simulation.rng), &simulation);

    let mut backup = None;
    let mut pruned_count = 0;
    let mut days = 0;
    for step in 0..STEP_COUNT {
        match simulation.rng.u8(..200) {
            0..50 => senders.send_random_batch(&mut simulation, step),
            50..130 => simulation.advance_clock_randomly().await,
            130..135 => {
                let day_count = simulation.rng.u32(1..30);
                days += day_count as usize;
                simulation.time.advance_by(24 * HOUR * day_count).await;
            }
            135..143 => simulation.crash_and_restart().await,
            143..148 => drop(simulation.retry_deliveries(DeliveryState::Dead).await),
            148..152 => simulation.replay_random_deliveries().await,
            152..156 => pruned_count += simulation.prune_store().await,
            156..158 => backup = Some((simulation.create_backup(), senders.send_order.len())),
            158 if let Some((file, event_count)) = &backup => {
                simulation.restore_and_resume(file).await;
                senders.resend_after(*event_count, &mut simulation);
            }
            _ => {}
        }
        simulation.run_step().await;
    }
    destination_state.lock().unwrap().failure_percent = 0;
    senders.send_unacknowledged(&mut simulation);
    simulation.deliver_all().await;

    for delivery in simulation.list_deliveries_and_check_counters().await {
        assert!(delivery.state == DeliveryState::Delivered, "promise 6: {delivery:?}");
    }
    simulation.node.simulate_crash().await;
    let destination_state = destination_state.lock().unwrap();
    check_final_state(&senders.events, &destination_state, &database);
    vec![
        ("events acknowledged", senders.acknowledged.borrow().len()),
        ("crashes", simulation.crash_count),
        ("restores", simulation.restore_count),
        ("replays", simulation.replay_count),
        ("days", days),
        ("deliveries pruned", pruned_count),
        ("repeated attempts", destination_state.duplicate_attempt_count),
    ]
}

fn generate_events(rng: &mut Rng) -> Vec<Value> {
    let mut events = Vec::new();
    for object in 0..OBJECT_COUNT {
        for version in 1..=rng.u8(1..7) {
            events.push(json!({
                "id": format!("{object}-{version}"), "object": object.to_string(), "version": version,
                "worth": rng.i64(0..4) * 100, "order": rng.usize(..OBJECT_COUNT).to_string(),
            }));
        }
    }
    events
}

fn check_final_state(
    events: &[Value],
    destination_state: &DestinationState,
    database: &TestDatabase,
) {
    let text = |event: usize, name: &str| events[event][name].as_str().unwrap().to_owned();
    let deliveries =
        destination_state.received.values().filter(|work| work.delivery.route == "all");
    let mut ids: Vec<_> = deliveries.map(|work| work.event.record.id.clone()).collect();
    let mut expected: Vec<_> = (0..events.len()).map(|event| text(event, "id")).collect();
    [&mut ids, &mut expected].into_iter().for_each(|list| list.sort());
    assert_eq!(ids, expected, "promises 1 and 3: each event arrives under one id");

    let newest: BTreeMap<_, _> =
        (0..events.len()).map(|event| (text(event, "object"), &events[event])).collect();
    let versions =
        newest.iter().map(|(object, event)| (object.clone(), event["version"].as_u64().unwrap()));
    assert_eq!(
        destination_state.versions,
        versions.collect(),
        "promise 4: the newest state comes last"
    );
    let balances = newest.iter().filter(|(_, event)| event["worth"] != 0);
    let balances: Vec<_> =
        balances.map(|(object, event)| format!("{object}\t{}", event["worth"])).collect();
    let sums =
        "SELECT object, sum(delta) FROM credits GROUP BY 1 HAVING sum(delta) <> 0 ORDER BY 1";
    assert_eq!(database.execute_sql(sums), balances.join("\n"), "promise 5: the wallets");
    let orders: BTreeSet<_> = (0..events.len()).map(|event| text(event, "order")).collect();
    let inserted_orders = database.execute_sql("SELECT name FROM orders ORDER BY 1");
    assert_eq!(inserted_orders, Vec::from_iter(orders).join("\n"), "promise 5: the orders");
}
