//! Whether more traffic may go to the payment gateway.

use hookonce_core::paygate::{GATE_DAYS, count_matching_days, find_hold_reason};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiPage, ApiResult, EmptyBody, OperationRegistry};
use crate::AccessLevel::Read;
use crate::AdminState;

/// The maximum number of days searched for consecutive matching days.
const DAYS_MAX: usize = 366;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RolloutView {
    pub source: String,
    /// How many deposits were settled or put under review in the last three days.
    pub deposits: usize,
    /// How many of them were ever under review.
    pub under_review: usize,
    /// Such as `3.2`. Null without deposits.
    pub under_review_percent: Option<String>,
    /// The number of consecutive days on which `reconcile` has found no difference.
    pub matching_days: usize,
    /// `hold` or `advance`.
    pub verdict: String,
    pub reason: String,
}

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation(
        "GET /api/rollout",
        Read,
        "Say whether to send the payment gateway more traffic",
        list_rollout_statuses,
    );
}

/// One item for each `paygate` source.
async fn list_rollout_statuses(
    admin: AdminState,
    (): (),
    _: EmptyBody,
) -> ApiResult<ApiPage<RolloutView>> {
    let store = &admin.store;
    let settings = admin.engine.settings();
    let now = Timestamp::now();
    let since_ms = now.as_millisecond() - GATE_DAYS as i64 * 24 * 3_600_000;
    let mut items = Vec::new();
    for source in settings.sources.values() {
        if source.source.settings().provider.as_deref() != Some("paygate") {
            continue;
        }
        let (deposits, under_review) =
            store.count_reviewed_deposits(source.name().into(), since_ms).await?;
        let mut results = Vec::new();
        for route in source.routes.iter().filter(|route| route.is_stateful()) {
            results.extend(store.list_reconciliations(route.scope.clone(), DAYS_MAX).await?);
        }
        let matching_days = count_matching_days(&results, TimeZone::UTC.to_datetime(now).date());
        let hold_reason = find_hold_reason(deposits, under_review, matching_days);
        let per_mille = (under_review * 1000).checked_div(deposits);
        items.push(RolloutView {
            source: source.name().into(),
            deposits,
            under_review,
            under_review_percent: per_mille.map(|rate| format!("{}.{}", rate / 10, rate % 10)),
            matching_days,
            verdict: if hold_reason.is_some() { "hold" } else { "advance" }.into(),
            reason: hold_reason
                .unwrap_or_else(|| "under_review is under 5%, and the books have matched".into()),
        });
    }
    Ok(ApiPage { items, next: None })
}
