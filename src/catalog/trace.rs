//! A vhost's tracing switch, and where its trace messages go.

use super::{Catalog, Vhost};
use crate::{
    amqp::{ShortStr, Table},
    model::{Error, Name},
    routing::Routing,
};

pub const TRACE_EXCHANGE: &str = "amq.rabbitmq.trace";

impl Catalog {
    pub(super) fn set_tracing(&mut self, vhost: &Name, is_traced: bool) -> Result<(), Error> {
        self.vhost_mut(vhost)?.is_traced = is_traced;
        // Each connection keeps a copy of the switch, so that a delivery need not look up its vhost.
        self.access_revision += 1;
        Ok(())
    }
}

impl Vhost {
    /// Whether a binding of the trace exchange matches the key. A trace that matches none must not be routed: a policy
    /// for all exchanges may name an alternate exchange, whose readers have no right to traces.
    pub fn has_trace_binding_for(&self, key: ShortStr<'_>) -> bool {
        let Some(exchange) = self.find_exchange(ShortStr::truncated(TRACE_EXCHANGE)) else { return false };
        let routing = Routing { key, copies: &[], headers: Table::default(), properties: &[], serial: 0 };
        let mut is_bound = false;
        exchange.router.route(&routing, &mut |targets| is_bound |= !targets.is_empty());
        is_bound
    }
}
