//! The CPU time that the broker and this command have used.

use std::{fs, time::Duration};

use anyhow::Context;
use rustix::{
    param::clock_ticks_per_second,
    time::{ClockId, clock_gettime},
};

#[derive(Clone, Copy)]
pub(super) struct CpuTimes {
    pub(super) own: Duration,
    pub(super) broker: Option<Duration>,
}

impl CpuTimes {
    pub(super) fn now(broker_pid: Option<u32>) -> anyhow::Result<Self> {
        let read = |pid| used_by(pid).with_context(|| format!("there is no process {pid} here (--broker-pid)"));
        Ok(Self { own: clock_gettime(ClockId::ProcessCPUTime).try_into()?, broker: broker_pid.map(read).transpose()? })
    }

    pub(super) fn since(self, start: Self) -> Self {
        let broker = self.broker.zip(start.broker).map(|(now, start)| now.saturating_sub(start));
        Self { own: self.own - start.own, broker }
    }

    pub(super) fn broker_ns_each(self, count: u64) -> Option<u64> {
        (self.broker?.as_nanos() as u64).checked_div(count)
    }
}

/// Returns the CPU time of all the process's threads, in user and kernel mode.
fn used_by(pid: u32) -> Option<Duration> {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The fields are counted from the end of the program's name, which may hold spaces.
    let times = status.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    let ticks: u64 = times.map(|ticks| ticks.parse::<u64>().ok()).sum::<Option<_>>()?;
    Some(Duration::from_secs(ticks) / clock_ticks_per_second() as u32)
}
