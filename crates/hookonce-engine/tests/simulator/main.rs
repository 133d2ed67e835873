//! Seeded runs of the real rules, dispatchers, calls and embedded store, on a virtual clock.
//!
//! There are four scenarios: `events`, `ledger`, `sales` and `payments`. `SEEDS=1000` runs more seeds of
//! each, and `SEED=7` reruns one.

mod destinations;
mod events;
mod ledger;
mod network;
mod node;
mod payments;
mod sales;
mod senders;
mod simulation;

use std::collections::BTreeMap;

use hookonce_testkit::get_env_count;

/// How often each case that a scenario must cover has occurred.
type CaseCounts = Vec<(&'static str, usize)>;

/// A deliberate bug that the checks must detect.
#[derive(Clone, Copy, PartialEq)]
enum InjectedBug {
    None,
    NoVersionGuard,
    LateReceipt,
    LostUnknownOutcome,
    RerenderedBody,
    LostIdempotencyKeys,
    LostResponseAsRejection,
    UndetectedStoreRollback,
    UndetectedDatabaseRollback,
    DiscardWithoutReceipt,
}

trait SimulationScenario: AsyncFn(u64, InjectedBug) -> CaseCounts + Copy + Send + 'static {}
impl<T: AsyncFn(u64, InjectedBug) -> CaseCounts + Copy + Send + 'static> SimulationScenario for T {}

/// A run has its own thread, so that a failure's message can be caught.
fn run_seed(
    scenario: impl SimulationScenario,
    seed: u64,
    bug: InjectedBug,
) -> Result<CaseCounts, String> {
    let run = std::thread::spawn(move || {
        // Jitter, nonces and the sandbox's ids are drawn from this thread's generator.
        fastrand::seed(seed);
        node::block_on(scenario(seed, bug))
    });
    run.join().map_err(|panic| panic.downcast::<String>().map_or(String::new(), |text| *text))
}

fn assert_invariants_hold(name: &str, scenario: impl SimulationScenario) {
    let single_seed = get_env_count("SEED", 0);
    let mut case_counts = BTreeMap::<_, usize>::new();
    let seeds =
        if single_seed > 0 { single_seed..=single_seed } else { 1..=get_env_count("SEEDS", 10) };
    for seed in seeds.clone() {
        let cases = run_seed(scenario, seed, InjectedBug::None);
        for (case, occurrence_count) in
            cases.unwrap_or_else(|_| panic!("run it again with SEED={seed}"))
        {
            *case_counts.entry(case).or_default() += occurrence_count;
        }
    }
    println!("{name}, in {} runs: {case_counts:#?}", seeds.count());
    assert!(
        single_seed > 0 || case_counts.values().all(|occurrence_count| *occurrence_count > 0),
        "the runs were too easy"
    );
}

fn assert_deterministic(scenario: impl SimulationScenario) {
    assert_eq!(
        run_seed(scenario, 2, InjectedBug::None).unwrap(),
        run_seed(scenario, 2, InjectedBug::None).unwrap()
    );
}

fn assert_bug_detected(
    scenario: impl SimulationScenario,
    bug: InjectedBug,
    expected_message: &str,
) {
    let mut failures = (1..20).filter_map(|seed| run_seed(scenario, seed, bug).err());
    assert!(
        failures.any(|failure| failure.contains(expected_message)),
        "no run failed with `{expected_message}`"
    );
}

#[test]
fn the_promises_hold_for_events() {
    assert_invariants_hold("events", events::run_scenario);
}

#[test]
fn the_promises_hold_for_the_ledger() {
    assert_invariants_hold("ledger", ledger::run_scenario);
}

#[test]
fn the_promises_hold_for_sales() {
    assert_invariants_hold("sales", sales::run_scenario);
}

#[test]
fn the_promises_hold_for_payments() {
    assert_invariants_hold("payments", payments::run_scenario);
}

#[test]
fn same_seed_produces_same_run() {
    assert_deterministic(events::run_scenario);
    assert_deterministic(ledger::run_scenario);
    assert_deterministic(sales::run_scenario);
    assert_deterministic(payments::run_scenario);
}

#[test]
fn control_missing_version_guard_is_detected() {
    assert_bug_detected(events::run_scenario, InjectedBug::NoVersionGuard, "promise 4");
}

#[test]
fn control_receipt_outside_transaction_is_detected() {
    assert_bug_detected(events::run_scenario, InjectedBug::LateReceipt, "promise 5");
}

#[test]
fn control_lost_unknown_outcome_is_detected() {
    assert_bug_detected(
        sales::run_scenario,
        InjectedBug::LostUnknownOutcome,
        "a copy that Meta would count",
    );
}

#[test]
fn control_body_rendered_per_attempt_is_detected() {
    assert_bug_detected(
        sales::run_scenario,
        InjectedBug::RerenderedBody,
        "one sale has two bodies",
    );
}

#[test]
fn control_idempotency_keys_lost_in_crash_are_detected() {
    assert_bug_detected(
        payments::run_scenario,
        InjectedBug::LostIdempotencyKeys,
        "a key that the gateway may have forgotten",
    );
}

#[test]
fn control_lost_response_treated_as_rejection_is_detected() {
    assert_bug_detected(
        payments::run_scenario,
        InjectedBug::LostResponseAsRejection,
        "refused, but it has an order",
    );
}

#[test]
fn control_unhandled_store_rollback_is_detected() {
    assert_bug_detected(
        ledger::run_scenario,
        InjectedBug::UndetectedStoreRollback,
        "the ledger invariant",
    );
}

#[test]
fn control_unhandled_database_rollback_is_detected() {
    assert_bug_detected(
        ledger::run_scenario,
        InjectedBug::UndetectedDatabaseRollback,
        "the ledger invariant",
    );
}

#[test]
fn control_discard_ignoring_receipt_is_detected() {
    assert_bug_detected(
        ledger::run_scenario,
        InjectedBug::DiscardWithoutReceipt,
        "the ledger invariant",
    );
}
