//! Node 1 leads many groups, node 2 keeps up with it, and node 3 has the faults.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;

use super::AppendWindows;
use crate::{
    mail::{PeerLink, Peers, encode_to},
    model::{FeatureLevel, ReplicaId, Timestamp},
    replication::{ElectionPriority, Message, RaftGroup},
    store::{Limits, Store},
};

const WINDOW: usize = 512 << 10;
const ENTRY: usize = 16 << 10;
/// An append with one such entry may skip its turn.
const SMALL_ENTRY: usize = 900;
/// An append may overdraw the window.
const APPEND_MAX: usize = 512 << 10;
const FAULTY: usize = 2;

struct Bench {
    /// These are the groups of each node. A group's number is its index plus one.
    nodes: [Vec<RaftGroup>; 3],
    windows: AppendWindows,
    peers: Peers,
    store: Store,
    now: Timestamp,
    /// These messages are on their way to the faulty node, each with its group's index.
    link: VecDeque<(usize, Message)>,
    /// The link carries this many appends with entries in each step.
    link_speed: usize,
    is_stalled: bool,
    /// The faulty node has received this many bytes of entries, and has sent this many messages.
    received: usize,
    answers: usize,
}

impl Bench {
    fn new(groups: u64) -> Self {
        let voters = [1, 2, 3].map(|node| ReplicaId::new(node, 0));
        let limits = Limits::new(16 * WINDOW as u64, 1);
        let (mut store, mut peers, mut windows) = (Store::new(limits), Peers::default(), AppendWindows::default());
        let now = Timestamp::default();
        for replica in &voters[1..] {
            peers.add(
                PeerLink { serial: 1, replica: *replica, shard_count: 1, feature_level: FeatureLevel::CURRENT },
                now,
            );
        }
        windows.resize(&limits, &peers);
        assert_eq!(windows.size(), WINDOW);
        // The followers use the same links.
        peers
            .add(PeerLink { serial: 1, replica: voters[0], shard_count: 1, feature_level: FeatureLevel::CURRENT }, now);
        let nodes = voters.map(|own| {
            (1..=groups).map(|number| RaftGroup::begin(number, own, &voters, Bytes::new(), 0, &mut store)).collect()
        });
        let (link, link_speed) = (VecDeque::new(), usize::MAX);
        let mut bench =
            Self { nodes, windows, peers, store, now, link, link_speed, is_stalled: false, received: 0, answers: 0 };
        bench.run(Duration::from_secs(1));
        assert!(bench.is_caught_up(FAULTY));
        bench.received = 0;
        bench
    }

    fn propose(&mut self, group: usize, size: usize) {
        let mut data = Vec::new();
        encode_to(&mut data, &Bytes::from(vec![0; size]));
        assert!(self.nodes[0][group].propose(data));
    }

    fn propose_to_all(&mut self, size: usize) {
        for group in 0..self.nodes[0].len() {
            self.propose(group, size);
        }
    }

    fn is_caught_up(&self, node: usize) -> bool {
        self.nodes[node].iter().zip(&self.nodes[0]).all(|(replica, leader)| replica.applied() == leader.last_index())
    }

    fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now = self.now + Duration::from_millis(20);
            self.step();
        }
    }

    /// No time passes.
    fn step(&mut self) {
        for node in 0..3 {
            for group in 0..self.nodes[node].len() {
                self.poll(node, group);
            }
        }
        while let Some((number, node)) = self.windows.next_turn() {
            self.nodes[0][number as usize - 1].give_turn(node);
            self.poll(0, number as usize - 1);
        }
        let mut appends = 0;
        while appends < self.link_speed
            && let Some((group, message)) = self.link.pop_front()
        {
            appends += usize::from(message.entries_size() > 0);
            self.received += message.entries_size();
            self.nodes[FAULTY][group].receive(1, message, self.now).unwrap();
        }
    }

    fn poll(&mut self, node: usize, index: usize) {
        let group = &mut self.nodes[node][index];
        let priority = if node == 0 { ElectionPriority::After(0) } else { ElectionPriority::None };
        group.watch(priority, &self.peers, self.now);
        loop {
            if node != FAULTY || !self.is_stalled {
                group.synced(u64::MAX);
            }
            if group.advance::<Bytes>(&mut self.store).is_none() {
                break;
            }
        }
        self.store.take_append(self.now);
        let (messages, laggards) = match node {
            0 => group.take_messages_within(&mut self.windows, &self.peers),
            _ => group.take_messages(&self.peers),
        };
        assert!(laggards.is_empty(), "no log is trimmed");
        for message in messages {
            self.answers += usize::from(node == FAULTY);
            match usize::from(message.to.node()) - 1 {
                FAULTY => self.link.push_back((index, message)),
                to => self.nodes[to][index].receive(message.from.node(), message, self.now).unwrap(),
            }
        }
    }
}

