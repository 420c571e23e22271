//! The queues, exchange and bindings of one run, under unique names.

use super::{GroupBy, Load, Route, keys::VariedKey};
use crate::{
    amqp::TableBuf,
    client::{Binding, Connection, Exchange, Queue, Result, Table},
};

/// Should the program be killed, the broker removes the queues after this many milliseconds.
const ABANDONED_MS: u32 = 120_000;
const HEADER: &str = "queue";
pub(super) const GROUP_HEADER: &str = "group";

pub(super) struct Topology {
    /// The name is empty for the default exchange.
    pub(super) exchange: String,
    pub(super) targets: Vec<Target>,
}

/// A queue, and how to publish to it.
pub(super) struct Target {
    pub(super) queue: String,
    pub(super) routing_key: String,
    pub(super) headers: Option<TableBuf>,
}

impl Topology {
    pub(super) fn new(load: &Load) -> Result<Self> {
        let stem = format!("perf-{:08x}", rand::random::<u32>());
        let target = |index: u32| {
            let queue = format!("{stem}-{index}");
            let routing_key = match load.exchange {
                Route::Default | Route::Direct | Route::Delayed => queue.clone(),
                Route::Topic => format!("{queue}.order.created.eu"),
                Route::Fanout | Route::Headers => String::new(),
            };
            let mut headers = text_headers(load.headers);
            if load.exchange == Route::Headers {
                headers = headers.with(HEADER, queue.as_str());
            }
            let headers = (!headers.is_empty()).then(|| headers.encode()).transpose()?;
            Ok(Target { queue, routing_key, headers })
        };
        let targets = (0..load.queues.get()).map(target).collect::<Result<_>>()?;
        Ok(Self { exchange: if load.exchange == Route::Default { String::new() } else { stem }, targets })
    }

    /// Every queue gets a consumer, and every consumer a queue.
    pub(super) fn queues_of(&self, consumer: u32, consumers: u32) -> impl Iterator<Item = &str> {
        let own = self.targets.iter().skip(consumer as usize % self.targets.len()).step_by(consumers as usize);
        own.map(|target| target.queue.as_str())
    }

    pub(super) async fn declare(&self, connection: &Connection, load: &Load) -> Result<()> {
        let channel = connection.channel().await?;
        let exchange = match load.exchange {
            Route::Default => None,
            Route::Direct => Some(Exchange::direct(&self.exchange)),
            Route::Fanout => Some(Exchange::fanout(&self.exchange)),
            Route::Topic => Some(Exchange::topic(&self.exchange)),
            Route::Headers => Some(Exchange::headers(&self.exchange)),
            Route::Delayed => Some(Exchange::direct(&self.exchange).delayed()),
        };
        if let Some(exchange) = exchange {
            channel.declare_exchange(exchange.auto_delete()).await?;
        }
        for Target { queue: name, routing_key, .. } in &self.targets {
            channel.declare_queue(queue(name, load)).await?;
            let binding = |key: &str| Binding::queue(name, &self.exchange, key);
            match load.exchange {
                Route::Default => {}
                Route::Direct | Route::Fanout | Route::Delayed => channel.bind(binding(routing_key)).await?,
                Route::Topic if load.bindings.is_some() => {}
                Route::Topic => channel.bind(binding(&format!("{name}.*.created.#"))).await?,
                Route::Headers => channel.bind(binding("").argument(HEADER, name.as_str())).await?,
            }
        }
        for (binding, target) in (0..load.bindings.unwrap_or(0)).zip(self.targets.iter().cycle()) {
            channel.bind(Binding::queue(&target.queue, &self.exchange, VariedKey::pattern(binding))).await?;
        }
        channel.close().await
    }

    pub(super) async fn remove(&self, connection: &Connection) -> Result<()> {
        let channel = connection.channel().await?;
        for target in &self.targets {
            channel.delete_queue(&target.queue).await?;
        }
        if !self.exchange.is_empty() {
            channel.delete_exchange(&self.exchange).await?;
        }
        connection.close().await
    }
}

fn queue(name: &str, load: &Load) -> Queue {
    let mut queue = Queue::durable(name).argument("x-queue-type", if load.quorum { "quorum" } else { "classic" });
    if load.consumers > 0 && !load.keep {
        queue = queue.argument("x-expires", ABANDONED_MS);
    }
    if let Some(window) = load.dedup {
        queue = queue.dedup_window(window);
    }
    match (load.groups, load.group_by) {
        (None, _) => queue,
        (Some(_), GroupBy::Header) => queue.group_by_header(GROUP_HEADER),
        (Some(_), GroupBy::RoutingKey) => queue.group_by_routing_key(),
    }
}

/// They are as long as a short id. Half of the names start with `x-`, since brokers look more closely at those.
fn text_headers(count: u16) -> Table {
    (0..count).fold(Table::new(), |headers, index| {
        let prefix = if index % 2 == 1 { "x-" } else { "" };
        headers.with(format!("{prefix}header-{index}"), format!("value-{index:012}"))
    })
}
