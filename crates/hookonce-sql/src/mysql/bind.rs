use hookonce_core::sql_template::Comparand;
use jiff::Timestamp;
use mysql_async::Value as Bound;

use crate::session::BoundStatement;
use crate::value::BindValue;

/// A float holds every integer below this exactly.
const FLOAT_INTEGER_LIMIT: u64 = 1 << 53;

/// Returns the statement's text, which depends on the types of its values, and those values.
///
/// The server does not parse text such as `2027-01-02T03:04:05Z` as a timestamp with an offset. At each
/// parameter index where `expects_time` is true, it is converted to the session's time zone, which `NOW()`
/// uses.
pub(super) fn bind_statement(
    call: &BoundStatement,
    expects_time: impl Fn(usize) -> bool,
) -> (String, Vec<Bound>) {
    let query = call.get_query();
    let bind_parameter =
        |(index, value)| bind_value(value, query.comparands[index], expects_time(index));
    let (placeholders, values): (Vec<_>, _) =
        call.values.iter().enumerate().map(bind_parameter).unzip();
    (query.render_sql(|index| &placeholders[index]), values)
}

pub(super) fn has_time(call: &BoundStatement) -> bool {
    call.values
        .iter()
        .any(|value| matches!(value, BindValue::Text(text) if text.parse::<Timestamp>().is_ok()))
}

fn bind_value(
    value: &BindValue,
    comparand: Option<Comparand>,
    expects_time: bool,
) -> (String, Bound) {
    let matched_to_column = comparand == Some(Comparand::ColumnOrText);
    let plain = |bound| ("?".to_owned(), bound);
    match value {
        BindValue::Null => plain(Bound::NULL),
        BindValue::Bool(boolean) => plain(Bound::from(*boolean)),
        // Compared with a number, a text column is cast to float, so 1042 would match "01042". Compared
        // with text, a numeric column is still matched exactly.
        BindValue::Integer(number) if matched_to_column => plain(number.to_string().into()),
        BindValue::Decimal(digits) if matched_to_column => plain(digits.into()),
        // For such an integer, text compares correctly with both text and numbers.
        BindValue::Integer(number)
            if comparand.is_some() && number.unsigned_abs() < FLOAT_INTEGER_LIMIT =>
        {
            plain(number.to_string().into())
        }
        BindValue::Integer(number) => plain(Bound::Int(*number)),
        // Without the cast, arithmetic would convert the text to a float.
        BindValue::Decimal(digits) => match get_decimal_scale(digits) {
            Some(scale) => (format!("CAST(? AS DECIMAL(65, {scale}))"), digits.into()),
            None => plain(digits.into()),
        },
        BindValue::Text(text) if expects_time => match text.parse::<Timestamp>() {
            Ok(time) => {
                let utc = format!("{time:.6}").replace('T', " ").replace('Z', "");
                ("CONVERT_TZ(?, '+00:00', @@time_zone)".to_owned(), utc.into())
            }
            Err(_) => plain(text.into()),
        },
        BindValue::Text(text) | BindValue::Json(text) => plain(text.into()),
    }
}

/// Returns the number of fractional digits, if a DECIMAL can hold the number.
fn get_decimal_scale(digits: &str) -> Option<usize> {
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let fits = fraction.len() <= 30 && whole.trim_start_matches('-').len() + fraction.len() <= 65;
    fits.then_some(fraction.len())
}
