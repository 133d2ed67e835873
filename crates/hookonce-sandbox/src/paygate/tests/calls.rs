use super::*;

#[tokio::test]
async fn request_requires_api_key_signature_and_new_nonce() {
    let merchant = MerchantFixture::start_sandbox().await;
    let call = || merchant.build_signed_request("GET", "/v1/pay/banks", "", String::new());
    let send_with_header = async |name: &'static str, value: &str| {
        let mut request = call().build().unwrap();
        request.headers_mut().insert(name, value.parse().unwrap());
        GatewayTestResponse::from_request(RequestBuilder::from_parts(
            merchant.client.clone(),
            request,
        ))
        .await
    };
    assert_eq!(
        send_with_header("authorization", "Bearer other").await.get_error(),
        (401, "invalid_api_key")
    );
    for signed in ["pg-signature", "pg-timestamp", "pg-nonce", "pg-version", "idempotency-key"] {
        assert_eq!(
            send_with_header(signed, "1").await.get_error(),
            (401, "invalid_signature"),
            "{signed}"
        );
    }
    let duplicated = call();
    let banks = GatewayTestResponse::from_request(duplicated.try_clone().unwrap()).await;
    assert_eq!(banks.body["data"][1]["bank_code"], "004");
    assert_eq!(
        GatewayTestResponse::from_request(duplicated).await.get_error(),
        (401, "nonce_replayed")
    );
}

#[tokio::test]
async fn idempotency_key_replays_response_and_expires_after_seven_days() {
    let merchant = MerchantFixture::start_sandbox().await;
    let body = build_order(10_000);
    assert_eq!(
        merchant.post_json("deposits", "", &body).await.get_error(),
        (400, "idempotency_key_required")
    );
    let first = merchant.post_json("deposits", "k", &body).await;
    assert_eq!((first.status, first.replayed), (201, false));
    let other = merchant.post_json("deposits", "k", &build_order(20_000)).await;
    assert_eq!(other.get_error(), (409, "idempotency_key_reused"));

    merchant.advance_clock(7 * 24 * HOUR - 600);
    let replay = merchant.post_json("deposits", "k", &body).await;
    assert_eq!((replay.status, replay.replayed, &replay.body), (201, true, &first.body));
    merchant.advance_clock(600);
    assert_ne!(get_id(&merchant.post_json("deposits", "k", &body).await.body), get_id(&first.body));
    assert_eq!(merchant.get_ledger_report()["repeated_references"].as_object().unwrap().len(), 1);
}

#[tokio::test]
async fn duplicate_of_in_flight_request_gets_retryable_conflict() {
    let merchant = MerchantFixture::start_sandbox().await;
    let body = build_order(10_000);
    merchant.execute_control(json!({"do": "fail", "call": "deposit", "fault": "slow"}));
    let call = || merchant.post_json("deposits", "k", &body);
    let mut responses = <[_; 2]>::from(tokio::join!(call(), call()));
    responses.sort_by_key(|response| response.status);
    assert_eq!(responses[0].status, 201);
    assert_eq!(responses[1].get_error(), (409, "idempotency_in_flight"));
    assert_eq!(responses[1].body["error"]["retry_after_seconds"], 1);
}

#[tokio::test]
async fn retryable_error_is_not_cached_and_lost_response_creates_order() {
    let merchant = MerchantFixture::start_sandbox().await;
    let body = build_order(10_000);
    merchant.execute_control(json!({"do": "fail", "call": "deposit", "fault": "rate-limited"}));
    merchant.execute_control(json!({"do": "fail", "call": "deposit", "fault": "lose-reply"}));
    assert_eq!(merchant.post_json("deposits", "k", &body).await.body["error"]["retryable"], true);
    let lost = merchant.build_signed_request("POST", "/v1/pay/deposits", "k", body.to_string());
    assert!(async { lost.send().await?.bytes().await }.await.is_err());
    assert!(merchant.post_json("deposits", "k", &body).await.replayed);
    assert_eq!(merchant.get_ledger_report()["deposits"], 1);
}

