//! Bounds the entries that all of a shard's leaders have in flight to each node.
//!
//! Raft limits each group by itself, so its limit grows with the number of groups. Here an append counts against its
//! node's window until the follower has synced it. That covers the link's backlog, and the follower's inbox and journal.
//!
//! An append that finds no room is withdrawn, and Raft makes it again when the group's turn comes. If the log has been
//! trimmed by then, the follower gets a snapshot.

use std::{collections::VecDeque, mem};

use bytes::Bytes;
use raft::{
    Progress, ProgressState, Raft, StateRole,
    eraftpb::{Message, MessageType},
};

use super::{group::MESSAGES_IN_FLIGHT_MAX, log::RaftLog};
use crate::{
    mail::{ByteCounts, Peers, SendWindows, WindowUsage},
    model::{NodeId, ReplicaId},
    store::Limits,
};

/// A follower keeps about this much for each append until it is synced, besides the entries' data.
const APPEND_OVERHEAD: usize = 1024;
const ENTRY_OVERHEAD: usize = 64;
/// A follower that does not answer gets ever fewer heartbeats, down to one in this many.
const HEARTBEAT_INTERVAL_MAX: u32 = 16;

/// All of a shard's groups share these windows.
#[derive(Default)]
pub struct AppendWindows {
    windows: SendWindows,
    size: usize,
    /// Followers have synced these entries, and keep them in memory until they hear of the commit.
    unannounced: ByteCounts,
}

/// One leader's part of the windows.
#[derive(Default)]
pub(super) struct FlowControl {
    term: u64,
    followers: Vec<Follower>,
    appends_sent: u64,
    /// The windows have this figure for the group's unannounced entries.
    counted_unannounced: usize,
}

#[derive(Default)]
struct Follower {
    id: u64,
    sent: VecDeque<SentAppend>,
    in_flight: WindowUsage,
    /// The windows have this figure for `in_flight`.
    counted: WindowUsage,
    unannounced: usize,
    turn: Turn,
    unanswered_heartbeats: u32,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Turn {
    #[default]
    NotNeeded,
    Awaited,
    Given,
    Used,
}

struct SentAppend {
    number: u64,
    /// The append has the entries after this index, up to `last_index`.
    previous_index: u64,
    last_index: u64,
    size: usize,
}

impl AppendWindows {
    /// Divides the memory among the peers. A window larger than the log would be of no use.
    pub fn resize(&mut self, limits: &Limits, peers: &Peers) {
        self.size = (limits.memory_hard / 2 / peers.links().count().max(2)).clamp(1, limits.memory_soft.max(1));
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Pass the result to [`RaftGroup::give_turn`](super::RaftGroup::give_turn), and take that group's messages before
    /// asking again.
    pub fn next_turn(&mut self) -> Option<(u64, NodeId)> {
        self.windows.next_turn(self.size)
    }

    pub fn remove_group(&mut self, number: u64) {
        self.windows.release(number);
        self.unannounced.set(number, 0);
    }

    #[cfg(any(test, feature = "internals"))]
    pub fn in_flight(&self) -> usize {
        self.windows.total()
    }

    fn may_send_in_turn(&self, follower: &Follower) -> bool {
        match follower.turn {
            Turn::NotNeeded => self.windows.has_room(follower.node(), self.size),
            Turn::Awaited => false,
            Turn::Given | Turn::Used => self.windows.has_room_in_turn(follower.node(), self.size),
        }
    }

    fn may_skip_turn(&self, follower: &Follower, size: usize) -> bool {
        follower.turn == Turn::NotNeeded
            && follower.in_flight.total() + size <= SendWindows::allowance(self.size)
            && self.windows.has_room_out_of_turn(follower.node(), self.size)
    }
}

impl FlowControl {
    /// Call it for each message that a leader receives in its own term.
    pub(super) fn observe(&mut self, message: &Message) {
        let Some(follower) = self.followers.iter_mut().find(|follower| follower.id == message.from) else { return };
        follower.unanswered_heartbeats = 0;
        match message.msg_type {
            MessageType::MsgAppendResponse if message.reject => {
                if let Some(rejected) = follower.sent.iter().find(|sent| sent.previous_index == message.index) {
                    let number = rejected.number;
                    follower.release(|sent| sent.number <= number);
                }
            }
            MessageType::MsgAppendResponse => {
                follower.unannounced += follower.release(|sent| sent.last_index <= message.index);
            }
            // A follower answers a heartbeat only after it has synced the appends before it. Any of those that it has
            // not answered are lost.
            MessageType::MsgHeartbeatResponse => {
                if let Ok(number) = message.context[..].try_into().map(u64::from_le_bytes) {
                    follower.release(|sent| sent.number <= number);
                }
            }
            _ => {}
        }
    }

