//! Deliveries.

use hookonce_core::delivery::{Attempt, Delivery, DeliveryState, ReasonCode, Seq};
use hookonce_store::DeliveryFilter;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::time_argument::{TimeArgument, build_query_range};
use super::{ApiPage, ApiResult, EmptyBody, OperationRegistry, clamp_page_size, format_timestamp};
use crate::AccessLevel::Read;
use crate::{AdminState, ApiError};

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation(
        "GET /api/deliveries",
        Read,
        "List deliveries, newest first",
        list_deliveries,
    );
    api.add_operation(
        "GET /api/deliveries/{delivery}",
        Read,
        "Show a delivery, by number or id",
        get_delivery,
    );
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeliveryQuery {
    pub destination: Option<String>,
    pub route: Option<String>,
    pub state: Option<DeliveryState>,
    pub since: Option<TimeArgument>,
    pub until: Option<TimeArgument>,
    pub cursor: Option<Seq>,
    pub limit: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DeliveryView {
    /// Its sequence number in this store.
    pub seq: Seq,
    /// The id that the destination sees.
    pub id: String,
    /// Its event's sequence number.
    pub event: Seq,
    pub route: String,
    pub destination: String,
    pub state: DeliveryState,
    pub reason: Option<String>,
    /// Set for the reasons that affect what can be done with it.
    pub reason_code: Option<ReasonCode>,
    /// The `once` value, or the object of a balance.
    pub key: Option<String>,
    pub delta: Option<i64>,
    pub total: Option<i64>,
    /// The delivery that this one sends again.
    pub replay_of: Option<Seq>,
    pub attempts: i64,
    /// How many times it may have had its effect without a confirmed outcome.
    pub unknown_outcomes: i64,
    pub created_at: String,
    pub changed_at: String,
    pub next_attempt_at: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DeliveryDetail {
    #[serde(flatten)]
    pub delivery: DeliveryView,
    /// The output of the route's `body`. Null if the event's own bytes are sent.
    pub body: Option<String>,
    pub history: Vec<Attempt>,
}

impl From<Delivery> for DeliveryView {
    fn from(delivery: Delivery) -> DeliveryView {
        let held_reason = (delivery.state == DeliveryState::Blocked)
            .then(|| "waiting for an earlier delivery of its object".into());
        DeliveryView {
            next_attempt_at: (delivery.state == DeliveryState::Pending && delivery.lease.is_none())
                .then(|| format_timestamp(delivery.due_ms)),
            seq: delivery.seq,
            id: delivery.id,
            event: delivery.event,
            route: delivery.route,
            destination: delivery.destination,
            state: delivery.state.to_public(),
            reason: held_reason.or(delivery.reason),
            reason_code: delivery.reason_code,
            key: delivery.effect,
            delta: delivery.amount.map(|amount| amount.delta),
            total: delivery.amount.map(|amount| amount.total),
            replay_of: delivery.replay_of,
            attempts: delivery.attempt_count,
            unknown_outcomes: delivery.unknown_outcome_count,
            created_at: format_timestamp(delivery.created_ms),
            changed_at: format_timestamp(delivery.changed_ms),
        }
    }
}

async fn list_deliveries(
    admin: AdminState,
    (): (),
    query: DeliveryQuery,
) -> ApiResult<ApiPage<DeliveryView>> {
    let DeliveryQuery { destination, route, state, .. } = query;
    let span = build_query_range(query.since, query.until, None);
    let filter = DeliveryFilter { destination, route, state, range: span, without_replays: false };
    Ok(ApiPage::from_store_page(
        admin.store.list_deliveries(filter, query.cursor, clamp_page_size(query.limit)).await?,
        DeliveryView::from,
    ))
}

async fn get_delivery(admin: AdminState, name: String, _: EmptyBody) -> ApiResult<DeliveryDetail> {
    let mut delivery =
        admin.store.get_delivery(resolve_delivery_seqs(&admin, &name).await?.1).await?;
    let body = delivery
        .body
        .take()
        .filter(|_| !delivery.is_erased)
        .map(|body| String::from_utf8_lossy(&body).into_owned());
    Ok(DeliveryDetail {
        body,
        history: std::mem::take(&mut delivery.history),
        delivery: delivery.into(),
    })
}

/// Returns the first and the latest delivery for `name`, a sequence number or an id. A replay shares the id.
pub(super) async fn resolve_delivery_seqs(admin: &AdminState, name: &str) -> ApiResult<(Seq, Seq)> {
    let name = name.trim();
    if let Ok(seq) = name.parse() {
        return Ok((seq, seq));
    }
    let found = admin.store.search_by_id(name).await?.deliveries;
    let seqs = found.iter().filter(|delivery| delivery.id == name).map(|delivery| delivery.seq);
    let bounds = seqs.clone().min().zip(seqs.max());
    bounds.ok_or_else(|| ApiError::not_found(format!("there is no delivery `{name}`")))
}
