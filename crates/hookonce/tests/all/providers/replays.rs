//! Requests that may be a replay, a retry or a new event.

use hookonce_core::event::Headers;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{PUBLIC_URL, build_preset_proxy_settings};
use crate::support::*;

on_both_stores!(body_that_distinct_events_can_share_is_quarantined_until_rerouted);
on_both_stores!(equal_paystack_refunds_are_quarantined_until_rerouted);
on_both_stores!(retry_with_a_new_timestamp_is_quarantined);

struct ReplayFixture {
    gateway: Gateway,
    app: MockReceiver,
    provider: &'static str,
}

impl ReplayFixture {
    /// `source_settings` is added to the source's table.
    async fn start_gateway(
        backend: StoreBackend,
        provider: &'static str,
        source_settings: &str,
    ) -> ReplayFixture {
        let app = MockReceiver::start_server().await;
        let settings = build_preset_proxy_settings(&app, &[provider], "");
        let settings = settings.replace("app_key =", &format!("{source_settings}\napp_key ="));
        ReplayFixture { gateway: backend.start_gateway(&settings).await, app, provider }
    }

    /// Returns the state of the event that was stored, or `repeat`.
    async fn send_webhook(&self, topic: &str, id: &str, body: &Value) -> String {
        let names = match self.provider {
            "shopify" => ["x-shopify-topic", "x-shopify-webhook-id"],
            "woocommerce" => ["x-wc-webhook-topic", "x-wc-webhook-delivery-id"],
            _ => ["x-unused-topic", "x-unused-id"],
        };
        let sender = self.gateway.create_sender(self.provider);
        let mut headers = Headers::default();
        names.into_iter().zip([topic, id]).for_each(|(name, value)| headers.push(name, value));
        let signed = sender.source_with_routes.source.sign_request(
            body.to_string().into(),
            &headers,
            PUBLIC_URL,
            Timestamp::now(),
        );
        let signed = signed.unwrap();
        let previous_count = self.gateway.list_items("/api/events").await.len();
        let request = sender.client.post(&sender.url).headers(signed.headers).body(signed.body);
        assert_eq!(fetch_status(request).await, 200);
        let events = self.gateway.list_items("/api/events").await;
        events.get(previous_count).map_or("repeat", |event| event["state"].as_str().unwrap()).into()
    }

    /// `send_webhook` for a provider whose body contains the type and the id.
    async fn send_body(&self, body: &Value) -> String {
        self.send_webhook("", "", body).await
    }

    async fn count_effects(&self) -> usize {
        self.gateway.wait_until_drained().await;
        self.app.get_request_count()
    }
}

async fn body_that_distinct_events_can_share_is_quarantined_until_rerouted(backend: StoreBackend) {
    let mut fixture = ReplayFixture::start_gateway(backend, "shopify", "").await;
    let locale = json!({"locale": "th", "published": true});
    assert_eq!(fixture.send_webhook("locales/update", "a", &locale).await, "accepted");
    fixture.gateway.wait_until_drained().await;
    fixture.gateway.restart().await;
    for (id, state) in
        [("a", "repeat"), ("b", "quarantined"), ("b", "repeat"), ("c", "quarantined")]
    {
        assert_eq!(fixture.send_webhook("locales/update", id, &locale).await, state, "{id}");
    }
    let gateway = &fixture.gateway;
    let events = fixture.gateway.list_items("/api/events").await;
    let [first, real, replayed] = [0, 1, 2].map(|n| events[n]["seq"].to_string());
    let reason = events[1]["reason"].as_str().unwrap();
    assert!(reason.contains(&format!("event {first} had the same signed content")), "{reason}");

    let by_filter = gateway.run_command(&["reroute", "--state", "quarantined", "--yes"]).await;
    assert!(format!("{by_filter:?}").contains("only by its number"), "{by_filter:?}");
    assert_eq!(fixture.count_effects().await, 1);
    for _ in 0..2 {
        assert!(
            gateway.run_command(&["reroute", &real]).await.expect_success().contains("accepted")
        );
    }
    assert_eq!(fixture.count_effects().await, 2);

    assert!(
        gateway.run_command(&["status"]).await.expect_success().contains("1 event in quarantine")
    );
    gateway.run_command(&["erase", "--event", &replayed, "--yes"]).await.expect_success();
    assert!(!gateway.run_command(&["status"]).await.expect_success().contains("in quarantine"));
    assert!(gateway.run_command(&["reroute", &replayed]).await.expect_failure().contains("erased"));
    assert!(
        gateway
            .run_command(&["erase", "--event", "999", "--yes"])
            .await
            .expect_failure()
            .contains("no event")
    );
    assert_eq!(fixture.send_webhook("locales/update", "c", &locale).await, "repeat");
}

