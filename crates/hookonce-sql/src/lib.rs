//! Runs Hookonce's SQL effects exactly once in PostgreSQL, MySQL or SQLite.
//!
//! An effect's statements and its receipt commit together, and the receipt is written first. Any later
//! attempt therefore blocks until the first one completes, and then finds its receipt.

mod database;
mod database_url;
mod executor;
mod mysql;
pub mod postgres;
mod precision;
mod receipts;
mod session;
mod sqlite;
mod tls;
mod value;

pub use database::{
    BatchResult, ReceiptsTable, SqlCheckReport, SqlEffect, SqlEffectOutcome, UserDatabase,
    UserDatabaseOptions,
};
pub use database_url::{ConnectError, parse_database_name};
pub use receipts::{
    DatabaseMarker, StoredReceipt, build_postgres_receipts_ddl, build_receipts_ddl,
};
