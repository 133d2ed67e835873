use std::borrow::Cow;

use jiff::civil::Date;
use rust_decimal::Decimal;

/// One cell. Only a workbook distinguishes numbers and dates from text.
#[derive(Clone, Debug)]
pub enum Cell<'a> {
    Text(Cow<'a, str>),
    Number(Decimal),
    Date(Date),
}

impl<'a> Cell<'a> {
    pub const EMPTY: Self = Cell::Text(Cow::Borrowed(""));

    /// Trims `text`, and removes the `="…"` or `'…` quoting that forces a spreadsheet to treat it as
    /// text.
    pub fn from_text(text: &'a str) -> Self {
        let text = text
            .trim_matches(|character: char| character.is_whitespace() || is_invisible(character));
        let unwrapped = text
            .strip_prefix("=\"")
            .or(text.strip_prefix('"'))
            .and_then(|rest| rest.strip_suffix('"'));
        let unquoted = text.strip_prefix('\'').map(|rest| rest.strip_suffix('\'').unwrap_or(rest));
        Cell::Text(unwrapped.or(unquoted).unwrap_or(text).into())
    }

    pub fn from_string(text: &str) -> Cell<'static> {
        Cell::Text(Cell::from_text(text).to_text().into_owned().into())
    }

    pub fn to_text(&self) -> Cow<'_, str> {
        match self {
            Cell::Text(text) => Cow::Borrowed(text),
            Cell::Number(number) => number.to_string().into(),
            Cell::Date(day) => day.to_string().into(),
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Cell::Text(text) if text.is_empty())
    }
}

fn is_invisible(character: char) -> bool {
    matches!(character, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}' | '\u{feff}' | '\u{1a}')
}

/// Converts Thai digits and full-width forms to ASCII, and normalizes spaces and dashes.
pub fn normalize_text(text: &str) -> Cow<'_, str> {
    if text.is_ascii() {
        return text.into();
    }
    let shift_code_point = |character: char, from: char, to: u8| {
        char::from((character as u32 - from as u32) as u8 + to)
    };
    let normalized =
        text.chars().filter(|&character| !is_invisible(character)).map(
            |character| match character {
                '๐'..='๙' => shift_code_point(character, '๐', b'0'),
                '！'..='～' => shift_code_point(character, '！', b'!'),
                '\u{2010}'..='\u{2015}' | '−' => '-',
                '’' => '\'',
                _ if character.is_whitespace() => ' ',
                _ => character,
            },
        );
    normalized.collect::<String>().into()
}

/// Removes what a spreadsheet or manual entry may change in `key`: letter case, leading zeros and `.0`.
pub fn normalize_key(key: &str) -> String {
    let key = normalize_text(key).trim().to_lowercase();
    let whole = key.strip_suffix(".0").or(key.strip_suffix(".00")).unwrap_or(&key);
    if whole.bytes().all(|byte| byte.is_ascii_digit()) {
        whole.trim_start_matches('0').into()
    } else {
        key
    }
}
