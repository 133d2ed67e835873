//! `init`, `serve` and `send`, as a new user runs them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hookonce_core::source::Preset;
use hookonce_core::sql_template::Dialect;

use super::{list_shared_secret_presets, run_init_command};
use crate::operations::run_on_terminal;
use crate::support::*;

#[tokio::test]
async fn init_writes_valid_settings_for_every_preset() {
    for name in Preset::list_names().chain(["line-meta"]) {
        let directory = tempfile::tempdir().unwrap();
        for arguments in [&["init", name][..], &["check"]] {
            let mut command = build_hookonce_command(directory.path());
            command.args(arguments);
            CommandOutput::from_command(command).await.expect_success();
        }
    }
}

#[tokio::test]
async fn duplicates_of_every_sample_reach_the_handler_once() {
    let app = MockReceiver::start_server().await;
    let presets = list_shared_secret_presets();
    assert!(presets.len() >= 30);
    for (index, name) in presets.into_iter().enumerate() {
        let mut gateway = run_init_command(&[name, "--to", &app.url], &[]).await;
        gateway.restart().await;
        let output = gateway.run_command(&["send", "--copies", "3"]).await.expect_success();
        assert!(output.contains("accepted, repeats: 2"), "{name}: {output}");
        gateway.wait_until_drained().await;
        assert_eq!(app.get_request_count(), index + 1, "{name}");
    }
}

#[tokio::test]
async fn file_is_sent_byte_for_byte_and_queued_for_pull() {
    let mut gateway = run_init_command(&["github"], &[]).await;
    let body = "{\"zen\": \"ขอบคุณ $ID\"}\r\n";
    fs::write(gateway.resolve_path("ping.json"), body).unwrap();
    let send = ["send", "github", "--file", "ping.json", "-H", "X-GitHub-Event: ping"];
    assert!(
        gateway.run_command(&send).await.expect_failure().contains("is `hookonce serve` running?")
    );
    gateway.restart().await;
    assert!(
        gateway
            .run_command(&send)
            .await
            .expect_success()
            .contains("until your application pulls it")
    );
    let leased = gateway.post_json("/api/pull/app/lease", serde_json::json!({})).await;
    assert_eq!(leased["deliveries"][0]["body"], body);
    assert_eq!(leased["deliveries"][0]["headers"]["hookonce-event-type"], "ping");

    fs::write(gateway.resolve_path("hookonce-secrets/github_secret"), "another").unwrap();
    assert!(gateway.run_command(&send).await.expect_failure().contains("restart it"));
    assert!(
        gateway
            .run_command(&["send", "gitlab"])
            .await
            .expect_failure()
            .contains("the settings have github")
    );
}

#[tokio::test]
async fn secrets_are_private_and_nothing_is_overwritten() {
    let gateway = run_init_command(&["line-meta"], &[("SHOP_TOKEN", "from-the-environment")]).await;
    let read = |name| fs::read_to_string(gateway.resolve_path(name)).unwrap();
    let settings = read("hookonce.toml");
    let path = "hookonce-secrets/line_channel_secret";
    let secret = read(path);
    assert!(settings.contains("\"${SHOP_TOKEN}\"") && !settings.contains(secret.trim()));
    assert_eq!(fs::metadata(gateway.resolve_path(path)).unwrap().permissions().mode() & 0o077, 0);
    assert_eq!(["hookonce-secrets/.gitignore", "hookonce-data/.gitignore"].map(read), ["*\n"; 2]);
    assert_eq!(
        fs::metadata(gateway.resolve_path("hookonce-data")).unwrap().permissions().mode() & 0o077,
        0
    );

    assert!(
        gateway
            .run_command(&["init", "stripe"])
            .await
            .expect_failure()
            .contains("is there already")
    );
    gateway.run_command(&["init", "line-meta", "--config", "second.toml"]).await.expect_success();
    assert_eq!((read("hookonce.toml"), read(path)), (settings, secret));
    assert!(gateway.run_command(&["init", "strype"]).await.expect_failure().contains("stripe"));
}

