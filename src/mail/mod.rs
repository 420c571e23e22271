//! What channels and queues say to each other.
//!
//! A channel sends [`Request`]s and a queue sends [`Event`]s. Both go into the shard's [`Outbox`], which
//! keeps a [`Batch`] for each shard, its own too. So there is one FIFO path between any channel and any
//! queue, wherever they live.

mod event;
mod outbox;
mod parcels;
mod peers;
mod request;

pub use event::{Delivery, Event, Found, Reply, SMALL_DELIVERY_MAX, cost_of_get};
pub use outbox::{Batch, CatalogRequest, Credentials, LoginRequest, Move, Outbox};
pub use parcels::{ParcelReader, Parcels};
pub use peers::{Link, Packet, PeerEvent, Peers, Port, decode_all, encode_to};
pub use request::{ConsumerOptions, Origin, Outcome, Question, Recipient, Request, Settlement, Span};
