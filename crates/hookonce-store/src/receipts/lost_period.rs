//! The stored [`LostPeriod`] of each destination that may count a duplicate.

use std::sync::Arc;

use foldhash::HashMap;
use hookonce_core::delivery::{Delivery, Seq};
use hookonce_core::rules::receipts::LostPeriod;

use crate::backend::sql::values;
use crate::writer::transaction::Txn;
use crate::{Result, StoredEvent, metadata};

pub fn format_lost_period_name(destination: &str) -> String {
    format!("lost_period:{destination}")
}

impl Txn<'_> {
    pub fn record_lost_period(&mut self, period: LostPeriod) -> Result<()> {
        let settings = self.settings.clone();
        for destination in settings.destinations.values().filter(|it| it.may_count_duplicates()) {
            self.save_json_metadata(&format_lost_period_name(&destination.name), &period)?;
        }
        Ok(())
    }

    pub fn record_resume_after_lost_period(&mut self, destination: &str) -> Result<()> {
        let name = format_lost_period_name(destination);
        let period: Option<LostPeriod> = metadata::load_json(self.get_sql(), &name)?;
        let Some(period) = period else { return Ok(()) };
        let resumed_ms = period.resumed_ms.or(Some(self.now_ms()));
        self.save_json_metadata(&name, &LostPeriod { resumed_ms, ..period })
    }

    /// Gives an unknown outcome to each of `deliveries` that the lost store may have sent.
    pub fn mark_possibly_sent(
        &mut self,
        destination: &str,
        deliveries: &mut [Delivery],
        events: &HashMap<Seq, Arc<StoredEvent>>,
    ) -> Result<()> {
        let period: Option<LostPeriod> =
            metadata::load_json(self.get_sql(), &format_lost_period_name(destination))?;
        let Some(period) = period else { return Ok(()) };
        for delivery in deliveries {
            let send_ms = events.get(&delivery.event).and_then(|event| {
                period.find_earliest_send_ms(
                    delivery,
                    event.record.time_ms,
                    event.record.received_ms,
                )
            });
            if send_ms.is_some() {
                let update =
                    "UPDATE owed SET unknown_outcomes = 1, first_claimed_ms = ?2 WHERE seq = ?1";
                self.get_sql().execute_statement(update, &values![delivery.seq, send_ms])?;
                delivery.unknown_outcome_count = 1;
                delivery.first_claimed_ms = send_ms;
            }
        }
        Ok(())
    }
}
