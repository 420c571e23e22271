//! Accepts AMQP connections, and distributes them over the shards.
//!
//! A socket gets its connection state, and the memory for that, only once it has sent something. So many silent sockets
//! are cheap, and delay nobody. A proxy's header does not count as input.

use std::{
    io,
    net::{SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use shardmq_shards::{Acceptor, Listener, Mesh, Silent, SilentSockets, has_input};

use super::{
    Certificates, FdBudget, Proxies, ShardInput,
    proxy_protocol::{HeaderReader, MISSED_HEADER, Progress},
};
use crate::protocol::amqp091::{HANDSHAKE_TIME_LIMIT, LoginBudget, MISSED_HANDSHAKE, Reservation, SocketAddresses};

const SILENT_MAX: usize = 16_384;
const EXPIRY_PERIOD: Duration = Duration::from_secs(1);

/// The threads accept connections until this is dropped.
pub(super) struct Acceptors {
    listeners: Vec<Acceptor>,
    dispatcher: Arc<Dispatcher>,
    /// This thread waits for input on the silent sockets.
    thread: Option<JoinHandle<()>>,
}

/// The resources that come with a connection when a shard gets it.
pub(super) struct Admitted {
    pub(super) descriptor: Reservation,
    /// This memory is held until the handshake is over.
    pub(super) memory: Reservation,
    /// The client has already used this much of its handshake's time limit.
    pub(super) silence: Duration,
}

struct Dispatcher {
    silent: SilentSockets<PendingConnection>,
    /// This is the total time that formerly silent sockets have waited for memory. The others were not polled
    /// meanwhile.
    held_up_micros: AtomicU64,
    proxies: Proxies,
    fd_budget: Arc<FdBudget>,
    mesh: Mesh<ShardInput>,
}

struct PendingConnection {
    addresses: Box<SocketAddresses>,
    /// A proxy's connection has this until its header is complete.
    header: Option<HeaderReader>,
    certificates: Option<Arc<Certificates>>,
    descriptor: Reservation,
    shard: usize,
    /// This was the dispatcher's total when the socket was accepted.
    held_up_micros: u64,
}

impl Acceptors {
    /// Each listener comes with whether it is for TLS.
    pub(super) fn spawn(
        listeners: Vec<(Listener, bool)>,
        certificates: Option<&Arc<Certificates>>,
        proxies: Proxies,
        fd_budget: Arc<FdBudget>,
        mesh: Mesh<ShardInput>,
    ) -> io::Result<Self> {
        let dispatcher = Arc::new(Dispatcher {
            silent: SilentSockets::new()?,
            held_up_micros: AtomicU64::new(0),
            proxies,
            fd_budget,
            mesh,
        });
        let of_thread = dispatcher.clone();
        let thread = thread::Builder::new().name("silent".into()).spawn(move || of_thread.watch_silent())?;
        let mut acceptors = Self { listeners: Vec::new(), dispatcher, thread: Some(thread) };
        for (listener, is_tls) in listeners {
            let certificates = certificates.filter(|_| is_tls).cloned();
            acceptors.listeners.push(acceptors.dispatcher.clone().accept(listener, certificates)?);
        }
        Ok(acceptors)
    }
}

impl Drop for Acceptors {
    fn drop(&mut self) {
        // Any of the threads may be waiting for the budget, so those waits must end first.
        self.dispatcher.fd_budget.shut();
        self.listeners.clear();
        self.dispatcher.silent.close();
        if let Some(thread) = self.thread.take() {
            thread.join().expect("the thread for silent sockets does not panic");
        }
    }
}

impl Dispatcher {
    fn accept(self: Arc<Self>, listener: Listener, certificates: Option<Arc<Certificates>>) -> io::Result<Acceptor> {
        let (mut shard, address) = (0, listener.address());
        listener.accept_with(move |stream, peer| {
            self.fd_budget.wait_until_joined();
            let Some(descriptor) = self.fd_budget.wait_for_descriptor(|| self.drop_slow()) else {
                return log_drop(peer, "the limit on open files is reached");
            };
            let (local, is_tls) = (stream.local_addr().unwrap_or(address), certificates.is_some());
            let addresses = Box::new(SocketAddresses { peer, local, is_tls });
            let (certificates, held_up_micros) = (certificates.clone(), self.held_up_micros.load(Relaxed));
            let header = self.proxies.includes(peer).then(HeaderReader::default);
            self.admit(
                stream,
                PendingConnection { addresses, header, certificates, descriptor, shard, held_up_micros },
            );
            shard = (shard + 1) % self.mesh.shard_count();
        })
    }

    fn admit(&self, stream: TcpStream, pending: PendingConnection) {
        // While this socket waits for memory, later ones stay in the kernel's backlog.
        if pending.header.is_none() && has_input(&stream) {
            return self.dispatch(stream, pending, Duration::ZERO);
        }
        if let Err(unwatched) = self.silent.add(stream, pending) {
            self.dispatch_unwatched(unwatched);
        }
        if self.silent.count() > SILENT_MAX
            && let Some(oldest) = self.silent.take_oldest(Duration::ZERO)
        {
            self.drop_if_silent(oldest, "too many connections have sent nothing, and this is the oldest");
        }
    }

    fn watch_silent(&self) {
        while let Some(ready) = self.silent.wait(EXPIRY_PERIOD) {
            for socket in ready {
                self.handle_input(socket);
            }
            while let Some(oldest) = self.silent.take_oldest(HANDSHAKE_TIME_LIMIT) {
                let cause = if oldest.label.header.is_some() { MISSED_HEADER } else { MISSED_HANDSHAKE };
                self.drop_if_silent(oldest, cause);
            }
        }
    }

    /// Closes sockets that have been silent for too long, because a new one is waiting for a descriptor.
    fn drop_slow(&self) {
        while let Some(oldest) = self.silent.take_oldest(LoginBudget::SLOW_AFTER) {
            self.drop_if_silent(oldest, LoginBudget::SLOW);
        }
    }

    /// The socket's input may have arrived while the broker was suspended, or while this thread was waiting for memory.
    fn drop_if_silent(&self, socket: Silent<PendingConnection>, cause: &str) {
        if has_input(&socket.stream) {
            self.handle_input(socket);
        } else {
            log_drop(socket.label.addresses.peer, cause);
        }
    }

    /// A proxy's socket goes on waiting until its header is complete and its client has sent something.
    fn handle_input(&self, mut socket: Silent<PendingConnection>) {
        let Some(reader) = &mut socket.label.header else { return self.dispatch_silent(socket) };
        match reader.read_arrived(&socket.stream) {
            Ok(Progress::Incomplete) => {}
            Ok(Progress::Closed) => return,
            Ok(Progress::Complete(header)) => {
                header.apply_to(&mut socket.label.addresses);
                socket.label.header = None;
            }
            Err(error) => return log_drop(socket.label.addresses.peer, &format!("{error:#}")),
        }
        if socket.label.header.is_none() && has_input(&socket.stream) {
            self.dispatch_silent(socket);
        } else if let Err(unwatched) = self.silent.put_back(socket) {
            self.dispatch_unwatched(unwatched);
        }
    }

    /// A shard can wait for a client's first bytes, but not for a proxy's header.
    fn dispatch_unwatched(&self, socket: Silent<PendingConnection>) {
        if socket.label.header.is_some() {
            return log_drop(socket.label.addresses.peer, "the kernel refuses to watch another socket");
        }
        self.dispatch_silent(socket);
    }

    /// Time spent waiting behind other sockets does not count as silence, or a long backlog would leave no time for any
    /// handshake.
    fn dispatch_silent(&self, socket: Silent<PendingConnection>) {
        let held_up = Duration::from_micros(self.held_up_micros.load(Relaxed) - socket.label.held_up_micros);
        let start = Instant::now();
        self.dispatch(socket.stream, socket.label, socket.since.elapsed().saturating_sub(held_up));
        self.held_up_micros.fetch_add(start.elapsed().as_micros() as u64, Relaxed);
    }

    fn dispatch(&self, stream: TcpStream, pending: PendingConnection, silence: Duration) {
        let PendingConnection { addresses, certificates, descriptor, shard, .. } = pending;
        let Some(memory) = self.fd_budget.wait_for_memory(addresses.is_tls) else {
            return log_drop(addresses.peer, "the memory for connections that have not logged in is used up");
        };
        let admitted = Admitted { descriptor, memory, silence };
        let tls = certificates.as_deref().map(Certificates::current);
        self.mesh.send(shard, ShardInput::Connection(stream, admitted, addresses, tls));
    }
}

fn log_drop(peer: SocketAddr, cause: &str) {
    tracing::warn!(%peer, cause, "closing connection");
}
