//! `status`.

use std::process::ExitCode;

use hookonce_admin::api::destinations::DestinationView;
use hookonce_admin::api::rollout::RolloutView;
use hookonce_admin::api::{ApiPage, EmptyBody};
use hookonce_engine::maintenance::alerts::ActiveAlert;
use serde_json::json;

use crate::client::AdminClient;
use crate::output::{OutputFormat, escape_control_characters, print_json, print_line};

/// Distinct from 1 (error) and 2 (usage error), so that a monitor can distinguish them.
const EXIT_CODE_NEEDS_ATTENTION: u8 = 3;

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Exit with 3 if anything needs attention
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    format: OutputFormat,
}

impl StatusArgs {
    pub async fn run_command(self, client: &AdminClient) -> anyhow::Result<ExitCode> {
        let destinations: ApiPage<DestinationView> =
            client.get_json(&["destinations"], &EmptyBody {}).await?;
        let attention: ApiPage<ActiveAlert> =
            client.get_json(&["attention"], &EmptyBody {}).await?;
        let rollout: ApiPage<RolloutView> = client.get_json(&["rollout"], &EmptyBody {}).await?;
        let destinations = destinations.items;
        let attention = attention.items;
        let rollout = rollout.items;
        let exit_code = ExitCode::from(if self.check && !attention.is_empty() {
            EXIT_CODE_NEEDS_ATTENTION
        } else {
            0
        });
        if self.format.json {
            let report =
                json!({"destinations": destinations, "attention": attention, "rollout": rollout});
            return print_json(&report).map(|()| exit_code);
        }
        let columns = ["name", "type", "state", "pending", "dead", "in_doubt", "delivered"];
        self.format.print_table(&destinations, &columns)?;
        print_line!(
            "\n{}",
            if attention.is_empty() { "Nothing needs attention." } else { "Needs attention:" }
        );
        attention.iter().for_each(|attention| {
            print_line!("  {}", escape_control_characters(&attention.message))
        });
        for gate in rollout {
            let rate =
                gate.under_review_percent.map(|rate| format!(" ({rate}%)")).unwrap_or_default();
            print_line!("\nRollout of {}: {}, as {}", gate.source, gate.verdict, gate.reason);
            print_line!(
                "  under_review: {} of {} deposits{rate}",
                gate.under_review,
                gate.deposits
            );
            print_line!("  matching days in a row: {}", gate.matching_days);
        }
        Ok(exit_code)
    }
}
