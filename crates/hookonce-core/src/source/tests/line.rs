use super::*;

fn build_line_source() -> Source {
    build_test_source("provider = 'line'\nsecret = '8c570fa6dd201bb328f1c1eac23a96d8'")
}

fn receive_batch(events: &[&str]) -> Vec<Event> {
    let body =
        format!("{{\"destination\":\"U1\", \"events\":[{}],\"z\":2.50}}\r\n", events.join(" , "));
    TestRequest::from_signed_body(&build_line_source(), &[], body)
        .receive_events(&build_line_source())
}

#[test]
fn published_vector_is_accepted_with_no_events() {
    let body = r#"{"destination":"U8e742f61d673b39c7fff3cecb7536ef0","events":[]}"#;
    let headers = [("X-Line-Signature", "GhRKmvmHys4Pi8DxkF4+EayaH0OqtJtaZxgTD9fMDLs=")];
    let received = TestRequest::new(&headers, body).submit_to_source(&build_line_source()).unwrap();
    assert!(received.events.is_empty());
    assert_eq!(received.response.status(), 200);
    assert_eq!(
        TestRequest::new(&headers, format!("{body}\n"))
            .submit_to_source(&build_line_source())
            .unwrap_err(),
        VerificationError::Mismatch
    );
    assert_eq!(
        TestRequest::new(&[], body)
            .submit_to_source(&build_line_source())
            .unwrap_err()
            .get_status(),
        401
    );
}

#[test]
fn invalid_events_keep_their_bytes_and_do_not_fail_their_batch() {
    let raw_events = [
        r#"{"webhookEventId":"a", "type":"message","text":"ขอบคุณ \uD83D\uDE4F"}"#,
        r#"{"webhookEventId":"e\u00001","type":"hologram","text":"cut \ud83d"}"#,
        r#"{"webhookEventId":null,"n":1}"#,
        r#"{"webhookEventId":null,"n":2}"#,
        r#"7"#,
        r#"{"webhookEventId":9007199254740993}"#,
        r#"{"webhookEventId":1234567890123456789012345678901234567890}"#,
    ];
    let events = receive_batch(&raw_events);
    for (event, raw_event) in events.iter().zip(raw_events) {
        assert_eq!(event.payload.get_event_bytes(), raw_event);
        let expected_body = format!(r#"{{"destination":"U1", "events":[{raw_event}],"z":2.50}}"#);
        assert_eq!(event.payload.body, expected_body);
        assert_eq!(build_line_source().identify_event(event.payload.clone()).id, event.id);
    }
    let valid_ids: Vec<_> =
        events.iter().filter(|e| e.quarantine_reason.is_none()).map(|e| &e.id).collect();
    assert_eq!(
        valid_ids,
        ["a", "e\x001", "9007199254740993", "1234567890123456789012345678901234567890"]
    );
    assert_ne!(events[2].id, events[3].id);
    assert!(events[2].quarantine_reason.as_ref().unwrap().contains("`id`"));
}

#[test]
fn single_event_keeps_request_body_unchanged() {
    let body = "{ \"events\" : [\n {\"webhookEventId\":\"a\",\"timestamp\":1798900000123}\n] }\r\n";
    let event = TestRequest::from_signed_body(&build_line_source(), &[], body)
        .receive_event(&build_line_source());
    assert_eq!(event.payload.body, body);
    assert_eq!(event.time.unwrap().as_millisecond(), 1_798_900_000_123);
    assert_eq!(event.guard, None);
}

#[test]
fn signed_body_with_unexpected_structure_is_quarantined() {
    for body in ["", "not json", "{}", r#"{"events":null}"#, "\u{feff}{", "a=b"] {
        let event = TestRequest::from_signed_body(&build_line_source(), &[], body)
            .receive_event(&build_line_source());
        assert!(event.quarantine_reason.is_some(), "{body}");
        assert_eq!(event.payload.body, body);
    }
}

#[test]
fn batch_over_limit_is_quarantined_unsplit() {
    let too_many_events = format!(r#"{{"events":[{}1]}}"#, "1,".repeat(split::EVENTS_MAX));
    let too_many_bytes =
        format!(r#"{{"pad":"{}","events":[{}1]}}"#, "x".repeat(1 << 20), "1,".repeat(70));
    for (body, cause) in [(too_many_events, "50000 events"), (too_many_bytes, "64 MiB")] {
        let event = TestRequest::from_signed_body(&build_line_source(), &[], &body)
            .receive_event(&build_line_source());
        assert!(event.quarantine_reason.unwrap().contains(cause));
        assert!(event.payload.body == body);
    }
}

#[test]
fn unsend_blanks_every_member_of_a_message_except_its_id_and_type() {
    let message = r#"{ "id":"7", "stickerId":"1", "t\u0065xt":"cut \ud83d", "future":{"id":"a","type":"b"}, "type":"sticker" }"#;
    let events = receive_batch(&[&format!(
        r#"{{"type":"message","message":{message},"webhookEventId":"a"}}"#
    )]);
    let expected = r#"{"type":"message","message":{"id":"7","stickerId":"","text":"","future":"","type":"sticker"},"webhookEventId":"a"}"#;
    assert_eq!(build_line_source().erase_content(&events[0].payload).get_event_bytes(), expected);
}

#[test]
fn unsend_identifies_message_to_erase() {
    let events = receive_batch(&[
        r#"{"webhookEventId":"a","message":{"id":"7","type":"text","text":"my address"}}"#,
        r#"{"webhookEventId":"b","unsend":{"messageId":"7"}}"#,
    ]);
    let subjects = events.iter().map(|event| event.subject.clone().unwrap());
    let subjects: Vec<_> = subjects.map(|subject| (subject.id, subject.withdrawn)).collect();
    assert_eq!(subjects, [("7".into(), false), ("7".into(), true)]);
    let erased = build_line_source().erase_content(&events[0].payload);
    let expected = r#"{"webhookEventId":"a","message":{"id":"7","type":"text","text":""}}"#;
    assert_eq!(erased.get_event_bytes(), expected);
    assert_eq!(build_line_source().identify_event(erased).id, "a");
}
