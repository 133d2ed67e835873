//! A seeded simulation of object lifecycles with random ordering, duplication and batching, failing
//! expressions and discards.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use serde_json::json;

use super::operator::{Correction, Selection, issue_correction, plan_rollback};
use super::*;
use crate::delivery::DeliveryState;
use crate::event::Payload;
use crate::key::Key;
use crate::settings::{Settings, SourceWithRoutes};

const OBJECT_COUNT: usize = 3;

#[test]
fn effects_are_independent_of_order_duplicates_and_batching() {
    let faulty = build_source("event.divisor");
    let fixed = build_source("1");
    let mut failure_count = 0;
    let mut discard_count = 0;
    for seed in 0..1500 {
        let mut simulation =
            RulesSimulation { seed, rng: Rng::with_seed(seed), ..RulesSimulation::default() };
        let is_fault_free = seed % 4 == 0;
        let (mut pending_bodies, expected_totals) = simulation.generate_events();
        while !pending_bodies.is_empty() {
            let batch = pending_bodies.split_off(simulation.rng.usize(..pending_bodies.len()));
            let source = if is_fault_free { &fixed } else { &faulty };
            simulation.ingest_batch(
                batch.into_iter().map(|body| prepare_event(source, body, None)).collect(),
            );
            let count = simulation.rng.usize(..4);
            simulation.process_deliveries(count, (!is_fault_free).then_some(&faulty));
        }
        if !is_fault_free {
            simulation.reroute_all(&fixed);
        }
        simulation.process_deliveries(usize::MAX, None);
        assert_eq!(simulation.wallets, expected_totals, "seed {seed}");
        assert_eq!(simulation.delivered_orders, simulation.orders, "seed {seed}");
        (failure_count, discard_count) =
            (failure_count + simulation.failure_count, discard_count + simulation.discard_count);
    }
    assert!(
        failure_count > 500 && discard_count > 500,
        "the runs were too easy: {failure_count}, {discard_count}"
    );
}

/// An event whose `divisor` is 0 fails in `balance`, and one whose `divisor` is 2 in `body`.
fn build_source(divisor: &str) -> Arc<SourceWithRoutes> {
    let text = format!(
        r#"
        sources.s = {{ provider = "token", secret = "0123456789abcdef", id = 'event.id', object = 'event.object', version = 'event.version' }}
        destinations.d.type = "pull"
        routes.state = {{ from = "s", to = "d" }}
        routes.order = {{ from = "s", to = "d", once = 'event.order', stale = "deliver", body = 'int_div(1, {divisor} - 2)' }}
        routes.wallet = {{ from = "s", to = "d", balance = 'event.worth * {divisor} / {divisor}', body = 'int_div(delta, {divisor} - 2)' }}
        "#
    );
    Settings::from_toml(&text, Path::new("hookonce.toml"), &()).unwrap().sources["s"].clone()
}

fn prepare_event(
    source: &Arc<SourceWithRoutes>,
    body: Bytes,
    reroute: Option<RerouteContext>,
) -> PreparedEvent {
    let payload = Payload { span: 0..body.len(), body, ..Payload::default() };
    PreparedEvent::new(source.clone(), source.source.identify_event(payload), 0, reroute)
}

#[derive(Default)]
struct RulesSimulation {
    seed: u64,
    rng: Rng,
    stored: HashMap<Key, StateEntry>,
    last_seq: Seq,
    /// Each stored event's body, object and version.
    events: HashMap<Seq, (Bytes, usize, u64)>,
    created: Vec<Delivery>,
    outstanding: VecDeque<Delivery>,
    wallets: [i64; OBJECT_COUNT],
    delivered_versions: [u64; OBJECT_COUNT],
    orders: HashSet<String>,
    delivered_orders: HashSet<String>,
    /// Deliveries that compensate for a discarded delta, and have no new object state.
    corrections: HashSet<Seq>,
    failure_count: usize,
    discard_count: usize,
}

impl RulesSimulation {
    /// Returns all events with their duplicates, shuffled, and the final balance of each object.
    fn generate_events(&mut self) -> (Vec<Bytes>, [i64; OBJECT_COUNT]) {
        let mut copies = Vec::new();
        let mut expected_totals = [0; OBJECT_COUNT];
        for (object, total) in expected_totals.iter_mut().enumerate() {
            for version in 1..=self.rng.u64(1..12) {
                *total = self.rng.i64(-1..4) * 100;
                let order = format!("order-{}", self.rng.u8(..6));
                let event = json!({
                    "id": format!("{object}-{version}"), "object": object, "version": version,
                    "worth": *total, "order": order, "divisor": self.rng.choice([0, 1, 1, 1, 1, 2]),
                });
                self.orders.insert(order);
                copies.extend(vec![Bytes::from(event.to_string()); self.rng.usize(1..4)]);
            }
        }
        self.rng.shuffle(&mut copies);
        (copies, expected_totals)
    }

    /// Runs `operation` in one transaction, as a store does.
    fn run_transaction<T>(
        &mut self,
        keys: Vec<Key>,
        operation: impl FnOnce(&mut StateCache, &mut TransactionContext) -> T,
    ) -> T {
        let mut state_cache = StateCache::default();
        let mut transaction = TransactionContext { now_ms: 0, last_seq: self.last_seq };
        for key in state_cache.track_keys(keys) {
            if let Some(entry) = self.stored.get(&key) {
                state_cache.insert_loaded(key, StateEntry::from_bytes(&entry.to_bytes()).unwrap());
            }
        }
        let result = operation(&mut state_cache, &mut transaction);
        self.stored.extend(
            state_cache.list_changes().map(|(key, entry, _)| (key, entry.unwrap().clone())),
        );
        self.last_seq = transaction.last_seq;
        result
    }

