//! `reconcile`, from the file to the exit code.

use std::fmt::Write;
use std::fs;
use std::time::Instant;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::support::*;

on_both_stores!(statement_is_compared_with_delivered_effects);

/// Routes orders of the source `shop` through `wallet` (a `balance` route) and `receipt` (a `once`
/// route).
fn build_reconcile_settings(url: &str) -> String {
    let sources =
        build_source_settings().replace("id = 'event.id'", "id = 'event.id'\ntime = 'event.?at'");
    let wallet = build_route("wallet", "shop", "app");
    let receipt = build_route("receipt", "shop", "app");
    format!(
        "{sources}{}retry = []\n{wallet}balance = 'event.data.amount'\n{receipt}once = 'event.data.id'\nordered = false\n",
        build_http_destination("app", url)
    )
}

async fn start_with_delivered_orders(
    backend: StoreBackend,
    orders: &[String],
) -> (Gateway, MockReceiver) {
    let is_rejected = |request: &hookonce_testkit::ReceivedRequest| {
        request.get_header("hookonce-object") == "dead"
    };
    let app = MockReceiver::with_handler(move |request, _| async move {
        if is_rejected(&request) {
            axum::http::StatusCode::BAD_REQUEST
        } else {
            axum::http::StatusCode::OK
        }
    })
    .await;
    let gateway = backend.start_gateway(&build_reconcile_settings(&app.url)).await;
    for order in orders {
        gateway.create_sender("shop").send_expecting_ack(order.clone()).await;
    }
    gateway.wait_until_drained().await;
    (gateway, app)
}

