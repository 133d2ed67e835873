//! Admin queries on a large store, and bulk replay.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hookonce_testkit::read_memory_mb;
use serde_json::json;

use super::peers::start_benchmark_postgres;
use super::sink::HttpSink;
use crate::operations::{MockApp, get_delivery_count, run_json_command};
use crate::support::*;

const BATCH_SIZE: u64 = 1000;

/// Uses the embedded store, or PostgreSQL if `STORE=postgres`.
async fn start_benchmark_gateway(settings: &str) -> (Gateway, impl Sized + use<>) {
    let server = std::env::var("STORE")
        .is_ok_and(|store| store == "postgres")
        .then(start_benchmark_postgres);
    let store = server
        .iter()
        .map(|server| format!("store = '{}'\n", server.get_url(&server.create_database())));
    let source = format!(
        "[sources.line]\nprovider = 'line'\nsecret = '{LINE_SECRET}'\nobject = 'event.order'\nversion = 'event.n'\n"
    );
    (Gateway::start(&(String::from_iter(store) + &source + settings)).await, server)
}

/// Sends the events `e0`, `e1`, …, four per order. The last event of each batch belongs to the order
/// `hot`.
async fn fill_store(gateway: &Gateway, event_count: u64) {
    let line = gateway.create_sender("line");
    let next = AtomicU64::new(0);
    let event = |n: u64| {
        let order =
            if n % BATCH_SIZE == BATCH_SIZE - 1 { "hot".into() } else { format!("o{}", n / 4) };
        format!(
            r#"{{"type":"message","webhookEventId":"e{n}","order":"{order}","n":{n},"text":"{:100}"}}"#,
            ""
        )
    };
    let sender = async |_| {
        while let first = next.fetch_add(BATCH_SIZE, Relaxed)
            && first < event_count
        {
            line.send_with_retries(build_line_batch(
                &(first..event_count.min(first + BATCH_SIZE)).map(event).collect::<Vec<_>>(),
            ))
            .await;
        }
    };
    join_all((0..4).map(sender)).await;
}

async fn wait_for_delivery_count(gateway: &Gateway, state: &str, count: u64) {
    // Wait for each increase, so that the timeout expires only if there is no progress.
    while let previous_count = get_delivery_count(gateway, state).await
        && previous_count < count as i64
    {
        wait_until("deliveries move", async || {
            get_delivery_count(gateway, state).await > previous_count
        })
        .await;
        tokio::time::sleep(from_millis(50)).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "a benchmark"]
async fn benchmark_pages() {
    let event_count = get_env_count("EVENTS", 10_000_000);
    let started = Instant::now();
    let app = HttpSink::start(Duration::ZERO, |_| ()).await;
    let failing_app = MockApp::start_with_status(500).await;
    let settings = [
        build_http_destination("app", &app.url),
        build_http_destination("broken", &failing_app.receiver.url)
            + "retry = []\n[destinations.queue]\ntype = 'pull'\n",
        build_route("paid", "line", "app")
            + "when = 'event.n % 10 == 0'\nonce = '\"ref\" + string(event.n)'\nstale = 'deliver'\n",
        build_route("waits", "line", "queue") + "when = 'event.n % 10 == 1'\nstale = 'deliver'\n",
        build_route("dies", "line", "broken") + "when = 'event.n % 200 == 2'\nstale = 'deliver'\n",
    ];
    let (gateway, _server) = start_benchmark_gateway(&settings.concat()).await;
    fill_store(&gateway, event_count).await;
    wait_for_delivery_count(&gateway, "delivered", event_count / 10).await;
    wait_for_delivery_count(&gateway, "dead", event_count / 200).await;
    println!(
        "\n{event_count} events were stored in {:.0?}; a tenth are delivered and a tenth pending",
        started.elapsed()
    );

    let middle = event_count / 20 * 10;
    let search_result = gateway.get_json(&format!("/api/search?q=ref{middle}")).await;
    let event = &search_result["events"][0];
    let delivery = &search_result["deliveries"][0];
    let received_at = event["received_at"].as_str().unwrap();
    let id = delivery["id"].as_str().unwrap();
    let paths = [
        "attention destinations history rollout sources audit calls rejections".into(),
        format!("search?q=e{middle} search?q=o{} search?q=hot search?q={id} search?q=ref10 search?q=none", middle / 4),
        format!("events events/{} events?type=none events?state=stale events?state=quarantined", event["seq"]),
        format!("events?until={received_at} events?since={received_at}&source=none deliveries?until={received_at}&state=delivered"),
        format!("deliveries deliveries/{id} deliveries?route=none deliveries?state=pending"),
        "deliveries?state=dead deliveries?state=in_doubt deliveries?state=dead&route=none deliveries?state=discarded".into(),
    ];
    println!("| Request | First | Median of 9 |");
    let measure_latency =
        async |name: &str, build_request: &dyn Fn() -> reqwest::RequestBuilder| {
            let mut latencies = Vec::new();
            for _ in 0..9 {
                let started = Instant::now();
                build_request()
                    .send()
                    .await
                    .unwrap()
                    .error_for_status()
                    .unwrap()
                    .bytes()
                    .await
                    .unwrap();
                latencies.push(started.elapsed());
            }
            let first = latencies[0];
            latencies.sort();
            println!("| {name} | {first:.1?} | {:.1?} |", latencies[4]);
        };
    for path in paths.join(" ").split(' ') {
        measure_latency(path, &|| {
            gateway.build_admin_request(reqwest::Method::GET, &format!("/api/{path}"))
        })
        .await;
    }
    let test = json!({"expression": "event.n > 5"});
    measure_latency("routes/test", &|| {
        gateway.build_admin_request(reqwest::Method::POST, "/api/routes/test").json(&test)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "a benchmark"]
async fn benchmark_replay() {
    let max_dead_letter_count = get_env_count("DEAD_LETTERS", 100_000);
    println!("\n| Replayed | Until all were delivered | Memory before | Most meanwhile |");
    for dead_letter_count in [max_dead_letter_count / 10, max_dead_letter_count] {
        let app = MockApp::start_with_status(500).await;
        let settings = build_http_destination("app", &app.receiver.url)
            + "retry = []\n"
            + &build_route("all", "line", "app");
        let (mut gateway, _server) =
            start_benchmark_gateway(&(settings + "ordered = false\nstale = 'deliver'")).await;
        fill_store(&gateway, dead_letter_count).await;
        wait_for_delivery_count(&gateway, "dead", dead_letter_count).await;
        app.set_status(200);
        for (round, state) in [(1, "dead"), (2, "delivered")] {
            // Restart, so that the peak memory covers only this replay.
            gateway.restart().await;
            let started = Instant::now();
            let before = read_memory_mb(gateway.get_pid(), "VmHWM");
            let line = format!("replay --state {state} --old-versions --yes");
            assert_eq!(run_json_command(&gateway, &line).await["done"], dead_letter_count);
            wait_for_delivery_count(&gateway, "delivered", round * dead_letter_count).await;
            let peak = read_memory_mb(gateway.get_pid(), "VmHWM");
            println!(
                "| {dead_letter_count} {state} | {:.1?} | {before} MB | {peak} MB |",
                started.elapsed()
            );
        }
    }
}
