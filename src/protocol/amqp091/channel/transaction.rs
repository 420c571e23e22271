//! Holds back publishes and settlements until the client commits.

use std::mem;

use super::state::ChannelState;
use crate::{
    amqp::{
        Exception, ReplyCode,
        method::{TxCommitOk, TxRollbackOk},
    },
    catalog::{Grants, User, Vhost},
    endpoint::{Publish, Run, Unacked},
    mail::Outcome,
    model::{Error, Message, MessageParts, QueueAddress, Timestamp},
    protocol::amqp091::ConnectionState,
};

/// A transaction is in memory, and no queue can move it to disk.
const SIZE_MAX: usize = 256 << 20;
/// Each held publish takes roughly this much besides its message.
const PUBLISH_OVERHEAD: usize = 96;

#[derive(Default)]
pub(super) struct Transaction {
    publishes: Vec<HeldPublish>,
    settlements: Vec<(Run, Outcome)>,
    size: usize,
    /// A queue has refused a publish of the commit that is under way.
    has_refusal: bool,
}

pub(super) struct HeldPublish {
    pub(super) message: Message,
    /// The message is routed when it is published and not at the commit, as in RabbitMQ.
    pub(super) queues: Vec<QueueAddress>,
    pub(super) exchange_id: u64,
    pub(super) mandatory: bool,
}

impl Transaction {
    pub(super) fn hold_publish(
        &mut self,
        message: &MessageParts<'_>,
        queues: &[QueueAddress],
        exchange_id: u64,
        mandatory: bool,
    ) -> Result<(), Exception> {
        self.size += message.size() + size_of_val(queues) + PUBLISH_OVERHEAD;
        if self.size > SIZE_MAX {
            let refusal = format_args!("a transaction may hold at most {} MiB of messages", SIZE_MAX >> 20);
            return Err(ReplyCode::PreconditionFailed.because(refusal));
        }
        let message = Message::new(message);
        self.publishes.push(HeldPublish { message, queues: queues.into(), exchange_id, mandatory });
        Ok(())
    }

    pub(super) fn hold_settlement(&mut self, run: Run, outcome: Outcome) {
        self.settlements.push((run, outcome));
    }

    /// Like [`Unacked::extend`], for the deliveries that it settles.
    pub(super) fn extend(&mut self, tag: u64, deadline: Timestamp) -> bool {
        let Some(index) = self.settlements.iter().position(|(run, _)| run.tags().contains(&tag)) else { return false };
        let (run, outcome) = self.settlements[index];
        let Some(runs) = run.extended(tag, deadline) else { return false };
        self.settlements.splice(index..=index, runs.map(|run| (run, outcome)));
        true
    }

    pub(super) fn runs_mut(&mut self) -> impl Iterator<Item = &mut Run> {
        self.settlements.iter_mut().map(|(run, _)| run)
    }

    /// Empties the transaction.
    pub(super) fn take(&mut self) -> (Vec<HeldPublish>, Vec<(Run, Outcome)>) {
        self.size = 0;
        (mem::take(&mut self.publishes), mem::take(&mut self.settlements))
    }

    /// Drops the publishes. Settled deliveries become unacknowledged again, and are not requeued.
    pub(super) fn discard(&mut self, unacked: &mut Unacked) {
        let (_, settlements) = self.take();
        for (run, _) in settlements {
            unacked.insert(run);
        }
    }

    pub(super) fn note_refusal(&mut self) {
        self.has_refusal = true;
    }

    /// The bytes that its publishes take.
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn publish_count(&self) -> u64 {
        self.publishes.len() as u64
    }

    #[inline]
    pub(super) fn settlements(&self) -> &[(Run, Outcome)] {
        &self.settlements
    }

    /// Fails unless the user could still make each of the publishes.
    pub(super) fn check_publishes(&self, vhost: &Vhost, user: &User, grants: &Grants) -> Result<(), Error> {
        for HeldPublish { message, .. } in &self.publishes {
            let parts = message.view().parts();
            let properties = message.view().properties();
            Publish::new(parts.exchange, parts.routing_key, &properties, parts.properties)?
                .check_grants(vhost, grants)?;
            user.check_properties(&properties)?;
        }
        Ok(())
    }
}

/// Answers `tx.commit`. Call it once the endpoint has every receipt.
pub(super) fn finish_commit(channel: &ChannelState, connection: &mut ConnectionState) -> Result<(), Exception> {
    if channel.transaction.as_ref().is_some_and(|transaction| transaction.has_refusal) {
        let refusal = "partial tx completion: a full or unreachable queue refused a message";
        return Err(ReplyCode::PreconditionFailed.because(refusal));
    }
    channel.send(&TxCommitOk {}, connection);
    Ok(())
}

pub(super) fn roll_back(channel: &mut ChannelState, connection: &mut ConnectionState) -> Result<(), Exception> {
    for deadline in channel.uncommitted_runs().filter_map(Run::deadline) {
        connection.check_acks_by(deadline);
    }
    channel.transaction.as_mut().ok_or_else(not_selected)?.discard(channel.endpoint.unacked_mut());
    channel.send(&TxRollbackOk {}, connection);
    Ok(())
}

pub(super) fn not_selected() -> Exception {
    ReplyCode::PreconditionFailed.because("channel is not transactional")
}
