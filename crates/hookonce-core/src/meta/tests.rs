use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::*;

const NOW_MS: i64 = 1_798_900_000_123;

fn create_settings(country: &str) -> MetaSettings {
    MetaSettings { default_country: Some(country.into()), ..MetaSettings::new("42") }
}

fn compute_sha256(text: &str) -> String {
    hex::encode(digest(&SHA256, text.as_bytes()))
}

/// A Purchase with some of its fields replaced.
fn prepare_purchase(changes: Value, country: &str) -> Result<Value, MetaError> {
    let mut body = json!({"event_name": "Purchase", "action_source": "chat", "user_data": {"phone": "089 765 4321"},
        "custom_data": {"currency": "thb", "value": 10}});
    body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let bytes =
        prepare_event(body.to_string().as_bytes(), "order-1", NOW_MS, &create_settings(country))?;
    Ok(serde_json::from_slice(&bytes).unwrap())
}

fn prepare_user_field(field: &str, input: &Value, country: &str) -> Value {
    prepare_purchase(json!({"user_data": {field: input, "lead_id": 1}}), country).unwrap()["user_data"]
        [field][0]
        .clone()
}

#[test]
fn a_purchase_gets_its_id_time_and_hashes() {
    let expected = json!({"event_name": "Purchase", "event_time": 1_798_900_000, "event_id": "order-1", "action_source": "chat",
        "user_data": {"ph": [compute_sha256("66897654321")]}, "custom_data": {"currency": "THB", "value": 10}});
    assert_eq!(prepare_purchase(json!({}), "TH").unwrap(), expected);
}

#[test]
fn explicit_id_and_time_override_defaults_in_any_unit() {
    for time in
        [json!(1_798_000_000), json!(1_798_000_000_999_i64), json!("2026-12-23T11:26:40+07:00")]
    {
        let event = prepare_purchase(json!({"event_id": 1042, "event_time": time}), "TH").unwrap();
        assert_eq!(
            (&event["event_id"], &event["event_time"]),
            (&json!("1042"), &json!(1_798_000_000))
        );
    }
}

#[test]
fn amounts_and_long_ids_keep_their_digits() {
    for (value, expected) in
        [("90071992547409.93", "90071992547409.93"), ("\"590.50\"", "590.50"), ("1.5e3", "1500")]
    {
        let body = format!(
            r#"{{"event_name":"Purchase","action_source":"chat","user_data":{{"external_id":1234567890123456789012345}},
            "custom_data":{{"currency":"THB","order_id":9007199254740993,"value":{value}}}}}"#
        );
        let bytes = prepare_event(body.as_bytes(), "1", NOW_MS, &create_settings("TH")).unwrap();
        let text = str::from_utf8(&bytes).unwrap();
        assert!(
            text.ends_with(&format!(r#""order_id":9007199254740993,"value":{expected}}}}}"#)),
            "{text}"
        );
        assert!(text.contains(&compute_sha256("1234567890123456789012345")));
        assert_eq!(EventSummary::from_prepared(&bytes).unwrap().value, expected.parse().ok());
    }
}

#[test]
fn each_kind_of_value_is_hashed_in_its_normal_form() {
    for (field, input, expected) in [
        ("em", "\u{200b} Nok.S+shop@Example.CO.TH ", Some("nok.s+shop@example.co.th")),
        ("em", "nok at example", None),
        ("ph", "- -", None),
        ("fn", " ก้อย  ศรีสวัสดิ์ ❤️", Some("ก้อย ศรีสวัสดิ์")),
        ("ln", "D’Souza-Núñez", Some("dsouzanúñez")),
        ("db", "๒๙/๐๒/๒๕๓๙", Some("19960229")),
        ("db", "03/04/1990", Some("19900403")),
        ("db", "1990-04-03", Some("19900403")),
        ("db", "2031-01-01", None),
        ("ge", "หญิง", Some("f")),
        ("ct", "Khon Kaen", Some("khonkaen")),
        ("st", "New York", Some("ny")),
        ("zp", "๑๐๑๑๐", Some("10110")),
        ("zp", "530-0001", Some("5300001")),
        ("country", "ประเทศไทย", Some("th")),
        ("external_id", "UAbC", Some("UAbC")),
    ] {
        assert_eq!(
            prepare_user_field(field, &json!(input), "TH"),
            json!(expected.map(compute_sha256)),
            "{input}"
        );
    }
}

#[test]
fn hashes_and_cookies_are_not_hashed() {
    let (hash, fbc) = (compute_sha256("nok@example.com"), "fb.1.1798000000000.IwAbC_d.AQEAAQMB");
    let user = json!({"email": "Nok@example.com", "em": [hash.to_uppercase()], "fbc": fbc, "fbp": "junk", "note": "VIP"});
    assert_eq!(
        prepare_purchase(json!({"user_data": user}), "TH").unwrap()["user_data"],
        json!({"em": [hash], "fbc": fbc})
    );
}

