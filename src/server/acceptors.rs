//! Accepts AMQP connections, and deals them to the shards.
//!
//! A connection gets a connection, and the memory for it, only once it has sent something. So a crowd of silent ones is
//! cheap, and delays nobody.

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

use super::{Certificates, FdBudget, ShardInput};
use crate::protocol::amqp091::{HANDSHAKE_TIME_LIMIT, LoginBudget, MISSED_HANDSHAKE, Reservation, SocketAddresses};

const SILENT_MAX: usize = 16_384;
const EXPIRY_PERIOD: Duration = Duration::from_secs(1);

/// They work until this is dropped.
pub(super) struct Acceptors {
    listeners: Vec<Acceptor>,
    dealer: Arc<Dealer>,
    /// Waits for the silent sockets.
    thread: Option<JoinHandle<()>>,
}

/// What a connection has when a shard gets it.
pub(super) struct Admitted {
    pub(super) descriptor: Reservation,
    /// Until its handshake is over.
    pub(super) memory: Reservation,
    /// This much of the time for its handshake has gone.
    pub(super) silence: Duration,
}

struct Dealer {
    silent: SilentSockets<Newcomer>,
    /// The total time that sockets which were silent have waited for memory, and kept the others from being looked at.
    held_up_micros: AtomicU64,
    fd_budget: Arc<FdBudget>,
    mesh: Mesh<ShardInput>,
}

struct Newcomer {
    addresses: Box<SocketAddresses>,
    certificates: Option<Arc<Certificates>>,
    descriptor: Reservation,
    shard: usize,
    /// The dealer's total when it was accepted.
    held_up_micros: u64,
}

impl Acceptors {
    /// Each listener comes with whether it is for TLS.
    pub(super) fn spawn(
        listeners: Vec<(Listener, bool)>,
        certificates: Option<&Arc<Certificates>>,
        fd_budget: Arc<FdBudget>,
        mesh: Mesh<ShardInput>,
    ) -> io::Result<Self> {
        let dealer =
            Arc::new(Dealer { silent: SilentSockets::new()?, held_up_micros: AtomicU64::new(0), fd_budget, mesh });
        let of_thread = dealer.clone();
        let thread = thread::Builder::new().name("silent".into()).spawn(move || of_thread.watch_silent())?;
        let mut acceptors = Self { listeners: Vec::new(), dealer, thread: Some(thread) };
        for (listener, is_tls) in listeners {
            let certificates = certificates.filter(|_| is_tls).cloned();
            acceptors.listeners.push(acceptors.dealer.clone().accept(listener, certificates)?);
        }
        Ok(acceptors)
    }
}

impl Drop for Acceptors {
    fn drop(&mut self) {
        // Any of the threads may be waiting there.
        self.dealer.fd_budget.shut();
        self.listeners.clear();
        self.dealer.silent.close();
        if let Some(thread) = self.thread.take() {
            thread.join().expect("the thread for silent sockets does not panic");
        }
    }
}

impl Dealer {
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
            self.take_in(stream, Newcomer { addresses, certificates, descriptor, shard, held_up_micros });
            shard = (shard + 1) % self.mesh.shard_count();
        })
    }

    fn take_in(&self, stream: TcpStream, newcomer: Newcomer) {
        // While this one waits for memory, later ones stay in the kernel's backlog.
        if has_input(&stream) {
            return self.deal(stream, newcomer, Duration::ZERO);
        }
        if let Err(unwatched) = self.silent.add(stream, newcomer) {
            self.deal_silent(unwatched);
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
                self.deal_silent(socket);
            }
            while let Some(oldest) = self.silent.take_oldest(HANDSHAKE_TIME_LIMIT) {
                self.drop_if_silent(oldest, MISSED_HANDSHAKE);
            }
        }
    }

    /// A newcomer waits for a descriptor.
    fn drop_slow(&self) {
        while let Some(oldest) = self.silent.take_oldest(LoginBudget::PATIENCE) {
            self.drop_if_silent(oldest, LoginBudget::SLOW);
        }
    }

    /// Its input may have come while the broker stood still, or while the thread was waiting for memory.
    fn drop_if_silent(&self, socket: Silent<Newcomer>, cause: &str) {
        if has_input(&socket.stream) {
            self.deal_silent(socket);
        } else {
            log_drop(socket.label.addresses.peer, cause);
        }
    }

    /// Waiting behind others is not silence. Otherwise a long queue would leave nobody the time for a handshake.
    fn deal_silent(&self, socket: Silent<Newcomer>) {
        let held_up = Duration::from_micros(self.held_up_micros.load(Relaxed) - socket.label.held_up_micros);
        let start = Instant::now();
        self.deal(socket.stream, socket.label, socket.since.elapsed().saturating_sub(held_up));
        self.held_up_micros.fetch_add(start.elapsed().as_micros() as u64, Relaxed);
    }

    fn deal(&self, stream: TcpStream, newcomer: Newcomer, silence: Duration) {
        let Newcomer { addresses, certificates, descriptor, shard, .. } = newcomer;
        let Some(memory) = self.fd_budget.wait_for_memory(addresses.is_tls) else {
            return log_drop(addresses.peer, "the memory for connections that have not logged in is used up");
        };
        let (admitted, tls) =
            (Admitted { descriptor, memory, silence }, certificates.as_deref().map(Certificates::current));
        self.mesh.send(shard, ShardInput::Connection(stream, admitted, addresses, tls));
    }
}

fn log_drop(peer: SocketAddr, cause: &str) {
    tracing::warn!(%peer, cause, "closing connection");
}
