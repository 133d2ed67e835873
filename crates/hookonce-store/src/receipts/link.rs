//! The stored side of each destination's link to its database.

use hookonce_core::rules::receipts::{LinkReport, ReceiptLink};
use hookonce_sql::DatabaseMarker;

use crate::backend::sql::{Sql, values};
use crate::writer::transaction::Txn;
use crate::{Result, metadata};

const METADATA_PREFIX: &str = "link:";

pub fn load_link(sql: &mut dyn Sql, destination: &str) -> Result<Option<ReceiptLink>> {
    metadata::load_json(sql, &format!("{METADATA_PREFIX}{destination}"))
}

/// The reason that is shown while a link pauses its destination.
pub fn describe_database_behind(destination: &str) -> String {
    format!(
        "its database lacks effects that were delivered, so it has gone back in time or `url` names another database. \
         Run `hookonce repair {destination}` to list and apply them, or `hookonce resume {destination}` if its tables are right as they are"
    )
}

/// Unique across stores, since several can share a database.
pub(super) fn generate_marker_id() -> String {
    let mut bytes = [0; 16];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has randomness");
    format!("marker_{:032x}", u128::from_be_bytes(bytes))
}

impl Txn<'_> {
    pub fn save_link(&mut self, destination: &str, link: &ReceiptLink) -> Result<()> {
        self.save_json_metadata(&format!("{METADATA_PREFIX}{destination}"), link)
    }

    pub fn delete_link(&mut self, destination: &str) -> Result<()> {
        self.delete_metadata(&format!("{METADATA_PREFIX}{destination}"))
    }

    pub fn load_or_build_link(&mut self, destination: &str) -> Result<ReceiptLink> {
        let build = || ReceiptLink { marker_id: generate_marker_id(), ..ReceiptLink::default() };
        Ok(load_link(self.get_sql(), destination)?.unwrap_or_else(build))
    }

    pub fn list_linked_destinations(&mut self) -> Result<Vec<String>> {
        let names: Vec<String> = self.get_sql().query_column(
            "SELECT name FROM facts WHERE substr(name, 1, length(?1)) = ?1",
            &values![METADATA_PREFIX],
        )?;
        Ok(names.iter().map(|name| name[METADATA_PREFIX.len()..].to_owned()).collect())
    }

    /// The marker for a transaction outside the dispatcher. Absent unless `report` is still valid.
    pub fn issue_marker(
        &mut self,
        destination: &str,
        report: Option<&LinkReport>,
    ) -> Result<Option<DatabaseMarker>> {
        let Some(mut link) = load_link(self.get_sql(), destination)? else { return Ok(None) };
        if !report.is_some_and(|report| link.apply_report(report)) {
            return Ok(None);
        }
        let marker = self.advance_stamp(&mut link);
        self.save_link(destination, &link)?;
        Ok(Some(marker))
    }

    /// The caller must save `link` in this transaction.
    pub fn advance_stamp(&mut self, link: &mut ReceiptLink) -> DatabaseMarker {
        link.stamp = self.context.allocate_seq().max(link.stamp + 1);
        let transaction_count_min = link.transaction_count;
        DatabaseMarker { id: link.marker_id.clone(), stamp: link.stamp, transaction_count_min }
    }

    pub(super) fn record_repair_start(&mut self, destination: &str) -> Result<()> {
        let link = self.load_or_build_link(destination)?;
        self.save_link(
            destination,
            &ReceiptLink { is_repair_started: link.is_database_behind, ..link },
        )
    }

    /// Treats a database that was found to be behind as complete. `is_accepted` means that an operator has
    /// accepted all missing effects. Returns whether the database had been found to be behind.
    pub fn relink_database(&mut self, destination: &str, is_accepted: bool) -> Result<bool> {
        let link = load_link(self.get_sql(), destination)?.filter(|link| link.is_database_behind);
        let Some(link) = link else { return Ok(false) };
        let mut successor = link.build_successor(generate_marker_id(), self.now_ms());
        if is_accepted {
            successor.accepted_ms = self.now_ms();
        }
        self.save_link(destination, &successor)?;
        self.notify_destination(destination);
        Ok(true)
    }
}
