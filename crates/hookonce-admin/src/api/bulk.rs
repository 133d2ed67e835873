//! Bulk actions by filter. A call runs for about one second and returns a cursor, so memory use is constant
//! and the caller can show progress or stop.

use std::time::{Duration, Instant};

use hookonce_core::delivery::Seq;
use hookonce_store::{ActionReport, Page, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ApiResult;
use crate::{AdminState, ApiError};

const CALL_DURATION_TARGET: Duration = Duration::from_secs(1);
const REJECTIONS_MAX: usize = 20;
/// The maximum number of items selected per query.
pub(super) const SELECTION_PAGE_SIZE: usize = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Bulk")]
pub struct BulkRequest<F: Default, O: Default> {
    pub filter: F,
    pub options: O,
    /// Only count what the filter matches.
    pub preview: bool,
    /// The last call's `next`, or a preview's `start`.
    pub cursor: Option<String>,
}

/// The result of one call. Sum the results of all calls until `next` is null.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Progress")]
pub struct BulkProgress {
    pub matched: usize,
    pub done: usize,
    pub refused: usize,
    /// The causes of the first 20 rejections.
    pub refusals: Vec<String>,
    /// The number of deliveries created.
    pub made: usize,
    /// Notes on additional or skipped work.
    pub notes: Vec<String>,
    pub next: Option<String>,
    /// The cursor that applies the action to the items that a preview counted, and to no newer ones.
    pub start: String,
}

impl BulkProgress {
    pub fn merge_progress(&mut self, other: BulkProgress) {
        self.matched += other.matched;
        self.done += other.done;
        self.refused += other.refused;
        self.made += other.made;
        self.refusals.extend(other.refusals);
        self.refusals.truncate(REJECTIONS_MAX);
        self.notes.extend(other.notes);
        (self.next, self.start) = (other.next, other.start);
    }
}

impl From<ActionReport> for BulkProgress {
    fn from(result: ActionReport) -> BulkProgress {
        BulkProgress {
            done: result.succeeded.len(),
            refused: result.rejected.len(),
            made: result.created.len(),
            refusals: result.rejected.into_iter().map(|(_, cause)| cause).collect(),
            ..BulkProgress::default()
        }
    }
}

impl<F: Default, O: Default> BulkRequest<F, O> {
    /// `select_page` returns the next sequence numbers between two bounds, in ascending order. `apply_batch`
    /// receives `batch_size` of them at a time, each batch in its own transaction.
    pub(super) async fn run_batches<C, A>(
        &self,
        admin: &AdminState,
        batch_size: usize,
        select_page: impl Fn(Seq, Seq) -> C,
        apply_batch: impl Fn(Vec<Seq>) -> A,
    ) -> ApiResult<BulkProgress>
    where
        C: Future<Output = Result<Page<Seq>>>,
        A: Future<Output = Result<ActionReport>>,
    {
        // Fix the upper bound in the first call, so that a replay does not replay its own copies.
        let (after, before) = match &self.cursor {
            Some(cursor) => parse_cursor(cursor)?,
            None => (0, admin.store.get_latest_seq().await? + 1),
        };
        let started = Instant::now();
        let mut next = Some(after);
        let mut progress = BulkProgress::default();
        while let Some(after) = next.filter(|_| started.elapsed() < CALL_DURATION_TARGET) {
            let mut page = select_page(after, before).await?;
            page.items.retain(|seq| *seq < before);
            progress.matched += page.items.len();
            for seqs in page.items.chunks(batch_size).filter(|_| !self.preview) {
                progress.merge_progress(apply_batch(seqs.into()).await?.into());
            }
            next = page.next.filter(|next| *next < before);
        }
        let cursor = |after: Seq| format!("{after}-{before}");
        Ok(BulkProgress { next: next.map(cursor), start: cursor(0), ..progress })
    }
}

fn parse_cursor(cursor: &str) -> ApiResult<(Seq, Seq)> {
    let bounds = cursor.split_once('-');
    let bounds = bounds.and_then(|(after, before)| after.parse().ok().zip(before.parse().ok()));
    bounds.ok_or_else(|| {
        ApiError::bad_request("send the last answer's `next` or `start` as `cursor`")
    })
}
