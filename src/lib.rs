//! A thread-per-core message broker that speaks AMQP 0-9-1, and a client for it.
//!
//! - [`client`] talks to shardmq or to RabbitMQ. With `default-features = false` it is all that the crate has, and
//!   builds on any operating system.
//! - `EmbeddedBroker` runs a broker inside your tests. It needs the default feature `server`, and Linux.

// The modules are layers. docs/architecture.md gives their order, and follows a message through them.

#[cfg_attr(not(feature = "server"), allow(unused, reason = "the codec has the broker's half too"))]
mod amqp;
pub mod client;

#[cfg(feature = "server")]
mod admin;
#[cfg(feature = "server")]
mod audit;
#[cfg(feature = "server")]
mod broker;
#[cfg(feature = "server")]
mod catalog;
#[cfg(feature = "server")]
mod cli;
#[cfg(feature = "server")]
mod controller;
#[cfg(feature = "server")]
mod embedded;
#[cfg(feature = "server")]
mod endpoint;
#[cfg(feature = "server")]
mod log;
#[cfg(feature = "server")]
mod mail;
#[cfg(feature = "server")]
mod model;
#[cfg(feature = "server")]
mod protocol;
#[cfg(feature = "server")]
mod queue;
#[cfg(feature = "server")]
mod replication;
#[cfg(feature = "server")]
mod routing;
#[cfg(feature = "server")]
mod server;
#[cfg(feature = "server")]
mod store;

/// For the `shardmq` binary alone.
#[cfg(feature = "server")]
#[doc(hidden)]
pub use cli::run as run_command_line;
#[cfg(feature = "server")]
pub use embedded::EmbeddedBroker;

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

    expose!(
        amqp,
        audit,
        broker,
        catalog,
        controller,
        endpoint,
        log,
        mail,
        model,
        queue,
        replication,
        protocol,
        routing,
        server,
        store
    );
}
