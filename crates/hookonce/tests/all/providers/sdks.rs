//! The providers' own SDKs, on both sides of the gateway.

use std::collections::BTreeMap;
use std::process::Command;

use hookonce_core::source::{Preset, SampleEvent};
use hookonce_testkit::{ReceivedRequest, get_repository_path};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{PUBLIC_URL, SECRET, build_preset_proxy_settings};
use crate::support::*;

const PYTHON_SDK_PRESETS: [&str; 6] =
    ["standard_webhooks", "stripe", "slack", "twilio", "adyen", "adyen_header"];
const NODE_SDK_PRESETS: [&str; 2] = ["github", "shopify"];

#[derive(Serialize, Deserialize)]
struct SdkRequest {
    provider: String,
    secret: String,
    url: String,
    headers: BTreeMap<String, String>,
    body: String,
}

impl SdkRequest {
    fn from_received(
        sent: &ReceivedRequest,
        provider: &str,
        secret: &str,
        url: &str,
    ) -> SdkRequest {
        let header = |name: &str| (name.into(), sent.get_header(name).into());
        SdkRequest {
            provider: provider.into(),
            secret: secret.into(),
            url: url.into(),
            headers: sent.headers.keys().map(|name| header(name.as_str())).collect(),
            body: String::from_utf8(sent.body.to_vec()).unwrap(),
        }
    }
}

/// `action` is `sign` or `verify`. All `requests` must be for SDKs of the same language.
async fn run_sdk_oracle<T: DeserializeOwned>(action: &str, requests: &[SdkRequest]) -> Vec<T> {
    let (program, script) = match PYTHON_SDK_PRESETS.contains(&&*requests[0].provider) {
        true => (get_repository_path("target/venv/bin/python"), "tests/sdk/oracle.py"),
        false => ("node".into(), "tests/sdk/oracle.js"),
    };
    let mut command = Command::new(program);
    command
        .arg(get_repository_path(script))
        .args([action, &serde_json::to_string(requests).unwrap()]);
    serde_json::from_str(&CommandOutput::from_command(command).await.expect_success()).unwrap()
}

#[tokio::test]
async fn official_sdks_verify_forwarded_requests() {
    for presets in [&PYTHON_SDK_PRESETS[..], &NODE_SDK_PRESETS] {
        let app = MockReceiver::start_server().await;
        let gateway = Gateway::start(&build_preset_proxy_settings(&app, presets, "")).await;
        for name in presets {
            gateway.run_command(&["send", name]).await.expect_success();
        }
        let forwarded = app.wait_for_requests(presets.len()).await;
        let requests = forwarded.iter().flat_map(|sent| {
            let url = format!("{}{}", app.url, sent.path);
            [SECRET, &"ff".repeat(16)]
                .map(|secret| SdkRequest::from_received(sent, &sent.path[1..], secret, &url))
        });
        let requests: Vec<_> = requests.collect();
        assert_eq!(
            run_sdk_oracle::<bool>("verify", &requests).await,
            [true, false].repeat(presets.len())
        );
    }
}

#[tokio::test]
async fn standard_webhooks_library_verifies_hookonce_signature() {
    let app = MockReceiver::start_server().await;
    let gateway = Gateway::start(&build_forwarding_settings(&app.url, "")).await;
    gateway.run_command(&["send", "line"]).await.expect_success();
    let sent = &app.wait_for_requests(1).await[0];
    let requests = [APP_SECRET, SHOP_SECRET]
        .map(|secret| SdkRequest::from_received(sent, "standard_webhooks", secret, ""));
    assert_eq!(run_sdk_oracle::<bool>("verify", &requests).await, [true, false]);
}

#[tokio::test]
async fn signed_url_overrides_the_url_in_the_signature() {
    let app = MockReceiver::start_server().await;
    let settings =
        build_preset_proxy_settings(&app, &["twilio"], &format!("signed_url = '{PUBLIC_URL}'"));
    let gateway = Gateway::start(&settings).await;
    gateway.run_command(&["send"]).await.expect_success();
    let sent = &app.wait_for_requests(1).await[0];
    let urls = [PUBLIC_URL, &format!("{}/twilio", app.url)];
    let requests = urls.map(|url| SdkRequest::from_received(sent, "twilio", SECRET, url));
    assert_eq!(run_sdk_oracle::<bool>("verify", &requests).await, [true, false]);
}

