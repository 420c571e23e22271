//! A shard's own io_uring, with one multishot poll for each descriptor.
//!
//! glommio arms a new poll for every wait, and a trip through its reactor takes six system calls. Here sleeping takes
//! one, and a busy shard learns from shared memory whether anything has happened.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
};

use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue, types::Fd};
use rustix::{
    event::{EventfdFlags, eventfd},
    io::Errno,
};

use crate::poller::Event;

const SUBMISSIONS_MAX: u32 = 64;
/// The kernel keeps any further completions aside, and ends their polls.
const COMPLETIONS_MAX: u32 = 1024;
/// The kernel may hand over as few as 20 events in one call, so a poll makes up to this many.
const CALLS_MAX: usize = 32;
/// No descriptor has this key.
const CANCELLATION: u64 = u64::MAX;
const ENDED: i32 = (libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR) as i32;

pub(crate) struct Ring {
    ring: IoUring,
    /// These entries go to the kernel with the next poll.
    unsubmitted: Vec<squeue::Entry>,
    enter_flags: EnterFlags,
    notifier: OwnedFd,
}

impl Ring {
    /// Fails with `InvalidInput` before Linux 6.1.
    pub(crate) fn new() -> io::Result<Self> {
        // Deferred task work waits until the shard asks for events, and so never interrupts it.
        let ring: IoUring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(COMPLETIONS_MAX)
            .build(SUBMISSIONS_MAX)?;
        let mut enter_flags = EnterFlags::GETEVENTS;
        // Otherwise `top` shows a sleeping shard as waiting for a disk.
        enter_flags.set(EnterFlags::NO_IOWAIT, ring.params().is_feature_no_iowait());
        let notifier = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        ring.submitter().register_eventfd(notifier.as_raw_fd())?;
        let mut this = Self { ring, unsubmitted: Vec::new(), enter_flags, notifier };
        this.set_notifying(false);
        Ok(this)
    }

    pub(crate) fn add(&mut self, fd: RawFd, key: usize) {
        let events = (libc::POLLIN | libc::POLLOUT | libc::POLLRDHUP) as u32;
        self.unsubmitted.push(opcode::PollAdd::new(Fd(fd), events).multi(true).build().user_data(key as u64));
    }

    /// A poll keeps its socket open, so the peer sees the close only after the next [`poll`](Self::poll).
    pub(crate) fn remove(&mut self, key: usize) {
        // `PollRemove` would miss a poll whose event is waiting as task work.
        let cancel = opcode::AsyncCancel::new(key as u64).build();
        self.unsubmitted.push(cancel.flags(squeue::Flags::SKIP_SUCCESS).user_data(CANCELLATION));
    }

    #[inline]
    pub(crate) fn poll(&mut self, blocks: bool, mut handle: impl FnMut(Event)) {
        for call in 0.. {
            let submissions = self.fill_submission_queue();
            let sleeps = blocks && call == 0 && self.unsubmitted.is_empty();
            if !sleeps && submissions == 0 && (call >= CALLS_MAX || !self.has_events_in_kernel()) {
                return;
            }
            self.enter(submissions, sleeps);
            for completion in self.ring.completion().filter(|it| it.user_data() != CANCELLATION) {
                handle(event_of(&completion));
            }
        }
    }

    pub(crate) fn notifier(&self) -> RawFd {
        self.notifier.as_raw_fd()
    }

    /// The ring's own descriptor would not do as a notifier, because deferred task work does not wake its pollers.
    pub(crate) fn set_notifying(&mut self, is_on: bool) {
        if is_on {
            // It fails only if there is nothing to clear.
            let _ = rustix::io::read(&self.notifier, &mut [0; 8]);
            self.ring.completion().enable_eventfd();
        } else {
            self.ring.completion().disable_eventfd();
        }
        // The kernel must see the change before this thread looks for events again.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    }

    fn has_events_in_kernel(&mut self) -> bool {
        let queue = self.ring.submission();
        queue.taskrun() || queue.cq_overflow()
    }

    /// Returns the number of entries in the submission queue.
    #[allow(unsafe_code, reason = "io_uring cannot check what an entry points to")]
    fn fill_submission_queue(&mut self) -> usize {
        let mut queue = self.ring.submission();
        if !self.unsubmitted.is_empty() {
            let count = self.unsubmitted.len().min(queue.capacity() - queue.len());
            // SAFETY: polls and cancellations point to no memory.
            unsafe { queue.push_multiple(&self.unsubmitted[..count]) }.expect("the queue has room");
            self.unsubmitted.drain(..count);
        }
        queue.len()
    }

    #[allow(unsafe_code, reason = "the safe calls cannot pass `NO_IOWAIT`")]
    fn enter(&self, submissions: usize, sleeps: bool) {
        let (submitter, flags) = (self.ring.submitter(), self.enter_flags.bits());
        // SAFETY: the call is given no pointer.
        let result = unsafe { submitter.enter::<libc::sigset_t>(submissions as u32, sleeps.into(), flags, None) };
        if let Err(error) = result {
            // After these, the entries stay in the queue for the next call.
            let is_transient = matches!(Errno::from_io_error(&error), Some(Errno::INTR | Errno::AGAIN | Errno::BUSY));
            assert!(is_transient, "io_uring has failed: {error}");
        }
    }
}

fn event_of(completion: &cqueue::Entry) -> Event {
    // After a failed poll, only trying the descriptor can tell what it has.
    let events = if completion.result() < 0 { (libc::POLLIN | libc::POLLOUT).into() } else { completion.result() };
    Event {
        key: completion.user_data() as usize,
        is_readable: events & i32::from(libc::POLLIN) != 0,
        is_writable: events & i32::from(libc::POLLOUT) != 0,
        has_ended: events & ENDED != 0,
        is_last: !cqueue::more(completion.flags()),
    }
}
