//! Binds the ports first, so that a start that fails to bind leaves the data untouched.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
};

use anyhow::{Context, bail};
use shardmq_shards::Listener;

use super::{ClusterConfig, Config, Listen};
use crate::admin::Port;

/// Each listener comes with whether it is for TLS.
pub(super) struct Listeners {
    pub(super) amqp: Vec<(Listener, bool)>,
    pub(super) http: Vec<(Listener, bool)>,
    pub(super) peers: Option<(Listener, bool)>,
}

pub(super) fn bind(config: &Config) -> anyhow::Result<Listeners> {
    Ok(Listeners {
        amqp: bind_each(&config.listen, ["--listen", "--tls-listen"], false)?,
        http: bind_each(&config.http, ["--http", "--https"], true)?,
        peers: config.cluster.as_ref().map(bind_own_entry).transpose()?.flatten(),
    })
}

fn bind_own_entry(cluster: &ClusterConfig) -> anyhow::Result<Option<(Listener, bool)>> {
    let entry = &cluster.peers[&cluster.node];
    let addresses = entry.to_socket_addrs().with_context(|| format!("cannot look up {entry} (--peers)"))?;
    let address =
        addresses.min_by_key(SocketAddr::is_ipv6).with_context(|| format!("{entry} has no address (--peers)"))?;
    let wanted = Listen { address, optional: false, tls: cluster.tls.is_some() };
    let mut bound = bind_each(&[wanted], ["--peers"; 2], false).with_context(|| {
        format!("cannot take peers as node {}; another process may have this node id", cluster.node)
    })?;
    Ok(bound.pop())
}

impl Listeners {
    pub(super) fn ports(&self) -> Vec<Port> {
        let kinds = [
            (&self.amqp[..], ["amqp", "amqp/ssl"]),
            (&self.http, ["http", "https"]),
            (self.peers.as_slice(), ["clustering", "clustering/ssl"]),
        ];
        let ports = kinds.into_iter().flat_map(|(listeners, protocols)| {
            listeners.iter().map(move |(listener, tls)| Port {
                protocol: protocols[usize::from(*tls)],
                address: listener.address(),
                is_tls: *tls,
            })
        });
        ports.collect()
    }
}

/// `flags` names the command-line flags for a plain port and for a TLS port.
fn bind_each(wanted: &[Listen], flags: [&str; 2], may_be_taken: bool) -> anyhow::Result<Vec<(Listener, bool)>> {
    let mut listeners = Vec::new();
    for &Listen { address, optional, tls } in wanted {
        let flag = flags[usize::from(tls)];
        match Listener::bind(address) {
            Ok(listener) => listeners.push((listener, tls)),
            Err(error) if optional && may_be_taken => {
                tracing::warn!(%address, %error, "running without the HTTP API; choose another address with {flag}");
            }
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => bail!(
                "cannot listen on {address}: the address is already in use\n\
                 help: stop the program that has it, or choose another with {flag}"
            ),
            Err(error) if optional => tracing::debug!(%address, %error, "not listening"),
            Err(error) => return Err(error).with_context(|| format!("cannot listen on {address} ({flag})")),
        }
    }
    Ok(listeners)
}
