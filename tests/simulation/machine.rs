//! What a broker's process finds around it: a clock, a disk and sockets.

use std::collections::VecDeque;

use rand::{RngExt, seq::IndexedRandom};
use shardmq::internals::model::{BootTime, Timestamp};

use crate::{Random, coverage::Coverage, disk::SimulatedDisk, plant::Plant};

pub struct Machine {
    pub now: Timestamp,
    /// The shard that took the last step read the clock at this time.
    pub last_read: Timestamp,
    pub random: Random,
    pub disk: SimulatedDisk,
    /// By [`SocketId`].
    pub sockets: Vec<Socket>,
    pub coverage: Coverage,
    pub plant: Option<Plant>,
    /// A full or failing disk has refused a journal, so queues may have delivered without a window.
    pub has_refused_a_journal: bool,
}

impl Machine {
    pub fn new(now: Timestamp, random: Random, disk: SimulatedDisk) -> Self {
        let coverage = Coverage::default();
        Self {
            now,
            last_read: now,
            random,
            disk,
            sockets: Vec::new(),
            coverage,
            plant: None,
            has_refused_a_journal: false,
        }
    }

    pub fn boot_time(&self) -> BootTime {
        BootTime(self.now.0)
    }
}

pub type SocketId = usize;

#[derive(Default)]
pub struct Socket {
    /// From the client, and not read yet.
    pub sent: VecDeque<u8>,
    /// From the broker. A client overhears each frame as soon as it is made, however slowly the socket takes it,
    /// so that the model learns of things in the order in which they happened.
    pub overheard: Vec<u8>,
    pub client_end: End,
    /// It takes no more of the broker's output.
    pub is_stalled: bool,
    pub is_hung_up: bool,
    /// Nothing is left of the connection on any shard.
    pub is_forgotten: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum End {
    #[default]
    Open,
    /// The broker can still read all that was sent.
    Closed,
    /// Writes fail too.
    Reset,
}

pub trait Choose: RngExt {
    fn one_of<Item: Copy>(&mut self, items: &[Item]) -> Item {
        *items.choose(self).expect("there is a choice")
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.random_ratio(1, count)
    }
}

impl Choose for Random {}