#[tokio::test]
async fn shopify_body_is_accepted_again_only_under_a_consistent_topic() {
    let fixture = ReplayFixture::start_gateway(StoreBackend::Embedded, "shopify", "").await;
    let order = |id: u32, status: &str| {
        json!({"id": id, "financial_status": status, "fulfillment_status": null,
               "cancelled_at": null, "updated_at": "2027-01-01T07:00:00+07:00", "test": false})
    };
    let unpaid = order(1, "pending");
    let paid = order(2, "paid");
    let store = json!({"id": 3});
    let test_order = json!({"id": 4, "financial_status": "voided", "test": true});
    let purchase = json!({"app_purchase_one_time": {"status": "ACTIVE"}});
    let cases = [
        ("orders/create", &unpaid, "accepted"),
        ("orders/create", &unpaid, "repeat"),
        ("orders/updated", &unpaid, "accepted"),
        ("orders/paid", &unpaid, "quarantined"),
        ("orders/fulfilled", &unpaid, "quarantined"),
        ("orders/cancelled", &unpaid, "quarantined"),
        ("orders/delete", &unpaid, "quarantined"),
        ("orders/create", &paid, "accepted"),
        ("orders/paid", &paid, "accepted"),
        ("orders/paid", &paid, "repeat"),
        // The topic is trusted when no earlier event had this body.
        ("orders/paid", &order(5, "refunded"), "accepted"),
        ("orders/create", &test_order, "accepted"),
        ("orders/paid", &test_order, "quarantined"),
        ("shop/update", &store, "accepted"),
        ("app/uninstalled", &store, "quarantined"),
        ("app_purchases_one_time/update", &purchase, "accepted"),
        ("app_purchases_one_time/update", &purchase, "repeat"),
    ];
    for (id, (topic, body, state)) in cases.iter().enumerate() {
        assert_eq!(
            fixture.send_webhook(topic, &id.to_string(), body).await,
            *state,
            "{topic} {body}"
        );
    }
    assert_eq!(
        fixture.count_effects().await,
        cases.iter().filter(|case| case.2 == "accepted").count()
    );
}

#[tokio::test]
async fn body_under_another_topic_is_quarantined_after_the_guard_window() {
    let body = json!({"id": 1, "financial_status": "paid", "updated_at": "2027-01-01T00:00:00Z",
                      "total": "590.00", "date_modified_gmt": "2027-01-01T00:00:00"});
    for (provider, [first, other]) in [
        ("shopify", ["orders/updated", "orders/paid"]),
        ("woocommerce", ["order.updated", "order.created"]),
    ] {
        let fixture =
            ReplayFixture::start_gateway(StoreBackend::Embedded, provider, "guard_within = '50ms'")
                .await;
        assert_eq!(fixture.send_webhook(first, "a", &body).await, "accepted");
        tokio::time::sleep(from_millis(100)).await;
        assert_eq!(fixture.send_webhook(first, "b", &body).await, "repeat");
        assert_eq!(fixture.send_webhook(other, "c", &body).await, "quarantined");
        assert_eq!(fixture.send_webhook(other, "d", &body).await, "repeat");
        assert_eq!(fixture.count_effects().await, 1);
    }
}

