//! The lease that lets only one attempt at an unresolved call be in flight, across all nodes.
//!
//! The gateway need not store a rejection. A concurrent attempt under the same key could therefore create
//! the order after another caller has received `refused` and released the money.

use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use hookonce_core::delivery::Seq;
use serde::{Deserialize, Serialize};

use crate::writer::transaction::Txn;
use crate::{Result, build_corruption_error, metadata};

/// How long a lease that is never released blocks other attempts.
pub const CALL_LEASE_DURATION: Duration = Duration::from_secs(16);

/// Distinguishes this process from those that opened the embedded store before it.
static PROCESS_ID: LazyLock<u64> =
    LazyLock::new(|| UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64));

#[derive(Serialize, Deserialize)]
struct CallLease {
    token: Seq,
    process_id: u64,
}

impl Txn<'_> {
    pub(super) fn acquire_call_lease(&mut self, call_seq: Seq, token: Seq) -> Result<()> {
        let lease = serde_json::json!(CallLease { token, process_id: *PROCESS_ID });
        self.set_metadata(&get_metadata_name(call_seq), &lease.to_string())
    }

    pub(super) fn is_call_leased(&mut self, call_seq: Seq) -> Result<bool> {
        let Some((lease, acquired_ms)) = self.load_call_lease(call_seq)? else { return Ok(false) };
        // Only one process opens the embedded store, so another `process_id` has exited.
        let may_holder_run = self.is_shared() || lease.process_id == *PROCESS_ID;
        let age = Duration::from_millis(self.now_ms().abs_diff(acquired_ms));
        Ok(may_holder_run && age < CALL_LEASE_DURATION)
    }

    /// Returns whether `token` still held the lease, in which case no other attempt has begun since.
    pub(super) fn release_call_lease(&mut self, call_seq: Seq, token: Seq) -> Result<bool> {
        let is_held =
            self.load_call_lease(call_seq)?.is_some_and(|(lease, _)| lease.token == token);
        if is_held {
            self.delete_call_lease(call_seq)?;
        }
        Ok(is_held)
    }

    pub(super) fn delete_call_lease(&mut self, call_seq: Seq) -> Result<()> {
        self.delete_metadata(&get_metadata_name(call_seq))
    }

    /// Also returns when the lease was acquired.
    fn load_call_lease(&mut self, call_seq: Seq) -> Result<Option<(CallLease, i64)>> {
        let name = get_metadata_name(call_seq);
        let Some(metadata) = metadata::load_metadata(self.get_sql(), &name)? else {
            return Ok(None);
        };
        let lease = serde_json::from_str(&metadata.value);
        Ok(Some((
            lease.map_err(|_| build_corruption_error(&format!("fact `{name}`")))?,
            metadata.updated_ms,
        )))
    }
}

fn get_metadata_name(call_seq: Seq) -> String {
    format!("call_lease:{call_seq}")
}
