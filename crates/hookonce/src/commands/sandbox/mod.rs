//! `sandbox`: local mock servers for external services.

mod line;
mod meta;
mod paygate;

use super::serve::listen_for_shutdown;

#[derive(clap::Subcommand)]
pub enum SandboxCommand {
    /// The payment gateway: simulates deposits and withdrawals from scripts
    Paygate(paygate::SandboxPaygateArgs),
    /// LINE: sends signed webhooks, and receives a bot's replies
    Line(line::SandboxLineArgs),
    /// Meta's Conversions API: checks and counts events
    Meta(meta::SandboxMetaArgs),
}

impl SandboxCommand {
    pub async fn run_command(self) -> anyhow::Result<()> {
        let stop = listen_for_shutdown()?;
        match self {
            SandboxCommand::Paygate(paygate) => paygate.run_command(stop).await,
            SandboxCommand::Line(line) => line.run_command(stop).await,
            SandboxCommand::Meta(meta) => meta.run_command(stop).await,
        }
    }
}
