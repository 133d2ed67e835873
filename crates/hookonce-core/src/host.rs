//! Decides which hosts may be contacted without TLS.

use std::net::IpAddr;

/// Whether `host`, a name or IP address, is loopback or on a private network.
pub fn is_private_host(host: &str) -> bool {
    const SUFFIXES: [&str; 4] = [".localhost", ".local", ".internal", ".svc"];
    match host.trim_matches(['[', ']']).parse() {
        Ok(IpAddr::V4(address)) => address.is_loopback() || address.is_private(),
        Ok(IpAddr::V6(address)) => address.is_loopback() || address.is_unique_local(),
        Err(_) => !host.contains('.') || SUFFIXES.iter().any(|suffix| host.ends_with(suffix)),
    }
}

/// Whether `url` uses HTTPS or has a private host, so that no third party can read or modify a request.
pub fn is_secure_url(url: &url::Url) -> bool {
    url.scheme() == "https" || url.host_str().is_some_and(is_private_host)
}
