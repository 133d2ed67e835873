//! Events whose structure differs from their preset's sample.

use serde_json::{Value, json};

use super::*;

/// Parses `body` with the preset of `provider`, with token authentication in place of its signature.
fn parse_with_preset(provider: &str, body: &Value) -> Vec<Event> {
    let by_token = "signature = { algorithm = 'token', header = 'x-token' }";
    let source = build_test_source(&format!("{}{by_token}", format_preset_settings(provider)));
    let events =
        TestRequest::from_signed_body(&source, &[], body.to_string()).receive_events(&source);
    assert!(events.iter().all(|event| event.quarantine_reason.is_none()), "{provider} {events:?}");
    events
}

/// Whether `body` is the same event once `from` in it is changed to `to`.
fn is_duplicate_after_edit(provider: &str, body: &Value, from: &str, to: &str) -> bool {
    assert!(body.to_string().contains(from), "{provider} {from}");
    let changed = serde_json::from_str(&body.to_string().replace(from, to)).unwrap();
    is_duplicate(&parse_with_preset(provider, body)[0], &parse_with_preset(provider, &changed)[0])
}

#[test]
fn events_that_differ_in_one_field_are_distinct() {
    let report = json!({"notificationItems": [{"NotificationRequestItem": {
        "pspReference": "batch_12.csv", "eventCode": "REPORT_AVAILABLE", "success": "true",
        "merchantAccountCode": "ShopEU"}}]});
    let link = json!([{"eventId": 1, "portalId": 2, "occurredAt": 3, "fromObjectId": 4,
        "toObjectId": 555, "subscriptionType": "deal.associationChange"}]);
    let group = json!({"entry": [{"id": "1", "changes": [{"value": {"statuses": [
        {"id": "w", "status": "read", "timestamp": "5", "recipient_participant_user_id": "TH.1"}]}}]}]});
    let mail = json!({"event-data": {"id": "a", "event": "opened", "timestamp": 1_798_761_600}});
    let unnamed = json!([{"event": "open", "sg_message_id": "m", "timestamp": 1_798_761_600}]);
    let shop = json!({"code": 1, "data": {"shop_id": 7, "success": 1}, "timestamp": 555});
    let seller = json!({"message_type": 13, "data": {"status": "close"}, "timestamp": 555});
    let review = json!({"message_type": 3, "data": {"status": 1}, "status_update_time": 555});
    let status = json!({"MessageSid": "SM1", "MessageStatus": "sent"});
    for (provider, body, from, to) in [
        ("adyen", report, "ShopEU", "ShopUS"),
        ("hubspot", link, "555", "556"),
        ("whatsapp", group, "TH.1", "TH.2"),
        ("mailgun", mail, "1798761600", "1798848000"),
        ("sendgrid", unnamed, "open", "click"),
        ("shopee", shop, "555", "556"),
        ("lazada", seller, "555", "556"),
        ("lazada", review, "555", "556"),
        ("twilio", status, "sent", "delivered"),
    ] {
        assert!(!is_duplicate_after_edit(provider, &body, from, to), "{provider} {body}");
    }
}

#[test]
fn resent_event_is_duplicate() {
    let lead = json!({"entry": [{"id": "1", "time": 555, "changes": [
        {"field": "leadgen", "value": {"leadgen_id": "9", "created_time": 500}}]}]});
    let tracking =
        json!({"code": 4, "data": {"ordersn": "A", "tracking_no": "B"}, "timestamp": 555});
    let with_id = json!({"sg_event_id": "a"});
    let without_id = json!({"event": "open"});
    assert!(is_duplicate_after_edit("messenger", &lead, "555", "556"));
    assert!(is_duplicate_after_edit("shopee", &tracking, "555", "556"));
    let ids = |batch| parse_with_preset("sendgrid", &batch).into_iter().map(|event| event.id);
    assert!(ids(json!([with_id, without_id])).eq(ids(json!([without_id, with_id])).rev()));

    // These retries have new signatures, and Linear's may have another id.
    let discord = json!({"type": 1, "event": {"type": "ENTITLEMENT_CREATE", "data": {"id": "1"}}});
    assert_eq!(
        parse_with_preset("discord", &discord)[0].id,
        identify::compute_sha256_hex(discord.to_string().as_bytes())
    );
    let linear = build_preset_source("linear");
    let first = build_sample_request(&linear, &[1], false);
    let retry = build_sample_request(&linear, &[1], true).with_header("linear-delivery", "another");
    assert_ne!(first.body, retry.body);
    assert!(is_duplicate(&first.receive_event(&linear), &retry.receive_event(&linear)));
}

#[test]
fn array_in_place_of_object_is_not_quarantined() {
    for (provider, body) in [
        ("paystack", json!({"event": "subscription.expiring_cards", "data": [{"brand": "visa"}]})),
        ("razorpay", json!({"event": "account.updated", "payload": []})),
    ] {
        assert_eq!(parse_with_preset(provider, &body)[0].object, None);
    }
}

