//! Runs the real binary in its own temporary directory.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use hookonce_core::settings::Settings;
use hookonce_sandbox::paygate::PaygateMock;
use hookonce_testkit::servers::Port;
use serde_json::Value;

use super::{WebhookSender, wait_until};

pub const TOKEN: &str = "admin-token-of-the-tests";

/// A gateway process. Dropping it kills the process, and prints the end of its log if the test failed.
pub struct Gateway {
    pub client: reqwest::Client,
    /// Environment variables for the next start.
    pub env: Vec<(String, String)>,
    directory: tempfile::TempDir,
    public_port: Port,
    admin_port: Port,
    child: Option<Child>,
}

/// The exit code and output of a command.
#[derive(Debug)]
pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A command that runs the binary in `directory`.
pub fn build_hookonce_command(directory: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hookonce"));
    command.current_dir(directory).stdin(Stdio::null());
    command
}

impl CommandOutput {
    pub async fn from_command(command: Command) -> CommandOutput {
        let output = tokio::process::Command::from(command).kill_on_drop(true).output();
        let output = output.await.unwrap();
        let decode_text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let code = output.status.code().unwrap_or(-1);
        CommandOutput {
            code,
            stdout: decode_text(&output.stdout),
            stderr: decode_text(&output.stderr),
        }
    }

    /// Asserts that the exit code is 0, and returns stdout.
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts that the exit code is not 0, and returns stderr.
    #[track_caller]
    pub fn expect_failure(self) -> String {
        assert_ne!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stderr
    }
}

impl Gateway {
    /// `settings` is the settings file without `listen`, `admin_listen` and `admin_token`.
    pub async fn start(settings: &str) -> Gateway {
        let mut gateway = Gateway::new_stopped(settings);
        gateway.restart().await;
        gateway
    }

    pub fn new_stopped(settings: &str) -> Gateway {
        let gateway = Gateway {
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
            env: Vec::new(),
            directory: tempfile::tempdir().unwrap(),
            public_port: Port::reserve_unused(),
            admin_port: Port::reserve_unused(),
            child: None,
        };
        gateway.write_settings(settings);
        gateway
    }

    pub fn write_settings(&self, settings: &str) {
        let public_address = self.public_port.get_address();
        let admin_address = self.admin_port.get_address();
        let listener_keys =
            format!("listen = '{public_address}'\nadmin_listen = '{admin_address}'");
        fs::write(
            self.resolve_path("hookonce.toml"),
            format!("{listener_keys}\nadmin_token = '{TOKEN}'\n{settings}"),
        )
        .unwrap();
    }

