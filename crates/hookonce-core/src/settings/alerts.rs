//! The `[alerts]` table. An alert is an event of an internal source that only Hookonce can post to, and it
//! is delivered like any other event.

use std::collections::BTreeMap;
use std::sync::Arc;

use hookonce_expr::Expr;
use schemars::JsonSchema;
use serde::Deserialize;

use super::document::SettingsTable;
use super::{
    Destination, Period, Route, RouteSettings, SettingsError, SourceWithRoutes, ValidationError,
};
use crate::source::Source;
use crate::sql_template::Statements;

/// The name of the alerts' source and route. No name in the settings can contain a dot.
pub const ALERTS: &str = "hookonce.alerts";

/// No request reaches this source, so its secret is never used.
const SOURCE_TOML: &str = "provider = 'token'\nsecret = 'unused-unused-unused-unused-unused'";

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Thresholds")]
pub struct AlertThresholds {
    /// A destination has a backlog once a delivery has been pending for this long.
    pub backlog: Period,
    /// This many requests with an invalid signature at one source, within a minute, raise an alert.
    pub bad_signatures: u64,
    /// This many invalid tokens on one node's admin listener, within a minute, raise an alert.
    pub bad_tokens: u64,
    /// The embedded store's disk space is low below this many free mebibytes.
    pub disk_free_mib: u64,
    /// The interval at which an alert is repeated while its cause persists.
    pub repeat: Period,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Sending")]
pub(super) struct AlertRouteSettings {
    /// The destination that gets the alerts.
    to: String,
    /// Only alerts for which this is true.
    when: Option<Expr>,
    /// What to send. Default: the alert, with `id`, `type`, `subject`, `message` and `timestamp`.
    body: Option<Expr>,
    /// The statements for a `sql` destination.
    sql: Option<Statements>,
}

#[derive(JsonSchema)]
#[schemars(rename = "Alerts")]
#[expect(dead_code, reason = "it only describes the table")]
pub(super) struct AlertsSchema {
    #[serde(flatten)]
    sending: AlertRouteSettings,
    #[serde(flatten)]
    thresholds: AlertThresholds,
}

impl Default for AlertThresholds {
    fn default() -> AlertThresholds {
        AlertThresholds {
            backlog: Period::from_seconds(600),
            bad_signatures: 20,
            bad_tokens: 10,
            disk_free_mib: 1024,
            repeat: Period::from_seconds(3600),
        }
    }
}

pub(super) fn read_alert_settings(
    mut table: SettingsTable,
    destinations: &BTreeMap<String, Arc<Destination>>,
) -> Result<(SourceWithRoutes, AlertThresholds), SettingsError> {
    let route_table = table.split_off(&["to", "when", "body", "sql"]);
    let thresholds = table.deserialize_entries()?;
    let AlertRouteSettings { to, when, body, sql } = route_table.deserialize_entries()?;
    let settings = RouteSettings {
        from: ALERTS.into(),
        to,
        kind: None,
        when,
        stale: None,
        once: None,
        balance: None,
        scope: Some("alerts".into()),
        body,
        ordered: None,
        sql,
        start: None,
        renamed_from: None,
    };
    let build_source = || {
        let source = Source::new(ALERTS, toml::from_str(SOURCE_TOML).expect("it is valid"))?;
        let mut sources = BTreeMap::from([(ALERTS.into(), SourceWithRoutes::new(source))]);
        let route = Route::new(ALERTS, settings, &sources, destinations)?;
        if route.destination.signs_as_source() {
            return Err(ValidationError::new(
                "to",
                "alerts need a destination with a `secret` of its own",
            ));
        }
        Ok(SourceWithRoutes {
            routes: vec![route],
            ..sources.remove(ALERTS).expect("it was just put there")
        })
    };
    Ok((build_source().map_err(|error| route_table.locate_error(error))?, thresholds))
}
