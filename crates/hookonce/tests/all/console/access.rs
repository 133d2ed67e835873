//! Tokens, sessions and protection against cross-site requests.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hookonce_admin::build_login_link;
use hookonce_core::settings::Secret;
use hookonce_testkit::servers::Port;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::operations::run_command_line;
use crate::support::*;

const TOKENS: &str = "read_token = 'read-only-test-token'\napp_token = 'application-token'\n";

async fn start_gateway_with_tokens() -> Gateway {
    static CLOSED_PORT: LazyLock<Port> = LazyLock::new(Port::reserve_unused);
    let url = format!("http://user:url-password@{}", CLOSED_PORT.get_address());
    let settings = build_forwarding_settings(&url, "retry = []");
    Gateway::start(&format!("{TOKENS}admin_hosts = ['ops.example.com']\n{settings}")).await
}

async fn fetch_status_code(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

/// Returns the session's cookie and proof, or `None` if `token` (a token or login ticket) is rejected.
async fn log_in(gateway: &Gateway, token: &str) -> Option<(String, String)> {
    let request = gateway.client.post(gateway.build_admin_url("/api/session"));
    let response = request.json(&json!({"token": token})).send().await.unwrap();
    let cookie = response.headers().get("set-cookie")?.to_str().unwrap().to_owned();
    assert!(
        cookie.contains("HttpOnly")
            && cookie.contains("SameSite=Strict")
            && !cookie.contains(token)
    );
    let proof = response.json::<Value>().await.unwrap()["proof"].as_str().unwrap().into();
    Some((cookie.split(';').next().unwrap().into(), proof))
}

#[tokio::test]
async fn every_operation_requires_a_token_and_read_token_is_read_only() {
    let gateway = start_gateway_with_tokens().await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 1, 5)).await;
    gateway.wait_until_drained().await;
    let document = gateway.get_json("/api/openapi.json").await;
    let mut response_bodies = String::new();
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.len() > 25);
    for reference in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer}");
    }
    let delivery = gateway.list_items("/api/deliveries").await[0]["seq"].to_string();
    let event = gateway.list_items("/api/events").await[0]["seq"].to_string();
    for (path, methods) in paths {
        for method in methods.as_object().unwrap().keys() {
            let url = gateway
                .build_admin_url(&path.replace("{delivery}", &delivery).replace("{event}", &event));
            let request = || gateway.client.request(method.to_uppercase().parse().unwrap(), &url);
            let is_app_endpoint =
                path.starts_with("/api/pull") || path.starts_with("/api/contacts");
            let is_read_only = method == "get" && !is_app_endpoint
                || ["/api/routes/test", "/api/routes/{route}/remembered"].contains(&&**path);
            assert_eq!(fetch_status_code(request()).await, 401, "{path}");
            assert_eq!(
                fetch_status_code(request().bearer_auth("read-only-test-toke")).await,
                401,
                "{path}"
            );
            assert_eq!(
                fetch_status_code(request().bearer_auth("application-token")).await != 403,
                is_app_endpoint,
                "{path}"
            );
            let read_token_response =
                request().bearer_auth("read-only-test-token").send().await.unwrap();
            assert_eq!(read_token_response.status() != 403, is_read_only, "{path}");
            response_bodies += &read_token_response.text().await.unwrap();
        }
    }
    assert!(response_bodies.contains("o1-v1") && gateway.list_items("/api/audit").await.is_empty());
    for secret in [&SHOP_SECRET[6..], &APP_SECRET[6..], LINE_SECRET, "url-password", "-token"] {
        assert!(
            !response_bodies.contains(secret) && !gateway.read_log().contains(secret),
            "{secret}"
        );
    }
}

