//! Carries out a batch's requests.

use super::{
    fanout::Fanout,
    pending_replies::{PendingReplies, PendingReply},
    table::QueueTable,
};
use crate::{
    catalog::QuorumStatus,
    controller::no_majority,
    mail::{BackupCall, Event, MessageBuffer, QueueCall, Recipient, Reply, Request, Subset},
    model::{ChannelAddress, ClientKind, ConsumerAddress, QueueAddress},
    queue::{Context, Wanted},
};

pub(super) struct Turn<'a> {
    pub(super) table: &'a mut QueueTable,
    pub(super) replies: &'a mut PendingReplies,
    pub(super) context: Context<'a>,
}

impl Turn<'_> {
    /// The queues must dispatch before the time or the catalog changes.
    pub(super) fn carry_out(&mut self, requests: &mut Vec<Request>, published: &mut MessageBuffer) {
        let mut messages = published.take();
        let mut requests = requests.drain(..);
        while let Some(request) = requests.next() {
            let Self { table, context, .. } = self;
            let (catalog, now) = (context.catalog, context.now);
            match request {
                Request::Publish { queue, confirm_to, .. }
                    if matches!(requests.as_slice().first(), Some(Request::PublishAgain(_))) =>
                {
                    Fanout::take(queue, confirm_to, &mut requests, &mut messages).enqueue(table, context);
                }
                Request::Publish { queue, confirm_to, count } => match table.get_and_mark_dirty(queue, catalog, now) {
                    Some(queue) => queue.enqueue_many(&mut messages, count, confirm_to, context),
                    None => {
                        for (index, _) in (0..count).zip(&mut messages) {
                            table.turn_away(queue, confirm_to.later(index), context);
                        }
                    }
                },
                Request::PublishAgain(_) => unreachable!("it follows a publish, which takes it"),
                Request::Settle(settlement) => {
                    if let Some(queue) = table.get_and_mark_dirty(settlement.queue, catalog, now) {
                        queue.settle(settlement, context);
                        // While this consumer alone has room, it gets the backlog in one run. At the end of the batch
                        // it would take turns with others, a message at a time.
                        let next = requests.as_slice().first();
                        if !matches!(next, Some(Request::Settle(next)) if next.consumer == settlement.consumer)
                            && queue.has_backlog_to_share()
                        {
                            queue.dispatch(context);
                        }
                    } else {
                        context.settle_in_deleted_queue(settlement);
                    }
                }
                Request::TimedOut { queue, consumer, count } => {
                    if let Some(queue) = table.get_and_mark_dirty(queue, catalog, now) {
                        queue.set_timed_out(consumer, count);
                    }
                }
                Request::RelayReceipt { .. } => unreachable!("a relay takes it"),
                Request::Reconfigure(queue) => table.reconfigure_soon(queue),
                Request::Receipt { from, barrier, is_stored } => {
                    if table.drops_in_doubt.hold_receipt(from, barrier, is_stored) {
                        continue;
                    }
                    let receipt = PendingReply::Receipt(Recipient::Channel(from, barrier));
                    // An operator may be moving messages, and then drops the originals on this receipt.
                    if context.outbox.kind_of(from.connection) == ClientKind::Operator {
                        self.replies.add_for_handover(receipt, is_stored, context.store);
                    } else {
                        self.replies.add(receipt, is_stored, context.store);
                    }
                }
                Request::DeadLetterReceipt { from, barrier, is_stored } => {
                    self.replies.add_for_handover(
                        PendingReply::Receipt(Recipient::DeadLetters(from, barrier)),
                        is_stored,
                        context.store,
                    );
                }
                Request::ExtraDeadLetterReceipt { barrier } => {
                    context.dead_letter_publisher.expect_extra_receipt(barrier);
                }
                Request::DeadLettersTaken { barrier } => {
                    let confirmed = context.dead_letter_publisher.take_receipt(barrier);
                    for (source, positions) in confirmed.sources {
                        if let Some(queue) = table.stored(source) {
                            queue.release_dead_letters(positions, context);
                        }
                        table.get_and_mark_dirty(source, catalog, now);
                    }
                    for queue in confirmed.unblocked {
                        table.get_and_mark_dirty(queue, catalog, now);
                    }
                }
                Request::Call { from, queue, call } => self.answer(from, queue, call),
                Request::CreditGrant { queue, consumer, asked, granted } => {
                    match table.get_and_mark_dirty(queue, catalog, now) {
                        Some(queue) => queue.use_credit(consumer, asked, granted, context),
                        None => context.outbox.event(consumer.channel, Event::CreditReturn { slots: granted }),
                    }
                }
                Request::Drained { connection, cost } => {
                    context.flow_control.drained(connection, cost);
                    while let Some((queue, consumer)) =
                        context.flow_control.next_to_unblock(connection, &context.store.limits)
                    {
                        if let Some(queue) = table.get_and_mark_dirty(queue, catalog, now) {
                            queue.unblock(consumer);
                            queue.dispatch(context);
                        }
                    }
                }
            }
        }
    }

    fn answer(&mut self, from: ChannelAddress, address: QueueAddress, call: QueueCall) {
        let context = &mut self.context;
        let is_cut_off = self.table.quorum_status() == QuorumStatus::CutOff;
        if is_cut_off && address.is_durable() && matches!(call, QueueCall::Delete { .. }) {
            return context.outbox.reply(from, Reply::Refused(no_majority()));
        }
        let Some(queue) = self.table.get_and_mark_dirty(address, context.catalog, context.now) else {
            return match call {
                QueueCall::Delete { .. } => self.table.delete(address, Some((from, Reply::Gone)), context),
                // A declare would find the queue in the catalog and ask again, without pause, until it is gone there.
                QueueCall::Count if self.table.is_deleting(address) => {
                    self.table.delete(address, Some((from, Reply::Gone)), context)
                }
                QueueCall::Backup(BackupCall::Release { backup }) if let Some(queue) = self.table.stored(address) => {
                    queue.release_backup(backup);
                    context.outbox.reply(from, Reply::Gone)
                }
                _ => context.outbox.reply(from, Reply::Gone),
            };
        };
        // The answer must not depend on how requests happened to be batched.
        queue.dispatch(context);
        let reply = match call {
            QueueCall::Count => queue.counts(context.now),
            QueueCall::Get { no_ack } => return queue.get(from, Wanted::One { no_ack }, context),
            QueueCall::Take(count) => return queue.get(from, Wanted::UpTo(count), context),
            QueueCall::TakeParked(count) => return queue.get(from, Wanted::Parked(count), context),
            QueueCall::Browse { skip, count } => {
                queue.browse(from, Subset::Ready, skip, count);
                return queue.dispatch(context);
            }
            QueueCall::BrowseParked { skip, count } => {
                queue.browse(from, Subset::Parked, skip, count);
                return queue.dispatch(context);
            }
            QueueCall::Message(call) => return queue.answer_about_messages(from, call, context),
            QueueCall::Delayed(call) => return queue.answer_about_delayed(from, call, context),
            QueueCall::Backup(call) => return queue.answer_backup(from, call, context),
            QueueCall::Purge | QueueCall::PurgeParked => {
                let counts = queue.counts_to_drop();
                if matches!(call, QueueCall::Purge) {
                    queue.purge(context);
                }
                queue.purge_parked(context);
                // The reply waits even if the queue was empty, since an earlier purge may not be synced yet.
                let is_stored = address.is_durable();
                return self.replies.add(PendingReply::Reply(from, counts), is_stored, context.store);
            }
            QueueCall::Consume(id, options) => {
                let consumer = ConsumerAddress { channel: from, id };
                queue.consume(consumer, options).map_or_else(Reply::Refused, |()| Reply::Done)
            }
            QueueCall::SetNeedsCredit(consumer, needs_credit) => {
                queue.set_needs_credit(consumer, needs_credit, context);
                Reply::Done
            }
            QueueCall::Pause(consumer) => {
                queue.pause(consumer, context);
                Reply::Done
            }
            QueueCall::Cancel(consumer) => {
                let must_delete = queue.cancel(consumer, context);
                if must_delete {
                    return self.table.delete_unused(address, "auto-delete", Some((from, Reply::Done)), context);
                }
                Reply::Done
            }
            QueueCall::Delete { if_unused, if_empty } => match queue.check_deletable(if_unused, if_empty, context) {
                Ok(()) => {
                    let counts = queue.counts_to_drop();
                    return self.table.delete(address, Some((from, counts)), context);
                }
                Err(error) => Reply::Refused(error),
            },
        };
        context.outbox.reply(from, reply);
    }
}
