//! The list in which a sender publishes its Ed25519 keys.

use std::time::Duration;

use hookonce_expr::ResponseExpression;
use serde_json::Value;

use super::signature::SignatureKey;
use super::validate::resolve_keys_url;
use super::{Algorithm, Encoding, SigningKeys, SourceSettings};
use crate::setting_values::{Period, ValidationError};

#[derive(Clone, Debug)]
pub struct KeyList {
    pub url: String,
    /// Minimum interval between fetches, since any unauthenticated request can name an unknown key.
    pub fetch_interval_min: Duration,
    keys_expression: ResponseExpression,
    encoding: Encoding,
}

impl KeyList {
    pub const BYTES_MAX: usize = 256 << 10;

    pub(super) fn new(settings: &SourceSettings) -> Result<Option<KeyList>, ValidationError> {
        Ok(resolve_keys_url(settings)?.map(|url| KeyList {
            url,
            fetch_interval_min: settings.keys_pause.unwrap_or(Period::from_seconds(5)).0,
            keys_expression: settings
                .keys_list
                .clone()
                .unwrap_or_else(|| ResponseExpression::from_default_text("answer.keys")),
            encoding: settings.keys_encoding.unwrap_or(Encoding::Base64url),
        }))
    }

    /// Parses the response body of `url`.
    pub fn parse_response(&self, response_body: &[u8]) -> Result<SigningKeys, String> {
        if response_body.len() >= KeyList::BYTES_MAX {
            return Err("the key list is 256 KiB or more".into());
        }
        let list = self
            .keys_expression
            .evaluate_on_response(response_body)
            .map_err(|error| format!("{error}; check `keys_list`"))?;
        self.parse_keys(&serde_json::from_slice::<Vec<Value>>(&list).unwrap_or_default())
    }

    /// Each entry has `kid` and `x`, as in a JSON Web Key. Keys of other types are ignored.
    pub fn parse_keys(&self, entries: &[Value]) -> Result<SigningKeys, String> {
        let keys = entries.iter().filter_map(|key| {
            let bytes = self.encoding.decode_text(key["x"].as_str()?)?;
            let is_ed25519 = key.get("crv").is_none_or(|curve| curve == "Ed25519");
            let public_key = SignatureKey::new(Algorithm::Ed25519, bytes).filter(|_| is_ed25519)?;
            Some((key["kid"].as_str()?.to_owned(), public_key))
        });
        let keys: Vec<_> = keys.collect();
        if keys.is_empty() {
            let message = "the key list holds no Ed25519 key with a `kid`; check `keys_list` and `keys_encoding`";
            return Err(message.into());
        }
        Ok(SigningKeys(keys))
    }
}
