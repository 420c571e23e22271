//! Moves a connection to the shard that has most of its traffic, without reordering anything.
//!
//! 1. The connection stops, and its shard tells every shard where it is going.
//! 2. Each of those has then carried out all that the connection asked of it. It answers, and from then on sends the
//!    connection's events to the new shard.
//! 3. With every answer in, nothing more can come to the old shard. The connection travels, with the events that came
//!    while it stood still.
//! 4. The new shard hands it those events, and then the ones that it has kept for it.

use std::mem;

use super::connections::Connections;
use crate::{
    mail::{Batch, Move, Outbox},
    model::{ConnectionId, IdMap, ShardId},
    protocol::amqp091::Connection,
};

/// The driver carries this to the new shard together with the socket, and has that shard adopt it.
pub struct MigratingConnection {
    pub id: ConnectionId,
    pub to: ShardId,
    pub(super) connection: Connection,
    pub(super) mail: Option<Box<Batch>>,
}

#[derive(Default)]
pub(super) struct Migrations {
    /// These events are for connections that are about to leave or to arrive.
    held_mail: IdMap<ConnectionId, Box<Batch>>,
    answers_missing: IdMap<ConnectionId, usize>,
    ready: Vec<MigratingConnection>,
}

impl Migrations {
    pub(super) fn begin(&mut self, connection: ConnectionId, to: ShardId, outbox: &mut Outbox) {
        self.answers_missing.insert(connection, outbox.shard_count());
        outbox.tell_all(Move::Leaving { connection, from: outbox.shard(), to });
    }

    /// Call it after the events and requests of the same batch.
    pub(super) fn handle(&mut self, message: Move, connections: &mut Connections, outbox: &mut Outbox) {
        match message {
            Move::Leaving { connection, from, to } => {
                outbox.redirect(connection, Some(to));
                outbox.tell(from, Move::Redirected(connection));
            }
            Move::Redirected(id) => {
                let missing = self.answers_missing.remove(&id).expect("only a leaving connection gets answers") - 1;
                if missing > 0 {
                    self.answers_missing.insert(id, missing);
                } else {
                    let connection = connections.remove(id);
                    let mail = self.take_held_mail(id);
                    self.ready.push(MigratingConnection { id, to: outbox.shard_of(id), connection, mail });
                }
            }
            Move::Ended(connection) => outbox.redirect(connection, None),
        }
    }

    /// Returns the batch that collects the events of a connection while it moves.
    pub(super) fn held_mail(&mut self, id: ConnectionId) -> &mut Batch {
        self.held_mail.entry(id).or_default()
    }

    pub(super) fn take_held_mail(&mut self, id: ConnectionId) -> Option<Box<Batch>> {
        self.held_mail.remove(&id)
    }

    #[cfg(feature = "internals")]
    pub(super) fn held_mail_count(&self) -> usize {
        self.held_mail.len()
    }

    pub(super) fn is_about_to_leave(&self, id: ConnectionId) -> bool {
        self.ready.iter().any(|migrating| migrating.id == id)
    }

    pub(super) fn take_ready(&mut self) -> Vec<MigratingConnection> {
        mem::take(&mut self.ready)
    }
}