#[tokio::test]
async fn session_requires_both_cookie_and_proof() {
    let gateway = start_gateway_with_tokens().await;
    let (cookie, proof) = log_in(&gateway, "admin-token-of-the-tests").await.unwrap();
    let (read_cookie, read_proof) = log_in(&gateway, " read-only-test-token\n").await.unwrap();
    let pause = |cookie: &str, proof: &str| {
        let request = gateway.client.post(gateway.build_admin_url("/api/destinations/app/pause"));
        fetch_status_code(
            request.header("cookie", format!("other=1; {cookie}")).header("hookonce-proof", proof),
        )
    };
    assert_eq!(pause(&cookie, "").await, 401);
    assert_eq!(pause("", &proof).await, 401);
    assert_eq!(pause(&cookie, &read_proof).await, 401);
    assert_eq!(pause(&read_cookie, &read_proof).await, 403);
    assert_eq!(pause(&cookie, &proof).await, 200);
    assert_eq!(gateway.list_items("/api/audit").await[0]["actor"], "console");

    let form = gateway.client.post(gateway.build_admin_url("/api/session"));
    assert_eq!(
        fetch_status_code(
            form.header("content-type", "text/plain").body(r#"{"token":"read-only-test-token"}"#)
        )
        .await,
        415
    );
    for invalid_token in ["", "application-token", cookie.split_once('=').unwrap().1] {
        assert_eq!(log_in(&gateway, invalid_token).await, None);
    }

    let file = std::fs::read_to_string(gateway.resolve_path("hookonce.toml")).unwrap();
    std::fs::write(
        gateway.resolve_path("hookonce.toml"),
        file.replace("read-only-test-token", "another-read-only-token"),
    )
    .unwrap();
    gateway.send_signal("HUP");
    wait_until("a new token ends the old one's sessions", async || {
        pause(&read_cookie, &read_proof).await == 401
    })
    .await;
}

#[tokio::test]
async fn login_link_is_valid_until_it_expires() {
    let gateway = start_gateway_with_tokens().await;
    let link = run_command_line(&gateway, "console").await.expect_success();
    let ticket = link.trim().strip_prefix(&gateway.build_admin_url("/#/login/")).unwrap();
    assert!(log_in(&gateway, ticket).await.is_some());
    assert_eq!(
        fetch_status_code(
            gateway.client.get(gateway.build_admin_url("/api/events")).bearer_auth(ticket)
        )
        .await,
        401
    );
    let expired = build_login_link("", &Secret::new("admin-token-of-the-tests"), Duration::ZERO);
    assert_eq!(log_in(&gateway, expired.rsplit('/').next().unwrap()).await, None);
}

#[tokio::test]
async fn unknown_host_header_is_rejected() {
    let gateway = start_gateway_with_tokens().await;
    for (host, path, expected) in [
        ("localhost:8081", "/", 200),
        ("[::1]:8081", "/api/events", 200),
        ("hookonce:8081", "/metrics", 200),
        ("OPS.example.com", "/", 200),
        ("other.example.com", "/readyz", 200),
        ("other.example.com", "/", 403),
        ("other.example.com", "/metrics", 403),
        ("127.0.0.1.example.com", "/api/events", 403),
        ("localhost.example.com:8081", "/api/events", 403),
    ] {
        assert_eq!(
            fetch_status_code(gateway.build_admin_request(Method::GET, path).header("host", host))
                .await,
            expected,
            "{host}{path}"
        );
    }
    let page = gateway.client.get(gateway.build_admin_url("/")).send().await.unwrap();
    let policy = page.headers()["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
    assert_eq!(fetch_status_code(gateway.client.get(gateway.build_public_url("/"))).await, 404);
}

#[tokio::test]
async fn token_shorter_than_16_characters_fails_the_check() {
    for key in ["admin_token", "app_token", "read_token"] {
        let gateway = Gateway::new_stopped("");
        gateway.edit_settings(|_| {
            format!("{key} = '{}'\n{}", "a".repeat(15), build_source_settings())
        });
        let error = run_command_line(&gateway, "check").await.expect_failure();
        assert!(error.contains(key) && error.contains("at least 16 characters"), "{error}");
        gateway.edit_settings(|_| {
            format!("{key} = '{}'\n{}", "a".repeat(16), build_source_settings())
        });
        run_command_line(&gateway, "check").await.expect_success();
    }
}

#[tokio::test]
async fn wrong_tokens_are_throttled_counted_and_reported() {
    let gateway = start_gateway_with_tokens().await;
    let build_request = || gateway.client.get(gateway.build_admin_url("/api/events"));
    for _ in 0..20 {
        assert_eq!(fetch_status_code(build_request()).await, 401);
        assert_eq!(log_in(&gateway, "").await, None);
    }
    assert_eq!(gateway.get_metric("bad_tokens_total", "").await, 0);
    run_command_line(&gateway, "status --check").await.expect_success();

    let wrong_requests = (0..20).flat_map(|_| {
        let login = gateway.client.post(gateway.build_admin_url("/api/session"));
        [
            build_request().bearer_auth("wrong-bearer"),
            build_request().header("cookie", "hookonce-1=1.00").header("hookonce-proof", "00"),
            login.json(&json!({"token": "wrong-login"})),
        ]
    });
    assert_eq!(join_all(wrong_requests.map(fetch_status_code)).await, [401; 60]);
    for credential in ["bearer", "session", "login"] {
        assert_eq!(gateway.get_metric("bad_tokens_total", credential).await, 20, "{credential}");
    }

    let started = Instant::now();
    let throttled = fetch_status_code(build_request().bearer_auth("wrong-bearer"));
    let unthrottled = async {
        assert_eq!(fetch_status_code(build_request()).await, 401);
        assert_eq!(
            fetch_status_code(build_request().bearer_auth("read-only-test-token")).await,
            200
        );
        assert!(log_in(&gateway, "read-only-test-token").await.is_some());
        started.elapsed()
    };
    let (throttled_status, unthrottled_time) = tokio::join!(throttled, unthrottled);
    assert_eq!(throttled_status, 401);
    assert!(
        started.elapsed() >= from_millis(1000) && unthrottled_time < from_millis(1000),
        "{unthrottled_time:?}"
    );

    assert_eq!(gateway.list_items("/api/attention").await[0]["type"], "bad_tokens");
    let log = gateway.read_log();
    assert_eq!(log.matches("rejected a wrong token").count(), 1, "{log}");
    assert!(!log.contains("wrong-bearer") && !log.contains("wrong-login"));
}
