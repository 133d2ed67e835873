//! Requests and signatures that the providers published.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::*;

fn get_data_path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data").join(name)
}

fn read_json(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(get_data_path(name)).unwrap()).unwrap()
}

fn get_headers(request: &Value) -> Vec<(&str, &str)> {
    let headers = request["headers"].as_object().into_iter().flatten();
    headers.map(|(name, value)| (name.as_str(), value.as_str().unwrap())).collect()
}

#[test]
#[ignore = "needs ../shared/data"]
fn every_vector_gives_its_expected_result() {
    let mut vectors = read_json("vectors.json").as_array().unwrap().clone();
    vectors.extend(read_json("line/signature-vectors.json").as_array().unwrap().iter().map(
        |line| {
            json!({"provider": "line", "secret_or_key": line["secret"], "body": line["body"],
               "headers": {"x-line-signature": line["signature"]}, "valid": line["valid"]})
        },
    ));
    assert!(vectors.len() > 35);
    for vector in vectors {
        let settings = json!({"provider": vector["provider"], "secret": vector["secret_or_key"],
                              "public_url": vector["url"], "endpoint_id": vector["endpoint_id"]});
        let source = Source::new("test", serde_json::from_value(settings).unwrap()).unwrap();
        let request = TestRequest::new(&get_headers(&vector), vector["body"].as_str().unwrap());
        let now = to_timestamp(vector["now"].as_i64().unwrap_or(NOW));
        let result = source.receive_request(&request.as_request(), &SigningKeys::default(), now);
        assert_eq!(result.is_ok(), vector["valid"], "{vector}: {result:?}");
    }
}

#[test]
#[ignore = "needs ../shared/data"]
fn every_line_fixture_passes_once_given_ids() {
    let source = build_preset_source("line");
    let files: Vec<_> = std::fs::read_dir(get_data_path("line/webhooks")).unwrap().collect();
    assert!(files.len() > 20);
    for file in files {
        let mut request = read_json(file.unwrap().path().to_str().unwrap());
        let sent = request["events"].as_array_mut().unwrap();
        sent.iter_mut().enumerate().for_each(|(id, event)| event["webhookEventId"] = json!(id));
        let sent = sent.clone();
        let events = TestRequest::from_signed_body(&source, &[], format!("{request:#}"))
            .receive_events(&source);
        assert_eq!(events.len(), sent.len());
        for (event, sent) in events.iter().zip(sent) {
            assert_eq!(
                (&event.quarantine_reason, event.event_type.as_deref()),
                (&None, sent["type"].as_str())
            );
        }
    }
}

/// Each file's id, type and object are compared with its own fields, given as JSON pointers.
/// `#` is a hash of the content, and `-` is none.
#[test]
#[ignore = "needs ../shared/data"]
fn every_sample_is_identified() {
    const ADYEN: &str = "/notificationItems/0/NotificationRequestItem";
    const WHATSAPP: &str = "/entry/0/changes/0/value";
    let mut checked_count = 0;
    for file in std::fs::read_dir(get_data_path("payloads")).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        let Some((provider, _)) = name.split_once('.').filter(|_| name.ends_with(".json")) else {
            continue;
        };
        let (base, [id, event_type, object]) = match provider {
            "adyen" => {
                (ADYEN, ["/pspReference /eventCode /success", "/eventCode", "/pspReference"])
            }
            "github" if name.contains("issues") => ("", ["#", "push /action", "/issue/id"]),
            "github" => ("", ["#", "push", "-"]),
            "gitlab" => ("", ["#", "/object_kind", "/object_attributes/id"]),
            "hubspot" => (
                "/0",
                [
                    "/portalId /subscriptionId /eventId /objectId /occurredAt",
                    "/subscriptionType",
                    "/objectId",
                ],
            ),
            "mailgun" => {
                ("/event-data", ["/id /timestamp", "/event", "/message/headers/message-id"])
            }
            "omise" => ("", ["/id", "/key", "/data/id"]),
            "paddle" => ("", ["/event_id", "/event_type", "/data/id"]),
            "paystack" if name.contains("refund") => {
                ("", ["#", "/event", "/data/refund_reference"])
            }
            "paystack" => ("", ["#", "/event", "/data/id"]),
            "razorpay" => ("", ["#", "/event", "/payload/payment/entity/id"]),
            "sendgrid" => ("/0", ["/sg_event_id", "/event", "/sg_message_id"]),
            "shopify" => ("", ["x-shopify-webhook-id", "x-shopify-topic", "/id"]),
            "square" => ("", ["/event_id", "/type", "/data/id"]),
            "stripe" => ("", ["/id", "/type", "/data/object/id"]),
            "whatsapp" if name.contains("status") => (
                WHATSAPP,
                [
                    "/statuses/0/id /statuses/0/status",
                    "status /statuses/0/status",
                    "/statuses/0/id",
                ],
            ),
            "whatsapp" => {
                (WHATSAPP, ["/messages/0/id", "message /messages/0/type", "/messages/0/id"])
            }
            "woocommerce" => ("", ["x-wc-webhook-topic #", "x-wc-webhook-topic", "/id"]),
            _ => panic!("{name} has no expectation"),
        };
        let mut request = read_json(&format!("payloads/{name}"));
        if !name.ends_with(".request.json") {
            request = json!({"headers": {"x-github-event": "push"}, "body": request});
        }
        let body = request["body"].to_string();
        let part = |word: &str| match request["body"].pointer(&format!("{base}{word}")) {
            _ if word == "#" => identify::compute_sha256_hex(body.as_bytes()),
            Some(value) => value.as_str().map_or(value.to_string(), String::from),
            None => request["headers"][word].as_str().unwrap_or(word).into(),
        };
        let expect =
            |words: &str, separator| words.split(' ').map(part).collect::<Vec<_>>().join(separator);
        let by_token = "signature = { algorithm = 'token', header = 'x-token' }";
        let source = build_test_source(&format!("{}{by_token}", format_preset_settings(provider)));
        let event = TestRequest::from_signed_body(&source, &get_headers(&request), &body)
            .receive_event(&source);
        let actual = [event.id, event.event_type.unwrap(), event.object.unwrap_or("-".into())];
        assert_eq!(
            actual,
            [expect(id, ":"), expect(event_type, "."), expect(object, "")],
            "{name}"
        );
        assert_eq!(event.quarantine_reason, None, "{name}");
        checked_count += 1;
    }
    assert!(checked_count > 20);
}
