//! Starts an external server process.

use std::process::Stdio;

use hookonce_testkit::servers::Port;
use tokio::process::{Child, Command};

use super::wait_until;

/// Starts `command`, and waits until it listens on `port`. Dropping the result kills the process.
pub async fn spawn_server(command: impl Into<Command>, port: &Port) -> Child {
    let mut command = command.into();
    command.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
    let mut child = command.spawn().unwrap_or_else(|error| {
        panic!("cannot run {command:?}: {error}; ./test installs what the tests need")
    });
    wait_until("a server listens", async || {
        assert_eq!(child.try_wait().unwrap(), None, "{command:?} has ended");
        tokio::net::TcpStream::connect(port.get_address()).await.is_ok()
    })
    .await;
    child
}
