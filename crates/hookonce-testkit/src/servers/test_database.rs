use std::time::Duration;

use hookonce_core::sql_template::Dialect;
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::types::Value;
use rusqlite::{Batch, Connection};

use super::{MariaDb, Postgres};

/// An empty destination database, so that one test can run on each dialect.
pub struct TestDatabase {
    pub dialect: Dialect,
    name: String,
    server: DatabaseServer,
}

enum DatabaseServer {
    Postgres(Option<Postgres>),
    MariaDb(Option<MariaDb>),
    Sqlite(tempfile::TempDir),
}

impl TestDatabase {
    pub fn with_shared_server(dialect: Dialect) -> Self {
        Self::new(dialect, false)
    }

    /// For a test that calls `crash_and_restart`.
    pub fn with_dedicated_server(dialect: Dialect) -> Self {
        Self::new(dialect, true)
    }

    fn new(dialect: Dialect, dedicated: bool) -> Self {
        let server = match dialect {
            Dialect::Postgres => DatabaseServer::Postgres(dedicated.then(Postgres::start_server)),
            Dialect::MySql => DatabaseServer::MariaDb(dedicated.then(MariaDb::start_server)),
            Dialect::Sqlite => {
                DatabaseServer::Sqlite(tempfile::tempdir().expect("creating a folder"))
            }
        };
        let name = match &server {
            DatabaseServer::Postgres(dedicated) => get_postgres(dedicated).create_database(),
            DatabaseServer::MariaDb(dedicated) => get_mariadb(dedicated).create_database(),
            DatabaseServer::Sqlite(directory) => {
                directory.path().join("shop.db").display().to_string()
            }
        };
        let database = Self { dialect, name, server };
        if dialect == Dialect::Sqlite {
            database.execute_sql("PRAGMA journal_mode = WAL");
        }
        database
    }

    pub fn get_url(&self) -> String {
        match &self.server {
            DatabaseServer::Postgres(dedicated) => get_postgres(dedicated).get_url(&self.name),
            DatabaseServer::MariaDb(dedicated) => get_mariadb(dedicated).get_url(&self.name),
            DatabaseServer::Sqlite(_) => format!("sqlite://{}", self.name),
        }
    }

    /// Runs statements that must succeed. Returns a line for each row, with tabs between its values.
    pub fn execute_sql(&self, statements: &str) -> String {
        match &self.server {
            DatabaseServer::Postgres(dedicated) => {
                get_postgres(dedicated).execute_sql(&self.name, statements)
            }
            DatabaseServer::MariaDb(dedicated) => {
                get_mariadb(dedicated).execute_sql(&self.name, statements)
            }
            DatabaseServer::Sqlite(_) => execute_sqlite(&self.name, statements).expect(statements),
        }
    }

    /// Kills and restarts the server. Does nothing for SQLite, which runs in the process that opens it.
    pub fn crash_and_restart(&mut self) {
        match &mut self.server {
            DatabaseServer::Postgres(dedicated) => {
                dedicated.as_mut().expect("a server of its own").restart_server()
            }
            DatabaseServer::MariaDb(dedicated) => {
                dedicated.as_mut().expect("a server of its own").restart_server()
            }
            DatabaseServer::Sqlite(_) => {}
        }
    }
}

fn get_postgres(dedicated: &Option<Postgres>) -> &Postgres {
    dedicated.as_ref().unwrap_or_else(|| Postgres::get_shared())
}

fn get_mariadb(dedicated: &Option<MariaDb>) -> &MariaDb {
    dedicated.as_ref().unwrap_or_else(|| MariaDb::get_shared())
}

fn execute_sqlite(path: &str, statements: &str) -> rusqlite::Result<String> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(Duration::from_secs(120))?;
    let mut batch = Batch::new(&connection, statements);
    let mut lines = Vec::new();
    while let Some(mut statement) = batch.next()? {
        let column_count = statement.column_count();
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let values = (0..column_count).map(|column| match row.get_unwrap(column) {
                Value::Null => String::new(),
                Value::Integer(number) => number.to_string(),
                Value::Text(text) => text,
                other => format!("{other:?}"),
            });
            lines.push(values.collect::<Vec<_>>().join("\t"));
        }
    }
    Ok(lines.join("\n"))
}
