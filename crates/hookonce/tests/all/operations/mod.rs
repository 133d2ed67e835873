//! Replay, limits, alerts, retention and backup.

mod alerts;
mod backup;
mod bulk_actions;
mod commands;
mod erasure;
mod quarantine;
mod rate_limit;
mod replay;
mod retention;
mod settings_changes;
mod tls;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::SeqCst;

pub use commands::run_on_terminal;
use reqwest::StatusCode;
use serde_json::Value;

use crate::support::*;

/// A mock application whose response status a test can change.
pub struct MockApp {
    pub receiver: MockReceiver,
    status: Arc<AtomicU16>,
}

impl MockApp {
    pub async fn start_with_status(status: u16) -> MockApp {
        let status = Arc::new(AtomicU16::new(status));
        let shared = status.clone();
        let respond =
            move |_, _| std::future::ready(StatusCode::from_u16(shared.load(SeqCst)).unwrap());
        MockApp { receiver: MockReceiver::with_handler(respond).await, status }
    }

    pub fn set_status(&self, status: u16) {
        self.status.store(status, SeqCst);
    }
}

/// Sends the event `e<n>` for each of `numbers` to the source `line`, at most 2,000 per request, since a
/// slow machine might not store more before the gateway responds with 503.
pub async fn send_texts(gateway: &Gateway, numbers: Range<usize>) {
    let events: Vec<_> =
        numbers.map(|number| build_line_text_event(&format!("e{number}"), "สวัสดี")).collect();
    for chunk in events.chunks(2000) {
        gateway.create_sender("line").send_expecting_ack(build_line_batch(chunk)).await;
    }
}

/// Runs `line`, split at spaces, without quoting.
pub async fn run_command_line(gateway: &Gateway, line: &str) -> CommandOutput {
    gateway.run_command(&line.split(' ').collect::<Vec<_>>()).await
}

/// Runs `line` with `--json`, asserts success, and parses stdout.
pub async fn run_json_command(gateway: &Gateway, line: &str) -> Value {
    serde_json::from_str(
        &run_command_line(gateway, &format!("{line} --json")).await.expect_success(),
    )
    .unwrap()
}

pub async fn get_delivery_count(gateway: &Gateway, state: &str) -> i64 {
    gateway.get_metric("deliveries", &format!(r#"state="{state}""#)).await
}

/// The value of `field` in each of `items`, as text.
pub fn collect_field(items: &[Value], field: &str) -> Vec<String> {
    let to_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    items.iter().map(|item| to_text(&item[field])).collect()
}
