//! Fetching, caching and rotation of the payment gateway's webhook signing keys.

use hookonce_sandbox::paygate::PaygateMock;
use serde_json::json;

use super::orders::build_settled_event;
use super::payment_fixture::*;
use crate::support::*;

const STORED_KEY_COUNT_QUERY: &str = "SELECT count(*) FROM facts WHERE name LIKE 'keys:%'";

#[tokio::test]
async fn unknown_key_is_rejected_after_one_fetch_and_refetch_is_throttled() {
    let other_sandbox = PaygateMock::start_server(Default::default()).await.unwrap();
    for (pause, second_status, expected_fetch_count) in [("1h", 503, 2), ("0s", 401, 3)] {
        let sandbox = PaygateMock::start_server(Default::default()).await.unwrap();
        let pause_setting = format!("keys_pause = '{pause}'\napi_key =");
        let gateway = Gateway::start(
            &build_merchant_settings(sandbox.url(), "").replace("api_key =", &pause_setting),
        )
        .await;
        let merchant = PaymentFixture::from_parts(gateway, sandbox);
        let event = build_settled_event("dep_1", 100);
        let store = merchant.gateway.open_database();
        wait_until("the keys are stored", async || {
            store.query_row(STORED_KEY_COUNT_QUERY, [], |row| row.get(0)) == Ok(1)
        })
        .await;
        let send_forged =
            || fetch_status(merchant.gateway.build_paygate_webhook(&other_sandbox, &event));
        assert_eq!([send_forged().await, send_forged().await], [401, second_status]);
        assert_eq!(merchant.get_ledger()["key_fetches"], expected_fetch_count);
        assert_eq!(merchant.send_webhook(&event).await, 200);
    }
}

#[tokio::test]
async fn announced_key_is_prefetched_and_unknown_key_is_fetched_on_demand() {
    let merchant = PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "").await;
    let get_fetch_count = || merchant.get_ledger()["key_fetches"].clone();
    wait_until("the keys are fetched", async || get_fetch_count() == 1).await;
    merchant.control_sandbox(json!({"do": "rotate-key"}));
    wait_until("the notice causes a fetch", async || get_fetch_count() == 2).await;
    merchant.control_sandbox(json!({"do": "jump", "seconds": 7 * 24 * 3600}));
    let build_unknown_event =
        |id: &str| json!({"id": id, "type": "payout.invented", "data": {"new": true}});
    assert_eq!(
        (merchant.send_webhook(&build_unknown_event("evt_1")).await, get_fetch_count()),
        (200, json!(2))
    );

    merchant.control_sandbox(json!({"do": "rotate-key", "now": true}));
    let events: Vec<_> = (2..10).map(|n| build_unknown_event(&format!("evt_{n}"))).collect();
    let statuses =
        futures_util::future::join_all(events.iter().map(|event| merchant.send_webhook(event)))
            .await;
    assert_eq!((statuses, get_fetch_count()), (vec![200; 8], json!(3)));
    assert_eq!(merchant.gateway.list_items("/api/events?state=accepted").await.len(), 10);
}

#[tokio::test]
async fn webhook_gets_503_while_keys_cannot_be_fetched() {
    let merchant = PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "").await;
    wait_until("the keys are fetched", async || merchant.get_ledger()["key_fetches"] == 1).await;
    merchant.control_sandbox(json!({"do": "rotate-key", "now": true}));
    merchant.inject_fault("keys", "unavailable", 1000);
    let event = build_settled_event("dep_1", 100);
    wait_until("a fetch is held back", async || {
        let before = merchant.get_ledger()["key_fetches"].clone();
        assert_eq!(merchant.send_webhook(&event).await, 503);
        merchant.get_ledger()["key_fetches"] == before
    })
    .await;
    assert!(merchant.gateway.list_items("/api/events").await.is_empty());
}

#[tokio::test]
async fn stored_keys_expire_after_one_day() {
    let mut merchant = PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "").await;
    let store = merchant.gateway.open_database();
    wait_until("the keys are stored", async || {
        store.query_row(STORED_KEY_COUNT_QUERY, [], |row| row.get(0)) == Ok(1)
    })
    .await;
    merchant.inject_fault("keys", "unavailable", 1000);
    for (hours, status) in [(23, 200), (2, 503)] {
        merchant.gateway.kill_process();
        store
            .execute(
                "UPDATE facts SET at_ms = at_ms - ?1 * 3600000 WHERE name LIKE 'keys:%'",
                [hours],
            )
            .unwrap();
        merchant.gateway.restart().await;
        assert_eq!(merchant.send_webhook(&build_settled_event("dep_1", 100)).await, status);
    }
}
