//! A mock server for the `paygate` gateway that simulates the whole protocol from scripts. It moves no
//! money, and its accounts and QR codes are fictitious.
//!
//! `GatewayState` is the state, changed under one lock and without I/O. `api` and `control` are its HTTP
//! handlers, and `sender` runs its timers and posts its webhooks.

mod api;
mod auth;
mod banks;
mod clock;
mod control;
mod deposit;
mod gateway;
mod keys;
mod ledger;
mod outbox;
mod qr;
mod request;
mod response;
mod script;
mod sender;
#[cfg(test)]
mod tests;
mod withdrawal;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use axum::Router;
pub use control::{ControlCommand, GatewayCallKind, GatewayFault};
use gateway::GatewayState;
use hookonce_core::settings::Period;
use parking_lot::{Mutex, MutexGuard};
pub use script::{NAMED_SCRIPTS, OrderScript, ScriptAction, ScriptStep, SlipVerdict};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::mock_server::{MockHttpServer, WallClock, create_system_clock};

pub const DEFAULT_API_KEY: &str = "sk_test_sandbox";
pub const DEFAULT_API_SECRET: &str = "sandbox-secret";
/// The provider's guide specifies the number of retries and their total duration.
pub const DEFAULT_RETRY_DELAYS: &str = "5s,15s,40s,5m,30m,2h,6h,12h,24h,24h,24h";

#[derive(Debug, Clone)]
pub struct PaygateOptions {
    pub listen: SocketAddr,
    pub api_key: String,
    pub api_secret: String,
    /// The URL to send webhooks to. They stay queued while it is `None`.
    pub webhook_url: Option<String>,
    /// The delays between a webhook's attempts.
    pub retry_delays: Vec<Period>,
    /// If set, seeds the injection of duplicate, delayed and reordered webhooks and of lost responses.
    pub seed: Option<u64>,
    /// Gives each order without a script a random lifecycle, derived from `seed` and its
    /// `merchant_reference`.
    pub random_lifecycles: bool,
}

impl Default for PaygateOptions {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            api_key: DEFAULT_API_KEY.into(),
            api_secret: DEFAULT_API_SECRET.into(),
            webhook_url: None,
            retry_delays: DEFAULT_RETRY_DELAYS.split(',').flat_map(str::parse).collect(),
            seed: None,
            random_lifecycles: false,
        }
    }
}

/// A running mock server. It stops on drop.
pub struct PaygateMock {
    server: MockHttpServer,
    shared: Arc<PaygateSharedState>,
    sender: JoinSet<()>,
}

impl PaygateMock {
    pub async fn start_server(options: PaygateOptions) -> anyhow::Result<Self> {
        let listen = options.listen;
        let (mut sandbox, routes) = Self::new_in_process(options, create_system_clock())?;
        let routes = |url: &str| {
            sandbox.shared.lock_gateway().url = url.into();
            routes
        };
        sandbox.server = MockHttpServer::start_listening(listen, routes).await?;
        sandbox.sender.spawn(sender::run_sender(sandbox.shared.clone(), sender::build_client()?));
        Ok(sandbox)
    }

    /// Creates a mock that neither listens nor posts webhooks. The caller invokes the returned `Router`,
    /// and reads webhooks with [`ControlCommand::Events`].
    pub fn new_in_process(
        options: PaygateOptions,
        clock: WallClock,
    ) -> anyhow::Result<(Self, Router)> {
        let gateway = Mutex::new(GatewayState::new(options, clock)?);
        let shared = Arc::new(PaygateSharedState { gateway, changed: Notify::new() });
        let routes = api::build_router().merge(control::build_router()).with_state(shared.clone());
        Ok((Self { server: MockHttpServer::default(), shared, sender: JoinSet::new() }, routes))
    }

    /// The value for a source's `api_url`.
    pub fn url(&self) -> &str {
        &self.server.url
    }

    /// Executes `control`, as `POST /sandbox/control` does.
    pub fn execute_control(&self, control: ControlCommand) -> anyhow::Result<Value> {
        self.shared.update_gateway(|gateway| gateway.execute_control(control))
    }

    /// The `X-PG-Signature` of any body, under the current key, at `unix_seconds`.
    pub fn sign_webhook(&self, event_id: &str, unix_seconds: i64, body: &[u8]) -> String {
        self.shared.lock_gateway().keys.get_current_key().sign_webhook(event_id, unix_seconds, body)
    }
}

struct PaygateSharedState {
    gateway: Mutex<GatewayState>,
    changed: Notify,
}

impl PaygateSharedState {
    fn lock_gateway(&self) -> MutexGuard<'_, GatewayState> {
        self.gateway.lock()
    }

    /// Fires the due timers, runs `update`, and wakes the sender task.
    fn update_gateway<T>(&self, update: impl FnOnce(&mut GatewayState) -> T) -> T {
        let mut gateway = self.lock_gateway();
        gateway.advance_clock(0);
        let result = update(&mut gateway);
        self.changed.notify_one();
        result
    }
}
