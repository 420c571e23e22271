//! What clients, operators and bad luck do to a running broker.
//!
//! Each history has its own mix, in which some actions are missing and others are far more common than usual.
//! That reaches states which an even mix would keep undoing.

use std::{sync::Arc, time::Duration};

use rand::{RngExt, seq::IndexedRandom};
use shardmq::internals::{
    amqp::{ReplyCode, TableBuf, Value},
    catalog::{Command, DEFAULT_VHOST, Policy, PolicyKind, Record, Scope},
    mail::{self, QueueCall},
    model::Timestamp,
};

use crate::{
    Random,
    clients::{Channel, Consumer, Mode, Request, State, Verdict, Wire},
    disk::Health,
    machine::{Choose, End, SocketId},
    message::{BODY_SIZE_MAX, Delay, Message, Route},
    model::Model,
    process::Envelope,
    run::Run,
    topology::{DEAD, DEAD_LETTERING, Exchange, GROUPS, POLICY_TTL, Slot},
};

const CONNECTIONS_MAX: usize = 4;
const CHANNELS_MAX: usize = 3;
/// A queue pages a message out at once if it is due this much later.
pub const DELAY_MAX: Duration = Duration::from_secs(14);
const DELAYS: [Duration; 5] =
    [Duration::ZERO, Duration::from_millis(30), Duration::from_millis(400), Duration::from_millis(2500), DELAY_MAX];

pub struct Workload {
    mix: Vec<(Action, u32)>,
    body_size_max: usize,
    /// Of ten messages.
    persistent: u32,
    /// Of ten messages.
    delayed: u32,
}

#[derive(Clone, Copy)]
enum Action {
    World(WorldAction),
    Connection(ConnectionAction),
    Channel(ChannelAction),
}

#[derive(Debug, Clone, Copy)]
enum WorldAction {
    Connect,
    Wait,
    /// Time passes while no thread runs.
    Freeze,
    ShuffleSpeeds,
    ChangeDiskHealth,
    ToggleDiskAlarm,
    ToggleCatalogFailure,
    ChangePolicy,
    Convert,
    Browse,
}

#[derive(Debug, Clone, Copy)]
enum ConnectionAction {
    OpenChannel,
    ToggleStall,
    Close,
    Drop,
    BreakProtocol,
    CloseByOperator,
}

#[derive(Clone, Copy)]
enum ChannelAction {
    Publish,
    Settle(Verdict),
    Extend,
    EndTransaction,
    Consume,
    ConsumeReplies,
    Cancel,
    Get,
    Qos,
    Recover,
    Declare,
    Bind,
    Unbind,
    Purge,
    Delete,
    Close,
}

/// With their usual weights.
const ACTIONS: [(Action, u32); 35] = {
    use self::{Action::*, ChannelAction as OnChannel, ConnectionAction as OnConnection, WorldAction::*};
    [
        (World(Connect), 20),
        (World(Wait), 20),
        (World(Freeze), 8),
        (World(ShuffleSpeeds), 10),
        (World(ChangeDiskHealth), 4),
        (World(ToggleDiskAlarm), 2),
        (World(ToggleCatalogFailure), 1),
        (World(ChangePolicy), 1),
        (World(Convert), 4),
        (World(Browse), 3),
        (Connection(OnConnection::OpenChannel), 30),
        (Connection(OnConnection::ToggleStall), 6),
        (Connection(OnConnection::Close), 2),
        (Connection(OnConnection::Drop), 4),
        (Connection(OnConnection::BreakProtocol), 1),
        (Connection(OnConnection::CloseByOperator), 1),
        (Channel(OnChannel::Publish), 200),
        (Channel(OnChannel::Settle(Verdict::Ack)), 100),
        (Channel(OnChannel::Settle(Verdict::Reject)), 25),
        (Channel(OnChannel::Settle(Verdict::Requeue)), 20),
        (Channel(OnChannel::Settle(Verdict::Nack)), 15),
        (Channel(OnChannel::Extend), 60),
        (Channel(OnChannel::EndTransaction), 80),
        (Channel(OnChannel::Consume), 30),
        (Channel(OnChannel::ConsumeReplies), 3),
        (Channel(OnChannel::Cancel), 10),
        (Channel(OnChannel::Get), 25),
        (Channel(OnChannel::Qos), 20),
        (Channel(OnChannel::Recover), 4),
        (Channel(OnChannel::Declare), 15),
        (Channel(OnChannel::Bind), 20),
        (Channel(OnChannel::Unbind), 4),
        (Channel(OnChannel::Purge), 2),
        (Channel(OnChannel::Delete), 3),
        (Channel(OnChannel::Close), 8),
    ]
};

