//! Which features a seed gives to each queue.

use std::time::Duration;

use rand::SeedableRng;
use shardmq::internals::amqp::{TableBuf, Value};

use super::{
    flaws::WorkFlaw,
    job::{GROUP_HEADER, KEY_HEADER, milliseconds},
};
use crate::{Random, cluster::queues::Queue, machine::Choose};

#[derive(Debug, Clone, Copy)]
pub struct Features {
    /// Otherwise no queue has a rule, and no message has a job.
    pub are_used: bool,
    /// No node's clock is further ahead than this. A time that passes from node to node may be off by as much.
    pub skew_max: Duration,
    pub has_delayed_exchange: bool,
    pub flaw: Option<WorkFlaw>,
    rules: [Rules; Queue::Passing as usize + 1],
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Rules {
    pub retry: Option<Retry>,
    pub ack_timeout: Option<Duration>,
    pub is_grouped: bool,
    pub dedup_window: Option<Duration>,
}

#[derive(Debug, Clone, Copy)]
pub struct Retry {
    kind: &'static str,
    min: Duration,
    max: Duration,
    backoff: &'static str,
}

impl Default for Features {
    fn default() -> Self {
        Self {
            are_used: false,
            skew_max: Duration::MAX,
            has_delayed_exchange: false,
            flaw: None,
            rules: Default::default(),
        }
    }
}

impl Features {
    /// The first outlasts any story.
    pub const DEDUP_WINDOWS: [Duration; 3] =
        [Duration::from_secs(3600), Duration::from_secs(10), Duration::from_millis(500)];

    /// These choices have a random stream of their own, so a seed without features does not depend on them.
    pub fn of_seed(seed: u64, flaw: Option<WorkFlaw>) -> Self {
        let mut random = Random::seed_from_u64(!seed);
        if random.one_in(2) {
            return Self::default();
        }
        let skew_max = Duration::from_millis(random.one_of(&[0, 0, 700, 20_000]));
        let mut features = Self { are_used: true, skew_max, flaw, ..Self::default() };
        for queue in [Queue::Work, Queue::Classic, Queue::Backlog, Queue::Short] {
            let rules = &mut features.rules[queue as usize];
            rules.dedup_window = (!random.one_in(3)).then(|| random.one_of(&Self::DEDUP_WINDOWS));
            if Queue::WORKED.contains(&queue) {
                rules.retry = (!random.one_in(3)).then(|| Retry::any(&mut random));
                rules.ack_timeout = random.one_in(3).then(|| any_timeout(&mut random));
                rules.is_grouped = random.one_in(2);
            }
        }
        features.has_delayed_exchange = random.one_in(3);
        features
    }

    pub fn of(&self, queue: Queue) -> Rules {
        self.rules[queue as usize]
    }

    /// Adds the queue's rules to its other `arguments`.
    pub fn arguments(&self, queue: Queue, mut arguments: TableBuf) -> TableBuf {
        let Rules { retry, ack_timeout, is_grouped, dedup_window } = self.of(queue);
        if let Some(Retry { kind, min, max, backoff }) = retry {
            let max = if self.flaw == Some(WorkFlaw::FlatBackoff) { min } else { max };
            arguments = arguments
                .with("x-delayed-retry-type", Value::text(kind))
                .with("x-delayed-retry-min", milliseconds(min))
                .with("x-delayed-retry-max", milliseconds(max))
                .with("x-delayed-retry-backoff", Value::text(backoff));
        }
        if let Some(timeout) = ack_timeout.filter(|_| self.flaw != Some(WorkFlaw::EndlessTimeout)) {
            arguments = arguments.with("x-ack-timeout", milliseconds(timeout));
        }
        if is_grouped {
            arguments = arguments.with("x-group-by", Value::text(&format!("header:{GROUP_HEADER}")));
        }
        if let Some(window) = dedup_window {
            arguments =
                arguments.with("x-dedup-window", milliseconds(window)).with("x-dedup-header", Value::text(KEY_HEADER));
        }
        arguments.as_table().sorted()
    }
}

impl Rules {
    /// Gives the least time that a message waits after it has come back this often.
    pub fn wait(&self, has_failed: bool, returns: u32) -> Duration {
        let kind = if has_failed { "failed" } else { "returned" };
        let Some(retry) = self.retry.filter(|retry| [kind, "all"].contains(&retry.kind)) else { return Duration::ZERO };
        let factor = if retry.backoff == "linear" { returns } else { 2u32.saturating_pow(returns - 1) };
        retry.min.saturating_mul(factor).min(retry.max)
    }
}

impl Retry {
    fn any(random: &mut Random) -> Self {
        let min = Duration::from_millis(random.one_of(&[5, 200, 3000]));
        let (kind, backoff) = (["all", "all", "failed", "returned"], ["linear", "exponential"]);
        Self { kind: random.one_of(&kind), min, max: min * random.one_of(&[1, 3, 5]), backoff: random.one_of(&backoff) }
    }
}

pub fn any_timeout(random: &mut Random) -> Duration {
    Duration::from_millis(random.one_of(&[20, 400, 3000]))
}
