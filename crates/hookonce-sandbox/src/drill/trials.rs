//! The drill's trials: the requests of each, and its expected effects.

use anyhow::bail;
use futures_util::future::join_all;
use hookonce_core::source::SampleEvent;
use jiff::Timestamp;

use super::advice::*;
use super::endpoint::DrillEndpoint;
use super::run::{DrillRun, Trial};
use super::{Drill, TrialOutcome};

/// A race condition shows only intermittently, so the trial runs this many times.
const RACE_COUNT: usize = 5;
const COPIES_PER_RACE: usize = 8;
/// The maximum number of requests that the drill posts to the endpoint.
pub const REQUESTS_MAX: usize = RACE_COUNT * COPIES_PER_RACE + 15;
pub async fn run_trials(
    drill: &Drill<'_>,
    endpoint: &DrillEndpoint<'_>,
    mut report: impl FnMut(&TrialOutcome),
) -> anyhow::Result<Vec<TrialOutcome>> {
    let [first_request, second_request] = [generate_event(), generate_event()]
        .map(|event| endpoint.build_valid_request(&[event], false));
    if endpoint.is_duplicate(&first_request?, &second_request?) {
        bail!("every event made from --event would be the same one; write $ID where its id goes");
    }
    let mut run = DrillRun::start_run(drill, endpoint, &mut report).await?;
    run.run_duplicate_trials().await?;
    run.run_race_trial().await?;
    run.run_disconnect_trial().await?;
    run.run_regrouped_batch_trial().await?;
    run.run_forgery_trials().await?;
    run.run_stale_state_trial().await?;
    Ok(run.outcomes)
}

impl DrillRun<'_> {
    async fn run_duplicate_trials(&mut self) -> anyhow::Result<()> {
        let event = generate_event();
        let request = self.endpoint.build_valid_request(&[event], false)?;
        self.run_baseline_trial(&request).await?;

        let trial = |name, surplus| Trial {
            name,
            event_count: 0,
            surplus_advice: surplus,
            shortfall_advice: LOST_EVENT,
        };
        self.run_sequential_trial(trial("the same request again", NO_DEDUPE), &[request]).await?;
        let redelivery = self.endpoint.build_valid_request(&[event], true)?;
        self.run_sequential_trial(
            trial("a redelivery", self.select_duplicate_advice(BODY_KEY)),
            &[redelivery],
        )
        .await?;
        self.run_same_body_trial(event).await
    }

    /// If the id is only in a signed header, new events can have the same body as `event`. Sends two: one
    /// identical, and one with a trailing space. A handler keyed on the id accepts both, one keyed on body
    /// fields accepts neither, and one keyed on a body hash accepts only the second.
    async fn run_same_body_trial(&mut self, event: SampleEvent) -> anyhow::Result<()> {
        let copy_with_new_id = || SampleEvent { id: fastrand::u64(..), ..event };
        let same_body_request = self.endpoint.build_valid_request(&[copy_with_new_id()], false)?;
        if same_body_request.body != self.endpoint.build_valid_request(&[event], false)?.body
            || self.endpoint.is_duplicate(
                &same_body_request,
                &self.endpoint.build_valid_request(&[event], false)?,
            )
        {
            return Ok(());
        }
        let mut effects = [0; 2];
        for (effects, request) in effects
            .iter_mut()
            .zip([same_body_request, self.endpoint.build_padded_request(copy_with_new_id())?])
        {
            let _ = self.endpoint.send_request(&request).await;
            *effects = self.count_new_effects(self.effects_per_event).await?;
        }
        let body_hash_finding =
            build_finding("a new id was ignored, until a space was added".into(), BODY_KEY);
        self.record_outcome(TrialOutcome {
            trial: "another event with the same body",
            requests: 2,
            effects: effects[0] + effects[1],
            effects_expected: 2 * effects[1],
            findings: Vec::from_iter((effects[0] < effects[1]).then_some(body_hash_finding)),
        });
        Ok(())
    }

    async fn run_race_trial(&mut self) -> anyhow::Result<()> {
        let mut responses = Vec::new();
        for _ in 0..RACE_COUNT {
            let request = self.endpoint.build_valid_request(&[generate_event()], false)?;
            responses.extend(
                join_all((0..COPIES_PER_RACE).map(|_| self.endpoint.send_request(&request))).await,
            );
        }
        let name = "copies in parallel";
        let surplus = self.select_duplicate_advice(RACE);
        self.evaluate_trial(
            Trial {
                name,
                event_count: RACE_COUNT as i64,
                surplus_advice: surplus,
                shortfall_advice: LOST_EVENT,
            },
            &responses,
            0,
        )
        .await
    }

    async fn run_disconnect_trial(&mut self) -> anyhow::Result<()> {
        let event = generate_event();
        self.endpoint
            .send_and_disconnect(&self.endpoint.build_valid_request(&[event], false)?)
            .await;
        let response =
            self.endpoint.send_request(&self.endpoint.build_valid_request(&[event], true)?).await;
        let name = "a redelivery after hanging up early";
        let surplus = self.find_surplus_advice("a redelivery").unwrap_or(RACE);
        self.evaluate_trial(
            Trial { name, event_count: 1, surplus_advice: surplus, shortfall_advice: LOST_EVENT },
            &[response],
            1,
        )
        .await
    }

    async fn run_regrouped_batch_trial(&mut self) -> anyhow::Result<()> {
        if !self.drill.sample.has_batch_template() {
            return Ok(());
        }
        let [a, b, c, d] = [generate_event(), generate_event(), generate_event(), generate_event()];
        let requests = [
            self.endpoint.build_valid_request(&[a, b], false)?,
            self.endpoint.build_valid_request(&[b, c, a, d], true)?,
        ];
        let surplus = self.select_duplicate_advice(BODY_KEY);
        let shortfall = PARTIAL_BATCH;
        self.run_sequential_trial(
            Trial {
                name: "a regrouped batch",
                event_count: 4,
                surplus_advice: surplus,
                shortfall_advice: shortfall,
            },
            &requests,
        )
        .await
    }

    /// The response status is not checked, because some handlers respond 200 to a request that they reject.
    async fn run_forgery_trials(&mut self) -> anyhow::Result<()> {
        for (name, request) in [
            ("a forged request", self.endpoint.build_forged_request(generate_event())?),
            ("an unsigned request", self.endpoint.build_unsigned_request(generate_event())?),
        ] {
            let _ = self.endpoint.send_request(&request).await;
            self.evaluate_trial(
                Trial {
                    name,
                    event_count: 0,
                    surplus_advice: UNVERIFIED,
                    shortfall_advice: LOST_EVENT,
                },
                &[],
                1,
            )
            .await?;
        }
        Ok(())
    }

    async fn run_stale_state_trial(&mut self) -> anyhow::Result<()> {
        if !self.drill.versioned {
            return Ok(());
        }
        let new = generate_event();
        let time = Timestamp::from_second(new.time.as_second() - 60)?;
        let old = SampleEvent { id: fastrand::u64(..), time, ..new };
        let requests = [
            self.endpoint.build_valid_request(&[new], false)?,
            self.endpoint.build_valid_request(&[old], false)?,
        ];
        let name = "an old state after a newer one";
        self.run_sequential_trial(
            Trial {
                name,
                event_count: 1,
                surplus_advice: STALE_STATE,
                shortfall_advice: LOST_EVENT,
            },
            &requests,
        )
        .await
    }
}

fn generate_event() -> SampleEvent {
    SampleEvent { id: fastrand::u64(..), object: fastrand::u64(..), time: Timestamp::now() }
}
