//! `drill` against a correct receiver, against each common handler bug, and against Hookonce.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use aws_lc_rs::hmac;
use futures_util::future::join_all;
use hookonce_core::source::Encoding;
use hookonce_sandbox::drill::REQUESTS_MAX;
use hookonce_testkit::ReceivedRequest;
use reqwest::StatusCode;
use serde_json::Value;

use super::{PUBLIC_URL, SECRET, build_preset_proxy_settings, list_shared_secret_presets};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum HandlerBug {
    None,
    NoSignatureCheck,
    CheckThenInsert,
    KeyFromBodyHash,
    ErrorOnDuplicate,
    FirstOfBatchOnly,
    IgnoresVersions,
}

#[derive(Default)]
struct HandlerState {
    keys: HashSet<String>,
    versions: HashMap<String, i64>,
    effect_count: usize,
}

/// Starts a handler for LINE and Standard Webhooks, which also serves its effect count at `/count`.
async fn start_handler(bug: HandlerBug) -> MockReceiver {
    let state = Arc::new(Mutex::new(HandlerState::default()));
    MockReceiver::with_handler(move |request, _| {
        let state = state.clone();
        async move {
            if request.path == "/count" {
                return (StatusCode::OK, format!("{}\n", state.lock().unwrap().effect_count));
            }
            (handle_webhook(bug, &request, &state).await, String::new())
        }
    })
    .await
}

async fn handle_webhook(
    bug: HandlerBug,
    request: &ReceivedRequest,
    state: &Mutex<HandlerState>,
) -> StatusCode {
    if bug != HandlerBug::NoSignatureCheck && !is_signed(request) {
        return StatusCode::UNAUTHORIZED;
    }
    let body = request.parse_json();
    let events = body["events"].as_array().cloned().unwrap_or(vec![body]);
    for (index, event) in events.iter().enumerate() {
        let key = match bug {
            HandlerBug::FirstOfBatchOnly if index > 0 => break,
            HandlerBug::KeyFromBodyHash => format!("{index}{:?}", request.body),
            _ => {
                event["webhookEventId"].as_str().unwrap_or(request.get_header("webhook-id")).into()
            }
        };
        let was_unseen = !state.lock().unwrap().keys.contains(&key);
        tokio::time::sleep(from_millis(30)).await;
        let mut state = state.lock().unwrap();
        let is_new = state.keys.insert(key) || (bug == HandlerBug::CheckThenInsert && was_unseen);
        if !is_new && bug == HandlerBug::ErrorOnDuplicate {
            return StatusCode::INTERNAL_SERVER_ERROR;
        }
        let version = event["data"]["version"].as_i64().unwrap_or_default();
        let newest = state.versions.entry(event["data"]["id"].to_string()).or_default();
        *newest = version.max(*newest);
        let is_fresh = version == *newest || bug == HandlerBug::IgnoresVersions;
        state.effect_count += usize::from(is_new && is_fresh);
    }
    StatusCode::OK
}

fn is_signed(request: &ReceivedRequest) -> bool {
    let mac = |key: &[u8], prefix: &str| {
        let key = hmac::Key::new(hmac::HMAC_SHA256, key);
        Encoding::Base64
            .encode_bytes(hmac::sign(&key, &[prefix.as_bytes(), &request.body].concat()).as_ref())
    };
    let prefix = format!(
        "{}.{}.",
        request.get_header("webhook-id"),
        request.get_header("webhook-timestamp")
    );
    let standard = format!("v1,{}", mac(&Encoding::Base64.decode_text(SECRET).unwrap(), &prefix));
    request.get_header("x-line-signature") == mac(SECRET.as_bytes(), "")
        || request.get_header("webhook-signature") == standard
}

