//! `sandbox meta`.

use std::net::SocketAddr;

use hookonce_sandbox::meta;

use crate::output::print_line;

#[derive(clap::Args)]
pub struct SandboxMetaArgs {
    /// The address of the mock API and its control endpoints
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9102")]
    listen: SocketAddr,
    #[command(flatten)]
    options: meta::MetaOptions,
}

impl SandboxMetaArgs {
    pub async fn run_command(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let meta = meta::MetaMock::start_server(self.listen, self.options).await?;
        print_line!(
            r#"A stand-in for Meta is listening. Give your destination: api_url = "{}"
  GET  /sandbox/tally    what Events Manager would count
  GET  /sandbox/events   every copy that arrived
  POST /sandbox/options  {{"dedupe": "keep-first"}} changes any option
  POST /sandbox/faults   ["throttle", "store_then_hang"] spoils the next requests"#,
            meta.url()
        );
        stop.await;
        Ok(())
    }
}
