//! The consumer API of a `pull` destination.

use std::collections::BTreeMap;
use std::time::Duration;

use hookonce_core::delivery::{Attempt, Transition};
use hookonce_engine::destinations::http::{build_delivery_headers, detect_content_type};
use hookonce_store::{ClaimedDelivery, Lease, Settlement};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiResult, OperationRegistry};
use crate::AccessLevel::App;
use crate::{AdminState, ApiError};

const COUNT_MAX: usize = 1000;

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation(
        "POST /api/pull/{destination}/lease",
        App,
        "Lease deliveries, waiting for one",
        lease_deliveries,
    );
    api.add_operation(
        "POST /api/pull/{destination}/ack",
        App,
        "Acknowledge leased deliveries",
        acknowledge_leases,
    );
    api.add_operation(
        "POST /api/pull/{destination}/release",
        App,
        "Give leased deliveries back",
        release_leases,
    );
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LeaseRequest {
    /// At most this many deliveries: 1 to 1000.
    pub max: usize,
    /// How long to wait if there is none: up to 60.
    pub wait_seconds: u64,
    /// The duration of the exclusive lease: 1 to 3600. After it expires, the deliveries can be leased again.
    pub lease_seconds: u64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Leased")]
pub struct LeaseResponse {
    pub deliveries: Vec<LeasedDeliveryView>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "LeasedDelivery")]
pub struct LeasedDeliveryView {
    /// The idempotency key, identical for every lease of this delivery. Drop an id that you have processed.
    pub id: String,
    /// The token with which to acknowledge or release the delivery.
    pub lease: String,
    /// The headers that an `http` destination would receive, except the signature.
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Acknowledge")]
pub struct AcknowledgeRequest {
    pub leases: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Release")]
pub struct ReleaseRequest {
    pub leases: Vec<String>,
    /// The delay before the deliveries can be leased again: up to 86400.
    #[serde(default)]
    pub delay_seconds: u64,
    /// An error message for the operator.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Settled")]
pub struct SettleResponse {
    /// The leases that changed nothing: their deliveries had completed or been leased again.
    pub void: Vec<String>,
}

impl Default for LeaseRequest {
    fn default() -> LeaseRequest {
        LeaseRequest { max: 100, wait_seconds: 0, lease_seconds: 30 }
    }
}

async fn lease_deliveries(
    admin: AdminState,
    destination: String,
    input: LeaseRequest,
) -> ApiResult<LeaseResponse> {
    let count_max = validate_range("max", input.max as u64, 1, COUNT_MAX as u64)? as usize;
    let lease = Duration::from_secs(validate_range("lease_seconds", input.lease_seconds, 1, 3600)?);
    let wait = Duration::from_secs(validate_range("wait_seconds", input.wait_seconds, 0, 60)?);
    let deliveries = admin.engine.lease_deliveries(&destination, count_max, lease, wait).await?;
    Ok(LeaseResponse { deliveries: deliveries.iter().map(to_leased_delivery_view).collect() })
}

async fn acknowledge_leases(
    admin: AdminState,
    destination: String,
    input: AcknowledgeRequest,
) -> ApiResult<SettleResponse> {
    settle_leases(
        &admin,
        &destination,
        &input.leases,
        Transition::Delivered,
        Some(Attempt::default()),
    )
    .await
}

async fn release_leases(
    admin: AdminState,
    destination: String,
    input: ReleaseRequest,
) -> ApiResult<SettleResponse> {
    let delay =
        Duration::from_secs(validate_range("delay_seconds", input.delay_seconds, 0, 86_400)?);
    let attempt = input
        .error
        .map(|error| Attempt { detail: error.chars().take(300).collect(), ..Attempt::default() });
    settle_leases(&admin, &destination, &input.leases, Transition::Release(delay), attempt).await
}

async fn settle_leases(
    admin: &AdminState,
    destination: &str,
    leases: &[String],
    transition: Transition,
    attempt: Option<Attempt>,
) -> ApiResult<SettleResponse> {
    validate_range("the number of leases", leases.len() as u64, 0, COUNT_MAX as u64)?;
    let parse_settlement = |text: &String| {
        let lease = text.split_once('.').and_then(|(seq, token)| {
            Some(Lease { seq: seq.parse().ok()?, token: token.parse().ok()? })
        });
        let lease = lease
            .ok_or_else(|| ApiError::bad_request("send each delivery's `lease`, not its `id`"))?;
        Ok(Settlement { lease, transition, attempt: attempt.clone() })
    };
    let void_leases = admin
        .engine
        .settle_leases(destination, leases.iter().map(parse_settlement).collect::<ApiResult<_>>()?)
        .await?;
    Ok(SettleResponse { void: void_leases.into_iter().map(format_lease).collect() })
}

fn to_leased_delivery_view(leased_delivery: &ClaimedDelivery) -> LeasedDeliveryView {
    let headers = build_delivery_headers(leased_delivery)
        .chain([("content-type", detect_content_type(leased_delivery).into())]);
    LeasedDeliveryView {
        id: leased_delivery.delivery.id.clone(),
        lease: format_lease(leased_delivery.lease),
        headers: headers.map(|(name, value)| (name.into(), value)).collect(),
        body: String::from_utf8_lossy(&leased_delivery.body).into_owned(),
    }
}

fn format_lease(lease: Lease) -> String {
    format!("{}.{}", lease.seq, lease.token)
}

fn validate_range(name: &str, value: u64, min: u64, max: u64) -> ApiResult<u64> {
    (min..=max)
        .contains(&value)
        .then_some(value)
        .ok_or_else(|| ApiError::bad_request(format!("{name} must be from {min} to {max}")))
}
