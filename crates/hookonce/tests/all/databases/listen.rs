//! `listen`.

use std::process::Stdio;

use hookonce_core::settings::{Secret, Secrets};
use hookonce_core::source::standard_webhooks::Signer;
use reqwest::StatusCode;

use crate::support::*;

#[tokio::test]
async fn listen_posts_signed_requests_in_order_and_retries_failures() {
    let app = MockReceiver::with_first_response(async { StatusCode::INTERNAL_SERVER_ERROR }).await;
    let pull = build_pull_settings("dev", "shop");
    let gateway = Gateway::start(&format!(
        "app_token = 'application-token'\n{}{pull}",
        build_source_settings()
    ))
    .await;
    assert!(
        gateway
            .run_command(&["listen", "typo", "3000"])
            .await
            .expect_failure()
            .contains("no `pull`")
    );

    let admin = gateway.build_admin_url("");
    let url = format!("{}/hooks", app.url);
    let mut listen = gateway.build_command(&["listen", "dev", &url, "--secret", APP_SECRET]);
    listen.args(["--gateway", &admin, "--token", "application-token"]).stdout(Stdio::null());
    let _listen = tokio::process::Command::from(listen).kill_on_drop(true).spawn().unwrap();
    for version in [1, 2] {
        gateway.create_sender("shop").send_expecting_ack(build_order_event("a", version, 1)).await;
    }
    gateway.wait_until_drained().await;

    assert_eq!(app.list_header_values("hookonce-version"), ["1", "1", "2"]);
    let last = app.list_requests().pop().unwrap();
    assert_eq!((&*last.path, &*last.body), ("/hooks", build_order_event("a", 2, 1).as_bytes()));
    let signer = Signer::new(&Secrets(vec![Secret::new(APP_SECRET)])).unwrap();
    let time = last.get_header("webhook-timestamp").parse().unwrap();
    let signature = signer.sign_message(last.get_header("webhook-id"), time, &last.body);
    assert_eq!(last.get_header("webhook-signature"), signature);
}
