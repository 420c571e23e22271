//! Gives free memory back to the system.
//!
//! mimalloc does that only during later allocations. Without this, an idle broker would keep all the memory of its last
//! burst, or the 19 MiB that hashing a password takes.

use std::{io, thread, time::Duration};

use crate::server::resident_size;

const PERIOD_MIN: Duration = Duration::from_millis(10);
const PERIOD_MAX: Duration = Duration::from_secs(2);
/// About the fastest that a core can touch new memory, in bytes a second.
const GROWTH_MAX: u64 = 1 << 30;

/// Releases the memory that the calling thread has freed.
pub(super) fn sweep_now() {
    mimalloc::collect(true);
}

/// Above `tolerated` resident bytes, free memory is released at once instead of being kept for reuse. Cluster nodes
/// need this: their packets and journal appends are large and vary in size, so fragmentation can take three times as
/// much memory as is in use.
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
