//! Calls through `/out` to the sandbox's gateway, and the confirming and polling of their orders.

mod callers;
mod checks;

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use callers::{ObservedOutcome, SimulatedCallers};
use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hookonce_core::delivery::DeliveryState;
use hookonce_core::event::{Headers, Payload};
use hookonce_core::rules::PreparedEvent;
use hookonce_engine::http_client::{HttpClient, HttpResult};
use hookonce_engine::paygate::{PaygateApi, PaygateClient};
use hookonce_sandbox::paygate::{
    ControlCommand, GatewayCallKind, GatewayFault, PaygateMock, PaygateOptions,
};
use hookonce_store::{CallState, StoreError};
use http::{Request, Response};
use serde_json::Value;

use crate::destinations::{DestinationState, FlakyTransport};
use crate::network::SimulatedNetwork;
use crate::node::VirtualClock;
use crate::simulation::{HOUR, STEP_COUNT, Simulation};
use crate::{CaseCounts, InjectedBug};

const SETTINGS: &str = r#"
    sources.pay = { provider = "paygate", api_url = "http://127.0.0.1:9", api_key = "sk_test_sandbox", api_secret = "sandbox-secret" }
    destinations.app = { type = "http", url = "http://127.0.0.1:9", secret = "whsec_c2VjcmV0c2VjcmV0c2VjcmV0c2VjcmV0", retry = ["5s", "1m", "1h"] }
    routes.wallet = { from = "pay", to = "app", kind = "deposit", balance = 'event.data.object.status == "settled" ? event.data.object.amount_received_minor : 0', body = '{"delta": delta}' }
    routes.payout = { from = "pay", to = "app", kind = "withdrawal", balance = 'event.data.object.filled_minor', body = '{"delta": delta}' }
"#;

struct PaymentsScenario {
    simulation: Simulation,
    gateway: PaygateMock,
    network: Arc<SimulatedNetwork>,
    bug: InjectedBug,
    callers: SimulatedCallers,
    /// The key of each call that an operator closed, with the number of requests sent by then.
    closed_calls: Vec<(String, usize)>,
}

pub async fn run_scenario(seed: u64, bug: InjectedBug) -> CaseCounts {
    let mut rng = Rng::with_seed(seed);
    let time = VirtualClock::new();
    let options = PaygateOptions { random_lifecycles: true, ..PaygateOptions::default() };
    let (gateway, routes) = PaygateMock::new_in_process(options, time.to_store_clock()).unwrap();
    let network = SimulatedNetwork::with_routes(routes, &time, &mut rng);
    let callers = SimulatedCallers::new(&mut rng);
    let app = Arc::new(Mutex::new(DestinationState::new(&mut rng)));
    let mut simulation =
        Simulation::new(rng, time, SETTINGS, FlakyTransport::build_factory(&app)).await;
    simulation.network = Some(network.clone());
    let mut scenario =
        PaymentsScenario { simulation, gateway, network, bug, callers, closed_calls: Vec::new() };
    scenario.watch_orders();
    for step in 0..2 * STEP_COUNT {
        scenario.run_random_action(step as f32 / (2 * STEP_COUNT) as f32).await;
        scenario.simulation.run_step().await;
    }
    app.lock().unwrap().failure_percent = 0;
    scenario.run_to_completion().await;
    let cases = scenario.check_final_state(&app).await;
    scenario.simulation.node.simulate_crash().await;
    cases
}

impl PaymentsScenario {
    async fn run_random_action(&mut self, progress: f32) {
        let Simulation { rng, time, .. } = &mut self.simulation;
        match rng.u8(..200) {
            0..30 => {
                let order_index = self.callers.choose_order_index(progress, rng);
                self.start_call(order_index);
            }
            30..90 => self.simulation.advance_clock_randomly().await,
            90..93 => time.advance_by(HOUR * rng.choice([1, 30, 80, 166, 170]).unwrap()).await,
            93..99 => self.crash_and_restart().await,
            99..105 => self.network.get_network_faults().randomize_faults(),
            105..111 => {
                let call = rng
                    .choice([
                        GatewayCallKind::Deposit,
                        GatewayCallKind::Withdrawal,
                        GatewayCallKind::Read,
                    ])
                    .unwrap();
                let fault = rng.choice([
                    GatewayFault::Unavailable,
                    GatewayFault::RateLimited,
                    GatewayFault::Slow,
                ]);
                self.send_control(ControlCommand::Fail { call, fault: fault.unwrap(), times: 1 });
            }
            111..113 => drop(self.send_control(ControlCommand::Fund { amount_minor: 60_000 })),
            113..121 => self.post_random_webhooks(),
            121..123 => drop(self.simulation.retry_deliveries(DeliveryState::Dead).await),
            123..125 => drop(
                self.simulation
                    .node
                    .store
                    .run_prune_step(hookonce_store::PruneStep::Calls, self.simulation.time.now_ms())
                    .await
                    .unwrap(),
            ),
            125..128 => self.close_calls().await,
            _ => {}
        }
    }

    fn build_paygate_client(&self) -> PaygateClient {
        let Simulation { time, settings, node, .. } = &self.simulation;
        let client: Arc<dyn HttpClient> = match self.bug {
            InjectedBug::LostResponseAsRejection => {
                Arc::new(LostResponseAsRejection(self.network.clone()))
            }
            _ => self.network.clone(),
        };
        let api = PaygateApi::with_client(client, time.to_store_clock(), &settings.sources["pay"])
            .unwrap();
        PaygateClient { api, store: node.store.clone(), metrics: Default::default() }
    }

