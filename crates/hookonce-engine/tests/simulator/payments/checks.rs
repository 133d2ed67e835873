//! Invariants of the requests that the gateway received, the callers' responses and the balances.

use std::collections::BTreeMap;
use std::sync::Mutex;

use hookonce_core::rules::EventOutcome::Quarantined;
use hookonce_sandbox::paygate::ControlCommand;
use hookonce_store::CallState;
use serde_json::Value;

use super::PaymentsScenario;
use super::callers::ObservedOutcome;
use crate::CaseCounts;
use crate::destinations::DestinationState;
use crate::network::RecordedRequest;
use crate::simulation::WEEK_MS;

/// The request that created an order.
struct OrderCreation {
    request_index: usize,
    key: String,
    order: String,
}

impl PaymentsScenario {
    pub(super) async fn check_final_state(&self, app: &Mutex<DestinationState>) -> CaseCounts {
        self.check_keys();
        let created = self.check_orders();
        self.check_responses(&created);
        let done = self.list_calls(CallState::Done).await;
        let store = &self.simulation.node.store;
        let mut recorded: Vec<_> = done.iter().map(|call| call.order.as_ref().unwrap()).collect();
        let mut orders: Vec<_> = created.values().map(|created| &created.order).collect();
        [&mut recorded, &mut orders].into_iter().for_each(|list| list.sort());
        assert_eq!(recorded, orders, "promise 6: each order has the call that made it");
        let unconfirmed = store.list_unconfirmed_orders(0, 1).await.unwrap();
        let polled = store.get_next_poll_ms("pay".into()).await.unwrap();
        assert_eq!((unconfirmed, polled), (Vec::new(), None), "work did not finish");
        let events = store.list_events(Default::default(), None, 10_000).await.unwrap().items;
        for event in &events {
            let is_foreign = event.id.contains("foreign");
            assert_eq!(event.outcome == Quarantined, is_foreign, "promise 2: {event:?}");
        }
        self.check_balances(&app.lock().unwrap());

        let requests = self.network.lock_request_log();
        let results = self.callers.results.borrow();
        let count_outcomes = |predicate: &dyn Fn(&ObservedOutcome) -> bool| {
            results.iter().filter(|call| predicate(&call.outcome)).count()
        };
        let count_unknown = |expected_code| {
            count_outcomes(
                &|outcome| matches!(outcome, ObservedOutcome::Unknown { code } if code == expected_code),
            )
        };
        let count_errors = |code| {
            requests.iter().filter(|sent_request| sent_request.get_error_code() == code).count()
        };
        let count_events =
            |substring| events.iter().filter(|event| event.id.contains(substring)).count();
        vec![
            ("calls", self.callers.call_count),
            ("calls cut off by a crash", self.callers.call_count - results.len()),
            (
                "calls refused",
                count_outcomes(&|outcome| matches!(outcome, ObservedOutcome::Rejected { .. })),
            ),
            ("calls left unknown", count_unknown("outcome_unknown")),
            (
                "calls too old, with an order",
                count_outcomes(&|outcome| {
                    matches!(outcome, ObservedOutcome::Done { is_read: true, .. })
                }),
            ),
            ("calls too old, without one", count_unknown("idempotency_key_expired")),
            ("calls behind an unresolved one", count_unknown("reference_unresolved")),
            ("calls for a second payout", count_unknown("reference_used")),
            ("calls closed by an operator", self.closed_calls.len()),
            ("crashes", self.simulation.crash_count),
            ("orders", created.len()),
            (
                "orders whose first reply was lost",
                created
                    .values()
                    .filter(|creation| requests[creation.request_index].is_response_lost)
                    .count(),
            ),
            ("requests", requests.len()),
            ("requests with a bad key", count_errors("invalid_api_key")),
            ("states found by polling", count_events("poll:")),
            ("foreign webhooks quarantined", count_events("foreign")),
        ]
    }

