use std::future::poll_fn;
use std::time::Duration;

use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres::{AsyncMessage, Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::database_url::{CONNECT_TIMEOUT, ConnectError, DatabaseUrl, format_error_chain};
use crate::tls::{self, TlsMode, TlsOptions};

/// Opens a connection, driven by a task on the current runtime until the client is dropped.
///
/// It sets nothing on the session, so it suits a pooler in transaction mode.
pub async fn open_connection(url: &str) -> Result<Client, ConnectError> {
    let mut address = DatabaseUrl::from_url(url)?;
    let tls = TlsOptions::take_from_url(&mut address)?;
    let mut config = build_config(&address)?;
    let mode = tls.select_mode(list_hosts(&config).iter().map(String::as_str));
    config.ssl_mode(match mode {
        TlsMode::Disable => SslMode::Disable,
        TlsMode::Prefer => SslMode::Prefer,
        TlsMode::Require | TlsMode::VerifyCa | TlsMode::VerifyFull => SslMode::Require,
    });
    let connector = MakeRustlsConnect::new(tls.build_client_config(mode)?);

    // The driver's timeout covers only the TCP handshake, which an unresponsive server still completes.
    let host_timeout = config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
    let total_timeout = host_timeout.saturating_mul(config.get_hosts().len().max(1) as u32);
    let unreachable =
        |cause| ConnectError::Unreachable { server: address.to_redacted_url(), cause };
    let (client, mut connection) = tokio::time::timeout(total_timeout, config.connect(connector))
        .await
        .map_err(|_| unreachable(format!("no answer in {} s", total_timeout.as_secs())))?
        .map_err(|error| unreachable(tls::append_remedy(describe_error(&error))))?;
    tokio::spawn(async move {
        while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
            // A commit whose wait for the standby is cancelled reports success, with this warning. Closing
            // the connection first makes the caller see a commit with an unknown outcome.
            if matches!(message, AsyncMessage::Notice(notice) if notice.file() == Some("syncrep.c"))
            {
                break;
            }
        }
    });
    Ok(client)
}

/// Formats the server's message, SQLSTATE and hint. The driver's `Display` prints only "db error".
pub fn describe_error(error: &tokio_postgres::Error) -> String {
    let Some(error) = error.as_db_error() else { return format_error_chain(error) };
    let hint = error.hint().map(|hint| format!(". {hint}")).unwrap_or_default();
    format!("{} (SQLSTATE {}){hint}", error.message(), error.code().code())
}

fn build_config(address: &DatabaseUrl) -> Result<Config, ConnectError> {
    let url = address.to_driver_url("postgres");
    let mut config: Config =
        url.parse().map_err(|error| ConnectError::Url(format_error_chain(&error)))?;
    if config.get_application_name().is_none() {
        config.application_name("hookonce");
    }
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(CONNECT_TIMEOUT);
    }
    // With several hosts, connect only to the primary.
    if config.get_hosts().len() > 1 && config.get_target_session_attrs() == TargetSessionAttrs::Any
    {
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    }
    // The system's default keepalive takes two hours to detect a dead server.
    if !url.contains("keepalives") {
        config.keepalives_idle(Duration::from_secs(5)).keepalives_interval(Duration::from_secs(2));
        config.keepalives_retries(3);
    }
    if config.get_tcp_user_timeout().is_none() {
        config.tcp_user_timeout(Duration::from_secs(30));
    }
    Ok(config)
}

fn list_hosts(config: &Config) -> Vec<String> {
    let names = config.get_hosts().iter().filter_map(|host| match host {
        Host::Tcp(name) => Some(name.clone()),
        #[cfg(unix)]
        Host::Unix(_) => None,
    });
    names.chain(config.get_hostaddrs().iter().map(ToString::to_string)).collect()
}
