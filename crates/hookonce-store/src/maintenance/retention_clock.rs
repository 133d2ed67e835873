//! The clock that pruning uses. It is persisted in the store, and a wrong wall clock cannot move it.
//!
//! It counts the time during which some node was running, as measured by the nodes' monotonic
//! clocks. Each tick also records the last sequence number, so a row's age follows from its number
//! and not from the timestamp that it was stored with.

use std::sync::Arc;
use std::time::Instant;

use hookonce_core::delivery::Seq;
use hookonce_core::settings::RetentionSettings;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::backend::sql::{Sql, values};
use crate::writer::transaction::Txn;
use crate::{Result, Store, metadata};

/// The metadata entry that holds [`ClockState`] as JSON.
const STATE_METADATA_NAME: &str = "retention_clock";
/// The metadata entry that holds `trusted_ms` alone, for [`TRUSTED_MS_SQL`].
const TRUSTED_METADATA_NAME: &str = "trusted_ms";
/// The SQL expression for the trusted time at the last tick, or 0 before the first.
pub const TRUSTED_MS_SQL: &str =
    "coalesce((SELECT CAST(value AS BIGINT) FROM facts WHERE name = 'trusted_ms'), 0)";

const HOUR_MS: i64 = 3_600_000;
const DAY_MS: i64 = 24 * HOUR_MS;
/// A wall clock at most this far ahead of `trusted_ms` is accepted, so that restarts lose no time.
const RESTART_GAP_MAX_MS: i64 = 120_000;
/// A wall clock at most this far behind `trusted_ms` has only drifted from the monotonic clock.
const DRIFT_MAX_MS: i64 = 2000;
/// A larger change of the skew between two ticks is a leap.
const LEAP_MIN_MS: i64 = HOUR_MS;
/// `trusted_ms` adopts a wall clock that has not leapt for this much running time.
const LEAP_TIMEOUT_MS: i64 = 7 * DAY_MS;
/// Longer than the longest `key_life` of an outbound call.
const CALL_PERIOD_MS: i64 = 8 * DAY_MS;
/// Merging marks understates a row's age by at most one part in this many.
const AGE_PRECISION: i64 = 64;

/// One node's handle on the store's retention clock.
pub struct RetentionClock {
    store: Store,
    /// The state to persist if the store has none. It is read before this node writes anything.
    initial_state: Option<ClockState>,
    /// `running_ms` at this node's last tick, and when that was.
    last_tick: Arc<Mutex<Option<(i64, Instant)>>>,
}

/// A reading of the retention clock, which says how old each stored row is known to be.
#[derive(Clone, Debug)]
pub struct RetentionTime(Arc<ClockState>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct ClockState {
    /// The running time since this state was created.
    running_ms: i64,
    /// Unix time that follows the wall clock at no more than twice the speed of `running_ms`.
    trusted_ms: i64,
    /// The store's wall clock at the last tick.
    wall_ms: i64,
    /// `running_ms` at the last forward leap.
    leap_running_ms: i64,
    /// Rows up to this number are older than this state, so they have only their timestamps.
    inherited_seq: Seq,
    /// The Unix time that corresponds to a `running_ms` of 0, for those rows.
    origin_ms: i64,
    /// Oldest first.
    marks: Vec<Mark>,
}

/// Every row up to `seq` had been stored at `running_ms`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Mark {
    seq: Seq,
    #[serde(rename = "ms")]
    running_ms: i64,
}

impl RetentionClock {
    /// Call it before the store accepts an event, whose timestamp could come from a wrong clock.
    /// A failure does not stop the start: the next [`Self::record_elapsed_time`] reports it.
    pub async fn new(store: &Store) -> RetentionClock {
        let initial_state = store.run_read(build_initial_state).await.ok();
        let clock =
            RetentionClock { store: store.clone(), initial_state, last_tick: Arc::default() };
        let _ = clock.record_elapsed_time().await;
        clock
    }

