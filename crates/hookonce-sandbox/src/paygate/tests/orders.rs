use super::*;

fn get_amounts(deposit: &Value) -> [i64; 4] {
    [
        "transferred_amount_minor",
        "amount_received_minor",
        "fee_total_minor",
        "credited_amount_minor",
    ]
    .map(|field| deposit[field].as_i64().unwrap())
}

fn get_order_status(order: &Value) -> (&str, bool) {
    (order["status"].as_str().unwrap(), order["is_terminal"].as_bool().unwrap())
}

#[tokio::test]
async fn settled_deposit_clears_after_72_hours() {
    let merchant = MerchantFixture::start_sandbox().await;
    let deposit = merchant.create_deposit("three-legs").await;
    assert_eq!(deposit["id"], deposit["deposit_id"]);
    let legs = deposit["legs"].as_array().unwrap();
    let parts: Vec<_> = legs.iter().map(|leg| leg["amount_minor"].as_i64().unwrap()).collect();
    assert_eq!(parts, [16_600, 16_700, 16_700]);

    assert_eq!(
        get_amounts(&merchant.upload_slip(&deposit, "YQ").await),
        [50_000, 50_000, 750, 49_250]
    );
    merchant.advance_clock(71 * HOUR);
    assert_eq!(merchant.fetch_balance_buckets().await, [0, 49_250, 0]);
    merchant.advance_clock(HOUR);
    assert_eq!(merchant.fetch_balance_buckets().await, [49_250, 0, 0]);
    assert_eq!(
        merchant.list_event_types(),
        ["deposit.slip_received", "deposit.settled", "balance.cleared"]
    );
    let cleared = &merchant.list_events()[2]["data"]["object"];
    assert!(get_id(cleared).starts_with("btxn_"), "{cleared}");
    assert_eq!(
        [&cleared["amount_minor"], &cleared["deposit_id"]],
        [&json!(49_250), &deposit["id"]]
    );
}

