//! Counts and throttles wrong credentials on this node's admin listener.
//!
//! The state is two counters, not a table by client: behind a proxy all clients share one address.

use std::time::Duration;

use hookonce_core::named_enum;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Engine;

const WINDOW: Duration = Duration::from_secs(60);
/// This many wrong credentials in a window are rejected without delay, to allow for typos.
const UNTHROTTLED_COUNT_MAX: u64 = 10;
/// Each further one waits this much longer than the one before it.
const DELAY_STEP: Duration = Duration::from_millis(25);
/// Bounds how long a rejected request holds one of the listener's connections.
const DELAY_MAX: Duration = Duration::from_secs(1);

named_enum! {
    pub enum Credential {
        Bearer = "bearer",
        /// A console session's cookie and proof.
        Session = "session",
        /// A token or a login link's ticket, posted to `/api/session`.
        Login = "login",
    }
}

#[derive(Default)]
pub(crate) struct BadTokenThrottle(Mutex<WindowCounts>);

#[derive(Default)]
struct WindowCounts {
    started: Option<Instant>,
    current: u64,
    previous: u64,
}

impl Engine {
    /// Records a wrong credential, and returns when its rejection may be sent. A request with a
    /// valid credential never calls this, so it is neither delayed nor locked out.
    pub async fn throttle_bad_token(&self, credential: Credential) {
        self.metrics.count_bad_token(credential);
        let delay = self.bad_tokens.record_failure(credential, Instant::now());
        self.stopping.run_until_cancelled(tokio::time::sleep(delay)).await;
    }
}

impl BadTokenThrottle {
    /// The larger count of the current and the previous window.
    pub(crate) fn get_recent_count(&self, now: Instant) -> u64 {
        let mut counts = self.0.lock();
        counts.advance_window(now);
        counts.current.max(counts.previous)
    }

    /// Returns the delay of the response. Logs once in each window.
    fn record_failure(&self, credential: Credential, now: Instant) -> Duration {
        let mut counts = self.0.lock();
        counts.advance_window(now);
        counts.started.get_or_insert(now);
        counts.current += 1;
        if counts.current == 1 {
            tracing::warn!(
                credential = credential.name(),
                previous_minute_count = counts.previous,
                "the admin listener rejected a wrong token; further ones in this minute are only counted"
            );
        }
        let excess_count =
            counts.current.max(counts.previous).saturating_sub(UNTHROTTLED_COUNT_MAX);
        DELAY_STEP.saturating_mul(excess_count.try_into().unwrap_or(u32::MAX)).min(DELAY_MAX)
    }
}

impl WindowCounts {
    fn advance_window(&mut self, now: Instant) {
        let Some(started) = self.started else { return };
        if now >= started + 2 * WINDOW {
            *self = WindowCounts::default();
        } else if now >= started + WINDOW {
            *self = WindowCounts {
                started: Some(started + WINDOW),
                current: 0,
                previous: self.current,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delay_grows_to_its_maximum_and_resets_after_an_idle_window() {
        let bad_tokens = BadTokenThrottle::default();
        let start = Instant::now();
        let record_at = |now| bad_tokens.record_failure(Credential::Bearer, now);
        let delays: Vec<_> = (0..10_000).map(|_| record_at(start)).collect();
        assert_eq!(delays[9..12], [Duration::ZERO, DELAY_STEP, 2 * DELAY_STEP]);
        assert!(delays[49..].iter().all(|delay| *delay == DELAY_MAX));

        assert_eq!(record_at(start + WINDOW), DELAY_MAX);
        assert_eq!(bad_tokens.get_recent_count(start + WINDOW), 10_000);
        assert_eq!(bad_tokens.get_recent_count(start + 3 * WINDOW), 0);
        assert_eq!(record_at(start + 3 * WINDOW), Duration::ZERO);
    }
}