impl Workload {
    pub fn new(random: &mut Random) -> Self {
        let mix = ACTIONS.map(|(action, weight)| match action {
            Action::Channel(ChannelAction::Publish) => (action, weight),
            _ => (action, weight * random.one_of(&[0, 1, 1, 1, 6])),
        });
        let body_size_max = if random.one_in(40) { BODY_SIZE_MAX } else { random.one_of(&[200, 200, 2000, 20_000]) };
        Self {
            mix: mix.into(),
            body_size_max,
            persistent: random.one_of(&[0, 5, 9, 10]),
            delayed: random.one_of(&[0, 0, 3, 9]),
        }
    }

    pub fn without_disk_faults(&self) -> Self {
        let mut mix = self.mix.clone();
        mix.retain(|(action, _)| !matches!(action, Action::World(WorldAction::ChangeDiskHealth)));
        Self { mix, ..*self }
    }

    pub fn has_huge_messages(&self) -> bool {
        self.body_size_max == BODY_SIZE_MAX
    }

    /// Ends early if the disk halts.
    pub fn play(&self, run: &mut Run<'_>) {
        let (actions, haste) = (run.machine.random.one_of(&[10, 60, 150]), run.machine.random.one_of(&[3, 12, 40]));
        for _ in 0..actions {
            if run.machine.disk.has_halted() {
                return;
            }
            match self.mix.choose_weighted(&mut run.machine.random, |(_, weight)| *weight).unwrap().0 {
                Action::World(action) => act_on_world(action, run),
                Action::Connection(action) => act_on_connection(action, run),
                Action::Channel(action) => self.act_on_channel(action, run),
            }
            let steps = run.machine.random.random_range(0..haste);
            run.take_steps(steps);
            run.machine.now = run.machine.now + Duration::from_millis(run.machine.random.one_of(&[0, 0, 1, 12]));
        }
    }

    fn act_on_channel(&self, action: ChannelAction, run: &mut Run<'_>) {
        let socket = any_connection(run);
        run.model.clock.follow(run.machine);
        let now = run.machine.now;
        let (connection, random) = (run.clients.connections.get_mut(&socket).unwrap(), &mut run.machine.random);
        let usable = connection.channels.iter().filter(|(_, channel)| !channel.has_asked_to_close());
        let number = Vec::from_iter(usable.map(|(number, _)| *number)).choose(random).copied();
        let number = number.unwrap_or_else(|| connection.open_channel(any_mode(random), run.model));
        let (channel, wire) = &mut connection.channel(number, run.model);

        let slot = random.one_of(&wire.model.slots);
        if wire.model.queue_in(slot).is_none()
            && !channel.awaits(|it| it == Request::Declare(slot))
            && !random.one_in(8)
        {
            channel.ask(Request::Declare(slot), wire);
        }
        match action {
            ChannelAction::Publish => {
                let (route, count) = (any_route(slot, wire.model, random), random.one_of(&[1, 1, 2, 5, 12]));
                (0..count)
                    .for_each(|_| channel.publish(self.any_message(route, channel, wire.model, now, random), wire));
            }
            ChannelAction::Settle(verdict) => settle_some(verdict, channel, wire, random),
            ChannelAction::Extend => extend_some(channel, wire, random),
            _ => {
                for request in requests_for(action, slot, channel, random) {
                    channel.ask_maybe_nowait(request, random.one_in(5), wire);
                }
            }
        }
    }

    fn any_message(
        &self,
        route: Route,
        channel: &Channel,
        model: &Model,
        now: Timestamp,
        random: &mut Random,
    ) -> Message {
        let is_delayed = random.random_ratio(self.delayed, 10) && !matches!(route, Route::ReplyTo(_));
        let size_max = random.one_of(&[0, 100, 100, self.body_size_max]);
        let number = model.next_number();
        let message = Message {
            number,
            route,
            size: random.random_range(0..=size_max),
            is_persistent: random.random_ratio(self.persistent, 10),
            is_mandatory: random.one_in(4),
            wants_reply: channel.takes_replies && random.one_in(2),
            priority: random.one_of(&[None, None, Some(1), Some(7)]),
            expiration: (random.one_in(20) && !matches!(route, Route::ReplyTo(_)))
                .then(|| random.one_of(&["0", "20", "1500"])),
            delay: is_delayed.then(|| any_delay(now, random)),
            group: random.one_of(&[None, Some(0), Some(0), Some(1), Some(2)]),
            key: random.one_of(&[None, Some(0), Some(number / 8), Some(number / 40), Some(number)]),
        };
        if !matches!(route, Route::Through(Exchange::Delayed, _)) {
            return message;
        }
        // It has no key, because no client can tell when its queue takes it.
        Message { delay: Some(Delay::InExchange(random.one_of(&DELAYS[1..]))), key: None, ..message }
    }
}

