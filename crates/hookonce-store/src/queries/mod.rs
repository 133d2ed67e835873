//! Read paths for the admin API: lists, search and reconciliation.

pub mod listing;
pub mod reconciliation;
pub mod search;