#[test]
fn invalid_event_is_rejected_with_its_cause() {
    for (changes, cause) in [
        (json!({"event_name": null}), "`event_name` is missing"),
        (json!({"event_id": ""}), "`event_id` must be text"),
        (json!({"event_time": "yesterday"}), "`event_time` must be"),
        (json!({"action_source": "line"}), "`action_source` must be"),
        (json!({"action_source": "website"}), "`event_source_url` is missing"),
        (json!({"action_source": "business_messaging"}), "a sale in LINE is \"chat\""),
        (json!({"user_data": null}), "too little"),
        (
            json!({"user_data": {"first_name": "Nok", "gender": "f", "phnoe": "0897654321"}}),
            "unknown: phnoe",
        ),
        (json!({"user_data": "0897654321"}), "`user_data` must be a JSON object"),
        (json!({"phone": "0897654321"}), "`phone` is not a field"),
        (json!({"custom_data": {"value": 1}}), "`custom_data.currency` is missing"),
        (
            json!({"custom_data": {"value": "1,200", "currency": "THB"}}),
            "`custom_data.value` must be",
        ),
        (
            json!({"custom_data": {"value": "1_200", "currency": "THB"}}),
            "`custom_data.value` must be",
        ),
        (json!({"custom_data": {"value": -1, "currency": "THB"}}), "`custom_data.value` must be"),
        (json!({"custom_data": {"value": 1, "currency": "฿"}}), "`custom_data.currency` must be"),
        (
            json!({"custom_data": {"value": 1, "currency": "THB", "contents": ["a"]}}),
            "`custom_data.contents` must be",
        ),
        (json!({"referrer_url": "x".repeat(300_000)}), "over 256 KiB"),
    ] {
        let message = prepare_purchase(changes, "TH").unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains("4321"), "{message}");
    }
    assert_eq!(prepare_purchase(json!({}), ""), Err(MetaError::MissingCountry));
}

#[test]
fn event_age_is_checked_at_each_attempt() {
    const HOUR_MS: i64 = 3_600_000;
    let event = prepare_purchase(json!({}), "TH").unwrap().to_string();
    let check_after_hours = |hours: i64| check_age(event.as_bytes(), NOW_MS + hours * HOUR_MS);
    assert_eq!(
        [
            check_after_hours(-1),
            check_after_hours(0),
            check_after_hours(167),
            check_after_hours(168)
        ],
        [Err(MetaError::InFuture), Ok(()), Ok(()), Err(MetaError::TooOld)]
    );
}

#[test]
fn request_body_contains_the_stored_bytes() {
    let settings = MetaSettings { test_event_code: Some("T\"1".into()), ..create_settings("TH") };
    let body = build_request_body([&b"{\"a\":1.10}"[..], b"{}"], &settings);
    assert_eq!(
        str::from_utf8(&body).unwrap(),
        r#"{"data":[{"a":1.10},{}],"test_event_code":"T\"1"}"#
    );
}

#[test]
fn validation_names_the_invalid_setting() {
    let find_invalid_key =
        |settings: MetaSettings| settings.validate_settings().err().map(|(name, _)| name);
    assert_eq!(find_invalid_key(create_settings("th")), None);
    assert_eq!(find_invalid_key(create_settings("XX")), Some("default_country"));
    assert_eq!(find_invalid_key(MetaSettings::new("act_1/../me")), Some("dataset_id"));
    assert_eq!(
        find_invalid_key(MetaSettings { api_version: "26".into(), ..create_settings("TH") }),
        Some("api_version")
    );
    let check_api_url =
        |url: &str| find_invalid_key(MetaSettings { api_url: url.into(), ..create_settings("TH") });
    assert_eq!(
        ["graph", "http://graph.example", "http://127.0.0.1:1"].map(check_api_url),
        [Some("api_url"), Some("api_url"), None]
    );
    assert_eq!(
        find_invalid_key(MetaSettings { batch_max: 1001, ..create_settings("TH") }),
        Some("batch_max")
    );
}

fn load_vectors(name: &str) -> Vec<Value> {
    let path = format!("{}/../../../shared/data/meta/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
#[ignore = "needs ../shared/data"]
fn shared_data_documented_hashes_agree() {
    let documented: Vec<_> = load_vectors("hash-vectors-documented")
        .into_iter()
        .filter(|case| case["platform"] == "meta")
        .collect();
    assert!(!documented.is_empty());
    for case in documented {
        assert_eq!(
            prepare_user_field(case["field"].as_str().unwrap(), &case["input"], "US"),
            case["sha256"],
            "{case}"
        );
    }
}

#[test]
#[ignore = "needs ../shared/data"]
fn shared_data_phones_agree_with_libphonenumber_and_the_rest_with_an_sdk_or_the_documentation() {
    let cases = load_vectors("normalisation-sdk-comparison");
    assert!(!cases.is_empty());
    for case in cases {
        let (field, input) = (case["field"].as_str().unwrap(), case["input"].as_str().unwrap());
        let phone = &case["libphonenumber"];
        let actual = prepare_user_field(
            field,
            &case["input"],
            phone["default_region"].as_str().unwrap_or("TH"),
        );
        let expected_values = match field {
            "ph" if phone["valid"] == true => vec![phone["meta_sha256"].clone()],
            // Every SDK sends these unhashed or changed, and cuts a Japanese postcode short.
            "external_id" => vec![json!(compute_sha256(input))],
            "zp" if input.find('-') == Some(3) => {
                vec![json!(compute_sha256(&input.replace('-', "")))]
            }
            _ => vec![
                case["python_sdk"]["sent"].clone(),
                case["param_builder"]["sent_without_appendix"].clone(),
            ],
        };
        assert!(
            expected_values.contains(&actual)
                && (!actual.is_null() || expected_values.iter().all(Value::is_null)),
            "{case}"
        );
    }
}
