//! Startup errors and settings changes.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

on_both_stores!(
    renamed_route_requires_renamed_from_or_retired,
    new_route_on_source_with_history_requires_start_setting,
);

fn build_once_route_settings(app: &MockReceiver, name: &str, keys: &str) -> String {
    build_source_settings()
        + &build_http_destination("app", &app.url)
        + &build_route(name, "shop", "app")
        + "once = 'hook.object'\n"
        + keys
}

#[tokio::test]
async fn second_process_is_rejected_with_pid_of_the_first() {
    let gateway = Gateway::start(&build_source_settings()).await;
    let error = gateway.run_command(&["serve"]).await.expect_failure();
    assert!(error.contains("hookonce-data is in use"), "{error}");
    assert!(error.contains(&format!("process {}", gateway.get_pid())), "{error}");
    assert!(gateway.is_ready().await);
}

#[tokio::test]
async fn missing_settings_file_error_suggests_init() {
    let directory = tempfile::tempdir().unwrap();
    let mut serve = build_hookonce_command(directory.path());
    serve.arg("serve");
    assert!(CommandOutput::from_command(serve).await.expect_failure().contains("hookonce init"));
}

#[tokio::test]
async fn settings_error_includes_line_number() {
    for (settings, expected) in [
        ("[sources.a]\nprovider = 'line'\nsecert = 'x'", ["hookonce.toml:6", "secert"]),
        (
            "[sources.a]\nprovider = 'line'\nsecret = '${UNSET_NAME}'",
            ["hookonce.toml:6", "UNSET_NAME"],
        ),
        ("[sources.a]\nprovider = 'line'", ["hookonce.toml:4", "secret"]),
        ("[sources.a]\nprovider = 'line'\nsecret = 'x'\nid = 'event.'", ["hookonce.toml:7", "id"]),
    ] {
        let gateway = Gateway::new_stopped(settings);
        for command in ["check", "serve"] {
            let run = gateway.run_command(&[command]).await;
            assert_eq!(run.code, 1);
            assert!(expected.iter().all(|part| run.stderr.contains(part)), "{}", run.stderr);
        }
    }
}

#[tokio::test]
async fn missing_admin_token_is_generated_and_store_files_are_private() {
    let mut gateway = Gateway::new_stopped(&build_source_settings());
    gateway.edit_settings(|text| text.replace("admin_token", "# admin_token"));
    gateway.restart().await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 100)).await;

    assert!(gateway.run_command(&["events"]).await.expect_success().contains("o1-v1"));
    let response =
        gateway.build_admin_request(reqwest::Method::GET, "/api/events").send().await.unwrap();
    assert_eq!(response.status(), 401);
    for file in std::fs::read_dir(gateway.resolve_path("hookonce-data")).unwrap() {
        let file = file.unwrap();
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0, "{file:?}");
    }
}

async fn renamed_route_requires_renamed_from_or_retired(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let store = backend.create_store_setting();
    let mut gateway =
        Gateway::start(&(store.clone() + &build_once_route_settings(&app, "old", ""))).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 100)).await;
    gateway.wait_until_drained().await;
    gateway.kill_process();

    gateway.write_settings(&(store.clone() + &build_once_route_settings(&app, "new", "")));
    let error = gateway.run_command(&["serve"]).await.expect_failure();
    assert!(error.contains("renamed_from = \"old\"") && error.contains("routes.old"), "{error}");

    gateway.write_settings(
        &(store.clone() + &build_once_route_settings(&app, "new", "renamed_from = 'old'")),
    );
    gateway.restart().await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 2, 100)).await;
    gateway.wait_until_drained().await;
    assert_eq!(app.get_request_count(), 1);

    let empty_start_settings = build_once_route_settings(&app, "new", "start = 'empty'");
    gateway.write_settings(&format!("{store}retired = ['routes.old']\n{empty_start_settings}"));
    gateway.restart().await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 3, 100)).await;
    app.wait_for_requests(2).await;
}

async fn new_route_on_source_with_history_requires_start_setting(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let store = backend.create_store_setting();
    let mut gateway = Gateway::start(&(store.clone() + &build_source_settings())).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 100)).await;
    gateway.kill_process();

    gateway.write_settings(&(store.clone() + &build_once_route_settings(&app, "late", "")));
    assert!(gateway.run_command(&["serve"]).await.expect_failure().contains("hookonce import"));
    gateway.write_settings(&(store + &build_once_route_settings(&app, "late", "start = 'empty'")));
    gateway.restart().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sighup_reloads_without_dropping_requests_and_ignores_invalid_settings() {
    let old = MockReceiver::start_server().await;
    let new = MockReceiver::start_server().await;
    let gateway = Gateway::start(&build_forwarding_settings(&old.url, "")).await;
    let shop = gateway.create_sender("shop");

    gateway.write_settings("[sources");
    gateway.send_signal("HUP");
    wait_until("it is refused", async || {
        gateway.read_log().contains("the old settings stay in force")
    })
    .await;
    shop.send_expecting_ack(build_order_event("o0", 1, 100)).await;
    old.wait_for_requests(1).await;

    gateway.write_settings(&build_forwarding_settings(&new.url, ""));
    let mut sent_count = 1;
    while new.get_request_count() < 20 {
        shop.send_expecting_ack(build_order_event(&format!("o{sent_count}"), 1, 100)).await;
        sent_count += 1;
        if sent_count % 10 == 0 {
            gateway.send_signal("HUP");
        }
        assert!(sent_count < 10_000, "the new destination is not used");
    }
    gateway.wait_until_drained().await;
    assert_eq!(old.get_request_count() + new.get_request_count(), sent_count);
}
