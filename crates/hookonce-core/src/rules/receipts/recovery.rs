//! Recovers one balance of an outdated store from its receipts.

use foldhash::{HashMap, HashSet};

use super::ReceiptKind;
use crate::delivery::{Delivery, DeliveryState, ReasonCode, Seq};
use crate::key::Key;
use crate::rules::BalanceState;
use crate::settings::{Route, Stale};
use crate::version::Version;

/// An id contains only a digest of its ordinal, so ordinals are searched up to this limit.
const ORDINAL_MAX: i64 = 100_000;

#[derive(Clone, Debug)]
pub struct DeltaReceipt {
    pub ordinal: i64,
    pub total: i64,
    pub kind: ReceiptKind,
    /// The object's version. For a discard, the balance's `delta_count` at that time.
    pub detail: String,
}

/// One of the store's deltas, in any state.
pub struct StoredDelta {
    pub delivery: Delivery,
    /// The version of its event, if `delivery` is outstanding.
    pub version: Option<Version>,
}

#[derive(Debug, Default)]
pub struct RecoveryPlan {
    pub total: i64,
    pub delta_count: i64,
    /// The object version that `total` corresponds to.
    pub version: Option<Version>,
    /// Outstanding deltas that the receipts contradict, or that were computed from a wrong total.
    pub superseded: Vec<Seq>,
    /// The receipts do not prove `total`, because the outcome of an earlier delta was lost with the
    /// store.
    pub is_unverified: bool,
    /// The events whose deltas are decided already, so that routing them again would undo that.
    decided_events: Vec<Seq>,
    /// The events of `superseded`.
    superseded_events: Vec<Seq>,
}

/// Maps the suffix of a delta's id to its scope and ordinal.
pub struct OrdinalIndex {
    scopes: Vec<String>,
    indexed_ordinal_max: i64,
    /// Gives the index in `scopes`, and the ordinal.
    by_id_suffix: HashMap<[u8; 8], (usize, i64)>,
}

impl OrdinalIndex {
    pub fn new(scopes: Vec<String>) -> OrdinalIndex {
        OrdinalIndex { scopes, indexed_ordinal_max: 0, by_id_suffix: HashMap::default() }
    }

    pub fn find_scope_and_ordinal(&mut self, id: &str) -> Option<(&str, i64)> {
        let id_suffix = Key::parse_id_suffix(id)?;
        while !self.by_id_suffix.contains_key(&id_suffix) && self.indexed_ordinal_max < ORDINAL_MAX
        {
            self.indexed_ordinal_max += 1;
            let ordinal = self.indexed_ordinal_max;
            for (index, scope) in self.scopes.iter().enumerate() {
                let id_suffix = Key::derive_id_suffix(&[scope, &ordinal.to_string()]);
                self.by_id_suffix.insert(id_suffix, (index, ordinal));
            }
        }
        self.by_id_suffix.get(&id_suffix).map(|(index, ordinal)| (&*self.scopes[*index], *ordinal))
    }
}

/// The receipts of one object and scope.
struct ReceiptChain<'a> {
    by_ordinal: HashMap<i64, &'a DeltaReceipt>,
    /// The effect with the highest ordinal.
    top: Option<&'a DeltaReceipt>,
    top_ordinal: i64,
    last_ordinal: i64,
    /// Every delta below this ordinal was completed: on an ordered route, a delta runs only then.
    completed_ordinal: i64,
}

/// How a store's deltas relate to a [`ReceiptChain`].
#[derive(Default)]
struct DeltaComparison {
    has_contradiction: bool,
    /// The state of the store's delta that the top receipt belongs to.
    top_state: Option<DeliveryState>,
    superseded_sum: i64,
    /// The sum of the deltas above the top receipt that are part of the store's total.
    sum_above_top: i64,
    /// A superseded delta lies below the top receipt, so the store's sum is not a base for it.
    has_superseded_below_top: bool,
    /// An outstanding delta below the top receipt is still to be applied.
    has_kept_gap: bool,
    /// The ordinals whose outcome the store has recorded.
    accounted_ordinals: HashSet<i64>,
}

/// Returns `None` if the store agrees with `receipts`, which are all of one object and scope. `deltas`
/// are the stored deltas, in any state.
pub fn plan_balance_recovery(
    balance: &BalanceState,
    newest_version: Option<&Version>,
    receipts: &[DeltaReceipt],
    deltas: &[StoredDelta],
    is_ordered: bool,
) -> Option<RecoveryPlan> {
    let chain = ReceiptChain::new(receipts, is_ordered);
    let version = chain.top.and_then(|top| Version::from_text(&top.detail));
    let mut plan = RecoveryPlan { version, ..RecoveryPlan::default() };
    let comparison = chain.compare_deltas(deltas, &mut plan);
    let known_ordinals =
        deltas.iter().filter_map(|delta| Some(delta.delivery.get_issued_amount()?.ordinal));
    // The deltas before this one were completed, and have been pruned.
    let first_ordinal = known_ordinals.fold(balance.delta_count + 1, i64::min);
    let is_top_known = comparison.top_state.is_some() || chain.top_ordinal < first_ordinal;
    let total_at_top = balance.total.wrapping_sub(comparison.sum_above_top);
    let has_other_total = !is_top_known && chain.top.is_some_and(|top| top.total != total_at_top);
    let has_newer_version = comparison.top_state.is_some_and(DeliveryState::is_outstanding)
        && plan.version.as_ref().is_some_and(|version| {
            newest_version.is_none_or(|newest| version.compare_to(newest).is_gt())
        });
    let disagrees = balance.delta_count < chain.last_ordinal
        || comparison.has_contradiction
        || has_other_total
        || has_newer_version;
    if !disagrees {
        return None;
    }

    plan.delta_count = balance.delta_count.max(chain.last_ordinal);
    let is_own_sum_valid = is_top_known && !comparison.has_superseded_below_top;
    match chain.top.filter(|_| !is_own_sum_valid) {
        None => plan.total = balance.total.wrapping_sub(comparison.superseded_sum),
        Some(top) => {
            plan.total = top.total;
            plan.is_unverified = comparison.has_kept_gap
                || chain.has_unexplained_gap(first_ordinal, &comparison.accounted_ordinals)
                || chain.is_top_older_than_a_discard();
        }
    }
    Some(plan)
}

