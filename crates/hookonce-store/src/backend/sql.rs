//! The database interface that the store requires.
//!
//! Statements are plain SQL with `?1`, `?2`, … for values. A [`Value::Ints`] may appear in two forms, as
//! `column = ?1` or as the table `each(?1)` with the one column `value`: SQLite runs the statement for each
//! element, and PostgreSQL runs it once for the array.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use hookonce_core::key::Key;
use hookonce_core::rules::{StateCache, TransactionContext};

use crate::{Result, build_corruption_error};

pub trait Sql {
    fn query_rows(
        &mut self,
        sql: &str,
        values: &[Value],
        on_row: &mut dyn FnMut(&mut Row) -> Result<()>,
    ) -> Result<()>;

    /// Returns the number of matched rows.
    fn execute_statement(&mut self, sql: &str, values: &[Value]) -> Result<u64>;

    /// Inserts `values`, which are complete rows in row-major order.
    fn insert_rows(&mut self, table: &str, columns: &str, values: &[Value]) -> Result<()>;

    /// Runs statements that take no values.
    fn execute_script(&mut self, sql: &str) -> Result<()>;
}

pub type EntryCallback<'a> = dyn FnMut(Key, &[u8]) -> Result<()> + 'a;

/// The connection that writes.
pub trait Backend {
    /// Starts a transaction, once no other is writing.
    fn begin_transaction(&mut self) -> Result<TransactionStart>;

    /// [`begin_transaction`](Self::begin_transaction) and [`load_entries`](Self::load_entries), which a
    /// remote database can combine into one round trip.
    fn begin_and_load_entries(
        &mut self,
        keys: &[Key],
        on_entry: &mut EntryCallback,
    ) -> Result<TransactionStart> {
        let head = self.begin_transaction()?;
        self.load_entries(keys, on_entry).map(|()| head)
    }

    fn get_sql(&mut self) -> &mut dyn Sql;

    /// Calls `on_entry` with the encoded entry of each of `keys` that has one.
    fn load_entries(&mut self, keys: &[Key], on_entry: &mut EntryCallback) -> Result<()>;

    /// Returns once the transaction and the changes in `state_cache` are durable. `context` is `Some` if
    /// the transaction allocated sequence numbers, which forces a durable write even without other changes.
    fn commit_transaction(
        &mut self,
        state_cache: &StateCache,
        context: Option<TransactionContext>,
    ) -> Result<()>;

    /// With `is_store_failure`, also discards the backend's in-memory state.
    fn roll_back_transaction(&mut self, is_store_failure: bool);

    /// Asks that the next commit also overwrite the copies of deleted rows in the store's own files.
    fn request_purge(&mut self) {}

    fn is_purge_pending(&self) -> bool {
        false
    }

    /// How long the writer must be idle before it calls [`merge_state_log`](Self::merge_state_log), if at
    /// all.
    fn get_idle_merge_delay(&self) -> Option<Duration> {
        None
    }

