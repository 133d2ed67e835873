//! Reapplying the delivered effects that a destination's database lacks.

use std::sync::Arc;

use foldhash::HashSet;
use hookonce_core::delivery::{Delivery, DeliveryState, Seq};
use hookonce_core::rules::receipts::{ReceiptLink, RepairPlanner};
use hookonce_core::settings::{Destination, Route, Settings};
use hookonce_sql::{SqlEffect, SqlEffectOutcome, UserDatabase};

use super::{ReceiptError, load_link, open_database};
use crate::backend::sql::{Sql, values};
use crate::deliveries::leases::get_default_body;
use crate::{Result, Store, StoreError, deliveries, events};

const SCAN_PAGE_SIZE: usize = 5000;
/// Few enough that their bodies fit in memory together.
const APPLY_PAGE_SIZE: usize = 100;

#[derive(Debug, Default)]
pub struct RepairReport {
    /// The effects that were applied, or that a preview would apply, without their bodies.
    pub rebuilt: Vec<Delivery>,
    pub unrebuildable: Vec<UnrebuildableEffect>,
    /// How many the database lacks from before the given time.
    pub earlier_count: usize,
    /// How many deliveries it may lack, which have been pruned.
    pub pruned_count: i64,
    /// The hand-applied deliveries whose receipts it lacked. Their amounts count as present.
    pub hand_applied: Vec<Delivery>,
    /// It may lack effects whose deliveries the store lost, and knew only from their receipts.
    pub lacks_unrecorded: bool,
    /// The destination was paused for its database, and now lacks nothing.
    pub is_resumed: bool,
}

#[derive(Debug)]
pub struct UnrebuildableEffect {
    pub delivery: Delivery,
    pub cause: String,
}

struct Repair<'a> {
    store: &'a Store,
    settings: &'a Settings,
    destination: Arc<Destination>,
    database: UserDatabase,
    planner: RepairPlanner,
    report: RepairReport,
}

impl Store {
    /// Compares the deliveries that were completed since `since_ms` with the receipts. The default is the
    /// time when an operator last accepted the database. An interrupted run can be repeated.
    pub async fn repair_database(
        &self,
        name: &str,
        since_ms: Option<i64>,
        is_preview: bool,
    ) -> Result<RepairReport> {
        let settings = self.get_settings();
        let destination = settings.destinations.get(name).cloned();
        let destination = destination
            .ok_or_else(|| StoreError::NotFound(format!("there is no destination `{name}`")))?;
        let mut repair = Repair {
            store: self,
            settings: &settings,
            database: open_database(&destination)?,
            destination,
            planner: RepairPlanner::default(),
            report: RepairReport::default(),
        };
        repair
            .run_repair(since_ms, is_preview)
            .await
            .map_err(|error| error.into_store_error(name))?;
        let mut report = repair.report;
        if is_preview {
            return Ok(report);
        }
        let is_complete = report.unrebuildable.is_empty()
            && !report.lacks_unrecorded
            && report.earlier_count == 0
            && report.pruned_count == 0;
        let detail = format!("destination {name}, with {} effects applied", report.rebuilt.len());
        let name = name.to_owned();
        let actor = self.1;
        let finish = self.run_write(move |txn| {
            txn.insert_audit_entry(actor, "repair", &detail)?;
            Ok(is_complete && txn.relink_database(&name, false)?)
        });
        report.is_resumed = finish.await?;
        Ok(report)
    }
}

