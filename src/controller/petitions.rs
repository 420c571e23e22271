//! This node's changes to the catalog, from their request to their answer.

use std::{mem, time::Duration};

use super::motion::{Batch, CatalogEntry, with_owner};
use crate::{
    catalog::{ClusterChange, Command},
    mail::{CatalogRequest, Reply, encode_to},
    model::{ChannelAddress, Error, ErrorKind, NodeId, ShardId, Timestamp},
};

/// Outlasts an election.
const PATIENCE_WITHOUT_LEADER: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) type Answer = (ShardId, ChannelAddress, Reply);

#[derive(Default)]
pub(super) struct Petitions {
    waiting: Vec<Petition>,
    /// The batch that is under way.
    proposed: Vec<Petition>,
    batches: u64,
}

struct Petition {
    request: CatalogRequest,
    made_at: Timestamp,
    /// It reports what has happened to a queue already, so it cannot be given up.
    must_arrive: bool,
}

impl Petition {
    fn new(request: CatalogRequest, made_at: Timestamp) -> Self {
        let must_arrive = match request.command {
            // A client's deletion of a queue that other nodes may go on with must not wait for a partition to heal.
            Command::DeleteQueue(queue) => !queue.is_relayed() || request.then.is_none(),
            ref command => matches!(command, Command::Cluster(ClusterChange::SetVoters { .. })),
        };
        Self { request, made_at, must_arrive }
    }

    fn answer(&mut self, result: Result<(), Error>) -> Option<Answer> {
        let (channel, reply) = self.request.then.take()?;
        Some((self.request.reply_shard, channel, result.map_or_else(Reply::Refused, |()| reply)))
    }

    fn can_expire(&self) -> bool {
        self.request.then.is_some() || !self.must_arrive
    }
}

impl Petitions {
    pub(super) fn add(&mut self, request: CatalogRequest, now: Timestamp) {
        self.waiting.push(Petition::new(request, now));
    }

    /// The number of the batch that should be proposed, if there is anything to propose.
    pub(super) fn seal(&mut self) -> Option<u64> {
        if self.proposed.is_empty() && !self.waiting.is_empty() {
            (self.proposed, self.batches) = (mem::take(&mut self.waiting), self.batches + 1);
        }
        (!self.proposed.is_empty()).then_some(self.batches)
    }

    pub(super) fn encode(&self, run: u64, reachable: Vec<NodeId>) -> Vec<u8> {
        let commands = self.proposed.iter().map(|it| with_owner(&it.request.command)).collect();
        let mut bytes = Vec::new();
        encode_to(&mut bytes, &CatalogEntry::Batch(Batch { run, number: self.batches, reachable, commands }));
        bytes
    }

    /// None if the batch had been given up.
    pub(super) fn applied(&mut self, number: u64, results: Vec<Result<(), Error>>) -> Option<Vec<Answer>> {
        let batch = (number == self.batches && !self.proposed.is_empty()).then(|| mem::take(&mut self.proposed))?;
        Some(batch.into_iter().zip(results).filter_map(|(mut petition, result)| petition.answer(result)).collect())
    }

    /// A snapshot has brought the effects of the batches up to `number`, without their results.
    pub(super) fn skipped(&mut self, number: u64) -> Vec<Answer> {
        let refusal = ErrorKind::Unavailable.because("this node was out of touch; the change may have been made");
        let skipped = self.proposed.extract_if(.., |_| number >= self.batches);
        skipped.filter_map(|mut petition| petition.answer(Err(refusal.clone()))).collect()
    }

    /// `leaderless_since` is None while there is a leader.
    pub(super) fn deadline(&self, leaderless_since: Option<Timestamp>) -> Option<Timestamp> {
        let oldest = self.proposed.iter().chain(&self.waiting).find(|it| it.can_expire())?;
        Some(expiry(oldest, leaderless_since))
    }

    /// Refuses those that have waited too long.
    pub(super) fn expire(&mut self, leaderless_since: Option<Timestamp>, now: Timestamp) -> Vec<Answer> {
        if self.deadline(leaderless_since).is_none_or(|deadline| deadline > now) {
            return Vec::new();
        }
        let refusal = no_majority();
        // A later batch voids this one unless it has been applied by then, so none of it may be repeated.
        let unsent = mem::take(&mut self.waiting).into_iter().map(|it| (expiry(&it, leaderless_since) <= now, it));
        let is_batch_due = self.proposed.iter().any(|it| it.can_expire());
        let proposed: Vec<_> = self.proposed.extract_if(.., |_| is_batch_due).map(|it| (true, it)).collect();
        let mut answers = Vec::new();
        for (is_due, mut petition) in proposed.into_iter().chain(unsent) {
            answers.extend(is_due.then(|| petition.answer(Err(refusal.clone()))).flatten());
            self.waiting.extend((!is_due || petition.must_arrive).then_some(petition));
        }
        answers
    }
}

pub fn no_majority() -> Error {
    ErrorKind::Unavailable.because("the change needs a majority of the cluster's nodes to agree")
}

fn expiry(petition: &Petition, leaderless_since: Option<Timestamp>) -> Timestamp {
    let without_leader = leaderless_since.map(|since| since.max(petition.made_at) + PATIENCE_WITHOUT_LEADER);
    without_leader.unwrap_or(Timestamp::NEVER).min(petition.made_at + PATIENCE)
}
