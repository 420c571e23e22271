//! Binds and unbinds queues and exchanges.

use std::sync::Arc;

use super::{Channel, ConnectionState, Context, topology::without_line_breaks};
use crate::{
    amqp::{Exception, Method, ShortStr, Table, method::*},
    catalog::{Binding, Command, Destination},
};

impl Channel {
    pub(super) fn bind_queue(
        &mut self,
        method: QueueBind<'_>,
        link: &ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let QueueBind { queue, exchange, routing_key, nowait, arguments } = method;
        let binding = self.queue_binding(exchange, queue, routing_key, arguments, link, context)?;
        if let Some(queue) = context.catalog.vhost(&link.vhost)?.find_queue(binding.destination.name().as_short()) {
            queue.spec.check_access(link.id)?;
        }
        let command = Command::Bind { vhost: link.vhost.clone(), binding };
        self.await_change(command, QueueBind::ID, nowait, Method::QueueBindOk(QueueBindOk {}), context);
        Ok(())
    }

    pub(super) fn unbind_queue(
        &mut self,
        method: QueueUnbind<'_>,
        link: &ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let binding =
            self.queue_binding(method.exchange, method.queue, method.routing_key, method.arguments, link, context)?;
        let command = Command::Unbind { vhost: link.vhost.clone(), binding };
        self.await_change(command, QueueUnbind::ID, false, Method::QueueUnbindOk(QueueUnbindOk {}), context);
        Ok(())
    }

    /// For `exchange.bind`, and for `exchange.unbind`, which has the same fields.
    pub(super) fn set_exchange_binding(
        &mut self,
        ExchangeBind { destination, source, routing_key, nowait, arguments }: ExchangeBind<'_>,
        exists: bool,
        link: &ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let (vhost, destination) = (link.vhost.clone(), Destination::Exchange(without_line_breaks(destination)));
        let binding = permitted(source, destination, routing_key, arguments, link, context)?;
        let (command, method, answer) = match exists {
            true => (Command::Bind { vhost, binding }, ExchangeBind::ID, Method::ExchangeBindOk(ExchangeBindOk {})),
            false => {
                (Command::Unbind { vhost, binding }, ExchangeUnbind::ID, Method::ExchangeUnbindOk(ExchangeUnbindOk {}))
            }
        };
        self.await_change(command, method, nowait, answer, context);
        Ok(())
    }

    fn queue_binding(
        &self,
        exchange: ShortStr<'_>,
        queue: ShortStr<'_>,
        routing_key: ShortStr<'_>,
        arguments: Table<'_>,
        link: &ConnectionState,
        context: &Context,
    ) -> Result<Arc<Binding>, Exception> {
        let name = self.queue_name(queue)?;
        let routing_key = if queue.is_empty() && routing_key.is_empty() { name.as_short() } else { routing_key };
        permitted(exchange, Destination::Queue(name.clone()), routing_key, arguments, link, context)
    }
}

fn permitted(
    source: ShortStr<'_>,
    destination: Destination,
    routing_key: ShortStr<'_>,
    arguments: Table<'_>,
    link: &ConnectionState,
    context: &Context,
) -> Result<Arc<Binding>, Exception> {
    let source = without_line_breaks(source);
    let binding = Binding { source, destination, routing_key: routing_key.into(), arguments: arguments.sorted() };
    link.grants.check_binding(context.catalog.vhost(&link.vhost)?, &binding)?;
    Ok(Arc::new(binding))
}
