//! Conditions that need an operator. The console and `status` show them, and alerts report them.

use std::sync::Arc;
use std::time::Duration;

use hookonce_core::delivery::DeliveryState;
use hookonce_core::named_enum;
use hookonce_core::settings::StoreLocation;
use hookonce_store::Result;
use jiff::{SignedDuration, Timestamp};

use crate::Engine;

/// The interval between alert checks, unless a threshold in the settings is shorter.
const ALERT_CHECK_INTERVAL_MAX: Duration = Duration::from_secs(5);
const ALERT_CHECK_INTERVAL_MIN: Duration = Duration::from_millis(200);
/// The row limit of the queries for unresolved calls and unconfirmed orders.
const SCANNED_ROWS_MAX: usize = 100;
/// A more recent call may still be in flight.
const CALL_GRACE_PERIOD_MS: i64 = 60_000;
const DAY_MS: i64 = 86_400_000;

named_enum! {
    #[schemars(rename = "Concern")]
    pub enum AlertType {
        DeadLetters = "dead_letters",
        InDoubt = "in_doubt",
        Paused = "paused",
        Down = "destination_down",
        Held = "queue_held",
        DryRun = "dry_run",
        FailingDeliveries = "failing_deliveries",
        Backlog = "backlog",
        Quarantine = "quarantine",
        BadSignatures = "bad_signatures",
        BadTokens = "bad_tokens",
        UnresolvedCalls = "unresolved_calls",
        UnconfirmedOrders = "unconfirmed_orders",
        LowDisk = "low_disk",
        PruningDelayed = "pruning_delayed",
        RejectedReload = "rejected_reload",
        OutdatedSettings = "outdated_settings",
        UnverifiedBalances = "unverified_balances",
    }
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Attention")]
pub struct ActiveAlert {
    pub r#type: AlertType,
    /// The destination, source or route, or `store`, `admin` or `settings`.
    pub subject: String,
    /// The problem and its remedy. It contains no event data.
    pub message: String,
}

impl Engine {
    pub async fn list_active_alerts(&self) -> Result<Vec<ActiveAlert>> {
        let now_ms = Timestamp::now().as_millisecond();
        let mut alerts = Vec::new();
        let mut add = |r#type, subject: &str, message| {
            alerts.push(ActiveAlert { r#type, subject: subject.into(), message })
        };
        self.add_destination_alerts(now_ms, &mut add).await?;
        self.verifications.flush_results(&self.store).await;
        self.add_source_alerts(now_ms, &mut add).await?;
        let settings = self.settings();
        if let Some(cause) = self.reload_error.lock().as_ref() {
            let message = format!(
                "The last reload was rejected, so the previous settings are still in force: {cause}"
            );
            add(AlertType::RejectedReload, "settings", message);
        }
        if let Some(cause) = self.unready_cause.lock().as_ref() {
            let message = format!("This node answers senders with 503: {cause}.");
            add(AlertType::OutdatedSettings, "settings", message);
        }
        for route in self.store.list_unverified_routes().await? {
            let message = format!(
                "The store went back in time, and route {route} has no receipts, so its totals may be behind its destination's. Have the events resent, or load the totals with `hookonce import --route {route}`. Then run `hookonce resume --route {route}`."
            );
            add(AlertType::UnverifiedBalances, &route, message);
        }
        let bad_token_count = self.bad_tokens.get_recent_count(tokio::time::Instant::now());
        if bad_token_count >= settings.thresholds.bad_tokens.max(1) {
            let tokens = format_count(bad_token_count as i64, "wrong token", "wrong tokens");
            let message = format!(
                "The admin listener rejected {tokens} in a minute. Check the clients' tokens, and who can reach `admin_listen`."
            );
            add(AlertType::BadTokens, "admin", message);
        }
        if let StoreLocation::Directory(directory) = &settings.store
            && let Ok(disk) = rustix::fs::statvfs(directory)
            && let free_mib = disk.f_bavail.saturating_mul(disk.f_frsize) >> 20
            && free_mib < settings.thresholds.disk_free_mib
        {
            let message = format!(
                "The store's disk has {free_mib} MiB free. Once it is full, senders get 503."
            );
            add(AlertType::LowDisk, "store", message);
        }
        Ok(alerts)
    }

    async fn add_destination_alerts(
        &self,
        now_ms: i64,
        add: &mut impl FnMut(AlertType, &str, String),
    ) -> Result<()> {
        let settings = self.settings();
        let counters = self.store.get_counters().await?;
        for (name, destination) in &settings.destinations {
            let count = |state| counters.get_delivery_count(name, state);
            if let dead @ 1.. = count(DeliveryState::Dead) {
                let dead = format_count(dead, "dead letter", "dead letters");
                let message = format!("{name} has {dead}. Mend the cause, then retry.");
                add(AlertType::DeadLetters, name, message);
            }
            if let in_doubt @ 1.. = count(DeliveryState::InDoubt) {
                let in_doubt = format_count(in_doubt, "delivery", "deliveries");
                let message = format!(
                    "{name} has {in_doubt} in doubt. Read each reason and check the effect there, then retry or discard."
                );
                add(AlertType::InDoubt, name, message);
            }
            if let Some(reason) = self.store.get_pause_reason(name).await? {
                let message =
                    format!("{name} is paused. Its deliveries wait. The cause: {reason}.");
                add(AlertType::Paused, name, message);
            }
            if destination.is_dry_run() && count(DeliveryState::Delivered) > 0 {
                let message = format!(
                    "{name} is in a dry run, so nothing reaches Meta. Remove `dry_run`, and replay what Meta should have."
                );
                add(AlertType::DryRun, name, message);
            }
            let health = self.health.get_status(name);
            if health.is_down {
                let message = format!("{name} is down. Only probes go out until it answers.");
                add(AlertType::Down, name, message);
            }
            if let Some(cause) = health.hold_cause {
                add(AlertType::Held, name, format!("{name} is held: {cause}."));
            }
            let failing = match count(DeliveryState::Pending) {
                0 => Vec::new(),
                _ => self.store.list_failing_deliveries(name, now_ms).await?,
            };
            if let Some(first_seq) = failing.first() {
                let deliveries = format_count(failing.len() as i64, "delivery", "deliveries");
                let message = format!(
                    "{name} has at least {deliveries} whose attempts fail. `hookonce deliveries {first_seq}` shows the cause."
                );
                add(AlertType::FailingDeliveries, name, message);
            }
            let oldest_ms = self.store.get_oldest_pending_ms(name.clone()).await?;
            let age_ms = oldest_ms.map(|oldest_ms| now_ms - oldest_ms);
            if let Some(age_ms) =
                age_ms.filter(|age_ms| *age_ms >= settings.thresholds.backlog.as_millis())
            {
                let pending = format_count(
                    count(DeliveryState::Pending),
                    "pending delivery",
                    "pending deliveries",
                );
                let age = SignedDuration::from_secs(age_ms / 1000);
                let message =
                    format!("{name} is behind, with {pending}. The oldest has waited {age:#}.");
                add(AlertType::Backlog, name, message);
            }
        }
        Ok(())
    }

    async fn add_source_alerts(
        &self,
        now_ms: i64,
        add: &mut impl FnMut(AlertType, &str, String),
    ) -> Result<()> {
        let settings = self.settings();
        self.add_retention_alerts(add).await?;
        let mut calls = self.store.list_unresolved_calls(now_ms - DAY_MS, SCANNED_ROWS_MAX).await?;
        calls.retain(|call| now_ms - call.created_ms > CALL_GRACE_PERIOD_MS);
        let unconfirmed = self.store.list_unconfirmed_orders(0, SCANNED_ROWS_MAX).await?;
        for (name, source_with_routes) in &settings.sources {
            let is_this_source =
                |source: &str| source == name || source == source_with_routes.get_stored_name();
            if let Some(oldest) = unconfirmed.iter().find(|order| is_this_source(&order.source))
                && now_ms - self.store.get_event(oldest.event).await?.record.received_ms
                    >= settings.thresholds.backlog.as_millis().min(CALL_GRACE_PERIOD_MS)
            {
                let message = format!(
                    "{name} cannot confirm orders, so their events have no effect yet. Run `hookonce doctor`."
                );
                add(AlertType::UnconfirmedOrders, name, message);
            }
            if let count @ 1.. = calls.iter().filter(|call| is_this_source(&call.source)).count() {
                let calls = format_count(count as i64, "outbound call", "outbound calls");
                let message = format!(
                    "{name} has {calls} with an unknown outcome. Repeating a call is safe."
                );
                add(AlertType::UnresolvedCalls, name, message);
            }
            let rejected_count = self.rejections.count_recent_bad_signatures(name, now_ms);
            if rejected_count >= settings.thresholds.bad_signatures.max(1) {
                let message = format!(
                    "{name} refused {rejected_count} requests in a minute for their signature. Check its secret."
                );
                add(AlertType::BadSignatures, name, message);
            } else if self.store.is_failing_signatures(source_with_routes.get_stored_name()).await?
            {
                let message = format!(
                    "{name} rejected its latest requests for their signature, and has accepted no event since. Check its secret or signing keys, and this machine's clock."
                );
                add(AlertType::BadSignatures, name, message);
            }
        }
        Ok(())
    }

    pub(crate) async fn run_alert_loop(self: Arc<Self>) {
        let thresholds = self.settings().thresholds.clone();
        let interval = ALERT_CHECK_INTERVAL_MAX
            .min(thresholds.backlog.0)
            .min(thresholds.repeat.0)
            .max(ALERT_CHECK_INTERVAL_MIN);
        loop {
            tokio::time::sleep(interval).await;
            // A store error is already logged, and a failing store could not save an alert anyway.
            for active_alert in self.list_active_alerts().await.unwrap_or_default() {
                let name = format!("{}:{}", active_alert.r#type.name(), active_alert.subject);
                let now = Timestamp::now();
                let mut alert = serde_json::json!(active_alert);
                alert["id"] = format!("{name}:{}", now.as_millisecond()).into();
                alert["timestamp"] = format!("{now:.3}").into();
                let _ = self.store.raise_alert(&name, alert.to_string().into()).await;
            }
        }
    }
}

fn format_count(count: i64, singular: &str, plural: &str) -> String {
    format!("{count} {}", if count == 1 { singular } else { plural })
}
