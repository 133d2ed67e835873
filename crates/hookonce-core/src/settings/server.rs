//! The top-level keys of the settings file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::document::{Document, SettingsTable, resolve_relative_path};
use super::{Environment, Period, Secret, SettingsError, ValidationError};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Top")]
pub struct ServerSettings {
    /// The public address: `/in/<source>` and `/healthz`.
    pub listen: SocketAddr,
    /// The address of the console, `/api`, `/out`, `/metrics` and the probes.
    pub admin_listen: SocketAddr,
    /// Grants full access to the admin listener. If absent, one is generated and stored in a private file.
    pub admin_token: Option<Secret>,
    /// Grants access only to `/out`, contacts and `pull`.
    pub app_token: Option<Secret>,
    /// Grants read-only access to the console and the API.
    pub read_token: Option<Secret>,
    /// The public host names of the admin listener. IP addresses and private names are always accepted.
    pub admin_hosts: Vec<String>,
    /// Serves `listen` over HTTPS.
    pub tls: Option<TlsFiles>,
    /// Serves `admin_listen` over HTTPS.
    pub admin_tls: Option<TlsFiles>,
    /// A directory, or `postgres://…`.
    pub store: Secret,
    /// Larger requests are rejected with 413.
    pub body_bytes_max: usize,
    pub keep: RetentionSettings,
    /// Names such as `routes.old`, whose stored state may be dropped.
    pub retired: Vec<String>,
    /// The accepted changes of key expressions, each as `hookonce check` names it.
    pub accepted_changes: Vec<String>,
}

/// The retention periods of data that has no outstanding deliveries.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Keep")]
pub struct RetentionSettings {
    pub bodies: Period,
    /// A duplicate that arrives after this period is treated as a new event.
    pub keys: Period,
    /// How many of each source's quarantined events are kept until they are rerouted or erased.
    pub quarantined: usize,
}

/// Two PEM files. A reload reads them again.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TlsFiles {
    /// The certificate, followed by its chain.
    pub cert: PathBuf,
    /// Its private key.
    pub key: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreLocation {
    Directory(PathBuf),
    Postgres(Secret),
}

impl Default for ServerSettings {
    fn default() -> ServerSettings {
        ServerSettings {
            listen: ([0, 0, 0, 0], 8080).into(),
            admin_listen: ([127, 0, 0, 1], 8081).into(),
            admin_token: None,
            app_token: None,
            read_token: None,
            admin_hosts: Vec::new(),
            tls: None,
            admin_tls: None,
            store: Secret::new("hookonce-data"),
            body_bytes_max: 10 << 20,
            keep: RetentionSettings::default(),
            retired: Vec::new(),
            accepted_changes: Vec::new(),
        }
    }
}

impl Default for RetentionSettings {
    fn default() -> RetentionSettings {
        RetentionSettings {
            bodies: Period::from_days(31),
            keys: Period::from_days(90),
            quarantined: 100_000,
        }
    }
}

impl ServerSettings {
    /// Reads only these top-level keys and leaves the rest at their defaults, so that a command
    /// can find the gateway without the senders' secrets in its environment.
    pub fn parse_selected_keys(
        keys: &[&str],
        text: &str,
        file: &Path,
        environment: &dyn Environment,
    ) -> Result<ServerSettings, SettingsError> {
        let table = Document::from_toml(text, file, environment)?.take_root_table().split_off(keys);
        Ok(table.deserialize_entries::<ServerSettings>()?.resolve_tls_paths(file))
    }

    pub(super) fn from_table(table: SettingsTable) -> Result<ServerSettings, SettingsError> {
        let settings: ServerSettings = table.deserialize_entries()?;
        settings.validate_settings().map_err(|error| table.locate_error(error))?;
        Ok(settings.resolve_tls_paths(table.file()))
    }

    fn resolve_tls_paths(mut self, file: &Path) -> ServerSettings {
        for tls in self.tls.iter_mut().chain(&mut self.admin_tls) {
            for path in [&mut tls.cert, &mut tls.key] {
                *path = resolve_relative_path(file, &path.to_string_lossy());
            }
        }
        self
    }

    fn validate_settings(&self) -> Result<(), ValidationError> {
        let tokens = [
            ("admin_token", &self.admin_token),
            ("app_token", &self.app_token),
            ("read_token", &self.read_token),
        ];
        for (index, (key, token)) in tokens.iter().enumerate() {
            let Some(text) = token.as_ref().map(Secret::expose) else { continue };
            if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(ValidationError::new(
                    key,
                    "a token is made of ASCII letters, digits and signs, without spaces",
                ));
            }
            crate::token::check_token_length(key, text.as_bytes())?;
            if let Some((other_key, _)) = tokens[..index].iter().find(|(_, other)| other == token) {
                return Err(ValidationError::new(
                    key,
                    format!("it equals `{other_key}`; give each its own value"),
                ));
            }
        }
        if self.listen == self.admin_listen && self.listen.port() != 0 {
            return Err(ValidationError::new(
                "admin_listen",
                "it equals `listen`; choose another port",
            ));
        }
        if let Some(host) = self.admin_hosts.iter().find(|host| host.contains([':', '/', '*'])) {
            let message = format!("write `{host}` as a bare name, like \"hooks.example.com\"");
            return Err(ValidationError::new("admin_hosts", message));
        }
        if self.store.expose().contains("://") && !is_postgres(self.store.expose()) {
            return Err(ValidationError::new(
                "store",
                "the store is a folder or a `postgres://` URL",
            ));
        }
        if !(1..=100 << 20).contains(&self.body_bytes_max) {
            return Err(ValidationError::new(
                "body_bytes_max",
                "choose between 1 and 104857600 (100 MiB)",
            ));
        }
        if self.keep.keys < self.keep.bodies {
            return Err(ValidationError::new(
                "keep",
                "keys must be kept at least as long as bodies",
            ));
        }
        let has_known_prefix = |name: &&String| {
            ["sources.", "routes.", "destinations."].iter().any(|kind| name.starts_with(kind))
        };
        match self.retired.iter().find(|name| !has_known_prefix(name)) {
            Some(name) => Err(ValidationError::new(
                "retired",
                format!("write `{name}` as `sources.NAME`, `routes.NAME` or `destinations.NAME`"),
            )),
            None => Ok(()),
        }
    }
}

impl StoreLocation {
    /// `file` is the settings file that names it.
    pub fn new(store: &Secret, file: &Path) -> StoreLocation {
        if is_postgres(store.expose()) {
            return StoreLocation::Postgres(store.clone());
        }
        StoreLocation::Directory(resolve_relative_path(file, store.expose()))
    }

    /// Returns the path of the generated admin token, used when `admin_token` is not set.
    pub fn get_token_path(&self, file: &Path) -> PathBuf {
        match self {
            StoreLocation::Directory(directory) => directory.join("admin-token"),
            StoreLocation::Postgres(_) => resolve_relative_path(file, "hookonce-admin-token"),
        }
    }
}

fn is_postgres(store: &str) -> bool {
    store.starts_with("postgres://") || store.starts_with("postgresql://")
}
