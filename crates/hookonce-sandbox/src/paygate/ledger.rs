use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::gateway::GatewayState;

/// The merchant's three balance buckets, updated incrementally as orders change.
#[derive(Default)]
pub struct GatewayBalance {
    pub available: i64,
    pub pending_clearing: i64,
    pub reserved: i64,
    /// The total added through the control API, without an order.
    pub funded: i64,
}

impl GatewayBalance {
    pub fn to_json(&self) -> Value {
        json!({
            "currency": "THB",
            "available_minor": self.available,
            "pending_clearing_minor": self.pending_clearing,
            "reserved_minor": self.reserved,
        })
    }
}

impl GatewayState {
    /// Returns the expected contents of the merchant's tables. The totals are recomputed from the orders,
    /// so they also cross-check the buckets.
    pub fn build_ledger_report(&self) -> Value {
        let deposits = self
            .deposits
            .values()
            .map(|deposit| (&deposit.order, deposit.get_balance_change(), deposit.is_terminal));
        let withdrawals = self.withdrawals.values().map(|withdrawal| {
            (&withdrawal.order, withdrawal.get_balance_change(), withdrawal.is_terminal())
        });
        let mut users = BTreeMap::<&str, i64>::new();
        let mut references = BTreeMap::<&str, u32>::new();
        let mut merchant_total = 0;
        let mut open_orders = 0;
        for (order, change, is_terminal) in deposits.chain(withdrawals) {
            *users.entry(&order.end_user_ref).or_default() += change.to_user;
            *references.entry(&order.merchant_reference).or_default() += 1;
            merchant_total += change.to_merchant;
            open_orders += u32::from(!is_terminal);
        }
        references.retain(|reference, orders| *orders > 1 && !reference.is_empty());
        json!({
            "balance": self.balance.to_json(),
            "funded_minor": self.balance.funded,
            "merchant_total_minor": merchant_total,
            "users_minor": users,
            "deposits": self.deposits.len(),
            "withdrawals": self.withdrawals.len(),
            "open_orders": open_orders,
            "repeated_references": references,
            "webhooks": self.outbox.get_counters(),
            "replies_lost": self.lost_response_count,
            "key_fetches": self.key_fetches,
            "order_reads": self.order_reads,
        })
    }
}

/// An order's net change to its user's wallet, and to the merchant's `available` plus `pending_clearing`.
#[derive(Default)]
pub struct OrderBalanceChange {
    pub to_user: i64,
    pub to_merchant: i64,
}