#[test]
fn stripe_thin_event_identifies_its_object() {
    let thin = json!({"id": "evt_1", "object": "v2.core.event", "type": "v1.billing.meter.no_meter_found",
        "created": "2027-01-01T00:00:00.123Z", "related_object": {"id": "mtr_1", "type": "billing.meter"}});
    let event = parse_with_preset("stripe", &thin).remove(0);
    assert_eq!(
        (event.kind.unwrap(), event.object.unwrap()),
        ("billing.meter".into(), "mtr_1".into())
    );
    assert_eq!(event.time.unwrap().as_millisecond(), 1_798_761_600_123);
}

#[test]
fn github_content_is_ambiguous_only_without_own_timestamp() {
    let github = build_preset_source("github");
    for (body, is_ambiguous) in [
        (json!({"action": "removed", "member": {"id": 1}, "sender": {"id": 2}}), true),
        (json!({"inputs": null, "workflow": "deploy.yml", "sender": {"id": 2}}), true),
        (json!({"action": "opened", "issue": {"id": 1}, "sender": {"id": 2}}), false),
        (json!({"action": "requested_action", "check_run": {"id": 1}, "sender": {"id": 2}}), true),
        (json!({"action": "edited", "release": {"id": 1}, "sender": {"id": 2}}), true),
        (json!({"action": "created", "release": {"id": 1}, "sender": {"id": 2}}), false),
        (
            json!({"action": "resolved", "thread": {}, "pull_request": {"id": 1}, "sender": {"id": 2}}),
            true,
        ),
        (json!({"before": "a", "after": "b", "sender": {"id": 2}}), false),
    ] {
        let event =
            TestRequest::from_signed_body(&github, &[], body.to_string()).receive_event(&github);
        assert_eq!(
            (event.content.unwrap().is_ambiguous, event.guard.is_none()),
            (is_ambiguous, is_ambiguous)
        );
    }
}

#[test]
fn id_is_ambiguous_only_where_two_events_can_share_it() {
    let paystack = |event: &str, data: Value| ("paystack", json!({"event": event, "data": data}));
    let payment = |code: &str, reference: &str| {
        (
            "2c2p",
            json!({"merchantID": "m", "invoiceNo": "1", "respCode": code, "tranRef": reference}),
        )
    };
    let change = json!({"field": "account_update", "value": {"event": "VERIFIED"}});
    let ambiguous = [
        paystack("refund.pending", json!({"refund_reference": null, "amount": 500})),
        paystack("refund.processed", json!({"amount": 500})),
        paystack("subscription.expiring_cards", json!([{"brand": "visa"}])),
        payment("4051", ""),
        (
            "adyen_header",
            json!({"type": "balancePlatform.balanceAccount.updated", "data": {"status": "active"}}),
        ),
        ("gitlab", json!({"object_kind": "tag_push", "ref": "refs/tags/v1"})),
        ("hubspot", json!({"objectId": 7, "properties": {}})),
        ("lazada", json!({"message_type": 4, "data": {"item_id": 7}, "timestamp": 555})),
        ("shopee", json!({"code": 6, "data": {"item_id": 7}, "timestamp": 555})),
        ("messenger", json!({"entry": [{"id": "1", "changes": [change]}]})),
        ("whatsapp", json!({"entry": [{"id": "1", "changes": [change]}]})),
        ("xendit", json!({"event": "account.suspended", "data": {"id": "a"}})),
    ];
    let unique = [
        paystack("refund.processed", json!({"refund_reference": "132", "amount": 500})),
        paystack("refund.pending", json!({"id": 7, "refund_reference": null})),
        payment("4051", "9"),
        payment("0000", ""),
        (
            "gitlab",
            json!({"object_kind": "issue", "object_attributes": {"updated_at": "2027-01-01T00:00:00Z"}}),
        ),
        ("hubspot", json!({"callbackId": "ap-1", "object": {"objectId": 7}})),
        ("lazada", json!({"message_type": 6, "data": {"item_id": 7}, "timestamp": 555})),
        ("shopee", json!({"code": 4, "data": {"tracking_no": "B"}, "timestamp": 555})),
        ("messenger", json!({"entry": [{"id": "1", "time": 555, "changes": [change]}]})),
        ("whatsapp", json!({"entry": [{"id": "1", "time": 555, "changes": [change]}]})),
    ];
    for (cases, expected) in [(&ambiguous[..], true), (&unique[..], false)] {
        for (provider, body) in cases {
            assert_eq!(
                parse_with_preset(provider, body)[0].is_id_ambiguous,
                expected,
                "{provider} {body}"
            );
        }
    }
}

#[test]
fn custom_id_does_not_inherit_the_limits_of_the_preset_id() {
    let source =
        build_test_source(&format!("{}id = 'event.msg_id'", format_preset_settings("shopee")));
    for code in [1, 6] {
        let body = json!({"msg_id": "a", "code": code, "data": {"item_id": 7}, "timestamp": 555});
        let event =
            TestRequest::from_signed_body(&source, &[], body.to_string()).receive_event(&source);
        assert_eq!((event.is_id_ambiguous, event.content), (false, None));
    }
}
