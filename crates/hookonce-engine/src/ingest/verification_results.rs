//! Buffers whether each source's requests verify, so that no request waits for or causes a write.

use std::collections::BTreeMap;
use std::time::Duration;

use hookonce_store::{Store, VerificationResults};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Bounds the writes for one source, however verified and forged requests alternate.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// A flush is abandoned after this time, so that a stalled store delays neither `status` nor a stop.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct VerificationBuffer {
    /// By the source's stored name.
    unsaved: Mutex<BTreeMap<String, VerificationResults>>,
    /// Keeps concurrent flushes in order.
    flush_lock: tokio::sync::Mutex<()>,
}

impl VerificationBuffer {
    pub fn record_success(&self, source: &str) {
        self.append_results(source, VerificationResults { has_success: true, failure_count: 0 });
    }

    pub fn record_failure(&self, source: &str) {
        self.append_results(source, VerificationResults { has_success: false, failure_count: 1 });
    }

    pub async fn flush_until_cancelled(&self, store: &Store, stop: &CancellationToken) {
        while stop.run_until_cancelled(tokio::time::sleep(FLUSH_INTERVAL)).await.is_some() {
            self.flush_results(store).await;
        }
    }

    /// Results that cannot be saved stay buffered.
    pub async fn flush_results(&self, store: &Store) {
        let deadline = tokio::time::Instant::now() + FLUSH_TIMEOUT;
        let Ok(_guard) = tokio::time::timeout_at(deadline, self.flush_lock.lock()).await else {
            return;
        };
        let sources: Vec<_> = self.unsaved.lock().keys().cloned().collect();
        for source in sources {
            let Some(mut results) = self.unsaved.lock().remove(&source) else { continue };
            let save = store.save_verification_results(&source, results);
            if !matches!(tokio::time::timeout_at(deadline, save).await, Ok(Ok(()))) {
                let mut unsaved = self.unsaved.lock();
                results.append_results(unsaved.remove(&source).unwrap_or_default());
                unsaved.insert(source, results);
                return;
            }
        }
    }

    fn append_results(&self, source: &str, results: VerificationResults) {
        let mut unsaved = self.unsaved.lock();
        // Not `entry`, which would allocate the key for every request.
        match unsaved.get_mut(source) {
            Some(earlier) => earlier.append_results(results),
            None => _ = unsaved.insert(source.into(), results),
        }
    }
}
