//! Verifies and generates the signatures of every provider, using the schemes that presets describe.

mod jwt;
mod key;
mod location;
mod scheme;
mod sign;
mod template;

use bytes::Bytes;
use hookonce_expr::json::{Json, JsonRef};
use jiff::Timestamp;
use location::{FormatPlaceholder, ValueLocation};
use smallvec::SmallVec;

pub use self::key::{SignatureKey, SigningKeys};
use self::scheme::Scheme;
use self::template::{MessageSegment, TemplateValues};
use super::split::Splitter;
use super::{Algorithm, Request, SignatureSettings, SourceSettings, VerificationError};
use crate::setting_values::{Period, Secret, ValidationError};
use crate::token::check_token_length;

#[derive(Debug)]
pub struct Verifier {
    /// Each has a key or fetches one, and at least one is accepted.
    schemes: Vec<Scheme>,
    fetches_keys: bool,
    public_url: String,
    tolerance: Period,
}

/// The result of a successful verification.
#[derive(Default)]
pub struct VerifiedContent {
    /// Digests of what was signed: one for the request, one for each event, or none.
    digests: Vec<String>,
    /// The JWT claims, if the body only wraps a token.
    pub claims: Option<Bytes>,
}

impl VerifiedContent {
    pub fn get_guard_digest(&self, index: usize) -> Option<String> {
        match &self.digests[..] {
            [request] if index > 0 => Some(format!("{request}/{index}")),
            event_digests => event_digests.get(index).cloned(),
        }
    }
}

impl Verifier {
    pub fn new(settings: &SourceSettings, fetches_keys: bool) -> Result<Verifier, ValidationError> {
        let configured_schemes = settings.signature.as_deref().unwrap_or_default();
        if configured_schemes.is_empty() {
            let message = "name a `provider` (`hookonce providers` lists them), or describe the \
                       sender's `signature`";
            return Err(ValidationError::new("provider", message));
        }
        let mut usable = Vec::new();
        let mut missing_setting = None;
        for scheme_settings in configured_schemes {
            match Scheme::new(scheme_settings, settings)? {
                Ok(scheme) => usable.push((scheme_settings, scheme)),
                Err(setting) => missing_setting = Some(setting),
            }
        }
        if let Some(setting) = missing_setting.filter(|_| usable.iter().all(|(_, it)| it.send_only))
        {
            return Err(ValidationError::new(
                setting,
                format!("set `{setting}`: this sender signs it"),
            ));
        }
        for secret in settings.secret.iter().flat_map(|secrets| &secrets.0) {
            assign_secret(secret, &mut usable)?;
        }
        let fetches = |scheme: &Scheme| {
            fetches_keys && scheme.format.has_placeholder(FormatPlaceholder::KeyId)
        };
        let schemes = usable.into_iter().map(|(_, scheme)| scheme);
        let schemes: Vec<_> = schemes.filter(|s| !s.keys.is_empty() || fetches(s)).collect();
        if schemes.iter().all(|scheme| scheme.send_only) {
            return Err(ValidationError::new(
                "secret",
                "set `secret`: nothing is accepted unverified",
            ));
        }
        Ok(Verifier {
            schemes,
            fetches_keys,
            public_url: settings.public_url.clone().unwrap_or_default(),
            tolerance: settings.tolerance.unwrap_or(Period::from_seconds(300)),
        })
    }

    pub fn get_first_key(&self) -> Option<&SignatureKey> {
        self.schemes.iter().find_map(|scheme| scheme.keys.first())
    }

