//! The two ways in which a shard can wait for its sockets.

use std::fmt;

/// The kernel interface that the shards run on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    /// Each shard is a glommio executor.
    IoUring,
    /// Each shard is a plain thread with an epoll set. This works wherever io_uring is forbidden.
    Epoll,
}

impl fmt::Display for Driver {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::IoUring => "io-uring",
            Self::Epoll => "epoll",
        })
    }
}
