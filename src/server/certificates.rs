//! The TLS settings, and the files that they are read from.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, anyhow, bail, ensure};
use arc_swap::ArcSwap;
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    sign::{CertifiedKey, SingleCertAndKey},
};

use x509_cert::{
    Certificate,
    der::{Decode, Encode},
};

use crate::{
    client::{
        crypto_provider,
        tls_files::{explain, is_version_1, parse_private_key, version_1_help},
    },
    model::Timestamp,
};

#[derive(Debug, Clone)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Clients are asked for a certificate from one of these authorities.
    pub client_authorities: Option<PathBuf>,
    pub requires_client_certificate: bool,
    /// The other nodes of a cluster must be able to verify the certificate.
    pub is_for_peers: bool,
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
        let key_file = self.key.display().to_string();
        let key = parse_private_key(read_text(&self.key)?.as_bytes(), &key_file)
            .map_err(|cause| anyhow!("cannot read a PEM private key from {key_file}: {cause}"))?;
        let chain = read_certificates(&self.certificate)?;
        let own = chain.first().and_then(|own| Certificate::from_der(own).ok());
        let expiry = own
            .as_ref()
            .map(|own| Timestamp::default() + own.tbs_certificate().validity().not_after.to_unix_duration());
        let certified = self.certify(chain, own.as_ref(), key).with_context(|| {
            format!("cannot use the key {key_file} with the certificate {}", self.certificate.display())
        })?;
        let config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
        Ok((Arc::new(config), expiry))
    }

    /// Checks that the key belongs to `own`, the first certificate of the chain.
    fn certify(
        &self,
        chain: Vec<CertificateDer<'static>>,
        own: Option<&Certificate>,
        key: PrivateKeyDer<'static>,
    ) -> anyhow::Result<CertifiedKey> {
        let certified = CertifiedKey::new(chain, crypto_provider().key_provider.load_private_key(key)?);
        let Err(error) = certified.keys_match() else { return Ok(certified) };
        let key_file = self.key.display().to_string();
        // rustls can present a version 1 certificate, and most clients accept one. But it cannot verify one.
        let Some(own) = own.filter(|_| is_version_1(&error) && !self.is_for_peers) else {
            bail!(explain(&error, &key_file))
        };
        let public_key = own.tbs_certificate().subject_public_key_info().to_der()?;
        ensure!(certified.key.public_key().is_some_and(|it| *it == *public_key), "the certificate is for another key");
        tracing::warn!(
            certificate = ?self.certificate,
            help = version_1_help(&key_file),
            "the certificate is of X.509 version 1, which shardmq's own commands and some other clients refuse"
        );
        Ok(certified)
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
