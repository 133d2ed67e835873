//! The operations under `/api`. The console and the command line use only these.

pub mod actions;
pub mod audit;
pub mod bulk;
pub mod calls;
pub mod contacts;
pub mod deliveries;
pub mod destinations;
pub mod erase;
pub mod event_trace;
pub mod events;
mod outbound;
pub mod overview;
pub mod pull;
pub mod reconciliation;
pub mod reload;
pub mod repair;
pub mod rollout;
pub mod routes;
pub mod search;
mod time_argument;

use axum::http::StatusCode;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use time_argument::TimeArgument;

use crate::ApiError;
pub use crate::operations::EmptyBody;
use crate::operations::OperationRegistry;

const PAGE_SIZE_DEFAULT: usize = 100;
const PAGE_SIZE_MAX: usize = 1000;

type ApiResult<T> = Result<T, ApiError>;

pub(crate) fn build_operations() -> OperationRegistry {
    let mut api = OperationRegistry::new();
    actions::register_operations(&mut api);
    audit::register_operations(&mut api);
    contacts::register_operations(&mut api);
    calls::register_operations(&mut api);
    deliveries::register_operations(&mut api);
    destinations::register_operations(&mut api);
    erase::register_operations(&mut api);
    events::register_operations(&mut api);
    outbound::register_operations(&mut api);
    overview::register_operations(&mut api);
    pull::register_operations(&mut api);
    reconciliation::register_operations(&mut api);
    reload::register_operations(&mut api);
    repair::register_operations(&mut api);
    rollout::register_operations(&mut api);
    routes::register_operations(&mut api);
    search::register_operations(&mut api);
    api
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Page")]
pub struct ApiPage<T> {
    pub items: Vec<T>,
    /// The `cursor` of the next page, or null at the end. A page can be empty and still have one.
    pub next: Option<i64>,
}

impl<T> ApiPage<T> {
    fn from_store_page<S>(page: hookonce_store::Page<S>, to_view: impl Fn(S) -> T) -> ApiPage<T> {
        ApiPage { items: page.items.into_iter().map(to_view).collect(), next: page.next }
    }
}

fn clamp_page_size(limit: Option<usize>) -> usize {
    limit.unwrap_or(PAGE_SIZE_DEFAULT).clamp(1, PAGE_SIZE_MAX)
}

/// Runs CPU-bound `work`, such as expressions on many events, on the blocking pool so that it does not delay
/// other requests.
async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> ApiResult<T> {
    let stopped = |_| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the gateway is stopping");
    tokio::task::spawn_blocking(work).await.map_err(stopped)
}

/// Formats `unix_ms` as RFC 3339, in UTC.
pub fn format_timestamp(unix_ms: i64) -> String {
    format!("{:.3}", Timestamp::from_millisecond(unix_ms).unwrap_or_default())
}
