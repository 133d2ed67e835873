use std::borrow::Cow;

use crate::date::find_named_month;

/// Escapes `text` so that a spreadsheet neither evaluates it as a formula nor converts it to a number or
/// a date. [`crate::read_statement`] removes the escaping.
pub fn as_spreadsheet_text(text: &str) -> Cow<'_, str> {
    let is_number = text.parse::<f64>().is_ok();
    let would_change =
        is_number && (text.len() > 11 || text.starts_with('0') || text.contains(['e', 'E', '.']));
    let is_datelike = text.contains(|character: char| character.is_ascii_digit())
        && ((!is_number && text.chars().all(|it| it.is_ascii_digit() || "-/:., %".contains(it)))
            || (text.len() < 12 && find_named_month(&text.to_lowercase()).is_some()));
    let is_formula =
        text.trim_start().starts_with(['=', '+', '-', '@', '\'']) || text.starts_with(['\t', '\r']);
    if would_change || is_datelike || is_formula { format!("'{text}").into() } else { text.into() }
}
