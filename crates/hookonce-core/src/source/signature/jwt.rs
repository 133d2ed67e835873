//! JSON Web Tokens. The algorithm is always HS256: the token's `alg` header is never read.

use bytes::Bytes;

use super::SignatureKey;
use crate::source::Encoding::Base64url;
use crate::source::VerificationError;

/// Returns the claims.
pub fn verify_token(token: &str, keys: &[SignatureKey]) -> Result<Bytes, VerificationError> {
    let malformed = || VerificationError::Malformed("a JSON Web Token".into());
    let (signed, signature) = token.rsplit_once('.').ok_or_else(malformed)?;
    let signatures = [Base64url.decode_text(signature).ok_or_else(malformed)?];
    if !keys.iter().any(|key| key.has_valid_signature(&[signed.as_bytes().into()], &signatures)) {
        return Err(VerificationError::Mismatch);
    }
    decode_claims(token).map(Bytes::from).ok_or_else(malformed)
}

pub fn decode_claims(token: &str) -> Option<Vec<u8>> {
    Base64url.decode_text(token.split('.').nth(1)?)
}

pub fn sign_claims(claims: &[u8], key: &SignatureKey) -> Option<String> {
    let header = Base64url.encode_bytes(br#"{"alg":"HS256","typ":"JWT"}"#);
    let signed = format!("{header}.{}", Base64url.encode_bytes(claims));
    Some(format!(
        "{signed}.{}",
        Base64url.encode_bytes(&key.sign_message(&[signed.as_bytes().into()])?)
    ))
}
