//! Converts an HTTP request into events: verify, handle handshakes, redact, split, identify.

mod body;
mod diagnosis;
mod guard;
mod handshake;
mod headers;
mod identify;
mod key_list;
mod one_or_many;
mod preset;
mod redact;
mod sample;
mod settings;
mod signature;
mod signed_webhook;
mod split;
pub mod standard_webhooks;
#[cfg(test)]
mod tests;
mod validate;
mod verification_error;

use bytes::Bytes;
use hookonce_expr::Expr;
use http::{HeaderMap, Method, Response};
use jiff::Timestamp;
pub use one_or_many::OneOrMany;
pub use signed_webhook::SignedWebhook;
pub use verification_error::VerificationError;

use self::handshake::Ack;
use self::headers::HeaderRules;
pub use self::key_list::KeyList;
pub use self::preset::{Preset, ProviderInfo};
use self::redact::Redactor;
pub use self::sample::{SampleEvent, SampleTemplate};
pub use self::settings::*;
pub use self::signature::SigningKeys;
use self::signature::Verifier;
use self::split::Splitter;
use self::validate::{list_expressions, validate_settings};
use crate::event::{Event, Headers, Payload};
use crate::setting_values::ValidationError;

/// A validated source that can receive requests.
#[derive(Debug)]
pub struct Source {
    name: String,
    settings: SourceSettings,
    id_expression: Expr,
    verifier: Verifier,
    key_list: Option<KeyList>,
    header_rules: HeaderRules,
    ack: Ack,
    redactor: Redactor,
    splitter: Splitter,
    sample: SampleTemplate,
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub method: &'a Method,
    /// Without the `?`.
    pub query: &'a str,
    pub headers: &'a HeaderMap,
    pub body: &'a Bytes,
}

#[derive(Debug)]
pub struct ReceivedEvents {
    pub events: Vec<Event>,
    /// The response to send after `events` are stored.
    pub response: Response<Bytes>,
    /// The sender announced new signing keys.
    pub refresh_keys: bool,
}

impl Source {
    pub fn new(name: &str, settings: SourceSettings) -> Result<Source, ValidationError> {
        let preset = settings.provider.as_deref().map(Preset::from_name).transpose();
        let (mut settings, sample) =
            match preset.map_err(|error| ValidationError::new("provider", error))? {
                Some(preset) => (settings.merge_with_preset(preset.settings), preset.sample),
                None => (settings, SampleTemplate::default()),
            };
        settings.confirm_orders.get_or_insert(settings.order.is_some());
        let key_list = KeyList::new(&settings)?;
        let splitter = Splitter::new(settings.split.as_deref().unwrap_or_default())?;
        let verifier = Verifier::new(&settings, key_list.is_some())?;
        let id = settings.id.clone().ok_or_else(|| {
            ValidationError::new("id", "say what makes an event unique, such as `id = 'event.id'`")
        })?;
        validate_settings(&settings)?;
        Ok(Source {
            name: name.into(),
            id_expression: id,
            key_list,
            header_rules: HeaderRules::new(&settings)?,
            ack: Ack::new(&settings)?,
            redactor: Redactor::new(settings.redact.as_deref().unwrap_or_default()),
            verifier,
            splitter,
            sample,
            settings,
        })
    }

    /// Verifies `request` and returns its events. A signed request is never rejected for its body's
    /// content: an unusable event is returned with a `quarantine_reason`.
    pub fn receive_request(
        &self,
        request: &Request,
        keys: &SigningKeys,
        now: Timestamp,
    ) -> Result<ReceivedEvents, VerificationError> {
        let build_empty_result =
            |response| ReceivedEvents { events: Vec::new(), response, refresh_keys: false };
        if let Some(response) = self.handle_unsigned_handshake(request)? {
            return Ok(build_empty_result(response));
        }
        if request.method != Method::POST {
            return Err(VerificationError::MethodNotAllowed);
        }
        let headers = &*self.header_rules.resolve_aliases(request.headers);
        let request = Request { headers, ..*request };
        let proof = self.verifier.verify_request(&request, &self.splitter, keys, now)?;
        let body = proof.claims.as_ref().unwrap_or(request.body);
        let mut events = self.parse_events(body, self.header_rules.select_for_storage(headers));
        if let Some(response) = events.first().and_then(|event| self.handle_handshake_event(event))
        {
            return Ok(build_empty_result(response));
        }
        self.validate_id_header(&events, headers)?;
        self.add_guards(&mut events, &proof);
        self.add_retry_keys(&mut events);
        let matches_any_event =
            |condition| events.iter().any(|event| identify::is_condition_true(condition, event));
        let refresh_keys = self.settings.keys_change.as_ref().is_some_and(matches_any_event);
        Ok(ReceivedEvents { events, response: self.ack.build_response(), refresh_keys })
    }

