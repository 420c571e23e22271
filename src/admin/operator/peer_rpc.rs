//! Questions to the operators of other nodes. One that is down or stuck gives no answer, and holds up nobody for long.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::{Operator, locked};
use crate::{
    mail::{PeerEvent, Peers, Port, encode_to},
    model::{ConnectionId, FeatureLevel, Name, NodeId},
};

const ANSWER_TIME_MAX: Duration = Duration::from_secs(3);

/// Sent by position: add new ones at the end.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Question {
    Node,
    Totals,
    Connections,
    /// By id.
    Queues(Vec<u64>),
    /// By name, as their ids differ between nodes.
    Exchanges {
        vhost: Name,
        names: Vec<Name>,
    },
    Close(ConnectionId, Arc<str>),
    /// Like `Queues`, from [`FeatureLevel::SAFE_DEFAULTS`] on.
    QueuesWithUndelivered(Vec<u64>),
}

/// An answer comes with its question's ticket.
#[derive(Serialize, Deserialize)]
enum Note {
    Question(u64, Question),
    Answer(u64, Vec<u8>),
}

#[derive(Default)]
pub(super) struct PeerRpcs {
    peers: Peers,
    /// By node and ticket. Each stays until it is answered or its link goes down.
    open: BTreeMap<(NodeId, u64), Asker>,
    tickets: u64,
}

struct Asker {
    since: Instant,
    answer: oneshot::Sender<Vec<u8>>,
}

/// Questions that are under way.
pub(super) struct PeerRpc(Vec<(NodeId, oneshot::Receiver<Vec<u8>>)>);

impl Operator {
    /// Call it on the operator's runtime.
    pub fn hear(self: &Arc<Self>, event: PeerEvent) {
        let mut peer_rpcs = locked(&self.peer_rpcs);
        match event {
            PeerEvent::Up(link) => peer_rpcs.peers.add(link, self.handles.now()),
            PeerEvent::Down(node) => {
                peer_rpcs.peers.remove(node);
                peer_rpcs.open.retain(|(asked, _), _| *asked != node);
            }
            PeerEvent::Packet(node, bytes) => {
                for note in peer_rpcs.peers.decode(node, &bytes) {
                    match note {
                        Note::Question(ticket, question) => {
                            let link = peer_rpcs.peers.link(node).map(|link| link.serial);
                            tokio::spawn(self.clone().reply(node, link, ticket, question));
                        }
                        Note::Answer(ticket, answer) => {
                            // Whoever asked may have given up.
                            let _ = peer_rpcs.open.remove(&(node, ticket)).map(|asker| asker.answer.send(answer));
                        }
                    }
                }
                // A packet that could not be decoded has left a request to close the link.
                self.handles.send_packets(&mut peer_rpcs.peers);
            }
        }
    }

    /// Whether the node is this one, or has a link to it.
    pub(in crate::admin) fn reaches(&self, node: NodeId) -> bool {
        node == self.handles.catalog().own_node() || locked(&self.peer_rpcs).peers.link(node).is_some()
    }

    /// The highest that both this node and that one support. None while it is out of reach.
    pub(in crate::admin) fn supported_level(&self, node: NodeId) -> Option<FeatureLevel> {
        if node == self.handles.catalog().own_node() {
            return Some(FeatureLevel::CURRENT);
        }
        locked(&self.peer_rpcs).peers.link(node).map(|link| link.feature_level)
    }

    pub(super) fn ask_all(&self, question: &Question) -> PeerRpc {
        let nodes: Vec<_> = locked(&self.peer_rpcs).peers.links().map(|link| link.replica.node()).collect();
        self.ask(nodes.into_iter().map(|node| (node, question.clone())))
    }

    pub(super) fn ask(&self, questions: impl IntoIterator<Item = (NodeId, Question)>) -> PeerRpc {
        let (mut peer_rpcs, mut answers) = (locked(&self.peer_rpcs), Vec::new());
        for (node, question) in questions {
            answers.extend(peer_rpcs.ask(node, question).map(|answer| (node, answer)));
        }
        self.handles.send_packets(&mut peer_rpcs.peers);
        PeerRpc(answers)
    }

    async fn reply(self: Arc<Self>, node: NodeId, link: Option<u64>, ticket: u64, question: Question) {
        let mut answer = Vec::new();
        match question {
            Question::Node => encode_to(&mut answer, &self.own_report().await),
            Question::Totals => encode_to(&mut answer, &self.own_totals().await),
            Question::Connections => encode_to(&mut answer, &self.own_connections().await),
            Question::Queues(ids) => encode_to(&mut answer, &self.copies_by_id(&ids).await),
            Question::QueuesWithUndelivered(ids) => {
                let copies = self.copies_by_id(&ids).await;
                encode_to(&mut answer, &Vec::from_iter(copies.iter().map(|copy| (copy, &copy.undelivered))));
            }
            Question::Exchanges { vhost, names } => {
                let catalog = self.handles.catalog();
                let flows = match catalog.vhost(&vhost) {
                    Ok(vhost) => self.own_exchange_flows(vhost, &names).await,
                    Err(_) => Vec::new(),
                };
                encode_to(&mut answer, &flows);
            }
            Question::Close(id, reason) => encode_to(&mut answer, &self.close(id, reason).await),
        }
        let peers = &mut locked(&self.peer_rpcs).peers;
        // On a later link, the ticket could be that of another process's question.
        if peers.link(node).map(|link| link.serial) == link {
            peers.send(node, Port::Operator, false, &Note::Answer(ticket, answer));
            self.handles.send_packets(peers);
        }
    }

    /// Closes a connection with 320, on any node. Returns false if that does not answer.
    pub(in crate::admin) async fn close(&self, id: ConnectionId, reason: Arc<str>) -> bool {
        if id.node() == self.handles.catalog().own_node() {
            self.close_own(id, reason).await;
            return true;
        }
        !self.ask([(id.node(), Question::Close(id, reason))]).answers::<bool>().await.is_empty()
    }
}

impl PeerRpcs {
    /// A node with an answer overdue is not asked, so that it delays one request and not each.
    fn ask(&mut self, node: NodeId, question: Question) -> Option<oneshot::Receiver<Vec<u8>>> {
        let oldest = self.open.range((node, 0)..=(node, u64::MAX)).next();
        if self.peers.link(node).is_none() || oldest.is_some_and(|(_, it)| it.since.elapsed() >= ANSWER_TIME_MAX) {
            return None;
        }
        let (answer, awaited) = oneshot::channel();
        self.tickets += 1;
        self.open.insert((node, self.tickets), Asker { since: Instant::now(), answer });
        self.peers.send(node, Port::Operator, false, &Note::Question(self.tickets, question));
        Some(awaited)
    }
}

impl PeerRpc {
    /// Those that come in time.
    pub(super) async fn answers<Answer: DeserializeOwned>(self) -> Vec<(NodeId, Answer)> {
        let (deadline, mut answers) = (Instant::now() + ANSWER_TIME_MAX, Vec::new());
        for (node, answer) in self.0 {
            if let Ok(Ok(bytes)) = timeout_at(deadline, answer).await {
                match postcard::from_bytes(&bytes) {
                    Ok(answer) => answers.push((node, answer)),
                    Err(error) => tracing::error!(node, %error, "cannot decode a peer's answer"),
                }
            }
        }
        answers
    }
}
