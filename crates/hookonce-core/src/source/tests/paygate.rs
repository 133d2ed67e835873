use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};

use super::*;

const SETTINGS: &str =
    "provider = 'paygate'\napi_url = 'http://127.0.0.1:1/'\napi_key = 'k'\napi_secret = 's'\n";

fn build_key_pair() -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap()
}

fn build_signed_request(kid: &str, time: i64, body: &str) -> TestRequest {
    let signature = build_key_pair().sign(format!("v1.{time}.evt_1.{body}").as_bytes());
    let header =
        format!("s={}, kid={kid},t={time}", Encoding::Base64url.encode_bytes(signature.as_ref()));
    TestRequest::new(&[("x-pg-event-id", "evt_1"), ("x-pg-signature", &header)], body)
}

fn receive_test_request(
    settings: &str,
    request: &TestRequest,
) -> Result<ReceivedEvents, VerificationError> {
    let public = Encoding::Base64url.encode_bytes(build_key_pair().public_key().as_ref());
    let list = json!({"keys": [{"kid": "rsa"}, {"kid": "k1", "crv": "Ed25519", "x": public}]});
    let source = build_test_source(settings);
    let keys = source.key_list().unwrap().parse_response(list.to_string().as_bytes()).unwrap();
    source.receive_request(&request.as_request(), &keys, to_timestamp(NOW))
}

fn sign_and_receive(
    settings: &str,
    kid: &str,
    time: i64,
    body: &str,
) -> Result<ReceivedEvents, VerificationError> {
    receive_test_request(settings, &build_signed_request(kid, time, body))
}

fn receive_event(body: &str) -> Event {
    sign_and_receive(SETTINGS, "k1", NOW, body).unwrap().events.remove(0)
}

fn build_event_body(kind: &str, object: Value) -> String {
    json!({"id": "evt_1", "type": kind, "data": {"object": object}}).to_string()
}

fn build_settled_body(changes: Value) -> String {
    let mut object = json!({
        "id": "dep_1", "status": "settled", "version": 4, "ordered_amount_minor": 500,
        "transferred_amount_minor": 600, "amount_received_minor": 500, "fee_total_minor": 10,
        "credited_amount_minor": 490,
    });
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    build_event_body("deposit.settled", object)
}

#[test]
fn each_rejection_has_its_status_code() {
    let status = |kid, time, body: &str| match sign_and_receive(SETTINGS, kid, time, body) {
        Ok(received) => (received.response.status().as_u16(), ""),
        Err(error) => (error.get_status().as_u16(), error.get_reason()),
    };
    let valid_body = build_settled_body(json!({}));
    for skew in [2, 299, -300] {
        assert_eq!(status("k1", NOW + skew, &valid_body), (200, ""));
    }
    for skew in [301, -301] {
        assert_eq!(status("k1", NOW + skew, &valid_body), (400, "clock_skew"));
    }
    assert_eq!(status("k2", NOW, &valid_body), (401, "unknown_key"));
    assert_eq!(status("k1", NOW, &valid_body.replace("evt_1", "evt_2")), (400, "id_mismatch"));
    assert_eq!(status("k1", NOW, "{}"), (200, ""));
}

#[test]
fn signature_covers_timestamp_id_and_raw_body() {
    let valid_body = build_settled_body(json!({}));
    let request = build_signed_request("k1", NOW, &valid_body);
    let header = request.headers["x-pg-signature"].to_str().unwrap();
    let later = header.replace(&format!("t={NOW}"), &format!("t={}", NOW + 1));
    for forged in [
        TestRequest { body: format!("{valid_body} ").into(), ..request.clone() },
        request.clone().with_header("x-pg-event-id", "evt_2"),
        request.clone().with_header("x-pg-signature", &later),
    ] {
        assert_eq!(receive_test_request(SETTINGS, &forged).unwrap_err().get_status(), 401);
    }
    assert!(receive_test_request(SETTINGS, &request).is_ok());
}

#[test]
fn time_is_created_at_and_kind_is_not_derived_from_id() {
    let object = json!({"id": "wdr_1", "status": "expired", "version": 1});
    let event = receive_event(&build_event_body("deposit.expired", object).replacen(
        '{',
        r#"{"created_at":"2027-01-01T07:00:00+07:00","#,
        1,
    ));
    assert_eq!(
        (event.time, event.kind.unwrap()),
        (Some(to_timestamp(1_798_761_600)), "deposit".into())
    );
}

