//! Gathers what the shards and nodes know about an exchange's or a queue's clients, and traces the API's own messages.

use std::{collections::HashMap, sync::Arc};

use super::{Operator, peer_rpc::RpcRequest};
use crate::{
    catalog::Vhost,
    model::{Message, Name, QueueAddress},
    protocol::amqp091::{Client, PublisherReport, Trace, TraceEvent, UnroutableKeys},
};

/// A request of the API counts as this channel, as in RabbitMQ.
const CHANNEL: u16 = 1;

impl Operator {
    pub(in crate::admin) async fn unroutable_keys(&self, vhost: &Name, exchange: &Name) -> UnroutableKeys {
        let rpc = self.broadcast_request(&RpcRequest::Unroutable { vhost: vhost.clone(), exchange: exchange.clone() });
        let own = self.own_unroutable_keys(vhost, exchange).await;
        UnroutableKeys::merge(rpc.responses().await.into_iter().map(|(_, keys)| keys).chain([own]))
    }

    pub(super) async fn own_unroutable_keys(&self, vhost: &Name, exchange: &Name) -> UnroutableKeys {
        let catalog = self.handles.catalog();
        let ids = catalog.vhost(vhost).ok().and_then(|vhost| match exchange.as_bytes() {
            [] => Some((vhost.id, 0)),
            _ => Some((vhost.id, vhost.find_exchange(exchange.as_short())?.id)),
        });
        let Some((vhost, exchange)) = ids else { return UnroutableKeys::default() };
        let mut lists = vec![self.traffic().unroutable_keys(vhost, exchange)];
        for shard in self.shards() {
            lists.push(self.run_on_shard(shard, move |shard| shard.traffic().unroutable_keys(vhost, exchange)).await);
        }
        UnroutableKeys::merge(lists).shifted(self.run_on_shard(0, |shard| shard.store().clock_offset).await)
    }

    /// Gives the fastest publisher first.
    pub(in crate::admin) async fn publishers(&self, queue: QueueAddress) -> Vec<PublisherReport> {
        let rpc = self.broadcast_request(&RpcRequest::Publishers(queue.id()));
        let own = self.own_publishers(queue.id()).await;
        let others = rpc.responses::<Vec<PublisherReport>>().await.into_iter().flat_map(|(_, reports)| reports);
        // A connection that has moved is known to several shards.
        let mut by_client = HashMap::<_, PublisherReport>::new();
        for report in others.chain(own) {
            if let Some(known) = by_client.get_mut(&report.client) {
                known.rate += report.rate;
                known.is_estimate |= report.is_estimate;
                known.idle_time = known.idle_time.min(report.idle_time);
            } else {
                by_client.insert(report.client.clone(), report);
            }
        }
        let mut all: Vec<_> = by_client.into_values().collect();
        all.sort_by(|one, other| other.rate.total_cmp(&one.rate).then(one.idle_time.cmp(&other.idle_time)));
        all
    }

    pub(super) async fn own_publishers(&self, queue: u64) -> Vec<PublisherReport> {
        let now = self.handles.now();
        let mut all = self.traffic().publishers.report(queue, now);
        for shard in self.shards() {
            all.extend(self.run_on_shard(shard, move |shard| shard.traffic().publishers.report(queue, now)).await);
        }
        all
    }

    pub(in crate::admin) fn trace_publish(
        &self,
        message: Message,
        queues: Vec<QueueAddress>,
        vhost: &Vhost,
        client: Arc<Client>,
    ) {
        let vhost = vhost.name.clone();
        self.handles.run_on_shard(
            0,
            Box::new(move |shard| {
                let (event, message) = (TraceEvent::Publish { queues: &queues }, message.view().parts());
                shard.trace(&Trace { event, message, vhost: &vhost, client: &client, channel: CHANNEL });
            }),
        );
    }

    /// Each message comes with whether it is redelivered.
    pub(in crate::admin) fn trace_gets(
        &self,
        messages: Vec<(Message, bool)>,
        queue: QueueAddress,
        vhost: Name,
        client: Arc<Client>,
    ) {
        self.handles.run_on_shard(
            0,
            Box::new(move |shard| {
                for (message, redelivered) in messages {
                    let (event, message) = (TraceEvent::Delivery { queue, redelivered }, message.view().parts());
                    shard.trace(&Trace { event, message, vhost: &vhost, client: &client, channel: CHANNEL });
                }
            }),
        );
    }
}
