//! Moves a connection to the shard that has most of its traffic, without reordering anything.
//!
//! 1. The session stops, and its shard tells every shard where it is going.
//! 2. Each of those has then carried out all that the session asked of it. It answers, and from then on sends the
//!    session's events to the new shard.
//! 3. With every answer in, nothing more can come to the old shard. The session travels, with the events that came
//!    while it stood still.
//! 4. The new shard hands it those events, and then the ones that it has kept for it.

use std::mem;

use super::Shard;
use crate::{
    mail::{Batch, Move},
    model::{IdMap, SessionId, ShardId},
    session::Session,
};

/// A session on its way. The driver takes its socket along, and has the other shard [`welcome`](Shard::welcome) it.
pub struct Traveller {
    pub id: SessionId,
    pub to: ShardId,
    session: Session,
    mail: Option<Box<Batch>>,
}

#[derive(Default)]
pub(super) struct Moves {
    /// Events for sessions that are about to leave or to arrive.
    pub(super) kept: IdMap<SessionId, Box<Batch>>,
    answers_missing: IdMap<SessionId, usize>,
    travellers: Vec<Traveller>,
}

impl Moves {
    pub(super) fn is_about_to_travel(&self, id: SessionId) -> bool {
        self.travellers.iter().any(|traveller| traveller.id == id)
    }
}

impl Shard {
    /// Call it after mail or work, before any socket is written to.
    pub fn take_travellers(&mut self) -> Vec<Traveller> {
        mem::take(&mut self.moves.travellers)
    }

    pub fn welcome(&mut self, Traveller { id, session, mail, .. }: Traveller) {
        self.sessions.insert(id, session);
        self.load.arrivals += 1;
        // Its mail may hold deliveries that its user has lost the right to.
        if let Some(session) = self.sessions.touch(id) {
            session.review_access(&mut self.context);
        }
        for batch in [mail, self.moves.kept.remove(&id)].into_iter().flatten() {
            self.handle(batch);
        }
        // It has missed whatever either shard told all of its sessions meanwhile.
        let Some(session) = self.sessions.touch(id) else { return };
        session.unblock(&mut self.context);
        if self.is_shutting_down {
            session.force_close(super::SHUTDOWN, self.context.now);
        } else if !self.context.catalog.takes_clients() {
            session.force_close(super::DRAINED, self.context.now);
        }
    }

    pub(super) fn begin_move(&mut self, session: SessionId, to: ShardId) {
        let outbox = &mut self.context.outbox;
        self.moves.answers_missing.insert(session, outbox.shard_count());
        outbox.tell_all(Move::Leaving { session, from: outbox.shard(), to });
    }

    /// Call it after the events and requests of the same batch.
    pub(super) fn follow_move(&mut self, news: Move) {
        let outbox = &mut self.context.outbox;
        match news {
            Move::Leaving { session, from, to } => {
                outbox.redirect(session, Some(to));
                outbox.tell(from, Move::Redirected(session));
            }
            Move::Redirected(id) => {
                let missing = self.moves.answers_missing.remove(&id).expect("only a leaving session gets answers") - 1;
                if missing > 0 {
                    self.moves.answers_missing.insert(id, missing);
                } else {
                    let (session, mail) = (self.sessions.remove(id), self.moves.kept.remove(&id));
                    self.moves.travellers.push(Traveller { id, to: outbox.shard_of(id), session, mail });
                }
            }
            Move::Ended(session) => outbox.redirect(session, None),
        }
    }
}
