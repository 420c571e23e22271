//! AMQP 0-9-1 on the wire, as RabbitMQ speaks it.
//!
//! Decoding borrows from the input and never allocates. Encoding appends to a `Vec<u8>`.

mod appender;
mod delivery;
mod exception;
mod frame;
pub mod method;
mod properties;
mod table;
mod wire;

pub use appender::{Appender, append};
pub use exception::{Exception, ReplyCode};
pub use frame::{
    ContentHeader, FRAME_END, FRAME_OVERHEAD, Frame, FrameError, FrameKind, PROTOCOL_HEADER, frame_start, write_frame,
};
pub use method::{Method, MethodId, Outgoing};
pub use properties::Properties;

pub use table::{Array, ArrayBuf, Table, TableBuf, Value};
pub use wire::{DecodeError, LongStr, ShortStr};
