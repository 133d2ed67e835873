//! `/out/<source>/<path>`, where the application calls a source's API.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use hookonce_engine::paygate::{OutboundCall, OutboundError};
use http_body_util::LengthLimitError;
use tokio::sync::Semaphore;

use crate::operations::OperationRegistry;
use crate::{AccessLevel, AdminState};

/// Concurrent calls above this limit get an immediate 503.
const CONCURRENT_CALLS_MAX: usize = 512;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn register_operations(api: &mut OperationRegistry) {
    let semaphore = Arc::new(Semaphore::new(CONCURRENT_CALLS_MAX));
    let handler = async move |State(admin): State<AdminState>, request: Request| -> Response {
        if let Err(error) = admin.authorize_request(request.headers(), AccessLevel::App).await {
            return error.into_response();
        }
        let response = forward_call(admin, semaphore, request).await;
        response.unwrap_or_else(OutboundError::into_response).map(Body::from)
    };
    api.add_raw_route("/out/{*target}", any(handler));
}

async fn forward_call(
    admin: AdminState,
    semaphore: Arc<Semaphore>,
    request: Request,
) -> Result<Response<Bytes>, OutboundError> {
    let permit = semaphore.try_acquire_owned().map_err(|_| OutboundError::Overloaded)?;
    let (head, body) = request.into_parts();
    let target = head.uri.path().strip_prefix("/out/").and_then(|rest| rest.split_once('/'));
    let (source, path) = target.ok_or(OutboundError::InvalidPath)?;
    let bytes_max = admin.engine.settings().server.body_bytes_max;
    let body = match tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, bytes_max)).await
    {
        Ok(Ok(body)) => body,
        Ok(Err(error)) if error.source().is_some_and(|cause| cause.is::<LengthLimitError>()) => {
            let rejection = OutboundError::TooLarge(bytes_max);
            return Err(admin
                .engine
                .check_outbound_rejection(source, &head.headers, rejection)
                .await);
        }
        _ => return Err(OutboundError::Incomplete),
    };
    let call = OutboundCall {
        source: source.into(),
        path: format!("/{path}"),
        query: head.uri.query().map(Into::into),
        method: head.method,
        headers: head.headers,
        body,
    };
    let task = tokio::spawn(async move {
        let _permit = permit;
        admin.engine.execute_outbound_call(call).await
    });
    task.await.unwrap_or(Err(OutboundError::Overloaded))
}
