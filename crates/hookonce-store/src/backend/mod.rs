//! The SQL interface that the store uses, and its SQLite and PostgreSQL implementations.

pub mod postgres;
pub mod sql;
pub mod sqlite;
