use std::path::PathBuf;
use std::sync::LazyLock;

use super::process::{Port, ServerDirectory, ServerProcess, run_command};
use super::{PASSWORD, ServerOptions, certificate, generate_database_name};

/// Commits reach the kernel but not the disk, because the tests kill processes, not machines.
const SETTINGS: &[&str] = &[
    "--innodb-flush-log-at-trx-commit=2",
    "--innodb-flush-method=nosync",
    "--innodb-log-file-size=8M",
    "--innodb-buffer-pool-size=32M",
    "--innodb-use-native-aio=0",
    "--key-buffer-size=1M",
    "--aria-pagecache-buffer-size=4M",
    "--character-set-server=utf8mb4",
    "--skip-name-resolve",
];

/// A temporary MariaDB server, whose administrator is `admin`.
pub struct MariaDb {
    process: Option<ServerProcess>,
    settings: Vec<String>,
    port: Port,
    directory: ServerDirectory,
}

impl MariaDb {
    /// One server for all tests that neither kill nor reconfigure it. Each calls `create_database`.
    pub fn get_shared() -> &'static Self {
        static SHARED: LazyLock<MariaDb> = LazyLock::new(MariaDb::start_server);
        &SHARED
    }

    pub fn start_server() -> Self {
        Self::start_with_options(ServerOptions::default())
    }

    pub fn start_with_options(options: ServerOptions) -> Self {
        static TEMPLATE: LazyLock<ServerDirectory> = LazyLock::new(create_template);
        let directory = ServerDirectory::new();
        directory.copy_data_from(&TEMPLATE);
        let mut settings: Vec<_> =
            options.settings.iter().map(|setting| format!("--{setting}")).collect();
        if options.tls {
            certificate::issue_certificates(&directory);
            settings.push(format_path_option("ssl-cert", &directory, "server.pem"));
            settings.push(format_path_option("ssl-key", &directory, "server.key"));
            settings.push("--require-secure-transport=ON".to_owned());
        }
        let mut server = Self { process: None, settings, port: Port::reserve_unused(), directory };
        server.restart_server();
        server
    }

    /// Ends the server with SIGKILL.
    pub fn kill_server(&mut self) {
        self.process = None;
    }

    /// Kills the server if it runs, and starts it on the same port.
    pub fn restart_server(&mut self) {
        self.kill_server();
        let directory = &self.directory;
        let mut command = directory.build_command("mariadbd");
        command.args([
            "--no-defaults",
            "--bind-address=127.0.0.1",
            &format!("--port={}", self.port()),
        ]);
        command.args([
            format_path_option("datadir", directory, "data"),
            format_path_option("socket", directory, "socket"),
        ]);
        command
            .arg(format_path_option("tmpdir", directory, ""))
            .args(SETTINGS)
            .args(&self.settings);
        self.process =
            Some(ServerProcess::spawn_server(command, directory, "ready for connections", "KILL"));
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub fn get_url(&self, database: &str) -> String {
        format!("mysql://admin:{PASSWORD}@127.0.0.1:{}/{database}", self.port())
    }

    /// The CA certificate of a server started with `tls`.
    pub fn get_ca_file(&self) -> PathBuf {
        self.directory.join_path("ca.pem")
    }

    /// Creates an empty database and returns its name.
    pub fn create_database(&self) -> String {
        let name = generate_database_name();
        self.execute_sql("mysql", &format!("CREATE DATABASE {name}"));
        name
    }

    /// Runs statements that must succeed. Returns a line for each row, with tabs between its values.
    pub fn execute_sql(&self, database: &str, statements: &str) -> String {
        let mut client = self.directory.build_command("mariadb");
        client.args(["--no-defaults", "--default-character-set=utf8mb4", "-NBr", "-uadmin"]);
        client.args([
            format!("-p{PASSWORD}"),
            format_path_option("socket", &self.directory, "socket"),
        ]);
        run_command(client.args(["-e", statements, database]))
    }
}

fn create_template() -> ServerDirectory {
    let directory = ServerDirectory::new();
    let administrator = format!(
        "FLUSH PRIVILEGES;\nCREATE USER admin IDENTIFIED BY '{PASSWORD}';\n\
         GRANT ALL ON *.* TO admin WITH GRANT OPTION;\n"
    );
    directory.write_file("admin.sql", &administrator);
    let mut command = directory.build_command("mariadb-install-db");
    command.args(["--no-defaults", "--skip-test-db"]);
    command.args([
        format_path_option("datadir", &directory, "data"),
        format_path_option("tmpdir", &directory, ""),
    ]);
    run_command(
        command.arg(format_path_option("extra-file", &directory, "admin.sql")).args(SETTINGS),
    );
    directory
}

fn format_path_option(name: &str, directory: &ServerDirectory, file: &str) -> String {
    format!("--{name}={}", directory.join_path(file).display())
}
