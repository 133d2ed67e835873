//! Warnings about the expressions in the settings, for `hookonce check`.

use hookonce_expr::{DIVISION_REMEDY, Expr, ResponseExpression};

use crate::settings::{RouteSettings, Settings};
use crate::source::SourceSettings;

/// Each expression of a table, if it is set, under its key.
type KeyedExpressions<'a> = Vec<(&'static str, Option<&'a Expr>)>;

/// Returns one warning, naming its table and key, for each `/` whose operands may both be integers.
pub fn list_division_warnings(settings: &Settings) -> Vec<String> {
    let mut tables = Vec::new();
    for (name, source) in &settings.sources {
        tables.push((format!("sources.{name}"), list_source_expressions(source.source.settings())));
    }
    for route in settings.iter_routes() {
        tables.push((format!("routes.{}", route.name), list_route_expressions(&route.settings)));
    }
    for route in settings.alerts.iter().flat_map(|source| &source.routes) {
        tables.push(("alerts".to_owned(), list_route_expressions(&route.settings)));
    }
    let mut warnings = Vec::new();
    for (table, expressions) in tables {
        for (key, expression) in expressions {
            for division in expression.into_iter().flat_map(Expr::list_integer_divisions) {
                warnings.push(format!(
                    "`{key}` in [{table}]: `{division}` fails if it divides integers and has a remainder; {DIVISION_REMEDY}"
                ));
            }
        }
    }
    warnings
}

fn list_route_expressions(route: &RouteSettings) -> KeyedExpressions<'_> {
    vec![
        ("when", route.when.as_ref()),
        ("once", route.once.as_ref()),
        ("balance", route.balance.as_ref()),
        ("body", route.body.as_ref()),
    ]
}

fn list_source_expressions(source: &SourceSettings) -> KeyedExpressions<'_> {
    let handshake = source.handshake.as_ref();
    let unsend = source.unsend.as_ref();
    let mut expressions = vec![
        ("id", source.id.as_ref()),
        ("id_doubt", source.id_doubt.as_ref()),
        ("retry_key", source.retry_key.as_ref()),
        ("guard_check", source.guard_check.as_ref()),
        ("guard_by", source.guard_by.as_ref()),
        ("guard_with", source.guard_with.as_ref()),
        ("guard_doubt", source.guard_doubt.as_ref()),
        ("type", source.event_type.as_ref()),
        ("time", source.time.as_ref()),
        ("kind", source.kind.as_ref()),
        ("object", source.object.as_ref()),
        ("version", source.version.as_ref()),
        ("order", source.order.as_ref()),
        ("keys_change", source.keys_change.as_ref()),
        ("keys_list", source.keys_list.as_ref().map(ResponseExpression::expression)),
        ("handshake.when", handshake.and_then(|handshake| handshake.when.as_ref())),
        ("handshake.reply", handshake.and_then(|handshake| handshake.reply.as_ref())),
        ("unsend.carries", unsend.map(|unsend| &unsend.carries)),
        ("unsend.withdraws", unsend.map(|unsend| &unsend.withdraws)),
        ("api.order", Some(source.api.order.expression())),
        ("api.test_vectors", Some(source.api.test_vectors.expression())),
    ];
    let checks = source.check.as_deref().unwrap_or_default();
    expressions.extend(checks.iter().map(|check| ("check", Some(check))));
    expressions
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn each_integer_division_is_reported_with_table_and_key() {
        let text = r#"
            [sources.shop]
            provider = "token"
            secret = "a-token-of-at-least-32-characters"
            time = 'event.millis / 1000'

            [destinations.app]
            type = "http"
            url = "http://127.0.0.1:1"
            secret = "whsec_MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIzNDU2Nzg5MDE="

            [routes.sale]
            from = "shop"
            to = "app"
            body = '[event.a / 100, decimal(event.b) / 100, event.c / 100]'

            [alerts]
            to = "app"
            when = 'size(event.message) / 2 > 1'
        "#;
        let settings = Settings::from_toml(text, Path::new("hookonce.toml"), &()).unwrap();
        let warnings = list_division_warnings(&settings);
        let subjects: Vec<_> =
            warnings.iter().map(|warning| warning.split_once(" fails").unwrap().0).collect();
        assert_eq!(
            subjects,
            [
                "`time` in [sources.shop]: `event.millis / 1000`",
                "`body` in [routes.sale]: `event.a / 100`",
                "`body` in [routes.sale]: `event.c / 100`",
                "`when` in [alerts]: `size(event.message) / 2`",
            ]
        );
        assert!(
            warnings[0].contains("`decimal(x) / 100`") && warnings[0].contains("`int_div(a, b)`")
        );
    }
}
