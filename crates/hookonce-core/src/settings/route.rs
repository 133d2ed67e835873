//! A `[routes.NAME]` table: maps a source's events to deliveries at a destination.

use std::collections::BTreeMap;
use std::sync::Arc;

use hookonce_expr::{Expr, Var};
use schemars::JsonSchema;
use serde::Deserialize;

use super::document::check_name;
use super::{Destination, DestinationConfig, Generation, SourceWithRoutes, ValidationError};
use crate::key::Key;
use crate::sql_template::{CompiledQuery, Dialect, ExpectedRows, Statements};

#[derive(Debug)]
pub struct Route {
    pub name: String,
    pub settings: RouteSettings,
    pub destination: Arc<Destination>,
    /// The name under which delivery ids, `once` keys and balances are stored.
    pub scope: String,
    /// State that the scope kept under an earlier generation was dropped when it was retired.
    pub generation: Generation,
    /// The key under which a restore flags the scope. Only a `balance` route without receipts has one.
    pub restored_key: Option<Key>,
    pub ordered: bool,
    /// Its statements, for a `sql` destination.
    pub queries: Arc<[CompiledQuery]>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RouteSettings {
    /// The name of the source.
    pub from: String,
    /// The name of the destination.
    pub to: String,
    /// Only events about objects of this kind.
    pub kind: Option<String>,
    /// Only events for which this is true.
    pub when: Option<Expr>,
    /// Default: skip a stale event, but hold one that would claim an unused `once` key.
    pub stale: Option<Stale>,
    /// The effect's idempotency key: only the first event with this value creates a delivery.
    pub once: Option<Expr>,
    /// The object's current balance, an integer. The route delivers the difference, as `delta`.
    pub balance: Option<Expr>,
    /// The name under which `once` and `balance` store their state. Default: the route's name.
    pub scope: Option<String>,
    /// What to send, as JSON. Default: the event's own bytes.
    pub body: Option<Expr>,
    /// Whether one object's deliveries are sent one at a time. Default: true if the source has a version.
    pub ordered: Option<bool>,
    /// The statements for a `sql` destination.
    pub sql: Option<Statements>,
    pub start: Option<Start>,
    /// The route's original name, under which its state is still stored.
    pub renamed_from: Option<String>,
}

/// What a route does with an event that is older than its object's newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stale {
    Skip,
    Deliver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// No effect was applied before this route, although its source has history.
    Empty,
}

impl Route {
    pub(super) fn new(
        name: &str,
        settings: RouteSettings,
        sources: &BTreeMap<String, SourceWithRoutes>,
        destinations: &BTreeMap<String, Arc<Destination>>,
    ) -> Result<Route, ValidationError> {
        let source = resolve_reference(sources, &settings.from, "from", "source")?;
        let destination =
            resolve_reference(destinations, &settings.to, "to", "destination")?.clone();
        let scope = settings
            .scope
            .as_ref()
            .or(settings.renamed_from.as_ref())
            .map_or(name, String::as_str)
            .to_owned();
        check_name(&scope).map_err(|message| ValidationError::new("scope", message))?;
        let ordered = settings.ordered.unwrap_or(source.source.has_version());
        let dialect = if let DestinationConfig::Sql(sql) = &destination.target {
            Dialect::from_url(sql.url.expose())
        } else {
            None
        };
        let queries = dialect
            .zip(settings.sql.as_ref())
            .map_or(Ok(Vec::new()), |(dialect, sql)| sql.compile_queries(dialect));
        let queries =
            queries.map_err(|error| ValidationError::new("sql", error.to_string()))?.into();
        let restored_key = (settings.balance.is_some() && !destination.has_receipts())
            .then(|| Key::from_restored_scope(&scope));
        let route = Route {
            name: name.into(),
            settings,
            destination,
            scope,
            generation: Generation::default(),
            restored_key,
            ordered,
            queries,
        };
        route.check_variables()?;
        route.check_parameters()?;
        route.check_compatibility(source)?;
        sources
            .values()
            .flat_map(|source| &source.routes)
            .try_for_each(|other| route.check_scope_conflict(other))?;
        Ok(route)
    }

    /// Whether this route keeps state that money depends on.
    pub fn is_stateful(&self) -> bool {
        self.settings.once.is_some() || self.settings.balance.is_some()
    }

    /// Whether its `body` calls `contact()`.
    pub fn uses_contacts(&self) -> bool {
        self.settings.body.as_ref().is_some_and(|body| body.uses_variable(Var::Contact))
    }

