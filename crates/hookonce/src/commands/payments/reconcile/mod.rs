//! `reconcile`: reads a statement, fetches a route's effects, and reports the differences.

mod compare;
mod ledger;
mod report;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use compare::{Difference, DifferenceKind};
use hookonce_admin::api::EmptyBody;
use hookonce_admin::api::reconciliation::{
    DAYS_MAX, DayResults, EffectKeys, EffectKind, EffectPage, EffectQuery, KEYS_MAX,
};
use hookonce_bank_statement::{DateOrder, ReadOptions, Statement};
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use ledger::{DateRange, Ledger};

use crate::client::AdminClient;
use crate::commands::statement_args::StatementArgs;
use crate::commands::terminal;

#[derive(clap::Args)]
pub struct ReconcileArgs {
    /// A statement, as CSV or xlsx
    file: PathBuf,
    /// A route with `once` or `balance`
    #[arg(long)]
    route: String,
    /// The heading of the column with the `once` keys or the objects' ids
    #[arg(long, value_name = "COLUMN")]
    key: String,
    /// The heading of the column with the amounts, in major units such as baht
    #[arg(long, value_name = "COLUMN")]
    amount: Option<String>,
    /// The heading of the column with the dates. The range is then the file's own by default
    #[arg(long, value_name = "COLUMN")]
    date: Option<String>,
    /// The first day to compare, like 2027-01-31
    #[arg(long, value_name = "DAY", value_parser = hookonce_bank_statement::parse_year_first_date)]
    from: Option<Date>,
    /// The last day to compare
    #[arg(long, value_name = "DAY", value_parser = hookonce_bank_statement::parse_year_first_date)]
    to: Option<Date>,
    /// The time zone of day boundaries, like Asia/Bangkok or +07:00 [default: this machine's]
    #[arg(long, value_name = "ZONE", value_parser = parse_time_zone, allow_hyphen_values = true)]
    time_zone: Option<TimeZone>,
    /// The number of decimal places that a balance's minor unit represents
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(..=18))]
    minor_digits: u32,
    #[command(flatten)]
    reading: StatementArgs,
    /// `dmy` or `mdy`, if the file's date order is ambiguous
    #[arg(long, value_name = "ORDER")]
    date_order: Option<DateOrder>,
    /// Write every difference to this CSV file
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl ReconcileArgs {
    pub async fn run_command(&self, config: &Path) -> anyhow::Result<bool> {
        let client = AdminClient::new(config)?;
        let zone = self.time_zone.clone().unwrap_or_else(TimeZone::system);
        let today = zone.to_datetime(Timestamp::now()).date();
        let Statement { mut entries, skipped_lines } =
            self.read_statement(&zone).with_context(|| self.file.display().to_string())?;
        let days = || entries.iter().filter_map(|entry| entry.day);
        let span = DateRange { first: self.from.or(days().min()), last: self.to.or(days().max()) };
        ensure!(
            span.last.is_none_or(|last| span.first <= Some(last)),
            "the range ends before it starts; check --from and --to against the file's dates"
        );
        if let Some((first, last)) = days().min().zip(days().max()) {
            ensure!(
                span.first <= Some(last) && span.last >= Some(first),
                "the file is from {first} to {last}, and has nothing for the days of --from and --to"
            );
        }
        let (kind, ledger) = self.fetch_ledger(&client, span, zone).await?;
        let mut comparison =
            compare::compare_statement(&mut entries, ledger, self.amount.is_some(), today)?;
        self.annotate_applied_keys(&client, &mut comparison.differences).await?;

        // For a `balance` route, matching keys do not imply matching amounts.
        let is_complete = kind != EffectKind::Balance || self.amount.is_some();
        if !is_complete {
            eprintln!("note: without --amount, the result does not count for the rollout gate");
        }
        for days in comparison.days.chunks(DAYS_MAX).filter(|_| is_complete) {
            let path = ["routes", &self.route, "reconciliations"];
            if let Err(error) =
                client.post_json::<EmptyBody>(&path, &DayResults { days: days.into() }).await
            {
                eprintln!("warning: the result was not kept for the rollout gate: {error:#}");
                break;
            }
        }
        if let Some(path) = &self.export {
            let is_statement_file =
                |other: &Path| other.canonicalize().ok() == self.file.canonicalize().ok();
            ensure!(
                !is_statement_file(path),
                "--export names the statement itself; choose another file"
            );
            report::export_csv(&comparison, path)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        match self.json {
            true => report::print_json_report(&comparison, &skipped_lines)?,
            false => report::print_text_report(&comparison, &skipped_lines, kind)?,
        }
        Ok(comparison.differences.is_empty())
    }

    /// Annotates `OnlyInFile` keys that were already applied, so that an operator does not credit them twice.
    async fn annotate_applied_keys(
        &self,
        client: &AdminClient,
        differences: &mut [Difference],
    ) -> anyhow::Result<()> {
        let mut missing: Vec<_> = differences
            .iter_mut()
            .filter(|it| it.kind == DifferenceKind::OnlyInFile && !it.is_known_here)
            .collect();
        for chunk in missing.chunks_mut(KEYS_MAX) {
            let keys = EffectKeys { keys: chunk.iter().map(|it| it.key.clone()).collect() };
            let found: EffectKeys =
                client.post_json(&["routes", &self.route, "remembered"], &keys).await?;
            for difference in chunk.iter_mut().filter(|it| found.keys.contains(&it.key)) {
                difference.note = Some("already acted on: on another day, or by an import".into());
            }
        }
        Ok(())
    }

    fn read_statement(&self, zone: &TimeZone) -> anyhow::Result<Statement> {
        let request = ReadOptions {
            amount: self.amount.clone(),
            date: self.date.clone(),
            date_order: self.date_order,
            zone: zone.clone(),
            ..self.reading.build_request(&self.key)
        };
        let bar = terminal::create_progress_bar("reading the file", self.file.metadata()?.len());
        Ok(hookonce_bank_statement::read_statement(&self.file, &request, &|bytes| {
            bar.set_position(bytes)
        })?)
    }

    async fn fetch_ledger(
        &self,
        client: &AdminClient,
        span: DateRange,
        zone: TimeZone,
    ) -> anyhow::Result<(EffectKind, Ledger)> {
        let mut ledger = Ledger::new(span, zone, self.minor_digits);
        let mut query = EffectQuery { cursor: None, since_ms: ledger.get_since_ms() };
        let mut bar = None;
        loop {
            let page: EffectPage =
                client.get_json(&["routes", &self.route, "effects"], &query).await?;
            ensure!(
                self.amount.is_none() || page.kind != EffectKind::Once,
                "route `{}` has `once` keys and no amounts; leave out --amount, or name a `balance` route",
                self.route
            );
            page.items.into_iter().for_each(|effect| ledger.add_effect(effect));
            let Some(next) = page.next else { return Ok((page.kind, ledger)) };
            // The cursor counts down to 0.
            let remaining = next.unsigned_abs();
            let bar = bar.get_or_insert_with(|| {
                terminal::create_progress_bar("fetching effects", remaining)
            });
            bar.set_position(bar.length().unwrap_or(remaining) - remaining);
            query.cursor = Some(next);
        }
    }
}

fn parse_time_zone(text: &str) -> Result<TimeZone, &'static str> {
    let zone = jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(text);
    zone.map_err(|_| "name a zone like Asia/Bangkok, or an offset like +07:00")
}
