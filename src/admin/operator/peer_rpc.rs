//! RPCs to the operators of other nodes. A node that is down or stuck does not respond, and delays callers only
//! briefly.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::{
    Operator, locked,
    queues::{Detail, QueueCopy},
};
use crate::{
    mail::{PeerEvent, Peers, Port, encode_to},
    model::{ConnectionId, FeatureLevel, Name, NodeId},
};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);

/// Variants are encoded by position, so add new ones at the end.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum RpcRequest {
    Node,
    Totals,
    Connections,
    /// Queues are identified by id.
    Queues(Vec<u64>),
    /// Exchanges are identified by name, because their ids differ between nodes.
    Exchanges {
        vhost: Name,
        names: Vec<Name>,
    },
    Close(ConnectionId, Arc<str>),
    /// This replaces `Queues` from [`FeatureLevel::SAFE_DEFAULTS`] on.
    QueuesWithExtras(Vec<u64>),
    IoDriver,
    /// This asks for the replica of the queue with this id.
    Replica(u64),
    Logins {
        reset: bool,
    },
    LimitUse,
    /// This asks for the recent audit records.
    Events,
    Unroutable {
        vhost: Name,
        exchange: Name,
    },
    /// This asks for the publishers of the queue with this id.
    Publishers(u64),
    /// This is `QueuesWithExtras` with [`Detail::Counts`].
    QueueCounts(Vec<u64>),
}

impl RpcRequest {
    /// A node must support this level to decode the request.
    fn feature_level(&self) -> FeatureLevel {
        match self {
            Self::Node
            | Self::Totals
            | Self::Connections
            | Self::Queues(_)
            | Self::Exchanges { .. }
            | Self::Close(..) => FeatureLevel::INITIAL,
            Self::QueuesWithExtras(_)
            | Self::IoDriver
            | Self::Replica(_)
            | Self::Logins { .. }
            | Self::LimitUse
            | Self::Events
            | Self::Unroutable { .. }
            | Self::Publishers(_)
            | Self::QueueCounts(_) => FeatureLevel::SAFE_DEFAULTS,
        }
    }
}

/// The number is the request's id, which its response repeats.
#[derive(Serialize, Deserialize)]
enum RpcMessage {
    Request(u64, RpcRequest),
    Response(u64, Vec<u8>),
}

#[derive(Default)]
pub(super) struct PeerRpcs {
    peers: Peers,
    /// The pending requests, by node and request id. Each stays until it is answered or its link goes down.
    pending: BTreeMap<(NodeId, u64), PendingRequest>,
    last_request_id: u64,
}

struct PendingRequest {
    since: Instant,
    response: oneshot::Sender<Vec<u8>>,
}

/// The requests of one RPC, whose responses are still to come.
pub(super) struct PeerRpc(Vec<(NodeId, oneshot::Receiver<Vec<u8>>)>);

impl Operator {
    /// Handles an event from the peer network. It must be called on the operator's runtime.
    pub fn handle_peer_event(self: &Arc<Self>, event: PeerEvent) {
        let mut peer_rpcs = locked(&self.peer_rpcs);
        match event {
            PeerEvent::Up(link) => peer_rpcs.peers.add(link, self.handles.now()),
            PeerEvent::Down(node) => {
                peer_rpcs.peers.remove(node);
                peer_rpcs.pending.retain(|(target, _), _| *target != node);
            }
            PeerEvent::Packet(node, bytes) => {
                for message in peer_rpcs.peers.decode(node, &bytes) {
                    match message {
                        RpcMessage::Request(request_id, request) => {
                            let link = peer_rpcs.peers.link(node).map(|link| link.serial);
                            tokio::spawn(self.clone().reply(node, link, request_id, request));
                        }
                        RpcMessage::Response(request_id, response) => {
                            // The caller may have timed out.
                            if let Some(pending) = peer_rpcs.pending.remove(&(node, request_id)) {
                                let _ = pending.response.send(response);
                            }
                        }
                    }
                }
                // If the packet could not be decoded, this sends the request to close the link.
                self.handles.send_packets(&mut peer_rpcs.peers);
            }
        }
    }

    /// Whether the node is this one, or has a link to it.
    pub(in crate::admin) fn reaches(&self, node: NodeId) -> bool {
        node == self.handles.catalog().own_node() || locked(&self.peer_rpcs).peers.link(node).is_some()
    }

    /// Whether the node is this one, or has a link to it and no overdue response.
    pub(in crate::admin) fn gets_answers_from(&self, node: NodeId) -> bool {
        node == self.handles.catalog().own_node() || locked(&self.peer_rpcs).is_responsive(node)
    }

    /// Returns the highest level that both this node and `node` support, or `None` while `node` is unreachable.
    pub(in crate::admin) fn supported_level(&self, node: NodeId) -> Option<FeatureLevel> {
        if node == self.handles.catalog().own_node() {
            return Some(FeatureLevel::CURRENT);
        }
        locked(&self.peer_rpcs).peers.link(node).map(|link| link.feature_level)
    }

    pub(super) fn broadcast_request(&self, request: &RpcRequest) -> PeerRpc {
        let nodes: Vec<_> = locked(&self.peer_rpcs).peers.links().map(|link| link.replica.node()).collect();
        self.send_requests(nodes.into_iter().map(|node| (node, request.clone())))
    }

