//! A shard's sessions, and which of them need attention in this turn.

use std::{mem, time::Duration};

use super::deadlines::Deadlines;
use crate::{
    mail::Move,
    model::{IdMap, SessionId, ShardId, Timestamp, first_serial},
    session::{Context, Endpoints, LoginBudget, Session, Share, Unauthenticated, Wish},
};

/// Of all shards together.
const HANDSHAKES_MAX: usize = 16_384;

#[derive(Default)]
pub(super) struct Sessions {
    all: IdMap<SessionId, Box<Entry>>,
    to_advance: Vec<SessionId>,
    to_flush: Vec<SessionId>,
    deadlines: Deadlines<SessionId>,
    /// Those that have not opened, also while they end.
    handshakes: Unauthenticated<SessionId>,
    opened: u64,
}

struct Entry {
    session: Session,
    in_handshakes: bool,
    /// Goes back when the session opens or is gone.
    handshake_memory: Share,
    in_to_advance: bool,
    in_to_flush: bool,
    /// It does nothing until it has reached its new shard.
    is_leaving: bool,
    scheduled: Option<Timestamp>,
}

impl Sessions {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn any_touched(&self) -> bool {
        !self.to_advance.is_empty()
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.deadlines.earliest()
    }

    pub(super) fn add(&mut self, endpoints: Endpoints, context: &mut Context) -> SessionId {
        context.traffic.churn.connections_opened += 1;
        self.opened += 1;
        let id = SessionId::new(context.outbox.shard(), first_serial(context.catalog.own_node()) + self.opened);
        self.insert(id, Session::new(id, endpoints, context.now));
        self.handshakes.add(id, context.now);
        if self.handshakes.count() > HANDSHAKES_MAX.div_ceil(context.outbox.shard_count())
            && let Some(oldest) = self.handshakes.take_oldest()
        {
            let cause =
                format!("the limit on unfinished handshakes ({HANDSHAKES_MAX}) is reached, and this is the oldest");
            self.evict(oldest, &cause, context.now);
        }
        id
    }

    pub(super) fn begin_handshake(&mut self, id: SessionId, memory: Share, silence: Duration) {
        if let Some(entry) = self.all.get_mut(&id) {
            entry.handshake_memory = memory;
            entry.session.shorten_handshake(silence);
        }
    }

    pub(super) fn drop_slow_handshakes(&mut self, now: Timestamp) {
        for id in self.handshakes.take_slow(now) {
            self.evict(id, LoginBudget::SLOW, now);
        }
    }

    /// Returns false, and counts nothing, once the session has opened.
    pub(super) fn count_handshake_input(&mut self, id: SessionId, size: usize, context: &Context) -> bool {
        if self.get(id).is_none_or(|session| session.has_opened()) {
            return false;
        }
        self.handshakes.count_input(id, size);
        while let Some(largest) = self.handshakes.take_largest(context.pools.login_input_max) {
            self.evict(largest, LoginBudget::LARGE, context.now);
        }
        true
    }

    fn evict(&mut self, id: SessionId, cause: &str, now: Timestamp) {
        // It may have opened in this very turn.
        if let Some(session) = self.touch(id).filter(|session| !session.has_opened()) {
            session.evict(cause, now);
        }
    }

    pub(super) fn insert(&mut self, id: SessionId, session: Session) {
        let in_handshakes = !session.has_opened();
        self.all.insert(
            id,
            Box::new(Entry {
                session,
                in_handshakes,
                handshake_memory: Share::default(),
                in_to_advance: false,
                in_to_flush: false,
                is_leaving: false,
                scheduled: None,
            }),
        );
        self.touch(id);
    }

    pub(super) fn remove(&mut self, id: SessionId) -> Session {
        self.all.remove(&id).expect("a leaving session does not end").session
    }

    pub(super) fn wish(&self, id: SessionId) -> Wish {
        self.all
            .get(&id)
            .map_or(Wish::HangUp, |entry| if entry.is_leaving { Wish::Pause } else { entry.session.wish() })
    }

    pub(super) fn ids(&self) -> Vec<SessionId> {
        self.all.keys().copied().collect()
    }

    pub(super) fn get(&mut self, id: SessionId) -> Option<&mut Session> {
        self.all.get_mut(&id).map(|entry| &mut entry.session)
    }

    /// Gives a session to change. It will be advanced and flushed. None also for one that is leaving.
    #[inline]
    pub(super) fn touch(&mut self, id: SessionId) -> Option<&mut Session> {
        let entry = self.all.get_mut(&id).filter(|entry| !entry.is_leaving)?;
        if !mem::replace(&mut entry.in_to_advance, true) {
            self.to_advance.push(id);
        }
        Some(&mut entry.session)
    }

