//! The reasons for rejecting a request. No message contains a secret or any part of the request.

use http::StatusCode;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum VerificationError {
    #[error("{0} is missing; check that the sender signs its requests and no proxy removes it")]
    Missing(String),
    #[error("the signature is not written as {0}; check `provider` or `signature`")]
    Malformed(String),
    #[error("the signature is right, but its time is not {0}; check `provider` or `signature`")]
    UnreadableTime(&'static str),
    #[error(
        "the signature matches no active secret; compare `secret` with the provider's dashboard, \
         and check that no proxy changes the body"
    )]
    Mismatch,
    #[error(
        "the signature matches no active secret; compare `secret` with the provider's dashboard, \
         and `public_url` with the URL registered there"
    )]
    MismatchWithUrl,
    #[error("the signing key is not one that the provider publishes; check `api_url`")]
    UnknownKey,
    #[error(
        "the signature is right, but its time is {} s {} our clock, and {tolerance_seconds} s are \
         allowed; it is a replay, or a clock is wrong",
        ahead_seconds.unsigned_abs(),
        if *ahead_seconds > 0 { "ahead of" } else { "behind" }
    )]
    ClockSkew { ahead_seconds: i64, tolerance_seconds: u64 },
    #[error("the event's id differs from the `{0}` header; tell the provider")]
    IdMismatch(String),
    #[error("the handshake's token is not `verify_token`; set the same text on both sides")]
    WrongVerifyToken,
    #[error("webhooks are sent with POST; check the sender's settings")]
    MethodNotAllowed,
}

impl VerificationError {
    pub fn get_status(&self) -> StatusCode {
        match self {
            VerificationError::ClockSkew { .. } | VerificationError::IdMismatch(_) => {
                StatusCode::BAD_REQUEST
            }
            VerificationError::WrongVerifyToken => StatusCode::FORBIDDEN,
            VerificationError::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            _ => StatusCode::UNAUTHORIZED,
        }
    }

    /// A stable name, for metrics and for the sender.
    pub fn get_reason(&self) -> &'static str {
        match self {
            VerificationError::Missing(_) => "missing_signature",
            VerificationError::Malformed(_) | VerificationError::UnreadableTime(_) => {
                "malformed_signature"
            }
            VerificationError::Mismatch | VerificationError::MismatchWithUrl => "wrong_signature",
            VerificationError::UnknownKey => "unknown_key",
            VerificationError::ClockSkew { .. } => "clock_skew",
            VerificationError::IdMismatch(_) => "id_mismatch",
            VerificationError::WrongVerifyToken => "wrong_verify_token",
            VerificationError::MethodNotAllowed => "wrong_method",
        }
    }

    /// The stage at which verification failed. Among several schemes, the error of the latest stage is
    /// the most informative.
    pub(super) fn get_verification_stage(&self) -> u8 {
        match self {
            VerificationError::Missing(_) => 0,
            VerificationError::Malformed(_) => 1,
            VerificationError::ClockSkew { .. } | VerificationError::UnreadableTime(_) => 3,
            _ => 2,
        }
    }
}
