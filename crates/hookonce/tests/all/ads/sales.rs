//! Each sale yields one Purchase, despite duplicates and faults at LINE, the shop and Meta.

use std::collections::HashMap;
use std::time::Instant;

use futures_util::{StreamExt, stream};
use hookonce_sandbox::line::events::{build_postback_event, format_user_id};
use hookonce_sandbox::meta::{MetaDedupeMode, MetaFault};
use hookonce_sandbox::paygate::{self, PaygateMock};
use serde_json::{Value, json};

use super::*;

on_both_stores!(duplicates_throttling_and_expired_token_yield_one_purchase_per_sale);
on_both_stores!(lost_responses_and_kills_lose_no_sale_and_every_duplicate_is_counted);

/// The published case, in which a LINE event produces the Purchase.
const CONFIRMED_IN_CHAT: &str = r#"
[routes.confirmed]
from  = "line"
to    = "ads"
scope = "purchase"
when  = 'event.type == "postback" && form(event.postback.data).action == "paid"'
once  = 'sha256([event.source.userId, form(event.postback.data).order, "Purchase"])'
body  = '''{"event_name": "Purchase", "action_source": "chat", "user_data": contact(event.source.userId),
            "custom_data": {"currency": "THB", "value": 590}}'''
"#;

async fn start_shop_with_contacts(backend: StoreBackend, keys: &str, sales: u64) -> AdsFixture {
    let retry = build_retry_setting("50ms");
    let mut shop =
        AdsFixture::new_stopped(backend, &format!("{keys}\n{retry}\nbatch_max = 10")).await;
    shop.gateway.edit_settings(|settings| settings + CONFIRMED_IN_CHAT);
    shop.gateway.restart().await;
    let put_contact =
        async |sale| shop.put_contact(&format_user_id(sale), json!({"phone": "0812345678"})).await;
    stream::iter(0..sales).for_each_concurrent(16, put_contact).await;
    shop
}

/// Each customer taps both buttons twice, and staff report every third sale as well.
fn simulate_sales(
    shop: &AdsFixture,
    line: LineMock,
    sales: u64,
) -> impl Future<Output = ()> + use<> {
    let build_postback = |sale, action| {
        build_postback_event(&format_user_id(sale), &format!("action={action}&order={sale}"))
    };
    let postbacks = (0..sales).flat_map(|sale| {
        ["order", "order", "paid", "paid"].map(|action| build_postback(sale, action))
    });
    let postbacks = postbacks.collect();
    let report = |sale| shop.build_report_request(sale, json!({"customer": format_user_id(sale)}));
    let reports: Vec<_> = (0..sales).step_by(3).map(report).collect();
    async move {
        let reporting = stream::iter(reports).for_each_concurrent(4, async |report| {
            let post = async || report.try_clone().unwrap().send().await;
            wait_until("a report is taken", async || {
                post().await.is_ok_and(|response| response.status() == 200)
            })
            .await
        });
        let sent = tokio::join!(line.send_events(postbacks), reporting).0.unwrap();
        assert!(sent.given_up == 0 && sent.redelivered > 0 && sent.repeated > 0, "{sent:?}");
    }
}

async fn duplicates_throttling_and_expired_token_yield_one_purchase_per_sale(
    backend: StoreBackend,
) {
    let sales = get_env_count("SALES", 150);
    let shop = start_shop_with_contacts(backend, "timeout = '2m'", sales).await;
    shop.meta.inject_faults([MetaFault::Throttle, MetaFault::TooManyRequests]);
    shop.meta.update_options(|meta| {
        (meta.throttle_percent, meta.token_expires_after) = (20, Some(sales as usize / 2))
    });
    simulate_sales(&shop, start_unreliable_line(&shop.gateway).await, sales).await;
    wait_until("the log names the token", async || {
        shop.gateway.read_log().contains("`access_token`")
    })
    .await;
    assert!(shop.count_meta_events("Purchase") < sales as usize);

    shop.meta
        .update_options(|meta| (meta.token, meta.token_expires_after) = (Some("new".into()), None));
    shop.set_token("new");
    shop.gateway.send_signal("HUP");
    shop.gateway.wait_until_drained().await;
    assert_eq!(
        [shop.count_meta_events("Purchase"), shop.count_meta_events("InitiateCheckout")],
        [sales as usize; 2]
    );
    let counters = shop.meta.get_counters();
    assert!(counters.throttled >= 2 && counters.largest_batch == 10, "{counters:?}");
    let is_delivered_once =
        |delivery: &Value| delivery["state"] == "delivered" && delivery["unknown_outcomes"] == 0;
    assert!(shop.list_deliveries().await.iter().all(is_delivered_once));
    assert!(shop.list_meta_events().iter().all(|event| event["user_data"]["ph"][0] == PHONE_HASH));
}

