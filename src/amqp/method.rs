//! Every method, as a struct that borrows from its frame.

use super::{
    FrameKind, Table,
    wire::{DecodeError, Field, LongStr, Reader, ShortStr, Writer},
    write_frame,
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MethodId {
    pub class: u16,
    pub method: u16,
}

/// A method that can be sent.
pub trait Outgoing {
    /// Appends the whole frame.
    fn encode(&self, channel: u16, out: &mut Vec<u8>);
}

/// Types in square brackets, before or after the fields, are reserved fields: they are skipped when read, and written
/// as zero.
macro_rules! methods {
    ($(
        $class:literal $method:literal $label:literal $name:ident $(<$life:lifetime>)?
        $([$($before:ty),*])? { $($field:ident: $kind:ty),* } $([$($after:ty),*])?
    )*) => {
        $(
            #[doc = concat!("`", $label, "`")]
            #[derive(Debug, Clone, Copy, Default, PartialEq)]
            pub struct $name $(<$life>)? {
                $(pub $field: $kind,)*
            }

            impl $(<$life>)? $name $(<$life>)? {
                pub const ID: MethodId = MethodId { class: $class, method: $method };

                /// Decodes a method frame's payload, if it holds this method.
                #[inline]
                #[allow(dead_code, reason = "only the methods on the message path are worth a shortcut")]
                pub fn decode(payload: &$($life)? [u8]) -> Option<Result<Self, DecodeError>> {
                    payload.strip_prefix(&Self::ID.to_bytes()).map(Self::decode_arguments)
                }

                #[inline]
                fn decode_arguments(arguments: &$($life)? [u8]) -> Result<Self, DecodeError> {
                    #[allow(unused_mut, reason = "some methods have no arguments")]
                    let mut reader = Reader::new(arguments);
                    $($(reader.read::<$before>()?;)*)?
                    let method = Self { $($field: reader.read()?,)* };
                    $($(reader.read::<$after>()?;)*)?
                    reader.finish().map(|()| method)
                }
            }

            impl $(<$life>)? Outgoing for $name $(<$life>)? {
                #[inline]
                fn encode(&self, channel: u16, out: &mut Vec<u8>) {
                    write_frame(out, FrameKind::Method, channel, |out| {
                        let writer = &mut Writer::new(out);
                        u32::from_be_bytes(Self::ID.to_bytes()).write(writer);
                        $($(<$before>::default().write(writer);)*)?
                        $(self.$field.write(writer);)*
                        $($(<$after>::default().write(writer);)*)?
                    });
                }
            }
        )*

        /// Any method.
        #[derive(Debug, Clone, Copy, PartialEq)]
        pub enum Method<'a> {
            $($name($name $(<$life>)?),)*
        }

        impl<'a> Method<'a> {
            pub fn decode(payload: &'a [u8]) -> Result<Self, DecodeError> {
                let mut reader = Reader::new(payload);
                let id = MethodId { class: reader.read()?, method: reader.read()? };
                match id {
                    $($name::ID => $name::decode_arguments(reader.rest()).map(Self::$name),)*
                    _ => Err(DecodeError::UnknownMethod(id)),
                }
            }

            /// The name in the specification, such as `queue.declare`.
            pub fn label(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => $label,)*
                }
            }
        }

        impl Outgoing for Method<'_> {
            fn encode(&self, channel: u16, out: &mut Vec<u8>) {
                match self {
                    $(Self::$name(method) => method.encode(channel, out),)*
                }
            }
        }
    };
}

impl MethodId {
    /// Returns the id at the start of a method frame's payload, or zero if the payload is too short.
    #[inline]
    pub fn of(payload: &[u8]) -> Self {
        let mut reader = Reader::new(payload);
        Self { class: reader.read().unwrap_or(0), method: reader.read().unwrap_or(0) }
    }

    #[inline]
    pub(super) const fn to_bytes(self) -> [u8; 4] {
        ((self.class as u32) << 16 | self.method as u32).to_be_bytes()
    }
}

