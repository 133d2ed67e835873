use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::WallClock;

/// A timestamp or a duration on the sandbox's clock, in milliseconds.
pub type Millis = i64;

pub const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
pub const HOUR: Millis = 60 * MINUTE;
pub const DAY: Millis = 24 * HOUR;

/// Wall-clock time plus `offset`, the sum of all clock jumps.
pub struct SandboxClock {
    pub wall: WallClock,
    pub offset: Millis,
}

impl SandboxClock {
    pub fn get_time(&self) -> Millis {
        (self.wall)() + self.offset
    }

    /// Returns the wall-clock time, without `offset`. Signatures use it.
    pub fn get_unix_seconds(&self) -> i64 {
        (self.wall)() / SECOND
    }

    /// Formats `time` relative to the wall clock. A jump thus moves every timestamp back, and a merchant's
    /// countdown to `expires_at` stays correct.
    pub fn format_time(&self, time: Millis) -> String {
        let seconds = (time - self.offset).div_euclid(SECOND);
        Timestamp::from_second(seconds).unwrap_or(Timestamp::MIN).to_string()
    }
}

/// A queue ordered by due time, and then by insertion order.
pub struct DueQueue<T> {
    entries: BTreeMap<(Millis, u64), T>,
    inserted_count: u64,
}

impl<T> DueQueue<T> {
    pub fn new() -> Self {
        Self { entries: BTreeMap::new(), inserted_count: 0 }
    }

    pub fn schedule_item(&mut self, due: Millis, item: T) {
        self.inserted_count += 1;
        self.entries.insert((due, self.inserted_count), item);
    }

    pub fn get_next_due_time(&self) -> Option<Millis> {
        self.entries.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn pop_due_item(&mut self, now: Millis) -> Option<(Millis, T)> {
        let first = self.entries.first_entry().filter(|entry| entry.key().0 <= now)?;
        Some((first.key().0, first.remove()))
    }

    pub fn count_items(&self) -> usize {
        self.entries.len()
    }
}
