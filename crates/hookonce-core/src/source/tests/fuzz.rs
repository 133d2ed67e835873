//! Seeded fuzz tests of untrusted input. `HOOKONCE_FUZZ_CASES` sets the number of cases.

use fastrand::Rng;
use serde_json::{Value, json};

use super::*;

fn run_with_each_seed(run: impl Fn(&mut Rng, u64)) {
    let cases = std::env::var("HOOKONCE_FUZZ_CASES").map_or(1000, |cases| cases.parse().unwrap());
    (0..cases).for_each(|seed| run(&mut Rng::with_seed(seed), seed));
}

fn mutate_bytes(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    const FRAGMENTS: [&str; 14] = [
        ",",
        "=",
        " ",
        ";",
        "\"",
        "\\",
        ":",
        "[",
        "}",
        "t=",
        "v1",
        "ก",
        "&",
        "99999999999999999999",
    ];
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..=bytes.len());
        let end = (start + rng.usize(..4).pow(2)).min(bytes.len());
        let fragment = match rng.u8(..3) {
            0 => vec![rng.u8(32..)],
            1 => vec![],
            _ => FRAGMENTS[rng.usize(..FRAGMENTS.len())].into(),
        };
        bytes.splice(start..end, fragment);
    }
    bytes
}

fn generate_value(rng: &mut Rng, depth: u8) -> Value {
    const NAMES: [&str; 6] = ["a", "b", "c", "pin", "pi", "x\"pin"];
    let count = rng.usize(..4);
    match rng.u8(..if depth == 0 { 3 } else { 8 }) {
        0 => json!(rng.u32(..)),
        1 => json!(["\"pin\":1", "\\", "pin", "ก]}"][count]),
        2 => Value::Null,
        3 | 4 => (0..count).map(|_| generate_value(rng, depth - 1)).collect(),
        _ => (0..=count).map(|_| (NAMES[rng.usize(..6)], generate_value(rng, depth - 1))).collect(),
    }
}

fn serialize_randomly(rng: &mut Rng, value: &Value) -> String {
    let text = if rng.bool() { value.to_string() } else { format!("{value:#}") };
    if rng.bool() { text } else { text.replace("\"pin\"", "\"p\\u0069n\"") }
}

#[test]
fn mutated_request_is_rejected_or_duplicate() {
    let sources = build_shared_secret_sources();
    run_with_each_seed(|rng, seed| {
        let source = &sources[rng.usize(..sources.len())];
        let mut request = TestRequest::from_body_signed_at(
            source,
            source.generate_sample(seed, to_timestamp(NOW)),
            NOW,
        );
        let first = request.receive_event(source);
        let scheme = source.settings().signature.as_ref().unwrap().last().unwrap();
        let header =
            scheme.header.as_ref().filter(|_| scheme.algorithm == Algorithm::Token || rng.bool());
        match header.and_then(|name| request.headers.get_mut(name)) {
            Some(value) => {
                let mutated = http::HeaderValue::from_bytes(&mutate_bytes(rng, value.as_bytes()));
                *value = mutated.unwrap_or(value.clone());
            }
            None => request.body = mutate_bytes(rng, &request.body).into(),
        }
        for event in request.submit_to_source(source).map_or(Vec::new(), |received| received.events)
        {
            assert!(is_duplicate(&first, &event), "seed {seed}: {request:?}");
        }
    });
}

#[test]
fn signed_mutated_body_always_yields_an_event() {
    let sources =
        ["line", "whatsapp", "hubspot", "slack", "telegram", "twilio"].map(build_preset_source);
    run_with_each_seed(|rng, seed| {
        let source = &sources[rng.usize(..sources.len())];
        let (headers, body) = source.generate_sample(seed, to_timestamp(NOW));
        let events = TestRequest::from_body_signed_at(
            source,
            (headers, mutate_bytes(rng, &body).into()),
            NOW,
        )
        .receive_events(source);
        assert!(!events.is_empty(), "seed {seed}");
        for event in events {
            assert!(event.parsed.is_some() || event.quarantine_reason.is_some(), "seed {seed}");
            assert_eq!(source.identify_event(event.payload).id, event.id, "seed {seed}");
        }
    });
}

#[test]
fn redaction_matches_reference_implementation() {
    fn blank_pins(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(blank_pins),
            Value::Object(members) => members.iter_mut().for_each(|(name, value)| {
                if name == "pin" { *value = json!("") } else { blank_pins(value) }
            }),
            _ => {}
        }
    }
    let source =
        build_test_source("provider = 'token'\nsecret = 'token-of-the-tests'\nredact = 'pin'");
    let stored = |body: &[u8]| {
        TestRequest::from_signed_body(&source, &[], body).receive_event(&source).payload.body
    };
    run_with_each_seed(|rng, seed| {
        let document = json!({"id": 1, "a": generate_value(rng, 4)});
        let body = serialize_randomly(rng, &document).into_bytes();
        for body in [mutate_bytes(rng, &body), body] {
            let stored_body = stored(&body);
            match serde_json::from_slice::<Value>(&body) {
                Ok(mut expected) => {
                    blank_pins(&mut expected);
                    assert_eq!(
                        serde_json::from_slice(&stored_body).ok(),
                        Some(expected),
                        "seed {seed}"
                    );
                }
                Err(_) if body::is_form(&body, &Headers::default()) => {}
                // The mutation was inside a blanked value, or `Json::parse` accepts it.
                Err(_) if hookonce_expr::json::Json::from_bytes(&stored_body).is_ok() => {
                    assert_eq!(stored(&stored_body), stored_body)
                }
                Err(_) => assert!(stored_body.starts_with(b"sha256:"), "seed {seed}"),
            }
        }
    });
}

#[test]
fn splitting_matches_reference_implementation() {
    fn list_items(value: &Value) -> Vec<&Value> {
        value.as_array().map_or(vec![value], |items| items.iter().collect())
    }
    fn list_nested_events(value: &Value) -> Vec<&Value> {
        let lists: Vec<_> = ["b", "c"].iter().filter_map(|name| value.get(name)).collect();
        if lists.is_empty() {
            vec![value]
        } else {
            lists.into_iter().flat_map(list_items).collect()
        }
    }
    let source = build_test_source(
        "provider = 'token'\nsecret = 'token-of-the-tests'\nsplit = ['request.a.b', 'request.a.c']",
    );
    run_with_each_seed(|rng, seed| {
        let elements: Vec<_> = (0..rng.usize(..4)).map(|_| generate_value(rng, 3)).collect();
        let body = serialize_randomly(rng, &json!({"before": 1, "a": elements, "z": [2]}));
        let events = TestRequest::from_signed_body(&source, &[], body).receive_events(&source);
        let read = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
        let actual: Vec<_> =
            events.iter().map(|event| read(&event.payload.get_event_bytes())).collect();
        assert!(actual.iter().eq(elements.iter().flat_map(list_nested_events)), "seed {seed}");
        for Event { payload, .. } in events {
            let isolated_request = read(&payload.body);
            assert_eq!(
                (&isolated_request["before"], &isolated_request["z"]),
                (&json!(1), &json!([2])),
                "seed {seed}"
            );
            let reidentified = source.identify_event(payload.clone()).payload;
            assert_eq!(reidentified.get_event_bytes(), payload.get_event_bytes(), "seed {seed}");
        }
    });
}
