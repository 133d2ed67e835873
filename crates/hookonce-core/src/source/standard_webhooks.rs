//! Standard Webhooks signatures, for our own deliveries.

use super::signature::SignatureKey;
use super::{Algorithm, Encoding};
use crate::setting_values::{Secret, Secrets};

#[derive(Debug)]
pub struct Signer(Vec<SignatureKey>);

impl Signer {
    pub fn new(secrets: &Secrets) -> Result<Signer, String> {
        let key = |secret: &Secret| {
            let text = secret.expose().trim();
            let bytes =
                Encoding::Base64.decode_text(text.strip_prefix("whsec_").unwrap_or(text))?;
            SignatureKey::new(Algorithm::HmacSha256, bytes)
        };
        match secrets.0.iter().map(key).collect::<Option<Vec<_>>>() {
            Some(keys) if !keys.is_empty() => Ok(Signer(keys)),
            _ => Err("the secret must be `whsec_` followed by base64; make one with \
                      `echo whsec_$(openssl rand -base64 32)`"
                .into()),
        }
    }

    /// The `webhook-signature` header: one signature for each secret.
    pub fn sign_message(&self, id: &str, unix_seconds: i64, body: &[u8]) -> String {
        let prefix = format!("{id}.{unix_seconds}.");
        let message = [prefix.as_bytes().into(), body.into()];
        let tags = self.0.iter().filter_map(|key| key.sign_message(&message));
        let tags = tags.map(|tag| format!("v1,{}", Encoding::Base64.encode_bytes(&tag)));
        tags.collect::<Vec<_>>().join(" ")
    }
}
