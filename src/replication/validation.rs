//! Checks a peer's message before Raft sees it. The `raft` crate trusts its input, and panics on much that it does not
//! expect.

use std::collections::BTreeSet;

use raft::eraftpb::{Message, MessageType, SnapshotMetadata};

use crate::model::{NodeId, ReplicaId};

/// No index or term gets this far, and Raft can add to one below it without an overflow.
const NUMBER_MAX: u64 = 1 << 62;
/// A node may have an old replica in a group besides its current one. Restoring members takes quadratic time.
const MEMBERS_MAX: usize = 2 * NodeId::MAX as usize;

/// Says why no correct replica can have sent a message. The owner should close the link that it came on.
#[derive(Debug, PartialEq, Eq)]
pub struct BadMessage(pub &'static str);

/// Checks all that does not depend on the receiver's state. `sender` is the node at the other end of the link.
pub(super) fn validate(message: &Message, sender: NodeId) -> Result<(), BadMessage> {
    let numbers =
        [message.term, message.log_term, message.index, message.commit, message.commit_term, message.reject_hint];
    require(numbers.iter().all(|number| *number < NUMBER_MAX), "it has a Raft index or term that is out of range")?;
    let is_snapshot = message.msg_type == MessageType::MsgSnapshot;
    require(message.has_snapshot() == is_snapshot, "it has a Raft snapshot that is missing or out of place")?;
    // A follower forwards a proposal with the id of the original proposer.
    if message.msg_type == MessageType::MsgPropose {
        return validate_proposal(message);
    }
    let is_senders = message.from != raft::INVALID_ID && ReplicaId(message.from).node() == sender;
    require(is_senders && message.from != message.to, "it has a Raft message in another node's name")?;
    // Raft treats a message without a term as a local one.
    require(message.term > 0, "it has a Raft message without a term")?;
    match message.msg_type {
        MessageType::MsgAppend => validate_append(message),
        MessageType::MsgSnapshot => validate_snapshot(message.get_snapshot().get_metadata(), message.term),
        _ => Ok(()),
    }
}

fn validate_proposal(message: &Message) -> Result<(), BadMessage> {
    require(message.term == 0, "it has a Raft proposal with a term")?;
    require(!message.entries.is_empty(), "it has a Raft proposal without entries")?;
    // Only a leader proposes membership changes, and it never sends them as proposals.
    require(message.entries.iter().all(|entry| entry.context.is_empty()), "it proposes a change of a group's members")
}

fn validate_append(message: &Message) -> Result<(), BadMessage> {
    // Every log begins with a snapshot. Raft reports the term 0 for a missing entry, so a `log_term` of 0 would match
    // one.
    require(message.index > 0 && message.log_term > 0, "it has Raft entries that follow no entry")?;
    let mut term = message.log_term;
    for (entry, index) in message.entries.iter().zip(message.index + 1..) {
        require(entry.index == index && entry.term >= term, "it has Raft entries that are out of order")?;
        term = entry.term;
    }
    require(term <= message.term, "it has Raft entries of a later term than their leader's")
}

fn validate_snapshot(snapshot: &SnapshotMetadata, term: u64) -> Result<(), BadMessage> {
    let is_possible = (1..NUMBER_MAX).contains(&snapshot.index) && (1..=term).contains(&snapshot.term);
    require(is_possible, "it has a Raft snapshot whose index or term is out of range")?;
    let (voters, learners) = (&snapshot.get_conf_state().voters, &snapshot.get_conf_state().learners);
    let count = voters.len() + learners.len();
    require(!voters.is_empty() && count <= MEMBERS_MAX, "it has a Raft snapshot with no voter or too many members")?;
    let members: BTreeSet<_> = voters.iter().chain(learners).collect();
    let are_valid = members.len() == count && !members.contains(&raft::INVALID_ID);
    require(are_valid, "it has a Raft snapshot with a repeated or invalid member")
}

fn require(condition: bool, otherwise: &'static str) -> Result<(), BadMessage> {
    if condition { Ok(()) } else { Err(BadMessage(otherwise)) }
}