async fn run_drill(
    url: &str,
    provider: &str,
    count_url: &str,
    extra_arguments: &[&str],
) -> CommandOutput {
    let mut command = build_hookonce_command(&std::env::temp_dir());
    command.args(["drill", url, "--provider", provider, "--secret", SECRET]);
    command.args(["--count-url", count_url]).args(extra_arguments);
    CommandOutput::from_command(command).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn correct_receiver_passes_and_each_bug_is_diagnosed() {
    let cases = [
        ("line", HandlerBug::None, None),
        ("line", HandlerBug::NoSignatureCheck, Some("the signature is not checked")),
        ("line", HandlerBug::CheckThenInsert, Some("looks the id up and stores it afterwards")),
        ("line", HandlerBug::KeyFromBodyHash, Some("the key comes from the request's bytes")),
        ("line", HandlerBug::ErrorOnDuplicate, Some("a repeat is treated as an error")),
        ("line", HandlerBug::FirstOfBatchOnly, Some("only part of a batch")),
        ("standard_webhooks", HandlerBug::None, None),
        (
            "standard_webhooks",
            HandlerBug::KeyFromBodyHash,
            Some("the key comes from the request's bytes"),
        ),
        ("standard_webhooks", HandlerBug::IgnoresVersions, Some("in the order of arrival")),
    ];
    join_all(cases.map(async |(provider, bug, cause)| {
        let handler = start_handler(bug).await;
        let extra_arguments =
            if provider == "line" { &["--json"][..] } else { &["--json", "--versioned"] };
        let run =
            run_drill(&handler.url, provider, &format!("{}/count", handler.url), extra_arguments)
                .await;
        assert_eq!(run.code, i32::from(cause.is_some()), "{provider} {bug:?}: {run:?}");
        let report: Value = serde_json::from_str(&run.stdout).unwrap();
        let trials = report["trials"].as_array().unwrap().iter();
        let mut findings = trials.flat_map(|trial| trial["findings"].as_array().unwrap());
        let first = findings.next().map(|finding| finding["cause"].as_str().unwrap());
        assert!(first.unwrap_or("").contains(cause.unwrap_or("")), "{bug:?}: {report}");
        let posts = handler.list_requests().into_iter().filter(|request| request.path != "/count");
        assert!(posts.count() <= REQUESTS_MAX);
    }))
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn non_idempotent_handler_passes_behind_hookonce_for_every_preset() {
    let effects = Arc::new(Mutex::new(HashMap::<String, usize>::new()));
    let app = MockReceiver::with_handler(move |request, _| {
        let path = request.path.trim_end_matches("/count");
        let is_count = request.body.is_empty();
        let mut effects = effects.lock().unwrap();
        let count = effects.entry(path.into()).or_default();
        *count += usize::from(!is_count);
        std::future::ready(count.to_string())
    })
    .await;
    let presets = list_shared_secret_presets();
    let gateway = Gateway::start(&build_preset_proxy_settings(&app, &presets, "")).await;
    join_all(presets.iter().map(async |name| {
        let url = gateway.build_public_url(&format!("/in/{name}"));
        let count = format!("{}/{name}/count", app.url);
        let extra_arguments = ["--public-url", PUBLIC_URL, "--app-key", "1042", "--wait", "60s"];
        let run = run_drill(&url, name, &count, &extra_arguments).await;
        assert!(run.code == 0 && run.stdout.contains("ok    a forged request"), "{name}: {run:?}");
    }))
    .await;
}

#[tokio::test]
async fn custom_event_is_modified_on_redelivery() {
    let directory = tempfile::tempdir().unwrap();
    let flags = [("with", r#", "deliveryContext": {"isRedelivery": false}"#), ("without", "")];
    join_all(flags.map(async |(name, flag)| {
        let shop = start_handler(HandlerBug::KeyFromBodyHash).await;
        let file = directory.path().join(name);
        std::fs::write(&file, format!("\u{feff}{{\"webhookEventId\": \"$ID\"{flag}}}\r\n"))
            .unwrap();
        let count_url = format!("{}/count", shop.url);
        let extra_arguments = ["--event", file.to_str().unwrap()];
        let run = run_drill(&shop.url, "line", &count_url, &extra_arguments).await;
        assert!(run.stdout.contains("FAIL  a redelivery\n"), "{run:?}");
    }))
    .await;
}

#[tokio::test]
async fn inconclusive_drill_neither_passes_nor_fails() {
    let shop = start_handler(HandlerBug::None).await;
    let directory = tempfile::tempdir().unwrap();
    let count_url = format!("{}/count", shop.url);
    let fixed_id_file = directory.path().join("event.json");
    std::fs::write(&fixed_id_file, r#"{"type":"follow","webhookEventId":"always"}"#).unwrap();
    // Linux routes `0.0.0.0` to loopback, but `drill` does not treat it as local.
    let non_local_url = shop.url.replace("127.0.0.1", "0.0.0.0");
    for (run, cause) in [
        (run_drill(&non_local_url, "line", &count_url, &[]).await, "add --yes"),
        (
            run_drill(&shop.url, "line", &count_url, &["--event", fixed_id_file.to_str().unwrap()])
                .await,
            "$ID",
        ),
    ] {
        assert!(run.code == 2 && run.stderr.contains(cause), "{run:?}");
    }
    assert_eq!(shop.get_request_count(), 0);
    let rejected = run_drill(&shop.url, "stripe", &count_url, &[]).await;
    assert!(rejected.code == 2 && rejected.stderr.contains("answered 401"), "{rejected:?}");

    let mut command = build_hookonce_command(directory.path());
    command.args(["drill", &shop.url, "--provider", "line", "--secret", SECRET, "--wait", "2s"]);
    command.args(["--count-command", "echo 7"]);
    assert!(
        CommandOutput::from_command(command)
            .await
            .expect_failure()
            .contains("the count did not rise")
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn drill_passes_where_duplicates_are_quarantined() {
    let effect_count = Arc::new(Mutex::new(0));
    let app = MockReceiver::with_handler(move |request, _| {
        let mut effect_count = effect_count.lock().unwrap();
        *effect_count += usize::from(request.path != "/count");
        std::future::ready(effect_count.to_string())
    })
    .await;
    let gateway = Gateway::start(&build_preset_proxy_settings(&app, &["paystack"], "")).await;
    let event_file = gateway.resolve_path("refund.json");
    let refund =
        r#"{"event":"refund.pending","data":{"transaction_reference":"$ID","amount":500}}"#;
    std::fs::write(&event_file, refund).unwrap();
    let options = ["--event", event_file.to_str().unwrap(), "--wait", "60s"];
    let count_url = format!("{}/count", app.url);
    let run =
        run_drill(&gateway.build_public_url("/in/paystack"), "paystack", &count_url, &options)
            .await;
    assert_eq!(run.code, 0, "{run:?}");
    assert!(gateway.run_command(&["status"]).await.expect_success().contains("in quarantine"));
}
