//! Tests event orders that the random cluster simulation reaches too seldom.

use std::time::Duration;

use bytes::Bytes;

use super::{
    ElectionPriority, RaftGroup, Recovered, Replay,
    log::RaftLog,
    message::{RaftEntry, SnapshotMeta},
    wal::WalRecord,
};
use crate::{
    mail::{PeerLink, Peers, encode_to},
    model::{FeatureLevel, ReplicaId, Timestamp},
    store::{Limits, Store},
};

struct Bench {
    groups: Vec<RaftGroup>,
    store: Store,
    now: Timestamp,
    /// Each group has applied these values.
    applied: Vec<Vec<bool>>,
    /// This group's journal never syncs.
    stalled: Option<usize>,
}

impl Bench {
    fn new(size: u8) -> Self {
        let voters: Vec<_> = (1..=size).map(|node| ReplicaId::new(node, 0)).collect();
        let mut store = Store::new(Limits::new(u64::MAX, 1));
        let groups = voters.iter().map(|own| RaftGroup::begin(1, *own, &voters, Bytes::new(), 0, &mut store)).collect();
        Self { groups, store, now: Timestamp::default(), applied: vec![Vec::new(); size.into()], stalled: None }
    }

    fn peers(&self, running: &[usize]) -> Peers {
        let mut peers = Peers::default();
        for index in running {
            let replica = self.groups[*index].own();
            peers.add(PeerLink { serial: 1, replica, shard_count: 1, feature_level: FeatureLevel::CURRENT }, self.now);
        }
        peers
    }

    /// The groups at these indexes run for a second, and prefer leaders in that order.
    fn run(&mut self, running: &[usize], arrives: impl Fn(usize, usize) -> bool) {
        let peers = self.peers(running);
        for _ in 0..100 {
            self.now = self.now + Duration::from_millis(10);
            for (&from, rank) in running.iter().zip(0..) {
                let group = &mut self.groups[from];
                group.watch(ElectionPriority::After(rank), &peers, self.now);
                while let Some(progress) = group.advance::<bool>(&mut self.store) {
                    self.applied[from].extend(progress.committed.concat());
                    if self.stalled != Some(from) {
                        group.synced(u64::MAX);
                    }
                }
                for message in group.take_messages(&peers).0 {
                    let to = usize::from(message.to.node()) - 1;
                    if arrives(from, to) {
                        assert!(self.groups[to].receive(message.from.node(), message, self.now).is_ok());
                    }
                }
            }
        }
    }
}

#[test]
fn a_leader_that_commits_its_own_removal_makes_way_for_another() {
    let mut bench = Bench::new(4);
    bench.run(&[0, 1, 2, 3], |_, _| true);
    let (staying, peers) = ([0, 1, 2].map(|index| bench.groups[index].own()), bench.peers(&[1, 2, 3]));
    bench.groups[0].reconcile_voters(&staying, &peers);
    bench.run(&[0, 1, 2, 3], |from, to| (from, to) == (0, 3));
    assert!(bench.groups[3].last_index() > bench.groups[1].last_index());

    for group in &mut bench.groups[1..] {
        group.link_changed(1);
    }
    bench.run(&[3, 1, 2], |_, _| true);
    assert_eq!(bench.groups[1].voters()[..], staying);
    assert!(!bench.groups[3].is_leader());
    assert!(bench.groups[1].is_leader() || bench.groups[2].is_leader());
}

#[test]
fn a_voter_stays_while_the_majority_needs_it() {
    let mut bench = Bench::new(3);
    bench.run(&[0, 1, 2], |_, _| true);
    let all = [0, 1, 2].map(|index| bench.groups[index].own());
    for (running, voters) in [(&[0, 1][..], &all[..]), (&[0, 1, 2], &[all[0], all[2]])] {
        let peers = bench.peers(running);
        bench.groups[0].reconcile_voters(&[all[0], all[2]], &peers);
        bench.run(running, |_, _| true);
        assert_eq!(bench.groups[0].voters()[..], *voters);
    }
}

