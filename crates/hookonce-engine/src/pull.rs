//! The `pull` destination: a consumer leases deliveries, and then acknowledges or releases them.

use std::sync::Arc;
use std::time::Duration;

use hookonce_core::settings::{Destination, DestinationConfig};
use hookonce_store::{
    ClaimedDelivery, Lease, Result, SettleAndClaimRequest, Settlement, StoreError, Topic,
};
use tokio::time::Instant;

use crate::Engine;
use crate::dispatch::CLUSTER_POLL_INTERVAL;

impl Engine {
    /// Leases up to `count_max` deliveries, waiting up to `wait` for the first.
    pub async fn lease_deliveries(
        &self,
        destination: &str,
        count_max: usize,
        lease: Duration,
        wait: Duration,
    ) -> Result<Vec<ClaimedDelivery>> {
        let notifier = self.store.watch_topic(Topic::Destination(destination.into()));
        let deadline = Instant::now() + wait;
        loop {
            let notified = notifier.notified();
            let request = SettleAndClaimRequest {
                count_max,
                lease_duration: lease,
                ..SettleAndClaimRequest::new(self.find_pull_destination(destination)?)
            };
            let claimed = self.store.settle_and_claim(request).await?;
            if !claimed.deliveries.is_empty() || Instant::now() >= deadline {
                return Ok(claimed.deliveries);
            }
            let due = claimed
                .next_due
                .into_iter()
                .chain(self.store.is_shared().then_some(CLUSTER_POLL_INTERVAL))
                .min();
            let wake_at = due.map_or(deadline, |due| deadline.min(Instant::now() + due));
            if self
                .stopping
                .run_until_cancelled(tokio::time::timeout_at(wake_at, notified))
                .await
                .is_none()
            {
                return Ok(Vec::new());
            }
        }
    }

    /// Returns the leases that were invalid, because their deliveries were leased again or completed.
    pub async fn settle_leases(
        &self,
        destination: &str,
        settlements: Vec<Settlement>,
    ) -> Result<Vec<Lease>> {
        let request = SettleAndClaimRequest {
            settlements,
            ..SettleAndClaimRequest::new(self.find_pull_destination(destination)?)
        };
        Ok(self.store.settle_and_claim(request).await?.invalid_leases)
    }

    fn find_pull_destination(&self, name: &str) -> Result<Arc<Destination>> {
        let found = self
            .settings()
            .destinations
            .get(name)
            .filter(|found| matches!(found.target, DestinationConfig::Pull))
            .cloned();
        found
            .ok_or_else(|| StoreError::NotFound(format!("there is no `pull` destination `{name}`")))
    }
}
