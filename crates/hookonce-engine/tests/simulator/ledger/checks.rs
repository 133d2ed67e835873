//! The ledger invariant, read from outside the gateway's rules.

use hookonce_core::delivery::Delivery;

use super::operator::PAUSE_REASON;
use super::{LedgerScenario, OBJECT_COUNT};

impl LedgerScenario {
    /// Each object's issued total equals the deltas that the database has plus those outstanding.
    pub async fn assert_invariant(&mut self) {
        let applied_totals = self.read_applied_totals();
        let applied_ids = self.read_applied_ids();
        let deliveries = self.simulation.list_deliveries(None).await;
        let route = self.simulation.settings.iter_routes().next().unwrap();
        for (object, applied_total) in applied_totals.into_iter().enumerate() {
            let name = object.to_string();
            let is_outstanding = |delivery: &&Delivery| {
                delivery.state.is_outstanding()
                    && delivery.effect.as_ref() == Some(&name)
                    && !applied_ids.contains(&delivery.id)
            };
            let amounts = deliveries.iter().filter(is_outstanding);
            let outstanding: i64 =
                amounts.filter_map(|delivery| Some(delivery.get_issued_amount()?.delta)).sum();
            let found = self.simulation.node.store.search_by_id(&name).await.unwrap().objects.pop();
            let issued =
                found.and_then(|found| Some(found.state.find_balance(route)?.total)).unwrap_or(0);
            assert_eq!(
                issued,
                applied_total + outstanding,
                "the ledger invariant: object {object} has {applied_total} applied and {outstanding} outstanding"
            );
        }
        self.count_case("invariant checks");
    }

    pub fn read_applied_totals(&self) -> [i64; OBJECT_COUNT] {
        let mut totals = [0; OBJECT_COUNT];
        let rows = self
            .database
            .execute_sql("SELECT * FROM credits UNION ALL SELECT * FROM manual_credits");
        for (object, delta) in rows.lines().map(|row| row.split_once('\t').unwrap()) {
            totals[object.parse::<usize>().unwrap()] += delta.parse::<i64>().unwrap();
        }
        totals
    }

    /// The deliveries whose effect the database has, whether or not the store has recorded it.
    pub fn read_applied_ids(&self) -> Vec<String> {
        let select =
            "SELECT id FROM hookonce_receipts WHERE coalesce(version, '') NOT LIKE 'discarded:%'";
        self.database.execute_sql(select).lines().map(String::from).collect()
    }

    /// Only a store that was rolled back can lose a delta that the receipts do not explain.
    pub async fn is_paused_in_doubt(&self) -> bool {
        let reason = self
            .simulation
            .node
            .store
            .get_pause_reason(&self.variant.get_destination())
            .await
            .unwrap();
        let Some(reason) = reason.filter(|reason| reason != PAUSE_REASON) else { return false };
        assert!(
            reason.contains("lost a delta") && self.snapshots.has_rolled_back_store,
            "{reason}"
        );
        true
    }
}
