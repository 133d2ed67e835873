//! Which signatures each preset accepts.

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};

use super::*;

#[test]
fn forged_and_unsigned_requests_are_rejected_but_rotated_secret_is_accepted() {
    let other = "ffeeddccbbaa99887766554433221100";
    for source in build_shared_secret_sources() {
        let settings = format_preset_settings(source.name());
        let forged = build_sample_request(
            &super::build_test_source(&settings.replace(SECRET, other)),
            &[1],
            false,
        );
        assert_eq!(
            forged.submit_to_source(&source).unwrap_err().get_reason(),
            "wrong_signature",
            "{}",
            source.name()
        );
        let rotating =
            settings.replace(&format!("'{SECRET}'"), &format!("['{SECRET}', '{other}']"));
        assert!(
            forged.submit_to_source(&super::build_test_source(&rotating)).is_ok(),
            "{}",
            source.name()
        );
        let unsigned = TestRequest::new(&[], source.generate_sample(1, to_timestamp(NOW)).1);
        assert_eq!(
            unsigned.submit_to_source(&source).unwrap_err().get_status(),
            401,
            "{}",
            source.name()
        );
    }
}

#[test]
fn request_with_one_forged_adyen_item_is_rejected() {
    let source = build_preset_source("adyen");
    let mut request = build_sample_request(&source, &[1, 2], false);
    assert_eq!(request.submit_to_source(&source).unwrap().response.body(), "[accepted]");
    request.body = as_utf8(&request.body).replace("0000000000000002", "0000000000000003").into();
    assert_eq!(request.submit_to_source(&source).unwrap_err(), VerificationError::Mismatch);
    let empty = TestRequest::new(&[], r#"{"notificationItems":[]}"#);
    assert_eq!(empty.submit_to_source(&source).unwrap_err().get_status(), 401);
}

#[test]
fn signatures_built_from_provider_docs_are_accepted() {
    let body = r#"{"a":1}"#;
    let time = &NOW.to_string();
    let sha256 =
        |message: &str| hex::encode(compute_hmac(hmac::HMAC_SHA256, SECRET.as_bytes(), message));
    let decoded = Encoding::Base64.decode_text(SECRET).unwrap();
    let omise = hex::encode(compute_hmac(hmac::HMAC_SHA256, &decoded, &format!("{time}.{body}")));
    for (provider, header, value) in [
        ("gitlab", "x-gitlab-token", SECRET.into()),
        ("lazada", "authorization", sha256(&format!("1042{body}"))),
        ("lemon_squeezy", "x-signature", sha256(body)),
        ("linear", "linear-signature", sha256(body)),
        ("messenger", "x-hub-signature-256", format!("sha256={}", sha256(body))),
        ("omise", "omise-signature", format!("{},{omise}", sha256("the old secret's"))),
        (
            "paystack",
            "x-paystack-signature",
            hex::encode(compute_hmac(hmac::HMAC_SHA512, SECRET.as_bytes(), body)),
        ),
        ("shopee", "authorization", sha256(&format!("{URL}|{body}"))),
        ("telegram", "x-telegram-bot-api-secret-token", SECRET.into()),
        ("token", "authorization", format!("bearer {SECRET}")),
        ("whatsapp", "x-hub-signature-256", format!("sha256={}", sha256(body))),
        ("xendit", "x-callback-token", SECRET.into()),
        ("zoom", "x-zm-signature", format!("v0={}", sha256(&format!("v0:{time}:{body}")))),
    ] {
        let times = [("omise-signature-timestamp", &**time), ("x-zm-request-timestamp", time)];
        TestRequest::new(&times, body)
            .with_header(header, &value)
            .receive_event(&build_preset_source(provider));
    }
    let signature = Encoding::Base64.encode_bytes(&compute_hmac(hmac::HMAC_SHA256, b"a&b<'", body));
    let woocommerce = build_test_source("provider = 'woocommerce'\nsecret = 'a&amp;b&lt;&#039;'");
    TestRequest::new(&[("x-wc-webhook-signature", &signature)], body).receive_event(&woocommerce);
}

#[test]
fn timestamp_tolerance_applies_in_both_directions() {
    for (provider, seconds) in
        [("stripe", 300), ("hubspot", 300), ("linear", 60), ("mailgun", 86_400)]
    {
        let source = build_preset_source(provider);
        let outcome = |skew| {
            let request = TestRequest::from_body_signed_at(
                &source,
                source.generate_sample(1, to_timestamp(NOW)),
                NOW + skew,
            );
            request.submit_to_source(&source).map(drop).map_err(|error| error.get_reason())
        };
        assert_eq!([outcome(2), outcome(seconds), outcome(-seconds)], [Ok(()); 3], "{provider}");
        assert_eq!([outcome(seconds + 1), outcome(-seconds - 1)], [Err("clock_skew"); 2]);
    }
}

#[test]
fn one_valid_signature_among_several_is_accepted() {
    for (provider, header, separator, invalid) in [
        ("stripe", "stripe-signature", ",", "v1=00ff,v1=zz,v0=,junk"),
        ("paddle", "paddle-signature", ";", "h1=00ff;h1"),
        ("omise", "omise-signature", ",", "00ff, zz"),
        ("standard_webhooks", "webhook-signature", " ", "v1,AAAA v1,!! v1a,AAAA v9"),
    ] {
        let source = build_preset_source(provider);
        let mut request = build_sample_request(&source, &[1], false);
        request.headers.remove("svix-signature");
        let valid = request.headers[header].to_str().unwrap();
        for list in [[valid, invalid], [invalid, valid]] {
            request.clone().with_header(header, &list.join(separator)).receive_event(&source);
        }
        assert_eq!(
            request
                .clone()
                .with_header(header, invalid)
                .submit_to_source(&source)
                .unwrap_err()
                .get_status(),
            401
        );
    }
}

#[test]
fn signed_url_is_derived_from_public_url() {
    let hubspot = build_preset_source("hubspot");
    let (headers, body) = hubspot.generate_sample(1, to_timestamp(NOW));
    let SignedWebhook { headers, body, .. } =
        hubspot.sign_request(body, &headers, &format!("{URL}?to=a@b"), to_timestamp(NOW)).unwrap();
    let mut request = TestRequest { headers, body, query: "to=a%40b".into() }
        .with_header("host", "10.0.0.1:8080");
    request.receive_event(&hubspot);
    request.query = "to=c%40b".into();
    assert!(request.submit_to_source(&hubspot).unwrap_err().to_string().contains("`public_url`"));
}

#[test]
fn public_key_is_not_used_as_shared_secret_or_for_older_scheme() {
    let key = Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap();
    let public = Encoding::Base64.encode_bytes(key.public_key().as_ref());
    let settings = format!("provider = 'standard_webhooks'\nsecret = 'whpk_{public}'\n");
    let message = format!("m.{NOW}.{{}}");
    let build_request = |version: &str, signature: &[u8]| {
        let signature = format!("{version},{}", Encoding::Base64.encode_bytes(signature));
        TestRequest::new(
            &[
                ("svix-id", "m"),
                ("svix-timestamp", &NOW.to_string()),
                ("svix-signature", &signature),
            ],
            "{}",
        )
    };
    let v1a = build_request("v1a", key.sign(message.as_bytes()).as_ref());
    assert_eq!(v1a.receive_event(&build_test_source(&settings)).id, "m");
    assert!(
        v1a.submit_to_source(&build_test_source(&format!("{settings}endpoint_id = 'ep'"))).is_err()
    );
    let confused =
        build_request("v1", &compute_hmac(hmac::HMAC_SHA256, key.public_key().as_ref(), &message));
    assert!(confused.submit_to_source(&build_test_source(&settings)).is_err());
    assert!(!build_test_source(&settings).can_sign());
}
