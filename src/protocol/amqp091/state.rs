//! What a connection's channels share: the output, and the limits on what is in flight.

use std::{cell::OnceCell, sync::Arc};

use smallvec::SmallVec;

use super::{
    affinity::Affinity,
    client::Client,
    context::{CREDIT_MAX, Context},
    limits::FRAME_MAX_MIN,
    output::Output,
    report::{PublishState, SocketAddresses},
    route_sampler::RouteSampler,
    throttle::Throttle,
    usage::Reservations,
};
use crate::{
    amqp::{
        Exception, Outgoing, ShortStr,
        method::{ConnectionBlocked, ConnectionUnblocked},
    },
    catalog::{Catalog, Grants, User},
    model::{ConnectionId, Name, ShardId, Timestamp},
};

/// The limit on the bytes of frames that wait for their channel to finish an operation.
const HELD_MAX: usize = 256 << 10;
/// The limit on unsent returns, confirms and replies. Deliveries must not count, or a client that reads only between
/// its own writes would deadlock.
const REPLIES_MAX: usize = 1 << 20;
/// Queues get their window back once the output is this short, and all but an eighth of the window is written.
const DRAINED_MAX: usize = 128 << 10;

pub(super) struct ConnectionState {
    pub(super) id: ConnectionId,
    pub(super) addresses: SocketAddresses,
    pub(super) vhost: Name,
    pub(super) vhost_id: u64,
    pub(super) user: Arc<User>,
    pub(super) grants: Arc<Grants>,
    /// The `connection_name` among the client's properties.
    pub(super) provided_name: Option<Name>,
    /// This is a copy of the vhost's switch.
    pub(super) is_traced: bool,
    pub(super) route_sampler: RouteSampler,
    /// No delivery's acknowledgement timeout expires before this.
    pub(super) ack_check_at: Option<Timestamp>,
    /// The blocked publishes are tried again at this time.
    pub(super) retry_at: Option<Timestamp>,
    /// This is `None` unless a quota applies.
    pub(super) throttle: Option<Box<Throttle>>,
    /// The connection is ending, so from this time on no publish waits for a quota.
    pub(super) quota_deadline: Timestamp,
    pub(super) channel_max: u16,
    pub(super) wants_cancel_notices: bool,
    pub(super) wants_blocked_notices: bool,
    pub(super) output: Output,
    pub(super) affinity: Affinity,
    pub(super) reservations: Reservations,
    pub(super) credit_used: usize,
    pub(super) held_size: usize,
    /// These channels have publishes for which they have not yet asked for a receipt.
    pub(super) unflushed: Vec<u16>,
    /// Something waits for the output to shrink.
    pub(super) was_congested: bool,
    /// The connection is ending, so its client would never see a delivery.
    pub(super) refuses_deliveries: bool,
    /// The socket is gone, so publishes that an alarm holds up are given up.
    pub(super) is_disconnected: bool,
    pub(super) is_blocked: bool,
    /// Since this time, the client has returned no delivery credit and has made no progress.
    pub(super) stalled_since: Option<Timestamp>,
    client: OnceCell<Arc<Client>>,
    credit: usize,
    held_max: usize,
    owed: SmallVec<[(ShardId, usize); 2]>,
    delivered_size: usize,
}

impl ConnectionState {
    pub(super) fn new(id: ConnectionId, addresses: SocketAddresses) -> Self {
        Self {
            id,
            addresses,
            vhost: Name::default(),
            vhost_id: 0,
            user: Arc::default(),
            grants: Arc::default(),
            provided_name: None,
            is_traced: false,
            route_sampler: RouteSampler::default(),
            ack_check_at: None,
            retry_at: None,
            throttle: None,
            quota_deadline: Timestamp::NEVER,
            channel_max: 0,
            wants_cancel_notices: false,
            wants_blocked_notices: false,
            output: Output::new(FRAME_MAX_MIN),
            affinity: Affinity::NONE,
            reservations: Reservations::default(),
            credit_used: 0,
            held_size: 0,
            unflushed: Vec::new(),
            was_congested: false,
            refuses_deliveries: false,
            is_disconnected: false,
            is_blocked: false,
            stalled_since: None,
            client: OnceCell::new(),
            credit: CREDIT_MAX,
            held_max: HELD_MAX,
            owed: SmallVec::new(),
            delivered_size: 0,
        }
    }

    /// The name under which the HTTP API lists the connection.
    pub(super) fn name(&self) -> String {
        format!("{} -> {}", self.addresses.peer, self.addresses.local)
    }

    /// Call it only once the connection has opened. The description is made at first need, so an idle connection has none.
    #[inline]
    pub(super) fn client(&self) -> &Arc<Client> {
        self.client.get_or_init(|| {
            let provided_name = self.provided_name.clone();
            Arc::new(Client { connection: self.name(), provided_name, user: self.user.name.clone() })
        })
    }

    #[inline]
    pub(super) fn flush_route_sample(&mut self, context: &mut Context) {
        if let Some((queues, count)) = self.route_sampler.take() {
            context.traffic.publishers.add((self.id.0, self.client()), &queues, count, context.now);
        }
    }

    pub(super) fn send(&mut self, channel: u16, method: &impl Outgoing) {
        self.output.method(channel, method);
    }

