//! The link between a store and one destination's database, which detects a rollback of either.
//!
//! The database has a marker row for the link. Each effect transaction increments its count and
//! raises its stamp to a number that the store committed beforehand. So a stamp that the store never
//! issued shows that the store is behind, and a count below one that the store has recorded shows
//! that the database is. Each link has its own marker, so gateways can share a database.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::delivery::Seq;

/// The store's side. Its JSON form is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReceiptLink {
    pub marker_id: String,
    /// The highest stamp issued.
    pub stamp: Seq,
    /// The highest count that the marker is known to have reached.
    pub transaction_count: i64,
    /// The marker exists, and the store has been compared with the receipts.
    pub is_established: bool,
    /// The database had effects of this store when the link was established.
    pub has_earlier_effects: bool,
    /// The scopes that the store has been compared in.
    pub scopes: BTreeSet<String>,
    /// The markers of destinations from which routes have moved here.
    pub inherited_markers: Vec<ExpectedReceipt>,
    /// The first free index in the database's list of links. Once it is taken, another store has
    /// linked to the database, and that may be a successor of this one.
    pub next_link_index: u64,
    /// The stamp when the store last adopted receipts, whose deliveries it does not have.
    pub adopted_stamp: Option<Seq>,
    pub is_database_behind: bool,
    /// A repair may have written the probed receipts and not all others, so only a relink ends the pause.
    pub is_repair_started: bool,
    /// When an operator last accepted the database as it was.
    pub accepted_ms: i64,
    /// The database is not probed for deliveries that were completed before this time.
    pub verified_ms: i64,
}

/// A row that the database must have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpectedReceipt {
    pub id: String,
    pub repeats_min: i64,
}

/// The database's side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkerState {
    pub stamp: Seq,
    pub transaction_count: i64,
}

/// What a node that has verified a link has seen of it since.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkReport {
    /// False once its connection has failed, until it verifies again.
    pub is_verified: bool,
    pub marker_id: String,
    pub stamp: Seq,
    pub transaction_count: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkStatus {
    pub is_store_behind: bool,
    pub is_database_behind: bool,
}

impl ReceiptLink {
    /// The id of the row that records the database's link number `index`.
    pub fn format_index_id(index: u64) -> String {
        format!("link_{index}")
    }

    /// `self` must be read before `marker`, and `latest_stamp` after it, because other nodes advance
    /// both sides meanwhile.
    pub fn compare_marker(&self, marker: Option<MarkerState>, latest_stamp: Seq) -> LinkStatus {
        match marker {
            Some(marker) => LinkStatus {
                is_store_behind: marker.stamp > latest_stamp,
                is_database_behind: marker.transaction_count < self.transaction_count,
            },
            None => LinkStatus { is_store_behind: false, is_database_behind: self.has_effects() },
        }
    }

    pub fn has_effects(&self) -> bool {
        self.transaction_count > 0 || (self.has_earlier_effects && !self.scopes.is_empty())
    }

    /// Records a node's report, and returns whether that node may continue without verifying again.
    pub fn apply_report(&mut self, report: &LinkReport) -> bool {
        if report.marker_id != self.marker_id || report.stamp > self.stamp {
            return false;
        }
        self.transaction_count = self.transaction_count.max(report.transaction_count);
        report.is_verified && self.is_established && !self.is_database_behind
    }

    /// The link that replaces this one when the database is taken as complete at `now_ms`.
    pub fn build_successor(&self, marker_id: String, now_ms: i64) -> ReceiptLink {
        ReceiptLink {
            marker_id,
            adopted_stamp: self.adopted_stamp.map(|_| 0),
            accepted_ms: self.accepted_ms,
            verified_ms: now_ms,
            ..ReceiptLink::default()
        }
    }

    /// Whether the database may have lost effects that the store knew only from their receipts.
    pub fn may_lack_adopted_effects(&self, marker: Option<MarkerState>) -> bool {
        let is_lost = |adopted_stamp| marker.is_none_or(|marker| marker.stamp < adopted_stamp);
        self.is_database_behind && self.adopted_stamp.is_some_and(is_lost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marker_shows_which_side_is_behind() {
        let link = ReceiptLink { stamp: 50, transaction_count: 4, ..ReceiptLink::default() };
        for (marker, expected) in [
            (Some((50, 4)), (false, false)),
            // A crash came between a commit in the database and its record in the store.
            (Some((50, 5)), (false, false)),
            (Some((51, 5)), (true, false)),
            (Some((50, 3)), (false, true)),
            (Some((90, 3)), (true, true)),
            (None, (false, true)),
        ] {
            let marker =
                marker.map(|(stamp, transaction_count)| MarkerState { stamp, transaction_count });
            let status = link.compare_marker(marker, link.stamp);
            assert_eq!((status.is_store_behind, status.is_database_behind), expected, "{marker:?}");
        }
        assert!(!ReceiptLink::default().compare_marker(None, 0).is_database_behind);
    }
}
