//! Writing a planned settings change.

use hookonce_core::delivery::{DeliveryState, Seq};
use hookonce_core::rules::receipts::ExpectedReceipt;
use hookonce_core::rules::settings_change::{MovedRoute, SettingsPlan, StoredState};

use super::state::{HISTORY_METADATA_NAME, OUTSTANDING_STATES};
use crate::backend::sql::values;
use crate::counters::{EVENT_COUNTER, ISSUED_COUNTER, StoredCounters};
use crate::deliveries::leases::format_pause_name;
use crate::deliveries::{self, COLUMNS};
use crate::receipts::{format_lost_period_name, load_link};
use crate::writer::transaction::Txn;
use crate::{Result, metadata};

const RETIREMENT_PAGE_SIZE: usize = 500;

impl Txn<'_> {
    pub(super) fn apply_settings_plan(
        &mut self,
        plan: &SettingsPlan,
        state: &StoredState,
    ) -> Result<()> {
        let counters = StoredCounters::load_counters(self.get_sql())?;
        for source in &plan.retired_sources {
            self.counters.add_count(
                EVENT_COUNTER,
                source,
                -counters.get_count(EVENT_COUNTER, source),
            );
        }
        for scope in &plan.retired_scopes {
            self.counters.add_count(
                ISSUED_COUNTER,
                scope,
                -counters.get_count(ISSUED_COUNTER, scope),
            );
            // A route that is re-added under this name has missed events, so it starts as a new route.
            let delete = "DELETE FROM facts WHERE substr(name, 1, length(?1)) = ?1";
            self.get_sql().execute_statement(delete, &values![&format!("started:{scope}:")])?;
        }
        for name in plan.started_names.iter().filter(|name| !state.started_names.contains(*name)) {
            self.set_metadata(name, "")?;
        }
        plan.revised_scopes.iter().try_for_each(|scope| self.increment_revision(scope))?;
        plan.moved_routes.iter().try_for_each(|moved| self.record_move(moved))?;
        for (old_name, new_name) in &plan.renamed_destinations {
            self.rename_destination(old_name, new_name, &counters)?;
        }
        self.rename_outstanding_routes(plan)?;
        plan.retired_destinations.iter().try_for_each(|name| self.retire_destination(name))?;
        self.drop_unused_links()?;
        if state.history.is_none() {
            self.mark_waiting_dry_runs()?;
            self.get_sql()
                .execute_statement("DELETE FROM facts WHERE name LIKE 'database:%'", &[])?;
        }
        if state.history.as_ref() != Some(&plan.history) {
            self.save_json_metadata(HISTORY_METADATA_NAME, &plan.history)?;
        }
        Ok(())
    }

    /// A route's state reflects what the previous destination received. A new destination that lacks those
    /// effects would still receive their reversals.
    fn record_move(&mut self, moved: &MovedRoute) -> Result<()> {
        if let Some(reason) = &moved.pause_reason {
            return self.set_metadata(&format_pause_name(&moved.destination), reason);
        }
        let previous = load_link(self.get_sql(), &moved.previous_destination)?;
        let Some(previous) = previous else { return Ok(()) };
        let mut link = self.load_or_build_link(&moved.destination)?;
        if previous.has_effects() {
            let repeats_min = previous.transaction_count;
            link.inherited_markers.push(ExpectedReceipt { id: previous.marker_id, repeats_min });
        }
        link.inherited_markers.extend(previous.inherited_markers);
        self.save_link(&moved.destination, &link)
    }

    fn rename_destination(
        &mut self,
        old_name: &str,
        new_name: &str,
        counters: &StoredCounters,
    ) -> Result<()> {
        if OUTSTANDING_STATES.iter().any(|state| counters.get_delivery_count(old_name, *state) != 0)
        {
            let update = "UPDATE owed SET destination = ?2 WHERE destination = ?1";
            self.get_sql().execute_statement(update, &values![old_name, new_name])?;
        }
        for state in OUTSTANDING_STATES
            .into_iter()
            .chain([DeliveryState::Delivered, DeliveryState::Discarded])
        {
            self.counters.add_count(
                state.name(),
                old_name,
                -counters.get_delivery_count(old_name, state),
            );
            self.counters.add_count(
                state.name(),
                new_name,
                counters.get_delivery_count(old_name, state),
            );
        }
        for format_name in [format_pause_name, format_lost_period_name] {
            if let Some(metadata) = metadata::load_metadata(self.get_sql(), &format_name(old_name))?
            {
                self.set_metadata(&format_name(new_name), &metadata.value)?;
                self.delete_metadata(&format_name(old_name))?;
            }
        }
        if let Some(link) = load_link(self.get_sql(), old_name)? {
            self.save_link(new_name, &link)?;
            self.delete_link(old_name)?;
        }
        Ok(())
    }

    /// Otherwise a new route that reuses a former name would run its statements on these deliveries.
    fn rename_outstanding_routes(&mut self, plan: &SettingsPlan) -> Result<()> {
        // In two passes, since one route's new name can be another's old one. No name has a colon.
        let update = "UPDATE owed SET route = ?2 WHERE route = ?1";
        for (old_name, new_name) in &plan.renamed_routes {
            self.get_sql()
                .execute_statement(update, &values![old_name, &format!(":{new_name}")])?;
        }
        for new_name in plan.renamed_routes.values() {
            self.get_sql()
                .execute_statement(update, &values![&format!(":{new_name}"), new_name])?;
        }
        Ok(())
    }

    /// Newest first, so that a correction is issued only where a later delta has been applied.
    fn retire_destination(&mut self, name: &str) -> Result<()> {
        const REASON: &str = "its destination was retired";
        let select = format!(
            "SELECT {COLUMNS} FROM owed WHERE seq < ?2 AND destination = ?1 ORDER BY seq DESC LIMIT ?3"
        );
        let mut before_seq = Seq::MAX;
        loop {
            let bounds = values![name, before_seq, RETIREMENT_PAGE_SIZE];
            let mut rows =
                self.get_sql().collect_rows(&select, &bounds, deliveries::read_delivery)?;
            let Some(last) = rows.last() else { return Ok(()) };
            before_seq = last.seq;
            let deltas: Vec<_> =
                rows.extract_if(.., |row| row.get_issued_amount().is_some()).collect();
            self.discard_deliveries(rows, REASON)?;
            for delta in deltas {
                // Rolling back another delta can have superseded this one.
                if let Some(delta) =
                    deliveries::load_outstanding(self.get_sql(), &[delta.seq])?.pop()
                {
                    self.roll_back_delta(&delta, REASON)?;
                }
            }
        }
    }

    /// A database needs no receipts for scopes that are no longer routed to it, so it may be emptied.
    fn drop_unused_links(&mut self) -> Result<()> {
        let settings = self.settings.clone();
        for name in self.list_linked_destinations()? {
            let mut link = self.load_or_build_link(&name)?;
            let scope_count = link.scopes.len();
            link.scopes.retain(|scope| {
                settings
                    .iter_routes_to(&name)
                    .any(|route| route.scope == *scope && route.destination.has_receipts())
            });
            if link.scopes.len() == scope_count {
                continue;
            }
            if link.scopes.is_empty() && link.inherited_markers.is_empty() {
                self.delete_link(&name)?;
            } else {
                self.save_link(&name, &link)?;
            }
        }
        Ok(())
    }

    /// Format 1 did not record which deliveries were created during a dry run.
    fn mark_waiting_dry_runs(&mut self) -> Result<()> {
        let update = "UPDATE owed SET is_dry_run = 1 WHERE awaits IS NOT NULL AND destination = ?1";
        for destination in self.settings.clone().destinations.values().filter(|it| it.is_dry_run())
        {
            self.get_sql().execute_statement(update, &values![&destination.name])?;
        }
        Ok(())
    }
}
