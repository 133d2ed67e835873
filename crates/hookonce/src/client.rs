//! Calls the admin API of a running gateway.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, bail};
use hookonce_core::settings::{Secret, TlsFiles};
use hookonce_engine::tls;
use reqwest::header::USER_AGENT;
use reqwest::redirect::Policy;
use reqwest::{ClientBuilder, Method, RequestBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::settings_file;

/// Exceeds the maximum `wait_seconds` of a lease. Without it, `status` would hang on an unresponsive gateway.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
/// For operations whose duration grows with the store's size.
const LONG_OPERATION_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub struct AdminClient {
    http: reqwest::Client,
    base: reqwest::Url,
    token: Secret,
}

impl AdminClient {
    /// Reads the admin address and the token from the settings in `file`.
    pub fn new(file: &Path) -> anyhow::Result<AdminClient> {
        let top = settings_file::load_server_settings(
            file,
            &["admin_listen", "admin_token", "admin_tls"],
        )?;
        let token = match top.admin_token {
            Some(token) => token,
            None => settings_file::read_token(
                &settings_file::load_store_location(file)?.get_token_path(file),
            )
            .map_err(|error| anyhow!("{error:#}; `hookonce serve` makes it at its first start"))?,
        };
        let (http, base) = build_local_client(top.admin_listen, top.admin_tls.as_ref())?;
        AdminClient::with_http_client(http, base, token)
    }

    /// `base` is the URL of the admin listener.
    pub fn from_url(base: reqwest::Url, token: Secret) -> anyhow::Result<AdminClient> {
        AdminClient::with_http_client(create_direct_client_builder().build()?, base, token)
    }

    fn with_http_client(
        http: reqwest::Client,
        mut base: reqwest::Url,
        token: Secret,
    ) -> anyhow::Result<AdminClient> {
        anyhow::ensure!(base.scheme().starts_with("http"), "{base} is not an http or https URL");
        base.path_segments_mut().expect("an http URL has a path").pop_if_empty().push("api");
        Ok(AdminClient { http, base, token })
    }

    /// Returns a console login link that is valid for `ttl`.
    pub fn build_login_link(&self, ttl: Duration) -> String {
        hookonce_admin::build_login_link(
            self.base.as_str().trim_end_matches("api"),
            &self.token,
            ttl,
        )
    }

    /// `path` holds the segments after `/api`, which may contain any text.
    pub async fn get_json<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
    ) -> anyhow::Result<T> {
        self.send_request(self.build_request(Method::GET, path).query(query)).await
    }

    pub async fn post_json<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: &impl Serialize,
    ) -> anyhow::Result<T> {
        self.send_request(self.build_request(Method::POST, path).json(body)).await
    }

    pub async fn post_long_operation<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: &impl Serialize,
    ) -> anyhow::Result<T> {
        self.send_request(
            self.build_request(Method::POST, path).json(body).timeout(LONG_OPERATION_TIMEOUT),
        )
        .await
    }

    fn build_request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an http URL has a path").extend(path);
        self.http
            .request(method, url)
            .bearer_auth(self.token.expose())
            .header(USER_AGENT, concat!("hookonce/", env!("CARGO_PKG_VERSION")))
    }

    async fn send_request<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> anyhow::Result<T> {
        let response = request
            .send()
            .await
            .map_err(|error| build_connection_error(self.base.authority(), error))?;
        let status = response.status();
        if !status.is_success() {
            let body: serde_json::Value = response.json().await.unwrap_or_default();
            bail!("{}", body["error"].as_str().unwrap_or(status.as_str()));
        }
        Ok(response.json().await?)
    }
}

/// Returns a builder for a client that uses no proxy and follows no redirects.
pub fn create_direct_client_builder() -> ClientBuilder {
    reqwest::Client::builder().no_proxy().redirect(Policy::none()).timeout(REQUEST_TIMEOUT)
}

pub fn build_connection_error(address: &str, error: reqwest::Error) -> anyhow::Error {
    anyhow!(
        "no gateway answers at {address}: {}; is `hookonce serve` running?",
        get_root_cause(error)
    )
}

/// Returns the root cause of `error`, such as "Connection refused".
pub fn get_root_cause(error: reqwest::Error) -> String {
    anyhow!(error.without_url()).root_cause().to_string()
}

/// Returns a client for the local listener at `address`, and that listener's URL.
pub fn build_local_client(
    address: SocketAddr,
    tls: Option<&TlsFiles>,
) -> anyhow::Result<(reqwest::Client, reqwest::Url)> {
    let (builder, scheme) = match tls {
        Some(files) => (
            create_direct_client_builder()
                .tls_backend_preconfigured(tls::build_pinned_client_config(files)?),
            "https",
        ),
        None => (create_direct_client_builder(), "http"),
    };
    Ok((builder.build()?, format!("{scheme}://{}", to_connect_address(address)).parse()?))
}

/// Replaces a wildcard IP in `address` with the loopback IP.
pub fn to_connect_address(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    address
}
