//! Overload: too many senders, slow clients, large bodies, and a backlog. Latencies are printed for
//! docs/faults.md, and no upper bound is asserted.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use futures_util::StreamExt;
use hookonce_testkit::read_memory_mb;
use hookonce_testkit::servers::Port;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::support::*;

const MEMORY_MB_MAX: u64 = 200;

fn build_batch(name: &str, event_count: u64) -> String {
    let text = "x".repeat(900);
    build_line_batch(
        &(0..event_count)
            .map(|index| build_line_text_event(&format!("{name}-{index}"), &text))
            .collect::<Vec<_>>(),
    )
}

async fn measure_request(line: WebhookSender, body: String) -> (u16, Duration) {
    let request = line.build_signed_request(body, jiff::Timestamp::now());
    let started = Instant::now();
    (request.send().await.map_or(0, |response| response.status().as_u16()), started.elapsed())
}

/// Checks that each request was stored or rejected, and prints the maximum latency of both outcomes.
async fn check_and_print_results(
    fault: &str,
    gateway: &mut Gateway,
    responses: &[(u16, Duration)],
    events_per_request: i64,
) {
    let filter_latencies = |status| {
        responses.iter().filter(move |response| response.0 == status).map(|response| response.1)
    };
    let accepted_count = filter_latencies(200).count();
    let rejected_count = responses.len() - filter_latencies(200).count();
    // A client that is still writing when it is rejected may see only the closed connection.
    assert_eq!(rejected_count, filter_latencies(503).count() + filter_latencies(0).count());
    let peak_memory_mb = read_memory_mb(gateway.get_pid(), "VmHWM");
    let max_latencies_ms =
        [200, 503].map(|status| filter_latencies(status).max().unwrap_or_default().as_millis());
    gateway.restart().await;
    let stored = gateway.get_metric("deliveries", "pending").await;
    println!(
        "| {fault} | {accepted_count} in {} ms at most | {rejected_count} in {} ms at most | {peak_memory_mb} MB |",
        max_latencies_ms[0], max_latencies_ms[1]
    );
    assert!(
        accepted_count > 0 && peak_memory_mb < MEMORY_MB_MAX,
        "{accepted_count} accepted, {peak_memory_mb} MB"
    );
    assert!(
        stored >= accepted_count as i64 * events_per_request,
        "only {stored} events were stored"
    );
}

async fn start_store_only_gateway() -> Gateway {
    // Together with the other tests, these exceed the usual limit of 1,024 file descriptors.
    rlimit::increase_nofile_limit(65_536).unwrap();
    Gateway::start(&(build_source_settings() + &build_pull_settings("queue", "line"))).await
}

