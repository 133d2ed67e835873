//! Custom `[sources.x]` tables.

use super::*;

const BASE_SETTINGS: &str = "secret = 's'\nid = 'event.id'\n";

#[test]
fn validation_errors_name_key_and_remedy() {
    let with_signature = |signature: &str| format!("{BASE_SETTINGS}signature = {{ {signature} }}");
    for (settings, key, remedy) in [
        ("provider = 'strip'".into(), "provider", "stripe"),
        (BASE_SETTINGS.into(), "provider", "describe the sender's `signature`"),
        ("provider = 'line'".into(), "secret", "set `secret`"),
        ("provider = 'line'\nsecret = []".into(), "secret", "set `secret`"),
        ("provider = 'token'\nsecret = ['token-of-the-tests', ' ']".into(), "secret", "empty"),
        (
            "provider = 'standard_webhooks'\nsecret = 'whsec_'".into(),
            "secret",
            "`whsec_` followed by base64",
        ),
        ("provider = 'adyen'\nsecret = 'xyz'".into(), "secret", "must be hex"),
        ("provider = 'discord'\nsecret = 'abcd'".into(), "secret", "a public key in hex"),
        ("provider = 'square'\nsecret = 's'".into(), "public_url", "this sender signs it"),
        (
            "provider = 'square'\nsecret = 's'\npublic_url = 'shop.example'".into(),
            "public_url",
            "in full",
        ),
        ("provider = 'lazada'\nsecret = 's'".into(), "app_key", "set `app_key`"),
        ("provider = 'paygate'".into(), "api_url", "signing keys"),
        (
            "provider = 'paygate'\napi_url = 'http://127.0.0.1:1'".into(),
            "api_key",
            "confirm_orders = false",
        ),
        (
            "provider = 'line'\nsecret = 's'\nconfirm_orders = true".into(),
            "confirm_orders",
            "no orders",
        ),
        ("provider = 'line'\nsecret = 's'\nversion = 'event.v'".into(), "version", "set `object`"),
        ("provider = 'line'\nsecret = 's'\nid = 'hook.id'".into(), "id", "not available"),
        (
            "provider = 'line'\nsecret = 's'\nsplit = 'request.a.map(x, x)'".into(),
            "split",
            "as a path",
        ),
        (
            "provider = 'line'\nsecret = 's'\ncheck = ['true', 'evnt.a']".into(),
            "",
            "unknown name `evnt`",
        ),
        ("provider = 'line'\nsecret = 's'\nack = { status = 302 }".into(), "ack", "200 to 299"),
        ("secret = 's'\nsignature = { header = 'a' }".into(), "id", "unique"),
        (with_signature("heder = 'a'"), "", "unknown field `heder`"),
        (with_signature("encoding = 'hex'"), "signature", "which `header`"),
        (with_signature("header = 'a', signed = '{bdy}'"), "signature", "no placeholder {bdy}"),
        (with_signature("header = 'a', signed = 'body'"), "signature", "covers nothing"),
        (with_signature("header = 'a', format = 'sha256='"), "signature", "write `format`"),
        (
            with_signature("header = 'a', format = '{key_id}{signature}'"),
            "signature",
            "write `format`",
        ),
        (with_signature("header = 'a', signed = '{timestamp}{body}'"), "signature", "comes from"),
        (with_signature("header = 'a', timestamp_header = 't'"), "signature", "not signed"),
        (with_signature("field = 'a'"), "signature", "cannot cover {body}"),
    ] {
        let settings: String = settings;
        let error = try_build_source(&settings).unwrap_err();
        assert!(error.key == key && error.message.contains(remedy), "{settings}: {error:?}");
    }
}

