//! The mail between endpoints and queues.
//!
//! An endpoint sends [`Request`]s and a queue sends [`Event`]s. Both go into the shard's [`Outbox`], which keeps a
//! [`Batch`] for each shard, including its own. So there is one FIFO path between any endpoint and any queue, wherever
//! they live.

mod backup;
mod batch;
mod byte_counts;
mod event;
mod lazy_credit;
mod message_buffer;
mod messages;
mod outbox;
mod peers;
mod request;
mod send_windows;

pub use backup::{BackupCall, BackupRead, BackupReply, Survey};
pub use batch::{Batch, Move};
pub use byte_counts::ByteCounts;
pub use event::{Delivery, Event, Found, Reply, SMALL_DELIVERY_MAX, cost_of_get};
pub use message_buffer::{MessageBuffer, MessageDrain, MessageReader};
pub use messages::{Extent, Listed, MessageCall, MessageId, MessageReply, Subset, Unavailable};
pub use outbox::{CatalogRequest, Credentials, LoginRequest, Outbox, PublishCounts};
pub use peers::{Packet, PeerEvent, PeerLink, Peers, Port, decode_all, encode_to};
pub use request::{
    ConfirmTo, ConsumerOptions, DelayedCall, DelayedHandle, Outcome, QueueCall, Recipient, Request, Settlement, Span,
};
pub use send_windows::{SendWindows, WindowUsage};
