//! Choosing which of the effects that a database lacks can be applied again.

use foldhash::{HashMap, HashSet};

use crate::delivery::{Delivery, Seq};
use crate::key::Key;
use crate::settings::Route;

/// Receives a destination's delivered rows in order, and then the repair outcome of each missing one.
#[derive(Default)]
pub struct RepairPlanner {
    /// The deliveries without a receipt, oldest first.
    missing: Vec<Seq>,
    missing_ids: HashSet<String>,
    /// The missing deliveries of stateless routes, by ordering key and route name.
    missing_states: HashMap<(Seq, String), Vec<Seq>>,
    /// Those that a newer state in the database makes obsolete.
    obsolete: HashSet<Seq>,
    /// The first delta of each object and scope that could not be applied.
    failed_deltas: HashMap<(Key, String), Seq>,
}

impl RepairPlanner {
    pub fn add_delivery(&mut self, delivery: &Delivery, route: &Route, has_receipt: bool) {
        let state_key = delivery.ordering_key.filter(|_| !route.is_stateful());
        let state_key = state_key.map(|ordering_key| (ordering_key, route.name.clone()));
        if has_receipt {
            let earlier = state_key.filter(|_| delivery.replay_of.is_none());
            self.obsolete.extend(
                earlier.and_then(|key| self.missing_states.remove(&key)).into_iter().flatten(),
            );
        } else if self.missing_ids.insert(delivery.id.clone()) {
            self.missing.push(delivery.seq);
            if let Some(key) = state_key {
                self.missing_states.entry(key).or_default().push(delivery.seq);
            }
        }
    }

    /// The deliveries to apply, oldest first. An old state never follows a newer one.
    pub fn list_missing(&self) -> Vec<Seq> {
        self.missing.iter().copied().filter(|seq| !self.obsolete.contains(seq)).collect()
    }

    /// The earlier delta without which this one would leave a wrong total.
    pub fn find_blocker(&self, delivery: &Delivery, route: &Route) -> Option<Seq> {
        self.failed_deltas.get(&build_balance_key(delivery, route)?).copied()
    }

    pub fn record_failure(&mut self, delivery: &Delivery, route: &Route) {
        if let Some(key) = build_balance_key(delivery, route) {
            self.failed_deltas.entry(key).or_insert(delivery.seq);
        }
    }
}

fn build_balance_key(delivery: &Delivery, route: &Route) -> Option<(Key, String)> {
    delivery.amount?;
    Some((Key::from_delivery_id(&delivery.id)?, route.scope.clone()))
}