#[tokio::test]
async fn second_woocommerce_deletion_or_action_is_quarantined() {
    let fixture = ReplayFixture::start_gateway(StoreBackend::Embedded, "woocommerce", "").await;
    let deleted = json!({"id": 7});
    let action = json!({"action": "points_earned", "arg": 7});
    let order = json!({"id": 8, "total": "590.00", "date_modified_gmt": "2027-01-01T00:00:00"});
    let booking = json!({"id": 9, "status": "confirmed"});
    for (topic, id, body, state) in [
        ("product.deleted", "a", &deleted, "accepted"),
        ("product.deleted", "a", &deleted, "repeat"),
        ("product.deleted", "b", &deleted, "quarantined"),
        ("action.points_earned", "b", &action, "accepted"),
        ("action.points_earned", "b", &action, "quarantined"),
        ("action.points_earned", "c", &action, "quarantined"),
        ("order.created", "c", &order, "accepted"),
        ("order.updated", "c", &order, "accepted"),
        ("order.updated", "d", &order, "repeat"),
        ("order.deleted", "e", &order, "quarantined"),
        ("booking.updated", "f", &booking, "accepted"),
        ("booking.updated", "g", &booking, "quarantined"),
    ] {
        assert_eq!(fixture.send_webhook(topic, id, body).await, state, "{topic} {id}");
    }
    assert_eq!(fixture.count_effects().await, 5);
}

#[tokio::test]
async fn quarantined_event_does_not_make_genuine_events_stale() {
    let by_header = r#"version = 'int(headers["x-shopify-webhook-id"])'"#;
    let fixture = ReplayFixture::start_gateway(StoreBackend::Embedded, "shopify", by_header).await;
    let order = |status| json!({"id": 1, "financial_status": status});
    assert_eq!(fixture.send_webhook("orders/create", "1", &order("pending")).await, "accepted");
    assert_eq!(fixture.send_webhook("orders/paid", "999", &order("pending")).await, "quarantined");
    assert_eq!(fixture.send_webhook("orders/paid", "2", &order("paid")).await, "accepted");
}

#[tokio::test]
async fn unsigned_id_identifies_duplicates_when_the_guard_is_disabled() {
    let fixture =
        ReplayFixture::start_gateway(StoreBackend::Embedded, "shopify", "guard = false").await;
    for id in ["a", "b"] {
        assert_eq!(
            fixture.send_webhook("locales/update", id, &json!({"locale": "th"})).await,
            "accepted"
        );
    }
}

#[tokio::test]
async fn recurring_shopify_state_without_updated_at_is_quarantined() {
    let fixture = ReplayFixture::start_gateway(StoreBackend::Embedded, "shopify", "").await;
    let product = |status| json!({"id": 7, "status": status});
    let subscription = json!({"app_subscription": {"status": "ACTIVE"}});
    for (topic, id, body, expected) in [
        ("products/update", "a", product("active"), "accepted"),
        ("products/update", "b", product("draft"), "accepted"),
        ("products/update", "c", product("active"), "quarantined"),
        ("products/update", "a", product("active"), "repeat"),
        ("products/update", "c", product("active"), "repeat"),
        ("app_subscriptions/update", "d", subscription.clone(), "accepted"),
        ("app_subscriptions/update", "e", subscription, "quarantined"),
        ("refunds/create", "f", json!({"id": 8, "order_id": 1}), "accepted"),
        ("refunds/create", "g", json!({"id": 8, "order_id": 1}), "repeat"),
        ("products/delete", "h", json!({"id": 7}), "accepted"),
        ("products/delete", "i", json!({"id": 7}), "repeat"),
        ("orders/delete", "j", json!({"id": 7}), "quarantined"),
    ] {
        assert_eq!(fixture.send_webhook(topic, id, &body).await, expected, "{topic} {id}");
    }
    assert_eq!(fixture.count_effects().await, 5);
}

/// Sends `body` under each of `accepted`, then twice under each of `quarantined`.
async fn check_topics(
    fixture: &ReplayFixture,
    body: Value,
    accepted: &[&str],
    quarantined: &[&str],
) {
    let effect_count = fixture.count_effects().await;
    let generate_id = || fastrand::u64(..).to_string();
    for topic in accepted {
        assert_eq!(
            fixture.send_webhook(topic, &generate_id(), &body).await,
            "accepted",
            "{topic} {body}"
        );
    }
    for topic in quarantined {
        for expected in ["quarantined", "repeat"] {
            assert_eq!(
                fixture.send_webhook(topic, &generate_id(), &body).await,
                expected,
                "{topic} {body}"
            );
        }
    }
    assert_eq!(fixture.count_effects().await, effect_count + accepted.len());
}

