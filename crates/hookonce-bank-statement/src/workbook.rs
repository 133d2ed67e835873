//! Streams an xlsx workbook, one cell at a time.

use std::io::{Read, Seek};
use std::ops::ControlFlow;

use calamine::{DataRef, Reader, SheetType, Xlsx};
use rust_decimal::Decimal;

use crate::cell::Cell;
use crate::date::build_common_era_date;
use crate::error::format_excerpt;
use crate::header::{HeaderFinder, HeaderRow, TITLE_ROWS_MAX};
use crate::rows::RowParser;
use crate::{Error, ReadOptions};

const COLUMNS_MAX: usize = 1024;

pub fn read_workbook(
    input: impl Read + Seek,
    options: &ReadOptions,
    rows: &mut RowParser,
) -> Result<(), Error> {
    let mut workbook = Xlsx::new(input)?;
    let (sheet, header) = find_sheet(&mut workbook, options)?;
    for_each_row(&mut workbook, &sheet, |line, row| {
        rows.add_row(&header, line, row).map(ControlFlow::Continue)
    })
}

fn find_sheet<R: Read + Seek>(
    workbook: &mut Xlsx<R>,
    options: &ReadOptions,
) -> Result<(String, HeaderRow), Error> {
    let sheets =
        workbook.sheets_metadata().iter().filter(|sheet| sheet.typ == SheetType::WorkSheet);
    let mut names: Vec<String> = sheets.map(|sheet| sheet.name.clone()).collect();
    let format_names = |names: &[String]| {
        names
            .iter()
            .map(|name| format!("`{}`", format_excerpt(name)))
            .collect::<Vec<_>>()
            .join(", ")
    };
    if let Some(requested_name) = &options.sheet {
        let missing =
            Error::Sheet { problem: "no sheet has that name", sheets: format_names(&names) };
        names = vec![
            names
                .into_iter()
                .find(|name| name.to_lowercase() == requested_name.to_lowercase())
                .ok_or(missing)?,
        ];
    }
    let mut finder = HeaderFinder::new(options);
    let mut found = Vec::new();
    for name in names {
        let mut best = None::<HeaderRow>;
        let mut row_count = 0;
        for_each_row(workbook, &name, |line, row| {
            if let Some(header) = finder.match_row(line, row)?
                && best.as_ref().is_none_or(|best| header.heading_count > best.heading_count)
            {
                best = Some(header);
            }
            row_count += 1;
            Ok(if row_count < TITLE_ROWS_MAX {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            })
        })?;
        found.extend(best.map(|header| (name, header)));
    }
    if found.len() > 1 {
        let names: Vec<String> = found.into_iter().map(|(name, _)| name).collect();
        return Err(Error::Sheet {
            problem: "several sheets have these columns",
            sheets: format_names(&names),
        });
    }
    found.pop().ok_or_else(|| finder.into_error())
}

fn for_each_row<R: Read + Seek>(
    workbook: &mut Xlsx<R>,
    sheet: &str,
    mut visit_row: impl FnMut(u64, &[Cell]) -> Result<ControlFlow<()>, Error>,
) -> Result<(), Error> {
    let mut cells = workbook.worksheet_cells_reader(sheet)?;
    let mut row = Vec::new();
    let mut line = 0;
    while let Some(next) = cells.next_cell()? {
        let next_line = u64::from(next.get_position().0) + 1;
        let column = next.get_position().1 as usize;
        if next_line != line && !row.is_empty() {
            if visit_row(line, &row)?.is_break() {
                return Ok(());
            }
            row.clear();
        }
        line = next_line;
        if column < COLUMNS_MAX && *next.get_value() != DataRef::Empty {
            row.resize(row.len().max(column + 1), Cell::EMPTY);
            row[column] = convert_cell(next.get_value());
        }
    }
    visit_row(line, &row).map(drop)
}

fn convert_cell<'a>(value: &DataRef<'a>) -> Cell<'a> {
    match value {
        DataRef::SharedString(text) => Cell::from_text(text),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
            Cell::from_string(text)
        }
        DataRef::Int(number) => Cell::Number((*number).into()),
        DataRef::Float(number) => convert_float(*number),
        DataRef::DateTime(time) => {
            let (year, month, day, ..) = time.to_ymd_hms_milli();
            // Without a Buddhist calendar, Excel parses the year "70" as 1970, which is 2570 minus 600.
            let year = if (1950..1990).contains(&year) { year + 600 } else { year };
            build_common_era_date(year as i16, month as i8, day as i8)
                .map_or_else(|| convert_float(time.as_f64()), Cell::Date)
        }
        DataRef::Bool(value) => Cell::from_string(&value.to_string()),
        DataRef::Error(error) => Cell::from_string(&error.to_string()),
        DataRef::Empty => Cell::EMPTY,
    }
}

/// A workbook stores every number as a float, of which Excel keeps 15 digits. A longer number has lost
/// precision, so it is returned in scientific notation, which no column accepts.
fn convert_float(number: f64) -> Cell<'static> {
    let scientific = format!("{number:.14e}");
    match Decimal::from_scientific(&scientific) {
        Ok(exact) if number.abs() < 1e15 => Cell::Number(exact.normalize()),
        _ => Cell::from_string(&scientific.replace('e', "E+").replace("+-", "-")),
    }
}
