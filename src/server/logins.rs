//! The thread that checks passwords, which is slow on purpose. A password that was verified before bypasses it.

use std::{
    collections::VecDeque,
    io,
    net::{IpAddr, Ipv6Addr},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use shardmq_shards::{Mesh, give_way_to_shards};
use tokio::sync::oneshot;

use super::{
    ShardInput,
    fair_queue::{FairQueue, Queue},
};
use crate::{
    catalog::HashMemory,
    mail::{Credentials, LoginRequest, Outbox, Reply},
    model::{ChannelAddress, Name},
};

/// A flood of wrong passwords then takes about a tenth of a busy shard's core.
const NICENESS: i32 = 10;
/// This is about the time of one hash. A sweep visits every request, so it should not run after each fast check.
const SWEEP_PERIOD: Duration = Duration::from_millis(10);
/// The memory for hashes is freed once no login has come for this long.
const MEMORY_IDLE_TIME: Duration = Duration::from_millis(500);

pub(super) type Sender = flume::Sender<Request>;

pub(super) struct Request {
    pub(super) credentials: Credentials,
    pub(super) reply_to: ReplyTo,
}

pub(super) enum ReplyTo {
    Connection(ChannelAddress),
    Http(oneshot::Sender<bool>),
}

struct Checker {
    /// Addresses take turns, and so do the user names from one address. A flood then delays only requests like its own.
    waiting: FairQueue<IpAddr, FairQueue<Name, VecDeque<Request>>>,
    /// A password was verified since the last sweep. Waiting requests may have the same one.
    has_verified: bool,
    memory: HashMemory,
    outbox: Outbox,
    mesh: Mesh<ShardInput>,
}

/// The thread ends when every sender is dropped.
pub(super) fn spawn(mesh: Mesh<ShardInput>) -> io::Result<(Sender, JoinHandle<()>)> {
    let (sender, requests) = flume::unbounded();
    let thread = thread::Builder::new().name("logins".into()).spawn(move || {
        give_way_to_shards(NICENESS);
        let outbox = Outbox::off_shard(mesh.shard_count());
        Checker { waiting: FairQueue::default(), has_verified: false, memory: HashMemory::default(), outbox, mesh }
            .run(&requests);
    })?;
    Ok((sender, thread))
}

impl From<LoginRequest> for Request {
    fn from(LoginRequest { from, credentials }: LoginRequest) -> Self {
        Self { credentials, reply_to: ReplyTo::Connection(from) }
    }
}

impl Checker {
    fn run(mut self, requests: &flume::Receiver<Request>) {
        let mut swept_at = Instant::now();
        while !requests.is_disconnected() {
            let first = if self.waiting.is_empty() { self.wait_for(requests) } else { None };
            for request in first.into_iter().chain(requests.drain()) {
                let Credentials { source, name, .. } = &request.credentials;
                self.waiting.subqueue(network_of(*source)).subqueue(name.clone()).push_back(request);
            }
            if swept_at.elapsed() >= SWEEP_PERIOD {
                self.sweep();
                swept_at = Instant::now();
            }
            if let Some(request) = self.waiting.pop() {
                self.has_verified |= self.answer(request);
            }
        }
    }

    fn wait_for(&mut self, requests: &flume::Receiver<Request>) -> Option<Request> {
        if let Ok(request) = requests.recv_timeout(MEMORY_IDLE_TIME) {
            return Some(request);
        }
        self.memory = HashMemory::default();
        requests.recv().ok()
    }

    /// Answers the requests that need no hash, because a connection holds its memory until it has its answer.
    fn sweep(&mut self) {
        let has_verified = std::mem::take(&mut self.has_verified);
        let mut quick = Vec::new();
        let is_quick = |Request { credentials, .. }: &Request| match credentials.password.upgrade() {
            Some(password) => has_verified && credentials.user.as_ref().is_some_and(|user| user.remembers(&password)),
            None => true,
        };
        self.waiting.take_where(&is_quick, &mut quick);
        for request in quick {
            self.answer(request);
        }
    }

    /// Returns whether the password is right.
    fn answer(&mut self, request: Request) -> bool {
        let is_verified = request.credentials.verify(&mut self.memory);
        match request.reply_to {
            ReplyTo::Connection(from) => {
                self.outbox.reply(from, if is_verified { Reply::Done } else { Reply::Empty });
                super::send_batches(&mut self.outbox, &self.mesh);
            }
            ReplyTo::Http(sender) => {
                let _ = sender.send(is_verified);
            }
        }
        is_verified
    }
}

/// One host usually has a whole /64 of IPv6.
fn network_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}
