//! `/out` against the sandbox: duplicates of a call create exactly one order.

use futures_util::future::join_all;
use hookonce_sandbox::paygate::PaygateMock;
use reqwest::Method;
use serde_json::json;

use super::payment_fixture::*;
use crate::support::*;

on_both_stores!(
    one_reference_creates_one_withdrawal,
    erase_removes_resolved_calls_of_an_object_or_contact,
    equivalent_bodies_create_one_order,
    rejection_allows_retry_with_a_derived_key_but_not_a_caller_key,
    unresolved_call_is_listed_and_blocks_its_reference,
    expired_idempotency_key_is_never_sent,
);

async fn equivalent_bodies_create_one_order(backend: StoreBackend) {
    let mut merchant = PaymentFixture::start_with_sandbox(backend, "").await;
    let mut order = build_order_body("r1", 50_000);
    merchant.inject_fault("deposit", "lose-reply", 2);
    let responses = join_all((0..8).map(|_| merchant.post_call("deposits", &order))).await;
    assert!(responses.iter().all(|response| response.get_response_summary() == (201, "done", "")
        && response.get_order_id() == responses[0].get_order_id()));

    merchant.gateway.restart().await;
    order["client"]["ip"] = "192.0.2.2".into();
    let fields = order
        .as_object()
        .unwrap()
        .iter()
        .rev()
        .map(|(name, value)| format!("\"{name}\" :\n{value:#}"));
    let reordered = format!("{{ {} }}", fields.collect::<Vec<_>>().join(" , "));
    let duplicate = OutResponse::from_request(
        build_out_request(&merchant.gateway, Method::POST, "deposits").body(reordered),
    )
    .await;
    assert_eq!(
        (&duplicate.body, duplicate.get_header("idempotent-replay")),
        (&responses[0].body, "true")
    );
    assert!(duplicate.body["legs"][0]["qr_payload"].as_str().unwrap().contains(NEVER_STORED[0]));
    assert_eq!(duplicate.get_header("cache-control"), "no-store");
    assert_eq!(merchant.get_ledger()["deposits"], 1);

    order["amount_minor"] = 60_000.into();
    assert_ne!(
        merchant.post_call("deposits", &order).await.get_order_id(),
        duplicate.get_order_id()
    );
}

async fn one_reference_creates_one_withdrawal(backend: StoreBackend) {
    let merchant = PaymentFixture::start_with_sandbox(backend, "").await;
    merchant.control_sandbox(json!({"do": "fund", "amount_minor": 1_000_000}));
    let first = build_order_body("w1", 10_000);
    let changed = build_order_body("w1", 20_000);
    let created = merchant.post_call("withdrawals", &first).await;
    assert_eq!(
        merchant.post_call("withdrawals", &changed).await.get_response_summary(),
        (409, "unknown", "reference_used")
    );
    assert_eq!(
        merchant.post_call("withdrawals", &first).await.get_order_id(),
        created.get_order_id()
    );
    assert_eq!(merchant.get_ledger()["withdrawals"], 1);

    let intentional_request = build_out_request(&merchant.gateway, Method::POST, "withdrawals")
        .header("idempotency-key", "two");
    assert_ne!(
        OutResponse::from_request(intentional_request.json(&changed)).await.get_order_id(),
        created.get_order_id()
    );
}

async fn erase_removes_resolved_calls_of_an_object_or_contact(backend: StoreBackend) {
    let merchant = PaymentFixture::start_with_sandbox(backend, "wait = '500ms'").await;
    let first = merchant.post_call("deposits", &build_order_body("r1", 50_000)).await;
    for reference in ["r2", "r3"] {
        merchant.post_call("deposits", &build_order_body(reference, 50_000)).await;
    }
    merchant.inject_fault("deposit", "unavailable", 1000);
    assert_eq!(merchant.post_call("deposits", &build_order_body("r4", 50_000)).await.status, 504);
    merchant.inject_fault("deposit", "unavailable", 0);

    let erase = async |flag, key| {
        merchant.gateway.run_command(&["erase", flag, key, "--yes"]).await.expect_success()
    };
    assert!(erase("--object", first.get_order_id()).await.contains("calls erased: 1"));
    assert!(!erase("--contact", "u2").await.contains("calls erased"));
    let output = erase("--contact", "u1").await;
    assert!(
        output.contains("calls erased: 2") && output.contains("were not looked for"),
        "{output}"
    );
    assert_eq!(
        merchant.post_call("deposits", &build_order_body("r1", 50_000)).await.get_order_id(),
        first.get_order_id()
    );
    assert_eq!(merchant.post_call("deposits", &build_order_body("r4", 50_000)).await.status, 201);
}

