//! A route's effects, and the results of comparing them with statements.

use hookonce_core::delivery::DeliveryState;
use hookonce_core::paygate::DayResult;
use hookonce_core::settings::{DestinationConfig, Route, Settings};
use hookonce_expr::json::Json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiPage, ApiResult, EmptyBody, OperationRegistry, clamp_page_size};
use crate::AccessLevel::{Read, Write};
use crate::{AdminState, ApiError};

/// The maximum number of day results stored in one call.
pub const DAYS_MAX: usize = 1000;
/// The maximum number of keys queried in one call.
pub const KEYS_MAX: usize = 250;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EffectQuery {
    pub cursor: Option<i64>,
    /// Pagination ends at deliveries created before this time, in Unix milliseconds.
    pub since_ms: Option<i64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Effects")]
pub struct EffectPage {
    pub kind: EffectKind,
    pub items: Vec<EffectView>,
    /// The `cursor` of the next page, or null at the end.
    pub next: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EffectKind {
    Balance,
    Once,
    /// `once`, to a `meta` destination.
    Conversion,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct EffectView {
    /// The `once` value, or the object of a balance.
    pub key: String,
    /// An effect that an operator applied manually is `delivered`.
    pub state: DeliveryState,
    /// When its event happened, in Unix milliseconds.
    pub time_ms: i64,
    /// Of a balance: its position among the object's deltas, the delta, and the new total.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change: Option<[i64; 3]>,
    /// Of a conversion: its `custom_data.value`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// An attempt timed out or was interrupted, so the effect may have arrived twice.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resent: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Days")]
pub struct DayResults {
    pub days: Vec<DayResult>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DayQuery {
    pub limit: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Keys")]
pub struct EffectKeys {
    /// `once` values, or objects' ids.
    pub keys: Vec<String>,
}

pub(super) fn register_operations(api: &mut OperationRegistry) {
    api.add_operation(
        "POST /api/routes/{route}/remembered",
        Read,
        "Pick the keys that had an effect",
        filter_applied_keys,
    );
    api.add_operation(
        "GET /api/routes/{route}/effects",
        Read,
        "List `once` keys or deltas",
        list_effects,
    );
    api.add_operation(
        "GET /api/routes/{route}/reconciliations",
        Read,
        "List results by day",
        list_day_results,
    );
    api.add_operation(
        "POST /api/routes/{route}/reconciliations",
        Write,
        "Keep results by day",
        store_day_results,
    );
}

/// Routes that share a scope share their effects.
async fn list_effects(
    admin: AdminState,
    name: String,
    query: EffectQuery,
) -> ApiResult<EffectPage> {
    let settings = admin.engine.settings();
    let route = find_stateful_route(&settings, &name)?;
    let kind = match route.destination.target {
        _ if route.settings.balance.is_some() => EffectKind::Balance,
        DestinationConfig::Meta(_) => EffectKind::Conversion,
        _ => EffectKind::Once,
    };
    let sharing = settings.iter_routes().filter(|other| other.scope == route.scope);
    let names = sharing.flat_map(|route| settings.list_route_names(route)).collect();
    let with_bodies = kind == EffectKind::Conversion;
    let mut page = admin.store.list_effects(names, query.cursor, with_bodies).await?;
    if page.items.iter().any(|effect| Some(effect.created_ms) < query.since_ms) {
        page.next = None;
    }
    let ApiPage { items, next } = ApiPage::from_store_page(page, |effect| EffectView {
        key: effect.key,
        state: effect.state,
        time_ms: effect.time_ms,
        change: effect.amount.map(|amount| [amount.ordinal, amount.delta, amount.total]),
        value: effect.body.and_then(|body| parse_conversion_value(&body)),
        resent: effect.unknown_outcomes > 0,
    });
    Ok(EffectPage { kind, items, next })
}

async fn filter_applied_keys(
    admin: AdminState,
    name: String,
    input: EffectKeys,
) -> ApiResult<EffectKeys> {
    if input.keys.len() > KEYS_MAX {
        return Err(ApiError::bad_request(format!("send at most {KEYS_MAX} keys at a time")));
    }
    find_stateful_route(&admin.engine.settings(), &name)?;
    Ok(EffectKeys { keys: admin.store.filter_applied_keys(name, input.keys).await? })
}

async fn store_day_results(
    admin: AdminState,
    name: String,
    input: DayResults,
) -> ApiResult<EmptyBody> {
    if input.days.len() > DAYS_MAX {
        return Err(ApiError::bad_request(format!("send at most {DAYS_MAX} days at a time")));
    }
    let scope = find_stateful_route(&admin.engine.settings(), &name)?.scope.clone();
    admin.store.save_reconciliation(scope, input.days).await?;
    Ok(EmptyBody {})
}

async fn list_day_results(
    admin: AdminState,
    name: String,
    query: DayQuery,
) -> ApiResult<DayResults> {
    let scope = find_stateful_route(&admin.engine.settings(), &name)?.scope.clone();
    Ok(DayResults {
        days: admin.store.list_reconciliations(scope, clamp_page_size(query.limit)).await?,
    })
}

fn find_stateful_route<'a>(settings: &'a Settings, name: &str) -> ApiResult<&'a Route> {
    settings.find_route(name).filter(|route| route.is_stateful()).ok_or_else(|| {
        let names: Vec<_> =
            settings.iter_routes().filter(|it| it.is_stateful()).map(|it| &*it.name).collect();
        ApiError::not_found(format!(
            "`{name}` is no route with `once` or `balance`; those are: {}",
            names.join(", ")
        ))
    })
}

fn parse_conversion_value(body: &[u8]) -> Option<String> {
    let body = Json::from_bytes(body).ok()?;
    Some(
        body.get_root()
            .get_member("custom_data")?
            .get_member("value")?
            .as_raw_text()
            .trim_matches('"')
            .into(),
    )
}
