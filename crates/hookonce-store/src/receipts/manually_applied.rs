//! Writes the receipts of manually applied deliveries to a newly linked database that lacks them. Format 1
//! wrote none, and a database that was rolled back may have lost them.

use std::sync::Arc;

use hookonce_core::delivery::Seq;
use hookonce_core::rules::receipts::ReceiptKind;
use hookonce_core::settings::{Destination, Settings};
use hookonce_sql::{SqlEffect, SqlEffectOutcome, UserDatabase};

use super::{ReceiptError, build_empty_effect};
use crate::backend::sql::{Sql, values};
use crate::{Result, Store};

const PAGE_SIZE: usize = 500;

impl Store {
    pub(super) async fn publish_hand_applied(
        &self,
        settings: &Arc<Settings>,
        destination: &Destination,
        database: &mut UserDatabase,
    ) -> Result<(), ReceiptError> {
        let mut after_seq = 0;
        loop {
            let page = self.run_read(move |sql| list_hand_applied(sql, after_seq)).await?;
            let Some((last_seq, ..)) = page.last() else { return Ok(()) };
            after_seq = *last_seq;
            let is_own = |name: &str| {
                settings.find_route(name).is_some_and(|it| it.destination.name == destination.name)
            };
            let own = page.into_iter().filter(|(_, route, _)| is_own(route));
            let effects: Vec<_> = own.map(|(.., effect)| effect).collect();
            for outcome in database.apply_effects(&effects, None).await.outcomes {
                if let SqlEffectOutcome::Failed(cause)
                | SqlEffectOutcome::Deferred(cause)
                | SqlEffectOutcome::Unreachable { cause, .. } = outcome
                {
                    return Err(ReceiptError::Database(cause));
                }
            }
        }
    }
}

/// Each delivery's number and route, with its receipt.
fn list_hand_applied(sql: &mut dyn Sql, after_seq: Seq) -> Result<Vec<(Seq, String, SqlEffect)>> {
    let select =
        "SELECT seq, route, id, total, (SELECT version FROM events WHERE events.seq = ended.event)
        FROM ended WHERE reason_code = 'applied_by_hand' AND seq > ?1 ORDER BY seq LIMIT ?2";
    sql.collect_rows(select, &values![after_seq, PAGE_SIZE], |row| {
        let seq = row.take_value()?;
        let route = row.take_value()?;
        let id = row.take_value()?;
        let total = row.take_value()?;
        let version: Option<String> = row.take_value()?;
        Ok((
            seq,
            route,
            build_empty_effect(id, total, ReceiptKind::ManuallyApplied, version.as_deref()),
        ))
    })
}
