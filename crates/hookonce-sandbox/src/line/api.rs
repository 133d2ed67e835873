//! The reply and push endpoints of the Messaging API.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::LineSharedState;
use crate::mock_server::{STORED_COUNT_MAX, get_bearer_token};

const REPLY_TOKEN_LIFETIME: Duration = Duration::from_secs(60);
const RETRY_KEY_HEADER: &str = "x-line-retry-key";

/// One accepted call.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LineApiCall {
    pub reply_token: Option<String>,
    pub to: Option<String>,
    #[serde(default)]
    pub messages: Vec<Value>,
}

/// A fault to inject into one API call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApiFault {
    AcceptThenFail,
    RateLimit,
    MonthlyLimit,
}

#[derive(Default)]
pub struct LineInbox {
    pub messages: Vec<LineApiCall>,
    pub faults: VecDeque<ApiFault>,
    /// The index in `messages` of each retry key's call.
    retry_keys: HashMap<String, usize>,
}

struct LineApiError(StatusCode, &'static str);

impl IntoResponse for LineApiError {
    fn into_response(self) -> Response {
        (
            self.0,
            [("x-line-request-id", generate_rejected_request_id())],
            Json(json!({"message": self.1})),
        )
            .into_response()
    }
}

fn generate_rejected_request_id() -> String {
    format!("refused-{:x}", fastrand::u64(..))
}

pub fn build_router() -> Router<Arc<LineSharedState>> {
    Router::new()
        .route("/v2/bot/message/reply", post(handle_reply))
        .route("/v2/bot/message/push", post(handle_push))
}

async fn handle_reply(
    State(shared): State<Arc<LineSharedState>>,
    headers: HeaderMap,
    Json(call): Json<LineApiCall>,
) -> Result<Response, LineApiError> {
    if headers.contains_key(RETRY_KEY_HEADER) {
        return Err(LineApiError(StatusCode::BAD_REQUEST, "A reply takes no retry key"));
    }
    let mut channel = shared.lock_channel();
    let fault = channel.inbox.check_call(&headers, &call)?;
    let sent_time =
        call.reply_token.as_ref().and_then(|token| channel.reply_tokens.get_mut(token)?.take());
    if sent_time.is_none_or(|sent_time| sent_time.elapsed() > REPLY_TOKEN_LIFETIME) {
        return Err(LineApiError(StatusCode::BAD_REQUEST, "Invalid reply token"));
    }
    channel.inbox.accept_call(call, fault)
}

async fn handle_push(
    State(shared): State<Arc<LineSharedState>>,
    headers: HeaderMap,
    Json(call): Json<LineApiCall>,
) -> Result<Response, LineApiError> {
    let key = headers.get(RETRY_KEY_HEADER).map(|key| key.to_str().unwrap_or_default().to_owned());
    let is_uuid = |key: &String| {
        key.len() == 36 && key.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
    };
    if call.to.is_none() || !key.as_ref().is_none_or(is_uuid) {
        return Err(LineApiError(
            StatusCode::BAD_REQUEST,
            "A push needs `to`, and its retry key must be a UUID",
        ));
    }
    let inbox = &mut shared.lock_channel().inbox;
    let fault = inbox.check_call(&headers, &call)?;
    if let Some(&index) = key.as_ref().and_then(|key| inbox.retry_keys.get(key)) {
        let ids = [
            ("x-line-request-id", generate_rejected_request_id()),
            ("x-line-accepted-request-id", format!("accepted-{index}")),
        ];
        let body = json!({"message": "The retry key is already accepted", "sentMessages": inbox.build_sent_messages(index)});
        return Ok((StatusCode::CONFLICT, ids, Json(body)).into_response());
    }
    inbox.retry_keys.extend(key.map(|key| (key, inbox.messages.len())));
    inbox.accept_call(call, fault)
}

impl LineInbox {
    fn check_call(
        &mut self,
        headers: &HeaderMap,
        call: &LineApiCall,
    ) -> Result<Option<ApiFault>, LineApiError> {
        let limited = |text| Err(LineApiError(StatusCode::TOO_MANY_REQUESTS, text));
        if get_bearer_token(headers).is_none() {
            return Err(LineApiError(StatusCode::UNAUTHORIZED, "A channel access token is needed"));
        } else if !(1..=5).contains(&call.messages.len()) {
            return Err(LineApiError(StatusCode::BAD_REQUEST, "A call carries 1 to 5 messages"));
        }
        match self.faults.pop_front() {
            Some(ApiFault::RateLimit) => limited("The API rate limit has been exceeded."),
            Some(ApiFault::MonthlyLimit) => limited("You have reached your monthly limit."),
            _ if self.messages.len() >= STORED_COUNT_MAX => {
                limited("The stand-in is full; restart it")
            }
            fault => Ok(fault),
        }
    }

    fn accept_call(
        &mut self,
        call: LineApiCall,
        fault: Option<ApiFault>,
    ) -> Result<Response, LineApiError> {
        let index = self.messages.len();
        self.messages.push(call);
        if fault == Some(ApiFault::AcceptThenFail) {
            return Err(LineApiError(StatusCode::INTERNAL_SERVER_ERROR, "Internal server error"));
        }
        let id = [("x-line-request-id", format!("accepted-{index}"))];
        Ok((id, Json(json!({"sentMessages": self.build_sent_messages(index)}))).into_response())
    }

    fn build_sent_messages(&self, index: usize) -> Value {
        let describe_message = |message_index| json!({"id": format!("6{index:016}{message_index}"), "quoteToken": "sandbox"});
        (0..self.messages[index].messages.len()).map(describe_message).collect()
    }
}
