//! The benchmarks of docs/benchmarks.md. They print figures and assert only that the work was done.

mod admin;
mod comparison;
mod load;
mod peers;
mod sink;
mod traffic;
mod workloads;

use std::time::Duration;

use crate::support::*;

/// A source as a new user would write it.
fn build_benchmark_source() -> String {
    format!("[sources.s]\nprovider = 'standard_webhooks'\nsecret = '{SHOP_SECRET}'\n")
}

/// The route `all`, to a `pull` destination without a consumer. The caller can append further keys.
fn build_queue_settings(source: &str) -> String {
    "[destinations.queue]\ntype = 'pull'\n".to_owned() + &build_route("all", source, "queue")
}

fn get_run_duration() -> Duration {
    Duration::from_secs(get_env_count("RUN_SECONDS", 5))
}
