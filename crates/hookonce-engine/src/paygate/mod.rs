//! The payment gateway client: outbound calls for the application, order confirmation and order polling.

mod api;
mod confirm;
mod lookup;
mod outbound;
mod poll;
mod response;
mod signing_checks;

use std::sync::Arc;

pub use api::PaygateApi;
use bytes::Bytes;
use hookonce_store::Store;
use http::{HeaderMap, Response};
pub use outbound::OutboundCall;
pub use response::OutboundError;

use crate::metrics::Metrics;
use crate::{Engine, WorkerGroup};

/// The limit on concurrent order lookups for one source.
const CONCURRENT_LOOKUPS_MAX: usize = 16;

/// One source's client for its payment gateway.
#[derive(Clone)]
pub struct PaygateClient {
    pub api: PaygateApi,
    pub store: Store,
    pub metrics: Metrics,
}

impl Engine {
    /// Run it in its own task, so that the outcome is recorded even if the caller disconnects.
    pub async fn execute_outbound_call(
        self: Arc<Self>,
        call: OutboundCall,
    ) -> Result<Response<Bytes>, OutboundError> {
        let client = self.build_paygate_client(&call.source).ok_or(OutboundError::UnknownSource)?;
        client.execute_call(call, &self.stopping).await
    }

    /// The response to a request for `source` that was rejected before [`Self::execute_outbound_call`].
    pub async fn check_outbound_rejection(
        &self,
        source: &str,
        headers: &HeaderMap,
        rejection: OutboundError,
    ) -> OutboundError {
        match self.build_paygate_client(source) {
            Some(client) => client.check_rejection(headers, rejection).await,
            None => rejection,
        }
    }

    fn build_paygate_client(&self, source: &str) -> Option<PaygateClient> {
        let api = PaygateApi::new(self.client.clone(), self.settings().sources.get(source)?)?;
        Some(PaygateClient { api, store: self.store.clone(), metrics: self.metrics.clone() })
    }

    pub(crate) fn spawn_paygate_workers(&self, workers: &WorkerGroup) {
        for client in
            self.settings().sources.keys().filter_map(|source| self.build_paygate_client(source))
        {
            workers.spawn_cancellable(client.clone().confirm_orders());
            workers.spawn_cancellable(client.poll_orders());
        }
    }
}
