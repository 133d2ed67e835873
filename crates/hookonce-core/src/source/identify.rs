//! Turns a verified body into events, each with its key, object and version.

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use hookonce_expr::json::Json;
use hookonce_expr::{EvalError, Expr, Value, fail_evaluation};

use super::{Source, body};
use crate::event::{
    Event, EventScope, Headers, KEY_BYTES_MAX, Order, ParsedEvent, Payload, Subject,
};
use crate::version::Version;

/// The prefix of the id that is derived for an event without a readable `id`.
const FALLBACK_ID_PREFIX: &str = "unnamed:";

impl Source {
    pub(super) fn parse_events(&self, body: &Bytes, headers: Headers) -> Vec<Event> {
        let Some(redacted) = self.redactor.redact_body(body, &headers) else {
            return vec![self.build_unreadable_event(body, headers, "it is not JSON")];
        };
        if body::is_form(&redacted, &headers) {
            return vec![match body::read_form(&redacted, self.settings.form_field.as_deref()) {
                Ok(parsed) => self.build_event(build_unsplit_payload(redacted, headers), parsed),
                Err(error) => self.build_unreadable_event(body, headers, &error),
            }];
        }
        match Json::from_bytes(&redacted) {
            Ok(request) => self.build_json_events(redacted, headers, request),
            Err(error) => vec![self.build_unreadable_event(body, headers, &error.to_string())],
        }
    }

    fn build_json_events(&self, body: Bytes, headers: Headers, request: Json) -> Vec<Event> {
        if self.settings.split.is_none() {
            return vec![self.build_event(
                build_unsplit_payload(body, headers),
                ParsedEvent { event: request, request: None },
            )];
        }
        let parts = match self.splitter.split_request(&request, headers.0.len()) {
            Ok(parts) => parts,
            Err(error) => {
                return vec![build_quarantined_event(
                    body,
                    headers,
                    format!("it is too large: {error}"),
                )];
            }
        };
        if let Some(only) = parts.first().filter(|part| part.isolated_request.is_none()) {
            let span = only.event.span();
            let event = only.event.to_json();
            let parsed = ParsedEvent { event, request: Some(request) };
            return vec![self.build_event(Payload { headers, body, span }, parsed)];
        }
        let events = parts.into_iter().filter_map(|part| {
            let (body, span) = part.isolated_request?;
            let parsed =
                ParsedEvent { event: part.event.to_json(), request: Json::from_bytes(&body).ok() };
            Some(self.build_event(Payload { headers: headers.clone(), body, span }, parsed))
        });
        events.collect()
    }

    /// Secrets cannot be located in an unparsable `body`, so only its digest is stored if `redact` is
    /// set.
    fn build_unreadable_event(&self, body: &Bytes, headers: Headers, cause: &str) -> Event {
        let quarantine_reason = format!("the body is unreadable: {cause}");
        let is_digest = body.strip_prefix(b"sha256:").is_some_and(|rest| hex::decode(rest).is_ok());
        if self.redactor.is_empty() || is_digest {
            return build_quarantined_event(body.clone(), headers, quarantine_reason);
        }
        let quarantine_reason =
            format!("{quarantine_reason}; it could not be redacted, so only its digest is kept");
        build_quarantined_event(
            format!("sha256:{}", compute_sha256_hex(body)).into(),
            headers,
            quarantine_reason,
        )
    }

    fn build_event(&self, payload: Payload, parsed: ParsedEvent) -> Event {
        let settings = &self.settings;
        let scope = EventScope { parsed: &parsed, headers: &payload.headers };
        let mut reader = FieldReader { scope, quarantine_reason: None };
        let id = reader.read_required("id", &self.id_expression, convert_to_key);
        let kind = reader.read_optional_key("kind", settings.kind.as_ref());
        let object = reader.read_optional_key("object", settings.object.as_ref());
        let mut version = None;
        if let (Some(expr), Some(_)) = (&settings.version, &object) {
            // Both `version` and `kind` are required to compare the event with others of its object.
            version = reader.read_required("version", expr, Version::from_value);
            if let (Some(expr), None) = (&settings.kind, &kind) {
                reader.read_required("kind", expr, convert_to_key);
            }
        }
        let order = settings.order.as_ref().filter(|_| settings.confirm_orders == Some(true));
        let order = order
            .and_then(|expr| reader.read_required("order", expr, self::convert_to_order))
            .flatten();
        settings
            .check
            .as_deref()
            .unwrap_or_default()
            .iter()
            .for_each(|condition| reader.run_check(condition));
        let subject = settings.unsend.as_ref().and_then(|unsend| {
            let subject = |expr, withdrawn| {
                Some(Subject { id: evaluate_optional(expr, scope, convert_to_key)?, withdrawn })
            };
            subject(&unsend.carries, false).or_else(|| subject(&unsend.withdraws, true))
        });
        let is_id_ambiguous = id.is_some()
            && settings
                .id_doubt
                .as_ref()
                .is_some_and(|condition| condition.evaluate_condition(&scope) != Ok(false));
        Event {
            id: id.unwrap_or_else(|| derive_fallback_id(&payload.get_event_bytes())),
            is_id_ambiguous,
            guard: None,
            content: None,
            event_type: settings
                .event_type
                .as_ref()
                .and_then(|expr| evaluate_optional(expr, scope, convert_to_key)),
            time: settings
                .time
                .as_ref()
                .and_then(|expr| evaluate_optional(expr, scope, |v| v.to_time())),
            kind,
            object,
            version,
            order,
            subject,
            quarantine_reason: reader.quarantine_reason,
            payload,
            parsed: Some(parsed),
        }
    }
}

