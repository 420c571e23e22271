//! What a connection has declared, so that it can do so again after a break.

use std::collections::BTreeMap;

use super::{
    Binding, Error, Exchange, Queue, Result,
    handshake::{Wire, encoded},
};
use crate::amqp::{MethodId, method::*};

const CHANNEL: u16 = 1;
/// The broker has not noticed yet that the old connection, which owns an exclusive queue, is gone.
const RESOURCE_LOCKED: u16 = 405;

#[derive(Clone, Default)]
pub(super) struct Topology {
    exchanges: BTreeMap<String, Exchange>,
    pub(super) queues: BTreeMap<String, Queue>,
    /// By whether they lead to a queue, and the destination's name.
    bindings: BTreeMap<(bool, String), Vec<Binding>>,
}

impl Topology {
    pub(super) fn add_exchange(&mut self, exchange: Exchange) {
        self.exchanges.insert(exchange.name.clone(), exchange);
    }

    pub(super) fn remove_exchange(&mut self, name: &str) {
        self.exchanges.remove(name);
        self.bindings.remove(&(false, name.into()));
        self.bindings.values_mut().for_each(|bindings| bindings.retain(|binding| binding.source != name));
    }

    pub(super) fn remove_queue(&mut self, name: &str) {
        self.queues.remove(name);
        self.bindings.remove(&(true, name.into()));
    }

    pub(super) fn set_binding(&mut self, binding: Binding, exists: bool) {
        let bindings = self.bindings.entry((binding.is_to_queue, binding.destination.clone())).or_default();
        bindings.retain(|other| *other != binding);
        bindings.extend(exists.then_some(binding));
    }

    /// Gives the refusals that another attempt would only repeat. The rest is declared all the same.
    pub(super) async fn restore(&self, wire: &mut Wire) -> Result<Vec<Error>> {
        fn request(encode: impl FnOnce(&mut Vec<u8>) -> Result<MethodId>) -> Result<(Vec<u8>, MethodId)> {
            let mut frame = Vec::new();
            encode(&mut frame).map(|answer| (frame, answer))
        }
        let exchanges = self.exchanges.values().map(|it| request(|out| it.encode(false, CHANNEL, out)));
        let queues = self.queues.values().map(|it| request(|out| it.encode(false, CHANNEL, out)));
        let bindings = self.bindings.values().flatten().map(|it| request(|out| it.encode(true, CHANNEL, out)));
        let requests = exchanges.chain(queues).chain(bindings).collect::<Result<Vec<_>>>()?;

        let (open, mut refusals) = (encoded(CHANNEL, &ChannelOpen {}), Vec::new());
        wire.call(&open, ChannelOpenOk::ID).await?;
        for (frame, answer) in requests {
            match wire.call(&frame, answer).await {
                Ok(_) => {}
                Err(refusal @ Error::ChannelClosed { code, .. }) if code != RESOURCE_LOCKED => {
                    refusals.push(refusal);
                    wire.call(&open, ChannelOpenOk::ID).await?;
                }
                Err(error) => return Err(error),
            }
        }
        let close = ChannelClose { reply_code: super::state::SUCCESS, ..Default::default() };
        wire.call(&encoded(CHANNEL, &close), ChannelCloseOk::ID).await.map(|_| refusals)
    }
}
