//! A shard's connections, and which of them need attention in this turn.

use std::{mem, time::Duration};

use super::{balancer::Shedding, deadlines::Deadlines};
use crate::{
    mail::{Move, Outbox},
    model::{ConnectionId, IdMap, ShardId, Timestamp, first_serial},
    protocol::amqp091::{Connection, Context, Interest, LoginBudget, Reservation, SocketAddresses, Unauthenticated},
};

/// All shards together allow this many unfinished handshakes.
const HANDSHAKES_MAX: usize = 16_384;
/// A read or a write takes about as much CPU time as this many bytes of messages.
const WORK_PER_CALL: u64 = 4096;

/// The connection is on this shard, or on its way there.
pub struct OnOtherShard(pub ShardId);

#[derive(Default)]
pub(super) struct Connections {
    all: IdMap<ConnectionId, Box<Entry>>,
    to_advance: Vec<ConnectionId>,
    to_flush: Vec<ConnectionId>,
    deadlines: Deadlines<ConnectionId>,
    /// These connections have not opened. They stay here while they end.
    handshakes: Unauthenticated<ConnectionId>,
    opened: u64,
}

struct Entry {
    connection: Connection,
    in_handshakes: bool,
    /// This is released when the connection opens or is gone.
    handshake_memory: Reservation,
    in_to_advance: bool,
    in_to_flush: bool,
    /// It does nothing until it has reached its new shard.
    is_leaving: bool,
    scheduled: Option<Timestamp>,
    /// This estimates its CPU time, in bytes, since the last [`Connections::reset_work`].
    work: u64,
}

impl Connections {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn any_touched(&self) -> bool {
        !self.to_advance.is_empty()
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.deadlines.earliest()
    }

