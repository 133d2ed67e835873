//! Recovering the store's balances from a destination's receipts. Without that, the reversal of a credit
//! that the store has lost would debit nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use hookonce_core::delivery::{Delivery, Seq};
use hookonce_core::key::Key;
use hookonce_core::rules::ObjectState;
use hookonce_core::rules::receipts::{
    DeltaReceipt, OrdinalIndex, ReceiptKind, RecoveryPlan, StoredDelta, is_outdated,
    plan_balance_recovery,
};
use hookonce_core::settings::{Destination, Route};
use hookonce_core::version::Version;
use hookonce_sql::{StoredReceipt, UserDatabase};

use super::ReceiptError;
use crate::backend::sql::values;
use crate::counters::ISSUED_COUNTER;
use crate::deliveries::leases::format_pause_name;
use crate::queries::search;
use crate::writer::transaction::Txn;
use crate::{Result, Store, StoreError, deliveries, events};

/// Ingest waits while this many balances are compared.
const BALANCES_PER_TRANSACTION: usize = 500;

#[derive(Debug, Default)]
pub struct RecoveryReport {
    /// How many balances were behind their receipts.
    pub balance_count: usize,
    /// How many receipts fit no route of the settings, such as those of another gateway.
    pub foreign_receipt_count: usize,
}

/// The receipts of each object and scope.
type ReceiptGroups = BTreeMap<(Key, String), Vec<DeltaReceipt>>;

/// The state of one scan, which is passed from transaction to transaction.
struct RecoveryScan {
    destination: Arc<Destination>,
    /// The link's stamp before the scan.
    stamp: Seq,
    /// The objects that have outstanding deltas, among the deliveries up to `indexed_seq`.
    objects_with_deltas: HashSet<Key>,
    indexed_seq: Seq,
    /// Outstanding deliveries of states that are older than their object's receipts.
    outdated: Vec<Delivery>,
    result: RecoveryReport,
}

impl Store {
    /// The versions in the receipts of `revised_scopes` may come from another `version` expression.
    pub(super) async fn recover_from_receipts(
        &self,
        destination: &Arc<Destination>,
        database: &mut UserDatabase,
        stamp: Seq,
        revised_scopes: &[&str],
    ) -> Result<RecoveryReport, ReceiptError> {
        let settings = self.get_settings();
        let routes = settings.iter_routes_to(&destination.name);
        let scopes: Vec<_> =
            routes.filter(|it| it.settings.balance.is_some()).map(|it| it.scope.clone()).collect();
        if scopes.is_empty() {
            return Ok(RecoveryReport::default());
        }
        let mut index = OrdinalIndex::new(scopes);
        let mut scan = RecoveryScan {
            destination: destination.clone(),
            stamp,
            objects_with_deltas: HashSet::default(),
            indexed_seq: 0,
            outdated: Vec::new(),
            result: RecoveryReport::default(),
        };
        let mut groups = ReceiptGroups::new();
        let mut after_id = String::new();
        loop {
            let page = database.list_balance_receipts(&after_id).await;
            let page = page.map_err(ReceiptError::Database)?;
            for receipt in &page {
                match parse_receipt(receipt, &mut index) {
                    Some((group, mut receipt)) => {
                        if receipt.kind != ReceiptKind::Discarded
                            && revised_scopes.contains(&&*group.1)
                        {
                            receipt.detail.clear();
                        }
                        groups.entry(group).or_default().push(receipt);
                    }
                    None => scan.result.foreign_receipt_count += 1,
                }
            }
            // Receipts are ordered by object, so only the last object can continue on the next page.
            let last_object = page.last().and_then(|receipt| Key::from_delivery_id(&receipt.id));
            let mut complete: Vec<_> =
                groups.extract_if(.., |(object, _), _| Some(*object) != last_object).collect();
            while !complete.is_empty() {
                let chunk =
                    complete.split_off(complete.len().saturating_sub(BALANCES_PER_TRANSACTION));
                scan = self.run_write(move |txn| txn.recover_balances(chunk, scan)).await?;
                self.withdraw_outdated(database, std::mem::take(&mut scan.outdated)).await?;
            }
            let Some(last) = page.last() else { return Ok(scan.result) };
            after_id.clone_from(&last.id);
        }
    }

