//! The main table: medians of alternating runs of Hookonce and its peers.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hookonce_sandbox::paygate::PaygateMock;
use hookonce_testkit::read_memory_mb;
use hookonce_testkit::shim::{FaultSwitch, Shim};
use tokio::io::AsyncWriteExt;

use super::load::{
    CONNECTIONS, Measurement, calculate_p99_ms, open_connection, read_message, run_closed_loop,
    select_median,
};
use super::peers::{PeerServer, start_benchmark_postgres};
use super::sink::HttpSink;
use super::traffic::{
    EVENT_BYTES, HmacRequestBuilder, build_event_body, generate_deposit_webhooks,
    generate_line_batches, generate_random_id, pad_json_object,
};
use super::{build_benchmark_source, build_queue_settings, get_run_duration};
use crate::support::*;

/// Warms up for one second, then measures. `success_count` includes the warm-up.
async fn measure_acknowledged(url: &str, path: &'static str) -> Measurement {
    let events = || HmacRequestBuilder::new(path).into_event_requests(EVENT_BYTES);
    let warm_up = run_closed_loop(url, CONNECTIONS, Duration::from_secs(1), events()).await;
    let run = run_closed_loop(url, CONNECTIONS, get_run_duration(), events()).await;
    Measurement { success_count: warm_up.success_count + run.success_count, ..run }
}

async fn measure_stored(gateway: &Gateway) -> Measurement {
    let before = gateway.get_metric("deliveries", "pending").await;
    let run = measure_acknowledged(&gateway.build_public_url(""), "/in/s").await;
    assert_eq!(
        gateway.get_metric("deliveries", "pending").await - before,
        run.success_count as i64
    );
    run
}

async fn measure_baseline() -> Measurement {
    let server = start_benchmark_postgres();
    measure_acknowledged(&PeerServer::start_baseline(&server, None).await.url, "/in/s").await
}

async fn measure_embedded() -> Measurement {
    measure_stored(&Gateway::start(&(build_benchmark_source() + &build_queue_settings("s"))).await)
        .await
}

/// Prevents the writes and deletions of one run from counting towards the next run's disk time.
async fn flush_disk() {
    assert!(std::process::Command::new("sync").status().unwrap().success());
    tokio::time::sleep(Duration::from_secs(2)).await;
}

async fn compare_throughput(
    name: &str,
    subject: impl AsyncFn() -> Measurement,
    reference: impl AsyncFn() -> Measurement,
) {
    let mut subject_runs = Vec::new();
    let mut reference_runs = Vec::new();
    for _ in 0..get_env_count("RUNS", 3) {
        flush_disk().await;
        reference_runs.push(reference().await);
        flush_disk().await;
        subject_runs.push(subject().await);
    }
    let subject_median = select_median(subject_runs);
    let reference_median = select_median(reference_runs);
    println!(
        "\n| {name} | {subject_median} | {reference_median} | {:.2}× |",
        subject_median.rate / reference_median.rate
    );
}

