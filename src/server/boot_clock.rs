//! Reads the clock that leases are counted on.

use rustix::time::{ClockId, clock_gettime};

use crate::model::BootTime;

/// `CLOCK_MONOTONIC` stands still during a suspend, so a lease that was counted on it would outlive its grant.
pub(super) fn now() -> BootTime {
    let time = clock_gettime(ClockId::Boottime);
    BootTime(time.tv_sec.unsigned_abs() * 1000 + time.tv_nsec.unsigned_abs() / 1_000_000)
}
