//! The thread that keeps a link to every other node. It only moves bytes, so a busy shard or disk never makes a node
//! seem dead.
//!
//! Both nodes of a pair call, so that each learns of a rejection. The call of the higher id becomes their link.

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
use tokio::{
    net::TcpStream,
    sync::{Semaphore, oneshot},
    task::{LocalSet, spawn_local},
    time::{sleep, timeout},
};

use super::{
    Security, framing,
    handshake::{self, Authenticated, Failure},
    security::Side,
};
use crate::{
    catalog::{Catalog, Cluster},
    controller::{Hello, Rejection},
    mail::{Packet, PeerEvent, PeerLink, Peers, Port},
    model::{FeatureLevel, NodeId},
    server::{ShardInput, catalog_writer},
};

const CALL_PERIOD: Duration = Duration::from_millis(100);
const REJECTED_CALL_PERIOD: Duration = Duration::from_millis(500);
const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(5);
/// Further callers wait in the port's backlog. TLS buffers at most one handshake message of 64 KiB for each, so this bounds
/// the memory of those that have not proved the secret.
const HANDSHAKES_MAX: usize = 32;
const HEARTBEATS_PER_TIMEOUT: u32 = 6;
/// The link of a node's last process may outlive it by one timeout. One that lasts this many is a rival's.
const DUPLICATE_TIMEOUTS: u32 = 3;
/// Beyond this many packets that a slow link has not taken, Raft's are dropped. It sends them again.
const BACKLOG_MAX: usize = 4096;
const COMPLAINT_PERIOD: Duration = Duration::from_secs(30);

pub(in crate::server) type Packets = flume::Sender<Packet>;

pub(in crate::server) struct NetworkSetup {
    pub(in crate::server) listener: TcpListener,
    pub(in crate::server) security: Arc<Security>,
    /// From `--peers`. They are tried before the catalog's.
    pub(in crate::server) addresses: BTreeMap<NodeId, String>,
    pub(in crate::server) timeout: Duration,
    pub(in crate::server) has_data: bool,
    pub(in crate::server) catalog: Arc<ArcSwap<Catalog>>,
    pub(in crate::server) packets: flume::Receiver<Packet>,
    pub(in crate::server) mesh: Mesh<ShardInput>,
    pub(in crate::server) controller: catalog_writer::Sender,
    /// Called when the cluster will not have this node.
    pub(in crate::server) on_expulsion: Box<dyn Fn() + Send>,
}

pub(in crate::server) struct Network {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<Option<Rejection>>,
}

struct Exchange {
    setup: NetworkSetup,
    links: RefCell<BTreeMap<NodeId, OpenLink>>,
    links_made: Cell<u64>,
    calling: RefCell<BTreeSet<NodeId>>,
    /// When each was last logged.
    complaints: RefCell<HashMap<String, Instant>>,
    duplicate_since: Cell<Option<Instant>>,
    expulsion: Cell<Option<Rejection>>,
}

struct OpenLink {
    serial: u64,
    peer: Hello,
    feature_level: FeatureLevel,
    controller_packets: Packets,
    other_packets: Packets,
}

impl OpenLink {
    fn send(&self, packet: Packet) {
        let packets = if packet.port == Port::Controller { &self.controller_packets } else { &self.other_packets };
        if !packet.is_expendable || packets.len() < BACKLOG_MAX {
            // Its task tells everyone if the link has failed.
            let _ = packets.send(packet);
        }
    }
}

pub(in crate::server) fn send_packets(peers: &mut Peers, network: &Packets) {
    // It stops before the controller does.
    peers.take_packets().for_each(|packet| drop(network.send(packet)));
}

impl Network {
    pub(in crate::server) fn spawn(setup: NetworkSetup) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().thread_name("peers-dns").build()?;
        setup.listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(setup.listener.try_clone()?) })?;
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("peers".into()).spawn(move || {
            let exchange = Rc::new(Exchange {
                setup,
                links: RefCell::default(),
                links_made: Cell::default(),
                calling: RefCell::default(),
                complaints: RefCell::default(),
                duplicate_since: Cell::default(),
                expulsion: Cell::default(),
            });
            let tasks = LocalSet::new();
            tasks.spawn_local(exchange.clone().answer_calls(listener));
            tasks.spawn_local(exchange.clone().make_calls());
            tasks.spawn_local(exchange.clone().sort_packets());
            let _ = tasks.block_on(&runtime, stopped);
            drop(tasks);
            runtime.shutdown_background();
            exchange.expulsion.get()
        })?;
        Ok(Self { stop, thread })
    }

    /// Gives why the cluster would not have this node, if so.
    pub(in crate::server) fn stop(self) -> Option<Rejection> {
        drop(self.stop);
        self.thread.join().expect("the thread for peers does not panic")
    }
}

