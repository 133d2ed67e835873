//! A simulated network to an in-process sandbox. It adds latency, and loses requests and responses.
//!
//! Each request is an independent future, so it can arrive after its sender has timed out or crashed.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::Router;
use bytes::Bytes;
use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hookonce_engine::http_client::{HttpClient, HttpResult, TransportError};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::task::unconstrained;

use crate::node::VirtualClock;

pub struct SimulatedNetwork {
    routes: Router,
    time: Arc<VirtualClock>,
    faults: Mutex<NetworkFaults>,
    request_log: Arc<Mutex<Vec<RecordedRequest>>>,
    in_flight: Mutex<Vec<BoxFuture<'static, ()>>>,
}

#[derive(Default)]
pub struct NetworkFaults {
    rng: Rng,
    failure_percent: u8,
    /// No connection can be made.
    pub is_down: bool,
    /// The server rejects our token or key.
    pub is_auth_failing: bool,
}

/// A request that was sent.
pub struct RecordedRequest {
    pub sent_ms: i64,
    pub request: Request<Bytes>,
    /// The server's response, whether or not the client received it.
    pub response: Option<Response<Bytes>>,
    pub is_response_lost: bool,
}

/// The latency and loss of one direction of a request.
#[derive(Clone, Copy)]
struct Transit {
    latency: Duration,
    /// `Some` if the message is lost, with whether a proxy responds instead.
    loss: Option<bool>,
}

impl SimulatedNetwork {
    pub fn with_routes(
        routes: Router,
        time: &Arc<VirtualClock>,
        rng: &mut Rng,
    ) -> Arc<SimulatedNetwork> {
        let failure_percent = rng.choice([5, 15, 40]).unwrap();
        let faults =
            NetworkFaults { rng: rng.fork(), failure_percent, ..NetworkFaults::default() }.into();
        let (request_log, in_flight) = Default::default();
        Arc::new(SimulatedNetwork { routes, time: time.clone(), faults, request_log, in_flight })
    }

    pub fn get_network_faults(&self) -> MutexGuard<'_, NetworkFaults> {
        self.faults.lock().unwrap()
    }

    /// Oldest first.
    pub fn lock_request_log(&self) -> MutexGuard<'_, Vec<RecordedRequest>> {
        self.request_log.lock().unwrap()
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.lock().unwrap().is_empty()
    }

    pub fn poll_requests(&self) {
        let mut in_flight = self.in_flight.lock().unwrap();
        in_flight.retain_mut(|request| unconstrained(request).now_or_never().is_none());
    }
}

impl NetworkFaults {
    pub fn randomize_faults(&mut self) {
        (self.is_down, self.is_auth_failing) = (self.rng.u8(..7) == 0, self.rng.u8(..5) == 0);
    }

    pub fn clear_faults(&mut self) {
        *self = NetworkFaults { rng: self.rng.fork(), ..NetworkFaults::default() };
    }

    fn sample_transit(&mut self) -> Transit {
        let NetworkFaults { rng, failure_percent, .. } = self;
        let latency_ms = rng.choice([0, 0, 0, 0, 0, 0, 30, 30, 800, 20_000]).unwrap();
        let latency = Duration::from_millis(if *failure_percent > 0 { latency_ms } else { 0 });
        Transit { latency, loss: (rng.u8(..100) < *failure_percent).then(|| rng.u8(..4) == 0) }
    }
}

impl Transit {
    async fn simulate_transit(self) -> Option<HttpResult> {
        tokio::time::sleep(self.latency).await;
        let page = Response::builder().status(StatusCode::BAD_GATEWAY).body("<h1>502</h1>".into());
        Some(if self.loss? {
            Ok(page.unwrap())
        } else {
            Err(TransportError::with_unknown_outcome("it was reset"))
        })
    }
}

impl HttpClient for SimulatedNetwork {
    fn send_request(&self, mut request: Request<Bytes>) -> BoxFuture<'_, HttpResult> {
        let mut faults = self.get_network_faults();
        if faults.is_down {
            let error = TransportError { detail: "no connection".into(), may_have_arrived: false };
            return std::future::ready(Err(error)).boxed();
        }
        if faults.is_auth_failing {
            request.headers_mut().insert("authorization", HeaderValue::from_static("Bearer old"));
        }
        let request_transit = faults.sample_transit();
        let response_transit = faults.sample_transit();
        let index = self.lock_request_log().len();
        let sent_ms = self.time.now_ms();
        self.lock_request_log().push(RecordedRequest {
            sent_ms,
            request: request.clone(),
            response: None,
            is_response_lost: false,
        });
        let routes = self.routes.clone();
        let request_log = self.request_log.clone();
        let (sender, receiver) = oneshot::channel();
        let round_trip = async move {
            if let Some(failure) = request_transit.simulate_transit().await {
                return drop(sender.send(failure));
            }
            let response = call_router(routes, request).await;
            request_log.lock().unwrap()[index].response = response.as_ref().ok().cloned();
            let failure = response_transit.simulate_transit().await;
            let is_lost = failure.is_some() || response.is_err();
            let is_too_late = sender.send(failure.unwrap_or(response)).is_err();
            request_log.lock().unwrap()[index].is_response_lost = is_lost || is_too_late;
        };
        self.in_flight.lock().unwrap().push(round_trip.boxed());
        receiver.map(Result::unwrap).boxed()
    }
}

/// The response echoes the request's idempotency key, so that a caller can tell which was used.
async fn call_router(routes: Router, request: Request<Bytes>) -> HttpResult {
    let key = request.headers().get("idempotency-key").cloned();
    let Ok(response) = TowerToHyperService::new(routes).call(request.map(Full::new)).await;
    let (mut head, body) = response.into_parts();
    head.headers.extend(key.map(|key| (http::HeaderName::from_static("idempotency-key"), key)));
    let body = body
        .collect()
        .await
        .map_err(|_| TransportError::with_unknown_outcome("the reply was cut"))?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

impl RecordedRequest {
    /// The `error.code` of the response, which has the same location for Meta and the gateway.
    pub fn get_error_code(&self) -> Value {
        let body = self.response.as_ref().map_or(&[][..], |response| response.body());
        serde_json::from_slice::<Value>(body).unwrap_or_default()["error"]["code"].clone()
    }
}