    #[inline]
    pub(super) fn check_acks_by(&mut self, deadline: Timestamp) {
        self.ack_check_at = Some(self.ack_check_at.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    pub(super) fn retry_publishes_by(&mut self, time: Timestamp) {
        self.retry_at = Some(self.retry_at.map_or(time, |earlier| earlier.min(time)));
    }

    pub(super) fn block(&mut self, reason: &str) {
        let was_blocked = std::mem::replace(&mut self.is_blocked, true);
        if !was_blocked && self.wants_blocked_notices {
            self.send(0, &ConnectionBlocked { reason: ShortStr::truncated(reason) });
        }
    }

    /// Returns whether it was blocked.
    pub(super) fn unblock(&mut self) -> bool {
        if self.is_blocked && self.wants_blocked_notices {
            self.send(0, &ConnectionUnblocked {});
        }
        std::mem::take(&mut self.is_blocked)
    }

    pub(super) fn publish_state(&self, now: Timestamp) -> PublishState {
        match &self.throttle {
            _ if self.is_blocked => PublishState::Blocked,
            Some(throttle) if throttle.is_slowing(now) => PublishState::Flow,
            _ => PublishState::Running,
        }
    }

    #[inline]
    pub(super) fn update_credit(&mut self, context: &Context) {
        self.set_credit(context.credit());
        if self.throttle.is_some() {
            self.held_max = self.held_max.min(context.quota_credit());
        }
    }

    #[inline]
    fn set_credit(&mut self, credit: usize) {
        self.credit = if self.reservations.is_waiting() { 0 } else { credit };
        self.held_max = credit.min(HELD_MAX);
    }

    /// Sets room aside for a frame that will be held, until the next [`update_credit`](Self::update_credit).
    pub(super) fn reserve_held(&mut self, size: usize) {
        self.held_max = self.held_max.saturating_sub(size);
    }

    /// Reserves memory after the half-received message or the transaction of `channel` has grown by `more` bytes.
    #[inline]
    pub(super) fn reserve_assembly(&mut self, channel: u16, more: usize, context: &Context) -> Result<(), Exception> {
        let was_waiting = self.reservations.is_waiting();
        self.reservations.reserve_assembly(channel, more, context)?;
        if !was_waiting && self.reservations.is_waiting() {
            self.set_credit(0);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn update_reservations(&mut self, context: &Context) {
        self.reservations.update(self.credit_used, &self.addresses.peer, context);
    }

    /// Reads the user and its grants from the catalog again, and returns whether they have changed. An error says why
    /// the connection has lost its access.
    pub(super) fn refresh_access(&mut self, catalog: &Catalog) -> Result<bool, String> {
        let Some(vhost) = catalog.vhost(&self.vhost).ok().filter(|vhost| vhost.id == self.vhost_id) else {
            return Err(format!("vhost '{}' is deleted", self.vhost));
        };
        self.is_traced = vhost.is_traced;
        let user = catalog.same_user(&self.user).map_err(|refusal| refusal.detail().to_owned())?;
        let grants = vhost.grants_of(&user.name).cloned().unwrap_or_else(|_| Arc::new(Grants::none(&user.name)));
        if Arc::ptr_eq(user, &self.user) && Arc::ptr_eq(&grants, &self.grants) {
            return Ok(false);
        }
        self.user = user.clone();
        self.grants = grants;
        Ok(true)
    }

    /// Held frames are carried out after a close too, and those that wait for a lease may be newer than the revocation.
    pub(super) fn revoke_grants(&mut self) {
        self.grants = Arc::new(Grants::none(&self.user.name));
    }

    #[inline]
    pub(super) fn takes_input(&self) -> bool {
        self.credit_used < self.credit && self.held_size < self.held_max && !self.is_congested()
    }

    /// Whether held frames keep the socket from being read.
    pub(super) fn holds_too_much(&self) -> bool {
        self.held_size >= self.held_max
    }

    #[inline]
    pub(super) fn credit_left(&self) -> usize {
        self.credit.saturating_sub(self.credit_used)
    }

    /// Whether the client leaves too many replies unread.
    #[inline]
    pub(super) fn is_congested(&self) -> bool {
        self.output.len() > self.delivered_size + REPLIES_MAX
    }

    /// Deliveries that took `cost` of the window on `shard` have added `size` bytes to the output.
    #[inline]
    pub(super) fn add_delivered(&mut self, shard: ShardId, cost: usize, size: usize) {
        self.delivered_size += size;
        match self.owed.iter_mut().find(|(owed_to, _)| *owed_to == shard) {
            Some((_, owed)) => *owed += cost,
            None => self.owed.push((shard, cost)),
        }
    }

    /// Gives the delivery credit to return to each shard, now that the socket has taken `size` bytes.
    pub(super) fn take_drained(&mut self, size: usize, now: Timestamp) -> SmallVec<[(ShardId, usize); 2]> {
        let withholds = self.reservations.withholds_credit;
        if withholds || self.output.len() > DRAINED_MAX.min(self.delivered_size / 8) {
            let has_made_progress = size > 0 && !withholds;
            if has_made_progress || self.stalled_since.is_none() {
                self.stalled_since = Some(now);
            }
            return SmallVec::new();
        }
        self.delivered_size = 0;
        self.stalled_since = None;
        std::mem::take(&mut self.owed)
    }
}
