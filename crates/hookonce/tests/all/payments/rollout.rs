//! The rollout gate.

use hookonce_core::sql_template::Dialect;
use hookonce_testkit::get_repository_path;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};

use super::payment_fixture::*;
use super::shop::ShopFixture;
use crate::operations::run_on_terminal;
use crate::support::*;

on_both_stores!(gate_opens_with_low_review_rate_and_three_matching_days);

async fn gate_opens_with_low_review_rate_and_three_matching_days(backend: StoreBackend) {
    let merchant = PaymentFixture::start_with_sandbox(backend, "").await;
    let get_gate_summary = async || {
        merchant.wait_for_webhooks().await;
        let gate = &merchant.gateway.list_items("/api/rollout").await[0];
        json!([gate["under_review_percent"], gate["matching_days"], gate["verdict"]])
    };
    let pay = async |references: std::ops::Range<u32>, verdict: &str| {
        for reference in references {
            let deposit = merchant
                .post_call("deposits", &build_order_body(&reference.to_string(), 10_000))
                .await;
            merchant.apply_order_action(
                deposit.get_order_id(),
                json!({"action": "slip", "verdict": verdict}),
            );
            if verdict != "good" {
                merchant.apply_order_action(deposit.get_order_id(), json!({"action": "settle"}));
            }
        }
    };
    // Read the date once, since midnight may pass during the test. The gate tolerates a last day that is
    // one day older.
    let today = TimeZone::UTC.to_datetime(Timestamp::now()).date();
    let store_results = async |days_ago: &[i64], differences: u32| {
        let day = |ago: &i64| json!({"day": today - ago.days(), "matched": 5, "differences": differences, "finished": true});
        let days: Vec<Value> = days_ago.iter().map(day).collect();
        merchant
            .gateway
            .post_json("/api/routes/wallet/reconciliations", json!({"days": days}))
            .await;
    };
    assert_eq!(get_gate_summary().await, json!([null, 0, "hold"]));
    store_results(&[1, 2, 3], 0).await;
    pay(0..1, "wrong-name").await;
    pay(1..20, "good").await;
    assert_eq!(get_gate_summary().await, json!(["5.0", 3, "hold"]));
    pay(20..21, "good").await;
    assert_eq!(get_gate_summary().await, json!(["4.7", 3, "advance"]));
    let status = merchant.gateway.run_command(&["status"]).await.expect_success();
    assert!(status.contains("4.7") && status.contains("advance"), "{status}");

    store_results(&[2], 1).await;
    assert_eq!(get_gate_summary().await, json!(["4.7", 1, "hold"]));
}

#[tokio::test]
async fn reconciling_a_workbook_of_three_days_opens_the_gate() {
    let mut fixture = ShopFixture::start_with_recipe("", Dialect::Sqlite, Default::default()).await;
    let unconfirmed = "[sources.pay]\nconfirm_orders = false";
    fixture.merchant.gateway.edit_settings(|text| text.replace("[sources.pay]", unconfirmed));
    fixture.merchant.gateway.restart().await;
    let ShopFixture { merchant, database } = &fixture;
    let gateway = &fixture.merchant.gateway;
    database.execute_sql("INSERT INTO wallets (user_id) VALUES ('u1')");
    let today = TimeZone::UTC.to_datetime(Timestamp::now()).date();
    let mut rows = Vec::new();
    for days_ago in 1..=3 {
        let id = format!("dep_{days_ago}");
        let day = today - days_ago.days();
        database.execute_sql(&format!(
            "INSERT INTO topups (reference, user_id, ordered_minor) VALUES ('{id}', 'u1', 50000)"
        ));
        let mut event = super::orders::build_settled_event(&id, 50_000);
        event["created_at"] = format!("{day}T12:00:00Z").into();
        event["data"]["object"]["merchant_reference"] = id.clone().into();
        assert_eq!(merchant.send_webhook(&event).await, 200);
        rows.push(json!([id, 500, day]));
    }
    gateway.wait_until_drained().await;
    assert!(
        gateway.run_command(&["status"]).await.expect_success().contains("matched 0 of 3 days")
    );

    let save_script = "import datetime, json, openpyxl, sys; book = openpyxl.Workbook(); \
        book.active.append(['Statement']); book.active.append(['id', 'amount', 'day']); \
        [book.active.append([id, baht, datetime.date.fromisoformat(day)]) for id, baht, day in json.loads(sys.argv[1])]; \
        book.save('bank.xlsx')";
    let mut python = std::process::Command::new(get_repository_path("target/venv/bin/python"));
    python.current_dir(gateway.resolve_path("")).args([
        "-c",
        save_script,
        &json!(rows).to_string(),
    ]);
    CommandOutput::from_command(python).await.expect_success();
    let command_line =
        "reconcile bank.xlsx --route wallet --key id --amount amount --date day --time-zone UTC";
    let output = run_on_terminal(gateway, command_line, "").await;
    assert!(output.contains("reading the file") && output.contains("Equal: 3 matched"), "{output}");
    assert!(gateway.run_command(&["status"]).await.expect_success().contains("advance"));
}
