//! `import`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use hookonce_bank_statement::{ReadOptions, StatementEntry};
use hookonce_core::settings::{Route, Settings};
use hookonce_core::version::Version;
use hookonce_store::{ImportedEffect, Store};

use crate::commands::statement_args::StatementArgs;
use crate::commands::terminal;
use crate::output::{escape_control_characters, print_line};
use crate::settings_file;

#[derive(clap::Args)]
pub struct ImportArgs {
    /// A CSV or xlsx file with a row for each `once` key or object
    file: PathBuf,
    /// The route that would otherwise apply them again
    #[arg(long)]
    route: String,
    /// The column of the `once` keys, or of the objects' ids
    #[arg(long, default_value = "key")]
    key: String,
    /// The column of credited totals, in the route's integer units, such as satang
    #[arg(long, default_value = "balance")]
    balance: String,
    /// Instead, a column in major units, such as baht
    #[arg(long, conflicts_with = "balance")]
    amount: Option<String>,
    /// The number of decimal places of --amount that the route's integer unit represents
    #[arg(long, value_name = "N", default_value_t = 2, requires = "amount", value_parser = clap::value_parser!(u32).range(..=18))]
    minor_digits: u32,
    /// The column of the version that each balance reflects
    #[arg(long, default_value = "version")]
    version: String,
    /// The sender has no older events in flight, so no version is needed to detect stale ones
    #[arg(long, conflicts_with = "version")]
    no_late_events: bool,
    /// The objects' kind, if the route names none
    #[arg(long)]
    kind: Option<String>,
    #[command(flatten)]
    reading: StatementArgs,
}

impl ImportArgs {
    pub async fn run_command(self, file: &Path) -> anyhow::Result<()> {
        let settings = Arc::new(settings_file::load_settings(file)?);
        let route = settings.find_route(&self.route);
        let route = route.with_context(|| format!("there is no route `{}`", self.route))?;
        ensure!(route.is_stateful(), "route `{}` has neither `once` nor `balance`", route.name);
        let kind = self.resolve_kind(&settings, route)?;
        let effects = self.read_effects(route).with_context(|| self.file.display().to_string())?;

        let count = effects.len();
        let clock = hookonce_store::create_system_clock();
        let store = Store::open_store(settings.clone(), clock).await?;
        let bar = terminal::create_progress_bar("importing", count as u64);
        let new_count = store
            .import_effects(&route.name, kind, effects, |imported_count| {
                bar.set_position(imported_count as u64)
            })
            .await;
        bar.finish_and_clear();
        store.close_store().await;
        let item_label = if route.settings.balance.is_some() { "balances" } else { "keys" };
        print_line!(
            "{count} {item_label} are known to route `{}`; {} of them are news",
            route.name,
            new_count?
        );
        Ok(())
    }

    fn resolve_kind(&self, settings: &Settings, route: &Route) -> anyhow::Result<Option<String>> {
        let has_kinds = settings.sources[&route.settings.from].source.has_kind();
        match (&route.settings.kind, &self.kind) {
            _ if route.settings.balance.is_none() || !has_kinds => Ok(None),
            (Some(route_kind), Some(requested_kind)) if route_kind != requested_kind => {
                bail!("the route's kind is `{route_kind}`")
            }
            (Some(kind), _) | (_, Some(kind)) => Ok(Some(kind.clone())),
            (None, None) => bail!("the source's objects have kinds; name this file's with --kind"),
        }
    }

    fn read_effects(&self, route: &Route) -> anyhow::Result<Vec<ImportedEffect>> {
        let has_balance = route.settings.balance.is_some();
        let request = ReadOptions {
            amount: has_balance.then(|| self.amount.as_ref().unwrap_or(&self.balance).clone()),
            text: (has_balance && !self.no_late_events).then(|| self.version.clone()),
            ..self.reading.build_request(&self.key)
        };
        let statement = hookonce_bank_statement::read_statement(&self.file, &request, &|_| ())
            .map_err(|error| {
                let remedy = match &error {
                    hookonce_bank_statement::Error::NoColumn { wanted: expected, .. } => {
                        self.get_missing_column_hint(expected)
                    }
                    _ => "",
                };
                anyhow::anyhow!("{error}{remedy}")
            })?;
        if let [first, ..] = statement.skipped_lines[..] {
            let count = statement.skipped_lines.len();
            eprintln!("{count} lines, from line {first}, are totals or notes and were left out");
        }
        let mut line_by_key = HashMap::new();
        let mut effects = Vec::with_capacity(statement.entries.len());
        for entry in &statement.entries {
            match line_by_key.insert(&entry.key, entry.line) {
                None => effects.push(
                    self.parse_effect(entry).with_context(|| format!("line {}", entry.line))?,
                ),
                Some(first) if has_balance => bail!(
                    "lines {first} and {} both have `{}`; keep one, with all that was credited for it",
                    entry.line,
                    escape_control_characters(&entry.key)
                ),
                Some(_) => {}
            }
        }
        Ok(effects)
    }

    fn get_missing_column_hint(&self, column: &str) -> &'static str {
        match () {
            () if column == self.key => ". Name the keys' column with --key",
            () if column == self.version => {
                ". Without versions, an old event that is still on its way would undo a balance. \
                 Name their column with --version, or pass --no-late-events if nothing can be"
            }
            () => ". Name it with --balance (whole units, such as satang) or --amount (baht)",
        }
    }

    fn parse_effect(&self, entry: &StatementEntry) -> anyhow::Result<ImportedEffect> {
        let amount = entry.amount.unwrap_or_default();
        let total = if self.amount.is_some() {
            let digits = self.minor_digits;
            let minor =
                amount.checked_mul(10i64.pow(digits).into()).filter(|minor| minor.is_integer());
            minor.with_context(|| {
                format!("{amount} has more than {digits} decimals; see --minor-digits")
            })?
        } else {
            // Even "500.00" is more likely baht than satang.
            ensure!(
                amount.scale() == 0,
                "{amount} has decimals; name a column of baht with --amount"
            );
            amount
        };
        let version = entry.text.as_deref().map(|text| {
            let describe_error = || {
                format!(
                    "the version `{}` is not a number or a time",
                    escape_control_characters(text)
                )
            };
            Version::from_text(&text.replace(", ", ",")).with_context(describe_error)
        });
        Ok(ImportedEffect {
            name: entry.key.clone(),
            total: total.try_into().ok().with_context(|| format!("{amount} is too large"))?,
            version: version.transpose()?,
        })
    }
}
