//! Erasure of a LINE message that its author unsends.

use serde_json::json;

use super::*;

on_both_stores!(unsend_erases_text_in_either_arrival_order_and_keeps_key);
on_both_stores!(unsend_erases_the_content_of_every_message_type);

const TEXT: &str = "my-card-is-4242";

async fn unsend_erases_text_in_either_arrival_order_and_keeps_key(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let routes = [
        build_route("own_bytes", "line", "app") + "when = 'event.type == \"message\"'\n",
        build_route("made", "line", "app")
            + "when = 'event.type == \"message\"'\nbody = 'event.message'\n",
    ];
    let mut gateway = backend
        .start_gateway(
            &(build_source_settings()
                + &build_http_destination("app", &app.url)
                + &routes.concat()),
        )
        .await;
    let line = gateway.create_sender("line");
    let build_message = |id| build_line_batch(&[build_line_text_event(id, TEXT)]);
    let build_unsend = |id: &str| {
        let event = json!({"type": "unsend", "webhookEventId": format!("u{id}"), "unsend": {"messageId": format!("m{id}")}});
        build_line_batch(&[event.to_string()])
    };
    line.send_expecting_ack(build_message("delivered")).await;
    line.send_expecting_ack(build_line_batch(&[build_line_text_event("other", "this stays")]))
        .await;
    gateway.wait_until_drained().await;
    gateway.post_json("/api/destinations/app/pause", json!({})).await;
    for body in [
        build_unsend("delivered"),
        build_message("owed"),
        build_unsend("owed"),
        build_unsend("late"),
        build_message("late"),
    ] {
        line.send_expecting_ack(body).await;
    }
    let fetch_details = async |list: &str| {
        let mut details = String::new();
        for item in gateway.list_items(list).await {
            details += &gateway.get_json(&format!("{list}/{}", item["seq"])).await.to_string();
        }
        details
    };
    let events = fetch_details("/api/events").await;
    assert!(!events.contains(TEXT) && events.contains("this stays"), "{events}");

    gateway.post_json("/api/destinations/app/resume", json!({})).await;
    for id in ["delivered", "owed", "late"] {
        line.send_expecting_ack(build_message(id)).await;
    }
    gateway.wait_until_drained().await;
    let requests_with_text = app
        .list_requests()
        .into_iter()
        .filter(|request| request.parse_json().to_string().contains(TEXT));
    assert_eq!((requests_with_text.count(), app.get_request_count()), (6, 8));
    assert!(
        !(fetch_details("/api/events").await + &fetch_details("/api/deliveries").await)
            .contains(TEXT)
    );

    gateway.stop_process().await;
    if backend == StoreBackend::Embedded {
        assert!(!gateway.has_text_on_disk(TEXT) && gateway.has_text_on_disk("this stays"));
    }
}

async fn unsend_erases_the_content_of_every_message_type(backend: StoreBackend) {
    const NUMBER: i64 = 918_273_645_546;
    let app = MockReceiver::start_server().await;
    let settings = build_source_settings()
        + &build_http_destination("app", &app.url)
        + &build_route("all", "line", "app");
    let mut gateway = backend.start_gateway(&settings).await;
    let line = gateway.create_sender("line");
    let provider = json!({"type": "external", "originalContentUrl": TEXT, "previewImageUrl": TEXT});
    let messages = [
        json!({"type": "text", "text": TEXT, "quoteToken": TEXT, "quotedMessageId": TEXT,
            "emojis": [{"productId": TEXT, "emojiId": TEXT}],
            "mention": {"mentionees": [{"type": "user", "userId": TEXT, "index": NUMBER}]}}),
        json!({"type": "sticker", "packageId": TEXT, "stickerId": TEXT, "keywords": [TEXT], "text": TEXT}),
        json!({"type": "image", "contentProvider": provider, "imageSet": {"id": TEXT}}),
        json!({"type": "video", "contentProvider": provider, "duration": NUMBER}),
        json!({"type": "audio", "contentProvider": provider, "duration": NUMBER}),
        json!({"type": "file", "fileName": TEXT, "fileSize": NUMBER}),
        json!({"type": "location", "title": TEXT, "address": TEXT, "latitude": NUMBER, "longitude": NUMBER}),
        json!({"type": "unknown", "unknownField": TEXT}),
    ];
    let message_count = messages.len();
    for (index, mut message) in messages.into_iter().enumerate() {
        message["id"] = format!("m{index}").into();
        let unsend = json!({"messageId": message["id"]});
        let events = [
            json!({"type": "message", "webhookEventId": format!("a{index}"), "message": message}),
            json!({"type": "messageEdited", "webhookEventId": format!("b{index}"), "message": message}),
            json!({"type": "unsend", "webhookEventId": format!("c{index}"), "unsend": unsend}),
            json!({"type": "messageEdited", "webhookEventId": format!("d{index}"), "message": message}),
        ];
        line.send_expecting_ack(build_line_batch(&events.map(|event| event.to_string()))).await;
    }
    gateway.wait_until_drained().await;
    let events = gateway.list_items("/api/events").await;
    assert_eq!(events.len(), 4 * message_count);
    for (index, event) in events.iter().enumerate() {
        let stored = gateway.get_json(&format!("/api/events/{}", event["seq"])).await.to_string();
        assert!(!stored.contains(TEXT) && !stored.contains(&NUMBER.to_string()), "{stored}");
        assert!(stored.contains(&format!("m{}", index / 4)), "the message id stays: {stored}");
    }
    gateway.stop_process().await;
    if backend == StoreBackend::Embedded {
        assert!(!gateway.has_text_on_disk(TEXT));
    }
}
