//! What all servers need: a directory, a port, and a process that cannot outlive the tests.

use std::io::Write;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

const NOBODY_ID: u32 = 65534;
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// A running server.
pub(super) struct ServerProcess {
    server: Child,
    watchdog: Watchdog,
}

impl ServerProcess {
    /// Runs `command` and waits until its log contains `ready_message`. `signal` terminates it abruptly.
    pub fn spawn_server(
        mut command: Command,
        directory: &ServerDirectory,
        ready_message: &str,
        signal: &str,
    ) -> Self {
        let log_path = directory.join_path("log");
        let log = fs::File::create(&log_path).expect("creating the server's log");
        command.stdout(log.try_clone().expect("sharing the log")).stderr(log);
        let mut server =
            command.spawn().unwrap_or_else(|error| panic_on_spawn_error(&command, &error));
        let mut watchdog =
            Watchdog::new(r#"kill -s "$1" "$2""#, [signal, &server.id().to_string()]);
        let started = Instant::now();
        loop {
            let log =
                String::from_utf8_lossy(&fs::read(&log_path).unwrap_or_default()).into_owned();
            if log.contains(ready_message) {
                return Self { server, watchdog };
            }
            if server.try_wait().expect("watching the server").is_some() {
                watchdog.cancel_script();
                panic!("{command:?} ended:\n{log}");
            }
            assert!(started.elapsed() < START_TIMEOUT, "{command:?} did not start:\n{log}");
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        drop(self.watchdog.0.stdin.take());
        let _ = self.watchdog.0.wait();
        let _ = self.server.wait();
    }
}

/// A shell that runs a script when its stdin closes, which happens however this process exits.
struct Watchdog(Child);

impl Watchdog {
    fn new<const N: usize>(script: &str, arguments: [&str; N]) -> Self {
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!("read -r _ || {{ {script}; }}")).arg("sh").args(arguments);
        // A separate process group lets it survive Ctrl-C and clean up afterwards.
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self(shell.spawn().expect("starting sh"))
    }

    fn cancel_script(&mut self) {
        if let Some(mut input) = self.0.stdin.take() {
            let _ = input.write_all(b"\n");
        }
        let _ = self.0.wait();
    }
}

/// A temporary directory owned by the user that the servers run as.
pub(super) struct ServerDirectory {
    directory: tempfile::TempDir,
    /// PostgreSQL and PgBouncer refuse to run as root.
    is_owned_by_nobody: bool,
    cleanup_watchdog: Watchdog,
}

impl ServerDirectory {
    pub fn new() -> Self {
        // Not TMPDIR, which `nobody` may be unable to access.
        let directory = tempfile::tempdir_in("/tmp").expect("creating a folder in /tmp");
        let as_nobody = directory.path().metadata().expect("reading the folder").uid() == 0;
        if as_nobody {
            chown(&directory, Some(NOBODY_ID), Some(NOBODY_ID)).expect("handing over the folder");
        }
        // The sleep lets the server exit first.
        let cleanup_watchdog =
            Watchdog::new(r#"sleep 2; rm -rf "$1""#, [&directory.path().to_string_lossy()]);
        Self { directory, is_owned_by_nobody: as_nobody, cleanup_watchdog }
    }

    pub fn join_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write_file(&self, name: &str, text: &str) {
        fs::write(self.join_path(name), text).expect("writing a server's file");
        if self.is_owned_by_nobody {
            chown(self.join_path(name), Some(NOBODY_ID), Some(NOBODY_ID))
                .expect("handing over the file");
        }
    }

    /// A command that runs in this directory as its owner, without the developer's `PG…` variables.
    pub fn build_command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.directory).stdin(Stdio::null()).env_clear();
        command.env("PATH", "/usr/local/bin:/usr/bin:/usr/sbin:/bin").env("LC_ALL", "C");
        if self.is_owned_by_nobody {
            command.uid(NOBODY_ID).gid(NOBODY_ID);
        }
        command
    }

    /// Copies the `data` directory of `template`, which is much faster than initializing a new one.
    pub fn copy_data_from(&self, template: &ServerDirectory) {
        run_command(self.build_command("cp").arg("-a").arg(template.join_path("data")).arg("data"));
    }
}

impl Drop for ServerDirectory {
    fn drop(&mut self) {
        self.cleanup_watchdog.cancel_script();
    }
}

/// A TCP port that stays free while its server is down.
///
/// It is below the ephemeral port range, and the UDP port of the same number is held as a lock against
/// other test processes.
pub struct Port {
    pub number: u16,
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve_unused() -> Self {
        let reserve = |number| {
            let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            // Bound but not listening: another thread's fork may keep this socket open for a moment,
            // and only a listening one would block the server's bind.
            let probe = tokio::net::TcpSocket::new_v4().ok()?;
            probe.set_reuseaddr(true).ok()?;
            probe.bind((Ipv4Addr::LOCALHOST, number).into()).ok()?;
            Some(Self { number, _lock: lock })
        };
        (0..1000).find_map(|_| reserve(fastrand::u16(20_000..32_000))).expect("finding a free port")
    }

    pub fn get_address(&self) -> String {
        format!("127.0.0.1:{}", self.number)
    }

    pub fn get_url(&self) -> String {
        format!("http://{}", self.get_address())
    }
}

/// Runs a command that must succeed, and returns what it printed.
pub(super) fn run_command(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic_on_spawn_error(command, &error));
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{stderr}");
    stdout.trim_end_matches('\n').to_owned()
}

fn panic_on_spawn_error(command: &Command, error: &std::io::Error) -> ! {
    panic!("cannot run {:?}: {error}; ./test installs what the tests need", command.get_program())
}
