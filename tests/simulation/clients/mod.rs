//! Clients that speak real frames, and tell the model what they send and hear.

mod channel;
mod connection;
mod consuming;
mod publishing;
mod request;

use std::collections::BTreeMap;

use shardmq::internals::amqp::Outgoing;

pub use self::{
    channel::{Channel, Mode},
    connection::{Connection, State, write_handshake},
    consuming::{Consumer, Verdict},
    request::Request,
};
use crate::{
    machine::{Machine, SocketId},
    model::Model,
};

/// The connections that the broker has not forgotten yet.
#[derive(Default)]
pub struct Clients {
    pub connections: BTreeMap<SocketId, Connection>,
}

/// What a channel acts on.
pub struct Wire<'a> {
    pub bytes: &'a mut Vec<u8>,
    pub model: &'a mut Model,
}

impl Wire<'_> {
    fn send(&mut self, channel: u16, method: &impl Outgoing) {
        method.encode(channel, self.bytes);
    }
}

impl Clients {
    /// Call it after each step of the broker.
    pub fn listen(&mut self, machine: &mut Machine, model: &mut Model) {
        model.clock.follow(machine);
        self.connections.retain(|socket, connection| {
            if let Some(plant) = machine.plant {
                plant.tamper_with_output(&mut machine.sockets[*socket].overheard);
            }
            connection.listen(&mut machine.sockets[*socket], model);
            !machine.sockets[*socket].is_forgotten
        });
        let channels = || {
            let all = self.connections.values().flat_map(|it| it.channels.values().map(move |channel| (it, channel)));
            all.map(|(connection, channel)| (channel, connection.state == State::Open && channel.is_steady()))
        };
        model.end_step(
            |id| channels().any(|(channel, is_steady)| channel.id == id && is_steady),
            |slot, reader| channels().any(|(it, is_steady)| it.id != reader && !is_steady && it.has_read(slot)),
        );
    }

    pub fn channels(&self) -> impl Iterator<Item = &Channel> {
        self.connections.values().flat_map(|connection| connection.channels.values())
    }

    /// The broker's process has ended.
    pub fn abandon(self, model: &mut Model) {
        self.connections.into_values().for_each(|mut connection| connection.end(model));
    }
}
