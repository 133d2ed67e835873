//! An application that sends duplicate calls: concurrently, after a crash, and days later.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use hookonce_engine::paygate::{OutboundCall, OutboundError, PaygateClient};
use http::{HeaderMap, Method, Response};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::network::SimulatedNetwork;

pub const ORDER_COUNT: usize = 24;

pub struct SimulatedCallers {
    pub planned_orders: Vec<PlannedOrder>,
    /// Each in-flight call holds a clone of this `Rc`.
    pub results: Rc<RefCell<Vec<ObservedCall>>>,
    pub call_count: usize,
}

/// One order that the application intends to create.
pub struct PlannedOrder {
    pub reference: String,
    pub has_own_key: bool,
    is_withdrawal: bool,
    amount_minor: i64,
}

pub struct ObservedCall {
    pub order_index: usize,
    /// The number of requests sent to the gateway when the call began.
    pub request_count_at_start: usize,
    /// The number of requests sent when the call got its response.
    pub request_count_at_response: usize,
    pub outcome: ObservedOutcome,
}

#[derive(Debug)]
pub enum ObservedOutcome {
    /// `is_read` if the order was looked up, because the key was too old to send.
    Done {
        order: String,
        is_read: bool,
    },
    Rejected {
        key: String,
    },
    Unknown {
        code: String,
    },
}

impl SimulatedCallers {
    pub fn new(rng: &mut Rng) -> SimulatedCallers {
        let plan_order = |_| PlannedOrder {
            // The sandbox derives the order's lifecycle from the reference.
            reference: format!("order-{}", rng.u64(..)),
            has_own_key: rng.u8(..3) == 0,
            is_withdrawal: rng.bool(),
            // A deposit with satang is rejected.
            amount_minor: if rng.u8(..8) == 0 { 50_050 } else { 50_000 },
        };
        SimulatedCallers {
            planned_orders: (0..ORDER_COUNT).map(plan_order).collect(),
            results: Rc::default(),
            call_count: 0,
        }
    }

    /// Usually returns an index near `progress`, the completed fraction of the run.
    pub fn choose_order_index(&self, progress: f32, rng: &mut Rng) -> usize {
        let current_index = (ORDER_COUNT as f32 * progress) as usize;
        let oldest = if rng.u8(..4) == 0 { 0 } else { current_index.saturating_sub(2) };
        rng.usize(oldest..=current_index)
    }

    pub fn has_calls_in_flight(&self) -> bool {
        Rc::strong_count(&self.results) > 1
    }

    pub fn start_call(
        &mut self,
        order_index: usize,
        client: PaygateClient,
        network: &Arc<SimulatedNetwork>,
        rng: &mut Rng,
    ) -> LocalBoxFuture<'static, ()> {
        self.call_count += 1;
        let call = self.planned_orders[order_index].build_call(rng);
        let results = self.results.clone();
        let request_count_at_start = network.lock_request_log().len();
        let network = network.clone();
        async move {
            let response = client.execute_call(call, &CancellationToken::new()).await;
            let outcome = ObservedOutcome::from_response(
                &response.unwrap_or_else(OutboundError::into_response),
            );
            let request_count_at_response = network.lock_request_log().len();
            results.borrow_mut().push(ObservedCall {
                order_index,
                request_count_at_start,
                request_count_at_response,
                outcome,
            });
        }
        .boxed_local()
    }
}

impl PlannedOrder {
    fn build_call(&self, rng: &mut Rng) -> OutboundCall {
        let account =
            json!({"bank_code": "004", "account_number": "5550001234", "account_name_th": "ทดสอบ"});
        // A user who gets no response tries a smaller withdrawal, which must not be paid as well.
        let reduction = if self.is_withdrawal && rng.u8(..5) == 0 { 10_000 } else { 0 };
        let body = json!({
            "amount_minor": self.amount_minor - reduction, "currency": "THB", "end_user_ref": "user",
            "merchant_reference": self.reference, "sender": account, "recipient": account,
            "client": {"ip": format!("192.0.2.{}", rng.u8(..))},
        });
        let mut headers = HeaderMap::new();
        if self.has_own_key {
            headers.insert("idempotency-key", self.reference.parse().unwrap());
        }
        OutboundCall {
            source: "pay".into(),
            method: Method::POST,
            path: format!(
                "/v1/pay/{}",
                if self.is_withdrawal { "withdrawals" } else { "deposits" }
            ),
            query: None,
            headers,
            body: body.to_string().into(),
        }
    }
}

impl ObservedOutcome {
    fn from_response(response: &Response<Bytes>) -> ObservedOutcome {
        let body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let header = |name| response.headers().get(name).map(|value| value.to_str().unwrap());
        match (header("hookonce-outcome").unwrap(), header("idempotency-key")) {
            ("done", key) => {
                ObservedOutcome::Done { order: text(&body["id"]), is_read: key.is_none() }
            }
            ("refused", key) => ObservedOutcome::Rejected { key: key.unwrap_or_default().into() },
            _ => ObservedOutcome::Unknown { code: text(&body["error"]["code"]) },
        }
    }
}