#[tokio::test]
async fn shopify_body_under_an_invented_or_unsupported_topic_is_quarantined() {
    let fixture = ReplayFixture::start_gateway(StoreBackend::Embedded, "shopify", "").await;
    let created_at = "2027-01-01T07:00:00+07:00";
    let order = json!({"id": 1, "financial_status": "paid", "fulfillment_status": "partial",
        "cancelled_at": null, "created_at": created_at, "updated_at": "2027-01-02T07:00:00+07:00"});
    let supported = ["orders/updated", "orders/paid", "orders/partially_fulfilled"];
    let invented =
        ["invented", "orders/paid2", "orders/paid/", "Orders/Paid", "orders/update", "x/update"];
    let unsupported =
        ["orders/create", "orders/fulfilled", "refunds/create", "products/update", "carts/update"];
    check_topics(&fixture, order, &supported, &[&invented[..], &unsupported].concat()).await;

    for (mut body, topics) in [
        (json!({"financial_status": "pending"}), ["orders/updated", "orders/create"]),
        (
            json!({"financial_status": "voided", "cancelled_at": created_at}),
            ["orders/updated", "orders/cancelled"],
        ),
        (json!({"variants": []}), ["products/update", "products/create"]),
        (
            json!({"verified_email": true, "state": "enabled"}),
            ["customers/update", "customers/enable"],
        ),
        (json!({"id": "c1", "token": "c1", "line_items": []}), ["carts/create", "carts/update"]),
        (
            json!({"inventory_item_id": 1, "available": 0}),
            ["inventory_levels/update", "inventory_levels/connect"],
        ),
    ] {
        body["created_at"] = created_at.into();
        body["updated_at"] = "2027-01-01T07:00:03+07:00".into();
        check_topics(&fixture, body, &topics, &["orders/paid", "customers/disable"]).await;
    }
}

#[tokio::test]
async fn woocommerce_body_under_an_invented_or_unsupported_topic_is_quarantined() {
    let fixture = ReplayFixture::start_gateway(StoreBackend::Embedded, "woocommerce", "").await;
    let order = |modified_at| json!({"id": 1, "total": "590.00", "date_created_gmt": "2027-01-01T00:00:00", "date_modified_gmt": modified_at});
    let invented =
        ["invented", "order.paid", "order.updated.", "order.restored", "product.updated"];
    check_topics(
        &fixture,
        order("2027-01-01T00:00:05"),
        &["order.updated", "order.created"],
        &invented,
    )
    .await;
    check_topics(&fixture, order("2027-01-02T00:00:00"), &["order.updated"], &["order.created"])
        .await;
}

async fn equal_paystack_refunds_are_quarantined_until_rerouted(backend: StoreBackend) {
    let mut fixture = ReplayFixture::start_gateway(backend, "paystack", "").await;
    let refund = |reference: Value| json!({"event": "refund.processed", "data": {"transaction_reference": "t1", "refund_reference": reference, "amount": 500}});
    assert_eq!(fixture.send_body(&refund(Value::Null)).await, "accepted");
    fixture.gateway.wait_until_drained().await;
    fixture.gateway.restart().await;
    for _ in 0..2 {
        assert_eq!(fixture.send_body(&refund(Value::Null)).await, "quarantined");
    }
    let gateway = &fixture.gateway;
    let events = gateway.list_items("/api/events").await;
    let second_seq = events[1]["seq"].to_string();
    let distinct_id = format!("{}#{second_seq}", events[0]["id"].as_str().unwrap());
    assert_eq!(events[1]["id"], distinct_id);
    assert_eq!(gateway.run_command(&["status", "--check"]).await.code, 3);
    let by_filter = gateway.run_command(&["reroute", "--state", "quarantined", "--yes"]).await;
    assert!(format!("{by_filter:?}").contains("only by its number"), "{by_filter:?}");
    assert_eq!(fixture.count_effects().await, 1);

    for seq in [&second_seq, &second_seq, &events[0]["seq"].to_string()] {
        assert!(gateway.run_command(&["reroute", seq]).await.expect_success().contains("accepted"));
    }
    assert_eq!(fixture.count_effects().await, 2);
    let deliveries = fixture.app.list_requests();
    assert_eq!(deliveries[0].body, deliveries[1].body);
    assert_ne!(deliveries[0].get_header("webhook-id"), deliveries[1].get_header("webhook-id"));
    assert_eq!(gateway.list_items("/api/events").await[1]["id"], distinct_id);

    for expected in ["accepted", "repeat"] {
        assert_eq!(fixture.send_body(&refund("132".into())).await, expected);
    }
}

