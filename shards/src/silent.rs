//! Holds accepted sockets that have sent nothing yet. Here each costs about a hundred bytes, and no shard's time.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    mem::MaybeUninit,
    net::TcpStream,
    os::fd::OwnedFd,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use rustix::{
    buffer::spare_capacity,
    event::{EventfdFlags, Timespec, epoll, eventfd},
};
use socket2::SockRef;

/// This token belongs to the eventfd that `close` signals. Sockets are numbered from 1.
const CLOSING: u64 = 0;
const EVENTS_MAX: usize = 64;

/// Any thread may add and take sockets, while one waits for their input.
pub struct SilentSockets<Label> {
    epoll: OwnedFd,
    closing: OwnedFd,
    waiting: Mutex<Waiting<Label>>,
}

pub struct Silent<Label> {
    pub stream: TcpStream,
    pub label: Label,
    pub since: Instant,
    number: u64,
}

struct Waiting<Label> {
    /// The lowest number is the oldest.
    sockets: BTreeMap<u64, Silent<Label>>,
    added: u64,
}

/// Whether a read would give bytes, the end of the stream or an error.
pub fn has_input(stream: &TcpStream) -> bool {
    let peeked =
        SockRef::from(stream).recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_PEEK | libc::MSG_DONTWAIT);
    !peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

impl<Label> SilentSockets<Label> {
    pub fn new() -> io::Result<Self> {
        let (epoll, closing) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, eventfd(0, EventfdFlags::CLOEXEC)?);
        epoll::add(&epoll, &closing, epoll::EventData::new_u64(CLOSING), epoll::EventFlags::IN)?;
        Ok(Self { epoll, closing, waiting: Mutex::new(Waiting { sockets: BTreeMap::new(), added: 0 }) })
    }

    pub fn count(&self) -> usize {
        self.waiting().sockets.len()
    }

    /// Returns the socket if the kernel refuses to watch it.
    pub fn add(&self, stream: TcpStream, label: Label) -> Result<(), Silent<Label>> {
        let mut waiting = self.waiting();
        waiting.added += 1;
        let socket = Silent { stream, label, since: Instant::now(), number: waiting.added };
        self.insert(&mut waiting, socket)
    }

    /// Waits for more input on a socket that was taken, which keeps its age. Returns the socket if the kernel refuses
    /// to watch it.
    pub fn put_back(&self, socket: Silent<Label>) -> Result<(), Silent<Label>> {
        self.insert(&mut self.waiting(), socket)
    }

    fn insert(&self, waiting: &mut Waiting<Label>, socket: Silent<Label>) -> Result<(), Silent<Label>> {
        let number = socket.number;
        if epoll::add(&self.epoll, &socket.stream, epoll::EventData::new_u64(number), epoll::EventFlags::IN).is_err() {
            return Err(socket);
        }
        waiting.sockets.insert(number, socket);
        Ok(())
    }

    /// Removes and returns some of the sockets that have input, perhaps none. Returns `None` after [`Self::close`].
    pub fn wait(&self, timeout: Duration) -> Option<Vec<Silent<Label>>> {
        let (mut events, timeout) = (Vec::with_capacity(EVENTS_MAX), Timespec::try_from(timeout).ok());
        // Only a signal can make it fail, and then there are no events.
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref());
        if events.iter().any(|event| event.data.u64() == CLOSING) {
            return None;
        }
        let mut waiting = self.waiting();
        Some(events.iter().filter_map(|event| self.remove(&mut waiting, event.data.u64())).collect())
    }

    /// Removes and returns the oldest socket, if it has waited at least this long.
    pub fn take_oldest(&self, age_min: Duration) -> Option<Silent<Label>> {
        let mut waiting = self.waiting();
        let (&number, _) = waiting.sockets.first_key_value().filter(|(_, it)| it.since.elapsed() >= age_min)?;
        self.remove(&mut waiting, number)
    }

    pub fn close(&self) {
        rustix::io::write(&self.closing, &1u64.to_ne_bytes()).expect("an eventfd takes a write");
    }

    fn remove(&self, waiting: &mut Waiting<Label>, number: u64) -> Option<Silent<Label>> {
        let socket = waiting.sockets.remove(&number)?;
        epoll::delete(&self.epoll, &socket.stream).expect("the socket is watched");
        Some(socket)
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting<Label>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
