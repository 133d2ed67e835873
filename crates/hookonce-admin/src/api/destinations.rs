//! Destinations, and pausing them.

use hookonce_core::delivery::DeliveryState;
use hookonce_engine::health::HealthStatus;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiPage, ApiResult, EmptyBody, OperationRegistry};
use crate::AccessLevel::{Read, Write};
use crate::AdminState;

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation(
        "GET /api/destinations",
        Read,
        "List destinations with their counts",
        list_destinations,
    );
    api.add_operation(
        "POST /api/destinations/{destination}/pause",
        Write,
        "Keep deliveries back",
        pause_destination,
    );
    api.add_operation(
        "POST /api/destinations/{destination}/resume",
        Write,
        "Let deliveries go again",
        resume_destination,
    );
    api.add_operation(
        "POST /api/routes/{route}/resume",
        Write,
        "Accept a route's restored totals",
        resume_route,
    );
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Resumed")]
pub struct ResumeResponse {
    /// The database was missing effects, which now count as applied.
    pub accepted_database: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DestinationView {
    pub name: String,
    pub r#type: String,
    pub state: DestinationStatus,
    /// Why it is paused, if it is.
    pub paused: Option<String>,
    /// It is paused because its database lacks delivered effects, and resuming accepts that.
    pub database_behind: bool,
    /// Why the destination rejects the gateway's token or settings, if it does.
    pub held: Option<String>,
    pub pending: i64,
    pub dead: i64,
    pub in_doubt: i64,
    pub delivered: i64,
}

/// The state of a destination. If several apply, the first is reported.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Flow")]
pub enum DestinationStatus {
    Paused,
    Held,
    /// This node's circuit breaker is open and allows only probes.
    Down,
    DryRun,
    Running,
}

async fn list_destinations(
    admin: AdminState,
    (): (),
    _: EmptyBody,
) -> ApiResult<ApiPage<DestinationView>> {
    let store = &admin.store;
    let counters = store.get_counters().await?;
    let mut items = Vec::new();
    for (name, destination) in &store.get_settings().destinations {
        let paused = store.get_pause_reason(name).await?;
        let HealthStatus { is_down, hold_cause: held } = admin.engine.health.get_status(name);
        let state = match () {
            _ if paused.is_some() => DestinationStatus::Paused,
            _ if held.is_some() => DestinationStatus::Held,
            _ if is_down => DestinationStatus::Down,
            _ if destination.is_dry_run() => DestinationStatus::DryRun,
            _ => DestinationStatus::Running,
        };
        items.push(DestinationView {
            name: name.clone(),
            r#type: destination.target.get_type_name().into(),
            state,
            database_behind: paused.is_some() && store.is_database_behind(name).await?,
            paused,
            held,
            pending: counters.get_delivery_count(name, DeliveryState::Pending),
            dead: counters.get_delivery_count(name, DeliveryState::Dead),
            in_doubt: counters.get_delivery_count(name, DeliveryState::InDoubt),
            delivered: counters.get_delivery_count(name, DeliveryState::Delivered),
        });
    }
    Ok(ApiPage { items, next: None })
}

async fn pause_destination(admin: AdminState, name: String, _: EmptyBody) -> ApiResult<EmptyBody> {
    admin.store.set_paused(name, Some("paused by an operator".into())).await?;
    Ok(EmptyBody {})
}

async fn resume_destination(
    admin: AdminState,
    name: String,
    _: EmptyBody,
) -> ApiResult<ResumeResponse> {
    Ok(ResumeResponse { accepted_database: admin.store.set_paused(name, None).await? })
}

async fn resume_route(admin: AdminState, name: String, _: EmptyBody) -> ApiResult<EmptyBody> {
    admin.store.accept_route_totals(name).await?;
    Ok(EmptyBody {})
}
