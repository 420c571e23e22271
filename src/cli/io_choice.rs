//! The values of `--io`, which `serve` and `doctor` share.

use clap::ValueEnum;
use shardmq_shards::Driver;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum IoChoice {
    /// io_uring where the host allows it, and otherwise epoll
    Auto,
    /// io_uring, or refuse to start
    IoUring,
    /// epoll, which every Linux host and container allows
    Epoll,
}

impl IoChoice {
    /// Returns `None` if the choice is left to the start.
    pub(super) fn driver(self) -> Option<Driver> {
        match self {
            Self::Auto => None,
            Self::IoUring => Some(Driver::IoUring),
            Self::Epoll => Some(Driver::Epoll),
        }
    }
}