methods! {
    10 10 "connection.start" ConnectionStart<'a> {
        version_major: u8, version_minor: u8, server_properties: Table<'a>, mechanisms: LongStr<'a>,
        locales: LongStr<'a>
    }
    10 11 "connection.start-ok" ConnectionStartOk<'a> {
        client_properties: Table<'a>, mechanism: ShortStr<'a>, response: LongStr<'a>, locale: ShortStr<'a>
    }
    10 20 "connection.secure" ConnectionSecure<'a> { challenge: LongStr<'a> }
    10 21 "connection.secure-ok" ConnectionSecureOk<'a> { response: LongStr<'a> }
    10 30 "connection.tune" ConnectionTune { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 31 "connection.tune-ok" ConnectionTuneOk { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 40 "connection.open" ConnectionOpen<'a> { vhost: ShortStr<'a> } [ShortStr, bool]
    10 41 "connection.open-ok" ConnectionOpenOk [ShortStr] {}
    10 50 "connection.close" ConnectionClose<'a> {
        reply_code: u16, reply_text: ShortStr<'a>, class_id: u16, method_id: u16
    }
    10 51 "connection.close-ok" ConnectionCloseOk {}
    10 60 "connection.blocked" ConnectionBlocked<'a> { reason: ShortStr<'a> }
    10 61 "connection.unblocked" ConnectionUnblocked {}
    10 70 "connection.update-secret" ConnectionUpdateSecret<'a> { new_secret: LongStr<'a>, reason: ShortStr<'a> }
    10 71 "connection.update-secret-ok" ConnectionUpdateSecretOk {}

    20 10 "channel.open" ChannelOpen [ShortStr] {}
    20 11 "channel.open-ok" ChannelOpenOk [LongStr] {}
    20 20 "channel.flow" ChannelFlow { active: bool }
    20 21 "channel.flow-ok" ChannelFlowOk { active: bool }
    20 40 "channel.close" ChannelClose<'a> { reply_code: u16, reply_text: ShortStr<'a>, class_id: u16, method_id: u16 }
    20 41 "channel.close-ok" ChannelCloseOk {}

    30 10 "access.request" AccessRequest [ShortStr, u8] {}
    30 11 "access.request-ok" AccessRequestOk { ticket: u16 }

    40 10 "exchange.declare" ExchangeDeclare<'a> [u16] {
        exchange: ShortStr<'a>, kind: ShortStr<'a>, passive: bool, durable: bool, auto_delete: bool, internal: bool,
        nowait: bool, arguments: Table<'a>
    }
    40 11 "exchange.declare-ok" ExchangeDeclareOk {}
    40 20 "exchange.delete" ExchangeDelete<'a> [u16] { exchange: ShortStr<'a>, if_unused: bool, nowait: bool }
    40 21 "exchange.delete-ok" ExchangeDeleteOk {}
    40 30 "exchange.bind" ExchangeBind<'a> [u16] {
        destination: ShortStr<'a>, source: ShortStr<'a>, routing_key: ShortStr<'a>, nowait: bool, arguments: Table<'a>
    }
    40 31 "exchange.bind-ok" ExchangeBindOk {}
    40 40 "exchange.unbind" ExchangeUnbind<'a> [u16] {
        destination: ShortStr<'a>, source: ShortStr<'a>, routing_key: ShortStr<'a>, nowait: bool, arguments: Table<'a>
    }
    40 51 "exchange.unbind-ok" ExchangeUnbindOk {}

    50 10 "queue.declare" QueueDeclare<'a> [u16] {
        queue: ShortStr<'a>, passive: bool, durable: bool, exclusive: bool, auto_delete: bool, nowait: bool,
        arguments: Table<'a>
    }
    50 11 "queue.declare-ok" QueueDeclareOk<'a> { queue: ShortStr<'a>, message_count: u32, consumer_count: u32 }
    50 20 "queue.bind" QueueBind<'a> [u16] {
        queue: ShortStr<'a>, exchange: ShortStr<'a>, routing_key: ShortStr<'a>, nowait: bool, arguments: Table<'a>
    }
    50 21 "queue.bind-ok" QueueBindOk {}
    50 30 "queue.purge" QueuePurge<'a> [u16] { queue: ShortStr<'a>, nowait: bool }
    50 31 "queue.purge-ok" QueuePurgeOk { message_count: u32 }
    50 40 "queue.delete" QueueDelete<'a> [u16] { queue: ShortStr<'a>, if_unused: bool, if_empty: bool, nowait: bool }
    50 41 "queue.delete-ok" QueueDeleteOk { message_count: u32 }
    50 50 "queue.unbind" QueueUnbind<'a> [u16] {
        queue: ShortStr<'a>, exchange: ShortStr<'a>, routing_key: ShortStr<'a>, arguments: Table<'a>
    }
    50 51 "queue.unbind-ok" QueueUnbindOk {}

    60 10 "basic.qos" BasicQos { prefetch_size: u32, prefetch_count: u16, global: bool }
    60 11 "basic.qos-ok" BasicQosOk {}
    60 20 "basic.consume" BasicConsume<'a> [u16] {
        queue: ShortStr<'a>, consumer_tag: ShortStr<'a>, no_local: bool, no_ack: bool, exclusive: bool, nowait: bool,
        arguments: Table<'a>
    }
    60 21 "basic.consume-ok" BasicConsumeOk<'a> { consumer_tag: ShortStr<'a> }
    60 30 "basic.cancel" BasicCancel<'a> { consumer_tag: ShortStr<'a>, nowait: bool }
    60 31 "basic.cancel-ok" BasicCancelOk<'a> { consumer_tag: ShortStr<'a> }
    60 40 "basic.publish" BasicPublish<'a> [u16] {
        exchange: ShortStr<'a>, routing_key: ShortStr<'a>, mandatory: bool, immediate: bool
    }
    60 50 "basic.return" BasicReturn<'a> {
        reply_code: u16, reply_text: ShortStr<'a>, exchange: ShortStr<'a>, routing_key: ShortStr<'a>
    }
    60 60 "basic.deliver" BasicDeliver<'a> {
        consumer_tag: ShortStr<'a>, delivery_tag: u64, redelivered: bool, exchange: ShortStr<'a>,
        routing_key: ShortStr<'a>
    }
    60 70 "basic.get" BasicGet<'a> [u16] { queue: ShortStr<'a>, no_ack: bool }
    60 71 "basic.get-ok" BasicGetOk<'a> {
        delivery_tag: u64, redelivered: bool, exchange: ShortStr<'a>, routing_key: ShortStr<'a>, message_count: u32
    }
    60 72 "basic.get-empty" BasicGetEmpty [ShortStr] {}
    60 80 "basic.ack" BasicAck { delivery_tag: u64, multiple: bool }
    60 90 "basic.reject" BasicReject { delivery_tag: u64, requeue: bool }
    60 100 "basic.recover-async" BasicRecoverAsync { requeue: bool }
    60 110 "basic.recover" BasicRecover { requeue: bool }
    60 111 "basic.recover-ok" BasicRecoverOk {}
    60 120 "basic.nack" BasicNack { delivery_tag: u64, multiple: bool, requeue: bool }

    85 10 "confirm.select" ConfirmSelect { nowait: bool }
    85 11 "confirm.select-ok" ConfirmSelectOk {}

    90 10 "tx.select" TxSelect {}
    90 11 "tx.select-ok" TxSelectOk {}
    90 20 "tx.commit" TxCommit {}
    90 21 "tx.commit-ok" TxCommitOk {}
    90 30 "tx.rollback" TxRollback {}
    90 31 "tx.rollback-ok" TxRollbackOk {}
}
