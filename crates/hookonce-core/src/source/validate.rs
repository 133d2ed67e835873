//! Cross-field validation of a source's settings, after they are merged with the preset's.

use hookonce_expr::{Expr, Var};

use super::SourceSettings;
use crate::host;
use crate::setting_values::ValidationError;
use crate::token::check_token_length;

pub fn resolve_keys_url(settings: &SourceSettings) -> Result<Option<String>, ValidationError> {
    let Some(configured_url) = &settings.keys_url else { return Ok(None) };
    let (key, url) = match (configured_url.strip_prefix("{api_url}"), &settings.api_url) {
        (None, _) => ("keys_url", configured_url.clone()),
        (Some(path), Some(base)) => ("api_url", format!("{}{path}", base.trim_end_matches('/'))),
        (Some(_), None) if settings.secret.is_some() => return Ok(None),
        (Some(_), None) => {
            return Err(ValidationError::new(
                "api_url",
                "set `api_url`: the signing keys come from there",
            ));
        }
    };
    check_trusted_url(key, &url)?;
    Ok(Some(url))
}

/// Requires a protected connection, because responses from `url` determine what is credited.
fn check_trusted_url(key: &str, url: &str) -> Result<(), ValidationError> {
    if host::is_secure_url(&check_url(key, url)?) {
        return Ok(());
    }
    let message = format!(
        "use https in `{key}`: over http, anybody on the way to a public host could forge events"
    );
    Err(ValidationError::new(key, message))
}

fn check_url(key: &str, url: &str) -> Result<url::Url, ValidationError> {
    match url::Url::parse(url) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err(ValidationError::new(
            key,
            format!("write `{key}` in full, like \"https://example.com\""),
        )),
    }
}

pub fn validate_settings(settings: &SourceSettings) -> Result<(), ValidationError> {
    for (key, expr) in list_expressions(settings) {
        let allowed_variables = [Var::Event, Var::Request, Var::Headers];
        expr.check_allowed_variables(&allowed_variables)
            .map_err(|error| ValidationError::new(key, error))?;
    }
    if let Some(url) = &settings.public_url {
        check_url("public_url", url)?;
    }
    if let Some(url) = &settings.api_url {
        check_trusted_url("api_url", url)?;
    }
    if let Some(secret) = &settings.api_secret
        && settings.api.secret_encoding.decode_text(secret.expose()).is_none()
    {
        let encoding = settings.api.secret_encoding.name();
        let message = format!("the secret is not {encoding}, as `api.secret_encoding` says it is");
        return Err(ValidationError::new("api_secret", message));
    }
    if let Some(token) = &settings.verify_token {
        check_token_length("verify_token", token.expose().as_bytes())?;
    }
    if settings.version.is_some() && settings.object.is_none() {
        return Err(ValidationError::new(
            "version",
            "a version belongs to an object; set `object` too",
        ));
    }
    if settings.confirm_orders != Some(true) {
        return Ok(());
    }
    if settings.order.is_none() {
        let message = "this provider has no orders to confirm; remove `confirm_orders`";
        return Err(ValidationError::new("confirm_orders", message));
    }
    if settings.api_url.is_none() || settings.api_key.is_none() || settings.api_secret.is_none() {
        let message = "set `api_url`, `api_key` and `api_secret`, so that orders can be confirmed as \
                   yours. Without them another merchant could forward its own genuine webhooks \
                   to you; to accept that, set `confirm_orders = false`";
        return Err(ValidationError::new("api_key", message));
    }
    for kind in settings.order.iter().flat_map(Expr::list_first_element_literals) {
        settings
            .api
            .find_order_paths(kind)
            .map_err(|error| ValidationError::new("order", error))?;
    }
    Ok(())
}

pub fn list_expressions(settings: &SourceSettings) -> impl Iterator<Item = (&'static str, &Expr)> {
    let handshake = settings.handshake.as_ref();
    let unsend = settings.unsend.as_ref();
    let single = [
        ("id", settings.id.as_ref()),
        ("id_doubt", settings.id_doubt.as_ref()),
        ("retry_key", settings.retry_key.as_ref()),
        ("guard_check", settings.guard_check.as_ref()),
        ("guard_by", settings.guard_by.as_ref()),
        ("guard_with", settings.guard_with.as_ref()),
        ("guard_doubt", settings.guard_doubt.as_ref()),
        ("type", settings.event_type.as_ref()),
        ("time", settings.time.as_ref()),
        ("kind", settings.kind.as_ref()),
        ("object", settings.object.as_ref()),
        ("version", settings.version.as_ref()),
        ("order", settings.order.as_ref()),
        ("keys_change", settings.keys_change.as_ref()),
        ("handshake", handshake.and_then(|handshake| handshake.when.as_ref())),
        ("handshake", handshake.and_then(|handshake| handshake.reply.as_ref())),
        ("unsend", unsend.map(|unsend| &unsend.carries)),
        ("unsend", unsend.map(|unsend| &unsend.withdraws)),
    ];
    let checks =
        settings.check.as_deref().unwrap_or_default().iter().map(|condition| ("check", condition));
    single.into_iter().filter_map(|(key, expr)| Some((key, expr?))).chain(checks)
}
