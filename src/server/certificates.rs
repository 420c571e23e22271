//! The TLS settings, and the files that they are read from.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

use x509_cert::{Certificate, der::Decode};

use crate::{client::crypto_provider, model::Timestamp};

#[derive(Debug, Clone)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Clients are asked for a certificate from one of these authorities.
    pub client_authorities: Option<PathBuf>,
    pub requires_client_certificate: bool,
}

pub(super) struct Certificates {
    files: TlsFiles,
    /// The configuration comes with the expiry of its certificate.
    current: ArcSwap<(Arc<ServerConfig>, Option<Timestamp>)>,
}

impl Certificates {
    pub(super) fn load(files: TlsFiles) -> anyhow::Result<Self> {
        Ok(Self { current: ArcSwap::from_pointee(files.read()?), files })
    }

    /// New connections get the new files. After an error they keep getting the old ones.
    pub(super) fn reload(&self) -> anyhow::Result<()> {
        self.current.store(Arc::new(self.files.read()?));
        Ok(())
    }

    pub(super) fn current(&self) -> Arc<ServerConfig> {
        self.current.load().0.clone()
    }

    pub(super) fn expiry(&self) -> Option<Timestamp> {
        self.current.load().1
    }
}

impl TlsFiles {
    fn read(&self) -> anyhow::Result<(Arc<ServerConfig>, Option<Timestamp>)> {
        let verifier = match &self.client_authorities {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let authorities = read_authorities(path)?;
                let builder = WebPkiClientVerifier::builder_with_provider(authorities.into(), crypto_provider());
                let builder = if self.requires_client_certificate { builder } else { builder.allow_unauthenticated() };
                builder.build()?
            }
        };
        let (chain, key) = (read_certificates(&self.certificate)?, self.key.display());
        let private_key = PrivateKeyDer::from_pem_slice(read_text(&self.key)?.as_bytes())
            .with_context(|| format!("cannot read a PEM private key from {key}"))?;
        let own = chain.first().and_then(|own| Certificate::from_der(own).ok());
        let expiry =
            own.map(|own| Timestamp::default() + own.tbs_certificate().validity().not_after.to_unix_duration());
        ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, private_key)
            .map(|config| (Arc::new(config), expiry))
            .with_context(|| format!("cannot use the key {key} with the certificate {}", self.certificate.display()))
    }
}

pub(super) fn read_authorities(path: &Path) -> anyhow::Result<RootCertStore> {
    let mut authorities = RootCertStore::empty();
    for certificate in read_certificates(path)? {
        authorities.add(certificate).with_context(|| format!("cannot use {}", path.display()))?;
    }
    Ok(authorities)
}

/// Reads a text file, and drops the byte-order mark that some editors add.
pub(super) fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_slice_iter(read_text(path)?.as_bytes()).collect::<Result<Vec<_>, _>>();
    let certificates = certificates.with_context(|| format!("cannot read certificates from {}", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}
