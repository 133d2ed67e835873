//! Backup, copy, import, retention and erasure.

pub mod backup;
pub mod copy;
pub mod erasure;
pub mod import;
pub mod redaction;
pub mod retention;
pub mod retention_clock;
