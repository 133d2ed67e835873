use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::process::{Port, ServerDirectory, ServerProcess, run_command};
use super::{PASSWORD, ServerOptions, certificate, generate_database_name};

/// `fsync` is off because the tests kill processes, not machines. A benchmark turns it on.
const SETTINGS: &[&str] = &[
    "listen_addresses=127.0.0.1",
    "unix_socket_directories=",
    "fsync=off",
    "shared_buffers=32MB",
    "max_connections=300",
    "dynamic_shared_memory_type=mmap",
    "wal_retrieve_retry_interval=100ms",
];

/// A temporary PostgreSQL server, whose superuser is `postgres`.
pub struct Postgres {
    process: Option<ServerProcess>,
    settings: Vec<String>,
    port: Port,
    directory: ServerDirectory,
}

impl Postgres {
    /// One server for all tests that neither kill nor reconfigure it. Each calls `create_database`.
    pub fn get_shared() -> &'static Self {
        static SHARED: LazyLock<Postgres> = LazyLock::new(Postgres::start_server);
        &SHARED
    }

    pub fn start_server() -> Self {
        Self::start_with_options(ServerOptions::default())
    }

    pub fn start_with_options(options: ServerOptions) -> Self {
        static TEMPLATE: LazyLock<ServerDirectory> = LazyLock::new(run_initdb);
        let directory = ServerDirectory::new();
        directory.copy_data_from(&TEMPLATE);
        let mut settings = options.settings.to_vec();
        if options.tls {
            certificate::issue_certificates(&directory);
            directory
                .write_file("data/pg_hba.conf", "hostssl all all 127.0.0.1/32 scram-sha-256\n");
            settings.extend([
                "ssl=on",
                "ssl_cert_file=../server.pem",
                "ssl_key_file=../server.key",
            ]);
        }
        Self::start_in_directory(directory, &settings)
    }

    fn start_in_directory(directory: ServerDirectory, settings: &[&str]) -> Self {
        let settings =
            SETTINGS.iter().chain(settings).map(|setting| format!("--{setting}")).collect();
        let mut server = Self { process: None, settings, port: Port::reserve_unused(), directory };
        server.restart_server();
        server
    }

    /// Crashes the server: no checkpoint is made, and the next start recovers from the log.
    pub fn kill_server(&mut self) {
        self.process = None;
    }

    /// Crashes the server if it runs, and starts it on the same port.
    pub fn restart_server(&mut self) {
        self.kill_server();
        let mut command = self.directory.build_command(find_program("postgres"));
        command.args(["-D", "data", "-p", &self.port().to_string()]).args(&self.settings);
        self.process = Some(ServerProcess::spawn_server(
            command,
            &self.directory,
            "is ready to accept",
            "QUIT",
        ));
    }

    /// Starts a standby, and returns once this server's commits wait for it.
    pub fn start_synchronous_standby(&self) -> Self {
        let directory = ServerDirectory::new();
        let mut backup = directory.build_command(find_program("pg_basebackup"));
        backup.args(["-D", "data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]);
        run_command(backup.args(["-d", &self.get_url("postgres")]));
        let standby = Self::start_in_directory(directory, &[]);
        self.execute_sql("postgres", "ALTER SYSTEM SET synchronous_standby_names = '*'");
        self.execute_sql("postgres", "SELECT pg_reload_conf()");
        self.wait_until(
            "postgres",
            "EXISTS (SELECT FROM pg_stat_replication WHERE sync_state = 'sync')",
        );
        standby
    }

    /// Turns this standby into a primary.
    pub fn promote_standby(&self) {
        assert_eq!(self.execute_sql("postgres", "SELECT pg_promote(true, 120)"), "t");
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub fn get_url(&self, database: &str) -> String {
        format_url(self.port(), database)
    }

    /// The CA certificate of a server started with `tls`.
    pub fn get_ca_file(&self) -> PathBuf {
        self.directory.join_path("ca.pem")
    }

    /// Creates an empty database and returns its name.
    pub fn create_database(&self) -> String {
        let name = generate_database_name();
        self.execute_sql("postgres", &format!("CREATE DATABASE {name} STRATEGY FILE_COPY"));
        name
    }

    /// Runs statements that must succeed. Returns a line for each row, with tabs between its values.
    pub fn execute_sql(&self, database: &str, statements: &str) -> String {
        let mut psql = Command::new(find_program("psql"));
        psql.env_clear().env("PGCLIENTENCODING", "UTF8");
        run_command(psql.args(["-XqAt", "-F", "\t", "-c", statements, &self.get_url(database)]))
    }

    /// Statements that recreate the database, in a form that [`Self::execute_sql`] accepts.
    pub fn dump_database(&self, database: &str) -> String {
        let mut dump = Command::new(find_program("pg_dump"));
        let text = run_command(dump.env_clear().args([
            "--inserts",
            "--no-owner",
            &self.get_url(database),
        ]));
        let is_statement = |line: &&str| !line.is_empty() && !line.starts_with(['-', '\\']);
        text.lines().filter(is_statement).flat_map(|line| [line, "\n"]).collect()
    }

    /// Waits until an SQL condition holds.
    pub fn wait_until(&self, database: &str, condition: &str) {
        let started = Instant::now();
        while self.execute_sql(database, &format!("SELECT {condition}")) != "t" {
            assert!(started.elapsed() < Duration::from_secs(120), "never true: {condition}");
            thread::sleep(Duration::from_millis(50));
        }
    }
}

pub(super) fn format_url(port: u16, database: &str) -> String {
    format!("postgres://postgres:{PASSWORD}@127.0.0.1:{port}/{database}")
}

fn run_initdb() -> ServerDirectory {
    let directory = ServerDirectory::new();
    directory.write_file("password", PASSWORD);
    let arguments = "-D data -U postgres -A password --pwfile=password -E UTF8 --no-sync";
    run_command(directory.build_command(find_program("initdb")).args(arguments.split(' ')));
    directory
}

/// Debian installs these programs outside `PATH`, in a directory for each major version.
fn find_program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let programs = versions.map(|version| version.path().join("bin"));
    let newest = programs.filter(|directory| directory.join("initdb").exists()).max();
    newest.expect("PostgreSQL is missing; ./test installs what the tests need").join(name)
}
