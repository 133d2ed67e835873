//! Fault injection against the real binary. Acknowledged, lost and duplicated events are counted
//! externally.

mod clock;
mod disk;
mod formats;
mod fuzz;
mod harness;
mod kills;
mod postgres;
mod pressure;