async fn rejection_allows_retry_with_a_derived_key_but_not_a_caller_key(backend: StoreBackend) {
    let merchant = PaymentFixture::start_with_sandbox(backend, "").await;
    let derived = build_order_body("w1", 10_000);
    let own = build_order_body("w2", 10_000);
    let with_key = |body| {
        OutResponse::from_request(
            build_out_request(&merchant.gateway, Method::POST, "withdrawals")
                .header("idempotency-key", "k")
                .json(body),
        )
    };
    let rejected = (402, "refused", "insufficient_balance");
    assert_eq!(merchant.post_call("withdrawals", &derived).await.get_response_summary(), rejected);
    assert_eq!(merchant.post_call("withdrawals", &derived).await.get_response_summary(), rejected);
    assert_eq!(with_key(&own).await.get_response_summary(), rejected);

    merchant.control_sandbox(json!({"do": "fund", "amount_minor": 1_000_000}));
    let created = merchant.post_call("withdrawals", &derived).await;
    assert_eq!(
        merchant.post_call("withdrawals", &derived).await.get_order_id(),
        created.get_order_id()
    );
    assert_eq!(with_key(&own).await.get_response_summary(), rejected);
    assert_eq!(
        with_key(&derived).await.get_response_summary(),
        (409, "unknown", "idempotency_key_reused")
    );
    assert_eq!(merchant.get_ledger()["withdrawals"], 1);
}

async fn unresolved_call_is_listed_and_blocks_its_reference(backend: StoreBackend) {
    let mut merchant = PaymentFixture::start_with_sandbox(backend, "wait = '500ms'").await;
    let order = build_order_body("r1", 50_000);
    let changed = build_order_body("r1", 70_000);
    merchant.inject_fault("deposit", "lose-reply", 1000);
    let unknown = merchant.post_call("deposits", &order).await;
    assert_eq!(unknown.get_response_summary(), (504, "unknown", "outcome_unknown"));
    assert_eq!(unknown.body["error"]["retryable"], true);
    assert!(unknown.body["error"]["message"].as_str().unwrap().contains("safe to repeat"));

    merchant.inject_fault("deposit", "lose-reply", 0);
    merchant.gateway.restart().await;
    assert_eq!(merchant.gateway.list_items("/api/calls").await[0]["reference"], "r1");
    assert!(
        merchant
            .gateway
            .run_command(&["calls"])
            .await
            .expect_success()
            .contains("/v1/pay/deposits")
    );
    let blocked = (409, "unknown", "reference_unresolved");
    assert_eq!(merchant.post_call("deposits", &changed).await.get_response_summary(), blocked);
    let new_key = build_out_request(&merchant.gateway, Method::POST, "deposits")
        .header("idempotency-key", "new");
    assert_eq!(
        OutResponse::from_request(new_key.json(&order)).await.get_response_summary(),
        blocked
    );

    let created = merchant.post_call("deposits", &order).await;
    assert!(merchant.gateway.list_items("/api/calls").await.is_empty());
    assert_eq!(
        merchant.gateway.list_items("/api/calls?state=done").await[0]["order"],
        created.get_order_id()
    );
    assert_eq!(merchant.get_ledger()["deposits"], 1);
    assert_eq!(merchant.post_call("deposits", &changed).await.status, 201);
}

