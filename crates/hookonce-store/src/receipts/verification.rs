//! Detects, on a connection to a destination's database, whether either side was rolled back.

use std::collections::BTreeSet;
use std::sync::Arc;

use hookonce_core::delivery::{DeliveryState, Seq};
use hookonce_core::rules::receipts::{ExpectedReceipt, LinkReport, MarkerState, ReceiptLink};
use hookonce_core::settings::{Destination, Settings};
use hookonce_sql::UserDatabase;

use super::revisions::ScopeRevisions;
use super::{ReceiptError, RecoveryReport, describe_database_behind, load_link};
use crate::backend::sql::{Sql, values};
use crate::writer::transaction::Txn;
use crate::{Result, Store, StoreError, StoredCounters};

/// A scope that is new to a link is probed with this many of each route's latest deliveries.
const PROBE_COUNT: usize = 5;
/// The probes are selected from this many of the latest sequence numbers.
const PROBE_RANGE: Seq = 500_000;
const INDEX_PAGE_SIZE: u64 = 64;

#[derive(Debug)]
pub struct LinkVerification {
    /// It is not verified if the database is behind.
    pub report: LinkReport,
    /// The store had been rolled back, and has recovered from the receipts.
    pub was_store_behind: bool,
    pub recovery: RecoveryReport,
    pub marker: Option<MarkerState>,
}

/// What the database showed, to be recorded in the link.
struct Comparison {
    marker_id: String,
    marker: Option<MarkerState>,
    was_store_behind: bool,
    is_database_behind: bool,
    scopes: BTreeSet<String>,
    revisions: Vec<ScopeRevisions>,
    next_link_index: u64,
    has_adopted_receipts: bool,
    /// The store's last sequence number before the recovery.
    last_seq: Seq,
}

impl Store {
    /// Reads only a few receipts, unless the store is behind or has not seen this database before.
    /// `previous` is what this node last knew. Dropping the future is as safe as a crash.
    pub async fn verify_link(
        &self,
        destination: &Arc<Destination>,
        database: &mut UserDatabase,
        previous: Option<LinkReport>,
    ) -> Result<LinkVerification, ReceiptError> {
        let settings = self.get_settings();
        // After a reload, a connection to the previous `url` says nothing about the link.
        let current = settings.destinations.get(&destination.name);
        if !current.is_some_and(|current| Arc::ptr_eq(current, destination)) {
            return Err(StoreError::Outdated.into());
        }
        let (link, last_seq) = self.prepare_link(destination, previous).await?;
        let expected = self.list_expected_receipts(&settings, destination, &link).await?;
        let next_index_id = ReceiptLink::format_index_id(link.next_link_index);
        let mut ids: Vec<_> = expected.iter().map(|receipt| receipt.id.clone()).collect();
        ids.extend([link.marker_id.clone(), next_index_id.clone()]);
        let receipts = database.read_receipts(&ids).await.map_err(ReceiptError::Database)?;
        let find_receipt = |id: &str| receipts.iter().find(|receipt| receipt.id == id);
        let marker = find_receipt(&link.marker_id).map(|receipt| MarkerState {
            stamp: receipt.parse_stamp().unwrap_or(0),
            transaction_count: receipt.repeats,
        });

        let name = destination.name.clone();
        let latest = self.run_read(move |sql| load_link(sql, &name)).await?;
        let mut status = link.compare_marker(marker, latest.map_or(0, |latest| latest.stamp));
        let is_missing = |expected: &ExpectedReceipt| {
            find_receipt(&expected.id).is_none_or(|it| it.repeats < expected.repeats_min)
        };
        status.is_database_behind |= link.is_repair_started || expected.iter().any(is_missing);
        let routes = || settings.iter_routes_to(&destination.name);
        let stateful_scopes = routes().filter(|it| it.is_stateful()).map(|it| it.scope.clone());
        let revisions = self.compare_revisions(database, stateful_scopes.collect()).await?;
        let is_new_link = marker.is_none() || !link.is_established;
        let has_unseen_receipts = is_new_link
            || find_receipt(&next_index_id).is_some()
            || routes().any(|it| it.settings.balance.is_some() && !link.scopes.contains(&it.scope));

        let mut recovery = RecoveryReport::default();
        if status.is_store_behind || (has_unseen_receipts && !status.is_database_behind) {
            let lost_revisions = revisions.iter().filter(|it| it.is_store_behind());
            let revised_scopes: Vec<_> = lost_revisions.map(|it| &*it.scope).collect();
            recovery = self
                .recover_from_receipts(destination, database, link.stamp, &revised_scopes)
                .await?;
        }
        let mut next_link_index = link.next_link_index;
        if !status.is_database_behind {
            for scope_revisions in &revisions {
                scope_revisions.publish_rows(database).await?;
            }
            if is_new_link {
                self.publish_hand_applied(&settings, destination, database).await?;
            }
            if has_unseen_receipts {
                let registered = register_link(database, &link, marker.is_none()).await;
                next_link_index = registered.map_err(ReceiptError::Database)?;
            }
        }

        let has_adopted_receipts = recovery.balance_count > 0;
        // Receipts that an established link adopts can be those of another gateway.
        let was_store_behind = status.is_store_behind || (has_adopted_receipts && is_new_link);
        let comparison = Comparison {
            marker_id: link.marker_id,
            marker,
            was_store_behind,
            is_database_behind: status.is_database_behind,
            scopes: routes().map(|route| route.scope.clone()).collect(),
            revisions,
            next_link_index,
            has_adopted_receipts,
            last_seq,
        };
        let name = destination.name.clone();
        let report = self.run_write(move |txn| txn.record_comparison(&name, comparison)).await?;
        if was_store_behind {
            tracing::warn!(
                destination = destination.name,
                balance_count = recovery.balance_count,
                "the store was behind this destination's receipts and has caught up; have the senders resend the events that it lost"
            );
        }
        Ok(LinkVerification { report, was_store_behind, recovery, marker })
    }

