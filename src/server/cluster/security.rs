//! The cluster's secret, and TLS between nodes.

use std::{io, sync::Arc};

use anyhow::{Context, ensure};
use ring::hmac;
use rustls::{ClientConfig, ConnectionCommon, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::self_signed::{self, SelfSigned};
use crate::{
    client::crypto_provider,
    server::{
        Certificates, ClusterConfig,
        certificates::{read_authorities, read_text},
    },
};

/// Whoever accepts this node's connection gets a proof, and can use it to guess a shorter secret offline.
const SAFE_SECRET_SIZE: usize = 16;
/// rustls by itself would make a system call for every 4 KiB.
const READ_SIZE: usize = 64 << 10;

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<Io: AsyncRead + AsyncWrite + Send + Unpin> Duplex for Io {}

pub(super) struct PeerSocket {
    pub(super) stream: Box<dyn Duplex>,
    /// This channel binding ties a proof to the TLS session, so that nobody in the middle can relay it. It is `None`
    /// without TLS.
    pub(super) binding: Option<[u8; 32]>,
}

#[derive(Clone, Copy)]
pub(super) enum Side {
    Caller,
    Called,
}

pub(in crate::server) struct Security {
    pub(super) secret: hmac::Key,
    /// These come from `--cluster-tls-*`. With them, a connection begins with TLS.
    tls: Option<(Certificates, TlsConnector)>,
    self_signed: SelfSigned,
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
        Ok(Self {
            secret: hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()),
            tls: tls.transpose()?,
            self_signed: SelfSigned::generate().context("cannot generate a certificate for the links between nodes")?,
        })
    }

    pub(in crate::server) fn certificates(&self) -> Option<&Certificates> {
        self.tls.as_ref().map(|(certificates, _)| certificates)
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> io::Result<PeerSocket> {
        let Some((certificates, _)) = &self.tls else { return Ok(PeerSocket::plain(stream)) };
        PeerSocket::accept(stream, &certificates.current().into()).await.map_err(with_own_certificates)
    }

    /// The peer's certificate must name the host in `address`.
    pub(super) async fn connect(&self, stream: TcpStream, address: &str) -> io::Result<PeerSocket> {
        let Some((_, connector)) = &self.tls else { return Ok(PeerSocket::plain(stream)) };
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        PeerSocket::connect(stream, connector, host).await.map_err(with_own_certificates)
    }

    /// Begins TLS with the generated certificate, unless the connection has TLS already.
    pub(super) async fn encrypt(&self, connection: PeerSocket, side: Side) -> io::Result<PeerSocket> {
        if connection.binding.is_some() {
            return Ok(connection);
        }
        let SelfSigned { acceptor, connector } = &self.self_signed;
        let encrypted = match side {
            Side::Caller => PeerSocket::connect(connection.stream, connector, self_signed::NAME).await,
            Side::Called => PeerSocket::accept(connection.stream, acceptor).await,
        };
        encrypted.map_err(|error| io::Error::other(format!("TLS: {error}")))
    }
}

impl PeerSocket {
    fn plain(stream: TcpStream) -> Self {
        Self { stream: Box::new(stream), binding: None }
    }

    async fn accept(stream: impl Duplex + 'static, acceptor: &TlsAcceptor) -> io::Result<Self> {
        let stream = acceptor.accept(BufReader::with_capacity(READ_SIZE, stream)).await?;
        Ok(Self { binding: Some(binding(stream.get_ref().1)?), stream: Box::new(stream) })
    }

    async fn connect(stream: impl Duplex + 'static, connector: &TlsConnector, host: &str) -> io::Result<Self> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let stream = connector.connect(name, BufReader::with_capacity(READ_SIZE, stream)).await?;
        Ok(Self { binding: Some(binding(stream.get_ref().1)?), stream: Box::new(stream) })
    }
}

fn binding<Data>(connection: &ConnectionCommon<Data>) -> io::Result<[u8; 32]> {
    connection.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None).map_err(io::Error::other)
}

fn with_own_certificates(error: io::Error) -> io::Error {
    io::Error::other(format!("TLS: {error}; all nodes need --cluster-tls-cert, or none"))
}
