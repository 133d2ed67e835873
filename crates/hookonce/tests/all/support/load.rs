//! Generates load while a test injects faults.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tokio::task::JoinSet;

use super::{WalletDatabase, WebhookSender, from_millis, wait_until};

/// Sends the events of one order after another, retrying each event until it is acknowledged.
pub struct LoadGenerator {
    progress: Arc<Mutex<OrderProgress>>,
    _tasks: JoinSet<()>,
}

/// The counters share a lock, or an order could start just after `finish_orders` has read
/// `started_count`.
#[derive(Clone, Copy)]
struct OrderProgress {
    started_count: u64,
    completed_count: u64,
    /// No order with this index or a higher one starts until the limit is raised.
    limit: u64,
}

impl OrderProgress {
    fn start_next_order(&mut self) -> Option<u64> {
        (self.started_count < self.limit).then(|| {
            self.started_count += 1;
            self.started_count - 1
        })
    }
}

impl LoadGenerator {
    /// Each event goes to all of `senders` at once, and counts once one of them has acknowledged it.
    pub fn start(senders: Vec<WebhookSender>, limit: u64) -> LoadGenerator {
        let progress =
            Arc::new(Mutex::new(OrderProgress { started_count: 0, completed_count: 0, limit }));
        let tasks = (0..16).map(|_| send_orders(senders.clone(), progress.clone())).collect();
        LoadGenerator { progress, _tasks: tasks }
    }

    /// Waits until `order_count` orders are fully acknowledged, while further orders are in flight.
    pub async fn wait_for_orders(&self, order_count: u64) {
        self.set_limit(self.get_progress().limit.max(order_count + 64));
        // Wait for one order at a time, so that the timeout expires only if there is no progress.
        while let completed_count = self.get_progress().completed_count
            && completed_count < order_count
        {
            wait_until("an order is acknowledged", async || {
                self.get_progress().completed_count > completed_count
            })
            .await;
        }
    }

    /// Waits until `additional_count` further orders are acknowledged.
    pub async fn wait_for_more_orders(&self, additional_count: u64) {
        self.wait_for_orders(self.get_progress().completed_count + additional_count).await;
    }

    /// Waits for the started orders to complete, and returns the total order count.
    pub async fn finish_orders(self) -> u64 {
        self.set_limit(0);
        let started_count = self.get_progress().started_count;
        wait_until("the senders finish", async || {
            self.get_progress().completed_count == started_count
        })
        .await;
        started_count
    }

    fn get_progress(&self) -> OrderProgress {
        *self.progress.lock().unwrap()
    }

    fn set_limit(&self, limit: u64) {
        self.progress.lock().unwrap().limit = limit;
    }
}

async fn send_orders(senders: Vec<WebhookSender>, progress: Arc<Mutex<OrderProgress>>) {
    loop {
        let Some(order_index) = progress.lock().unwrap().start_next_order() else {
            tokio::time::sleep(from_millis(5)).await;
            continue;
        };
        for event in WalletDatabase::build_order_events(order_index) {
            while !broadcast_event(&senders, &event).await {
                tokio::time::sleep(from_millis(20)).await;
            }
        }
        progress.lock().unwrap().completed_count += 1;
    }
}

async fn broadcast_event(senders: &[WebhookSender], event: &str) -> bool {
    // A suspended node never responds, and must not block the other nodes' responses.
    let timeout = from_millis(if senders.len() > 1 { 1500 } else { 30_000 });
    let requests = senders
        .iter()
        .map(|sender| tokio::time::timeout(timeout, sender.send_webhook(event.to_owned())));
    join_all(requests).await.contains(&Ok(200))
}
