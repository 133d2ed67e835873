//! The PostgreSQL backend, and connection functions that other crates also use.

mod access;
mod bind;
mod connect;
mod session;

pub(crate) use access::build_protection_statements;
pub use connect::{describe_error, open_connection};
pub(crate) use session::PostgresSession;
