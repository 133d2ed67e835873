//! Keys, prepared once, and the encodings that keys and signatures are written in.

use std::borrow::Cow;
use std::fmt;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, ED25519, ParsedPublicKey};
use aws_lc_rs::{digest, hmac};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use smallvec::SmallVec;

use crate::source::{Algorithm, Encoding};

/// Maximum number of signatures verified with a public key, since each verification reads the whole
/// body.
const PUBLIC_KEY_VERIFICATIONS_MAX: usize = 8;

/// The signed bytes as segments, so that the body need not be copied.
pub type Message<'a> = [Cow<'a, [u8]>];

pub struct SignatureKey {
    bytes: Vec<u8>,
    prepared: PreparedKey,
}

enum PreparedKey {
    Hmac(Box<hmac::Key>),
    Hash,
    Token,
    Public { key: ParsedPublicKey, hash_first: bool },
}

impl SignatureKey {
    pub fn new(algorithm: Algorithm, bytes: Vec<u8>) -> Option<SignatureKey> {
        let mac = |hash| PreparedKey::Hmac(Box::new(hmac::Key::new(hash, &bytes)));
        let prepared = match algorithm {
            _ if bytes.trim_ascii().is_empty() => return None,
            Algorithm::HmacSha256 | Algorithm::JwtHs256 => mac(hmac::HMAC_SHA256),
            Algorithm::HmacSha1 => mac(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY),
            Algorithm::HmacSha512 => mac(hmac::HMAC_SHA512),
            Algorithm::Sha256 => PreparedKey::Hash,
            Algorithm::Token => PreparedKey::Token,
            Algorithm::Ed25519 | Algorithm::Ed25519Sha256 => PreparedKey::Public {
                key: ParsedPublicKey::new(&ED25519, &bytes).ok()?,
                hash_first: algorithm == Algorithm::Ed25519Sha256,
            },
            Algorithm::EcdsaP256 => PreparedKey::Public {
                key: ParsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, &bytes).ok()?,
                hash_first: false,
            },
        };
        Some(SignatureKey { bytes, prepared })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn is_public(&self) -> bool {
        matches!(self.prepared, PreparedKey::Public { .. })
    }

    /// Returns `None` for a public key.
    pub fn sign_message(&self, message: &Message) -> Option<SmallVec<u8, 64>> {
        Some(match &self.prepared {
            PreparedKey::Hmac(key) => {
                let mut context = hmac::Context::with_key(key);
                message.iter().for_each(|piece| context.update(piece));
                context.sign().as_ref().into()
            }
            PreparedKey::Hash => compute_sha256(&self.bytes, message).as_ref().into(),
            PreparedKey::Token => self.bytes[..].into(),
            PreparedKey::Public { .. } => return None,
        })
    }

    pub fn has_valid_signature(&self, message: &Message, signatures: &[Vec<u8>]) -> bool {
        let PreparedKey::Public { key, hash_first } = &self.prepared else {
            // A plain hash allows length extension, but the padding that this inserts is invalid UTF-8.
            let may_be_extended = matches!(self.prepared, PreparedKey::Hash)
                && message.iter().any(|piece| std::str::from_utf8(piece).is_err());
            let expected = self.sign_message(message).filter(|_| !may_be_extended);
            let matches =
                |expected: &[u8], received| verify_slices_are_equal(expected, received).is_ok();
            return expected.is_some_and(|expected| {
                signatures.iter().any(|received| matches(&expected, received))
            });
        };
        let message = if *hash_first {
            compute_sha256(b"", message).as_ref().to_vec()
        } else {
            message.concat()
        };
        let mut candidates = signatures.iter().take(PUBLIC_KEY_VERIFICATIONS_MAX);
        candidates.any(|signature| key.verify_sig(&message, signature).is_ok())
    }
}

impl fmt::Debug for SignatureKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<key>")
    }
}

pub fn compute_sha256(prefix: &[u8], message: &Message) -> digest::Digest {
    let mut context = digest::Context::new(&digest::SHA256);
    context.update(prefix);
    message.iter().for_each(|piece| context.update(piece));
    context.finish()
}

/// The Ed25519 keys that a sender publishes, by their ids.
#[derive(Debug, Default)]
pub struct SigningKeys(pub(in crate::source) Vec<(String, SignatureKey)>);

impl SigningKeys {
    pub(super) fn find_key(&self, id: &str) -> Option<&SignatureKey> {
        self.0.iter().find(|(known, _)| known == id).map(|(_, key)| key)
    }
}

impl Encoding {
    pub fn decode_text(self, text: &str) -> Option<Vec<u8>> {
        const ANY_PADDING: GeneralPurposeConfig =
            GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
        static BASE64: GeneralPurpose =
            GeneralPurpose::new(&base64::alphabet::STANDARD, ANY_PADDING);
        static BASE64URL: GeneralPurpose =
            GeneralPurpose::new(&base64::alphabet::URL_SAFE, ANY_PADDING);
        const ENTITIES: [(&str, &str); 5] =
            [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#039;", "'"), ("&amp;", "&")];
        match self {
            Encoding::Text => Some(text.into()),
            Encoding::Hex => hex::decode(text).ok(),
            Encoding::Base64 => BASE64.decode(text).ok(),
            Encoding::Base64url => BASE64URL.decode(text).ok(),
            Encoding::Html => {
                let plain =
                    ENTITIES.iter().fold(text.to_owned(), |t, (from, to)| t.replace(from, to));
                Some(plain.into())
            }
        }
    }

    pub fn encode_bytes(self, bytes: &[u8]) -> String {
        match self {
            Encoding::Text | Encoding::Html => String::from_utf8_lossy(bytes).into(),
            Encoding::Hex => hex::encode(bytes),
            Encoding::Base64 => STANDARD.encode(bytes),
            Encoding::Base64url => URL_SAFE_NO_PAD.encode(bytes),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Encoding::Text | Encoding::Html => "text",
            Encoding::Hex => "hex",
            Encoding::Base64 => "base64",
            Encoding::Base64url => "base64url",
        }
    }
}