    /// Returns the link, which is created if necessary, and the store's last number.
    async fn prepare_link(
        &self,
        destination: &Destination,
        previous: Option<LinkReport>,
    ) -> Result<(ReceiptLink, Seq)> {
        let name = destination.name.clone();
        self.run_write(move |txn| {
            txn.check_settings_current()?;
            let mut link = txn.load_or_build_link(&name)?;
            if let Some(report) = &previous {
                link.apply_report(report);
            }
            if load_link(txn.get_sql(), &name)?.as_ref() != Some(&link) {
                txn.save_link(&name, &link)?;
            }
            Ok((link, txn.context.last_seq))
        })
        .await
    }

    /// The proof of effects that the link's own marker does not count.
    async fn list_expected_receipts(
        &self,
        settings: &Arc<Settings>,
        destination: &Destination,
        link: &ReceiptLink,
    ) -> Result<Vec<ExpectedReceipt>> {
        let history = settings.get_history();
        let mut probed_routes = Vec::new();
        for route in settings.iter_routes_to(&destination.name) {
            let since_ms = history.routes.get(&route.name).and_then(|it| it.receipts_since_ms);
            if let Some(since_ms) = since_ms.filter(|_| !link.scopes.contains(&route.scope)) {
                let names = settings.list_route_names(route).into_iter();
                probed_routes.extend(names.map(|name| (name, since_ms.max(link.verified_ms))));
            }
        }
        let mut expected = self.run_read(move |sql| list_probes(sql, &probed_routes)).await?;
        expected.extend(link.inherited_markers.iter().cloned());
        Ok(expected)
    }
}

