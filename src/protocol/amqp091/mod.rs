//! One connection and its channels: the protocol's state machine.
//!
//! Bytes go in through [`Connection::receive`], mail through [`Connection::handle_event`] and time through
//! [`Connection::tick`]. After any of them the driver writes the [`Output`], calls [`Connection::wrote`], and does
//! what [`Connection::interest`] says.

mod affinity;
mod channel;
mod ending;
mod errors;
mod handshake;
mod heartbeat;
mod input;
mod login;
mod output;
mod oversized;
mod pool;
mod report;
mod state;
mod traffic;
mod unauthenticated;
mod usage;

use std::{sync::Arc, time::Duration};

use bytes::BytesMut;
use rand::{
    distr::{Alphanumeric, SampleString},
    rngs::StdRng,
};

use self::{
    affinity::Affinity, channel::Channel, ending::Ending, handshake::HandshakeStep, heartbeat::Heartbeat, login::Login,
    state::ConnectionState,
};
pub use self::{
    channel::BODY_SIZE_MAX,
    handshake::{COMPATIBILITY_LEVEL, HANDSHAKE_TIME_LIMIT, Identity, MISSED_HANDSHAKE, PROPERTIES_SIZE_MAX},
    output::Output,
    pool::{Pool, Pools, Reservation},
    report::{ChannelReport, ClientProperties, ConnectionReport, ConsumerReport, SocketAddresses},
    traffic::{Churn, Publishes, Traffic},
    unauthenticated::{LoginBudget, Unauthenticated},
};
use crate::{
    amqp::{Exception, MethodId},
    catalog::{Catalog, Permit, QueueEntry},
    mail::{Event, MessageReader, Outbox, Reply, Request},
    model::{ConnectionId, ConsumerId, Flow, IdMap, Meter, Name, QueueAddress, ShardId, Timestamp, first_serial},
};

/// A tick that comes later than this shows that the broker stood still.
const LATENESS_MAX: Duration = Duration::from_millis(250);
/// After that, the broker has this long to read what its clients sent, before their silence counts against them.
const CATCHING_UP_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub identity: Identity,
    /// How long a delivery may stay unacknowledged, unless its queue or consumer says otherwise.
    pub consumer_timeout: Duration,
    /// How many messages it takes to choose a connection's shard. `None` means that connections never move.
    pub move_after: Option<u64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { identity: Identity::default(), consumer_timeout: Duration::from_mins(30), move_after: Some(200) }
    }
}

/// The state that all of a shard's connections share.
pub struct Context {
    pub now: Timestamp,
    pub catalog: Arc<Catalog>,
    pub outbox: Outbox,
    /// The reason for which publishers are blocked, if they are.
    alarm: Option<&'static str>,
    /// Whether the node has a lease on its catalog. A broker on its own always has.
    has_lease: bool,
    /// This is set during an alarm or without a lease, so that a publish tests only one flag.
    gates_publishes: bool,
    pub traffic: Traffic,
    /// The pools have no limits unless they are replaced before the first connection.
    pub pools: Pools,
    /// The bytes that the shard has read and that no queue has taken in yet.
    ingress: usize,
    settings: Settings,
    random: StdRng,
    consumers_started: u64,
    /// Each publish reuses this buffer for the queues that it is routed to.
    routes: Vec<QueueAddress>,
}

pub struct Connection {
    phase: Phase,
    state: ConnectionState,
    channels: IdMap<u16, Box<Channel>>,
    /// Bytes that were read but not yet acted on: part of a frame, or more when input is paused.
    unread: BytesMut,
    heartbeat: Heartbeat,
    certified_name: Option<Name>,
    login: Option<Box<Login>>,
    /// It has finished its handshake, though it may have ended since.
    has_opened: bool,
    client_properties: Arc<ClientProperties>,
    connected_at: Timestamp,
    /// An open connection counts against the limits of the broker, its vhost and its user.
    permits: Option<(Reservation, [Permit; 2])>,
    /// The bytes that were last added to the shard's `ingress` for this connection.
    ingress: usize,
    /// No deadline expires before this time.
    excused_until: Timestamp,
    meter: Meter,
}

enum Phase {
    Handshake { step: HandshakeStep, deadline: Timestamp },
    Running,
    Ending(Ending),
}

/// What a connection wants done with its socket.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interest {
    Read,
    Pause,
    /// End the stream once the output is written, and read on until the peer ends its own. Closing with
    /// unread input would reset the connection, and the peer might never see why.
    Finish,
    HangUp,
}

/// An exception, and the method that caused it.
struct Fault {
    exception: Exception,
    method: MethodId,
}

