//! One connection. It splits the input into frames, and passes each frame, event and tick to the part that it concerns.

use std::{fmt, mem, time::Duration};

use bytes::{Buf, BytesMut};

use super::{
    channel::{BLOCKED_RETRY_DELAY, retry_after_alarm},
    channels::Channels,
    context::Context,
    errors::Fault,
    events,
    handshake::{Handshake, Progress},
    heartbeat::Heartbeat,
    lifecycle::{Interest, Lifecycle, Phase, log_cause},
    limits::{HANDSHAKE_TIME_LIMIT, MISSED_HANDSHAKE, OFFER},
    login::Refusal,
    output::Output,
    pool::Reservation,
    report::{ConnectionReport, SocketAddresses},
    state::ConnectionState,
    throttle::Throttle,
    usage::{Retry, STALL_MAX, no_room_for_assembly},
};
use crate::{
    amqp::{
        Exception, Frame, FrameKind, Method, MethodId, PROTOCOL_HEADER, ReplyCode,
        method::{BasicPublish, ConnectionUpdateSecretOk},
    },
    mail::{Event, MessageReader, Reply},
    model::{ConnectionId, Flow, Meter, Name, ShardId, Timestamp},
};

const CONNECTION_CLASS: u16 = 10;
/// A connection with one channel takes about this much memory.
const CONNECTION_SIZE: usize = 4 << 10;
/// A tick that comes later than this shows that the broker stood still.
const LATENESS_MAX: Duration = Duration::from_millis(250);
/// After that, the broker has this long to read what its clients sent, before their silence counts against them.
const CATCHING_UP_TIME: Duration = Duration::from_secs(1);

pub struct Connection {
    lifecycle: Lifecycle,
    handshake: Handshake,
    state: ConnectionState,
    channels: Channels,
    /// These bytes were read but not yet acted on: part of a frame, or more when input is paused.
    unread: BytesMut,
    heartbeat: Heartbeat,
    connected_at: Timestamp,
    /// This many bytes were last added to the shard's `ingress` for this connection.
    ingress: usize,
    /// The same for the shard's `quota_ingress`.
    quota_ingress: usize,
    /// No deadline expires before this time.
    excused_until: Timestamp,
    meter: Meter,
    /// The socket is gone, and this memory stays in use until the publishes have reached their queues.
    after_disconnect: Reservation,
}

impl Connection {
    pub fn new(id: ConnectionId, addresses: SocketAddresses, now: Timestamp) -> Self {
        Self {
            lifecycle: Lifecycle::new(now + HANDSHAKE_TIME_LIMIT),
            handshake: Handshake::default(),
            state: ConnectionState::new(id, addresses),
            channels: Channels::default(),
            unread: BytesMut::new(),
            heartbeat: Heartbeat::default(),
            connected_at: now,
            ingress: 0,
            quota_ingress: 0,
            excused_until: Timestamp::default(),
            meter: Meter::default(),
            after_disconnect: Reservation::default(),
        }
    }

    // Input.

    /// Parses frames in place, and copies only the bytes that cannot be acted on yet.
    pub fn receive(&mut self, mut input: &[u8], context: &mut Context) {
        self.heartbeat.received(context.now);
        self.state.update_credit(context);
        self.count_bytes(Flow::BytesIn, input.len(), context);
        while !self.unread.is_empty()
            && let size @ 1.. = self.missing().min(input.len())
            && let Some(completion) = input.split_off(..size)
        {
            self.unread.extend_from_slice(completion);
            self.read_unread(context);
        }
        if self.unread.is_empty() {
            self.read(&mut input, context);
        }
        if !self.ignores_input() {
            self.unread.extend_from_slice(input);
        }
    }

    fn read_unread(&mut self, context: &mut Context) {
        if self.unread.is_empty() {
            return;
        }
        let mut unread = mem::take(&mut self.unread);
        let mut rest = &unread[..];
        self.read(&mut rest, context);
        if !rest.is_empty() && !self.ignores_input() {
            unread.advance(unread.len() - rest.len());
            self.unread = unread;
        }
    }

    fn takes_frames(&self) -> bool {
        match &self.lifecycle.phase {
            Phase::Ending(ending) => ending.awaits_close_ok(),
            _ => !self.handshake.awaits_login() && self.state.takes_input(),
        }
    }

