//! A thread-per-core message broker that speaks AMQP 0-9-1.
//!
//! Each module uses only those listed before it: `amqp`, `model`, `routing`, `catalog`, `mail`, `store`, `queue`,
//! `session`, `broker`, `admin`, `server`, `cli`. Everything before `server` is a plain state machine, with no I/O,
//! clock or lock. `docs/architecture.md` follows a message through them.

mod admin;
#[cfg_attr(not(feature = "internals"), allow(unused, reason = "the codec covers both ends of the protocol"))]
mod amqp;
mod broker;
mod catalog;
mod cli;
mod mail;
mod model;
mod queue;
mod routing;
mod server;
mod session;
mod store;

/// For the `shardmq` binary alone.
#[doc(hidden)]
pub use cli::run as run_command_line;

/// The broker's layers, for this repository's own tests and benchmarks. They change without notice.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    macro_rules! expose {
        ($($layer:ident),*) => {$(
            pub mod $layer {
                pub use crate::$layer::*;
            }
        )*};
    }

    expose!(amqp, broker, catalog, mail, model, queue, routing, server, session, store);
}
