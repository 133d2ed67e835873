//! A whole gateway: the engine and its two listeners.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use hookonce_admin::AdminState;
use hookonce_admin::api::reload::ReloadFuture;
use hookonce_core::settings::{ServerSettings, Settings};
use hookonce_engine::tls::ReloadableAcceptor;
use hookonce_engine::{Engine, Listener};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;

use crate::settings_file;

pub struct Gateway {
    pub engine: Arc<Engine>,
    pub public_address: SocketAddr,
    pub admin_address: SocketAddr,
    pub reloader: Reloader,
    listeners: JoinSet<()>,
}

/// Applies the settings file to a running gateway, for both SIGHUP and `hookonce reload`.
#[derive(Clone)]
pub struct Reloader {
    engine: Arc<Engine>,
    file: PathBuf,
    /// The certificates of `listen` and `admin_listen`.
    certificates: [Option<ReloadableAcceptor>; 2],
}

impl Gateway {
    pub async fn start_serving(file: &Path) -> anyhow::Result<Gateway> {
        // The usual limit of 1,024 open files is below what the listeners alone may hold.
        let _ = rlimit::increase_nofile_limit(65_536);
        let settings = settings_file::load_settings(file)?;
        let server_settings = settings.server.clone();
        let token_file = settings.store.get_token_path(file);
        let certificates = load_certificates(&server_settings)?;
        let engine = Engine::start_gateway(settings).await?;
        let prepare_listeners = || {
            let generated_token = server_settings
                .admin_token
                .is_none()
                .then(|| settings_file::read_or_create_token(&token_file))
                .transpose()?;
            anyhow::Ok((
                generated_token,
                bind_listener("listen", server_settings.listen)?,
                bind_listener("admin_listen", server_settings.admin_listen)?,
            ))
        };
        let (generated_token, public, admin) = match prepare_listeners() {
            Ok(resources) => resources,
            Err(error) => {
                engine.shut_down().await;
                return Err(error);
            }
        };
        let mut gateway = Gateway {
            public_address: public.local_addr()?,
            admin_address: admin.local_addr()?,
            reloader: Reloader {
                engine: engine.clone(),
                file: file.into(),
                certificates: certificates.clone(),
            },
            engine,
            listeners: JoinSet::new(),
        };
        let [tls, admin_tls] = certificates;
        let public = Listener { socket: public, tls };
        let admin = Listener { socket: admin, tls: admin_tls };
        gateway.listeners.spawn(gateway.engine.clone().serve_public(public));
        let reloader = gateway.reloader.clone();
        let reload = move || Box::pin(reloader.clone().reload_settings()) as ReloadFuture;
        gateway.listeners.spawn(
            AdminState::new(gateway.engine.clone(), generated_token, reload).serve_listener(admin),
        );
        Ok(gateway)
    }

    /// Completes the in-flight requests, then the in-flight delivery attempts.
    pub async fn shut_down(self) {
        self.engine.stopping.cancel();
        self.listeners.join_all().await;
        self.engine.shut_down().await;
    }
}

impl Reloader {
    /// Returns the changes. On an error, the previous settings and certificates remain active.
    pub async fn reload_settings(self) -> Result<Vec<String>, String> {
        let result = self.apply_file().await.map_err(|error| format!("{error:#}"));
        self.engine.set_reload_error(result.clone().err());
        match &result {
            Ok(changes) => {
                tracing::info!(changes = changes.join(", "), "the settings were reloaded")
            }
            Err(error) => tracing::error!(error, "the old settings stay in force"),
        }
        result
    }

    async fn apply_file(&self) -> anyhow::Result<Vec<String>> {
        let old = self.engine.settings();
        let new = settings_file::load_settings(&self.file)?;
        let get_restart_only_values =
            |Settings { server: server_settings, store, .. }: &Settings| {
                let is_set = [
                    server_settings.admin_token.is_some(),
                    server_settings.tls.is_some(),
                    server_settings.admin_tls.is_some(),
                ];
                (
                    server_settings.listen,
                    server_settings.admin_listen,
                    store.clone(),
                    server_settings.body_bytes_max,
                    is_set,
                )
            };
        anyhow::ensure!(
            get_restart_only_values(&old) == get_restart_only_values(&new),
            "a change of `listen`, `admin_listen`, `store` or `body_bytes_max`, or adding or removing `admin_token`, `tls` or `admin_tls`, needs a restart"
        );
        let renewed = load_certificates(&new.server)?;
        let changes = self.engine.reload_settings(new).await?;
        let pairs = self.certificates.iter().flatten().zip(renewed.iter().flatten());
        pairs.for_each(|(old, new)| old.replace_certificate(new));
        Ok(changes)
    }
}

pub fn load_certificates(
    server_settings: &ServerSettings,
) -> anyhow::Result<[Option<ReloadableAcceptor>; 2]> {
    Ok([
        server_settings
            .tls
            .as_ref()
            .map(ReloadableAcceptor::from_files)
            .transpose()
            .context("`tls`")?,
        server_settings
            .admin_tls
            .as_ref()
            .map(ReloadableAcceptor::from_files)
            .transpose()
            .context("`admin_tls`")?,
    ])
}

fn bind_listener(key: &str, address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        // Connections that overflow the backlog would each wait 1 s for a SYN retransmission.
        socket.listen(4096)
    };
    listen().with_context(|| {
        format!("cannot listen on {address}; stop what uses it, or change `{key}`")
    })
}