impl Exchange {
    async fn sort_packets(self: Rc<Self>) {
        while let Ok(packet) = self.setup.packets.recv_async().await {
            if packet.closes_link() {
                if self.is_current(packet.node, packet.link) {
                    self.cut(packet.node);
                }
            } else if let Some(link) = self.links.borrow().get(&packet.node).filter(|link| link.serial == packet.link) {
                link.send(packet);
            }
        }
    }

    async fn answer_calls(self: Rc<Self>, listener: tokio::net::TcpListener) {
        let places = Arc::new(Semaphore::new(HANDSHAKES_MAX));
        loop {
            let place = places.clone().acquire_owned().await;
            let Ok((stream, address)) = listener.accept().await else {
                sleep(CALL_PERIOD).await;
                continue;
            };
            let exchange = self.clone();
            spawn_local(async move {
                let greeted = exchange.greet(exchange.answer(stream), &address.ip().to_string()).await;
                drop(place);
                exchange.carry(greeted.ok().flatten()).await;
            });
        }
    }

    async fn make_calls(self: Rc<Self>) {
        loop {
            // What the catalog has learnt since a link was made may count against it.
            let is_unwelcome =
                |link: &OpenLink| link.feature_level < self.feature_level() || self.admit(&link.peer).is_err();
            let unwelcome = self.links.borrow().iter().find(|(_, link)| is_unwelcome(link)).map(|it| *it.0);
            unwelcome.into_iter().for_each(|node| self.cut(node));
            for (node, addresses) in self.addresses() {
                if !self.links.borrow().contains_key(&node) && self.calling.borrow_mut().insert(node) {
                    spawn_local(self.clone().call_once(node, addresses));
                }
            }
            sleep(CALL_PERIOD).await;
        }
    }

    async fn call_once(self: Rc<Self>, node: NodeId, addresses: Vec<String>) {
        match self.connect(&addresses).await {
            Some((stream, address)) => match self.greet(self.call(stream, node, address), address).await {
                Ok(Some(greeted)) => self.carry(Some(greeted)).await,
                _ => sleep(REJECTED_CALL_PERIOD).await,
            },
            None => {
                let tried = addresses.join(" or ");
                self.complain(format!("waiting for node {node}, which takes no connection at {tried}"));
            }
        }
        self.calling.borrow_mut().remove(&node);
    }

