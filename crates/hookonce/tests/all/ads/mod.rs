//! LINE to Meta: sales, the `meta` destination, contacts, bots and unsending.

mod bot;
mod contacts;
mod destination;
mod sales;
mod sandboxes;
mod unsend;

use std::fs;
use std::net::SocketAddr;

use hookonce_sandbox::line::{self, LineMock};
use hookonce_sandbox::meta::{self, MetaMock};
use serde_json::{Value, json};

use crate::providers::run_init_command;
use crate::support::*;

const SHOP_TOKEN: &str = "token-of-the-shop";
const APP_TOKEN: &str = "token-of-the-application";
const META_TOKEN: &str = "token-for-meta";
/// The SHA-256 of 66812345678.
const PHONE_HASH: &str = "9b82e4d000c636040b7b53ec8e3c3b90bdf0d4a5874073ce91f61420c04f05ed";

fn get_ephemeral_address() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

/// A gateway with the `line-meta` recipe that sends to a mock Meta server.
struct AdsFixture {
    gateway: Gateway,
    meta: MetaMock,
}

impl AdsFixture {
    /// `keys` replace the destination's `dry_run` and `contact_wait`.
    async fn start(backend: StoreBackend, keys: &str) -> AdsFixture {
        let mut shop = AdsFixture::new_stopped(backend, keys).await;
        shop.gateway.restart().await;
        shop
    }

    async fn new_stopped(backend: StoreBackend, keys: &str) -> AdsFixture {
        let options = meta::MetaOptions { token: Some(META_TOKEN.into()), ..Default::default() };
        let meta = MetaMock::start_server(get_ephemeral_address(), options).await.unwrap();
        let env = [
            ("LINE_CHANNEL_SECRET", LINE_SECRET),
            ("SHOP_TOKEN", SHOP_TOKEN),
            ("APP_TOKEN", APP_TOKEN),
        ];
        let shop = AdsFixture { gateway: run_init_command(&["line-meta"], &env).await, meta };
        shop.set_token(META_TOKEN);
        let rewrite_line = |line: &str| match line.split(' ').next() {
            Some("dry_run") => format!("api_url = '{}'\n{keys}\n", shop.meta.url()),
            Some("contact_wait") => String::new(),
            Some("store") => backend.create_store_setting(),
            _ => format!("{line}\n"),
        };
        shop.gateway.edit_settings(|settings| settings.lines().map(rewrite_line).collect());
        shop
    }

    fn set_token(&self, token: &str) {
        fs::write(self.gateway.resolve_path("hookonce-secrets/meta_access_token"), token).unwrap();
    }

    /// The shop's report of a sale of 590.50 baht, with the fields in `overrides` replaced.
    fn build_report_request(
        &self,
        order: impl ToString,
        overrides: Value,
    ) -> reqwest::RequestBuilder {
        let mut sale = json!({"customer": line::events::format_user_id(1), "order": order.to_string(),
                              "amount": "590.50", "phone": "081-234-5678"});
        overrides
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, value)| sale[key] = value.clone());
        let post = self.gateway.client.post(self.gateway.build_public_url("/in/shop"));
        post.bearer_auth(SHOP_TOKEN).json(&sale)
    }

    async fn report_sale(&self, order: impl ToString, overrides: Value) {
        assert_eq!(fetch_status(self.build_report_request(order, overrides)).await, 200);
    }

    fn build_contact_request(&self, method: reqwest::Method, key: &str) -> reqwest::RequestBuilder {
        let url = self.gateway.build_admin_url(&format!("/api/contacts/{key}"));
        self.gateway.client.request(method, url).bearer_auth(APP_TOKEN)
    }

    async fn put_contact(&self, key: &str, contact: Value) {
        assert_eq!(
            fetch_status(self.build_contact_request(reqwest::Method::PUT, key).json(&contact))
                .await,
            200
        );
    }

    /// Oldest first.
    async fn list_deliveries(&self) -> Vec<Value> {
        let mut deliveries = Vec::new();
        let mut cursor = String::new();
        loop {
            let page = self.gateway.get_json(&format!("/api/deliveries?limit=1000{cursor}")).await;
            deliveries.extend(page["items"].as_array().unwrap().iter().cloned());
            match &page["next"] {
                Value::Null => return deliveries.into_iter().rev().collect(),
                next => cursor = format!("&cursor={next}"),
            }
        }
    }

    /// Waits until the oldest delivery's `reason` contains `text`, and returns that delivery.
    async fn wait_for_reason(&self, text: &str) -> Value {
        let mut oldest = Value::Null;
        wait_until(text, async || {
            oldest = self.list_deliveries().await.into_iter().next().unwrap_or_default();
            oldest["reason"].as_str().is_some_and(|reason| reason.contains(text))
        })
        .await;
        oldest
    }

    fn count_meta_events(&self, name: &str) -> usize {
        self.meta.get_counters().counted.get(name).copied().unwrap_or_default()
    }

    /// The events that the mock Meta server has stored, in order.
    fn list_meta_events(&self) -> Vec<Value> {
        let copies = self.meta.list_received_events().into_iter();
        copies.map(|copy| serde_json::from_str(copy.event.get()).unwrap()).collect()
    }
}

/// Starts a mock LINE server with redelivery enabled, which also duplicates requests and drops responses.
async fn start_unreliable_line(gateway: &Gateway) -> LineMock {
    let options = line::LineOptions {
        webhook_url: Some(gateway.build_public_url("/in/line")),
        secret: LINE_SECRET.into(),
        redelivery_ms: (0..60).map(|round| 10 * round * round).collect(),
        repeat_percent: 20,
        lose_percent: 20,
        ..Default::default()
    };
    LineMock::start_server(get_ephemeral_address(), options).await.unwrap()
}