impl<'a> Repair<'a> {
    async fn run_repair(
        &mut self,
        since_ms: Option<i64>,
        is_preview: bool,
    ) -> Result<(), ReceiptError> {
        let verification =
            self.store.verify_link(&self.destination, &mut self.database, None).await?;
        let name = self.destination.name.clone();
        let link = self.store.run_read(move |sql| load_link(sql, &name)).await?.unwrap_or_default();
        self.report.lacks_unrecorded = link.may_lack_adopted_effects(verification.marker);
        // Without the marker, this is not the database as it was accepted.
        let accepted_ms = verification.marker.map_or(0, |_| link.accepted_ms);
        self.find_missing_effects(&link, since_ms.unwrap_or(link.accepted_ms), accepted_ms).await?;
        if !is_preview && link.is_database_behind {
            let name = self.destination.name.clone();
            self.store.run_write(move |txn| txn.record_repair_start(&name)).await?;
        }
        for seqs in self.planner.list_missing().chunks(APPLY_PAGE_SIZE) {
            let seqs = seqs.to_vec();
            let destination = self.destination.clone();
            let page =
                self.store.run_read(move |sql| load_sendable(sql, &destination, &seqs)).await?;
            self.apply_page(page, is_preview).await?;
        }
        Ok(())
    }

