//! Gathers from this node's shards what a scrape needs, and no more.

use super::{
    Call,
    page::{Labels, exchange_labels},
};
use crate::{
    admin::operator::{NodeLogins, QueueStatus, Totals},
    broker::ReplicaReport,
    catalog::{QueueEntry, Vhost},
    model::{Name, Reading},
    protocol::amqp091::ConnectionReport,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Catalog,
    Node,
    Queues,
    /// This is [`Queues`](Self::Queues), with the timestamps of first messages that are only on disk.
    QueuesWithHeads,
    Exchanges,
    Connections,
    Replicas,
}

/// A field stays empty unless its [`Source`] was asked for.
pub(super) struct Readings {
    pub(super) call: Call,
    pub(super) vhosts: Vec<Name>,
    pub(super) totals: Totals,
    pub(super) logins: NodeLogins,
    pub(super) queues: Vec<QueueStatus>,
    pub(super) exchanges: Vec<(Labels, Reading)>,
    pub(super) connections: Vec<ConnectionReport>,
    pub(super) replicas: Vec<(QueueEntry, ReplicaReport)>,
}

impl Readings {
    pub(super) async fn gather(call: Call, sources: &[Source], is_wanted: impl Fn(&Vhost) -> bool) -> Self {
        let (operator, catalog) = (call.operator.clone(), call.catalog.clone());
        let vhosts: Vec<_> = catalog.vhosts().filter(|vhost| is_wanted(vhost)).collect();
        let (totals, logins, queues, exchanges, connections, replicas) = Default::default();
        let names = vhosts.iter().map(|vhost| vhost.name.clone()).collect();
        let mut readings = Self { call, vhosts: names, totals, logins, queues, exchanges, connections, replicas };
        if sources.contains(&Source::Node) {
            readings.totals = operator.own_totals().await;
            readings.logins = operator.own_logins(false).await;
        }
        if sources.contains(&Source::Queues) || sources.contains(&Source::QueuesWithHeads) {
            readings.queues = operator.own_queues(vhosts.iter().copied().flat_map(Vhost::queues).collect()).await;
        }
        if sources.contains(&Source::QueuesWithHeads) {
            operator.load_heads(&mut readings.queues).await;
        }
        if sources.contains(&Source::Exchanges) {
            for vhost in &vhosts {
                let names: Vec<_> = vhost.exchanges().map(|it| it.spec.name.clone()).chain([Name::default()]).collect();
                let flows = operator.own_exchange_flows(vhost, &names).await;
                let labels = names.iter().map(|name| exchange_labels(&vhost.name, name.as_short()));
                readings.exchanges.extend(labels.zip(flows));
            }
        }
        if sources.contains(&Source::Connections) {
            readings.connections = operator.own_connections().await;
            readings.connections.retain(|it| catalog.vhost(&it.vhost).is_ok_and(&is_wanted));
        }
        if sources.contains(&Source::Replicas) {
            let replicas = operator.own_replicas().await.into_iter();
            let named = replicas.filter_map(|(address, replica)| Some((catalog.queue(address)?.clone(), replica)));
            readings.replicas =
                named.filter(|(queue, _)| catalog.vhost(&queue.spec.vhost).is_ok_and(&is_wanted)).collect();
        }
        readings
    }

    pub(super) fn vhosts(&self) -> impl Iterator<Item = &Vhost> {
        self.vhosts.iter().filter_map(|name| self.call.catalog.vhost(name).ok())
    }
}
