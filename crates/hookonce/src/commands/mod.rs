//! The commands, grouped by subject.

mod actions;
mod check;
mod databases;
mod demo;
mod doctor;
mod filters;
mod listen;
mod payments;
mod providers;
mod queries;
mod sandbox;
mod serve;
mod statement_args;
mod terminal;

use std::path::Path;
use std::process::ExitCode;

use hookonce_core::settings::Settings;

use crate::output::{EXIT_CODE_INCONCLUSIVE, print_json, print_line};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Demonstrate correct handling of duplicate, reordered and forged webhooks
    Demo(demo::DemoArgs),
    /// Run the gateway
    Serve,
    /// Apply the settings file to the running gateway
    Reload,
    /// Check the settings file, also against the store's history, without changing anything
    Check,
    /// Check the settings against the real databases and services, without side effects
    Doctor,
    /// Print the JSON Schema of the settings file
    Schema,
    #[command(flatten)]
    Providers(providers::ProviderCommand),
    /// Pull a destination's deliveries and post them to a local port
    Listen(listen::ListenArgs),
    #[command(flatten)]
    Look(queries::QueryCommand),
    #[command(flatten)]
    Act(actions::ActionCommand),
    #[command(flatten)]
    Databases(databases::DatabaseCommand),
    #[command(flatten)]
    Payments(payments::PaymentCommand),
    /// Run a local mock server for an external service
    #[command(subcommand)]
    Sandbox(sandbox::SandboxCommand),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        match self {
            Command::Demo(demo) => demo.run_command().await,
            Command::Serve => serve::run_gateway(config).await.map(|()| ExitCode::SUCCESS),
            Command::Check => check::check_settings(config).await.map(|()| ExitCode::SUCCESS),
            Command::Reload => serve::reload_settings(config).await.map(|()| ExitCode::SUCCESS),
            Command::Schema => print_json(&Settings::generate_schema()).map(|()| ExitCode::SUCCESS),
            Command::Doctor => doctor::run_checks(config).await,
            Command::Providers(command) => command.run_command(config).await,
            Command::Listen(listen) => listen.run_command(config).await.map(|()| ExitCode::SUCCESS),
            Command::Look(command) => command.run_command(config).await,
            Command::Act(command) => command.run_command(config).await,
            Command::Databases(command) => command.run_command(config).await,
            Command::Payments(command) => command.run_command(config).await,
            Command::Sandbox(service) => service.run_command().await.map(|()| ExitCode::SUCCESS),
            Command::Completions { shell } => {
                let mut cli = <crate::Cli as clap::CommandFactory>::command();
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut cli, "hookonce", &mut script);
                print_line!("{}", String::from_utf8_lossy(&script));
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

/// Maps `Ok(true)` to 0, `Ok(false)` to 1 and an error to 2, so that 1 only means a negative result.
fn to_exit_code(result: anyhow::Result<bool>) -> ExitCode {
    ExitCode::from(result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            EXIT_CODE_INCONCLUSIVE
        },
        |is_passed| u8::from(!is_passed),
    ))
}
