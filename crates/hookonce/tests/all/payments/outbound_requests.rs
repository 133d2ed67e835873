//! The HTTP requests that `/out` sends, and those that it must not send.

use std::collections::HashSet;

use axum::http::StatusCode;
use reqwest::Method;
use serde_json::json;

use super::payment_fixture::*;
use crate::support::*;

/// Starts a mock payment API that returns `responses` to POSTs in order, then repeats the last one.
async fn start_scripted_api(responses: &'static [(u16, &'static str)]) -> (MockReceiver, Gateway) {
    let post_count = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let api = MockReceiver::with_handler(move |request, _| {
        let is_post = !request.get_header("idempotency-key").is_empty();
        let index = post_count.fetch_add(is_post.into(), std::sync::atomic::Ordering::SeqCst);
        let (status, body) = responses[index.min(responses.len() - 1)];
        async move { (StatusCode::from_u16(status).unwrap(), body) }
    })
    .await;
    let gateway = Gateway::start(&build_merchant_settings(&format!("{}/base/", api.url), "")).await;
    (api, gateway)
}

fn list_pay_requests(api: &MockReceiver) -> Vec<hookonce_testkit::ReceivedRequest> {
    api.list_requests()
        .into_iter()
        .filter(|request| request.path.starts_with("/base/v1/pay/"))
        .collect()
}

