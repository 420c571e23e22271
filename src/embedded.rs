//! A broker inside another program, for that program's tests.

use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroU16,
};

use tempfile::TempDir;

use crate::{
    protocol::amqp091::Settings,
    server::{Config, Listen, Server, memory_size},
};

/// With two shards, a program's tests also exercise the cross-shard paths.
const SHARDS: NonZeroU16 = NonZeroU16::new(2).unwrap();

/// A real broker in this process, on a free loopback port, with its data in a temporary folder.
///
/// Dropping it stops the broker and removes the folder.
///
/// ```
/// use shardmq::{EmbeddedBroker, client::{Queue, blocking::Connection}};
///
/// let broker = EmbeddedBroker::start()?;
/// let channel = Connection::open(&broker.url())?.channel()?;
/// assert_eq!(channel.declare_queue(Queue::durable("jobs"))?.messages, 0);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
pub struct EmbeddedBroker {
    server: Option<Server>,
    address: SocketAddr,
    _folder: TempDir,
}

impl EmbeddedBroker {
    /// Returns once the broker takes connections. The login is guest/guest.
    pub fn start() -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix("shardmq-").tempdir()?;
        let config = Config {
            listen: vec![Listen { address: (Ipv4Addr::LOCALHOST, 0).into(), optional: false, tls: false }],
            http: Vec::new(),
            shards: SHARDS,
            cpus: shardmq_shards::usable_cpus()?,
            driver: None,
            connections: Settings::default(),
            tls: None,
            definitions: None,
            default_user: None,
            default_vhost: None,
            proxies: Default::default(),
            data_dir: folder.path().into(),
            sync: Default::default(),
            memory_limit: (memory_size() / 10).max(64 << 20),
            disk_free_min: 0,
            cluster: None,
        };
        let server = Server::start(&config, || {}).map_err(|error| io::Error::other(format!("{error:#}")))?;
        let address = server.addresses("amqp").next().expect("it has one listener");
        Ok(Self { server: Some(server), address, _folder: folder })
    }

    /// Returns the address that the broker listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The URL to connect with.
    pub fn url(&self) -> String {
        format!("amqp://guest:guest@{}/%2F", self.address)
    }
}

impl Drop for EmbeddedBroker {
    fn drop(&mut self) {
        // The grace period is short: the data is about to be removed, and the clients may run on this very thread.
        if let Some(server) = self.server.take() {
            let _ = server.stop(std::time::Duration::from_millis(100));
        }
    }
}

impl fmt::Debug for EmbeddedBroker {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("EmbeddedBroker").field(&self.address).finish()
    }
}
