//! Confirms that an order which `/out` did not create belongs to this merchant.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use hookonce_core::delivery::Seq;
use hookonce_core::event::Order;
use hookonce_core::key::Key;
use hookonce_core::paygate::{FetchedOrder, find_reference_in_webhook};
use hookonce_core::rules::EventOutcome;
use hookonce_store::{Topic, UnconfirmedOrder};
use tokio::time::Instant;

use super::lookup::OrderLookup;
use super::{CONCURRENT_LOOKUPS_MAX, PaygateClient};

const PAGE_SIZE: usize = 256;
/// The interval between scans for orders that another node stored and did not confirm.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const BACKOFF_MIN: Duration = Duration::from_millis(250);
const BACKOFF_MAX: Duration = Duration::from_secs(30);

impl PaygateClient {
    /// New orders are looked up immediately. Failed lookups are retried together, with exponential
    /// backoff, which limits the load on the gateway during an outage.
    pub async fn confirm_orders(self) {
        let notifier = self.store.watch_topic(Topic::Orders);
        let mut cursor = 0;
        let mut retry_at = None::<Instant>;
        let mut backoff = BACKOFF_MIN;
        loop {
            let notified = notifier.notified();
            if retry_at.is_none_or(|due| due <= Instant::now()) {
                (cursor, retry_at) = (0, None);
            }
            match (self.confirm_orders_after(&mut cursor).await, retry_at) {
                (None, None) => backoff = BACKOFF_MIN,
                (Some(requested_delay), None) => {
                    retry_at = Some(Instant::now() + requested_delay.max(backoff));
                    backoff = BACKOFF_MAX.min(2 * backoff);
                }
                (_, Some(_)) => {}
            }
            let _ = tokio::time::timeout_at(
                retry_at.unwrap_or(Instant::now() + SWEEP_INTERVAL),
                notified,
            )
            .await;
        }
    }

    /// Confirms the unconfirmed orders that follow `cursor`. Returns the retry delay if any failed.
    async fn confirm_orders_after(&self, cursor: &mut Seq) -> Option<Duration> {
        let mut retry_delay = None;
        loop {
            let Ok(mut page) = self.store.list_unconfirmed_orders(*cursor, PAGE_SIZE).await else {
                return Some(BACKOFF_MIN);
            };
            let Some(last) = page.last() else { return retry_delay };
            *cursor = last.event;
            page.retain(|unconfirmed| {
                [self.api.source_with_routes.name(), self.api.source_with_routes.get_stored_name()]
                    .contains(&&*unconfirmed.source)
            });
            let mut results = stream::iter(page)
                .map(|unconfirmed| self.confirm_order(unconfirmed))
                .buffer_unordered(CONCURRENT_LOOKUPS_MAX);
            while let Some(result) = results.next().await {
                retry_delay = retry_delay.max(result.err());
            }
        }
    }

    async fn confirm_order(&self, unconfirmed: UnconfirmedOrder) -> Result<(), Duration> {
        let name = self.api.source_with_routes.name();
        let source = self.api.source_with_routes.get_stored_name().to_owned();
        let order = unconfirmed.order.clone();
        match self.api.look_up_order(&order).await {
            OrderLookup::Found(FetchedOrder { order_status, reference, .. }) => {
                let reference = self.resolve_reference_key(&unconfirmed, reference).await?;
                let admitted =
                    self.store.confirm_order(source, order, order_status.status, reference);
                self.metrics
                    .record_ingested_events(name, &admitted.await.map_err(|_| BACKOFF_MIN)?);
            }
            OrderLookup::UnknownOrder => {
                // A webhook can arrive before the response to our call, and before the gateway's reads
                // show the order.
                if let Some(reference) = self.resolve_reference_key(&unconfirmed, None).await?
                    && self.store.has_unresolved_call(reference).await.map_err(|_| BACKOFF_MIN)?
                {
                    return Err(BACKOFF_MIN);
                }
                tracing::warn!(
                    source = name,
                    order = order.id,
                    "an order is not ours, so its events are quarantined"
                );
                let reason = format!(
                    "the gateway does not know {} {} under this source's `api_key`, so it may be another merchant's",
                    order.kind, order.id
                );
                self.quarantine_order(order, reason).await?;
            }
            OrderLookup::Unconfigured(reason) => {
                tracing::warn!(
                    source = name,
                    order = order.id,
                    "an order's kind has no API path, so its events are quarantined"
                );
                self.quarantine_order(order, reason).await?;
            }
            OrderLookup::Failed(wait) => return Err(wait),
        }
        Ok(())
    }

    async fn quarantine_order(&self, order: Order, reason: String) -> Result<(), Duration> {
        let source_with_routes = &self.api.source_with_routes;
        let quarantined = self.store.quarantine_order_events(
            source_with_routes.get_stored_name().into(),
            order,
            reason,
        );
        let event_count = quarantined.await.map_err(|_| BACKOFF_MIN)?;
        self.metrics.count_events(
            source_with_routes.name(),
            EventOutcome::Quarantined,
            event_count as u64,
        );
        Ok(())
    }

    /// The reference key of the call that would have created the order, from `reference` or else its
    /// webhook.
    async fn resolve_reference_key(
        &self,
        unconfirmed: &UnconfirmedOrder,
        mut reference: Option<String>,
    ) -> Result<Option<Key>, Duration> {
        if reference.is_none() {
            let payload =
                self.store.get_event(unconfirmed.event).await.map_err(|_| BACKOFF_MIN)?.payload;
            reference = payload.and_then(|stored| {
                find_reference_in_webhook(&stored.get_event_bytes(), self.api.settings())
            });
        }
        let known = reference.zip(self.api.find_order_paths(&unconfirmed.order.kind));
        Ok(known.map(|(text, paths)| {
            Key::from_reference(
                self.api.source_with_routes.get_stored_name(),
                paths.create_path,
                &text,
            )
        }))
    }
}
