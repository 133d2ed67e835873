//! An object's version: a number, a time, or a list of them compared left to right.

use std::cmp::Ordering;
use std::fmt;

use hookonce_expr::{
    EvalError, Value, convert_nanos_to_seconds, fail_evaluation, parse_decimal, parse_time,
};
use jiff::Timestamp;
use rust_decimal::Decimal;
use smallvec::SmallVec;

const COMPONENTS_MAX: usize = 8;

#[derive(Clone, Debug)]
pub struct Version(SmallVec<VersionComponent, 1>);

#[derive(Clone, Copy, Debug)]
enum VersionComponent {
    Number(Decimal),
    Time(Timestamp),
}

impl Version {
    pub fn from_value(value: &Value) -> Result<Version, EvalError> {
        let parts = if value.is_list() { value.list_elements()? } else { vec![value.clone()] };
        match parts
            .into_iter()
            .map(VersionComponent::from_value)
            .collect::<Option<SmallVec<_, 1>>>()
        {
            Some(parts) if (1..=COMPONENTS_MAX).contains(&parts.len()) => Ok(Version(parts)),
            _ => fail_evaluation("a version must be a number, a time, or a short list of them"),
        }
    }

    /// Parses the output of `Display`.
    pub fn from_text(text: &str) -> Option<Version> {
        text.split(',').map(VersionComponent::from_text).collect::<Option<_>>().map(Version)
    }

    pub fn to_value(&self) -> Value<'static> {
        let value = |part: &VersionComponent| match *part {
            VersionComponent::Number(number) => {
                Value::Decimal(number).to_int().map_or(Value::Decimal(number), Value::Int)
            }
            VersionComponent::Time(time) => Value::Time(time),
        };
        if let [only] = &self.0[..] {
            value(only)
        } else {
            Value::from_items(self.0.iter().map(value))
        }
    }

    pub fn compare_to(&self, other: &Version) -> Ordering {
        self.0
            .iter()
            .map(VersionComponent::get_sort_key)
            .cmp(other.0.iter().map(VersionComponent::get_sort_key))
    }
}

impl VersionComponent {
    fn from_value(value: Value) -> Option<VersionComponent> {
        match value.into_option()? {
            Value::Time(time) => Some(VersionComponent::Time(time)),
            Value::Text(text) => VersionComponent::from_text(&text),
            number => number.to_decimal().ok().map(VersionComponent::Number),
        }
    }

    fn from_text(text: &str) -> Option<VersionComponent> {
        parse_decimal(text)
            .map(VersionComponent::Number)
            .or_else(|| parse_time(text).map(VersionComponent::Time))
    }

    fn get_sort_key(&self) -> Decimal {
        match self {
            VersionComponent::Number(number) => *number,
            VersionComponent::Time(time) => convert_nanos_to_seconds(time.as_nanosecond()),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, part) in self.0.iter().enumerate() {
            f.write_str(if index > 0 { "," } else { "" })?;
            match part {
                VersionComponent::Number(number) => number.fmt(f)?,
                VersionComponent::Time(time) => time.fmt(f)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_value_after_text_round_trip() {
        for (a, b, expected) in [
            ("9", "10", Ordering::Less),
            ("9007199254740993", "9007199254740992", Ordering::Greater),
            ("2027-01-02T07:00:00+07:00", "2027-01-02T00:00:00Z", Ordering::Equal),
            ("2027-01-02 00:00:00 UTC", "2027-01-02T00:00:00.000001Z", Ordering::Less),
            ("5,2", "5,10", Ordering::Less),
            ("6,0", "5,10", Ordering::Greater),
        ] {
            let stored = Version::from_text(&Version::from_text(a).unwrap().to_string()).unwrap();
            assert_eq!(stored.compare_to(&Version::from_text(b).unwrap()), expected, "{a} {b}");
        }
        assert!(Version::from_value(&"paid".into()).is_err());
        assert!(Version::from_value(&Value::Null).is_err());
    }
}
