//! Consumes one queue, and checks the order and latency of its deliveries.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Instant,
};

use anyhow::Context as _;
use futures_core::Stream;

use super::{Load, Run, delay::DelayRange, stats::Stamp};
use crate::client::{Connection, Consume, Consumer, Result};

/// Each queue has its own channel, so that one multiple ack can cover all of its deliveries so far.
pub(super) async fn subscribe(connection: &Connection, queue: &str, load: &Load) -> Result<Consumer> {
    let channel = connection.channel().await?;
    let Some(prefetch) = load.prefetch else { return channel.consume(Consume::queue(queue).auto_ack()).await };
    channel.set_prefetch(prefetch).await?;
    channel.consume(queue).await
}

/// Runs until it fails or is aborted.
pub(super) async fn consume(mut consumer: Consumer, run: Arc<Run>) -> anyhow::Result<()> {
    // Order holds within each producer's share of each group.
    let groups = run.load.groups.unwrap_or(1) as usize;
    let mut last_serials = vec![u32::MAX; run.load.producers.get() as usize * groups];
    let slot = |stamp: Stamp| stamp.producer as usize * groups + run.load.group_of(stamp).unwrap_or(0) as usize;
    let is_ordered = run.load.delay.is_none_or(DelayRange::keeps_order);
    let mut unacknowledged = 0;
    loop {
        let mut delivery = consumer.next().await.context("it was closed")??;
        let (now, mut counts) = (run.stats.nanoseconds(Instant::now()), run.stats.counts());
        // The deliveries that have already arrived share one clock reading and, by default, one acknowledgement.
        loop {
            let stamp = Stamp::read(delivery.body()).filter(|_| delivery.body().len() as u64 == run.load.size.0);
            let known = stamp.and_then(|stamp| Some((stamp, last_serials.get_mut(slot(stamp))?)));
            let (stamp, last) = known.context("it got a message that was never sent")?;
            counts.out_of_order += u64::from(is_ordered && stamp.serial.wrapping_sub(*last).cast_signed() <= 0);
            *last = stamp.serial;
            counts.received += 1;
            counts.received_sum = counts.received_sum.wrapping_add(stamp.fingerprint());
            let mut due_ns = stamp.intended_ns;
            if let Some(delay) = run.load.delay {
                due_ns = due_ns.saturating_add(delay.pick(stamp).as_nanos() as u64);
                counts.early += u64::from(now < due_ns);
            }
            counts.recent_latency.saturating_record(now.saturating_sub(due_ns));
            let next = match Pin::new(&mut consumer).poll_next(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(next) => next,
                Poll::Pending => None,
            };
            unacknowledged += 1u64;
            if run.load.ack_every.map_or(next.is_none(), |every| unacknowledged == u64::from(every)) {
                if run.load.ack_every == Some(1) {
                    delivery.ack()?;
                } else {
                    delivery.ack_multiple()?;
                }
                unacknowledged = 0;
            }
            let Some(next) = next else { break };
            delivery = next?;
        }
        run.stats.progress.notify_waiters();
    }
}
