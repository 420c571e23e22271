//! Asks the kernel which descriptors have become ready.

use std::{
    io::{self, ErrorKind},
    os::fd::{AsRawFd, RawFd},
    time::Duration,
};

use mio::{Interest, Token, unix::SourceFd};

use crate::ring::Ring;

const EVENTS_MAX: usize = 1024;

/// A descriptor is added once, and has an event whenever it gains input or room for output (edge-triggered).
pub(crate) enum Poller {
    Ring(Box<Ring>),
    Epoll(mio::Poll, mio::Events),
}

#[derive(Clone, Copy)]
pub(crate) struct Event {
    pub(crate) key: usize,
    pub(crate) is_readable: bool,
    pub(crate) is_writable: bool,
    /// The peer has finished writing, or the socket has failed. No later event will say so again.
    pub(crate) has_ended: bool,
    /// The descriptor must be added again.
    pub(crate) is_last: bool,
}

impl Poller {
    pub(crate) fn epoll() -> io::Result<Self> {
        Ok(Self::Epoll(mio::Poll::new()?, mio::Events::with_capacity(EVENTS_MAX)))
    }

    /// glommio runs from Linux 5.8, but a [`Ring`] needs 6.1.
    pub(crate) fn ring_or_epoll() -> io::Result<Self> {
        match Ring::new() {
            Err(error) if error.kind() == ErrorKind::InvalidInput => Self::epoll(),
            ring => Ok(Self::Ring(Box::new(ring?))),
        }
    }

    pub(crate) fn add(&mut self, fd: RawFd, key: usize) -> io::Result<()> {
        match self {
            Self::Ring(ring) => {
                ring.add(fd, key);
                Ok(())
            }
            Self::Epoll(poll, _) => {
                poll.registry().register(&mut SourceFd(&fd), Token(key), Interest::READABLE | Interest::WRITABLE)
            }
        }
    }

    /// Call it before the descriptor is closed. Events for `key` may still come.
    pub(crate) fn remove(&mut self, fd: RawFd, key: usize) {
        match self {
            Self::Ring(ring) => ring.remove(key),
            Self::Epoll(poll, _) => poll.registry().deregister(&mut SourceFd(&fd)).expect("the descriptor was added"),
        }
    }

    /// Passes each event to `handle`. If `blocks`, it first sleeps until there is an event or a signal.
    #[inline]
    pub(crate) fn poll(&mut self, blocks: bool, mut handle: impl FnMut(Event)) {
        match self {
            Self::Ring(ring) => ring.poll(blocks, handle),
            Self::Epoll(poll, events) => match poll.poll(events, (!blocks).then_some(Duration::ZERO)) {
                Ok(()) => events.iter().for_each(|event| handle(event.into())),
                Err(error) => assert!(error.kind() == ErrorKind::Interrupted, "epoll has failed: {error}"),
            },
        }
    }

    /// Returns a descriptor that a new event makes readable, while [`set_notifying`](Self::set_notifying) is on.
    pub(crate) fn notifier(&self) -> RawFd {
        match self {
            Self::Ring(ring) => ring.notifier(),
            Self::Epoll(poll, _) => poll.as_raw_fd(),
        }
    }

    pub(crate) fn set_notifying(&mut self, is_on: bool) {
        if let Self::Ring(ring) = self {
            ring.set_notifying(is_on);
        }
    }
}

impl From<&mio::event::Event> for Event {
    fn from(event: &mio::event::Event) -> Self {
        Self {
            key: event.token().0,
            is_readable: event.is_readable(),
            is_writable: event.is_writable(),
            has_ended: event.is_read_closed() || event.is_error(),
            is_last: false,
        }
    }
}