#[test]
fn inconsistent_amounts_are_quarantined_with_their_version() {
    assert_eq!(receive_event(&build_settled_body(json!({}))).quarantine_reason, None);
    for changes in [
        json!({"amount_received_minor": 600, "credited_amount_minor": 590}),
        json!({"fee_total_minor": -1, "credited_amount_minor": 501}),
        json!({"fee_total_minor": 501, "credited_amount_minor": -1}),
        json!({"fee_total_minor": 0.5, "credited_amount_minor": 499.5}),
        json!({"credited_amount_minor": 500}),
        json!({"amount_received_minor": "500"}),
        json!({"fee_total_minor": null}),
    ] {
        let event = receive_event(&build_settled_body(changes.clone()));
        assert!(event.quarantine_reason.unwrap().contains("fails the check"), "{changes}");
        assert_eq!(event.version.unwrap().to_string(), "4");
    }
    let reversed = build_settled_body(json!({"status": "reversed", "credited_amount_minor": 0}));
    assert_eq!(receive_event(&reversed).quarantine_reason, None);
}

#[test]
fn order_without_valid_version_is_quarantined() {
    for object in
        [json!({"id": "d", "status": "x"}), json!({"id": "d", "status": "x", "version": "new"})]
    {
        let event = receive_event(&build_event_body("deposit.expired", object));
        assert!(event.quarantine_reason.unwrap().contains("`version`"));
    }
}

#[test]
fn events_identify_order_to_confirm() {
    let order = |kind, object| {
        let event = receive_event(&build_event_body(kind, object));
        assert_eq!(event.quarantine_reason, None, "{kind}");
        event.order.map(|order| format!("{} {}", order.kind, order.id))
    };
    let deposit = json!({"deposit_id": "d", "status": "expired", "version": 1});
    assert_eq!(order("deposit.expired", deposit).unwrap(), "deposit d");
    assert_eq!(
        order("withdrawal.filled", json!({"id": "w", "version": 1})).unwrap(),
        "withdrawal w"
    );
    assert_eq!(
        order("balance.cleared", json!({"id": "b", "deposit_id": "d"})).unwrap(),
        "deposit d"
    );
    assert_eq!(order("hologram.made", json!({"id": "h"})), None);

    let unconfirmed = format!("{SETTINGS}confirm_orders = false");
    let received =
        sign_and_receive(&unconfirmed, "k1", NOW, &build_settled_body(json!({}))).unwrap();
    assert_eq!((&received.events[0].order, received.refresh_keys), (&None, false));
    let rotation = build_event_body("webhook.key.rotating", json!({"kid": "k2"}));
    let received = sign_and_receive(SETTINGS, "k1", NOW, &rotation).unwrap();
    assert_eq!((&received.events[0].quarantine_reason, received.refresh_keys), (&None, true));
    assert_eq!(build_test_source(SETTINGS).key_list().unwrap().fetch_interval_min.as_secs(), 5);
    assert_eq!(
        build_test_source(SETTINGS).key_list().unwrap().url,
        "http://127.0.0.1:1/v1/webhooks/signing-keys"
    );
}

#[test]
fn qr_payload_is_never_stored() {
    let valid_body =
        build_settled_body(json!({"legs": [{"qr_payload": "SECRET"}, {"qr_payload": ["SECRET"]}]}));
    let custom_redact_settings = format!("{SETTINGS}redact = 'phone'");
    for (body, readable) in [
        (valid_body.clone(), true),
        (valid_body.replace("qr_payload", r"qr\u005fpayload"), true),
        (valid_body[..valid_body.len() - 1].to_owned(), false),
        (valid_body.replace("\"qr_payload\":", "qr_payload:"), false),
    ] {
        let event =
            sign_and_receive(&custom_redact_settings, "k1", NOW, &body).unwrap().events.remove(0);
        assert!(!format!("{event:?}").contains("SECRET"), "{body}");
        assert_eq!(event.quarantine_reason.is_none(), readable);
        assert_eq!(build_test_source(SETTINGS).identify_event(event.payload).id, event.id);
    }
    let polled =
        Payload { span: 0..valid_body.len(), body: valid_body.into(), ..Payload::default() };
    assert!(
        !as_utf8(&build_test_source(SETTINGS).identify_event(polled).payload.body)
            .contains("SECRET")
    );
}

#[test]
fn literal_order_kind_needs_a_path() {
    let build_source = |api_table: &str| {
        let text = format!(
            "provider = 'paygate'\napi_url = 'http://127.0.0.1:9'\napi_key = 'k'\napi_secret = 's'\n\
             order = 'event.type == \"a\" ? [\"deposit\", event.id] : [\"refund\", event.id]'\n{api_table}"
        );
        Source::new("pay", toml::from_str(&text).unwrap()).map(drop)
    };
    let error = build_source("").unwrap_err();
    assert!(error.message.contains("add `refund` to `api.other_order_paths`"), "{error:?}");
    build_source("api.other_order_paths.refund = '/v1/pay/refunds'").unwrap();
}