    /// A delivery that has a receipt is kept, and finds it when it is sent. The others must not be applied
    /// after the newer state.
    async fn withdraw_outdated(
        &self,
        database: &mut UserDatabase,
        mut outdated: Vec<Delivery>,
    ) -> Result<(), ReceiptError> {
        if outdated.is_empty() {
            return Ok(());
        }
        let ids: Vec<_> = outdated.iter().map(|delivery| delivery.id.clone()).collect();
        let receipts = database.read_receipts(&ids).await.map_err(ReceiptError::Database)?;
        let applied_ids: HashSet<_> = receipts.iter().map(|receipt| &receipt.id).collect();
        outdated.retain(|delivery| !applied_ids.contains(&delivery.id));
        let withdraw = self.run_write(move |txn| {
            outdated.iter().try_for_each(|delivery| txn.withdraw_outdated(delivery.seq))
        });
        Ok(withdraw.await?)
    }
}

fn parse_receipt(
    receipt: &StoredReceipt,
    index: &mut OrdinalIndex,
) -> Option<((Key, String), DeltaReceipt)> {
    let object = Key::from_delivery_id(&receipt.id)?;
    let (scope, ordinal) = index.find_scope_and_ordinal(&receipt.id)?;
    let (kind, detail) = ReceiptKind::parse_version(receipt.version.as_deref().unwrap_or_default());
    Some((
        (object, scope.into()),
        DeltaReceipt { ordinal, total: receipt.total?, kind, detail: detail.into() },
    ))
}

