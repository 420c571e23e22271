//! What a broker is started with.

use std::{collections::BTreeMap, net::SocketAddr, num::NonZeroU16, path::PathBuf, time::Duration};

use shardmq_shards::Driver;

use super::{Proxies, TlsFiles};
use crate::{
    model::{Name, NodeId},
    protocol::amqp091::Settings,
    store::SyncMode,
};

pub struct Config {
    pub listen: Vec<Listen>,
    /// These serve the HTTP API, the console and the metrics.
    pub http: Vec<Listen>,
    pub shards: NonZeroU16,
    /// Shards are pinned to these in a cycle. The list is not empty.
    pub cpus: Vec<usize>,
    /// `None` means io_uring where it can start, and otherwise epoll.
    pub driver: Option<Driver>,
    pub connections: Settings,
    /// These are required if any listener uses TLS.
    pub tls: Option<TlsFiles>,
    /// A file of definitions, or a folder of such files, to load at start-up.
    pub definitions: Option<PathBuf>,
    /// This user is created in place of guest on a first start.
    pub default_user: Option<DefaultUser>,
    /// This vhost is created in place of `/` on a first start.
    pub default_vhost: Option<Name>,
    pub proxies: Proxies,
    pub data_dir: PathBuf,
    pub sync: SyncMode,
    pub memory_limit: u64,
    pub disk_free_min: u64,
    /// A standalone broker has `None`.
    pub cluster: Option<ClusterConfig>,
}

pub struct ClusterConfig {
    pub node: NodeId,
    /// Each address is `HOST:PORT`. This node is among them.
    pub peers: BTreeMap<NodeId, String>,
    pub secret_file: PathBuf,
    /// The path is the file of the authorities that signed the other nodes' certificates.
    pub tls: Option<(TlsFiles, PathBuf)>,
    /// A peer that is silent for this long counts as down.
    pub timeout: Duration,
}

#[derive(Debug, Clone, Copy)]
pub struct Listen {
    pub address: SocketAddr,
    /// The host may lack this address, as one without IPv6 lacks `::1`. An optional HTTP address may also be in use.
    pub optional: bool,
    pub tls: bool,
}

pub struct DefaultUser {
    pub name: Name,
    pub password: String,
}