fn list_probes(sql: &mut dyn Sql, routes: &[(String, i64)]) -> Result<Vec<ExpectedReceipt>> {
    let select = "SELECT id FROM ended WHERE seq > (SELECT max(seq) FROM ended) - ?1
        AND route = ?2 AND changed_ms > ?3 AND state = 'delivered' AND reason_code IS NULL
        ORDER BY seq DESC LIMIT ?4";
    let mut probes = Vec::new();
    for (route, since_ms) in routes {
        let ids = sql.query_column(select, &values![PROBE_RANGE, route, *since_ms, PROBE_COUNT])?;
        probes.extend(ids.into_iter().map(|id| ExpectedReceipt { id, repeats_min: 0 }));
    }
    Ok(probes)
}

/// With `is_new`, adds the link to the database's list and creates its marker. Returns the list's
/// first free index.
async fn register_link(
    database: &mut UserDatabase,
    link: &ReceiptLink,
    is_new: bool,
) -> Result<u64, String> {
    let mut index = if is_new { 0 } else { link.next_link_index };
    loop {
        let ids: Vec<_> =
            (index..index + INDEX_PAGE_SIZE).map(ReceiptLink::format_index_id).collect();
        let taken = database.read_receipts(&ids).await?;
        let is_taken = |id: &&String| taken.iter().any(|receipt| receipt.id == **id);
        let taken_count = ids.iter().take_while(is_taken).count();
        index += taken_count as u64;
        let Some(free_id) = ids.get(taken_count) else { continue };
        if !is_new {
            return Ok(index);
        }
        if database.write_receipt(free_id, None, Some(&link.marker_id), true).await?.is_none() {
            database.create_marker(&link.marker_id, link.stamp).await?;
            return Ok(index + 1);
        }
    }
}

impl Txn<'_> {
    fn record_comparison(&mut self, name: &str, comparison: Comparison) -> Result<LinkReport> {
        let link =
            load_link(self.get_sql(), name)?.filter(|it| it.marker_id == comparison.marker_id);
        let mut link = link.ok_or_else(|| {
            StoreError::Rejected(format!("the link of `{name}` changed while it was verified"))
        })?;
        let Comparison { was_store_behind, is_database_behind, .. } = comparison;
        for revisions in comparison.revisions.iter().filter(|it| it.is_store_behind()) {
            self.record_lost_revision(name, revisions)?;
        }
        if was_store_behind {
            self.record_store_rollback(comparison.last_seq)?;
            self.insert_audit_entry(
                "gateway",
                "catch up",
                &format!("with the receipts of {name}"),
            )?;
        }
        if let Some(marker) = comparison.marker {
            link.stamp = link.stamp.max(marker.stamp);
            link.transaction_count = link.transaction_count.max(marker.transaction_count);
            // The lost store allocated these sequence numbers to other events and deliveries.
            self.context.last_seq = self.context.last_seq.max(marker.stamp);
        }
        if was_store_behind || comparison.has_adopted_receipts {
            link.adopted_stamp = Some(link.stamp);
        }
        if is_database_behind && !link.is_database_behind {
            let cause = describe_database_behind(name);
            tracing::warn!(destination = name, cause, "the destination is paused");
        }
        let is_database_behind = is_database_behind || link.is_repair_started;
        link.is_database_behind = is_database_behind;
        if !is_database_behind {
            link.has_earlier_effects |= comparison.has_adopted_receipts
                || !link.inherited_markers.is_empty()
                || (!link.is_established
                    && StoredCounters::load_counters(self.get_sql())?
                        .get_delivery_count(name, DeliveryState::Delivered)
                        > 0);
            link.is_established = true;
            link.scopes = comparison.scopes;
            link.inherited_markers.clear();
            link.next_link_index = link.next_link_index.max(comparison.next_link_index);
            self.notify_destination(name);
        }
        self.save_link(name, &link)?;
        Ok(LinkReport {
            is_verified: !is_database_behind,
            marker_id: link.marker_id,
            stamp: link.stamp,
            transaction_count: link.transaction_count,
        })
    }
}
