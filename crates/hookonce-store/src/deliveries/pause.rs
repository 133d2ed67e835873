//! Pausing and resuming a destination.

use hookonce_core::rules::receipts::ReceiptLink;

use crate::backend::sql::Sql;
use crate::deliveries::leases::format_pause_name;
use crate::receipts::{describe_database_behind, load_link};
use crate::{Result, Store, StoreError, metadata};

/// A database that is behind pauses its destination regardless of any other reason.
pub fn load_pause_reason(
    sql: &mut dyn Sql,
    destination: &str,
    link: Option<&ReceiptLink>,
) -> Result<Option<String>> {
    if link.is_some_and(|link| link.is_database_behind) {
        return Ok(Some(describe_database_behind(destination)));
    }
    Ok(metadata::load_metadata(sql, &format_pause_name(destination))?
        .map(|metadata| metadata.value))
}

impl Store {
    /// Pauses a destination for a reason, or resumes it. Returns whether that has accepted a
    /// database which lacks effects.
    pub async fn set_paused(&self, destination: String, reason: Option<String>) -> Result<bool> {
        let actor = self.1;
        self.run_write(move |txn| {
            if !txn.settings.destinations.contains_key(&destination) {
                return Err(StoreError::NotFound(format!(
                    "there is no destination `{destination}`"
                )));
            }
            txn.notify_destination(&destination);
            let subject = format!("destination {destination}");
            if let Some(reason) = reason {
                txn.insert_audit_entry(actor, "pause", &subject)?;
                txn.set_metadata(&format_pause_name(&destination), &reason)?;
                return Ok(false);
            }
            let is_accepted = txn.relink_database(&destination, true)?;
            let action = if is_accepted { "resume, accepting its database" } else { "resume" };
            txn.insert_audit_entry(actor, action, &subject)?;
            txn.record_resume_after_lost_period(&destination)?;
            txn.delete_metadata(&format_pause_name(&destination))?;
            Ok(is_accepted)
        })
        .await
    }

    pub async fn is_database_behind(&self, destination: &str) -> Result<bool> {
        let name = destination.to_owned();
        let link = self.run_read(move |sql| load_link(sql, &name)).await?;
        Ok(link.is_some_and(|link| link.is_database_behind))
    }

    /// Why the destination is paused.
    pub async fn get_pause_reason(&self, destination: &str) -> Result<Option<String>> {
        let has_receipts =
            self.get_settings().find_destination(destination).is_some_and(|it| it.has_receipts());
        let name = destination.to_owned();
        self.run_read(move |sql| {
            let link = if has_receipts { load_link(sql, &name)? } else { None };
            load_pause_reason(sql, &name, link.as_ref())
        })
        .await
    }
}
