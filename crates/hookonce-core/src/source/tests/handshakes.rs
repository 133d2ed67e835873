//! The requests with which providers test an endpoint.

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};

use super::*;

#[test]
fn handshake_returns_response_and_no_events() {
    let get_response = |provider: &str, test_request: TestRequest| {
        let received = test_request
            .submit_to_source(&build_preset_source(provider))
            .map_err(|error| error.get_status().as_u16())?;
        assert!(received.events.is_empty());
        Ok::<_, u16>(as_utf8(received.response.body()).to_owned())
    };
    let slack = r#"{"type":"url_verification","challenge":"abc"}"#;
    assert_eq!(
        get_response(
            "slack",
            TestRequest::from_signed_body(&build_preset_source("slack"), &[], slack)
        )
        .unwrap(),
        "abc"
    );
    assert_eq!(get_response("slack", TestRequest::new(&[], slack)), Err(401));
    assert_eq!(get_response("slack", TestRequest::new(&[], "token=t&ssl_check=1")).unwrap(), "");
    assert_eq!(
        get_response("slack", TestRequest::new(&[], r#"{"text":"&ssl_check=1&"}"#)),
        Err(401)
    );
    let zoom = r#"{"event":"endpoint.url_validation","payload":{"plainToken":"abc"}}"#;
    let response_body = get_response(
        "zoom",
        TestRequest::from_signed_body(&build_preset_source("zoom"), &[], zoom),
    )
    .unwrap();
    let signed = hex::encode(compute_hmac(hmac::HMAC_SHA256, SECRET.as_bytes(), "abc"));
    let expected = serde_json::json!({"plainToken": "abc", "encryptedToken": signed});
    assert_eq!(serde_json::from_str::<serde_json::Value>(&response_body).unwrap(), expected);
    assert_eq!(get_response("zoom", TestRequest::new(&[], zoom)), Err(401));
    assert_eq!(get_response("woocommerce", TestRequest::new(&[], "webhook_id=3")).unwrap(), "");
    assert_eq!(get_response("woocommerce", TestRequest::new(&[], "webhook_id=3&id=1")), Err(401));

    let get = |provider, query| {
        let test_request = TestRequest::new(&[], "");
        let request = Request { method: &Method::GET, query, ..test_request.as_request() };
        let received = build_preset_source(provider).receive_request(
            &request,
            &SigningKeys::default(),
            to_timestamp(NOW),
        );
        received
            .map(|received| received.response.into_body())
            .map_err(|error| error.get_status().as_u16())
    };
    let subscribe = "hub.mode=subscribe&hub.verify_token=chosen-verify-token&hub.challenge=42";
    assert_eq!(get("whatsapp", subscribe).unwrap(), "42");
    assert_eq!(
        get("messenger", "hub.mode=subscribe&hub.verify_token=x&hub.challenge=42"),
        Err(403)
    );
    assert_eq!(get("line", subscribe), Err(405));
}

#[test]
fn standard_challenge_response_matches_published_vector() {
    let settings =
        "provider = 'standard_webhooks'\nsecret = 'whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw'";
    let test_request = TestRequest::new(
        &[("webhook-challenge", "0njH7N3kV5eXPB+/eh+eoA2Ahvz2JgNp0iC/BLOl6yM=")],
        "{}",
    );
    let v2a = "provider = 'standard_webhooks'\nendpoint_id = 'ep_2fVZdC8Kx9TR4ZoCqHWt3NnLgRb'\n\
               secret = 'whpk_uWKK13PfwqyOgrqT0OrWKcS2uVD7e89+oUKnkoPjx7w='";
    for (settings, expected) in [
        (settings, "v1,2WoO4Z1kjgoudcvk4PX/8LDD6FNJDEUHMtYqZpNx/FA="),
        (v2a, "v2a,t0RDFhzk7OtVzgvMsjuXnodSWuby2BVX+zPqw2/ksUk="),
    ] {
        let received = test_request.submit_to_source(&build_test_source(settings)).unwrap();
        assert!(received.events.is_empty());
        assert_eq!(received.response.headers()["webhook-challenge-response"], expected);
    }
}

#[test]
fn discord_gets_204_for_pings_and_events_and_401_for_its_bad_signatures() {
    let key = Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap();
    let source = build_test_source(&format!(
        "provider = 'discord'\nsecret = '{}'",
        hex::encode(key.public_key())
    ));
    let send = |body: &str, signed: &str| {
        let signature = hex::encode(key.sign(format!("{NOW}{signed}").as_bytes()));
        let headers =
            [("x-signature-timestamp", &*NOW.to_string()), ("x-signature-ed25519", &signature)];
        let received = TestRequest::new(&headers, body)
            .submit_to_source(&source)
            .map_err(|error| error.get_status().as_u16())?;
        assert!(received.response.headers().contains_key("content-type"));
        Ok::<_, u16>((received.response.status().as_u16(), received.events.len()))
    };
    let ping = r#"{"type":0}"#;
    let event = r#"{"type":1,"event":{"type":"X"}}"#;
    assert_eq!(
        [send(ping, ping), send(event, event), send(ping, event)],
        [Ok((204, 0)), Ok((204, 1)), Err(401)]
    );
}

#[test]
fn user_chosen_token_requires_16_characters() {
    for settings in [
        "provider = 'token'\nsecret =",
        "provider = 'gitlab'\nsecret =",
        "provider = 'telegram'\nsecret =",
        "provider = 'messenger'\nsecret = 'issued'\nverify_token =",
    ] {
        let build_source = |length| {
            let text = format!("{settings} '{}'", "a".repeat(length));
            Source::new("chat", toml::from_str(&text).unwrap()).map(drop)
        };
        assert!(build_source(15).unwrap_err().message.contains("at least 16"), "{settings}");
        build_source(16).unwrap();
    }
}
