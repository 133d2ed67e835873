//! The audit log of operator actions. An entry commits together with its action.

use hookonce_core::delivery::Seq;

use crate::backend::sql::values;
use crate::writer::transaction::Txn;
use crate::{Page, Result, Store};

const COLUMNS: &str = "seq, at_ms, actor, action, detail";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditEntry {
    pub seq: Seq,
    pub at_ms: i64,
    pub actor: String,
    pub action: String,
    pub detail: String,
}

impl Store {
    /// The same store, with its actions recorded as those of `actor`.
    pub fn with_actor(&self, actor: &'static str) -> Store {
        Store(self.0.clone(), actor)
    }

    /// Records an action that changes nothing in the store itself.
    pub async fn record_action(&self, action: &'static str, detail: String) -> Result<()> {
        let actor = self.1;
        self.run_write(move |txn| txn.insert_audit_entry(actor, action, &detail)).await
    }

    /// Newest first.
    pub async fn list_audit_entries(
        &self,
        before: Option<Seq>,
        count_max: usize,
    ) -> Result<Page<AuditEntry>> {
        self.run_read(move |sql| {
            let select =
                format!("SELECT {COLUMNS} FROM audit WHERE seq < ?1 ORDER BY seq DESC LIMIT ?2");
            let items = sql.collect_rows(
                &select,
                &values![before.unwrap_or(Seq::MAX), count_max],
                |row| {
                    Ok(AuditEntry {
                        seq: row.take_value()?,
                        at_ms: row.take_value()?,
                        actor: row.take_value()?,
                        action: row.take_value()?,
                        detail: row.take_value()?,
                    })
                },
            )?;
            Ok(Page { next: items.get(count_max - 1).map(|last| last.seq), items })
        })
        .await
    }
}

impl Txn<'_> {
    pub fn insert_audit_entry(&mut self, actor: &str, action: &str, detail: &str) -> Result<()> {
        let row = values![self.context.allocate_seq(), self.now_ms(), actor, action, detail];
        self.get_sql().insert_rows("audit", COLUMNS, &row)
    }

    /// Records an action on these events or deliveries, if there are any.
    pub fn audit_bulk_action(
        &mut self,
        actor: &str,
        action: &str,
        noun: &str,
        seqs: &[Seq],
    ) -> Result<()> {
        if seqs.is_empty() {
            return Ok(());
        }
        let numbers: Vec<_> = seqs.iter().map(Seq::to_string).collect();
        self.insert_audit_entry(actor, action, &format!("{noun} {}", numbers.join(", ")))
    }
}
