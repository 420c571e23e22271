//! This node's changes to the catalog, from their request to their answer.

use std::{collections::VecDeque, mem, time::Duration};

use super::entry::{Batch, CatalogEntry, with_owner};
use crate::{
    audit::Actor,
    catalog::{ClusterChange, Command},
    mail::{CatalogRequest, Reply, encode_to},
    model::{ChannelAddress, Error, ErrorKind, NodeId, ShardId, Timestamp},
};

/// This timeout outlasts a leader election.
const LEADERLESS_TIMEOUT: Duration = Duration::from_secs(5);
const PROPOSAL_TIMEOUT: Duration = Duration::from_secs(60);
/// A batch that has timed out may still be applied, so the actors of this many are kept.
const EXPIRED_BATCHES_MAX: usize = 64;

pub(super) type Answer = (ShardId, ChannelAddress, Reply);

#[derive(Default)]
pub(super) struct PendingProposals {
    waiting: Vec<Proposal>,
    /// These make up the batch that is in flight.
    proposed: Vec<Proposal>,
    batches: u64,
    /// This has the number and the actors of each batch that has timed out since one was last applied in time.
    expired: VecDeque<(u64, Vec<Actor>)>,
}

struct Proposal {
    request: CatalogRequest,
    made_at: Timestamp,
    /// The request reports what has already happened to a queue, so it is retried even after a timeout.
    must_commit: bool,
}

impl Proposal {
    fn new(request: CatalogRequest, made_at: Timestamp) -> Self {
        let must_commit = match request.command {
            // Other nodes may go on using a relayed queue, so a client's deletion of it must not take effect once a
            // partition heals.
            Command::DeleteQueue(queue) => !queue.is_relayed() || request.then.is_none(),
            Command::Cluster(ClusterChange::Group { ref change, .. }) => change.is_report(),
            ref command => matches!(command, Command::Cluster(ClusterChange::SetVoters { .. })),
        };
        Self { request, made_at, must_commit }
    }

    fn answer(&mut self, result: Result<(), Error>) -> Option<Answer> {
        let (channel, reply) = self.request.then.take()?;
        Some((self.request.reply_shard, channel, result.map_or_else(Reply::Refused, |()| reply)))
    }

    fn can_expire(&self) -> bool {
        self.request.then.is_some() || !self.must_commit
    }
}

impl PendingProposals {
    pub(super) fn add(&mut self, request: CatalogRequest, now: Timestamp) {
        self.waiting.push(Proposal::new(request, now));
    }

    /// Starts a new batch if none is in flight. Returns the number of the batch to propose, if there is one.
    pub(super) fn seal(&mut self) -> Option<u64> {
        if self.proposed.is_empty() && !self.waiting.is_empty() {
            self.proposed = mem::take(&mut self.waiting);
            self.batches += 1;
        }
        (!self.proposed.is_empty()).then_some(self.batches)
    }

    pub(super) fn encode(&self, incarnation: u64, reachable: Vec<NodeId>, unhealthy: Vec<NodeId>) -> Vec<u8> {
        let commands = self.proposed.iter().map(|it| with_owner(&it.request.command)).collect();
        let batch = Batch { incarnation, number: self.batches, reachable, commands };
        let entry = if unhealthy.is_empty() {
            CatalogEntry::Batch(batch)
        } else {
            CatalogEntry::BatchDuringAlarm { batch, unhealthy }
        };
        let mut bytes = Vec::new();
        encode_to(&mut bytes, &entry);
        bytes
    }

    /// Returns who has asked for a command of a batch.
    pub(super) fn actor(&self, number: u64, index: usize) -> Actor {
        let actor = match self.expired.iter().find(|(own, _)| *own == number) {
            Some((_, actors)) => actors.get(index),
            None => self.proposed.get(index).filter(|_| number == self.batches).map(|it| &it.request.by),
        };
        actor.cloned().unwrap_or_default()
    }

    /// Returns the answers for an applied batch, or `None` if the batch had timed out.
    pub(super) fn applied(&mut self, number: u64, results: Vec<Result<(), Error>>) -> Option<Vec<Answer>> {
        if number != self.batches || self.proposed.is_empty() {
            return None;
        }
        self.expired.clear();
        let batch = mem::take(&mut self.proposed);
        Some(batch.into_iter().zip(results).filter_map(|(mut proposal, result)| proposal.answer(result)).collect())
    }

    /// A snapshot has brought the effects of the batches up to `number`, without their results.
    pub(super) fn skipped(&mut self, number: u64) -> Vec<Answer> {
        if number < self.batches {
            return Vec::new();
        }
        let refusal = ErrorKind::Unavailable.because("this node was out of touch; the change may have been made");
        self.proposed.drain(..).filter_map(|mut proposal| proposal.answer(Err(refusal.clone()))).collect()
    }

    /// `leaderless_since` is None while there is a leader.
    pub(super) fn deadline(&self, leaderless_since: Option<Timestamp>) -> Option<Timestamp> {
        let oldest = self.proposed.iter().chain(&self.waiting).find(|it| it.can_expire())?;
        Some(expiry(oldest, leaderless_since))
    }

    /// Refuses the proposals that have timed out.
    pub(super) fn expire(&mut self, leaderless_since: Option<Timestamp>, now: Timestamp) -> Vec<Answer> {
        if self.deadline(leaderless_since).is_none_or(|deadline| deadline > now) {
            return Vec::new();
        }
        let refusal = no_majority();
        // The batch in flight may still be applied until a later one supersedes it, so it times out as a whole.
        let unsent = mem::take(&mut self.waiting).into_iter().map(|it| (expiry(&it, leaderless_since) <= now, it));
        let is_batch_due = self.proposed.iter().any(|it| it.can_expire());
        if is_batch_due {
            if self.expired.len() == EXPIRED_BATCHES_MAX {
                self.expired.pop_front();
            }
            self.expired.push_back((self.batches, self.proposed.iter().map(|it| it.request.by.clone()).collect()));
        }
        let proposed: Vec<_> = self.proposed.extract_if(.., |_| is_batch_due).map(|it| (true, it)).collect();
        let mut answers = Vec::new();
        for (is_due, mut proposal) in proposed.into_iter().chain(unsent) {
            if is_due && let Some(answer) = proposal.answer(Err(refusal.clone())) {
                answers.push(answer);
            }
            if !is_due || proposal.must_commit {
                self.waiting.push(proposal);
            }
        }
        answers
    }
}

pub fn no_majority() -> Error {
    ErrorKind::Unavailable.because("the change needs a majority of the cluster's nodes to agree")
}

fn expiry(proposal: &Proposal, leaderless_since: Option<Timestamp>) -> Timestamp {
    let without_leader = leaderless_since.map(|since| since.max(proposal.made_at) + LEADERLESS_TIMEOUT);
    without_leader.unwrap_or(Timestamp::NEVER).min(proposal.made_at + PROPOSAL_TIMEOUT)
}