/// Evaluates an event's fields, and records the first failure in `quarantine_reason`.
struct FieldReader<'a> {
    scope: EventScope<'a>,
    quarantine_reason: Option<String>,
}

impl FieldReader<'_> {
    fn read_required<T>(
        &mut self,
        field: &str,
        expr: &Expr,
        convert: impl FnOnce(&Value) -> Result<T, EvalError>,
    ) -> Option<T> {
        let result = expr.evaluate_value(&self.scope).and_then(|value| convert(&value));
        result
            .map_err(|error| self.record_failure(format!("its `{field}` cannot be read: {error}")))
            .ok()
    }

    /// Reads an optional key. A missing, null or blank value is `None`; an invalid one is a failure.
    fn read_optional_key(&mut self, field: &str, expr: Option<&Expr>) -> Option<String> {
        let result = match expr?.evaluate_value(&self.scope).map(Value::into_option) {
            Ok(None | Some(Value::Null)) | Err(EvalError::Missing(_)) => return None,
            Ok(Some(Value::Text(text))) if text.trim().is_empty() => return None,
            Ok(Some(value)) => convert_to_key(&value),
            Err(error) => Err(error),
        };
        result
            .map_err(|error| self.record_failure(format!("its `{field}` cannot be read: {error}")))
            .ok()
    }

    fn run_check(&mut self, condition: &Expr) {
        let detail = match condition.evaluate_condition(&self.scope) {
            Ok(true) => return,
            Ok(false) => String::new(),
            Err(error) => format!(": {error}"),
        };
        let text = condition.text().split_whitespace().collect::<Vec<_>>().join(" ");
        self.record_failure(format!("it fails the check `{text}`{detail}"));
    }

    fn record_failure(&mut self, quarantine_reason: String) {
        self.quarantine_reason.get_or_insert(quarantine_reason);
    }
}

fn evaluate_optional<T>(
    expr: &Expr,
    scope: EventScope,
    convert: impl for<'v> FnOnce(&Value<'v>) -> Result<T, EvalError>,
) -> Option<T> {
    convert(&expr.evaluate_value(&scope).ok()?.into_option()?).ok()
}

fn convert_to_key(value: &Value) -> Result<String, EvalError> {
    let key = value.to_key()?;
    if key.len() > KEY_BYTES_MAX {
        return fail_evaluation(format!("it is longer than {KEY_BYTES_MAX} bytes"));
    }
    Ok(key)
}

fn convert_to_order(value: &Value) -> Result<Option<Order>, EvalError> {
    if matches!(value, Value::Null) {
        return Ok(None);
    }
    match &value.list_elements()?[..] {
        [kind, id] => Ok(Some(Order { kind: convert_to_key(kind)?, id: convert_to_key(id)? })),
        _ => fail_evaluation("an order is written as [kind, id]"),
    }
}

pub fn get_event_scope(event: &Event) -> Option<EventScope<'_>> {
    Some(EventScope { parsed: event.parsed.as_ref()?, headers: &event.payload.headers })
}

pub fn is_condition_true(condition: &Expr, event: &Event) -> bool {
    get_event_scope(event).is_some_and(|scope| condition.evaluate_condition(&scope) == Ok(true))
}

/// As [`is_condition_true`], but an evaluation error counts as true.
pub fn is_condition_true_or_unknown(condition: &Expr, event: &Event) -> bool {
    get_event_scope(event).is_none_or(|scope| condition.evaluate_condition(&scope) != Ok(false))
}

pub fn evaluate_key(expr: &Expr, event: &Event) -> Option<String> {
    evaluate_optional(expr, get_event_scope(event)?, convert_to_key)
}

pub fn has_own_id(event: &Event) -> bool {
    event.quarantine_reason.is_none() || !event.id.starts_with(FALLBACK_ID_PREFIX)
}

/// A whole request as one quarantined event.
pub fn build_quarantined_event(body: Bytes, headers: Headers, quarantine_reason: String) -> Event {
    Event {
        id: derive_fallback_id(&body),
        is_id_ambiguous: false,
        guard: None,
        content: None,
        event_type: None,
        time: None,
        kind: None,
        object: None,
        version: None,
        order: None,
        subject: None,
        quarantine_reason: Some(quarantine_reason),
        payload: build_unsplit_payload(body, headers),
        parsed: None,
    }
}

fn build_unsplit_payload(body: Bytes, headers: Headers) -> Payload {
    Payload { span: 0..body.len(), headers, body }
}

fn derive_fallback_id(bytes: &[u8]) -> String {
    format!("{FALLBACK_ID_PREFIX}{}", compute_sha256_hex(bytes))
}

pub fn compute_sha256_hex(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}
