//! A replica's role, and how far its log goes, for operators.

use raft::StateRole;
use serde::{Deserialize, Serialize};

use super::RaftGroup;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct RaftStatus {
    pub role: Role,
    pub is_voter: bool,
    pub last_index: u64,
    /// The log is synced up to this index.
    pub last_written: u64,
    pub committed: u64,
    /// Only a snapshot can stand for the entries up to this index.
    pub trimmed: u64,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub enum Role {
    #[default]
    Follower,
    PreCandidate,
    Candidate,
    Leader,
}

impl Role {
    /// These are RabbitMQ's names.
    pub fn name(self) -> &'static str {
        match self {
            Self::Follower => "follower",
            Self::PreCandidate => "pre_vote",
            Self::Candidate => "candidate",
            Self::Leader => "leader",
        }
    }
}

impl RaftGroup {
    pub fn status(&self) -> RaftStatus {
        let log = &self.node.raft.raft_log;
        RaftStatus {
            role: match self.node.raft.state {
                StateRole::Follower => Role::Follower,
                StateRole::PreCandidate => Role::PreCandidate,
                StateRole::Candidate => Role::Candidate,
                StateRole::Leader => Role::Leader,
            },
            is_voter: self.voters().contains(&self.own()),
            last_index: log.last_index(),
            last_written: log.persisted,
            committed: log.committed,
            trimmed: log.first_index() - 1,
        }
    }
}
