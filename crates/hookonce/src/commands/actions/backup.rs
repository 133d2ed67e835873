//! `backup` and `restore`. They access the store directly, so the gateway need not be running.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use hookonce_admin::api::format_timestamp;
use hookonce_core::settings::DestinationConfig;
use hookonce_store::RecoveryReport;
use indicatif::HumanBytes;

use crate::commands::terminal;
use crate::output::{print_line, print_rows};
use crate::settings_file;

#[derive(clap::Args)]
pub struct BackupArgs {
    /// The file to write, which must not exist
    file: PathBuf,
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// A file that `backup` wrote
    file: PathBuf,
}

impl BackupArgs {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        let store = settings_file::load_store_location(config)?;
        let file = self.file.clone();
        terminal::run_copy_with_progress(move |on_progress| {
            hookonce_store::create_backup(&store, &file, on_progress)
        })
        .await?;
        print_line!("wrote {} ({})", self.file.display(), HumanBytes(self.file.metadata()?.len()));
        Ok(ExitCode::SUCCESS)
    }
}

impl RestoreArgs {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        let settings = Arc::new(settings_file::load_settings(config)?);
        let store_settings = settings.clone();
        let clock = hookonce_store::create_system_clock();
        let restored = terminal::run_copy_with_progress(move |on_progress| {
            hookonce_store::restore_backup(store_settings, &self.file, clock, on_progress)
        })
        .await?;
        let backup_time = format_timestamp(restored.taken_ms);
        print_line!(
            "The store is restored as it was at {backup_time}. Every destination is paused.\n"
        );
        let headings = ["DESTINATION", "OWED THEN", "DEAD OR IN DOUBT", "IF ONE IS SENT AGAIN"];
        let mut rows = vec![headings.map(String::from).to_vec()];
        for (name, outstanding_count, blocked_count) in restored.outstanding_counts {
            let deduplication = match settings.destinations[&name].target {
                DestinationConfig::Sql(_) => "its receipt stops it",
                DestinationConfig::Meta(_) => "Meta drops it only within 48 hours of the first",
                DestinationConfig::Http(_) | DestinationConfig::Pull => {
                    "it has its old id, which the receiver must drop"
                }
            };
            rows.push(vec![
                name,
                outstanding_count.to_string(),
                blocked_count.to_string(),
                deduplication.into(),
            ]);
        }
        print_rows(&rows)?;
        let RecoveryReport { balance_count, foreign_receipt_count } = restored.recovery;
        print_line!("\nBalances brought up to date from receipts: {balance_count}");
        if foreign_receipt_count > 0 {
            print_line!(
                "Receipts that fit no route of these settings, and were left out: {foreign_receipt_count}"
            );
        }
        for route in restored.unverified_routes {
            print_line!(
                "\nRoute {route} has no receipts, so it cannot know of deltas that were sent after the backup.\n\
                 An event that may reverse one is held in doubt. Have the events resent, or load the destination's\n\
                 totals with `hookonce import --route {route}`. Then run `hookonce resume --route {route}`."
            );
        }
        print_line!(
            "\nWhat was pending then may have been delivered since, and will be sent again. What was dead\n\
             or in doubt waits for you again. Outside a `sql` destination, discard again whatever you\n\
             applied by hand since the backup. Events that came later are not in the store: ask the\n\
             senders to send them again.\n\
             Start the gateway, look, and then run `hookonce resume --all`."
        );
        Ok(ExitCode::SUCCESS)
    }
}
