use std::str::FromStr;

use jiff::civil::{Date, Time};
use jiff::tz::{Offset, TimeZone};
use jiff::{Span, Timestamp};

use crate::ambiguity::Interpretations;
use crate::cell::normalize_text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

impl FromStr for DateOrder {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "dmy" => Ok(Self::DayFirst),
            "mdy" => Ok(Self::MonthFirst),
            _ => Err("write `dmy` for the day first or `mdy` for the month first"),
        }
    }
}

const BUDDHIST_ERA_OFFSET: i16 = 543;

const MONTHS: [[&str; 3]; 12] = [
    ["january", "มกราคม", "มค"],
    ["february", "กุมภาพันธ์", "กพ"],
    ["march", "มีนาคม", "มีค"],
    ["april", "เมษายน", "เมย"],
    ["may", "พฤษภาคม", "พค"],
    ["june", "มิถุนายน", "มิย"],
    ["july", "กรกฎาคม", "กค"],
    ["august", "สิงหาคม", "สค"],
    ["september", "กันยายน", "กย"],
    ["october", "ตุลาคม", "ตค"],
    ["november", "พฤศจิกายน", "พย"],
    ["december", "ธันวาคม", "ธค"],
];

/// Parses the dates of one file.
pub struct DateParser {
    pub zone: TimeZone,
    pub order: Option<DateOrder>,
    pub current_year: i16,
}

impl DateParser {
    /// Parses a date with an optional time. Returns its day-first and month-first interpretations.
    pub fn parse_date(&self, text: &str) -> Interpretations<Date> {
        let text = normalize_text(text).to_ascii_lowercase();
        if let Some(day) = self.parse_numeric_date(&text) {
            return [Some(day); 2];
        }
        let Some((date, instant)) = split_time(&text) else { return [None; 2] };
        self.parse_formatted_date(&date).map(|day| match instant {
            Some((time, offset)) => Some(self.get_local_date(
                TimeZone::fixed(offset).to_timestamp(day?.to_datetime(time)).ok()?,
            )),
            None => day,
        })
    }

    /// Parses a date that is a single number: a spreadsheet serial number, `20270131`, or Unix time.
    fn parse_numeric_date(&self, text: &str) -> Option<Date> {
        let (whole, fraction) = text.split_once(['.', ',']).unwrap_or((text, ""));
        let number: i64 =
            whole.parse().ok().filter(|_| fraction.bytes().all(|byte| byte.is_ascii_digit()))?;
        match whole.len() {
            5 if number > 30_000 => {
                jiff::civil::date(1899, 12, 30).checked_add(Span::new().days(number)).ok()
            }
            8 | 14 => self.parse_components(&whole[..4], &whole[4..6], &whole[6..8]),
            10 => Some(self.get_local_date(Timestamp::from_second(number).ok()?)),
            13 => Some(self.get_local_date(Timestamp::from_millisecond(number).ok()?)),
            _ => None,
        }
    }

    fn parse_formatted_date(&self, text: &str) -> Interpretations<Date> {
        let month = find_named_month(text).map(|month| month.to_string());
        // Thai times are written 14.30, or 14.30.05 if the date itself is not separated by dots.
        let date_has_no_dots = month.is_some() || text.contains(['/', '-']);
        let is_time = |word: &&str| {
            let parts = word.trim_end_matches(['น', '.']).split('.');
            parts.clone().all(|part| part.len() <= 2 && part.parse::<u8>().is_ok())
                && matches!((parts.count(), date_has_no_dots), (2, _) | (3, true))
        };
        let extract_numbers = |predicate: &dyn Fn(&&str) -> bool| -> Vec<&str> {
            let words = text.split(' ').filter(|word| predicate(word));
            let parts =
                words.flat_map(|word| word.split(|character: char| !character.is_ascii_digit()));
            parts.filter(|part| !part.is_empty()).collect()
        };
        let mut numbers = extract_numbers(&|word| !is_time(word));
        if month.is_none() && numbers.len() < 3 {
            numbers = extract_numbers(&|_| true);
        }
        match (month.as_deref(), &numbers[..]) {
            (Some(month), [year, day, ..]) if year.len() == 4 => {
                [self.parse_components(year, month, day); 2]
            }
            (Some(month), [day, year, ..]) => [self.parse_components(year, month, day); 2],
            (None, [year, month, day, ..]) if year.len() == 4 => {
                [self.parse_components(year, month, day); 2]
            }
            (None, [first, second, year, ..]) => [
                self.parse_components(year, second, first)
                    .filter(|_| self.order != Some(DateOrder::MonthFirst)),
                self.parse_components(year, first, second)
                    .filter(|_| self.order != Some(DateOrder::DayFirst)),
            ],
            _ => [None; 2],
        }
    }

