//! Outbound calls, the sandbox, the shop and reconciliation.

mod api_settings;
mod browser;
mod calls;
mod commands;
mod keys;
mod migration;
mod order_lifecycles;
mod orders;
mod outbound_requests;
mod payment_fixture;
mod provider_edge_cases;
mod recipe;
mod reconcile;
mod rollout;
mod shared_keys;
mod shop;
