//! Follows a message through the graph of exchanges to its queues.

use std::collections::HashSet;

use super::{Exchange, Vhost, exchange::Target};
use crate::{
    amqp::ShortStr,
    model::{Name, QueueAddress},
    routing::Routing,
};

impl Vhost {
    /// Replaces the contents of `queues` with those that the message reaches, each once. No exchange stands
    /// for the default one.
    #[inline(always)]
    pub fn route(&self, exchange: Option<&Exchange>, message: &Routing<'_>, queues: &mut Vec<QueueAddress>) {
        queues.clear();
        let mut onward = Vec::new();
        let mut groups = self.route_once(exchange, message, queues, &mut onward);
        if !onward.is_empty() {
            let mut visited: HashSet<_> = exchange.iter().map(|exchange| exchange.spec.name.as_short()).collect();
            while let Some(name) = onward.pop() {
                let exchange = self.find_exchange(name);
                if visited.insert(name) && (exchange.is_some() || name.is_empty()) {
                    groups += self.route_once(exchange, message, queues, &mut onward);
                }
            }
        }
        if groups > 1 {
            queues.sort_unstable();
            queues.dedup();
        }
    }

    /// Gives the number of groups of bindings that matched. Within one, no queue is repeated.
    #[inline(always)]
    fn route_once<'a>(
        &'a self,
        exchange: Option<&'a Exchange>,
        message: &Routing<'_>,
        queues: &mut Vec<QueueAddress>,
        onward: &mut Vec<ShortStr<'a>>,
    ) -> usize {
        let Some(exchange) = exchange else {
            message.for_each_key(|key| self.find_queue(key).into_iter().for_each(|queue| queues.push(queue.address)));
            return 1 + message.copies.len();
        };
        let mut groups = 0;
        exchange.router.route(message, &mut |targets| {
            groups += usize::from(!targets.is_empty());
            targets.iter().for_each(|target| match target {
                Target::Queue(queue) => queues.push(*queue),
                Target::Exchange(name) => onward.push(name.as_short()),
            });
        });
        if groups == 0 {
            onward.extend(exchange.alternate.as_ref().map(Name::as_short));
        }
        groups
    }
}
