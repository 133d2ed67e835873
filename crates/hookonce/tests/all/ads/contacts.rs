//! Contacts, and sales that wait for one.

use hookonce_sandbox::line::events::{build_postback_event, format_user_id};
use hookonce_sandbox::meta::MetaFault;
use reqwest::Method;
use serde_json::{Value, json};

use super::*;

on_both_stores!(
    sale_with_missing_contact_can_be_corrected,
    report_with_phone_supersedes_waiting_report,
    sale_rejected_by_meta_can_be_corrected,
    waiting_sale_is_sent_when_its_contact_is_stored,
    contact_can_be_read_and_deleted_and_expires,
    dry_run_sale_that_waits_for_its_contact_is_not_sent_after_going_live,
);

async fn dry_run_sale_that_waits_for_its_contact_is_not_sent_after_going_live(
    backend: StoreBackend,
) {
    let mut shop = AdsFixture::start(backend, "contact_wait = '1h'\ndry_run = true").await;
    shop.report_sale(1, json!({"phone": null})).await;
    shop.gateway.edit_settings(|settings| settings.replace("dry_run = true", ""));
    shop.gateway.restart().await;
    shop.report_sale(1, json!({"phone": "0812345678"})).await;
    shop.put_contact(&format_user_id(1), json!({"phone": "0812345678"})).await;
    shop.gateway.wait_until_drained().await;
    assert_eq!(shop.wait_for_reason("dry run").await["reason_code"], "dry_run");
    assert_eq!(shop.count_meta_events("Purchase"), 0);
    shop.report_sale(2, json!({})).await;
    shop.gateway.wait_until_drained().await;
    assert_eq!(shop.count_meta_events("Purchase"), 1);
}

async fn waiting_sale_is_sent_when_its_contact_is_stored(backend: StoreBackend) {
    let mut shop = AdsFixture::start(backend, "contact_wait = '1h'").await;
    shop.report_sale(1, json!({"phone": null})).await;
    assert_eq!(shop.wait_for_reason("waiting for its contact").await["state"], "pending");
    shop.gateway.restart().await;

    let fbc = "fb.1.1798761600000.AbCd";
    let hashed = "ab".repeat(32);
    let contact =
        json!({"phone": ["๐๘๑-๒๓๔-๕๖๗๘", "--"], "email": hashed, "fbc": fbc, "note": "vip"});
    shop.put_contact(&format_user_id(1), contact).await;
    shop.gateway.wait_until_drained().await;
    assert_eq!(
        shop.list_meta_events()[0]["user_data"],
        json!({"ph": [PHONE_HASH], "em": [hashed], "fbc": fbc})
    );
}

#[tokio::test]
async fn contact_timeout_sends_postback_and_dead_letters_sale() {
    let shop = AdsFixture::start(StoreBackend::Embedded, "contact_wait = '100ms'").await;
    shop.report_sale(1, json!({"phone": ""})).await;
    let tap = build_postback_event(&format_user_id(1), "action=order&order=1");
    start_unreliable_line(&shop.gateway).await.send_events(vec![tap]).await.unwrap();
    shop.gateway.wait_until_drained().await;
    let sale = shop.wait_for_reason("its contact is missing").await;
    assert_eq!(sale["state"], "dead");
    assert_eq!(
        [shop.count_meta_events("InitiateCheckout"), shop.count_meta_events("Purchase")],
        [1, 0]
    );

    shop.put_contact(&format_user_id(1), json!({"phone": "0812345678"})).await;
    shop.gateway.run_command(&["retry", &sale["seq"].to_string()]).await.expect_success();
    shop.gateway.wait_until_drained().await;
    assert_eq!(shop.list_meta_events()[1]["user_data"]["ph"][0], PHONE_HASH);
}

async fn contact_can_be_read_and_deleted_and_expires(backend: StoreBackend) {
    let shop = AdsFixture::start(backend, "").await;
    let send_request = async |method, key, body: &str| {
        let response =
            shop.build_contact_request(method, key).body(body.to_owned()).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    };
    let key = "ลูกค้า%2F1";
    let contact = r#"{"lead_id":12345678901234567890123}"#;
    assert_eq!(send_request(Method::PUT, key, contact).await.0, 200);
    assert!(send_request(Method::GET, key, "").await.1.contains(contact));
    let large = json!({"note": "x".repeat(20_000)}).to_string();
    for invalid_body in [
        "",
        "[]",
        r#"{"phone":"1","expires_in":30}"#,
        r#"{"phone":"1","expires_in":"9999d"}"#,
        &large,
    ] {
        assert_eq!(send_request(Method::PUT, key, invalid_body).await.0, 400, "{invalid_body}");
    }
    let unauthenticated_request =
        shop.gateway.client.get(shop.gateway.build_admin_url(&format!("/api/contacts/{key}")));
    assert_eq!(unauthenticated_request.send().await.unwrap().status(), 401);
    for deleted in [true, false] {
        let response: Value =
            serde_json::from_str(&send_request(Method::DELETE, key, "").await.1).unwrap();
        assert_eq!(response["deleted"], deleted);
    }
    assert_eq!(send_request(Method::GET, key, "").await.0, 404);

    shop.put_contact("brief", json!({"phone": "0812345678", "expires_in": "50ms"})).await;
    wait_until("the contact expires", async || {
        send_request(Method::GET, "brief", "").await.0 == 404
    })
    .await;
}