    /// A pre-vote has a later term, and must be answered with a heartbeat.
    pub(super) fn resume_heartbeats(&mut self) {
        for follower in &mut self.followers {
            follower.unanswered_heartbeats = 0;
        }
    }

    pub(super) fn link_changed(&mut self, node: NodeId) {
        for follower in self.followers.iter_mut().filter(|follower| follower.node() == node) {
            follower.reset();
        }
    }

    pub(super) fn is_waiting(&self, id: u64) -> bool {
        self.followers.iter().any(|follower| follower.id == id && follower.turn == Turn::Awaited)
    }

    pub(super) fn has_in_flight(&self, id: u64) -> bool {
        self.followers.iter().any(|follower| follower.id == id && !follower.sent.is_empty())
    }

    /// Whether the follower waits for a turn with nothing in flight, so that no heartbeat could find a lost append.
    pub(super) fn is_paused(&self, id: u64) -> bool {
        self.followers.iter().any(|it| it.id == id && it.turn == Turn::Awaited && it.sent.is_empty())
    }

    pub(super) fn give_turn(&mut self, node: NodeId, raft: &mut Raft<RaftLog>) {
        if raft.state != StateRole::Leader || raft.term != self.term {
            return;
        }
        for follower in self.followers.iter_mut().filter(|it| it.node() == node && it.turn == Turn::Awaited) {
            let Some(progress) = raft.mut_prs().get_mut(follower.id) else { continue };
            follower.turn = Turn::Given;
            progress.ins.set_cap(MESSAGES_IN_FLIGHT_MAX);
            progress.resume();
            raft.send_append(follower.id);
        }
    }

    /// Removes the messages that must wait, and counts the others. `group` is the group's number.
    pub(super) fn limit(
        &mut self,
        group: u64,
        messages: &mut Vec<Message>,
        raft: &mut Raft<RaftLog>,
        windows: &mut AppendWindows,
    ) {
        let is_leader = raft.state == StateRole::Leader;
        if !self.followers.is_empty() {
            self.forget_former_followers(group, raft, windows);
        }
        self.term = raft.term;
        if is_leader {
            messages.retain_mut(|message| self.admit(group, message, raft, windows));
            self.end_turns(group, raft, windows);
            self.announce_commit(messages, raft, windows);
        }
        let unannounced = self.followers.iter().map(|follower| follower.unannounced).max().unwrap_or(0);
        if self.counted_unannounced != unannounced {
            self.counted_unannounced = unannounced;
            windows.unannounced.set(group, unannounced);
        }
    }

    fn forget_former_followers(&mut self, group: u64, raft: &mut Raft<RaftLog>, windows: &mut AppendWindows) {
        let is_same_leader = raft.state == StateRole::Leader && raft.term == self.term;
        self.followers.retain_mut(|follower| {
            let progress = raft.mut_prs().get_mut(follower.id);
            let stays = is_same_leader && progress.is_some();
            if !stays {
                follower.reset();
            }
            if let Some(progress) = progress.filter(|_| follower.turn != Turn::Awaited) {
                progress.ins.set_cap(MESSAGES_IN_FLIGHT_MAX);
            }
            follower.count(group, windows);
            stays
        });
    }

    fn admit(
        &mut self,
        group: u64,
        message: &mut Message,
        raft: &mut Raft<RaftLog>,
        windows: &mut AppendWindows,
    ) -> bool {
        let is_limited = matches!(message.msg_type, MessageType::MsgAppend | MessageType::MsgHeartbeat);
        let Some(progress) = raft.mut_prs().get_mut(message.to).filter(|_| is_limited && message.term == self.term)
        else {
            return true;
        };
        let index = self.followers.iter().position(|follower| follower.id == message.to).unwrap_or_else(|| {
            self.followers.push(Follower { id: message.to, ..Follower::default() });
            self.followers.len() - 1
        });
        let follower = &mut self.followers[index];
        let is_admitted = if message.msg_type == MessageType::MsgHeartbeat {
            follower.admit_heartbeat(message)
        } else {
            self.appends_sent += 1;
            follower.admit_append(group, self.appends_sent, message, progress, windows)
        };
        if is_admitted && message.commit >= progress.matched {
            follower.unannounced = 0;
        }
        is_admitted
    }

