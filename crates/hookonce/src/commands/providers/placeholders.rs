//! Placeholder values, so that a new settings file works without edits.

use std::path::Path;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair};
use hookonce_core::source::{Algorithm, Encoding, Preset};
use hookonce_sandbox::paygate;
use rusqlite::{Connection, OpenFlags};

use crate::settings_file::generate_random_hex;

pub const DATABASE_FILE_NAME: &str = "shop.db";

/// Marks the trial database in its SQLite header, since a real database can have the same file name.
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"HkTr");

pub fn create_database(path: &Path, tables_sql: &str) -> anyhow::Result<()> {
    let connection = Connection::open(path)?;
    connection.pragma_update(None, "application_id", APPLICATION_ID)?;
    Ok(connection.execute_batch(tables_sql)?)
}

/// Whether a destination's URL names a database that `init` created.
pub fn is_trial_database(url: &str) -> bool {
    let read_application_id = |path| {
        let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        connection.pragma_query_value(None, "application_id", |row| row.get::<_, i32>(0))
    };
    url.strip_prefix("sqlite://")
        .is_some_and(|path| read_application_id(path) == Ok(APPLICATION_ID))
}

pub enum PlaceholderValue {
    /// Written to the settings file.
    Plain(String),
    /// Written to a separate private file.
    Secret(String),
}

pub fn generate_placeholder(variable: &str, preset: &Preset) -> anyhow::Result<PlaceholderValue> {
    Ok(match variable {
        "SHOP_DATABASE_URL" => PlaceholderValue::Plain(format!("sqlite://{DATABASE_FILE_NAME}")),
        "PAY_API_URL" => PlaceholderValue::Plain("http://127.0.0.1:9100".into()),
        "PAY_API_KEY" => PlaceholderValue::Secret(paygate::DEFAULT_API_KEY.into()),
        "PAY_API_SECRET" => PlaceholderValue::Secret(paygate::DEFAULT_API_SECRET.into()),
        "APP_SECRET" => PlaceholderValue::Secret(format!("whsec_{}", generate_random_hex::<24>())),
        "WEBHOOK_SECRET" => PlaceholderValue::Secret(generate_key(preset)?),
        _ => PlaceholderValue::Secret(generate_random_hex::<24>()),
    })
}

/// For a key pair, only the public key is kept, so no request verifies until the provider's key replaces it.
fn generate_key(preset: &Preset) -> anyhow::Result<String> {
    let scheme = &preset.settings.signature.as_deref().expect("a preset has a signature")[0];
    let encoding = scheme.key.unwrap_or(Encoding::Text);
    let key = match scheme.algorithm {
        Algorithm::Ed25519 | Algorithm::Ed25519Sha256 => {
            encoding.encode_bytes(Ed25519KeyPair::generate()?.public_key().as_ref())
        }
        Algorithm::EcdsaP256 => {
            let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING)?;
            encoding.encode_bytes(pair.public_key().as_der()?.as_ref())
        }
        // 48 hex digits are valid as text, hex and base64.
        _ => generate_random_hex::<24>(),
    };
    let prefix = scheme.key_prefix.as_ref().and_then(|prefixes| prefixes.first());
    Ok(format!("{}{key}", prefix.map_or("", String::as_str)))
}
