//! The clients that reach a queue without a proxy. A queue that gains replicas hands them over to one.

use super::{
    Context, backup::Backups, browsing::Browsers, dispatcher::Dispatcher, message_calls::MessageCalls, timers::Timers,
};
use crate::{
    mail::{ConsumerOptions, QueueCall},
    model::{ChannelAddress, ClientKind, ConsumerAddress},
};

pub struct DirectClients {
    /// They are in order of arrival, and still subscribed.
    pub consumers: Vec<DirectConsumer>,
    /// The queue has dropped these calls without an answer.
    pub calls: Vec<(ChannelAddress, QueueCall)>,
}

pub struct DirectConsumer {
    pub address: ConsumerAddress,
    pub options: ConsumerOptions,
    pub is_paused: bool,
    /// Its channel has yet to answer requests for this much credit.
    pub asked: u32,
    pub timed_out: u64,
}

impl DirectClients {
    /// Call it while the queue holds no mail.
    pub(super) fn take(
        dispatcher: &mut Dispatcher,
        browsers: &mut Browsers,
        message_calls: &mut MessageCalls,
        backups: &mut Backups,
        timers: Option<&mut Timers>,
        context: &Context<'_>,
    ) -> Self {
        let is_direct = |channel: ChannelAddress| context.outbox.kind_of(channel.connection) != ClientKind::Remote;
        let mut calls = dispatcher.getters.take_calls(is_direct);
        calls.append(&mut browsers.take_calls(is_direct));
        calls.append(&mut message_calls.take_calls(is_direct));
        calls.append(&mut backups.take_calls(is_direct));
        if let Some(timers) = timers {
            calls.append(&mut timers.calls.take_calls(is_direct));
        }
        let all = dispatcher.consumers.in_order_of_arrival().into_iter();
        let consumers = all.filter(|consumer| is_direct(consumer.address.channel)).map(|consumer| DirectConsumer {
            address: consumer.address,
            options: consumer.options,
            is_paused: consumer.is_paused,
            asked: consumer.asked,
            timed_out: consumer.timed_out,
        });
        Self { consumers: consumers.collect(), calls }
    }
}
