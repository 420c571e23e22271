//! What a broker is started with.

use std::{net::SocketAddr, num::NonZeroU16};

use crate::session::Identity;

#[derive(Debug, Clone)]
pub struct Config {
    pub listen: Vec<Listen>,
    pub shards: NonZeroU16,
    /// Shards are pinned to these in a cycle. Not empty.
    pub cpus: Vec<usize>,
    pub identity: Identity,
}

#[derive(Debug, Clone, Copy)]
pub struct Listen {
    pub address: SocketAddr,
    /// The host may lack this address, as one without IPv6 lacks `::1`.
    pub optional: bool,
}