    pub fn verify_request(
        &self,
        request: &Request,
        splitter: &Splitter,
        keys: &SigningKeys,
        now: Timestamp,
    ) -> Result<VerifiedContent, VerificationError> {
        let mut best_error: Option<VerificationError> = None;
        for scheme in self.schemes.iter().filter(|scheme| !scheme.send_only) {
            let check = SchemeCheck { verifier: self, scheme, request: *request, keys, now };
            match check.verify_request(splitter) {
                Ok(proof) => return Ok(proof),
                Err(error)
                    if best_error.as_ref().is_some_and(|previous| {
                        previous.get_verification_stage() >= error.get_verification_stage()
                    }) => {}
                Err(error) => best_error = Some(error),
            }
        }
        Err(best_error.unwrap_or(VerificationError::Mismatch))
    }
}

/// Assigns `secret` to each scheme that can decode it. A public key is assigned only to the first,
/// since the sender's older scheme would otherwise bypass the protection of its newer one.
fn assign_secret(
    secret: &Secret,
    schemes: &mut [(&SignatureSettings, Scheme)],
) -> Result<(), ValidationError> {
    let mut is_assigned = false;
    for (scheme_settings, scheme) in schemes.iter_mut() {
        if let Some(key) =
            scheme::read_key(scheme_settings, secret).filter(|k| !(is_assigned && k.is_public()))
        {
            if scheme.algorithm == Algorithm::Token && !scheme.send_only {
                check_token_length("secret", key.bytes())?;
            }
            // A token is sent in plaintext, so a signing key is never sent as a token.
            let may_sign =
                !(key.is_public() || is_assigned && scheme.algorithm == Algorithm::Token);
            scheme.signing_key_index =
                scheme.signing_key_index.or(may_sign.then_some(scheme.keys.len()));
            scheme.keys.push(key);
            is_assigned = true;
        }
    }
    if is_assigned {
        return Ok(());
    }
    if secret.expose().trim().is_empty() {
        return Err(ValidationError::new(
            "secret",
            "the secret is empty; copy it from the provider",
        ));
    }
    let mut key_formats: Vec<_> = schemes
        .iter()
        .map(|(scheme_settings, _)| scheme::describe_key_format(scheme_settings))
        .collect();
    key_formats.dedup();
    let message =
        format!("the secret must be {}; copy it from the provider", key_formats.join(", or "));
    Err(ValidationError::new("secret", message))
}

/// One request against one scheme.
struct SchemeCheck<'a> {
    verifier: &'a Verifier,
    scheme: &'a Scheme,
    request: Request<'a>,
    keys: &'a SigningKeys,
    now: Timestamp,
}

