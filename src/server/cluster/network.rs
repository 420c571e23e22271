//! The thread that keeps a link to every other node. It only moves bytes, so a busy shard or disk never makes a node
//! seem dead.
//!
//! Both nodes of a pair dial, so that each learns of a rejection. The connection from the higher id becomes their link.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    net::TcpListener,
    rc::Rc,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use shardmq_shards::Mesh;
use socket2::SockRef;
use tokio::{
    net::TcpStream,
    sync::{Semaphore, oneshot},
    task::{LocalSet, spawn_local},
    time::{sleep, timeout},
};

use super::{
    Security,
    backlog::{BacklogSender, backlog},
    framing,
    handshake::{self, Authenticated, Failure},
    inbox_limit::InboxLimit,
    security::Side,
};
use crate::{
    catalog::{Catalog, Cluster},
    controller::{Hello, Rejection},
    mail::{Packet, PeerEvent, PeerLink, Peers, Port},
    model::{FeatureLevel, NodeId},
    server::{ShardInput, catalog_writer},
};

const DIAL_PERIOD: Duration = Duration::from_millis(100);
const REJECTED_DIAL_PERIOD: Duration = Duration::from_millis(500);
const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(5);
/// Further callers wait in the port's backlog. TLS buffers at most one handshake message of 64 KiB for each, so this
/// bounds the memory of those that have not proved the secret.
const HANDSHAKES_MAX: usize = 32;
const HEARTBEATS_PER_TIMEOUT: u32 = 6;
/// The link to a node's previous process may outlive it by one timeout. One that lasts this many belongs to another
/// running process with the same node id.
const DUPLICATE_TIMEOUTS: u32 = 3;
/// The kernel takes at most this much that it cannot send yet, since the controller's packets cannot overtake there.
const UNSENT_MAX: u32 = 256 << 10;
const WARNING_PERIOD: Duration = Duration::from_secs(30);

pub(in crate::server) type Packets = flume::Sender<Packet>;

pub(in crate::server) struct NetworkSetup {
    pub(in crate::server) listener: TcpListener,
    pub(in crate::server) security: Arc<Security>,
    /// These come from `--peers`. They are tried before the addresses in the catalog.
    pub(in crate::server) addresses: BTreeMap<NodeId, String>,
    pub(in crate::server) timeout: Duration,
    pub(in crate::server) has_data: bool,
    pub(in crate::server) memory_limit: u64,
    pub(in crate::server) catalog: Arc<ArcSwap<Catalog>>,
    pub(in crate::server) packets: flume::Receiver<Packet>,
    pub(in crate::server) mesh: Mesh<ShardInput>,
    pub(in crate::server) controller: catalog_writer::Sender,
    /// This is called when the cluster rejects this node for good.
    pub(in crate::server) on_rejection: Box<dyn Fn() + Send>,
}

pub(in crate::server) struct Network {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<Option<Rejection>>,
}

struct PeerManager {
    setup: NetworkSetup,
    links: RefCell<BTreeMap<NodeId, OpenLink>>,
    links_made: Cell<u64>,
    dialing: RefCell<BTreeSet<NodeId>>,
    /// Each warning was last logged at this time.
    warnings: RefCell<HashMap<String, Instant>>,
    duplicate_since: Cell<Option<Instant>>,
    final_rejection: Cell<Option<Rejection>>,
}

struct OpenLink {
    serial: u64,
    peer: Hello,
    feature_level: FeatureLevel,
    backlog: BacklogSender,
}

pub(in crate::server) fn send_packets(peers: &mut Peers, network: &Packets) {
    for packet in peers.take_packets() {
        // The network thread stops before the controller does, so a send may fail.
        let _ = network.send(packet);
    }
}

fn configure(stream: &TcpStream) -> io::Result<()> {
    // A kernel without this option only delays the controller's packets on a slow link.
    let _ = SockRef::from(stream).set_tcp_notsent_lowat(UNSENT_MAX);
    stream.set_nodelay(true)
}

