//! The transports that send deliveries to destinations.

pub mod http;
pub mod meta;
pub mod sql;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hookonce_core::delivery::{Attempt, AttemptOutcome};
use hookonce_core::rules::receipts::LinkReport;
use hookonce_core::settings::{Destination, DestinationConfig, Settings};
use hookonce_store::ClaimedDelivery;

use crate::Engine;

pub trait Transport: Send + Sync {
    fn get_batch_limits(&self) -> BatchLimits;

    /// Makes one attempt at each delivery, within the destination's timeout. `now_ms` is the store's clock.
    fn send_deliveries<'a>(
        &'a self,
        batch: &'a [ClaimedDelivery],
        now_ms: i64,
    ) -> BoxFuture<'a, BatchSendResult>;

    /// For a destination with receipts, what this node knows of its link to the store.
    fn get_link_report(&self) -> Option<LinkReport> {
        None
    }

    /// Called when the store has found the link report stale.
    fn invalidate_link(&self) {}

    /// Makes one attempt to verify the link, unless it is verified.
    fn verify_link(&self) -> BoxFuture<'_, ()> {
        std::future::ready(()).boxed()
    }

    /// Verifies the link whenever it is not verified, also while there is nothing to send.
    fn run_link_verification_loop(&self) -> BoxFuture<'_, ()> {
        std::future::ready(()).boxed()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    /// How many deliveries one call takes.
    pub batch_max: usize,
    /// The limit on concurrent calls.
    pub concurrency: usize,
    /// Whether deliveries may be claimed before a call is free for them. It is faster, but after a
    /// crash they count as having an unknown outcome although they were never sent.
    pub can_prefetch: bool,
}

#[derive(Debug, Default)]
pub struct BatchSendResult {
    /// One for each delivery, in order. There is no attempt where nothing was tried.
    pub results: Vec<(AttemptOutcome, Option<Attempt>)>,
    /// How long the whole destination accepts no deliveries.
    pub backoff: Option<Duration>,
}

impl BatchSendResult {
    /// Results are matched to deliveries by position, so with any other count than `delivery_count` none
    /// can be attributed, and every delivery gets an unknown outcome.
    pub fn validate_result_count(mut self, delivery_count: usize) -> BatchSendResult {
        let result_count = self.results.len();
        if result_count != delivery_count {
            let detail = format!(
                "the transport returned {result_count} results for {delivery_count} deliveries"
            );
            tracing::error!("{detail}");
            let attempt = Attempt { detail, unknown: true, ..Attempt::default() };
            let outcome = AttemptOutcome::Failed { retry_after: None };
            self.results = vec![(outcome, Some(attempt)); delivery_count];
        }
        self
    }
}

/// Returns `None` for a `pull` destination.
pub(crate) fn build_transport(
    engine: &Engine,
    settings: &Arc<Settings>,
    destination: &Arc<Destination>,
) -> anyhow::Result<Option<Arc<dyn Transport>>> {
    Ok(Some(match &destination.target {
        DestinationConfig::Http(http) => Arc::new(http::HttpTransport::new(
            engine.client.clone(),
            settings.clone(),
            destination.clone(),
            http,
        )?),
        DestinationConfig::Sql(_) => Arc::new(sql::SqlTransport::new(
            engine.store.clone(),
            settings.clone(),
            destination.clone(),
        )?),
        DestinationConfig::Meta(meta) => {
            let client = Arc::new(engine.client.clone());
            let health = engine.health.clone();
            Arc::new(meta::MetaTransport::new(client, health, destination.clone(), meta)?)
        }
        DestinationConfig::Pull => return Ok(None),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_result_count_gives_every_delivery_an_unknown_outcome() {
        for (result_count, expected_unknown_count) in [(1, 2), (2, 0), (3, 2)] {
            let results = vec![(AttemptOutcome::Accepted, None); result_count];
            let results =
                BatchSendResult { results, backoff: None }.validate_result_count(2).results;
            let unknown = results.iter().filter(|(outcome, attempt)| {
                *outcome != AttemptOutcome::Accepted
                    && attempt.as_ref().is_some_and(|it| it.unknown)
            });
            assert_eq!((results.len(), unknown.count()), (2, expected_unknown_count));
        }
    }
}
