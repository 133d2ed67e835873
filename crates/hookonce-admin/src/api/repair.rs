//! Reapplying the effects that are missing from a `sql` destination's database.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::deliveries::DeliveryView;
use super::time_argument::build_query_range;
use super::{ApiResult, OperationRegistry, TimeArgument};
use crate::AccessLevel::Write;
use crate::AdminState;

const LISTED_COUNT_MAX: usize = 1000;

pub(super) fn register_operations(api: &mut OperationRegistry) {
    let method_and_path = "POST /api/destinations/{destination}/repair";
    api.add_operation(
        method_and_path,
        Write,
        "Apply the delivered effects that the database lacks",
        repair_database,
    );
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RepairRequest {
    /// Only effects that were delivered from this time on. Default: since the database was last accepted.
    pub since: Option<TimeArgument>,
    /// Only list them.
    pub preview: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RepairResult {
    /// How many effects were applied, or would be.
    pub rebuilt_count: usize,
    /// The first 1,000 of them.
    pub rebuilt: Vec<DeliveryView>,
    /// Every effect that is missing and cannot be applied, with the cause as its `reason`.
    pub unrebuildable: Vec<DeliveryView>,
    /// The effects applied manually in that period. They are not reapplied, so check that the tables have
    /// them.
    pub hand_applied: Vec<DeliveryView>,
    /// The number of missing effects from before `since`.
    pub earlier_count: usize,
    /// How many deliveries have been pruned that the database may also lack.
    pub pruned_count: i64,
    /// The database may also lack effects whose deliveries were lost in a rollback of the store itself.
    pub lacks_unrecorded: bool,
    /// The destination was paused for its database, which now lacks nothing.
    pub resumed: bool,
}

impl RepairResult {
    /// Whether the database lacks something that no repair can apply.
    pub fn has_unrebuildable(&self) -> bool {
        !self.unrebuildable.is_empty() || self.pruned_count > 0 || self.lacks_unrecorded
    }
}

async fn repair_database(
    admin: AdminState,
    name: String,
    request: RepairRequest,
) -> ApiResult<RepairResult> {
    let since_ms = build_query_range(request.since, None, None).since_ms;
    let report = admin.store.repair_database(&name, since_ms, request.preview).await?;
    let unrebuildable = report
        .unrebuildable
        .into_iter()
        .map(|effect| DeliveryView { reason: Some(effect.cause), ..effect.delivery.into() });
    Ok(RepairResult {
        rebuilt_count: report.rebuilt.len(),
        rebuilt: report.rebuilt.into_iter().take(LISTED_COUNT_MAX).map(Into::into).collect(),
        unrebuildable: unrebuildable.collect(),
        hand_applied: report.hand_applied.into_iter().map(Into::into).collect(),
        earlier_count: report.earlier_count,
        pruned_count: report.pruned_count,
        lacks_unrecorded: report.lacks_unrecorded,
        resumed: report.is_resumed,
    })
}
