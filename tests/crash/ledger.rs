//! What clients know of one queue's messages, and so what the broker may deliver next. Messages are numbered
//! in the order of publishing.

pub struct Ledger {
    queue: String,
    messages: Vec<Message>,
    /// The lowest number that the current consumer may still get.
    next: usize,
    counts: Counts,
}

#[derive(Debug, Default)]
pub struct Counts {
    pub published: usize,
    pub confirmed: usize,
    pub delivered: usize,
    pub seen_again: usize,
}

#[derive(Default)]
struct Message {
    is_confirmed: bool,
    is_seen: bool,
    /// Since it was last delivered. The broker may have died before it took note.
    is_acked: bool,
    /// A consumer got a later one in its place, so it must never come back.
    is_gone: bool,
}

impl Ledger {
    pub fn new(queue: &str) -> Self {
        Self { queue: queue.into(), messages: Vec::new(), next: 0, counts: Counts::default() }
    }

    /// Call it before the publish is sent.
    pub fn publishing(&mut self) {
        self.messages.push(Message::default());
    }

    pub fn confirmed(&mut self, number: usize) {
        self.messages[number].is_confirmed = true;
        self.counts.confirmed += 1;
    }

    /// A run of the broker has at most one consumer for the queue, which therefore starts at the front.
    pub fn consuming(&mut self) {
        self.next = 0;
    }

    pub fn delivered(&mut self, number: usize, redelivered: bool) {
        let queue = &self.queue;
        assert!(number < self.messages.len(), "{queue}: message {number} was never published");
        assert!(number >= self.next, "{queue}: message {number} came after {}", self.next - 1);
        let message = &mut self.messages[number];
        assert!(!message.is_gone, "{queue}: message {number} was gone, and came back");
        assert!(redelivered || !message.is_seen, "{queue}: message {number} was seen before, but is not marked");
        self.counts.delivered += 1;
        self.counts.seen_again += usize::from(message.is_seen);
        (message.is_seen, message.is_acked) = (true, false);
        self.pass_over_until(number);
        self.next = number + 1;
    }

    /// Call it before the ack is sent.
    pub fn acking(&mut self, number: usize) {
        self.messages[number].is_acked = true;
    }

    pub fn found_empty(&mut self) {
        self.pass_over_until(self.messages.len());
    }

    pub fn add_to(&self, total: &mut Counts) {
        total.published += self.messages.len();
        total.confirmed += self.counts.confirmed;
        total.delivered += self.counts.delivered;
        total.seen_again += self.counts.seen_again;
    }

    fn pass_over_until(&mut self, end: usize) {
        for (number, message) in (self.next..).zip(&mut self.messages[self.next..end]) {
            assert!(!message.is_confirmed || message.is_acked, "{}: confirmed message {number} is missing", self.queue);
            message.is_gone = true;
        }
    }
}
