//! The small value types that every layer of the broker uses.

mod address;
mod amqp_properties;
mod boot_time;
mod cpu_loads;
mod disk_alarm;
mod envelope;
mod error;
mod feature_level;
mod hashing;
mod histogram;
mod login_counts;
mod message;
mod meter;
mod name;
mod packed_run;
mod shared_map;
mod time;

use std::time::Duration;

pub use address::{
    ChannelAddress, ClientKind, ConnectionId, ConsumerAddress, ConsumerId, NodeId, QueueAddress, QueueKind, ReplicaId,
    ShardId, first_serial, parse_peer_address,
};
pub use amqp_properties::for_consumer;
pub use boot_time::BootTime;
pub use cpu_loads::CpuLoads;
pub use disk_alarm::DiskAlarm;
pub use envelope::{Delay, Due, Envelope, EnvelopeBuf};
pub use error::{Error, ErrorKind};
pub use feature_level::FeatureLevel;
pub use hashing::{IdMap, SecretKeys};
pub use histogram::{BodySizes, Bounds, Histogram, Powers};
pub use login_counts::LoginCounts;
pub use message::{Body, Flags, LARGE_BODY_MIN, Message, MessageCow, MessageParts, MessageView, PACKED_SIZE_MAX};
pub use meter::{Flow, Meter, Rate, Reading};
pub use name::Name;
pub use packed_run::PackedRun;
pub use shared_map::SharedMap;
pub use time::{DELAY_MAX, Timestamp, milliseconds_of, parse_duration};

// A message keeps its names and properties in the encoding of AMQP 0-9-1, whichever protocol has brought it.
pub use crate::amqp::{Properties, ShortStr};

/// A queue or an exchange logs each reason once in this time. The drops in between are only counted.
pub const DROP_LOG_INTERVAL: Duration = Duration::from_secs(10);
