//! `repair`: lists the effects missing from a database, confirms, and applies them.

use std::path::Path;
use std::process::ExitCode;

use hookonce_admin::api::TimeArgument;
use hookonce_admin::api::repair::{RepairRequest, RepairResult};

use super::bulk::BulkActionArgs;
use crate::client::AdminClient;
use crate::output::{print_json, print_line};

const COLUMNS: [&str; 6] = ["seq", "route", "key", "delta", "changed_at", "reason"];

#[derive(clap::Args)]
pub struct RepairArgs {
    /// A `sql` destination
    destination: String,
    /// Only effects delivered at or after this time, such as 2027-01-04T09:30, or 2h for two hours ago
    /// [default: since `resume` last accepted the database]
    #[arg(long)]
    since: Option<TimeArgument>,
    #[command(flatten)]
    manner: BulkActionArgs,
}

impl RepairArgs {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        let client = AdminClient::new(config)?;
        let path = ["destinations", &self.destination, "repair"];
        if !self.manner.yes {
            let request = RepairRequest { since: self.since, preview: true };
            let preview: RepairResult = client.post_long_operation(&path, &request).await?;
            self.print_result(&preview, "would be applied")?;
            if self.manner.preview {
                return Ok(ExitCode::SUCCESS);
            }
            let question =
                format!("apply {} effects to {}", preview.rebuilt_count, self.destination);
            self.manner.request_confirmation(&question, preview.rebuilt_count)?;
        }
        let request = RepairRequest { since: self.since, preview: false };
        let result: RepairResult = client.post_long_operation(&path, &request).await?;
        self.print_result(&result, "were applied")?;
        Ok(if result.has_unrebuildable() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    fn print_result(&self, result: &RepairResult, verb_phrase: &str) -> anyhow::Result<()> {
        let format = self.manner.format;
        if format.json {
            return print_json(result);
        }
        print_line!("{} effects that the database lacks {verb_phrase}.", result.rebuilt_count);
        if !result.rebuilt.is_empty() {
            format.print_table(&result.rebuilt, &COLUMNS[..COLUMNS.len() - 1])?;
        }
        if !result.unrebuildable.is_empty() {
            print_line!("\n{} cannot be rebuilt:", result.unrebuildable.len());
            format.print_table(&result.unrebuildable, &COLUMNS)?;
        }
        if !result.hand_applied.is_empty() {
            print_line!(
                "\nThese were applied by hand and are left alone, so check that the tables have them:"
            );
            format.print_table(&result.hand_applied, &COLUMNS[..COLUMNS.len() - 1])?;
        }
        if result.pruned_count > 0 {
            print_line!(
                "\n{} older deliveries have been pruned, so they cannot be compared or rebuilt.",
                result.pruned_count
            );
        }
        if result.lacks_unrecorded {
            print_line!(
                "\nThe store once lost deliveries and kept only their totals, so those cannot be rebuilt. Run `hookonce reconcile`."
            );
        }
        if result.earlier_count > 0 {
            print_line!("\n{} more are lacking from before --since.", result.earlier_count);
        }
        let name = &self.destination;
        if result.resumed {
            print_line!("\n{name} lacks nothing, and is no longer paused for its database.");
        } else if result.has_unrebuildable() || result.earlier_count > 0 {
            print_line!(
                "Once the tables are right, `hookonce resume {name}` accepts the database as it is."
            );
        }
        Ok(())
    }
}
