//! Diagnoses a signature failure by reverting each common mistake until verification succeeds.
//!
//! It runs dozens of verifications, so it is for interactive diagnosis of one request, never for
//! ingest.

use bytes::Bytes;
use hookonce_expr::json::Json;
use jiff::Timestamp;
use regex::{Captures, Regex};

use super::{
    Algorithm, Encoding, OneOrMany, Preset, Request, SignatureSettings, SigningKeys, Source,
    SourceSettings, VerificationError,
};
use crate::setting_values::{Secret, Secrets};

impl Source {
    /// Returns the cause of `error` and its remedy, if more detail is available than `error` has.
    pub fn diagnose_rejection(
        &self,
        request: &Request,
        error: &VerificationError,
        now: Timestamp,
    ) -> Option<String> {
        let is_signature_valid = |source: &Source, request: &Request| {
            let result = source.verify_signature(request, &SigningKeys::default(), now);
            matches!(result, Ok(()) | Err(VerificationError::ClockSkew { .. }))
        };
        if matches!(error, VerificationError::ClockSkew { ahead_seconds, .. } if ahead_seconds / 100 > now.as_second())
        {
            return Some(
                "its time counts milliseconds; set `milliseconds = true` in `signature`".into(),
            );
        }
        if is_signature_valid(self, request) {
            return None;
        }
        let body = list_body_variants(request.body).into_iter().find(|(body, _)| {
            is_signature_valid(
                self,
                &Request { body: &Bytes::copy_from_slice(body.as_bytes()), ..*request },
            )
        });
        if let Some((_, change)) = body {
            return Some(format!(
                "the body was changed after it was signed: {change}. Verify the bytes as they \
                 arrive, before anything parses, logs or saves them"
            ));
        }
        let configured = &self.settings;
        let hypotheses = list_secret_variants(configured)
            .into_iter()
            .chain(list_key_encoding_variants(configured))
            .chain(list_url_variants(configured));
        let mut hypotheses = hypotheses
            .chain(list_scheme_variants(configured))
            .chain(build_legacy_scheme_variant(configured, error))
            .chain(list_provider_variants(configured));
        let found = hypotheses.find(|(settings, _)| {
            let request = Request { query: "", ..*request };
            Source::new(&self.name, settings.clone())
                .is_ok_and(|source| is_signature_valid(&source, &request))
        });
        let about = Preset::from_name(configured.provider.as_deref().unwrap_or_default())
            .map(|it| it.about);
        match (found, error, about) {
            (Some((_, cause)), ..) => Some(cause),
            (None, VerificationError::Mismatch | VerificationError::MismatchWithUrl, Ok(about)) => {
                Some(format!("{error}. The secret to use is {}", about.secret))
            }
            _ => None,
        }
    }
}

/// Alternative settings, and the diagnosis to report if the signature is valid under them.
type Hypothesis = (SourceSettings, String);

fn list_secret_variants(configured: &SourceSettings) -> Vec<Hypothesis> {
    let build_variant = |change: fn(&str) -> String, cause: &str| {
        let secrets = configured.secret.iter().flat_map(|secrets| &secrets.0);
        let secrets = secrets.map(|secret| Secret::new(change(secret.expose()))).collect();
        (SourceSettings { secret: Some(Secrets(secrets)), ..configured.clone() }, cause.to_owned())
    };
    vec![
        build_variant(
            |secret| secret.trim_matches(|c: char| c.is_whitespace() || "'\"“”".contains(c)).into(),
            "the secret has spaces, quotes or a line break around it; remove them",
        ),
        build_variant(
            |secret| format!("whsec_{secret}"),
            "the secret has lost its `whsec_`; put it back",
        ),
        build_variant(
            |secret| format!("{secret}\n"),
            "the signer's copy of the secret ends in a line break; remove it there",
        ),
    ]
}

