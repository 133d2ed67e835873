//! TLS on the listeners.

use std::process::Command;

use super::*;

async fn issue_certificate(gateway: &Gateway, name: &str) -> reqwest::Client {
    let mut openssl = Command::new("openssl");
    let arguments = format!(
        "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=hooks \
         -keyout {name}.key -out {name}.pem -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    );
    openssl.current_dir(gateway.resolve_path("")).args(arguments.split(' '));
    CommandOutput::from_command(openssl).await.expect_success();
    let pem = std::fs::read(gateway.resolve_path(&format!("{name}.pem"))).unwrap();
    let certificate = reqwest::Certificate::from_pem(&pem).unwrap();
    reqwest::Client::builder().no_proxy().tls_certs_only([certificate]).build().unwrap()
}

#[tokio::test]
async fn both_listeners_serve_tls_and_reload_certificate_on_sighup() {
    let settings = |cert, key| {
        let files = format!("{{ cert = '{cert}.pem', key = '{key}.key' }}");
        format!("tls = {files}\nadmin_tls = {files}\n{}", build_source_settings())
    };
    let mut gateway = Gateway::new_stopped(&settings("old", "new"));
    assert!(
        run_command_line(&gateway, "check").await.expect_failure().contains("cannot read old.pem")
    );
    let old = issue_certificate(&gateway, "old").await;
    let new = issue_certificate(&gateway, "new").await;
    assert!(
        run_command_line(&gateway, "check")
            .await
            .expect_failure()
            .contains("new.key is not the key of old.pem")
    );

    gateway.write_settings(&settings("old", "old"));
    gateway.spawn_process();
    wait_until("it answers", async || run_command_line(&gateway, "status").await.code == 0).await;
    let http_sender = gateway.create_sender("shop");
    let build_https_sender = |client: &reqwest::Client| WebhookSender {
        client: client.clone(),
        url: http_sender.url.replace("http:", "https:"),
        ..http_sender.clone()
    };
    assert_eq!(http_sender.send_webhook(build_order_event("o1", 1, 5)).await, 0);
    assert_eq!(build_https_sender(&new).send_webhook(build_order_event("o1", 1, 5)).await, 0);
    build_https_sender(&old).send_expecting_ack(build_order_event("o1", 1, 5)).await;

    gateway.write_settings(&settings("new", "new"));
    assert!(
        run_command_line(&gateway, "status").await.expect_failure().contains("another certificate")
    );
    gateway.send_signal("HUP");
    build_https_sender(&new).send_with_retries(build_order_event("o1", 2, 5)).await;
    wait_until("the admin listener has it too", async || {
        run_command_line(&gateway, "events o1-v2").await.code == 0
    })
    .await;
    assert!(
        run_command_line(&gateway, "console")
            .await
            .expect_success()
            .starts_with("https://127.0.0.1:")
    );
}
