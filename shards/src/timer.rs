//! A shard's one timer.
//!
//! Each poll of a glommio `Timer` registers another, and every reactor loop scans them all. So a shard
//! keeps its own deadlines and arms a single timerfd for the earliest.

use std::{
    io,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use glommio::io::PollableFd;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};

use crate::{
    reactor::Signals,
    watch::{Interest, Watch},
};

/// An earlier wake-up is harmless, and this keeps far deadlines within what the kernel takes.
const DELAY_MAX: Duration = Duration::from_secs(3600);

pub(crate) struct Timer {
    watch: Watch,
    fd: PollableFd<OwnedFd>,
    armed_for: Option<Instant>,
}

impl Timer {
    pub(crate) fn new(signals: Arc<Signals>) -> io::Result<Self> {
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
        Ok(Self { watch: Watch::new(Interest::Read, None, signals), fd: PollableFd::new(fd)?, armed_for: None })
    }

    /// Makes the timer fire no later than `deadline`.
    pub(crate) fn fire_by(&mut self, deadline: Instant, now: Instant) {
        if self.armed_for.is_some_and(|armed_for| armed_for <= deadline) {
            return;
        }
        // A delay of zero would disarm the timer.
        let delay = deadline.saturating_duration_since(now).clamp(Duration::from_nanos(1), DELAY_MAX);
        let setting = Itimerspec {
            it_interval: Default::default(),
            it_value: delay.try_into().expect("the delay is at most an hour"),
        };
        timerfd_settime(self.fd.get_ref(), TimerfdTimerFlags::empty(), &setting).expect("the setting is valid");
        self.armed_for = Some(deadline);
        self.watch.begin(&self.fd);
    }

    pub(crate) fn has_fired(&mut self) -> bool {
        // Arming again clears the timer, so it needs no read.
        let has_fired = self.armed_for.is_some() && !self.watch.is_waiting();
        if has_fired {
            self.armed_for = None;
        }
        has_fired
    }
}