async fn retry_with_a_new_timestamp_is_quarantined(backend: StoreBackend) {
    let change = json!({"field": "account_update", "value": {"event": "VERIFIED"}});
    let meta = json!({"entry": [{"id": "1", "time": 555, "changes": [change]}]});
    let shopee =
        |code| json!({"code": code, "shop_id": 1, "data": {"success": 1}, "timestamp": 555});
    let lazada =
        |code| json!({"message_type": code, "data": {"status": "close"}, "timestamp": 555});
    for (provider, bodies) in [
        ("shopee", vec![shopee(1), shopee(2), shopee(9), json!({"code": 0, "timestamp": 555})]),
        ("lazada", vec![lazada(6), lazada(13)]),
        ("messenger", vec![meta.clone()]),
        ("whatsapp", vec![meta]),
    ] {
        let fixture = ReplayFixture::start_gateway(backend, provider, "").await;
        for body in &bodies {
            let retry = serde_json::from_str(&body.to_string().replace("555", "855")).unwrap();
            for (body, expected) in
                [(body, "accepted"), (body, "repeat"), (&retry, "quarantined"), (&retry, "repeat")]
            {
                assert_eq!(fixture.send_body(body).await, expected, "{provider} {body}");
            }
        }
        assert_eq!(fixture.count_effects().await, bodies.len());
        let quarantined_seq = fixture.gateway.list_items("/api/events").await[1]["seq"].to_string();
        fixture.gateway.run_command(&["reroute", &quarantined_seq]).await.expect_success();
        assert_eq!(fixture.count_effects().await, bodies.len() + 1);
    }
}

#[tokio::test]
async fn known_retry_key_is_a_new_event_after_the_retry_window() {
    let fixture =
        ReplayFixture::start_gateway(StoreBackend::Embedded, "shopee", "retry_window = '50ms'")
            .await;
    for timestamp in [555, 855] {
        let body = json!({"code": 1, "data": {"success": 1}, "timestamp": timestamp});
        assert_eq!(fixture.send_body(&body).await, "accepted");
        tokio::time::sleep(from_millis(100)).await;
    }
    assert_eq!(fixture.count_effects().await, 2);
}

#[tokio::test]
async fn shopee_push_is_a_duplicate_only_if_its_data_cannot_recur() {
    let fixture = ReplayFixture::start_gateway(StoreBackend::Embedded, "shopee", "").await;
    for (code, data, expected) in [
        (3, json!({"ordersn": "A", "status": "SHIPPED", "update_time": 500}), "repeat"),
        (4, json!({"ordersn": "A", "tracking_no": "B"}), "repeat"),
        (6, json!({"item_id": 7}), "quarantined"),
    ] {
        let push = |timestamp| json!({"code": code, "data": data, "timestamp": timestamp});
        assert_eq!(fixture.send_body(&push(555)).await, "accepted");
        assert_eq!(fixture.send_body(&push(855)).await, expected, "code {code}");
    }
    assert_eq!(fixture.count_effects().await, 3);
}

#[tokio::test]
async fn parallel_copies_of_an_ambiguous_id_have_one_effect() {
    let fixture =
        ReplayFixture::start_gateway(StoreBackend::Embedded, "paystack", "id_doubt = 'true'").await;
    let sent = fixture.gateway.run_command(&["send", "paystack", "--copies", "3"]).await;
    assert_eq!((sent.code, sent.stdout.matches(": quarantined").count()), (1, 2), "{sent:?}");
    let events = fixture.gateway.list_items("/api/events").await;
    let states: Vec<_> = events.iter().map(|event| event["state"].as_str().unwrap()).collect();
    assert_eq!(states, ["accepted", "quarantined", "quarantined"]);
    assert_eq!(fixture.count_effects().await, 1);
}