    fn merge_state_log(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A connection that reads.
pub trait Reader: Sql + Send {
    fn begin_snapshot(&mut self) -> Result<()>;
    fn end_snapshot(&mut self) -> Result<()>;
}

/// The values that a transaction reads when it begins.
pub struct TransactionStart {
    pub context: TransactionContext,
    /// The time of the last transaction that allocated sequence numbers.
    pub previous_ms: i64,
    /// The fingerprint of the active settings, if other nodes can change them.
    pub settings_fingerprint: Option<String>,
}

/// A null keeps its type, since PostgreSQL requires one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Int(Option<i64>),
    Text(Option<&'a str>),
    Blob(Option<&'a [u8]>),
    Ints(&'a [i64]),
}

pub enum Cell<'a> {
    Null,
    Int(i64),
    Text(Cow<'a, str>),
    Blob(&'a [u8]),
}

pub trait CellAccess {
    fn get_cell(&self, column: usize) -> Result<Cell<'_>>;
}

/// A result row, read from left to right.
pub struct Row<'a> {
    cell_access: &'a dyn CellAccess,
    column_index: usize,
}

impl<'a> Row<'a> {
    pub fn new(cells: &'a dyn CellAccess) -> Row<'a> {
        Row { cell_access: cells, column_index: 0 }
    }

    pub fn take_value<T: FromCell>(&mut self) -> Result<T> {
        self.column_index += 1;
        T::from_cell(self.cell_access.get_cell(self.column_index - 1)?)
            .ok_or_else(|| build_corruption_error("a row"))
    }

    /// The next value, whatever its type.
    pub fn take_cell(&mut self) -> Result<Cell<'a>> {
        self.column_index += 1;
        self.cell_access.get_cell(self.column_index - 1)
    }

    /// Reads a variant of a `named_enum!`.
    pub fn take_named<T: std::str::FromStr>(&mut self) -> Result<T> {
        self.column_index += 1;
        let Cell::Text(text) = self.cell_access.get_cell(self.column_index - 1)? else {
            return Err(build_corruption_error("a row"));
        };
        text.parse().map_err(|_| build_corruption_error("a row"))
    }

    pub fn take_optional_named<T: std::str::FromStr>(&mut self) -> Result<Option<T>> {
        let text: Option<String> = self.take_value()?;
        text.map(|text| text.parse().map_err(|_| build_corruption_error("a row"))).transpose()
    }

    /// Reads a list that [`encode_json_list`] wrote.
    pub fn take_list<T: serde::de::DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        let text: Option<String> = self.take_value()?;
        text.map_or(Ok(Vec::new()), |text| {
            serde_json::from_str(&text).map_err(|_| build_corruption_error("a row"))
        })
    }
}

/// A list as JSON, or null if it is empty.
pub fn encode_json_list<T: serde::Serialize>(list: &[T]) -> Option<String> {
    (!list.is_empty()).then(|| serde_json::to_string(list).expect("plain data always serialises"))
}

impl dyn Sql + '_ {
    pub fn collect_rows<T>(
        &mut self,
        sql: &str,
        values: &[Value],
        mut read: impl FnMut(&mut Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        if !values.iter().any(|value| matches!(value, Value::Ints([]))) {
            self.query_rows(sql, values, &mut |row| read(row).map(|read| rows.push(read)))?;
        }
        Ok(rows)
    }

    /// The first column of every row.
    pub fn query_column<T: FromCell>(&mut self, sql: &str, values: &[Value]) -> Result<Vec<T>> {
        self.collect_rows(sql, values, |row| row.take_value())
    }

    /// The first column of the only row, unless there is none or it is null.
    pub fn query_scalar<T: FromCell>(&mut self, sql: &str, values: &[Value]) -> Result<Option<T>> {
        Ok(self.query_column::<Option<T>>(sql, values)?.pop().flatten())
    }
}

pub trait FromCell: Sized {
    fn from_cell(cell: Cell) -> Option<Self>;
}

impl<T: FromCell> FromCell for Option<T> {
    fn from_cell(cell: Cell) -> Option<Self> {
        if matches!(cell, Cell::Null) { Some(None) } else { T::from_cell(cell).map(Some) }
    }
}

macro_rules! from_cell {
    ($($type:ty: $pattern:pat => $value:expr;)*) => {$(
        impl FromCell for $type {
            fn from_cell(cell: Cell) -> Option<Self> {
                if let $pattern = cell { $value } else { None }
            }
        }
    )*};
}

from_cell! {
    i64: Cell::Int(int) => Some(int);
    usize: Cell::Int(int) => int.try_into().ok();
    bool: Cell::Int(int) => Some(int != 0);
    String: Cell::Text(text) => Some(text.into_owned());
    Bytes: Cell::Blob(bytes) => Some(Bytes::copy_from_slice(bytes));
    Key: Cell::Blob(bytes) => Key::from_slice(bytes);
}

macro_rules! into_value {
    ($($type:ty: |$name:ident| $value:expr;)*) => {$(
        impl<'a> From<$type> for Value<'a> {
            fn from($name: $type) -> Value<'a> {
                $value
            }
        }
    )*};
}

into_value! {
    i64: |int| Value::Int(Some(int));
    usize: |int| Value::Int(Some(int as i64));
    bool: |flag| Value::Int(Some(flag.into()));
    Option<i64>: |int| Value::Int(int);
    &'a str: |text| Value::Text(Some(text));
    &'a String: |text| Value::Text(Some(text));
    &'a Option<String>: |text| Value::Text(text.as_deref());
    Option<&'a str>: |text| Value::Text(text);
    &'a [u8]: |bytes| Value::Blob(Some(bytes));
    &'a Bytes: |bytes| Value::Blob(Some(bytes));
    &'a Option<Bytes>: |bytes| Value::Blob(bytes.as_deref());
    &'a Key: |key| Value::Blob(Some(&key.0));
    &'a Option<Key>: |key| Value::Blob(key.as_ref().map(|key| &key.0[..]));
    &'a [i64]: |ints| Value::Ints(ints);
    &'a Vec<i64>: |ints| Value::Ints(ints);
}

/// An array of [`Value`]s.
macro_rules! values {
    ($($value:expr),* $(,)?) => { [$($crate::backend::sql::Value::from($value)),*] };
}
pub(crate) use values;
