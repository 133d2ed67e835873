//! Retrying, replaying and discarding deliveries, and routing events again: singly or by filter.

use hookonce_core::delivery::{DeliveryState, Seq};
use hookonce_core::rules::EventOutcome;
use hookonce_core::rules::operator::{
    self, AppliedStatus, OperatorAction, RerouteRequest, Selection,
};
use hookonce_store::{DeliveryFilter, EventFilter, Page};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::bulk::{BulkProgress, BulkRequest, SELECTION_PAGE_SIZE};
use super::deliveries::{DeliveryView, resolve_delivery_seqs};
use super::events::{self, EventDetail};
use super::time_argument::{TimeArgument, build_query_range};
use super::{ApiResult, EmptyBody, OperationRegistry};
use crate::AccessLevel::Write;
use crate::{AdminState, ApiError};

/// The number of items per transaction. Ingest is blocked during each transaction.
const DELIVERY_BATCH_SIZE: usize = 200;
pub(super) const EVENT_BATCH_SIZE: usize = 20;

pub(super) fn register_operations(api: &mut OperationRegistry) {
    let prefix = "POST /api/deliveries/{delivery}";
    api.add_operation(
        &format!("{prefix}/retry"),
        Write,
        "Try an owed delivery again now",
        apply_delivery_action::<RetryOptions>,
    );
    api.add_operation(
        &format!("{prefix}/replay"),
        Write,
        "Send a delivery again",
        apply_delivery_action::<ReplayRequestOptions>,
    );
    api.add_operation(
        &format!("{prefix}/discard"),
        Write,
        "End an owed delivery unsent",
        apply_delivery_action::<DiscardOptions>,
    );
    api.add_operation(
        "POST /api/deliveries/retry",
        Write,
        "Retry by filter",
        apply_bulk_delivery_action::<RetryOptions>,
    );
    api.add_operation(
        "POST /api/deliveries/replay",
        Write,
        "Replay by filter",
        apply_bulk_delivery_action::<ReplayRequestOptions>,
    );
    api.add_operation(
        "POST /api/deliveries/discard",
        Write,
        "Discard by filter",
        apply_bulk_delivery_action::<DiscardOptions>,
    );
    api.add_operation(
        "POST /api/events/{event}/reroute",
        Write,
        "Route an event again",
        reroute_event,
    );
    api.add_operation(
        "POST /api/events/reroute",
        Write,
        "Route events again by filter",
        reroute_events_by_filter,
    );
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Deliveries")]
pub struct BulkDeliveryFilter {
    pub destination: Option<String>,
    pub route: Option<String>,
    /// Default: `delivered` for a replay, and otherwise `dead`.
    pub state: Option<DeliveryState>,
    pub since: Option<TimeArgument>,
    pub until: Option<TimeArgument>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Events")]
pub struct BulkEventFilter {
    pub source: Option<String>,
    pub r#type: Option<String>,
    pub state: Option<EventOutcome>,
    pub since: Option<TimeArgument>,
    pub until: Option<TimeArgument>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Retry")]
pub struct RetryOptions {
    /// First re-render the body with the current `body` setting, keeping the same id, `delta` and `total`.
    /// It is rejected if an attempt had an unknown outcome.
    pub render: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Replay")]
pub struct ReplayRequestOptions {
    /// Assign a new id, so that a receiver that has already processed the delivery processes it again.
    pub new_effect: bool,
    /// Send it although its object has a newer version.
    pub old_versions: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Discard")]
pub struct DiscardOptions {
    /// Whether the delivery was applied manually. Required for a `balance` delivery: if false, its delta is
    /// subtracted from the total, and a later event of the object or a reroute issues the difference again.
    pub applied: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Reroute")]
pub struct RerouteOptions {
    /// The one route to run. Default: all of the source's.
    pub route: Option<String>,
    /// Also issue an amount that was discarded as not applied. Only for one event, by sequence number.
    pub issue_discarded: bool,
}

impl From<RetryOptions> for OperatorAction {
    fn from(RetryOptions { render }: RetryOptions) -> OperatorAction {
        if render { OperatorAction::Render } else { OperatorAction::Retry }
    }
}

impl From<ReplayRequestOptions> for OperatorAction {
    fn from(
        ReplayRequestOptions { new_effect, old_versions }: ReplayRequestOptions,
    ) -> OperatorAction {
        OperatorAction::Replay(operator::ReplayOptions { new_effect, old_versions })
    }
}

impl From<DiscardOptions> for OperatorAction {
    fn from(DiscardOptions { applied }: DiscardOptions) -> OperatorAction {
        OperatorAction::Discard(applied.map(|by_hand| {
            if by_hand { AppliedStatus::Manually } else { AppliedStatus::NotApplied }
        }))
    }
}

/// Returns the delivery, or the new delivery that the action created.
async fn apply_delivery_action<O: Into<OperatorAction>>(
    admin: AdminState,
    name: String,
    options: O,
) -> ApiResult<DeliveryView> {
    let action = options.into();
    let (first, latest) = resolve_delivery_seqs(&admin, &name).await?;
    let seq = if matches!(action, OperatorAction::Replay(_)) { first } else { latest };
    let created = admin.store.apply_single_action(seq, action).await?.created;
    Ok(admin.store.get_delivery(created.first().copied().unwrap_or(seq)).await?.into())
}

async fn apply_bulk_delivery_action<O>(
    admin: AdminState,
    (): (),
    bulk: BulkRequest<BulkDeliveryFilter, O>,
) -> ApiResult<BulkProgress>
where
    O: Into<OperatorAction> + Copy + Default,
{
    let store = &admin.store;
    let action = bulk.options.into();
    let filter = &bulk.filter;
    let default_state = if matches!(action, OperatorAction::Replay(_)) {
        DeliveryState::Delivered
    } else {
        DeliveryState::Dead
    };
    let state = filter.state.unwrap_or(default_state).to_public();
    let select_page = |after, before| async move {
        let filter = DeliveryFilter {
            destination: filter.destination.clone(),
            route: filter.route.clone(),
            state: Some(state),
            // Otherwise each effect would be sent once more for each earlier replay.
            without_replays: !state.is_outstanding(),
            range: build_query_range(filter.since, filter.until, Some(after)),
        };
        let Page { items, next } =
            store.list_deliveries(filter, Some(before), SELECTION_PAGE_SIZE).await?;
        Ok(Page { items: items.iter().map(|delivery| delivery.seq).collect(), next })
    };
    bulk.run_batches(&admin, DELIVERY_BATCH_SIZE, select_page, |seqs| {
        store.apply_bulk_action(seqs, Some(state), action)
    })
    .await
}

async fn reroute_event(
    admin: AdminState,
    seq: Seq,
    options: RerouteOptions,
) -> ApiResult<EventDetail> {
    let source = admin.store.get_event(seq).await?.record.source;
    options.resolve_source(&admin, Some(source))?;
    admin
        .store
        .reroute_events(vec![seq], options.build_request(Selection::ByNumber))
        .await?
        .require_success()?;
    events::get_event(admin, seq, EmptyBody {}).await
}

async fn reroute_events_by_filter(
    admin: AdminState,
    (): (),
    bulk: BulkRequest<BulkEventFilter, RerouteOptions>,
) -> ApiResult<BulkProgress> {
    let store = &admin.store;
    let filter = &bulk.filter;
    let source = &bulk.options.resolve_source(&admin, filter.source.clone())?;
    let select_page = |after, before| async move {
        let filter = EventFilter {
            source: source.clone(),
            event_type: filter.r#type.clone(),
            outcome: filter.state,
            range: build_query_range(filter.since, filter.until, Some(after)),
        };
        let Page { items, next } =
            store.list_events(filter, Some(before), SELECTION_PAGE_SIZE).await?;
        Ok(Page { items: items.iter().map(|event| event.seq).collect(), next })
    };
    let apply_batch =
        |seqs| store.reroute_events(seqs, bulk.options.build_request(Selection::ByFilter));
    bulk.run_batches(&admin, EVENT_BATCH_SIZE, select_page, apply_batch).await
}

impl RerouteOptions {
    fn build_request(&self, selection: Selection) -> RerouteRequest {
        let is_confirmed = self.issue_discarded && selection == Selection::ByNumber;
        RerouteRequest { route: self.route.clone(), selection, is_confirmed }
    }

    /// Returns `requested`, or else the source of `route`. Fails if the two differ.
    fn resolve_source(
        &self,
        admin: &AdminState,
        requested: Option<String>,
    ) -> ApiResult<Option<String>> {
        let (Some(name), settings) = (&self.route, admin.engine.settings()) else {
            return Ok(requested);
        };
        let route = settings.iter_routes().find(|route| route.name == *name);
        let route =
            route.ok_or_else(|| ApiError::not_found(format!("there is no route `{name}`")))?;
        let from = &route.settings.from;
        let requested = requested.unwrap_or(route.settings.from.clone());
        if settings.find_source(&requested).is_none_or(|source| source.name() != from) {
            return Err(ApiError::bad_request(format!(
                "route `{name}` reads `{from}`, not `{requested}`"
            )));
        }
        Ok(Some(requested))
    }
}
