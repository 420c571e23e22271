//! What a shard holds only while work is under way, for the simulator to check that none of it leaks.

use super::Shard;

/// Every field is zero once every socket is read and written, and all mail is answered.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct InFlight {
    /// Bytes of publishes and held frames.
    pub input_credit: usize,
    /// The shard's own count of those, with input that is not parsed yet.
    pub ingress: usize,
    /// Connections that have not given all of their window for deliveries back.
    pub delivery_windows: usize,
    pub dead_letter_credit: usize,
    pub dead_queues: usize,
    pub mail_for_migrating: usize,
}

impl Shard {
    pub fn in_flight(&mut self) -> InFlight {
        let connections = self.connections.ids().into_iter();
        InFlight {
            input_credit: connections.filter_map(|id| Some(self.connections.get(id)?.credit_in_use())).sum(),
            ingress: self.context.ingress(),
            mail_for_migrating: self.moves.kept.len(),
            ..self.queues.in_flight()
        }
    }
}
