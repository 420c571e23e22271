//! A shard's turn, as in `src/server/shard_loop.rs`, but in stages between which other threads may run.

use std::{
    collections::{BTreeMap, VecDeque},
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use rand::RngExt;
use shardmq::internals::{
    broker::Shard,
    catalog::Catalog,
    model::{BootTime, ConnectionId, Timestamp},
    protocol::amqp091::{Interest, SocketAddresses},
};

use super::mail::{Envelope, Letter, Outgoing};
use crate::{
    machine::{Choose, End, Machine, Socket, SocketId},
    plant::Plant,
};

pub struct ShardLoop {
    pub shard: Shard,
    pub inbox: VecDeque<Envelope>,
    attachments: BTreeMap<ConnectionId, Attachment>,
    stage: Stage,
    now: Timestamp,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Gathering,
    Flushing,
    Stopped,
}

/// Ties a session to its socket, for as long as the session lasts.
pub struct Attachment {
    socket: SocketId,
    is_connected: bool,
    is_paused: bool,
    awaits_room: bool,
    /// How much of the session's output the client knows already.
    overheard: usize,
}

impl Attachment {
    fn is_ready(&self, socket: &Socket) -> bool {
        let is_readable = !self.is_paused && (!socket.sent.is_empty() || socket.client_end != End::Open);
        let is_writable = self.awaits_room && (!socket.is_stalled || socket.client_end == End::Reset);
        self.is_connected && (is_readable || is_writable)
    }
}

impl ShardLoop {
    pub fn new(shard: Shard) -> Self {
        Self {
            shard,
            inbox: VecDeque::new(),
            attachments: BTreeMap::new(),
            stage: Stage::Waiting,
            now: Timestamp::default(),
        }
    }

    pub fn has_stopped(&self) -> bool {
        self.stage == Stage::Stopped
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.shard.deadline().filter(|_| !self.has_stopped())
    }

    /// It sleeps exactly when the real one would, so that a missing wake-up shows.
    pub fn is_ready(&self, machine: &Machine) -> bool {
        match self.stage {
            Stage::Waiting => {
                !self.inbox.is_empty()
                    || self.attachments.values().any(|it| it.is_ready(&machine.sockets[it.socket]))
                    || self.deadline().is_some_and(|deadline| deadline <= machine.now)
            }
            Stage::Gathering | Stage::Flushing => true,
            Stage::Stopped => false,
        }
    }

    pub fn step(&mut self, catalog: &Arc<Catalog>, machine: &mut Machine, outgoing: &mut Outgoing) {
        if self.stage != Stage::Flushing {
            self.now = machine.now;
            self.shard.observe(machine.now, catalog);
            let is_stopped = machine.plant == Some(Plant::EndlessLease);
            self.shard.check_lease(|| if is_stopped { BootTime::default() } else { machine.boot_time() });
        }
        machine.last_read = self.now;
        match self.stage {
            Stage::Waiting => self.read_inbox(machine, outgoing),
            Stage::Gathering => self.read_sockets_and_work(machine, outgoing),
            Stage::Flushing => self.flush(machine, outgoing),
            Stage::Stopped => {}
        }
    }

    fn read_inbox(&mut self, machine: &mut Machine, outgoing: &mut Outgoing) {
        for _ in 0..machine.random.one_of(&[1, 3, 256, 256]) {
            match self.inbox.pop_front() {
                Some(Envelope::Batch(batch)) => {
                    let mut batches = vec![batch];
                    while machine.random.one_in(2)
                        && let Some(Envelope::Batch(next)) =
                            self.inbox.pop_front_if(|next| matches!(next, Envelope::Batch(_)))
                    {
                        batches.push(next);
                    }
                    self.shard.receive_batches(batches);
                }
                Some(Envelope::Report(report)) => self.shard.receive_report(report),
                Some(Envelope::Peer(event)) => self.shard.receive_peer_event(event),
                Some(Envelope::Alarm(reason)) => self.shard.set_alarm(reason),
                Some(Envelope::DiskSpace(space)) => self.shard.set_disk_space(space),
                Some(Envelope::Connection(socket)) => self.adopt(socket),
                Some(Envelope::MigratingConnection(migrating, attachment)) => {
                    machine.coverage.count("connection moved");
                    self.attachments.insert(migrating.id, Attachment { is_paused: false, ..attachment });
                    self.shard.adopt(*migrating);
                }
                Some(Envelope::Close(socket)) => {
                    let id = self.attachments.iter().find(|(_, it)| it.socket == socket).map(|(id, _)| *id);
                    id.into_iter().for_each(|id| drop(self.shard.close(id, "an operator says so")));
                }
                Some(Envelope::CloseConnections) => self.shard.shut_down(),
                Some(Envelope::Stop) => {
                    self.shard.stop();
                    self.stage = Stage::Stopped;
                    return self.submit_disk_work(machine, outgoing);
                }
                None => break,
            }
        }
        self.overhear(machine);
        self.send_migrating(outgoing);
        self.stage = Stage::Gathering;
    }

    fn adopt(&mut self, socket: SocketId) {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, socket as u16));
        let id = self.shard.connect(SocketAddresses { peer: address, local: address, is_tls: false });
        let attachment = Attachment { socket, is_connected: true, is_paused: false, awaits_room: false, overheard: 0 };
        self.attachments.insert(id, attachment);
    }

    fn read_sockets_and_work(&mut self, machine: &mut Machine, outgoing: &mut Outgoing) {
        // A socket may be reported for no reason, or because input has come while it is paused.
        let is_reported = |(_, it): &(_, &Attachment)| {
            it.is_ready(&machine.sockets[it.socket]) || (it.is_connected && machine.random.one_in(4))
        };
        for id in Vec::from_iter(self.attachments.iter().filter(is_reported).map(|(id, _)| *id)) {
            match machine.random.random_range(0..16) {
                0 => continue,
                1..4 => self.work(machine),
                _ => {}
            }
            self.read_socket(id, machine);
        }
        if machine.random.one_in(4) {
            let shards = 0..self.shard.outbox().shard_count();
            self.shard.observe_loads(shards.map(|_| machine.random.one_of(&[0, 0, 0, 100])).collect());
        }
        self.work(machine);
        self.submit_disk_work(machine, outgoing);
        self.send_mail(outgoing);
        self.send_migrating(outgoing);
        self.stage = Stage::Flushing;
    }

    fn work(&mut self, machine: &mut Machine) {
        self.overhear(machine);
        self.shard.work();
        self.overhear(machine);
    }

    fn read_socket(&mut self, id: ConnectionId, machine: &mut Machine) {
        let Some(attachment) = self.attachments.get_mut(&id) else { return };
        let socket = &mut machine.sockets[attachment.socket];
        (attachment.is_paused, attachment.awaits_room) = (self.shard.interest(id) == Interest::Pause, false);
        if attachment.is_paused || (socket.sent.is_empty() && socket.client_end == End::Open) {
            self.shard.touch(id);
        } else if socket.sent.is_empty() {
            self.disconnect(id, machine);
        } else {
            let input = socket.sent.as_slices().0;
            let input = &input[..input.len().min(self.shard.input_size_max(id))];
            let size =
                if machine.random.one_in(4) { machine.random.random_range(1..=input.len()) } else { input.len() };
            self.shard.receive(id, &input[..size]);
            socket.sent.drain(..size);
        }
    }

    fn flush(&mut self, machine: &mut Machine, outgoing: &mut Outgoing) {
        let mut touched = Vec::new();
        self.shard.take_touched(&mut touched);
        touched.into_iter().for_each(|id| self.flush_socket(id, machine));
        self.overhear(machine);
        self.send_mail(outgoing);
        self.stage = Stage::Waiting;
    }

    fn flush_socket(&mut self, id: ConnectionId, machine: &mut Machine) {
        let (Some(attachment), Some(output)) = (self.attachments.get_mut(&id), self.shard.output(id)) else { return };
        let socket = &mut machine.sockets[attachment.socket];
        let has_failed = attachment.is_connected && socket.client_end == End::Reset && !output.is_empty();
        let size = match has_failed || socket.is_stalled || !attachment.is_connected {
            true => 0,
            false if machine.random.one_in(8) => machine.random.random_range(0..=output.len()),
            false => output.len(),
        };
        if size > 0 {
            output.consume(size);
        }
        (attachment.overheard, attachment.awaits_room) = (attachment.overheard - size, !output.is_empty());
        self.shard.wrote(id, size);
        match self.shard.interest(id) {
            _ if self.shard.output(id).is_none() => {
                (socket.is_hung_up, socket.is_forgotten) = (true, true);
                self.attachments.remove(&id);
            }
            _ if has_failed => self.disconnect(id, machine),
            Interest::HangUp => attachment.is_connected = false,
            interest => {
                attachment.is_paused = interest == Interest::Pause;
                machine.coverage.count_if(attachment.is_paused && !socket.sent.is_empty(), "input paused");
            }
        }
    }

    fn disconnect(&mut self, id: ConnectionId, machine: &mut Machine) {
        self.overhear(machine);
        self.attachments.entry(id).and_modify(|attachment| attachment.is_connected = false);
        self.shard.disconnected(id, None);
    }

    /// Call it before anything that may make a session throw its output away.
    fn overhear(&mut self, machine: &mut Machine) {
        for (&id, attachment) in &mut self.attachments {
            let (socket, interest) = (&mut machine.sockets[attachment.socket], self.shard.interest(id));
            let Some(output) = self.shard.output(id) else { continue };
            socket.is_hung_up |= interest == Interest::HangUp;
            let mut known = std::mem::replace(&mut attachment.overheard, output.len());
            if known < output.len() {
                for slice in output.slices() {
                    socket.overheard.extend_from_slice(&slice[known.min(slice.len())..]);
                    known = known.saturating_sub(slice.len());
                }
            }
        }
    }

    fn send_migrating(&mut self, outgoing: &mut Outgoing) {
        outgoing.add(self.shard.take_migrating().into_iter().map(|migrating| {
            let attachment = self.attachments.remove(&migrating.id).expect("every session has one");
            Letter::ToShard(migrating.to, Envelope::MigratingConnection(Box::new(migrating), attachment))
        }));
    }

    fn submit_disk_work(&mut self, machine: &Machine, outgoing: &mut Outgoing) {
        outgoing.add_disk_work(self.shard.outbox().shard(), self.shard.store(), machine.now);
    }

    fn send_mail(&mut self, outgoing: &mut Outgoing) {
        outgoing.add_mail(self.shard.outbox());
        outgoing.add(self.shard.peers().into_iter().flat_map(|peers| peers.take_packets()).map(Letter::Packet));
        outgoing.add(self.shard.take_failure().map(Letter::Failure));
    }
}
