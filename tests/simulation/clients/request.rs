//! What a channel may ask, and what it may get in answer.

use shardmq::internals::amqp::{Method, ReplyCode, TableBuf, Value, method::*};

use super::{Consumer, Wire};
use crate::{
    message::REPLY_QUEUE,
    topology::{Exchange, Slot, short},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Request {
    Open,
    SelectConfirms,
    SelectTransactions,
    Declare(Slot),
    Inspect(Slot),
    Bind(Slot, Exchange),
    Unbind(Slot, Exchange),
    DeclareRelay,
    FeedRelay,
    DeleteRelay,
    DeclareDelayed,
    DeleteDelayed,
    Purge(Slot),
    Delete {
        slot: Slot,
        if_idle: bool,
    },
    Qos {
        count: u16,
        global: bool,
    },
    Consume(Consumer),
    ConsumeReplies,
    Cancel(u32),
    Get {
        slot: Slot,
        no_ack: bool,
    },
    Recover,
    Commit,
    Rollback,
    /// Does nothing, but its answer shows that the channel has got this far.
    Ping,
    /// Acknowledges a tag that was never issued.
    Blunder,
    Close,
}

impl Request {
    pub fn slot(self) -> Option<Slot> {
        match self {
            Self::Declare(slot) | Self::Inspect(slot) | Self::Bind(slot, _) | Self::Unbind(slot, _) => Some(slot),
            Self::Purge(slot) | Self::Delete { slot, .. } | Self::Get { slot, .. } => Some(slot),
            Self::Consume(consumer) => Some(consumer.slot),
            _ => None,
        }
    }

    pub fn has_nowait(self) -> bool {
        matches!(self, Self::Declare(_) | Self::Bind(..) | Self::Purge(_) | Self::Delete { .. } | Self::Cancel(_))
    }

    pub fn may_fail(self) -> bool {
        use ReplyCode::*;
        [NotFound, ResourceLocked, PreconditionFailed].into_iter().any(|code| self.may_fail_with(code as u16, true))
    }

    pub fn may_fail_with(self, code: u16, is_queue_missing: bool) -> bool {
        let is = |expected: ReplyCode| code == expected as u16;
        match self {
            _ if is(ReplyCode::ResourceLocked) => self.slot().is_some_and(|slot| slot.is_exclusive),
            Self::Bind(_, Exchange::Relay) | Self::FeedRelay => is(ReplyCode::NotFound),
            Self::Consume(_) if is(ReplyCode::AccessRefused) => true,
            Self::Inspect(_) | Self::Bind(..) | Self::Purge(_) | Self::Consume(_) | Self::Get { .. } => {
                is(ReplyCode::NotFound) && is_queue_missing
            }
            Self::Delete { if_idle: true, .. } | Self::Commit | Self::Blunder => is(ReplyCode::PreconditionFailed),
            _ => false,
        }
    }

    pub fn is_answered_by(self, method: &Method<'_>) -> bool {
        matches!(
            (self, method),
            (Self::Open, Method::ChannelOpenOk(_))
                | (Self::SelectConfirms, Method::ConfirmSelectOk(_))
                | (Self::SelectTransactions, Method::TxSelectOk(_))
                | (Self::Declare(_) | Self::Inspect(_), Method::QueueDeclareOk(_))
                | (Self::Bind(..), Method::QueueBindOk(_))
                | (Self::Unbind(..), Method::QueueUnbindOk(_))
                | (Self::DeclareRelay | Self::DeclareDelayed, Method::ExchangeDeclareOk(_))
                | (Self::FeedRelay, Method::ExchangeBindOk(_))
                | (Self::DeleteRelay | Self::DeleteDelayed, Method::ExchangeDeleteOk(_))
                | (Self::Purge(_), Method::QueuePurgeOk(_))
                | (Self::Delete { .. }, Method::QueueDeleteOk(_))
                | (Self::Qos { .. }, Method::BasicQosOk(_))
                | (Self::Consume(_) | Self::ConsumeReplies, Method::BasicConsumeOk(_))
                | (Self::Cancel(_), Method::BasicCancelOk(_))
                | (Self::Get { .. }, Method::BasicGetOk(_) | Method::BasicGetEmpty(_))
                | (Self::Recover, Method::BasicRecoverOk(_))
                | (Self::Commit, Method::TxCommitOk(_))
                | (Self::Rollback, Method::TxRollbackOk(_))
                | (Self::Ping, Method::ChannelFlowOk(_))
                | (Self::Close, Method::ChannelCloseOk(_))
        )
    }

    pub(super) fn send(self, channel: u16, nowait: bool, wire: &mut Wire<'_>) {
        let (queue, relay) = (short(self.slot().map_or("", |slot| slot.name)), short(Exchange::Relay.name()));
        let (text, table) = self.details();
        let (text, arguments) = (short(&text), table.as_table());
        let method = match self {
            Self::Open => Method::ChannelOpen(ChannelOpen {}),
            Self::SelectConfirms => Method::ConfirmSelect(ConfirmSelect { nowait }),
            Self::SelectTransactions => Method::TxSelect(TxSelect {}),
            Self::Declare(slot) => Method::QueueDeclare(QueueDeclare {
                queue,
                passive: false,
                durable: slot.is_durable,
                exclusive: slot.is_exclusive,
                auto_delete: slot.is_auto_delete,
                nowait,
                arguments,
            }),
            Self::Inspect(_) => Method::QueueDeclare(QueueDeclare { queue, passive: true, ..Default::default() }),
            Self::Bind(_, to) => {
                Method::QueueBind(QueueBind { queue, exchange: short(to.name()), routing_key: text, nowait, arguments })
            }
            Self::Unbind(_, from) => {
                Method::QueueUnbind(QueueUnbind { queue, exchange: short(from.name()), routing_key: text, arguments })
            }
            Self::DeclareRelay => Method::ExchangeDeclare(ExchangeDeclare {
                exchange: relay,
                kind: short("fanout"),
                durable: true,
                ..Default::default()
            }),
            Self::FeedRelay => Method::ExchangeBind(ExchangeBind {
                destination: relay,
                source: short(Exchange::Direct.name()),
                routing_key: relay,
                ..Default::default()
            }),
            Self::DeleteRelay => Method::ExchangeDelete(ExchangeDelete { exchange: relay, ..Default::default() }),
            Self::DeclareDelayed => Method::ExchangeDeclare(ExchangeDeclare {
                exchange: text,
                kind: short("x-delayed-message"),
                durable: true,
                arguments,
                ..Default::default()
            }),
            Self::DeleteDelayed => Method::ExchangeDelete(ExchangeDelete { exchange: text, ..Default::default() }),
            Self::Purge(_) => Method::QueuePurge(QueuePurge { queue, nowait }),
            Self::Delete { if_idle, .. } => {
                Method::QueueDelete(QueueDelete { queue, if_unused: if_idle, if_empty: if_idle, nowait })
            }
            Self::Qos { count, global } => {
                Method::BasicQos(BasicQos { prefetch_size: 0, prefetch_count: count, global })
            }
            Self::Consume(Consumer { no_ack, is_exclusive, .. }) => Method::BasicConsume(BasicConsume {
                queue,
                consumer_tag: text,
                no_ack,
                exclusive: is_exclusive,
                arguments,
                ..Default::default()
            }),
            Self::ConsumeReplies => Method::BasicConsume(BasicConsume {
                queue: short(REPLY_QUEUE),
                consumer_tag: short(REPLY_QUEUE),
                no_ack: true,
                ..Default::default()
            }),
            Self::Cancel(_) => Method::BasicCancel(BasicCancel { consumer_tag: text, nowait }),
            Self::Get { no_ack, .. } => Method::BasicGet(BasicGet { queue, no_ack }),
            Self::Recover => Method::BasicRecover(BasicRecover { requeue: true }),
            Self::Commit => Method::TxCommit(TxCommit {}),
            Self::Rollback => Method::TxRollback(TxRollback {}),
            Self::Ping => Method::ChannelFlow(ChannelFlow { active: true }),
            Self::Blunder => Method::BasicAck(BasicAck { delivery_tag: u64::MAX, multiple: false }),
            Self::Close => Method::ChannelClose(ChannelClose::default()),
        };
        wire.send(channel, &method);
    }

    /// Its routing key, consumer tag or exchange, and its arguments.
    fn details(self) -> (String, TableBuf) {
        match self {
            Self::Declare(slot) => (String::new(), slot.arguments()),
            Self::Bind(slot, exchange) | Self::Unbind(slot, exchange) => exchange.binding(slot),
            Self::Consume(Consumer { tag, priority, has_timeout, ack_timeout, .. }) => {
                let mut arguments = TableBuf::default().with("x-priority", Value::I32(priority));
                if let Some(timeout) = ack_timeout {
                    arguments = arguments.with("x-ack-timeout", Value::I64(timeout.as_millis() as i64));
                }
                let timed = has_timeout.then(|| arguments.clone().with("x-consumer-timeout", Value::I32(500)));
                (tag.to_string(), timed.unwrap_or(arguments))
            }
            Self::DeclareDelayed | Self::DeleteDelayed => {
                (Exchange::Delayed.name().into(), TableBuf::default().with("x-delayed-type", Value::text("fanout")))
            }
            Self::Cancel(tag) => (tag.to_string(), TableBuf::default()),
            _ => Default::default(),
        }
    }
}
