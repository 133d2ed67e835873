//! Which of a request's headers are kept, and under which names.

use std::borrow::Cow;
use std::sync::LazyLock;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use regex::Regex;

use super::{SourceSettings, body};
use crate::event::Headers;
use crate::setting_values::ValidationError;

/// A header whose name contains one of these words is treated as a credential.
const CREDENTIAL_WORDS: [&str; 10] = [
    "apikey",
    "auth",
    "authorization",
    "cookie",
    "jwt",
    "key",
    "password",
    "secret",
    "signature",
    "token",
];

#[derive(Debug)]
pub struct HeaderRules {
    /// Pairs of alias and canonical name.
    aliases: Vec<(HeaderName, HeaderName)>,
    hidden: Vec<HeaderName>,
    /// The headers that the source's settings reference. These are stored even if named like a
    /// credential.
    referenced: Vec<String>,
}

impl HeaderRules {
    pub fn new(settings: &SourceSettings) -> Result<HeaderRules, ValidationError> {
        let aliases = settings.header_aliases.iter().flatten().map(|(alias, canonical)| {
            Ok((
                parse_header_name("header_aliases", alias)?,
                parse_header_name("header_aliases", canonical)?,
            ))
        });
        let aliases: Vec<_> = aliases.collect::<Result<_, ValidationError>>()?;
        let schemes = settings.signature.as_deref().unwrap_or_default();
        let hidden = schemes.iter().filter_map(|scheme| scheme.header.as_ref());
        let hidden = hidden.chain(settings.redact.as_deref().unwrap_or_default());
        let mut hidden: Vec<HeaderName> = hidden.filter_map(|name| name.parse().ok()).collect();
        let hidden_aliases = aliases.iter().filter(|(_, canonical)| hidden.contains(canonical));
        hidden.extend(hidden_aliases.map(|(alias, _)| alias.clone()).collect::<Vec<_>>());
        let texts = super::list_expressions(settings).map(|(_, expr)| expr.text());
        let texts = texts.chain(schemes.iter().filter_map(|scheme| scheme.signed.as_deref()));
        Ok(HeaderRules {
            aliases,
            hidden,
            referenced: texts.flat_map(find_referenced_headers).collect(),
        })
    }

    pub fn resolve_aliases<'a>(&self, headers: &'a HeaderMap) -> Cow<'a, HeaderMap> {
        let mut renamed = Cow::Borrowed(headers);
        for (alias, canonical) in &self.aliases {
            if let Some(value) = headers.get(alias) {
                renamed.to_mut().insert(canonical, value.clone());
            }
        }
        renamed
    }

    /// Only the first value of a repeated header is stored, since that is the verified one.
    pub fn select_for_storage(&self, headers: &HeaderMap) -> Headers {
        let mut kept = Headers(String::with_capacity(128));
        let mut previous = None;
        for (name, value) in headers {
            if previous.replace(name) != Some(name) && self.is_stored(name) {
                kept.push(name.as_str(), &String::from_utf8_lossy(value.as_bytes()));
            }
        }
        kept
    }

    fn is_stored(&self, name: &HeaderName) -> bool {
        let text = name.as_str();
        let is_credential = || {
            text.split(['-', '_']).any(|word| CREDENTIAL_WORDS.contains(&word))
                && !text.contains("idempotency")
                && !self.referenced.iter().any(|name| name == text)
        };
        !is_transport_header(text) && !self.hidden.contains(name) && !is_credential()
    }

    pub fn build_outgoing_headers(&self, stored: &Headers, body: &[u8]) -> HeaderMap {
        let mut headers = HeaderMap::new();
        // Proxy and retry headers describe the inbound request, not the outbound one. A handler that
        // ignores retries would lose an event whose first attempt never reached Hookonce.
        let is_forwardable = |name: &str| {
            let retry_suffixes = ["-retry-num", "-retry-number", "-retry-reason"];
            !(name.contains("forwarded")
                || retry_suffixes.iter().any(|suffix| name.ends_with(suffix))
                || name.starts_with("hookonce-"))
        };
        for (name, value) in stored.iter().filter(|(name, _)| is_forwardable(name)) {
            if let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), value.parse())
                && let Ok(entry) = headers.try_entry(name)
            {
                entry.or_insert(value);
            }
        }
        let content_type =
            if body::is_form(body, stored) { body::FORM_CONTENT_TYPE } else { "application/json" };
        // A route's `body` may replace a form with JSON, which must not keep the form content type.
        if stored.get("content-type").is_none_or(|stored_type| {
            body::is_form_content_type(stored_type) && content_type != body::FORM_CONTENT_TYPE
        }) {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        }
        headers
    }

    /// A handler written for a sender that uses the aliases expects them on forwarded requests too.
    pub fn add_aliases(&self, headers: &mut HeaderMap) {
        if self.aliases.iter().any(|(alias, _)| headers.contains_key(alias)) {
            for (alias, canonical) in &self.aliases {
                if let Some(value) = headers.get(canonical).cloned() {
                    headers.insert(alias, value);
                }
            }
        }
    }
}

/// The names in `headers["a"]`, `headers.a`, `"a" in headers` and `{header:a}`.
fn find_referenced_headers(text: &str) -> impl Iterator<Item = String> {
    static HEADER_REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?-u)(?:headers[\s.?\["']+|\{header:)([\w-]+)|([\w-]+)["']\s*in\s+headers"#)
            .expect("the pattern is valid")
    });
    HEADER_REFERENCE
        .captures_iter(text)
        .map(|captures| captures.extract::<1>().1[0].to_ascii_lowercase())
}

pub fn parse_header_name(key: &str, text: &str) -> Result<HeaderName, ValidationError> {
    text.parse().map_err(|_| ValidationError::new(key, format!("`{text}` is not a header's name")))
}

fn is_transport_header(name: &str) -> bool {
    matches!(
        name,
        "accept"
            | "accept-encoding"
            | "connection"
            | "content-length"
            | "expect"
            | "host"
            | "keep-alive"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    )
}
