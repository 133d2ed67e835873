//! Polls open orders that have had no recent event, so that a lost webhook loses no money.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hookonce_core::event::{Headers, Order, Payload};
use hookonce_core::paygate::{FetchedOrder, OrderStatus};
use hookonce_core::rules::PreparedEvent;
use hookonce_store::{OrderToPoll, Result};

use super::lookup::OrderLookup;
use super::{CONCURRENT_LOOKUPS_MAX, PaygateClient};

const POLL_BATCH_SIZE: usize = 64;
/// A watched order is known to be ours, so an unknown-order response may come from a lagging replica or a
/// wrong `api_key`. After this many polls without a change, such a response slows the polling.
const UNKNOWN_POLLS_MAX: usize = 100;
/// The minimum and maximum sleep between two checks for due orders.
const POLL_INTERVAL_BOUNDS_MS: (i64, i64) = (20, 1000);

impl PaygateClient {
    pub async fn poll_orders(self) {
        let source = self.api.source_with_routes.get_stored_name();
        loop {
            let due_ms = self.store.get_next_poll_ms(source.into()).await.ok().flatten();
            let mut wait_ms =
                due_ms.map_or(POLL_INTERVAL_BOUNDS_MS.1, |due| due - self.api.now_ms());
            if wait_ms <= 0 {
                let due_orders =
                    self.store.claim_orders_to_poll(source.into(), POLL_BATCH_SIZE).await;
                wait_ms = if due_orders.is_ok() { 0 } else { POLL_INTERVAL_BOUNDS_MS.1 };
                // A failed poll is retried when its order is next due.
                let polls = stream::iter(due_orders.unwrap_or_default())
                    .map(|order| self.poll_order(order));
                polls.buffer_unordered(CONCURRENT_LOOKUPS_MAX).count().await;
            }
            tokio::time::sleep(Duration::from_millis(
                wait_ms.clamp(POLL_INTERVAL_BOUNDS_MS.0, POLL_INTERVAL_BOUNDS_MS.1) as u64,
            ))
            .await;
        }
    }

    async fn poll_order(
        &self,
        OrderToPoll { order, version, poll_count }: OrderToPoll,
    ) -> Result<()> {
        let is_finished = match self.api.look_up_order(&order).await {
            OrderLookup::Found(fetched) => {
                let OrderStatus { version: fetched_version, is_terminal, .. } =
                    fetched.order_status;
                if fetched_version == 0 {
                    tracing::warn!(
                        order = order.id,
                        "the order has no `version`; check `api.order`"
                    );
                } else if fetched_version > version {
                    self.ingest_polled_order(&order, fetched).await?;
                }
                is_terminal
            }
            OrderLookup::UnknownOrder if poll_count >= UNKNOWN_POLLS_MAX => {
                let source = self.api.source_with_routes.get_stored_name();
                return self.store.clear_order_status(source, &order).await;
            }
            OrderLookup::UnknownOrder | OrderLookup::Failed(_) => false,
            OrderLookup::Unconfigured(_) => true,
        };
        if is_finished {
            self.store
                .unwatch_order(self.api.source_with_routes.get_stored_name().into(), order)
                .await?;
        }
        Ok(())
    }

    /// A fetched state is redacted, checked and guarded by its version, like any webhook.
    async fn ingest_polled_order(&self, order: &Order, mut fetched: FetchedOrder) -> Result<()> {
        let source_with_routes = &self.api.source_with_routes;
        let mut headers = Headers::default();
        if fetched.reference.is_none()
            && let Some(reference) = self
                .store
                .find_order_reference(source_with_routes.get_stored_name(), &order.id)
                .await?
        {
            fetched.add_reference(&reference, self.api.settings());
        }
        let body = Bytes::from(fetched.to_webhook_body(&order.kind));
        headers.push("content-type", "application/json");
        let event = source_with_routes.source.identify_event(Payload {
            headers,
            span: 0..body.len(),
            body,
        });
        let prepared_event =
            PreparedEvent::new(source_with_routes.clone(), event, self.api.now_ms(), None);
        self.metrics.record_ingested_events(
            source_with_routes.name(),
            &self.store.ingest_events(vec![prepared_event], Box::new(())).await?,
        );
        Ok(())
    }
}
