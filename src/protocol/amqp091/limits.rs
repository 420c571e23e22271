//! The fixed limits that every client meets.

use std::time::Duration;

use crate::amqp::{FRAME_OVERHEAD, method::ConnectionTune};

pub const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(10);
pub const MISSED_HANDSHAKE: &str = "the handshake was not finished within 10 s";
/// This is the specification's minimum.
pub(super) const FRAME_MAX_MIN: usize = 4096;
pub(super) const OFFER: ConnectionTune = ConnectionTune { channel_max: 2047, frame_max: 131_072, heartbeat: 60 };

/// Properties of this size fill the largest frame, together with the rest of a content header.
pub const PROPERTIES_SIZE_MAX: usize = OFFER.frame_max as usize - FRAME_OVERHEAD - 12;

/// The operator may set another limit.
pub const DEFAULT_BODY_SIZE_MAX: usize = 16 << 20;
