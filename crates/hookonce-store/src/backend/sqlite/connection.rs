//! [`Sql`] on one SQLite connection.

use std::path::Path;
use std::time::Duration;

use rusqlite::types::ValueRef;
use rusqlite::{CachedStatement, Statement};

use crate::backend::sql::{Cell, CellAccess, Reader, Row, Sql, Value};
use crate::{Result, StoreError, build_corruption_error};

pub const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

/// One statement inserts this many rows, and keeps its cursor in each index between them.
const ROWS_PER_INSERT: usize = 16;

pub struct Connection {
    pub raw: rusqlite::Connection,
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> StoreError {
        StoreError::Unavailable(error.to_string())
    }
}

impl Connection {
    pub fn open_connection(path: &Path) -> Result<Connection> {
        let raw = rusqlite::Connection::open(path)?;
        raw.busy_timeout(BUSY_TIMEOUT)?;
        raw.set_prepared_statement_cache_capacity(128);
        // Without this, SQLite replans a statement for each value that a partial index might serve.
        raw.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
        // A plain fsync on macOS leaves the data in the drive's cache.
        raw.execute_batch(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY",
        )?;
        Ok(Connection { raw })
    }

    /// Binds `values` and calls `run` once, or once for each element if one of them is a list.
    fn run_for_each_element(
        &self,
        sql: &str,
        values: &[Value],
        mut run: impl FnMut(&mut CachedStatement) -> Result<()>,
    ) -> Result<()> {
        let list = values.iter().enumerate().find_map(|(index, value)| match value {
            Value::Ints(ints) => Some((index + 1, *ints)),
            _ => None,
        });
        let mut statement = match list {
            Some((parameter_number, _)) => self.raw.prepare_cached(&sql.replace(
                &format!("each(?{parameter_number})"),
                &format!("(SELECT ?{parameter_number} AS value) AS each"),
            )),
            None => self.raw.prepare_cached(sql),
        }?;
        bind_values(&mut statement, values)?;
        let Some((parameter_number, ints)) = list else { return run(&mut statement) };
        ints.iter().try_for_each(|int| {
            statement.raw_bind_parameter(parameter_number, int)?;
            run(&mut statement)
        })
    }
}

impl Sql for Connection {
    fn query_rows(
        &mut self,
        sql: &str,
        values: &[Value],
        on_row: &mut dyn FnMut(&mut Row) -> Result<()>,
    ) -> Result<()> {
        self.run_for_each_element(sql, values, |statement| {
            let mut rows = statement.raw_query();
            while let Some(row) = rows.next()? {
                on_row(&mut Row::new(row))?;
            }
            Ok(())
        })
    }

    fn execute_statement(&mut self, sql: &str, values: &[Value]) -> Result<u64> {
        let mut matched = 0;
        self.run_for_each_element(sql, values, |statement| {
            matched += statement.raw_execute()? as u64;
            Ok(())
        })?;
        Ok(matched)
    }

    fn insert_rows(&mut self, table: &str, columns: &str, values: &[Value]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        let column_count = columns.split(',').count();
        let row = format!("(?{})", ",?".repeat(column_count - 1));
        let (groups, rest) =
            values.split_at(values.len() - values.len() % (ROWS_PER_INSERT * column_count));
        for (values, count) in [(groups, ROWS_PER_INSERT), (rest, 1)] {
            if values.is_empty() {
                continue;
            }
            // Any error aborts the transaction, so `OR FAIL` avoids a statement journal.
            let rows = vec![&*row; count].join(",");
            let sql = format!("INSERT OR FAIL INTO {table} ({columns}) VALUES {rows}");
            let mut statement = self.raw.prepare_cached(&sql)?;
            for rows in values.chunks(count * column_count) {
                bind_values(&mut statement, rows)?;
                statement.raw_execute()?;
            }
        }
        Ok(())
    }

    fn execute_script(&mut self, sql: &str) -> Result<()> {
        Ok(self.raw.execute_batch(sql)?)
    }
}

impl Reader for Connection {
    fn begin_snapshot(&mut self) -> Result<()> {
        self.execute_script("BEGIN")
    }

    fn end_snapshot(&mut self) -> Result<()> {
        self.execute_script("ROLLBACK")
    }
}

impl CellAccess for rusqlite::Row<'_> {
    fn get_cell(&self, column: usize) -> Result<Cell<'_>> {
        Ok(match self.get_ref(column)? {
            ValueRef::Null => Cell::Null,
            ValueRef::Integer(int) => Cell::Int(int),
            ValueRef::Text(text) => Cell::Text(
                std::str::from_utf8(text).map_err(|_| build_corruption_error("a row"))?.into(),
            ),
            ValueRef::Blob(bytes) => Cell::Blob(bytes),
            ValueRef::Real(_) => return Err(build_corruption_error("a row")),
        })
    }
}

fn bind_values(statement: &mut Statement, values: &[Value]) -> Result<()> {
    for (index, value) in values.iter().enumerate() {
        let value = match *value {
            Value::Int(Some(int)) => ValueRef::Integer(int),
            Value::Text(Some(text)) => ValueRef::Text(text.as_bytes()),
            Value::Blob(Some(bytes)) => ValueRef::Blob(bytes),
            _ => ValueRef::Null,
        };
        statement.raw_bind_parameter(index + 1, value)?;
    }
    Ok(())
}
