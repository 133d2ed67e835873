//! `listen`.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use hookonce_admin::api::pull::{
    AcknowledgeRequest, LeaseRequest, LeaseResponse, LeasedDeliveryView, ReleaseRequest,
    SettleResponse,
};
use hookonce_core::settings::{Secret, Secrets};
use hookonce_core::source::standard_webhooks::Signer;
use jiff::Timestamp;
use reqwest::Url;
use tokio::task::JoinSet;

use crate::client::{AdminClient, get_root_cause};
use crate::commands::serve::listen_for_shutdown;
use crate::output::{escape_control_characters, print_line};

/// Deliveries leased in one batch belong to different objects, so they can be posted concurrently.
const LEASE_COUNT_MAX: usize = 16;
/// Long enough for a pause in a debugger.
const TIMEOUT_SECONDS: u64 = 60;
const RETRY_DELAY_SECONDS: u64 = 2;

#[derive(clap::Args)]
pub struct ListenArgs {
    /// A `pull` destination
    destination: String,
    /// Where to post: a URL, or a port on this machine such as 3000 or 3000/hooks
    #[arg(value_parser = parse_url_or_port)]
    url: Url,
    /// Sign each request with this whsec_… secret, as an `http` destination would
    #[arg(long, env = "HOOKONCE_LISTEN_SECRET", hide_env_values = true)]
    secret: Option<String>,
    /// The admin URL of a remote gateway. Default: `admin_listen` in the settings
    #[arg(long, requires = "token")]
    gateway: Option<Url>,
    /// That gateway's `app_token`
    #[arg(long, env = "HOOKONCE_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

impl ListenArgs {
    pub async fn run_command(self, file: &Path) -> anyhow::Result<()> {
        let gateway = match self.gateway.clone().zip(self.token.clone()) {
            Some((url, token)) => AdminClient::from_url(url, Secret::new(token))?,
            None => AdminClient::new(file)?,
        };
        let secrets = self.secret.clone().map(|secret| Secrets(vec![Secret::new(secret)]));
        let signer = secrets.as_ref().map(Signer::new).transpose().map_err(anyhow::Error::msg)?;
        let http = hookonce_engine::build_http_client()?;
        let mut stop = Box::pin(listen_for_shutdown()?);
        // An invalid destination or token fails the command. Later errors are treated as a restart and
        // retried.
        let mut leased = Ok(self.lease_deliveries(&gateway, 0).await?);
        eprintln!("posting the deliveries of `{}` to {}", self.destination, self.url);
        loop {
            let forward =
                async { self.forward_deliveries(&gateway, &http, signer.as_ref(), leased?).await };
            if let Err(error) = forward.await {
                eprintln!("{error:#}");
                tokio::time::sleep(Duration::from_secs(RETRY_DELAY_SECONDS)).await;
            }
            leased = tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                leased = self.lease_deliveries(&gateway, 25) => leased,
            };
        }
    }

    async fn lease_deliveries(
        &self,
        gateway: &AdminClient,
        wait_seconds: u64,
    ) -> anyhow::Result<LeaseResponse> {
        let lease_seconds = TIMEOUT_SECONDS + 10;
        let request = LeaseRequest { max: LEASE_COUNT_MAX, wait_seconds, lease_seconds };
        gateway.post_json(&["pull", &self.destination, "lease"], &request).await
    }

    async fn forward_deliveries(
        &self,
        gateway: &AdminClient,
        http: &reqwest::Client,
        signer: Option<&Signer>,
        leased: LeaseResponse,
    ) -> anyhow::Result<()> {
        let mut posts = JoinSet::new();
        for delivery in leased.deliveries {
            let request = self.build_request(http, signer, &delivery);
            posts.spawn(async { (delivery, request.send().await) });
        }
        while let Some(posted) = posts.join_next().await {
            let (delivery, send_result) = posted?;
            let (accepted, result) = match send_result {
                Ok(response) => {
                    (response.status().is_success(), format!("HTTP {}", response.status()))
                }
                Err(error) => (false, get_root_cause(error)),
            };
            let header = |name| {
                escape_control_characters(delivery.headers.get(name).map_or("-", String::as_str))
            };
            print_line!(
                "{}  {}  {result}",
                header("hookonce-event-type"),
                header("hookonce-event-id")
            );
            let name = &*self.destination;
            let leases = vec![delivery.lease];
            let _: SettleResponse = if accepted {
                gateway.post_json(&["pull", name, "ack"], &AcknowledgeRequest { leases }).await?
            } else {
                let release = ReleaseRequest {
                    leases,
                    delay_seconds: RETRY_DELAY_SECONDS,
                    error: Some(result),
                };
                gateway.post_json(&["pull", name, "release"], &release).await?
            };
        }
        Ok(())
    }

    fn build_request(
        &self,
        http: &reqwest::Client,
        signer: Option<&Signer>,
        delivery: &LeasedDeliveryView,
    ) -> reqwest::RequestBuilder {
        let mut request = http.post(self.url.clone()).timeout(Duration::from_secs(TIMEOUT_SECONDS));
        for (name, value) in &delivery.headers {
            request = request.header(name, value);
        }
        if let Some(signer) = signer {
            let now = Timestamp::now().as_second();
            let signature = signer.sign_message(&delivery.id, now, delivery.body.as_bytes());
            request =
                request.header("webhook-timestamp", now).header("webhook-signature", signature);
        }
        request.body(delivery.body.clone())
    }
}

fn parse_url_or_port(text: &str) -> anyhow::Result<Url> {
    let is_port = text.split('/').next().is_some_and(|port| port.parse::<u16>().is_ok());
    let url = match () {
        () if is_port => format!("http://localhost:{text}"),
        () if text.contains("://") => text.into(),
        () => format!("http://{text}"),
    };
    url.parse().context("write a URL or a port")
}