    /// A key's one-week lifetime starts with the first request that may have passed the gateway's
    /// authentication and rate limit.
    fn check_keys(&self) {
        let requests = self.network.lock_request_log();
        let mut first_ms = BTreeMap::new();
        for (index, sent_request) in requests.iter().enumerate() {
            for (key, _) in
                self.closed_calls.iter().filter(|(_, request_count)| *request_count == index)
            {
                first_ms.remove(key.as_str());
            }
            let Some(key) = get_idempotency_key(sent_request) else { continue };
            let age_ms = first_ms.get(key).map_or(0, |first_ms| sent_request.sent_ms - first_ms);
            assert!(age_ms < WEEK_MS, "a key that the gateway may have forgotten was sent: {key}");
            if sent_request
                .response
                .as_ref()
                .is_none_or(|response| ![401, 429].contains(&response.status().as_u16()))
            {
                first_ms.entry(key).or_insert(sent_request.sent_ms);
            }
        }
    }

    /// Returns each reference's one order.
    fn check_orders(&self) -> BTreeMap<String, OrderCreation> {
        let mut created = BTreeMap::new();
        for (index, sent_request) in self.network.lock_request_log().iter().enumerate() {
            let Some((key, response)) =
                get_idempotency_key(sent_request).zip(sent_request.response.as_ref())
            else {
                continue;
            };
            if response.status().is_success()
                && !response.headers().contains_key("idempotent-replay")
            {
                let order: Value = serde_json::from_slice(response.body()).unwrap();
                let text = |name: &str| order[name].as_str().unwrap().to_owned();
                let creation =
                    OrderCreation { request_index: index, key: key.into(), order: text("id") };
                let first = created.insert(text("merchant_reference"), creation);
                assert!(first.is_none(), "one call made two orders: {order}");
            }
        }
        assert_eq!(
            created.len(),
            self.fetch_list(ControlCommand::Orders).len(),
            "the gateway's own count"
        );
        created
    }

    fn check_responses(&self, created: &BTreeMap<String, OrderCreation>) {
        for call in self.callers.results.borrow().iter() {
            let planned_order = &self.callers.planned_orders[call.order_index];
            let reference = &planned_order.reference;
            let created = created.get(&planned_order.reference);
            match &call.outcome {
                ObservedOutcome::Done { order, .. } => {
                    assert_eq!(
                        Some(order),
                        created.map(|creation| &creation.order),
                        "the order of {reference}"
                    );
                }
                // Without a key of its own, a later call may make the order after all.
                ObservedOutcome::Rejected { key } => {
                    let is_later = |created: &OrderCreation| {
                        !planned_order.has_own_key
                            && created.key != *key
                            && created.request_index >= call.request_count_at_start
                    };
                    assert!(
                        created.is_none_or(is_later),
                        "{reference} was refused, but it has an order"
                    );
                    let rejected_key = if planned_order.has_own_key { reference } else { key };
                    let later_requests =
                        &self.network.lock_request_log()[call.request_count_at_response..];
                    assert!(
                        later_requests
                            .iter()
                            .all(|sent_request| get_idempotency_key(sent_request)
                                != Some(rejected_key)),
                        "key {rejected_key} was sent again after a caller was refused"
                    );
                }
                ObservedOutcome::Unknown { .. } => {}
            }
        }
    }

    /// The deltas of each order sum to its amount at the gateway, and no other order has a delta.
    fn check_balances(&self, app: &DestinationState) {
        let mut sums = BTreeMap::<_, i64>::new();
        let mut expected_balances = BTreeMap::new();
        for work in app.received.values() {
            let order = work.event.record.object.clone().unwrap();
            *sums.entry(order).or_default() += work.delivery.amount.unwrap().delta;
        }
        for order in self.fetch_list(ControlCommand::Orders) {
            let received = order["amount_received_minor"].as_i64();
            let balance = order["filled_minor"]
                .as_i64()
                .or(received.filter(|_| order["status"] == "settled"));
            let id = order["id"].as_str().unwrap().to_owned();
            sums.entry(id.clone()).or_default();
            expected_balances.insert(id, balance.unwrap_or(0));
        }
        assert_eq!(sums, expected_balances, "promise 5: the money");
    }
}

fn get_idempotency_key(sent_request: &RecordedRequest) -> Option<&str> {
    sent_request.request.headers().get("idempotency-key")?.to_str().ok()
}