async fn sale_with_missing_contact_can_be_corrected(backend: StoreBackend) {
    let shop = AdsFixture::start(backend, "contact_wait = '100ms'").await;
    shop.report_sale(1, json!({"phone": ""})).await;
    let failed = shop.wait_for_reason("its contact is missing").await;
    shop.report_sale(1, json!({})).await;
    shop.gateway.wait_until_drained().await;
    assert_eq!(shop.count_meta_events("Purchase"), 1);

    shop.put_contact(&format_user_id(1), json!({"phone": "0812345678"})).await;
    shop.gateway.run_command(&["retry", &failed["seq"].to_string()]).await.expect_success();
    shop.gateway.wait_until_drained().await;
    assert_eq!(shop.list_meta_events().len(), 1);
    assert!(shop.gateway.list_items("/api/deliveries?state=dead").await.is_empty());
}

async fn report_with_phone_supersedes_waiting_report(backend: StoreBackend) {
    let shop = AdsFixture::start(backend, "contact_wait = '1h'").await;
    for phone in [json!(null), json!("ไม่มี"), json!("081-234-567")] {
        shop.report_sale(1, json!({"phone": phone})).await;
    }
    assert_eq!(shop.list_deliveries().await.len(), 1);
    for phone in ["０８１２３４５６７８", "0897654321"] {
        shop.report_sale(1, json!({"phone": phone})).await;
    }
    shop.put_contact(&format_user_id(1), json!({"phone": "0897654321"})).await;
    shop.gateway.wait_until_drained().await;
    assert_eq!(shop.wait_for_reason("had what it waited for").await["state"], "discarded");
    assert_eq!(
        (shop.list_meta_events().len(), &shop.list_meta_events()[0]["user_data"]["ph"][0]),
        (1, &json!(PHONE_HASH))
    );
}

async fn sale_rejected_by_meta_can_be_corrected(backend: StoreBackend) {
    let shop = AdsFixture::start(backend, "").await;
    shop.meta.inject_faults([MetaFault::RefuseLast]);
    shop.report_sale(1, json!({"phone": "0897654321"})).await;
    let rejected_seq = shop.wait_for_reason("Meta refused").await["seq"].to_string();
    shop.gateway.run_command(&["discard", &rejected_seq, "--not-applied"]).await.expect_success();
    for phone in ["0812345678", "081 234 5678"] {
        shop.report_sale(1, json!({"phone": phone})).await;
    }
    shop.gateway.wait_until_drained().await;
    assert_eq!(
        (shop.list_meta_events().len(), &shop.list_meta_events()[0]["user_data"]["ph"][0]),
        (1, &json!(PHONE_HASH))
    );
}

#[tokio::test]
async fn contact_key_with_json_escapes_is_erased() {
    let shop = AdsFixture::start(StoreBackend::Embedded, "").await;
    let escaped = r#"{"customer":"\u0e25\u0e39\u0e01\u0e04\u0e49\u0e32","order":1,"amount":1,"phone":"0812345678"}"#;
    assert_eq!(fetch_status(shop.build_report_request(1, json!({})).body(escaped)).await, 200);
    let output =
        shop.gateway.run_command(&["erase", "--contact", "ลูกค้า", "--yes"]).await.expect_success();
    assert!(output.contains("1 done"), "{output}");
}

#[tokio::test]
async fn sale_with_stored_contact_is_not_superseded() {
    let shop = AdsFixture::start(StoreBackend::Embedded, "contact_wait = '1h'").await;
    shop.gateway.run_command(&["pause", "ads"]).await.expect_success();
    shop.report_sale(1, json!({"phone": null})).await;
    shop.put_contact(&format_user_id(1), json!({"phone": "0812345678"})).await;
    shop.report_sale(1, json!({"phone": null, "amount": "1.00"})).await;
    assert_eq!(shop.list_deliveries().await.len(), 1);
}

#[tokio::test]
async fn sale_possibly_sent_before_crash_keeps_its_key() {
    let mut shop = AdsFixture::start(StoreBackend::Embedded, "").await;
    shop.gateway.run_command(&["pause", "ads"]).await.expect_success();
    shop.report_sale(1, json!({})).await;
    shop.gateway.stop_process().await;
    shop.gateway.open_database().execute("UPDATE owed SET lease = 1", []).unwrap();
    shop.gateway.restart().await;
    let seq = shop.list_deliveries().await[0]["seq"].to_string();
    shop.gateway.run_command(&["discard", &seq, "--not-applied"]).await.expect_success();
    shop.wait_for_reason("its key stays taken").await;
    shop.report_sale(1, json!({"amount": "600"})).await;
    assert_eq!(shop.list_deliveries().await.len(), 1);
}

#[tokio::test]
async fn superseding_event_preserves_delivery_order_of_its_object() {
    let route_settings = build_route("plain", "shop", "app")
        + &build_route("sale", "shop", "app")
        + "once = '1'\nbody = 'event.data.amount == 0 ? contact(\"c\") : {}'\n";
    let gateway = Gateway::start(
        &(build_source_settings() + "[destinations.app]\ntype = 'pull'\n" + &route_settings),
    )
    .await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("waits", 1, 0)).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("whole", 1, 5)).await;
    assert_eq!(gateway.list_items("/api/deliveries?state=discarded").await.len(), 1);
    let leased = gateway.post_json("/api/pull/app/lease", json!({})).await;
    let routes = leased["deliveries"]
        .as_array()
        .unwrap()
        .iter()
        .map(|delivery| &delivery["headers"]["hookonce-route"]);
    assert_eq!(routes.collect::<Vec<_>>(), ["plain", "plain"]);
}
