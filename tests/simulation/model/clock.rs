//! The model's time. Unlike the machine's, it never goes back, so a message that was due once stays due.

use shardmq::internals::model::Timestamp;

use crate::machine::Machine;

#[derive(Default)]
pub struct Clock {
    pub(super) now: Timestamp,
    /// What the clients hear in this step was decided no earlier than this.
    pub(super) last_read: Timestamp,
    /// The machine's clock has gone back by this many milliseconds in all.
    pub(super) set_back: u64,
}

impl Clock {
    pub fn follow(&mut self, machine: &Machine) {
        self.set_back += self.now.0.saturating_sub(self.convert(machine.now).0);
        self.now = self.convert(machine.now);
        self.last_read = self.convert(machine.last_read);
    }

    /// The machine's clock shows `time` no earlier than this.
    pub(super) fn convert(&self, time: Timestamp) -> Timestamp {
        Timestamp(time.0 + self.set_back)
    }
}
