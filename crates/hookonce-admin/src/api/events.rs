//! Events and rejected requests.

use hookonce_core::delivery::Seq;
use hookonce_core::rules::{EventOutcome, SkippedRoute};
use hookonce_store::{EventFilter, EventRecord};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::event_trace::{EventTrace, build_event_traces};
use super::time_argument::{TimeArgument, build_query_range};
use super::{ApiPage, ApiResult, EmptyBody, OperationRegistry, clamp_page_size, format_timestamp};
use crate::AccessLevel::Read;
use crate::AdminState;

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation("GET /api/events", Read, "List events, newest first", list_events);
    api.add_operation(
        "GET /api/events/{event}",
        Read,
        "Show an event with its body and deliveries",
        get_event,
    );
    api.add_operation(
        "GET /api/rejections",
        Read,
        "List this node's rejected requests by cause",
        list_rejections,
    );
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EventQuery {
    pub source: Option<String>,
    pub r#type: Option<String>,
    pub state: Option<EventOutcome>,
    pub since: Option<TimeArgument>,
    pub until: Option<TimeArgument>,
    /// Only events after this sequence number, oldest first. `next` is then the next `after`.
    pub after: Option<Seq>,
    pub cursor: Option<Seq>,
    pub limit: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct EventView {
    /// Its sequence number in this store.
    pub seq: Seq,
    pub source: String,
    /// The sender's id for it.
    pub id: String,
    pub r#type: Option<String>,
    pub kind: Option<String>,
    pub object: Option<String>,
    pub version: Option<String>,
    pub time: Option<String>,
    pub received_at: String,
    pub state: EventOutcome,
    pub reason: Option<String>,
    /// The number of duplicates received after it.
    pub repeats: i64,
    pub last_repeat_at: Option<String>,
    /// The routes whose filters matched and that made no delivery.
    pub notes: Vec<SkippedRoute>,
    pub erased: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct EventDetail {
    #[serde(flatten)]
    pub story: EventTrace,
    /// The event's own text, redacted. Null once it is pruned or erased.
    pub body: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RejectionView {
    pub source: String,
    pub status: u16,
    pub reason: String,
    pub cause: String,
    pub count: u64,
    pub first_at: String,
    pub last_at: String,
}

impl From<EventRecord> for EventView {
    fn from(event: EventRecord) -> EventView {
        EventView {
            seq: event.seq,
            source: event.source,
            id: event.id,
            r#type: event.event_type,
            kind: event.kind,
            object: event.object,
            version: event.version,
            time: event.time_ms.map(format_timestamp),
            received_at: format_timestamp(event.received_ms),
            state: event.outcome,
            reason: event.reason,
            repeats: event.duplicate_count,
            last_repeat_at: event.last_duplicate_ms.map(format_timestamp),
            notes: event.notes,
            erased: event.erased,
        }
    }
}

async fn list_events(
    admin: AdminState,
    (): (),
    query: EventQuery,
) -> ApiResult<ApiPage<EventView>> {
    let span = build_query_range(query.since, query.until, query.after);
    let filter = EventFilter {
        source: query.source,
        event_type: query.r#type,
        outcome: query.state,
        range: span,
    };
    Ok(ApiPage::from_store_page(
        admin.store.list_events(filter, query.cursor, clamp_page_size(query.limit)).await?,
        EventView::from,
    ))
}

pub(super) async fn get_event(admin: AdminState, seq: Seq, _: EmptyBody) -> ApiResult<EventDetail> {
    let stored = admin.store.get_event(seq).await?;
    let body = stored
        .payload
        .map(|payload| String::from_utf8_lossy(&payload.get_event_bytes()).into_owned());
    Ok(EventDetail {
        story: build_event_traces(&admin, vec![stored.record]).await?.remove(0),
        body,
    })
}

async fn list_rejections(
    admin: AdminState,
    (): (),
    _: EmptyBody,
) -> ApiResult<ApiPage<RejectionView>> {
    let items = admin.engine.rejections.list_entries().into_iter().map(|rejected| RejectionView {
        source: rejected.source,
        status: rejected.status,
        reason: rejected.reason.into(),
        cause: rejected.cause,
        count: rejected.count,
        first_at: format_timestamp(rejected.first_ms),
        last_at: format_timestamp(rejected.last_ms),
    });
    Ok(ApiPage { items: items.collect(), next: None })
}