    /// Returns how many more bytes it takes before the unread ones can be acted on.
    fn missing(&self) -> usize {
        if self.awaits_header() {
            PROTOCOL_HEADER.len().saturating_sub(self.unread.len())
        } else {
            Frame::missing(&self.unread)
        }
    }

    fn awaits_header(&self) -> bool {
        self.is_in_handshake() && self.handshake.awaits_header()
    }

    fn ignores_input(&self) -> bool {
        matches!(&self.lifecycle.phase, Phase::Ending(ending) if !ending.awaits_close_ok())
    }

    /// Acts on whole frames for as long as the connection wants input, and leaves the rest in `input`.
    fn read(&mut self, input: &mut &[u8], context: &mut Context) {
        if self.awaits_header() {
            let Some(header) = input.split_off(..PROTOCOL_HEADER.len()) else { return };
            self.greet(header, context);
        }
        while self.takes_frames() {
            let frame_max = match self.lifecycle.phase {
                Phase::Handshake { .. } => OFFER.frame_max as usize,
                _ => self.state.output.frame_max(),
            };
            match Frame::take(input, frame_max) {
                Ok(None) => return,
                Ok(Some(frame)) if frame.channel != 0 && self.lifecycle.is_running() => {
                    self.read_channel(frame, input, context);
                }
                Ok(Some(frame)) => {
                    if let Err(exception) = self.handle_own_frame(frame, context) {
                        self.fail(Fault::in_frame(exception, frame), context.now);
                    }
                }
                Err(error) => {
                    self.fail(error.into(), context.now);
                    // The client's close-ok could not be found in what follows, so it is not waited for.
                    return self.lifecycle.finish(&mut self.state, &self.channels, context.now);
                }
            }
        }
        self.state.was_congested |= self.state.is_congested();
    }