#[tokio::test]
async fn invalid_orders_are_rejected_with_specific_codes() {
    let merchant = MerchantFixture::start_sandbox().await;
    let bank = json!({"bank_code": "999", "account_number": "0000001234", "account_name_th": "ก"});
    for (field, value, expected) in [
        ("sender", Value::Null, (422, "sender_required")),
        ("sender", bank, (422, "invalid_account")),
        ("sender_id", json!("snd_other"), (422, "sender_not_found")),
        ("amount_minor", json!(10_037), (422, "amount_not_supported")),
        ("amount_minor", json!(i64::MAX), (422, "amount_not_supported")),
        ("amount_minor", json!(100.5), (400, "invalid_request")),
        ("currency", json!("USD"), (422, "currency_not_supported")),
    ] {
        let mut body = build_order(10_000);
        body[field] = value;
        assert_eq!(
            merchant.post_json("deposits", &generate_id("key"), &body).await.get_error(),
            expected
        );
    }
    assert_eq!(merchant.get_ledger_report()["deposits"], 0);

    merchant.execute_control(json!({"do": "fund", "amount_minor": 1_000_000}));
    let mut without_recipient = build_order(10_000);
    without_recipient["recipient"].take();
    assert_eq!(
        merchant.post_json("withdrawals", "a", &without_recipient).await.get_error(),
        (422, "recipient_required")
    );
    merchant.execute_control(
        json!({"do": "fail", "call": "withdrawal", "fault": "insufficient-balance"}),
    );
    let rejected = merchant.post_json("withdrawals", "b", &build_order(10_000)).await;
    assert_eq!(rejected.get_error(), (402, "insufficient_balance"));
    assert_eq!(merchant.get_ledger_report()["withdrawals"], 0);
}

#[tokio::test]
async fn signed_request_requires_recent_timestamp_and_supported_version() {
    let merchant = MerchantFixture::start_sandbox().await;
    let now = jiff::Timestamp::now().as_second();
    for (time, version, expected) in [
        (now - 400, API_VERSION, (401, "timestamp_out_of_range")),
        (now, "2020-01-01", (400, "unsupported_version")),
    ] {
        let call = merchant.build_signed_request_with(
            time,
            version,
            "GET",
            "/v1/pay/banks",
            "",
            String::new(),
        );
        assert_eq!(GatewayTestResponse::from_request(call).await.get_error(), expected);
    }
}

#[tokio::test]
async fn slip_requires_token_and_has_same_fingerprint_in_any_encoding() {
    let merchant = MerchantFixture::start_sandbox().await;
    let deposit = merchant.create_deposit("manual").await;
    let with_api_key =
        merchant.post_json(&format!("deposits/{}/slip", get_id(&deposit)), "k", &json!({})).await;
    assert_eq!(with_api_key.get_error(), (401, "invalid_slip_token"));

    let as_json =
        || merchant.build_slip_request(&deposit, "k").json(&json!({"image": "cGljdHVyZQ=="}));
    merchant.execute_control(json!({"do": "fail", "call": "slip", "fault": "unavailable"}));
    assert_eq!(
        GatewayTestResponse::from_request(as_json()).await.get_error(),
        (503, "unavailable")
    );
    let first = GatewayTestResponse::from_request(as_json()).await;
    assert_eq!((first.status, &first.body["status"]), (202, &json!("slip_received")));
    let multipart = |deposit, key, image| {
        let part = format!("Content-Disposition: form-data; name=\"f\"\r\n\r\n{image}");
        let request = merchant.build_slip_request(deposit, key);
        let request = request.header("content-type", "multipart/form-data; boundary=b");
        GatewayTestResponse::from_request(request.body(format!("--b\r\n{part}\r\n--b--\r\n")))
    };
    let others = [merchant.create_deposit("manual").await, merchant.create_deposit("manual").await];
    let used = multipart(&others[0], "k2", "picture").await;
    let new = multipart(&others[1], "k3", "new").await;
    let fingerprint =
        |response: &GatewayTestResponse| response.body["evidence_fingerprint"].to_string();
    assert_eq!((used.status, fingerprint(&used)), (202, fingerprint(&first)));
    assert_ne!(fingerprint(&new), fingerprint(&first));
    assert_eq!(
        multipart(&deposit, "k", "picture").await,
        GatewayTestResponse { replayed: true, ..first }
    );
}

#[tokio::test]
async fn control_api_accepts_json_and_rejects_invalid_actions() {
    let merchant = MerchantFixture::start_sandbox().await;
    let url = format!("{}/sandbox/control", merchant.sandbox.url());
    let control =
        |body: Value| GatewayTestResponse::from_request(merchant.client.post(&url).json(&body));
    let deposit = merchant.create_deposit("manual").await;
    let action = |action| json!({"do": "order", "id": get_id(&deposit), "action": action});
    assert_eq!(control(action("reverse")).await.get_error(), (422, "cannot_do_that"));
    assert_eq!(control(action("settle")).await.status, 200);
    assert_eq!(merchant.fetch_deposit(&deposit).await["status"], "settled");
    assert!(NAMED_SCRIPTS.iter().all(|(name, _)| name.parse::<OrderScript>().is_ok()));
    assert!("payed".parse::<OrderScript>().unwrap_err().contains("paid, "));
}
