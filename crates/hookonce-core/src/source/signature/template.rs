//! The template of the message that a sender signs.

use std::borrow::Cow;
use std::collections::BTreeSet;

use hookonce_expr::json::JsonRef;
use http::HeaderName;
use smallvec::SmallVec;

use super::location::{FieldPath, ValueLocation};
use crate::setting_values::ValidationError;
use crate::source::identify::compute_sha256_hex;
use crate::source::{Request, SourceSettings, VerificationError, body, headers};

#[derive(Debug)]
pub struct MessageTemplate(Vec<MessageSegment>);

#[derive(Debug, PartialEq)]
pub enum MessageSegment {
    Text(String),
    Body,
    Timestamp,
    Method,
    Url,
    /// The URL with its reserved characters unescaped, as HubSpot signs it.
    DecodedUrl,
    /// A form's sorted names and values, as Twilio signs them.
    Form,
    Header(HeaderName),
    Field(FieldPath),
}

/// The placeholder values of one request.
#[derive(Clone, Copy)]
pub struct TemplateValues<'a> {
    pub request: Request<'a>,
    pub url: &'a str,
    pub timestamp: &'a str,
    pub event: Option<JsonRef<'a>>,
}

impl MessageTemplate {
    /// The inner error names a setting that the template needs and the source lacks.
    pub fn from_pattern(
        text: &str,
        settings: &SourceSettings,
    ) -> Result<Result<MessageTemplate, &'static str>, ValidationError> {
        let mut segments = Vec::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once('{') {
            let (name, after) = after.split_once('}').unwrap_or((after, ""));
            segments.extend((!before.is_empty()).then(|| MessageSegment::Text(before.into())));
            rest = after;
            let constant =
                |value: &Option<String>, key| value.clone().map(MessageSegment::Text).ok_or(key);
            let url = |segment| settings.public_url.as_ref().map(|_| segment).ok_or("public_url");
            let segment = match name {
                "app_key" => constant(&settings.app_key, "app_key"),
                "endpoint_id" => constant(&settings.endpoint_id, "endpoint_id"),
                "url" => url(MessageSegment::Url),
                "decoded_url" => url(MessageSegment::DecodedUrl),
                _ => Ok(MessageSegment::from_placeholder(name)?),
            };
            match segment {
                Ok(segment) => segments.push(segment),
                Err(setting) => return Ok(Err(setting)),
            }
        }
        segments.extend((!rest.is_empty()).then(|| MessageSegment::Text(rest.into())));
        Ok(Ok(MessageTemplate(segments)))
    }

    pub fn has_segment(&self, segment: &MessageSegment) -> bool {
        self.0.contains(segment)
    }

    pub fn has_url(&self) -> bool {
        self.has_segment(&MessageSegment::Url) || self.has_segment(&MessageSegment::DecodedUrl)
    }

    pub fn has_fields(&self) -> bool {
        self.0.iter().any(|segment| matches!(segment, MessageSegment::Field(_)))
    }

    pub fn list_headers(&self) -> impl Iterator<Item = &HeaderName> {
        self.0.iter().filter_map(|segment| {
            if let MessageSegment::Header(name) = segment { Some(name) } else { None }
        })
    }

    pub fn render_message<'a>(
        &'a self,
        values: TemplateValues<'a>,
    ) -> Result<SmallVec<Cow<'a, [u8]>, 8>, VerificationError> {
        let TemplateValues { request, url, timestamp, event } = values;
        let render_segment = |segment: &'a MessageSegment| {
            Ok(match segment {
                MessageSegment::Text(text) => text.as_bytes().into(),
                MessageSegment::Body => request.body[..].into(),
                MessageSegment::Timestamp => timestamp.as_bytes().into(),
                MessageSegment::Method => request.method.as_str().as_bytes().into(),
                MessageSegment::Url => url.as_bytes().into(),
                MessageSegment::DecodedUrl => decode_reserved(url).into_bytes().into(),
                MessageSegment::Form => canonicalize_form(request.body, url)?.into_bytes().into(),
                MessageSegment::Header(name) => match request.headers.get(name) {
                    Some(value) => value.as_bytes().into(),
                    None => return Err(ValueLocation::Header(name.clone()).build_missing_error()),
                },
                MessageSegment::Field(path) => {
                    let text = event.and_then(|event| path.read_field(event));
                    text.unwrap_or_default().into_owned().into_bytes().into()
                }
            })
        };
        self.0.iter().map(render_segment).collect()
    }
}

impl MessageSegment {
    fn from_placeholder(name: &str) -> Result<MessageSegment, ValidationError> {
        Ok(match name.split_once(':').unwrap_or((name, "")) {
            ("body", "") => MessageSegment::Body,
            ("timestamp", "") => MessageSegment::Timestamp,
            ("method", "") => MessageSegment::Method,
            ("form", "") => MessageSegment::Form,
            ("header", name) => {
                MessageSegment::Header(headers::parse_header_name("signature", name)?)
            }
            ("field", path) => MessageSegment::Field(FieldPath::new(path)),
            _ => {
                let message = format!(
                    "`signed` has no placeholder {{{name}}}; there are {{body}}, {{timestamp}}, \
                     {{method}}, {{url}}, {{decoded_url}}, {{form}}, {{header:NAME}}, \
                     {{field:PATH}}, {{app_key}} and {{endpoint_id}}"
                );
                return Err(ValidationError::new("signature", message));
            }
        })
    }
}

fn decode_reserved(url: &str) -> String {
    let decode = |url: String, c: char| url.replace(&format!("%{:02X}", c as u8), &c.to_string());
    ":/?@!$'()*,;".chars().fold(url.into(), decode)
}

/// For a body that is not a form, Twilio signs only the URL, whose query contains the body's hash.
fn canonicalize_form(body: &[u8], url: &str) -> Result<String, VerificationError> {
    let query = url.split_once('?').map_or("", |(_, query)| query);
    let mut query = form_urlencoded::parse(query.as_bytes());
    if let Some((_, hash)) = query.find(|(name, _)| name == "bodySHA256") {
        return if hash == compute_sha256_hex(body) {
            Ok(String::new())
        } else {
            Err(VerificationError::Mismatch)
        };
    }
    if body::has_too_many_fields(body) {
        return Err(VerificationError::Mismatch);
    }
    let pairs: BTreeSet<_> = form_urlencoded::parse(body).collect();
    Ok(pairs.into_iter().flat_map(|(name, value)| [name, value]).collect())
}

/// The URLs that a request may have been signed for. `Host` is ignored, since a proxy changes it.
pub fn list_public_urls(public_url: &str, query: &str, any_port: bool) -> Vec<String> {
    let mut urls = vec![public_url.to_owned()];
    let (base, registered) = public_url.split_once('?').unwrap_or((public_url, ""));
    if !query.is_empty() && query != registered {
        urls.insert(0, format!("{base}?{query}"));
    }
    if any_port {
        urls.extend(urls.clone().iter().filter_map(|url| toggle_port(url)));
    }
    urls
}

/// Twilio signs some requests with the port and some without.
fn toggle_port(url: &str) -> Option<String> {
    let (scheme, rest) = url.split_once("://")?;
    let (host, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    Some(match host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()) {
        Some((host, _)) => format!("{scheme}://{host}{path}"),
        None => format!("{scheme}://{host}:{}{path}", if scheme == "https" { 443 } else { 80 }),
    })
}
