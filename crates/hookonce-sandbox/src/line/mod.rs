//! A mock server for LINE. It sends signed webhooks, and serves the reply and push endpoints.

mod api;
mod control;
pub mod events;
mod json_style;
mod sender;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

pub use api::{ApiFault, LineApiCall};
use clap::Args;
use parking_lot::{Mutex, MutexGuard};
pub use sender::LineSendReport;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::mock_server::{MockHttpServer, create_webhook_client_builder};

pub const DEFAULT_SECRET: &str = "sandbox-secret";
const LINE_TIMEOUT_MS: u64 = 2000;
const DEFAULT_BATCH_MAX: u8 = 5;

#[derive(Clone, Debug, Args, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct LineOptions {
    /// The URL to send webhooks to
    #[arg(long, value_name = "URL")]
    pub webhook_url: Option<String>,
    /// The channel secret to sign with
    #[arg(long, default_value = DEFAULT_SECRET)]
    pub secret: String,
    /// Enable redelivery, with these delays between attempts. LINE does not publish its delays [default:
    /// off, as at LINE]
    #[arg(long, value_delimiter = ',', value_name = "MS,MS,…")]
    pub redelivery_ms: Vec<u64>,
    /// The response timeout; a later response counts as a failure
    #[arg(long, default_value_t = LINE_TIMEOUT_MS, value_name = "MS")]
    pub timeout_ms: u64,
    /// The maximum number of events in one request
    #[arg(long, default_value_t = DEFAULT_BATCH_MAX, value_name = "EVENTS")]
    pub batch_max: u8,
    /// Send this percentage of requests twice concurrently, neither marked as a redelivery
    #[arg(long, default_value_t, value_name = "0-100")]
    pub repeat_percent: u8,
    /// Treat this percentage of successful responses as lost
    #[arg(long, default_value_t, value_name = "0-100")]
    pub lose_percent: u8,
    /// The random seed for batching, JSON formatting, duplicate requests and lost responses
    #[arg(long, default_value_t)]
    pub seed: u64,
}

impl Default for LineOptions {
    fn default() -> Self {
        Self {
            webhook_url: None,
            secret: DEFAULT_SECRET.into(),
            redelivery_ms: Vec::new(),
            timeout_ms: LINE_TIMEOUT_MS,
            batch_max: DEFAULT_BATCH_MAX,
            repeat_percent: 0,
            lose_percent: 0,
            seed: 0,
        }
    }
}

/// A running mock server. It stops on drop.
pub struct LineMock {
    server: MockHttpServer,
    shared: Arc<LineSharedState>,
}

impl LineMock {
    pub async fn start_server(listen: SocketAddr, options: LineOptions) -> anyhow::Result<Self> {
        let random = fastrand::Rng::with_seed(options.seed);
        let channel = LineChannel {
            options,
            random,
            reply_tokens: HashMap::new(),
            inbox: api::LineInbox::default(),
        };
        let clients = [
            create_webhook_client_builder().http1_title_case_headers().build()?,
            create_webhook_client_builder().build()?,
        ];
        let shared = Arc::new(LineSharedState { channel: Mutex::new(channel), clients });
        let routes = api::build_router().merge(control::build_router()).with_state(shared.clone());
        Ok(Self { server: MockHttpServer::start_listening(listen, |_| routes).await?, shared })
    }

    /// The base URL for a bot's API client.
    pub fn url(&self) -> &str {
        &self.server.url
    }

    pub fn update_options(&self, update: impl FnOnce(&mut LineOptions)) {
        update(&mut self.shared.lock_channel().options);
    }

    /// Sends `events`, and returns once each is acknowledged or has no attempts left. An empty list sends
    /// the body of the Verify button. Fills in a missing id, timestamp, mode or reply token.
    pub async fn send_events(&self, events: Vec<Value>) -> anyhow::Result<LineSendReport> {
        sender::send_events(&self.shared, events).await
    }

    /// Returns the accepted reply and push calls, in order.
    pub fn list_messages(&self) -> Vec<LineApiCall> {
        self.shared.lock_channel().inbox.messages.clone()
    }
}

struct LineSharedState {
    channel: Mutex<LineChannel>,
    /// The clients differ in the letter case of their header names.
    clients: [reqwest::Client; 2],
}

struct LineChannel {
    options: LineOptions,
    random: fastrand::Rng,
    /// When each reply token was last sent out; `None` once it is used.
    reply_tokens: HashMap<String, Option<Instant>>,
    inbox: api::LineInbox,
}

impl LineSharedState {
    fn lock_channel(&self) -> MutexGuard<'_, LineChannel> {
        self.channel.lock()
    }
}
