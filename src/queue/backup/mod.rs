//! A queue's part in a backup: it shows its stored messages without taking or pinning any, and it can hold back those
//! that would go to other queues.

mod holds;
mod reads;
mod state;

use self::{holds::Holds, reads::Reads};
use super::{Context, Wanted, getters::Getters, levels::Levels, messages::Messages, role::Role};
use crate::{
    catalog::Overflow,
    mail::{BackupCall, BackupReply, Outbox, QueueCall, Reply, Survey},
    model::{ChannelAddress, QueueAddress, Timestamp},
};

/// This is empty unless a backup is reading or holding the queue.
#[derive(Default)]
pub(super) struct Backups(Option<Box<Active>>);

#[derive(Default)]
struct Active {
    reads: Reads,
    holds: Holds,
    /// A dead letter that the queue has refused has been on its way since a hold began.
    has_refused: bool,
}

impl Backups {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Whether dead letters, delayed messages and an operator's moves must wait.
    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        self.0.as_ref().is_some_and(|active| !active.holds.is_empty())
    }

    /// Answers the call, or leaves that to [`serve`](Self::serve). `is_busy` says that messages are on their way to
    /// other queues, which keep their place here until they have arrived.
    pub(super) fn answer(
        &mut self,
        from: ChannelAddress,
        call: BackupCall,
        is_busy: bool,
        overflow: Overflow,
        messages: &Messages,
        context: &mut Context<'_>,
    ) {
        let levels = &messages.levels;
        let reply = match call {
            BackupCall::Survey { .. } => BackupReply::Survey(survey(messages, context)),
            BackupCall::Read(read) => return self.0.get_or_insert_default().reads.add(from, read),
            BackupCall::Hold { backup, milliseconds } => {
                let (active, publisher) = (self.0.get_or_insert_default(), &mut *context.dead_letter_publisher);
                // A refused dead letter that waits for the lease is in no queue, so no backup could find it.
                let has_deferred = publisher.has_deferred_refusal(levels.queue());
                // A leader's move takes effect at its commit, which may come between the backup's reads.
                let has_proposed_moves =
                    is_busy && matches!(messages.role(), Role::Leader(_)) && !levels.internal.all().is_empty();
                active.holds.begin(
                    backup,
                    context.now.shifted(milliseconds.into()),
                    !has_deferred && !has_proposed_moves,
                );
                active.has_refused |= publisher.refusals_in_flight(levels.queue()).is_some();
                let may_refuse = active.has_refused || overflow == Overflow::RejectPublishAndDeadLetter;
                BackupReply::Held { is_busy: is_busy || has_deferred, is_untouched: is_untouched(levels), may_refuse }
            }
            BackupCall::Refusals => BackupReply::Refusals {
                has_any: self.0.as_ref().is_some_and(|active| active.has_refused),
                in_flight: context.dead_letter_publisher.refusals_in_flight(levels.queue()),
            },
            BackupCall::Describe { from, end } => state::describe(from..end, levels, context.store.clock_offset),
            BackupCall::Release { backup } => BackupReply::Released { was_intact: self.release(backup) },
        };
        context.outbox.reply(from, Reply::Backup(Box::new(reply)));
    }

    /// Returns whether the hold was intact.
    pub(super) fn release(&mut self, backup: u64) -> bool {
        self.0.as_mut().is_some_and(|active| active.holds.end(backup))
    }

    /// The backups learn of this at their releases.
    pub(super) fn end_holds(&mut self, getters: &mut Getters) {
        if let Some(active) = &mut self.0 {
            active.holds.expire(Timestamp::NEVER, getters);
        }
    }

    /// Answers the reads whose messages are in memory, and ends the holds that are due. Gives when to call it again.
    #[cold]
    pub(super) fn serve(&mut self, levels: &mut Levels, getters: &mut Getters, context: &mut Context<'_>) -> Timestamp {
        let Some(active) = &mut self.0 else { return Timestamp::NEVER };
        active.reads.answer(levels, context);
        let due = active.holds.expire(context.now, getters);
        if active.reads.is_empty() && active.holds.is_empty() {
            self.0 = None;
        }
        due
    }

    /// Keeps an operator's request for messages until the holds have ended.
    pub(super) fn defer_move(&mut self, from: ChannelAddress, wanted: Wanted) {
        self.0.get_or_insert_default().holds.defer_move(from, wanted);
    }

    /// Call it when a message goes to another queue, since a backup that holds this one may miss it in both.
    #[inline]
    pub(super) fn break_holds(&mut self) {
        if let Some(active) = &mut self.0 {
            active.holds.break_all();
        }
    }

    /// Removes the selected clients' waiting reads, and gives the calls that they made.
    pub(super) fn take_calls(
        &mut self,
        is_selected: impl Fn(ChannelAddress) -> bool,
    ) -> Vec<(ChannelAddress, QueueCall)> {
        self.0.as_mut().map(|active| active.reads.take_calls(is_selected)).unwrap_or_default()
    }

    /// The queue is about to pass on a dead letter that it has no room for.
    pub(super) fn note_refusal(&mut self, queue: QueueAddress, context: &mut Context<'_>) {
        if let Some(active) = &mut self.0 {
            active.has_refused = true;
        }
        if context.dead_letter_publisher.has_lease() {
            context.dead_letter_publisher.note_refusal(queue);
        } else {
            self.break_holds();
        }
    }

    /// Tells those who wait that the queue is deleted. The holds stay, as the queue may still have dead letters.
    pub(super) fn dismiss(&mut self, outbox: &mut Outbox) {
        if let Some(active) = &mut self.0 {
            active.reads.dismiss(outbox);
            active.holds.dismiss_moves(outbox);
        }
    }
}

fn survey(messages: &Messages, context: &Context<'_>) -> Survey {
    // The keys come first, so that they are read last. A key without its message would refuse that message for good.
    let logs = messages.levels.logs().map(|log| (log.positions(), log.usage().messages));
    let cluster = context.catalog.cluster.as_ref().filter(|_| matches!(messages.role(), Role::Local));
    Survey { logs: logs.collect(), host: cluster.map(|cluster| (cluster.own.node(), cluster.incarnation)) }
}

fn is_untouched(levels: &Levels) -> bool {
    levels.internal.all().is_empty()
        && levels.all().iter().all(|level| level.ready() == level.log().end() - level.log().id().first_position())
}
