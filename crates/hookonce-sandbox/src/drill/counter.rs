//! Reads the effect count from the user's system.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::{Client, Url};
use tokio::time::{Instant, sleep, timeout};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const COUNT_TIMEOUT: Duration = Duration::from_secs(30);

pub enum EffectCounter {
    /// A URL whose GET response is the count.
    Url(Url),
    /// A shell command that prints the count.
    Command(String),
}

impl EffectCounter {
    pub(super) async fn read_count(&self, client: &Client) -> anyhow::Result<i64> {
        let result = timeout(COUNT_TIMEOUT, self.fetch_count_text(client)).await;
        let text = result.context("the count did not come in time")??;
        text.trim().parse().ok().with_context(|| {
            let prefix: String = text.chars().take(40).collect();
            format!("the count must be a whole number and nothing else, but it is {prefix:?}")
        })
    }

    async fn fetch_count_text(&self, client: &Client) -> anyhow::Result<String> {
        match self {
            EffectCounter::Url(url) => {
                let response_text = async {
                    client.get(url.clone()).send().await?.error_for_status()?.text().await
                };
                response_text
                    .await
                    .map_err(reqwest::Error::without_url)
                    .context("cannot read --count-url")
            }
            EffectCounter::Command(command) => {
                let mut shell = tokio::process::Command::new("sh");
                shell.args(["-c", command]).stdin(Stdio::null()).kill_on_drop(true);
                let output = shell.output().await.context("cannot run --count-command")?;
                let stderr_text = String::from_utf8_lossy(&output.stderr);
                ensure!(output.status.success(), "--count-command failed: {}", stderr_text.trim());
                Ok(String::from_utf8_lossy(&output.stdout).into())
            }
        }
    }

    /// Polls until the count reaches `count_min` or `wait_timeout` elapses. A timeout is not an error.
    pub(super) async fn wait_for_count(
        &self,
        client: &Client,
        count_min: i64,
        wait_timeout: Duration,
    ) -> anyhow::Result<()> {
        let deadline = Instant::now() + wait_timeout;
        while self.read_count(client).await? < count_min && Instant::now() < deadline {
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}
