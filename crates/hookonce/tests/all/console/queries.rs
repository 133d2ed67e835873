//! Lists, search, the route tester and the tail.

use std::process::Stdio;

use reqwest::Method;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::operations::{collect_field, run_command_line, run_json_command, send_texts};
use crate::support::*;

on_both_stores!(
    search_finds_every_kind_of_id,
    timeline_explains_why_each_route_fired_or_was_skipped,
    filters_and_cursors_omit_no_matches,
    route_tester_evaluates_an_expression_on_stored_events,
);

async fn start_with_event_history(backend: StoreBackend) -> Gateway {
    let routes = [
        "[destinations.queue]\ntype = 'pull'\n".into(),
        build_route("wallet", "shop", "queue") + "balance = 'event.data.amount'\n",
        build_route("thanks", "shop", "queue")
            + "when = 'event.data.amount > 0'\nonce = '\"ref-\" + hook.object'\n",
        build_route("refund", "shop", "queue") + "kind = 'refund'\n",
    ];
    let sources =
        build_source_settings().replace("[sources.line]", "kind = '\"order\"'\n[sources.line]");
    let gateway = backend.start_gateway(&(sources + &routes.concat())).await;
    for (version, amount) in [(1, 0), (3, 500), (3, 500), (2, 100), (4, 500)] {
        gateway
            .create_sender("shop")
            .send_expecting_ack(build_order_event("ใบสั่ง/1", version, amount))
            .await;
    }
    gateway
}

async fn search_finds_every_kind_of_id(backend: StoreBackend) {
    let mut gateway = start_with_event_history(backend).await;
    let ids = collect_field(&gateway.list_items("/api/deliveries").await, "id");
    for _ in 0..2 {
        for (text, expected) in [
            ("ใบสั่ง/1", [1, 0, 0]),
            (" “ใบสั่ง/1”\u{200b}\n", [1, 0, 0]),
            ("ใบสั่ง/1-v2", [0, 1, 0]),
            ("ref-ใบสั่ง/1", [0, 1, 1]),
            (&ids[0], [0, 0, 1]),
            (&ids[1], [0, 0, 1]),
            ("ใบสั่ง", [0, 0, 0]),
            ("%' OR 1=1 --", [0, 0, 0]),
        ] {
            let run = gateway.run_command(&["objects", text, "--json"]).await;
            let found: serde_json::Value = serde_json::from_str(&run.stdout).unwrap();
            let counts = ["objects", "events", "deliveries"]
                .map(|kind| found[kind].as_array().unwrap().len());
            assert_eq!((counts, run.code), (expected, (expected == [0; 3]).into()), "{text}");
        }
        // The keys are then read back from the disk.
        gateway.restart().await;
    }
    assert_eq!(
        collect_field(run_json_command(&gateway, "objects").await.as_array().unwrap(), "object"),
        ["ใบสั่ง/1"]
    );
}

async fn timeline_explains_why_each_route_fired_or_was_skipped(backend: StoreBackend) {
    let gateway = start_with_event_history(backend).await;
    let output = run_command_line(&gateway, "objects ใบสั่ง/1").await.expect_success();
    let mut remaining_output = &output[..];
    for expected in [
        "order ใบสั่ง/1 of shop, at version 4",
        "balance wallet: 500",
        "version 1  accepted",
        "wallet did not fire: the balance stays at 0",
        "thanks did not fire: its `when` does not hold",
        "refund did not fire: it takes only the kind refund",
        "version 3  accepted  repeats: 1",
        "of +500 is pending",
        "waiting for an earlier delivery",
        "version 2  stale  version 3 arrived before it",
        "wallet did not fire: a newer version had arrived",
        "version 4  accepted",
        "had already taken the key ref-ใบสั่ง/1",
    ] {
        remaining_output = remaining_output
            .split_once(expected)
            .unwrap_or_else(|| panic!("no `{expected}` in its place:\n{output}"))
            .1;
    }
}

