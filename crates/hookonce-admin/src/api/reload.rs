//! Applying the settings file to the running gateway.

use std::pin::Pin;

use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiResult, EmptyBody, OperationRegistry};
use crate::AccessLevel::Write;
use crate::{AdminState, ApiError};

/// Resolves to the changes, or to the error that left the previous settings active.
pub type ReloadFuture = Pin<Box<dyn Future<Output = Result<Vec<String>, String>> + Send>>;

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation(
        "POST /api/reload",
        Write,
        "Apply this node's settings file",
        reload_settings,
    );
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Reloaded")]
pub struct ReloadResponse {
    /// One line for each table or key that differs, and for each consequence to stored state.
    pub changes: Vec<String>,
}

async fn reload_settings(admin: AdminState, (): (), _: EmptyBody) -> ApiResult<ReloadResponse> {
    // Spawn a task, so that a client disconnect cannot cancel the reload midway.
    let result = tokio::spawn((admin.reload)()).await;
    let stopping = |_| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the gateway is stopping");
    let changes = result.map_err(stopping)?.map_err(|cause| {
        ApiError::new(StatusCode::CONFLICT, format!("the old settings stay in force: {cause}"))
    })?;
    admin.store.record_action("reload", changes.join(", ")).await?;
    Ok(ReloadResponse { changes })
}
