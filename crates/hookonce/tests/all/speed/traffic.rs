//! Signed HTTP requests, serialized to bytes.

use std::time::SystemTime;

use hookonce_core::settings::{Secret, Secrets};
use hookonce_core::source::standard_webhooks::Signer;
use hookonce_sandbox::paygate::PaygateMock;

use crate::support::*;

pub const EVENT_BYTES: usize = 1024;

pub fn generate_random_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

/// Pads `json_prefix`, a JSON object without its closing brace, to `size` bytes and closes it.
pub fn pad_json_object(mut json_prefix: String, size: usize) -> String {
    let padding = "x".repeat(size.saturating_sub(json_prefix.len() + 11));
    json_prefix.extend([r#","note":""#, &padding, "\"}"]);
    json_prefix
}

pub fn build_event_body(id: &str, size: usize) -> String {
    let data = r#""data":{"amount":50000,"currency":"THB","customer":{"id":"c_1","name":"ทดสอบ"}}"#;
    pad_json_object(format!(r#"{{"id":"{id}","type":"order.paid",{data}"#), size)
}

/// Builds requests with Standard Webhooks signatures.
pub struct HmacRequestBuilder {
    signer: Signer,
    path: &'static str,
}

impl HmacRequestBuilder {
    pub fn new(path: &'static str) -> HmacRequestBuilder {
        HmacRequestBuilder {
            signer: Signer::new(&Secrets(vec![Secret::new(SHOP_SECRET)])).unwrap(),
            path,
        }
    }

    pub fn build_request(&self, id: &str, body: &str) -> Vec<u8> {
        let now = get_unix_seconds();
        let signature = self.signer.sign_message(id, now, body.as_bytes());
        let headers = format!(
            "webhook-id: {id}\r\nwebhook-timestamp: {now}\r\nwebhook-signature: {signature}"
        );
        encode_post_request(self.path, &headers, body)
    }

    /// An infinite iterator of requests with unique events of `size` bytes.
    pub fn into_event_requests(self, size: usize) -> impl Iterator<Item = Vec<u8>> {
        std::iter::repeat_with(generate_random_id)
            .map(move |id| self.build_request(&id, &build_event_body(&id, size)))
    }
}

/// An infinite iterator of requests with `count` unique events each.
pub fn generate_line_batches(line: WebhookSender, count: usize) -> impl Iterator<Item = Vec<u8>> {
    let text = "x".repeat(EVENT_BYTES - 180);
    std::iter::repeat_with(move || {
        let body = build_line_batch(
            &(0..count)
                .map(|_| build_line_text_event(&generate_random_id(), &text))
                .collect::<Vec<_>>(),
        );
        let signed =
            line.build_signed_request(body.clone(), jiff::Timestamp::now()).build().unwrap();
        let signature = signed.headers()["x-line-signature"].to_str().unwrap();
        encode_post_request("/in/line", &format!("x-line-signature: {signature}"), &body)
    })
}

/// An infinite iterator of requests with unique paid orders.
pub fn generate_shopify_orders(shop: WebhookSender) -> impl Iterator<Item = Vec<u8>> {
    std::iter::repeat_with(generate_random_id).map(move |id| {
        let json_prefix = format!(r#"{{"id":"{id}","financial_status":"paid","cancelled_at":null"#);
        let body = pad_json_object(json_prefix, EVENT_BYTES);
        let now = jiff::Timestamp::now();
        let signed = shop.source_with_routes.source.sign_request(body.clone().into(), &Default::default(), "", now).unwrap();
        let signature = signed.headers["x-shopify-hmac-sha256"].to_str().unwrap();
        let headers = format!(
            "x-shopify-topic: orders/paid\r\nx-shopify-webhook-id: {id}\r\nx-shopify-hmac-sha256: {signature}"
        );
        encode_post_request("/in/s", &headers, &body)
    })
}

/// Signed in advance, since signing costs nearly as much as verifying. Each deposit has two versions.
pub fn generate_deposit_webhooks(sandbox: &PaygateMock, count: usize) -> Vec<Vec<u8>> {
    let mut requests = Vec::new();
    let now = get_unix_seconds();
    while requests.len() < count {
        let deposits: Vec<_> = (0..1000).map(|_| generate_random_id()).collect();
        for (version, status) in [(1, "pending"), (2, "settled")] {
            requests.extend(deposits.iter().map(|deposit| {
                let id = format!("evt_{}", generate_random_id());
                let json_prefix = format!(
                    r#"{{"id":"{id}","type":"deposit.{status}","created_at":"2027-01-01T00:00:00Z","data":{{"object":{{"id":"dep_{deposit}","status":"{status}","version":{version},"ordered_amount_minor":50000,"transferred_amount_minor":50000,"amount_received_minor":50000,"fee_total_minor":750,"credited_amount_minor":49250}}}}"#
                );
                let body = pad_json_object(json_prefix, EVENT_BYTES);
                let signature = sandbox.sign_webhook(&id, now, body.as_bytes());
                encode_post_request("/in/pay", &format!("x-pg-event-id: {id}\r\nx-pg-signature: {signature}"), &body)
            }));
        }
    }
    requests
}

pub fn encode_post_request(path: &str, headers: &str, body: &str) -> Vec<u8> {
    let head = "HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json";
    format!("POST {path} {head}\r\n{headers}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
        .into()
}

fn get_unix_seconds() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64
}
