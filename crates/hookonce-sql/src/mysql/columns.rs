//! Reads how many digits each column of a table keeps.

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

use super::{NO_SUCH_TABLE, get_error_code};
use crate::precision::{Precision, TableColumn};
use crate::session::SqlSessionError;

/// Also returned for a nonexistent table, if the user has only table-level privileges.
const TABLE_ACCESS_DENIED: u16 = 1142;

pub(super) async fn list_columns(
    connection: &mut Conn,
    table: &str,
) -> Result<Vec<TableColumn>, SqlSessionError> {
    let rows: Vec<Row> = match connection.query(format!("SHOW COLUMNS FROM {table}")).await {
        // The name may be that of a common table expression. Otherwise the statement fails itself.
        Err(error)
            if matches!(get_error_code(&error), Some(NO_SUCH_TABLE | TABLE_ACCESS_DENIED)) =>
        {
            Vec::new()
        }
        result => result?,
    };
    let read_text = |row: &Row, field: &str| {
        row.get_opt::<String, _>(field).and_then(Result::ok).unwrap_or_default()
    };
    let (invisible, visible): (Vec<_>, Vec<_>) =
        rows.iter().partition(|row| read_text(row, "Extra").contains("INVISIBLE"));
    // An INSERT without a column list skips the invisible columns.
    let columns = visible.into_iter().chain(invisible).map(|row| TableColumn {
        name: read_text(row, "Field"),
        precision: parse_precision(&read_text(row, "Type")),
    });
    Ok(columns.collect())
}

/// `column_type` is like `decimal(10,2) unsigned`.
fn parse_precision(column_type: &str) -> Precision {
    let mut parts = column_type.split(['(', ',', ')', ' ']);
    match parts.next().unwrap_or_default() {
        "tinyint" | "smallint" | "mediumint" | "int" | "bigint" => Precision::Scale(0),
        "decimal" | "float" | "double" if let Some(Ok(scale)) = parts.nth(1).map(str::parse) => {
            Precision::Scale(scale)
        }
        // MariaDB reports its own JSON, which keeps the text, as `longtext`.
        "json" => Precision::JsonFloat,
        _ => Precision::Unchecked,
    }
}