async fn filters_and_cursors_omit_no_matches(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway = backend
        .start_gateway(
            &(build_source_settings()
                + &build_http_destination("app", &app.url)
                + &build_route("shop", "shop", "app")),
        )
        .await;
    for n in 0..4 {
        gateway
            .create_sender("shop")
            .send_expecting_ack(build_order_event(&format!("o{n}"), 1, 5))
            .await;
        // Separate the matching events by more rows than one page scans.
        send_texts(&gateway, 4..if n == 0 { 26_000 } else { 5 }).await;
        gateway.wait_until_drained().await;
        tokio::time::sleep(from_millis(2)).await;
    }
    run_command_line(&gateway, "pause app").await.expect_success();
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o4", 1, 5)).await;
    let list_field = async |line: &str, field| {
        collect_field(run_json_command(&gateway, line).await.as_array().unwrap(), field)
    };
    let times = list_field("events --source shop", "received_at").await;
    assert_eq!(times.len(), 5);
    assert!(gateway.get_json("/api/events?source=shop").await["next"].is_i64());
    let time_range = format!("--since {} --until {}", times[3], times[1]);
    assert_eq!(list_field(&format!("events {time_range}"), "object").await, ["o2", "o1"]);
    assert_eq!(
        list_field(&format!("deliveries {time_range}"), "created_at").await,
        [&*times[2], &times[3]]
    );
    assert_eq!(list_field("events --type order.updated --until 1h", "id").await, [""; 0]);
    assert_eq!(run_json_command(&gateway, "reroute --source shop --preview").await["matched"], 5);

    let mut states = Vec::new();
    let mut cursor = json!(i64::MAX);
    while !cursor.is_null() {
        let page = gateway.get_json(&format!("/api/deliveries?limit=2&cursor={cursor}")).await;
        states.extend(collect_field(page["items"].as_array().unwrap(), "state"));
        cursor = page["next"].clone();
    }
    assert_eq!(states, ["pending", "delivered", "delivered", "delivered", "delivered"]);
    assert!(
        run_command_line(&gateway, "events --since 04/01/2027")
            .await
            .expect_failure()
            .contains("is not a time")
    );
    assert!(
        run_command_line(&gateway, "events --since 2570-01-04")
            .await
            .expect_failure()
            .contains("write 2027")
    );
}

async fn route_tester_evaluates_an_expression_on_stored_events(backend: StoreBackend) {
    let gateway = start_with_event_history(backend).await;
    send_texts(&gateway, 0..1).await;
    let test = json!({"expression": "[decimal(event.data.amount) / 1000, hook.stale]"});
    let results = gateway.post_json("/api/routes/test", test).await;
    let results = results["items"].as_array().unwrap();
    assert_eq!(
        collect_field(results, "value"),
        ["null", "[0.5,false]", "[0.1,true]", "[0.5,false]", "[0,false]"]
    );
    assert_eq!(results[0]["error"], "there is no field `data`");
    for invalid_expression in ["event.(", "contact('U1')"] {
        let request = gateway
            .build_admin_request(Method::POST, "/api/routes/test")
            .json(&json!({"expression": invalid_expression}));
        assert_eq!(request.send().await.unwrap().status(), 400);
    }
    let history = gateway.list_items("/api/history?range=10m").await;
    let sum = |name| history.iter().map(|bucket| bucket[name].as_i64().unwrap()).sum::<i64>();
    assert_eq!(
        (["accepted", "duplicate", "stale", "answers"].map(sum), &history[0]["pending"]),
        ([4, 1, 1, 6], &json!(2))
    );
}

#[tokio::test]
async fn tail_prints_each_event_once_and_escapes_control_characters() {
    let gateway = Gateway::start(&build_source_settings()).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("first", 1, 5)).await;
    let mut tail =
        tokio::process::Command::from(gateway.build_command(&["tail", "--source", "shop"]));
    let mut tail = tail.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(tail.stdout.take().unwrap()).lines();
    for (expected, next) in
        [("first-v1", "\x1b[2J"), ("\\u{1b}[2J-v1", "last"), ("last-v1", "unread")]
    {
        let line = tokio::time::timeout(from_millis(120_000), lines.next_line()).await;
        let line = line.unwrap().unwrap().unwrap();
        assert!(line.contains(expected), "{line}");
        gateway
            .create_sender("line")
            .send_expecting_ack(build_line_batch(&[build_line_text_event(
                expected.trim_start_matches('\\'),
                "",
            )]))
            .await;
        gateway.create_sender("shop").send_expecting_ack(build_order_event(next, 1, 5)).await;
    }
}

#[tokio::test]
async fn shell_completions_include_command_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            run_command_line(&Gateway::new_stopped(""), &format!("completions {shell}"))
                .await
                .expect_success()
                .contains("old-versions")
        );
    }
}
