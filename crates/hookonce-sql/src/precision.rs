//! Rejects a bound number that its column would round. No database reports that as an error.

use std::collections::HashMap;

use hookonce_core::sql_template::{Assignment, ColumnReference};
use hookonce_expr::json::{Json, JsonKind, JsonRef};

use crate::session::{BoundStatement, SqlSession, SqlSessionError};
use crate::value::{BindValue, expand_exponent};

pub(crate) struct TableColumn {
    pub name: String,
    pub precision: Precision,
}

#[derive(Clone, Copy)]
pub(crate) enum Precision {
    /// The column rounds to this many decimal places.
    Scale(i64),
    /// The column stores a number that is not a 64-bit integer as a float.
    Float,
    /// The same, for the numbers in a JSON document.
    JsonFloat,
    /// The column keeps every digit, or was declared to hold floats.
    Unchecked,
}

/// An error has the index of the first call that would lose digits.
///
/// Columns are read only for values that some column could round, so integers cost no round trip.
/// They are read in each transaction, so a change of type takes effect at once.
pub(crate) async fn check_calls(
    session: &mut impl SqlSession,
    calls: &[BoundStatement],
) -> Result<(), (usize, SqlSessionError)> {
    let mut columns_by_table = HashMap::new();
    for (call_index, call) in calls.iter().enumerate() {
        let query = call.get_query();
        for (index, value) in call.values.iter().enumerate() {
            let Some(assignment) = &query.assignments[index] else { continue };
            let precisions = [Precision::Scale(0), Precision::Float, Precision::JsonFloat];
            if !precisions
                .iter()
                .any(|precision| precision.is_lossy_for(value, assignment.exponent))
            {
                continue;
            }
            for table in &assignment.tables {
                if !columns_by_table.contains_key(table) {
                    let columns =
                        session.list_columns(table).await.map_err(|error| (call_index, error))?;
                    columns_by_table.insert(table, columns);
                }
            }
            let mut tables = assignment.tables.iter();
            if let Some(column) =
                tables.find_map(|table| find_column(&columns_by_table[table], assignment))
                && column.precision.is_lossy_for(value, assignment.exponent)
            {
                return Err((
                    call_index,
                    SqlSessionError::Rejected(describe_rounding(&query.parameters[index], column)),
                ));
            }
        }
    }
    Ok(())
}

fn find_column<'a>(columns: &'a [TableColumn], assignment: &Assignment) -> Option<&'a TableColumn> {
    match &assignment.column {
        ColumnReference::Index(index) => columns.get(*index),
        ColumnReference::Name(name) => {
            columns.iter().find(|column| column.name.to_lowercase() == *name)
        }
    }
}

fn describe_rounding(parameter: &str, column: &TableColumn) -> String {
    let remedy = match column.precision {
        Precision::Scale(scale) => format!(
            "it keeps {scale} decimal places; correct the value or the column's type, or write ROUND(…, {scale}) in the statement"
        ),
        _ => "it stores such a number as a float; use a text column to keep every digit".to_owned(),
    };
    format!("column `{}` would round `:{parameter}`, because {remedy}", column.name)
}

impl Precision {
    /// `value` is stored multiplied by ten to the power of `exponent`.
    fn is_lossy_for(self, value: &BindValue, exponent: i64) -> bool {
        match (self, value) {
            (Self::Scale(scale), BindValue::Integer(number)) => {
                exponent < 0 && exceeds_scale(&number.to_string(), scale + exponent)
            }
            (Self::Scale(scale), BindValue::Decimal(text) | BindValue::Text(text)) => {
                parse_number(text).is_some_and(|digits| exceeds_scale(&digits, scale + exponent))
            }
            (Self::Float, BindValue::Decimal(text) | BindValue::Text(text)) => {
                is_rounded_as_float(text)
            }
            (
                Self::JsonFloat,
                BindValue::Decimal(text) | BindValue::Text(text) | BindValue::Json(text),
            ) => {
                text.bytes().any(|byte| byte.is_ascii_digit())
                    && Json::from_bytes(text.as_bytes())
                        .is_ok_and(|json| contains_rounded_float(json.get_root()))
            }
            _ => false,
        }
    }
}

/// Returns the plain unsigned digits of text that a database reads as a number.
fn parse_number(text: &str) -> Option<String> {
    let unsigned = text.trim().trim_start_matches(['+', '-']);
    let is_numeric = |byte: u8| byte.is_ascii_digit() || b".eE+-".contains(&byte);
    if !unsigned.bytes().all(is_numeric) || unsigned.parse::<f64>().is_err() {
        return None;
    }
    expand_exponent(unsigned)
}

/// Whether `digits` has a nonzero digit beyond `scale` decimal places. `scale` may be negative.
fn exceeds_scale(digits: &str, scale: i64) -> bool {
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let kept_count = usize::try_from(whole.len() as i64 + scale).unwrap_or(0);
    whole.bytes().chain(fraction.bytes()).skip(kept_count).any(|digit| matches!(digit, b'1'..=b'9'))
}

/// Whether the float nearest to `text` prints as another number.
fn is_rounded_as_float(text: &str) -> bool {
    let Some(digits) = parse_number(text).filter(|_| text.trim().parse::<i64>().is_err()) else {
        return false;
    };
    let trim_zeros = |digits: &str| {
        let point = if digits.contains('.') { "" } else { "." };
        format!("{digits}{point}").trim_matches('0').to_owned()
    };
    digits.parse::<f64>().is_ok_and(|float| trim_zeros(&float.to_string()) != trim_zeros(&digits))
}

fn contains_rounded_float(json: JsonRef) -> bool {
    match json.get_kind() {
        JsonKind::Number => {
            json.as_raw_text().parse::<u64>().is_err() && is_rounded_as_float(json.as_raw_text())
        }
        JsonKind::Array => json.iter_children().any(contains_rounded_float),
        JsonKind::Object => json.iter_members().any(|(_, member)| contains_rounded_float(member)),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scale_rounds_only_nonzero_digits_beyond_it() {
        for (text, scale, exponent, expected) in [
            ("1.50", 1, 0, false),
            ("-1.05", 1, 0, true),
            (" +15e-1 ", 0, 0, true),
            (".5", 0, 0, true),
            ("5.25", 0, 2, false),
            ("5.255", 0, 2, true),
            ("59000", 0, -2, false),
            ("50", 0, -3, true),
            ("v1.5", 0, 0, false),
        ] {
            let value = BindValue::Text(text.to_owned());
            assert_eq!(Precision::Scale(scale).is_lossy_for(&value, exponent), expected, "{text}");
        }
    }

    #[test]
    fn json_float_rounds_only_numbers_that_do_not_round_trip() {
        for (text, expected) in [
            (
                r#"{"a": [2.50, 0.1, -0.0, 1e3, 18446744073709551615, "0.12345678901234567890"]}"#,
                false,
            ),
            (r#"{"a": [{"b": 12345678901234567890.10}]}"#, true),
            ("[1234567890123456789012345]", true),
        ] {
            assert_eq!(
                Precision::JsonFloat.is_lossy_for(&BindValue::Json(text.to_owned()), 0),
                expected,
                "{text}"
            );
        }
    }
}
