//! The client's TLS settings.

use std::{fmt, sync::Arc};

use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, pem::PemObject},
};

use super::{
    Error, Result,
    tls_files::{SOME_KEY_FILE, explain, parse_private_key},
};

/// The authorities to trust, and the client certificate to present. The broker's certificate and host name are always
/// checked.
#[derive(Clone, Default)]
#[must_use]
pub struct Tls {
    authorities: Option<Vec<u8>>,
    certificate_and_key: Option<(Vec<u8>, Vec<u8>)>,
}

impl Tls {
    /// Trusts the operating system's authorities, and presents no certificate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trusts only the authorities in this PEM text.
    pub fn authorities(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { authorities: Some(pem.into()), ..self }
    }

    /// Presents this certificate chain, for which `key` is the private key. Both are PEM text.
    pub fn client_certificate(self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        Self { certificate_and_key: Some((chain.into(), key.into())), ..self }
    }

    pub(super) fn config(&self) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.authorities {
            Some(pem) => certificates(pem)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err(invalid("there is no certificate authority to trust"));
        }
        let builder = ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
        let builder = builder.map_err(invalid)?.with_root_certificates(roots);
        match &self.certificate_and_key {
            Some((chain, key)) => {
                let key =
                    parse_private_key(key, SOME_KEY_FILE).map_err(|error| invalid(format!("the key: {error}")))?;
                builder
                    .with_client_auth_cert(certificates(chain)?, key)
                    .map_err(|error| invalid(explain(&error, SOME_KEY_FILE)))
            }
            None => Ok(builder.with_no_client_auth()),
        }
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tls").finish_non_exhaustive()
    }
}

/// All TLS in this crate uses this provider, because rustls's process-wide default may belong to the host program.
#[allow(deprecated, reason = "aws-lc, which adds post-quantum key exchange, takes minutes more to build")]
pub(crate) fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(invalid)
}

fn invalid(cause: impl fmt::Display) -> Error {
    Error::Invalid(format!("cannot set up TLS: {cause}"))
}