    fn watch_orders(&mut self) {
        let tasks = [
            self.build_paygate_client().confirm_orders().boxed_local(),
            self.build_paygate_client().poll_orders().boxed_local(),
        ];
        self.simulation.node.tasks.extend(tasks);
    }

    fn start_call(&mut self, order_index: usize) {
        let call = self.callers.start_call(
            order_index,
            self.build_paygate_client(),
            &self.network,
            &mut self.simulation.rng,
        );
        self.simulation.node.tasks.push(call);
    }

    async fn crash_and_restart(&mut self) {
        self.simulation.crash_and_restart().await;
        if self.bug == InjectedBug::LostIdempotencyKeys {
            let delete_calls = |directory: &std::path::Path| {
                let store = rusqlite::Connection::open(directory.join("hookonce.db")).unwrap();
                store.execute("DELETE FROM calls", []).unwrap();
            };
            self.simulation.restart_node(delete_calls).await;
        }
        self.watch_orders();
    }

    fn send_control(&self, control: ControlCommand) -> Value {
        self.gateway.execute_control(control).unwrap()
    }

    fn fetch_list(&self, control: ControlCommand) -> Vec<Value> {
        serde_json::from_value(self.send_control(control)).unwrap()
    }

    /// Posts a few recent events, in any order and possibly as duplicates. Most events are never posted.
    fn post_random_webhooks(&mut self) {
        let events = self.fetch_list(ControlCommand::Events);
        for event in self.simulation.rng.choose_multiple(events.iter().rev().take(12), 3) {
            let mut body = event.to_string();
            // Another merchant's order, which even has our reference.
            if self.simulation.rng.u8(..6) == 0 {
                for prefix in ["\"evt_", "\"dep_", "\"wdr_"] {
                    body = body.replace(prefix, &format!("{prefix}foreign"));
                }
            }
            self.post_webhook(body.into());
        }
    }

    /// Skips signature verification, which another merchant's webhook would pass as well.
    fn post_webhook(&mut self, body: Bytes) {
        let Simulation { time, settings, node, .. } = &mut self.simulation;
        let source_with_routes = settings.sources["pay"].clone();
        let store = node.store.clone();
        let payload = Payload { headers: Headers::default(), span: 0..body.len(), body };
        let prepared_event = PreparedEvent::new(
            source_with_routes.clone(),
            source_with_routes.source.identify_event(payload),
            time.now_ms(),
            None,
        );
        let request = async move {
            drop(store.ingest_events(vec![prepared_event], Box::new(())).await.unwrap())
        };
        node.tasks.push(request.boxed_local());
    }

    /// The operator asks the gateway's support about unresolved calls, when none is being made.
    async fn close_calls(&mut self) {
        if !self.network.is_idle() || self.callers.has_calls_in_flight() {
            return;
        }
        let orders = self.fetch_list(ControlCommand::Orders);
        for call in self.list_calls(CallState::Unresolved).await {
            let reference = call.reference.unwrap();
            if orders.iter().all(|order| order["merchant_reference"] != reference) {
                match self.simulation.node.store.close_call(call.seq).await {
                    Ok(()) => {
                        self.closed_calls.push((call.key, self.network.lock_request_log().len()))
                    }
                    // The lease of an attempt that a crash interrupted has not expired yet.
                    Err(error) => assert!(matches!(error, StoreError::Rejected(_)), "{error}"),
                }
            }
        }
    }

    async fn list_calls(&self, state: CallState) -> Vec<hookonce_store::Call> {
        self.simulation.node.store.list_calls(state, None, 10_000).await.unwrap().items
    }

    /// Clears the faults, retries each call once, and lets every order finish. Only the webhooks that
    /// polling cannot replace are posted.
    async fn run_to_completion(&mut self) {
        self.network.get_network_faults().clear_faults();
        self.simulation.run_idle_steps().await;
        (0..callers::ORDER_COUNT).for_each(|order_index| self.start_call(order_index));
        self.simulation.run_idle_steps().await;
        assert!(!self.callers.has_calls_in_flight(), "work did not finish: a call has no answer");
        // A script's last step comes within seconds, and each deadline within a day of the last.
        for _ in 0..3 {
            self.simulation.time.advance_by(25 * HOUR).await;
            self.send_control(ControlCommand::Books);
        }
        for event in self.fetch_list(ControlCommand::Events) {
            let order = &event["data"]["object"];
            let is_known = self.callers.results.borrow().iter().any(|call| {
                matches!(&call.outcome, ObservedOutcome::Done { order: id, .. } if order["id"] == *id)
            });
            let is_order = event["type"] != "balance.cleared";
            if order["status"] == "reversed"
                || is_order && !is_known && order["is_terminal"] == true
            {
                self.post_webhook(event.to_string().into());
            }
        }
        // A fault that is still queued at the gateway can fail one poll of an order.
        for _ in 0..4 {
            self.simulation.run_idle_steps().await;
            self.simulation.time.advance_by(HOUR).await;
        }
        self.simulation.deliver_all().await;
    }
}

struct LostResponseAsRejection(Arc<SimulatedNetwork>);

impl HttpClient for LostResponseAsRejection {
    fn send_request(&self, request: Request<Bytes>) -> BoxFuture<'_, HttpResult> {
        let mut rejection = Response::builder().status(422);
        if let Some(key) = request.headers().get("idempotency-key") {
            rejection = rejection.header("idempotency-key", key);
        }
        let rejection = rejection.body(r#"{"error": {"code": "no_reply"}}"#.into()).unwrap();
        self.0.send_request(request).map(|result| result.or(Ok(rejection))).boxed()
    }
}