#[test]
fn a_stalled_follower_gets_one_window_however_many_groups_there_are() {
    for groups in [20, 200] {
        let mut bench = Bench::new(groups);
        bench.is_stalled = true;
        for _ in 0..3 {
            bench.propose_to_all(ENTRY);
            bench.run(Duration::from_millis(800));
        }
        assert!(bench.is_caught_up(0) && bench.is_caught_up(1), "the majority goes on");
        assert!((WINDOW / 2..WINDOW + ENTRY).contains(&bench.received), "it has got {} bytes", bench.received);
        bench.is_stalled = false;
        bench.run(Duration::from_secs(2));
        assert!(bench.is_caught_up(FAULTY));
    }
}

#[test]
fn a_stalled_follower_keeps_one_answer_to_heartbeats() {
    let mut bench = Bench::new(1);
    bench.is_stalled = true;
    bench.propose(0, ENTRY);
    bench.run(Duration::from_secs(60));
    bench.is_stalled = false;
    bench.answers = 0;
    bench.poll(FAULTY, 0);
    assert_eq!(bench.answers, 2, "one is for the append");
}

#[test]
fn a_blocked_link_holds_one_window_and_few_heartbeats() {
    let mut bench = Bench::new(200);
    bench.link_speed = 0;
    bench.propose_to_all(ENTRY);
    bench.run(Duration::from_secs(5));
    let size: usize = bench.link.iter().map(|(_, message)| message.entries_size()).sum();
    assert!((WINDOW / 2..WINDOW + ENTRY).contains(&size), "the link has {size} bytes");
    assert!(bench.link.len() < 6 * 200, "the link has {} messages", bench.link.len());
}

#[test]
fn lost_appends_give_their_room_back() {
    let mut bench = Bench::new(50);
    bench.link_speed = 0;
    bench.propose_to_all(ENTRY);
    bench.run(Duration::from_secs(1));
    bench.link.clear();
    bench.link_speed = usize::MAX;
    bench.run(Duration::from_secs(3));
    assert!(bench.is_caught_up(FAULTY));
    assert_eq!(bench.windows.in_flight(), 0);
}

#[test]
fn a_busy_group_does_not_starve_another() {
    let mut bench = Bench::new(2);
    bench.link_speed = 1;
    for _ in 0..20 {
        bench.propose(0, APPEND_MAX);
    }
    bench.step();
    bench.propose(1, ENTRY);
    while bench.nodes[FAULTY][1].last_index() < bench.nodes[0][1].last_index() {
        bench.run(Duration::from_millis(20));
        assert!(bench.received < 3 * APPEND_MAX, "the busy group has sent {} bytes first", bench.received);
    }
}

#[test]
fn many_groups_that_skip_their_turns_do_not_starve_another() {
    let mut bench = Bench::new(400);
    let faulty = bench.nodes[FAULTY][0].own();
    bench.link_speed = 20;
    for step in 0..40 {
        for group in 1..400 {
            if !bench.nodes[0][group].flow_control.has_in_flight(faulty.0) {
                bench.propose(group, SMALL_ENTRY);
            }
        }
        if step == 1 {
            bench.propose(0, ENTRY);
        }
        bench.step();
    }
    assert_eq!(bench.nodes[FAULTY][0].last_index(), bench.nodes[0][0].last_index());
}

#[test]
fn a_leader_that_is_made_the_sole_voter_gives_its_room_back() {
    let mut bench = Bench::new(1);
    bench.link_speed = 0;
    bench.propose(0, ENTRY);
    bench.run(Duration::from_secs(1));
    assert!(bench.windows.in_flight() > ENTRY);
    bench.nodes[0][0].force_sole_voter(Bytes::new(), Vec::new(), &mut bench.store);
    bench.poll(0, 0);
    assert_eq!(bench.windows.in_flight(), 0);
}

#[test]
fn followers_do_not_pile_up_entries_until_the_next_heartbeat() {
    let mut bench = Bench::new(200);
    bench.propose_to_all(ENTRY);
    for _ in 0..100 {
        bench.step();
        let unapplied: u64 = bench.nodes[FAULTY].iter().map(|group| group.last_index() - group.applied()).sum();
        assert!(unapplied as usize * ENTRY <= 3 * WINDOW, "{unapplied} entries wait for their commit");
    }
    assert!(bench.received >= 200 * ENTRY);
}
