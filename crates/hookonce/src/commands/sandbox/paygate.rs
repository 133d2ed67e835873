//! `sandbox paygate`, and the commands that control a running instance.

use std::net::SocketAddr;

use anyhow::{Context, bail};
use hookonce_core::settings::Period;
use hookonce_sandbox::paygate::{
    self, ControlCommand, DEFAULT_API_KEY, DEFAULT_API_SECRET, DEFAULT_RETRY_DELAYS, PaygateOptions,
};

use crate::client::to_connect_address;
use crate::output::{escape_control_characters, print_json, print_line};

#[derive(clap::Args)]
pub struct SandboxPaygateArgs {
    /// The listen address. With a subcommand, the address of the sandbox to control
    #[arg(long, global = true, value_name = "ADDR", default_value = "127.0.0.1:9100")]
    listen: SocketAddr,
    /// The webhook URL, such as http://127.0.0.1:8080/in/pay. Without it, webhooks are queued
    #[arg(long, value_name = "URL")]
    webhook_url: Option<String>,
    #[arg(long, default_value = DEFAULT_API_KEY)]
    api_key: String,
    #[arg(long, default_value = DEFAULT_API_SECRET)]
    api_secret: String,
    /// The delays between a webhook's attempts
    #[arg(long, value_name = "TIME,…", value_delimiter = ',', default_value = DEFAULT_RETRY_DELAYS)]
    retry_waits: Vec<Period>,
    /// Duplicate, delay and reorder webhooks and drop responses, with this random seed
    #[arg(long)]
    seed: Option<u64>,
    /// Give each order that has no script a random lifecycle
    #[arg(long)]
    random_lives: bool,
    #[command(subcommand)]
    control: Option<ControlCommand>,
}

impl SandboxPaygateArgs {
    pub async fn run_command(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let SandboxPaygateArgs {
            listen,
            webhook_url,
            api_key,
            api_secret,
            retry_waits,
            seed,
            random_lives,
            control,
        } = self;
        if let Some(control) = control {
            return tokio::select! {
                result = send_control_command(to_connect_address(listen), &control) => result,
                () = stop => bail!("interrupted"),
            };
        }
        let webhooks = match &webhook_url {
            Some(url) => format!("Webhooks go to {url}."),
            None => "Webhooks wait until `hookonce sandbox paygate webhook-url URL`.".into(),
        };
        let credentials = format!("PAY_API_KEY={api_key} PAY_API_SECRET={api_secret}");
        let options = PaygateOptions {
            listen,
            api_key,
            api_secret,
            webhook_url,
            retry_delays: retry_waits,
            seed,
            random_lifecycles: random_lives,
        };
        let sandbox = paygate::PaygateMock::start_server(options).await?;
        print_line!(
            "A stand-in for the payment gateway is listening. It moves no money.
  export PAY_API_URL={} {credentials}
{webhooks}
`hookonce sandbox paygate --help` lists the commands that steer it.",
            sandbox.url()
        );
        stop.await;
        Ok(())
    }
}

async fn send_control_command(address: SocketAddr, control: &ControlCommand) -> anyhow::Result<()> {
    let request =
        hookonce_engine::build_http_client()?.post(format!("http://{address}/sandbox/control"));
    let describe_unreachable = || {
        format!(
            "no sandbox answers at {address}; start `hookonce sandbox paygate`, or give its --listen"
        )
    };
    let response = request.json(control).send().await.ok().with_context(describe_unreachable)?;
    let succeeded = response.status().is_success();
    let body: serde_json::Value = response.json().await.ok().with_context(describe_unreachable)?;
    if !succeeded {
        bail!(
            body["error"]["message"]
                .as_str()
                .map_or_else(describe_unreachable, escape_control_characters)
        );
    }
    print_json(&body)
}
