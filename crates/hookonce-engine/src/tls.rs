//! TLS on the listeners, and the client that trusts exactly a listener's certificate.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;
use hookonce_core::settings::TlsFiles;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls13_signature};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    ClientConfig, DigitallySignedStruct, Error, ServerConfig, SignatureScheme, version,
};

/// A listener's certificate, which can be replaced while it serves.
#[derive(Clone)]
pub struct ReloadableAcceptor(Arc<ArcSwap<ServerConfig>>);

impl ReloadableAcceptor {
    pub fn from_files(files: &TlsFiles) -> anyhow::Result<ReloadableAcceptor> {
        let chain = read_certificates(&files.cert)?;
        let key = PrivateKeyDer::from_pem_file(&files.key).with_context(|| {
            format!("cannot read an unencrypted PEM key from {}", files.key.display())
        })?;
        let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let config = builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key);
        let config = config.with_context(|| {
            format!("{} is not the key of {}", files.key.display(), files.cert.display())
        })?;
        Ok(ReloadableAcceptor(Arc::new(ArcSwap::from_pointee(config))))
    }

    pub fn replace_certificate(&self, new: &ReloadableAcceptor) {
        self.0.store(new.0.load_full());
    }

    pub(crate) fn get_acceptor(&self) -> TlsAcceptor {
        self.0.load_full().into()
    }
}

/// For commands, which reach a listener by its address and not by the name on its certificate.
pub fn build_pinned_client_config(files: &TlsFiles) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let builder = builder.with_protocol_versions(&[&version::TLS13])?;
    let algorithms = builder.crypto_provider().signature_verification_algorithms;
    let pinned = PinnedCertificateVerifier {
        certificate: read_certificates(&files.cert)?.swap_remove(0),
        algorithms,
    };
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(pinned)).with_no_client_auth())
}

fn read_certificates(file: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let chain = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    let chain: Vec<_> = chain.with_context(|| format!("cannot read {}", file.display()))?;
    anyhow::ensure!(!chain.is_empty(), "{} holds no PEM certificate", file.display());
    Ok(chain)
}

#[derive(Debug)]
struct PinnedCertificateVerifier {
    certificate: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedCertificateVerifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let message = "it shows another certificate than the file's; reload it with SIGHUP";
        let is_match = *presented == self.certificate;
        is_match.then(ServerCertVerified::assertion).ok_or(Error::General(message.into()))
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::General("TLS 1.2 was not offered".into()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        presented: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, presented, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