#[test]
fn positional_format_accepts_unix_and_rfc3339_timestamps() {
    let date = to_timestamp(NOW).to_string();
    for (format, rfc3339, time) in [
        ("{timestamp}.{signature}", false, &NOW.to_string()),
        ("hmac;1;{timestamp};{signature}", false, &NOW.to_string()),
        ("v1={signature},{timestamp}", false, &NOW.to_string()),
        ("{timestamp}:{signature}", true, &date),
        ("{signature} at {timestamp}", true, &date),
    ] {
        let scheme = format!("header = 'a', signed = '{{timestamp}}{{body}}', format = '{format}'");
        let source = |rfc3339| {
            build_test_source(&format!(
                "{BASE_SETTINGS}signature = {{ {scheme}, rfc3339 = {rfc3339} }}"
            ))
        };
        let tag = hex::encode(compute_hmac(hmac::HMAC_SHA256, b"s", &format!("{time}{{}}")));
        let header = format.replace("{timestamp}", time).replace("{signature}", &tag);
        assert_eq!(TestRequest::from_signed_body(&source(rfc3339), &[], "{}").headers["a"], header);
        let request = TestRequest::new(&[("a", &header)], "{}");
        request.receive_event(&source(rfc3339));
        assert!(matches!(
            request.submit_to_source(&source(!rfc3339)),
            Err(VerificationError::UnreadableTime(_))
        ));
        let late = source(rfc3339).verify_signature(
            &request.as_request(),
            &SigningKeys::default(),
            to_timestamp(NOW + 301),
        );
        assert!(matches!(late, Err(VerificationError::ClockSkew { .. })));
        for truncated in [&header[1..], &header[..header.len() - 1], ""] {
            assert!(
                TestRequest::new(&[("a", truncated)], "{}")
                    .submit_to_source(&source(rfc3339))
                    .is_err(),
                "{truncated}"
            );
        }
    }
}

