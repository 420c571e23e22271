//! The settings that make a broker a node of a cluster.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;

use super::values::parse_timeout;
use crate::{
    model::{NodeId, parse_peer_address},
    server::{ClusterConfig, TlsFiles},
};

#[derive(Args)]
pub(super) struct ClusterOptions {
    /// This node's number in its cluster, from 1 to 255 [default: the broker runs on its own]
    #[arg(long, value_name = "N", requires_all = ["peers", "cluster_secret_file"], value_parser = parse_node)]
    node_id: Option<NodeId>,

    /// Where each node listens for the others, this one too, such as 1=a:25672,2=b:25672,3=c:25672
    #[arg(long, value_name = "LIST", value_delimiter = ',', requires = "node_id", value_parser = parse_peer)]
    peers: Vec<(NodeId, String)>,

    /// File with a secret that all nodes share, and nobody else
    #[arg(long, value_name = "FILE", requires = "node_id")]
    cluster_secret_file: Option<PathBuf>,

    /// PEM file with this node's certificate chain, in place of a generated one; it must name the node's host in --peers
    #[arg(long, value_name = "FILE", requires_all = ["node_id", "cluster_tls_key", "cluster_tls_ca"])]
    cluster_tls_cert: Option<PathBuf>,

    /// PEM file with that certificate's private key
    #[arg(long, value_name = "FILE", requires = "cluster_tls_cert")]
    cluster_tls_key: Option<PathBuf>,

    /// PEM file with the authorities to trust when this node calls another
    #[arg(long, value_name = "FILE", requires = "cluster_tls_cert")]
    cluster_tls_ca: Option<PathBuf>,

    /// A node that is silent for this long counts as down; give all nodes the same
    #[arg(long, value_name = "DURATION", default_value = "1500ms", value_parser = parse_timeout)]
    peer_timeout: humantime::Duration,
}

fn parse_node(text: &str) -> anyhow::Result<NodeId> {
    text.trim().parse().ok().filter(|node| *node > 0).context("expected a node id from 1 to 255")
}

fn parse_peer(text: &str) -> anyhow::Result<(NodeId, String)> {
    let (node, address) = text.split_once('=').context("expected ID=HOST:PORT, such as 1=10.0.0.1:25672")?;
    Ok((parse_node(node)?, parse_peer_address(address).map_err(|why| anyhow!(why))?))
}

impl ClusterOptions {
    pub(super) fn config(&self) -> anyhow::Result<Option<ClusterConfig>> {
        let Some((node, secret_file)) = self.node_id.zip(self.cluster_secret_file.clone()) else { return Ok(None) };
        let mut peers = BTreeMap::new();
        for (id, address) in &self.peers {
            if let Some((other, _)) = peers.iter().find(|(other, taken)| *other != id && *taken == address) {
                bail!("--peers gives the address {address} to both node {other} and node {id}");
            }
            let previous = peers.insert(*id, address.clone());
            ensure!(previous.is_none(), "--peers has a duplicate node id: {id}");
        }
        ensure!(peers.contains_key(&node), "--peers has no entry for node {node}, which is this node's --node-id");
        let files =
            self.cluster_tls_cert.clone().zip(self.cluster_tls_key.clone()).map(|(certificate, key)| TlsFiles {
                certificate,
                key,
                client_authorities: None,
                requires_client_certificate: false,
                is_for_peers: true,
            });
        let (tls, timeout) = (files.zip(self.cluster_tls_ca.clone()), self.peer_timeout.into());
        Ok(Some(ClusterConfig { node, peers, secret_file, tls, timeout }))
    }
}
