use std::collections::BTreeMap;
use std::convert::Infallible;

use aws_lc_rs::digest::{Context, SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use futures_util::{FutureExt, stream};
use serde_json::value::RawValue;

const DEPTH_MAX: usize = 32;
const PARTS_MAX: usize = 64;

type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// Identifies a request's content, independently of its serialization.
#[derive(Debug, Clone, PartialEq)]
pub struct RequestFingerprint {
    /// Hex SHA-256, equal for semantically equal bodies.
    pub fingerprint: String,
    pub merchant_reference: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum FingerprintError {
    #[error("the body is not a JSON object: {0}")]
    Json(#[from] serde_json::Error),
    #[error("the body is nested more than {DEPTH_MAX} levels deep")]
    TooDeep,
    #[error("the multipart body cannot be read: {0}")]
    Multipart(#[from] multer::Error),
    #[error("the multipart body has more than {PARTS_MAX} parts")]
    TooManyParts,
    #[error("the slip is empty; send the picture as a multipart file or as base64 in JSON")]
    NoImage,
}

impl RequestFingerprint {
    /// Fingerprints a JSON body, ignoring key order and whitespace. An empty body is treated as `{}`.
    pub fn from_json(body: &[u8], reference_fields: &[String]) -> Result<Self, FingerprintError> {
        let fields = parse_stable_fields(body)?;
        let mut hash = Context::new(&SHA256);
        hash_fields(&fields, &mut hash, 1)?;
        let reference =
            reference_fields.iter().filter_map(|name| fields.get(name)).find_map(|raw| {
                let is_number = raw.get().starts_with(|c: char| c.is_ascii_digit());
                if is_number {
                    Some(raw.get().to_owned())
                } else {
                    serde_json::from_str(raw.get()).ok()
                }
            });
        Ok(Self {
            fingerprint: hex::encode(hash.finish()),
            merchant_reference: reference.filter(|text| !text.trim().is_empty()),
        })
    }

    /// Fingerprints a slip upload, ignoring its multipart boundary, key order and base64 formatting.
    ///
    /// The guide does not name the image's field, so every value is hashed and no name is. Hashing the
    /// wrong field would give two slips one key, and the second would be lost.
    pub fn from_slip(content_type: &str, body: &Bytes) -> Result<Self, FingerprintError> {
        let values = match multer::parse_boundary(content_type) {
            Ok(boundary) => read_multipart_values(boundary, body.clone())
                .now_or_never()
                .unwrap_or(Err(multer::Error::IncompleteStream.into()))?,
            Err(_) => parse_stable_fields(body)?
                .into_values()
                .map(decode_slip_value)
                .collect::<Result<_, _>>()?,
        };
        let non_empty_values = values.iter().filter(|value| !value.is_empty());
        let mut digests: Vec<_> =
            non_empty_values.map(|v| digest(&SHA256, v).as_ref().to_vec()).collect();
        if digests.is_empty() {
            return Err(FingerprintError::NoImage);
        }
        digests.sort_unstable();
        let fingerprint = hex::encode(digest(&SHA256, &digests.concat()));
        Ok(Self { fingerprint, merchant_reference: None })
    }

    /// The idempotency key of a call that came without one.
    pub fn derive_idempotency_key(&self, path: &str) -> String {
        let hash = digest(&SHA256, format!("{path}\n{}", self.fingerprint).as_bytes());
        format!("ho_{}", hex::encode(&hash.as_ref()[..20]))
    }
}

/// The body's fields without `client{}`, which changes when a payer's phone changes network.
fn parse_stable_fields(body: &[u8]) -> Result<Fields<'_>, FingerprintError> {
    let body = if body.trim_ascii().is_empty() { b"{}" } else { body };
    let mut fields: Fields = serde_json::from_slice(body)?;
    fields.remove("client");
    Ok(fields)
}

fn hash_fields(fields: &Fields, hash: &mut Context, depth: usize) -> Result<(), FingerprintError> {
    hash_text(b'{', &fields.len().to_string(), hash);
    fields.iter().try_for_each(|(name, value)| {
        hash_text(b'"', name, hash);
        hash_value(value, hash, depth)
    })
}

// Numbers are hashed as text: converted to floats, two long ids could collide.
fn hash_value(value: &RawValue, hash: &mut Context, depth: usize) -> Result<(), FingerprintError> {
    let text = value.get();
    match text.as_bytes()[0] {
        b'{' | b'[' if depth == DEPTH_MAX => return Err(FingerprintError::TooDeep),
        b'{' => hash_fields(&serde_json::from_str(text)?, hash, depth + 1)?,
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(text)?;
            hash_text(b'[', &items.len().to_string(), hash);
            items.iter().try_for_each(|item| hash_value(item, hash, depth + 1))?;
        }
        b'"' => hash_text(b'"', &serde_json::from_str::<String>(text)?, hash),
        _ => hash_text(b'=', text, hash),
    }
    Ok(())
}

fn hash_text(tag: u8, text: &str, hash: &mut Context) {
    hash.update(&[tag]);
    hash.update(&(text.len() as u64).to_be_bytes());
    hash.update(text.as_bytes());
}

async fn read_multipart_values(
    boundary: String,
    body: Bytes,
) -> Result<Vec<Bytes>, FingerprintError> {
    let mut parts = multer::Multipart::new(stream::iter([Ok::<_, Infallible>(body)]), boundary);
    let mut values = Vec::new();
    while let Some(part) = parts.next_field().await? {
        if values.len() == PARTS_MAX {
            return Err(FingerprintError::TooManyParts);
        }
        values.push(part.bytes().await?);
    }
    Ok(values)
}

fn decode_slip_value(value: &RawValue) -> Result<Bytes, FingerprintError> {
    if !value.get().starts_with('"') {
        let mut hash = Context::new(&SHA256);
        hash_value(value, &mut hash, 1)?;
        return Ok(Bytes::copy_from_slice(hash.finish().as_ref()));
    }
    let text: String = serde_json::from_str(value.get())?;
    let payload = text.split_once(";base64,").map_or(text.as_str(), |(_, payload)| payload);
    let normalised =
        payload.bytes().filter(|b| !b.is_ascii_whitespace() && *b != b'=').map(|b| match b {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        });
    Ok(STANDARD_NO_PAD
        .decode(normalised.collect::<Vec<_>>())
        .map_or_else(|_| text.into(), Bytes::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fingerprint_json(body: &str) -> Result<RequestFingerprint, FingerprintError> {
        RequestFingerprint::from_json(body.as_bytes(), &["merchant_reference".into()])
    }

    fn derive_key(body: &str) -> String {
        fingerprint_json(body).unwrap().derive_idempotency_key("/v1/pay/deposits")
    }

    fn fingerprint_multipart_slip(boundary: &str, image: &[u8]) -> RequestFingerprint {
        let head = format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"slip\"; filename=\"{boundary}.png\"\r\n\r\n"
        );
        let body = [head.as_bytes(), image, format!("\r\n--{boundary}--\r\n").as_bytes()].concat();
        RequestFingerprint::from_slip(
            &format!("multipart/form-data; boundary={boundary}"),
            &body.into(),
        )
        .unwrap()
    }

    fn fingerprint_json_slip(body: &'static str) -> Result<RequestFingerprint, FingerprintError> {
        RequestFingerprint::from_slip("application/json", &body.into())
    }

    #[test]
    fn order_spacing_escapes_and_client_do_not_change_the_key() {
        assert_eq!(
            derive_key(r#"{"a":1,"s":{"x":"ก","y":[1,2]},"client":{"ip":"1"}}"#),
            derive_key(
                "{ \"client\": {\"ip\": \"2\"},\n \"s\": {\"y\": [1, 2], \"x\": \"\\u0e01\"}, \"a\": 1 }"
            )
        );
    }

    #[test]
    fn any_other_change_is_a_new_key() {
        let bodies = [
            r#"{"a":100}"#,
            r#"{"a":"100"}"#,
            r#"{"a":[1,2]}"#,
            r#"{"a":[2,1]}"#,
            r#"{"a":1234567890123456789012345}"#,
            r#"{"a":1234567890123456789012346}"#,
            r#"{"a":{"client":1}}"#,
            r#"{"a":{"client":2}}"#,
        ];
        let keys: std::collections::HashSet<_> =
            bodies.iter().map(|body| derive_key(body)).collect();
        assert_eq!(keys.len(), bodies.len());
        assert_ne!(
            derive_key("{}"),
            fingerprint_json("{}").unwrap().derive_idempotency_key("/v1/pay/withdrawals")
        );
    }

    #[test]
    fn a_reference_is_text_and_never_blank() {
        let reference = |body| fingerprint_json(body).unwrap().merchant_reference;
        assert_eq!(reference(r#"{"merchant_reference":1042}"#).unwrap(), "1042");
        assert_eq!(reference(r#"{"merchant_reference":"1042"}"#).unwrap(), "1042");
        assert_eq!(reference(r#"{"merchant_reference":" "}"#), None);
        assert_eq!(reference(r#"{"merchant_reference":null}"#), None);
    }

    #[test]
    fn image_fingerprint_is_independent_of_encoding() {
        let expected = fingerprint_multipart_slip("one", b"\xfb\xff\xfe picture!");
        assert_eq!(expected, fingerprint_multipart_slip("two", b"\xfb\xff\xfe picture!"));
        for body in [
            r#"{"image":"+//+IHBpY3R1cmUh"}"#,
            r#"{"image":"-__-IHBp\r\nY3R1cmUh"}"#,
            r#"{"slip":"data:image\/png;base64,+\/\/+IHBpY3R1cmUh"}"#,
        ] {
            assert_eq!(fingerprint_json_slip(body).unwrap(), expected, "{body}");
        }
        assert_eq!(
            fingerprint_json_slip(r#"{"a":"aGk=","b":"x y!"}"#).unwrap(),
            fingerprint_json_slip(r#"{"b":"x y!","a":"aGk"}"#).unwrap()
        );
        assert_ne!(expected, fingerprint_multipart_slip("one", b"another picture"));
    }

    #[test]
    fn invalid_bodies_are_rejected() {
        let deep = format!(r#"{{"a":{}{}}}"#, "[".repeat(5000), "]".repeat(5000));
        assert!(matches!(fingerprint_json(&deep), Err(FingerprintError::TooDeep)));
        assert!(matches!(fingerprint_json("[1]"), Err(FingerprintError::Json(_))));
        assert!(matches!(fingerprint_json_slip(r#"{"image":""}"#), Err(FingerprintError::NoImage)));
        let truncated = RequestFingerprint::from_slip(
            "multipart/form-data; boundary=b",
            &"--b\r\nContent".into(),
        );
        assert!(matches!(truncated, Err(FingerprintError::Multipart(_))));
    }
}
