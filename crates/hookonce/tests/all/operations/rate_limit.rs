//! A destination's rate limit and circuit breaker.

use std::net::Ipv4Addr;
use std::time::Instant;

use hookonce_testkit::servers::Port;

use super::*;

on_both_stores!(
    unreachable_destination_consumes_no_retries,
    overloaded_destination_receives_only_probes,
    individual_delivery_failures_still_exhaust_retry_schedule,
    rate_limit_throttles_attempts,
);

async fn unreachable_destination_consumes_no_retries(backend: StoreBackend) {
    let port = Port::reserve_unused();
    let url = format!("http://127.0.0.1:{}", port.number);
    let gateway =
        backend.start_gateway(&build_forwarding_settings(&url, "retry = ['10ms', '10ms']")).await;
    send_texts(&gateway, 0..20).await;
    // 120 is twice the attempts that would exhaust the retries of all 20 deliveries.
    wait_until("it is probed", async || gateway.get_metric("attempts_total", "failed").await > 120)
        .await;
    assert_eq!(
        (
            get_delivery_count(&gateway, "pending").await,
            gateway.get_metric("destination_down", "").await
        ),
        (20, 1)
    );
    let status = run_command_line(&gateway, "status --check").await;
    assert!(status.code == 3 && status.stdout.contains("app is down"), "{status:?}");

    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port.number)).await.unwrap();
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(async || "ok")).into_future());
    gateway.wait_until_drained().await;
    assert_eq!(get_delivery_count(&gateway, "delivered").await, 20);
    run_command_line(&gateway, "status --check").await.expect_success();
}

async fn overloaded_destination_receives_only_probes(backend: StoreBackend) {
    let app = MockApp::start_with_status(503).await;
    let gateway = backend
        .start_gateway(&build_forwarding_settings(
            &app.receiver.url,
            "concurrency = 4\nretry = ['100ms', '100ms']",
        ))
        .await;
    let started = Instant::now();
    send_texts(&gateway, 0..300).await;
    app.receiver.wait_for_requests(12).await;
    let attempts = app.receiver.get_request_count();
    let probes = started.elapsed().as_millis() as usize / 100;
    assert!(attempts <= 8 + probes, "{attempts} attempts in the time of {probes} probes");
    app.set_status(200);
    gateway.wait_until_drained().await;
    assert_eq!(get_delivery_count(&gateway, "delivered").await, 300);
}

async fn individual_delivery_failures_still_exhaust_retry_schedule(backend: StoreBackend) {
    // The failure status, and how many of the 20 events receive it.
    for (status, failing_count) in [(500, 20), (503, 3), (503, 8)] {
        let app = MockReceiver::with_handler(move |request, _| {
            let fails = request.get_header("hookonce-event-id")[1..].parse::<i64>().unwrap()
                < failing_count;
            std::future::ready(StatusCode::from_u16(if fails { status } else { 200 }).unwrap())
        });
        let app = app.await;
        let gateway = backend
            .start_gateway(&build_forwarding_settings(&app.url, "retry = ['10ms', '10ms']"))
            .await;
        send_texts(&gateway, 0..20).await;
        gateway.wait_until_drained().await;
        assert_eq!(
            (get_delivery_count(&gateway, "dead").await, app.get_request_count() as i64),
            (failing_count, 20 + 2 * failing_count)
        );
    }
}

async fn rate_limit_throttles_attempts(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let gateway =
        backend.start_gateway(&build_forwarding_settings(&app.url, "rate = '50/s'")).await;
    let started = Instant::now();
    send_texts(&gateway, 0..40).await;
    wait_until("all have arrived", async || {
        let arrived = app.get_request_count();
        let allowed = 4 + started.elapsed().as_millis() as usize / 20;
        assert!(arrived <= allowed, "{arrived} arrived when {allowed} were allowed");
        arrived == 40
    })
    .await;
}

#[tokio::test]
async fn invalid_rate_is_rejected_with_example() {
    for rate in ["'fast'", "'0/s'", "'5/0s'", "'-1/s'"] {
        let gateway = Gateway::new_stopped(&build_forwarding_settings(
            "http://127.0.0.1:1",
            &format!("rate = {rate}"),
        ));
        assert!(
            run_command_line(&gateway, "check").await.expect_failure().contains("50/s"),
            "{rate}"
        );
    }
}