async fn lost_responses_and_kills_lose_no_sale_and_every_duplicate_is_counted(
    backend: StoreBackend,
) {
    let sales = get_env_count("SALES", 150);
    let kills = get_env_count("KILLS", 4);
    let mut shop = start_shop_with_contacts(backend, "timeout = '1s'", sales).await;
    shop.meta.inject_faults([
        MetaFault::StoreThenHang,
        MetaFault::StoreThenReset,
        MetaFault::StoreThenFail,
    ]);
    shop.meta.update_options(|meta| (meta.throttle_percent, meta.lose_percent) = (10, 15));
    let selling = simulate_sales(&shop, start_unreliable_line(&shop.gateway).await, sales);
    let killing = async {
        for kill in 1..=kills {
            let purchase_threshold = (sales * kill / (kills + 1)) as usize;
            wait_until("more sales reach Meta", async || {
                shop.count_meta_events("Purchase") >= purchase_threshold
            })
            .await;
            shop.gateway.restart().await;
        }
    };
    tokio::join!(selling, killing);
    shop.gateway.wait_until_drained().await;

    let mut copies = HashMap::<_, Vec<_>>::new();
    for copy in shop.meta.list_received_events() {
        copies.entry(copy.event_id.unwrap()).or_default().push(copy.event.get().to_owned());
    }
    let deliveries = shop.list_deliveries().await;
    assert_eq!([copies.len(), deliveries.len()], [2 * sales as usize; 2]);
    let mut surplus_count = 0;
    let mut unknown_count = 0;
    for delivery in deliveries {
        let copies = &copies[delivery["key"].as_str().unwrap()];
        let unknown_outcomes = delivery["unknown_outcomes"].as_u64().unwrap() as usize;
        assert!(
            delivery["state"] == "delivered" && copies.len() <= 1 + unknown_outcomes,
            "{delivery}"
        );
        assert!(copies.iter().all(|copy| *copy == copies[0]));
        (surplus_count, unknown_count) =
            (surplus_count + copies.len() - 1, unknown_count + unknown_outcomes);
    }
    println!("{sales} sales: {surplus_count} surplus copies, {unknown_count} unknown outcomes");
    assert!(surplus_count > 0);
    shop.meta.update_options(|meta| meta.dedupe = MetaDedupeMode::KeepFirst);
    assert_eq!(shop.count_meta_events("Purchase"), sales as usize);
}

#[tokio::test]
async fn sale_paid_and_reported_on_several_days_yields_one_purchase() {
    let paygate = PaygateMock::start_server(paygate::PaygateOptions::default()).await.unwrap();
    let mut shop = AdsFixture::new_stopped(StoreBackend::Embedded, "").await;
    shop.gateway.edit_settings(|settings| {
        let (before, commented) = settings.split_at(settings.find("# [sources.pay]").unwrap());
        let rest = commented.lines().map(|line| line.get(2..).unwrap_or("").to_owned() + "\n");
        let rest =
            rest.collect::<String>().replace("provider ", "confirm_orders = false\nprovider ");
        before.to_owned() + &rest
    });
    let env = [
        ("URL", paygate.url()),
        ("KEY", paygate::DEFAULT_API_KEY),
        ("SECRET", paygate::DEFAULT_API_SECRET),
    ];
    shop.gateway.env.extend(env.map(|(name, value)| (format!("PAY_API_{name}"), value.into())));
    shop.gateway.restart().await;
    shop.put_contact(&format_user_id(1), json!({"phone": "+66 (0)81 234 5678"})).await;

    let now = jiff::Timestamp::now().as_second();
    let deposit = json!({"id": "dep_1", "status": "settled", "version": 2, "merchant_reference": "1042",
        "end_user_ref": format_user_id(1), "ordered_amount_minor": 59_010, "transferred_amount_minor": 59_010,
        "amount_received_minor": 59_010, "fee_total_minor": 10, "credited_amount_minor": 59_000});
    let event = json!({"id": "evt_1", "type": "deposit.settled", "data": {"object": deposit}});
    assert_eq!(fetch_status(shop.gateway.build_paygate_webhook(&paygate, &event)).await, 200);
    for days_ago in [3, 2, 0] {
        shop.report_sale(1042, json!({"timestamp": now - days_ago * 86_400})).await;
    }
    shop.gateway.wait_until_drained().await;
    let [purchase] = &shop.meta.list_received_events()[..] else {
        panic!("{:?}", shop.list_meta_events())
    };
    assert!(purchase.event.get().contains(r#""value":590.1"#), "{purchase:?}");
    assert!(purchase.event.get().contains(PHONE_HASH));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn benchmark_a_backlog_of_sales() {
    let sales = get_env_count("SALES", 50_000);
    let shop = AdsFixture::start(StoreBackend::Embedded, "").await;
    shop.gateway.post_json("/api/destinations/ads/pause", json!({})).await;
    let started = Instant::now();
    stream::iter(0..sales).for_each_concurrent(64, |sale| shop.report_sale(sale, json!({}))).await;
    let store_duration = started.elapsed();
    let started = Instant::now();
    shop.gateway.post_json("/api/destinations/ads/resume", json!({})).await;
    shop.gateway.wait_until_drained().await;
    let send_duration = started.elapsed();
    let request_count = shop.meta.get_counters().requests;
    assert_eq!(shop.count_meta_events("Purchase"), sales as usize);
    println!(
        "{sales} sales: hashed and stored in {store_duration:.2?}, sent in {send_duration:.2?} and {request_count} requests"
    );
}