    async fn connect<'a>(&self, addresses: &'a [String]) -> Option<(TcpStream, &'a str)> {
        for address in addresses {
            // A call that hangs must end in time for the next to find a healed network.
            if let Ok(Ok(stream)) = timeout(self.setup.timeout, TcpStream::connect(address)).await {
                return Some((stream, address));
            }
        }
        None
    }

    async fn call(&self, stream: TcpStream, node: NodeId, address: &str) -> Result<Greeted, Failure> {
        stream.set_nodelay(true)?;
        let security = &self.setup.security;
        let connection = security.connect(stream, address).await?;
        let mut connection = handshake::authenticate(connection, Side::Caller, security, self.feature_level()).await?;
        let (peer, is_kept) = handshake::call(&mut connection, (self.hello(), node), |peer| self.admit(peer)).await?;
        Ok(is_kept.then_some((peer, connection)))
    }

    async fn answer(&self, stream: TcpStream) -> Result<Greeted, Failure> {
        stream.set_nodelay(true)?;
        let security = &self.setup.security;
        let connection = security.accept(stream).await?;
        let mut connection = handshake::authenticate(connection, Side::Called, security, self.feature_level()).await?;
        let own = self.hello();
        let is_kept = |node| node > own.replica.node() || !self.addresses().contains_key(&node);
        let admit = |peer: &Hello| self.admit(peer).map(|()| is_kept(peer.replica.node()));
        let (peer, is_kept) = handshake::answer(&mut connection, own, admit).await?;
        Ok(is_kept.then_some((peer, connection)))
    }

    /// Logs why a handshake has failed, and stops the node if that is for good.
    async fn greet(
        &self,
        handshake: impl Future<Output = Result<Greeted, Failure>>,
        peer: &str,
    ) -> Result<Greeted, ()> {
        let greeted = timeout(HANDSHAKE_TIME_MAX, handshake).await;
        let failure = match greeted.unwrap_or_else(|elapsed| Err(io::Error::from(elapsed).into())) {
            Ok(greeted) => return Ok(greeted),
            Err(failure) => failure,
        };
        self.complain(format!("refused a link with {peer}: {failure}"));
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
            self.expulsion.set(Some(rejection));
            (self.setup.on_expulsion)();
        }
        Err(())
    }

    /// Runs for as long as the link lasts.
    async fn carry(&self, greeted: Greeted) {
        let Some((peer, Authenticated { stream, feature_level, is_encrypted })) = greeted else { return };
        let (node, serial) = (peer.replica.node(), self.links_made.replace(self.links_made.get() + 1));
        let (reader, writer) = tokio::io::split(stream);
        let (controller_packets, controller) = flume::unbounded();
        let (other_packets, others) = flume::unbounded();
        let to_send = framing::Backlog { controller, others };
        self.cut(node);
        self.duplicate_since.set(None);
        self.links
            .borrow_mut()
            .insert(node, OpenLink { serial, peer, feature_level, controller_packets, other_packets });
        let link = PeerLink { serial, replica: peer.replica, shard_count: peer.shard_count, feature_level };
        self.tell_all(&PeerEvent::Up(link));
        tracing::info!(node, feature_level = feature_level.0, is_encrypted, "linked with a peer");
        if !is_encrypted {
            tracing::warn!(node, "this link is not encrypted until the peer is upgraded");
        }

        let deliver = |port, bytes| {
            if self.is_current(node, serial) {
                self.tell(port, PeerEvent::Packet(node, bytes));
            }
        };
        let Err(error) = tokio::select! {
            ended = framing::write(writer, &to_send, self.setup.timeout / HEARTBEATS_PER_TIMEOUT) => ended,
            ended = framing::read(reader, self.setup.timeout, deliver) => ended,
        };
        if self.is_current(node, serial) {
            self.cut(node);
        }
        // TLS has a long text for the end of a connection that was not announced, as none is.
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

    fn cut(&self, node: NodeId) {
        if self.links.borrow_mut().remove(&node).is_some() {
            self.tell_all(&PeerEvent::Down(node));
        }
    }

    fn admit(&self, peer: &Hello) -> Result<(), Rejection> {
        let node = peer.replica.node();
        self.with_cluster(|cluster| self.hello().admit(peer, cluster, self.setup.addresses.contains_key(&node)))?;
        let has_rival = self.links.borrow().get(&node).is_some_and(|link| link.peer.run != peer.run);
        if has_rival { Err(Rejection::Duplicate(node)) } else { Ok(()) }
    }

    fn hello(&self) -> Hello {
        self.with_cluster(|cluster| Hello::of(cluster, self.setup.mesh.shard_count() as u16, self.setup.has_data))
    }

    /// Of the other nodes. One that has moved may have two.
    fn addresses(&self) -> BTreeMap<NodeId, Vec<String>> {
        self.with_cluster(|cluster| {
            let of_members = cluster.membership.members.iter().map(|(node, member)| (node, &member.address));
            let mut all = BTreeMap::<_, Vec<_>>::new();
            for (node, address) in self.setup.addresses.iter().chain(of_members) {
                let known = all.entry(*node).or_default();
                known.extend((!known.contains(address)).then(|| address.clone()));
            }
            let was_removed =
                |node| cluster.member(node).is_none() && cluster.membership.removed.iter().any(|it| it.node() == node);
            all.retain(|node, _| *node != cluster.own.node() && !was_removed(*node));
            all
        })
    }

    fn with_cluster<Answer>(&self, look: impl FnOnce(&Cluster) -> Answer) -> Answer {
        look(self.setup.catalog.load().cluster.as_ref().expect("a node has a node's catalog"))
    }

    fn tell_all(&self, event: &PeerEvent) {
        let shards = (0..self.setup.mesh.shard_count() as u16).map(Port::Shard);
        shards.chain([Port::Controller, Port::Operator]).for_each(|port| self.tell(port, event.clone()));
    }

    fn tell(&self, port: Port, event: PeerEvent) {
        let mesh = &self.setup.mesh;
        match port {
            Port::Shard(shard) if usize::from(shard) >= mesh.shard_count() => {}
            Port::Shard(shard) => mesh.send(shard.into(), ShardInput::Peer(event)),
            Port::Operator => mesh.send(mesh.shard_count(), ShardInput::Peer(event)),
            Port::Controller => drop(self.setup.controller.send(catalog_writer::Input::Peer(event))),
        }
    }

    fn complain(&self, complaint: String) {
        let mut complaints = self.complaints.borrow_mut();
        complaints.retain(|_, at| at.elapsed() < COMPLAINT_PERIOD);
        if complaints.len() < HANDSHAKES_MAX && !complaints.contains_key(&complaint) {
            tracing::warn!(cause = complaint, "no link with a peer");
            complaints.insert(complaint, Instant::now());
        }
    }
}

/// None for a call that only served to learn the verdict.
type Greeted = Option<(Hello, Authenticated)>;
