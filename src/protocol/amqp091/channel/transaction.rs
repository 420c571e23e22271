//! Holds back publishes and settlements until the client commits.

use std::mem;

use super::{Channel, ConnectionState, Context, Operation, ledger::Run};
use crate::{
    amqp::{Exception, ReplyCode, method::*},
    mail::Outcome,
    model::{Message, MessageParts, QueueAddress},
    routing::{Copies, Routing},
};

/// A transaction is in memory, and no queue can move it to disk.
const SIZE_MAX: usize = 256 << 20;
/// What each held publish takes besides its message, roughly.
const PUBLISH_OVERHEAD: usize = 96;

#[derive(Default)]
pub(super) struct Transaction {
    publishes: Vec<HeldPublish>,
    pub(super) settlements: Vec<(Run, Outcome)>,
    pub(super) size: usize,
}

struct HeldPublish {
    message: Message,
    /// As routed when it was published, which is also what RabbitMQ does.
    queues: Vec<QueueAddress>,
    exchange: u64,
    mandatory: bool,
}

impl Transaction {
    /// Of its publishes, and of the deliveries that it settles.
    pub(super) fn counts(&self) -> (u64, u64) {
        (self.publishes.len() as u64, self.settlements.iter().map(|(run, _)| u64::from(run.span.count)).sum())
    }

    /// Whether the user could still make each of the publishes.
    pub(super) fn check_publishes(&self, link: &ConnectionState, context: &Context) -> Result<(), Exception> {
        let vhost = context.catalog.vhost(&link.vhost)?;
        for HeldPublish { message, .. } in &self.publishes {
            let (parts, properties) = (message.view().parts(), message.view().properties());
            let (mut copies, headers) = (Copies::default(), properties.headers.unwrap_or_default());
            copies.add_from(headers)?;
            let routing = Routing {
                key: parts.routing_key,
                copies: &copies.keys,
                headers,
                properties: parts.properties,
                serial: 0,
            };
            link.grants.check_publish(vhost, parts.exchange, &routing)?;
            link.user.check_properties(&properties)?;
        }
        Ok(())
    }

    pub(super) fn hold(
        &mut self,
        parts: &MessageParts<'_>,
        queues: &[QueueAddress],
        exchange: u64,
        mandatory: bool,
    ) -> Result<(), Exception> {
        self.size += parts.size() + size_of_val(queues) + PUBLISH_OVERHEAD;
        if self.size > SIZE_MAX {
            let refusal = format_args!("a transaction may hold at most {} MiB of messages", SIZE_MAX >> 20);
            return Err(ReplyCode::PreconditionFailed.because(refusal));
        }
        self.publishes.push(HeldPublish { message: Message::new(parts), queues: queues.into(), exchange, mandatory });
        Ok(())
    }
}

impl Channel {
    pub(super) fn select_transactions(&mut self, link: &mut ConnectionState) -> Result<(), Exception> {
        if self.transaction.is_none() {
            self.receipts.select_transactions()?;
            self.transaction = Some(Box::default());
        }
        self.send(&TxSelectOk {}, link);
        Ok(())
    }

    pub(super) fn commit(&mut self, link: &mut ConnectionState, context: &mut Context) -> Result<(), Exception> {
        let Transaction { publishes, settlements, .. } = self.take_transaction()?;
        for HeldPublish { message, queues, exchange, mandatory } in publishes {
            context.routes = queues;
            self.send_to_routes(&message.view().parts(), exchange, mandatory, link, context);
        }
        for (run, outcome) in settlements {
            self.release(run, outcome, context);
            self.await_settlement(run.queue, link, context);
        }
        self.wait(TxCommit::ID, false, Operation::Commit);
        Ok(())
    }

    /// Once every receipt is in.
    pub(super) fn finish_commit(&mut self, link: &mut ConnectionState) -> Result<(), Exception> {
        if self.receipts.take_any_refused() {
            return Err(ReplyCode::PreconditionFailed
                .because("partial tx completion: a full or unreachable queue refused a message"));
        }
        self.send(&TxCommitOk {}, link);
        Ok(())
    }

    /// Settled deliveries become unacknowledged again; they are not requeued.
    pub(super) fn roll_back(&mut self, link: &mut ConnectionState) -> Result<(), Exception> {
        for (run, _) in self.take_transaction()?.settlements {
            self.ledger.record(run);
            link.check_acks_by(run.deadline);
        }
        Ok(())
    }

    fn take_transaction(&mut self) -> Result<Transaction, Exception> {
        let transaction = self.transaction.as_deref_mut().map(mem::take);
        transaction.ok_or_else(|| ReplyCode::PreconditionFailed.because("channel is not transactional"))
    }
}