fn list_key_encoding_variants(configured: &SourceSettings) -> Vec<Hypothesis> {
    let schemes = configured.signature.as_deref().unwrap_or_default();
    let Some(first) = schemes.first() else { return Vec::new() };
    let expected = first.key.unwrap_or(Encoding::Text).name();
    let expected_part =
        if first.key_prefix.is_none() { "all of it" } else { "what follows its prefix" };
    let build_hypothesis = |(key, prefix): (Encoding, &str)| {
        let mut schemes = schemes.to_vec();
        for scheme in &mut schemes {
            (scheme.key, scheme.key_prefix) = (Some(key), Some(OneOrMany(vec![prefix.into()])));
        }
        let part = if prefix.is_empty() { "all of it" } else { "what follows `whsec_`" };
        let cause = format!(
            "the secret is right, but its encoding is not: the signer read {part} as {}, and \
             this provider reads {expected_part} as {expected}",
            key.name()
        );
        (SourceSettings { signature: Some(OneOrMany(schemes)), ..configured.clone() }, cause)
    };
    let keys = [Encoding::Text, Encoding::Hex, Encoding::Base64];
    keys.into_iter().flat_map(|key| [(key, ""), (key, "whsec_")]).map(build_hypothesis).collect()
}

fn list_url_variants(configured: &SourceSettings) -> Vec<Hypothesis> {
    let Some(url) = &configured.public_url else { return Vec::new() };
    let (base, query) = url.split_at(url.find('?').unwrap_or(url.len()));
    let rest = base.split_once("://").map_or(base, |(_, rest)| rest);
    let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let hostname = host.rsplit_once(':').map_or(host, |(name, _)| name);
    let www_variant =
        hostname.strip_prefix("www.").map_or_else(|| format!("www.{hostname}"), String::from);
    let path = path.trim_end_matches('/');
    let mut hypotheses = Vec::new();
    for scheme in ["https", "http"] {
        for host in [host, hostname, &www_variant] {
            for (slash, query) in [("", query), ("/", query), ("", ""), ("/", "")] {
                let url = format!("{scheme}://{host}{path}{slash}{query}");
                let cause = format!(
                    "it was signed for the URL {url}; set `public_url` to exactly what is \
                     registered with the provider"
                );
                hypotheses
                    .push((SourceSettings { public_url: Some(url), ..configured.clone() }, cause));
            }
        }
    }
    hypotheses
}

/// Covers the common mistakes in a custom `signature` table.
fn list_scheme_variants(configured: &SourceSettings) -> Vec<Hypothesis> {
    let (None, Some([scheme])) = (&configured.provider, configured.signature.as_deref()) else {
        return Vec::new();
    };
    let algorithms = [
        (Algorithm::HmacSha256, "hmac-sha256"),
        (Algorithm::HmacSha1, "hmac-sha1"),
        (Algorithm::HmacSha512, "hmac-sha512"),
    ];
    let build_hypothesis = |(algorithm, name), encoding: Encoding| {
        let scheme = SignatureSettings { algorithm, encoding: Some(encoding), ..scheme.clone() };
        let cause = format!(
            "the secret is right; in `signature`, set `algorithm = \"{name}\"` and `encoding = \"{}\"`",
            encoding.name()
        );
        (SourceSettings { signature: Some(OneOrMany(vec![scheme])), ..configured.clone() }, cause)
    };
    let encodings = [Encoding::Hex, Encoding::Base64, Encoding::Base64url];
    algorithms
        .into_iter()
        .flat_map(|it| encodings.map(|encoding| build_hypothesis(it, encoding)))
        .collect()
}

