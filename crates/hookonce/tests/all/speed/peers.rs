//! The implementations that Hookonce is compared with.

use std::process::Stdio;

use hookonce_testkit::get_repository_path;
use hookonce_testkit::servers::{Port, Postgres, ServerOptions};
use tokio::process::{Child, Command};

use crate::support::*;

/// Uses a server's usual settings, not those of the tests.
pub fn start_benchmark_postgres() -> Postgres {
    let settings = &["fsync=on", "shared_buffers=128MB", "max_wal_size=1GB"];
    Postgres::start_with_options(ServerOptions { settings, ..ServerOptions::default() })
}

pub struct PeerServer {
    pub url: String,
    _process: Child,
    _port: Port,
    _directory: tempfile::TempDir,
}

impl PeerServer {
    /// With `keys_url` the baseline verifies Ed25519 signatures, and otherwise HMAC.
    pub async fn start_baseline(server: &Postgres, keys_url: Option<&str>) -> PeerServer {
        let port = Port::reserve_unused();
        let mut node = Command::new("node");
        node.arg(get_repository_path("bench/baseline.js"))
            .envs(keys_url.map(|url| ("KEYS_URL", url)));
        node.env("DATABASE_URL", server.get_url(&server.create_database()))
            .env("SECRET", SHOP_SECRET);
        node.env("PORT", port.number.to_string());
        PeerServer::start(node, port, tempfile::tempdir().unwrap()).await
    }

    /// qhook on PostgreSQL, where it is fastest, with its limits raised. It needs to be installed,
    /// and to have no network but loopback, since it listens on every address.
    pub async fn start_qhook(server: &Postgres, app: &str) -> Option<PeerServer> {
        let routing_table = std::fs::read_to_string("/proc/net/route").unwrap();
        let installed = Command::new("qhook").arg("--version").output().await.is_ok();
        if !installed || routing_table.lines().count() > 1 {
            println!("qhook is not measured: install it, and use ./benchmark");
            return None;
        }
        let port = Port::reserve_unused();
        let directory = tempfile::tempdir().unwrap();
        let settings = serde_json::json!({
            "database": {"driver": "postgres", "url": server.get_url(&server.create_database())},
            "server": {"port": port.number, "max_inbound": 1024, "allow_private_urls": true},
            "worker": {"max_concurrency": 64, "batch_size": 256},
            "sources": {"s": {"type": "webhook", "verify": "standard-webhooks", "secret": SHOP_SECRET}},
            "handlers": {"app": {"source": "s", "events": ["*"], "url": app, "idempotency_key": "$.id"}},
        });
        std::fs::write(directory.path().join("qhook.yaml"), settings.to_string()).unwrap();
        let mut qhook = Command::new("qhook");
        qhook.arg("start").env("RUST_LOG", "error");
        Some(PeerServer::start(qhook, port, directory).await)
    }

    async fn start(mut command: Command, port: Port, directory: tempfile::TempDir) -> PeerServer {
        command.current_dir(&directory).stdout(Stdio::null()).kill_on_drop(true);
        let process = command.spawn().unwrap();
        let address = format!("127.0.0.1:{}", port.number);
        wait_until("the peer listens", async || {
            tokio::net::TcpStream::connect(&address).await.is_ok()
        })
        .await;
        PeerServer {
            url: format!("http://{address}"),
            _process: process,
            _port: port,
            _directory: directory,
        }
    }
}
