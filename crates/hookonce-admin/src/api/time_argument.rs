//! Parsing of time arguments.

use hookonce_core::settings::Period;
use hookonce_store::ListRange;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The Thai Buddhist calendar is 543 years ahead, so years from this one on are rejected as Buddhist years.
const YEAR_MAX: i16 = 2400;

/// A time such as `2027-01-04T09:30:00Z`, a local date or time, or a duration before now, such as `2h`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
#[schemars(rename = "Moment")]
pub struct TimeArgument(Timestamp);

pub fn build_query_range(
    since: Option<TimeArgument>,
    until: Option<TimeArgument>,
    after: Option<i64>,
) -> ListRange {
    let to_unix_ms = |time: TimeArgument| time.0.as_millisecond();
    ListRange { since_ms: since.map(to_unix_ms), until_ms: until.map(to_unix_ms), after }
}

impl std::str::FromStr for TimeArgument {
    type Err = String;

    fn from_str(text: &str) -> Result<TimeArgument, String> {
        let text = text.trim();
        let zone = TimeZone::system();
        let parse_local = || zone.to_timestamp(text.parse::<DateTime>().ok()?).ok();
        let parse_relative = || Timestamp::now().checked_sub(text.parse::<Period>().ok()?.0).ok();
        // `09:30:00` would otherwise parse as a duration.
        let parse_relative = || parse_relative().filter(|_| !text.contains(':'));
        let time = text.parse().ok().or_else(parse_local).or_else(parse_relative).ok_or_else(|| {
            format!("`{text}` is not a time; write it like 2027-01-04, 2027-01-04T09:30:00Z, or 2h for so long ago")
        })?;
        match zone.to_datetime(time).year() {
            year @ YEAR_MAX.. => {
                Err(format!("{year} looks like a Buddhist year; write {}", year - 543))
            }
            _ => Ok(TimeArgument(time)),
        }
    }
}

impl TryFrom<String> for TimeArgument {
    type Error = String;

    fn try_from(text: String) -> Result<TimeArgument, String> {
        text.parse()
    }
}
