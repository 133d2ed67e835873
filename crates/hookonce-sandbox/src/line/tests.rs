use std::collections::BTreeSet;

use aws_lc_rs::hmac;
use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use super::*;

/// The mock server, and a receiver that verifies each signature and records the body.
struct LineFixture {
    line: LineMock,
    bodies: Arc<Mutex<Vec<String>>>,
    _receiver: MockHttpServer,
}

impl LineFixture {
    /// If `status` is `None`, the receiver never responds.
    async fn start_servers(status: Option<StatusCode>, options: LineOptions) -> Self {
        let bodies = Arc::new(Mutex::new(Vec::new()));
        let recorded_bodies = bodies.clone();
        let receive = move |headers: HeaderMap, body: String| async move {
            let signature = BASE64_STANDARD.decode(&headers["x-line-signature"]).unwrap();
            hmac::verify(
                &hmac::Key::new(hmac::HMAC_SHA256, DEFAULT_SECRET.as_bytes()),
                body.as_bytes(),
                &signature,
            )
            .unwrap();
            recorded_bodies.lock().push(body);
            if let Some(status) = status { status } else { std::future::pending().await }
        };
        let any_port = ([127, 0, 0, 1], 0).into();
        let receiver =
            MockHttpServer::start_listening(any_port, |_| Router::new().route("/", post(receive)))
                .await
                .unwrap();
        let options =
            LineOptions { webhook_url: Some(receiver.url.clone()), timeout_ms: 60_000, ..options };
        Self {
            line: LineMock::start_server(any_port, options).await.unwrap(),
            bodies,
            _receiver: receiver,
        }
    }

    fn list_received_events(&self) -> Vec<Value> {
        let events = |body: &String| {
            serde_json::from_str::<Value>(body).unwrap()["events"].as_array().unwrap().clone()
        };
        self.bodies.lock().iter().flat_map(events).collect()
    }

    async fn call_api(
        &self,
        path: &str,
        retry_key: Option<&str>,
        body: Value,
    ) -> reqwest::Response {
        let request = self.line.shared.clients[0]
            .post(format!("{}{path}", self.line.url()))
            .bearer_auth("t")
            .json(&body);
        retry_key
            .into_iter()
            .fold(request, |request, key| request.header("x-line-retry-key", key))
            .send()
            .await
            .unwrap()
    }
}

fn build_text_events(count: u64) -> Vec<Value> {
    (0..count)
        .map(|number| events::build_text_event(&events::format_user_id(number), "1", "ค่ะ 🙏"))
        .collect()
}

#[tokio::test]
async fn every_json_serialization_is_validly_signed() {
    let fixture = LineFixture::start_servers(
        Some(StatusCode::OK),
        LineOptions { repeat_percent: 100, ..LineOptions::default() },
    )
    .await;
    let report = fixture.line.send_events(build_text_events(40)).await.unwrap();

    assert_eq!(
        (report.given_up, report.repeated, fixture.list_received_events().len()),
        (0, 40, 80)
    );
    assert!(fixture.list_received_events().iter().all(|event| event["message"]["text"] == "ค่ะ 🙏"
        && event["deliveryContext"]["isRedelivery"] == false));
    let all_bodies = fixture.bodies.lock().concat();
    assert!(
        ["🙏", "\\uD83D\\uDE4F", "{\"events\"", "{\"destination\"", " : "]
            .iter()
            .all(|part| all_bodies.contains(part))
    );
}

#[tokio::test]
async fn redelivery_is_off_by_default_and_changes_only_the_flag() {
    let fixture =
        LineFixture::start_servers(Some(StatusCode::UNAUTHORIZED), LineOptions::default()).await;
    assert_eq!(
        (
            fixture.line.send_events(build_text_events(10)).await.unwrap().given_up,
            fixture.list_received_events().len()
        ),
        (10, 10)
    );

    fixture.line.update_options(|options| options.redelivery_ms = vec![0, 0]);
    let report = fixture.line.send_events(build_text_events(10)).await.unwrap();
    let mut copies = fixture.list_received_events().split_off(10);
    let flagged = copies
        .iter_mut()
        .map(|event| event["deliveryContext"]["isRedelivery"].take())
        .filter(|flag| *flag == true);
    assert_eq!((report.given_up, report.redelivered, flagged.count()), (10, 20, 20));
    assert_eq!(copies.iter().map(Value::to_string).collect::<BTreeSet<_>>().len(), 10);
}

#[tokio::test]
async fn response_timeout_is_a_failure() {
    let fixture = LineFixture::start_servers(None, LineOptions::default()).await;
    fixture.line.update_options(|options| options.timeout_ms = 50);
    assert_eq!(fixture.line.send_events(build_text_events(1)).await.unwrap().given_up, 1);
}

#[tokio::test]
async fn control_api_sends_empty_body_and_edge_case_events() {
    let fixture = LineFixture::start_servers(Some(StatusCode::OK), LineOptions::default()).await;
    fixture.call_api("/sandbox/send", None, json!({})).await;
    let requests = fixture.bodies.lock().len();
    assert_eq!((requests, fixture.list_received_events().len()), (1, 0));
    fixture.call_api("/sandbox/send", None, json!({"oddities": true})).await;
    assert!(
        fixture
            .list_received_events()
            .iter()
            .any(|event| event["mode"] == "standby" && event["replyToken"].is_null())
    );
    assert!(fixture.list_received_events().iter().any(|event| event["source"].is_null()));
    assert_eq!(fixture.call_api("/sandbox/options", None, json!({"sed": 1})).await.status(), 400);
}

#[tokio::test]
async fn reply_token_is_single_use_and_retry_key_deduplicates_push() {
    let fixture = LineFixture::start_servers(Some(StatusCode::OK), LineOptions::default()).await;
    fixture.line.send_events(build_text_events(1)).await.unwrap();
    let key = Some("123e4567-e89b-12d3-a456-426614174000");
    let reply =
        json!({"replyToken": fixture.list_received_events()[0]["replyToken"], "messages": [{}]});
    for (key, status) in [(key, 400), (None, 200), (None, 400)] {
        assert_eq!(
            fixture.call_api("/v2/bot/message/reply", key, reply.clone()).await.status(),
            status
        );
    }
    fixture
        .call_api(
            "/sandbox/faults",
            None,
            json!(["rate_limit", "monthly_limit", "accept_then_fail"]),
        )
        .await;
    for status in [429, 429, 500, 409] {
        assert_eq!(
            fixture
                .call_api("/v2/bot/message/push", key, json!({"to": "U1", "messages": [{}]}))
                .await
                .status(),
            status
        );
    }
    assert_eq!(fixture.line.list_messages().len(), 2);
}
