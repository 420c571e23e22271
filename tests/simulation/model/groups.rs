//! Ordered groups: one message of a group is unsettled at a time, and none comes after a later one.

use std::collections::BTreeMap;

use super::{ChannelId, Delivery, Model};
use crate::{
    message::{Delay, Group, Number},
    topology::Slot,
};

/// It covers one run, since a crash may replay a group.
#[derive(Default)]
pub(super) struct Groups {
    /// These are the deliveries of this step.
    arrivals: Vec<Delivery>,
    /// This has the highest number delivered of each publisher's messages with one delay.
    latest: BTreeMap<(Slot, Group, ChannelId, Option<Delay>), Number>,
}

impl Model {
    /// A deleted queue's messages hold no group in the next queue of its name.
    fn group_of(&self, delivery: &Delivery) -> Option<Group> {
        let slot = delivery.reader.slot;
        let is_current = delivery.reader.queue.is_some() && delivery.reader.queue == self.queue_in(slot);
        self.messages[delivery.number].message.group.filter(|_| slot.has_groups() && is_current)
    }

    pub fn may_hold_group(&self, delivery: &Delivery, group: Group) -> bool {
        self.messages[delivery.number].message.group == Some(group)
    }

    pub(super) fn note_group_arrival(&mut self, delivery: Delivery) {
        if self.group_of(&delivery).is_some() {
            self.groups.arrivals.push(delivery);
        }
    }

    /// It waits for the end of the step, because the order of frames on different sockets is unknown.
    pub(super) fn check_groups(&mut self, is_steady: impl Fn(ChannelId) -> bool) {
        let mut passed = Vec::new();
        for arrival in std::mem::take(&mut self.groups.arrivals) {
            let Some(group) = self.group_of(&arrival) else { continue };
            let (slot, now, published) = (arrival.source, self.clock.now, &self.messages[arrival.number]);
            let is_firm = self.holds.get(&arrival.serial).is_some_and(|hold| hold.is_firm(now, &is_steady));
            let rival = self.holds.values().find(|hold| {
                let other = &hold.delivery;
                (other.reader.slot, self.group_of(other)) == (slot, Some(group))
                    && other.number != arrival.number
                    && (other.step < arrival.step || is_firm)
                    && !hold.is_leaving
                    && hold.is_firm(now, &is_steady)
            });
            if let Some(rival) = rival {
                broken!(Group, "{arrival:?} has come while {:?} of its group is unsettled", rival.delivery);
            }
            let stream = (slot, group, published.publisher, published.message.delay);
            let latest = self.groups.latest.get(&stream).copied();
            require!(
                latest <= Some(arrival.number),
                Group,
                "{arrival:?} has come after message {latest:?} of its group"
            );
            self.coverage.count_if(latest.is_some_and(|it| it < arrival.number), "next of a group");
            self.coverage.count_if(latest == Some(arrival.number), "redelivery in a group");
            passed.push((stream, arrival.number));
        }
        for (stream, number) in passed {
            let latest = self.groups.latest.entry(stream).or_default();
            *latest = number.max(*latest);
        }
    }
}