#[test]
fn signature_may_contain_its_separator() {
    let scheme = "header = 'a', signed = '{timestamp}{body}', format = '{timestamp}-{signature}'";
    let source = build_test_source(&format!(
        "{BASE_SETTINGS}signature = {{ {scheme}, encoding = 'base64url' }}"
    ));
    for id in 0..30 {
        TestRequest::from_signed_body(&source, &[], format!(r#"{{"id":{id}}}"#))
            .receive_event(&source);
    }
}

#[test]
fn misconfigured_scheme_is_diagnosed() {
    let scheme = "header = 'a', signed = '{timestamp}{body}', timestamp_header = 't'";
    let source = |extra_settings: &str| {
        build_test_source(&format!("{BASE_SETTINGS}signature = {{ {scheme}{extra_settings} }}"))
    };
    for (sender_settings, remedy) in [
        (", milliseconds = true", "`milliseconds = true`"),
        (", algorithm = 'hmac-sha512'", r#"`algorithm = "hmac-sha512"`"#),
        (", encoding = 'base64'", r#"`encoding = "base64"`"#),
    ] {
        let request = TestRequest::from_signed_body(&source(sender_settings), &[], "{}");
        let misconfigured = source("");
        let diagnosis = misconfigured
            .diagnose_rejection(
                &request.as_request(),
                &request.submit_to_source(&misconfigured).unwrap_err(),
                to_timestamp(NOW),
            )
            .unwrap();
        assert!(diagnosis.contains(remedy), "{diagnosis}");
    }
}

#[test]
fn versioned_source_requires_version_for_object() {
    let source = build_test_source(
        "provider = 'token'\nsecret = 'token-of-the-tests'\nkind = 'event.k'\nobject = 'event.o'\nversion = 'event.v'",
    );
    for (fields, object, expected_reason) in [
        (r#""k":"a","o":7,"v":[5,"2027-01-02T00:00:00Z"]"#, Some("7"), None),
        (r#""k":"a""#, None, None),
        (r#""o":null,"v":"x""#, None, None),
        (r#""k":"a","o":7"#, Some("7"), Some("`version`")),
        (r#""k":"a","o":7,"v":null"#, Some("7"), Some("`version`")),
        (r#""o":7,"v":1"#, Some("7"), Some("`kind`")),
        (r#""k":"a","o":{},"v":1"#, None, Some("`object`")),
        (&format!(r#""k":"a","o":"{}","v":1"#, "x".repeat(5000)), None, Some("longer than")),
    ] {
        let event = TestRequest::from_signed_body(&source, &[], format!(r#"{{"id":1,{fields}}}"#))
            .receive_event(&source);
        assert_eq!(event.object.as_deref(), object, "{fields}");
        assert_eq!(event.quarantine_reason.is_some(), expected_reason.is_some(), "{fields}");
        assert!(
            event.quarantine_reason.unwrap_or_default().contains(expected_reason.unwrap_or("")),
            "{fields}"
        );
    }
}

#[test]
fn redaction_applies_to_forms_and_headers() {
    let source = build_test_source(
        "provider = 'token'\nsecret = 'token-of-the-tests'\nredact = ['pin', 'x-pin']",
    );
    let form = "id=1&p%69n=SECRET&card%5Bpin%5D=SECRET&j=%7B%22pin%22%3A%22SECRET%22%7D&k=%7Bpin:SECRET&a=%20";
    let headers = [("content-type", "application/x-www-form-urlencoded"), ("x-pin", "SECRET")];
    let event = TestRequest::from_signed_body(&source, &headers, form).receive_event(&source);
    assert_eq!(
        event.payload.body,
        "id=1&p%69n=&card%5Bpin%5D=&j=%7B%22pin%22%3A%22%22%7D&k=&a=%20"
    );
    assert!(!format!("{event:?}").contains("SECRET"));
}

#[test]
fn credential_like_header_is_stored_only_if_referenced() {
    let source = build_test_source(
        r#"
        secret = 's'
        id = '[event.authorization, headers["x-event-key"], headers.?key]'
        type = '"x-test-token" in headers ? "test" : event.cookie_name'
        signature = { header = 'x-sig', signed = '{header:X-Nonce-Token}{body}' }"#,
    );
    let names = ["authorization", "cookie", "key", "x-event-key", "x-nonce-token", "x-test-token"];
    let event = TestRequest::from_signed_body(&source, &names.map(|name| (name, "1")), "{}")
        .receive_event(&source);
    let kept: Vec<_> =
        names.iter().filter(|name| event.payload.headers.get(name).is_some()).collect();
    assert_eq!(kept, [&"key", &"x-event-key", &"x-nonce-token", &"x-test-token"]);
}

#[test]
fn custom_scheme_guards_unsigned_id_by_default() {
    let settings = "secret = 's'\nid = 'headers[\"x-id\"]'\nsplit = 'items'\nsignature = { header = 'x-sig' }\n";
    let guards = |settings: &str| {
        let source = build_test_source(settings);
        let events =
            TestRequest::from_signed_body(&source, &[("x-id", "1")], r#"{"items":[{},{}]}"#)
                .receive_events(&source);
        events.into_iter().map(|event| event.guard).collect::<Vec<_>>()
    };
    let [Some(first), Some(second)] = &guards(settings)[..] else { panic!("no guards") };
    assert_ne!(first, second);
    assert_eq!(guards(&format!("{settings}guard = false")), [None, None]);
}

#[test]
fn outbound_signature_matches_published_vector() {
    use crate::setting_values::{Secret, Secrets};
    let secrets = ["whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "whsec_AAAA"].map(Secret::new);
    let signer = standard_webhooks::Signer::new(&Secrets(secrets.into())).unwrap();
    let signed =
        signer.sign_message("msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, br#"{"test": 2432232314}"#);
    assert!(signed.starts_with("v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE= v1,"));
    assert!(
        standard_webhooks::Signer::new(&Secrets(vec![Secret::new("whsec_not base64")])).is_err()
    );
}

#[test]
fn api_and_keys_urls_require_https_for_public_hosts() {
    let paygate = |urls: &str| {
        try_build_source(&format!("provider = 'paygate'\nconfirm_orders = false\n{urls}"))
    };
    for url in
        ["https://gateway.example", "http://127.0.0.1:9100", "http://[::1]", "http://sandbox"]
    {
        assert!(paygate(&format!("api_url = '{url}'")).is_ok(), "{url}");
    }
    for urls in [
        "api_url = 'http://gateway.example'",
        "keys_url = 'http://192.0.2.1/keys'",
        "api_url = 'http://gateway.example'\nkeys_url = 'https://gateway.example/keys'",
    ] {
        assert!(format!("{:?}", paygate(urls).unwrap_err()).contains("use https"), "{urls}");
    }
}