    pub(super) fn add(&mut self, addresses: SocketAddresses, context: &mut Context) -> ConnectionId {
        context.traffic.churn.connections_opened += 1;
        self.opened += 1;
        let id = ConnectionId::new(context.outbox.shard(), first_serial(context.catalog.own_node()) + self.opened);
        self.insert(id, Connection::new(id, addresses, context.now));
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

    pub(super) fn begin_handshake(&mut self, id: ConnectionId, memory: Reservation, silence: Duration) {
        if let Some(entry) = self.all.get_mut(&id) {
            entry.handshake_memory = memory;
            entry.connection.shorten_handshake(silence);
        }
    }

    pub(super) fn drop_slow_handshakes(&mut self, now: Timestamp) {
        for id in self.handshakes.take_slow(now) {
            self.evict(id, LoginBudget::SLOW, now);
        }
    }

    /// Returns false, and counts nothing, once the connection has opened.
    pub(super) fn count_handshake_input(&mut self, id: ConnectionId, size: usize, context: &Context) -> bool {
        if self.get(id).is_none_or(|connection| connection.has_opened()) {
            return false;
        }
        self.handshakes.count_input(id, size);
        while let Some(largest) = self.handshakes.take_largest(context.pools.login_input_max) {
            self.evict(largest, LoginBudget::LARGE, context.now);
        }
        true
    }

    fn evict(&mut self, id: ConnectionId, cause: &str, now: Timestamp) {
        // It may have opened in this very turn.
        if let Some(connection) = self.touch(id).filter(|connection| !connection.has_opened()) {
            connection.evict(cause, now);
        }
    }

    pub(super) fn insert(&mut self, id: ConnectionId, connection: Connection) {
        let in_handshakes = !connection.has_opened();
        self.all.insert(
            id,
            Box::new(Entry {
                connection,
                in_handshakes,
                handshake_memory: Reservation::default(),
                in_to_advance: false,
                in_to_flush: false,
                is_leaving: false,
                scheduled: None,
                work: 0,
            }),
        );
        self.touch(id);
    }

    pub(super) fn remove(&mut self, id: ConnectionId) -> Connection {
        self.all.remove(&id).expect("a leaving connection does not end").connection
    }

    pub(super) fn interest(&self, id: ConnectionId) -> Interest {
        self.all.get(&id).map_or(Interest::HangUp, |entry| {
            if entry.is_leaving { Interest::Pause } else { entry.connection.interest() }
        })
    }

    pub(super) fn has_quota(&self, id: ConnectionId) -> bool {
        self.all.get(&id).is_some_and(|entry| entry.connection.has_quota())
    }

    pub(super) fn ids(&self) -> Vec<ConnectionId> {
        self.all.keys().copied().collect()
    }

    pub(super) fn get(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.all.get_mut(&id).map(|entry| &mut entry.connection)
    }

    /// Returns the connections that this shard accepted, wherever they are now, so each is on exactly one shard's list.
    pub(super) fn accepted_here(&self, outbox: &Outbox) -> Vec<ConnectionId> {
        let stayed = self.all.keys().copied().filter(|id| outbox.moved_to(*id).is_none());
        stayed.chain(outbox.moved_connections().filter(|id| id.shard() == outbox.shard())).collect()
    }

    pub(super) fn find(&mut self, id: ConnectionId, outbox: &Outbox) -> Result<Option<&mut Connection>, OnOtherShard> {
        match (self.get(id), outbox.moved_to(id)) {
            (None, Some(shard)) => Err(OnOtherShard(shard)),
            (connection, _) => Ok(connection),
        }
    }

    /// Returns a connection to change, and marks it to be advanced and flushed. A leaving connection counts as absent.
    #[inline]
    pub(super) fn touch(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.touch_entry(id).map(|entry| &mut entry.connection)
    }

    pub(super) fn receive(&mut self, id: ConnectionId, input: &[u8], context: &mut Context) {
        if let Some(entry) = self.touch_entry(id) {
            entry.work += WORK_PER_CALL + input.len() as u64;
            entry.connection.receive(input, context);
        }
    }

    pub(super) fn reset_work(&mut self) {
        for entry in self.all.values_mut() {
            entry.work = 0;
        }
    }

    /// Each chosen connection leaves at the end of one of its next turns.
    pub(super) fn shed(&mut self, shedding: Shedding, now: Timestamp) {
        let total = self.all.values().map(|entry| entry.work).sum();
        let movable = self.all.iter().filter(|(_, entry)| entry.work > 0 && entry.connection.may_be_shed(now));
        for id in shedding.choose(movable.map(|(id, entry)| (entry.work, *id)).collect(), total) {
            if let Some(connection) = self.touch(id) {
                connection.shed_to(shedding.to);
            }
        }
    }

    #[inline]
    fn touch_entry(&mut self, id: ConnectionId) -> Option<&mut Entry> {
        let entry = self.all.get_mut(&id).filter(|entry| !entry.is_leaving)?;
        if !entry.in_to_advance {
            entry.in_to_advance = true;
            self.to_advance.push(id);
        }
        Some(entry)
    }

    pub(super) fn tick(&mut self, context: &mut Context) {
        while let Some(id) = self.deadlines.take_due(context.now) {
            if let Some(entry) = self.all.get_mut(&id) {
                entry.scheduled = None;
                entry.connection.tick(context);
            }
            self.touch(id);
        }
    }

    pub(super) fn touch_all(&mut self, mut change: impl FnMut(&mut Connection)) {
        for id in self.ids() {
            if let Some(connection) = self.touch(id) {
                change(connection);
            }
        }
    }

    pub(super) fn advance(&mut self, context: &mut Context) {
        for id in self.to_advance.drain(..) {
            let Some(entry) = self.all.get_mut(&id) else { continue };
            entry.in_to_advance = false;
            entry.connection.advance(context);
            if !entry.in_to_flush {
                entry.in_to_flush = true;
                self.to_flush.push(id);
            }
        }
    }

    pub(super) fn take_touched(&mut self, ids: &mut Vec<ConnectionId>) {
        ids.clear();
        mem::swap(ids, &mut self.to_flush);
    }

    /// Returns the shard that the connection must now move to, if there is one.
    pub(super) fn wrote(&mut self, id: ConnectionId, size: usize, context: &mut Context) -> Option<ShardId> {
        let entry = self.all.get_mut(&id)?;
        entry.in_to_flush = false;
        if size > 0 {
            entry.work += WORK_PER_CALL + size as u64;
        }
        let has_work = entry.connection.wrote(size, context);
        if entry.in_handshakes && (entry.connection.has_opened() || entry.connection.has_ended()) {
            entry.in_handshakes = false;
            entry.handshake_memory = Reservation::default();
            self.handshakes.remove(id);
        } else if entry.in_handshakes && size > 0 && entry.connection.is_in_handshake() {
            self.handshakes.begin_step(id, context.now);
        }
        if entry.connection.has_ended() {
            entry.connection.report_end(context);
            entry.connection.leave_shard(context);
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
            && let Some(shard) = entry.connection.better_shard(context)
        {
            entry.is_leaving = true;
            entry.connection.leave_shard(context);
            self.deadlines.cancel(id, entry.scheduled.take());
            return Some(shard);
        }
        self.deadlines.schedule(id, &mut entry.scheduled, entry.connection.deadline());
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
    use crate::{catalog::Catalog, protocol::amqp091::Settings};

    fn one_of_four_shards() -> (Connections, Context, SocketAddresses) {
        let (catalog, outbox) = (Arc::new(Catalog::new(Placement::new(4))), Outbox::new(0, 4));
        let context = Context::new(catalog, outbox, Settings::default(), StdRng::seed_from_u64(0));
        let address = ([127, 0, 0, 1], 1).into();
        (Connections::default(), context, SocketAddresses { peer: address, local: address, is_tls: false })
    }

    #[test]
    fn each_step_of_a_handshake_has_its_own_time() {
        let (mut connections, mut context, addresses) = one_of_four_shards();
        let (stuck, distant) = (connections.add(addresses, &mut context), connections.add(addresses, &mut context));
        context.now = context.now + LoginBudget::SLOW_AFTER / 2;
        connections.touch(distant).unwrap().receive(b"AMQP\0\0\x09\x01", &mut context);
        let size = connections.get(distant).unwrap().output().len();
        connections.wrote(distant, size, &mut context);
        connections.wrote(stuck, 0, &mut context);

        connections.drop_slow_handshakes(context.now + LoginBudget::SLOW_AFTER / 2);
        assert!(connections.interest(stuck) == Interest::HangUp && connections.interest(distant) == Interest::Read);
        connections.drop_slow_handshakes(context.now + LoginBudget::SLOW_AFTER);
        assert!(connections.interest(distant) == Interest::HangUp);
    }

    #[test]
    fn handshake_beyond_the_limit_displaces_the_oldest() {
        let (mut connections, mut context, addresses) = one_of_four_shards();
        let ids: Vec<_> = (0..HANDSHAKES_MAX / 4 + 2).map(|_| connections.add(addresses, &mut context)).collect();
        let dropped: Vec<_> = ids.iter().copied().filter(|id| connections.interest(*id) == Interest::HangUp).collect();
        assert_eq!(dropped, ids[..2]);
    }
}
