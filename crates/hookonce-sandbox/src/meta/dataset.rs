use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::validation::{self, MetaValidationError, TOO_OLD_SUBCODE, build_validation_error};
use super::{InvalidBatchMode, MetaDedupeMode, MetaFault, MetaOptions};
use crate::mock_server::{STORED_COUNT_MAX, WallClock};

const DEDUPE_SECONDS: i64 = 48 * 3600;

/// One stored copy of an event.
#[derive(Clone, Debug, Serialize)]
pub struct MetaStoredEvent {
    pub event_name: String,
    pub event_id: Option<String>,
    /// Whether an event with this name and id was first received in the preceding 48 hours.
    pub is_repeat: bool,
    /// The event's raw JSON.
    pub event: Box<RawValue>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct MetaCounters {
    pub requests: usize,
    pub largest_batch: usize,
    pub throttled: usize,
    pub unauthorised: usize,
    pub replies_lost: usize,
    /// The count that Events Manager would show for each event name, under the current `dedupe` mode.
    /// Includes test events.
    pub counted: BTreeMap<String, usize>,
}

pub struct Dataset {
    pub options: MetaOptions,
    pub faults: VecDeque<MetaFault>,
    pub received: Vec<MetaStoredEvent>,
    pub counters: MetaCounters,
    first_seen: HashMap<(String, String), i64>,
    rejected_events: HashSet<String>,
    random: fastrand::Rng,
    clock: WallClock,
}

impl Dataset {
    pub fn new(options: MetaOptions, clock: WallClock) -> Self {
        Self {
            random: fastrand::Rng::with_seed(options.seed),
            options,
            clock,
            faults: VecDeque::new(),
            received: Vec::new(),
            counters: MetaCounters::default(),
            first_seen: HashMap::new(),
            rejected_events: HashSet::new(),
        }
    }

    pub fn take_next_fault(&mut self) -> Option<MetaFault> {
        self.faults.pop_front().or_else(|| {
            let choices: &[MetaFault] = if self.random.u8(..100) < self.options.throttle_percent {
                &[MetaFault::Throttle, MetaFault::TooManyRequests]
            } else if self.random.u8(..100) < self.options.lose_percent {
                &[MetaFault::StoreThenHang, MetaFault::StoreThenReset, MetaFault::StoreThenFail]
            } else {
                &[]
            };
            self.random.choice(choices).copied()
        })
    }

    pub fn reject_event(&mut self, event: &RawValue) {
        self.rejected_events.insert(event.get().into());
    }

    /// Stores the `events` of one request that Meta would accept.
    pub fn store_events(&mut self, events: Vec<Box<RawValue>>) -> Result<(), MetaValidationError> {
        if self.received.len() >= STORED_COUNT_MAX {
            return Err(build_validation_error("the stand-in is full; restart it"));
        }
        self.counters.largest_batch = self.counters.largest_batch.max(events.len());
        let now = (self.clock)() / 1000 + i64::from(self.options.clock_ahead);
        let mut valid = Vec::new();
        let mut failures = Vec::new();
        for raw in events {
            let event: Value = serde_json::from_str(raw.get()).unwrap_or_default();
            match validation::check_event(&event, now) {
                Ok(()) if self.rejected_events.contains(raw.get()) => {
                    failures.push(build_validation_error("a fault was queued for this event"))
                }
                Ok(()) => valid.push((event, raw)),
                Err(failure) => failures.push(failure),
            }
        }
        if let Some(too_old) = failures.iter().find(|(subcode, _)| *subcode == TOO_OLD_SUBCODE) {
            return Err(*too_old);
        }
        if !failures.is_empty() {
            valid.retain(|(event, _)| {
                self.options.bad_batch == InvalidBatchMode::KeepValid
                    && event["event_id"].is_string()
            });
        }
        valid.into_iter().for_each(|(event, raw)| self.store_event(&event, raw, now));
        failures.first().map_or(Ok(()), |failure| Err(*failure))
    }

    fn store_event(&mut self, event: &Value, raw: Box<RawValue>, now: i64) {
        let event_name = event["event_name"].as_str().unwrap_or_default().to_owned();
        let event_id = event["event_id"].as_str().map(str::to_owned);
        let key = event_id.clone().map(|id| (event_name.clone(), id));
        let is_repeat = key
            .as_ref()
            .and_then(|key| self.first_seen.get(key))
            .is_some_and(|first| now - first < DEDUPE_SECONDS);
        self.first_seen.extend(key.filter(|_| !is_repeat).map(|key| (key, now)));
        self.received.push(MetaStoredEvent { event_name, event_id, is_repeat, event: raw });
    }

    pub fn get_counters(&self) -> MetaCounters {
        let mut tally = self.counters.clone();
        for copy in self
            .received
            .iter()
            .filter(|copy| !copy.is_repeat || self.options.dedupe == MetaDedupeMode::CountEveryCopy)
        {
            *tally.counted.entry(copy.event_name.clone()).or_default() += 1;
        }
        tally
    }
}
