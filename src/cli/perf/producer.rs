//! Publishes stamped messages, at a set rate or as fast as the broker accepts them.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    GroupBy, Route, Run,
    keys::{Digits, VariedKey},
    stats::Stamp,
    topology::GROUP_HEADER,
};
use crate::{
    amqp::Value,
    client::{Channel, Confirmation, Message, Result},
};

/// Without a rate, a burst of about this many bytes shares one clock reading and one update of the counts.
const BURST_SIZE: u64 = 32 << 10;
/// The approximate framing overhead of a message.
const FRAMING_SIZE: u64 = 64;
/// tokio's timers have millisecond resolution, which would show up as broker latency. So the end of a wait is polled.
const TIMER_SLACK: Duration = Duration::from_millis(2);

pub(super) async fn produce(channel: Channel, index: u32, start: Instant, run: Arc<Run>) -> Result<()> {
    let Run { load, timing, topology, stats } = &*run;
    let (producers, window) = (u64::from(load.producers.get()), load.confirm.map(|window| window.get() as usize));
    let own_count = timing.count.map_or(u64::MAX, |count| (count.get() + producers - 1 - u64::from(index)) / producers);
    let (mut body, mut unconfirmed) = (vec![0; load.size.0 as usize], VecDeque::new());
    let mut targets = topology.targets.iter().cycle().skip(index as usize);
    let own_target = load.sticky.then(|| &topology.targets[index as usize % topology.targets.len()]);
    let mut varied_key = load.bindings.map(VariedKey::new);
    if window.is_some() {
        channel.enable_confirms().await?;
    }

    let mut sent = 0;
    while sent < own_count {
        let mut burst = (BURST_SIZE / (load.size.0 + FRAMING_SIZE)).clamp(1, own_count - sent);
        if let Some(window) = window {
            await_confirms(&mut unconfirmed, window - (burst as usize).min(window.div_ceil(4)), &run).await?;
            burst = burst.min((window - unconfirmed.len()) as u64);
        }
        burst = burst.min(await_room(&run).await);
        let intended = match load.rate {
            Some(rate) => {
                start + Duration::from_secs_f64((sent * producers + u64::from(index)) as f64 / rate.get() as f64)
            }
            None => Instant::now(),
        };
        if stats.is_stopping() || (timing.count.is_none() && intended - start >= timing.duration) {
            break;
        }
        if load.rate.is_some() {
            burst = 1;
            await_time(intended).await;
        }

        // The burst is counted before it is sent, so that no consumer can get ahead of the count.
        stats.counts().published += burst;
        let (mut sum, intended_ns) = (0u64, stats.nanoseconds(intended));
        for (serial, target) in (sent..sent + burst).zip(&mut targets) {
            let stamp = Stamp { producer: index, serial: serial as u32, intended_ns };
            stamp.write(&mut body);
            sum = sum.wrapping_add(stamp.fingerprint());
            let target = own_target.unwrap_or(target);
            let mut key = varied_key.as_mut().map_or(&*target.routing_key, |key| key.pick(stamp.fingerprint()));
            let group = load.group_of(stamp).map(|group| Digits::<6>::of(group.into()));
            let mut group_headers = None;
            match (&group, load.group_by) {
                (None, _) => {}
                (Some(group), GroupBy::RoutingKey) => key = group.as_str(),
                (Some(group), GroupBy::Header) => {
                    let others = target.headers.clone().unwrap_or_default();
                    group_headers = Some(others.with(GROUP_HEADER, Value::text(group.as_str())));
                }
            }
            let id = load.dedup.map(|_| Digits::<16>::of(serial * producers + u64::from(index)));

            let mut message = Message::new(&topology.exchange, key, &body);
            if load.persistent {
                message = message.persistent();
            }
            if let Some(headers) = group_headers.as_ref().or(target.headers.as_ref()) {
                message = message.encoded_headers(headers);
            }
            if let Some(id) = &id {
                message = message.message_id(id.as_str());
            }
            match (load.delay, load.exchange) {
                (None, _) => {}
                (Some(delay), Route::Delayed) => message = message.route_after(delay.pick(stamp)),
                (Some(delay), _) => message = message.deliver_after(delay.pick(stamp)),
            }
            let confirmation = channel.publish(message).await?;
            if window.is_some() {
                unconfirmed.push_back(confirmation);
            }
        }
        sent += burst;
        let mut counts = stats.counts();
        counts.published_sum = counts.published_sum.wrapping_add(sum);
    }
    await_confirms(&mut unconfirmed, 0, &run).await?;
    channel.close().await
}

async fn await_confirms(unconfirmed: &mut VecDeque<Confirmation>, left: usize, run: &Run) -> Result<()> {
    let count = unconfirmed.len().saturating_sub(left);
    for confirmation in unconfirmed.drain(..count) {
        confirmation.await?;
    }
    run.stats.counts().confirmed += count as u64;
    Ok(())
}

/// Returns how many publishes the backlog has room for. That is zero only when the run is stopping.
async fn await_room(Run { load, stats, .. }: &Run) -> u64 {
    loop {
        let progress = stats.progress.notified();
        let room = load.backlog.get().saturating_sub(stats.outstanding(load));
        if room > 0 || stats.is_stopping() {
            return room.div_ceil(load.copies().max(1));
        }
        progress.await;
    }
}

async fn await_time(time: Instant) {
    if time > Instant::now() + TIMER_SLACK {
        tokio::time::sleep_until((time - TIMER_SLACK).into()).await;
    }
    while Instant::now() < time {
        tokio::task::yield_now().await;
    }
}
