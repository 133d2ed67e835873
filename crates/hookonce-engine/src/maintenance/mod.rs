//! Background jobs: alerts, retention and metric samples.

pub mod alerts;
mod retention;
pub mod sample_history;
