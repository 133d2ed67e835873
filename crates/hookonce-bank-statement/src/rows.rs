//! Distinguishes entries from totals and notes, and parses their values.

use jiff::Timestamp;
use jiff::civil::Date;
use rust_decimal::Decimal;

use crate::ambiguity::AmbiguityResolver;
use crate::cell::Cell;
use crate::date::DateParser;
use crate::header::{HeaderRow, normalize_heading};
use crate::{Error, ReadOptions, Statement, StatementEntry, amount};

const ROWS_MAX: usize = 5_000_000;
const KEY_BYTES_MAX: usize = 1024;

/// Labels of total rows, as normalized by [`normalize_heading`].
const TOTAL_LABELS: &str = "total totals subtotal grandtotal nettotal sum openingbalance closingbalance balanceforward \
    รวม รวมทั้งสิ้น รวมทั้งหมด รวมเงิน รวมยอด ยอดรวม ยอดรวมทั้งสิ้น ยอดยกมา ยอดยกไป";
/// Units that may accompany a total's label, together with a count.
const TOTAL_UNITS: &str = "items item rows row records record transactions transaction deposits withdrawals \
    credit debit amount thb baht รายการ บาท สุทธิ เป็นเงิน จำนวนเงิน เงินเข้า เงินออก";

pub struct RowParser<'a> {
    options: &'a ReadOptions,
    date_parser: DateParser,
    key_heading: String,
    statement: Statement,
    amounts: AmbiguityResolver<Decimal>,
    dates: AmbiguityResolver<Date>,
    currency: Option<&'static str>,
}

impl<'a> RowParser<'a> {
    pub fn new(options: &'a ReadOptions) -> Self {
        let current_year = options.zone.to_datetime(Timestamp::now()).year();
        Self {
            options,
            date_parser: DateParser {
                zone: options.zone.clone(),
                order: options.date_order,
                current_year,
            },
            key_heading: String::new(),
            statement: Statement::default(),
            amounts: AmbiguityResolver::new(),
            dates: AmbiguityResolver::new(),
            currency: None,
        }
    }

    pub fn add_row(&mut self, header: &HeaderRow, line: u64, row: &[Cell]) -> Result<(), Error> {
        let get_cell = |index: usize| row.get(index).unwrap_or(&Cell::EMPTY);
        let key = get_cell(header.key_index).to_text();
        if line == header.line {
            self.key_heading = key.to_string();
        }
        let is_divider =
            |cell: &Cell| cell.to_text().chars().all(|character| "-=_: ".contains(character));
        if line <= header.line
            || key.eq_ignore_ascii_case(&self.key_heading)
            || row.iter().all(is_divider)
        {
            return Ok(());
        }
        if self.statement.entries.len() + self.statement.skipped_lines.len() == ROWS_MAX {
            return Err(Error::TooLarge("5,000,000 rows"));
        }
        let has_no_amount = header.amount_index.is_some_and(|index| get_cell(index).is_empty());
        if is_total_or_note(&key, row, header)
            || (key.is_empty() && (has_no_amount || self.options.skip_keyless))
        {
            self.statement.skipped_lines.push(line);
            return Ok(());
        }
        check_key(line, &key)?;
        let amount = header
            .amount_index
            .map(|index| self.parse_amount_cell(line, get_cell(index)))
            .transpose()?;
        let day = header
            .date_index
            .map(|index| self.parse_date_cell(line, get_cell(index)))
            .transpose()?;
        let text = header.text_index.map(|index| get_cell(index).to_text().into());
        self.statement.entries.push(StatementEntry { line, key: key.into(), amount, day, text });
        Ok(())
    }

    pub fn has_entry_on(&self, line: u64) -> bool {
        self.statement.entries.last().is_some_and(|entry| entry.line == line)
    }

    fn parse_amount_cell(&mut self, line: u64, cell: &Cell) -> Result<Decimal, Error> {
        if let Cell::Number(number) = cell {
            return Ok(*number);
        }
        let text = cell.to_text();
        let build_error = || match &*text {
            "" => Error::from_line(
                line,
                "the amount is empty, or a formula that was never worked out; fill it in or remove the row",
            ),
            _ if is_scientific(&text) => Error::from_value(
                line,
                &text,
                "may have lost digits in a spreadsheet; show the column with two decimals, and save it again",
            ),
            _ => Error::from_value(line, &text, "is not an amount; write it like 1234.50"),
        };
        let parsed =
            amount::parse_amount(&text, self.options.decimal_mark).ok_or_else(build_error)?;
        if let Some(currency) = parsed.currency
            && *self.currency.get_or_insert(currency) != currency
        {
            return Err(Error::from_value(
                line,
                &text,
                "is in another currency than the rows above; keep one currency to a file",
            ));
        }
        self.amounts
            .add_value(self.statement.entries.len(), line, &text, parsed.interpretations)
            .ok_or_else(build_error)
    }

