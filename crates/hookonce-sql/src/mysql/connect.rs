use std::path::PathBuf;
use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{ClientIdentity, Conn, DriverError, Error, Opts, OptsBuilder, SslOpts};

use super::describe_error;
use crate::database::UserDatabaseOptions;
use crate::database_url::{CONNECT_TIMEOUT, ConnectError, DatabaseUrl};
use crate::session::{IDLE_TRANSACTION_TIMEOUT, LOCK_TIMEOUT};
use crate::tls::{self, TlsMode, TlsOptions};

pub(super) async fn open_connection(options: &UserDatabaseOptions) -> Result<Conn, ConnectError> {
    let mut address = DatabaseUrl::from_url(&options.url)?;
    let tls = TlsOptions::take_from_url(&mut address)?;
    let url_options = Opts::from_url(&address.to_driver_url("mysql"))
        .map_err(|error| ConnectError::Url(error.to_string()))?;
    if url_options.db_name().is_none_or(str::is_empty) {
        return Err(ConnectError::Url("it names no database; end it with /NAME".to_owned()));
    }
    if url_options.ssl_opts().is_some() {
        return Err(ConnectError::Url(
            "write `sslmode=verify-full` in place of `require_ssl`".to_owned(),
        ));
    }
    let mode = tls.select_mode([url_options.ip_or_hostname()].into_iter());
    // Without `found_rows`, an UPDATE that leaves a row's values unchanged would report 0 matched rows.
    let builder = OptsBuilder::from_opts(url_options).client_found_rows(true).prefer_socket(false);
    let builder = builder.tcp_keepalive(Some(Duration::from_secs(5))).stmt_cache_size(256);
    let connecting = async {
        let mut connection =
            match Conn::new(builder.clone().ssl_opts(build_ssl_options(&tls, mode))).await {
                Err(Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if mode == TlsMode::Prefer =>
                {
                    Conn::new(builder).await
                }
                result => result,
            }?;
        connection.query_drop(build_session_settings(options.timeout)).await?;
        Ok(connection)
    };
    let unreachable =
        |cause| ConnectError::Unreachable { server: address.to_redacted_url(), cause };
    tokio::time::timeout(CONNECT_TIMEOUT, connecting)
        .await
        .map_err(|_| unreachable(format!("no answer in {CONNECT_TIMEOUT:?}")))?
        .map_err(|error| unreachable(tls::append_remedy(describe_error(&error))))
}

/// Strict mode rejects a value that does not fit instead of truncating it. Without `autocommit`, a read of
/// the receipts would open a snapshot that later reads share.
///
/// Only MariaDB executes the `/*M!` comment. MySQL has no idle timeout for transactions only, so there
/// `wait_timeout` also closes an idle connection, which is reopened on demand.
fn build_session_settings(timeout: Duration) -> String {
    let lock_timeout = LOCK_TIMEOUT.as_secs();
    let idle_timeout = IDLE_TRANSACTION_TIMEOUT.as_secs();
    format!(
        "SET sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES'), completion_type = 0,
           autocommit = 1, innodb_lock_wait_timeout = {lock_timeout}, lock_wait_timeout = {lock_timeout}, wait_timeout = {idle_timeout}
           /*M! , wait_timeout = DEFAULT, idle_transaction_timeout = {idle_timeout}, max_statement_time = {} */",
        timeout.as_secs_f64() + 0.1,
    )
}

/// The driver cannot verify the CA without the hostname, so `verify-ca` verifies both.
fn build_ssl_options(tls: &TlsOptions, mode: TlsMode) -> Option<SslOpts> {
    let file = |path: &String| PathBuf::from(path).into();
    let identity = tls
        .identity_files
        .as_ref()
        .map(|(certificate, key)| ClientIdentity::new(file(certificate), file(key)));
    let options = SslOpts::default()
        .with_client_identity(identity)
        .with_root_certs(tls.authority_file.iter().map(file).collect())
        .with_disable_built_in_roots(tls.authority_file.is_some())
        .with_danger_accept_invalid_certs(matches!(mode, TlsMode::Prefer | TlsMode::Require));
    (mode != TlsMode::Disable).then_some(options)
}
