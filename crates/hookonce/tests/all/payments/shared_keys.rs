//! Callers that share an idempotency key, at a payment gateway that does not store its rejections.

use std::sync::Arc;

use axum::http::StatusCode;
use hookonce_testkit::ReceivedRequest;
use reqwest::{Method, RequestBuilder};
use tokio::sync::Semaphore;

use super::payment_fixture::*;
use crate::support::*;

const BUSY: &str = r#"{"error":{"code":"busy","retryable":true,"retry_after_seconds":4}}"#;
const NO_FUNDS: &str = r#"{"error":{"code":"insufficient_balance","retryable":false}}"#;
const WITHDRAWAL: &str = r#"{"id":"wdr_1","status":"pending","version":1}"#;

on_both_stores!(waiting_caller_does_not_retry_after_another_was_rejected);

/// Responds to each POST with the next of `responses`, after acquiring one of `permits`.
async fn start_api(responses: &[(u16, &'static str)], permits: Arc<Semaphore>) -> MockReceiver {
    let responses = Arc::new(std::sync::Mutex::new(Vec::from(responses).into_iter()));
    MockReceiver::with_handler(move |request, _| {
        let response = is_post(&request).then(|| responses.lock().unwrap().next()).flatten();
        let permits = permits.clone();
        async move {
            let Some((status, body)) = response else { return (StatusCode::NOT_FOUND, "") };
            permits.acquire().await.unwrap().forget();
            (StatusCode::from_u16(status).unwrap(), body)
        }
    })
    .await
}

fn is_post(request: &ReceivedRequest) -> bool {
    !request.get_header("idempotency-key").is_empty()
}

fn count_posts(api: &MockReceiver) -> usize {
    api.list_requests().into_iter().filter(is_post).count()
}

fn build_withdrawal(gateway: &Gateway, own_key: Option<&str>) -> RequestBuilder {
    let request = build_out_request(gateway, Method::POST, "withdrawals")
        .json(&build_order_body("w1", 10_000));
    match own_key {
        Some(key) => request.header("idempotency-key", key),
        None => request,
    }
}

async fn waiting_caller_does_not_retry_after_another_was_rejected(backend: StoreBackend) {
    for own_key in [Some("payout-1"), None] {
        let responses = [(503, BUSY), (402, NO_FUNDS), (201, WITHDRAWAL)];
        let api = start_api(&responses, Arc::new(Semaphore::new(3))).await;
        let settings = backend.create_store_setting() + &build_merchant_settings(&api.url, "");
        let first_node = Gateway::start(&settings).await;
        let second_node = match backend {
            StoreBackend::Postgres => &Gateway::start(&settings).await,
            StoreBackend::Embedded => &first_node,
        };
        let first_caller =
            tokio::spawn(OutResponse::from_request(build_withdrawal(&first_node, own_key)));
        wait_until("the first caller has sent", async || count_posts(&api) == 1).await;

        let expected = (402, "refused", "insufficient_balance");
        assert_eq!(
            OutResponse::from_request(build_withdrawal(second_node, own_key))
                .await
                .get_response_summary(),
            expected
        );
        assert_eq!(first_caller.await.unwrap().get_response_summary(), expected);
        assert_eq!(count_posts(&api), 2);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_caller_is_rejected_while_an_attempt_is_in_flight() {
    let permits = Arc::new(Semaphore::new(0));
    let api = start_api(&[(201, WITHDRAWAL), (402, NO_FUNDS)], permits.clone()).await;
    let store = StoreBackend::Postgres.create_store_setting();
    let first_node =
        Gateway::start(&(store.clone() + &build_merchant_settings(&api.url, ""))).await;
    let second_node =
        Gateway::start(&(store + &build_merchant_settings(&api.url, "wait = '200ms'"))).await;
    let first_caller =
        tokio::spawn(OutResponse::from_request(build_withdrawal(&first_node, Some("payout-1"))));
    wait_until("the first attempt is in flight", async || count_posts(&api) == 1).await;

    let duplicate =
        OutResponse::from_request(build_withdrawal(&second_node, Some("payout-1"))).await;
    assert_eq!(duplicate.get_response_summary(), (504, "unknown", "outcome_unknown"));
    let call_seq = second_node.list_items("/api/calls").await[0]["seq"].to_string();
    let error = second_node.run_command(&["calls", "--close", &call_seq]).await.expect_failure();
    assert!(error.contains("in flight"), "{error}");

    permits.add_permits(1);
    assert_eq!(first_caller.await.unwrap().get_response_summary(), (201, "done", ""));
    assert_eq!(count_posts(&api), 1);
}

#[tokio::test]
async fn closing_a_call_cancels_its_pending_retry() {
    let api = start_api(&[(503, BUSY), (201, WITHDRAWAL)], Arc::new(Semaphore::new(2))).await;
    let gateway = Gateway::start(&build_merchant_settings(&api.url, "")).await;
    let caller = tokio::spawn(OutResponse::from_request(build_withdrawal(&gateway, None)));
    wait_until("the first attempt is recorded", async || {
        gateway.list_items("/api/calls").await.iter().any(|call| call["attempts"] == 1)
    })
    .await;
    let call_seq = gateway.list_items("/api/calls").await[0]["seq"].clone();
    gateway.post_json(&format!("/api/calls/{call_seq}/close"), serde_json::json!({})).await;
    assert_eq!(caller.await.unwrap().get_response_summary(), (504, "unknown", "outcome_unknown"));
    assert_eq!(count_posts(&api), 1);
}

#[tokio::test]
async fn invalid_request_is_not_rejected_under_a_key_that_has_paid() {
    let api = start_api(&[(201, WITHDRAWAL)], Arc::new(Semaphore::new(1))).await;
    let gateway =
        Gateway::start(&format!("body_bytes_max = 1000{}", build_merchant_settings(&api.url, "")))
            .await;
    assert_eq!(
        OutResponse::from_request(build_withdrawal(&gateway, Some("payout-1"))).await.status,
        201
    );
    for body in ["{".to_owned(), " ".repeat(1001)] {
        let send = |key| {
            OutResponse::from_request(build_withdrawal(&gateway, Some(key)).body(body.clone()))
        };
        assert_eq!(
            send("payout-1").await.get_response_summary(),
            (409, "unknown", "idempotency_key_reused")
        );
        assert_eq!(send("unused").await.get_response_summary().1, "refused");
    }
}
