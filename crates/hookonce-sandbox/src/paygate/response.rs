use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::gateway::generate_id;

#[derive(Debug, Clone)]
pub struct GatewayResponse {
    pub status: u16,
    pub body: String,
    pub replayed: bool,
}

/// Both variants are sent as the response. `Err` exists so that `?` can return a rejection early.
pub type GatewayResult = Result<GatewayResponse, GatewayResponse>;

impl GatewayResponse {
    pub fn from_json(status: u16, body: &Value) -> Self {
        Self { status, body: body.to_string(), replayed: false }
    }

    pub fn from_items(items: impl IntoIterator<Item = Value>) -> Self {
        Self::from_json(200, &json!({"data": Value::from_iter(items)}))
    }

    pub fn new_rejection(status: u16, code: &str, message: impl ToString) -> Self {
        Self::new_error(status, code, message.to_string(), None)
    }

    pub fn new_retryable_error(status: u16, code: &str, message: &str) -> Self {
        Self::new_error(status, code, message.into(), Some(1))
    }

    fn new_error(
        status: u16,
        code: &str,
        message: String,
        retry_after_seconds: Option<u32>,
    ) -> Self {
        let error = json!({
            "code": code,
            "message": message,
            "retryable": retry_after_seconds.is_some(),
            "retry_after_seconds": retry_after_seconds,
            "request_id": generate_id("req"),
        });
        Self::from_json(status, &json!({"error": error}))
    }
}

impl IntoResponse for GatewayResponse {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let replayed = self.replayed.then_some([("idempotent-replay", "true")]);
        (status, replayed, [(header::CONTENT_TYPE, "application/json")], self.body).into_response()
    }
}