#[tokio::test]
async fn token_with_bearer_prefix_fails_the_check() {
    let gateway = run_init_command(&["line-meta"], &[]).await;
    fs::write(gateway.resolve_path("hookonce-secrets/meta_access_token"), "Bearer EAAB").unwrap();
    assert!(
        gateway
            .run_command(&["check"])
            .await
            .expect_failure()
            .contains("`access_token`: it is empty, or has a space")
    );
}

#[tokio::test]
async fn send_fails_when_signing_requires_the_providers_private_key() {
    let gateway = run_init_command(&["discord"], &[]).await;
    assert!(gateway.run_command(&["send"]).await.expect_failure().contains("private key"));
}

#[tokio::test]
async fn sending_a_sample_to_a_real_database_requires_confirmation() {
    let real_database =
        hookonce_testkit::servers::TestDatabase::with_shared_server(Dialect::Postgres);
    real_database.execute_sql(include_str!("../../../recipes/tables.sql"));
    let mut gateway =
        run_init_command(&["stripe"], &[("SHOP_DATABASE_URL", &real_database.get_url())]).await;
    assert!(
        !gateway
            .run_command(&["init", "stripe", "-c", "other/hookonce.toml"])
            .await
            .expect_success()
            .contains("send")
    );
    gateway.restart().await;
    for (input, expected_count) in [("n\n", "0"), ("y\n", "1")] {
        assert!(run_on_terminal(&gateway, "send", input).await.contains("real effect at `books`"));
        gateway.wait_until_drained().await;
        assert_eq!(real_database.execute_sql("SELECT count(*) FROM payments"), expected_count);
    }

    assert!(gateway.run_command(&["send"]).await.expect_failure().contains("pass --yes"));
    assert_eq!(gateway.list_items("/api/events").await.len(), 1);
    gateway.run_command(&["send", "--yes"]).await.expect_success();
    gateway.wait_until_drained().await;
    assert_eq!(real_database.execute_sql("SELECT count(*) FROM payments"), "2");

    let mut trial = run_init_command(&["stripe"], &[]).await;
    trial.restart().await;
    assert!(run_on_terminal(&trial, "send", "").await.contains("accepted"));
}

#[tokio::test]
async fn real_database_with_the_trial_file_name_requires_confirmation() {
    let mut gateway = run_init_command(&["stripe"], &[]).await;
    fs::remove_file(gateway.resolve_path("shop.db")).unwrap();
    let real_database = rusqlite::Connection::open(gateway.resolve_path("shop.db")).unwrap();
    real_database.execute_batch(include_str!("../../../recipes/tables.sql")).unwrap();
    gateway.restart().await;
    assert!(gateway.run_command(&["send"]).await.expect_failure().contains("pass --yes"));
    assert!(gateway.list_items("/api/events").await.is_empty());
}

#[tokio::test]
async fn send_exits_1_when_its_event_fails() {
    let settings = build_source_settings()
        + &build_pull_settings("app", "line")
        + "body = '{\"text\": event.message.text}'";
    let gateway = Gateway::start(&settings).await;
    let valid_events: Vec<_> =
        (0..11).map(|index| build_line_text_event(&format!("e{index}"), "")).collect();
    let without_message = r#"{"type":"follow","webhookEventId":"f1","timestamp":1798761600000}"#;
    let with_dead_letter = [&valid_events[..], &[without_message.to_owned()]].concat();
    for (body, expected_code, expected_text) in [
        (build_line_batch(&valid_events), 0, "is pending"),
        (build_line_batch(&with_dead_letter), 1, "is dead"),
        ("not JSON".to_owned(), 1, "quarantined"),
    ] {
        fs::write(gateway.resolve_path("body.json"), body).unwrap();
        let run = gateway.run_command(&["send", "line", "--file", "body.json"]).await;
        assert!(run.code == expected_code && run.stdout.contains(expected_text), "{run:?}");
    }
}

#[tokio::test]
async fn largest_github_request_is_within_the_size_limit() {
    let mut gateway = run_init_command(&["github"], &[]).await;
    gateway.restart().await;
    let unsigned =
        gateway.client.post(gateway.build_public_url("/in/github")).body(vec![b' '; 25_000_000]);
    assert_eq!(unsigned.send().await.unwrap().status(), 401);
}
