//! Shared test helpers.

mod gateway;
mod load;
mod sender;
mod server;
mod wallet_database;

pub use gateway::{CommandOutput, Gateway, build_hookonce_command, fetch_status};
pub use hookonce_testkit::{MockReceiver, from_millis, get_env_count, wait_until};
pub use load::LoadGenerator;
pub use sender::WebhookSender;
use serde_json::json;
pub use server::spawn_server;
pub use wallet_database::WalletDatabase;

pub const SHOP_SECRET: &str = "whsec_c2hvcC1zZWNyZXQtc2hvcC1zZWNyZXQtc2hvcC1zZWM=";
pub const APP_SECRET: &str = "whsec_YXBwLXNlY3JldC1hcHAtc2VjcmV0LWFwcC1zZWNyZXQ=";
pub const LINE_SECRET: &str = "8c570fa6dd201bb328f1c1eac23a96d8";

/// The sources `shop`, whose events come from [`build_order_event`], and `line`.
pub fn build_source_settings() -> String {
    format!(
        r#"
        [sources.shop]
        provider = "standard_webhooks"
        secret = "{SHOP_SECRET}"
        id = 'event.id'
        object = 'event.?data.id'
        version = 'event.data.version'

        [sources.line]
        provider = "line"
        secret = "{LINE_SECRET}"
        "#
    )
}

/// An `http` destination. The caller can append further keys.
pub fn build_http_destination(name: &str, url: &str) -> String {
    format!("[destinations.{name}]\ntype = 'http'\nurl = '{url}'\nsecret = '{APP_SECRET}'\n")
}

/// A `pull` destination that gets every event of `source`.
pub fn build_pull_settings(name: &str, source: &str) -> String {
    format!("[destinations.{name}]\ntype = 'pull'\n{}", build_route("all", source, name))
}

/// A destination's `retry` setting with 300 times `delay`, so that an outage causes no dead letter.
pub fn build_retry_setting(delay: &str) -> String {
    format!("retry = [{}]", format!("'{delay}',").repeat(300))
}

/// A route. The caller can append further keys.
pub fn build_route(name: &str, from: &str, to: &str) -> String {
    format!("[routes.{name}]\nfrom = '{from}'\nto = '{to}'\n")
}

/// Both sources of [`build_source_settings`], with every event routed to the destination `app`, which
/// also has `destination_keys`.
pub fn build_forwarding_settings(url: &str, destination_keys: &str) -> String {
    let routes = build_route("shop", "shop", "app") + &build_route("line", "line", "app");
    format!(
        "{}{}{destination_keys}\n{routes}",
        build_source_settings(),
        build_http_destination("app", url)
    )
}

/// An event of the source `shop`: order `object` has `amount` at `version`.
pub fn build_order_event(object: &str, version: u64, amount: i64) -> String {
    let data = json!({"id": object, "version": version, "amount": amount});
    json!({"id": format!("{object}-v{version}"), "type": "order.updated", "data": data}).to_string()
}

/// A request body for the source `line` that contains `events`.
pub fn build_line_batch(events: &[impl AsRef<str>]) -> String {
    let events: Vec<_> = events.iter().map(AsRef::as_ref).collect();
    format!(r#"{{"destination":"U1","events":[{}]}}"#, events.join(","))
}

/// `text` is inserted into the JSON without escaping.
pub fn build_line_text_event(id: &str, text: &str) -> String {
    format!(
        r#"{{"type":"message","webhookEventId":"{id}","timestamp":1798761600000,"message":{{"type":"text","id":"m{id}","text":"{text}"}}}}"#
    )
}

/// The type of store that a gateway uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreBackend {
    Embedded,
    Postgres,
}

impl StoreBackend {
    /// The settings line that selects a new, empty store.
    pub fn create_store_setting(self) -> String {
        match self {
            StoreBackend::Embedded => String::new(),
            StoreBackend::Postgres => {
                let server = hookonce_testkit::servers::Postgres::get_shared();
                format!("store = '{}'\n", server.get_url(&server.create_database()))
            }
        }
    }

    pub async fn start_gateway(self, settings: &str) -> Gateway {
        Gateway::start(&(self.create_store_setting() + settings)).await
    }
}

/// Makes two tests of each `async fn name(backend: Backend)`, one for each store.
macro_rules! on_both_stores {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use $crate::support::StoreBackend;

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn embedded() {
                super::$name(StoreBackend::Embedded).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn postgres() {
                super::$name(StoreBackend::Postgres).await;
            }
        }
    )*};
}
pub(crate) use on_both_stores;

/// Replaces the directory `to` with a copy of `from`.
pub fn copy_directory(from: &std::path::Path, to: &std::path::Path) {
    let _ = std::fs::remove_dir_all(to);
    let status = std::process::Command::new("cp").arg("-a").args([from, to]).status();
    assert!(status.unwrap().success());
}
