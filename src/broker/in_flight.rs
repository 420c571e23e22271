//! What a shard holds only while work is under way, for the simulator to check that none of it leaks.

/// Every field is zero once every socket is read and written, and all mail is answered.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct InFlight {
    /// This counts the bytes of publishes and held frames.
    pub input_credit: usize,
    /// This is the shard's own count of those bytes, plus the input that is not parsed yet.
    pub ingress: usize,
    /// This many connections have not returned all of their delivery window.
    pub delivery_windows: usize,
    /// This counts the bytes of publishes, appends and snapshot chunks that are on their way to other nodes.
    pub send_windows: usize,
    pub dead_letter_credit: usize,
    pub dead_queues: usize,
    pub mail_for_migrating: usize,
}
