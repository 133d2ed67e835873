//! The number of consecutive signature failures of each source, counted across nodes and restarts.

use crate::backend::sql::Sql;
use crate::{Result, Store, build_corruption_error, metadata};

/// A source is failing at this count. The stored count stops here, so further unverified requests
/// cause no write until a verified one resets it.
const FAILURE_COUNT_MAX: u64 = 3;

/// What one node has observed at one source since its last update.
#[derive(Clone, Copy, Debug, Default)]
pub struct VerificationResults {
    pub has_success: bool,
    /// The failures after the last success.
    pub failure_count: u64,
}

impl Store {
    /// `source` is the source's stored name.
    pub async fn is_failing_signatures(&self, source: &str) -> Result<bool> {
        let name = get_metadata_name(source);
        Ok(self.run_read(move |sql| load_count(sql, &name)).await? >= FAILURE_COUNT_MAX)
    }

    /// Writes only if `results` change the stored count.
    pub async fn save_verification_results(
        &self,
        source: &str,
        results: VerificationResults,
    ) -> Result<()> {
        let name = get_metadata_name(source);
        let stored_count = self.run_read(move |sql| load_count(sql, &name)).await?;
        if results.apply_to(stored_count) == stored_count {
            return Ok(());
        }
        let name = get_metadata_name(source);
        self.run_write(move |txn| match results.apply_to(load_count(txn.get_sql(), &name)?) {
            0 => txn.delete_metadata(&name),
            count => txn.set_metadata(&name, &count.to_string()),
        })
        .await
    }
}

impl VerificationResults {
    /// Adds results that were observed after these.
    pub fn append_results(&mut self, later: VerificationResults) {
        self.has_success |= later.has_success;
        self.failure_count = later.apply_to(self.failure_count);
    }

    fn apply_to(self, earlier_count: u64) -> u64 {
        let earlier_count = if self.has_success { 0 } else { earlier_count };
        (earlier_count + self.failure_count).min(FAILURE_COUNT_MAX)
    }
}

fn load_count(sql: &mut dyn Sql, name: &str) -> Result<u64> {
    let Some(metadata) = metadata::load_metadata(sql, name)? else { return Ok(0) };
    metadata.value.parse().map_err(|_| build_corruption_error(&format!("fact `{name}`")))
}

fn get_metadata_name(source: &str) -> String {
    format!("signature_failures:{source}")
}
