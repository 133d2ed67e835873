//! Shared by the mock servers: a clock, a server that stops on drop, and runtime updates of options.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::task::JoinSet;

/// The maximum number of events or messages that a mock server stores. It rejects more until restarted.
pub const STORED_COUNT_MAX: usize = 500_000;

pub type ControlRejection = (StatusCode, String);

/// Returns the time in Unix milliseconds.
pub type WallClock = Arc<dyn Fn() -> i64 + Send + Sync>;

pub fn create_system_clock() -> WallClock {
    Arc::new(|| jiff::Timestamp::now().as_millisecond())
}

/// The default value has no listener and an empty `url`.
#[derive(Default)]
pub struct MockHttpServer {
    pub url: String,
    _task: JoinSet<std::io::Result<()>>,
}

impl MockHttpServer {
    /// Calls `routes` with the server's base URL.
    pub async fn start_listening(
        listen: SocketAddr,
        routes: impl FnOnce(&str) -> Router,
    ) -> anyhow::Result<Self> {
        let listener = tokio::net::TcpListener::bind(listen)
            .await
            .with_context(|| format!("cannot listen on {listen}"))?;
        let url = format!("http://{}", listener.local_addr()?);
        let routes = routes(&url).route("/healthz", get("ok"));
        let mut task = JoinSet::new();
        task.spawn(axum::serve(listener, routes).into_future());
        Ok(Self { url, _task: task })
    }
}

/// Returns a builder for a client that follows no redirects, like a provider's webhook sender.
pub fn create_webhook_client_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none())
}

/// Returns a response whose body fails, which aborts the connection.
pub fn build_aborted_response() -> Response {
    Body::from_stream(futures_util::stream::iter([Err::<Bytes, _>("the reply is lost")]))
        .into_response()
}

/// Encodes `number` as 26 digits of Crockford's base 32, as in a ULID.
pub fn encode_base32(number: u128) -> String {
    const DIGITS: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";
    (0..26)
        .rev()
        .map(|digit_index| char::from(DIGITS[(number >> (5 * digit_index)) as usize % 32]))
        .collect()
}

/// Overwrites the fields of `options` that `changes` names, and returns all options as JSON.
pub fn patch_options<T: Serialize + DeserializeOwned>(
    options: &mut T,
    changes: Map<String, Value>,
) -> Result<Value, ControlRejection> {
    let to_rejection = |error: serde_json::Error| (StatusCode::BAD_REQUEST, error.to_string());
    let mut merged_options = serde_json::to_value(&*options).map_err(to_rejection)?;
    changes.into_iter().for_each(|(name, value)| merged_options[name] = value);
    *options = serde_json::from_value(merged_options.clone()).map_err(to_rejection)?;
    Ok(merged_options)
}

pub fn get_bearer_token(headers: &HeaderMap) -> Option<&str> {
    headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")
}