fn any_delay(now: Timestamp, random: &mut Random) -> Delay {
    let time = random.one_of(&DELAYS);
    if random.one_in(3) {
        return Delay::After(time);
    }
    // Rounding makes many times equal, and a few past.
    Delay::At(Timestamp((now.0 + random.random_range(0..=time.as_millis() as u64)) / 200 * 200))
}

fn act_on_world(action: WorldAction, run: &mut Run<'_>) {
    trace!("{action:?}");
    let random = &mut run.machine.random;
    let time = Duration::from_millis(random.one_of(&[10, 120, 250, 1100, 3000]));
    match action {
        WorldAction::Connect if run.clients.connections.len() < CONNECTIONS_MAX => drop(connect(run)),
        WorldAction::Connect => {}
        WorldAction::Wait => run.wait(time),
        WorldAction::Freeze => run.machine.now = run.machine.now + time,
        WorldAction::ShuffleSpeeds => run.process.shuffle_speeds(run.machine),
        WorldAction::ChangeDiskHealth => {
            run.machine.disk.set_health(random.one_of(&[Health::Good, Health::Good, Health::Full, Health::Flaky]));
        }
        WorldAction::ToggleDiskAlarm => run.process.watch.is_low_on_space ^= true,
        WorldAction::ToggleCatalogFailure => run.process.writer.is_file_failing ^= true,
        WorldAction::ChangePolicy => run.process.administer(any_policy_change(random)),
        WorldAction::Convert => {
            let slot = random.one_of(&run.model.slots);
            run.model.begin_conversion(slot);
            run.process.administer(Command::ConvertQueue { vhost: DEFAULT_VHOST.into(), name: slot.name.into() });
        }
        WorldAction::Browse => {
            let call = QueueCall::Browse { skip: random.random_range(0..20), count: 10 };
            let request = |from, queue| mail::Request::Call { from, queue, call };
            run.process.ask_as_operator(random.one_of(&run.model.slots), request);
        }
    }
}

fn act_on_connection(action: ConnectionAction, run: &mut Run<'_>) {
    let id = any_connection(run);
    trace!("{action:?} {id}");
    let (connection, random) = (run.clients.connections.get_mut(&id).unwrap(), &mut run.machine.random);
    let socket = &mut run.machine.sockets[id];
    match action {
        ConnectionAction::OpenChannel if connection.channels.len() < CHANNELS_MAX => {
            connection.open_channel(any_mode(random), run.model);
        }
        ConnectionAction::OpenChannel => {}
        ConnectionAction::ToggleStall => (socket.is_stalled, connection.may_time_out) = (!socket.is_stalled, true),
        ConnectionAction::Close => connection.close(),
        ConnectionAction::Drop if random.one_in(2) => connection.drop_socket(socket, End::Closed),
        ConnectionAction::Drop => {
            socket.sent.truncate(random.random_range(0..=socket.sent.len()));
            connection.drop_socket(socket, End::Reset);
        }
        ConnectionAction::BreakProtocol => connection.break_protocol(),
        ConnectionAction::CloseByOperator => {
            connection.causes.push(ReplyCode::ConnectionForced);
            run.process.send_to_all(|| Envelope::Close(id));
        }
    }
}

