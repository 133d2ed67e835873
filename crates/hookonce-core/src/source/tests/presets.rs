//! Which events each preset classifies as duplicates, and which as new.

use super::*;

#[test]
fn every_preset_parses_its_sample() {
    for mut preset in Preset::list_all() {
        preset.settings.provider = None;
        preset.settings.signature =
            super::build_preset_source("token").settings().signature.clone();
        preset.settings.secret = super::build_preset_source("token").settings().secret.clone();
        preset.settings.confirm_orders = Some(false);
        let source = Source::new(preset.name, preset.settings).unwrap();
        let request = preset
            .sample
            .build_request(&[SampleEvent { id: 1, object: 2, time: to_timestamp(NOW) }], false);
        let event = TestRequest::from_body_signed_at(&source, request, NOW).receive_event(&source);
        assert_eq!(event.quarantine_reason, None, "{}", preset.name);
        assert!(!event.is_id_ambiguous && event.content.is_none(), "{}", preset.name);
        assert!(event.event_type.is_some(), "{}", preset.name);
        assert_eq!(event.object.is_some(), source.has_object(), "{}", preset.name);
        assert_eq!(event.kind.is_some(), source.has_kind(), "{}", preset.name);
        assert_eq!(event.time, source.settings().time.as_ref().map(|_| event.time.unwrap()));
        assert!(!as_utf8(&event.payload.body).contains('$'), "{}", preset.name);
    }
}

#[test]
fn retry_is_duplicate_but_other_event_in_same_second_is_not() {
    for source in build_shared_secret_sources() {
        let first = build_sample_request(&source, &[1], false).receive_event(&source);
        assert_eq!(
            first.id,
            build_sample_request(&source, &[1], true).receive_event(&source).id,
            "{}",
            source.name()
        );
        assert!(
            !is_duplicate(
                &first,
                &build_sample_request(&source, &[2], false).receive_event(&source)
            ),
            "{}",
            source.name()
        );
        if source.get_sample_template().has_batch_template() {
            let regrouped = build_sample_request(&source, &[2, 1, 3], true).receive_events(&source);
            let duplicate_flags: Vec<_> =
                regrouped.iter().map(|event| is_duplicate(&first, event)).collect();
            assert_eq!(duplicate_flags, [false, true, false], "{}", source.name());
        }
    }
}

#[test]
fn stored_payload_can_be_signed_again_and_has_no_credential() {
    for source in build_shared_secret_sources() {
        let request = build_sample_request(&source, &[1], false)
            .with_header("cookie", SECRET)
            .with_header("x-api-key", SECRET);
        let first = request.receive_event(&source);
        let Payload { headers, body, .. } = first.payload.clone();
        assert!(!headers.0.contains(SECRET) && !headers.0.contains("signature"), "{headers:?}");
        let forwarded_event =
            TestRequest::from_body_signed_at(&source, (headers, body), NOW).receive_event(&source);
        assert_eq!((forwarded_event.id, forwarded_event.event_type), (first.id, first.event_type));
        assert!(!format!("{source:?}{}", source.compute_fingerprint()).contains(SECRET));
    }
}

#[test]
fn replayed_request_with_new_id_is_duplicate() {
    for (provider, header) in [
        ("github", "x-github-delivery"),
        ("shopify", "x-shopify-webhook-id"),
        ("razorpay", "x-razorpay-event-id"),
        ("linear", "linear-delivery"),
        ("twilio", "i-twilio-idempotency-token"),
        ("woocommerce", "x-wc-webhook-delivery-id"),
    ] {
        let source = build_preset_source(provider);
        let mut captured = build_sample_request(&source, &[1], false);
        let first = captured.receive_event(&source);
        assert!(
            is_duplicate(
                &first,
                &captured.clone().with_header(header, "new").receive_event(&source)
            ),
            "{provider}"
        );
        captured.headers.remove(header);
        assert!(is_duplicate(&first, &captured.receive_event(&source)), "{provider}");
    }
    let source = build_preset_source("standard_webhooks");
    let mut doubled = build_sample_request(&source, &[1], false);
    let first = doubled.receive_event(&source);
    doubled.headers.append("webhook-id", "new".parse().unwrap());
    assert_eq!(doubled.receive_event(&source).id, first.id);
    assert!(doubled.with_header("svix-id", "new").submit_to_source(&source).is_err());
}

