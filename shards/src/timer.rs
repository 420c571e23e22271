//! A shard's one timer.
//!
//! A timeout on each sleep would start and cancel a kernel timer for every message. So a shard keeps its own deadlines
//! and arms a single timerfd, only when the earliest has changed.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    rc::Rc,
    time::{Duration, Instant},
};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};

use crate::registry::{Registration, Registry};

/// An earlier wake-up is harmless, and this keeps far deadlines within what the kernel takes.
const DELAY_MAX: Duration = Duration::from_secs(3600);

pub(crate) struct Timer {
    registration: Registration,
    fd: OwnedFd,
    armed_for: Instant,
}

impl Timer {
    pub(crate) fn new(registry: &Rc<Registry>) -> io::Result<Self> {
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
        Ok(Self { registration: registry.register(fd.as_raw_fd(), None)?, fd, armed_for: Instant::now() })
    }

    /// Makes the timer fire no later than `deadline`.
    pub(crate) fn fire_by(&mut self, deadline: Instant, now: Instant) {
        if self.registration.awaits_input() && self.armed_for <= deadline {
            return;
        }
        // A delay of zero would disarm the timer.
        let delay = deadline.saturating_duration_since(now).clamp(Duration::from_nanos(1), DELAY_MAX);
        let setting = Itimerspec {
            it_interval: Default::default(),
            it_value: delay.try_into().expect("the delay is at most an hour"),
        };
        // Arming clears the timer, so it needs no read.
        timerfd_settime(&self.fd, TimerfdTimerFlags::empty(), &setting).expect("the setting is valid");
        self.armed_for = deadline;
        self.registration.await_input();
    }
}
