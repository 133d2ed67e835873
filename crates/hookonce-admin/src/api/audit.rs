//! The audit log of operator actions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiPage, ApiResult, OperationRegistry, clamp_page_size, format_timestamp};
use crate::AccessLevel::Read;
use crate::AdminState;

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation(
        "GET /api/audit",
        Read,
        "List operators' actions, newest first",
        list_audit_entries,
    );
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditQuery {
    pub cursor: Option<i64>,
    pub limit: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct AuditView {
    pub seq: i64,
    pub at: String,
    /// `console`, `command line` or `api`.
    pub actor: String,
    pub action: String,
    /// The target of the action.
    pub detail: String,
}

async fn list_audit_entries(
    admin: AdminState,
    (): (),
    query: AuditQuery,
) -> ApiResult<ApiPage<AuditView>> {
    let page = admin.store.list_audit_entries(query.cursor, clamp_page_size(query.limit)).await?;
    Ok(ApiPage::from_store_page(page, |entry| AuditView {
        seq: entry.seq,
        at: format_timestamp(entry.at_ms),
        actor: entry.actor,
        action: entry.action,
        detail: entry.detail,
    }))
}
