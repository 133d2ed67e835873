//! Values are sent in text format, which the server parses as the parameter's inferred type.

use std::error::Error;
use std::fmt::Write;

use bytes::BytesMut;
use hookonce_expr::json;
use tokio_postgres::types::{Format, IsNull, Kind, ToSql, Type, to_sql_checked};

use crate::value::BindValue;

impl ToSql for BindValue {
    fn to_sql(
        &self,
        expected_type: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        if let Kind::Domain(base) = expected_type.kind() {
            return self.to_sql(base, out);
        }
        match (self, expected_type) {
            (BindValue::Null, _) => return Ok(IsNull::Yes),
            // The server would parse 20270102 as a date, and the unit of any other number is unknown.
            (
                BindValue::Integer(_) | BindValue::Decimal(_),
                &Type::TIMESTAMP | &Type::TIMESTAMPTZ | &Type::DATE,
            ) => {
                return Err(
                    "a number is not a time; for Unix seconds write to_timestamp(:name)".into()
                );
            }
            (BindValue::Decimal(digits), &Type::INT2 | &Type::INT4 | &Type::INT8) => {
                match digits.split_once('.') {
                    Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => {
                        out.write_str(whole)?
                    }
                    _ => out.write_str(digits)?,
                }
            }
            (BindValue::Text(text), &Type::JSON | &Type::JSONB) => {
                let mut quoted = Vec::new();
                json::write_string(&mut quoted, text);
                out.extend_from_slice(&quoted);
            }
            // The server would drop the offset, so that equal times from two senders would differ.
            (BindValue::Text(text), &Type::TIMESTAMP) => match text.parse::<jiff::Timestamp>() {
                Ok(time) => write!(out, "{time}")?,
                Err(_) => out.write_str(text)?,
            },
            (BindValue::Bool(boolean), &Type::INT2 | &Type::INT4 | &Type::INT8) => {
                write!(out, "{}", u8::from(*boolean))?
            }
            (BindValue::Bool(boolean), _) => write!(out, "{boolean}")?,
            (BindValue::Integer(number), _) => write!(out, "{number}")?,
            (BindValue::Decimal(text) | BindValue::Text(text) | BindValue::Json(text), _) => {
                out.write_str(text)?
            }
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    /// As text, a `bytea` would have its backslashes read as escapes.
    fn encode_format(&self, expected_type: &Type) -> Format {
        if *expected_type == Type::BYTEA { Format::Binary } else { Format::Text }
    }

    to_sql_checked!();
}