#[tokio::test]
async fn created_deposit_has_unique_legs_checkout_page_and_expiry() {
    let merchant = MerchantFixture::start_sandbox().await;
    let first =
        merchant.create_order("deposits", r#"{"legs": 3, "expires_in_seconds": 600}"#, 900).await;
    let deposit = &first.body;
    let other = merchant.create_deposit("three-legs").await;
    assert_eq!((first.status, get_minutes_until(&deposit["expires_at"])), (201, 10));
    let legs = [deposit, &other].into_iter().flat_map(|order| order["legs"].as_array().unwrap());
    let texts =
        legs.flat_map(|leg| ["leg_ref", "qr_payload"].map(|field| leg[field].as_str().unwrap()));
    assert_eq!(texts.collect::<std::collections::HashSet<_>>().len(), 12);
    let page = merchant.client.get(deposit["checkout_url"].as_str().unwrap()).send().await.unwrap();
    assert!(page.text().await.unwrap().contains("nothing can be paid here"));
}

#[tokio::test]
async fn webhook_contains_full_deposit_for_each_liquidity_source() {
    let merchant = MerchantFixture::start_sandbox().await;
    for (script, image, source) in
        [("{}", "YQ", "internal"), (r#"{"external": true}"#, "Yg", "external_gateway")]
    {
        let mut paid = merchant.upload_slip(&merchant.create_deposit(script).await, image).await;
        assert_eq!(paid["liquidity_source"], source);
        assert_eq!(get_amounts(&paid), [50_000, 50_000, 750, 49_250]);
        let parts = paid["fee_breakdown"].as_array().unwrap().iter();
        assert_eq!(parts.map(|part| part["amount_minor"].as_i64().unwrap()).sum::<i64>(), 750);

        let event = merchant.list_events().pop().unwrap();
        assert_eq!(
            (get_id(&event).split('_').next(), get_minutes_until(&event["created_at"])),
            (Some("evt"), 0)
        );
        paid.as_object_mut().unwrap().remove("slip_token");
        let mut webhook_object = event["data"]["object"].clone();
        // Timestamps are relative to the wall clock, so a clock jump shifts them.
        webhook_object["expires_at"] = paid["expires_at"].clone();
        assert_eq!(webhook_object, paid);
        assert!(
            webhook_object["end_user_ref"] == "u1"
                && webhook_object["merchant_reference"].is_string()
        );
    }
}

#[tokio::test]
async fn each_script_emits_events_with_increasing_versions() {
    for (script, slip, expected) in [
        ("late-after-expiry", false, "expired slip_received settled"),
        ("late-after-cancel", false, "canceled slip_received settled"),
        ("reversed", false, "slip_received settled reversed"),
        ("duplicate-slip", true, "slip_received under_review"),
        ("unreadable-slip", true, "slip_received slip_rejected"),
    ] {
        let merchant = MerchantFixture::start_sandbox().await;
        let deposit = merchant.create_deposit(script).await;
        if slip {
            merchant.upload_slip(&deposit, "YQ").await;
        }
        merchant.advance_clock(60);
        let expected: Vec<_> =
            expected.split(' ').map(|status| format!("deposit.{status}")).collect();
        assert_eq!(merchant.list_event_types(), expected);
        let versions = merchant
            .list_events()
            .into_iter()
            .map(|event| event["data"]["object"]["version"].as_u64());
        assert!(versions.is_sorted_by(|a, b| a < b));
    }
}

#[tokio::test]
async fn waiting_deposit_is_matched_or_terminally_canceled() {
    let merchant = MerchantFixture::start_sandbox().await;
    let matching = merchant.create_order("deposits", "wait-then-match", 50_000).await;
    assert_eq!((matching.status, &matching.body["legs"]), (202, &json!([])));
    assert_eq!(get_order_status(&matching.body), ("awaiting_liquidity", false));
    assert_eq!(matching.body["retry_after_seconds"], 3);
    assert_eq!(matching.body["liquidity"]["suggested_amounts_minor"], json!([40_000, 60_000]));
    let unmatched = merchant.create_deposit("no-liquidity").await;
    merchant.advance_clock(10);
    assert!(merchant.fetch_deposit(&matching.body).await["legs"][0]["qr_payload"].is_string());
    let unmatched = merchant.fetch_deposit(&unmatched).await;
    assert_eq!(get_order_status(&unmatched), ("canceled", true));
    assert_eq!(unmatched["cancel_reason_code"], "no_liquidity_available");
    assert_eq!(merchant.list_event_types(), ["deposit.matched", "deposit.canceled"]);
}

#[tokio::test]
async fn each_slip_kind_gets_expected_verdict() {
    let merchant = MerchantFixture::start_sandbox().await;
    let unreadable = merchant.create_deposit("unreadable-slip").await;
    let rejected = merchant.upload_slip(&unreadable, "YQ").await;
    assert_eq!(
        (get_order_status(&rejected), &rejected["retryable"]),
        (("slip_rejected", false), &json!(true))
    );
    assert_eq!(get_order_status(&merchant.upload_slip(&unreadable, "Yg").await), ("settled", true));

    let reused = merchant.upload_slip(&merchant.create_deposit("manual").await, "Yg").await;
    assert_eq!(reused["review"]["reasons"][0]["code"], "DUPLICATE_SLIP");
    let wrong_name = merchant.upload_slip(&merchant.create_deposit("wrong-name").await, "Yw").await;
    assert_eq!(get_order_status(&wrong_name), ("under_review", false));
}

#[tokio::test]
async fn confirmed_sender_skips_name_review() {
    let merchant = MerchantFixture::start_sandbox().await;
    merchant.upload_slip(&merchant.create_deposit("manual").await, "YQ").await;
    assert_eq!(merchant.get_json("senders?end_user_ref=u2").await["data"], json!([]));
    let sender = &merchant.get_json("senders?end_user_ref=u1").await["data"][0];
    assert_eq!(sender["account_masked"], "xxxxxx1234");

    let mut body = build_order(10_000);
    (body["sender"], body["sender_id"]) = (Value::Null, sender["sender_id"].clone());
    merchant.execute_control(json!({"do": "next", "script": "wrong-name"}));
    let deposit = merchant.post_json("deposits", "k", &body).await.body;
    assert_eq!(merchant.upload_slip(&deposit, "Yg").await["status"], "settled");
}

#[tokio::test]
async fn expired_and_canceled_deposits_accept_slips_for_24_hours() {
    let merchant = MerchantFixture::start_sandbox().await;
    let late = merchant.create_deposit("short-expiry").await;
    let unpaid = merchant.create_deposit("manual").await;
    let canceled = merchant.create_deposit("manual").await;
    let cancel = merchant
        .post_json(&format!("deposits/{}/cancel", get_id(&canceled)), "k", &json!({}))
        .await;
    assert_eq!(get_order_status(&cancel.body), ("canceled", false));
    assert_eq!(get_minutes_until(&cancel.body["late_slip_accepted_until"]), 24 * 60);
    merchant.advance_clock(240);
    assert_eq!(get_order_status(&merchant.fetch_deposit(&late).await), ("expired", false));

    merchant.advance_clock(23 * HOUR);
    assert_eq!(merchant.upload_slip(&late, "YQ").await["status"], "settled");
    assert_eq!(merchant.upload_slip(&canceled, "Yg").await["status"], "settled");
    merchant.advance_clock(2 * HOUR);
    assert_eq!(get_order_status(&merchant.fetch_deposit(&unpaid).await), ("expired", true));
    let too_late = merchant.build_slip_request(&unpaid, "k2").json(&json!({"image": "Yw"}));
    assert_eq!(
        GatewayTestResponse::from_request(too_late).await.get_error(),
        (410, "deposit_closed")
    );
}

#[tokio::test]
async fn expiry_can_be_rescheduled() {
    let merchant = MerchantFixture::start_sandbox().await;
    let deposit = merchant.create_deposit("short-expiry").await;
    merchant.execute_control(
        json!({"do": "order", "id": get_id(&deposit), "action": "expire-in", "seconds": HOUR}),
    );
    merchant.advance_clock(HOUR / 2);
    assert_eq!(merchant.fetch_deposit(&deposit).await["status"], "matched");
    merchant.advance_clock(HOUR / 2);
    assert_eq!(merchant.fetch_deposit(&deposit).await["status"], "expired");
}

#[tokio::test]
async fn user_is_credited_minimum_of_ordered_and_transferred() {
    let merchant = MerchantFixture::start_sandbox().await;
    let underpaid = merchant.upload_slip(&merchant.create_deposit("underpaid").await, "YQ").await;
    assert_eq!(
        (get_amounts(&underpaid), &underpaid["overpayment"]),
        ([40_000, 40_000, 600, 39_400], &Value::Null)
    );
    let overpaid = merchant.upload_slip(&merchant.create_deposit("overpaid").await, "Yg").await;
    assert_eq!(get_amounts(&overpaid), [60_000, 50_000, 750, 49_250]);
    assert_eq!(overpaid["overpayment"]["amount_minor"], 10_000);
    assert_eq!(merchant.get_ledger_report()["users_minor"]["u1"], 90_000);
}

#[tokio::test]
async fn reversed_deposit_leaves_zero_balance_and_never_clears() {
    let merchant = MerchantFixture::start_sandbox().await;
    merchant.create_deposit("reversed").await;
    merchant.advance_clock(100 * HOUR);
    assert_eq!(merchant.fetch_balance_buckets().await, [0, 0, 0]);
    assert_eq!(merchant.list_event_types().last().unwrap(), "deposit.reversed");
}

#[tokio::test]
async fn withdrawal_requires_available_balance_for_amount_and_fee() {
    let merchant = MerchantFixture::start_sandbox().await;
    merchant.upload_slip(&merchant.create_deposit("manual").await, "YQ").await;
    let quote = merchant.get_json("quote?channel=withdrawal&amount_minor=7000").await;
    assert_eq!(quote["fee_total_minor"], 1000);
    merchant.execute_control(json!({"do": "fund", "amount_minor": 7999}));
    let rejected = merchant.post_json("withdrawals", "k", &build_order(7000)).await;
    assert_eq!(rejected.get_error(), (402, "insufficient_balance"));
    assert_eq!(merchant.get_ledger_report()["withdrawals"], 0);

    merchant.execute_control(json!({"do": "fund", "amount_minor": 1}));
    let withdrawal = merchant.create_order("withdrawals", "seven-fills", 7000).await.body;
    merchant.advance_clock(60);
    let fills =
        merchant.list_events().into_iter().filter(|event| event["type"] == "withdrawal.filled");
    let fills: Vec<_> =
        fills.map(|event| event["data"]["object"]["fill"]["amount_minor"].clone()).collect();
    assert_eq!(fills, vec![json!(1000); 7]);
    let final_state = merchant.get_json(&format!("withdrawals/{}", get_id(&withdrawal))).await;
    assert_eq!(
        (get_order_status(&final_state), &final_state["remaining_minor"]),
        (("settled", true), &json!(0))
    );
    assert_eq!(merchant.fetch_balance_buckets().await, [0, 49_250, 0]);
    assert_eq!(merchant.list_event_types().last().unwrap(), "withdrawal.settled");
}

#[tokio::test]
async fn open_withdrawal_reserves_amount_and_fee() {
    let merchant = MerchantFixture::start_sandbox().await;
    merchant.execute_control(json!({"do": "fund", "amount_minor": 20_000}));
    let withdrawal = merchant.create_order("withdrawals", "manual", 9000).await.body;
    assert_eq!(merchant.fetch_balance_buckets().await, [10_000, 0, 10_000]);
    merchant.execute_control(
        json!({"do": "order", "id": get_id(&withdrawal), "action": "fill", "parts": 3}),
    );
    assert_eq!(merchant.fetch_balance_buckets().await, [10_000, 0, 7000]);
    let fill = &merchant.list_events()[0]["data"]["object"]["fill"];
    assert!(fill["leg_ref"].is_string() && get_minutes_until(&fill["settled_at"]) == 0, "{fill}");
}

#[tokio::test]
async fn expired_withdrawal_refunds_only_unfilled_amount() {
    let merchant = MerchantFixture::start_sandbox().await;
    merchant.execute_control(json!({"do": "fund", "amount_minor": 10_000}));
    let withdrawal = merchant.create_order("withdrawals", "part-paid-expiry", 9000).await.body;
    merchant.advance_clock(60);
    let final_state = merchant.get_json(&format!("withdrawals/{}", get_id(&withdrawal))).await;
    assert_eq!(
        (get_order_status(&final_state), &final_state["refunded_minor"]),
        (("expired", true), &json!(6000))
    );
    assert_eq!(merchant.fetch_balance_buckets().await, [6000, 0, 0]);
    assert_eq!(merchant.list_event_types(), ["withdrawal.filled", "withdrawal.expired"]);
}

#[tokio::test]
async fn random_lifecycles_are_deterministic_and_balances_reconcile() {
    let run = async |seed| {
        let options = PaygateOptions {
            seed: Some(seed),
            random_lifecycles: true,
            ..PaygateOptions::default()
        };
        let merchant = MerchantFixture::start_with_options(options).await;
        merchant.execute_control(json!({"do": "fund", "amount_minor": 10_000_000}));
        for index in 1..=120 {
            let mut body = build_order(index * 700);
            body["merchant_reference"] = json!(format!("r{index}"));
            let create = if index % 3 == 0 {
                GatewayState::create_withdrawal
            } else {
                GatewayState::create_deposit
            };
            merchant
                .sandbox
                .shared
                .update_gateway(|gateway| create(gateway, body.to_string().as_bytes()))
                .unwrap();
        }
        merchant.advance_clock(100 * HOUR);
        let ledger = merchant.get_ledger_report();
        let total = ledger["merchant_total_minor"].as_i64().unwrap();
        assert_eq!(merchant.fetch_balance_buckets().await, [10_000_000 + total, 0, 0]);
        assert_eq!(ledger["open_orders"], 0);
        total
    };
    let first = run(1).await;
    assert_eq!(first, run(1).await);
    assert_ne!(first, run(2).await);
}