    /// Advances the persisted clock by the time since this node's last tick, less what other nodes
    /// have added meanwhile, and logs a leap of the wall clock.
    pub async fn record_elapsed_time(&self) -> Result<RetentionTime> {
        let initial_state = self.initial_state.clone();
        let last_tick = self.last_tick.clone();
        let advance = self.store.run_write(move |txn| {
            let mut state = match load_state(txn.get_sql())? {
                Some(state) => state,
                None => txn.complete_initial_state(initial_state.unwrap_or_default()),
            };
            let instant = Instant::now();
            let measured_ms = last_tick.lock().map_or(0, |(running_ms, previous)| {
                running_ms + (instant - previous).as_millis() as i64
            });
            let leap_ms = state.advance_time(txn.now_ms(), measured_ms);
            state.add_mark(txn.context.last_seq, &txn.settings.server.keep);
            txn.save_clock_state(&state)?;
            *last_tick.lock() = Some((state.running_ms, instant));
            Ok((state, leap_ms))
        });
        let (state, leap_ms) = advance.await?;
        let leap_seconds = leap_ms / 1000;
        if leap_ms > LEAP_MIN_MS {
            tracing::warn!(
                leap_seconds,
                "the store's clock leapt ahead, or no node was running; pruning does not count the gap"
            );
        } else if leap_ms < -LEAP_MIN_MS {
            tracing::warn!(leap_seconds, "the store's clock leapt back; pruning ignores the leap");
        }
        Ok(RetentionTime(Arc::new(state)))
    }
}

impl Store {
    /// How far the store's wall clock is ahead of the trusted time, if that is by much and has kept
    /// an event, a contact or a call's body from being pruned.
    pub async fn get_pruning_delay_ms(&self) -> Result<Option<i64>> {
        let retention = self.get_settings().server.keep;
        let threshold_ms = (retention.bodies.as_millis() / 4).clamp(LEAP_MIN_MS, LEAP_TIMEOUT_MS);
        self.run_read(move |sql| {
            let Some(state) = load_state(sql)? else { return Ok(None) };
            if state.get_skew_ms() < threshold_ms {
                return Ok(None);
            }
            let select = "SELECT min(expires_ms) FROM (
                SELECT received_ms + ?1 AS expires_ms FROM events WHERE seq = (SELECT min(seq) FROM bodies)
                UNION ALL SELECT received_ms + ?2 FROM events WHERE seq = (SELECT min(seq) FROM events)
                UNION ALL SELECT min(expires_ms) FROM contacts
                UNION ALL SELECT min(expires_ms) FROM calls WHERE body IS NOT NULL) AS oldest";
            let expires_ms = sql.query_scalar::<i64>(select, &values![retention.bodies.as_millis(), retention.keys.as_millis()])?;
            Ok(expires_ms.filter(|expires_ms| *expires_ms < state.wall_ms).map(|_| state.get_skew_ms()))
        })
        .await
    }
}

impl RetentionTime {
    /// The store's wall clock, which may be wrong.
    pub fn wall_ms(&self) -> i64 {
        self.0.wall_ms
    }

    pub(crate) fn trusted_ms(&self) -> i64 {
        self.0.trusted_ms
    }

    /// Whether row `seq`, whose timestamp is `stored_ms`, is known to be older than `period_ms`.
    pub(crate) fn is_expired(&self, seq: Seq, stored_ms: i64, period_ms: i64) -> bool {
        let state = &self.0;
        let cutoff_ms = state.running_ms - period_ms;
        let mark = state.marks.get(state.marks.partition_point(|mark| mark.seq < seq));
        mark.is_some_and(|mark| mark.running_ms <= cutoff_ms)
            || (seq <= state.inherited_seq && stored_ms < state.origin_ms + cutoff_ms)
    }

    /// Whether the row's age comes from a timestamp in the future, which says nothing of later rows.
    pub(crate) fn has_future_timestamp(&self, seq: Seq, stored_ms: i64) -> bool {
        seq <= self.0.inherited_seq && stored_ms > self.0.origin_ms + self.0.running_ms
    }
}

