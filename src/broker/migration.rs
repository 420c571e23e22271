//! Moves a connection to the shard that has most of its traffic, without reordering anything.
//!
//! 1. The connection stops, and its shard tells every shard where it is going.
//! 2. Each of those has then carried out all that the connection asked of it. It answers, and from then on sends the
//!    connection's events to the new shard.
//! 3. With every answer in, nothing more can come to the old shard. The connection travels, with the events that came
//!    while it stood still.
//! 4. The new shard hands it those events, and then the ones that it has kept for it.

use std::mem;

use super::Shard;
use crate::{
    mail::{Batch, Move},
    model::{ConnectionId, IdMap, ShardId},
    protocol::amqp091::Connection,
};

/// A connection that is moving. The driver takes its socket along, and has the other shard [`adopt`](Shard::adopt) it.
pub struct MigratingConnection {
    pub id: ConnectionId,
    pub to: ShardId,
    connection: Connection,
    mail: Option<Box<Batch>>,
}

#[derive(Default)]
pub(super) struct Migrations {
    /// Events for connections that are about to leave or to arrive.
    pub(super) kept: IdMap<ConnectionId, Box<Batch>>,
    answers_missing: IdMap<ConnectionId, usize>,
    migrating: Vec<MigratingConnection>,
}

impl Migrations {
    pub(super) fn is_about_to_leave(&self, id: ConnectionId) -> bool {
        self.migrating.iter().any(|migrating| migrating.id == id)
    }
}

impl Shard {
    /// Call it after mail or work, before any socket is written to.
    pub fn take_migrating(&mut self) -> Vec<MigratingConnection> {
        mem::take(&mut self.moves.migrating)
    }

    pub fn adopt(&mut self, MigratingConnection { id, connection, mail, .. }: MigratingConnection) {
        self.connections.insert(id, connection);
        self.load.arrivals += 1;
        // Its mail may hold deliveries that its user has lost the right to.
        if let Some(connection) = self.connections.touch(id) {
            connection.review_access(&mut self.context);
        }
        for batch in [mail, self.moves.kept.remove(&id)].into_iter().flatten() {
            self.handle(batch);
        }
        // It has missed whatever either shard told all of its connections meanwhile.
        let Some(connection) = self.connections.touch(id) else { return };
        connection.unblock(&mut self.context);
        if self.is_shutting_down {
            connection.force_close(super::SHUTDOWN, self.context.now);
        } else if !self.context.catalog.takes_clients() {
            connection.force_close(super::DRAINED, self.context.now);
        }
    }

    pub(super) fn begin_move(&mut self, connection: ConnectionId, to: ShardId) {
        let outbox = &mut self.context.outbox;
        self.moves.answers_missing.insert(connection, outbox.shard_count());
        outbox.tell_all(Move::Leaving { connection, from: outbox.shard(), to });
    }

    /// Call it after the events and requests of the same batch.
    pub(super) fn follow_move(&mut self, news: Move) {
        let outbox = &mut self.context.outbox;
        match news {
            Move::Leaving { connection, from, to } => {
                outbox.redirect(connection, Some(to));
                outbox.tell(from, Move::Redirected(connection));
            }
            Move::Redirected(id) => {
                let missing =
                    self.moves.answers_missing.remove(&id).expect("only a leaving connection gets answers") - 1;
                if missing > 0 {
                    self.moves.answers_missing.insert(id, missing);
                } else {
                    let (connection, mail) = (self.connections.remove(id), self.moves.kept.remove(&id));
                    self.moves.migrating.push(MigratingConnection { id, to: outbox.shard_of(id), connection, mail });
                }
            }
            Move::Ended(connection) => outbox.redirect(connection, None),
        }
    }
}
