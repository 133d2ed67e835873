//! Lines, tables and JSON on standard output.

use std::io::{ErrorKind, Write};

use serde::Serialize;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

/// Longer cells are truncated, except with `--json` and in the single-item view.
const CELL_CHARS_MAX: usize = 70;

/// The exit code for an error in a command whose exit code 1 means a negative result.
pub const EXIT_CODE_INCONCLUSIVE: u8 = 2;

/// `println!`, except that a broken pipe, as with `head`, does not change the exit code.
macro_rules! print_line {
    ($($format:tt)+) => { $crate::output::write_line(format_args!($($format)+)) };
}
pub(crate) use print_line;

pub fn write_line(line: std::fmt::Arguments) {
    if let Err(error) = writeln!(std::io::stdout(), "{line}")
        && error.kind() != ErrorKind::BrokenPipe
    {
        eprintln!("error: cannot write the output: {error}");
        std::process::exit(EXIT_CODE_INCONCLUSIVE.into());
    }
}

#[derive(clap::Args, Clone, Copy)]
pub struct OutputFormat {
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
}

impl OutputFormat {
    /// Prints `fields` of each item as a table.
    pub fn print_table(self, items: &[impl Serialize], fields: &[&str]) -> anyhow::Result<()> {
        if self.json {
            return print_json(&items);
        }
        let mut rows = vec![fields.iter().map(|field| field.to_uppercase()).collect()];
        for item in items {
            let item = serde_json::to_value(item)?;
            rows.push(
                fields.iter().map(|field| truncate_cell(format_cell(&item[field]))).collect(),
            );
        }
        print_rows(&rows)
    }

    /// Prints `fields` of `item`, one per line.
    pub fn print_fields(self, item: &impl Serialize, fields: &[&str]) -> anyhow::Result<()> {
        if self.json {
            return print_json(item);
        }
        let item = serde_json::to_value(item)?;
        let present = fields.iter().filter(|field| !item[field].is_null());
        print_rows(
            &present
                .map(|field| vec![field.to_string(), format_cell(&item[field])])
                .collect::<Vec<_>>(),
        )
    }
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    serde_json::to_string_pretty(value).map(|text| print_line!("{text}")).map_err(Into::into)
}

pub fn print_rows(rows: &[Vec<String>]) -> anyhow::Result<()> {
    align_rows(rows).for_each(|line| print_line!("{line}"));
    Ok(())
}

/// Pads cells by their width in a terminal, where a Thai vowel or tone mark takes no column.
fn align_rows(rows: &[Vec<String>]) -> impl Iterator<Item = String> {
    let get_column_width = |column: usize| {
        rows.iter().map(|row| row[column].width()).max().unwrap_or(0).min(CELL_CHARS_MAX)
    };
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(get_column_width).collect();
    rows.iter().map(move |row| {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(&widths) {
            line += cell;
            line += &" ".repeat(width.saturating_sub(cell.width()) + 2);
        }
        line.trim_end().to_owned()
    })
}

/// Escapes control characters, so that a sender's `text` cannot inject terminal escape sequences.
pub fn escape_control_characters(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() })
        .collect()
}

fn format_cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => escape_control_characters(text),
        other => escape_control_characters(&other.to_string()),
    }
}

fn truncate_cell(text: String) -> String {
    if text.chars().count() <= CELL_CHARS_MAX {
        text
    } else {
        text.chars().take(CELL_CHARS_MAX - 1).chain(['…']).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_aligned_by_display_width() {
        let rows = [["ที่นี่", "1"], ["注文", "2"], ["order", "3"]];
        let rows = rows.map(|row| row.map(String::from).to_vec());
        let lines: Vec<_> = align_rows(&rows).collect();
        assert_eq!(lines, ["ที่นี่     1", "注文   2", "order  3"]);
    }
}
