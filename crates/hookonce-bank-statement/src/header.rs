//! Finds the header row, below any title rows.

use crate::cell::{Cell, normalize_text};
use crate::error::format_excerpt;
use crate::{Error, ReadOptions};

/// The maximum number of rows that are searched for the header.
pub const TITLE_ROWS_MAX: usize = 100;

/// The indexes of the requested columns.
#[derive(Clone, Debug)]
pub struct HeaderRow {
    pub line: u64,
    pub key_index: usize,
    pub amount_index: Option<usize>,
    pub date_index: Option<usize>,
    pub text_index: Option<usize>,
    /// The number of cells in the row.
    pub width: usize,
    /// The number of non-empty cells in the row.
    pub heading_count: usize,
}

/// Searches the first rows of a file for the header, across all candidate separators or sheets.
pub struct HeaderFinder<'a> {
    options: &'a ReadOptions,
    closest_match: Option<((usize, usize), Error)>,
}

impl<'a> HeaderFinder<'a> {
    pub fn new(options: &'a ReadOptions) -> Self {
        Self { options, closest_match: None }
    }

    /// Returns the header if `row` has all of the requested columns.
    pub fn match_row(&mut self, line: u64, row: &[Cell]) -> Result<Option<HeaderRow>, Error> {
        let ReadOptions { key, amount, date, text, .. } = self.options;
        let requested = [Some(key), amount.as_ref(), date.as_ref(), text.as_ref()];
        let columns = requested.map(|name| name.map(|name| (name, find_column_indexes(row, name))));
        let headings = row.iter().filter(|cell| !cell.is_empty()).count();
        if let Some((name, _)) = columns.iter().flatten().find(|(_, indexes)| indexes.is_empty()) {
            let score = (
                columns.iter().flatten().filter(|(_, indexes)| !indexes.is_empty()).count(),
                headings,
            );
            if headings > 0 && self.closest_match.as_ref().is_none_or(|(best, _)| score > *best) {
                let found: Vec<String> = row
                    .iter()
                    .take(40)
                    .map(|cell| format!("`{}`", format_excerpt(&cell.to_text())))
                    .collect();
                self.closest_match = Some((
                    score,
                    Error::NoColumn { wanted: name.to_string(), found: found.join(", ") },
                ));
            }
            return Ok(None);
        }
        if let Some((name, _)) = columns.iter().flatten().find(|(_, indexes)| indexes.len() > 1) {
            return Err(Error::DuplicateColumn(name.to_string()));
        }
        let [key, amount, date, text] = columns.map(|found| found.map(|(_, indexes)| indexes[0]));
        Ok(key.map(|key| HeaderRow {
            line,
            key_index: key,
            amount_index: amount,
            date_index: date,
            text_index: text,
            width: row.len(),
            heading_count: headings,
        }))
    }

    /// The error for the closest candidate row, or `Error::Empty` if there was none.
    pub fn into_error(self) -> Error {
        self.closest_match.map_or(Error::Empty, |(_, error)| error)
    }
}

/// Returns the indexes of the columns headed `name`. Tries an exact match, then ignores case and
/// spacing, then ignores a unit, as in "Amount (THB)".
fn find_column_indexes(row: &[Cell], name: &str) -> Vec<usize> {
    let normalized_name = normalize_heading(name);
    let predicates: [&dyn Fn(&str) -> bool; 3] =
        [&|text| text == name, &|text| normalize_heading(text) == normalized_name, &|text| {
            text.split_once(['(', '['])
                .is_some_and(|(bare, _)| normalize_heading(bare) == normalized_name)
        }];
    let matching = |predicate: &dyn Fn(&str) -> bool| -> Vec<usize> {
        (0..row.len())
            .filter(|&index| !row[index].is_empty() && predicate(&row[index].to_text()))
            .collect()
    };
    predicates.into_iter().map(matching).find(|indexes| !indexes.is_empty()).unwrap_or_default()
}

/// Lowercases `text` and removes its spacing and punctuation.
pub fn normalize_heading(text: &str) -> String {
    normalize_text(text)
        .to_lowercase()
        .chars()
        .filter(|&character| !character.is_whitespace() && !"_-.:*#'\"".contains(character))
        .collect()
}