impl Network {
    pub(in crate::server) fn spawn(setup: NetworkSetup) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().thread_name("peers-dns").build()?;
        setup.listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(setup.listener.try_clone()?) })?;
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("peers".into()).spawn(move || {
            let manager = Rc::new(PeerManager {
                setup,
                links: RefCell::default(),
                links_made: Cell::default(),
                dialing: RefCell::default(),
                warnings: RefCell::default(),
                duplicate_since: Cell::default(),
                final_rejection: Cell::default(),
            });
            let tasks = LocalSet::new();
            tasks.spawn_local(manager.clone().accept_peers(listener));
            tasks.spawn_local(manager.clone().dial_peers());
            tasks.spawn_local(manager.clone().forward_packets());
            let _ = tasks.block_on(&runtime, stopped);
            drop(tasks);
            runtime.shutdown_background();
            manager.final_rejection.get()
        })?;
        Ok(Self { stop, thread })
    }

    /// Returns the rejection if the cluster has refused this node for good.
    pub(in crate::server) fn stop(self) -> Option<Rejection> {
        drop(self.stop);
        self.thread.join().expect("the thread for peers does not panic")
    }
}

impl PeerManager {
    async fn forward_packets(self: Rc<Self>) {
        while let Ok(packet) = self.setup.packets.recv_async().await {
            if packet.closes_link() {
                if self.is_current(packet.node, packet.link) {
                    self.close_link(packet.node);
                }
            } else if let Some(link) = self.links.borrow().get(&packet.node).filter(|link| link.serial == packet.link) {
                link.backlog.send(packet);
            }
        }
    }

    async fn accept_peers(self: Rc<Self>, listener: tokio::net::TcpListener) {
        let permits = Arc::new(Semaphore::new(HANDSHAKES_MAX));
        loop {
            let permit = permits.clone().acquire_owned().await;
            let Ok((stream, address)) = listener.accept().await else {
                sleep(DIAL_PERIOD).await;
                continue;
            };
            let manager = self.clone();
            spawn_local(async move {
                let new_link = manager.run_handshake(manager.answer(stream), &address.ip().to_string()).await;
                drop(permit);
                manager.run_link(new_link.ok().flatten()).await;
            });
        }
    }

    async fn dial_peers(self: Rc<Self>) {
        loop {
            // A link that was acceptable when it was made may no longer be, because the catalog has changed since.
            let is_unacceptable =
                |link: &OpenLink| link.feature_level < self.feature_level() || self.admit(&link.peer).is_err();
            let unacceptable = self.links.borrow().iter().find(|(_, link)| is_unacceptable(link)).map(|it| *it.0);
            if let Some(node) = unacceptable {
                self.close_link(node);
            }
            for (node, addresses) in self.addresses() {
                if self.links.borrow().contains_key(&node) {
                    continue;
                }
                let is_new_attempt = self.dialing.borrow_mut().insert(node);
                if is_new_attempt {
                    spawn_local(self.clone().dial_once(node, addresses));
                }
            }
            sleep(DIAL_PERIOD).await;
        }
    }

    async fn dial_once(self: Rc<Self>, node: NodeId, addresses: Vec<String>) {
        match self.connect(&addresses).await {
            Some((stream, address)) => match self.run_handshake(self.call(stream, node, address), address).await {
                Ok(Some(new_link)) => self.run_link(Some(new_link)).await,
                _ => sleep(REJECTED_DIAL_PERIOD).await,
            },
            None => {
                let tried = addresses.join(" or ");
                self.warn_throttled(format!("waiting for node {node}, which takes no connection at {tried}"));
            }
        }
        self.dialing.borrow_mut().remove(&node);
    }

