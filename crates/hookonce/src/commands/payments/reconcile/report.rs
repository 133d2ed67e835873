//! Formats a comparison as text, JSON or CSV.

use std::io::Write;
use std::path::Path;

use hookonce_admin::api::reconciliation::EffectKind;
use hookonce_bank_statement::as_spreadsheet_text;
use hookonce_core::paygate::DayResult;
use serde::Serialize;

use super::compare::{Difference, DifferenceKind, StatementComparison};
use crate::output::{OutputFormat, print_json, print_line};

/// `--json` and `--export` include every difference.
const PRINTED_DIFFERENCES_MAX: usize = 50;
const COLUMNS: [&str; 7] = ["kind", "key", "day", "line", "in_file", "here", "note"];

impl StatementComparison {
    fn list_keys(&self, kind: DifferenceKind) -> Vec<&str> {
        self.differences.iter().filter(|it| it.kind == kind).map(|it| &*it.key).collect()
    }
}

pub fn print_json_report(
    comparison: &StatementComparison,
    skipped_lines: &[u64],
) -> anyhow::Result<()> {
    #[derive(Serialize)]
    struct Report<'a> {
        matched: usize,
        only_in_file: Vec<&'a str>,
        only_here: Vec<&'a str>,
        amount_differs: Vec<&'a str>,
        repeated_in_file: &'a [String],
        resent: usize,
        outside_range: usize,
        skipped_lines: &'a [u64],
        days: &'a [DayResult],
        differences: &'a [Difference],
    }
    print_json(&Report {
        matched: comparison.matched_count,
        only_in_file: comparison.list_keys(DifferenceKind::OnlyInFile),
        only_here: comparison.list_keys(DifferenceKind::OnlyHere),
        amount_differs: comparison.list_keys(DifferenceKind::AmountDiffers),
        repeated_in_file: &comparison.duplicate_keys,
        resent: comparison.resent_count,
        outside_range: comparison.outside_range_count,
        skipped_lines,
        days: &comparison.days,
        differences: &comparison.differences,
    })
}

pub fn print_text_report(
    comparison: &StatementComparison,
    skipped_lines: &[u64],
    kind: EffectKind,
) -> anyhow::Result<()> {
    let StatementComparison {
        matched_count: matched,
        differences,
        duplicate_keys: repeated_in_file,
        resent_count: resent,
        ..
    } = comparison;
    let [only_in_file_count, only_here_count, amount_mismatch_count] =
        [DifferenceKind::OnlyInFile, DifferenceKind::OnlyHere, DifferenceKind::AmountDiffers]
            .map(|kind| comparison.list_keys(kind).len());
    let verdict = if differences.is_empty() { "Equal" } else { "Not equal" };
    print_line!(
        "{verdict}: {matched} matched, {only_in_file_count} only in the file, {only_here_count} only here, {amount_mismatch_count} with another amount."
    );
    if !repeated_in_file.is_empty() {
        print_line!("Keys on more than one row, each taken as one: {}.", repeated_in_file.len());
    }
    if comparison.outside_range_count > 0 {
        print_line!(
            "Rows dated outside the range, and left out: {}.",
            comparison.outside_range_count
        );
    }
    if let Some(first) = skipped_lines.first() {
        print_line!(
            "Lines passed over as totals, notes or without a key: {}, from line {first}.",
            skipped_lines.len()
        );
    }
    if !differences.is_empty() {
        print_line!("");
        OutputFormat { json: false }.print_table(
            &differences[..differences.len().min(PRINTED_DIFFERENCES_MAX)],
            &COLUMNS,
        )?;
    }
    if differences.len() > PRINTED_DIFFERENCES_MAX {
        print_line!(
            "… and {} more; --export FILE or --json has them all.",
            differences.len() - PRINTED_DIFFERENCES_MAX
        );
    }
    if kind == EffectKind::Conversion {
        print_line!(
            "
If Meta shows more than the bank:
  {only_here_count} were sent without a row in the statement: never paid, or paid back since.
  {resent} were sent again after a timeout, under the same event_id; Meta may count both.
  Whatever Meta shows above {} did not come from this route's deliveries. Look for a replay,
  a browser pixel with another eventID, another integration, or another time zone in the report.",
            matched + amount_mismatch_count + only_here_count + resent
        );
    }
    Ok(())
}

pub fn export_csv(comparison: &StatementComparison, path: &Path) -> anyhow::Result<()> {
    let mut file = std::fs::File::create(path)?;
    // Without the byte order mark, Excel decodes Thai text in the system encoding.
    file.write_all("\u{feff}".as_bytes())?;
    let mut table = csv::WriterBuilder::new().has_headers(false).from_writer(file);
    table.write_record(COLUMNS)?;
    for Difference { kind, key, day, line, in_file, here, note, .. } in &comparison.differences {
        table.serialize((kind, as_spreadsheet_text(key), day, line, in_file, here, note))?;
    }
    Ok(table.flush()?)
}
