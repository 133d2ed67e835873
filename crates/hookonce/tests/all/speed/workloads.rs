//! Other workloads, each measured separately.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hookonce_sandbox::paygate::PaygateMock;
use hookonce_testkit::read_memory_mb;

use super::load::{CONNECTIONS, Measurement, run_closed_loop};
use super::sink::HttpSink;
use super::traffic::{
    EVENT_BYTES, HmacRequestBuilder, build_event_body, encode_post_request, generate_line_batches,
    generate_random_id, generate_shopify_orders, pad_json_object,
};
use super::{build_benchmark_source, build_queue_settings, get_run_duration};
use crate::support::*;

async fn measure_workload(
    name: &str,
    gateway: &Gateway,
    connections: usize,
    requests: impl Iterator<Item = Vec<u8>> + Send + 'static,
) -> Measurement {
    let run = run_closed_loop(
        &gateway.build_public_url(""),
        connections,
        get_run_duration() / 2,
        requests,
    )
    .await;
    println!("\n| {name} | {run} | {} MB |", read_memory_mb(gateway.get_pid(), "VmHWM"));
    run
}

fn generate_event_requests(size: usize) -> impl Iterator<Item = Vec<u8>> {
    HmacRequestBuilder::new("/in/s").into_event_requests(size)
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_wide_requests() {
    let gateway = Gateway::start(&(build_source_settings() + &build_queue_settings("line"))).await;
    measure_workload(
        "Batches of 1,000 events, one at a time",
        &gateway,
        1,
        generate_line_batches(gateway.create_sender("line"), 1000),
    )
    .await;
    let start_gateway =
        async || Gateway::start(&(build_benchmark_source() + &build_queue_settings("s"))).await;
    measure_workload(
        "Single events, one at a time",
        &start_gateway().await,
        1,
        generate_event_requests(EVENT_BYTES),
    )
    .await;
    measure_workload(
        "Bodies of 5 MB, one at a time",
        &start_gateway().await,
        1,
        generate_event_requests(5_000_000),
    )
    .await;
    let duplicate_requests: Vec<_> = generate_event_requests(EVENT_BYTES).take(10).collect();
    measure_workload(
        "A storm of repeats",
        &start_gateway().await,
        CONNECTIONS,
        duplicate_requests.into_iter().cycle(),
    )
    .await;
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_wide_guard() {
    for guard in [false, true] {
        let source = format!("[sources.s]\nprovider = 'shopify'\nsecret = 's'\nguard = {guard}\n");
        let gateway = Gateway::start(&(source + &build_queue_settings("s"))).await;
        let orders = generate_shopify_orders(gateway.create_sender("s"));
        measure_workload(
            &format!("Shopify orders, `guard = {guard}`"),
            &gateway,
            CONNECTIONS,
            orders,
        )
        .await;
    }
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_wide_routes() {
    let filter = |n| {
        format!(
            "{}when = 'event.type == \"type.{n}\"'\n",
            build_route(&format!("r{n}"), "s", "queue")
        )
    };
    let routes: String = (0..199).map(filter).collect();
    let gateway =
        Gateway::start(&(build_benchmark_source() + &routes + &build_queue_settings("s"))).await;
    measure_workload(
        "200 routes, of which one fires",
        &gateway,
        CONNECTIONS,
        generate_event_requests(EVENT_BYTES),
    )
    .await;
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_wide_deliveries() {
    let hot_object_keys = "object = '\"one\"'\nversion = '1'\n";
    for (name, delay, source_keys, count) in [
        ("One hot object", 0, hot_object_keys, 20_000),
        ("A destination that takes 200 ms", 200, "", 2000),
    ] {
        let app = HttpSink::start(from_millis(delay), |_| ()).await;
        let to_app = build_http_destination("app", &app.url) + &build_route("all", "s", "app");
        let gateway = Gateway::start(&(build_benchmark_source() + source_keys + &to_app)).await;
        let started = Instant::now();
        let run = measure_workload(
            name,
            &gateway,
            CONNECTIONS,
            generate_event_requests(EVENT_BYTES).take(count),
        )
        .await;
        println!(
            "| {name}, delivered | {:.0}/s |",
            app.measure_rate(started, run.success_count).await
        );
    }
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_wide_upkeep() {
    let app = HttpSink::start(Duration::ZERO, |_| ()).await;
    let gateway = Gateway::start(
        &(build_benchmark_source()
            + &build_http_destination("app", &app.url)
            + &build_route("all", "s", "app")),
    )
    .await;
    let hmac = HmacRequestBuilder::new("/in/s");
    let id = generate_random_id();
    let known = [hmac.build_request(&id, &build_event_body(&id, EVENT_BYTES))];
    measure_workload(
        "Forwarding",
        &gateway,
        CONNECTIONS,
        known.into_iter().chain(generate_event_requests(EVENT_BYTES)),
    )
    .await;
    let measure_command = async |arguments: &[&str]| {
        let started = Instant::now();
        gateway.run_command(arguments).await.expect_success();
        println!("\n| `hookonce {}` | {:.0?} |", arguments[0], started.elapsed());
    };
    let load = measure_workload(
        "Forwarding during a backup",
        &gateway,
        CONNECTIONS,
        generate_event_requests(EVENT_BYTES),
    );
    tokio::join!(load, measure_command(&["backup", "backup.db"]));
    gateway.wait_until_drained().await;
    for arguments in
        [&["check"][..], &["status"], &["events", &id], &["deliveries"], &["send", "s"]]
    {
        measure_command(arguments).await;
    }

    let gateway = Gateway::start(
        &("keep = { bodies = '1s', keys = '1s' }\n".to_owned() + &build_benchmark_source()),
    )
    .await;
    for _ in 0..3 {
        measure_workload(
            "Storing while retention prunes",
            &gateway,
            CONNECTIONS,
            generate_event_requests(EVENT_BYTES),
        )
        .await;
    }
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_wide_calls() {
    let sandbox = PaygateMock::start_server(Default::default()).await.unwrap();
    let gateway = Gateway::start(&format!(
        "app_token = 'application-token'\n[sources.pay]\nprovider = 'paygate'\napi_url = '{}'\napi_key = 'sk_test_sandbox'\napi_secret = 'sandbox-secret'",
        sandbox.url()
    ))
    .await;
    let order = || {
        let sender =
            r#"{"bank_code":"004","account_number":"0000001234","account_name_th":"ทดสอบ"}"#;
        let id = generate_random_id();
        let open = format!(
            r#"{{"amount_minor":50000,"currency":"THB","merchant_reference":"{id}","end_user_ref":"{id}","sender":{sender}"#
        );
        encode_post_request(
            "/out/pay/v1/pay/deposits",
            "authorization: Bearer application-token",
            &pad_json_object(open, 400),
        )
    };
    for connections in [1, 32] {
        let orders = std::iter::repeat_with(order).take(20_000);
        let run = run_closed_loop(
            &gateway.build_admin_url(""),
            connections,
            get_run_duration() / 2,
            orders,
        )
        .await;
        println!("\n| Deposits through `/out`, {connections} at a time | {run} |");
    }
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_wide_drill() {
    let effects = Arc::new(AtomicUsize::new(0));
    let app = MockReceiver::with_handler(move |request, _| {
        let before = effects.fetch_add(usize::from(request.path != "/count"), Relaxed);
        std::future::ready(before.to_string())
    });
    let app = app.await;
    let gateway = Gateway::start(&build_forwarding_settings(&app.url, "")).await;
    let url = gateway.build_public_url("/in/line");
    let count = format!("{}/count", app.url);
    let started = Instant::now();
    let source = ["--provider", "line", "--secret", LINE_SECRET];
    gateway
        .run_command(&[&["drill", &url, "--count-url", &count][..], &source].concat())
        .await
        .expect_success();
    println!("\n| The drill, of a handler behind Hookonce | {:.1?} |", started.elapsed());
}
