//! Acks, nacks and recovers: tells queues what became of their deliveries.

use super::{Channel, ConnectionState, Context, ledger::Run};
use crate::{
    amqp::{
        Exception, ReplyCode,
        method::{BasicAck, BasicNack},
    },
    mail::{Outcome, Settlement},
    model::Timestamp,
};

impl Channel {
    #[inline]
    pub(super) fn ack(&mut self, ack: BasicAck, context: &mut Context) -> Result<(), Exception> {
        self.settle(ack.delivery_tag, ack.multiple, Outcome::Acked, context)
    }

    pub(super) fn nack(&mut self, nack: BasicNack, context: &mut Context) -> Result<(), Exception> {
        let outcome = if nack.requeue { Outcome::Nacked } else { Outcome::Rejected };
        self.settle(nack.delivery_tag, nack.multiple, outcome, context)
    }

    pub(super) fn recover(&mut self, requeue: bool, context: &mut Context) -> Result<(), Exception> {
        if !requeue {
            return Err(ReplyCode::NotImplemented.because("requeue=false"));
        }
        self.requeue_all(context);
        Ok(())
    }

    pub(super) fn requeue_all(&mut self, context: &mut Context) {
        while let Some(run) = self.ledger.take_oldest(u64::MAX) {
            self.release(run, Outcome::Requeued, context);
        }
    }

    /// Closes the channel if a delivery has been unacknowledged for too long. An acknowledgement counts once it is
    /// committed.
    pub(in crate::protocol::amqp091) fn check_acks(&mut self, link: &mut ConnectionState, now: Timestamp) {
        let uncommitted = self.transaction.iter().flat_map(|open| &open.settlements).map(|(run, _)| run);
        let runs = self.ledger.most_urgent().into_iter().chain(uncommitted);
        let Some(deadline) = runs.map(|run| run.deadline).min() else { return };
        if deadline > now {
            return link.check_acks_by(deadline);
        }
        let exception = ReplyCode::PreconditionFailed.because(format_args!(
            "delivery acknowledgement on channel {} timed out; x-consumer-timeout or --consumer-timeout sets the limit",
            self.address.number
        ));
        self.close_if_open(exception.into(), link);
    }

    /// For deliveries that are not in the ledger.
    #[inline]
    pub(super) fn report(&mut self, Run { queue, consumer, span, .. }: Run, outcome: Outcome, context: &mut Context) {
        self.receipts.involve(queue, &context.catalog);
        context.outbox.settle(Settlement { queue, consumer, span, outcome });
    }

    #[inline]
    fn settle(&mut self, tag: u64, multiple: bool, outcome: Outcome, context: &mut Context) -> Result<(), Exception> {
        match multiple {
            true if tag == 0 => self.settle_through(u64::MAX, outcome, context),
            true if self.ledger.contains(tag) => self.settle_through(tag, outcome, context),
            false if let Some(run) = self.ledger.take(tag) => self.settle_run(run, outcome, context),
            // The delivery has gone back to its queue. An error would drop the publishes that are held behind this frame.
            _ if self.outlasts_client => {}
            _ => return Err(ReplyCode::PreconditionFailed.because(format_args!("unknown delivery tag {tag}"))),
        }
        Ok(())
    }

    fn settle_through(&mut self, tag: u64, outcome: Outcome, context: &mut Context) {
        while let Some(run) = self.ledger.take_oldest(tag) {
            self.settle_run(run, outcome, context);
        }
    }

    #[inline]
    fn settle_run(&mut self, run: Run, outcome: Outcome, context: &mut Context) {
        match &mut self.transaction {
            Some(transaction) => transaction.settlements.push((run, outcome)),
            None => self.release(run, outcome, context),
        }
    }

    /// For deliveries that have been taken from the ledger.
    #[inline]
    pub(super) fn release(&mut self, run: Run, outcome: Outcome, context: &mut Context) {
        if run.consumer.is_some() {
            self.window.release(run.span.count);
        }
        if outcome == Outcome::Acked {
            self.uncounted_acks += u64::from(run.span.count);
        }
        self.report(run, outcome, context);
    }
}
