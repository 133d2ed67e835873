//! Each effect of the recipe, with every webhook sent twice: in order, and newest first.

use hookonce_core::sql_template::Dialect;
use hookonce_sandbox::paygate::PaygateOptions;
use serde_json::{Value, json};

use super::payment_fixture::build_order_body;
use super::shop::ShopFixture;
use crate::support::wait_until;

#[tokio::test]
async fn recipe_effects_apply_on_postgres() {
    check_all_effects(Dialect::Postgres).await;
}

#[tokio::test]
async fn recipe_effects_apply_on_mariadb() {
    check_all_effects(Dialect::MySql).await;
}

#[tokio::test]
async fn recipe_effects_apply_on_sqlite() {
    check_all_effects(Dialect::Sqlite).await;
}

async fn check_all_effects(dialect: Dialect) {
    let fixture = ShopFixture::start_with_recipe("", dialect, PaygateOptions::default()).await;
    fixture.merchant.control_sandbox(json!({"do": "hold"}));
    fixture.merchant.control_sandbox(json!({"do": "fund", "amount_minor": 1_000_000}));
    for newest_first in [false, true] {
        check_deposit_effects(&fixture, newest_first).await;
        check_withdrawal_effects(&fixture, newest_first).await;
    }
    let total = fixture.merchant.get_ledger()["merchant_total_minor"].to_string();
    assert_eq!(fixture.database.execute_sql("SELECT minor FROM merchant_total"), total);

    fixture.merchant.control_sandbox(json!({"do": "release"}));
    fixture.merchant.control_sandbox(json!({"do": "jump", "seconds": 73 * 3600}));
    fixture.wait_for_effects().await;
    assert_eq!(fixture.merchant.get_ledger()["balance"]["pending_clearing_minor"], 0);
    assert_eq!(fixture.database.execute_sql("SELECT minor FROM merchant_total"), total);
    assert_eq!(
        fixture.database.execute_sql("SELECT count(*) FROM topups WHERE NOT is_terminal"),
        "0"
    );
    check_edge_case_webhooks(fixture).await;
}

async fn check_deposit_effects(fixture: &ShopFixture, newest_first: bool) {
    let [slip, expire, reverse] = [
        json!({"action": "slip", "verdict": "good"}),
        json!({"action": "expire"}),
        json!({"action": "reverse"}),
    ];
    let pay = |minor| json!({"action": "settle", "transferred_minor": minor});
    let review = json!({"action": "slip", "verdict": "wrong-name"});
    // Expected columns: wallet balance, status, is terminal, accepts late slips, sum of overpayment
    // claims.
    for (name, actions, expected_row) in [
        ("paid", vec![slip.clone()], "50000 settled 1 0 0"),
        ("under", vec![pay(40_001)], "40001 settled 1 0 0"),
        ("over", vec![pay(62_500)], "50000 settled 1 0 12500"),
        ("review", vec![review.clone()], "0 under_review 0 0 0"),
        ("expired", vec![expire.clone()], "0 expired 0 1 0"),
        ("late", vec![expire, slip.clone()], "50000 settled 1 1 0"),
        ("reversed", vec![slip, reverse], "0 reversed 1 0 0"),
    ] {
        let name = format!("{name}-{newest_first}");
        let insert = format!(
            "INSERT INTO topups (reference, user_id, ordered_minor) VALUES ('{name}', '{name}', 50000)"
        );
        let id =
            run_order_lifecycle(fixture, "deposits", &name, &insert, actions, newest_first).await;
        let select = format!(
            "SELECT minor, status, CASE WHEN is_terminal THEN 1 ELSE 0 END,
                CASE WHEN late_slip_accepted_until > CURRENT_TIMESTAMP THEN 1 ELSE 0 END,
                (SELECT coalesce(sum(amount_minor), 0) FROM overpayment_claims WHERE deposit_id = '{id}')
            FROM topups JOIN wallets USING (user_id) WHERE deposit_id = '{id}'"
        );
        assert_eq!(
            fixture.database.execute_sql(&select).replace('\t', " "),
            expected_row,
            "{name}"
        );
        if expected_row.contains("under_review") {
            fixture.merchant.apply_order_action(&id, json!({"action": "cancel"}));
        }
    }
    let select = format!(
        "SELECT version, ordered_minor, transferred_minor, received_minor, overpaid_minor, fee_minor,
            merchant_credit_minor, sender_bank_code, sender_account_masked, substr(sender_id, 1, 4)
        FROM topups WHERE reference = 'over-{newest_first}' AND credited_user_at IS NOT NULL"
    );
    assert_eq!(
        fixture.database.execute_sql(&select).replace('\t', " "),
        "2 50000 62500 50000 12500 750 49250 004 xxxxxx1234 snd_"
    );
}