#[tokio::test]
async fn twilio_json_is_forwarded_with_its_hash_in_the_url() {
    let app = MockReceiver::start_server().await;
    let settings =
        build_preset_proxy_settings(&app, &["twilio"], "") + "\nbody = '{\"sid\": hook.object}'\n";
    let gateway = Gateway::start(&settings).await;
    gateway.run_command(&["send"]).await.expect_success();
    let sent = &app.wait_for_requests(1).await[0];
    let request =
        || SdkRequest::from_received(sent, "twilio", SECRET, &format!("{}{}", app.url, sent.path));
    let requests = [request(), SdkRequest { body: "{}".into(), ..request() }];
    assert_eq!(run_sdk_oracle::<bool>("verify", &requests).await, [true, false]);
    assert_eq!(sent.get_header("content-type"), "application/json");
}

#[tokio::test]
async fn twilio_json_is_sent_and_drilled_with_its_hash_in_the_url() {
    let app = MockReceiver::start_server().await;
    let gateway = Gateway::start(&build_preset_proxy_settings(&app, &["twilio"], "")).await;
    std::fs::write(gateway.resolve_path("event.json"), r#"{"MessageSid": "SM$ID"}"#).unwrap();
    let output = gateway
        .run_command(&["send", "--event", "event.json", "--copies", "2"])
        .await
        .expect_success();
    assert!(output.contains("accepted, repeats: 1"), "{output}");

    let handler = MockReceiver::start_server().await;
    gateway
        .run_command(&["send", "--event", "event.json", "--url", &handler.url])
        .await
        .expect_success();
    let sent = &handler.wait_for_requests(1).await[0];
    let url = format!("{PUBLIC_URL}{}", sent.path.trim_start_matches('/'));
    assert_eq!(
        run_sdk_oracle::<bool>(
            "verify",
            &[SdkRequest::from_received(sent, "twilio", SECRET, &url)]
        )
        .await,
        [true]
    );

    let count_command =
        format!("{} deliveries --json | grep -c dlv_", env!("CARGO_BIN_EXE_hookonce"));
    let url = gateway.build_public_url("/in/twilio");
    let drill = ["drill", &url, "--source", "twilio", "--event", "event.json", "--wait", "60s"];
    gateway
        .run_command(&[&drill[..], &["--count-command", &count_command]].concat())
        .await
        .expect_success();
}

#[tokio::test]
async fn requests_signed_by_official_sdks_are_accepted() {
    let app = MockReceiver::start_server().await;
    let gateway = Gateway::start(&build_preset_proxy_settings(
        &app,
        &[&PYTHON_SDK_PRESETS[..], &NODE_SDK_PRESETS].concat(),
        "",
    ))
    .await;
    let sample = |name: &&str| {
        let event = SampleEvent { id: 1, object: 2, time: Timestamp::now() };
        let (headers, body) =
            Preset::from_name(name).unwrap().sample.build_request(&[event], false);
        SdkRequest {
            provider: name.to_string(),
            secret: SECRET.into(),
            url: PUBLIC_URL.into(),
            headers: headers.iter().map(|(name, value)| (name.into(), value.into())).collect(),
            body: String::from_utf8(body.to_vec()).unwrap(),
        }
    };
    for presets in [&PYTHON_SDK_PRESETS[..], &["github"]] {
        let samples: Vec<_> = presets.iter().map(sample).collect();
        for signed in run_sdk_oracle::<SdkRequest>("sign", &samples).await {
            let post =
                gateway.client.post(gateway.build_public_url(&format!("/in/{}", signed.provider)));
            let post = signed.headers.iter().fold(post, |post, (header_name, header_value)| {
                post.header(header_name, header_value)
            });
            let response = post.body(signed.body).send().await.unwrap();
            assert_eq!(response.status(), 200, "{}", signed.provider);
        }
    }
    gateway.wait_until_drained().await;
    assert_eq!(app.get_request_count(), PYTHON_SDK_PRESETS.len() + 1);
}
