//! A shard's descriptors, and which of them are worth trying again.

use std::{
    cell::{Cell, RefCell},
    io,
    os::fd::RawFd,
    rc::Rc,
};

use ahash::AHashMap;

use crate::poller::Poller;

pub(crate) struct Registry {
    poller: RefCell<Poller>,
    /// A key is never used twice, so a late event cannot reach another descriptor.
    sources: RefCell<AHashMap<usize, Rc<Source>>>,
    last_key: Cell<usize>,
    ready: RefCell<Vec<Rc<Source>>>,
}

/// A descriptor's place in the [`Registry`]. Drop it before the descriptor is closed.
pub(crate) struct Registration {
    key: usize,
    source: Rc<Source>,
    registry: Rc<Registry>,
}

struct Source {
    fd: RawFd,
    token: Cell<Option<u64>>,
    awaits_input: Cell<bool>,
    awaits_output: Cell<bool>,
    has_ended: Cell<bool>,
    is_in_ready: Cell<bool>,
}

impl Registry {
    pub(crate) fn new(poller: Poller) -> Rc<Self> {
        Rc::new(Self {
            poller: RefCell::new(poller),
            sources: RefCell::default(),
            last_key: Cell::new(0),
            ready: RefCell::default(),
        })
    }

    /// `token` is reported as ready when something that the registration awaits has happened.
    pub(crate) fn register(self: &Rc<Self>, fd: RawFd, token: Option<u64>) -> io::Result<Registration> {
        let key = self.last_key.get() + 1;
        self.last_key.set(key);
        self.poller.borrow_mut().add(fd, key)?;
        let [awaits_input, awaits_output, has_ended, is_in_ready] = Default::default();
        let source = Rc::new(Source { fd, token: token.into(), awaits_input, awaits_output, has_ended, is_in_ready });
        self.sources.borrow_mut().insert(key, source.clone());
        Ok(Registration { key, source, registry: self.clone() })
    }

    /// Takes in the kernel's events, and returns whether there were any. If `blocks`, it sleeps until there is one.
    pub(crate) fn poll(&self, blocks: bool) -> bool {
        let (mut poller, sources) = (self.poller.borrow_mut(), self.sources.borrow());
        let (mut has_events, mut to_add) = (false, Vec::new());
        poller.poll(blocks, |event| {
            has_events = true;
            let Some(source) = sources.get(&event.key) else { return };
            if event.is_last {
                to_add.push((source.fd, event.key));
            }
            if event.has_ended {
                source.has_ended.set(true);
            }
            let has_input = (event.is_readable || event.has_ended) && source.awaits_input.replace(false);
            let has_room = (event.is_writable || event.has_ended) && source.awaits_output.replace(false);
            if has_input || has_room {
                self.report(source);
            }
        });
        for (fd, key) in to_add {
            poller.add(fd, key).expect("only a ring ends a poll, and it takes any descriptor");
        }
        has_events
    }

    pub(crate) fn set_notifying(&self, is_on: bool) {
        self.poller.borrow_mut().set_notifying(is_on);
    }

    pub(crate) fn any_ready(&self) -> bool {
        !self.ready.borrow().is_empty()
    }

    pub(crate) fn take_ready(&self, tokens: &mut Vec<u64>) {
        for source in self.ready.borrow_mut().drain(..) {
            source.is_in_ready.set(false);
            tokens.extend(source.token.get());
        }
    }

    fn report(&self, source: &Rc<Source>) {
        if source.token.get().is_some() && !source.is_in_ready.replace(true) {
            self.ready.borrow_mut().push(source.clone());
        }
    }
}

impl Registration {
    /// Reports the token without ending any wait.
    pub(crate) fn report(&self) {
        self.registry.report(&self.source);
    }

    /// Call it when the descriptor has no input left.
    pub(crate) fn await_input(&self) {
        self.source.awaits_input.set(true);
    }

    /// Call it when the descriptor has no room for output.
    pub(crate) fn await_output(&self) {
        self.source.awaits_output.set(true);
    }

    pub(crate) fn awaits_input(&self) -> bool {
        self.source.awaits_input.get()
    }

    /// Returns whether the end of the stream or an error follows the remaining input.
    pub(crate) fn has_ended(&self) -> bool {
        self.source.has_ended.get()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // The source may be in `ready`, and its token may soon belong to another registration.
        self.source.token.set(None);
        self.registry.sources.borrow_mut().remove(&self.key);
        self.registry.poller.borrow_mut().remove(self.source.fd, self.key);
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Write,
        os::{fd::AsRawFd, unix::net::UnixStream},
    };

    use super::*;

    #[test]
    fn poll_that_the_kernel_has_ended_is_added_again() {
        let poller = Poller::ring_or_epoll().unwrap();
        let Poller::Ring(_) = poller else { return };
        let (registry, (stream, mut peer)) = (Registry::new(poller), UnixStream::pair().unwrap());
        let registration = registry.register(stream.as_raw_fd(), Some(7)).unwrap();
        registry.poll(true);
        // A full completion queue ends a poll in the same way, but recent kernels never let this one fill.
        registry.poller.borrow_mut().remove(stream.as_raw_fd(), registration.key);
        while registry.poll(false) {}

        registration.await_input();
        peer.write_all(b"!").unwrap();
        registry.poll(false);
        assert!(registry.any_ready());
    }
}