async fn expired_idempotency_key_is_never_sent(backend: StoreBackend) {
    let merchant =
        PaymentFixture::start_with_sandbox(backend, "wait = '100ms'\nkey_life = '1s'").await;
    let completed_order = build_order_body("r1", 50_000);
    let unresolved_order = build_order_body("r2", 50_000);
    let first = merchant.post_call("deposits", &completed_order).await;
    merchant.inject_fault("deposit", "unavailable", 1);
    assert_eq!(merchant.post_call("deposits", &unresolved_order).await.status, 504);
    tokio::time::sleep(from_millis(1100)).await;
    merchant.control_sandbox(json!({"do": "jump", "seconds": 8 * 24 * 3600}));

    let late = merchant.post_call("deposits", &completed_order).await;
    assert_eq!(
        (late.get_response_summary(), late.get_order_id()),
        ((200, "done", ""), first.get_order_id())
    );
    assert_eq!(
        merchant.post_call("deposits", &unresolved_order).await.get_response_summary(),
        (409, "unknown", "idempotency_key_expired")
    );
    assert_eq!(merchant.get_ledger()["deposits"], 1);

    let call = merchant.gateway.list_items("/api/calls").await[0]["seq"].to_string();
    merchant.gateway.run_command(&["calls", "--close", &call]).await.expect_success();
    assert!(
        merchant
            .gateway
            .run_command(&["calls", "--close", &call])
            .await
            .expect_failure()
            .contains("already closed")
    );
    assert_eq!(
        merchant.gateway.list_items("/api/audit").await[0]["detail"],
        format!("call {call}")
    );
    assert_eq!(merchant.post_call("deposits", &unresolved_order).await.status, 201);
}

#[tokio::test]
async fn call_body_is_erased_when_its_key_expires() {
    let mut merchant =
        PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "key_life = '100ms'").await;
    merchant.post_call("deposits", &build_order_body("r1", 50_000)).await;
    assert!(merchant.gateway.has_text_on_disk("5550001234"));
    tokio::time::sleep(from_millis(200)).await;
    wait_until("the account number is gone", async || {
        merchant.gateway.restart().await;
        merchant.gateway.stop_process().await;
        !merchant.gateway.has_text_on_disk("5550001234")
    })
    .await;
}

#[tokio::test]
async fn status_202_is_success_and_duplicate_waits_for_the_call_in_flight() {
    let merchant = PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "").await;
    merchant.control_sandbox(json!({"do": "next", "script": {"waiting": true}}));
    merchant.inject_fault("deposit", "slow", 1);
    let order = build_order_body("r1", 50_000);
    let responses = join_all((0..2).map(|_| merchant.post_call("deposits", &order))).await;
    assert!(
        responses.iter().all(|response| response.get_response_summary() == (202, "done", "")),
        "{responses:?}"
    );
    assert_eq!(merchant.get_ledger()["deposits"], 1);
}

#[tokio::test]
async fn slip_is_deduplicated_across_encodings_and_never_stored() {
    let merchant = PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "").await;
    let deposit = merchant.post_call("deposits", &build_order_body("r1", 50_000)).await;
    let path = format!("deposits/{}/slip", deposit.get_order_id());
    let upload = |boundary: &str| {
        let part = "Content-Disposition: form-data; name=\"slip\"; filename=\"a.png\"\r\n\r\nPICTURE-OF-A-SLIP!";
        let request = build_out_request(&merchant.gateway, Method::POST, &path)
            .header("content-type", format!("multipart/form-data; boundary={boundary}"));
        OutResponse::from_request(
            request.body(format!("--{boundary}\r\n{part}\r\n--{boundary}--\r\n")),
        )
    };
    merchant.inject_fault("slip", "unavailable", 1);
    assert_eq!(upload("one").await.get_response_summary(), (202, "done", ""));
    assert_eq!(upload("two").await.get_header("idempotent-replay"), "true");
    let as_json = merchant.post_call(&path, &json!({"image": "UElDVFVSRS1PRi1BLVNMSVAh"})).await;
    assert_eq!(as_json.get_header("idempotent-replay"), "true");

    wait_until("the deposit is credited", async || merchant.list_deltas().await == [50_000]).await;
    let types: Vec<_> = merchant
        .list_webhooks(deposit.get_order_id())
        .iter()
        .map(|webhook| webhook["type"].clone())
        .collect();
    assert_eq!(types, ["deposit.slip_received", "deposit.settled"]);
    assert!(merchant.gateway.has_text_on_disk(deposit.get_order_id()));
    for text in ["PICTURE-OF-A-SLIP", "UElDVFVSRS1PRi1BLVNMSVAh", NEVER_STORED[0], NEVER_STORED[1]]
    {
        assert!(!merchant.gateway.has_text_on_disk(text), "{text}");
    }
    let own_token = build_out_request(&merchant.gateway, Method::POST, &path)
        .header("hookonce-slip-token", "other");
    assert_eq!(
        OutResponse::from_request(own_token.body(r#"{"image":"aGk="}"#))
            .await
            .get_response_summary()
            .2,
        "invalid_slip_token"
    );
    let unknown_deposit =
        merchant.post_call("deposits/dep_0/slip", &json!({"image": "aGk="})).await;
    assert_eq!(unknown_deposit.get_response_summary(), (404, "refused", "not_found"));
}

#[tokio::test]
async fn authentication_failure_neither_rejects_a_call_nor_blocks_its_reference() {
    let mut merchant =
        PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "signed_lines = ['{nonce}']")
            .await;
    assert_eq!(
        merchant
            .post_call("deposits", &build_order_body("r1", 50_000))
            .await
            .get_response_summary(),
        (401, "unknown", "invalid_signature")
    );
    assert!(merchant.gateway.list_items("/api/calls").await.is_empty());
    merchant.gateway.write_settings(&build_merchant_settings(merchant.sandbox.url(), ""));
    merchant.gateway.restart().await;

    let mut order = build_order_body("r1", 60_000);
    order["currency"] = 764.into();
    assert_eq!(
        merchant.post_call("deposits", &order).await.get_response_summary(),
        (400, "refused", "invalid_request")
    );
    assert_eq!(
        merchant
            .post_call("deposits", &build_order_body("r1", 60_050))
            .await
            .get_response_summary(),
        (422, "refused", "amount_not_supported")
    );
    assert_eq!(merchant.post_call("deposits", &build_order_body("r1", 60_000)).await.status, 201);
}

