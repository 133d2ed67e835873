use std::collections::HashMap;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::json;
use serde_json::value::RawValue;

use super::dataset::Dataset;
use super::{MetaFault, SharedDataset};
use crate::mock_server::{build_aborted_response, get_bearer_token, patch_options};

const BATCH_MAX: usize = 1000;
const HANG_DURATION: Duration = Duration::from_secs(120);

pub fn build_router(shared: SharedDataset) -> Router {
    let options = async |State(shared): State<SharedDataset>, Json(changes)| {
        patch_options(&mut shared.lock_dataset().options, changes).map(Json)
    };
    let faults = async |State(shared): State<SharedDataset>, Json(faults): Json<Vec<MetaFault>>| {
        shared.lock_dataset().faults.extend(faults)
    };
    Router::new()
        .route("/{version}/{dataset}", get(read_dataset))
        .route("/{version}/{dataset}/events", post(handle_events))
        .route("/sandbox/options", post(options))
        .route("/sandbox/faults", post(faults))
        .route(
            "/sandbox/tally",
            get(async |State(shared): State<SharedDataset>| {
                Json(shared.lock_dataset().get_counters())
            }),
        )
        .route(
            "/sandbox/events",
            get(async |State(shared): State<SharedDataset>| {
                Json(shared.lock_dataset().received.clone())
            }),
        )
        .layer(DefaultBodyLimit::max(32 << 20))
        .with_state(shared)
}

/// The HTTP status, Meta's error code and subcode, and the message.
struct MetaApiError(u16, u32, Option<u32>, &'static str);

impl IntoResponse for MetaApiError {
    fn into_response(self) -> Response {
        let MetaApiError(status, code, subcode, message) = self;
        let mut error = json!({"message": message, "type": "OAuthException", "code": code, "is_transient": false, "fbtrace_id": "sandbox"});
        if let Some(subcode) = subcode {
            error["error_subcode"] = subcode.into();
        }
        let usage = r#"{"1":[{"type":"ads_management","call_count":100,"estimated_time_to_regain_access":1}]}"#;
        let usage = (code == 80004).then_some([("x-business-use-case-usage", usage)]);
        (StatusCode::from_u16(status).unwrap_or_default(), usage, Json(json!({"error": error})))
            .into_response()
    }
}

/// Checks the token and the dataset id, and leaves the counters and the queued faults unchanged.
async fn read_dataset(
    State(shared): State<SharedDataset>,
    Path((_, dataset_id)): Path<(String, String)>,
    Query(query): Query<HashMap<String, String>>,
    headers: HeaderMap,
) -> Result<Response, MetaApiError> {
    let token = get_bearer_token(&headers).or(query.get("access_token").map(String::as_str));
    authorise_request(&shared.lock_dataset(), &dataset_id, token)?;
    Ok(Json(json!({"id": dataset_id})).into_response())
}

async fn handle_events(
    State(shared): State<SharedDataset>,
    Path((_, dataset_id)): Path<(String, String)>,
    Query(query): Query<HashMap<String, String>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, MetaApiError> {
    let (token, events) = read_body(&body);
    let token = get_bearer_token(&headers)
        .or(query.get("access_token").map(String::as_str))
        .or(token.as_deref());
    let count = events.len();
    let fault = ingest_events(&mut shared.lock_dataset(), &dataset_id, token, events)?;
    Ok(match fault {
        Some(MetaFault::BadGateway) => {
            (StatusCode::BAD_GATEWAY, Html("<h1>502 Bad Gateway</h1>")).into_response()
        }
        Some(MetaFault::StoreThenFail) => {
            MetaApiError(500, 2, None, "the service is unavailable for now").into_response()
        }
        Some(MetaFault::StoreThenReset) => build_aborted_response(),
        Some(MetaFault::StoreThenHang) => {
            tokio::time::sleep(HANG_DURATION).await;
            build_aborted_response()
        }
        _ => Json(json!({"events_received": count, "messages": [], "fbtrace_id": "sandbox"}))
            .into_response(),
    })
}

/// Applies the request to `dataset`, and returns the fault to inject into its response.
fn ingest_events(
    dataset: &mut Dataset,
    id: &str,
    token: Option<&str>,
    events: Vec<Box<RawValue>>,
) -> Result<Option<MetaFault>, MetaApiError> {
    dataset.counters.requests += 1;
    authorise_request(dataset, id, token).inspect_err(|_| dataset.counters.unauthorised += 1)?;
    let Some(last) = events.last().filter(|_| events.len() <= BATCH_MAX) else {
        return Err(MetaApiError(400, 100, None, "data must be a list of 1 to 1000 events"));
    };
    let fault = dataset.take_next_fault();
    let mut throttled = |status, code| {
        dataset.counters.throttled += 1;
        Err(MetaApiError(status, code, None, "the request limit has been reached"))
    };
    match fault {
        Some(MetaFault::Throttle) => return throttled(400, 17),
        Some(MetaFault::TooManyRequests) => return throttled(429, 4),
        Some(MetaFault::ThrottleForAMinute) => return throttled(400, 80004),
        Some(MetaFault::BadGateway) => return Ok(fault),
        Some(MetaFault::RefuseLast) => dataset.reject_event(last),
        Some(MetaFault::StoreThenHang | MetaFault::StoreThenReset | MetaFault::StoreThenFail) => {
            dataset.counters.replies_lost += 1
        }
        None => {}
    }
    dataset
        .store_events(events)
        .map_err(|(subcode, text)| MetaApiError(400, 100, Some(subcode), text))?;
    Ok(fault)
}

fn authorise_request(dataset: &Dataset, id: &str, token: Option<&str>) -> Result<(), MetaApiError> {
    let options = &dataset.options;
    if token.is_none_or(|token| {
        token.is_empty() || options.token.as_ref().is_some_and(|expected| expected != token)
    }) {
        Err(MetaApiError(400, 190, None, "the access token is missing or invalid"))
    } else if options.token_expires_after.is_some_and(|events| dataset.received.len() >= events) {
        Err(MetaApiError(400, 190, Some(463), "the access token has expired"))
    } else if options.dataset_id.as_ref().is_some_and(|expected| expected != id) {
        Err(MetaApiError(400, 100, Some(33), "no such dataset, or no access to it"))
    } else {
        Ok(())
    }
}

/// Returns the token and the events of a JSON or form body. Meta's Python SDK encodes each event as a JSON
/// string.
fn read_body(body: &[u8]) -> (Option<String>, Vec<Box<RawValue>>) {
    let unquoted =
        |raw: &RawValue| serde_json::from_str(raw.get()).unwrap_or_else(|_| raw.get().to_owned());
    let mut fields: HashMap<String, String> =
        match serde_json::from_slice::<HashMap<String, &RawValue>>(body) {
            Ok(fields) => fields.into_iter().map(|(name, raw)| (name, unquoted(raw))).collect(),
            Err(_) => form_urlencoded::parse(body).into_owned().collect(),
        };
    let data = fields.remove("data").unwrap_or_default();
    let events = serde_json::from_str::<Vec<&RawValue>>(&data).unwrap_or_default();
    let events =
        events.into_iter().map(|raw| RawValue::from_string(unquoted(raw)).unwrap_or_default());
    (fields.remove("access_token"), events.collect())
}