/// Sends for the run duration, and measures until `app` has received every event.
async fn measure_delivered(url: &str, path: &'static str, app: &HttpSink) -> Measurement {
    let started = Instant::now();
    let run = run_closed_loop(
        url,
        CONNECTIONS,
        get_run_duration(),
        HmacRequestBuilder::new(path).into_event_requests(EVENT_BYTES),
    )
    .await;
    Measurement { rate: app.measure_rate(started, run.success_count).await, ..run }
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_embedded() {
    compare_throughput("Acknowledged, embedded store", measure_embedded, measure_baseline).await;
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_slow_sync() {
    let slow = async || {
        let shim = Shim::default();
        let mut gateway =
            Gateway::new_stopped(&(build_benchmark_source() + &build_queue_settings("s")));
        shim.set_switch(FaultSwitch::SyncDelayMicroseconds, 1000);
        gateway.env = shim.get_env_vars();
        gateway.restart().await;
        measure_stored(&gateway).await
    };
    compare_throughput("With 1 ms added to each sync, beside without", slow, measure_embedded)
        .await;
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_large_store() {
    let line = format!("[sources.line]\nprovider = 'line'\nsecret = '{LINE_SECRET}'\n");
    let settings = build_benchmark_source()
        + &line
        + &build_route("line", "line", "queue")
        + &build_queue_settings("s");
    let mut gateway = Gateway::start(&settings).await;
    let events = get_env_count("STORED", 10_000_000);
    let batches =
        generate_line_batches(gateway.create_sender("line"), 500).take(events as usize / 500);
    let fill = run_closed_loop(&gateway.build_public_url(""), 4, Duration::MAX, batches).await;
    assert_eq!(fill.rejected_count, 0);
    let name = format!("With {events} events stored and pending, beside none");
    let empty = async || {
        // Suspend `gateway`, or it would merge its keys during the other gateway's run.
        gateway.send_signal("STOP");
        flush_disk().await;
        let run = measure_embedded().await;
        gateway.send_signal("CONT");
        run
    };
    compare_throughput(&name, async || measure_stored(&gateway).await, empty).await;

    measure_stored(&gateway).await;
    let peak = read_memory_mb(gateway.get_pid(), "VmHWM");
    gateway.kill_process();
    let started = Instant::now();
    gateway.restart().await;
    println!("| Start after a kill | {:.2?} |\n| Peak memory | {peak} MB |", started.elapsed());
    measure_idle_usage(&gateway, "that store").await;
}

/// Waits for the gateway to become idle, and prints its memory and CPU usage.
async fn measure_idle_usage(gateway: &Gateway, description: &str) {
    // User and system time, in ticks of 10 ms.
    let cpu_ms = || {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", gateway.get_pid())).unwrap();
        stat.split(' ')
            .skip(13)
            .take(2)
            .map(|ticks| 10 * ticks.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    tokio::time::sleep(Duration::from_secs(20)).await;
    let before = cpu_ms();
    tokio::time::sleep(Duration::from_secs(10)).await;
    let [memory, code] = ["VmRSS", "RssFile"].map(|name| read_memory_mb(gateway.get_pid(), name));
    let cpu_used_ms = cpu_ms() - before;
    println!(
        "| Idle, {description} | {memory} MB, {code} of them code; {cpu_used_ms} ms of CPU in 10 s |"
    );
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_memory() {
    let gateway = Gateway::start(&(build_benchmark_source() + &build_queue_settings("s"))).await;
    measure_idle_usage(&gateway, "an empty store").await;
    measure_stored(&gateway).await;
    println!("| Peak under load | {} MB |", read_memory_mb(gateway.get_pid(), "VmHWM"));
    measure_idle_usage(&gateway, "after that load").await;
}

async fn start_forwarding_gateway(app: &HttpSink) -> Gateway {
    Gateway::start(
        &(build_benchmark_source()
            + &build_http_destination("app", &app.url)
            + &build_route("all", "s", "app")),
    )
    .await
}

async fn measure_forwarded() -> Measurement {
    let app = HttpSink::start(Duration::ZERO, |_| ()).await;
    measure_delivered(&start_forwarding_gateway(&app).await.build_public_url(""), "/in/s", &app)
        .await
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_delivered() {
    compare_throughput(
        "Received and delivered over HTTP, beside only storing",
        measure_forwarded,
        measure_baseline,
    )
    .await;
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_qhook() {
    let server = start_benchmark_postgres();
    let app = HttpSink::start(Duration::ZERO, |_| ()).await;
    let Some(qhook) = PeerServer::start_qhook(&server, &app.url).await else { return };
    let started = Instant::now();
    let run = measure_acknowledged(&qhook.url, "/webhooks/s").await;
    let delivered = app.measure_rate(started, run.success_count).await;
    drop((qhook, server));
    flush_disk().await;
    let subject = measure_embedded().await;
    println!(
        "\n| Acknowledged, beside qhook | {subject} | {run} | {:.1}× |",
        subject.rate / run.rate
    );
    let subject = measure_forwarded().await.rate;
    println!(
        "| Delivered, beside qhook | {subject:.0}/s | {delivered:.0}/s | {:.1}× |",
        subject / delivered
    );
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_postgres() {
    let subject = async || {
        let server = start_benchmark_postgres();
        let store = format!("store = '{}'\n", server.get_url("postgres"));
        measure_stored(
            &Gateway::start(&(store + &build_benchmark_source() + &build_queue_settings("s")))
                .await,
        )
        .await
    };
    compare_throughput("Acknowledged, PostgreSQL store", subject, measure_baseline).await;
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_old_snapshot() {
    const ROUND: usize = 20_000;
    for (name, begin) in [("without", ""), ("beside", "BEGIN ISOLATION LEVEL REPEATABLE READ;")] {
        flush_disk().await;
        let server = start_benchmark_postgres();
        let app = HttpSink::start(Duration::ZERO, |_| ()).await;
        let store = format!("store = '{}'\n", server.get_url("postgres"));
        let to_app = build_http_destination("app", &app.url) + &build_route("all", "s", "app");
        let gateway = Gateway::start(&(store + &build_benchmark_source() + &to_app)).await;
        let snapshot_client =
            hookonce_sql::postgres::open_connection(&server.get_url("postgres")).await.unwrap();
        snapshot_client
            .batch_execute(&format!("{begin} SELECT count(*) FROM hookonce.owed"))
            .await
            .unwrap();
        let mut rates = Vec::new();
        for _ in 0..get_env_count("ROUNDS", 20) {
            let started = Instant::now();
            let events = HmacRequestBuilder::new("/in/s").into_event_requests(EVENT_BYTES);
            run_closed_loop(
                &gateway.build_public_url(""),
                CONNECTIONS,
                Duration::MAX,
                events.take(ROUND),
            )
            .await;
            rates.push(app.measure_rate(started, ROUND).await as u64);
        }
        println!("\n| PostgreSQL store, delivered {name} an old snapshot | {rates:?}/s |");
    }
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_paygate() {
    let sandbox = PaygateMock::start_server(Default::default()).await.unwrap();
    let requests = Arc::new(generate_deposit_webhooks(
        &sandbox,
        30_000 * get_run_duration().as_secs() as usize,
    ));
    let run = async |url: &str| {
        let requests = requests.clone();
        let copies = (0..requests.len()).map(move |index| requests[index].clone());
        run_closed_loop(url, CONNECTIONS, get_run_duration(), copies).await
    };
    let source = format!(
        "[sources.pay]\nprovider = 'paygate'\napi_url = '{}'\nconfirm_orders = false\n",
        sandbox.url()
    );
    let balance = r#"kind = "deposit"
        balance = 'event.data.object.status == "settled" ? event.data.object.amount_received_minor : 0'
        body = '{"deposit": hook.object, "delta": delta}'"#;
    let subject = async || {
        let gateway =
            Gateway::start(&(source.clone() + &build_queue_settings("pay") + balance)).await;
        let run = run(&gateway.build_public_url("")).await;
        assert_eq!(gateway.get_metric("events_total", "accepted").await, run.success_count as i64);
        run
    };
    let reference = async || {
        let server = start_benchmark_postgres();
        let keys = format!("{}/v1/webhooks/signing-keys", sandbox.url());
        run(&PeerServer::start_baseline(&server, Some(&keys)).await.url).await
    };
    compare_throughput("`paygate` with version guard and `balance`", subject, reference).await;
}

const EFFECTS: usize = 100_000;
const WALLETS: usize = 10_000;

/// `credit` adds 1 to a wallet `EFFECTS` times, and returns its start time.
async fn measure_sql_effects(credit: impl AsyncFnOnce(String) -> Instant) -> Measurement {
    let server = start_benchmark_postgres();
    let receipts = hookonce_sql::build_receipts_ddl(hookonce_core::sql_template::Dialect::Postgres);
    server.execute_sql(
        "postgres",
        &format!(
            "CREATE TABLE wallets (name bigint PRIMARY KEY, minor bigint NOT NULL); {receipts}
         INSERT INTO wallets SELECT n, 0 FROM generate_series(0, {WALLETS}) n; ANALYZE wallets"
        ),
    );
    let started = credit(server.get_url("postgres")).await;
    let rate = EFFECTS as f64 / started.elapsed().as_secs_f64();
    assert_eq!(
        server.execute_sql("postgres", "SELECT sum(minor) FROM wallets"),
        EFFECTS.to_string()
    );
    Measurement { rate, ..Measurement::default() }
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_sql() {
    let backlog = async |url: String| {
        let books = format!("[destinations.books]\ntype = 'sql'\nurl = '{url}'\n");
        let credit = r#"body = '{"wallet": event.wallet}'
            sql = "UPDATE wallets SET minor = minor + 1 WHERE name = :wallet""#;
        let gateway = Gateway::start(
            &(build_benchmark_source() + &books + &build_route("all", "s", "books") + credit),
        )
        .await;
        gateway.run_command(&["pause", "books"]).await.expect_success();
        let hmac = HmacRequestBuilder::new("/in/s");
        let event = |_| {
            pad_json_object(format!(r#"{{"wallet":{}"#, fastrand::usize(..WALLETS)), EVENT_BYTES)
        };
        let requests = (0..EFFECTS)
            .map(event)
            .map(move |body| hmac.build_request(&generate_random_id(), &body));
        run_closed_loop(&gateway.build_public_url(""), CONNECTIONS, Duration::MAX, requests).await;
        let started = Instant::now();
        gateway.run_command(&["resume", "books"]).await.expect_success();
        while gateway.get_metric("attempts_total", "delivered").await < EFFECTS as i64 {
            tokio::time::sleep(from_millis(50)).await;
        }
        started
    };
    let unbatched = async |url: String| {
        let started = Instant::now();
        join_all((0..10).map(|_| apply_effects_unbatched(url.clone()))).await;
        started
    };
    let name = "SQL effects into PostgreSQL, beside a transaction each";
    compare_throughput(
        name,
        async || measure_sql_effects(backlog).await,
        async || measure_sql_effects(unbatched).await,
    )
    .await;
}

async fn apply_effects_unbatched(url: String) {
    let mut client = hookonce_sql::postgres::open_connection(&url).await.unwrap();
    let receipt = "INSERT INTO hookonce_receipts (id) VALUES ($1) ON CONFLICT DO NOTHING";
    let credit = "UPDATE wallets SET minor = minor + 1 WHERE name = $1";
    let receipt = client.prepare(receipt).await.unwrap();
    let credit = client.prepare(credit).await.unwrap();
    for _ in 0..EFFECTS / 10 {
        let transaction = client.transaction().await.unwrap();
        if transaction.execute(&receipt, &[&generate_random_id()]).await.unwrap() == 1 {
            transaction.execute(&credit, &[&fastrand::i64(0..WALLETS as i64)]).await.unwrap();
        }
        transaction.commit().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn benchmark_latency() {
    let count = 3000 * get_run_duration().as_secs();
    let latencies = Arc::new(Mutex::new(Vec::new()));
    // Event `index` is due `index` ms after `start`. Its latency counts from then, even if it is sent
    // late.
    let start = Instant::now() + Duration::from_secs(2);
    let recorded_latencies = latencies.clone();
    let app = HttpSink::start(Duration::ZERO, move |body| {
        let index = std::str::from_utf8(&body[7..17]).unwrap().parse().unwrap();
        recorded_latencies.lock().unwrap().push((start + from_millis(index)).elapsed());
    })
    .await;
    let gateway = start_forwarding_gateway(&app).await;
    let url = gateway.build_public_url("");
    let connection = async |first: u64| {
        let mut stream = open_connection(&url).await;
        let hmac = HmacRequestBuilder::new("/in/s");
        let mut buffer = Vec::new();
        for index in (first..count).step_by(CONNECTIONS) {
            let id = format!("{index:010}{}", generate_random_id());
            let request = hmac.build_request(&id, &build_event_body(&id, EVENT_BYTES));
            tokio::time::sleep_until((start + from_millis(index)).into()).await;
            stream.write_all(&request).await.unwrap();
            read_message(&mut stream, &mut buffer).await.unwrap();
        }
    };
    join_all((0..CONNECTIONS as u64).map(connection)).await;
    gateway.wait_until_drained().await;
    let latencies = latencies.lock().unwrap().clone();
    assert_eq!(latencies.len() as u64, count);
    println!(
        "\n| Arrival to delivery at 1,000 a second | p99 {:.1} ms |",
        calculate_p99_ms(latencies)
    );
}