#[tokio::test]
async fn retry_reuses_body_and_key_with_a_new_nonce_and_signature() {
    let (api, gateway) = start_scripted_api(&[
        (422, r#"{"error":{"code":"never_heard_of","retryable":true,"request_id":"req_77"}}"#),
        (502, "<h1>Bad gateway</h1>"),
        (201, r#"{"deposit_id":"dep_1","status":"matched","version":1,"new_field":10.10}"#),
    ])
    .await;
    let first_body = r#"{"merchant_reference": 1042, "client": {"ip": "192.0.2.1"}}"#;
    let response = build_out_request(&gateway, Method::POST, "deposits")
        .body(first_body)
        .send()
        .await
        .unwrap();
    assert!(response.text().await.unwrap().ends_with(r#""new_field":10.10}"#));
    post_out_call(&gateway, "deposits", &json!({"merchant_reference": 1042})).await;

    let requests = list_pay_requests(&api);
    let count_distinct = |name| {
        requests.iter().map(|request| request.get_header(name)).collect::<HashSet<_>>().len()
    };
    assert_eq!(["idempotency-key", "pg-nonce", "pg-signature"].map(count_distinct), [1, 4, 4]);
    for request in &requests {
        assert_eq!(
            (&*request.path, &request.body[..]),
            ("/base/v1/pay/deposits", first_body.as_bytes())
        );
        assert_eq!(request.get_header("authorization"), "Bearer sk_test_sandbox");
        assert_eq!(request.get_header("pg-version"), "2026-01-01");
    }
    assert!(gateway.read_log().contains("req_77"));
    assert_eq!(gateway.list_items("/api/calls?state=done").await[0]["order"], "dep_1");
}

#[tokio::test]
async fn non_retryable_error_or_long_retry_after_is_not_retried() {
    let (api, gateway) = start_scripted_api(&[
        (503, r#"{"error":{"code":"closed_for_good","retryable":false}}"#),
        (429, r#"{"error":{"code":"rate_limited","retryable":true,"retry_after_seconds":600}}"#),
    ])
    .await;
    assert_eq!(
        post_out_call(&gateway, "deposits", &build_order_body("r1", 100))
            .await
            .get_response_summary(),
        (503, "unknown", "closed_for_good")
    );
    let limited = post_out_call(&gateway, "deposits", &build_order_body("r2", 100)).await;
    assert_eq!((limited.status, limited.get_header("retry-after")), (504, "600"));
    assert_eq!(list_pay_requests(&api).len(), 2);
}

#[tokio::test]
async fn retry_respects_retry_after() {
    let (api, gateway) = start_scripted_api(&[
        (429, r#"{"error":{"code":"rate_limited","retryable":true,"retry_after_seconds":2}}"#),
        (201, "{}"),
    ])
    .await;
    assert_eq!(post_out_call(&gateway, "deposits", &build_order_body("r1", 100)).await.status, 201);
    let get_timestamp = |request: &hookonce_testkit::ReceivedRequest| {
        request.get_header("pg-timestamp").parse::<i64>().unwrap()
    };
    assert!(
        get_timestamp(&list_pay_requests(&api)[1]) - get_timestamp(&list_pay_requests(&api)[0])
            >= 2
    );
}

#[tokio::test]
async fn slip_is_not_stored_under_an_unconfigured_path() {
    let (_api, gateway) = start_scripted_api(&[(202, "{}")]).await;
    assert_eq!(
        post_out_call(&gateway, "topups/1/slip", &json!({"image": "UElDVFVSRSE="})).await.status,
        202
    );
    assert!(gateway.has_text_on_disk("topups/1/slip") && !gateway.has_text_on_disk("UElDVFVSRSE"));
}

#[tokio::test]
async fn rejection_after_a_lost_response_leaves_the_call_unresolved() {
    let (_api, gateway) = start_scripted_api(&[
        (502, ""),
        (400, r#"{"error":{"code":"bad_version","retryable":false}}"#),
    ])
    .await;
    for _ in 0..2 {
        assert_eq!(
            post_out_call(&gateway, "withdrawals", &build_order_body("w1", 100))
                .await
                .get_response_summary(),
            (400, "unknown", "bad_version")
        );
    }
    assert_eq!(gateway.list_items("/api/calls").await[0]["attempts"], 3);
}

#[tokio::test]
async fn idempotency_key_is_persisted_before_the_first_attempt() {
    let api = MockReceiver::with_handler(async |request, _| {
        if request.path.starts_with("/v1/pay/") {
            std::future::pending::<()>().await;
        }
    })
    .await;
    let mut gateway = Gateway::start(&build_merchant_settings(&api.url, "")).await;
    let call = tokio::spawn(
        build_out_request(&gateway, Method::POST, "deposits")
            .json(&build_order_body("r1", 100))
            .send(),
    );
    let sent_key =
        || api.list_header_values("idempotency-key").into_iter().find(|key| !key.is_empty());
    wait_until("the gateway is called", async || sent_key().is_some()).await;
    gateway.restart().await;
    call.abort();
    assert_eq!(gateway.list_items("/api/calls").await[0]["key"], sent_key().unwrap());
}

#[tokio::test]
async fn invalid_or_unsafe_call_is_not_sent() {
    let (api, gateway) = start_scripted_api(&[(201, "{}")]).await;
    let valid_body = r#"{"merchant_reference":"r1"}"#;
    let request = |path| build_out_request(&gateway, Method::POST, path);
    let deeply_nested_body =
        format!(r#"{{"merchant_reference":"r1","a":{}{}}}"#, "[".repeat(99), "]".repeat(99));
    for (request, status, code) in [
        (request("deposits").body(r#"{"amount_minor":100}"#), 400, "idempotency_key_required"),
        (request("something-new").body("{}"), 400, "idempotency_key_required"),
        (request("deposits").body("amount_minor=100"), 400, "invalid_request"),
        (request("deposits").body(deeply_nested_body), 400, "invalid_request"),
        (
            request("deposits").body(valid_body).header("idempotency-key", ""),
            400,
            "invalid_request",
        ),
        (request("deposits/").body(valid_body), 400, "invalid_request"),
        (request("/deposits").body(valid_body), 400, "invalid_request"),
        (request("deposits").body(" ".repeat(300_000)), 413, "too_large"),
        (request("deposits/dep_1/slip").body(" ".repeat((10 << 20) + 1)), 413, "too_large"),
        (request("deposits/dep_1/slip").body("{}"), 400, "invalid_request"),
        (build_out_request(&gateway, Method::DELETE, "deposits"), 405, "method_not_allowed"),
    ] {
        assert_eq!(
            OutResponse::from_request(request).await.get_response_summary(),
            (status, "refused", code)
        );
    }
    let client = &gateway.client;
    let path = "/out/pay/v1/pay/banks";
    assert_eq!(
        OutResponse::from_request(client.get(gateway.build_admin_url(path))).await.status,
        401
    );
    assert_eq!(
        OutResponse::from_request(
            client.get(gateway.build_public_url(path)).bearer_auth(APP_TOKEN)
        )
        .await
        .status,
        404
    );
    assert_eq!(
        OutResponse::from_request(
            gateway.build_admin_request(Method::GET, "/out/other/v1/pay/banks")
        )
        .await
        .status,
        404
    );
    assert_eq!(
        OutResponse::from_request(
            client.get(gateway.build_admin_url("/api/calls")).bearer_auth(APP_TOKEN)
        )
        .await
        .status,
        403
    );
    assert!(list_pay_requests(&api).is_empty());
}
