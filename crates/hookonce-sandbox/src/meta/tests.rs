use std::time::Duration;

use serde_json::{Value, json};

use super::*;

async fn start_mock(options: MetaOptions) -> MetaMock {
    MetaMock::start_server(([127, 0, 0, 1], 0).into(), options).await.unwrap()
}

fn build_purchase(id: &str) -> Value {
    json!({"event_name": "Purchase", "event_id": id, "event_time": jiff::Timestamp::now().as_second(), "action_source": "chat",
        "user_data": {"ph": ["ab".repeat(32)]}, "custom_data": {"currency": "THB", "value": 5}})
}

fn set_field(mut event: Value, name: &str, value: Value) -> Value {
    event[name] = value;
    event
}

fn build_request(meta: &MetaMock, path: &str) -> reqwest::RequestBuilder {
    reqwest::Client::builder().no_proxy().build().unwrap().post(format!("{}{path}", meta.url()))
}

/// Returns Meta's error code and subcode, which are 0 on success.
async fn send_events(meta: &MetaMock, events: &[Value]) -> (u64, u64) {
    let body = json!({"data": events, "test_event_code": "TEST1"});
    let response =
        build_request(meta, "/v26.0/42/events").bearer_auth("t").json(&body).send().await.unwrap();
    let error = &response.json::<Value>().await.unwrap()["error"];
    (error["code"].as_u64().unwrap_or(0), error["error_subcode"].as_u64().unwrap_or(0))
}

#[tokio::test]
async fn duplicate_is_counted_unless_keep_first_applies_within_48_hours() {
    let meta = start_mock(MetaOptions::default()).await;
    assert_eq!(
        send_events(&meta, &[build_purchase("1"), build_purchase("1"), build_purchase("2")]).await,
        (0, 0)
    );
    assert_eq!(meta.get_counters().counted["Purchase"], 3);

    let changes = json!({"dedupe": "keep-first", "clock_ahead": 49 * 3600});
    build_request(&meta, "/sandbox/options")
        .json(&changes)
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();
    assert_eq!(meta.get_counters().counted["Purchase"], 2);
    send_events(&meta, &[build_purchase("1")]).await;
    assert_eq!(meta.get_counters().counted["Purchase"], 3);
}

#[tokio::test]
async fn invalid_batch_stores_valid_events_or_nothing() {
    let meta = start_mock(MetaOptions::default()).await;
    for (name, value, subcode) in [
        ("user_data", json!({"ph": "66897654321"}), 2_804_999),
        ("user_data", json!({"fbc": "ab".repeat(32)}), 2_804_999),
        ("user_data", json!({"fn": "ab".repeat(32)}), 2_804_050),
        ("action_source", json!("website"), 2_804_999),
        ("custom_data", json!({"value": 5}), 2_804_999),
        ("event_time", json!(i64::MAX), 2_804_004),
        ("event_time", json!(1), 2_804_003),
    ] {
        assert_eq!(
            send_events(
                &meta,
                &[build_purchase("good"), set_field(build_purchase("bad"), name, value)]
            )
            .await,
            (100, subcode)
        );
    }
    assert_eq!(
        meta.list_received_events().len(),
        6,
        "one for each request but the one with an event too old"
    );

    meta.update_options(|options| options.bad_batch = InvalidBatchMode::KeepNothing);
    assert_eq!(send_events(&meta, &[build_purchase("good"), json!({})]).await.0, 100);
    assert_eq!(send_events(&meta, &vec![build_purchase("good"); 1001]).await, (100, 0));
    assert_eq!(meta.list_received_events().len(), 6);
}

#[tokio::test]
async fn token_is_checked_in_header_query_and_body() {
    let meta = start_mock(MetaOptions {
        token: Some("t".into()),
        token_expires_after: Some(2),
        ..MetaOptions::default()
    })
    .await;
    let data = json!([build_purchase("1").to_string()]).to_string();
    let form = form_urlencoded::Serializer::new(String::new()).append_pair("data", &data).finish();
    for (query, field, status) in [
        ("", "", 400),
        ("?access_token=x", "", 400),
        ("?access_token=t", "", 200),
        ("", "&access_token=t", 200),
    ] {
        let response = build_request(&meta, &format!("/v26.0/42/events{query}"))
            .body(format!("{form}{field}"))
            .send()
            .await;
        assert_eq!(response.unwrap().status(), status, "{query}{field}");
    }
    assert_eq!(send_events(&meta, &[build_purchase("1")]).await, (190, 463));
    meta.update_options(|options| {
        *options = MetaOptions { dataset_id: Some("7".into()), ..MetaOptions::default() }
    });
    assert_eq!(send_events(&meta, &[build_purchase("1")]).await, (100, 33));
}

#[tokio::test]
async fn event_is_stored_on_lost_response_but_not_on_throttling() {
    let meta = start_mock(MetaOptions::default()).await;
    let faults = json!([
        "throttle",
        "too_many_requests",
        "store_then_fail",
        "store_then_reset",
        "store_then_hang"
    ]);
    build_request(&meta, "/sandbox/faults")
        .json(&faults)
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();
    for (code, stored) in [(17, 0), (4, 0), (2, 1)] {
        assert_eq!(
            (send_events(&meta, &[build_purchase("1")]).await.0, meta.list_received_events().len()),
            (code, stored)
        );
    }
    let post = || {
        build_request(&meta, "/v26.0/42/events")
            .bearer_auth("t")
            .json(&json!({"data": [build_purchase("1")]}))
            .send()
    };
    assert!(async { post().await?.bytes().await }.await.is_err());

    let hanging = tokio::spawn(post());
    while meta.list_received_events().len() < 3 {
        assert!(!hanging.is_finished());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    assert_eq!(meta.get_counters().replies_lost, 3);
}
