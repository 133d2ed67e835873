//! Tests a webhook endpoint with the duplicate and forged requests that occur in production traffic.

mod advice;
mod counter;
mod endpoint;
mod run;
mod trials;

use std::net::IpAddr;
use std::time::Duration;

use hookonce_core::source::{SampleTemplate, Source};
use reqwest::Url;
use serde::Serialize;

pub use self::counter::EffectCounter;
use self::endpoint::DrillEndpoint;
pub use self::trials::REQUESTS_MAX;

pub struct Drill<'a> {
    pub url: Url,
    /// The source whose requests are simulated.
    pub source: &'a Source,
    pub sample: SampleTemplate,
    pub counter: EffectCounter,
    /// Whether the endpoint must ignore an object's older state.
    pub versioned: bool,
    /// The timeout for a response, and for the effect that follows it.
    pub timeout: Duration,
}

/// The result of one trial.
#[derive(Debug, Serialize)]
pub struct TrialOutcome {
    pub trial: &'static str,
    pub requests: usize,
    pub effects: i64,
    pub effects_expected: i64,
    pub findings: Vec<TrialFinding>,
}

#[derive(Debug, Serialize)]
pub struct TrialFinding {
    pub seen: String,
    pub cause: &'static str,
    pub fix: &'static str,
}

impl Drill<'_> {
    /// Runs the trials sequentially, and calls `report` after each. The endpoint passes if no trial has a
    /// finding. An error means that the drill was inconclusive.
    pub async fn run_trials(
        &self,
        report: impl FnMut(&TrialOutcome),
    ) -> anyhow::Result<Vec<TrialOutcome>> {
        trials::run_trials(self, &DrillEndpoint::new(self)?, report).await
    }
}

/// Whether the host of `url` is `localhost` or a loopback address. Performs no DNS lookup.
pub fn is_local(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_local() {
        let local = |url: &str| is_local(&url.parse().unwrap());
        assert!(
            ["http://localhost:3000", "http://127.0.0.2", "http://[::1]/"].into_iter().all(local)
        );
        let others =
            ["http://localhost.example", "http://127.0.0.1@shop.example", "http://192.0.2.1"];
        assert!(!others.into_iter().any(local));
    }
}
