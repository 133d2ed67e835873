//! The single writer thread. It commits queued jobs in batches, with no timer: the next batch accumulates
//! while one commit waits for fsync.

pub mod batch;
pub mod transaction;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};

use hookonce_core::key::Key;
use hookonce_core::rules::PreparedEvent;
use hookonce_core::settings::StoreLocation;
use tokio::sync::oneshot;

use crate::backend::sql::Backend;
use crate::deliveries::claim::ClaimCursors;
use crate::writer::batch::{JobQueue, ReplySender, WriteBatch};
use crate::writer::transaction::Txn;
use crate::{Clock, Result, SharedStoreState, StoreError, build_closed_error, open_backend};

/// The rows of `tallies` are summed up after this many transactions.
const COMPACTION_INTERVAL_COMMITS: u64 = 2000;

pub type Job = batch::Job<Task>;

pub enum Task {
    Standalone(Box<dyn FnOnce(&mut Writer) + Send>),
    Batched(Box<dyn BatchedWrite>),
}

/// A write that shares a transaction with other batched writes. It may be run again after a rollback.
pub trait BatchedWrite: Send {
    fn run_write(&mut self, txn: &mut Txn) -> Result<()>;
    fn send_reply(self: Box<Self>, committed: Result<()>);
}

/// The operation, its last result, and the reply sender.
impl<T: Send, F: Fn(&mut Txn) -> Result<T> + Send> BatchedWrite for (F, Option<T>, ReplySender<T>) {
    fn run_write(&mut self, txn: &mut Txn) -> Result<()> {
        (self.0)(txn).map(|value| self.1 = Some(value))
    }

    fn send_reply(self: Box<Self>, committed: Result<()>) {
        let (_, value, reply) = *self;
        let _ = reply.send(committed.and_then(|()| value.ok_or_else(build_closed_error)));
    }
}

pub struct Writer {
    backend: Box<dyn Backend>,
    shared: Arc<SharedStoreState>,
    pub claim_cursors: ClaimCursors,
    commit_count: u64,
    is_failing: bool,
}

pub async fn spawn_writer(
    location: StoreLocation,
    clock: Clock,
    shared: Arc<SharedStoreState>,
) -> Result<mpsc::Sender<Job>> {
    let (jobs, queue) = mpsc::channel();
    let (open_sender, open_receiver) = oneshot::channel();
    let thread =
        std::thread::Builder::new().name("writer".into()).spawn(move || {
            match open_backend(&location, clock, &shared) {
                Ok(backend) => {
                    let _ = open_sender.send(Ok(()));
                    let writer = Writer {
                        backend,
                        shared,
                        claim_cursors: ClaimCursors::default(),
                        commit_count: 0,
                        is_failing: false,
                    };
                    writer.run_loop(&queue).map(|close_sender| close_sender.send(Ok(())));
                }
                Err(error) => drop(open_sender.send(Err(error))),
            }
        });
    thread.map_err(|error| StoreError::Unavailable(error.to_string()))?;
    open_receiver.await.map_err(|_| build_closed_error())?.map(|()| jobs)
}

impl Writer {
    /// Returns the reply sender of the close request.
    fn run_loop(mut self, channel: &Receiver<Job>) -> Option<ReplySender<()>> {
        let mut queue = JobQueue::default();
        loop {
            if queue.is_empty() {
                queue.push_job(self.wait_for_job(channel)?);
            }
            channel.try_iter().for_each(|job| queue.push_job(job));
            let (batch, tasks, close_sender) = queue.take_next_batch();
            self.commit_batch(batch);
            let mut batched_writes = Vec::new();
            let mut standalone_writes = Vec::new();
            for task in tasks {
                match task {
                    Task::Batched(operation) => batched_writes.push(operation),
                    Task::Standalone(operation) => standalone_writes.push(operation),
                }
            }
            self.commit_batched_writes(batched_writes);
            standalone_writes.into_iter().for_each(|operation| operation(&mut self));
            if close_sender.is_some() {
                return close_sender;
            }
        }
    }

    fn wait_for_job(&mut self, channel: &Receiver<Job>) -> Option<Job> {
        while let Some(delay) = self.backend.get_idle_merge_delay().filter(|_| !self.is_failing) {
            match channel.recv_timeout(delay) {
                Err(RecvTimeoutError::Timeout) => {
                    let merge_result = self.backend.merge_state_log();
                    self.handle_result(merge_result.err().as_ref());
                }
                other => return other.ok(),
            }
        }
        channel.recv().ok()
    }

