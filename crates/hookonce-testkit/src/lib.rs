//! Temporary servers and mock receivers for Hookonce's tests.

pub mod proxy;
mod receiver;
pub mod servers;
pub mod shim;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use receiver::{MockReceiver, ReceivedRequest};

/// Much longer than any wait on a busy machine, so that only a failed test reaches it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Polls until `condition` holds, and panics after `WAIT_TIMEOUT`.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !condition().await {
        assert!(started.elapsed() < WAIT_TIMEOUT, "gave up waiting until {description}");
        tokio::time::sleep((started.elapsed() / 10).clamp(from_millis(5), from_millis(200))).await;
    }
}

pub fn from_millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A path in the repository.
pub fn get_repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// The field `name` of `/proc/<pid>/status` in megabytes: `VmRSS` is the memory in use, `VmHWM` its peak.
pub fn read_memory_mb(pid: u32, name: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).expect("the process runs");
    let line = status.lines().find(|line| line.starts_with(name)).expect("a known figure");
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024 / 1_000_000
}

/// A count that an environment variable can raise for a long run.
pub fn get_env_count(variable: &str, default_count: u64) -> u64 {
    std::env::var(variable).map_or(default_count, |text| text.parse().expect("a number"))
}
