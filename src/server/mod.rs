//! Starts and stops a broker, and does the I/O for all the layers below.

mod catalog_writer;
mod clock;
mod config;
mod connection;
mod shard_loop;

use std::{
    convert::Infallible,
    io,
    net::{SocketAddr, TcpStream},
    sync::Arc,
    thread::JoinHandle,
    time::Duration,
};

use anyhow::{Context, anyhow};
use arc_swap::ArcSwap;
use shardmq_shards::{Acceptor, Listener, Mesh, Placement, Shards};

pub use self::config::{Config, Listen};
use self::{clock::Clock, shard_loop::ShardLoop};
use crate::{broker::Shard, catalog::Catalog, mail::Batch};

/// How long clients have to answer the broker's close when it stops.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

/// A running broker.
pub struct Server {
    addresses: Vec<SocketAddr>,
    acceptors: Vec<Acceptor>,
    mesh: Mesh<Envelope>,
    shards: Shards,
    catalog_writer: JoinHandle<()>,
}

/// What a shard's inbox holds.
enum Envelope {
    Batch(Box<Batch>),
    Connection(TcpStream, SocketAddr),
    /// Close every connection, and drop the sender when none is left. Other shards may still need this one.
    CloseConnections(flume::Sender<Infallible>),
    Stop,
}

impl Server {
    /// Returns once the broker takes connections.
    pub fn start(config: &Config) -> anyhow::Result<Self> {
        let listeners = bind(&config.listen)?;
        let shard_count = usize::from(config.shards.get());
        let (mesh, inboxes) = Mesh::new(shard_count);
        let catalog = Arc::new(ArcSwap::from_pointee(Catalog::new(Placement::new(config.shards.get()))));
        let (catalog_requests, catalog_writer) = catalog_writer::spawn(catalog.clone(), mesh.clone())?;

        let clock = Clock::start();
        let tasks = inboxes.into_iter().zip(0..).map(|(inbox, id)| {
            let shard = Shard::new(id, shard_count, catalog.load_full(), config.identity, rand::make_rng());
            let (mesh, catalog, catalog_requests) = (mesh.clone(), catalog.clone(), catalog_requests.clone());
            async move |reactor| {
                ShardLoop::new(shard, reactor, inbox, mesh, catalog, catalog_requests, clock).run().await
            }
        });
        let shards = Shards::start(&config.cpus, tasks)?;

        let addresses = listeners.iter().map(Listener::address).collect();
        let mut server = Self { addresses, acceptors: Vec::new(), mesh, shards, catalog_writer };
        for listener in listeners {
            let (mesh, mut next_shard) = (server.mesh.clone(), 0);
            server.acceptors.push(listener.accept_with(move |stream, peer| {
                mesh.send(next_shard, Envelope::Connection(stream, peer));
                next_shard = (next_shard + 1) % shard_count;
            })?);
        }
        Ok(server)
    }

    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Closes every connection with 320, and returns when nothing of the broker runs any more.
    pub fn stop(self) {
        drop(self.acceptors);
        let (closing, closed) = flume::bounded(0);
        let shards = 0..self.mesh.shard_count();
        shards.clone().for_each(|shard| self.mesh.send(shard, Envelope::CloseConnections(closing.clone())));
        drop(closing);
        let _ = closed.recv_timeout(SHUTDOWN_GRACE);
        shards.for_each(|shard| self.mesh.send(shard, Envelope::Stop));
        self.shards.join();
        self.catalog_writer.join().expect("the catalog's writer does not panic");
    }
}

fn bind(wanted: &[Listen]) -> anyhow::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for &Listen { address, optional } in wanted {
        match Listener::bind(address) {
            Ok(listener) => listeners.push(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                return Err(anyhow!(
                    "cannot listen on {address}: the address is already in use\n\
                     help: stop the program that has it, or choose another with --listen"
                ));
            }
            Err(error) if optional => tracing::debug!(%address, %error, "not listening"),
            Err(error) => return Err(error).with_context(|| format!("cannot listen on {address} (--listen)")),
        }
    }
    Ok(listeners)
}
