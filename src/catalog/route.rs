//! Follows a message through the graph of exchanges to its queues.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use super::{Binding, Destination, Exchange, Vhost, exchange::Target};
use crate::{
    amqp::ShortStr,
    model::{Name, QueueAddress},
    routing::{Router, Routing},
};

/// What one exchange does with a message.
pub struct Step<'a> {
    /// None for the default one.
    pub exchange: Option<&'a Exchange>,
    pub matched: Vec<&'a Arc<Binding>>,
    /// Where the message goes because nothing matched.
    pub alternate: Option<&'a Name>,
}

impl Vhost {
    /// The exchanges that `route` passes, in order. It tries each binding alone, which is far too slow for messages.
    pub fn explain<'a>(&'a self, exchange: Option<&'a Exchange>, message: &Routing<'_>) -> Vec<Step<'a>> {
        let (mut steps, mut onward, mut visited) = (Vec::new(), VecDeque::from([exchange]), HashSet::new());
        while let Some(exchange) = onward.pop_front() {
            if visited.insert(exchange.map(|exchange| exchange.id)) {
                let matched = exchange.map_or(Vec::new(), |exchange| self.matching_bindings(exchange, message));
                let alternate =
                    exchange.and_then(|exchange| exchange.alternate.as_ref()).filter(|_| matched.is_empty());
                let to_exchanges =
                    matched.iter().filter(|binding| matches!(binding.destination, Destination::Exchange(_)));
                for name in to_exchanges.map(|binding| binding.destination.name()).chain(alternate) {
                    let next = self.find_exchange(name.as_short());
                    onward.extend((next.is_some() || name.as_bytes().is_empty()).then_some(next));
                }
                steps.push(Step { exchange, matched, alternate });
            }
        }
        steps
    }

    fn matching_bindings<'a>(&self, exchange: &'a Exchange, message: &Routing<'_>) -> Vec<&'a Arc<Binding>> {
        let mut reached = HashSet::new();
        exchange.router.route(message, &mut |targets| reached.extend(targets.iter()));
        let matches_alone = |binding: &Binding| {
            let (mut router, mut matches) =
                (Router::new(exchange.spec.kind, exchange.spec.arguments.as_table()).ok()?, false);
            router.bind(&binding.routing_key, binding.arguments.as_table(), binding.destination.name(), &()).ok()?;
            router.route(message, &mut |_| matches = true);
            Some(matches)
        };
        let leads_there = |binding: &Binding| self.target(&binding.destination).is_ok_and(|it| reached.contains(&it));
        exchange.bindings().filter(|binding| leads_there(binding) && matches_alone(binding) == Some(true)).collect()
    }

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
