//! Groups queued jobs into batches that share a commit, and sends the replies to their requests.

use std::collections::VecDeque;

use hookonce_core::rules::PreparedEvent;
use tokio::sync::oneshot;

use crate::deliveries::leases::{SettleAndClaimRequest, SettleAndClaimResponse};
use crate::{IngestedEvent, Result};

/// A batch stops growing at either limit, to bound the latency of a commit.
const EVENTS_MAX: usize = 4096;
const BYTES_MAX: usize = 8 << 20;
/// Up to this many requests are never split across batches.
const UNSPLIT_REQUEST_COUNT: usize = 32;

pub type ReplySender<T> = oneshot::Sender<Result<T>>;
/// It is dropped once a request's events have been freed.
pub type OpaquePermit = Box<dyn Send>;
/// The results for a request's events. The first request of a batch also receives the others' replies.
pub type IngestReply = (Vec<IngestedEvent>, Option<Box<DeferredReplies>>);
/// The request's event count, reply sender and memory permit.
type PendingIngest = (usize, ReplySender<IngestReply>, OpaquePermit);

pub enum Job<Task> {
    Ingest(Vec<PreparedEvent>, ReplySender<IngestReply>, OpaquePermit),
    SettleAndClaim(SettleAndClaimRequest, ReplySender<SettleAndClaimResponse>),
    Task(Task),
    Close(ReplySender<()>),
}

#[derive(Default)]
pub struct WriteBatch {
    pub prepared_events: Vec<PreparedEvent>,
    pub requests: Vec<PendingIngest>,
    pub claim_requests: Vec<SettleAndClaimRequest>,
    pub claim_reply_senders: Vec<ReplySender<SettleAndClaimResponse>>,
}

pub struct JobQueue<Task> {
    jobs: VecDeque<Job<Task>>,
    /// The number of requests in the last batch.
    last_request_count: usize,
    /// The decaying peak of the last batch's request count plus the queue length.
    peak_request_count: usize,
}

impl<Task> Default for JobQueue<Task> {
    fn default() -> Self {
        JobQueue { jobs: VecDeque::new(), last_request_count: 0, peak_request_count: 0 }
    }
}

impl<Task> JobQueue<Task> {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn push_job(&mut self, job: Job<Task>) {
        self.jobs.push_back(job);
    }

    /// Also returns the tasks to run after the batch's commit, and the reply sender of a close request.
    ///
    /// A connection sends its next request when it receives a response, so one commit for all requests
    /// would keep them in lockstep and leave the CPUs idle during each fsync. A batch is therefore capped
    /// at half of `peak_request_count`.
    pub fn take_next_batch(&mut self) -> (WriteBatch, Vec<Task>, Option<ReplySender<()>>) {
        self.peak_request_count = (self.last_request_count + self.jobs.len())
            .max(self.peak_request_count - self.peak_request_count / 16);
        let requests_max = self.peak_request_count.div_ceil(2).max(UNSPLIT_REQUEST_COUNT);
        let mut batch = WriteBatch::default();
        let mut tasks = Vec::new();
        let mut close_sender = None;
        batch.prepared_events.reserve(self.jobs.len().min(requests_max));
        let mut bytes = 0;
        while batch.requests.len() < requests_max
            && batch.prepared_events.len() < EVENTS_MAX
            && bytes < BYTES_MAX
            && close_sender.is_none()
            && let Some(job) = self.jobs.pop_front()
        {
            match job {
                Job::Ingest(prepared_events, reply, permit) => {
                    bytes += prepared_events
                        .iter()
                        .map(|prepared_event| prepared_event.event.payload.body.len())
                        .sum::<usize>();
                    batch.requests.push((prepared_events.len(), reply, permit));
                    batch.prepared_events.extend(prepared_events);
                }
                Job::SettleAndClaim(request, reply) => {
                    batch.claim_requests.push(request);
                    batch.claim_reply_senders.push(reply);
                }
                Job::Task(task) => tasks.push(task),
                Job::Close(reply) => close_sender = Some(reply),
            }
        }
        self.last_request_count = batch.requests.len();
        (batch, tasks, close_sender)
    }
}

/// Each wake-up from the writer thread would delay the next commit, so only the first request is woken, and
/// its task sends the other replies.
pub fn send_ingest_replies(
    mut requests: Vec<PendingIngest>,
    prepared_events: Vec<PreparedEvent>,
    outcomes: Result<Vec<IngestedEvent>>,
) {
    match outcomes.map(Vec::into_iter) {
        Ok(_) if requests.is_empty() => {}
        Ok(mut outcomes) => {
            let (count, reply, _first_permit) = requests.remove(0);
            let first_outcomes = outcomes.by_ref().take(count).collect();
            let others =
                Box::new(DeferredReplies { requests, outcomes, prepared_events, _first_permit });
            let _ = reply.send(Ok((first_outcomes, Some(others))));
        }
        Err(error) => {
            requests.into_iter().for_each(|(_, reply, _)| drop(reply.send(Err(error.clone()))))
        }
    }
}

/// The replies are sent on drop, so they are sent even if the first request was cancelled.
pub struct DeferredReplies {
    requests: Vec<PendingIngest>,
    outcomes: std::vec::IntoIter<IngestedEvent>,
    prepared_events: Vec<PreparedEvent>,
    _first_permit: OpaquePermit,
}

impl Drop for DeferredReplies {
    fn drop(&mut self) {
        self.prepared_events.clear();
        for (count, reply, _permit) in self.requests.drain(..) {
            let _ = reply.send(Ok((self.outcomes.by_ref().take(count).collect(), None)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_queue(requests: usize) -> (JobQueue<()>, Vec<oneshot::Receiver<Result<IngestReply>>>) {
        let mut queue = JobQueue::default();
        let request = |_| {
            let (reply, receiver) = oneshot::channel();
            queue.push_job(Job::Ingest(Vec::new(), reply, Box::new(())));
            receiver
        };
        let receivers = (0..requests).map(request).collect();
        (queue, receivers)
    }

    #[test]
    fn long_queue_takes_two_commits_and_short_queue_takes_one() {
        for (waiting, expected) in [(20, [20, 0]), (1001, [501, 500])] {
            let mut queue = build_queue(waiting).0;
            assert_eq!([(); 2].map(|()| queue.take_next_batch().0.requests.len()), expected);
        }
    }

    #[test]
    fn other_requests_get_replies_when_first_is_cancelled() {
        let (mut queue, mut receivers) = build_queue(3);
        drop(receivers.remove(0));
        send_ingest_replies(queue.take_next_batch().0.requests, Vec::new(), Ok(Vec::new()));
        assert!(receivers.iter_mut().all(|receiver| receiver.try_recv().unwrap().is_ok()));
    }
}