/// For a caller that controls the store's clock, as a simulation does: timestamps are trusted, and compared
/// with `now_ms`.
impl From<i64> for RetentionTime {
    fn from(now_ms: i64) -> RetentionTime {
        RetentionTime(Arc::new(ClockState {
            trusted_ms: now_ms,
            wall_ms: now_ms,
            inherited_seq: Seq::MAX,
            origin_ms: now_ms,
            ..ClockState::default()
        }))
    }
}

impl ClockState {
    fn get_skew_ms(&self) -> i64 {
        self.wall_ms - self.trusted_ms
    }

    /// `measured_ms` is the least value of `running_ms` that the calling node can prove. Returns
    /// how far the wall clock has leapt since the last tick.
    fn advance_time(&mut self, wall_ms: i64, measured_ms: i64) -> i64 {
        let mut elapsed_ms = (measured_ms - self.running_ms).max(0);
        let skew_ms = wall_ms - (self.trusted_ms + elapsed_ms);
        let leap_ms = skew_ms - self.get_skew_ms();
        if leap_ms > LEAP_MIN_MS {
            self.leap_running_ms = self.running_ms + elapsed_ms;
        }
        let stable_ms = self.running_ms + elapsed_ms - self.leap_running_ms;
        if (-DRIFT_MAX_MS..=RESTART_GAP_MAX_MS).contains(&skew_ms) {
            elapsed_ms += skew_ms.max(0);
            self.trusted_ms = wall_ms;
        } else if skew_ms > 0 && stable_ms >= LEAP_TIMEOUT_MS {
            self.trusted_ms = wall_ms;
        } else {
            self.trusted_ms += elapsed_ms + skew_ms.clamp(0, elapsed_ms);
        }
        self.running_ms += elapsed_ms;
        self.wall_ms = wall_ms;
        leap_ms
    }

    /// Also merges the older marks. The rows of a removed mark are attributed to the next one, which can
    /// only understate their age.
    fn add_mark(&mut self, last_seq: Seq, retention: &RetentionSettings) {
        // After logical replication, the numbers above the highest stored row are allocated again.
        self.inherited_seq = self.inherited_seq.min(last_seq);
        self.marks.iter_mut().for_each(|mark| mark.seq = mark.seq.min(last_seq));
        self.marks.push(Mark { seq: last_seq, running_ms: self.running_ms });
        self.marks.dedup_by_key(|mark| mark.seq);

        let age_max_ms = retention.keys.as_millis().max(CALL_PERIOD_MS);
        let mut retained = Vec::<Mark>::new();
        for (index, mark) in self.marks.iter().enumerate() {
            let is_redundant = self.marks.get(index + 1).is_some_and(|next| {
                let age_ms = self.running_ms - next.running_ms;
                let is_close = |previous: &Mark| {
                    next.running_ms - previous.running_ms <= age_ms / AGE_PRECISION
                };
                age_ms >= age_max_ms || retained.last().is_some_and(is_close)
            });
            if !is_redundant {
                retained.push(*mark);
            }
        }
        self.marks = retained;
    }
}

impl Txn<'_> {
    /// A store with nothing in it starts at the wall clock, and no store starts ahead of it.
    fn complete_initial_state(&self, state: ClockState) -> ClockState {
        let origin_ms = match state.origin_ms {
            0 => self.now_ms(),
            origin_ms => origin_ms.min(self.now_ms()),
        };
        ClockState { origin_ms, trusted_ms: origin_ms, wall_ms: origin_ms, ..state }
    }

    fn save_clock_state(&mut self, state: &ClockState) -> Result<()> {
        self.save_json_metadata(STATE_METADATA_NAME, state)?;
        self.set_metadata(TRUSTED_METADATA_NAME, &state.trusted_ms.to_string())
    }
}

fn load_state(sql: &mut dyn Sql) -> Result<Option<ClockState>> {
    metadata::load_json(sql, STATE_METADATA_NAME)
}

