//! The active sources and routes, and testing an expression on stored events.

use hookonce_expr::{Expr, Var};
use hookonce_store::{EventFilter, EventRecord};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::event_trace::ReparsedEvent;
use super::events::EventView;
use super::{ApiPage, ApiResult, EmptyBody, OperationRegistry, run_blocking};
use crate::AccessLevel::Read;
use crate::{AdminState, ApiError};

const TEST_EVENT_COUNT_MAX: usize = 25;
const VALUE_CHARS_MAX: usize = 4000;

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation("GET /api/sources", Read, "List sources with their routes", list_sources);
    api.add_operation(
        "POST /api/routes/test",
        Read,
        "Try an expression on the latest events",
        test_expression,
    );
}

/// Expressions are omitted, since they may contain secrets substituted from the environment.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SourceView {
    pub name: String,
    pub provider: Option<String>,
    pub routes: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Test")]
pub struct ExpressionTestRequest {
    /// It can read `event`, `request`, `headers` and `hook`.
    pub expression: String,
    pub source: Option<String>,
    pub r#type: Option<String>,
    pub cursor: Option<i64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Trial")]
pub struct ExpressionTestResult {
    pub event: EventView,
    /// The result, as the text of its JSON.
    pub value: Option<String>,
    pub error: Option<String>,
}

async fn list_sources(admin: AdminState, (): (), _: EmptyBody) -> ApiResult<ApiPage<SourceView>> {
    let settings = admin.engine.settings();
    let items = settings.sources.values().map(|source| SourceView {
        name: source.name().into(),
        provider: source.source.settings().provider.clone(),
        routes: source.routes.iter().map(|route| route.name.clone()).collect(),
    });
    Ok(ApiPage { items: items.collect(), next: None })
}

async fn test_expression(
    admin: AdminState,
    (): (),
    request: ExpressionTestRequest,
) -> ApiResult<ApiPage<ExpressionTestResult>> {
    let expression = Expr::compile_text(&request.expression).map_err(ApiError::bad_request)?;
    let allowed_variables = [Var::Event, Var::Request, Var::Headers, Var::Hook];
    expression.check_allowed_variables(&allowed_variables).map_err(ApiError::bad_request)?;
    let store = &admin.store;
    let settings = admin.engine.settings();
    let filter =
        EventFilter { source: request.source, event_type: request.r#type, ..Default::default() };
    let page = store.list_events(filter, request.cursor, TEST_EVENT_COUNT_MAX).await?;
    let payloads = store.get_payloads(page.items.iter().map(|event| event.seq).collect()).await?;
    let evaluate_event = move |event: EventRecord| {
        let run = || {
            let source = settings
                .find_source(&event.source)
                .ok_or("its source is no longer in the settings")?;
            let payload = payloads
                .get(&event.seq)
                .ok_or("its body is gone, or too large to try beside the others")?;
            let reparsed = ReparsedEvent::new(&event, source, payload.clone());
            let json = expression
                .evaluate_value(&reparsed.build_scope())
                .map_err(|error| error.to_string())?
                .to_json();
            Ok::<_, String>(
                String::from_utf8_lossy(&json).chars().take(VALUE_CHARS_MAX).collect::<String>(),
            )
        };
        let result = run();
        ExpressionTestResult {
            value: result.clone().ok(),
            error: result.err(),
            event: event.into(),
        }
    };
    run_blocking(|| ApiPage::from_store_page(page, evaluate_event)).await
}
