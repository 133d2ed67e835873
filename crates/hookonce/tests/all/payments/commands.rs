//! `sandbox paygate` and `doctor`.

use hookonce_testkit::servers::Port;
use serde_json::Value;

use super::payment_fixture::*;
use crate::support::*;

#[tokio::test]
async fn sandbox_is_started_and_controlled_from_the_command_line() {
    let port = Port::reserve_unused();
    let address = port.get_address();
    let gateway = Gateway::start(&build_merchant_settings(&port.get_url(), "")).await;
    let command = |arguments: &[&str]| {
        gateway.build_command(&[&["sandbox", "paygate", "--listen", &address], arguments].concat())
    };
    assert!(
        CommandOutput::from_command(command(&["books"]))
            .await
            .expect_failure()
            .contains("no sandbox answers")
    );
    assert!(
        CommandOutput::from_command(command(&["--help"]))
            .await
            .expect_success()
            .contains("[default: 127.0.0.1:9100]")
    );

    let _server =
        spawn_server(command(&["--webhook-url", &gateway.build_public_url("/in/pay")]), &port)
            .await;
    assert!(
        CommandOutput::from_command(command(&["next", "payed"]))
            .await
            .expect_failure()
            .contains("wait-then-match")
    );
    assert!(
        CommandOutput::from_command(command(&["order", "dep_0", "settle"]))
            .await
            .expect_failure()
            .contains("no order has the id")
    );

    CommandOutput::from_command(command(&["next", "three-legs"])).await.expect_success();
    let deposit = post_out_call(&gateway, "deposits", &build_order_body("r1", 90_000)).await;
    assert_eq!(deposit.body["legs"].as_array().unwrap().len(), 3);
    CommandOutput::from_command(command(&[
        "order",
        deposit.get_order_id(),
        "settle",
        "--transferred-minor",
        "80000",
    ]))
    .await
    .expect_success();
    CommandOutput::from_command(command(&["jump", "72h"])).await.expect_success();
    let ledger: Value = serde_json::from_str(
        &CommandOutput::from_command(command(&["books"])).await.expect_success(),
    )
    .unwrap();
    assert_eq!(ledger["balance"]["available_minor"], 78_800);
    wait_until("both webhooks arrive", async || gateway.list_items("/api/events").await.len() == 2)
        .await;
}

#[tokio::test]
async fn doctor_verifies_signing_or_reports_the_mismatch() {
    let merchant = PaymentFixture::start_with_sandbox(StoreBackend::Embedded, "").await;
    let gateway = &merchant.gateway;
    let url = merchant.sandbox.url();
    assert_eq!(
        gateway.run_command(&["doctor"]).await.expect_success().matches("agrees").count(),
        6
    );

    gateway.write_settings(
        &build_merchant_settings(url, "").replace("sandbox-secret", "another-secret"),
    );
    let run = gateway.run_command(&["doctor"]).await;
    assert_eq!(
        (run.code, run.stdout.matches("check `api_key`, `api_secret`").count()),
        (1, 2),
        "{run:?}"
    );

    gateway.write_settings(&build_merchant_settings(
        url,
        "signed_lines = ['v1', '{path}', '{method}']",
    ));
    let run = gateway.run_command(&["doctor"]).await;
    assert!(
        run.stdout.contains(r#"we sign "v1\n/v1/pay/quote\nGET" and the gateway signs "v1\nGET\n"#),
        "{run:?}"
    );
    assert_eq!(merchant.get_ledger()["deposits"], 0);
}

#[tokio::test]
async fn invalid_api_settings_fail_the_check() {
    for (api, cause) in [
        ("key_life = '8d'", "at most 7 days"),
        ("signed_lines = ['{verb}']", "`{verb}` is no part"),
        ("deposits_path = 'deposits'", "write each path like"),
        ("nonce_header = 'a b'", "header's name"),
        ("signature_format = 'v1='", "write `signature_format`"),
        ("signature_encoding = 'text'", "are hex, base64 or base64url"),
        ("secret_encoding = 'hex'", "the secret is not hex"),
        ("order = 'event.data'", "use answer"),
        ("reference_fields = []", "needs a name"),
        ("slip_token_field = ''", "write `slip_token_field`"),
        ("slip_token_field = 'upload.id'", "orders need this one"),
        ("unknown_order = [401]", "say nothing of an order"),
    ] {
        let error = Gateway::new_stopped(&build_merchant_settings("http://127.0.0.1:9", api))
            .run_command(&["check"])
            .await
            .expect_failure();
        assert!(error.contains(cause), "{error}");
    }
}