fn requests_for(action: ChannelAction, slot: Slot, channel: &Channel, random: &mut Random) -> Vec<Request> {
    let (exchange, no_ack) = (random.one_of(&Exchange::ALL), random.one_in(5));
    let source = if slot.dead_letters() && random.one_in(4) { DEAD } else { slot };
    let request = match action {
        ChannelAction::EndTransaction if channel.mode == Mode::Transactions && channel.may_settle() => {
            if random.one_in(4) { Request::Rollback } else { Request::Commit }
        }
        ChannelAction::Consume => Request::Consume(Consumer {
            tag: random.random(),
            slot: source,
            no_ack,
            is_exclusive: random.one_in(20),
            has_timeout: random.one_in(20),
            ack_timeout: source.ack_timeout().and(random.one_of(&[None, None, Some(Duration::from_millis(700))])),
            priority: random.one_of(&[0, 0, 1]),
        }),
        ChannelAction::Cancel => {
            return Vec::from_iter(channel.consumer_tags().choose(random).copied().map(Request::Cancel));
        }
        ChannelAction::ConsumeReplies if !channel.takes_replies => Request::ConsumeReplies,
        ChannelAction::Get => Request::Get { slot: source, no_ack },
        ChannelAction::Qos => Request::Qos { count: random.one_of(&[0, 1, 2, 7]), global: random.one_in(2) },
        ChannelAction::Recover => Request::Recover,
        ChannelAction::Declare => random.one_of(&[Request::Declare(slot), Request::Inspect(slot)]),
        ChannelAction::Bind if exchange == Exchange::Relay => {
            return vec![Request::DeclareRelay, Request::FeedRelay, Request::Bind(slot, exchange)];
        }
        ChannelAction::Bind if exchange == Exchange::Delayed => {
            return vec![Request::DeclareDelayed, Request::Bind(slot, exchange)];
        }
        ChannelAction::Bind => Request::Bind(slot, exchange),
        ChannelAction::Unbind => random.one_of(&[Request::Unbind(slot, exchange), Request::DeleteRelay]),
        ChannelAction::Purge => Request::Purge(slot),
        ChannelAction::Delete => Request::Delete { slot, if_idle: random.one_in(4) },
        ChannelAction::Close => random.one_of(&[Request::Close, Request::Close, Request::Blunder]),
        _ => Request::Ping,
    };
    vec![request]
}

fn settle_some(verdict: Verdict, channel: &mut Channel, wire: &mut Wire<'_>, random: &mut Random) {
    for _ in 0..random.random_range(1..4) {
        if let Some(&tag) = channel.unsettled_tags().choose(random).filter(|_| channel.may_settle()) {
            channel.settle(tag, random.one_in(3), verdict, wire);
        }
    }
    if random.one_in(3) {
        // Its answer proves that the broker has read the verdicts.
        channel.ask(Request::Ping, wire);
    }
}

fn extend_some(channel: &mut Channel, wire: &mut Wire<'_>, random: &mut Random) {
    // The older ones have mostly timed out.
    for tag in channel.unsettled_tags().into_iter().rev().take(4) {
        if channel.may_settle() && !random.one_in(3) {
            channel.extend(tag, Duration::from_millis(random.one_of(&[0, 300, 5000, 12_000])), wire);
        }
    }
}

fn any_connection(run: &mut Run<'_>) -> SocketId {
    let usable = run.clients.connections.iter().filter(|(_, connection)| connection.state != State::Ending);
    let chosen = Vec::from_iter(usable.map(|(socket, _)| *socket)).choose(&mut run.machine.random).copied();
    chosen.unwrap_or_else(|| connect(run))
}

fn connect(run: &mut Run<'_>) -> SocketId {
    let has_heartbeat = run.machine.random.one_in(6);
    run.connect(has_heartbeat)
}

fn any_mode(random: &mut Random) -> Mode {
    random.one_of(&[Mode::Plain, Mode::Confirms, Mode::Confirms, Mode::Confirms, Mode::Transactions])
}

fn any_route(to: Slot, model: &Model, random: &mut Random) -> Route {
    match random.random_range(0..10) {
        0 => Route::Copied { to, header: random.one_of(&["CC", "BCC"]), copy: random.one_of(&model.slots) },
        1..4 => match random.one_of(&Exchange::ALL) {
            Exchange::Delayed if !model.has_delayed_exchange => Route::To(to),
            exchange => Route::Through(exchange, random.one_of(&GROUPS)),
        },
        5 if model.has_delayed_exchange => Route::Through(Exchange::Delayed, GROUPS[0]),
        4 if let Some(requester) = model.requesters().next_back() => Route::ReplyTo(requester),
        _ => Route::To(to),
    }
}

/// Only for queues that dead-letter, so that what it pushes out is still owed.
fn any_policy_change(random: &mut Random) -> Command {
    let (key, value) =
        random.one_of(&[("message-ttl", POLICY_TTL.as_millis() as i32), ("max-length", 2), ("max-length-bytes", 500)]);
    let policy = Record::Policy(Arc::new(Policy {
        vhost: DEFAULT_VHOST.into(),
        name: "limits".into(),
        kind: PolicyKind::User,
        pattern: format!("^{DEAD_LETTERING}"),
        scope: Scope::Queues,
        priority: 0,
        definition: TableBuf::default().with(key, Value::I32(value)),
    }));
    if random.one_in(3) { Command::Remove(policy) } else { Command::Put(policy) }
}
