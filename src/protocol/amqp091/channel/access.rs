//! Checks what a channel holds against its user's present permissions.

use super::state::{ChannelState, Operation, Pending};
use crate::{
    catalog::Action,
    endpoint::Run,
    model::{Error, QueueAddress},
    protocol::amqp091::{ConnectionState, Context},
};

pub(super) fn check(channel: &ChannelState, connection: &ConnectionState, context: &Context) -> Result<(), Error> {
    if let Some(transaction) = &channel.transaction {
        let vhost = context.catalog.vhost(&connection.vhost)?;
        transaction.check_publishes(vhost, &connection.user, &connection.grants)?;
    }
    for queue in queues_read_by(channel).into_iter().filter_map(|address| context.catalog.queue(address)) {
        if queue.spec.is_reply_queue() {
            // Direct replies need only the permission to use the vhost.
            context.catalog.vhost(&connection.vhost)?.grants_of(&connection.user.name)?;
        } else {
            connection.grants.check(Action::Read, queue.spec.resource())?;
        }
    }
    Ok(())
}

fn queues_read_by(channel: &ChannelState) -> Vec<QueueAddress> {
    let mut queues: Vec<_> = channel.endpoint.subscriptions().map(|(_, subscription)| subscription.queue).collect();
    let runs = channel.endpoint.unacked().iter().chain(channel.uncommitted_runs());
    queues.extend(runs.filter(|run| !run.has_timed_out()).map(Run::queue));
    if let Some(Pending { operation: Operation::Get { queue, .. }, .. }) = &channel.pending {
        queues.push(queue.address);
    }
    queues.sort_unstable();
    queues.dedup();
    queues
}
