//! What must be true once the faults stop.

use std::{collections::BTreeSet, time::Duration};

use shardmq::internals::{broker::InFlight, model::QueueAddress, queue::QueueReport};

use crate::{
    clients::{Consumer, Mode, Request, State, Verdict},
    disk::Health,
    machine::End,
    run::{PATIENT_GRACE, Run},
    topology::Slot,
    workload::DELAY_MAX,
};

/// Longer than any retry, alarm or time to live.
const RECOVERY_TIME: Duration = Duration::from_secs(8);
/// A queue that waits for paging may be this late.
const LATENESS_MAX: Duration = Duration::from_millis(100);
/// A connection returns the rest of its delivery window within this time.
const WINDOW_RETURN_TIME: Duration = Duration::from_secs(2);
const ROUNDS_MAX: usize = 1000;
/// A block each for a sync that was due as it began, its checkpoint, the stop, and its last mark.
const EMPTY_JOURNAL_SIZE_MAX: usize = 4 * 4096;

impl Run<'_> {
    /// Ends all faults. Every request must then finish, with the connections still open.
    pub fn come_to_rest(&mut self) {
        trace!("the faults stop");
        self.machine.disk.set_health(Health::Good);
        (self.process.watch.is_low_on_space, self.process.writer.is_file_failing) = (false, false);
        self.machine.sockets.iter_mut().for_each(|socket| socket.is_stalled = false);
        self.wait(RECOVERY_TIME);
        for (socket, connection) in self.clients.connections.iter_mut().filter(|(_, it)| it.state == State::Ending) {
            connection.drop_socket(&mut self.machine.sockets[*socket], End::Closed);
        }
        self.catch_up();

        for (socket, connection) in &self.clients.connections {
            require!(connection.state == State::Open, Stuck, "connection {socket} stays {:?}", connection.state);
        }
        for channel in self.clients.channels() {
            channel.check_all_is_answered();
            self.model.check_replies_came(channel.id);
        }
        require!(self.process.answers_owed_to_operator == 0, Stuck, "an operator gets no answer");
        let others = self.queues().len() + usize::from(self.model.has_delayed_exchange);
        let reply_queues = self.process.catalog().queue_addresses().count() - others;
        let requesters = self.clients.channels().filter(|channel| channel.takes_replies).count();
        require!(reply_queues == requesters, Leftover, "{reply_queues} reply queues for {requesters} channels");
        self.queues().into_iter().for_each(|(slot, address)| self.check_queue(slot, address));
        for index in 0..self.process.shard_count() {
            let mut in_flight = self.process.shard(index).in_flight();
            // Due times and ack time-outs go on bringing deliveries.
            if self.model.time_since_delivery() < WINDOW_RETURN_TIME {
                in_flight.delivery_windows = 0;
            }
            require!(in_flight == InFlight::default(), Leftover, "shard {index} is at rest with {in_flight:?}");
        }
    }

    fn check_queue(&mut self, slot: Slot, address: QueueAddress) {
        let report = self.process.shard(address.shard().into()).report_queue(address).unwrap_or_default();
        let rooms: Vec<_> = self.clients.channels().flat_map(|channel| channel.rooms_for(slot)).collect();
        let held: usize = self.clients.channels().map(|channel| channel.held_from(slot)).sum();
        require!(report.consumers as usize == rooms.len(), Leftover, "{slot:?} has {} consumers", report.consumers);
        let in_time = self.model.held_from(slot).count();
        require!(
            report.unacked as usize <= in_time,
            Stuck,
            "{slot:?} awaits {} acks, of {in_time} held",
            report.unacked
        );
        let is_wanted = match slot.has_single_consumer() {
            true => !rooms.is_empty() && !rooms.contains(&false) && held == 0,
            false => rooms.contains(&true),
        };
        let free = report.ready - report.work.blocked;
        require!(free == 0 || !is_wanted, Stuck, "{slot:?} keeps {free} messages from a consumer");
        self.check_waits(slot, &report);
    }

    /// Each message that is delayed, or that its group blocks, must have a cause to wait.
    fn check_waits(&mut self, slot: Slot, QueueReport { work, .. }: &QueueReport) {
        let is_on_time = work.delayed == 0 || work.next_due.is_some_and(|due| self.machine.now < due + LATENESS_MAX);
        require!(is_on_time, Stuck, "{slot:?} has a message that was due at {:?}", work.next_due);
        let has_room = self.clients.channels().flat_map(|channel| channel.rooms_for(slot)).any(|has_room| has_room);
        for (group, blocked) in work.blocked_groups.iter().filter(|_| has_room) {
            let is_held = self.model.held_from(slot).any(|it| self.model.may_hold_group(it, group.parse().unwrap()));
            let may_be_retried = slot.retry().is_some() && work.delayed > 0;
            require!(is_held || may_be_retried, Stuck, "nothing holds group {group} of {slot:?}, and {blocked} wait");
            self.model.coverage.count("group blocked at rest");
        }
    }

    /// Drains the broker and stops it. Each shard may leave one empty journal.
    pub fn finish(mut self) {
        self.drain();
        let (disk, shard_count) = (self.machine.disk.clone(), self.process.shard_count());
        // A failed write leaves a journal in parts until its next checkpoint.
        let is_in_parts = self.process.has_a_journal_failed();
        self.stop(PATIENT_GRACE);
        let mut files = disk.sizes();
        files.retain(|path, _| !path.starts_with("reserve/"));
        require!(files.remove("clean-stop").is_some(), Storage, "the stop was not clean");
        require!(files.remove("manifest").is_some_and(|size| size <= 128 * files.len()), Leftover, "{files:?}");
        // The next start removes those of earlier runs.
        let markers: Vec<_> = files.extract_if(.., |path, _| path.starts_with("windows/")).collect();
        require!(markers.iter().all(|(_, size)| *size == 0), Leftover, "{markers:?}");
        require!(files.keys().all(|path| path.ends_with(".journal")), Leftover, "{files:?}");
        let journals = BTreeSet::from_iter(files.keys().map(|path| path.rsplit_once('-').map(|(whole, _)| whole)));
        let are_empty = is_in_parts || files.values().all(|size| *size <= EMPTY_JOURNAL_SIZE_MAX);
        require!(journals.len() <= shard_count && are_empty, Leftover, "{files:?}");
    }

    /// Closes every connection, and acknowledges all that is left. The broker must then hold nothing, and sleep.
    fn drain(&mut self) {
        self.come_to_rest();
        self.close_connections();
        self.wait(DELAY_MAX + RECOVERY_TIME);
        let socket = self.connect(false);
        for (slot, _) in self.queues() {
            let line = self.open_channel(socket, Mode::Plain);
            self.ask(
                line,
                Request::Consume(Consumer { ack_timeout: Some(Duration::from_hours(1)), ..Consumer::of(slot) }),
            );
        }
        require!((0..ROUNDS_MAX).any(|_| !self.acknowledge_all()), Stuck, "deliveries never end");
        self.model.check_nothing_is_owed();
        self.close_connections();

        self.wait(RECOVERY_TIME);
        require!(self.process.deadline(self.machine).is_none(), Stuck, "the broker never goes to sleep");
        require!(self.process.pools.used() == [0; 5], Leftover, "the pools have {:?}", self.process.pools.used());
        for index in 0..self.process.shard_count() {
            let shard = self.process.shard(index);
            let left = (shard.store().resident, shard.store().evicting, shard.outbox().moved_connections().count());
            require!(left == (0, 0, 0), Leftover, "shard {index} has {left:?} resident, evicting and moved");
        }
    }

    /// Returns whether there was anything.
    fn acknowledge_all(&mut self) -> bool {
        self.come_to_rest();
        // A group gives one message at a time.
        (0..ROUNDS_MAX).take_while(|_| self.acknowledge_held()).count() > 0
    }

    /// Returns whether there was anything.
    fn acknowledge_held(&mut self) -> bool {
        self.catch_up();
        let mut has_any = false;
        for connection in self.clients.connections.values_mut() {
            for number in Vec::from_iter(connection.channels.keys().copied()) {
                let (channel, mut wire) = connection.channel(number, self.model);
                if let Some(&last) = channel.unsettled_tags().last() {
                    channel.settle(last, true, Verdict::Ack, &mut wire);
                    has_any = true;
                }
            }
        }
        has_any
    }

    fn close_connections(&mut self) {
        self.clients.connections.values_mut().for_each(|connection| connection.close());
        self.come_to_rest();
        for (slot, _) in self.queues() {
            require!(!slot.is_exclusive, Leftover, "{slot:?} has outlived its connection");
        }
    }

    /// Without those behind direct reply-to and the delayed exchange.
    pub fn queues(&self) -> Vec<(Slot, QueueAddress)> {
        let catalog = self.process.catalog();
        let slot_of = |address| Slot::named(catalog.queue(address)?.spec.name.as_bytes());
        catalog.queue_addresses().filter_map(|address| Some((slot_of(address)?, address))).collect()
    }
}
