//! The minimum length of a token that the user chooses.

use crate::setting_values::ValidationError;

const TOKEN_LENGTH_MIN: usize = 16;

/// `key` is the setting that holds `token`.
pub fn check_token_length(key: &str, token: &[u8]) -> Result<(), ValidationError> {
    if String::from_utf8_lossy(token).trim().chars().count() >= TOKEN_LENGTH_MIN {
        return Ok(());
    }
    let message = format!(
        "a token needs at least {TOKEN_LENGTH_MIN} characters; generate one with `openssl rand -hex 24`"
    );
    Err(ValidationError::new(key, message))
}