    fn commit_batch(&mut self, batch: WriteBatch) {
        let WriteBatch { prepared_events, requests, claim_requests, claim_reply_senders } = batch;
        if requests.is_empty() && claim_requests.is_empty() {
            return;
        }
        let mut cursors = std::mem::take(&mut self.claim_cursors);
        let result = self.run_transaction_with_keys(
            prepared_events.iter().flat_map(PreparedEvent::list_keys),
            |txn| {
                // An outdated node still settles the deliveries that it has in flight.
                let outcomes = match txn
                    .check_settings_current()
                    .and_then(|()| txn.check_sources_current(&prepared_events))
                {
                    Ok(()) => Ok(txn.ingest_events(&prepared_events)?),
                    Err(outdated) => Err(outdated),
                };
                let claims = claim_requests
                    .into_iter()
                    .map(|request| txn.settle_and_claim(request, &mut cursors));
                Ok((outcomes, claims.collect::<Result<Vec<_>>>()?))
            },
        );
        let (outcomes, claims) = match result {
            Ok((outcomes, claims)) => {
                self.claim_cursors = cursors;
                (outcomes, Ok(claims))
            }
            Err(error) => (Err(error.clone()), Err(error)),
        };
        match claims {
            Ok(claims) => claim_reply_senders
                .into_iter()
                .zip(claims)
                .for_each(|(reply, claimed)| drop(reply.send(Ok(claimed)))),
            Err(error) => claim_reply_senders
                .into_iter()
                .for_each(|reply| drop(reply.send(Err(error.clone())))),
        }
        batch::send_ingest_replies(requests, prepared_events, outcomes);
    }

    fn commit_batched_writes(&mut self, mut writes: Vec<Box<dyn BatchedWrite>>) {
        if writes.is_empty() {
            return;
        }
        match self.run_transaction(|txn| {
            writes.iter_mut().try_for_each(|operation| operation.run_write(txn))
        }) {
            // Retry each write separately, so that one rejection does not fail the others.
            Err(error) if writes.len() > 1 && !matches!(error, StoreError::Unavailable(_)) => {
                writes.into_iter().for_each(|operation| self.commit_batched_writes(vec![operation]))
            }
            result => writes.into_iter().for_each(|operation| operation.send_reply(result.clone())),
        }
    }

    pub fn run_transaction<T>(
        &mut self,
        operation: impl FnOnce(&mut Txn) -> Result<T>,
    ) -> Result<T> {
        self.run_transaction_with_keys([], operation)
    }

    fn run_transaction_with_keys<T>(
        &mut self,
        keys: impl IntoIterator<Item = Key>,
        operation: impl FnOnce(&mut Txn) -> Result<T>,
    ) -> Result<T> {
        let is_compaction_due = self.commit_count.is_multiple_of(COMPACTION_INTERVAL_COMMITS);
        let result =
            Txn::begin_with_keys(&mut *self.backend, &self.shared, keys).and_then(|mut txn| {
                let value = operation(&mut txn)?;
                if is_compaction_due {
                    txn.compact_counters()?;
                }
                Ok((value, txn.commit_transaction()?))
            });
        self.handle_result(result.as_ref().err());
        let (value, topics) = result?;
        self.commit_count += 1;
        let watched = self.shared.topics.lock();
        topics
            .iter()
            .filter_map(|topic| watched.get(topic))
            .for_each(|watchers| watchers.notify_waiters());
        Ok(value)
    }

    /// Rolls back after an error, and logs an outage once rather than for every request.
    fn handle_result(&mut self, error: Option<&StoreError>) {
        let is_store_failure = matches!(error, Some(StoreError::Unavailable(_)));
        if error.is_some() {
            self.backend.roll_back_transaction(is_store_failure);
        }
        match (std::mem::replace(&mut self.is_failing, is_store_failure), error) {
            (false, Some(error)) if is_store_failure => {
                tracing::error!(%error, "senders get 503 until the store can be written again")
            }
            (true, _) if !is_store_failure => tracing::info!("the store answers again"),
            _ => {}
        }
    }
}
