//! Controls the disk and clock faults of `hookonce-shim`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

const STORE_FILES: [&str; 2] = ["hookonce.db", "hookonce.db-wal"];
const SECTOR_BYTES: usize = 512;

/// In the order of the fields of the shim's `FaultSwitches`.
#[derive(Clone, Copy, Debug)]
pub enum FaultSwitch {
    DiskFull,
    SyncFails,
    SyncSkipped,
    SyncDelayMicroseconds,
    ClockOffsetSeconds,
    DatabaseSyncFailsOnce,
}

pub struct Shim {
    directory: tempfile::TempDir,
    switches: File,
}

impl Default for Shim {
    fn default() -> Shim {
        static LIBRARY: LazyLock<Vec<u8>> = LazyLock::new(compile_shim);
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("shim.so"), &*LIBRARY).unwrap();
        let switches = File::create_new(directory.path().join("switches")).unwrap();
        switches.set_len(4096).unwrap();
        Shim { directory, switches }
    }
}

impl Shim {
    /// The variables that load it into a process.
    pub fn get_env_vars(&self) -> Vec<(String, String)> {
        let directory = self.directory.path().display().to_string();
        vec![
            ("LD_PRELOAD".into(), format!("{directory}/shim.so")),
            ("SHIM_FOLDER".into(), directory),
        ]
    }

    pub fn set_switch(&self, switch: FaultSwitch, value: i64) {
        self.switches.write_all_at(&value.to_ne_bytes(), 8 * switch as u64).unwrap();
    }

    pub fn is_set(&self, switch: FaultSwitch) -> bool {
        let mut value = [0; 8];
        self.switches.read_exact_at(&mut value, 8 * switch as u64).unwrap();
        value != [0; 8]
    }

    /// Treats the `store` of an exited process as durable, and tracks its syncs from the next start.
    pub fn track_store(&self, store: &Path) {
        for name in STORE_FILES {
            fs::copy(store.join(name), self.directory.path().join(name)).unwrap();
        }
    }

    /// Simulates a power failure on the tracked `store` of a killed process: each unsynced sector is lost
    /// with a probability of `loss_percent`. Returns the number of lost sectors.
    pub fn simulate_power_loss(&self, store: &Path, loss_percent: u8) -> usize {
        let mut lost_count = 0;
        for name in STORE_FILES {
            let mut durable = fs::read(self.directory.path().join(name)).unwrap();
            let mut cached = fs::read(store.join(name)).unwrap();
            let length =
                if fastrand::u8(..100) < loss_percent { durable.len() } else { cached.len() };
            lost_count += cached.len().saturating_sub(length) / SECTOR_BYTES;
            durable.resize(length, 0);
            cached.resize(length, 0);
            for (old, new) in durable.chunks(SECTOR_BYTES).zip(cached.chunks_mut(SECTOR_BYTES)) {
                if old != new && fastrand::u8(..100) < loss_percent {
                    new.copy_from_slice(old);
                    lost_count += 1;
                }
            }
            fs::write(store.join(name), cached).unwrap();
        }
        // This file backs shared memory, which does not survive a power failure.
        fs::remove_file(store.join("hookonce.db-shm")).unwrap();
        self.track_store(store);
        lost_count
    }
}

fn compile_shim() -> Vec<u8> {
    let directory = tempfile::tempdir().unwrap();
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-O", "-Cstrip=symbols", "-o"]);
    let library = directory.path().join("shim.so");
    rustc.arg(&library).arg(crate::get_repository_path("crates/hookonce-shim/src/lib.rs"));
    assert!(rustc.status().expect("running rustc").success());
    fs::read(library).unwrap()
}