async fn check_withdrawal_effects(fixture: &ShopFixture, newest_first: bool) {
    let fill = |parts| json!({"action": "fill", "parts": parts});
    // Expected columns: amount refunded to the wallet, status, is closed, filled amount, count and sum
    // of fills.
    for (name, actions, expected_row) in [
        ("seven", (1..=7).rev().map(fill).collect(), "0 settled 1 50000 7 50000"),
        ("part", vec![fill(5), json!({"action": "expire"})], "40000 expired 1 10000 1 10000"),
        ("open", vec![fill(2)], "0 processing 0 25000 1 25000"),
    ] {
        let name = format!("{name}-{newest_first}");
        let insert = format!(
            "INSERT INTO withdrawals (reference, user_id, amount_minor) VALUES ('{name}', '{name}', 50000)"
        );
        let id = run_order_lifecycle(fixture, "withdrawals", &name, &insert, actions, newest_first)
            .await;
        let fills = format!("FROM withdrawal_fills WHERE withdrawal_id = '{id}'");
        let select = format!(
            "SELECT minor, status, CASE WHEN is_closed THEN 1 ELSE 0 END, filled_minor,
                (SELECT count(*) {fills}), (SELECT sum(amount_minor) {fills})
            FROM withdrawals JOIN wallets USING (user_id) WHERE withdrawal_id = '{id}'"
        );
        assert_eq!(
            fixture.database.execute_sql(&select).replace('\t', " "),
            expected_row,
            "{name}"
        );
        if expected_row.contains("processing") {
            fixture.merchant.apply_order_action(&id, fill(1));
        }
    }
}

/// Creates an order for a new user, applies `actions`, and returns the order's id once all deliveries
/// have completed. The order names a different user than the row does, and the row's user must take
/// precedence.
async fn run_order_lifecycle(
    fixture: &ShopFixture,
    path: &str,
    name: &str,
    insert: &str,
    actions: Vec<Value>,
    newest_first: bool,
) -> String {
    let ShopFixture { merchant, database } = fixture;
    database.execute_sql(&format!("INSERT INTO wallets (user_id) VALUES ('{name}'); {insert}"));
    merchant.control_sandbox(json!({"do": "next", "script": "manual"}));
    let id =
        merchant.post_call(path, &build_order_body(name, 50_000)).await.get_order_id().to_owned();
    actions.into_iter().for_each(|action| merchant.apply_order_action(&id, action));
    let mut webhooks = merchant.list_webhooks(&id);
    if newest_first {
        webhooks.reverse();
    }
    for webhook in webhooks.iter().chain(&webhooks) {
        assert_eq!(merchant.send_webhook(webhook).await, 200);
    }
    merchant.gateway.wait_until_drained().await;
    id
}

#[tokio::test]
async fn second_order_with_the_same_reference_fails_delivery_without_credit() {
    let fixture =
        ShopFixture::start_with_recipe("", Dialect::Sqlite, PaygateOptions::default()).await;
    let insert =
        "INSERT INTO topups (reference, user_id, ordered_minor) VALUES ('r1', 'r1', 50000)";
    run_order_lifecycle(
        &fixture,
        "deposits",
        "r1",
        insert,
        vec![json!({"action": "settle"})],
        false,
    )
    .await;
    let ShopFixture { merchant, database } = &fixture;
    merchant.apply_order_action(
        merchant.post_call("deposits", &build_order_body("r1", 70_000)).await.get_order_id(),
        json!({"action": "settle"}),
    );
    wait_until("a delivery has failed", async || {
        merchant
            .gateway
            .list_items("/api/deliveries?state=pending")
            .await
            .iter()
            .any(|delivery| delivery["attempts"] != 0)
    })
    .await;
    assert_eq!(database.execute_sql("SELECT minor FROM wallets"), "50000");
}

#[tokio::test]
async fn polled_withdrawal_is_counted_and_its_fill_is_recorded_by_the_late_webhook() {
    let mut fixture =
        ShopFixture::start_with_recipe("", Dialect::Sqlite, PaygateOptions::default()).await;
    fixture
        .merchant
        .gateway
        .edit_settings(|text| text + "\n[sources.pay.api]\npoll_after = '200ms'");
    fixture.merchant.gateway.restart().await;
    let ShopFixture { merchant, database } = &fixture;
    for control in [json!({"do": "hold"}), json!({"do": "fund", "amount_minor": 100_000})] {
        merchant.control_sandbox(control);
    }
    let insert =
        "INSERT INTO withdrawals (reference, user_id, amount_minor) VALUES ('w1', 'w1', 50000)";
    let id = run_order_lifecycle(&fixture, "withdrawals", "w1", insert, Vec::new(), false).await;
    let wait_for_value = async |select, value| {
        wait_until(select, async || database.execute_sql(select) == value).await
    };
    wait_for_value("SELECT minor FROM merchant_total", "-51000").await;

    merchant.apply_order_action(&id, json!({"action": "fill", "parts": 2}));
    wait_for_value("SELECT filled_minor FROM withdrawals", "25000").await;
    assert_eq!(database.execute_sql("SELECT count(*) FROM withdrawal_fills"), "0");
    merchant.control_sandbox(json!({"do": "release"}));
    fixture.wait_for_effects().await;
    assert_eq!(merchant.gateway.get_metric("events_total", "stale").await, 1);
    assert_eq!(database.execute_sql("SELECT sum(amount_minor) FROM withdrawal_fills"), "25000");
}

