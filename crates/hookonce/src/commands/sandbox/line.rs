//! `sandbox line`.

use std::net::SocketAddr;

use hookonce_sandbox::line;

use crate::output::print_line;

#[derive(clap::Args)]
pub struct SandboxLineArgs {
    /// The address of the mock API and its control endpoints
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9101")]
    listen: SocketAddr,
    #[command(flatten)]
    options: line::LineOptions,
}

impl SandboxLineArgs {
    pub async fn run_command(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let line = line::LineMock::start_server(self.listen, self.options).await?;
        print_line!(
            r#"A stand-in for LINE listens at {}
  POST /sandbox/send      {{"events": […], "oddities": true}} sends them to --webhook-url
  POST /sandbox/options   {{"redelivery_ms": [1000]}} changes any option
  POST /sandbox/faults    ["accept_then_fail", "rate_limit", "monthly_limit"] spoils a bot's next calls
  GET  /sandbox/messages  what the bot has replied and pushed"#,
            line.url()
        );
        stop.await;
        Ok(())
    }
}
