//! Finding an event, an object or a delivery by id.

use hookonce_core::delivery::Seq;
use hookonce_store::ObjectMatch;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::deliveries::DeliveryView;
use super::event_trace::{EventTrace, build_event_traces};
use super::{ApiResult, OperationRegistry};
use crate::AccessLevel::Read;
use crate::AdminState;

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation(
        "GET /api/search",
        Read,
        "Find what an id or a `once` key names",
        handle_search,
    );
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SearchQuery {
    /// A whole event id, object id, `once` key or delivery id.
    pub q: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Findings")]
pub struct SearchResponse {
    pub objects: Vec<ObjectTimeline>,
    /// The events that have it as their id, or that claimed it as a `once` key.
    pub events: Vec<EventTrace>,
    pub deliveries: Vec<DeliveryView>,
    /// The scopes that hold it as a `once` key whose event was pruned, or that was imported.
    pub remembered_in: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Timeline")]
pub struct ObjectTimeline {
    pub source: String,
    pub kind: Option<String>,
    pub id: String,
    /// The highest version so far.
    pub version: Option<String>,
    /// The event with that version.
    pub newest_event: Option<Seq>,
    pub balances: Vec<BalanceView>,
    /// Its latest 200 events, in order of arrival.
    pub events: Vec<EventTrace>,
    /// Whether `events` may be truncated.
    pub cut: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct BalanceView {
    pub scope: String,
    /// The sum of the deltas issued, whether or not they have been delivered.
    pub total: i64,
}

async fn handle_search(
    admin: AdminState,
    (): (),
    SearchQuery { q: text }: SearchQuery,
) -> ApiResult<SearchResponse> {
    // Text pasted from a chat often has surrounding whitespace, zero-width characters or quotes.
    let trimmed =
        text.trim_matches(|c: char| c.is_whitespace() || "\u{200b}\u{feff}\"'“”‘’`".contains(c));
    let exact = find_exact_matches(&admin, &text).await?;
    if exact.is_empty() && trimmed != text {
        find_exact_matches(&admin, trimmed).await
    } else {
        Ok(exact)
    }
}

impl SearchResponse {
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
            && self.events.is_empty()
            && self.deliveries.is_empty()
            && self.remembered_in.is_empty()
    }
}

async fn find_exact_matches(admin: &AdminState, text: &str) -> ApiResult<SearchResponse> {
    let found = admin.store.search_by_id(text).await?;
    let settings = admin.engine.settings();
    let history = settings.get_history();
    let mut objects = Vec::new();
    for ObjectMatch { source, state, events, is_truncated } in found.objects {
        let source_with_routes = settings.find_source(&source);
        let (version, newest_event) =
            source_with_routes.and_then(|it| state.get_newest(it)).unzip();
        let balances = state.balances.iter().filter_map(|balance| {
            let (scope, generation) = balance.parse_scope();
            let is_current = history.generations.get(scope).copied().unwrap_or(0) == generation;
            is_current.then(|| BalanceView { scope: scope.into(), total: balance.total })
        });
        objects.push(ObjectTimeline {
            source,
            kind: events.last().and_then(|event| event.kind.clone()),
            id: text.into(),
            version: version.map(String::from),
            newest_event,
            balances: balances.collect(),
            events: build_event_traces(admin, events).await?,
            cut: is_truncated,
        });
    }
    Ok(SearchResponse {
        objects,
        events: build_event_traces(admin, found.events).await?,
        deliveries: found.deliveries.into_iter().map(DeliveryView::from).collect(),
        remembered_in: found.scopes_without_event,
    })
}