    fn ingest_batch(&mut self, batch: Vec<PreparedEvent>) {
        let keys = batch.iter().flat_map(PreparedEvent::list_keys).collect();
        let decisions = self.run_transaction(keys, |state_cache, transaction| {
            evaluate_events(&batch, state_cache, transaction)
        });
        for (prepared_event, decision) in batch.iter().zip(decisions) {
            let (object, version) = prepared_event.event.id.split_once('-').unwrap();
            let body = prepared_event.event.payload.body.clone();
            let event = (body, object.parse().unwrap(), version.parse().unwrap());
            let known = self.events.insert(decision.seq, event).is_some();
            let is_duplicate = known && prepared_event.reroute.is_none();
            assert_eq!(
                decision.outcome == EventOutcome::Duplicate,
                is_duplicate,
                "seed {}",
                self.seed
            );
            for delivery in decision.deliveries {
                self.failure_count += usize::from(delivery.is_placeholder);
                if !delivery.is_placeholder {
                    self.record_delivery(&delivery);
                    self.outstanding.push_back(delivery);
                }
            }
        }
    }

    fn record_delivery(&mut self, delivery: &Delivery) {
        assert!(self.created.iter().all(|old| old.id != delivery.id), "seed {}", self.seed);
        self.created.push(delivery.clone());
    }

    fn reroute_all(&mut self, source: &Arc<SourceWithRoutes>) {
        let mut seqs: Vec<_> = self.events.keys().copied().collect();
        seqs.sort_unstable();
        self.rng.shuffle(&mut seqs);
        for seq in seqs {
            let event_deliveries = self.created.iter().filter(|delivery| delivery.event == seq);
            let delivered = event_deliveries.map(|delivery| delivery.id.clone()).collect();
            let reroute = RerouteContext {
                seq,
                is_in_history: true,
                delivery_ids: delivered,
                route: None,
                placeholders: Vec::new(),
                selection: Selection::ByFilter,
            };
            self.ingest_batch(vec![prepare_event(
                source,
                self.events[&seq].0.clone(),
                Some(reroute),
            )]);
        }
    }

    /// If `discarding` is set, some deltas are discarded instead of delivered.
    fn process_deliveries(&mut self, count: usize, discarding: Option<&Arc<SourceWithRoutes>>) {
        for _ in 0..count {
            let Some(delivery) = self.outstanding.pop_front() else { return };
            let (_, object, version) = self.events[&delivery.event];
            match (&*delivery.route, discarding) {
                ("order", _) => {
                    assert!(
                        self.delivered_orders.insert(delivery.effect.unwrap()),
                        "seed {}",
                        self.seed
                    );
                    continue;
                }
                ("wallet", Some(source)) if self.rng.bool() => {
                    self.discard_delta(source, &delivery)
                }
                ("wallet", _) => {
                    let amount = delivery.amount.unwrap();
                    self.wallets[object] += amount.delta;
                    assert_eq!(self.wallets[object], amount.total, "seed {}", self.seed);
                }
                _ => {}
            }
            if !self.corrections.contains(&delivery.seq) {
                let before = std::mem::replace(&mut self.delivered_versions[object], version);
                assert!(before <= version, "seed {}", self.seed);
            }
        }
    }

    fn discard_delta(&mut self, source: &Arc<SourceWithRoutes>, delivery: &Delivery) {
        let route = source.routes.iter().find(|route| route.name == "wallet").unwrap();
        let object = Key::from_delivery_id(&delivery.id).unwrap();
        let known: Vec<_> =
            self.created.iter().filter(|other| other.effect == delivery.effect).cloned().collect();
        let rollback = self.run_transaction(vec![object], |state_cache, _| {
            plan_rollback(
                delivery,
                "discarded",
                &known,
                state_cache.get_object_mut(object).get_balance_mut(route),
                false,
            )
        });
        for changed in rollback.discarded.iter().chain(&rollback.recalculated) {
            let rows = self.created.iter_mut().chain(&mut self.outstanding);
            for row in rows.filter(|row| row.seq == changed.seq) {
                assert_eq!(row.amount.unwrap().delta, changed.amount.unwrap().delta);
                row.clone_from(changed);
            }
        }
        self.outstanding.retain(|other| other.state != DeliveryState::Discarded);
        if let Some(correction) = rollback.correction {
            let Correction::ToTotal { total, event, .. } = correction else {
                panic!("seed {}: every delta is known", self.seed);
            };
            let prepared_event = prepare_event(source, self.events[&event].0.clone(), None);
            let correction_delivery =
                self.run_transaction(vec![object], |state_cache, transaction| {
                    issue_correction(
                        route,
                        object,
                        total,
                        (event, &prepared_event),
                        state_cache,
                        transaction,
                    )
                    .unwrap()
                });
            self.record_delivery(&correction_delivery);
            self.corrections.insert(correction_delivery.seq);
            self.outstanding.push_back(correction_delivery);
        }
        self.discard_count += 1;
    }
}
