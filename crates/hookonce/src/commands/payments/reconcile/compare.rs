//! Compares a statement's rows with a route's effects, key by key.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::bail;
use hookonce_bank_statement::{StatementEntry, normalize_key};
use hookonce_core::paygate::DayResult;
use jiff::ToSpan;
use jiff::civil::Date;
use rust_decimal::Decimal;
use serde::Serialize;

use super::ledger::{DateRange, DatedSum, Ledger, LedgerEntry};
use crate::output::escape_control_characters;

/// The maximum number of past days for which a result is stored even without a row or an effect.
const EMPTY_DAYS_MAX: usize = 366;

#[derive(Default)]
pub struct StatementComparison {
    pub matched_count: usize,
    /// Sorted by `kind`, then by `key`.
    pub differences: Vec<Difference>,
    /// The keys that occur in several rows. Their amounts are summed.
    pub duplicate_keys: Vec<String>,
    /// How many rows are dated outside the days that were compared.
    pub outside_range_count: usize,
    /// How many effects may have arrived twice.
    pub resent_count: usize,
    pub days: Vec<DayResult>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DifferenceKind {
    OnlyInFile,
    OnlyHere,
    AmountDiffers,
}

#[derive(Serialize)]
pub struct Difference {
    pub kind: DifferenceKind,
    pub key: String,
    pub day: Option<Date>,
    pub line: Option<u64>,
    pub in_file: Option<String>,
    pub here: Option<String>,
    pub note: Option<String>,
    /// Whether the key has a delivery within the compared range.
    #[serde(skip)]
    pub is_known_here: bool,
}

/// The `[matched, different]` key counts for each day. `None` is for keys without a date.
type DayCounts = BTreeMap<Option<Date>, [u32; 2]>;

pub fn compare_statement(
    entries: &mut [StatementEntry],
    mut ledger: Ledger,
    by_amount: bool,
    today: Date,
) -> anyhow::Result<StatementComparison> {
    let span = ledger.span;
    let mut result = StatementComparison::default();
    let mut day_counts = DayCounts::new();
    result.resent_count = ledger
        .entries_by_key
        .values()
        .filter(|entry| entry.is_resent && entry.sum_in_range.is_some())
        .count();
    result.outside_range_count =
        entries.iter().filter(|row| row.day.is_some_and(|day| !span.contains_day(day))).count();
    restore_keys(entries, &ledger)?;
    entries.sort_unstable_by(|left, right| (&left.key, left.line).cmp(&(&right.key, right.line)));
    for rows in entries.chunk_by(|left, right| left.key == right.key) {
        let key = &rows[0].key;
        let adjacent_rows = span.get_adjacent_days().map(|day| sum_rows_on(rows, day?));
        let rows: Vec<_> =
            rows.iter().filter(|row| row.day.is_none_or(|day| span.contains_day(day))).collect();
        let Some(first) = rows.first() else {
            // Any other key stays in `ledger`, and is reported as `OnlyHere` below.
            let ledger_entry = ledger.entries_by_key.get(key);
            if ledger_entry
                .is_some_and(|entry| is_listed_on_adjacent_day(entry, adjacent_rows, by_amount))
            {
                ledger.entries_by_key.remove(key);
            }
            continue;
        };
        let ledger_entry = ledger.entries_by_key.remove(key).unwrap_or_default();
        if rows.len() > 1 {
            result.duplicate_keys.push(first.key.clone());
        }
        let in_file = rows.iter().filter_map(|row| row.amount).reduce(Decimal::saturating_add);
        let sum = ledger_entry
            .sum_in_range
            .or_else(|| sum_unlisted_adjacent_effects(&ledger_entry, adjacent_rows));
        let sum = sum.filter(|sum| by_amount || ledger_entry.has_net_effect(*sum));
        let ledger_amount = sum.and_then(|sum| ledger_entry.get_total_amount(sum));
        let day = first.day.or(sum.map(|sum| sum.day));
        let kind = match sum {
            // The payment was reversed, and the reversal reached the gateway first.
            None if rows.len() > 1
                && in_file == Some(Decimal::ZERO)
                && ledger_entry.undelivered_state.is_none() =>
            {
                None
            }
            None => Some(DifferenceKind::OnlyInFile),
            Some(_) => {
                (by_amount && ledger_amount != in_file).then_some(DifferenceKind::AmountDiffers)
            }
        };
        let day = day.map(|day| span.clamp_day(day));
        let Some(kind) = kind else {
            day_counts.entry(day).or_default()[0] += 1;
            continue;
        };
        count_difference(&mut day_counts, &ledger_entry, rows.iter().map(|row| row.day.or(day)));
        let key = first.key.clone();
        let line = Some(first.line);
        let note = build_note(&ledger_entry, rows.len());
        result.differences.push(Difference {
            kind,
            key,
            day,
            line,
            in_file: format_amount(in_file),
            here: format_amount(ledger_amount),
            note,
            is_known_here: ledger_entry.sum_in_range.is_some()
                || ledger_entry.undelivered_state.is_some(),
        });
    }
    for (key, ledger_entry) in ledger.entries_by_key {
        let Some(sum) = ledger_entry.sum_in_range.filter(|sum| ledger_entry.has_net_effect(*sum))
        else {
            continue;
        };
        let kind = DifferenceKind::OnlyHere;
        let day = Some(sum.day);
        let note = build_note(&ledger_entry, 0);
        count_difference(&mut day_counts, &ledger_entry, []);
        result.differences.push(Difference {
            kind,
            key,
            day,
            line: None,
            in_file: None,
            here: format_amount(ledger_entry.get_total_amount(sum)),
            note,
            is_known_here: true,
        });
    }
    result
        .differences
        .sort_unstable_by(|left, right| (left.kind, &left.key).cmp(&(right.kind, &right.key)));
    annotate_truncated_keys(&mut result.differences);
    result.matched_count = day_counts.values().map(|[matched, _]| *matched as usize).sum();
    result.days = build_day_results(day_counts, span, today);
    Ok(result)
}

fn sum_rows_on(rows: &[StatementEntry], day: Date) -> Option<DatedSum> {
    let rows = rows.iter().filter(|row| row.day == Some(day));
    rows.map(|row| DatedSum { day, amount: row.amount }).reduce(DatedSum::merge_sum)
}

/// Whether the file dates a key's effects within the span on an adjacent day. That day's rows must
/// cover those effects in addition to that day's own.
fn is_listed_on_adjacent_day(
    ledger_entry: &LedgerEntry,
    adjacent_rows: [Option<DatedSum>; 2],
    by_amount: bool,
) -> bool {
    let Some(within) = ledger_entry.sum_in_range else { return false };
    adjacent_rows.into_iter().zip(ledger_entry.adjacent_sums).any(|(rows, effects)| match rows {
        None => false,
        Some(rows) if by_amount => {
            rows.amount
                == ledger_entry
                    .get_total_amount(effects.map_or(within, |effects| effects.merge_sum(within)))
        }
        Some(_) => effects.is_none(),
    })
}

/// Sums the effects on the adjacent days, minus the amounts in `adjacent_rows`.
fn sum_unlisted_adjacent_effects(
    ledger_entry: &LedgerEntry,
    adjacent_rows: [Option<DatedSum>; 2],
) -> Option<DatedSum> {
    let unlisted =
        ledger_entry.adjacent_sums.into_iter().zip(adjacent_rows).filter_map(|(effects, rows)| {
            let Some(listed) = rows.and_then(|rows| rows.amount) else { return effects };
            let remainder = effects?.amount?.saturating_sub(listed);
            (!remainder.is_zero()).then_some(DatedSum { amount: Some(remainder), ..effects? })
        });
    unlisted.reduce(DatedSum::merge_sum)
}

/// A key is compared as one sum, so its difference may lie on any day with a row or a delivery.
fn count_difference(
    day_counts: &mut DayCounts,
    ledger_entry: &LedgerEntry,
    row_days: impl IntoIterator<Item = Option<Date>>,
) {
    let days: BTreeSet<_> = ledger_entry.days.iter().copied().map(Some).chain(row_days).collect();
    for day in days {
        day_counts.entry(day).or_default()[1] += 1;
    }
}

/// Restores each row's ledger key where a spreadsheet or manual entry changed its case or zeros.
fn restore_keys(entries: &mut [StatementEntry], ledger: &Ledger) -> anyhow::Result<()> {
    let (exact, mut inexact): (Vec<_>, Vec<_>) =
        entries.iter_mut().partition(|entry| ledger.entries_by_key.contains_key(&entry.key));
    let mut candidates_by_loose_key: HashMap<String, Vec<&String>> =
        inexact.iter().map(|entry| (normalize_key(&entry.key), Vec::new())).collect();
    if candidates_by_loose_key.is_empty() {
        return Ok(());
    }
    for key in ledger.entries_by_key.keys() {
        candidates_by_loose_key
            .get_mut(&normalize_key(key))
            .into_iter()
            .for_each(|keys| keys.push(key));
    }
    // A ledger key with an exact match in the file is no candidate for another row's loose match.
    for entry in exact {
        candidates_by_loose_key
            .get_mut(&normalize_key(&entry.key))
            .into_iter()
            .for_each(|keys| keys.retain(|key| **key != entry.key));
    }
    for entry in &mut inexact {
        match candidates_by_loose_key[&normalize_key(&entry.key)][..] {
            [] => {}
            [key] => entry.key.clone_from(key),
            [first, second, ..] => bail!(
                "line {}: `{}` could be `{}` or `{}`; export the statement again with its keys unchanged",
                entry.line,
                escape_control_characters(&entry.key),
                escape_control_characters(first.min(second)),
                escape_control_characters(first.max(second))
            ),
        }
    }
    Ok(())
}

/// A spreadsheet keeps 15 significant digits, the last possibly rounded, and replaces the rest with zeros.
fn annotate_truncated_keys(differences: &mut [Difference]) {
    let get_prefix_and_length = |key: &str| {
        let is_long = key.len() > 15 && key.bytes().all(|byte| byte.is_ascii_digit());
        is_long.then(|| (key[..14].to_owned(), key.len()))
    };
    let unmatched = differences.iter().filter(|it| it.kind == DifferenceKind::OnlyHere);
    let prefixes: HashSet<_> = unmatched.filter_map(|it| get_prefix_and_length(&it.key)).collect();
    for Difference { kind, key, note, .. } in differences {
        if *kind == DifferenceKind::OnlyInFile
            && get_prefix_and_length(key).is_some_and(|prefix| prefixes.contains(&prefix))
            && key[15..].bytes().all(|byte| byte == b'0')
        {
            note.get_or_insert("it may have lost its last digits in a spreadsheet".into());
        }
    }
}

fn build_note(ledger_entry: &LedgerEntry, row_count: usize) -> Option<String> {
    let undelivered =
        ledger_entry.undelivered_state.map(|state| format!("a delivery is {}", state.name()));
    let reversed = ledger_entry
        .sum_in_range
        .filter(|sum| !ledger_entry.has_net_effect(*sum))
        .map(|_| "it was taken back here".into());
    undelivered.or(reversed).or((row_count > 1).then(|| format!("{row_count} rows have this key")))
}

fn format_amount(amount: Option<Decimal>) -> Option<String> {
    amount.map(|amount| format!("{:.*}", amount.normalize().scale().max(2) as usize, amount))
}

/// A row without a date that matches nothing could belong to any of the days, so it counts against all.
fn build_day_results(mut day_counts: DayCounts, span: DateRange, today: Date) -> Vec<DayResult> {
    let [_, undated] = day_counts.remove(&None).unwrap_or_default();
    let last = span.last.unwrap_or(today).min(today);
    let first = span.first.or(day_counts.keys().next().copied().flatten()).unwrap_or(last);
    for day in last.series((-1).day()).take(EMPTY_DAYS_MAX).take_while(|day| *day >= first) {
        day_counts.entry(Some(day)).or_default();
    }
    let to_day_result = |(day, [matched, differences]): (Option<Date>, [u32; 2])| {
        day.map(|day| DayResult {
            day,
            matched,
            differences: differences + undated,
            finished: day < today,
        })
    };
    day_counts.into_iter().filter_map(to_day_result).collect()
}
