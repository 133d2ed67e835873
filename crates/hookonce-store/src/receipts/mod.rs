//! Keeping the store and the receipts of its `sql` destinations in agreement.

mod link;
mod lost_period;
mod manually_applied;
mod recovery;
mod repair;
mod restored_scopes;
mod revisions;
mod verification;

use hookonce_core::rules::receipts::ReceiptKind;
use hookonce_core::settings::{Destination, DestinationConfig};
use hookonce_sql::{SqlEffect, UserDatabase};
pub use link::{describe_database_behind, load_link};
pub use lost_period::format_lost_period_name;
pub use recovery::RecoveryReport;
pub use repair::{RepairReport, UnrebuildableEffect};
pub use verification::LinkVerification;

use crate::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum ReceiptError {
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The destination's database cannot be reached or read.
    #[error("{0}")]
    Database(String),
}

impl ReceiptError {
    pub(crate) fn into_store_error(self, destination: &str) -> StoreError {
        match self {
            ReceiptError::Store(error) => error,
            ReceiptError::Database(cause) => StoreError::Rejected(format!(
                "the receipts of destination `{destination}` cannot be read: {cause}"
            )),
        }
    }
}

/// Nothing is connected yet.
pub fn open_database(destination: &Destination) -> Result<UserDatabase, StoreError> {
    let DestinationConfig::Sql(sql) = &destination.target else {
        return Err(StoreError::Rejected(format!(
            "destination `{}` has no receipts, since its type is not `sql`",
            destination.name
        )));
    };
    UserDatabase::from_destination(destination, sql)
        .map_err(|error| StoreError::Rejected(error.to_string()))
}

/// An effect without statements writes only its receipt.
pub fn build_empty_effect(
    id: String,
    total: Option<i64>,
    kind: ReceiptKind,
    detail: Option<&str>,
) -> SqlEffect {
    let body = bytes::Bytes::from_static(b"{}");
    SqlEffect { id, total, version: kind.format_version(detail), queries: Default::default(), body }
}
