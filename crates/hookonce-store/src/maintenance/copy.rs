//! Copies an embedded store into an empty PostgreSQL one, as one transaction that is read back
//! and compared before it commits.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use hookonce_core::rules::StateCache;
use hookonce_core::settings::Secret;

use crate::backend::postgres::PostgresBackend;
use crate::backend::sql::{Backend, Cell, Row, Sql, Value, values};
use crate::backend::sqlite::{DATABASE_FILE, SqliteBackend};
use crate::{Result, StoreError};

/// Rows are copied in batches that end at either limit.
const BATCH_ROWS_MAX: usize = 2000;
const BATCH_BYTES_MAX: usize = 8 << 20;

/// `head` and `memory_log` do not exist in PostgreSQL.
pub const TABLE_NAMES_SQL: &str = "SELECT name FROM sqlite_schema WHERE type = 'table'
    AND name NOT IN ('head', 'memory_log') AND name NOT LIKE 'sqlite%' ORDER BY name";

/// Returns each table with its row count. `progress` is called after each full batch.
///
/// It blocks, so it must not be called on an async task.
pub fn copy_store(
    directory: &Path,
    url: &Secret,
    progress: &dyn Fn(&str, u64),
) -> Result<Vec<(String, u64)>> {
    if !directory.join(DATABASE_FILE).exists() {
        return Err(StoreError::Rejected(format!("there is no store in {}", directory.display())));
    }
    let mut from = SqliteBackend::open_backend(directory, Arc::new(|| 0))?;
    from.merge_log()?;
    let mut to = PostgresBackend::open_backend(url)?;
    let mut context = from.begin_transaction()?.context;
    let target = to.begin_transaction()?.context;
    let tables: Vec<String> = from.get_sql().query_column(TABLE_NAMES_SQL, &[])?;
    ensure_empty(to.get_sql(), &tables)?;

    let mut copied = Vec::new();
    for table in tables {
        let columns = list_columns(from.get_sql(), &table)?;
        let read =
            |select: &str, on_row: RowCallback| from.get_sql().query_rows(select, &[], on_row);
        let written = copy_table(read, to.get_sql(), &table, &columns, progress)?;
        if compute_table_checksum(to.get_sql(), &table, &columns, written.row_bytes_max)?
            != (written.row_count, written.checksum)
        {
            return Err(StoreError::Rejected(format!(
                "the copy of `{table}` differs from the original, so nothing was kept; is the database's encoding UTF8?"
            )));
        }
        copied.push((table, written.row_count));
    }
    (context.now_ms, context.last_seq) = (target.now_ms, context.last_seq.max(target.last_seq));
    to.commit_transaction(&StateCache::default(), Some(context))?;
    Ok(copied)
}

pub type RowCallback<'a> = &'a mut dyn FnMut(&mut Row) -> Result<()>;

pub fn list_columns(sqlite: &mut dyn Sql, table: &str) -> Result<Vec<String>> {
    sqlite.query_column("SELECT name FROM pragma_table_info(?1)", &values![table])
}

/// Reads from PostgreSQL `count` rows at a time.
pub fn fetch_rows(
    from: &mut dyn Sql,
    select: &str,
    count: usize,
    on_row: RowCallback,
) -> Result<()> {
    from.execute_script(&format!("DECLARE copied CURSOR FOR {select}"))?;
    let fetch = format!("FETCH {count} FROM copied");
    while !from.collect_rows(&fetch, &[], &mut *on_row)?.is_empty() {}
    from.execute_script("CLOSE copied")
}

/// A node that was only started has written only to the table `facts`.
fn ensure_empty(to: &mut dyn Sql, tables: &[String]) -> Result<()> {
    for table in tables.iter().filter(|table| *table != "facts") {
        let any = format!("SELECT count(*) FROM (SELECT FROM {table} LIMIT 1) AS first");
        if to.query_scalar::<i64>(&any, &[])? != Some(0) {
            return Err(StoreError::Rejected(format!(
                "the PostgreSQL store is not empty (see its table `{table}`); use a new database"
            )));
        }
    }
    to.execute_script("DELETE FROM facts")
}

/// A summary of a table's contents that is independent of row order.
#[derive(Default)]
pub struct TableSummary {
    row_count: u64,
    checksum: u64,
    /// The size of the largest row.
    row_bytes_max: usize,
}

#[derive(Hash)]
enum OwnedCell {
    Null,
    Int(i64),
    Text(String),
    Blob(Vec<u8>),
}

impl TableSummary {
    /// Returns the row and its size.
    fn add_row(&mut self, row: &mut Row, column_count: usize) -> Result<(Vec<OwnedCell>, usize)> {
        let mut cells = Vec::with_capacity(column_count);
        let mut size = 0;
        for _ in 0..column_count {
            let (cell, bytes) = match row.take_cell()? {
                Cell::Null => (OwnedCell::Null, 0),
                Cell::Int(int) => (OwnedCell::Int(int), 8),
                Cell::Text(text) => (OwnedCell::Text(text.to_string()), text.len()),
                Cell::Blob(bytes) => (OwnedCell::Blob(bytes.into()), bytes.len()),
            };
            cells.push(cell);
            size += bytes;
        }
        let mut hasher = DefaultHasher::new();
        cells.hash(&mut hasher);
        self.row_count += 1;
        self.checksum = self.checksum.wrapping_add(hasher.finish());
        self.row_bytes_max = self.row_bytes_max.max(size);
        Ok((cells, size))
    }
}

/// `read` runs a query on the other store.
pub fn copy_table(
    read: impl FnOnce(&str, RowCallback) -> Result<()>,
    to: &mut dyn Sql,
    table: &str,
    columns: &[String],
    progress: &dyn Fn(&str, u64),
) -> Result<TableSummary> {
    let names = columns.join(",");
    let mut flush = |batch: Vec<OwnedCell>| {
        let values = batch.iter().map(|cell| match cell {
            OwnedCell::Null => Value::Int(None),
            OwnedCell::Int(int) => (*int).into(),
            OwnedCell::Text(text) => text.into(),
            OwnedCell::Blob(bytes) => bytes[..].into(),
        });
        to.insert_rows(table, &names, &values.collect::<Vec<_>>())
    };
    let mut contents = TableSummary::default();
    let mut batch = Vec::new();
    let mut bytes = 0;
    read(&format!("SELECT {names} FROM {table}"), &mut |row| {
        let (cells, size) = contents.add_row(row, columns.len())?;
        batch.extend(cells);
        bytes += size;
        if batch.len() >= BATCH_ROWS_MAX * columns.len() || bytes >= BATCH_BYTES_MAX {
            bytes = 0;
            flush(std::mem::take(&mut batch))?;
            progress(table, contents.row_count);
        }
        Ok(())
    })?;
    flush(batch).map(|()| contents)
}

fn compute_table_checksum(
    to: &mut dyn Sql,
    table: &str,
    columns: &[String],
    row_bytes_max: usize,
) -> Result<(u64, u64)> {
    let count = (8 * BATCH_BYTES_MAX / row_bytes_max.max(1)).clamp(1, BATCH_ROWS_MAX);
    let select = format!("SELECT {} FROM {table}", columns.join(","));
    let mut contents = TableSummary::default();
    fetch_rows(to, &select, count, &mut |row| contents.add_row(row, columns.len()).map(drop))?;
    Ok((contents.row_count, contents.checksum))
}