impl SchemeCheck<'_> {
    fn verify_request(&self, splitter: &Splitter) -> Result<VerifiedContent, VerificationError> {
        let scheme = self.scheme;
        if !scheme.needs_parsed_body() {
            let digests = self.verify_signature(None)?.into_iter().collect();
            // The timestamp is inside the signed body. A body without one is not treated as expired.
            if let Some(ValueLocation::Field(path)) = &scheme.timestamp
                && let Ok(body) = Json::from_bytes(self.request.body)
                && let Some(timestamp) = path.read_field(body.get_root())
            {
                self.validate_timestamp(&timestamp)?;
            }
            return Ok(VerifiedContent { digests, claims: None });
        }
        let body = Json::from_bytes(self.request.body)
            .map_err(|_| scheme.location.build_missing_error())?;
        if scheme.algorithm == Algorithm::JwtHs256 {
            let token = scheme.location.read_value(self.request.headers, Some(body.get_root()))?;
            let claims = jwt::verify_token(&token, &scheme.keys)?;
            let digest = scheme.has_guard.then(|| super::identify::compute_sha256_hex(&claims));
            return Ok(VerifiedContent { claims: Some(claims), digests: Vec::from_iter(digest) });
        }
        let events = splitter.find_events(&body).ok().filter(|events| !events.is_empty());
        let mut proof = VerifiedContent::default();
        for event in events.ok_or_else(|| scheme.location.build_missing_error())? {
            proof.digests.extend(self.verify_signature(Some(event))?);
        }
        Ok(proof)
    }

    /// Returns a digest of what was signed, if the scheme guards against replays.
    fn verify_signature(
        &self,
        event: Option<JsonRef>,
    ) -> Result<Option<String>, VerificationError> {
        let SchemeCheck { scheme, request, .. } = *self;
        let raw_signature = scheme.location.read_value(request.headers, event)?;
        let entries = scheme.format.parse_entries(&raw_signature);
        let signatures =
            entries.signatures.iter().filter_map(|text| scheme.encoding.decode_text(text));
        let signatures: SmallVec<_, 2> = signatures.collect();
        let timestamp = match &scheme.timestamp {
            _ if !scheme.signed.has_segment(&MessageSegment::Timestamp) => None,
            Some(location) => Some(location.read_value(request.headers, event)?),
            None => Some(entries.timestamp.ok_or_else(|| self.build_malformed_error())?.into()),
        };
        if signatures.is_empty() {
            return Err(self.build_malformed_error());
        }
        let keys = self.select_keys(entries.key_id)?;
        for url in self.list_candidate_urls() {
            let timestamp = timestamp.as_deref();
            let values =
                TemplateValues { request, url: &url, timestamp: timestamp.unwrap_or(""), event };
            let message = scheme.signed.render_message(values)?;
            if keys.clone().any(|key| key.has_valid_signature(&message, &signatures)) {
                timestamp.map_or(Ok(()), |timestamp| self.validate_timestamp(timestamp))?;
                return Ok(scheme
                    .has_guard
                    .then(|| hex::encode(key::compute_sha256(b"", &message))));
            }
        }
        Err(if scheme.signed.has_url() {
            VerificationError::MismatchWithUrl
        } else {
            VerificationError::Mismatch
        })
    }

    fn select_keys(
        &self,
        id: Option<&str>,
    ) -> Result<impl Iterator<Item = &SignatureKey> + Clone, VerificationError> {
        let mut published = None;
        if self.verifier.fetches_keys
            && self.scheme.format.has_placeholder(FormatPlaceholder::KeyId)
        {
            published = self.keys.find_key(id.ok_or_else(|| self.build_malformed_error())?);
            if published.is_none() && self.scheme.keys.is_empty() {
                return Err(VerificationError::UnknownKey);
            }
        }
        Ok(published.into_iter().chain(&self.scheme.keys))
    }

    fn list_candidate_urls(&self) -> SmallVec<String, 1> {
        if !self.scheme.signed.has_url() {
            return [String::new()].into();
        }
        let any_port = self.scheme.signed.has_segment(&MessageSegment::Form);
        template::list_public_urls(&self.verifier.public_url, self.request.query, any_port).into()
    }

    /// The unit is never inferred, since digits could be moved into `timestamp` from adjacent signed
    /// content.
    fn validate_timestamp(&self, timestamp: &str) -> Result<(), VerificationError> {
        let seconds = if self.scheme.rfc3339 {
            let time = timestamp.parse::<Timestamp>();
            time.map_err(|_| VerificationError::UnreadableTime("RFC 3339"))?.as_second()
        } else {
            let count = timestamp.parse::<i64>();
            let count = count.map_err(|_| {
                VerificationError::UnreadableTime("a Unix time, nor set as `rfc3339`")
            })?;
            if self.scheme.milliseconds { count / 1000 } else { count }
        };
        let ahead_seconds = seconds.saturating_sub(self.now.as_second());
        let tolerance_seconds = self.verifier.tolerance.0.as_secs();
        if ahead_seconds.unsigned_abs() > tolerance_seconds {
            return Err(VerificationError::ClockSkew { ahead_seconds, tolerance_seconds });
        }
        Ok(())
    }

    fn build_malformed_error(&self) -> VerificationError {
        let signature = format!("<{}>", self.scheme.encoding.name());
        let expected_format = self.scheme.format.format_entries(&signature, "<time>", "<key id>");
        VerificationError::Malformed(format!("`{expected_format}`"))
    }
}
