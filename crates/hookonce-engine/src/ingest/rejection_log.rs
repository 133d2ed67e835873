//! The causes of rejected requests. Unauthenticated clients control their number, so the log is bounded,
//! is kept in memory, and stores only the cause of each rejection.

use jiff::Timestamp;
use parking_lot::Mutex;

const ENTRIES_MAX: usize = 200;
/// Rejections of one kind within this time are one entry, and one line in the process's log.
const GROUP_WINDOW_MS: i64 = 60_000;

#[derive(Default)]
pub struct RejectionLog(Mutex<Vec<RejectionEntry>>);

#[derive(Clone, Debug)]
pub struct RejectionEntry {
    /// Empty if the source is unknown.
    pub source: String,
    pub status: u16,
    pub reason: &'static str,
    /// The latest one's cause and remedy.
    pub cause: String,
    pub count: u64,
    pub first_ms: i64,
    pub last_ms: i64,
}

impl RejectionLog {
    pub(crate) fn record_rejection(
        &self,
        source: &str,
        status: u16,
        reason: &'static str,
        cause: String,
    ) {
        let now_ms = Timestamp::now().as_millisecond();
        let mut entries = self.0.lock();
        let mut recent =
            entries.iter_mut().rev().take_while(|entry| now_ms - entry.first_ms < GROUP_WINDOW_MS);
        if let Some(entry) = recent.find(|entry| entry.reason == reason && entry.source == source) {
            (entry.count, entry.last_ms, entry.cause) = (entry.count + 1, now_ms, cause);
            return;
        }
        tracing::warn!(source, status, reason, cause, "a request was rejected");
        if entries.len() == ENTRIES_MAX {
            entries.remove(0);
        }
        entries.push(RejectionEntry {
            source: source.into(),
            status,
            reason,
            cause,
            count: 1,
            first_ms: now_ms,
            last_ms: now_ms,
        });
    }

    /// The highest number of signature rejections of `source` in one recent window.
    pub(crate) fn count_recent_bad_signatures(&self, source: &str, now_ms: i64) -> u64 {
        let entries = self.0.lock();
        let unauthorized =
            entries.iter().filter(|entry| entry.source == source && entry.status == 401);
        let recent = unauthorized.filter(|entry| now_ms - entry.last_ms < GROUP_WINDOW_MS);
        recent.map(|entry| entry.count).max().unwrap_or(0)
    }

    /// Newest first.
    pub fn list_entries(&self) -> Vec<RejectionEntry> {
        self.0.lock().iter().rev().cloned().collect()
    }
}
