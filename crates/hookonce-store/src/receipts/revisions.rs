//! Changes of a scope's state that leave no receipt: an import, a retirement, a new `version`.
//!
//! The store counts them, and the database gets one row for each. A store that finds a row beyond its count
//! has lost such a change, so the receipts alone do not determine its state.

use std::collections::BTreeSet;

use hookonce_core::key::Key;
use hookonce_sql::UserDatabase;

use super::ReceiptError;
use crate::backend::sql::Sql;
use crate::deliveries::leases::format_pause_name;
use crate::writer::transaction::Txn;
use crate::{Result, Store, metadata};

/// The revision counts of one scope.
pub struct ScopeRevisions {
    pub scope: String,
    stored_count: u64,
    /// The database has the rows up to this one.
    published_count: u64,
}

impl ScopeRevisions {
    pub fn is_store_behind(&self) -> bool {
        self.published_count > self.stored_count
    }

    /// Writes the rows that the database lacks.
    pub async fn publish_rows(&self, database: &mut UserDatabase) -> Result<(), ReceiptError> {
        for revision in self.published_count + 1..=self.stored_count {
            let id = format_row_id(&self.scope, revision);
            database.write_receipt(&id, None, None, true).await.map_err(ReceiptError::Database)?;
        }
        Ok(())
    }
}

impl Store {
    pub(super) async fn compare_revisions(
        &self,
        database: &mut UserDatabase,
        scopes: BTreeSet<String>,
    ) -> Result<Vec<ScopeRevisions>, ReceiptError> {
        let load_counts = move |sql: &mut dyn Sql| {
            let load = |scope: String| {
                let stored_count = load_count(sql, &scope)?;
                Ok(ScopeRevisions { scope, stored_count, published_count: 0 })
            };
            scopes.into_iter().map(load).collect::<Result<Vec<_>>>()
        };
        let mut scope_revisions = self.run_read(load_counts).await?;
        let ids: Vec<_> = (scope_revisions.iter())
            .flat_map(|revisions| {
                [revisions.stored_count, revisions.stored_count + 1]
                    .map(|revision| format_row_id(&revisions.scope, revision))
            })
            .collect();
        let rows = database.read_receipts(&ids).await.map_err(ReceiptError::Database)?;
        for revisions in &mut scope_revisions {
            let has_row = |revision| {
                rows.iter().any(|row| row.id == format_row_id(&revisions.scope, revision))
            };
            let candidates = [revisions.stored_count + 1, revisions.stored_count];
            revisions.published_count = candidates.into_iter().find(|it| has_row(*it)).unwrap_or(0);
            while revisions.is_store_behind() {
                let next_id = [format_row_id(&revisions.scope, revisions.published_count + 1)];
                if database
                    .read_receipts(&next_id)
                    .await
                    .map_err(ReceiptError::Database)?
                    .is_empty()
                {
                    break;
                }
                revisions.published_count += 1;
            }
        }
        Ok(scope_revisions)
    }
}

impl Txn<'_> {
    pub fn increment_revision(&mut self, scope: &str) -> Result<()> {
        let count = load_count(self.get_sql(), scope)? + 1;
        self.save_json_metadata(&format_metadata_name(scope), &count)
    }

    /// Pauses `destination`, and stores the database's count so that it is paused only once.
    pub(super) fn record_lost_revision(
        &mut self,
        destination: &str,
        revisions: &ScopeRevisions,
    ) -> Result<()> {
        let scope = &revisions.scope;
        let reason = format!(
            "the store went back in time and lost an import, a retirement or a change of `version` of route `{scope}`, so its keys and totals may be wrong. Repeat the import, or retire the route and import its state; then resume"
        );
        tracing::warn!(destination, reason, "the destination is paused");
        self.set_metadata(&format_pause_name(destination), &reason)?;
        self.save_json_metadata(&format_metadata_name(scope), &revisions.published_count)
    }
}

fn load_count(sql: &mut dyn Sql, scope: &str) -> Result<u64> {
    Ok(metadata::load_json(sql, &format_metadata_name(scope))?.unwrap_or(0))
}

fn format_metadata_name(scope: &str) -> String {
    format!("revision:{scope}")
}

fn format_row_id(scope: &str, revision: u64) -> String {
    format!("revision_{:016x}_{revision}", u64::from_be_bytes(Key::derive_id_suffix(&[scope])))
}