impl<'a> ReceiptChain<'a> {
    fn new(receipts: &'a [DeltaReceipt], is_ordered: bool) -> ReceiptChain<'a> {
        let effects = || receipts.iter().filter(|receipt| receipt.kind != ReceiptKind::Discarded);
        let top = effects().max_by_key(|receipt| receipt.ordinal);
        let run_in_order = effects().filter(|it| is_ordered && it.kind == ReceiptKind::Applied);
        ReceiptChain {
            by_ordinal: receipts.iter().map(|receipt| (receipt.ordinal, receipt)).collect(),
            top,
            top_ordinal: top.map_or(0, |top| top.ordinal),
            last_ordinal: receipts.iter().map(|receipt| receipt.ordinal).max().unwrap_or(0),
            completed_ordinal: run_in_order.map(|receipt| receipt.ordinal).max().unwrap_or(0),
        }
    }

    /// Also fills the lists of `plan`.
    fn compare_deltas(&self, deltas: &[StoredDelta], plan: &mut RecoveryPlan) -> DeltaComparison {
        let mut comparison = DeltaComparison::default();
        for StoredDelta { delivery: delta, version } in deltas {
            let Some(amount) = delta.get_issued_amount() else { continue };
            let receipt = self.by_ordinal.get(&amount.ordinal);
            let is_discarded = receipt.is_some_and(|it| it.kind == ReceiptKind::Discarded);
            // A newer event can give the same ordinal the same total, and is still another effect.
            let applied_version = receipt.and_then(|receipt| Version::from_text(&receipt.detail));
            let is_newer = version
                .as_ref()
                .zip(applied_version)
                .is_some_and(|(stored, applied)| stored.compare_to(&applied).is_gt());
            let is_match =
                !is_discarded && !is_newer && receipt.is_some_and(|it| it.total == amount.total);
            let is_not_applied = delta.reason_code == Some(ReasonCode::NotApplied);
            if is_match || is_discarded || is_not_applied {
                plan.decided_events.push(delta.event);
            }
            if !delta.is_cancelled() && amount.ordinal > self.top_ordinal {
                comparison.sum_above_top = comparison.sum_above_top.wrapping_add(amount.delta);
            }
            if !delta.is_cancelled() && is_match && amount.ordinal == self.top_ordinal {
                comparison.top_state = Some(delta.state);
            }
            if !delta.state.is_outstanding() {
                comparison.accounted_ordinals.insert(amount.ordinal);
                continue;
            }
            let is_contradicted = match receipt {
                Some(_) => !is_match,
                None => amount.ordinal < self.completed_ordinal,
            };
            comparison.has_contradiction |= is_contradicted;
            if is_contradicted || amount.ordinal > self.top_ordinal {
                plan.superseded.push(delta.seq);
                plan.superseded_events.push(delta.event);
                comparison.superseded_sum = comparison.superseded_sum.wrapping_add(amount.delta);
                comparison.has_superseded_below_top |= amount.ordinal < self.top_ordinal;
            } else {
                comparison.has_kept_gap |= !is_match;
                comparison.accounted_ordinals.insert(amount.ordinal);
            }
        }
        comparison
    }

    /// Whether a delta below the top receipt may still have been outstanding in the lost store.
    fn has_unexplained_gap(&self, first_ordinal: i64, accounted_ordinals: &HashSet<i64>) -> bool {
        (first_ordinal.max(self.completed_ordinal + 1)..self.top_ordinal)
            .any(|it| !accounted_ordinals.contains(&it) && !self.by_ordinal.contains_key(&it))
    }

    /// Whether the top receipt's total may still include an earlier delta that was then discarded.
    fn is_top_older_than_a_discard(&self) -> bool {
        self.by_ordinal.values().any(|receipt| {
            receipt.kind == ReceiptKind::Discarded
                && receipt.ordinal < self.top_ordinal
                && receipt.detail.parse().is_ok_and(|issued: i64| self.top_ordinal <= issued)
        })
    }
}

impl RecoveryPlan {
    /// Whether the object's newest stored event must be routed again from the new total.
    /// Events above `stamp` came after the store's last verified claim.
    pub fn needs_reroute(&self, event: Seq, version: &Version, stamp: Seq) -> bool {
        let is_undecided = !self.decided_events.contains(&event);
        let is_superseded = self.superseded_events.contains(&event);
        match self.version.as_ref().map(|applied| version.compare_to(applied)) {
            Some(std::cmp::Ordering::Less) => false,
            // For equal versions, the later event wins.
            Some(std::cmp::Ordering::Equal) => is_undecided && (is_superseded || event > stamp),
            _ => is_undecided,
        }
    }
}

/// Whether `route` would have skipped an event of `version`, had the store known of `applied`.
pub fn is_outdated(route: &Route, version: &Version, applied: &Version) -> bool {
    route.settings.balance.is_none()
        && route.settings.stale != Some(Stale::Deliver)
        && version.compare_to(applied).is_lt()
}
