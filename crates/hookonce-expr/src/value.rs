//! The values of expressions, and their conversions to Rust types.

use std::borrow::Cow;
use std::rc::Rc;

use jiff::{SignedDuration, Timestamp};
use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use super::{EvalError, fail_evaluation};
use crate::json::{JsonKind, JsonRef};

#[derive(Clone, Debug)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    /// Every number with a fraction. There are no floats.
    Decimal(Decimal),
    /// A JSON number too long for a decimal. It can be a key and be serialized, but not used in arithmetic.
    Digits(&'a str),
    Text(Cow<'a, str>),
    Time(Timestamp),
    Duration(SignedDuration),
    List(Rc<Vec<Value<'a>>>),
    Map(Rc<Vec<(Cow<'a, str>, Value<'a>)>>),
    /// An array or object of an event, parsed lazily.
    Json(JsonRef<'a>),
    /// A decoded form: a map in which an absent name reads as empty text.
    Form(Rc<Vec<(String, String)>>),
    /// The result of `a.?b`.
    Optional(Option<Rc<Value<'a>>>),
}

impl<'a> From<JsonRef<'a>> for Value<'a> {
    fn from(json: JsonRef<'a>) -> Self {
        let raw = json.as_raw_text();
        match json.get_kind() {
            JsonKind::Null => Value::Null,
            JsonKind::Bool => Value::Bool(raw == "true"),
            JsonKind::String => Value::Text(json.as_str().unwrap_or_default()),
            JsonKind::Number => raw
                .parse()
                .map(Value::Int)
                .unwrap_or_else(|_| parse_decimal(raw).map_or(Value::Digits(raw), Value::Decimal)),
            JsonKind::Array | JsonKind::Object => Value::Json(json),
        }
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Value::Text(Cow::Borrowed(text))
    }
}

impl From<String> for Value<'_> {
    fn from(text: String) -> Self {
        Value::Text(Cow::Owned(text))
    }
}

impl<'a> Value<'a> {
    pub fn from_entries(entries: impl IntoIterator<Item = (&'a str, Value<'a>)>) -> Self {
        Value::Map(Rc::new(entries.into_iter().map(|(key, value)| (key.into(), value)).collect()))
    }

    pub fn from_items(items: impl IntoIterator<Item = Value<'a>>) -> Self {
        Value::List(Rc::new(items.into_iter().collect()))
    }

    pub fn get_type_name(&self) -> &'static str {
        match self {
            Value::Null => "null",
            Value::Bool(_) => "true or false",
            Value::Int(_) => "an integer",
            Value::Decimal(_) => "a decimal",
            Value::Digits(_) => "a number of over 28 digits",
            Value::Text(_) => "text",
            Value::Time(_) => "a time",
            Value::Duration(_) => "a duration",
            Value::Optional(_) => "an optional value (end it with `.orValue(…)`)",
            _ if self.is_map() => "a map",
            _ => "a list",
        }
    }

    pub(super) fn fail_with_type_error<T>(&self, expected_type: &str) -> Result<T, EvalError> {
        fail_evaluation(format!("expected {expected_type}, found {}", self.get_type_name()))
    }

    pub fn is_map(&self) -> bool {
        match self {
            Value::Json(json) => json.get_kind() == JsonKind::Object,
            other => matches!(other, Value::Map(_) | Value::Form(_)),
        }
    }

    pub fn is_list(&self) -> bool {
        matches!(self, Value::List(_) | Value::Json(_)) && !self.is_map()
    }

    /// Unwraps an optional value. Any other value is returned as `Some`.
    pub fn into_option(self) -> Option<Self> {
        match self {
            Value::Optional(inner) => inner.map(Rc::unwrap_or_clone),
            other => Some(other),
        }
    }

    /// The number of elements of a list or map.
    pub(super) fn count_elements(&self) -> usize {
        match self {
            Value::List(items) => items.len(),
            Value::Map(entries) => entries.len(),
            Value::Form(pairs) => pairs.len(),
            Value::Json(json) => json.iter_children().len(),
            _ => 0,
        }
    }

    /// A list's elements or a map's keys.
    pub fn list_elements(&self) -> Result<Vec<Self>, EvalError> {
        Ok(match self {
            Value::List(items) => items.to_vec(),
            Value::Map(entries) => {
                entries.iter().map(|(key, _)| Value::Text(key.clone())).collect()
            }
            Value::Form(pairs) => pairs.iter().map(|(name, _)| name.clone().into()).collect(),
            Value::Json(json) if self.is_map() => {
                json.iter_members().map(|(key, _)| Value::Text(key)).collect()
            }
            Value::Json(json) => json.iter_children().map(Value::from).collect(),
            _ => return self.fail_with_type_error("a list or a map"),
        })
    }

    /// A map's entry or a list's element.
    pub fn get_element(&self, key: &Value) -> Result<Option<Self>, EvalError> {
        let get_index = || Ok::<_, EvalError>(usize::try_from(key.to_int()?).unwrap_or(usize::MAX));
        Ok(match self {
            Value::Json(json) if self.is_map() => json.get_member(&key.as_text()?).map(Value::from),
            Value::Json(json) => json.get_child(get_index()?).map(Value::from),
            Value::List(items) => items.get(get_index()?).cloned(),
            Value::Map(entries) => {
                let key = key.as_text()?;
                entries.iter().rfind(|(name, _)| *name == key).map(|(_, value)| value.clone())
            }
            Value::Form(pairs) => {
                let key = key.as_text()?;
                let found = pairs.iter().rfind(|(name, _)| *name == key);
                Some(found.map_or("".into(), |(_, value)| value.clone().into()))
            }
            _ => return self.fail_with_type_error(&format!("a map with `{:.64}`", key.as_text()?)),
        })
    }

    pub fn to_bool(&self) -> Result<bool, EvalError> {
        if let Value::Bool(value) = self {
            Ok(*value)
        } else {
            self.fail_with_type_error("true or false")
        }
    }

    /// Fails on a fraction instead of rounding.
    pub fn to_int(&self) -> Result<i64, EvalError> {
        match self {
            Value::Int(value) => Ok(*value),
            Value::Decimal(value)
                if value.is_integer()
                    && let Some(int) = value.to_i64() =>
            {
                Ok(int)
            }
            _ => self.fail_with_type_error("an integer"),
        }
    }

    pub fn to_decimal(&self) -> Result<Decimal, EvalError> {
        match self {
            Value::Int(value) => Ok((*value).into()),
            Value::Decimal(value) => Ok(*value),
            _ => self.fail_with_type_error("a number"),
        }
    }

    pub fn to_str(&self) -> Result<&str, EvalError> {
        if let Value::Text(text) = self { Ok(text) } else { self.fail_with_type_error("text") }
    }

    /// Formats any scalar as text.
    pub fn to_text(&self) -> Result<Cow<'a, str>, EvalError> {
        Ok(match self {
            Value::Text(text) => text.clone(),
            Value::Digits(digits) => Cow::Borrowed(*digits),
            Value::Bool(value) => value.to_string().into(),
            Value::Int(value) => value.to_string().into(),
            Value::Decimal(value) => value.to_string().into(),
            Value::Time(time) => time.to_string().into(),
            Value::Duration(duration) => {
                format!("{}s", convert_nanos_to_seconds(duration.as_nanos())).into()
            }
            _ => return self.fail_with_type_error("text or a number"),
        })
    }

    pub(super) fn as_text(&self) -> Result<Cow<'_, str>, EvalError> {
        self.to_str().map(Cow::Borrowed).or_else(|_| self.to_text())
    }

    /// The text that a key is compared by. A list's parts are joined with `:`.
    /// A missing or empty value or part is an error, since it would merge unrelated events.
    pub fn to_key(&self) -> Result<String, EvalError> {
        let convert_part = |value: Value| match value.into_option() {
            None | Some(Value::Null) => fail_evaluation("the key is missing or null"),
            Some(value) => match value.to_text()? {
                text if text.trim().is_empty() => fail_evaluation("the key is empty"),
                text => Ok(text.into_owned()),
            },
        };
        match self {
            Value::Bool(_) => self.fail_with_type_error("text or a number as a key"),
            _ if !self.is_list() => convert_part(self.clone()),
            _ if self.count_elements() == 0 => fail_evaluation("the key is an empty list"),
            _ => {
                let escape = |text: String| text.replace('\\', "\\\\").replace(':', "\\:");
                let parts =
                    self.list_elements()?.into_iter().map(|value| convert_part(value).map(escape));
                Ok(parts.collect::<Result<Vec<_>, _>>()?.join(":"))
            }
        }
    }

    /// Converts a time, a date in text, or a count of seconds, milliseconds or microseconds. The unit is
    /// inferred from the magnitude, assuming a time between the years 1973 and 5138.
    pub fn to_time(&self) -> Result<Timestamp, EvalError> {
        let count = match self {
            Value::Time(time) => return Ok(*time),
            Value::Text(text) => match parse_decimal(text) {
                Some(count) => count,
                None => {
                    return parse_time(text)
                        .ok_or_else(|| EvalError::Invalid("the text is not a time".into()));
                }
            },
            _ => self.to_decimal().or_else(|_| self.fail_with_type_error("a time"))?,
        };
        let nanos_per_unit: i64 = match count.abs() {
            magnitude if magnitude < 100_000_000_000i64.into() => 1_000_000_000,
            magnitude if magnitude < 100_000_000_000_000i64.into() => 1_000_000,
            _ => 1_000,
        };
        let nanos = count.checked_mul(nanos_per_unit.into()).and_then(|nanos| nanos.to_i128());
        let time = nanos.and_then(|nanos| Timestamp::from_nanosecond(nanos).ok());
        time.map_or_else(|| fail_evaluation("the time is out of range"), Ok)
    }
}

/// Reads a number without rounding it.
pub fn parse_decimal(text: &str) -> Option<Decimal> {
    if text.contains('_') {
        return None;
    }
    match text.split_once(['e', 'E']) {
        None => Decimal::from_str_exact(text).ok(),
        Some((digits, _)) => {
            Decimal::from_str_exact(digits).and_then(|_| Decimal::from_scientific(text)).ok()
        }
    }
}

/// RFC 3339, or the same without a zone or with ` UTC`, which both mean UTC.
pub fn parse_time(text: &str) -> Option<Timestamp> {
    text.parse().ok().or_else(|| {
        let civil: jiff::civil::DateTime = text.trim_end_matches(" UTC").parse().ok()?;
        jiff::tz::Offset::UTC.to_timestamp(civil).ok()
    })
}

pub fn convert_nanos_to_seconds(nanos: i128) -> Decimal {
    Decimal::from_i128_with_scale(nanos, 9).normalize()
}