#[tokio::test]
async fn rejection_is_replayed_although_the_provider_does_not_store_it() {
    let mut merchant =
        PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "version = '2020-01-01'").await;
    merchant.control_sandbox(json!({"do": "fund", "amount_minor": 1_000_000}));
    let rejected = (400, "refused", "unsupported_version");
    for is_duplicate in [false, true] {
        let call = build_out_request(&merchant.gateway, Method::POST, "withdrawals")
            .header("idempotency-key", "k");
        let response = OutResponse::from_request(call.json(&build_order_body("w1", 10_000))).await;
        assert_eq!(
            (response.get_response_summary(), response.get_header("idempotent-replay") == "true"),
            (rejected, is_duplicate)
        );
        merchant.gateway.write_settings(&build_merchant_settings(merchant.sandbox.url(), ""));
        merchant.gateway.restart().await;
    }
    assert_eq!(merchant.get_ledger()["withdrawals"], 0);
}

#[tokio::test]
async fn reads_are_signed_with_their_query() {
    let merchant = PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "").await;
    merchant.inject_fault("read", "lose-reply", 1);
    let read =
        |path| OutResponse::from_request(build_out_request(&merchant.gateway, Method::GET, path));
    assert_eq!(
        read("quote?channel=withdrawal&amount_minor=50000").await.body["fee_total_minor"],
        1000
    );
    assert_eq!(read("senders?end_user_ref=%E0%B8%81+o'x").await.body, json!({"data": []}));
    assert_eq!(read("banks").await.body["data"][0]["bank_code"], "002");
    assert_eq!(read("balance").await.body["available_minor"], 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn concurrent_calls_on_two_nodes_create_one_order() {
    let sandbox = PaygateMock::start_server(Default::default()).await.unwrap();
    let settings =
        StoreBackend::Postgres.create_store_setting() + &build_merchant_settings(sandbox.url(), "");
    let other = Gateway::start(&settings).await;
    let merchant = PaymentFixture::from_parts(Gateway::start(&settings).await, sandbox);
    let orders: Vec<_> = (0..16)
        .map(|n| {
            let mut order = build_order_body("r1", 50_000);
            order["client"]["ip"] = format!("192.0.2.{n}").into();
            order
        })
        .collect();
    let nodes = [&merchant.gateway, &other].into_iter().cycle();
    let responses =
        join_all(nodes.zip(&orders).map(|(node, order)| post_out_call(node, "deposits", order)))
            .await;
    assert!(
        responses.iter().all(|response| response.get_order_id() == responses[0].get_order_id())
    );
    assert_eq!(merchant.get_ledger()["deposits"], 1);
}