    /// Verifies only the signature.
    pub fn verify_signature(
        &self,
        request: &Request,
        keys: &SigningKeys,
        now: Timestamp,
    ) -> Result<(), VerificationError> {
        let headers = &*self.header_rules.resolve_aliases(request.headers);
        self.verifier
            .verify_request(&Request { headers, ..*request }, &self.splitter, keys, now)
            .map(drop)
    }

    /// Redacts and identifies one event that was stored or fetched. It has no `guard`.
    pub fn identify_event(&self, payload: Payload) -> Event {
        match <[Event; 1]>::try_from(self.parse_events(&payload.body, payload.headers.clone())) {
            Ok([event]) => event,
            Err(events) => {
                let body = self.redactor.redact_body(&payload.body, &payload.headers);
                let quarantine_reason =
                    format!("`split` finds {} events in it, not one", events.len());
                identify::build_quarantined_event(
                    body.unwrap_or_default(),
                    payload.headers,
                    quarantine_reason,
                )
            }
        }
    }

    /// Returns `payload` without the content that an `unsend` event withdraws.
    pub fn erase_content(&self, payload: &Payload) -> Payload {
        let redactor = match &self.settings.unsend {
            Some(unsend) => Redactor::new(&unsend.erase).with_kept_members(&unsend.keep),
            None => Redactor::new(&[]),
        };
        let Payload { headers, body, span } = payload;
        let event = redactor.redact_body(&payload.get_event_bytes(), headers).unwrap_or_default();
        Payload {
            headers: headers.clone(),
            span: span.start..span.start + event.len(),
            body: [&body[..span.start], &event, &body[span.end..]].concat().into(),
        }
    }

    /// The request that the provider would send to `url`, signed with the first secret.
    pub fn sign_request(
        &self,
        body: Bytes,
        headers: &Headers,
        url: &str,
        now: Timestamp,
    ) -> Result<SignedWebhook, String> {
        let mut headers = self.header_rules.build_outgoing_headers(headers, &body);
        let query = self.verifier.build_query(&body);
        let separator = if url.contains('?') { '&' } else { '?' };
        let url_with_query = query.as_ref().map(|query| format!("{url}{separator}{query}"));
        let url = url_with_query.as_deref().unwrap_or(url);
        let body = self.verifier.sign_request(&mut headers, body, &self.splitter, url, now)?;
        self.header_rules.add_aliases(&mut headers);
        Ok(SignedWebhook { headers, body, query })
    }

    /// A realistic event, not yet signed. Each `seed` gives another id and another object.
    pub fn generate_sample(&self, seed: u64, now: Timestamp) -> (Headers, Bytes) {
        self.sample.build_request(&[SampleEvent { id: seed, object: seed, time: now }], false)
    }

    pub fn get_sample_template(&self) -> &SampleTemplate {
        &self.sample
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The user's settings together with the preset's. `confirm_orders` is always set.
    pub fn settings(&self) -> &SourceSettings {
        &self.settings
    }

    pub fn has_version(&self) -> bool {
        self.settings.version.is_some()
    }

    pub fn has_object(&self) -> bool {
        self.settings.object.is_some()
    }

    pub fn has_kind(&self) -> bool {
        self.settings.kind.is_some()
    }

    pub fn has_unique_versions(&self) -> bool {
        self.settings.unique_versions == Some(true)
    }

    /// Where the sender's signing keys are fetched from.
    pub fn key_list(&self) -> Option<&KeyList> {
        self.key_list.as_ref()
    }

    /// False where only the provider has the private key.
    pub fn can_sign(&self) -> bool {
        self.verifier.can_sign()
    }

    /// A canonical form of the settings that determine an event's stored content and keys. It contains
    /// no secret.
    pub fn compute_fingerprint(&self) -> String {
        let settings = &self.settings;
        let canonicalize = |(key, expr): (_, &Expr)| (key, expr.to_canonical_text());
        let parts = serde_json::json!([
            list_expressions(settings).map(canonicalize).collect::<Vec<_>>(),
            [settings.split.as_deref(), settings.redact.as_deref()],
            [settings.guard, settings.unique_versions, settings.confirm_orders],
            settings.form_field,
        ]);
        parts.to_string()
    }

    fn validate_id_header(
        &self,
        events: &[Event],
        headers: &HeaderMap,
    ) -> Result<(), VerificationError> {
        let Some(name) = &self.settings.id_header else { return Ok(()) };
        let header_id = headers.get(name).map(|value| value.as_bytes());
        let differs = |event| identify::has_own_id(event) && header_id != Some(event.id.as_bytes());
        if events.iter().any(differs) {
            Err(VerificationError::IdMismatch(name.clone()))
        } else {
            Ok(())
        }
    }
}
