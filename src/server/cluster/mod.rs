//! The I/O of a node in a cluster: its links to the others, and its copy of the catalog.

mod backlog;
mod controller_thread;
mod framing;
mod handshake;
mod inbox_limit;
mod network;
mod opening;
mod rebuilding;
mod security;
mod self_signed;
mod survivor;

pub(super) use self::{
    controller_thread::ControllerThread,
    network::{Network, NetworkSetup, Packets, send_packets},
    opening::Opened,
    security::Security,
};
pub use self::{
    opening::read_node_catalog,
    rebuilding::{give_up_replicas, is_rebuild_due, order_rebuild, was_member},
    survivor::{Survivor, check_not_recovering},
};
