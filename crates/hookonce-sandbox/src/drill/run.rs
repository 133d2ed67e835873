//! Counts the effects of each trial, and compares them with the expected count.

use std::time::Duration;

use anyhow::bail;
use hookonce_core::source::SignedWebhook;
use tokio::time::{Instant, sleep};

use super::advice::{Advice, REJECTED_DUPLICATE, build_finding};
use super::endpoint::{DrillEndpoint, EndpointResponse};
use super::{Drill, TrialOutcome};

/// The minimum wait for surplus effects after the expected ones have occurred.
const QUIET_PERIOD_MIN: Duration = Duration::from_millis(250);

pub struct DrillRun<'a> {
    pub drill: &'a Drill<'a>,
    pub endpoint: &'a DrillEndpoint<'a>,
    effect_count: i64,
    /// The number of effects that one valid event causes.
    pub effects_per_event: i64,
    quiet_period: Duration,
    report: &'a mut dyn FnMut(&TrialOutcome),
    pub outcomes: Vec<TrialOutcome>,
}

pub struct Trial {
    pub name: &'static str,
    /// How many of its events must have an effect.
    pub event_count: i64,
    /// The advice for more effects than expected.
    pub surplus_advice: Advice,
    /// The advice for fewer effects than expected.
    pub shortfall_advice: Advice,
}

impl<'a> DrillRun<'a> {
    pub async fn start_run(
        drill: &'a Drill<'a>,
        endpoint: &'a DrillEndpoint<'a>,
        report: &'a mut dyn FnMut(&TrialOutcome),
    ) -> anyhow::Result<DrillRun<'a>> {
        let count = drill.counter.read_count(&endpoint.client).await?;
        let outcomes = Vec::new();
        Ok(DrillRun {
            drill,
            endpoint,
            effect_count: count,
            effects_per_event: 1,
            quiet_period: QUIET_PERIOD_MIN,
            report,
            outcomes,
        })
    }

    /// Sends one valid `request` to measure `effects_per_event` and the latency of an effect.
    pub async fn run_baseline_trial(&mut self, request: &SignedWebhook) -> anyhow::Result<()> {
        match self.endpoint.send_request(request).await {
            Ok(status) if status.is_success() => {}
            Ok(status) => {
                bail!("a genuine event was answered {status}; check the URL, provider and secret")
            }
            Err(reason) => bail!("a genuine event could not be sent: {reason}"),
        }
        let response_time = Instant::now();
        self.drill
            .counter
            .wait_for_count(&self.endpoint.client, self.effect_count + 1, self.drill.timeout)
            .await?;
        self.quiet_period =
            (response_time.elapsed() * 2).min(self.drill.timeout).max(QUIET_PERIOD_MIN);
        self.effects_per_event = self.count_new_effects(0).await?;
        if self.effects_per_event < 1 {
            bail!(
                "a genuine event was accepted, but the count did not rise. If your handler ignores \
                 the sample, give it an event that it acts on with --event; if it is slow, raise --wait"
            );
        }
        let effects = self.effects_per_event;
        let trial = "one genuine event";
        self.record_outcome(TrialOutcome {
            trial,
            requests: 1,
            effects,
            effects_expected: effects,
            findings: vec![],
        });
        Ok(())
    }

    pub async fn run_sequential_trial(
        &mut self,
        trial: Trial,
        requests: &[SignedWebhook],
    ) -> anyhow::Result<()> {
        let mut responses = Vec::new();
        for request in requests {
            responses.push(self.endpoint.send_request(request).await);
        }
        self.evaluate_trial(trial, &responses, 0).await
    }

    /// Records the outcome of `trial`. `unchecked_count` is the number of additional requests whose
    /// responses are ignored.
    pub async fn evaluate_trial(
        &mut self,
        trial: Trial,
        responses: &[EndpointResponse],
        unchecked_count: usize,
    ) -> anyhow::Result<()> {
        let expected = trial.event_count * self.effects_per_event;
        let effects = self.count_new_effects(expected).await?;
        let mut findings = Vec::new();
        if effects != expected {
            let advice =
                if effects > expected { trial.surplus_advice } else { trial.shortfall_advice };
            findings.push(build_finding(
                format!("the count rose by {effects}, not {expected}"),
                advice,
            ));
        }
        let failures = responses.iter().filter_map(|response| match response {
            Ok(status) => (!status.is_success()).then(|| status.to_string()),
            Err(reason) => Some(reason.clone()),
        });
        if let failures @ [first, ..] = &failures.collect::<Vec<_>>()[..] {
            let observation =
                format!("{} of {} got no 2xx: {first}", failures.len(), responses.len());
            findings.push(build_finding(observation, REJECTED_DUPLICATE));
        }
        let requests = responses.len() + unchecked_count;
        self.record_outcome(TrialOutcome {
            trial: trial.name,
            requests,
            effects,
            effects_expected: expected,
            findings,
        });
        Ok(())
    }

    /// Returns the number of new effects, after waiting for `expected` and then for `quiet_period`.
    pub async fn count_new_effects(&mut self, expected: i64) -> anyhow::Result<i64> {
        let counter = &self.drill.counter;
        let client = &self.endpoint.client;
        counter.wait_for_count(client, self.effect_count + expected, self.drill.timeout).await?;
        sleep(self.quiet_period).await;
        let previous_count =
            std::mem::replace(&mut self.effect_count, counter.read_count(client).await?);
        Ok(self.effect_count - previous_count)
    }

    pub fn record_outcome(&mut self, outcome: TrialOutcome) {
        (self.report)(&outcome);
        self.outcomes.push(outcome);
    }

    /// Returns the advice of the exact-duplicate trial if it had surplus effects, since later trials then
    /// fail for the same reason. Otherwise returns `advice`.
    pub fn select_duplicate_advice(&self, advice: Advice) -> Advice {
        self.find_surplus_advice("the same request again").unwrap_or(advice)
    }

    /// The advice that an earlier trial gave for surplus effects.
    pub fn find_surplus_advice(&self, trial: &str) -> Option<Advice> {
        let outcome = self
            .outcomes
            .iter()
            .find(|outcome| outcome.trial == trial && outcome.effects > outcome.effects_expected)?;
        outcome.findings.first().map(|finding| (finding.cause, finding.fix))
    }
}