    pub fn edit_settings(&self, transform: impl FnOnce(String) -> String) {
        let file = self.resolve_path("hookonce.toml");
        fs::write(&file, transform(fs::read_to_string(&file).unwrap())).unwrap();
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The embedded store's database.
    pub fn open_database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.resolve_path("hookonce-data/hookonce.db")).unwrap()
    }

    /// Whether the log or any file of the embedded store contains `text`.
    pub fn has_text_on_disk(&self, text: &str) -> bool {
        let store = fs::read_dir(self.resolve_path("hookonce-data")).into_iter().flatten();
        let files = store.map(|entry| entry.unwrap().path()).chain([self.resolve_path("log")]);
        let mut contents = files.filter_map(|path| match fs::read(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
            read => Some(read.unwrap()),
        });
        contents.any(|bytes| memchr::memmem::find(&bytes, text.as_bytes()).is_some())
    }

    /// Kills any running process, starts a new one on the same ports, and waits until it is ready.
    pub async fn restart(&mut self) {
        self.spawn_process();
        wait_until("the gateway is ready", async || {
            let exit_status = self.child.as_mut().unwrap().try_wait().unwrap();
            assert_eq!(exit_status, None, "the gateway did not start");
            self.is_ready().await
        })
        .await;
    }

    /// Kills any running process, and starts a new one without waiting for readiness.
    pub fn spawn_process(&mut self) {
        self.kill_process();
        let log =
            fs::File::options().create(true).append(true).open(self.resolve_path("log")).unwrap();
        self.child = Some(self.build_command(&["serve"]).stderr(log).spawn().unwrap());
    }

    pub async fn is_ready(&self) -> bool {
        let response = self.client.get(self.build_admin_url("/readyz")).send().await;
        response.is_ok_and(|response| response.status() == 200)
    }

    /// Terminates the process with SIGKILL.
    pub fn kill_process(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    pub fn get_pid(&self) -> u32 {
        self.child.as_ref().expect("the gateway runs").id()
    }

    /// `name` is a signal name without the `SIG` prefix, such as `HUP`.
    pub fn send_signal(&self, name: &str) {
        let mut kill = Command::new("sh");
        kill.args(["-c", r#"kill -s "$0" "$1""#, name, &self.get_pid().to_string()]);
        assert!(kill.status().unwrap().success());
    }

    /// Sends SIGTERM and waits for the process to exit.
    pub async fn stop_process(&mut self) -> ExitStatus {
        self.send_signal("TERM");
        self.wait_for_exit().await
    }

    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        let child = self.child.as_mut().unwrap();
        wait_until("the gateway exits", async || child.try_wait().unwrap().is_some()).await;
        self.child.take().unwrap().wait().unwrap()
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(self.resolve_path("log")).unwrap_or_default()
    }

    pub fn build_public_url(&self, path: &str) -> String {
        self.public_port.get_url() + path
    }

    pub fn build_admin_url(&self, path: &str) -> String {
        self.admin_port.get_url() + path
    }

    /// The settings file must not reference an environment variable.
    pub fn load_settings(&self) -> Settings {
        let file = self.resolve_path("hookonce.toml");
        Settings::from_toml(&fs::read_to_string(&file).unwrap(), &file, &()).unwrap()
    }

    /// Creates a sender that posts to `source` as its provider would.
    pub fn create_sender(&self, source: &str) -> WebhookSender {
        let settings = self.load_settings();
        let source_with_routes = settings.sources[source].clone();
        let url = self.build_public_url(&format!("/in/{source}"));
        WebhookSender { client: self.client.clone(), source_with_routes, url }
    }

    /// A request to the source `pay`, which `sandbox` has signed with its current key.
    pub fn build_paygate_webhook(
        &self,
        sandbox: &PaygateMock,
        event: &Value,
    ) -> reqwest::RequestBuilder {
        let id = event["id"].as_str().unwrap();
        let body = event.to_string();
        let signature =
            sandbox.sign_webhook(id, jiff::Timestamp::now().as_second(), body.as_bytes());
        let request = self.client.post(self.build_public_url("/in/pay"));
        request.header("x-pg-event-id", id).header("x-pg-signature", signature).body(body)
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = build_hookonce_command(self.directory.path());
        command.args(arguments).envs(self.env.iter().cloned());
        command
    }

    pub async fn run_command(&self, arguments: &[&str]) -> CommandOutput {
        CommandOutput::from_command(self.build_command(arguments)).await
    }

    /// A request to the admin listener, with the token.
    pub fn build_admin_request(
        &self,
        method: reqwest::Method,
        path: &str,
    ) -> reqwest::RequestBuilder {
        self.client.request(method, self.build_admin_url(path)).bearer_auth(TOKEN)
    }

    /// Sends a GET to the admin listener, and asserts status 200.
    pub async fn get_json(&self, path: &str) -> Value {
        fetch_json(self.build_admin_request(reqwest::Method::GET, path)).await
    }

    /// Sends a POST to the admin listener, and asserts status 200.
    pub async fn post_json(&self, path: &str, body: Value) -> Value {
        fetch_json(self.build_admin_request(reqwest::Method::POST, path).json(&body)).await
    }

    /// The first page of a list, oldest first.
    pub async fn list_items(&self, path: &str) -> Vec<Value> {
        self.get_json(path).await["items"].as_array().unwrap().iter().rev().cloned().collect()
    }

    /// The sum of the series `hookonce_<name>` whose labels contain `labels`.
    pub async fn get_metric(&self, name: &str, labels: &str) -> i64 {
        let response = self.client.get(self.build_admin_url("/metrics")).send().await.unwrap();
        let text = response.text().await.unwrap();
        let prefix = format!("hookonce_{name}{{");
        let series = text.lines().filter(|line| line.starts_with(&prefix) && line.contains(labels));
        series.map(|line| line.rsplit_once(' ').unwrap().1.parse::<i64>().unwrap()).sum()
    }

    /// Waits until no delivery is pending.
    pub async fn wait_until_drained(&self) {
        wait_until("no delivery is pending", async || self.is_drained().await).await;
    }

    /// Whether no delivery is pending. False while the store is unavailable.
    pub async fn is_drained(&self) -> bool {
        let response =
            self.build_admin_request(reqwest::Method::GET, "/api/destinations").send().await;
        let page: Value = response.unwrap().json().await.unwrap();
        page["items"].as_array().is_some_and(|destinations| {
            destinations.iter().all(|destination| destination["pending"] == 0)
        })
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.kill_process();
        if std::thread::panicking() {
            let log = self.read_log();
            let last_lines: Vec<_> = log.lines().rev().take(30).collect();
            last_lines.iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}

pub async fn fetch_status(request: reqwest::RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

async fn fetch_json(request: reqwest::RequestBuilder) -> Value {
    let response = request.send().await.unwrap();
    let status = response.status();
    let url = response.url().clone();
    let text = response.text().await.unwrap();
    assert_eq!(status, 200, "{url}: {text}");
    serde_json::from_str(&text).unwrap()
}
