use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::Value;

use super::{ApiFault, LineSendReport, LineSharedState, events, sender};
use crate::mock_server::{ControlRejection, patch_options};

type LineStateExtractor = State<Arc<LineSharedState>>;

pub fn build_router() -> Router<Arc<LineSharedState>> {
    let options = async |State(shared): LineStateExtractor, Json(changes)| {
        patch_options(&mut shared.lock_channel().options, changes).map(Json)
    };
    let faults = async |State(shared): LineStateExtractor, Json(faults): Json<Vec<ApiFault>>| {
        shared.lock_channel().inbox.faults.extend(faults)
    };
    Router::new()
        .route("/sandbox/options", post(options))
        .route("/sandbox/faults", post(faults))
        .route("/sandbox/send", post(handle_send))
        .route(
            "/sandbox/messages",
            get(async |State(shared): LineStateExtractor| {
                Json(shared.lock_channel().inbox.messages.clone())
            }),
        )
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct LineSendRequest {
    events: Vec<Value>,
    oddities: bool,
}

async fn handle_send(
    State(shared): LineStateExtractor,
    Json(mut request): Json<LineSendRequest>,
) -> Result<Json<LineSendReport>, ControlRejection> {
    if request.oddities {
        request.events.extend(events::build_edge_case_events());
    }
    sender::send_events(&shared, request.events)
        .await
        .map(Json)
        .map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))
}