    async fn connect<'a>(&self, addresses: &'a [String]) -> Option<(TcpStream, &'a str)> {
        for address in addresses {
            // An attempt that hangs must time out, so that the next one can find that the network has healed.
            if let Ok(Ok(stream)) = timeout(self.setup.timeout, TcpStream::connect(address)).await {
                return Some((stream, address));
            }
        }
        None
    }

    async fn call(&self, stream: TcpStream, node: NodeId, address: &str) -> Result<NewLink, Failure> {
        configure(&stream)?;
        let security = &self.setup.security;
        let connection = security.connect(stream, address).await?;
        let mut connection = handshake::authenticate(connection, Side::Caller, security, self.feature_level()).await?;
        let (peer, is_kept) = handshake::call(&mut connection, (self.hello(), node), |peer| self.admit(peer)).await?;
        Ok(is_kept.then_some((peer, connection)))
    }

    async fn answer(&self, stream: TcpStream) -> Result<NewLink, Failure> {
        configure(&stream)?;
        let security = &self.setup.security;
        let connection = security.accept(stream).await?;
        let mut connection = handshake::authenticate(connection, Side::Called, security, self.feature_level()).await?;
        let own = self.hello();
        let is_kept = |node| node > own.replica.node() || !self.addresses().contains_key(&node);
        let admit = |peer: &Hello| self.admit(peer).map(|()| is_kept(peer.replica.node()));
        let (peer, is_kept) = handshake::answer(&mut connection, own, admit).await?;
        Ok(is_kept.then_some((peer, connection)))
    }

    /// Runs a handshake with a timeout. It logs a failure, and stops the node if the rejection is permanent.
    async fn run_handshake(
        &self,
        handshake: impl Future<Output = Result<NewLink, Failure>>,
        peer: &str,
    ) -> Result<NewLink, ()> {
        let new_link = timeout(HANDSHAKE_TIME_MAX, handshake).await;
        let failure = match new_link.unwrap_or_else(|elapsed| Err(io::Error::from(elapsed).into())) {
            Ok(new_link) => return Ok(new_link),
            Err(failure) => failure,
        };
        self.warn_throttled(format!("refused a link with {peer}: {failure}"));
        let own = self.hello().replica.node();
        let is_final = |by: NodeId, rejection| match rejection {
            Rejection::Removed(node) | Rejection::HasData(node) => node == own,
            Rejection::Duplicate(node) if node == own && by != own && !self.with_cluster(Cluster::has_joined) => {
                let since = self.duplicate_since.get().unwrap_or_else(Instant::now);
                self.duplicate_since.set(Some(since));
                since.elapsed() >= self.setup.timeout * DUPLICATE_TIMEOUTS
            }
            _ => false,
        };
        if let Failure::Rejected(by, rejection) = failure
            && is_final(by, rejection)
        {
            self.final_rejection.set(Some(rejection));
            (self.setup.on_rejection)();
        }
        Err(())
    }

    /// Runs for as long as the link lasts.
    async fn run_link(&self, new_link: NewLink) {
        let Some((peer, Authenticated { stream, feature_level, is_encrypted })) = new_link else { return };
        let node = peer.replica.node();
        let serial = self.links_made.get();
        self.links_made.set(serial + 1);
        let (reader, writer) = tokio::io::split(stream);
        let (backlog, to_send) = backlog(usize::try_from(self.setup.memory_limit / 8).unwrap_or(usize::MAX));
        self.close_link(node);
        self.duplicate_since.set(None);
        self.links.borrow_mut().insert(node, OpenLink { serial, peer, feature_level, backlog });
        let link = PeerLink { serial, replica: peer.replica, shard_count: peer.shard_count, feature_level };
        self.broadcast(&PeerEvent::Up(link));
        tracing::info!(node, feature_level = feature_level.0, is_encrypted, "linked with a peer");
        if !is_encrypted {
            tracing::warn!(node, "this link is not encrypted until the peer is upgraded");
        }

        let inbox_limit = InboxLimit::new(&self.setup.controller);
        let deliver = |port, bytes| {
            if self.is_current(node, serial) && (port != Port::Controller || inbox_limit.admits_packet()) {
                self.deliver(port, PeerEvent::Packet(node, bytes));
            }
        };
        let Err(error) = tokio::select! {
            ended = framing::write(writer, feature_level, &to_send, self.setup.timeout / HEARTBEATS_PER_TIMEOUT) => ended,
            ended = framing::read(reader, feature_level, self.setup.timeout, deliver) => ended,
            ended = inbox_limit.watch() => ended,
        };
        if self.is_current(node, serial) {
            self.close_link(node);
        }
        // Nodes send no TLS close_notify, and rustls has a long error text for that ordinary case.
        let has_closed = error.kind() == io::ErrorKind::UnexpectedEof;
        let cause = if has_closed { "the peer has closed it".to_owned() } else { error.to_string() };
        tracing::warn!(node, cause, "lost the link with a peer");
    }

    fn is_current(&self, node: NodeId, serial: u64) -> bool {
        self.links.borrow().get(&node).is_some_and(|link| link.serial == serial)
    }

    fn feature_level(&self) -> FeatureLevel {
        self.setup.catalog.load().feature_level()
    }

    fn close_link(&self, node: NodeId) {
        let was_open = self.links.borrow_mut().remove(&node).is_some();
        if was_open {
            self.broadcast(&PeerEvent::Down(node));
        }
    }

    fn admit(&self, peer: &Hello) -> Result<(), Rejection> {
        let node = peer.replica.node();
        self.with_cluster(|cluster| self.hello().admit(peer, cluster, self.setup.addresses.contains_key(&node)))?;
        let is_duplicate = self.links.borrow().get(&node).is_some_and(|link| link.peer.incarnation != peer.incarnation);
        if is_duplicate { Err(Rejection::Duplicate(node)) } else { Ok(()) }
    }

    fn hello(&self) -> Hello {
        self.with_cluster(|cluster| Hello::of(cluster, self.setup.mesh.shard_count() as u16, self.setup.has_data))
    }

    /// Returns the addresses of the other nodes. A node that has moved may have two.
    fn addresses(&self) -> BTreeMap<NodeId, Vec<String>> {
        self.with_cluster(|cluster| {
            let of_members = cluster.membership.members.iter().map(|(node, member)| (node, &member.address));
            let mut all = BTreeMap::<_, Vec<_>>::new();
            for (node, address) in self.setup.addresses.iter().chain(of_members) {
                let known = all.entry(*node).or_default();
                if !known.contains(address) {
                    known.push(address.clone());
                }
            }
            let was_removed =
                |node| cluster.member(node).is_none() && cluster.membership.removed.iter().any(|it| it.node() == node);
            all.retain(|node, _| *node != cluster.own.node() && !was_removed(*node));
            all
        })
    }

    fn with_cluster<Answer>(&self, read: impl FnOnce(&Cluster) -> Answer) -> Answer {
        read(self.setup.catalog.load().cluster.as_ref().expect("a node has a node's catalog"))
    }

    fn broadcast(&self, event: &PeerEvent) {
        let shards = (0..self.setup.mesh.shard_count() as u16).map(Port::Shard);
        for port in shards.chain([Port::Controller, Port::Operator]) {
            self.deliver(port, event.clone());
        }
    }

    fn deliver(&self, port: Port, event: PeerEvent) {
        let mesh = &self.setup.mesh;
        match port {
            Port::Shard(shard) if usize::from(shard) >= mesh.shard_count() => {}
            Port::Shard(shard) => mesh.send(shard.into(), ShardInput::Peer(event)),
            Port::Operator => mesh.send(mesh.shard_count(), ShardInput::Peer(event)),
            Port::Controller => {
                let _ = self.setup.controller.send(catalog_writer::Input::Peer(event));
            }
        }
    }

    fn warn_throttled(&self, warning: String) {
        let mut warnings = self.warnings.borrow_mut();
        warnings.retain(|_, at| at.elapsed() < WARNING_PERIOD);
        if warnings.len() < HANDSHAKES_MAX && !warnings.contains_key(&warning) {
            tracing::warn!(cause = warning, "no link with a peer");
            warnings.insert(warning, Instant::now());
        }
    }
}

/// This is `None` for a connection that only served to learn whether the peer admits this node.
type NewLink = Option<(Hello, Authenticated)>;
