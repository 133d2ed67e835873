//! One signature scheme, with its parsed settings and keys.

use std::collections::HashMap;

use hookonce_expr::Var;
use http::HeaderMap;

use super::key::SignatureKey;
use super::location::{FormatPlaceholder, SignatureFormat, ValueLocation};
use super::template::{MessageSegment, MessageTemplate};
use crate::setting_values::{Secret, ValidationError};
use crate::source::{Algorithm, Encoding, SignatureSettings, SourceSettings};

#[derive(Debug)]
pub struct Scheme {
    pub algorithm: Algorithm,
    pub location: ValueLocation,
    pub format: SignatureFormat,
    pub encoding: Encoding,
    pub signed: MessageTemplate,
    /// Where the signed time is, unless `format` has it.
    pub timestamp: Option<ValueLocation>,
    pub milliseconds: bool,
    pub rfc3339: bool,
    pub keys: Vec<SignatureKey>,
    /// Whether its events get a `guard`.
    pub has_guard: bool,
    /// The index in `keys` of the key used for signing, if any.
    pub signing_key_index: Option<usize>,
    pub send_only: bool,
    pub send_with: HeaderMap,
}

impl Scheme {
    /// The inner error names a setting without which this scheme cannot be used.
    pub fn new(
        scheme_settings: &SignatureSettings,
        source: &SourceSettings,
    ) -> Result<Result<Scheme, &'static str>, ValidationError> {
        let location = ValueLocation::new(&scheme_settings.header, &scheme_settings.field)?;
        let location = location
            .ok_or_else(|| build_signature_error("say which `header` holds the signature"))?;
        let format = scheme_settings.format.as_deref().unwrap_or("{signature}");
        let format = SignatureFormat::from_pattern(format, scheme_settings.separator.as_deref())?;
        let signed = match MessageTemplate::from_pattern(
            scheme_settings.signed.as_deref().unwrap_or("{body}"),
            source,
        )? {
            Ok(signed) => signed,
            Err(setting) => return Ok(Err(setting)),
        };
        let is_token = scheme_settings.algorithm == Algorithm::Token;
        let mut scheme = Scheme {
            algorithm: scheme_settings.algorithm,
            encoding: scheme_settings.encoding.unwrap_or(if is_token {
                Encoding::Text
            } else {
                Encoding::Hex
            }),
            timestamp: ValueLocation::new(
                &scheme_settings.timestamp_header,
                &scheme_settings.timestamp_field,
            )?,
            milliseconds: scheme_settings.milliseconds,
            rfc3339: scheme_settings.rfc3339,
            keys: Vec::new(),
            has_guard: false,
            signing_key_index: None,
            send_only: scheme_settings.send_only,
            send_with: (&scheme_settings.send_with.clone().into_iter().collect::<HashMap<_, _>>())
                .try_into()
                .map_err(|_| {
                    build_signature_error("`send_with` takes headers' names and values")
                })?,
            location,
            format,
            signed,
        };
        scheme.validate_settings()?;
        let is_jwt = scheme.algorithm == Algorithm::JwtHs256;
        scheme.has_guard =
            !is_token && source.guard.unwrap_or_else(|| !is_jwt && scheme.can_be_replayed(source));
        Ok(Ok(scheme))
    }

    fn validate_settings(&self) -> Result<(), ValidationError> {
        let signed = &self.signed;
        let in_field = matches!(self.location, ValueLocation::Field(_));
        let has_time =
            self.format.has_placeholder(FormatPlaceholder::Timestamp) || self.timestamp.is_some();
        let time_in_body = matches!(self.timestamp, Some(ValueLocation::Field(_)));
        let message = match self.algorithm {
            Algorithm::JwtHs256 if !in_field => "say which `field` holds the token",
            Algorithm::Token if in_field => "a token in the body would be stored; use a `header`",
            Algorithm::JwtHs256 | Algorithm::Token => return Ok(()),
            _ if matches!(self.encoding, Encoding::Text | Encoding::Html) => {
                "`encoding` must be hex, base64 or base64url"
            }
            _ if in_field && signed.has_segment(&MessageSegment::Body) => {
                "a signature inside the body cannot cover {body}; list each {field:PATH} in `signed`"
            }
            _ if !signed.has_segment(&MessageSegment::Body)
                && !signed.has_segment(&MessageSegment::Form)
                && !signed.has_fields() =>
            {
                "`signed` covers nothing of the body; put {body} in it"
            }
            _ if signed.has_segment(&MessageSegment::Timestamp) && !has_time => {
                "say where {timestamp} comes from: in `format`, or with `timestamp_header`"
            }
            _ if has_time && !signed.has_segment(&MessageSegment::Timestamp) && !time_in_body => {
                "a time that is not signed proves nothing; put {timestamp} in `signed`"
            }
            _ => return Ok(()),
        };
        Err(build_signature_error(message))
    }

    /// Whether a captured signature would still be valid with another id or another body.
    fn can_be_replayed(&self, source: &SourceSettings) -> bool {
        let id_unsigned = source.id.as_ref().is_some_and(|id| {
            id.uses_variable(Var::Headers)
                && !self.signed.list_headers().any(|h| id.text().contains(h.as_str()))
        });
        id_unsigned || !self.signed.has_segment(&MessageSegment::Body)
    }

    /// Whether the body must be parsed before the signature can be checked.
    pub fn needs_parsed_body(&self) -> bool {
        let is_time_signed_separately = matches!(self.timestamp, Some(ValueLocation::Field(_)))
            && self.signed.has_segment(&MessageSegment::Timestamp);
        matches!(self.location, ValueLocation::Field(_))
            || self.signed.has_fields()
            || is_time_signed_separately
    }
}

pub fn read_key(scheme_settings: &SignatureSettings, secret: &Secret) -> Option<SignatureKey> {
    let encoding = scheme_settings.key.unwrap_or(Encoding::Text);
    let keeps_whitespace = matches!(encoding, Encoding::Text | Encoding::Html);
    let text = if keeps_whitespace { secret.expose() } else { secret.expose().trim() };
    let text = match &scheme_settings.key_prefix {
        Some(prefixes) => prefixes.iter().find_map(|prefix| text.strip_prefix(prefix))?,
        None => text,
    };
    SignatureKey::new(scheme_settings.algorithm, encoding.decode_text(text)?)
}

/// Describes the expected format of `secret`, for an error message.
pub fn describe_key_format(scheme_settings: &SignatureSettings) -> String {
    let encoding = scheme_settings.key.unwrap_or(Encoding::Text).name();
    let key_type = if scheme_settings.algorithm.has_public_key() { "a public key in " } else { "" };
    match scheme_settings.key_prefix.as_ref().and_then(|prefixes| prefixes.first()) {
        Some(prefix) => format!("`{prefix}` followed by {key_type}{encoding}"),
        None => format!("{key_type}{encoding}"),
    }
}

fn build_signature_error(message: &str) -> ValidationError {
    ValidationError::new("signature", message)
}