    /// The route of a delivered row that had a receipt, if it leads to this destination.
    fn find_route(&self, delivery: &Delivery) -> Option<&'a Route> {
        let route = self.settings.find_route(&delivery.route)?;
        let history = self.settings.get_history();
        let since_ms = history.routes.get(&route.name).and_then(|record| record.receipts_since_ms);
        let has_receipt = delivery.changed_ms >= since_ms.unwrap_or(0);
        (has_receipt && route.destination.name == self.destination.name).then_some(route)
    }

    /// What was delivered before `accepted_ms` counts as present.
    async fn find_missing_effects(
        &mut self,
        link: &ReceiptLink,
        since_ms: i64,
        accepted_ms: i64,
    ) -> Result<(), ReceiptError> {
        let counters = self.store.get_counters().await?;
        // Effects that came with a moved route are counted under other destinations.
        let name = self.destination.name.clone();
        let settings = self.settings;
        let is_counted = |other: &str| {
            !link.inherited_markers.is_empty()
                || settings.find_destination(other).is_some_and(|it| it.name == name)
        };
        let delivered = counters
            .list_counts(DeliveryState::Delivered.name())
            .filter(|(name, _)| is_counted(name));
        let mut pruned_count: i64 = delivered.map(|(_, count)| count).sum();
        // The database cannot lack what is older than a receipt that it has.
        let mut is_pruned_range_lacking = None;
        let mut after_seq = 0;
        loop {
            let mut page = self.store.run_read(move |sql| list_completed(sql, after_seq)).await?;
            let Some(last) = page.last() else { break };
            after_seq = last.seq;
            page.retain(|delivery| !delivery.is_cancelled());
            let is_delivered = |delivery: &Delivery| delivery.state == DeliveryState::Delivered;
            pruned_count -=
                page.iter().filter(|it| is_delivered(it) && is_counted(&it.destination)).count()
                    as i64;
            let page: Vec<_> =
                page.into_iter().filter_map(|it| Some((self.find_route(&it)?, it))).collect();
            let ids: Vec<_> = page.iter().map(|(_, delivery)| delivery.id.clone()).collect();
            let receipts =
                self.database.read_receipts(&ids).await.map_err(ReceiptError::Database)?;
            let applied_ids: HashSet<_> = receipts.iter().map(|receipt| &receipt.id).collect();
            for (route, delivery) in page {
                let has_receipt = applied_ids.contains(&delivery.id);
                let is_in_range = delivery.changed_ms >= since_ms;
                if !is_delivered(&delivery) {
                    self.report
                        .hand_applied
                        .extend((!has_receipt && is_in_range).then_some(delivery));
                    continue;
                }
                is_pruned_range_lacking
                    .get_or_insert(!has_receipt && delivery.changed_ms >= accepted_ms);
                if has_receipt || is_in_range {
                    self.planner.add_delivery(&delivery, route, has_receipt);
                } else if delivery.changed_ms >= accepted_ms {
                    self.report.earlier_count += 1;
                }
            }
        }
        if is_pruned_range_lacking.unwrap_or(link.is_database_behind) {
            self.report.pruned_count = pruned_count.max(0);
        }
        Ok(())
    }

    /// `page` has each delivery with its event's version. A transaction takes one delta of a balance
    /// at most, so that none follows a failed one.
    async fn apply_page(
        &mut self,
        page: Vec<(Delivery, Option<String>)>,
        is_preview: bool,
    ) -> Result<(), ReceiptError> {
        let mut batch: Vec<(Delivery, &Route, SqlEffect)> = Vec::new();
        for (mut delivery, version) in page {
            let Some(route) = self.find_route(&delivery) else { continue };
            let is_same_balance = |(other, ..): &(Delivery, _, _)| other.effect == delivery.effect;
            if delivery.amount.is_some() && batch.iter().any(is_same_balance) {
                self.apply_batch(std::mem::take(&mut batch), is_preview).await?;
            }
            let cause = match (self.planner.find_blocker(&delivery, route), delivery.body.take()) {
                (Some(blocker), _) => {
                    format!("it follows delivery {blocker}, which cannot be rebuilt")
                }
                (None, None) => "its body has been pruned or erased".into(),
                (None, Some(body)) => {
                    let effect = SqlEffect {
                        id: delivery.id.clone(),
                        total: delivery.amount.map(|amount| amount.total),
                        version: delivery.amount.and(version),
                        queries: route.queries.clone(),
                        body,
                    };
                    batch.push((delivery, route, effect));
                    continue;
                }
            };
            self.record_failure(delivery, route, cause);
        }
        self.apply_batch(batch, is_preview).await
    }

    async fn apply_batch(
        &mut self,
        batch: Vec<(Delivery, &Route, SqlEffect)>,
        is_preview: bool,
    ) -> Result<(), ReceiptError> {
        let outcomes = if is_preview {
            vec![SqlEffectOutcome::Applied; batch.len()]
        } else {
            let effects: Vec<_> = batch.iter().map(|(.., effect)| effect.clone()).collect();
            self.database.apply_effects(&effects, None).await.outcomes
        };
        for ((delivery, route, _), outcome) in batch.into_iter().zip(outcomes) {
            match outcome {
                SqlEffectOutcome::Applied | SqlEffectOutcome::AlreadyApplied => {
                    self.report.rebuilt.push(delivery)
                }
                SqlEffectOutcome::Failed(cause) | SqlEffectOutcome::Deferred(cause) => {
                    self.record_failure(delivery, route, cause);
                }
                SqlEffectOutcome::InDoubt { .. } | SqlEffectOutcome::DatabaseBehind => {
                    self.record_failure(delivery, route, "its receipt has another total".into());
                }
                SqlEffectOutcome::Unreachable { cause, .. } => {
                    return Err(ReceiptError::Database(cause));
                }
            }
        }
        Ok(())
    }

    fn record_failure(&mut self, delivery: Delivery, route: &Route, cause: String) {
        self.planner.record_failure(&delivery, route);
        self.report.unrebuildable.push(UnrebuildableEffect { delivery, cause });
    }
}

fn list_completed(sql: &mut dyn Sql, after_seq: Seq) -> Result<Vec<Delivery>> {
    let columns = deliveries::format_columns_without_body();
    let select = format!("SELECT {columns} FROM ended WHERE seq > ?1 ORDER BY seq LIMIT ?2");
    sql.collect_rows(&select, &values![after_seq, SCAN_PAGE_SIZE], deliveries::read_delivery)
}

/// Each delivery with the bytes that it sent as its `body`, if they are still stored, and with its
/// event's version.
fn load_sendable(
    sql: &mut dyn Sql,
    destination: &Destination,
    seqs: &[Seq],
) -> Result<Vec<(Delivery, Option<String>)>> {
    let mut page = Vec::new();
    for mut delivery in deliveries::find_deliveries(sql, seqs)? {
        let event = events::load_stored_event(sql, delivery.event)?;
        if delivery.body.is_none() && !delivery.is_erased {
            delivery.body = event.payload.map(|payload| get_default_body(destination, &payload));
        }
        delivery.history.clear();
        page.push((delivery, event.record.version));
    }
    Ok(page)
}