/// A store without the clock's state is trusted up to its newest event or call, or else up to its
/// last start. `restore` and `store copy` change none of those timestamps.
fn build_initial_state(sql: &mut dyn Sql) -> Result<ClockState> {
    let select = "SELECT seq, received_ms FROM events WHERE seq = (SELECT max(seq) FROM events)
        UNION ALL SELECT seq, created_ms FROM calls WHERE seq = (SELECT max(seq) FROM calls)";
    let newest = sql.collect_rows(select, &[], |row| {
        Ok((row.take_value::<Seq>()?, row.take_value::<i64>()?))
    })?;
    let (inherited_seq, origin_ms) = match newest.into_iter().max() {
        Some(row) => row,
        None => {
            (0, metadata::load_metadata(sql, "settings")?.map_or(0, |metadata| metadata.updated_ms))
        }
    };
    Ok(ClockState { inherited_seq, origin_ms, ..ClockState::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    const START_MS: i64 = 20_000 * DAY_MS;

    fn build_state() -> ClockState {
        ClockState { trusted_ms: START_MS, wall_ms: START_MS, ..ClockState::default() }
    }

    /// Stores one row an hour for 200 days, each numbered by its hour, under a wall clock that is
    /// wrong by `get_offset_ms(hour)`. Asserts that each key expires after 90 to 92 real days.
    fn assert_keys_expire_on_time(get_offset_ms: impl Fn(i64) -> i64) -> ClockState {
        let retention = RetentionSettings::default();
        let mut state = build_state();
        for hour in 1..200 * 24 {
            state.advance_time(START_MS + hour * HOUR_MS + get_offset_ms(hour), hour * HOUR_MS);
            state.add_mark(hour, &retention);
            assert!(state.marks.len() < 1000, "{} marks at hour {hour}", state.marks.len());
            let time = RetentionTime(Arc::new(state.clone()));
            let is_expired = |seq| time.is_expired(seq, 0, retention.keys.as_millis());
            assert!(!is_expired((hour - 90 * 24 + 1).max(1)), "early at hour {hour}");
            assert!(hour <= 92 * 24 || is_expired(hour - 92 * 24), "late at hour {hour}");
        }
        state
    }

    #[test]
    fn keys_expire_on_time_regardless_of_wall_clock() {
        assert_keys_expire_on_time(|_| 0);
        assert_keys_expire_on_time(|_| 400 * DAY_MS);
        assert_keys_expire_on_time(|hour| if hour < 500 { -START_MS } else { 0 });
        assert_keys_expire_on_time(|hour| (hour % 3 - 1) * 400 * DAY_MS);
    }

    #[test]
    fn trusted_time_adopts_a_leap_only_after_the_timeout() {
        let mut state = build_state();
        for day in 0..=7 {
            state.advance_time(START_MS + (400 + day) * DAY_MS, day * DAY_MS);
            let expected_days = if day < 7 { 2 * day } else { 407 };
            assert_eq!(state.trusted_ms, START_MS + expected_days * DAY_MS);
            assert_eq!(state.running_ms, day * DAY_MS);
        }
    }

    #[test]
    fn restart_loop_under_a_wrong_clock_gains_no_time() {
        let mut state = build_state();
        for restart in 0..10_000 {
            state.advance_time(START_MS + 400 * DAY_MS + restart * 1000, 0);
        }
        assert_eq!((state.running_ms, state.trusted_ms), (0, START_MS));
    }

    #[test]
    fn nodes_do_not_add_up_their_running_time() {
        let mut state = build_state();
        for minute in 1..=10 {
            for _node in 0..5 {
                state.advance_time(START_MS + 400 * DAY_MS + minute * 60_000, minute * 60_000);
            }
        }
        assert_eq!(state.running_ms, 600_000);
    }

    #[test]
    fn reused_sequence_numbers_do_not_inherit_an_age() {
        let retention = RetentionSettings::default();
        let mut state = build_state();
        state.add_mark(100, &retention);
        state.advance_time(START_MS + 100 * DAY_MS, 100 * DAY_MS);
        state.add_mark(60, &retention);
        let time = RetentionTime(Arc::new(state));
        assert_eq!(
            [60, 61].map(|seq| time.is_expired(seq, 0, retention.keys.as_millis())),
            [true, false]
        );
    }
}