    fn list_expressions(&self) -> [(&'static str, Option<&Expr>); 4] {
        let RouteSettings { when, once, balance, body, .. } = &self.settings;
        [("when", when), ("once", once), ("balance", balance), ("body", body)]
            .map(|(key, expr)| (key, expr.as_ref()))
    }

    pub(super) fn compute_fingerprint(&self) -> String {
        let RouteSettings { from, to, kind, stale, .. } = &self.settings;
        let expressions =
            self.list_expressions().map(|(_, expr)| expr.map(Expr::to_canonical_text));
        let delivers_stale = stale.map(|stale| stale == Stale::Deliver);
        let describe_query = |query: &CompiledQuery| {
            let text = query.render_sql(|_| '?').split_whitespace().collect::<Vec<_>>().join(" ");
            (text, query.parameters.clone(), query.rows == ExpectedRows::Any)
        };
        let queries: Vec<_> = self.queries.iter().map(describe_query).collect();
        serde_json::json!([
            self.name,
            self.scope,
            from,
            to,
            self.destination.target.get_type_name(),
            kind,
            delivers_stale,
            self.ordered,
            expressions,
            queries
        ])
        .to_string()
    }

    fn check_variables(&self) -> Result<(), ValidationError> {
        for (key, expr) in self.list_expressions() {
            let mut allowed = vec![Var::Event, Var::Request, Var::Headers, Var::Hook];
            if key == "body" {
                allowed.push(Var::Contact);
                allowed.extend(self.settings.balance.iter().flat_map(|_| [Var::Delta, Var::Total]));
            }
            expr.map_or(Ok(()), |expr| expr.check_allowed_variables(&allowed))
                .map_err(|message| ValidationError::new(key, message))?;
        }
        Ok(())
    }

    /// A delivery's body is immutable, so a missing parameter cannot be added after it is stored.
    fn check_parameters(&self) -> Result<(), ValidationError> {
        let Some(fields) = self.settings.body.as_ref().and_then(Expr::list_map_keys) else {
            return Ok(());
        };
        let mut names = self.queries.iter().flat_map(|query| &query.parameters);
        match names.find(|name| !fields.contains(&name.as_str())) {
            Some(name) => Err(ValidationError::new(
                "sql",
                format!("nothing fills `:{name}`; add \"{name}\" to `body`"),
            )),
            None => Ok(()),
        }
    }

    fn check_compatibility(
        &self,
        source_with_routes: &SourceWithRoutes,
    ) -> Result<(), ValidationError> {
        let RouteSettings { kind, when, stale, once, balance, body, sql, .. } = &self.settings;
        let source = &source_with_routes.source;
        let target = &self.destination.target;
        let balance = balance.is_some();
        let to_sql = matches!(target, DestinationConfig::Sql(_));
        let as_source = self.destination.signs_as_source();
        let balance_filter_message = "a `balance` route must see every fresh event and no other; put the condition into `balance`, as `… ? amount : 0`";
        let checks = [
            (
                balance && !source.has_version(),
                "balance",
                "it needs the source to have `object` and `version`",
            ),
            (balance && when.is_some(), "when", balance_filter_message),
            (
                balance && once.is_some(),
                "once",
                "a `balance` route already issues each amount once; remove `once`",
            ),
            (
                balance && *stale == Some(Stale::Deliver),
                "stale",
                "an old state would undo a newer balance; remove `stale`",
            ),
            (
                kind.is_some() && !source.has_kind(),
                "kind",
                "the source has no `kind`, so this route would never fire",
            ),
            (
                self.ordered && !source.has_object(),
                "ordered",
                "it needs the source to have an `object`",
            ),
            (to_sql && sql.is_none(), "sql", "a route to a `sql` destination needs a statement"),
            (
                !to_sql && sql.is_some(),
                "sql",
                "only a route to a `sql` destination has a statement",
            ),
            (
                matches!(target, DestinationConfig::Meta(_)) && body.is_none(),
                "body",
                "a route to Meta needs the event to report",
            ),
            (
                as_source && !source.can_sign(),
                "to",
                "`sign = \"source\"` needs a source with a shared secret",
            ),
        ];
        checks
            .iter()
            .find(|(is_violated, ..)| *is_violated)
            .map_or(Ok(()), |(_, key, message)| Err(ValidationError::new(key, *message)))
    }

    fn check_scope_conflict(&self, other: &Route) -> Result<(), ValidationError> {
        let settings = &self.settings;
        let other_settings = &other.settings;
        let same_objects = settings.from == other_settings.from
            && (settings.kind.is_none()
                || other_settings.kind.is_none()
                || settings.kind == other_settings.kind);
        let cause = match () {
            () if self.scope != other.scope => return Ok(()),
            () if settings.to != other_settings.to => {
                "only routes to one destination may share one"
            }
            () if settings.balance.is_some()
                && other_settings.balance.is_some()
                && same_objects =>
            {
                "each would undo the other's balance"
            }
            () if !self.is_stateful() && !other.is_stateful() && same_objects => {
                "without `once` or `balance` their deliveries would have one id"
            }
            () => return Ok(()),
        };
        Err(ValidationError::new(
            "scope",
            format!("route `{}` has the same scope, and {cause}", other.name),
        ))
    }
}

fn resolve_reference<'a, T>(
    entries: &'a BTreeMap<String, T>,
    name: &str,
    key: &str,
    entry_type: &str,
) -> Result<&'a T, ValidationError> {
    entries.get(name).ok_or_else(|| {
        let names = entries.keys().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
        let remedy = if entries.is_empty() {
            format!("add `[{entry_type}s.{name}]`")
        } else {
            format!("there are {names}")
        };
        ValidationError::new(key, format!("there is no {entry_type} `{name}`; {remedy}"))
    })
}