fn build_timestamped_order(time: &str, object: &str, version: u64, amount: i64) -> String {
    build_order_event(object, version, amount).replacen('{', &format!(r#"{{"at":"{time}","#), 1)
}

async fn run_reconcile(gateway: &Gateway, file: impl AsRef<[u8]>, options: &str) -> CommandOutput {
    fs::write(gateway.resolve_path("bank.csv"), file).unwrap();
    let command_line = format!("reconcile bank.csv --key id {options}");
    gateway.run_command(&command_line.split(' ').collect::<Vec<_>>()).await
}

/// Returns the exit code and the four fields of the JSON report that describe the matches.
async fn get_reconcile_summary(gateway: &Gateway, file: impl AsRef<[u8]>, options: &str) -> Value {
    let run = run_reconcile(gateway, file, &format!("{options} --json")).await;
    let report: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
    json!([
        run.code,
        report["matched"],
        report["only_in_file"],
        report["only_here"],
        report["amount_differs"]
    ])
}

const WALLET_OPTIONS: &str = "--route wallet --amount amount";

async fn statement_is_compared_with_delivered_effects(backend: StoreBackend) {
    let orders = [
        ("a", 1, 123_450),
        ("b", 1, 100),
        ("b", 2, 2000),
        ("back", 1, 500),
        ("back", 2, 0),
        ("dead", 1, 700),
    ];
    let (gateway, _app) = start_with_delivered_orders(
        backend,
        &orders.map(|(id, version, amount)| build_order_event(id, version, amount)),
    )
    .await;
    assert_eq!(
        get_reconcile_summary(&gateway, "id,amount\na,1234.50\nb,20\n", WALLET_OPTIONS).await,
        json!([0, 2, [], [], []])
    );
    assert_eq!(
        get_reconcile_summary(
            &gateway,
            "id,amount\na,1000\nb,20\na,234.5\nback,5\nback,-5\n",
            WALLET_OPTIONS
        )
        .await,
        json!([0, 3, [], [], []])
    );
    let mismatching_file = "id,amount\na,1234.51\nback,5\ndead,7\nnew,1\n";
    assert_eq!(
        get_reconcile_summary(&gateway, mismatching_file, WALLET_OPTIONS).await,
        json!([1, 0, ["dead", "new"], ["b"], ["a", "back"]])
    );
    assert_eq!(
        get_reconcile_summary(&gateway, mismatching_file, "--route wallet").await,
        json!([1, 1, ["back", "dead", "new"], ["b"], []])
    );
    assert_eq!(
        get_reconcile_summary(&gateway, "id\na\nb\nback\n", "--route receipt").await,
        json!([0, 3, [], [], []])
    );
    assert_eq!(
        get_reconcile_summary(&gateway, "id,amount\n", WALLET_OPTIONS).await,
        json!([1, 0, [], ["a", "b"], []])
    );
    let text = run_reconcile(&gateway, mismatching_file, WALLET_OPTIONS).await.stdout;
    assert!(
        text.contains("a delivery is dead") && text.contains("it was taken back here"),
        "{text}"
    );

    let dead =
        gateway.list_items("/api/deliveries?state=dead&route=wallet").await[0]["seq"].clone();
    gateway.post_json(&format!("/api/deliveries/{dead}/discard"), json!({"applied": true})).await;
    assert_eq!(
        get_reconcile_summary(&gateway, "id,amount\na,1234.50\nb,20\ndead,7", WALLET_OPTIONS).await,
        json!([0, 3, [], [], []])
    );
}

#[tokio::test]
async fn file_format_variants_give_the_same_result_or_a_diagnostic() {
    let orders = [
        build_order_event("dep_A1", 1, 123_450),
        build_order_event("0042", 1, 2000),
        build_order_event("ab", 1, 100),
        build_order_event("AB", 1, 200),
    ];
    let (mut gateway, _app) = start_with_delivered_orders(StoreBackend::Embedded, &orders).await;
    let thai =
        b"\xc3\xd2\xc2\xa7\xd2\xb9\nid,amount\ndep_A1,\"\xdf1,234.50\"\n0042,20\nab,1\nAB,2\n";
    for (file, options) in [
        ("\u{feff}Statement\r\n\r\nID;Amount (THB)\r\nDEP_a1 ;1.234,50 บาท\r\n;\r\n42;20,00\r\nab;1\r\nAB;2\r\nรวม;1.257,50\r\n".as_bytes(), WALLET_OPTIONS),
        (thai, &format!("{WALLET_OPTIONS} --encoding windows-874")),
    ] {
        assert_eq!(get_reconcile_summary(&gateway, file, options).await, json!([0, 4, [], [], []]));
    }
    for (file, options, cause) in [
        (&thai[..], WALLET_OPTIONS, "--encoding windows-874"),
        (b"id;amount\nab;1,234\n", WALLET_OPTIONS, "--decimal point"),
        (b"id,amount\nAb,1\n", WALLET_OPTIONS, "line 2: `Ab` could be `AB` or `ab`"),
        (b"ref,amount\n", WALLET_OPTIONS, "no column is headed `id`"),
        (b"id,amount\n", "--route receipt --amount amount", "has `once` keys and no amounts"),
        (b"id,amount\n", "--route walet", "those are: "),
        (
            b"id,amount\n",
            "--route wallet --from 2027-01-02 --to 2027-01-01",
            "ends before it starts",
        ),
        (b"id,amount\n", "--route wallet --export bank.csv", "the statement itself"),
    ] {
        let run = run_reconcile(&gateway, file, options).await;
        assert!(run.code == 2 && run.stderr.contains(cause), "{run:?}");
    }
    gateway.kill_process();
    assert_eq!(run_reconcile(&gateway, "id\n", "--route wallet").await.code, 2);
}

#[tokio::test]
async fn day_boundaries_follow_the_time_zone_and_daily_results_are_stored() {
    let orders = [
        build_timestamped_order("2026-03-01T05:00:00Z", "before", 1, 100),
        build_timestamped_order("2026-03-01T17:00:00Z", "first", 1, 200),
        build_timestamped_order("2026-03-03T05:00:00Z", "second", 1, 300),
        build_timestamped_order("2026-03-03T17:00:30Z", "midnight", 1, 400),
        build_timestamped_order("2026-03-20T05:00:00Z", "first", 2, 0),
    ];
    let (gateway, _app) = start_with_delivered_orders(StoreBackend::Embedded, &orders).await;
    let file = "id,amount,day\nfirst,2,2 มี.ค. 2569\nsecond,3.01,3 มี.ค. 2569\nmidnight,4,3 มี.ค. 2569 23:59\n";
    let date_options = format!("{WALLET_OPTIONS} --date day --time-zone");
    assert_eq!(
        get_reconcile_summary(&gateway, file, &format!("{date_options} Asia/Bangkok")).await,
        json!([1, 2, [], [], ["second"]])
    );
    let stored_results = gateway
        .run_command(&["reconciliations", "--route", "wallet", "--json"])
        .await
        .expect_success();
    let day = |day, differences| json!({"day": day, "matched": 1, "differences": differences, "finished": true});
    assert_eq!(
        serde_json::from_str::<Value>(&stored_results).unwrap(),
        json!([day("2026-03-03", 1), day("2026-03-02", 0)])
    );

    assert_eq!(
        get_reconcile_summary(&gateway, file, &format!("{date_options} +07:00 --to 2569-03-02"))
            .await,
        json!([0, 1, [], [], []])
    );
    let partial_run =
        run_reconcile(&gateway, file, &format!("{date_options} +07:00 --to 2569-03-02")).await;
    assert!(partial_run.expect_success().contains("outside the range, and left out: 2"));
    let out_of_range_run = run_reconcile(
        &gateway,
        file,
        &format!("{date_options} UTC --from 2025-03-02 --to 2025-03-03"),
    )
    .await;
    assert!(
        out_of_range_run.code == 2
            && out_of_range_run.stderr.contains("from 2026-03-02 to 2026-03-03"),
        "{out_of_range_run:?}"
    );
    let one_day = format!("{WALLET_OPTIONS} --from 2026-03-01 --to 2026-03-01 --time-zone");
    assert_eq!(
        get_reconcile_summary(&gateway, "id,amount\nbefore,1", &format!("{one_day} +07:00")).await,
        json!([0, 1, [], [], []])
    );
    assert_eq!(
        get_reconcile_summary(&gateway, "id,amount\nbefore,1", &format!("{one_day} UTC")).await,
        json!([1, 1, [], ["first"], []])
    );
    let repeated_run = run_reconcile(
        &gateway,
        "id,amount,day\nbefore,1,2026-03-10\nnew,1,2026-03-10",
        &format!("{date_options} UTC"),
    )
    .await;
    let notes: Vec<_> =
        repeated_run.stdout.lines().filter(|line| line.contains("already acted on")).collect();
    assert!(
        repeated_run.code == 1 && notes.len() == 1 && notes[0].contains("before"),
        "{repeated_run:?}"
    );
    let once =
        run_reconcile(&gateway, "id\nbefore\nnew", "--route receipt --from 2026-03-10").await;
    assert_eq!(once.stdout.matches("already acted on").count(), 1);
    let reversal = "id,amount,day\nfirst,-2,2026-03-20";
    assert_eq!(
        get_reconcile_summary(&gateway, reversal, &format!("{date_options} UTC")).await,
        json!([0, 1, [], [], []])
    );
}

#[tokio::test]
async fn key_truncated_by_a_spreadsheet_is_diagnosed() {
    let (gateway, _app) = start_with_delivered_orders(
        StoreBackend::Embedded,
        &[build_order_event("202701021234567891", 1, 100)],
    )
    .await;
    let truncated =
        run_reconcile(&gateway, "id,amount\n202701021234567000,1\n", WALLET_OPTIONS).await;
    assert!(
        truncated.code == 1 && truncated.stdout.contains("lost its last digits"),
        "{truncated:?}"
    );
    let other = run_reconcile(&gateway, "id,amount\n202801021234567000,1\n", WALLET_OPTIONS).await;
    assert!(other.code == 1 && !other.stdout.contains("lost its"), "{other:?}");
}

#[tokio::test]
async fn exported_key_is_escaped_as_text() {
    let (gateway, _app) =
        start_with_delivered_orders(StoreBackend::Embedded, &[build_order_event("=1+1", 1, -250)])
            .await;
    assert_eq!(
        run_reconcile(
            &gateway,
            "id,amount\n00123,1\n",
            &format!("{WALLET_OPTIONS} --export out.csv")
        )
        .await
        .code,
        1
    );
    let export = fs::read_to_string(gateway.resolve_path("out.csv")).unwrap();
    assert!(
        export.contains("only_in_file,'00123,,2,1.00,,\n")
            && export.contains("only_here,'=1+1,")
            && export.contains(",-2.50,"),
        "{export}"
    );
}

#[tokio::test]
async fn report_explains_meta_purchases_missing_from_the_statement() {
    let meta = hookonce_sandbox::meta::MetaMock::start_server(
        ([127, 0, 0, 1], 0).into(),
        Default::default(),
    )
    .await
    .unwrap();
    let gateway = Gateway::start(&format!(
        r#"{}
        [destinations.ads]
        type = "meta"
        dataset_id = "1"
        access_token = "token-of-the-tests"
        api_url = "{}"
        {}once = 'event.data.id'
        body = '''{{"event_name": "Purchase", "action_source": "chat", "user_data": {{"em": "a@example.com"}},
            "custom_data": {{"currency": "THB", "value": decimal(event.data.amount) / 100}}}}'''"#,
        build_source_settings(),
        meta.url(),
        build_route("purchase", "shop", "ads")
    ))
    .await;
    for id in ["paid", "short", "unpaid"] {
        gateway.create_sender("shop").send_expecting_ack(build_order_event(id, 1, 59_050)).await;
    }
    gateway.wait_until_drained().await;
    let file = "id,amount\npaid,590.50\nshort,500\n";
    let options = "--route purchase --amount amount";
    assert_eq!(
        get_reconcile_summary(&gateway, file, options).await,
        json!([1, 1, [], ["unpaid"], ["short"]])
    );
    let text = run_reconcile(&gateway, file, options).await.stdout;
    assert!(
        text.contains("1 were sent without a row") && text.contains("above 3 did not come"),
        "{text}"
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn benchmark_a_long_statement() {
    let row_count = get_env_count("ROWS", 200_000);
    let app = MockReceiver::start_server().await;
    let gateway = Gateway::start(&format!(
        "{}{}{}balance = 'event.data.amount'",
        build_source_settings(),
        build_http_destination("app", &app.url),
        build_route("wallet", "shop", "app")
    ))
    .await;
    let shop = gateway.create_sender("shop");
    let id = |row| format!("dep_01K3M7Y9RS5TQ0WH{row:010}");
    stream::iter(0..row_count)
        .for_each_concurrent(128, |row| {
            shop.send_with_retries(build_order_event(&id(row), 1, 100 * row as i64 + 50))
        })
        .await;
    gateway.wait_until_drained().await;
    let mut file = String::from("date,id,payer,amount\n");
    let today = jiff::Timestamp::now().strftime("%Y-%m-%d").to_string();
    (0..row_count)
        .for_each(|row| writeln!(file, "{today},{},ทดสอบ ระบบ,{row}.50", id(row)).unwrap());
    fs::write(gateway.resolve_path("bank.csv"), file).unwrap();

    // Python measures the child's peak memory, for which Rust's standard library has no API.
    let measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); \
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 // 10**6, 'MB at the peak')";
    let mut command = std::process::Command::new("python3");
    command.current_dir(gateway.resolve_path("")).args([
        "-c",
        measure,
        env!("CARGO_BIN_EXE_hookonce"),
    ]);
    command.args(
        format!("reconcile bank.csv --key id --date date --time-zone UTC {WALLET_OPTIONS}")
            .split(' '),
    );
    let started = Instant::now();
    let output = CommandOutput::from_command(command).await.expect_success();
    assert!(output.contains(&format!("Equal: {row_count} matched")));
    println!("{row_count} rows in {:.2?}\n{output}", started.elapsed());
}

on_both_stores!(manually_applied_or_replayed_delivery_counts_as_delivered);

async fn manually_applied_or_replayed_delivery_counts_as_delivered(backend: StoreBackend) {
    let app = crate::operations::MockApp::start_with_status(400).await;
    let gateway = backend.start_gateway(&build_reconcile_settings(&app.receiver.url)).await;
    for object in ["dropped", "replayed", "by-hand"] {
        gateway.create_sender("shop").send_expecting_ack(build_order_event(object, 1, 0)).await;
    }
    gateway.wait_until_drained().await;
    let dead = gateway.list_items("/api/deliveries?state=dead").await;
    let [dropped, replayed, by_hand] = [0, 1, 2].map(|index| dead[index]["seq"].to_string());
    gateway.run_command(&["discard", &by_hand, "--applied"]).await.expect_success();
    gateway.run_command(&["discard", &replayed, &dropped]).await.expect_success();

    app.set_status(200);
    assert!(
        gateway
            .run_command(&["replay", &by_hand])
            .await
            .expect_failure()
            .contains("applied by hand")
    );
    gateway.run_command(&["replay", &replayed]).await.expect_success();
    gateway.wait_until_drained().await;
    assert_eq!(
        get_reconcile_summary(&gateway, "id\nby-hand\nreplayed\ndropped\n", "--route receipt")
            .await,
        json!([1, 2, ["dropped"], [], []])
    );

    gateway
        .create_sender("shop")
        .send_expecting_ack(build_order_event("unrouted", 1, 7).replace("amount", "other"))
        .await;
    let unrouted = gateway.list_items("/api/deliveries?state=dead").await[0]["seq"].to_string();
    assert!(
        gateway
            .run_command(&["discard", &unrouted, "--applied"])
            .await
            .expect_failure()
            .contains("no key or sum would record")
    );
}

#[tokio::test]
async fn balance_comparison_without_amounts_is_not_stored_for_the_rollout_gate() {
    let (gateway, _app) =
        start_with_delivered_orders(StoreBackend::Embedded, &[build_order_event("a", 1, 100)])
            .await;
    for (options, stored_count) in [("--route wallet", 0), (WALLET_OPTIONS, 1)] {
        let run = run_reconcile(&gateway, "id,amount\na,1\n", options).await;
        assert_eq!(
            (run.code, run.stderr.contains("rollout gate")),
            (0, stored_count == 0),
            "{run:?}"
        );
        let audit = gateway.list_items("/api/audit").await;
        assert_eq!(
            audit.iter().filter(|entry| entry["action"] == "reconcile").count(),
            stored_count
        );
    }
}

#[tokio::test]
async fn rows_of_other_days_do_not_hide_a_difference() {
    let orders = [
        build_timestamped_order("2026-03-01T12:00:00Z", "old", 1, 500),
        build_timestamped_order("2026-03-09T12:00:00Z", "recent", 1, 700),
        build_timestamped_order("2026-03-09T12:00:00Z", "doubled", 1, 300),
        build_timestamped_order("2026-03-10T12:00:00Z", "old", 2, 0),
        build_timestamped_order("2026-03-10T12:00:00Z", "recent", 2, 0),
        build_timestamped_order("2026-03-10T12:00:00Z", "plain", 1, 100),
        build_timestamped_order("2026-03-10T23:59:00Z", "midnight", 1, 200),
    ];
    let (gateway, _app) = start_with_delivered_orders(StoreBackend::Embedded, &orders).await;
    let without_reversals = "id,amount,day\nold,5,2026-03-01\nrecent,7,2026-03-09\n\
        doubled,3,2026-03-09\nplain,1,2026-03-10\nmidnight,2,2026-03-11\n";
    let complete = format!("{without_reversals}old,-5,2026-03-10\nrecent,-7,2026-03-10\n");
    let with_duplicate = format!("{complete}doubled,3,2026-03-10\n");
    let one_day = "--date day --time-zone UTC --from 2026-03-10 --to 2026-03-10";
    let get_stored_differences = async || {
        let stored = gateway.get_json("/api/routes/wallet/reconciliations").await;
        let mut days = stored["days"].as_array().unwrap().iter();
        days.find(|day| day["day"] == "2026-03-10").unwrap()["differences"].clone()
    };
    for (file, expected, difference_count) in [
        (without_reversals, json!([1, 1, [], ["old", "recent"], []]), 2),
        (&with_duplicate, json!([1, 3, ["doubled"], [], []]), 1),
        (&complete, json!([0, 3, [], [], []]), 0),
    ] {
        assert_eq!(
            get_reconcile_summary(&gateway, file, &format!("{WALLET_OPTIONS} {one_day}")).await,
            expected
        );
        assert_eq!(get_stored_differences().await, difference_count);
    }

    // Over the file's whole range, the missing reversals also count against their own day.
    let whole_range = format!("{WALLET_OPTIONS} --date day --time-zone UTC");
    let expected = json!([1, 3, [], [], ["old", "recent"]]);
    assert_eq!(get_reconcile_summary(&gateway, without_reversals, &whole_range).await, expected);
    assert_eq!(get_stored_differences().await, 2);
}
