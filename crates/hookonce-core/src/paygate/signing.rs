use aws_lc_rs::{digest, hmac};
use serde::Deserialize;

use super::ApiSettings;

/// The default `PG-Version`.
pub const API_VERSION: &str = "2026-01-01";

const FIELDS: [&str; 8] =
    ["method", "path", "query", "timestamp", "nonce", "version", "idempotency_key", "body_sha256"];

/// The text that `PG-Signature` covers: lines of literal text and `{field}` placeholders, joined by `\n`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct SignedLines(Vec<TemplateSegment>);

#[derive(Debug, Clone, PartialEq)]
enum TemplateSegment {
    Text(String),
    /// An index into `FIELDS`.
    Field(usize),
}

/// The signed fields of one request attempt, exactly as sent.
#[derive(Debug, Clone, Copy)]
pub struct SignedRequest<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub query: &'a str,
    pub timestamp: &'a str,
    pub nonce: &'a str,
    pub version: &'a str,
    pub idempotency_key: &'a str,
    pub body: &'a [u8],
}

impl ApiSettings {
    /// Returns the `PG-Signature` value, or `None` if `secret` is not valid in `secret_encoding`.
    pub fn sign_request(&self, secret: &str, request: &SignedRequest) -> Option<String> {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.secret_encoding.decode_text(secret)?);
        let tag = hmac::sign(&key, self.build_signed_text(request).as_bytes());
        let signature = self.signature_encoding.encode_bytes(tag.as_ref());
        Some(self.signature_format.replace("{signature}", &signature))
    }

    pub fn build_signed_text(&self, request: &SignedRequest) -> String {
        let SignedRequest { method, path, query, timestamp, nonce, version, idempotency_key, body } =
            *request;
        let body =
            self.digest_encoding.encode_bytes(digest::digest(&digest::SHA256, body).as_ref());
        let values = [method, path, query, timestamp, nonce, version, idempotency_key, &body];
        let segments = self.signed_lines.0.iter().map(|segment| match segment {
            TemplateSegment::Text(text) => text.as_str(),
            TemplateSegment::Field(index) => values[*index],
        });
        segments.collect()
    }
}

impl Default for SignedLines {
    fn default() -> Self {
        let lines = ["v1".into()].into_iter().chain(FIELDS.map(|name| format!("{{{name}}}")));
        Vec::from_iter(lines).try_into().expect("the lines name only fields")
    }
}

impl TryFrom<Vec<String>> for SignedLines {
    type Error = String;

    fn try_from(lines: Vec<String>) -> Result<Self, String> {
        let template = lines.join("\n");
        let mut rest = template.as_str();
        let mut segments = Vec::new();
        while let Some((text, after)) = rest.split_once('{') {
            let (name, after) = after.split_once('}').ok_or("a `{` is never closed")?;
            let index = FIELDS.iter().position(|field| *field == name).ok_or_else(|| {
                format!("`{{{name}}}` is no part of a request; use {{{}}}", FIELDS.join("}, {"))
            })?;
            segments.extend([TemplateSegment::Text(text.into()), TemplateSegment::Field(index)]);
            rest = after;
        }
        if segments.is_empty() {
            return Err("the lines name no part of the request, such as `{method}`".into());
        }
        segments.push(TemplateSegment::Text(rest.into()));
        Ok(Self(segments))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: SignedRequest = SignedRequest {
        method: "POST",
        path: "/v1/pay/deposits",
        query: "",
        timestamp: "1767225600",
        nonce: "n-1",
        version: API_VERSION,
        idempotency_key: "k-1",
        body: b"{}",
    };

    fn parse_lines(lines: &[&str]) -> Result<SignedLines, String> {
        lines.iter().map(|line| line.to_string()).collect::<Vec<_>>().try_into()
    }

    #[test]
    fn default_signature_matches_openssl() {
        assert_eq!(
            ApiSettings::default().sign_request("secret", &REQUEST).unwrap(),
            "v1=68ec94657dd112c9ce4dfbd41e9a5fe89ecba24076db771e13a2d3f20c13ab33"
        );
    }

    #[test]
    fn signed_lines_support_reordering_and_literal_text() {
        let signed_lines = parse_lines(&["{nonce}", "t={timestamp};", "{method} {path}"]).unwrap();
        let settings = ApiSettings { signed_lines, ..ApiSettings::default() };
        assert_eq!(
            settings.build_signed_text(&REQUEST),
            "n-1\nt=1767225600;\nPOST /v1/pay/deposits"
        );
    }

    #[test]
    fn invalid_lines_report_the_cause() {
        assert!(parse_lines(&["{verb}"]).unwrap_err().contains("`{verb}` is no part"));
        assert!(parse_lines(&["{method"]).unwrap_err().contains("never closed"));
        assert!(parse_lines(&["method"]).unwrap_err().contains("name no part"));
    }
}
