//! Finds the first deliveries that came after later messages of their publisher.

use std::collections::BTreeMap;

use super::ChannelId;
use crate::{
    message::{Delay, Group, Number},
    topology::Slot,
};

/// Messages that must reach one channel in the order of their numbers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    pub reader: ChannelId,
    pub slot: Slot,
    pub publisher: ChannelId,
    pub priority: Option<u8>,
    pub delay: Option<Delay>,
    pub group: Option<Group>,
}

/// The delivery of a message that nobody had got in an earlier step of this run.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub number: Number,
    pub stream: Stream,
    /// This alone does not make it a repeat, since a restart marks first deliveries too.
    pub is_marked: bool,
}

#[derive(Default)]
pub struct Order {
    latest: BTreeMap<Stream, Number>,
}

impl Order {
    /// Takes all arrivals of one step. Those of one channel are in order, but those of two sockets are not.
    pub fn overtaken(&mut self, arrivals: &[Arrival]) -> Vec<Arrival> {
        let mut overtaken = Vec::new();
        for (_, arrival) in arrivals.iter().enumerate().filter(|(index, _)| !may_be_repeat(arrivals, *index)) {
            let latest = self.latest.entry(arrival.stream).or_default();
            overtaken.extend((arrival.number < *latest).then_some(arrival));
            *latest = arrival.number.max(*latest);
        }
        overtaken
    }
}

fn may_be_repeat(arrivals: &[Arrival], index: usize) -> bool {
    let Arrival { number, stream, is_marked } = arrivals[index];
    let may_precede = |(other_index, other): (usize, &Arrival)| {
        (other.number, other.stream.slot) == (number, stream.slot)
            && (other_index < index || other.stream.reader != stream.reader)
    };
    is_marked && arrivals.iter().enumerate().any(may_precede)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARKED: bool = true;

    fn overtaken(step: &[(ChannelId, Number, bool)]) -> Vec<(ChannelId, Number)> {
        let stream = |reader| Stream { reader, slot: Slot(0), publisher: 0, priority: None, delay: None, group: None };
        let arrival = |&(reader, number, is_marked)| Arrival { number, stream: stream(reader), is_marked };
        let found = Order::default().overtaken(&step.iter().map(arrival).collect::<Vec<_>>());
        found.iter().map(|it| (it.stream.reader, it.number)).collect()
    }

    #[test]
    fn redelivery_that_is_read_before_the_first_delivery_is_not_overtaken() {
        assert_eq!(overtaken(&[(1, 9, !MARKED), (1, 5, MARKED), (2, 5, !MARKED)]), []);
    }

    #[test]
    fn first_delivery_is_judged_even_if_its_redelivery_is_read_before_it() {
        assert_eq!(overtaken(&[(1, 5, MARKED), (2, 9, !MARKED), (2, 5, !MARKED)]), [(2, 5)]);
    }

    #[test]
    fn first_delivery_that_a_restart_has_marked_is_judged_once() {
        assert_eq!(overtaken(&[(1, 9, MARKED), (1, 5, MARKED), (1, 5, MARKED)]), [(1, 5)]);
    }
}
