//! Active alerts and metrics history.

use hookonce_core::rules::EventOutcome;
use hookonce_core::settings::Period;
use hookonce_engine::maintenance::alerts::ActiveAlert;
use hookonce_engine::maintenance::sample_history::Sample;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiPage, ApiResult, EmptyBody, OperationRegistry, format_timestamp};
use crate::AccessLevel::Read;
use crate::{AdminState, ApiError};

const HISTORY_BUCKET_COUNT: u32 = 60;

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation("GET /api/attention", Read, "List what needs an operator", list_alerts);
    api.add_operation(
        "GET /api/history",
        Read,
        "Give this node's figures, in 60 stretches",
        get_history,
    );
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HistoryQuery {
    /// The time range: from `10m` to `24h`. Default: `1h`.
    pub range: Option<Period>,
}

#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "Stretch")]
pub struct HistoryBucket {
    /// The start of the interval.
    pub at: String,
    pub accepted: u64,
    pub duplicate: u64,
    pub stale: u64,
    pub quarantined: u64,
    pub rejected: u64,
    /// The number of acknowledged requests. `answer_micros` is their total latency, and `slowest_micros` the
    /// maximum.
    pub answers: u64,
    pub answer_micros: u64,
    pub slowest_micros: u64,
    /// The maximum observed number of pending deliveries.
    pub pending: i64,
}

async fn list_alerts(admin: AdminState, (): (), _: EmptyBody) -> ApiResult<ApiPage<ActiveAlert>> {
    Ok(ApiPage { items: admin.engine.list_active_alerts().await?, next: None })
}

async fn get_history(
    admin: AdminState,
    (): (),
    query: HistoryQuery,
) -> ApiResult<ApiPage<HistoryBucket>> {
    let range = query.range.unwrap_or(Period::from_seconds(3600));
    if !(Period::from_seconds(600)..=Period::from_days(1)).contains(&range) {
        return Err(ApiError::bad_request("`range` must be from 10m to 24h"));
    }
    let to_bucket = |sample: Sample| HistoryBucket {
        at: format_timestamp(sample.start_ms),
        accepted: sample.get_event_count(EventOutcome::Accepted),
        duplicate: sample.get_event_count(EventOutcome::Duplicate),
        stale: sample.get_event_count(EventOutcome::Stale),
        quarantined: sample.get_event_count(EventOutcome::Quarantined),
        rejected: sample.rejected_count,
        answers: sample.response_count,
        answer_micros: sample.latency_total_micros,
        slowest_micros: sample.latency_max_micros,
        pending: sample.pending_count_max,
    };
    let samples = admin
        .engine
        .get_history(HISTORY_BUCKET_COUNT as usize, range.0 / HISTORY_BUCKET_COUNT)
        .await;
    Ok(ApiPage { items: samples.into_iter().map(to_bucket).collect(), next: None })
}
