//! Event builders for [`super::LineMock::send_events`].

use serde_json::{Value, json};

use crate::mock_server::encode_base32;

/// Returns the id of synthetic user `number`.
pub fn format_user_id(number: u64) -> String {
    format!("U{number:032x}")
}

fn build_user_event(user: &str, kind: &str, data: Value) -> Value {
    json!({"type": kind, "source": {"type": "user", "userId": user}, kind: data})
}

pub fn build_text_event(user: &str, message_id: &str, text: &str) -> Value {
    build_user_event(
        user,
        "message",
        json!({"type": "text", "id": message_id, "quoteToken": "sandbox", "text": text}),
    )
}

/// Builds the event for a tap on a button whose payload is `data`.
pub fn build_postback_event(user: &str, data: &str) -> Value {
    build_user_event(user, "postback", json!({"data": data}))
}

pub fn build_unsend_event(user: &str, message_id: &str) -> Value {
    build_user_event(user, "unsend", json!({"messageId": message_id}))
}

/// Builds valid edge-case events that receivers often mishandle.
pub fn build_edge_case_events() -> Vec<Value> {
    let set_field = |mut event: Value, name: &str, value: Value| {
        event[name] = value;
        event
    };
    vec![
        build_text_event(&format_user_id(1), "592000000000000001", "โอนแล้วค่ะ 🙏"),
        set_field(
            build_text_event(&format_user_id(2), "592000000000000002", "in another module's hands"),
            "mode",
            json!("standby"),
        ),
        set_field(
            build_user_event(&format_user_id(3), "follow", json!({"isUnblocked": false})),
            "fieldFromTheFuture",
            json!([1.5]),
        ),
        build_user_event(&format_user_id(4), "typeFromTheFuture", json!({})),
        json!({"type": "accountLink", "link": {"result": "failed", "nonce": "sandbox"}}),
        set_field(
            build_postback_event("", "action=menu"),
            "source",
            json!({"type": "group", "groupId": format!("C{:032x}", 1)}),
        ),
    ]
}

/// Sets the missing fields that LINE puts on every event. Ids do not derive from `seed`, so that a
/// restarted mock server does not reuse them.
pub(super) fn fill_common_fields(event: &mut Value) {
    let now = jiff::Timestamp::now().as_millisecond();
    let id = encode_base32((now as u128) << 80 | fastrand::u128(..1 << 80));
    let replyable_types = "message messageEdited follow join memberJoined postback videoPlayComplete beacon membership";
    let can_reply =
        event["mode"] != "standby" && replyable_types.split(' ').any(|kind| event["type"] == kind);
    let reply_token =
        can_reply.then(|| ("replyToken", json!(format!("{:032x}", fastrand::u128(..)))));
    let common_fields = [
        ("webhookEventId", json!(id)),
        ("timestamp", json!(now)),
        ("mode", json!("active")),
        ("deliveryContext", json!({"isRedelivery": false})),
    ];
    for (name, value) in common_fields.into_iter().chain(reply_token) {
        if event[name].is_null() {
            event[name] = value;
        }
    }
}