#[test]
fn a_follower_that_the_trimmed_log_has_left_behind_gets_no_more_entries() {
    let mut bench = Bench::new(3);
    bench.run(&[0, 1, 2], |_, _| true);
    let (peers, mut sent) = (bench.peers(&[0, 1, 2]), 0);
    for _ in 0..10 {
        bench.groups[0].propose(vec![0]);
        bench.groups[0].advance::<bool>(&mut bench.store);
        for message in bench.groups[0].take_messages(&peers).0 {
            match message.to.node() {
                2 => assert!(bench.groups[1].receive(1, message, bench.now).is_ok()),
                _ => sent += message.into_raft().unwrap().entries.len(),
            }
        }
        bench.groups[0].synced(u64::MAX);
        bench.run(&[0, 1, 2], |_, to| to != 2);
        bench.groups[0].trim(0, 0, &peers);
        bench.groups[0].throttle_laggards();
    }
    assert_eq!((bench.groups[0].lag_of(bench.groups[2].own()), sent), (10, 1));
}

#[test]
fn a_committed_entry_that_cannot_be_decoded_halts_each_replica_before_it() {
    let mut bench = Bench::new(3);
    bench.run(&[0, 1, 2], |_, _| true);
    let before = bench.groups[0].last_index();
    // The bench decodes each byte as a `bool`.
    for data in [vec![1], vec![0, 2], vec![1]] {
        assert!(bench.groups[0].propose(data));
    }
    bench.run(&[0, 1, 2], |_, _| true);
    // The leader's process ends, and the next leader commits the same entry.
    for group in &mut bench.groups {
        group.link_changed(1);
    }
    bench.run(&[1, 2], |_, _| true);
    for group in &mut bench.groups[..2] {
        let failure = group.take_failure().expect("the node is told to stop");
        let expected = format!("cannot decode committed entry {} in the log of queue 1", before + 2);
        assert!(failure.to_string().starts_with(&expected), "{failure}");
        assert!(failure.is_fatal() && !failure.is_damage());
        assert_eq!(group.applied(), before + 1);
        assert!(!group.is_leader() && !group.has_work() && group.deadline().is_none());
    }
}

#[test]
fn a_learner_commits_what_its_sole_voter_does_after_a_power_cut() {
    let [voter, learner] = [1, 2].map(|node| ReplicaId::new(node, 0));
    let as_stored = |replica| {
        let mut log = RaftLog::default();
        log.reset(&SnapshotMeta {
            index: 1,
            term: 1,
            voters: vec![voter.0],
            learners: vec![learner.0],
            data: Bytes::new(),
        });
        log.state.term = 1;
        log.state.commit = 1;
        RaftGroup::resume(1, Recovered { replica, data: Bytes::new(), log, serial: 1 })
    };
    let mut bench = Bench::new(2);
    bench.groups = vec![as_stored(voter), as_stored(learner)];
    bench.stalled = Some(0);
    bench.run(&[0, 1], |_, _| true);
    assert!(bench.groups[0].propose(vec![0]));
    bench.run(&[0, 1], |_, _| true);

    bench.groups[0] = as_stored(voter);
    bench.stalled = None;
    bench.run(&[0], |_, _| true);
    assert!(bench.groups[0].propose(vec![1]));
    bench.groups[0].link_changed(2);
    bench.groups[1].link_changed(1);
    bench.run(&[0, 1], |_, _| true);
    assert_eq!(bench.applied, [[true], [true]]);
}

#[test]
fn a_replay_keeps_only_the_entries_from_the_first_that_is_uncommitted_or_changes_members() {
    for (changing, state, kept) in [(0, &[2, 3, 4][..], 1), (3, &[2], 3)] {
        let mut replay = Replay::default();
        for index in 1..=5 {
            let change = if index == changing { vec![0].into() } else { Bytes::new() };
            let entry = RaftEntry { index, term: 1, data: vec![index as u8].into(), change };
            let snapshot =
                (index == 1).then(|| SnapshotMeta { index, term: 1, voters: vec![1], ..SnapshotMeta::default() });
            let (entries, commit) = (Vec::from_iter((index > 1).then_some(entry)), (index - 1).max(1));
            let mut bytes = Vec::new();
            encode_to(
                &mut bytes,
                &WalRecord { replica: ReplicaId(1), term: 1, vote: 0, commit, snapshot, entries, chunks: vec![] },
            );
            replay.take(index, &bytes).unwrap();
            replay.advance_snapshot(|state, data| Ok([state, data].concat().into())).unwrap();
        }
        assert_eq!(Vec::from_iter(replay.uncommitted()), [&[5][..]]);
        let recovered = replay.finish().unwrap();
        assert_eq!((&recovered.data[..], recovered.log.unapplied().count()), (state, kept));
    }
}
