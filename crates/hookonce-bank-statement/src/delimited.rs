//! CSV, with any of the usual separators.

use std::io::{Cursor, Read};

use csv::{ReaderBuilder, StringRecord, Terminator};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::cell::Cell;
use crate::header::{HeaderFinder, HeaderRow, TITLE_ROWS_MAX};
use crate::rows::RowParser;
use crate::{Error, ReadOptions};

const SEPARATORS: [u8; 4] = *b",;\t|";
const HEAD_BYTES: u64 = 256 * 1024;

/// A sentinel row appended to the input. An unclosed quote consumes it, as it would silently consume
/// real rows.
const SENTINEL_ROW: &str = "\0end";
const TOO_MANY_CELLS: &str = "there are more cells than headings, or than other rows have; put a value that holds the separator in quotes";

pub fn read_csv(
    input: impl Read,
    options: &ReadOptions,
    rows: &mut RowParser,
) -> Result<(), Error> {
    let find_encoding = |label: &String| {
        Encoding::for_label(label.as_bytes()).ok_or(Error::UnknownEncoding(label.clone()))
    };
    let mut text = DecodeReaderBytesBuilder::new()
        .encoding(options.encoding.as_ref().map(find_encoding).transpose()?)
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(input);
    let mut head = Vec::new();
    text.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    let count_byte = |end: u8| head.iter().filter(|byte| **byte == end).count();
    let line_end = if count_byte(b'\r') > 2 * count_byte(b'\n') { b'\r' } else { b'\n' };
    let (separator, header) = find_header(&head, line_end, options)?;

    let tail = format!("{0}{SENTINEL_ROW}{0}", char::from(line_end));
    let mut reader =
        CsvReader::new(Cursor::new(head).chain(text).chain(tail.as_bytes()), separator, line_end);
    // `widest_split` is the width and line of the widest entry whose amount may be split. `narrowest` is
    // the smallest width of the header and the other entries.
    let mut last_line = 0;
    let mut widest_split = (0, 0);
    let mut narrowest = header.width;
    while let Some((line, row)) = reader.read_row()? {
        last_line = line;
        if row[0].to_text() == SENTINEL_ROW {
            let (width, line) = widest_split;
            return if width > narrowest {
                Err(Error::from_line(line, TOO_MANY_CELLS))
            } else {
                Ok(())
            };
        } else if row.last().is_some_and(|cell| cell.to_text().ends_with(SENTINEL_ROW)) {
            break;
        } else if row.iter().skip(header.width).any(|cell| !cell.is_empty()) && line > header.line {
            return Err(Error::from_line(line, TOO_MANY_CELLS));
        }
        rows.add_row(&header, line, &row)?;
        if let Some(index) =
            header.amount_index.filter(|_| separator == b',' && rows.has_entry_on(line))
        {
            if !is_split_amount(&row[index..]) {
                narrowest = narrowest.min(row.len());
            } else if row.len() > widest_split.0 {
                widest_split = (row.len(), line);
            }
        }
    }
    Err(Error::from_line(last_line, "a quote opens here and never closes"))
}

/// Whether the first two cells may be one amount that was split at its own comma, as in `1,234.50`.
fn is_split_amount(cells: &[Cell]) -> bool {
    let [start, rest, ..] = cells else { return false };
    let start = start.to_text();
    let rest = rest.to_text();
    let (whole, fraction) = rest.split_once('.').unwrap_or((&rest, ""));
    // A value such as 004 is more likely a bank code than the last digit group of a whole amount.
    let is_tail = match whole.len() {
        2 => fraction.is_empty(),
        3 => !(fraction.is_empty() && whole.starts_with('0')),
        _ => false,
    };
    start.ends_with(|character: char| character.is_ascii_digit())
        && !start.contains('.')
        && is_tail
        && whole.bytes().all(|byte| byte.is_ascii_digit())
}

/// Chooses the separator that gives the header with the most headings, since a title may name a column
/// too.
fn find_header(head: &[u8], line_end: u8, options: &ReadOptions) -> Result<(u8, HeaderRow), Error> {
    let is_truncated = head.len() as u64 == HEAD_BYTES;
    let whole_lines = head
        .iter()
        .rposition(|byte| *byte == line_end)
        .filter(|_| is_truncated)
        .unwrap_or(head.len());
    let head = [&head[..whole_lines], &[line_end]].concat();
    let mut finder = HeaderFinder::new(options);
    let mut best: Option<(u8, HeaderRow)> = None;
    for separator in SEPARATORS {
        let mut reader = CsvReader::new(&head[..], separator, line_end);
        for _ in 0..TITLE_ROWS_MAX {
            let Some((line, row)) = reader.read_row()? else { break };
            if let Some(header) = finder.match_row(line, &row)?
                && best.as_ref().is_none_or(|(_, best)| header.heading_count > best.heading_count)
            {
                best = Some((separator, header));
            }
        }
    }
    best.ok_or_else(|| if head.contains(&0) { Error::NotUtf8 } else { finder.into_error() })
}

struct CsvReader<R> {
    reader: csv::Reader<R>,
    record: StringRecord,
    line_end: u8,
}

impl<R: Read> CsvReader<R> {
    fn new(input: R, separator: u8, line_end: u8) -> Self {
        let mut builder = ReaderBuilder::new();
        builder
            .delimiter(separator)
            .terminator(Terminator::Any(line_end))
            .has_headers(false)
            .flexible(true);
        Self { reader: builder.from_reader(input), record: StringRecord::new(), line_end }
    }

    /// The next row and the line on which it starts.
    fn read_row(&mut self) -> Result<Option<(u64, Vec<Cell<'_>>)>, Error> {
        let has_row =
            self.reader.read_record(&mut self.record).map_err(|error| match error.into_kind() {
                csv::ErrorKind::Io(error) => Error::Io(error),
                _ => Error::NotUtf8,
            })?;
        let end = self.reader.position();
        // The final line break of the input is inside the row only if a quote is unclosed.
        let text = self.record.as_slice();
        let inner =
            text.strip_suffix('\n').filter(|rest| rest.ends_with(SENTINEL_ROW)).unwrap_or(text);
        let line_break_count = inner.matches('\n').count() as u64;
        let line = if self.line_end == b'\n' {
            end.line().saturating_sub(1 + line_break_count)
        } else {
            end.record()
        };
        Ok(has_row.then(|| (line, self.record.iter().map(Cell::from_text).collect())))
    }
}
