//! Acks, nacks and recovers: tells queues what became of their deliveries.

use super::{Channel, Context, ledger::Run};
use crate::{
    amqp::{
        Exception, ReplyCode,
        method::{BasicAck, BasicNack},
    },
    mail::{Outcome, Settlement},
};

impl Channel {
    #[inline]
    pub(super) fn ack(&mut self, ack: BasicAck, context: &mut Context) -> Result<(), Exception> {
        self.settle(ack.delivery_tag, ack.multiple, Outcome::Acked, context)
    }

    pub(super) fn nack(&mut self, nack: BasicNack, context: &mut Context) -> Result<(), Exception> {
        let outcome = if nack.requeue { Outcome::Requeued } else { Outcome::Rejected };
        self.settle(nack.delivery_tag, nack.multiple, outcome, context)
    }

    pub(super) fn recover(&mut self, requeue: bool, context: &mut Context) -> Result<(), Exception> {
        if !requeue {
            return Err(ReplyCode::NotImplemented.because("requeue=false"));
        }
        self.settle_all(Outcome::Requeued, context);
        Ok(())
    }

    pub(super) fn settle_all(&mut self, outcome: Outcome, context: &mut Context) {
        self.settle_through(u64::MAX, outcome, context);
    }

    /// For deliveries that are not in the ledger.
    #[inline]
    pub(super) fn report(&mut self, Run { queue, consumer, span }: Run, outcome: Outcome, context: &mut Context) {
        self.receipts.involve(queue.shard());
        context.outbox.settle(Settlement { queue, consumer, span, outcome });
    }

    #[inline]
    fn settle(&mut self, tag: u64, multiple: bool, outcome: Outcome, context: &mut Context) -> Result<(), Exception> {
        match multiple {
            true if tag == 0 => self.settle_all(outcome, context),
            true if self.ledger.contains(tag) => self.settle_through(tag, outcome, context),
            false if let Some(run) = self.ledger.take(tag) => self.settle_run(run, outcome, context),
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
        if run.consumer.is_some() {
            self.window.release(run.span.count);
        }
        self.report(run, outcome, context);
    }
}
