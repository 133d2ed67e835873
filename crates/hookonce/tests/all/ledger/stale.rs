//! Stale events that would claim an unused `once` key.

use super::*;

on_both_stores!(
    stale_event_with_unused_key_is_held_and_sent_only_by_seq,
    held_event_completes_when_newer_event_claims_its_key,
    retry_after_a_typo_delivers_although_a_newer_version_has_arrived,
);

/// The route `paid` adds 1 to wallet `w9`, once for each object whose amount is 500.
async fn start_ledger(backend: StoreBackend, route_keys: &str) -> LedgerFixture {
    let paid_route = build_route("paid", "shop", "books")
        + "when = 'event.data.amount == 500'\nonce = 'hook.object'\nbody = '{\"n\": event.data.amount - 499}'\n"
        + "sql = \"UPDATE wallets SET minor = minor + :n WHERE name = 'w9'\"\n";
    LedgerFixture::start_with_route_keys(backend, Dialect::Sqlite, &(paid_route + route_keys)).await
}

async fn stale_event_with_unused_key_is_held_and_sent_only_by_seq(backend: StoreBackend) {
    let ledger = start_ledger(backend, "").await;
    for object in ["w1-a", "w1-b", "w1-c"] {
        ledger.send_state(object, 2, 0).await;
        ledger.send_state(object, 1, 500).await;
    }
    let held = ledger.gateway.list_items("/api/deliveries?state=in_doubt").await;
    assert_eq!(collect_field(&held, "reason_code"), ["stale_held"; 3]);
    ledger.assert_needs_attention().await;
    ledger.apply_state("w1-a", 3, 20).await;
    assert!(
        ledger
            .run_command_line("retry --state in_doubt --yes")
            .await
            .expect_failure()
            .contains("only by its number")
    );
    ledger.run_command_line("reroute --state stale --yes").await.expect_success();
    assert_eq!(ledger.list_seqs("in_doubt").await, collect_field(&held, "seq"));
    assert_eq!(ledger.wallet_database.query_balances(), [("w1".into(), 20)].into());

    ledger.run_command_line(&format!("retry {}", held[0]["seq"])).await.expect_success();
    ledger.run_command_line(&format!("reroute {}", held[1]["event"])).await.expect_success();
    ledger.run_command_line(&format!("discard {}", held[2]["seq"])).await.expect_success();
    ledger.assert_healthy_total(22).await;
    ledger.send_state("w1-a", 4, 500).await;
    ledger.assert_healthy_total(502).await;
}

async fn held_event_completes_when_newer_event_claims_its_key(backend: StoreBackend) {
    let ledger = start_ledger(backend, "").await;
    for (version, amount) in [(3, 0), (1, 500), (2, 500)] {
        ledger.send_state("w1-a", version, amount).await;
    }
    assert_eq!(ledger.list_seqs("in_doubt").await.len(), 2);
    ledger.send_state("w1-a", 5, 500).await;
    ledger.send_state("w1-a", 4, 500).await;
    ledger.assert_healthy_total(501).await;
}

#[tokio::test]
async fn explicit_stale_setting_holds_nothing() {
    for (setting, expected) in [("stale = 'skip'", 0), ("stale = 'deliver'", 1)] {
        let ledger = start_ledger(StoreBackend::Embedded, setting).await;
        ledger.send_state("w1-a", 2, 0).await;
        ledger.send_state("w1-a", 1, 500).await;
        ledger.assert_healthy_total(expected).await;
    }
}

async fn retry_after_a_typo_delivers_although_a_newer_version_has_arrived(backend: StoreBackend) {
    for (route_keys, is_held_first) in [("", false), ("stale = 'skip'", true)] {
        let ledger = start_ledger(backend, route_keys).await;
        ledger.replace_in_settings("amount - 499", "amuont - 499");
        ledger.run_command_line("reload").await.expect_success();
        ledger.send_state("w1-a", 1, 500).await;
        ledger.send_state("w1-a", 2, 30).await;
        let retry_first = async |state| {
            ledger.run_command_line(&format!("retry {}", ledger.list_seqs(state).await[0])).await
        };
        if !is_held_first {
            assert!(retry_first("dead").await.expect_failure().contains("amuont"));
        }
        ledger.replace_in_settings("amuont", "amount");
        ledger.run_command_line("reload").await.expect_success();
        if is_held_first {
            assert!(retry_first("dead").await.expect_failure().contains("its event is stale"));
        }
        retry_first(if is_held_first { "in_doubt" } else { "dead" }).await.expect_success();
        ledger.assert_healthy_total(31).await;
    }
}