#[tokio::test]
async fn liquidity_source_does_not_affect_credit_and_balance_shows_pending_amount() {
    let fixture =
        ShopFixture::start_with_recipe("", Dialect::Sqlite, PaygateOptions::default()).await;
    let ShopFixture { merchant, database } = &fixture;
    merchant.control_sandbox(json!({"do": "fund", "amount_minor": 10_000}));
    for (name, external) in [("internal", false), ("external_gateway", true)] {
        merchant.control_sandbox(
            json!({"do": "next", "reference": name, "script": {"external": external}}),
        );
        let insert = format!(
            "INSERT INTO topups (reference, user_id, ordered_minor) VALUES ('{name}', '{name}', 50000)"
        );
        let id = run_order_lifecycle(
            &fixture,
            "deposits",
            name,
            &insert,
            vec![json!({"action": "settle"})],
            false,
        )
        .await;
        assert_eq!(merchant.list_webhooks(&id)[0]["data"]["object"]["liquidity_source"], name);
    }
    assert_eq!(database.execute_sql("SELECT minor FROM wallets"), "50000\n50000");
    let output = fixture.build_php_command().arg("balance.php").output().await.unwrap().stdout;
    let output = String::from_utf8(output).unwrap();
    assert!(
        output.starts_with("Balance:          ฿1,085.00\nCan be withdrawn: ฿100.00\n"),
        "{output}"
    );
}

/// The sandbox sends none of these webhooks, so they are built here, with `confirm_orders = false`.
async fn check_edge_case_webhooks(mut fixture: ShopFixture) {
    let unconfirmed = "[sources.pay]\nconfirm_orders = false";
    fixture.merchant.gateway.edit_settings(|text| text.replace("[sources.pay]", unconfirmed));
    fixture.merchant.gateway.restart().await;
    let ShopFixture { merchant, database } = &fixture;
    database.execute_sql(
        "INSERT INTO wallets (user_id) VALUES ('odd');
        INSERT INTO topups (reference, user_id, ordered_minor) VALUES ('1', 'odd', 100), ('2', 'odd', 100), ('3', 'odd', 100);
        INSERT INTO withdrawals (reference, user_id, amount_minor) VALUES ('4', 'odd', 100)",
    );
    // The ids differ only in their last character, and are sent as `deposit_id` instead of `id`.
    let long_id = |reference| format!("dep_{}{reference}", "X".repeat(1000));
    for (reference, event_type, status) in [
        ("1", "deposit.settled", "under_review"),
        ("2", "deposit.renamed", "settled"),
        ("3", "deposit.settled", "settled"),
    ] {
        let mut event = super::orders::build_settled_event(&long_id(reference), 100);
        event["type"] = event_type.into();
        let object = event["data"]["object"].as_object_mut().unwrap();
        let id = object.remove("id").unwrap();
        object.extend([
            ("deposit_id".into(), id),
            ("merchant_reference".into(), reference.into()),
            ("status".into(), status.into()),
            ("overpayment".into(), json!({"claim_id": null, "amount_minor": null})),
        ]);
        if status != "settled" {
            for name in ["transferred_amount", "amount_received", "fee_total", "credited_amount"] {
                object[&format!("{name}_minor")] = Value::Null;
            }
        }
        assert_eq!(merchant.send_webhook(&event).await, 200);
    }
    let early = json!({"id": "evt_4", "type": "withdrawal.settled", "data": {"object": {
        "id": "wdr_4", "merchant_reference": "4", "status": "settled", "version": 2, "is_terminal": true,
        "amount_total_minor": 100, "filled_minor": 60, "remaining_minor": 40,
        "refunded_minor": null, "fill": null,
    }}});
    assert_eq!(merchant.send_webhook(&early).await, 200);
    merchant.gateway.wait_until_drained().await;
    assert_eq!(merchant.gateway.list_items("/api/deliveries?state=dead").await, [] as [Value; 0]);
    assert_eq!(database.execute_sql("SELECT minor FROM wallets WHERE user_id = 'odd'"), "200");
    assert_eq!(
        database.execute_sql("SELECT deposit_id FROM topups WHERE reference = '3'"),
        long_id("3")
    );
    assert_eq!(
        database.execute_sql("SELECT withdrawal_id FROM withdrawals WHERE NOT is_closed"),
        "wdr_4"
    );
}