impl Txn<'_> {
    fn recover_balances(
        &mut self,
        groups: Vec<((Key, String), Vec<DeltaReceipt>)>,
        mut scan: RecoveryScan,
    ) -> Result<RecoveryScan> {
        self.check_settings_current()?;
        let select = "SELECT id FROM owed WHERE seq > ?1 AND ordinal IS NOT NULL";
        let new_ids = self.get_sql().query_column::<String>(select, &values![scan.indexed_seq])?;
        scan.objects_with_deltas.extend(new_ids.iter().filter_map(|id| Key::from_delivery_id(id)));
        scan.indexed_seq = self.context.last_seq;
        self.load_entries(groups.iter().map(|((object, _), _)| *object))?;
        let settings = self.settings.clone();
        let destination = scan.destination.clone();
        for ((object, scope), receipts) in groups {
            let mut routes = settings.iter_routes_to(&destination.name);
            if let Some(route) =
                routes.find(|it| it.scope == scope && it.settings.balance.is_some())
            {
                self.recover_balance(object, route, &receipts, &mut scan)?;
            }
        }
        Ok(scan)
    }

    fn recover_balance(
        &mut self,
        key: Key,
        route: &Route,
        receipts: &[DeltaReceipt],
        scan: &mut RecoveryScan,
    ) -> Result<()> {
        let mut object = self.state_cache.find_object(key).cloned().unwrap_or_default();
        let balance = object.get_balance_mut(route).clone();
        let last = receipts.iter().max_by_key(|receipt| receipt.ordinal);
        let is_settled =
            last.is_some_and(|it| (it.ordinal, it.total) == (balance.delta_count, balance.total));
        if is_settled && !scan.objects_with_deltas.contains(&key) {
            return Ok(());
        }
        let mut stored = Vec::new();
        if object.last_event_seq.is_some() {
            stored = search::list_object_deliveries(self.get_sql(), object.last_event_seq)?;
        }
        let mut deltas = Vec::new();
        for delivery in stored.extract_if(.., |it| it.is_delta_of(&route.scope)) {
            let version = if delivery.state.is_outstanding() {
                self.load_event_version(delivery.event)?
            } else {
                None
            };
            deltas.push(StoredDelta { delivery, version });
        }
        // Routes that share a scope can read different sources, so prefer the route of the last delta.
        let settings = self.settings.clone();
        let route =
            deltas.last().and_then(|it| settings.find_route(&it.delivery.route)).unwrap_or(route);
        let event_source = &settings.sources[&route.settings.from];
        let newest_version =
            object.get_newest(event_source).and_then(|(text, _)| Version::from_text(text));
        let newest_event = self.find_newest_routed_event(route, key)?;
        let plan = plan_balance_recovery(
            &balance,
            newest_version.as_ref(),
            receipts,
            &deltas,
            route.ordered,
        );
        let Some(plan) = plan else { return Ok(()) };

        let balance = object.get_balance_mut(route);
        balance.total = plan.total;
        balance.delta_count = plan.delta_count;
        if let Some(version) = &plan.version {
            object.advance_version(event_source, version, ObjectState::LOST);
        }
        *self.state_cache.get_object_mut(key) = object;
        self.counters.add_count(ISSUED_COUNTER, &route.scope, 1);
        scan.result.balance_count += 1;
        let mut deltas: Vec<_> = deltas.into_iter().map(|delta| delta.delivery).collect();
        deltas.retain(|delta| plan.superseded.contains(&delta.seq));
        let has_superseded = !deltas.is_empty();
        self.discard_deliveries(deltas, "superseded when the store caught up with the receipts")?;

        let is_replanned = match newest_event.zip(newest_version.as_ref()) {
            Some((event, version)) if plan.needs_reroute(event, version, scan.stamp) => {
                match self.reroute_automatically(event, Some(route.name.clone())) {
                    Err(StoreError::Rejected(_)) => false,
                    result => result.map(|_| true)?,
                }
            }
            Some(_) => true,
            None => !has_superseded || !is_newer(newest_version.as_ref(), &plan),
        };
        if plan.is_unverified || !is_replanned {
            self.pause_for_doubtful_balance(route, key, plan.total)?;
        }
        self.collect_outdated(stored, &plan, scan)
    }

    fn load_event_version(&mut self, seq: Seq) -> Result<Option<Version>> {
        let event = events::load_records(self.get_sql(), &[seq])?.pop();
        Ok(event.and_then(|event| Version::from_text(&event.version?)))
    }

    fn pause_for_doubtful_balance(&mut self, route: &Route, object: Key, total: i64) -> Result<()> {
        let id_prefix = &object.derive_delivery_id(&[])[..4 + 2 * object.0.len()];
        let reason = format!(
            "the store went back in time and lost a delta of route `{}` that the receipts do not explain, so the database may not have the total {total} of the receipts `{id_prefix}…`. The log names each such balance. Reconcile the route, then resume",
            route.name
        );
        tracing::warn!(destination = route.destination.name, reason, "the destination is paused");
        self.set_metadata(&format_pause_name(&route.destination.name), &reason)
    }

    fn collect_outdated(
        &mut self,
        deliveries: Vec<Delivery>,
        plan: &RecoveryPlan,
        scan: &mut RecoveryScan,
    ) -> Result<()> {
        let Some(applied_version) = &plan.version else { return Ok(()) };
        for delivery in deliveries {
            let is_sendable = delivery.state.is_outstanding() && !delivery.is_placeholder;
            if !is_sendable
                || delivery.replay_of.is_some()
                || delivery.destination != scan.destination.name
            {
                continue;
            }
            let version = self.load_event_version(delivery.event)?;
            let route = self.settings.find_route(&delivery.route);
            if route
                .zip(version)
                .is_some_and(|(route, it)| is_outdated(route, &it, applied_version))
            {
                scan.outdated.push(delivery);
            }
        }
        Ok(())
    }

    /// Reroutes the delivery's event, which is now known to be stale.
    fn withdraw_outdated(&mut self, seq: Seq) -> Result<()> {
        let Some(mut delivery) = deliveries::load_outstanding(self.get_sql(), &[seq])?.pop() else {
            return Ok(());
        };
        self.delete_deliveries([&delivery])?;
        // It has no receipt, so no attempt has had an effect.
        delivery.unknown_outcome_count = 0;
        delivery.lease = None;
        let is_key_released = self.release_once_key(&mut delivery)?;
        let event = delivery.event;
        let route = self.settings.find_route(&delivery.route).map(|route| route.name.clone());
        let reason = "the receipts show a newer state of its object";
        self.insert_deliveries(&[delivery.into_discarded(reason, None)])?;
        match is_key_released.then(|| self.reroute_automatically(event, route)) {
            None | Some(Ok(_) | Err(StoreError::Rejected(_))) => Ok(()),
            Some(Err(error)) => Err(error),
        }
    }
}

fn is_newer(version: Option<&Version>, plan: &RecoveryPlan) -> bool {
    version.is_some_and(|it| {
        plan.version.as_ref().is_none_or(|applied| it.compare_to(applied).is_gt())
    })
}