/// A sender's legacy signature omits the URL, so its validity shows that only the URL is wrong.
fn build_legacy_scheme_variant(
    configured: &SourceSettings,
    error: &VerificationError,
) -> Option<Hypothesis> {
    let legacy_scheme = configured.signature.as_deref()?.iter().find(|scheme| scheme.send_only)?;
    let signature =
        Some(OneOrMany(vec![SignatureSettings { send_only: false, ..legacy_scheme.clone() }]));
    let cause = "the secret and the body are right, so it was signed for another URL; set \
                 `public_url` to exactly what is registered with the provider";
    (*error == VerificationError::MismatchWithUrl)
        .then(|| (SourceSettings { signature, ..configured.clone() }, cause.into()))
}

fn list_provider_variants(configured: &SourceSettings) -> impl Iterator<Item = Hypothesis> {
    Preset::list_names().map(|name| {
        let settings = SourceSettings {
            provider: Some(name.into()),
            secret: configured.secret.clone(),
            public_url: configured.public_url.clone(),
            ..SourceSettings::default()
        };
        (settings, format!("it is signed as `{name}` signs; name that as the provider"))
    })
}

/// Candidates for the original `body`, each with a description of the modification.
fn list_body_variants(body: &[u8]) -> Vec<(String, &'static str)> {
    let text = String::from_utf8_lossy(body);
    let mut bodies = vec![
        (text.trim_end().into(), "a line break or space was added at its end"),
        (format!("{text}\n"), "its last line break was cut off"),
        (format!("{}\r\n", text.trim_end()), "its last line break was cut off or changed"),
        (text.trim_start_matches('\u{feff}').trim_end().into(), "a byte order mark was added"),
        (text.replace("\r\n", "\n"), "its line endings became CR LF"),
        (text.replace("\r\n", "\n").trim_end().into(), "its line endings became CR LF"),
        (text.replace('\n', "\r\n"), "its line endings became LF"),
    ];
    if Json::from_bytes(body).is_err() {
        return bodies;
    }
    let text = remove_optional_escapes(&text);
    let rewritten = "its JSON was parsed and written again";
    for spaced in
        [text.trim_end().to_owned(), reformat_json(&text, false), reformat_json(&text, true)]
    {
        for escaped in [escape_non_ascii(&spaced, false), escape_non_ascii(&spaced, true), spaced] {
            bodies.extend([(escaped.replace('/', "\\/"), rewritten), (escaped, rewritten)]);
        }
    }
    bodies
}

/// Returns `json` minified, or indented by two spaces if `indented`.
fn reformat_json(json: &str, indented: bool) -> String {
    let mut output = String::new();
    let mut depth = 0;
    let mut in_string = false;
    let mut escaped = false;
    for c in json.chars() {
        if in_string {
            (in_string, escaped) = (escaped || c != '"', !escaped && c == '\\');
        } else if c.is_whitespace() {
            continue;
        } else {
            let opened = output.ends_with(['{', '[']);
            let closes = matches!(c, '}' | ']');
            depth -= usize::from(closes);
            if indented && (opened != closes || output.ends_with(',')) {
                output.extend(["\n", &"  ".repeat(depth)]);
            } else if indented && output.ends_with(':') {
                output.push(' ');
            }
            depth += usize::from(matches!(c, '{' | '['));
            in_string = c == '"';
        }
        output.push(c);
    }
    output
}

fn escape_non_ascii(json: &str, upper_case: bool) -> String {
    let unit = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).into(),
        _ if upper_case => format!("\\u{unit:04X}"),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(unit).collect()
}

/// Removes the optional JSON escapes: those of `/` and of non-ASCII characters.
fn remove_optional_escapes(json: &str) -> String {
    let escapes = Regex::new(r"(?:\\u[[:xdigit:]]{4})+|\\.").expect("the pattern is valid");
    let unescape_match = |captures: &Captures| {
        let text = serde_json::from_str::<String>(&format!("\"{}\"", &captures[0])).ok();
        text.filter(|text| text == "/" || !text.chars().any(|c| c.is_ascii()))
            .unwrap_or_else(|| captures[0].into())
    };
    escapes.replace_all(json, unescape_match).into()
}