    pub(super) fn tick(&mut self, context: &mut Context) {
        while let Some(id) = self.deadlines.take_due(context.now) {
            if let Some(entry) = self.all.get_mut(&id) {
                entry.scheduled = None;
                entry.session.tick(context);
            }
            self.touch(id);
        }
    }

    pub(super) fn touch_all(&mut self, mut change: impl FnMut(&mut Session)) {
        for id in self.ids() {
            self.touch(id).into_iter().for_each(&mut change);
        }
    }

    pub(super) fn advance(&mut self, context: &mut Context) {
        for id in self.to_advance.drain(..) {
            let Some(entry) = self.all.get_mut(&id) else { continue };
            entry.in_to_advance = false;
            entry.session.advance(context);
            if !mem::replace(&mut entry.in_to_flush, true) {
                self.to_flush.push(id);
            }
        }
    }

    pub(super) fn take_touched(&mut self, ids: &mut Vec<SessionId>) {
        ids.clear();
        mem::swap(ids, &mut self.to_flush);
    }

    /// Gives the shard that the session now leaves for, if it does.
    pub(super) fn wrote(&mut self, id: SessionId, size: usize, context: &mut Context) -> Option<ShardId> {
        let entry = self.all.get_mut(&id)?;
        entry.in_to_flush = false;
        let has_work = entry.session.wrote(size, context);
        if entry.in_handshakes && (entry.session.has_opened() || entry.session.has_ended()) {
            entry.in_handshakes = false;
            entry.handshake_memory = Share::default();
            self.handshakes.remove(id);
        } else if entry.in_handshakes && size > 0 && entry.session.is_in_handshake() {
            self.handshakes.begin_step(id, context.now);
        }
        if entry.session.has_ended() {
            entry.session.leave_shard(context);
            self.deadlines.cancel(id, entry.scheduled);
            self.all.remove(&id);
            context.traffic.churn.connections_closed += 1;
            if context.outbox.moved_to(id).is_some() {
                context.outbox.redirect(id, None);
                context.outbox.tell_all(Move::Ended(id));
            }
            return None;
        }
        if !has_work
            && !entry.in_to_advance
            && let Some(shard) = entry.session.better_shard(context)
        {
            entry.is_leaving = true;
            entry.session.leave_shard(context);
            self.deadlines.cancel(id, entry.scheduled.take());
            return Some(shard);
        }
        self.deadlines.schedule(id, &mut entry.scheduled, entry.session.deadline());
        if has_work {
            self.touch(id);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rand::{SeedableRng, rngs::StdRng};
    use shardmq_shards::Placement;

    use super::*;
    use crate::{catalog::Catalog, mail::Outbox, session::Settings};

    fn one_of_four_shards() -> (Sessions, Context, Endpoints) {
        let (catalog, outbox) = (Arc::new(Catalog::new(Placement::new(4))), Outbox::new(0, 4));
        let context = Context::new(catalog, outbox, Settings::default(), StdRng::seed_from_u64(0));
        let address = ([127, 0, 0, 1], 1).into();
        (Sessions::default(), context, Endpoints { peer: address, local: address, is_tls: false })
    }

    #[test]
    fn each_step_of_a_handshake_has_its_own_time() {
        let (mut sessions, mut context, endpoints) = one_of_four_shards();
        let (stuck, distant) = (sessions.add(endpoints, &mut context), sessions.add(endpoints, &mut context));
        context.now = context.now + LoginBudget::PATIENCE / 2;
        sessions.touch(distant).unwrap().receive(b"AMQP\0\0\x09\x01", &mut context);
        let size = sessions.get(distant).unwrap().output().len();
        sessions.wrote(distant, size, &mut context);
        sessions.wrote(stuck, 0, &mut context);

        sessions.drop_slow_handshakes(context.now + LoginBudget::PATIENCE / 2);
        assert!(sessions.wish(stuck) == Wish::HangUp && sessions.wish(distant) == Wish::Read);
        sessions.drop_slow_handshakes(context.now + LoginBudget::PATIENCE);
        assert!(sessions.wish(distant) == Wish::HangUp);
    }

    #[test]
    fn handshake_beyond_the_limit_displaces_the_oldest() {
        let (mut sessions, mut context, endpoints) = one_of_four_shards();
        let ids: Vec<_> = (0..HANDSHAKES_MAX / 4 + 2).map(|_| sessions.add(endpoints, &mut context)).collect();
        let dropped: Vec<_> = ids.iter().copied().filter(|id| sessions.wish(*id) == Wish::HangUp).collect();
        assert_eq!(dropped, ids[..2]);
    }
}
