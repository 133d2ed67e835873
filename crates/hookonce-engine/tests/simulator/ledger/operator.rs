//! An operator who acts on deliveries, events and settings at random.

use hookonce_core::delivery::Delivery;
use hookonce_core::rules::operator::{AppliedStatus, OperatorAction, RerouteRequest, Selection};
use hookonce_store::EventFilter;
use hookonce_testkit::servers::TestDatabase;

use super::LedgerScenario;
use crate::InjectedBug;

pub const PAUSE_REASON: &str = "paused by an operator";

#[derive(Clone, Copy, Default)]
pub struct SettingsVariant {
    pub is_ordered: bool,
    pub route_rename_count: usize,
    /// Each time, the route moves to a new destination with the same database.
    pub destination_retirement_count: usize,
    pub is_reformatted: bool,
    /// A real change of the keys, which must be rejected.
    pub is_object_hashed: bool,
}

impl SettingsVariant {
    pub fn get_destination(&self) -> String {
        format!("books{}", self.destination_retirement_count)
    }

    pub fn build_settings(&self, database: &TestDatabase) -> String {
        let object = match (self.is_object_hashed, self.is_reformatted) {
            (true, _) => "sha256(event.object)",
            (false, true) => "( event . object )",
            (false, false) => "event.object",
        };
        let retired: Vec<_> = (0..self.destination_retirement_count)
            .map(|index| format!("destinations.books{index}"))
            .collect();
        let SettingsVariant { is_ordered, route_rename_count, .. } = self;
        let destination = self.get_destination();
        let url = database.get_url();
        format!(
            r#"retired = {retired:?}
            sources.s = {{ provider = "token", secret = "0123456789abcdef", id = 'event.id', object = '{object}', version = 'event.version' }}
            destinations.{destination} = {{ type = "sql", url = "{url}", retry = ["1s", "1m"] }}
            [routes.wallet{route_rename_count}]
            renamed_from = "wallet0"
            from = "s"
            to = "{destination}"
            ordered = {is_ordered}
            balance = 'event.worth'
            body = '{{"object": hook.object, "delta": delta, "total": total}}'
            sql = "INSERT INTO credits VALUES (:object, :delta)"
            "#
        )
    }
}

impl LedgerScenario {
    async fn choose_outstanding(&mut self) -> Option<Delivery> {
        let mut deliveries = self.simulation.list_deliveries(None).await;
        deliveries
            .retain(|delivery| delivery.state.is_outstanding() && delivery.replay_of.is_none());
        self.simulation.rng.choice(deliveries)
    }

    pub async fn discard_delivery(&mut self) {
        let Some(delivery) = self.choose_outstanding().await else { return };
        let store = self.simulation.node.store.clone();
        let has_receipt = self.read_applied_ids().contains(&delivery.id);
        // An operator checks the wallet first, and cannot do so while the store is unverified.
        if self.simulation.rng.bool() && !has_receipt && self.simulation.node.is_verified() {
            if store
                .apply_single_action(
                    delivery.seq,
                    OperatorAction::Discard(Some(AppliedStatus::Manually)),
                )
                .await
                .is_ok()
            {
                let object = delivery.effect.unwrap();
                let delta = delivery.amount.unwrap().delta;
                self.database.execute_sql(&format!(
                    "INSERT INTO manual_credits VALUES ('{object}', {delta})"
                ));
                self.count_case("discards as applied");
            }
            return;
        }
        if self.bug == InjectedBug::DiscardWithoutReceipt {
            self.database.execute_sql(&format!(
                "DELETE FROM hookonce_receipts WHERE id = '{}'",
                delivery.id
            ));
        }
        match store
            .apply_single_action(
                delivery.seq,
                OperatorAction::Discard(Some(AppliedStatus::NotApplied)),
            )
            .await
        {
            Ok(_) => self.count_case("discards as not applied"),
            Err(error) if error.to_string().contains("has its receipt") => {
                self.count_case("discards rejected for a receipt");
            }
            Err(_) => {}
        }
    }

    pub async fn retry_delivery(&mut self) {
        let Some(delivery) = self.choose_outstanding().await else { return };
        let is_render = self.simulation.rng.bool();
        let action = if is_render { OperatorAction::Render } else { OperatorAction::Retry };
        if self.simulation.node.store.apply_single_action(delivery.seq, action).await.is_ok()
            && is_render
        {
            self.count_case("renders");
        }
    }

    pub async fn reroute_event(&mut self) {
        let events =
            self.simulation.node.store.list_events(EventFilter::default(), None, 5).await.unwrap();
        if let Some(event) = self.simulation.rng.choice(events.items) {
            self.reroute_by_number(event.seq).await;
        }
    }

    pub async fn reroute_by_number(&mut self, event: i64) {
        let request =
            RerouteRequest { route: None, selection: Selection::ByNumber, is_confirmed: true };
        self.simulation
            .node
            .store
            .reroute_events(vec![event], request)
            .await
            .unwrap()
            .require_success()
            .unwrap();
        self.count_case("reroutes");
    }

    pub async fn change_settings(&mut self) {
        let mut variant = self.variant;
        let case = match self.simulation.rng.u8(..4) {
            0 => {
                variant.route_rename_count += 1;
                Some("route renames")
            }
            1 if self.simulation.node.is_verified() => {
                variant.destination_retirement_count += 1;
                Some("destination retirements")
            }
            2 if !self.simulation.list_deliveries(None).await.is_empty() => {
                variant.is_object_hashed = true;
                None
            }
            _ => {
                variant.is_reformatted ^= true;
                None
            }
        };
        match self.simulation.change_settings(&variant.build_settings(&self.database)).await {
            Ok(()) => {
                assert!(!variant.is_object_hashed, "a change of `object` was not rejected");
                self.variant = variant;
                case.into_iter().for_each(|case| self.count_case(case));
            }
            Err(error) => {
                let is_expected =
                    variant.is_object_hashed || error.to_string().contains("unknown outcome");
                assert!(is_expected, "{error}");
                self.count_case("rejected settings");
            }
        }
    }
}
