//! Gives free memory back to the system.
//!
//! mimalloc does that only in the course of later work. So an idle broker would keep all that its last burst took, or
//! the 19 MiB of a password's hash.

use std::{io, thread, time::Duration};

use crate::server::resident_size;

const PERIOD_MIN: Duration = Duration::from_millis(10);
const PERIOD_MAX: Duration = Duration::from_secs(2);
/// Bytes a second: about as fast as a core can touch new memory.
const GROWTH_MAX: u64 = 1 << 30;

/// For what the calling thread has freed.
pub(super) fn sweep_now() {
    mimalloc::collect(true);
}

/// Above `tolerated` bytes it waits for nothing to be reused. That is for a cluster's nodes, whose packets and journal
/// appends are large and of all sizes: the gaps between them can take three times as much as is in use.
pub(super) fn spawn(tolerated: u64) -> io::Result<()> {
    let sweep = move || {
        loop {
            let room = tolerated.saturating_sub(resident_size());
            mimalloc::collect(room == 0);
            thread::sleep(Duration::from_millis(room / (GROWTH_MAX / 1000)).clamp(PERIOD_MIN, PERIOD_MAX));
        }
    };
    thread::Builder::new().name("sweeper".into()).spawn(sweep).map(drop)
}
