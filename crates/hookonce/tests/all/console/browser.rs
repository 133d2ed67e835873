//! The console in Chromium. The scripts in `tests/console` drive the browser and hold the assertions.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use hookonce_testkit::get_repository_path;
use reqwest::{Method, StatusCode};
use serde_json::json;

use crate::operations::{get_delivery_count, run_command_line};
use crate::support::*;

on_both_stores!(operator_finds_a_deposit_and_retries_its_dead_letter);

const DEPOSIT: &str = "dep_01JH8K3V7Q2M";
const MARKUP: &str =
    r#"<img src=x onerror="document.title='ran'"><script>document.title='ran'</script>'"#;

fn build_deposit_event(id: &str, version: u64, status: &str, amount: i64) -> String {
    let data = json!({"id": id, "version": version, "status": status, "amount": amount, "payer": "สมชาย ใจดี", "note": "ค่าน้ำผึ้งป่า ๒ ขวด"});
    json!({"id": format!("evt_{}{version}", &id[4..]), "type": format!("deposit.{status}"), "data": data}).to_string()
}

fn build_console_settings(app: &MockReceiver) -> String {
    format!(
        r#"read_token = "read-only-test-token"
        [sources.pay]
        provider = "standard_webhooks"
        secret = "{SHOP_SECRET}"
        id = 'event.id'
        kind = 'event.?data.kind.orValue("deposit")'
        object = 'event.data.id'
        version = 'event.data.version'
        {}retry = ["10ms"]
        {}
        [routes.wallet]
        from = "pay"
        to = "books"
        balance = 'event.data.status == "settled" ? event.data.amount : 0'
        body = '{{"deposit": hook.object, "payer": event.data.payer, "delta": delta}}'
        [routes.receipt]
        from = "pay"
        to = "mailer"
        when = 'event.data.status == "settled"'
        once = 'hook.object'
        "#,
        build_http_destination("books", &format!("{}/books", app.url)),
        build_http_destination("mailer", &app.url),
    )
}

/// Starts a gateway in which the credit of [`DEPOSIT`] is a dead letter, and a receiver that has
/// recovered.
async fn start_with_dead_letter(
    backend: StoreBackend,
    extra_settings: &str,
) -> (Gateway, MockReceiver) {
    let is_failing = Arc::new(AtomicBool::new(true));
    let handler_is_failing = is_failing.clone();
    let app = MockReceiver::with_handler(move |request, _| {
        let should_fail = handler_is_failing.load(SeqCst)
            && request.path == "/books"
            && request.get_header("hookonce-object") == DEPOSIT;
        std::future::ready(if should_fail {
            (StatusCode::INTERNAL_SERVER_ERROR, "ไม่พบกระเป๋าเงิน (no such wallet)")
        } else {
            (StatusCode::OK, "")
        })
    });
    let app = app.await;
    let gateway = backend.start_gateway(&(build_console_settings(&app) + extra_settings)).await;
    let sender = gateway.create_sender("pay");
    for n in 0..30 {
        let id = format!("dep_01JH8J{:06X}", n * 521_417);
        for version in [1, 2, 2].into_iter().take(2 + n as usize % 2) {
            sender
                .send_expecting_ack(build_deposit_event(
                    &id,
                    version,
                    ["pending", "settled"][version as usize - 1],
                    2500 * (n + 1),
                ))
                .await;
        }
    }
    for (version, status) in
        [(1, "pending"), (3, "settled"), (3, "settled"), (2, "under_review"), (3, "settled")]
    {
        sender.send_expecting_ack(build_deposit_event(DEPOSIT, version, status, 150_000)).await;
    }
    sender.send_expecting_ack(r#"{"type":"deposit.settled"}"#).await;
    gateway.client.post(&sender.url).body("{}").send().await.unwrap();
    gateway.wait_until_drained().await;
    is_failing.store(false, SeqCst);
    (gateway, app)
}

async fn run_browser_script(gateway: &Gateway, script: &str, subject: &str) {
    let mut node = Command::new("node");
    let link = run_command_line(gateway, "console").await.expect_success();
    node.arg(get_repository_path(&format!("tests/console/{script}.js"))).args([
        link.trim(),
        subject,
        &gateway.build_public_url("/in"),
    ]);
    CommandOutput::from_command(node).await.expect_success();
}

async fn operator_finds_a_deposit_and_retries_its_dead_letter(backend: StoreBackend) {
    let staff_source = "[sources.staff]\nprovider = 'token'\nsecret = 'a-long-token-of-the-staff'";
    let (gateway, app) = start_with_dead_letter(backend, staff_source).await;
    let initial_count = app.get_request_count();
    run_browser_script(&gateway, "operate", DEPOSIT).await;
    gateway.wait_until_drained().await;
    // The retry, and then a replay of all 31 receipts.
    assert_eq!(
        (get_delivery_count(&gateway, "dead").await, app.get_request_count() - initial_count),
        (0, 32)
    );
    assert_eq!(app.list_requests()[initial_count].parse_json()["delta"], 150_000);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn markup_in_every_field_is_rendered_as_text() {
    let app =
        MockReceiver::with_handler(async |_, _| (StatusCode::INTERNAL_SERVER_ERROR, MARKUP)).await;
    let gateway = Gateway::start(&build_console_settings(&app)).await;
    let data = json!({"id": MARKUP, "kind": MARKUP, "version": 1, "status": "settled", "amount": 9_007_199_254_740_993_i64, "payer": MARKUP, MARKUP: MARKUP});
    gateway
        .create_sender("pay")
        .send_expecting_ack(json!({"id": MARKUP, "type": MARKUP, "data": data}).to_string())
        .await;
    gateway.create_sender("pay").send_expecting_ack(MARKUP).await;
    wait_until("one is dead", async || get_delivery_count(&gateway, "dead").await == 1).await;
    run_browser_script(&gateway, "markup", MARKUP).await;
}

/// If `SCREENSHOTS` names a directory, a screenshot of each screen is saved there.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_screen_fits_desktop_and_phone_viewports() {
    let unresponsive_api =
        MockReceiver::with_handler(async |_, _| std::future::pending::<()>().await).await;
    let paygate_source = format!(
        "[sources.gateway]\nprovider = 'paygate'\napi_url = '{}'\napi_key = 'k'\napi_secret = 's'",
        unresponsive_api.url
    );
    let (gateway, _app) = start_with_dead_letter(StoreBackend::Embedded, &paygate_source).await;
    let call = gateway.build_admin_request(Method::POST, "/out/gateway/v1/pay/deposits");
    tokio::spawn(
        call.json(&json!({"amount_minor": 50_000, "merchant_reference": "ORDER-1042"})).send(),
    );
    wait_until("the call is stored", async || !gateway.list_items("/api/calls").await.is_empty())
        .await;
    run_command_line(&gateway, "pause mailer").await.expect_success();
    run_browser_script(&gateway, "tour", DEPOSIT).await;
}