impl<Cause: Into<Exception>> From<Cause> for Fault {
    fn from(cause: Cause) -> Self {
        Self { exception: cause.into(), method: MethodId::default() }
    }
}

impl Context {
    pub fn new(catalog: Arc<Catalog>, outbox: Outbox, settings: Settings, random: StdRng) -> Self {
        Self {
            now: Timestamp::default(),
            consumers_started: first_serial(catalog.own_node()),
            catalog,
            outbox,
            alarm: None,
            has_lease: true,
            gates_publishes: false,
            traffic: Traffic::default(),
            pools: Pools::new(u64::MAX, 1),
            ingress: 0,
            settings,
            random,
            routes: Vec::new(),
        }
    }

    pub fn alarm(&self) -> Option<&'static str> {
        self.alarm
    }

    pub fn has_lease(&self) -> bool {
        self.has_lease
    }

    /// Call [`Connection::unblock`] on each connection when an alarm ends or the lease returns.
    pub fn set_gates(&mut self, alarm: Option<&'static str>, has_lease: bool) {
        self.alarm = alarm;
        self.has_lease = has_lease;
        self.gates_publishes = alarm.is_some() || !has_lease;
    }

    /// How much each connection may now publish ahead of its queues.
    #[inline]
    pub fn credit(&self) -> usize {
        state::credit_for(self.pools.ingress_max.saturating_sub(self.ingress))
    }

    #[cfg(feature = "internals")]
    pub fn ingress(&self) -> usize {
        self.ingress
    }

    /// How long a delivery from `queue` may stay unacknowledged, unless its consumer says otherwise.
    fn consumer_timeout(&self, queue: &QueueEntry) -> Duration {
        queue.rules.settings.consumer_timeout.unwrap_or(self.settings.consumer_timeout)
    }

    fn generate_name(&mut self, prefix: &str) -> Name {
        format!("{prefix}{}", Alphanumeric.sample_string(&mut self.random, 22)).as_str().into()
    }

    fn next_consumer_id(&mut self) -> ConsumerId {
        self.consumers_started += 1;
        ConsumerId::new(self.outbox.shard(), self.consumers_started)
    }
}

impl Connection {
    pub fn new(id: ConnectionId, addresses: SocketAddresses, now: Timestamp) -> Self {
        Self {
            phase: Phase::Handshake { step: HandshakeStep::Header, deadline: now + HANDSHAKE_TIME_LIMIT },
            state: ConnectionState::new(id, addresses),
            channels: IdMap::default(),
            unread: BytesMut::new(),
            heartbeat: Heartbeat::default(),
            certified_name: None,
            login: None,
            has_opened: false,
            client_properties: Arc::default(),
            connected_at: now,
            permits: None,
            ingress: 0,
            excused_until: Timestamp::default(),
            meter: Meter::default(),
        }
    }

    pub fn handle_event(&mut self, number: u16, event: Event, messages: &mut MessageReader<'_>, context: &mut Context) {
        let Some(channel) = self.channels.get_mut(&number) else {
            return match self.login.take() {
                Some(login) => self.finish_login(*login, matches!(event, Event::Reply(Reply::Done)), context.now),
                None => self.queue_deleted(),
            };
        };
        let is_delivery = matches!(event, Event::Deliver(_));
        let result = channel.handle_event(event, messages, &mut self.state, context);
        // A delivery cannot fail, and ends no wait.
        if !is_delivery {
            self.finish_step(number, result, context);
        }
    }

    /// Does the work that the last calls have made possible. Call it once after any number of them.
    pub fn advance(&mut self, context: &mut Context) {
        self.state.update_reservations(context);
        self.state.set_credit(context.credit());
        self.read_unread(context);
        self.advance_ending(context);
        for number in self.state.unflushed.drain(..) {
            if let Some(channel) = self.channels.get_mut(&number) {
                channel.flush(context);
            }
        }
        self.count_ingress(self.state.credit_used + self.state.held_size + self.unread.len(), context);
    }

    /// Call it when the connection has ended, or is about to move.
    pub fn leave_shard(&mut self, context: &mut Context) {
        self.count_ingress(0, context);
    }

    /// Retries the blocked publishes, after an alarm has ended or the lease has returned.
    pub fn unblock(&mut self, context: &mut Context) {
        // During an alarm, only publishes that have outlasted their client can go on.
        let may_go_on = context.alarm.is_none() || self.state.is_disconnected;
        if !may_go_on {
            return;
        }
        let was_blocked = self.state.unblock();
        if was_blocked {
            self.advance_channels(context);
        }
    }

    pub fn output(&mut self) -> &mut Output {
        &mut self.state.output
    }

