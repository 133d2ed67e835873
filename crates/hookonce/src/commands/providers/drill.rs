//! `drill`.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use hookonce_core::settings::Period;
use hookonce_sandbox::drill::{self, EffectCounter, REQUESTS_MAX, TrialOutcome};
use reqwest::Url;

use super::sender_args::{self, SenderArgs};
use crate::commands::terminal;
use crate::output::{OutputFormat, escape_control_characters, print_json, print_line};

#[derive(clap::Args)]
pub struct DrillArgs {
    /// Your endpoint. It receives synthetic events, so use a test system
    #[arg(value_parser = sender_args::parse_http_url)]
    url: Url,
    #[command(flatten)]
    sender: SenderArgs,
    /// A URL that responds to GET with the current number of effects
    #[arg(long, value_name = "URL", value_parser = sender_args::parse_http_url)]
    #[arg(required_unless_present = "count_command")]
    count_url: Option<Url>,
    /// Or a shell command that prints that number
    #[arg(long, value_name = "COMMAND", conflicts_with = "count_url")]
    count_command: Option<String>,
    /// An event that your handler processes, with $ID where its id goes [default: the preset's sample]
    #[arg(long, value_name = "FILE")]
    event: Option<PathBuf>,
    /// Also test that an object's older state is ignored [default: if the source has a version]
    #[arg(long)]
    versioned: bool,
    /// The URL that your handler expects to be signed, if it is not the endpoint's
    #[arg(long, value_name = "URL")]
    public_url: Option<String>,
    /// The timeout for a response, and for the effect after it
    #[arg(long, default_value = "5s", value_name = "TIME")]
    wait: Period,
    /// Skip the confirmation prompt before sending to an address that is not local
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    format: OutputFormat,
}

impl DrillArgs {
    pub async fn run_command(self, file: &Path) -> anyhow::Result<bool> {
        let source = self.sender.build_source(file, self.public_url, Some(&self.url))?;
        ensure!(
            source.can_sign(),
            "only this provider has the private key that signs its requests"
        );
        let drill = drill::Drill {
            source: &source,
            sample: sender_args::load_sample(&source, self.event.as_deref())?,
            counter: self.count_url.map_or_else(
                || EffectCounter::Command(self.count_command.unwrap_or_default()),
                EffectCounter::Url,
            ),
            versioned: self.versioned || source.has_version(),
            timeout: self.wait.0,
            url: self.url,
        };
        if !self.yes && !drill::is_local(&drill.url) {
            confirm_remote_url(&drill.url)?;
        }
        let json = self.format.json;
        let outcomes =
            drill.run_trials(|outcome| _ = (!json).then(|| print_outcome(outcome))).await?;
        let failed = outcomes.iter().filter(|outcome| !outcome.findings.is_empty()).count();
        let requests: usize = outcomes.iter().map(|outcome| outcome.requests).sum();
        match failed {
            _ if json => {
                print_json(&serde_json::json!({"holds": failed == 0, "trials": outcomes}))?
            }
            0 => {
                print_line!(
                    "\nThe endpoint held in {} trials ({requests} requests).",
                    outcomes.len()
                )
            }
            _ => print_line!("\nThe endpoint failed {failed} of {} trials.", outcomes.len()),
        }
        Ok(failed == 0)
    }
}

fn confirm_remote_url(url: &Url) -> anyhow::Result<()> {
    let warning = format!(
        "{} is not local. The drill posts up to {REQUESTS_MAX} requests there, and its made-up \
         events have real effects",
        url.host_str().unwrap_or_default()
    );
    ensure!(terminal::is_interactive(), "{warning}; if it is your own test system, add --yes");
    terminal::prompt_for_confirmation(&format!("{warning}. Is it your own test system?"))
}

fn print_outcome(outcome: &TrialOutcome) {
    print_line!("{}  {}", if outcome.findings.is_empty() { "ok  " } else { "FAIL" }, outcome.trial);
    for finding in &outcome.findings {
        print_line!("      seen:  {}", escape_control_characters(&finding.seen));
        print_line!("      cause: {}\n      fix:   {}", finding.cause, finding.fix);
    }
}
