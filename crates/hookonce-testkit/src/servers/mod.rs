//! Real database servers from Debian's packages, each in its own directory and on its own loopback port.
//!
//! A server stops when it is dropped, and also when the test process dies. Every call blocks.

mod certificate;
mod mariadb;
mod pgbouncer;
mod postgres;
mod process;
mod test_database;

pub use mariadb::MariaDb;
pub use pgbouncer::PgBouncer;
pub use postgres::Postgres;
pub use process::Port;
pub use test_database::TestDatabase;

/// The password of every server's administrator.
pub const PASSWORD: &str = "throwaway-pw";

/// How a server differs from the default one.
#[derive(Clone, Copy, Default)]
pub struct ServerOptions<'a> {
    /// Accepts only TLS, with a certificate for `localhost` from its own CA.
    pub tls: bool,
    /// Server settings, each `name=value`.
    pub settings: &'a [&'a str],
}

fn generate_database_name() -> String {
    format!("test_{:016x}", fastrand::u64(..))
}