    /// The socket took `size` bytes of the output. Returns whether there is now work for `advance`.
    pub fn wrote(&mut self, size: usize, context: &mut Context) -> bool {
        if size > 0 {
            self.heartbeat.sent(context.now);
            self.count_bytes(Flow::BytesOut, size, context);
            if self.state.is_congested() {
                // Its input is paused, so taking output is the only sign of life that it can give.
                self.heartbeat.received(context.now);
            }
        }
        self.state.update_reservations(context);
        for (shard, cost) in self.state.take_drained(size, context.now) {
            context.outbox.request(shard, Request::Drained { connection: self.state.id, cost });
        }
        let is_congested = self.state.is_congested();
        let was_congested = std::mem::replace(&mut self.state.was_congested, is_congested);
        if !was_congested || is_congested {
            return false;
        }
        self.advance_channels(context);
        true
    }

    /// Gives the shard that the connection should move to now. It stays while a channel waits for a reply, because that
    /// may come from the catalog's writer, which knows nothing of moves.
    #[inline]
    pub fn better_shard(&mut self, context: &Context) -> Option<ShardId> {
        let messages_min = context.settings.move_after?;
        let can_move = self.state.affinity.is_due(context.now)
            && matches!(self.phase, Phase::Running)
            && !self.channels.values().any(|channel| channel.is_waiting());
        if !can_move {
            return None;
        }
        self.state.affinity.judge(context.outbox.shard(), messages_min, context.now)
    }

    pub fn interest(&self) -> Interest {
        match &self.phase {
            Phase::Ending(ending) => ending.interest(),
            // Frames that are already here come first, or the end of the stream could overtake them.
            _ if self.takes_frames() && self.missing() > 0 => Interest::Read,
            _ => Interest::Pause,
        }
    }

    /// When `tick` is next due.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.first_due().map(|due| due.max(self.excused_until))
    }

    fn first_due(&self) -> Option<Timestamp> {
        match &self.phase {
            Phase::Handshake { deadline, .. } => Some(*deadline),
            Phase::Running => [
                self.heartbeat.deadline(),
                self.state.ack_check_at,
                self.state.reservations.review_at,
                self.state.refusal_at,
            ]
            .into_iter()
            .flatten()
            .min(),
            Phase::Ending(ending) => ending.deadline(),
        }
    }

    pub fn tick(&mut self, context: &mut Context) {
        let now = context.now;
        let Some(due) = self.first_due().filter(|due| self.excused_until.max(*due) <= now) else { return };
        if now.since(due) > LATENESS_MAX && due > self.excused_until {
            self.excused_until = now + CATCHING_UP_TIME;
            return self.send_heartbeat_if_due(now);
        }
        let is_due = |time: Option<Timestamp>| time.is_some_and(|time| time <= now);
        match &self.phase {
            Phase::Handshake { .. } => self.miss_handshake_deadline(now),
            Phase::Running if is_due(self.state.reservations.review_at) => {
                self.state.reservations.review_at = None;
                self.review_reservations(context);
            }
            Phase::Running if is_due(self.state.ack_check_at) => {
                self.state.ack_check_at = None;
                for channel in self.channels.values_mut() {
                    channel.check_acks(&mut self.state, now);
                }
                self.advance_channels(context);
            }
            Phase::Running if is_due(self.state.refusal_at) => {
                self.state.refusal_at = None;
                self.unblock(context);
            }
            Phase::Running => self.check_heartbeat(now),
            Phase::Ending(_) => self.hang_up(now),
        }
    }

    fn count_ingress(&mut self, size: usize, context: &mut Context) {
        context.ingress = context.ingress + size - self.ingress;
        self.ingress = size;
    }

    fn count_bytes(&mut self, flow: Flow, size: usize, context: &mut Context) {
        self.meter.add(flow, size as u64, context.now);
        context.traffic.meter(self.state.vhost_id).add(flow, size as u64, context.now);
    }

    fn advance_channels(&mut self, context: &mut Context) {
        for number in self.channels.keys().copied().collect::<Vec<_>>() {
            self.finish_step(number, Ok(()), context);
        }
    }

    /// Advances a channel after a step, and removes it once it is closed. A fault in either fails the connection.
    fn finish_step(&mut self, number: u16, step: Result<(), Fault>, context: &mut Context) {
        let Some(channel) = self.channels.get_mut(&number) else { return };
        if let Err(fault) = step.and_then(|()| channel.advance(&mut self.state, context)) {
            self.fail(fault, context.now);
            // That dropped the channel's remaining frames, so it cannot fail again.
            self.finish_step(number, Ok(()), context);
        } else if channel.is_gone() {
            self.channels.remove(&number);
        }
    }
}
