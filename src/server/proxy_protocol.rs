//! The PROXY protocol, versions 1 and 2, with which a load balancer names the client that it relays.

use std::{
    io::Read,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use ipnet::IpNet;
use ppp::{PartialResult, v1, v2};
use shardmq_shards::has_input;
use tokio::io::AsyncReadExt;

use crate::protocol::amqp091::SocketAddresses;

/// The specification sets this limit for version 1.
const LINE_SIZE_MAX: usize = 107;
/// Version 2 allows 64 KiB of extensions, but proxies send a few hundred bytes at most.
const SIZE_MAX: usize = 4 << 10;
const PEEK_SIZE: usize = 512;
const MISSING: &str = "it comes from an address in --proxy-protocol-from, but sent no PROXY protocol header";
const INVALID: &str = "the PROXY protocol header is invalid";
pub(super) const MISSED_HEADER: &str = "the PROXY protocol header did not arrive within 10 s";

/// The networks whose connections must begin with a header. Nobody else's header is read.
#[derive(Clone, Default)]
pub struct Proxies(Arc<[IpNet]>);

/// Reads one header, and leaves what follows it in the socket.
#[derive(Default)]
pub(super) struct HeaderReader {
    received: Vec<u8>,
}

pub(super) enum Progress {
    Incomplete,
    /// The peer has gone without a byte, as a health check does.
    Closed,
    Complete(Header),
}

/// A proxy gives no addresses for a connection of its own, or for one that it cannot describe.
pub(super) struct Header {
    source_and_destination: Option<(SocketAddr, SocketAddr)>,
}

impl FromIterator<IpNet> for Proxies {
    fn from_iter<Networks: IntoIterator<Item = IpNet>>(networks: Networks) -> Self {
        Self(networks.into_iter().collect())
    }
}

impl Proxies {
    pub(super) fn includes(&self, peer: SocketAddr) -> bool {
        self.0.iter().any(|network| network.contains(&peer.ip().to_canonical()))
    }
}

impl HeaderReader {
    /// Reads as much as has arrived, and never waits.
    pub(super) fn read_arrived(&mut self, mut stream: &TcpStream) -> anyhow::Result<Progress> {
        let mut buffer = [0; PEEK_SIZE];
        while has_input(stream) {
            let size = stream.peek(&mut buffer).unwrap_or(0);
            let (used, progress) = self.add(&buffer[..size])?;
            stream.read_exact(&mut buffer[..used])?;
            if !matches!(progress, Progress::Incomplete) {
                return Ok(progress);
            }
        }
        Ok(Progress::Incomplete)
    }

    /// Returns `None` if the peer has gone without a byte.
    pub(super) async fn read(mut self, stream: &mut tokio::net::TcpStream) -> anyhow::Result<Option<Header>> {
        let mut buffer = [0; PEEK_SIZE];
        loop {
            let size = stream.peek(&mut buffer).await.unwrap_or(0);
            let (used, progress) = self.add(&buffer[..size])?;
            stream.read_exact(&mut buffer[..used]).await?;
            match progress {
                Progress::Incomplete => {}
                Progress::Closed => return Ok(None),
                Progress::Complete(header) => return Ok(Some(header)),
            }
        }
    }

    /// Also returns how many of the bytes belong to the header. No bytes mean the end of the stream.
    fn add(&mut self, bytes: &[u8]) -> anyhow::Result<(usize, Progress)> {
        let size_before = self.received.len();
        if bytes.is_empty() {
            ensure!(size_before == 0, "the connection ended in the middle of its PROXY protocol header");
            return Ok((0, Progress::Closed));
        }
        self.received.extend_from_slice(&bytes[..bytes.len().min(SIZE_MAX - size_before)]);
        let starts_like = |prefix: &[u8]| self.received.iter().zip(prefix).all(|(found, expected)| found == expected);
        let parsed = if starts_like(v2::PROTOCOL_PREFIX) {
            parse_binary(&self.received)?
        } else if starts_like(v1::PROTOCOL_PREFIX.as_bytes()) {
            parse_line(&self.received)?
        } else {
            bail!(MISSING)
        };
        ensure!(
            parsed.is_some() || self.received.len() < SIZE_MAX,
            "the PROXY protocol header is longer than {SIZE_MAX} bytes"
        );
        Ok(parsed.map_or((bytes.len(), Progress::Incomplete), |(size, header)| {
            (size - size_before, Progress::Complete(header))
        }))
    }
}

/// Returns the header with its size, once it is whole.
fn parse_line(bytes: &[u8]) -> anyhow::Result<Option<(usize, Header)>> {
    let Some(end) = bytes.iter().take(LINE_SIZE_MAX).position(|byte| *byte == b'\n') else {
        ensure!(bytes.len() < LINE_SIZE_MAX, "the PROXY protocol header is longer than {LINE_SIZE_MAX} bytes");
        return Ok(None);
    };
    let source_and_destination = match v1::Header::try_from(&bytes[..=end]).context(INVALID)?.addresses {
        v1::Addresses::Tcp4(it) => Some(ends_of_ipv4(it)),
        v1::Addresses::Tcp6(it) => Some(ends_of_ipv6(it)),
        v1::Addresses::Unknown => None,
    };
    Ok(Some((end + 1, Header { source_and_destination })))
}

/// Returns the header with its size, once it is whole.
fn parse_binary(bytes: &[u8]) -> anyhow::Result<Option<(usize, Header)>> {
    let header = v2::Header::try_from(bytes);
    if header.is_incomplete() {
        return Ok(None);
    }
    let header = header.context(INVALID)?;
    let source_and_destination = match (header.command, header.protocol, header.addresses) {
        (v2::Command::Proxy, v2::Protocol::Stream, v2::Addresses::IPv4(it)) => Some(ends_of_ipv4(it)),
        (v2::Command::Proxy, v2::Protocol::Stream, v2::Addresses::IPv6(it)) => Some(ends_of_ipv6(it)),
        _ => None,
    };
    Ok(Some((header.len(), Header { source_and_destination })))
}

fn ends_of_ipv4(it: v1::IPv4) -> (SocketAddr, SocketAddr) {
    ((it.source_address, it.source_port).into(), (it.destination_address, it.destination_port).into())
}

fn ends_of_ipv6(it: v1::IPv6) -> (SocketAddr, SocketAddr) {
    ((it.source_address, it.source_port).into(), (it.destination_address, it.destination_port).into())
}

impl Header {
    /// Returns the client's address. It is a loopback address only if the client is known to be on this machine,
    /// because such a client may log in as guest and read the metrics.
    pub(super) fn client(&self, proxy: SocketAddr) -> SocketAddr {
        let is_loopback = |address: SocketAddr| address.ip().to_canonical().is_loopback();
        match self.source_and_destination {
            // The client is on the proxy's machine, which is another one.
            Some((source, _)) if is_loopback(source) && !is_loopback(proxy) => (proxy.ip(), source.port()).into(),
            Some((source, _)) => source,
            None if is_loopback(proxy) => (IpAddr::from(Ipv4Addr::UNSPECIFIED), proxy.port()).into(),
            None => proxy,
        }
    }

    /// Replaces the two ends of the proxy's connection with those of the client's.
    pub(super) fn apply_to(&self, addresses: &mut SocketAddresses) {
        addresses.peer = self.client(addresses.peer);
        addresses.local = self.source_and_destination.map_or(addresses.local, |(_, destination)| destination);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_client_of_a_proxy_on_another_machine_has_a_loopback_address() {
        for (line, client) in [
            ("PROXY TCP4 127.0.0.1 127.0.0.1 4000 5672\r\n", "192.0.2.1:4000"),
            ("PROXY TCP6 ::ffff:127.0.0.1 ::1 4000 5672\r\n", "192.0.2.1:4000"),
            ("PROXY TCP4 192.0.2.9 192.0.2.1 4000 5672\r\n", "192.0.2.9:4000"),
            ("PROXY UNKNOWN\r\n", "192.0.2.1:5000"),
        ] {
            let (_, header) = parse_line(line.as_bytes()).unwrap().unwrap();
            assert_eq!(header.client("192.0.2.1:5000".parse().unwrap()).to_string(), client);
        }
    }
}
