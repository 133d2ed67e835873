//! Kills and power cuts at random moments under load.

use hookonce_testkit::shim::FaultSwitch;

use super::harness::FaultHarness;
use crate::support::*;

on_both_stores!(kills_lose_and_duplicate_nothing);

async fn kills_lose_and_duplicate_nothing(backend: StoreBackend) {
    let mut harness = FaultHarness::start(&backend.create_store_setting()).await;
    let kills = get_env_count("KILLS", 10);
    for _ in 0..kills {
        harness.load.wait_for_more_orders(fastrand::u64(1..100)).await;
        harness.gateway.restart().await;
    }
    harness.collect_report().await.assert_exactly_once(&format!("Kill, {backend:?} store"), kills);
}

/// Returns a harness whose gateway is stopped and whose store writes are tracked from now on.
async fn prepare_power_cut() -> FaultHarness {
    let mut harness = FaultHarness::start("").await;
    harness.track_store_writes();
    // A slow fsync makes it likely that the power cut occurs during one.
    harness.shim.set_switch(FaultSwitch::SyncDelayMicroseconds, 10_000);
    harness
}

/// Runs until `orders` more are acknowledged, then cuts the power. Returns whether any write was lost.
async fn run_until_power_cut(harness: &mut FaultHarness, orders: u64, percent: u8) -> bool {
    harness.gateway.restart().await;
    harness.load.wait_for_more_orders(orders).await;
    harness.gateway.kill_process();
    harness.shim.simulate_power_loss(&harness.gateway.resolve_path("hookonce-data"), percent) > 0
}

#[tokio::test(flavor = "multi_thread")]
async fn power_cuts_lose_and_duplicate_nothing() {
    let mut harness = prepare_power_cut().await;
    let min_cut_count = get_env_count("CUTS", 15);
    let mut cut_count = 0;
    let mut lossy_cut_count = 0;
    // A power cut between two commits is equivalent to a kill, so continue until one has lost writes.
    while cut_count < min_cut_count || lossy_cut_count == 0 {
        assert!(
            cut_count < min_cut_count + 200,
            "no cut takes anything, so the shim does not see the writes"
        );
        let percent = [100, 50, 5][cut_count as usize % 3];
        lossy_cut_count +=
            u64::from(run_until_power_cut(&mut harness, fastrand::u64(1..150), percent).await);
        cut_count += 1;
    }
    harness.gateway.restart().await;
    let fault = format!("Power cut ({lossy_cut_count} of them dropped or tore writes)");
    harness.collect_report().await.assert_exactly_once(&fault, cut_count);
}

#[tokio::test(flavor = "multi_thread")]
async fn control_power_cut_detects_store_without_fsync() {
    const ORDERS: u64 = 50;
    let mut harness = prepare_power_cut().await;
    harness.shim.set_switch(FaultSwitch::SyncSkipped, 1);
    // Nothing was synced and all writes are dropped, so the store is in its state before the first order.
    assert!(run_until_power_cut(&mut harness, ORDERS, 100).await);
    harness.gateway.restart().await;
    let report = harness.collect_report().await;
    println!("{report:?}");
    assert!(report.lost_count.min(report.missing_from_store_count) >= ORDERS as usize);
}
