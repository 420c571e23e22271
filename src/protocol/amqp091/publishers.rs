//! Which clients have lately published to which queues, and how fast.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Client, route_sampler};
use crate::model::{IdMap, QueueAddress, Rate, Timestamp};

/// A publisher is listed for this long after its last message.
const LISTED_TIME: Duration = Duration::from_mins(1);
/// The limit on a shard's pairs of a client and a queue. A new pair is left out while there is no room.
const PAIRS_MAX: usize = 1 << 15;
/// Idle pairs are looked for at most this often. A full table keeps only those that were active in this time.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Publishers {
    /// The key is the queue's id and the client's.
    pairs: IdMap<(u64, u64), Pair>,
    /// The rates of the clients with these ids are estimates until these times.
    estimated_until: IdMap<u64, Timestamp>,
    next_sweep_at: Timestamp,
}

struct Pair {
    client: Arc<Client>,
    rate: Rate,
    last_at: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub struct PublisherReport {
    pub client: Arc<Client>,
    /// Messages per second.
    pub rate: f64,
    /// Some of the client's publishes were passed over, so its rate to this queue is not exact.
    pub is_estimate: bool,
    pub idle_time: Duration,
}

impl Publishers {
    /// The client, whose id is `id`, has sent `count` messages to each of the `queues`.
    pub fn add(&mut self, (id, client): (u64, &Arc<Client>), queues: &[QueueAddress], count: u32, now: Timestamp) {
        if now >= self.next_sweep_at {
            self.sweep(now);
        }
        for queue in queues {
            if let Some(pair) = self.pairs.get_mut(&(queue.id(), id)) {
                pair.rate.add(count, now);
                pair.last_at = now;
            } else if self.pairs.len() < PAIRS_MAX {
                let mut rate = Rate::default();
                rate.add(count, now);
                self.pairs.insert((queue.id(), id), Pair { client: client.clone(), rate, last_at: now });
            }
        }
    }

    /// The client's routes are only sampled for the rest of its sampler's period.
    pub(super) fn note_sampling(&mut self, id: u64, now: Timestamp) {
        self.estimated_until.insert(id, now + route_sampler::PERIOD + Rate::WINDOW_MAX);
    }

    /// `queue` is the queue's id, which is the same on every node.
    pub fn report(&self, queue: u64, now: Timestamp) -> Vec<PublisherReport> {
        let of_queue = self.pairs.iter().filter(|((id, _), _)| *id == queue);
        let reports = of_queue.map(|((_, id), Pair { client, rate, last_at })| PublisherReport {
            client: client.clone(),
            rate: rate.read(now),
            is_estimate: self.estimated_until.get(id).is_some_and(|until| now < *until),
            idle_time: now.since(*last_at),
        });
        reports.filter(|report| report.idle_time < LISTED_TIME).collect()
    }

    #[cold]
    fn sweep(&mut self, now: Timestamp) {
        self.next_sweep_at = now + SWEEP_INTERVAL;
        let idle_time_max = if self.pairs.len() < PAIRS_MAX { LISTED_TIME } else { SWEEP_INTERVAL };
        self.pairs.retain(|_, pair| now.since(pair.last_at) < idle_time_max);
        self.pairs.shrink_to(2 * self.pairs.len());
        self.estimated_until.retain(|_, until| now < *until);
    }
}