    /// Gives a channel `frame`, and as many of the next frames as are its own.
    fn read_channel<'a>(&mut self, frame: Frame<'a>, input: &mut &'a [u8], context: &mut Context) {
        let number = frame.channel;
        let Some(channel) = self.channels.get_or_add(number, &self.state) else {
            let max = self.state.channel_max;
            let refusal =
                format_args!("number of channels opened ({max}) has reached the negotiated channel_max ({max})");
            return self.fail(Fault::in_frame(ReplyCode::NotAllowed.because(refusal), frame), context.now);
        };
        let result = channel.read(frame, input, &mut self.state, context);
        self.finish_step(number, result, context);
    }

    fn handle_own_frame(&mut self, frame: Frame<'_>, context: &mut Context) -> Result<(), Exception> {
        if let Phase::Ending(_) = self.lifecycle.phase {
            self.lifecycle.await_close_ok(frame, &mut self.state, &self.channels, context.now);
            return Ok(());
        }
        let method = match (frame.kind, frame.channel) {
            (FrameKind::Heartbeat, 0) => return Ok(()),
            (FrameKind::Method, 0) => Method::decode(frame.payload)?,
            (_, 0) => return Err(ReplyCode::UnexpectedFrame.because("content on channel 0")),
            _ => return Err(ReplyCode::UnexpectedFrame.because("a channel's frame before connection.open")),
        };
        match (method, &self.lifecycle.phase) {
            (Method::ConnectionClose(_), _) => {
                self.lifecycle.close_for_client(&mut self.state, &self.channels, context.now)
            }
            (_, Phase::Handshake { .. }) => {
                let progress = self.handshake.handle(method, &mut self.state, context)?;
                self.follow_handshake(progress, context);
            }
            (Method::ConnectionUpdateSecret(_), _) => self.state.send(0, &ConnectionUpdateSecretOk {}),
            (Method::ConnectionBlocked(_) | Method::ConnectionUnblocked(_), _) => {}
            _ => {
                let class = if MethodId::of(frame.payload).class == CONNECTION_CLASS {
                    "an open connection"
                } else {
                    "channel 0"
                };
                return Err(ReplyCode::ChannelError.because(format_args!("unexpected {} on {class}", method.label())));
            }
        }
        Ok(())
    }

    // Events, output and time.

    pub fn handle_event(&mut self, number: u16, event: Event, messages: &mut MessageReader<'_>, context: &mut Context) {
        let Some(channel) = self.channels.get(number) else {
            return match self.handshake.take_login() {
                Some(login) if self.is_in_handshake() => {
                    let is_verified = matches!(event, Event::Reply(Reply::Done));
                    let progress = self.handshake.finish_login(login, is_verified, &mut self.state, context);
                    self.follow_handshake(progress, context);
                }
                Some(_) => {}
                None => self.lifecycle.queue_deleted(),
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
        self.state.update_credit(context);
        self.read_unread(context);
        let has_abandoned_channels = self.lifecycle.begin_cleanup(&mut self.channels);
        if has_abandoned_channels {
            self.advance_channels(context);
        }
        self.lifecycle.continue_cleanup(self.handshake.awaits_login(), &mut self.state, &self.channels, context);
        self.channels.flush(&mut self.state, context);
        self.state.flush_route_sample(context);
        let assembly =
            if context.catalog.cluster.is_some() { self.state.reservations.unreserved_assembly() } else { 0 };
        self.count_ingress(self.state.credit_used + assembly, self.state.held_size + self.unread.len(), context);
        if self.state.held_size > 0 {
            self.count_frame_to_be_held();
        }
        if self.state.is_disconnected {
            self.count_after_disconnect(context);
        }
    }

    /// The rest of a frame that would only be held stays in the socket, unless there is room to hold it.
    #[cold]
    fn count_frame_to_be_held(&mut self) {
        if let [_, high, low, ..] = self.unread[..]
            && self.channels.get(u16::from_be_bytes([high, low])).is_some_and(|channel| channel.would_hold_next_frame())
        {
            self.state.reserve_held(self.unread.len());
        }
    }

    #[cold]
    fn count_after_disconnect(&mut self, context: &Context) {
        let has_publishes = self.state.credit_used > 0 || self.state.held_size > 0;
        if has_publishes && context.catalog.cluster.is_some() && self.after_disconnect.size() == 0 {
            let size = CONNECTION_SIZE + self.state.held_size + self.unread.len();
            self.after_disconnect = context.pools.disconnected.overdraw(size);
        }
    }

    /// Call it when the connection has ended, or is about to move.
    pub fn leave_shard(&mut self, context: &mut Context) {
        self.count_ingress(0, 0, context);
    }

    /// Retries the blocked publishes, after the alarms have changed or the lease has returned.
    pub fn unblock(&mut self, context: &mut Context) {
        if self.state.throttle.as_ref().is_some_and(|throttle| throttle.still_blocks()) {
            return self.advance_channels(context);
        }
        // The client hears nothing while any of its channels still waits for an alarm to end.
        if self.state.is_blocked && !self.state.is_disconnected && self.channels.any_awaits_alarm(&self.state, context)
        {
            retry_after_alarm(&mut self.state, context);
            return self.advance_channels(context);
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
            context.outbox.return_credit(shard, self.state.id, cost, context.now);
        }
        let is_congested = self.state.is_congested();
        let was_congested = mem::replace(&mut self.state.was_congested, is_congested);
        if !was_congested || is_congested {
            return false;
        }
        self.advance_channels(context);
        true
    }

    /// Returns the shard that the connection should move to now. It stays while a channel waits for a reply, because
    /// that may come from the catalog's writer, which knows nothing of moves.
    #[inline]
    pub fn better_shard(&mut self, context: &Context) -> Option<ShardId> {
        let messages_min = context.settings.move_after?;
        let can_move =
            self.state.affinity.is_due(context.now) && self.lifecycle.is_running() && !self.channels.any_is_waiting();
        if !can_move {
            return None;
        }
        self.state.affinity.judge(context.outbox.shard(), messages_min, &context.loads, context.now)
    }

    pub fn may_be_shed(&self, now: Timestamp) -> bool {
        self.lifecycle.is_running() && self.state.affinity.may_be_shed(now)
    }

    /// Makes [`better_shard`](Self::better_shard) give this shard, whatever the connection's traffic.
    pub fn shed_to(&mut self, shard: ShardId) {
        self.state.affinity.shed_to(shard);
    }

    pub fn interest(&self) -> Interest {
        match &self.lifecycle.phase {
            Phase::Ending(ending) => ending.interest(),
            // Frames that are already here come first, or the end of the stream could overtake them.
            _ if self.takes_frames() && self.missing() > 0 => Interest::Read,
            _ => Interest::Pause,
        }
    }

    /// Returns when `tick` is next due.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.first_due().map(|due| due.max(self.excused_until)).into_iter().chain(self.quota_retry_at()).min()
    }

    fn first_due(&self) -> Option<Timestamp> {
        match &self.lifecycle.phase {
            Phase::Handshake { deadline } => Some(*deadline),
            Phase::Running => [
                self.heartbeat.deadline(),
                self.state.ack_check_at,
                self.state.reservations.review_at,
                self.state.retry_at,
            ]
            .into_iter()
            .flatten()
            .min(),
            Phase::Ending(ending) => ending.deadline(),
        }
    }

    pub fn tick(&mut self, context: &mut Context) {
        let now = context.now;
        if self.quota_retry_at().is_some_and(|time| time <= now) {
            self.retry_quotas(context);
        }
        let Some(due) = self.first_due().filter(|due| self.excused_until.max(*due) <= now) else { return };
        if now.since(due) > LATENESS_MAX && due > self.excused_until {
            self.excused_until = now + CATCHING_UP_TIME;
            return self.heartbeat.send_if_due(&mut self.state.output, now);
        }
        let is_due = |time: Option<Timestamp>| time.is_some_and(|time| time <= now);
        match &self.lifecycle.phase {
            Phase::Handshake { .. } => self.drop_because(MISSED_HANDSHAKE, now),
            Phase::Running if is_due(self.state.reservations.review_at) => {
                self.state.reservations.review_at = None;
                self.review_reservations(context);
            }
            Phase::Running if is_due(self.state.ack_check_at) => {
                self.state.ack_check_at = None;
                self.channels.check_acks(&mut self.state, context);
                self.advance_channels(context);
            }
            Phase::Running if is_due(self.state.retry_at) => {
                self.state.retry_at = None;
                self.unblock(context);
            }
            Phase::Running => self.check_heartbeat(now),
            Phase::Ending(_) => self.hang_up(now),
        }
    }

    fn check_heartbeat(&mut self, now: Timestamp) {
        let is_alive = self.heartbeat.check(&mut self.state, now);
        if !is_alive {
            let seconds = self.heartbeat.interval.as_secs();
            self.drop_because(format_args!("missed heartbeats from the client, at an interval of {seconds} s"), now);
        }
    }

    fn review_reservations(&mut self, context: &mut Context) {
        let now = context.now;
        match self.state.reservations.retry(context) {
            Some(Retry::Granted) => self.channels.reset_stall_timers(now),
            Some(Retry::Waiting) => {}
            Some(Retry::TimedOut(wait)) => {
                let Some(channel) = self.channels.get(wait.channel) else { return };
                let fault = Fault { exception: no_room_for_assembly(context), method: BasicPublish::ID };
                channel.close_if_open(fault, &self.state);
                self.finish_step(wait.channel, Ok(()), context);
            }
            None => {
                let has_grown = || self.channels.any_has_grown(now);
                let is_short = self.state.reservations.review_assembly(self.state.credit_used, has_grown, context);
                if is_short && self.state.takes_input() {
                    self.channels.check_incoming(&mut self.state, now);
                    self.advance_channels(context);
                }
            }
        }
    }

    /// `published` is on its way to the queues, and `read_ahead` has yet to be acted on.
    fn count_ingress(&mut self, published: usize, read_ahead: usize, context: &mut Context) {
        let under_quota = if self.has_quota() { read_ahead } else { 0 };
        let size = published + read_ahead - under_quota;
        context.ingress = context.ingress + size - mem::replace(&mut self.ingress, size);
        context.quota_ingress =
            context.quota_ingress + under_quota - mem::replace(&mut self.quota_ingress, under_quota);
    }

    fn count_bytes(&mut self, flow: Flow, size: usize, context: &mut Context) {
        self.meter.add(flow, size as u64, context.now);
        context.traffic.meter(self.state.vhost_id).add(flow, size as u64, context.now);
    }

    fn advance_channels(&mut self, context: &mut Context) {
        for number in self.channels.numbers() {
            self.finish_step(number, Ok(()), context);
        }
    }

    /// Advances a channel after a step, and removes it once it is closed. A fault in either fails the connection.
    fn finish_step(&mut self, number: u16, step: Result<(), Fault>, context: &mut Context) {
        let Some(channel) = self.channels.get(number) else { return };
        if let Err(fault) = step.and_then(|()| channel.advance(&mut self.state, context)) {
            self.fail(fault, context.now);
            // That dropped the channel's remaining frames, so it cannot fail again.
            self.finish_step(number, Ok(()), context);
        } else if channel.is_gone() {
            self.channels.remove(number);
        }
    }

    // Quotas.

    pub fn has_quota(&self) -> bool {
        self.state.throttle.is_some()
    }

    fn quota_retry_at(&self) -> Option<Timestamp> {
        self.state.throttle.as_ref()?.retry_at
    }

    /// Lets the publishes go on that no longer have to wait for a quota. A connection that is closing does that too.
    fn retry_quotas(&mut self, context: &mut Context) {
        if self.state.holds_too_much() {
            // The broker chose not to read, so silence proves nothing.
            self.heartbeat.received(context.now);
        }
        let was_blocked = self.state.throttle.as_mut().is_some_and(|throttle| {
            throttle.retry_at = None;
            !throttle.still_blocks() && mem::take(&mut throttle.has_blocked)
        });
        if was_blocked {
            self.unblock(context);
        }
        self.advance_channels(context);
        // The client must hear that there is room again, even if none of its publishes waits any more.
        if let Some(throttle) = self.state.throttle.as_mut().filter(|it| it.has_blocked && it.retry_at.is_none()) {
            throttle.retry_by(context.now + BLOCKED_RETRY_DELAY);
        }
    }

    fn review_quotas(&mut self, context: &mut Context) {
        let throttle = Throttle::of(&self.state.vhost, &self.state.user.name, context);
        if throttle.as_ref().map(|it| &it.quotas) == self.state.throttle.as_ref().map(|it| &it.quotas) {
            return;
        }
        let earlier = mem::replace(&mut self.state.throttle, throttle);
        self.channels.forget_quotas();
        if self.state.holds_too_much() {
            self.heartbeat.received(context.now);
        }
        if earlier.is_some_and(|throttle| throttle.has_blocked) {
            self.unblock(context);
        }
        self.advance_channels(context);
    }

    // The handshake and access.

    /// The client has shown a certificate with this name. Call it before any input.
    pub fn certify(&mut self, name: Name) {
        self.handshake.certified_name = Some(name);
    }

    pub fn has_opened(&self) -> bool {
        self.lifecycle.has_opened()
    }

    pub fn is_in_handshake(&self) -> bool {
        matches!(self.lifecycle.phase, Phase::Handshake { .. })
    }

    /// Takes off the time for which the socket was open before the connection began. A minimum remains, because the
    /// broker itself may have been paused.
    pub fn shorten_handshake(&mut self, silence: Duration) {
        if let Phase::Handshake { deadline } = &mut self.lifecycle.phase {
            *deadline = self.connected_at + HANDSHAKE_TIME_LIMIT.saturating_sub(silence).max(CATCHING_UP_TIME);
        }
    }

    fn greet(&mut self, header: &[u8], context: &Context) {
        if header == PROTOCOL_HEADER {
            self.handshake.greet(&mut self.state, context);
        } else {
            self.state.output.raw(|out| out.extend_from_slice(&PROTOCOL_HEADER));
            self.finish_because(format_args!("wrong protocol header {}", header.escape_ascii()), context.now);
        }
    }

    fn follow_handshake(&mut self, progress: Progress, context: &mut Context) {
        let now = context.now;
        match progress {
            Progress::UnderWay => {}
            Progress::Refused(Refusal { exception, is_announced: true }) => self.fail(exception.into(), now),
            Progress::Refused(Refusal { exception, .. }) => self.finish_because(exception, now),
            Progress::Tuned { heartbeat_seconds } => self.heartbeat = Heartbeat::every(heartbeat_seconds, now),
            Progress::Opened(permits) => {
                self.lifecycle.open(permits);
                let (client, heartbeat) = (&self.handshake.client_properties, self.heartbeat.interval.as_secs());
                events::connection_created(client, heartbeat, self.connected_at, &self.state, context);
            }
        }
    }

    /// Checks the connection again after a change to the vhosts, users or permissions.
    pub fn review_access(&mut self, context: &mut Context) {
        if self.is_in_handshake() {
            return;
        }
        match self.state.refresh_access(&context.catalog) {
            Ok(has_changed) if has_changed && self.lifecycle.is_running() => {
                self.channels.review_access(&mut self.state, context);
                self.advance_channels(context);
            }
            Ok(_) => {}
            Err(reason) => {
                self.state.revoke_grants();
                self.force_close(&reason, context.now);
            }
        }
        self.review_quotas(context);
    }

    // Ending.

    /// Returns whether nothing is left of the connection, on this shard or on any other.
    pub fn has_ended(&self) -> bool {
        self.lifecycle.has_ended()
    }

    /// Call it once, when the connection has ended.
    pub fn report_end(&self, context: &mut Context) {
        if self.has_opened() {
            events::connection_closed(&self.handshake.client_properties, &self.state, context);
        }
    }

    /// The peer closed the socket, or the socket failed. What the client had sent is still carried out.
    pub fn disconnected(&mut self, now: Timestamp) {
        if self.lifecycle.is_running() {
            tracing::info!(peer = %self.state.addresses.peer, "client disconnected without closing its connection");
        }
        self.hang_up(now);
    }

    pub fn force_close(&mut self, reason: &str, now: Timestamp) {
        let exception = ReplyCode::ConnectionForced.because(reason);
        match self.lifecycle.phase {
            Phase::Running => self.lifecycle.send_close(&exception.into(), &mut self.state, &self.channels, now),
            Phase::Handshake { .. } => self.hang_up(now),
            Phase::Ending(_) => {}
        }
    }

    /// Drops a connection that has not opened. If it is already ending, its cause has been logged before.
    pub fn evict(&mut self, cause: &str, now: Timestamp) {
        if self.is_in_handshake() {
            self.drop_because(cause, now);
        } else {
            self.hang_up(now);
        }
    }

    /// Drops the connection if it has stalled. Call it when other consumers wait for the memory that its deliveries
    /// take.
    pub fn drop_if_stalled(&mut self, now: Timestamp) {
        if self.state.stalled_since.is_some_and(|since| now.since(since) >= STALL_MAX) {
            let what = if self.state.reservations.withholds_credit { "acknowledged" } else { "read" };
            let cause = format_args!("the client has {what} nothing for 10 s, and others need its deliveries' memory");
            self.drop_because(cause, now);
        }
    }

    pub fn drop_because(&mut self, cause: impl fmt::Display, now: Timestamp) {
        log_cause(cause, &self.state);
        self.hang_up(now);
    }

    fn finish_because(&mut self, cause: impl fmt::Display, now: Timestamp) {
        log_cause(cause, &self.state);
        self.lifecycle.finish(&mut self.state, &self.channels, now);
    }

    fn fail(&mut self, fault: Fault, now: Timestamp) {
        self.lifecycle.fail(fault, &mut self.state, &mut self.channels, now);
    }

    fn hang_up(&mut self, now: Timestamp) {
        self.handshake.abandon_login();
        self.lifecycle.hang_up(&mut self.state, &self.channels, now);
    }

    // Reports.

    #[cfg(feature = "internals")]
    pub fn credit_in_use(&self) -> usize {
        self.state.credit_used + self.state.held_size
    }

    /// Returns `None` unless the connection is open.
    pub fn report(&self, shard: ShardId, now: Timestamp) -> Option<ConnectionReport> {
        let state = &self.state;
        self.lifecycle.is_running().then(|| ConnectionReport {
            id: state.id,
            shard,
            addresses: state.addresses,
            client_properties: self.handshake.client_properties.clone(),
            connected_at: self.connected_at,
            user: state.user.name.clone(),
            vhost: state.vhost.clone(),
            state: state.publish_state(now),
            heartbeat_seconds: self.heartbeat.interval.as_secs(),
            frame_max: state.output.frame_max(),
            channel_max: state.channel_max,
            unsent_size: state.output.len(),
            flows: self.meter.read(now),
            channels: self.channels.report(now),
        })
    }
}
