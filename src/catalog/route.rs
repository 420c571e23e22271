//! Follows a message through the graph of exchanges to its queues.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use super::{Binding, Destination, Exchange, Vhost, exchange::Target};
use crate::{
    amqp::ShortStr,
    model::{Name, QueueAddress},
    routing::{ExchangeKind, Router, Routing, exchange_delay},
};

/// What one exchange does with a message.
pub struct RouteHop<'a> {
    /// `None` means the default exchange.
    pub exchange: Option<&'a Exchange>,
    /// An exchange that picks at random has all of its bindings here.
    pub matched: Vec<Arc<Binding>>,
    /// The message goes on to this exchange because no binding matched.
    pub alternate: Option<&'a Name>,
}

/// What routing has looked at in a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DecidedBy {
    /// A delayed exchange has also looked at whether it has an `x-delay`.
    Keys,
    /// Its headers, its other properties or chance may have counted too.
    More,
}

impl RouteHop<'_> {
    pub fn matching(&self) -> ExchangeKind {
        self.exchange.map_or(ExchangeKind::Direct, |exchange| exchange.matching)
    }

    pub fn unmatched(&self, vhost: &Vhost) -> Vec<Arc<Binding>> {
        let mut bindings: Vec<_> = match self.exchange {
            Some(exchange) => exchange.bindings().cloned().collect(),
            None => vhost.queues().filter(|queue| !queue.spec.is_reply_queue()).map(Binding::implicit).collect(),
        };
        let matched: HashSet<_> = self.matched.iter().collect();
        bindings.retain(|binding| !matched.contains(binding));
        bindings
    }
}

impl Vhost {
    /// Lists the exchanges that `route` visits, in order. It tries each binding alone, which is far too slow for the
    /// message path. It goes on past a delayed exchange, as if the message were due.
    pub fn explain<'a>(&'a self, exchange: Option<&'a Exchange>, message: &Routing<'_>) -> Vec<RouteHop<'a>> {
        let mut hops = Vec::new();
        let mut onward = VecDeque::from([exchange]);
        let mut visited = HashSet::new();
        while let Some(exchange) = onward.pop_front() {
            if !visited.insert(exchange.map(|exchange| exchange.id)) {
                continue;
            }
            let matched = match exchange {
                Some(exchange) => self.matching_bindings(exchange, message),
                None => self.implicit_bindings(message),
            };
            let alternate = exchange.and_then(|exchange| exchange.alternate.as_ref()).filter(|_| matched.is_empty());
            let to_exchanges = matched.iter().filter(|binding| matches!(binding.destination, Destination::Exchange(_)));
            for name in to_exchanges.map(|binding| binding.destination.name()).chain(alternate) {
                let next = self.find_exchange(name.as_short());
                if next.is_some() || name.as_bytes().is_empty() {
                    onward.push_back(next);
                }
            }
            hops.push(RouteHop { exchange, matched, alternate });
        }
        hops
    }

    fn implicit_bindings(&self, message: &Routing<'_>) -> Vec<Arc<Binding>> {
        let mut bindings = HashSet::new();
        message.for_each_key(|key| bindings.extend(self.find_queue(key).map(Binding::implicit)));
        bindings.into_iter().collect()
    }

    fn matching_bindings(&self, exchange: &Exchange, message: &Routing<'_>) -> Vec<Arc<Binding>> {
        if exchange.matching == ExchangeKind::LocalRandom {
            return exchange.bindings().cloned().collect();
        }
        let mut reached = HashSet::new();
        exchange.router.route(message, &mut |targets| reached.extend(targets.iter()));
        let matches_alone = |binding: &Binding| {
            let mut router = Router::new(exchange.spec.kind, exchange.spec.arguments.as_table()).ok()?;
            let mut matches = false;
            router.bind(&binding.routing_key, binding.arguments.as_table(), binding.destination.name(), &()).ok()?;
            router.route(message, &mut |_| matches = true);
            Some(matches)
        };
        let leads_there = |binding: &Binding| self.target(&binding.destination).is_ok_and(|it| reached.contains(&it));
        exchange
            .bindings()
            .filter(|binding| leads_there(binding) && matches_alone(binding) == Some(true))
            .cloned()
            .collect()
    }

    /// Replaces the contents of `queues` with the queues that the message reaches, each once. `None` means the default
    /// exchange.
    #[inline(always)]
    pub fn route(
        &self,
        exchange: Option<&Exchange>,
        message: &Routing<'_>,
        queues: &mut Vec<QueueAddress>,
    ) -> DecidedBy {
        queues.clear();
        let mut onward = Vec::new();
        let mut groups = self.route_once(exchange, message, queues, &mut onward);
        let is_by_keys = onward.is_empty() && exchange.is_none_or(|exchange| exchange.router.reads_only_keys());
        if !onward.is_empty() {
            let mut visited: HashSet<_> = exchange.iter().map(|exchange| exchange.spec.name.as_short()).collect();
            while let Some(name) = onward.pop() {
                let exchange = self.find_exchange(name);
                let is_first_visit = visited.insert(name);
                if is_first_visit && (exchange.is_some() || name.is_empty()) {
                    groups += self.route_once(exchange, message, queues, &mut onward);
                }
            }
        }
        if groups > 1 {
            queues.sort_unstable();
            queues.dedup();
        }
        if is_by_keys { DecidedBy::Keys } else { DecidedBy::More }
    }

    /// Returns how many groups of bindings matched. No queue is repeated within one group.
    #[inline(always)]
    fn route_once<'a>(
        &'a self,
        exchange: Option<&'a Exchange>,
        message: &Routing<'_>,
        queues: &mut Vec<QueueAddress>,
        onward: &mut Vec<ShortStr<'a>>,
    ) -> usize {
        let Some(exchange) = exchange else {
            message.for_each_key(|key| {
                if let Some(queue) = self.find_queue(key) {
                    queues.push(queue.address);
                }
            });
            return 1 + message.copies.len();
        };
        if let Some(queue) = &exchange.delay_queue
            && exchange_delay(message.headers).is_some()
        {
            queues.push(queue.address);
            return 1;
        }
        let mut groups = 0;
        exchange.router.route(message, &mut |targets| {
            groups += usize::from(!targets.is_empty());
            // Internal iteration picks the map's representation once, not once for each target.
            targets.iter().for_each(|target| match target {
                Target::Queue(queue) => queues.push(*queue),
                Target::Exchange(name) => onward.push(name.as_short()),
            });
        });
        if groups == 0
            && let Some(alternate) = &exchange.alternate
        {
            onward.push(alternate.as_short());
        }
        groups
    }
}
