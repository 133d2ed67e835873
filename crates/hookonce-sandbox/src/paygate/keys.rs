use std::sync::Arc;

use anyhow::anyhow;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use super::gateway::generate_id;

pub struct SandboxSigningKey {
    pub kid: String,
    pair: Ed25519KeyPair,
}

impl SandboxSigningKey {
    /// The `X-PG-Signature` header.
    pub fn sign_webhook(&self, event_id: &str, unix_seconds: i64, body: &[u8]) -> String {
        let text = [format!("v1.{unix_seconds}.{event_id}.").as_bytes(), body].concat();
        let signature = URL_SAFE_NO_PAD.encode(self.pair.sign(&text));
        format!("kid={},t={unix_seconds},s={signature}", self.kid)
    }

    pub fn to_public_jwk(&self) -> Value {
        let x = URL_SAFE_NO_PAD.encode(self.pair.public_key());
        json!({"kid": self.kid, "kty": "OKP", "crv": "Ed25519", "x": x})
    }
}

/// The webhook keys, oldest first.
pub struct SandboxKeyRing {
    keys: Vec<Arc<SandboxSigningKey>>,
    current_index: usize,
}

impl SandboxKeyRing {
    pub fn new() -> anyhow::Result<Self> {
        let mut keys = Self { keys: Vec::new(), current_index: 0 };
        keys.publish_next_key()?;
        Ok(keys)
    }

    pub fn get_current_key(&self) -> Arc<SandboxSigningKey> {
        self.keys[self.current_index].clone()
    }

    /// Publishes a new key without signing with it yet. Returns its index and its `kid`.
    pub fn publish_next_key(&mut self) -> anyhow::Result<(usize, String)> {
        let pair = Ed25519KeyPair::generate().map_err(|_| anyhow!("cannot make a signing key"))?;
        let kid = generate_id("key");
        self.keys.push(Arc::new(SandboxSigningKey { kid: kid.clone(), pair }));
        Ok((self.keys.len() - 1, kid))
    }

    pub fn activate_key(&mut self, key_index: usize) {
        self.current_index = self.current_index.max(key_index);
    }

    /// The key before the current one stays listed, for webhooks that are still in flight.
    pub fn list_public_keys(&self) -> Value {
        let keys =
            self.keys[self.current_index.saturating_sub(1)..].iter().map(|key| key.to_public_jwk());
        json!({"keys": Value::from_iter(keys)})
    }
}
