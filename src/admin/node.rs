//! Facts about the running broker.

use std::{net::SocketAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::{Histogram, Powers, Timestamp};

/// The facts that are fixed at start-up.
pub struct Node {
    /// This name is used only outside a cluster, since a cluster names its members.
    pub name: String,
    pub started_at: Timestamp,
    /// The CPU of each shard.
    pub cpus: Vec<usize>,
    /// The name of the kernel interface that the shards run on.
    pub io_driver: String,
    pub ports: Vec<Port>,
    pub data_dir: PathBuf,
    pub memory_limit: u64,
    pub disk_free_min: u64,
    /// A publish with a larger body is refused.
    pub body_size_max: usize,
}

pub struct Port {
    /// RabbitMQ's name for the protocol: `amqp`, `amqp/ssl`, `http`, `https`, `clustering` or `clustering/ssl`.
    pub protocol: &'static str,
    pub address: SocketAddr,
    pub is_tls: bool,
}

/// The process's current resource usage.
#[derive(Serialize, Deserialize)]
pub struct Usage {
    pub memory: u64,
    pub open_files: u64,
    pub open_files_max: u64,
    pub takes_connections: bool,
    pub disk_free: u64,
}

impl Node {
    pub(super) fn http_addresses(&self) -> Vec<SocketAddr> {
        self.ports.iter().filter(|port| port.protocol.starts_with("http")).map(|port| port.address).collect()
    }
}

/// Microseconds to write and sync a journal.
pub type SyncTimes = Histogram<Powers<64, 4>>;
