//! A provider that duplicates, reorders and rebatches its events, and a forged copy of each request.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use hookonce_core::event::Headers;
use hookonce_core::rules::{EventOutcome, PreparedEvent};
use hookonce_core::settings::SourceWithRoutes;
use hookonce_core::source::{Request, SignedWebhook, VerificationError};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::simulation::{STEP_COUNT, Simulation};

/// Keys are kept for 90 days, and no sender sends a duplicate that late.
const DUPLICATE_WINDOW_MS: i64 = 80 * 86_400_000;

pub struct SimulatedSender {
    source_with_routes: Arc<SourceWithRoutes>,
    pub events: Vec<Value>,
    /// When each event was first given to the store that is now in use.
    first_sent_ms: BTreeMap<usize, i64>,
    /// Each event once, in that order.
    pub send_order: Vec<usize>,
    pub acknowledged: Rc<RefCell<BTreeSet<usize>>>,
}

impl SimulatedSender {
    /// They post to the source `s`.
    pub fn new(events: Vec<Value>, simulation: &Simulation) -> SimulatedSender {
        let (first_sent_ms, order, acknowledged) = Default::default();
        SimulatedSender {
            source_with_routes: simulation.settings.sources["s"].clone(),
            events,
            first_sent_ms,
            send_order: order,
            acknowledged,
        }
    }

    /// Sends a few events, mostly from indexes proportional to `step`.
    pub fn send_random_batch(&mut self, simulation: &mut Simulation, step: usize) {
        let current_index = self.events.len() * step / STEP_COUNT;
        let rng = &mut simulation.rng;
        let count = rng.usize(1..5);
        let last = self.events.len() - 1;
        let mut pick = || {
            if rng.u8(..8) == 0 {
                rng.usize(..=current_index)
            } else {
                current_index + rng.usize(..10)
            }
        };
        let batch = (0..count).map(|_| pick().min(last)).collect();
        self.send_batch(batch, simulation);
    }

    /// Sends every event that is not yet acknowledged.
    pub fn send_unacknowledged(&mut self, simulation: &mut Simulation) {
        let is_unacknowledged = |event: &usize| !self.acknowledged.borrow().contains(event);
        self.send_batch((0..self.events.len()).filter(is_unacknowledged).collect(), simulation);
    }

    /// The request runs in the node's next step, and its response is read in the step after.
    fn send_batch(&mut self, mut batch: Vec<usize>, simulation: &mut Simulation) {
        let node = &mut simulation.node;
        let now_ms = simulation.time.now_ms();
        batch.retain(|event| {
            self.first_sent_ms.get(event).is_none_or(|first| now_ms - first < DUPLICATE_WINDOW_MS)
        });
        let body = Value::from_iter(batch.iter().map(|event| self.events[*event].clone()));
        let forged = self.build_verified_events(&body, now_ms, true).map(drop);
        assert!(forged.is_err(), "promise 2: a changed body got in, {body}");
        let prepared_events = self.build_verified_events(&body, now_ms, false).unwrap();
        let expected_duplicates: Vec<_> =
            batch.iter().map(|event| !self.record_send(*event, now_ms)).collect();
        let store = node.store.clone();
        let acknowledged = self.acknowledged.clone();
        let request = async move {
            let admitted = store.ingest_events(prepared_events, Box::new(())).await.unwrap();
            let actual_duplicates: Vec<_> =
                admitted.iter().map(|event| event.outcome == EventOutcome::Duplicate).collect();
            assert_eq!(
                actual_duplicates, expected_duplicates,
                "promises 1 and 3: which of {body} are repeats"
            );
            acknowledged.borrow_mut().extend(batch);
        };
        node.tasks.push(request.boxed_local());
    }

    /// Returns whether this is the first send of `event`.
    fn record_send(&mut self, event: usize, now_ms: i64) -> bool {
        let is_new = !self.first_sent_ms.contains_key(&event);
        self.first_sent_ms.entry(event).or_insert(now_ms);
        self.send_order.extend(is_new.then_some(event));
        is_new
    }

    /// Resends, in their original order, the events that a backup of `backup_event_count` events lacks.
    pub fn resend_after(&mut self, backup_event_count: usize, simulation: &mut Simulation) {
        let missing = self.send_order.split_off(backup_event_count);
        self.first_sent_ms.retain(|event, _| !missing.contains(event));
        self.send_batch(missing, simulation);
    }

    fn build_verified_events(
        &self,
        body: &Value,
        now_ms: i64,
        is_forged: bool,
    ) -> Result<Vec<PreparedEvent>, VerificationError> {
        let source = &self.source_with_routes.source;
        let now = Timestamp::from_millisecond(now_ms).unwrap();
        let signed = source.sign_request(
            json!({"events": body}).to_string().into(),
            &Headers::default(),
            "",
            now,
        );
        let SignedWebhook { headers, body, .. } = signed.unwrap();
        let body = if is_forged { [&body[..], b" "].concat().into() } else { body };
        let request =
            Request { method: &http::Method::POST, query: "", headers: &headers, body: &body };
        let events = source.receive_request(&request, &Default::default(), now)?.events.into_iter();
        Ok(events
            .map(|event| PreparedEvent::new(self.source_with_routes.clone(), event, now_ms, None))
            .collect())
    }
}
