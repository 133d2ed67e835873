//! The store's format and its migrations.

use hookonce_core::key::Key;

use crate::backend::sql::Sql;
use crate::{Result, StoreError, metadata};

/// Format N is the result of the first N scripts. A released script never changes.
const MIGRATIONS: &[&str] = &[include_str!("0001.sql"), include_str!("0002.sql")];

pub const FORMAT_VERSION: usize = MIGRATIONS.len();

/// Two builds can share a format number while its script is unreleased, so the number is not enough.
const DIGEST_METADATA_NAME: &str = "schema_digest";
const FIRST_FORMAT_WITH_DIGEST: usize = 2;

/// Fails unless this build can read a store of format `stored_format`.
pub fn validate_format(sql: &mut dyn Sql, stored_format: usize) -> Result<()> {
    if stored_format > FORMAT_VERSION {
        return Err(StoreError::Rejected(format!(
            "the store has format {stored_format}, and this Hookonce knows formats up to {FORMAT_VERSION}; it was left untouched, so run a newer Hookonce"
        )));
    }
    if stored_format < FIRST_FORMAT_WITH_DIGEST {
        return Ok(());
    }
    let stored = metadata::load_metadata(sql, DIGEST_METADATA_NAME)?
        .map(|metadata| metadata.value)
        .unwrap_or_default();
    let expected = compute_digest(stored_format);
    if stored != expected {
        return Err(StoreError::Rejected(format!(
            "the store has format {stored_format} with schema digest `{stored}`, but this Hookonce expects `{expected}`; it was left untouched, so run the build that wrote it"
        )));
    }
    Ok(())
}

/// The statements that migrate a store from `stored_format` to the current format, for `database`. A line
/// that starts with `/* sqlite */` or `/* postgres */` is for that database alone.
pub fn build_migration(stored_format: usize, database: &str) -> String {
    let own_prefix = format!("/* {database} */");
    let is_own = |line: &&str| !line.starts_with("/* ") || line.starts_with(&own_prefix);
    let lines = MIGRATIONS[stored_format..].iter().flat_map(|script| script.lines());
    let statements = lines.filter(is_own).collect::<Vec<_>>().join("\n");
    let digest = compute_digest(FORMAT_VERSION);
    format!(
        "{statements}\nDELETE FROM facts WHERE name = '{DIGEST_METADATA_NAME}'; INSERT INTO facts VALUES ('{DIGEST_METADATA_NAME}', '{digest}', 0);"
    )
}

/// Comments and blank lines do not count.
fn compute_digest(format: usize) -> String {
    let lines = MIGRATIONS[..format].iter().flat_map(|script| script.lines()).map(str::trim);
    let lines: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with("--")).collect();
    format!("{:016x}", u64::from_be_bytes(Key::derive_id_suffix(&lines)))
}
