//! Finds the pending deliveries whose attempts fail.

use hookonce_core::delivery::Seq;

use crate::backend::sql::values;
use crate::{Result, Store};

/// How many rows of the index `owed_due` are read at each position.
const SCAN_ROW_COUNT: usize = 1000;
/// One failure is reported once the first attempt is this old, since its retry may be far off.
const SINGLE_FAILURE_AGE_MS: i64 = 60_000;

impl Store {
    /// The pending deliveries to `destination` that have failed twice, or once a while ago, in
    /// ascending order. An expired lease counts as a failure. A long queue is sampled where failed
    /// deliveries collect: the longest overdue, the next to be retried, and the last to be retried.
    pub async fn list_failing_deliveries(
        &self,
        destination: &str,
        now_ms: i64,
    ) -> Result<Vec<Seq>> {
        let scan = |range: &str| {
            format!(
                "SELECT seq FROM (SELECT seq, attempts, unknown_outcomes, first_claimed_ms FROM owed
                    WHERE destination = ?1 AND state = 'pending' AND {range} LIMIT ?3) AS scanned
                WHERE attempts > 1 OR unknown_outcomes > 1 OR attempts = 1 AND first_claimed_ms < ?4"
            )
        };
        let scans = [
            "due_ms <= ?2 ORDER BY due_ms, seq",
            "due_ms > ?2 ORDER BY due_ms, seq",
            "due_ms > ?2 ORDER BY due_ms DESC, seq DESC",
        ];
        let select = scans.map(scan).join(" UNION ") + " ORDER BY seq";
        let destination = destination.to_owned();
        let claimed_before_ms = now_ms - SINGLE_FAILURE_AGE_MS;
        self.run_read(move |sql| {
            sql.query_column(
                &select,
                &values![&destination, now_ms, SCAN_ROW_COUNT, claimed_before_ms],
            )
        })
        .await
    }
}
