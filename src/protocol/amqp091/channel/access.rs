//! Closes a channel that holds what its user may no longer have.

use super::{Channel, ConnectionState, Context, Operation};
use crate::{
    amqp::{Exception, ReplyCode},
    catalog::Action,
    model::QueueAddress,
};

impl Channel {
    /// A cancel notice would not do: it gives no reason, some clients do not take one, and it would leave the client
    /// with its unacknowledged messages.
    pub(in crate::protocol::amqp091) fn review_access(&mut self, link: &ConnectionState, context: &Context) {
        if let Err(refusal) = self.check_access(link, context) {
            self.close_if_open(ReplyCode::AccessRefused.because(refusal.detail()).into(), link);
        }
    }

    fn check_access(&self, link: &ConnectionState, context: &Context) -> Result<(), Exception> {
        let mut queues: Vec<QueueAddress> = self.subscriptions.queues().chain(self.ledger.queues()).collect();
        if let Some(Operation::Get { queue, .. }) = self.pending.as_ref().map(|pending| &pending.operation) {
            queues.push(queue.address);
        }
        if let Some(transaction) = &self.transaction {
            transaction.check_publishes(link, context)?;
            queues.extend(transaction.settlements.iter().map(|(run, _)| run.queue));
        }
        queues.sort_unstable();
        queues.dedup();
        for queue in queues.into_iter().filter_map(|address| context.catalog.queue(address)) {
            if queue.spec.is_reply_queue() {
                // Direct replies need no permission but that to use the vhost.
                context.catalog.vhost(&link.vhost)?.grants_of(&link.user.name)?;
            } else {
                link.grants.check(Action::Read, queue.spec.resource())?;
            }
        }
        Ok(())
    }
}
