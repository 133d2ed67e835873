use std::sync::Arc;

use anyhow::Context;
use fastrand::Rng;
use hookonce_core::settings::Period;
use reqwest::Url;
use serde_json::{Value, json};

use super::clock::{DueQueue, Millis, SECOND};

const IN_FLIGHT_MAX: usize = 32;

/// All webhook events, and their pending delivery attempts.
pub struct WebhookOutbox {
    url: Option<Url>,
    retry_delays: Vec<Period>,
    /// No webhook is sent while this is true.
    pub is_paused: bool,
    events: Vec<Arc<OutboxEvent>>,
    attempts: DueQueue<(Arc<OutboxEvent>, usize)>,
    in_flight: usize,
    acknowledged_count: u64,
    failed_attempts: u64,
    abandoned_count: u64,
}

pub struct OutboxEvent {
    pub id: String,
    pub body: String,
}

pub struct WebhookAttempt {
    pub url: Url,
    pub event: Arc<OutboxEvent>,
    due: Millis,
    retry_count: usize,
}

impl WebhookOutbox {
    pub fn new(retry_waits: Vec<Period>) -> Self {
        Self {
            url: None,
            retry_delays: retry_waits,
            is_paused: false,
            events: Vec::new(),
            attempts: DueQueue::new(),
            in_flight: 0,
            acknowledged_count: 0,
            failed_attempts: 0,
            abandoned_count: 0,
        }
    }

    pub fn set_url(&mut self, url: &str) -> anyhow::Result<()> {
        self.url = Some(url.parse().ok().filter(is_http).ok_or_else(|| {
            anyhow::anyhow!("`{url}` is no address like http://127.0.0.1:8080/in/pay")
        })?);
        Ok(())
    }

    /// With `fault_rng`, the event is sent up to three times, each after a random delay.
    pub fn enqueue_event(&mut self, id: String, body: String, now: Millis, fault_rng: Option<Rng>) {
        let event = Arc::new(OutboxEvent { id, body });
        let delays = fault_rng.map_or(vec![0], |mut rng| {
            let copies = [1, 1, 1, 1, 1, 2, 2, 3][rng.usize(..8)];
            (0..copies).map(|_| if rng.bool() { 0 } else { rng.i64(0..2 * SECOND) }).collect()
        });
        for delay in delays {
            self.attempts.schedule_item(now + delay, (event.clone(), 0));
        }
        self.events.push(event);
    }

    pub fn resend_event(&mut self, id: &str, now: Millis) -> anyhow::Result<()> {
        let event = self.events.iter().find(|event| event.id == id);
        let event = event.with_context(|| format!("no event has the id `{id}`"))?;
        self.attempts.schedule_item(now, (event.clone(), 0));
        Ok(())
    }

    fn get_url_if_ready(&self) -> Option<&Url> {
        self.url.as_ref().filter(|_| !self.is_paused && self.in_flight < IN_FLIGHT_MAX)
    }

    pub fn get_next_due_time(&self) -> Option<Millis> {
        self.get_url_if_ready().and(self.attempts.get_next_due_time())
    }

    pub fn pop_due_attempt(&mut self, now: Millis) -> Option<WebhookAttempt> {
        let url = self.get_url_if_ready()?.clone();
        let (due, (event, retries)) = self.attempts.pop_due_item(now)?;
        self.in_flight += 1;
        Some(WebhookAttempt { url, event, due, retry_count: retries })
    }

    pub fn finish_attempt(&mut self, attempt: WebhookAttempt, acknowledged: bool) {
        self.in_flight -= 1;
        if acknowledged {
            self.acknowledged_count += 1;
            return;
        }
        self.failed_attempts += 1;
        match self.retry_delays.get(attempt.retry_count) {
            // The delay is relative to `attempt.due`, so one clock jump triggers every retry that it spans.
            Some(delay) => self.attempts.schedule_item(
                attempt.due + delay.as_millis(),
                (attempt.event, attempt.retry_count + 1),
            ),
            None => self.abandoned_count += 1,
        }
    }

    pub fn list_bodies(&self) -> impl Iterator<Item = &str> {
        self.events.iter().map(|event| event.body.as_str())
    }

    pub fn get_counters(&self) -> Value {
        json!({
            "events": self.events.len(),
            "owed": self.attempts.count_items() + self.in_flight,
            "acknowledged": self.acknowledged_count,
            "failed_attempts": self.failed_attempts,
            "given_up": self.abandoned_count,
        })
    }
}

fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}
