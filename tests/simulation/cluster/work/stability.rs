//! Tells the stretches of time in which every delivery comes from one leader, over sessions that stay open.
//!
//! Around a failover or a broken link, a queue takes back deliveries that clients still hold, and those of two leaders
//! may cross. Within a **period** neither happens, so the checks can be exact.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use shardmq::internals::model::{NodeId, Timestamp};

use crate::cluster::{queues::Queue, world::World};

/// No packet with a delivery takes this long.
const FLIGHT_TIME_MAX: Duration = Duration::from_millis(100);

pub type Period = u32;

#[derive(Default)]
pub struct Stability {
    serving: BTreeMap<(Queue, NodeId), Service>,
    state: State,
    periods: Period,
    /// These queues have lost a leader at these times.
    leaders_lost: Vec<(Queue, Timestamp)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Service {
    Host,
    Leader { term: u64 },
}

#[derive(Default, Clone, Copy, PartialEq)]
enum State {
    #[default]
    Disturbed,
    /// All that the disturbance caused had been sent by this time.
    Sent(Timestamp),
    Stable,
}

impl Stability {
    pub fn period(&self) -> Option<Period> {
        (self.state == State::Stable).then_some(self.periods)
    }

    /// Whether `period` is one, and still lasts.
    pub fn is_still(&self, period: Option<Period>) -> bool {
        period.is_some() && period == self.period()
    }

    pub fn leaders_lost(&self) -> usize {
        self.leaders_lost.len()
    }

    pub fn has_lost_leader_within(&self, queue: Queue, times: Range<Timestamp>) -> bool {
        self.leaders_lost.iter().any(|(other, time)| *other == queue && times.contains(time))
    }

    pub fn disturb(&mut self) {
        self.state = State::Disturbed;
    }

    pub fn note_end_of(&mut self, node: NodeId, now: Timestamp) {
        self.disturb();
        for queue in Queue::WORKED {
            self.note_service(queue, node, None, now);
        }
    }

    /// Call it when every node is awake and has nothing to do.
    pub fn note_idle(&mut self, now: Timestamp) {
        let has_one_leader = |queue| self.serving.keys().filter(|(served, _)| *served == queue).count() <= 1;
        match self.state {
            State::Disturbed if Queue::WORKED.into_iter().all(has_one_leader) => self.state = State::Sent(now),
            State::Sent(time) if now >= time + FLIGHT_TIME_MAX => {
                self.state = State::Stable;
                self.periods += 1;
                trace!("{} period {} begins", now.0, self.periods);
            }
            _ => {}
        }
    }

    fn note_service(&mut self, queue: Queue, node: NodeId, service: Option<Service>, now: Timestamp) {
        let before = match service {
            Some(service) => self.serving.insert((queue, node), service),
            None => self.serving.remove(&(queue, node)),
        };
        // A conversion keeps the queue's deliveries.
        let is_conversion = before == Some(Service::Host) && service.is_some();
        if before != service && !is_conversion {
            trace!("node {node} serves {queue:?} as {service:?}");
            self.leaders_lost.extend(before.map(|_| (queue, now)));
            self.disturb();
        }
    }
}

impl World {
    /// Call it after each step of a shard.
    pub fn watch_leaders(&mut self, id: NodeId, shard: usize) {
        for queue in Queue::WORKED {
            let found = self.find(id, queue).filter(|(_, address)| usize::from(address.shard()) == shard);
            let Some((node, address)) = found else { continue };
            let service = match node.shards[shard].shard.report_replica(address) {
                Some(replica) => replica.is_serving.then_some(Service::Leader { term: replica.term }),
                // The shard has yet to see a conversion that its node knows of.
                None if address.is_replicated() && node.shards[shard].shard.report_queue(address).is_some() => continue,
                None => (!address.is_relayed()).then_some(Service::Host),
            };
            self.ledger.stability.note_service(queue, id, service, self.now);
        }
    }
}
