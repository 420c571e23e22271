//! What a connection has declared, so that it can redeclare it after a reconnect.

use std::collections::BTreeMap;

use super::{
    Binding, Error, Exchange, Queue, Result,
    handshake::{RawConnection, encoded},
};
use crate::amqp::{MethodId, method::*};

const CHANNEL: u16 = 1;
/// This code means that the broker has not yet noticed that an exclusive queue's old connection is gone.
const RESOURCE_LOCKED: u16 = 405;

#[derive(Clone, Default)]
pub(super) struct Topology {
    exchanges: BTreeMap<String, Exchange>,
    pub(super) queues: BTreeMap<String, Queue>,
    /// The key is whether the destination is a queue, and the destination's name.
    bindings: BTreeMap<(bool, String), Vec<Binding>>,
}

impl Topology {
    pub(super) fn add_exchange(&mut self, exchange: Exchange) {
        self.exchanges.insert(exchange.name.clone(), exchange);
    }

    pub(super) fn remove_exchange(&mut self, name: &str) {
        self.exchanges.remove(name);
        self.bindings.remove(&(false, name.into()));
        for bindings in self.bindings.values_mut() {
            bindings.retain(|binding| binding.source != name);
        }
    }

    pub(super) fn remove_queue(&mut self, name: &str) {
        self.queues.remove(name);
        self.bindings.remove(&(true, name.into()));
    }

    pub(super) fn set_binding(&mut self, binding: Binding, exists: bool) {
        let bindings = self.bindings.entry((binding.is_to_queue, binding.destination.clone())).or_default();
        bindings.retain(|other| *other != binding);
        if exists {
            bindings.push(binding);
        }
    }

    /// Redeclares everything. It skips the declarations that the broker refuses for good, and returns their errors.
    pub(super) async fn restore(&self, raw: &mut RawConnection) -> Result<Vec<Error>> {
        fn request(encode: impl FnOnce(&mut Vec<u8>) -> Result<MethodId>) -> Result<(Vec<u8>, MethodId)> {
            let mut frame = Vec::new();
            encode(&mut frame).map(|answer| (frame, answer))
        }
        let exchanges = self.exchanges.values().map(|it| request(|out| it.encode(false, CHANNEL, out)));
        let queues = self.queues.values().map(|it| request(|out| it.encode(false, CHANNEL, out)));
        let bindings = self.bindings.values().flatten().map(|it| request(|out| it.encode(true, CHANNEL, out)));
        let requests = exchanges.chain(queues).chain(bindings).collect::<Result<Vec<_>>>()?;

        let (open, mut refusals) = (encoded(CHANNEL, &ChannelOpen {}), Vec::new());
        raw.call(&open, ChannelOpenOk::ID).await?;
        for (frame, answer) in requests {
            match raw.call(&frame, answer).await {
                Ok(_) => {}
                Err(refusal @ Error::ChannelClosed { code, .. }) if code != RESOURCE_LOCKED => {
                    refusals.push(refusal);
                    raw.call(&open, ChannelOpenOk::ID).await?;
                }
                Err(error) => return Err(error),
            }
        }
        let close = ChannelClose { reply_code: super::state::SUCCESS, ..Default::default() };
        raw.call(&encoded(CHANNEL, &close), ChannelCloseOk::ID).await.map(|_| refusals)
    }
}