    pub(super) fn send_requests(&self, requests: impl IntoIterator<Item = (NodeId, RpcRequest)>) -> PeerRpc {
        let (mut peer_rpcs, mut responses) = (locked(&self.peer_rpcs), Vec::new());
        for (node, request) in requests {
            if let Some(response) = peer_rpcs.send_request(node, request) {
                responses.push((node, response));
            }
        }
        self.handles.send_packets(&mut peer_rpcs.peers);
        PeerRpc(responses)
    }

    async fn reply(self: Arc<Self>, node: NodeId, link: Option<u64>, request_id: u64, request: RpcRequest) {
        let mut response = Vec::new();
        match request {
            RpcRequest::Node => encode_to(&mut response, &self.own_report().await),
            RpcRequest::IoDriver => encode_to(&mut response, &self.node.io_driver),
            RpcRequest::Replica(id) => {
                encode_to(&mut response, &self.own_replica(id).await.map(|report| (report.raft, report)));
            }
            RpcRequest::Logins { reset } => encode_to(&mut response, &self.own_logins(reset).await),
            RpcRequest::LimitUse => encode_to(&mut response, &self.own_limit_use()),
            RpcRequest::Events => encode_to(&mut response, &self.handles.audit().recent()),
            RpcRequest::Totals => encode_to(&mut response, &self.own_totals().await),
            RpcRequest::Connections => encode_to(&mut response, &self.own_connections().await),
            RpcRequest::Queues(ids) => encode_to(&mut response, &self.copies_by_id(&ids, Detail::Full).await),
            RpcRequest::QueuesWithExtras(ids) => {
                encode_to(&mut response, &QueueCopy::with_extras(&self.copies_by_id(&ids, Detail::Full).await));
            }
            RpcRequest::QueueCounts(ids) => {
                encode_to(&mut response, &QueueCopy::with_extras(&self.copies_by_id(&ids, Detail::Counts).await));
            }
            RpcRequest::Exchanges { vhost, names } => {
                let catalog = self.handles.catalog();
                let flows = match catalog.vhost(&vhost) {
                    Ok(vhost) => self.own_exchange_flows(vhost, &names).await,
                    Err(_) => Vec::new(),
                };
                encode_to(&mut response, &flows);
            }
            RpcRequest::Unroutable { vhost, exchange } => {
                encode_to(&mut response, &self.own_unroutable_keys(&vhost, &exchange).await);
            }
            RpcRequest::Publishers(queue) => encode_to(&mut response, &self.own_publishers(queue).await),
            RpcRequest::Close(id, reason) => encode_to(&mut response, &self.close(id, reason).await),
        }
        let peers = &mut locked(&self.peer_rpcs).peers;
        // After a reconnect the peer may be a new process, which may have reused the request id.
        if peers.link(node).map(|link| link.serial) == link {
            peers.send(node, Port::Operator, false, &RpcMessage::Response(request_id, response));
            self.handles.send_packets(peers);
        }
    }

    /// Closes a connection on any node, with code 320. Returns false if that node does not respond.
    pub(in crate::admin) async fn close(&self, id: ConnectionId, reason: Arc<str>) -> bool {
        if id.node() == self.handles.catalog().own_node() {
            self.close_own(id, reason).await;
            return true;
        }
        let rpc = self.send_requests([(id.node(), RpcRequest::Close(id, reason))]);
        !rpc.responses::<bool>().await.is_empty()
    }
}

impl PeerRpcs {
    fn is_responsive(&self, node: NodeId) -> bool {
        let oldest = self.pending.range((node, 0)..=(node, u64::MAX)).next();
        self.peers.link(node).is_some() && oldest.is_none_or(|(_, it)| it.since.elapsed() < RESPONSE_TIMEOUT)
    }

    /// A node with an overdue response is skipped, so that a stuck node delays one request and not every one. So is a
    /// node of a release that cannot decode the request.
    fn send_request(&mut self, node: NodeId, request: RpcRequest) -> Option<oneshot::Receiver<Vec<u8>>> {
        if !self.is_responsive(node) || self.peers.link(node)?.feature_level < request.feature_level() {
            return None;
        }
        let (response, awaited) = oneshot::channel();
        self.last_request_id += 1;
        self.pending.insert((node, self.last_request_id), PendingRequest { since: Instant::now(), response });
        self.peers.send(node, Port::Operator, false, &RpcMessage::Request(self.last_request_id, request));
        Some(awaited)
    }
}

impl PeerRpc {
    /// Returns the responses that arrive before the timeout.
    pub(super) async fn responses<Response: DeserializeOwned>(self) -> Vec<(NodeId, Response)> {
        let (deadline, mut responses) = (Instant::now() + RESPONSE_TIMEOUT, Vec::new());
        for (node, response) in self.0 {
            if let Ok(Ok(bytes)) = timeout_at(deadline, response).await {
                match postcard::from_bytes(&bytes) {
                    Ok(response) => responses.push((node, response)),
                    Err(error) => tracing::error!(node, %error, "cannot decode a peer's answer"),
                }
            }
        }
        responses
    }
}
