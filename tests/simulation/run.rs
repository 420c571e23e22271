//! A broker together with its clients, from its start to its end.

use std::{sync::Arc, time::Duration};

use rand::RngExt;
use shardmq::internals::amqp::ReplyCode;

use crate::{
    clients::{Channel, Clients, Connection, Mode, Request, Wire},
    machine::{Machine, Socket, SocketId},
    model::Model,
    process::{CatalogFile, Envelope, Process},
};

/// No honest piece of work takes nearly this many.
const STEPS_MAX: usize = 100_000;
/// Enough for every connection to close.
pub const PATIENT_GRACE: usize = 10_000;

/// A channel, by its socket and its number.
pub type Line = (SocketId, u16);

pub struct Run<'a> {
    pub machine: &'a mut Machine,
    pub model: &'a mut Model,
    pub process: Process,
    pub clients: Clients,
}

impl Run<'_> {
    pub fn connect(&mut self, has_heartbeat: bool) -> SocketId {
        let (socket, shard) =
            (self.machine.sockets.len(), self.machine.random.random_range(0..self.process.shard_count()));
        self.machine.sockets.push(Socket::default());
        self.clients.connections.insert(socket, Connection::open(socket, has_heartbeat));
        self.process.send(shard, Envelope::Connection(socket));
        socket
    }

    pub fn open_channel(&mut self, socket: SocketId, mode: Mode) -> Line {
        (socket, self.clients.connections.get_mut(&socket).unwrap().open_channel(mode, self.model))
    }

    pub fn channel(&mut self, (socket, number): Line) -> (&mut Channel, Wire<'_>) {
        self.model.clock.follow(self.machine);
        self.clients.connections.get_mut(&socket).unwrap().channel(number, self.model)
    }

    pub fn ask(&mut self, line: Line, request: Request) {
        let (channel, mut wire) = self.channel(line);
        channel.ask(request, &mut wire);
    }

    /// Lets one of the broker's threads take a step. Returns whether any could.
    pub fn step(&mut self) -> bool {
        for (socket, connection) in &mut self.clients.connections {
            connection.flush(&mut self.machine.sockets[*socket]);
            if let Some(plant) = self.machine.plant {
                plant.tamper_with_input(&mut self.machine.sockets[*socket].sent);
            }
        }
        let catalog = self.process.catalog().clone();
        self.model.clock.follow(self.machine);
        if self.machine.disk.has_halted() || !self.process.step(self.machine) {
            return false;
        }
        if !Arc::ptr_eq(&catalog, self.process.catalog()) {
            self.model.follow_catalog(self.process.catalog());
            self.model.stored_queues = self.process.writer.file.queues();
        }
        if self.process.writer.has_ever_failed {
            self.expect_closes(ReplyCode::InternalError);
        }
        self.clients.listen(self.machine, self.model);
        true
    }

    pub fn take_steps(&mut self, count: usize) {
        (0..count).take_while(|_| self.step()).for_each(drop);
    }

    /// Does all that needs no time to pass.
    pub fn catch_up(&mut self) {
        require!((0..STEPS_MAX).any(|_| !self.step()), Stuck, "the broker is busy without end");
    }

    /// Lets time pass, with every thread on time.
    pub fn wait(&mut self, time: Duration) {
        let end = self.machine.now + time;
        self.catch_up();
        while self.machine.now < end && !self.machine.disk.has_halted() {
            self.machine.now = self.process.deadline(self.machine).map_or(end, |deadline| deadline.min(end));
            self.catch_up();
        }
    }

    /// As on SIGTERM, with a grace of this many steps. Gives what the next run finds of the catalog.
    pub fn stop(mut self, grace: usize) -> CatalogFile {
        self.expect_closes(ReplyCode::ConnectionForced);
        self.process.send_to_all(|| Envelope::CloseConnections);
        self.take_steps(grace);
        let have_all_closed = self.clients.connections.is_empty();
        self.process.send_to_all(|| Envelope::Stop);
        self.catch_up();
        self.process.writer.check_file();
        self.clients.abandon(self.model);
        let (file, is_orderly) =
            (self.process.writer.file.clone(), have_all_closed && self.process.writer.retry_at.is_none());
        if self.process.have_shards_stopped() && self.process.close_journals(self.machine).is_ok() && is_orderly {
            self.machine.coverage.count("clean stop");
            self.model.stopped_cleanly();
        }
        file
    }

    /// Gives what the next run finds of the catalog.
    pub fn kill(self) -> CatalogFile {
        self.machine.coverage.count("kill");
        self.process.writer.check_file();
        self.clients.abandon(self.model);
        self.process.writer.file
    }

    fn expect_closes(&mut self, code: ReplyCode) {
        let unwarned = self.clients.connections.values_mut().filter(|it| !it.causes.contains(&code));
        unwarned.for_each(|connection| connection.causes.push(code));
    }
}
