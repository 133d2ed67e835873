//! The one task that fires timers and posts webhooks.

use std::sync::Arc;
use std::time::Duration;

use reqwest::Client;
use tokio::task::JoinSet;

use super::PaygateSharedState;
use super::clock::HOUR;
use super::outbox::WebhookAttempt;
use crate::mock_server::create_webhook_client_builder;

pub fn build_client() -> reqwest::Result<Client> {
    create_webhook_client_builder().timeout(Duration::from_secs(10)).build()
}

pub async fn run_sender(shared: Arc<PaygateSharedState>, client: Client) {
    let mut posts = JoinSet::new();
    loop {
        let delay = {
            let mut gateway = shared.lock_gateway();
            gateway.advance_clock(0);
            let now = gateway.clock.get_time();
            while let Some(attempt) = gateway.outbox.pop_due_attempt(now) {
                posts.spawn(post_webhook(shared.clone(), client.clone(), attempt));
            }
            let due_times =
                [gateway.timers.get_next_due_time(), gateway.outbox.get_next_due_time()];
            due_times.into_iter().flatten().min().map_or(HOUR, |due| (due - now).clamp(0, HOUR))
        };
        tokio::select! {
            () = tokio::time::sleep(Duration::from_millis(delay.unsigned_abs())) => {}
            () = shared.changed.notified() => {}
            Some(_) = posts.join_next() => {}
        }
    }
}

async fn post_webhook(shared: Arc<PaygateSharedState>, client: Client, attempt: WebhookAttempt) {
    let event = &attempt.event;
    let (key, now) = {
        let gateway = shared.lock_gateway();
        (gateway.keys.get_current_key(), gateway.clock.get_unix_seconds())
    };
    let signature = key.sign_webhook(&event.id, now, event.body.as_bytes());
    let request = client
        .post(attempt.url.clone())
        .header("content-type", "application/json")
        .header("x-pg-event-id", &event.id)
        .header("x-pg-signature", signature)
        .body(event.body.clone());
    let status = request.send().await.map(|response| response.status());
    let acknowledged = status.as_ref().is_ok_and(|status| status.is_success());
    if !acknowledged {
        tracing::warn!(event = event.id, answer = ?status, "a webhook was not acknowledged");
    }
    shared.lock_gateway().outbox.finish_attempt(attempt, acknowledged);
}
