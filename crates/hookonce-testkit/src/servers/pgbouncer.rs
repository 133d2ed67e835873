use super::process::{Port, ServerDirectory, ServerProcess};
use super::{PASSWORD, Postgres, postgres};

/// A temporary PgBouncer in transaction mode, in front of all the databases of one server.
pub struct PgBouncer {
    _process: ServerProcess,
    port: Port,
    _directory: ServerDirectory,
}

impl PgBouncer {
    pub fn start_server(server: &Postgres) -> Self {
        let directory = ServerDirectory::new();
        let port = Port::reserve_unused();
        directory.write_file("users", &format!("\"postgres\" \"{PASSWORD}\"\n"));
        // Round robin hands each transaction another session, which exposes reliance on session state.
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
             auth_type = plain\nauth_file = users\npool_mode = transaction\nmax_client_conn = 500\n\
             min_pool_size = 2\nserver_round_robin = 1\nserver_login_retry = 1\n",
            server.port(),
            port.number,
        );
        directory.write_file("pgbouncer.ini", &settings);
        let mut command = directory.build_command("pgbouncer");
        command.arg("pgbouncer.ini");
        let process = ServerProcess::spawn_server(command, &directory, "process up", "KILL");
        Self { _process: process, port, _directory: directory }
    }

    pub fn get_url(&self, database: &str) -> String {
        postgres::format_url(self.port.number, database)
    }
}
