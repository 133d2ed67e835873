//! Operator actions. Each loads state, calls `core::rules::operator`, and commits with its audit row.
//!
//! Many items share one transaction, so each is rejected, if at all, before any of it is written.

mod actions;
pub mod audit;
mod receipt_queries;
mod replay;
mod reroute;
mod rollback;

use hookonce_core::delivery::{Delivery, Seq};
use hookonce_core::settings::{Route, Settings};

use crate::{Result, StoreError};

#[derive(Debug, Default)]
pub struct ActionReport {
    pub succeeded: Vec<Seq>,
    /// Each with the cause and the remedy.
    pub rejected: Vec<(Seq, String)>,
    /// The deliveries that were created.
    pub created: Vec<Seq>,
}

impl ActionReport {
    /// Records `seq` as succeeded or rejected. Any other error aborts the transaction.
    pub(crate) fn record_result<T>(&mut self, seq: Seq, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(StoreError::Rejected(cause) | StoreError::NotFound(cause)) => {
                self.rejected.push((seq, cause));
                Ok(None)
            }
            result => result.inspect(|_| self.succeeded.push(seq)).map(Some),
        }
    }

    /// Converts a rejection into an error.
    pub fn require_success(mut self) -> Result<ActionReport> {
        self.rejected.pop().map_or(Ok(self), |(_, cause)| Err(StoreError::Rejected(cause)))
    }
}

pub fn find_route<'a>(settings: &'a Settings, delivery: &Delivery) -> Result<&'a Route> {
    settings.find_route(&delivery.route).ok_or_else(|| {
        StoreError::Rejected(format!(
            "route `{}` of delivery {} is no longer in the settings; put it back, or discard the delivery",
            delivery.route, delivery.seq
        ))
    })
}
