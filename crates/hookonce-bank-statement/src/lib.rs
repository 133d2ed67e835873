//! Reads bank statements and other tables in the formats that banks and spreadsheets export.
//!
//! [`read_statement`] streams a CSV or xlsx file and extracts the requested columns. An ambiguous value
//! is resolved by the rest of its column or by an option, and is otherwise an error.

mod ambiguity;
mod amount;
mod cell;
mod date;
mod delimited;
mod error;
mod export;
mod header;
mod rows;
#[cfg(test)]
mod tests;
mod workbook;

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

pub use amount::DecimalMark;
pub use cell::normalize_key;
pub use date::{DateOrder, parse_year_first_date};
pub use error::Error;
pub use export::as_spreadsheet_text;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use rust_decimal::Decimal;

const FILE_BYTES_MAX: u64 = 1 << 30;

/// Which columns to read, by their headings, and how.
#[derive(Clone, Debug)]
pub struct ReadOptions {
    pub key: String,
    pub amount: Option<String>,
    pub date: Option<String>,
    /// One more column, which is kept as text.
    pub text: Option<String>,
    /// The encoding of a CSV file without a byte-order mark. UTF-8 if absent.
    pub encoding: Option<String>,
    /// Needed only when several sheets have the columns.
    pub sheet: Option<String>,
    pub decimal_mark: Option<DecimalMark>,
    pub date_order: Option<DateOrder>,
    /// A time with a UTC offset is converted to this zone before its date is taken.
    pub zone: TimeZone,
    /// Skip rows that have an amount but no key, instead of returning an error.
    pub skip_keyless: bool,
}

impl ReadOptions {
    /// The key column alone, with every default.
    pub fn new(key: impl Into<String>) -> Self {
        Self {
            key: key.into(),
            amount: None,
            date: None,
            text: None,
            encoding: None,
            sheet: None,
            decimal_mark: None,
            date_order: None,
            zone: TimeZone::UTC,
            skip_keyless: false,
        }
    }
}

/// One row. `amount`, `day` and `text` are `Some` exactly when their columns were requested.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StatementEntry {
    pub line: u64,
    pub key: String,
    pub amount: Option<Decimal>,
    pub day: Option<Date>,
    pub text: Option<Box<str>>,
}

#[derive(Debug, Default)]
pub struct Statement {
    pub entries: Vec<StatementEntry>,
    /// Non-empty lines below the header that are not entries: totals, notes and rows without a key.
    pub skipped_lines: Vec<u64>,
}

/// Reads the file at `path`, and calls `progress` with the number of bytes read so far.
pub fn read_statement(
    path: &Path,
    options: &ReadOptions,
    progress: &dyn Fn(u64),
) -> Result<Statement, Error> {
    let file = File::open(path)?;
    if file.metadata()?.len() > FILE_BYTES_MAX {
        return Err(Error::TooLarge("1 GiB"));
    }
    let mut input =
        BufReader::with_capacity(64 * 1024, ProgressReader { file, bytes_read: 0, progress });
    let mut rows = rows::RowParser::new(options);
    match input.fill_buf()? {
        [b'P', b'K', 3, 4, ..] => workbook::read_workbook(input, options, &mut rows)?,
        [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            return Err(Error::Format("an old .xls workbook, or one with a password"));
        }
        [b'%', b'P', b'D', b'F', ..] => return Err(Error::Format("a PDF")),
        _ => delimited::read_csv(input, options, &mut rows)?,
    }
    rows.into_statement()
}

struct ProgressReader<'a> {
    file: File,
    bytes_read: u64,
    progress: &'a dyn Fn(u64),
}

impl Read for ProgressReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.bytes_read += count as u64;
        (self.progress)(self.bytes_read);
        Ok(count)
    }
}

impl Seek for ProgressReader<'_> {
    fn seek(&mut self, to: SeekFrom) -> std::io::Result<u64> {
        self.file.seek(to)
    }
}
