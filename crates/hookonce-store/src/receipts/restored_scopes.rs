//! State that a rolled-back store cannot verify: its deliveries without receipts.

use hookonce_core::delivery::Seq;
use hookonce_core::rules::StateEntry;
use hookonce_core::rules::receipts::LostPeriod;

use crate::backend::sql::values;
use crate::writer::transaction::Txn;
use crate::{Result, Store, StoreError};

impl Store {
    /// The `balance` routes whose totals may be behind their destination's.
    pub async fn list_unverified_routes(&self) -> Result<Vec<String>> {
        let settings = self.get_settings();
        let keys: Vec<_> = settings.iter_routes().filter_map(|route| route.restored_key).collect();
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let shared = self.0.shared.clone();
        let entries = self.run_read(move |sql| shared.load_entries(sql, &keys, &[])).await?;
        let routes = settings.iter_routes();
        let unverified =
            routes.filter(|it| it.restored_key.is_some_and(|key| entries.contains_key(&key)));
        Ok(unverified.map(|route| route.name.clone()).collect())
    }

    /// Records an operator's assertion that the route's totals equal those of its destination.
    pub async fn accept_route_totals(&self, name: String) -> Result<()> {
        let actor = self.1;
        self.run_write(move |txn| {
            let route = txn.settings.find_route(&name);
            let missing = || StoreError::NotFound(format!("there is no route `{name}`"));
            if let Some(key) = route.ok_or_else(missing)?.restored_key {
                txn.load_entries([key])?;
                txn.state_cache.remove_entry(key);
            }
            txn.insert_audit_entry(actor, "resume", &format!("route {name}"))
        })
        .await
    }
}

impl Txn<'_> {
    /// Records that the store's state up to `last_seq` is older than what has been sent.
    pub fn record_store_rollback(&mut self, last_seq: Seq) -> Result<()> {
        // The lost store may have sent each of them since it was created.
        let update = "UPDATE owed SET unknown_outcomes = unknown_outcomes + 1,
            first_claimed_ms = coalesce(first_claimed_ms, created_ms) WHERE unrouted = 0 AND seq <= ?1";
        self.get_sql().execute_statement(update, &values![last_seq])?;
        let keys: Vec<_> =
            self.settings.iter_routes().filter_map(|route| route.restored_key).collect();
        self.load_entries(keys.iter().copied())?;
        for key in keys {
            self.state_cache.set_entry(key, StateEntry::RestoredScope { last_seq });
        }
        let now_ms = self.now_ms();
        self.record_lost_period(LostPeriod {
            start_ms: 0,
            end_ms: now_ms,
            resumed_ms: Some(now_ms),
        })
    }
}
