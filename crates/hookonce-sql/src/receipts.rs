//! The table that records which effects have been applied. Hookonce never deletes from it.
//!
//! Its name is not a setting, because changing it would orphan every receipt.

use hookonce_core::sql_template::Dialect;

use crate::database::SqlEffect;
use crate::postgres::build_protection_statements;

pub(crate) const TABLE_NAME: &str = "hookonce_receipts";

/// Fails unless the table exists with these columns.
pub(crate) const PROBE_QUERY: &str =
    "SELECT id, total, version, repeats, applied_at FROM hookonce_receipts WHERE 1 = 0";

/// Selects the fields of a [`StoredReceipt`], in order.
pub(crate) const SELECT_RECEIPTS: &str =
    "SELECT id, total, version, repeats FROM hookonce_receipts";

const PAGE_ROW_COUNT: usize = 5000;
/// Zero-padded to this width, stamps compare as text in the order of their values.
const STAMP_DIGIT_COUNT: usize = 20;

/// A row of the receipts table.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredReceipt {
    pub id: String,
    /// The object's sum once the delta was applied, on a `balance` route.
    pub total: Option<i64>,
    /// The object's version that caused the delta, or a [`DatabaseMarker`]'s stamp.
    pub version: Option<String>,
    /// The number of transactions that wrote the row after the one that inserted it. Incrementing it makes
    /// a duplicate a write, whose commit waits for the standbys, so a receipt that exists only on the
    /// primary is never treated as durable.
    pub repeats: i64,
}

/// A row of the receipts table that identifies a store's link to this database.
///
/// Its `total` is NULL, its `repeats` counts effect transactions, and its `version` is the highest
/// stamp as 20 zero-padded digits.
#[derive(Clone, Debug, PartialEq)]
pub struct DatabaseMarker {
    pub id: String,
    /// A negative stamp is stored as 0.
    pub stamp: i64,
    /// The database is behind if the row's `repeats` is lower.
    pub transaction_count_min: i64,
}

/// A row to insert, unless its `id` exists.
#[derive(Clone)]
pub(crate) struct NewReceipt {
    pub id: String,
    pub total: Option<i64>,
    pub version: Option<String>,
}

impl StoredReceipt {
    /// Returns the stamp in the `version` of a [`DatabaseMarker`]'s row.
    pub fn parse_stamp(&self) -> Option<i64> {
        let digits = self.version.as_deref()?;
        let is_stamp =
            digits.len() == STAMP_DIGIT_COUNT && digits.bytes().all(|byte| byte.is_ascii_digit());
        digits.parse().ok().filter(|_| is_stamp)
    }
}

impl NewReceipt {
    pub fn for_effect(effect: &SqlEffect) -> Self {
        Self { id: effect.id.clone(), total: effect.total, version: effect.version.clone() }
    }

    pub fn for_marker(id: &str, stamp: i64) -> Self {
        Self { id: id.to_owned(), total: None, version: Some(format_stamp(stamp)) }
    }
}

pub(crate) fn format_stamp(stamp: i64) -> String {
    format!("{:0STAMP_DIGIT_COUNT$}", stamp.max(0))
}

/// Selects a page of the receipts that have a `total`, after the id that is bound to `placeholder`.
pub(crate) fn build_page_query(placeholder: &str) -> String {
    format!(
        "{SELECT_RECEIPTS} WHERE id > {placeholder} AND total IS NOT NULL ORDER BY id LIMIT {PAGE_ROW_COUNT}"
    )
}

/// The statements that create the table and, on PostgreSQL, restrict access to it.
pub fn build_receipts_ddl(dialect: Dialect) -> String {
    match dialect {
        Dialect::Postgres => build_postgres_receipts_ddl(&[]),
        Dialect::MySql | Dialect::Sqlite => build_create_table(dialect),
    }
}

/// Grants access to `gateway_roles`. If there are none, the policy admits any login role that has grants.
pub fn build_postgres_receipts_ddl(gateway_roles: &[String]) -> String {
    format!(
        "{}\n{}",
        build_create_table(Dialect::Postgres),
        build_protection_statements(gateway_roles)
    )
}

fn build_create_table(dialect: Dialect) -> String {
    let (id_type, time_type, table_options) = match dialect {
        Dialect::Postgres => ("text COLLATE \"C\"", "timestamptz", ""),
        Dialect::MySql => ("varbinary(255)", "datetime", " ENGINE = InnoDB"),
        Dialect::Sqlite => ("text", "text", " WITHOUT ROWID"),
    };
    format!(
        "CREATE TABLE IF NOT EXISTS {TABLE_NAME} (\n  \
               id {id_type} PRIMARY KEY,\n  \
               total bigint,\n  \
               version text,\n  \
               repeats bigint NOT NULL DEFAULT 0,\n  \
               applied_at {time_type} NOT NULL DEFAULT CURRENT_TIMESTAMP\n\
             ){table_options};"
    )
}

pub(crate) fn describe_unusable_table(cause: &str) -> String {
    format!(
        "the receipts table {TABLE_NAME} cannot be used: {cause}. `hookonce receipts` prints the statement \
             that creates it; Hookonce needs SELECT, INSERT and UPDATE on it"
    )
}
