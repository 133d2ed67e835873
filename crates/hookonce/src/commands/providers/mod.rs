//! The commands that work with presets.

mod drill;
mod init;
mod list;
mod placeholders;
mod recipe;
mod send;
mod sender_args;
mod settings_draft;
mod verify;

use std::path::Path;
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum ProviderCommand {
    /// Write a commented settings file that works as it is
    Init(init::InitArgs),
    /// Post a correctly signed sample, or a file, to a source. Routes process it as a real event
    Send(send::SendArgs),
    /// Check one request's signature, and explain a failure
    Verify(verify::VerifyArgs),
    /// List the presets, or print one
    Providers(list::ProvidersArgs),
    /// Test your own endpoint with duplicate and forged requests
    Drill(drill::DrillArgs),
}

impl ProviderCommand {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        match self {
            ProviderCommand::Init(command) => {
                command.run_command(config).map(|()| ExitCode::SUCCESS)
            }
            ProviderCommand::Send(command) => command.run_command(config).await,
            ProviderCommand::Verify(command) => command.run_command(config),
            ProviderCommand::Providers(command) => {
                command.run_command().map(|()| ExitCode::SUCCESS)
            }
            ProviderCommand::Drill(command) => {
                Ok(super::to_exit_code(command.run_command(config).await))
            }
        }
    }
}
