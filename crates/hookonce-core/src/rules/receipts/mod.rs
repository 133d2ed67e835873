//! Decisions that compare a store with the receipts of a `sql` destination, which are the authority.

mod link;
mod lost_period;
mod recovery;
mod repair;

pub use link::{ExpectedReceipt, LinkReport, LinkStatus, MarkerState, ReceiptLink};
pub use lost_period::LostPeriod;
pub use recovery::{
    DeltaReceipt, OrdinalIndex, RecoveryPlan, StoredDelta, is_outdated, plan_balance_recovery,
};
pub use repair::RepairPlanner;

const MANUALLY_APPLIED_PREFIX: &str = "hand_applied:";
const DISCARDED_PREFIX: &str = "discarded:";

/// What a receipt records. It is stored as a prefix of the receipt's `version`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiptKind {
    /// The route's statements ran.
    Applied,
    ManuallyApplied,
    /// The delta was discarded as not applied. In place of a version, it has the number of deltas
    /// that its balance had issued by then.
    Discarded,
}

impl ReceiptKind {
    pub fn format_version(self, version: Option<&str>) -> Option<String> {
        let prefix = match self {
            ReceiptKind::Applied => return version.map(String::from),
            ReceiptKind::ManuallyApplied => MANUALLY_APPLIED_PREFIX,
            ReceiptKind::Discarded => DISCARDED_PREFIX,
        };
        Some(format!("{prefix}{}", version.unwrap_or_default()))
    }

    /// Splits what [`format_version`](Self::format_version) wrote.
    pub fn parse_version(stored: &str) -> (ReceiptKind, &str) {
        if let Some(version) = stored.strip_prefix(MANUALLY_APPLIED_PREFIX) {
            return (ReceiptKind::ManuallyApplied, version);
        }
        match stored.strip_prefix(DISCARDED_PREFIX) {
            Some(version) => (ReceiptKind::Discarded, version),
            None => (ReceiptKind::Applied, stored),
        }
    }
}
