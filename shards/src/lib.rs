//! The thread-per-core runtime under shardmq. It knows nothing of AMQP.
//!
//! [`Shards`] runs one pinned executor per shard, each with a single task. That task owns a [`Reactor`], which says
//! which [`Socket`]s are ready, and an [`Inbox`], which the [`Mesh`] fills. The interface is the same for each
//! [`Driver`].
//!
//! glommio is safe to use only under certain rules. They are kept here, each beside its reason, and no
//! glommio type leaves this crate.

mod cpus;
mod driver;
mod executor;
mod glommio_executor;
mod listener;
mod mesh;
mod parking;
mod placement;
mod poller;
mod probe;
mod reactor;
mod registry;
mod ring;
mod silent;
mod socket;
mod timer;

pub use cpus::{allowed_cpus, give_way_to_shards, usable_cpus};
pub use driver::Driver;
pub use executor::{Shards, StartError};
pub use listener::{Acceptor, Listener};
pub use mesh::{Inbox, Mesh};
pub use placement::Placement;
pub use probe::{Refusal, ample_locked_memory};
pub use reactor::Reactor;
pub use silent::{Silent, SilentSockets, has_input};
pub use socket::Socket;
