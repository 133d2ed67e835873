//! The value types of settings.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Deserialize, Deserializer};

/// An error in one key of a table. The loader adds the file and line.
#[derive(Debug, PartialEq, Eq)]
pub struct ValidationError {
    pub key: String,
    /// The cause and the remedy.
    pub message: String,
}

impl ValidationError {
    pub fn new(key: &str, message: impl Into<String>) -> ValidationError {
        ValidationError { key: key.into(), message: message.into() }
    }
}

/// Text that is never printed.
#[derive(Clone, PartialEq, Eq, JsonSchema)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Secret {
        Secret(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Compares in constant time.
    pub fn is_equal_to(&self, candidate: &[u8]) -> bool {
        aws_lc_rs::constant_time::verify_slices_are_equal(self.0.as_bytes(), candidate).is_ok()
    }
}

impl<'de> Deserialize<'de> for Secret {
    /// Serde's default message would include a secret that was written as a number.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Secret, D::Error> {
        let text = String::deserialize(deserializer);
        text.map(Secret).map_err(|_| de::Error::custom("write it as text in quotes"))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// One secret, or a list of them while rotating.
#[derive(Clone, Debug, Default)]
pub struct Secrets(pub Vec<Secret>);

impl<'de> Deserialize<'de> for Secrets {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Secrets, D::Error> {
        #[derive(serde::Deserialize)]
        #[serde(untagged, expecting = "expected a secret in quotes, or a list of them")]
        enum SecretOrList {
            One(Secret),
            Many(Vec<Secret>),
        }
        Ok(Secrets(match SecretOrList::deserialize(deserializer)? {
            SecretOrList::One(secret) => vec![secret],
            SecretOrList::Many(secrets) => secrets,
        }))
    }
}

impl JsonSchema for Secrets {
    fn schema_name() -> Cow<'static, str> {
        "Secrets".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["string", "array"], "items": {"type": "string"}})
    }
}

/// A duration, such as `500ms`, `15s`, `1h30m` or `31d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period(pub Duration);

impl Period {
    pub const fn from_seconds(seconds: u64) -> Period {
        Period(Duration::from_secs(seconds))
    }

    pub const fn from_days(days: u64) -> Period {
        Period::from_seconds(days * 86_400)
    }

    pub fn as_millis(self) -> i64 {
        self.0.as_millis() as i64
    }
}

impl std::str::FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Period, String> {
        let days = jiff::SpanRelativeTo::days_are_24_hours();
        let duration = text.trim().parse::<jiff::Span>().and_then(|span| span.to_duration(days));
        let duration = duration.ok().and_then(|duration| Duration::try_from(duration).ok());
        duration.map(Period).ok_or_else(|| {
            format!(
                "`{text}` is not a length of time; write it like \"15s\", \"5m\", \"2h\" or \"31d\""
            )
        })
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Period, D::Error> {
        let text = String::deserialize(deserializer).map_err(|_| {
            de::Error::custom("write a length of time in quotes with its unit, like \"15s\"")
        })?;
        text.parse().map_err(de::Error::custom)
    }
}

impl JsonSchema for Period {
    fn schema_name() -> Cow<'static, str> {
        "Period".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "examples": ["500ms", "15s", "1h30m", "31d"]})
    }
}

/// A count per duration, such as `50/s`, `600/m` or `5/10s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, JsonSchema, serde::Deserialize)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Rate {
    /// The duration divided by the count.
    pub interval: Duration,
}

impl TryFrom<String> for Rate {
    type Error = String;

    fn try_from(text: String) -> Result<Rate, String> {
        let parse_interval = || {
            let (count, period) = text.split_once('/')?;
            let period: Period =
                period.parse().or_else(|_| format!("1{}", period.trim()).parse()).ok()?;
            period.0.checked_div(count.trim().parse().ok()?).filter(|interval| !interval.is_zero())
        };
        parse_interval().map(|interval| Rate { interval }).ok_or_else(|| {
            format!("`{text}` is not a rate; write it like \"50/s\", \"600/m\" or \"5/10s\"")
        })
    }
}