    fn parse_components(&self, year: &str, month: &str, day: &str) -> Option<Date> {
        let number: i16 = year.parse().ok()?;
        let year = match year.len() {
            // "70" is 2070 or the Buddhist 2570. If neither is near `current_year`, the field is not a
            // year, as in `27-01-03`, where the year comes first.
            2 => [2000, 2500 - BUDDHIST_ERA_OFFSET]
                .map(|century| century + number)
                .into_iter()
                .find(|year| (-10..=2).contains(&(year - self.current_year)))?,
            _ => number,
        };
        build_common_era_date(year, month.parse().ok()?, day.parse().ok()?)
    }

    fn get_local_date(&self, instant: Timestamp) -> Date {
        self.zone.to_datetime(instant).date()
    }
}

/// Parses a year-first date, in the Common Era or the Buddhist era.
pub fn parse_year_first_date(text: &str) -> Result<Date, &'static str> {
    let parse_components = |text: &str| {
        let (year, (month, day)) =
            text.split_once('-').and_then(|(year, rest)| Some((year, rest.split_once('-')?)))?;
        build_common_era_date(year.parse().ok()?, month.parse().ok()?, day.parse().ok()?)
    };
    parse_components(normalize_text(text).trim()).ok_or("write the day like 2027-01-31")
}

/// Builds a date whose `year` may be of the Buddhist era. The year is converted first, since the two
/// eras' leap years differ.
pub fn build_common_era_date(year: i16, month: i8, day: i8) -> Option<Date> {
    let year = if year >= 2400 { year - BUDDHIST_ERA_OFFSET } else { year };
    Date::new(year, month, day).ok().filter(|_| (1990..2200).contains(&year))
}

pub fn find_named_month(text: &str) -> Option<usize> {
    if !text.contains(char::is_alphabetic) {
        return None;
    }
    let text = text.replace('.', "");
    let mut words =
        text.split(|character: char| character.is_ascii() && !character.is_ascii_alphabetic());
    let index = words.find_map(|word| {
        MONTHS.iter().position(|[english, thai, short]| {
            (word.len() >= 3 && english.starts_with(word))
                || word.starts_with(thai)
                || word.starts_with(short)
        })
    });
    Some(index? + 1)
}

/// Removes the time of day from `text`. The time is returned only if it has a UTC offset, since
/// otherwise it cannot change the date.
fn split_time(text: &str) -> Option<(String, Option<(Time, Offset)>)> {
    let Some(colon) = text.find(':') else { return Some((text.into(), None)) };
    let before = text[..colon].trim_end_matches(|character: char| character.is_ascii_digit());
    let after = text[colon..].trim_start_matches(|character: char| {
        character.is_ascii_digit() || ":.".contains(character)
    });
    let meridiem =
        ["am", "pm"].into_iter().find(|meridiem| after.trim_start().starts_with(meridiem));
    let zone = after.trim().trim_start_matches(meridiem.unwrap_or("")).trim_start();
    let Some(offset) = parse_offset(zone) else { return Some((format!("{before} {after}"), None)) };
    let hour: i8 = text[before.len()..colon].parse().ok()?;
    let hour = meridiem.map_or(hour, |meridiem| hour % 12 + if meridiem == "pm" { 12 } else { 0 });
    let time = Time::new(hour, text.get(colon + 1..colon + 3)?.parse().ok()?, 0, 0).ok()?;
    Some((before.into(), Some((time, offset))))
}

fn parse_offset(text: &str) -> Option<Offset> {
    let name = ["utc", "gmt", "z"].into_iter().find(|name| text.starts_with(name));
    let offset_text = text[name.map_or(0, str::len)..].split([' ', '[']).next()?.replace(':', "");
    if offset_text.is_empty() {
        return name.map(|_| Offset::UTC);
    }
    let number =
        i32::from(offset_text.parse::<i16>().ok().filter(|_| offset_text.starts_with(['+', '-']))?);
    let minutes =
        if offset_text.len() <= 3 { number * 60 } else { number / 100 * 60 + number % 100 };
    Offset::from_seconds(minutes * 60).ok()
}
