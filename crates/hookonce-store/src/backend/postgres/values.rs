//! Converts the store's statements and values to and from PostgreSQL's forms.

use std::borrow::Cow;
use std::error::Error;

use bytes::BytesMut;
use hookonce_sql::postgres::describe_error;
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use crate::backend::sql::{Cell, CellAccess, Value};
use crate::{Result, StoreError, build_corruption_error};

pub type BorrowedParameter<'a> = (&'a (dyn ToSql + Sync), Type);
pub type BoxedParameter<'a> = (Box<dyn ToSql + Sync + 'a>, Type);

impl CellAccess for tokio_postgres::Row {
    fn get_cell(&self, column: usize) -> Result<Cell<'_>> {
        let cell = match *self
            .columns()
            .get(column)
            .ok_or_else(|| build_corruption_error("a row"))?
            .type_()
        {
            Type::INT8 => self.try_get::<_, Option<i64>>(column).map(|int| int.map(Cell::Int)),
            Type::BYTEA => {
                self.try_get::<_, Option<&[u8]>>(column).map(|bytes| bytes.map(Cell::Blob))
            }
            _ => self
                .try_get::<_, Option<&str>>(column)
                .map(|text| text.map(unescape_text).map(Cell::Text)),
        };
        cell.map(|cell| cell.unwrap_or(Cell::Null))
            .map_err(|error| StoreError::Unavailable(describe_error(&error)))
    }
}

/// A value in the server's own format, which borrows nothing.
#[derive(Debug)]
pub struct EncodedParameter(BytesMut);

impl EncodedParameter {
    pub fn from_parameter((value, kind): BoxedParameter) -> Result<(EncodedParameter, Type)> {
        let mut bytes = BytesMut::new();
        let written = value.to_sql_checked(&kind, &mut bytes);
        written.map_err(|error| StoreError::Unavailable(error.to_string()))?;
        Ok((EncodedParameter(bytes), kind))
    }
}

impl ToSql for EncodedParameter {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

pub fn translate_sql(sql: &str, values: &[Value]) -> String {
    let sql = sql.replace('?', "$");
    let Some(parameter_number) =
        values.iter().position(|value| matches!(value, Value::Ints(_))).map(|index| index + 1)
    else {
        return sql;
    };
    sql.replace(&format!("= ${parameter_number}"), &format!("= ANY(${parameter_number})")).replace(
        &format!("each(${parameter_number})"),
        &format!("unnest(${parameter_number}) AS each(value)"),
    )
}

pub fn bind_value<'a>(value: &Value<'a>) -> BoxedParameter<'a> {
    match *value {
        Value::Int(int) => (Box::new(int), Type::INT8),
        Value::Text(text) => (Box::new(text.map(escape_text)), Type::TEXT),
        Value::Blob(bytes) => (Box::new(bytes), Type::BYTEA),
        Value::Ints(ints) => (Box::new(ints), Type::INT8_ARRAY),
    }
}

/// One statement that inserts all rows of `values`. Each array element costs server time, and in most
/// batches most columns are null or constant, so only the other columns are sent as arrays.
pub fn build_insert<'a>(
    table: &str,
    columns: &str,
    values: &'a [Value<'a>],
) -> (String, Vec<BoxedParameter<'a>>) {
    let column_count = columns.split(',').count();
    let mut named = Vec::new();
    let mut selected = Vec::new();
    let mut bound = Vec::new();
    for (index, name) in columns.split(',').enumerate() {
        let column = values[index..].iter().step_by(column_count);
        let Some(sample) = column.clone().find(|value| !is_null(value)) else { continue };
        // The first array gives the number of rows.
        if !bound.is_empty() && column.clone().all(|value| value == sample) {
            bound.push(bind_value(sample));
            selected.push(format!("${}", bound.len()));
        } else {
            bound.push(bind_column(sample, column));
            selected.push(format!("unnest(${})", bound.len()));
        }
        named.push(name);
    }
    (format!("INSERT INTO {table} ({}) SELECT {}", named.join(","), selected.join(",")), bound)
}

fn is_null(value: &Value) -> bool {
    matches!(value, Value::Int(None) | Value::Text(None) | Value::Blob(None))
}

/// One column's values, as an array of the type of `sample`.
fn bind_column<'a>(
    sample: &Value,
    column: impl Iterator<Item = &'a Value<'a>>,
) -> BoxedParameter<'a> {
    macro_rules! array {
        ($variant:ident, $type:ident, $convert:expr) => {{
            let items = column.map(|value| {
                if let Value::$variant(item) = *value { item.map($convert) } else { None }
            });
            (Box::new(items.collect::<Vec<_>>()), Type::$type)
        }};
    }
    match sample {
        Value::Text(_) => array!(Text, TEXT_ARRAY, escape_text),
        Value::Blob(_) => array!(Blob, BYTEA_ARRAY, |bytes| bytes),
        _ => array!(Int, INT8_ARRAY, |int| int),
    }
}

pub fn borrow_parameters<'a>(owned: &'a [BoxedParameter]) -> Vec<BorrowedParameter<'a>> {
    owned.iter().map(|(value, kind)| (&**value as &(dyn ToSql + Sync), kind.clone())).collect()
}

/// PostgreSQL's text cannot hold NUL, which a sender's id can. U+0001 escapes it, and itself.
fn escape_text(text: &str) -> Cow<'_, str> {
    if text.bytes().all(|byte| byte > 1) {
        return text.into();
    }
    text.replace('\u{1}', "\u{1}1").replace('\0', "\u{1}0").into()
}

fn unescape_text(text: &str) -> Cow<'_, str> {
    if text.contains('\u{1}') {
        text.replace("\u{1}0", "\0").replace("\u{1}1", "\u{1}").into()
    } else {
        text.into()
    }
}