#[test]
fn replayed_signature_with_new_body_is_duplicate() {
    for (provider, from, to) in [
        ("mailgun", r#""id":"0"#, r#""id":"new"#),
        // Twilio signs names and values with nothing between them.
        ("twilio", "ApiVersion=2010", "ApiVersio=n2010"),
    ] {
        let source = build_preset_source(provider);
        let mut captured = build_sample_request(&source, &[1], false);
        captured.headers.remove("i-twilio-idempotency-token");
        let first = captured.receive_event(&source);
        captured.body = as_utf8(&captured.body).replace(from, to).into();
        let second = captured.receive_event(&source);
        assert!(first.id != second.id && is_duplicate(&first, &second), "{provider}");
    }
}

#[test]
fn same_body_with_different_topic_is_distinct_event() {
    for (provider, header) in
        [("shopify", "x-shopify-topic"), ("woocommerce", "x-wc-webhook-topic")]
    {
        let source = build_preset_source(provider);
        let request = build_sample_request(&source, &[1], false);
        let other = request
            .clone()
            .with_header(header, "orders.other")
            .with_header("x-shopify-webhook-id", "2");
        assert!(
            !is_duplicate(&request.receive_event(&source), &other.receive_event(&source)),
            "{provider}"
        );
    }
}

#[test]
fn events_sharing_a_non_unique_id_field_are_distinct() {
    for (provider, from, to) in [
        ("adyen", r#""success":"true""#, r#""success":"false""#),
        ("adyen", "CAPTURE", "REFUND"),
        ("2c2p", r#""0000""#, r#""4051""#),
        ("hubspot", r#""objectId":2"#, r#""objectId":3"#),
        ("lazada", "pending", "shipped"),
        ("lemon_squeezy", "order_created", "order_refunded"),
        ("paystack", "charge.success", "charge.dispute.create"),
        ("shopee", "READY_TO_SHIP", "SHIPPED"),
        ("telegram", r#""date":1"#, r#""date":2"#),
        ("xendit", "SUCCEEDED", "FAILED"),
        ("messenger", r#""text""#, r#""is_deleted":true,"text""#),
    ] {
        let source = build_preset_source(provider);
        let (headers, body) = source.generate_sample(1, to_timestamp(NOW));
        let changed = as_utf8(&body).replace(from, to).into();
        let event = |body| {
            TestRequest::from_body_signed_at(&source, (headers.clone(), body), NOW)
                .receive_event(&source)
        };
        let first = event(body);
        let second = event(changed);
        assert!(
            second.quarantine_reason.is_none() && !is_duplicate(&first, &second),
            "{provider} {to}"
        );
    }
}

#[test]
fn whatsapp_messages_statuses_and_other_changes_are_split() {
    let wrap =
        |change: &str| format!(r#"{{"entry":[{{"id":"1","time":5,"changes":[{change}]}}]}}"#);
    let value = |lists: &str| format!(r#"{{"field":"messages","value":{{"metadata":1,{lists}}}}}"#);
    let message = r#""messages":[{"id":"w","timestamp":"5","type":"text"}]"#;
    let sent = r#"{"id":"w","timestamp":"5","status":"sent"}"#;
    let read = r#"{"id":"w","timestamp":"5","status":"read"}"#;
    let template = r#"{"field":"template_update","value":{"event":"APPROVED"}}"#;
    let body =
        wrap(&format!("{},{template}", value(&format!(r#"{message},"statuses":[{sent},{read}]"#))));
    let source = build_preset_source("whatsapp");
    let events = TestRequest::from_signed_body(&source, &[], body).receive_events(&source);
    let types: Vec<_> = events.iter().map(|event| event.event_type.as_deref().unwrap()).collect();
    assert_eq!(types, ["message.text", "status.sent", "status.read", "template_update"]);
    let ids: Vec<_> = events.iter().map(|event| &event.id[..event.id.len().min(6)]).collect();
    assert_eq!(ids[..3], ["w", "w:sent", "w:read"]);
    assert_eq!(events[0].payload.body, wrap(&value(message)));
    assert_eq!(events[2].payload.body, wrap(&value(&format!(r#""statuses":[{read}]"#))));
    assert_eq!(
        (&events[3].quarantine_reason, as_utf8(&events[3].payload.body)),
        (&None, &*wrap(template))
    );
}

#[test]
fn forms_parse_as_maps_and_keep_their_bytes() {
    let slack = build_preset_source("slack");
    let form = [("content-type", "application/x-www-form-urlencoded")];
    for (body, expected) in [
        ("command=%2Forder&text=%E0%B8%82+a", "/order"),
        ("payload=%7B%22type%22%3A%22block_actions%22%7D", "block_actions"),
        (r#"{"event_id":"E=1","type":"sent by curl -d"}"#, "sent by curl -d"),
    ] {
        let event = TestRequest::from_signed_body(&slack, &form, body).receive_event(&slack);
        assert_eq!(event.event_type.unwrap(), expected);
        assert_eq!(event.payload.get_event_bytes(), body);
    }
}