    fn parse_date_cell(&mut self, line: u64, cell: &Cell) -> Result<Date, Error> {
        if let Cell::Date(day) = cell {
            return Ok(*day);
        }
        let text = cell.to_text();
        self.dates
            .add_value(
                self.statement.entries.len(),
                line,
                &text,
                self.date_parser.parse_date(&text),
            )
            .ok_or_else(|| match &*text {
                "" => Error::from_line(line, "the date is empty; fill it in or remove the row"),
                _ => Error::from_value(line, &text, "is not a date; write it like 2027-01-31"),
            })
    }

    pub fn into_statement(mut self) -> Result<Statement, Error> {
        let entries = &mut self.statement.entries;
        let message = "may have thousands or decimals, and the other rows do not settle it; \
            pass `--decimal point` (1,234.50) or `--decimal comma` (1.234,50)";
        self.amounts
            .resolve_ambiguities(message)?
            .for_each(|(index, amount)| entries[index].amount = Some(amount));
        let message = "may start with the day or the month, and the other rows do not settle it; \
            pass `--date-order dmy` or `--date-order mdy`";
        self.dates
            .resolve_ambiguities(message)?
            .for_each(|(index, day)| entries[index].day = Some(day));
        Ok(self.statement)
    }
}

/// Whether `row` is a total, or a single cell of prose in a table of several columns.
fn is_total_or_note(key: &str, row: &[Cell], header: &HeaderRow) -> bool {
    let mut filled = row.iter().filter(|cell| !cell.is_empty());
    let is_prose = |cell: &Cell| {
        let text = cell.to_text();
        let is_thai = header.amount_index.is_some()
            && text.chars().all(|character| ('ก'..='๎').contains(&character));
        text.contains(' ') || text.starts_with('#') || is_thai
    };
    let is_note =
        header.heading_count > 1 && filled.next().is_some_and(is_prose) && filled.next().is_none();
    is_note || is_total(key) || (key.is_empty() && row.iter().any(|cell| is_total(&cell.to_text())))
}

/// Whether `text` is a total's label, optionally with a unit or a count, as in "Total (5 items)". With
/// any other word it could be a payer's name.
fn is_total(text: &str) -> bool {
    // Fast path: nearly every `text` is a key, which needs no normalization.
    let has_words =
        text.contains([' ', '(']) || !text.contains(|character: char| character.is_ascii_digit());
    if text.len() >= 80 || !has_words {
        return false;
    }
    let mut label = normalize_heading(text.split(['(', '[']).next().unwrap_or_default());
    if TOTAL_UNITS.split(' ').any(|unit| label.contains(unit)) {
        label = TOTAL_UNITS.split(' ').fold(label, |label, unit| label.replace(unit, ""));
        label.retain(|character| !character.is_ascii_digit() && character != ',');
    }
    TOTAL_LABELS.split(' ').any(|total| total == label)
}

/// Like `1.23457E+17`, which is how a spreadsheet saves a number that is too wide for its column.
fn is_scientific(text: &str) -> bool {
    text.split_once(['E', 'e']).is_some_and(|(mantissa, exponent)| {
        exponent.starts_with('+')
            && format!("{}e{exponent}", mantissa.replace(',', ".")).parse::<f64>().is_ok()
    })
}

fn check_key(line: u64, key: &str) -> Result<(), Error> {
    match key {
        "" => Err(Error::from_line(
            line,
            "the key is empty; fill it in, or pass `--skip-keyless` to leave such rows out",
        )),
        _ if is_scientific(key) => Err(Error::from_value(
            line,
            key,
            "has lost digits in a spreadsheet; export again with the key column as text",
        )),
        _ if key.len() > KEY_BYTES_MAX => {
            Err(Error::from_value(line, key, "is over 1,024 bytes long, too long for a key"))
        }
        _ => Ok(()),
    }
}
