//! Selects the deliveries to claim: the pending ones that are due, oldest first.
//!
//! While PostgreSQL holds an old snapshot, a queue's index keeps dead entries for every delivered row and
//! every lease. A claim must not scan those, or it would slow down for as long as the snapshot lasts.

use std::time::Instant;

use foldhash::HashMap;
use hookonce_core::delivery::Seq;

use crate::Result;
use crate::backend::sql::values;
use crate::deliveries::leases::SettleAndClaimRequest;
use crate::writer::transaction::Txn;

/// The minimum interval at which a claim ignores its cursor and scans the whole queue.
const CURSOR_TTL_MS_MIN: i64 = 5000;
/// The interval is this multiple of a full scan's duration, so that slow scans run less often.
const FULL_SCAN_INTERVAL_FACTOR: i64 = 100;
const CURSOR_TTL_MS_MAX: i64 = 60_000;

/// By destination.
#[derive(Default)]
pub struct ClaimCursors(HashMap<String, ClaimCursor>);

/// `due_ms` is never set in the past, so a claim can start where the last one ended.
#[derive(Clone, Copy)]
struct ClaimCursor {
    due_ms: i64,
    /// The time of the last full scan, from which the cursor is valid for `ttl_ms`.
    full_scan_ms: i64,
    ttl_ms: i64,
}

impl ClaimCursor {
    fn is_valid_at(&self, now_ms: i64) -> bool {
        now_ms >= self.due_ms && (0..self.ttl_ms).contains(&(now_ms - self.full_scan_ms))
    }
}

impl Txn<'_> {
    /// Returns the deliveries to claim, and the time of the next check.
    pub fn select_due_deliveries(
        &mut self,
        request: &SettleAndClaimRequest,
        cursors: &mut ClaimCursors,
    ) -> Result<(Vec<Seq>, Option<i64>)> {
        let name = &request.destination.name;
        let now_ms = self.now_ms();
        let started = Instant::now();
        let previous_cursor =
            cursors.0.get(name).copied().filter(|cursor| cursor.is_valid_at(now_ms));
        let select =
            "SELECT seq, due_ms, size FROM owed WHERE destination = ?1 AND state = 'pending'
            AND due_ms >= ?2 AND due_ms <= ?3 ORDER BY due_ms, seq LIMIT ?4";
        let due: Vec<(Seq, i64, usize)> = self.get_sql().collect_rows(
            select,
            &values![
                name,
                previous_cursor.map_or(0, |cursor| cursor.due_ms),
                now_ms,
                request.count_max + 1
            ],
            |row| Ok((row.take_value()?, row.take_value()?, row.take_value()?)),
        )?;
        let mut seqs = Vec::new();
        let mut bytes = 0;
        let mut next_due_ms = None;
        for (seq, due_ms, size) in due {
            bytes += size;
            if seqs.len() == request.count_max || bytes > request.bytes_max && !seqs.is_empty() {
                next_due_ms = Some(due_ms);
                break;
            }
            seqs.push(seq);
        }

        let is_shared = self.is_shared();
        let elapsed_ms = if is_shared { started.elapsed().as_millis() as i64 } else { 0 };
        let ttl_ms =
            (FULL_SCAN_INTERVAL_FACTOR * elapsed_ms).clamp(CURSOR_TTL_MS_MIN, CURSOR_TTL_MS_MAX);
        let cursor =
            previous_cursor.unwrap_or(ClaimCursor { due_ms: 0, full_scan_ms: now_ms, ttl_ms });
        cursors
            .0
            .insert(name.clone(), ClaimCursor { due_ms: next_due_ms.unwrap_or(now_ms), ..cursor });

        // The nodes of a cluster poll, so they skip this query, which would scan the dead lease entries.
        if next_due_ms.is_none() && !is_shared {
            let select = "SELECT min(due_ms) FROM owed WHERE destination = ?1 AND state = 'pending' AND due_ms > ?2";
            next_due_ms = self.get_sql().query_scalar(select, &values![name, now_ms])?;
        }
        // A small clock regression could leave a delivery behind the cursor, so schedule one more full
        // scan.
        let recheck_ms = previous_cursor.map(|cursor| cursor.full_scan_ms + cursor.ttl_ms);
        Ok((seqs, next_due_ms.into_iter().chain(recheck_ms).min()))
    }
}