    /// A turn is for one append, so a follower that needs more waits for another.
    fn end_turns(&mut self, group: u64, raft: &mut Raft<RaftLog>, windows: &mut AppendWindows) {
        let last_index = raft.raft_log.last_index();
        for follower in self.followers.iter_mut().filter(|follower| follower.turn != Turn::Awaited) {
            let turn = mem::take(&mut follower.turn);
            if turn == Turn::Used
                && let Some(progress) = raft.mut_prs().get_mut(follower.id)
                && progress.state == ProgressState::Replicate
                && progress.next_idx <= last_index
            {
                follower.await_turn(group, progress, windows);
            }
        }
    }

    /// Followers usually learn of a commit from the next append, or from a heartbeat a little later. When many groups
    /// each get one append, the entries that pile up meanwhile would take much memory.
    fn announce_commit(&mut self, messages: &mut Vec<Message>, raft: &Raft<RaftLog>, windows: &AppendWindows) {
        for follower in self.followers.iter_mut().filter(|follower| follower.unannounced > 0) {
            let Some(progress) = raft.prs().get(follower.id) else { continue };
            let total = windows.unannounced.total() - self.counted_unannounced + follower.unannounced;
            if progress.committed_index >= progress.matched {
                follower.unannounced = 0;
            } else if total >= windows.size / 2 && raft.raft_log.committed >= progress.matched {
                follower.unannounced = 0;
                messages.push(Message {
                    msg_type: MessageType::MsgHeartbeat,
                    from: raft.id,
                    to: follower.id,
                    term: raft.term,
                    commit: progress.matched,
                    ..Message::default()
                });
            }
        }
    }
}

impl Follower {
    fn node(&self) -> NodeId {
        ReplicaId(self.id).node()
    }

    fn reset(&mut self) {
        *self = Self { id: self.id, counted: self.counted, ..Self::default() };
    }

    fn count(&mut self, group: u64, windows: &mut AppendWindows) {
        if self.counted != self.in_flight {
            self.counted = self.in_flight;
            windows.windows.set_usage(group, self.node(), self.in_flight);
        }
    }

    /// Returns the size of the appends that no longer count.
    fn release(&mut self, is_done: impl Fn(&SentAppend) -> bool) -> usize {
        let mut size = 0;
        while let Some(sent) = self.sent.pop_front_if(|sent| is_done(sent)) {
            size += sent.size;
        }
        self.in_flight.release(size);
        size
    }

    /// The follower echoes the heartbeat's context, which names the last append before it.
    fn admit_heartbeat(&mut self, heartbeat: &mut Message) -> bool {
        self.unanswered_heartbeats = self.unanswered_heartbeats.wrapping_add(1);
        if let Some(last) = self.sent.back() {
            heartbeat.context = Bytes::copy_from_slice(&last.number.to_le_bytes());
        }
        let count = self.unanswered_heartbeats;
        count.is_power_of_two() || count.is_multiple_of(HEARTBEAT_INTERVAL_MAX)
    }

    fn admit_append(
        &mut self,
        group: u64,
        number: u64,
        append: &Message,
        progress: &mut Progress,
        windows: &mut AppendWindows,
    ) -> bool {
        let Some(last) = append.entries.last() else { return self.turn != Turn::Awaited };
        let size = APPEND_OVERHEAD + append.entries.iter().map(|it| ENTRY_OVERHEAD + it.data.len()).sum::<usize>();
        if windows.may_send_in_turn(self) {
            self.in_flight.in_turn += size;
        } else if windows.may_skip_turn(self, size) {
            self.in_flight.out_of_turn += size;
        } else {
            if progress.state == ProgressState::Replicate {
                progress.next_idx = progress.next_idx.min(append.index.max(progress.matched) + 1);
            }
            self.await_turn(group, progress, windows);
            return false;
        }
        self.sent.push_back(SentAppend { number, previous_index: append.index, last_index: last.index, size });
        self.count(group, windows);
        if self.turn == Turn::Given {
            self.turn = Turn::Used;
        }
        true
    }

    /// With no room for appends in flight, Raft makes none for a follower that it is not probing.
    fn await_turn(&mut self, group: u64, progress: &mut Progress, windows: &mut AppendWindows) {
        self.turn = Turn::Awaited;
        progress.ins.reset();
        progress.ins.set_cap(0);
        windows.windows.request_turn(group, self.node());
    }
}

#[cfg(test)]
mod tests;
