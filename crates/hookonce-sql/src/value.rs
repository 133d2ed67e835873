//! Converts a body's fields to bind values. No number is converted to a float.

use hookonce_core::sql_template::CompiledQuery;
use hookonce_expr::json::{Json, JsonKind, JsonRef};

/// Larger than any exponent that a JSON encoder writes for a float.
const EXPONENT_MAX: u64 = 400;

#[derive(Debug, PartialEq)]
pub(crate) enum BindValue {
    Null,
    Bool(bool),
    Integer(i64),
    /// Any other number, in plain digits.
    Decimal(String),
    Text(String),
    /// An array or an object, as written.
    Json(String),
}

/// Returns the parameter values of each of `queries`, read from `body`.
pub(crate) fn read_parameters(
    body: &[u8],
    queries: &[CompiledQuery],
) -> Result<Vec<Vec<BindValue>>, String> {
    let body = Json::from_bytes(body);
    let field = |name: &String| {
        let body =
            body.as_ref().map_err(|error| format!("the body cannot fill `:{name}`: {error}"))?;
        let missing = || {
            format!(
                "the body has no field `{name}` to fill `:{name}`; add it to the route's `body`"
            )
        };
        let too_long = || format!("`{name}` is a number of over {EXPONENT_MAX} digits");
        convert_json(body.get_root().get_member(name).ok_or_else(missing)?).ok_or_else(too_long)
    };
    queries.iter().map(|query| query.parameters.iter().map(field).collect()).collect()
}

fn convert_json(json: JsonRef) -> Option<BindValue> {
    Some(match json.get_kind() {
        JsonKind::Null => BindValue::Null,
        JsonKind::Bool => BindValue::Bool(json.as_raw_text() == "true"),
        JsonKind::Number => {
            let digits = expand_exponent(json.as_raw_text())?;
            digits.parse().map_or(BindValue::Decimal(digits), BindValue::Integer)
        }
        JsonKind::String => BindValue::Text(json.as_str()?.into_owned()),
        JsonKind::Array | JsonKind::Object => BindValue::Json(json.as_raw_text().to_owned()),
    })
}

pub(crate) fn expand_exponent(number: &str) -> Option<String> {
    let Some((mantissa, exponent)) = number.split_once(['e', 'E']) else {
        return Some(number.to_owned());
    };
    let exponent =
        exponent.parse().ok().filter(|exponent: &i64| exponent.unsigned_abs() <= EXPONENT_MAX)?;
    let (sign, mantissa) = mantissa.split_at(usize::from(mantissa.starts_with('-')));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let zeros = "0".repeat(exponent.unsigned_abs() as usize);
    let (digits, point_index) = match exponent {
        ..0 => (format!("{zeros}{whole}{fraction}"), whole.len()),
        _ => (format!("{whole}{fraction:0<0$}", zeros.len()), whole.len() + zeros.len()),
    };
    let (whole, fraction) = digits.split_at(point_index);
    let separator = if fraction.is_empty() { "" } else { "." };
    Some(format!("{sign}{:0>1}{separator}{fraction}", whole.trim_start_matches('0')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exponent_is_expanded_to_plain_digits() {
        for (number, expected) in [
            ("1e3", Some("1000")),
            ("-1.250E+1", Some("-12.50")),
            ("0.5e1", Some("5")),
            ("125e-5", Some("0.00125")),
            ("125.5e-1", Some("12.55")),
            ("0e0", Some("0")),
            ("1e401", None),
            ("1e-99999999999999999999", None),
        ] {
            assert_eq!(expand_exponent(number).as_deref(), expected, "{number}");
        }
    }
}
