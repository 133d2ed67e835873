//! A mock server for Meta's Conversions API.
//!
//! Meta's documentation is inconsistent on whether a duplicate server event is dropped and on what a failed
//! batch stores, so both behaviours are options. The validation shares no code with Hookonce's, so that it
//! cannot share its bugs.

mod api;
mod dataset;
#[cfg(test)]
mod tests;
mod validation;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use clap::{Args, ValueEnum};
use dataset::Dataset;
pub use dataset::{MetaCounters, MetaStoredEvent};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::mock_server::{MockHttpServer, WallClock, create_system_clock};

#[derive(Clone, Debug, Default, Args, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct MetaOptions {
    /// The only access token to accept [default: any]
    #[arg(long)]
    pub token: Option<String>,
    /// The only dataset id to accept [default: any]
    #[arg(long)]
    pub dataset_id: Option<String>,
    /// How to count an event whose name and id were received before
    #[arg(long, value_enum, default_value_t)]
    pub dedupe: MetaDedupeMode,
    /// What to store from a request that contains an invalid event
    #[arg(long, value_enum, default_value_t)]
    pub bad_batch: InvalidBatchMode,
    /// Expire the token after this many events
    #[arg(long, value_name = "EVENTS")]
    pub token_expires_after: Option<usize>,
    /// Throttle this percentage of requests
    #[arg(long, default_value_t, value_name = "0-100")]
    pub throttle_percent: u8,
    /// Store the events of this percentage of requests, then drop the response
    #[arg(long, default_value_t, value_name = "0-100")]
    pub lose_percent: u8,
    /// The random seed that selects requests for --throttle-percent and --lose-percent
    #[arg(long, default_value_t)]
    pub seed: u64,
    /// Run the clock this far ahead
    #[arg(long, default_value_t, value_name = "SECONDS")]
    pub clock_ahead: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum MetaDedupeMode {
    #[default]
    CountEveryCopy,
    /// Drop duplicates for 48 hours
    KeepFirst,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum InvalidBatchMode {
    /// Store the valid events that have an `event_id`, although the response is 400
    #[default]
    KeepValid,
    KeepNothing,
}

/// A fault to inject into one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MetaFault {
    /// Code 17 under HTTP 400.
    Throttle,
    /// Code 4 under HTTP 429.
    TooManyRequests,
    /// Code 80004, with a wait of one minute named in `X-Business-Use-Case-Usage`.
    ThrottleForAMinute,
    /// A proxy's HTML page under 502. Nothing is stored.
    BadGateway,
    /// Rejects the request's last event, and every later copy of it, for a reason that a sender cannot
    /// validate.
    RefuseLast,
    StoreThenHang,
    StoreThenReset,
    /// Code 2 under HTTP 500, not marked transient.
    StoreThenFail,
}

/// A running mock server. It stops on drop.
pub struct MetaMock {
    server: MockHttpServer,
    shared: SharedDataset,
}

impl MetaMock {
    pub async fn start_server(listen: SocketAddr, options: MetaOptions) -> anyhow::Result<Self> {
        let (meta, routes) = Self::new_in_process(options, create_system_clock());
        Ok(Self { server: MockHttpServer::start_listening(listen, |_| routes).await?, ..meta })
    }

    /// Creates a mock without a listener. The caller invokes the returned `Router` directly.
    pub fn new_in_process(options: MetaOptions, clock: WallClock) -> (Self, Router) {
        let shared = SharedDataset(Arc::new(Mutex::new(Dataset::new(options, clock))));
        (
            Self { server: MockHttpServer::default(), shared: shared.clone() },
            api::build_router(shared),
        )
    }

    /// The value for a destination's `api_url`.
    pub fn url(&self) -> &str {
        &self.server.url
    }

    pub fn update_options(&self, update: impl FnOnce(&mut MetaOptions)) {
        update(&mut self.shared.lock_dataset().options);
    }

    /// Queues `faults` for the next requests, one per request.
    pub fn inject_faults(&self, faults: impl IntoIterator<Item = MetaFault>) {
        self.shared.lock_dataset().faults.extend(faults);
    }

    /// Drops the faults that are still queued.
    pub fn clear_faults(&self) {
        self.shared.lock_dataset().faults.clear();
    }

    pub fn get_counters(&self) -> MetaCounters {
        self.shared.lock_dataset().get_counters()
    }

    /// Every copy that was stored, in order of arrival.
    pub fn list_received_events(&self) -> Vec<MetaStoredEvent> {
        self.shared.lock_dataset().received.clone()
    }
}

#[derive(Clone)]
struct SharedDataset(Arc<Mutex<Dataset>>);

impl SharedDataset {
    fn lock_dataset(&self) -> MutexGuard<'_, Dataset> {
        self.0.lock()
    }
}
