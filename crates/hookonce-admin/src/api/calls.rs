//! Calls that the application made through `/out`.

use hookonce_store::CallState;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiPage, ApiResult, EmptyBody, OperationRegistry, clamp_page_size, format_timestamp};
use crate::AccessLevel::{Read, Write};
use crate::AdminState;

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CallQuery {
    /// Default: `unresolved`.
    pub state: Option<CallState>,
    pub cursor: Option<i64>,
    pub limit: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CallView {
    pub seq: i64,
    pub source: String,
    /// The `Idempotency-Key` sent to the payment gateway.
    pub key: String,
    pub path: String,
    /// Its `merchant_reference`.
    pub reference: Option<String>,
    pub state: CallState,
    /// The id of the order that the call created or referred to.
    pub order: Option<String>,
    pub attempts: i64,
    /// The result of the last attempt, with the payment gateway's `request_id`.
    pub detail: Option<String>,
    pub created_at: String,
    pub changed_at: String,
}

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation(
        "GET /api/calls",
        Read,
        "List outbound calls, by default the unresolved",
        list_calls,
    );
    api.add_operation(
        "POST /api/calls/{call}/close",
        Write,
        "Say that a call made no order",
        close_call,
    );
}

async fn list_calls(admin: AdminState, (): (), query: CallQuery) -> ApiResult<ApiPage<CallView>> {
    let state = query.state.unwrap_or(CallState::Unresolved);
    let page = admin.store.list_calls(state, query.cursor, clamp_page_size(query.limit)).await?;
    Ok(ApiPage::from_store_page(page, |call| CallView {
        seq: call.seq,
        source: call.source,
        key: call.key,
        path: call.path,
        reference: call.reference,
        state: call.state,
        order: call.order,
        attempts: call.attempts,
        detail: call.detail,
        created_at: format_timestamp(call.created_ms),
        changed_at: format_timestamp(call.changed_ms),
    }))
}

async fn close_call(admin: AdminState, call: i64, _: EmptyBody) -> ApiResult<EmptyBody> {
    admin.store.close_call(call).await?;
    Ok(EmptyBody {})
}
