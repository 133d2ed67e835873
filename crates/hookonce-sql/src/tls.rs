//! TLS configuration for connections to a database server.

use std::sync::Arc;

use hookonce_core::host::is_private_host;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use rustls_platform_verifier::BuilderVerifierExt;

use crate::database_url::{ConnectError, DatabaseUrl};

/// PostgreSQL's `sslmode`, which MySQL's `ssl-mode` matches under other names.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TlsMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

pub(crate) struct TlsOptions {
    requested_mode: Option<TlsMode>,
    /// The CA certificate file. If `None`, the system's root certificates are trusted.
    pub authority_file: Option<String>,
    /// A certificate and its key, for servers that ask the client for one.
    pub identity_files: Option<(String, String)>,
}

impl TlsOptions {
    pub fn take_from_url(address: &mut DatabaseUrl) -> Result<Self, ConnectError> {
        let requested_mode = address
            .take_option(&["sslmode", "ssl-mode"])
            .map(|name| parse_mode(&name))
            .transpose()?;
        let authority_file = address.take_option(&["sslrootcert", "ssl-ca"]);
        let requested_mode = match (requested_mode, authority_file.as_deref()) {
            (None, Some(_)) | (Some(TlsMode::Require), Some("system")) => Some(TlsMode::VerifyFull),
            (Some(TlsMode::Require), Some(_)) => Some(TlsMode::VerifyCa),
            (Some(TlsMode::VerifyCa), None | Some("system")) => {
                return Err(ConnectError::Url("`verify-ca` needs `sslrootcert=FILE`".to_owned()));
            }
            _ => requested_mode,
        };
        let identity_files = match (
            address.take_option(&["sslcert", "ssl-cert"]),
            address.take_option(&["sslkey", "ssl-key"]),
        ) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => {
                return Err(ConnectError::Url("`sslcert` and `sslkey` go together".to_owned()));
            }
        };
        Ok(Self {
            requested_mode,
            authority_file: authority_file.filter(|file| file != "system"),
            identity_files,
        })
    }

    /// Returns `requested_mode` if set. Otherwise any public host in `hosts` requires `verify-full`, so
    /// that the password is never sent to an unverified server on the internet.
    pub fn select_mode<'a>(&self, mut hosts: impl Iterator<Item = &'a str>) -> TlsMode {
        self.requested_mode.unwrap_or_else(|| {
            if hosts.all(is_private_host) { TlsMode::Prefer } else { TlsMode::VerifyFull }
        })
    }

    pub fn build_client_config(&self, mode: TlsMode) -> Result<ClientConfig, ConnectError> {
        let invalid =
            |error: rustls::Error| ConnectError::Url(format!("TLS cannot be set up: {error}"));
        let provider = Arc::new(aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider.clone());
        let builder = builder.with_safe_default_protocol_versions().map_err(invalid)?;
        let builder = match (mode, &self.authority_file) {
            (TlsMode::VerifyFull, Some(file)) => {
                builder.with_root_certificates(load_root_store(file)?)
            }
            (TlsMode::VerifyFull, None) => builder.with_platform_verifier().map_err(invalid)?,
            (_, file) => {
                let file = file.as_deref().filter(|_| mode == TlsMode::VerifyCa);
                let verifier = NoHostnameVerifier {
                    authorities: file.map(load_root_store).transpose()?,
                    provider,
                };
                builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
            }
        };
        let Some((certificate, key)) = &self.identity_files else {
            return Ok(builder.with_no_client_auth());
        };
        let key =
            PrivateKeyDer::from_pem_file(key).map_err(|error| build_read_error(key, error))?;
        builder.with_client_auth_cert(load_certificates(certificate)?, key).map_err(invalid)
    }
}

/// Appends the remedy to `cause` if it is a TLS failure.
pub(crate) fn append_remedy(cause: String) -> String {
    if cause.contains("invalid peer certificate") {
        format!(
            "{cause}. Name the server's authority with `sslrootcert=FILE` in the URL, and use the host name on its certificate"
        )
    } else if cause.contains("does not support TLS")
        || cause.contains("does not have this capability")
    {
        format!("{cause}. On a network that you trust, add `sslmode=disable` to the URL")
    } else {
        cause
    }
}

fn parse_mode(name: &str) -> Result<TlsMode, ConnectError> {
    match name.to_ascii_lowercase().replace('_', "-").as_str() {
        "disable" | "disabled" => Ok(TlsMode::Disable),
        "allow" | "prefer" | "preferred" => Ok(TlsMode::Prefer),
        "require" | "required" => Ok(TlsMode::Require),
        "verify-ca" => Ok(TlsMode::VerifyCa),
        "verify-full" | "verify-identity" => Ok(TlsMode::VerifyFull),
        _ => Err(ConnectError::Url(format!(
            "`sslmode` is `{name}`; use disable, prefer, require, verify-ca or verify-full"
        ))),
    }
}

fn load_certificates(file: &str) -> Result<Vec<CertificateDer<'static>>, ConnectError> {
    let result = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    result.map_err(|error| build_read_error(file, error))
}

fn load_root_store(file: &str) -> Result<RootCertStore, ConnectError> {
    let mut store = RootCertStore::empty();
    match store.add_parsable_certificates(load_certificates(file)?) {
        (0, _) => Err(build_read_error(file, "it holds no PEM certificate")),
        _ => Ok(store),
    }
}

fn build_read_error(file: &str, cause: impl std::fmt::Display) -> ConnectError {
    ConnectError::Url(format!("cannot read {file}: {cause}"))
}

/// For the modes below `verify-full`: verifies the certificate chain if `authorities` is set, and never the
/// hostname.
#[derive(Debug)]
struct NoHostnameVerifier {
    authorities: Option<RootCertStore>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for NoHostnameVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        _name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(authorities) = &self.authorities {
            let parsed = ParsedCertificate::try_from(certificate)?;
            let algorithms = self.provider.signature_verification_algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                authorities,
                chain,
                now,
                algorithms,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_mode_skips_verification_only_for_private_hosts() {
        let tls = TlsOptions { requested_mode: None, authority_file: None, identity_files: None };
        for host in
            ["localhost", "127.0.0.1", "[::1]", "10.1.2.3", "db", "pg.shop.svc.cluster.local"]
        {
            assert!(tls.select_mode([host].into_iter()) == TlsMode::Prefer, "{host}");
        }
        for host in ["db.example.com", "203.0.113.9", "2001:db8::1", "internal.example.com"] {
            assert!(
                tls.select_mode(["localhost", host].into_iter()) == TlsMode::VerifyFull,
                "{host}"
            );
        }
    }
}
