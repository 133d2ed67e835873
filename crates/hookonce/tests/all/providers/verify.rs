//! `verify`, and how it explains a failure.

use aws_lc_rs::hmac;
use hookonce_core::source::Encoding;
use hookonce_testkit::get_repository_path;
use serde_json::Value;

use super::SECRET;
use crate::support::*;

const BODY: &str = r#"{"text":"ขอบคุณ, {\"a\": 1}","to":["a/b",{}],"n":2.50}"#;

async fn run_verify_command(
    provider: &str,
    secret: &str,
    body: &str,
    extra_arguments: &[&str],
) -> CommandOutput {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("body"), body).unwrap();
    let mut command = build_hookonce_command(directory.path());
    command
        .args(["verify", "--provider", provider, "--secret", secret, "--body", "body"])
        .args(extra_arguments);
    CommandOutput::from_command(command).await
}

fn compute_hmac(key: &[u8], message: &str, encoding: Encoding) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, key);
    encoding.encode_bytes(hmac::sign(&key, message.as_bytes()).as_ref())
}

#[track_caller]
fn assert_failure_cause(run: CommandOutput, cause: &str) {
    assert!(run.code == 1 && run.stderr.contains(cause), "{cause}: {run:?}");
}

#[tokio::test]
async fn body_modification_is_diagnosed() {
    let pretty = "{\n  \"text\": \"ขอบคุณ, {\\\"a\\\": 1}\",\n  \"to\": [\n    \"a/b\",\n    {}\n  ],\n  \"n\": 2.50\n}";
    for (signed, received, cause) in [
        (BODY, &*format!("{BODY}\n"), "added at its end"),
        (BODY, &format!("\u{feff}{BODY}"), "byte order mark"),
        (pretty, &pretty.replace('\n', "\r\n"), "became CR LF"),
        (BODY, pretty, "written again"),
        (pretty, BODY, "written again"),
        (r#"{"a":"\ud83d\ude4f\/"}"#, r#"{"a": "🙏/"}"#, "written again"),
        (r#"{"a":"🙏/\n"}"#, r#"{"a": "\ud83d\ude4f\/\n"}"#, "written again"),
        (BODY, "{}", "matches no active secret"),
    ] {
        let header = format!(
            "X-Line-Signature: {}",
            compute_hmac(SECRET.as_bytes(), signed, Encoding::Base64)
        );
        assert_eq!(
            run_verify_command("line", SECRET, signed, &["--header", &header])
                .await
                .expect_success(),
            "valid\n"
        );
        assert_failure_cause(
            run_verify_command("line", SECRET, received, &["--header", &header]).await,
            cause,
        );
    }
}

#[tokio::test]
async fn wrong_secret_encoding_or_provider_is_diagnosed() {
    let line =
        |key: &[u8]| format!("x-line-signature: {}", compute_hmac(key, BODY, Encoding::Base64));
    let as_hex = line(&hex::decode(SECRET).unwrap());
    let as_text = line(SECRET.as_bytes());
    assert_failure_cause(
        run_verify_command("line", SECRET, BODY, &["-H", &as_hex]).await,
        "read all of it as hex",
    );
    assert_failure_cause(
        run_verify_command("line", &format!("{SECRET} "), BODY, &["-H", &as_text]).await,
        "spaces",
    );
    assert_failure_cause(
        run_verify_command("shopify", SECRET, BODY, &["-H", &as_text]).await,
        "signed as `line`",
    );
    assert_failure_cause(
        run_verify_command("line", SECRET, BODY, &[]).await,
        "`x-line-signature` header is missing",
    );
    let wrong = run_verify_command("line", "not-the-secret", BODY, &["-H", &as_text]).await;
    assert!(!wrong.stderr.contains("not-the-secret"));
    assert_failure_cause(wrong, "the channel secret");
}

#[tokio::test]
async fn clock_skew_is_distinguished_from_a_wrong_secret() {
    let signature = compute_hmac(SECRET.as_bytes(), &format!("1000.{BODY}"), Encoding::Hex);
    let header = format!("Stripe-Signature: t=1000,v1={signature}");
    let verify_at_time = async |now| {
        run_verify_command("stripe", SECRET, BODY, &["-H", &header, "--now", now]).await
    };
    verify_at_time("1300").await.expect_success();
    assert_failure_cause(verify_at_time("1301").await, "301 s behind");
    assert_failure_cause(verify_at_time("699").await, "301 s ahead");
}

#[tokio::test]
async fn signed_url_mismatch_is_diagnosed() {
    let url = "https://shop.example/hook";
    let signature = compute_hmac(SECRET.as_bytes(), &format!("{url}{BODY}"), Encoding::Base64);
    let header = format!("x-square-hmacsha256-signature: {signature}");
    let verify_with_url = async |url| {
        run_verify_command("square", SECRET, BODY, &["-H", &header, "--url", url]).await
    };
    verify_with_url(url).await.expect_success();
    assert_failure_cause(
        verify_with_url("http://shop.example:8080/hook/").await,
        &format!("signed for the URL {url};"),
    );
    assert_failure_cause(
        run_verify_command("square", SECRET, BODY, &["-H", &header]).await,
        "--url",
    );
}

#[tokio::test]
#[ignore = "needs ../shared/data"]
async fn shared_data_vectors_give_their_exit_codes() {
    let vectors = std::fs::read(get_repository_path("../shared/data/vectors.json")).unwrap();
    let vectors: Vec<Value> = serde_json::from_slice(&vectors).unwrap();
    assert!(vectors.len() > 20);
    for vector in vectors {
        let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
        let headers = vector["headers"].as_object().into_iter().flatten();
        let mut extra_arguments: Vec<_> =
            headers.map(|(k, v)| format!("--header={k}: {}", text(v))).collect();
        for key in ["url", "now", "endpoint_id"].into_iter().filter(|key| !vector[key].is_null()) {
            extra_arguments.push(format!("--{}={}", key.replace('_', "-"), text(&vector[key])));
        }
        let [provider, secret, body] =
            ["provider", "secret_or_key", "body"].map(|k| text(&vector[k]));
        let extra_arguments: Vec<_> = extra_arguments.iter().map(String::as_str).collect();
        let run = run_verify_command(&provider, &secret, &body, &extra_arguments).await;
        assert_eq!(run.code, i32::from(vector["valid"] == false), "{vector}: {run:?}");
    }
}
