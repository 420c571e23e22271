//! What a broker is started with.

use std::{net::SocketAddr, num::NonZeroU16, path::PathBuf};

use crate::{session::Identity, store::SyncMode};

#[derive(Debug, Clone)]
pub struct Config {
    pub listen: Vec<Listen>,
    pub shards: NonZeroU16,
    /// Shards are pinned to these in a cycle. Not empty.
    pub cpus: Vec<usize>,
    pub identity: Identity,
    pub data_dir: PathBuf,
    pub sync: SyncMode,
    pub memory_limit: u64,
    pub disk_free_min: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Listen {
    pub address: SocketAddr,
    /// The host may lack this address, as one without IPv6 lacks `::1`.
    pub optional: bool,
}
