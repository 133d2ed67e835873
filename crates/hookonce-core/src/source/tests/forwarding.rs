//! A request that is signed again has every signature and header that a handler may read.

use aws_lc_rs::digest;
use serde_json::json;

use super::*;

/// Returns `request` as it is forwarded after being stored.
fn build_forwarded_request(source: &Source, request: &TestRequest) -> TestRequest {
    let Payload { headers, body, .. } = request.receive_event(source).payload;
    TestRequest::from_body_signed_at(source, (headers, body), NOW + 1)
}

fn get_header<'a>(request: &'a TestRequest, name: &str) -> &'a str {
    request.headers.get(name).map_or("", |value| value.to_str().unwrap())
}

#[test]
fn legacy_signature_is_generated_but_not_accepted() {
    let sha1 = |body: &str| {
        let tag = compute_hmac(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, SECRET.as_bytes(), body);
        format!("sha1={}", hex::encode(tag))
    };
    let plain = |body: &str| {
        hex::encode(digest::digest(&digest::SHA256, format!("{SECRET}{body}").as_bytes()))
    };
    for (provider, legacy_header, expected, current_header) in [
        ("github", "x-hub-signature", sha1 as fn(&str) -> String, "x-hub-signature-256"),
        ("messenger", "x-hub-signature", sha1, "x-hub-signature-256"),
        ("whatsapp", "x-hub-signature", sha1, "x-hub-signature-256"),
        ("hubspot", "x-hubspot-signature", plain, "x-hubspot-signature-v3"),
    ] {
        let source = build_preset_source(provider);
        let mut request =
            build_forwarded_request(&source, &build_sample_request(&source, &[1], false));
        assert_eq!(
            get_header(&request, legacy_header),
            expected(as_utf8(&request.body)),
            "{provider}"
        );
        request.headers.remove(current_header);
        assert!(request.submit_to_source(&source).is_err(), "{provider}");
    }
    for (provider, version) in [("hubspot", "v1"), ("hubspot_v1", "v1"), ("hubspot_v2", "v2")] {
        let request = build_sample_request(&build_preset_source(provider), &[1], false);
        assert_eq!(get_header(&request, "x-hubspot-signature-version"), version);
    }
    let send_only_settings =
        "secret = 's'\nid = 'event.id'\nsignature = { header = 'x', send_only = true }";
    assert!(
        try_build_source(send_only_settings)
            .unwrap_err()
            .message
            .contains("nothing is accepted unverified")
    );
}

#[test]
fn legacy_signature_diagnoses_url_mismatch() {
    let request = build_sample_request(&build_preset_source("hubspot"), &[1], false);
    let misconfigured = build_test_source(
        &format_preset_settings("hubspot").replace("shop.example", "other.example"),
    );
    let diagnosis = misconfigured
        .diagnose_rejection(
            &request.as_request(),
            &request.submit_to_source(&misconfigured).unwrap_err(),
            to_timestamp(NOW),
        )
        .unwrap();
    assert!(diagnosis.contains("signed for another URL"), "{diagnosis}");
}

#[test]
fn gitlab_token_header_never_contains_signing_key() {
    for (secrets, token) in [
        (
            "['whsec_bmV3LXNpZ25pbmcta2V5', 'whsec_b2xkLXNpZ25pbmcta2V5', 'plain token of the tests']",
            "plain token of the tests",
        ),
        ("['whsec_bmV3LXNpZ25pbmcta2V5', 'whsec_b2xkLXNpZ25pbmcta2V5']", ""),
    ] {
        let request = build_sample_request(
            &build_test_source(&format!("provider = 'gitlab'\nsecret = {secrets}")),
            &[1],
            false,
        );
        assert_eq!(get_header(&request, "x-gitlab-token"), token);
        request.receive_event(&build_test_source(
            "provider = 'gitlab'\nsecret = 'whsec_bmV3LXNpZ25pbmcta2V5'",
        ));
    }
}

#[test]
fn mailgun_parent_signature_is_accepted_and_renewed_but_not_added() {
    let signature = |time: i64| {
        hex::encode(compute_hmac(hmac::HMAC_SHA256, SECRET.as_bytes(), &format!("{time}t")))
    };
    let body = json!({"event-data": {"id": "a", "timestamp": 1, "event": "opened"}, "signature":
        {"timestamp": NOW.to_string(), "token": "t", "signature": "00", "parent-signature": signature(NOW)}});
    let mailgun = build_preset_source("mailgun");
    let request = build_forwarded_request(&mailgun, &TestRequest::new(&[], body.to_string()));
    assert!(
        as_utf8(&request.body).contains(&format!(r#""parent-signature":"{}""#, signature(NOW + 1)))
    );
    assert!(!as_utf8(&build_sample_request(&mailgun, &[1], false).body).contains("parent"));
}

#[test]
fn headers_are_forwarded_under_received_aliases() {
    for (provider, canonical, alias) in
        [("standard_webhooks", "webhook-", "svix-"), ("shopify", "x-shopify-", "shopify-")]
    {
        let source = build_preset_source(provider);
        let mut request = build_sample_request(&source, &[1], false);
        let renamed = request.headers.iter().map(|(name, value)| {
            (name.as_str().replace(canonical, alias).parse().unwrap(), value.clone())
        });
        request.headers = renamed.collect();
        let mut forwarded_request = build_forwarded_request(&source, &request);
        let names: Vec<_> = forwarded_request.headers.keys().cloned().collect();
        for name in names.iter().filter(|name| name.as_str().starts_with(canonical)) {
            forwarded_request.headers.remove(name);
        }
        assert_eq!(
            forwarded_request.receive_event(&source).id,
            request.receive_event(&source).id,
            "{provider}"
        );
    }
    assert_ne!(
        get_header(
            &build_sample_request(&build_preset_source("standard_webhooks"), &[1], false),
            "svix-signature"
        ),
        ""
    );
}

#[test]
fn sender_retry_count_header_is_not_forwarded() {
    for (provider, name) in [("slack", "x-slack-retry-num"), ("square", "square-retry-number")] {
        let source = build_preset_source(provider);
        let request = build_sample_request(&source, &[1], true).with_header(name, "1");
        assert_eq!(request.receive_event(&source).payload.headers.get(name), Some("1"));
        assert_eq!(get_header(&build_forwarded_request(&source, &request), name), "");
    }
}

#[test]
fn twilio_signature_with_port_or_sha256_is_accepted() {
    let with_port = URL.replace(".example/", ".example:443/");
    for (algorithm, url) in
        [(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, &*with_port), (hmac::HMAC_SHA256, URL)]
    {
        let tag = compute_hmac(algorithm, SECRET.as_bytes(), &format!("{url}BodyhiMessageSidSM1"));
        let headers = [("x-twilio-signature", &*Encoding::Base64.encode_bytes(&tag))];
        let event = TestRequest::new(&headers, "MessageSid=SM1&Body=hi")
            .receive_event(&build_preset_source("twilio"));
        assert_eq!(event.object.unwrap(), "SM1");
    }
}
