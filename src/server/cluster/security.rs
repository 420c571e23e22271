//! The cluster's secret, and TLS between nodes.

use std::{io, sync::Arc};

use anyhow::{Context, ensure};
use ring::hmac;
use rustls::{ClientConfig, ConnectionCommon, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{
    client::crypto_provider,
    server::{
        Certificates, ClusterConfig,
        certificates::{read_authorities, read_text},
    },
};

/// Whoever overhears a handshake can try guesses at leisure.
const SAFE_SECRET_SIZE: usize = 16;

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<Stream: AsyncRead + AsyncWrite + Send + Unpin> Duplex for Stream {}

/// A connection, and what ties a proof to its TLS session, so that nobody in the middle can pass one on.
pub(super) type Secured = (Box<dyn Duplex>, [u8; 32]);

pub(in crate::server) struct Security {
    pub(super) secret: hmac::Key,
    tls: Option<(Certificates, TlsConnector)>,
}

impl Security {
    pub(in crate::server) fn load(config: &ClusterConfig) -> anyhow::Result<Self> {
        let text =
            read_text(&config.secret_file).context("cannot read the cluster's secret (--cluster-secret-file)")?;
        let (secret, path) = (text.trim(), config.secret_file.display());
        ensure!(!secret.is_empty(), "{path} is empty\nhelp: `openssl rand -hex 32 > {path}` makes a secret");
        ensure!(
            !secret.contains(char::REPLACEMENT_CHARACTER),
            "{path} is not text\nhelp: `openssl rand -hex 32 > {path}` makes a secret"
        );
        if secret.len() < SAFE_SECRET_SIZE {
            tracing::warn!(file = %path, "the cluster's secret is short enough to be guessed");
        }
        let tls = config.tls.as_ref().map(|(files, authorities)| -> anyhow::Result<_> {
            let client =
                ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions()?;
            let client = client.with_root_certificates(read_authorities(authorities)?).with_no_client_auth();
            Ok((Certificates::load(files.clone())?, TlsConnector::from(Arc::new(client))))
        });
        Ok(Self { secret: hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), tls: tls.transpose()? })
    }

    pub(in crate::server) fn certificates(&self) -> Option<&Certificates> {
        self.tls.as_ref().map(|(certificates, _)| certificates)
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> io::Result<Secured> {
        let Some((certificates, _)) = &self.tls else { return Ok((Box::new(stream), [0; _])) };
        let stream = TlsAcceptor::from(certificates.current()).accept(stream).await.map_err(in_tls)?;
        binding(stream.get_ref().1).map(|binding| (Box::new(stream) as _, binding))
    }

    /// The peer's certificate must name the host in `address`.
    pub(super) async fn connect(&self, stream: TcpStream, address: &str) -> io::Result<Secured> {
        let Some((_, connector)) = &self.tls else { return Ok((Box::new(stream), [0; _])) };
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let stream = connector.connect(name, stream).await.map_err(in_tls)?;
        binding(stream.get_ref().1).map(|binding| (Box::new(stream) as _, binding))
    }
}

fn binding<Side>(connection: &ConnectionCommon<Side>) -> io::Result<[u8; 32]> {
    connection.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None).map_err(io::Error::other)
}

fn in_tls(error: io::Error) -> io::Error {
    io::Error::other(format!("TLS: {error}; all nodes need --cluster-tls-cert, or none"))
}
