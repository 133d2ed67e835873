//! Operator actions.

mod backup;
mod bulk;
mod deliveries;
mod events;
mod repair;

use std::path::Path;
use std::process::ExitCode;

use hookonce_admin::api::destinations::{DestinationView, ResumeResponse};
use hookonce_admin::api::{ApiPage, EmptyBody};

use crate::client::AdminClient;
use crate::output::print_line;

#[derive(clap::Subcommand)]
pub enum ActionCommand {
    /// Retry outstanding deliveries now
    Retry(deliveries::RetryArgs),
    /// Resend deliveries with the same ids
    Replay(deliveries::ReplayArgs),
    /// Discard deliveries without sending them
    Discard(deliveries::DiscardArgs),
    /// Route stored or quarantined events again, after a fix or through a new route
    Reroute(events::RerouteArgs),
    /// Pause a destination's deliveries
    Pause(PauseArgs),
    /// Resume a destination's deliveries
    Resume(ResumeArgs),
    /// Reapply delivered effects that are missing from a `sql` destination's database
    Repair(repair::RepairArgs),
    /// Erase a person's stored data, except the deduplication keys
    Erase(events::EraseArgs),
    /// Write the whole store to one file, also while the gateway runs
    Backup(backup::BackupArgs),
    /// Create a new store from a backup, with every destination paused
    Restore(backup::RestoreArgs),
}

impl ActionCommand {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        match self {
            ActionCommand::Retry(retry) => retry.run_command(config).await,
            ActionCommand::Replay(replay) => replay.run_command(config).await,
            ActionCommand::Discard(discard) => discard.run_command(config).await,
            ActionCommand::Reroute(reroute) => reroute.run_command(config).await,
            ActionCommand::Pause(pause) => pause.run_command(config).await,
            ActionCommand::Resume(resume) => resume.run_command(config).await,
            ActionCommand::Repair(repair) => repair.run_command(config).await,
            ActionCommand::Erase(erase) => erase.run_command(config).await,
            ActionCommand::Backup(backup) => backup.run_command(config).await,
            ActionCommand::Restore(restore) => restore.run_command(config).await,
        }
    }
}

#[derive(clap::Args)]
pub struct PauseArgs {
    #[arg(required_unless_present = "all")]
    destinations: Vec<String>,
    /// Every destination
    #[arg(long, conflicts_with = "destinations")]
    all: bool,
}

#[derive(clap::Args)]
pub struct ResumeArgs {
    #[arg(required_unless_present_any = ["all", "route"])]
    destinations: Vec<String>,
    /// Every destination
    #[arg(long, conflicts_with = "destinations")]
    all: bool,
    /// Accept this `balance` route's totals, which a restore could not verify
    #[arg(long)]
    route: Vec<String>,
}

impl PauseArgs {
    async fn run_command(mut self, config: &Path) -> anyhow::Result<ExitCode> {
        let client = AdminClient::new(config)?;
        if self.all {
            self.destinations
                .extend(list_destinations(&client).await?.into_iter().map(|it| it.name));
        }
        for name in &self.destinations {
            let EmptyBody {} =
                client.post_json(&["destinations", name, "pause"], &EmptyBody {}).await?;
            print_line!("{name} is paused");
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl ResumeArgs {
    async fn run_command(mut self, config: &Path) -> anyhow::Result<ExitCode> {
        let client = AdminClient::new(config)?;
        let mut exit_code = ExitCode::SUCCESS;
        let destinations = if self.all { list_destinations(&client).await? } else { Vec::new() };
        for DestinationView { name, paused, database_behind, .. } in destinations {
            // Resuming would accept a database with missing effects, so that requires an explicit name.
            match paused.filter(|_| database_behind) {
                Some(reason) => {
                    eprintln!("{name} stays paused: {reason}");
                    exit_code = ExitCode::FAILURE;
                }
                None => self.destinations.push(name),
            }
        }
        for name in self.destinations {
            let resumed: ResumeResponse =
                client.post_json(&["destinations", &name, "resume"], &EmptyBody {}).await?;
            print_line!("{name} is resumed");
            if resumed.accepted_database {
                print_line!(
                    "  Its database lacked delivered effects, which now count as present, so their reversals will be charged.\n  \
                     If that is wrong, run `hookonce repair {name} --since TIME`."
                );
            }
        }
        for name in &self.route {
            let EmptyBody {} = client.post_json(&["routes", name, "resume"], &EmptyBody {}).await?;
            print_line!("the totals of route {name} are accepted");
        }
        Ok(exit_code)
    }
}

async fn list_destinations(client: &AdminClient) -> anyhow::Result<Vec<DestinationView>> {
    Ok(client.get_json::<ApiPage<DestinationView>>(&["destinations"], &EmptyBody {}).await?.items)
}