#[tokio::test(flavor = "multi_thread")]
async fn five_times_capacity_is_stored_or_rejected_in_bounded_memory() {
    let mut gateway = start_store_only_gateway().await;
    let line = gateway.create_sender("line");
    let seconds = get_env_count("SECONDS_OVERLOADED", 1);
    let event_count = 100;
    let started = Instant::now();
    let calibration_count = 100 * seconds;
    let calibration_indexes = futures_util::stream::iter(0..calibration_count);
    calibration_indexes
        .for_each_concurrent(16, |index| {
            line.send_expecting_ack(build_batch(&format!("calm{index}"), event_count))
        })
        .await;
    let request_interval = started.elapsed() / calibration_count as u32 / 5;

    let mut sent = JoinSet::new();
    let mut ticker = tokio::time::interval(request_interval);
    let template = build_batch("@", event_count);
    for index in 0..5 * calibration_count {
        ticker.tick().await;
        sent.spawn(measure_request(line.clone(), template.replace('@', &index.to_string())));
    }
    let fault = format!(
        "{:.0} events a second, five times the capacity",
        event_count as f64 / request_interval.as_secs_f64()
    );
    check_and_print_results(&fault, &mut gateway, &sent.join_all().await, event_count as i64).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_large_bodies_are_stored_or_rejected_in_bounded_memory() {
    let mut gateway = start_store_only_gateway().await;
    let line = gateway.create_sender("line");
    let bodies = get_env_count("BODIES", 40);
    let text = "x".repeat(8_000_000);
    let large = line.build_signed_request(
        build_line_batch(&[build_line_text_event("large", &text)]),
        jiff::Timestamp::now(),
    );
    let mut large_requests = JoinSet::new();
    for _ in 0..bodies {
        large_requests.spawn(large.try_clone().unwrap().send());
    }
    let mut responses = Vec::new();
    while responses.is_empty() || !large_requests.is_empty() {
        responses.push(
            measure_request(line.clone(), build_batch(&responses.len().to_string(), 1)).await,
        );
        while large_requests.try_join_next().is_some() {}
    }
    assert_eq!(responses.iter().find(|response| response.0 != 200), None);
    assert_eq!(fetch_status(large).await, 200);
    check_and_print_results(
        &format!("Small requests beside {bodies} bodies of 8 MB"),
        &mut gateway,
        &responses,
        1,
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn slow_clients_do_not_block_senders() {
    let mut gateway = start_store_only_gateway().await;
    let address = gateway.build_public_url("").replace("http://", "");
    let clients = get_env_count("CLIENTS", 500);
    let head = "POST /in/line HTTP/1.1\r\nhost: x\r\ncontent-length: 9000000\r\n\r\n{";
    let mut stalled = Vec::new();
    for index in 0..clients as usize {
        let mut stream = TcpStream::connect(&address).await.unwrap();
        stream.write_all(&head.as_bytes()[..[0, 20, head.len()][index % 3]]).await.unwrap();
        stalled.push(stream);
    }
    let mut responses = Vec::new();
    for index in 0..100 {
        // Each request uses a new connection, which competes with the stalled ones for a slot.
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let line = WebhookSender { client, ..gateway.create_sender("line") };
        responses.push(measure_request(line, build_batch(&index.to_string(), 1)).await);
    }
    assert_eq!(responses.iter().find(|response| response.0 != 200), None);
    check_and_print_results(
        &format!("Requests beside {clients} stalled clients"),
        &mut gateway,
        &responses,
        1,
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn backlog_is_stored_on_disk_and_drained() {
    let port = Port::reserve_unused();
    let backlog = get_env_count("BACKLOG", 5000);
    let retry = build_retry_setting("2s");
    let gateway = Gateway::start(&build_forwarding_settings(&port.get_url(), &retry)).await;
    let line = gateway.create_sender("line");
    let batches = futures_util::stream::iter(0..backlog / 500);
    batches
        .for_each_concurrent(4, |index| {
            line.send_with_retries(build_batch(&index.to_string(), 500))
        })
        .await;
    assert_eq!(gateway.get_metric("deliveries", "pending").await, backlog as i64);

    let ids = Arc::new(Mutex::new(HashSet::new()));
    let received_ids = ids.clone();
    let app = axum::Router::new().fallback(async move |headers: HeaderMap, _: bytes::Bytes| {
        received_ids.lock().unwrap().insert(headers["webhook-id"].as_bytes().to_vec());
    });
    let listener = TcpListener::bind(port.get_address()).await.unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());
    let started = Instant::now();
    let count_received = || ids.lock().unwrap().len() as u64;
    for step in 1..=10 {
        wait_until("the backlog shrinks", async || count_received() >= backlog * step / 10).await;
    }
    gateway.wait_until_drained().await;
    let peak_memory_mb = read_memory_mb(gateway.get_pid(), "VmHWM");
    println!(
        "{backlog} deliveries waited, and were drained in {:.0?}; peak {peak_memory_mb} MB",
        started.elapsed()
    );
    assert!(count_received() == backlog && peak_memory_mb < MEMORY_MB_MAX);
}
