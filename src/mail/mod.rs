//! The mail between endpoints and queues.
//!
//! An endpoint sends [`Request`]s and a queue sends [`Event`]s. Both go into the shard's [`Outbox`], which keeps a
//! [`Batch`] for each shard, including its own. So there is one FIFO path between any endpoint and any queue, wherever
//! they live.

mod event;
mod message_buffer;
mod outbox;
mod peers;
mod request;

pub use event::{Delivery, Event, Found, Reply, SMALL_DELIVERY_MAX, cost_of_get};
pub use message_buffer::{MessageBuffer, MessageReader};
pub use outbox::{Batch, CatalogRequest, Credentials, LoginRequest, Move, Outbox};
pub use peers::{Packet, PeerEvent, PeerLink, Peers, Port, decode_all, encode_to};
pub use request::{ConfirmTo, ConsumerOptions, Outcome, QueueCall, Recipient, Request, Settlement, Span};
