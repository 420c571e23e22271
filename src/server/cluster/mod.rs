//! The I/O of a node in a cluster: its links to the others, and its copy of the catalog.

mod council_thread;
mod framing;
mod handshake;
mod network;
mod opening;
mod security;

pub use self::opening::{is_node_folder, read_node_catalog};
pub(super) use self::{
    council_thread::CouncilThread,
    network::{Network, NetworkSetup, Packets, send_packets},
    opening::Opened,
    security::Security,
};
