//! Declares, binds, purges and deletes.
//!
//! What the shard's snapshot can answer is answered here. Only a change goes to the catalog's writer, which
//! checks it again, because another connection may have come first.

use std::sync::Arc;

use super::{
    direct_reply::{PSEUDO_QUEUE, is_reply_address},
    state::{ChannelState, Operation},
};
use crate::{
    amqp::{Exception, Method, ReplyCode, ShortStr, Table, method::*},
    catalog::{Action, Binding, Command, Destination, ExchangeSpec, QueueEntry, QueueSpec, Resource},
    mail::QueueCall,
    model::Name,
    protocol::amqp091::{ConnectionState, Context},
    routing::ExchangeKind,
};

/// Carries out the methods in which an empty queue name stands for the queue that the channel last declared.
#[derive(Default)]
pub(super) struct Topology {
    last_declared: Option<Name>,
}

impl Topology {
    pub(super) fn note_declared(&mut self, queue: &Name) {
        self.last_declared = Some(queue.clone());
    }

    pub(super) fn readable_queue(
        &self,
        name: ShortStr<'_>,
        connection: &ConnectionState,
        context: &Context,
    ) -> Result<QueueEntry, Exception> {
        let name = self.queue_name(name)?;
        connection.grants.check(Action::Read, Resource::queue(&connection.vhost, name.as_short()))?;
        let queue = context.catalog.vhost(&connection.vhost)?.queue(name.as_short())?;
        queue.spec.check_access(connection.id)?;
        Ok(queue.clone())
    }

    pub(super) fn purge_queue(
        &self,
        method: QueuePurge<'_>,
        channel: &mut ChannelState,
        connection: &ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let queue = self.readable_queue(method.queue, connection, context)?;
        channel.endpoint.call(queue.address, QueueCall::Purge, &mut context.outbox);
        channel.wait(QueuePurge::ID, method.nowait, Operation::Purge(queue));
        Ok(())
    }

    pub(super) fn delete_queue(
        &self,
        QueueDelete { queue, if_unused, if_empty, nowait }: QueueDelete<'_>,
        channel: &mut ChannelState,
        connection: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let name = self.queue_name(queue)?;
        connection.grants.check(Action::Configure, Resource::queue(&connection.vhost, name.as_short()))?;
        let Some(queue) = context.catalog.vhost(&connection.vhost)?.find_queue(name.as_short()) else {
            context.catalog.check_queue_not_in_doubt(&connection.vhost, &name)?;
            channel.answer(nowait, &QueueDeleteOk { message_count: 0 }, connection);
            return Ok(());
        };
        queue.spec.check_access(connection.id)?;
        channel.endpoint.call(queue.address, QueueCall::Delete { if_unused, if_empty }, &mut context.outbox);
        let operation = Operation::DeleteQueue { spec: queue.spec.clone(), cancelled: Vec::new() };
        channel.wait(QueueDelete::ID, nowait, operation);
        Ok(())
    }

    pub(super) fn bind_queue(
        &self,
        QueueBind { queue, exchange, routing_key, nowait, arguments }: QueueBind<'_>,
        channel: &mut ChannelState,
        connection: &ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let binding = self.queue_binding(exchange, queue, routing_key, arguments, connection, context)?;
        let vhost = context.catalog.vhost(&connection.vhost)?;
        if let Some(queue) = vhost.find_queue(binding.destination.name().as_short()) {
            queue.spec.check_access(connection.id)?;
        }
        let command = Command::Bind { vhost: connection.vhost.clone(), binding };
        channel.endpoint.change_catalog(command, connection.actor(), &mut context.outbox);
        channel.wait(QueueBind::ID, nowait, Operation::Answer(Method::QueueBindOk(QueueBindOk {})));
        Ok(())
    }

    pub(super) fn unbind_queue(
        &self,
        QueueUnbind { queue, exchange, routing_key, arguments }: QueueUnbind<'_>,
        channel: &mut ChannelState,
        connection: &ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let binding = self.queue_binding(exchange, queue, routing_key, arguments, connection, context)?;
        let command = Command::Unbind { vhost: connection.vhost.clone(), binding };
        channel.endpoint.change_catalog(command, connection.actor(), &mut context.outbox);
        channel.wait(QueueUnbind::ID, false, Operation::Answer(Method::QueueUnbindOk(QueueUnbindOk {})));
        Ok(())
    }

    fn queue_binding(
        &self,
        exchange: ShortStr<'_>,
        queue: ShortStr<'_>,
        routing_key: ShortStr<'_>,
        arguments: Table<'_>,
        connection: &ConnectionState,
        context: &Context,
    ) -> Result<Arc<Binding>, Exception> {
        let name = self.queue_name(queue)?;
        let routing_key = if queue.is_empty() && routing_key.is_empty() { name.as_short() } else { routing_key };
        permitted_binding(exchange, Destination::Queue(name.clone()), routing_key, arguments, connection, context)
    }

    fn queue_name(&self, name: ShortStr<'_>) -> Result<Name, Exception> {
        if !name.is_empty() {
            return Ok(without_line_breaks(name));
        }
        self.last_declared.clone().ok_or_else(|| ReplyCode::NotFound.because("no previously declared queue"))
    }
}

pub(super) fn declare_queue(
    method: QueueDeclare<'_>,
    channel: &mut ChannelState,
    connection: &mut ConnectionState,
    context: &mut Context,
) -> Result<(), Exception> {
    let mut name = without_line_breaks(method.queue);
    let vhost = context.catalog.vhost(&connection.vhost)?;
    if method.queue == PSEUDO_QUEUE || is_reply_address(method.queue) {
        // A replier asks whether the requester is still there.
        if method.queue != PSEUDO_QUEUE {
            vhost.queue(method.queue)?;
        }
        let answer = QueueDeclareOk { queue: method.queue, message_count: 0, consumer_count: 1 };
        channel.answer(method.nowait, &answer, connection);
        return Ok(());
    }
    if method.passive {
        connection.grants.check_any(Resource::queue(&connection.vhost, name.as_short()))?;
        let queue = vhost.queue(name.as_short())?.clone();
        queue.spec.check_access(connection.id)?;
        channel.endpoint.call(queue.address, QueueCall::Count, &mut context.outbox);
        channel.wait(QueueDeclare::ID, method.nowait, Operation::InspectQueue(queue));
        return Ok(());
    }
    if name.as_bytes().is_empty() {
        name = context.generate_name("amq.gen-");
    } else {
        Resource::queue(&connection.vhost, name.as_short()).check_new_name()?;
    }
    let spec = QueueSpec {
        vhost: connection.vhost.clone(),
        name,
        durable: method.durable,
        auto_delete: method.auto_delete,
        owner: method.exclusive.then_some(connection.id),
        arguments: QueueSpec::without_undefined_type(method.arguments.sorted()),
    };
    connection.grants.check(Action::Configure, spec.resource())?;
    let vhost = context.catalog.vhost(&connection.vhost)?;
    let spec = vhost.with_default_type(Arc::new(spec));
    context.catalog.check_queue_arguments(&spec)?;
    if method.queue.is_empty() && spec.is_quorum() {
        return Err(ReplyCode::PreconditionFailed.because("a quorum queue (x-queue-type) cannot be server-named"));
    }
    if vhost.find_queue(spec.name.as_short()).is_none() {
        connection.grants.check_forwarding(spec.resource(), spec.settings().dead_letter_exchange)?;
    }
    context.traffic.churn.queues_declared += 1;
    inspect_or_create(spec, method.nowait, channel, connection, context)
}

/// A declare ends with the queue's own counts. If the queue turns out to be deleted, it is created anew.
pub(super) fn inspect_or_create(
    spec: Arc<QueueSpec>,
    nowait: bool,
    channel: &mut ChannelState,
    connection: &ConnectionState,
    context: &mut Context,
) -> Result<(), Exception> {
    if let Some(existing) = context.catalog.vhost(&spec.vhost)?.find_queue(spec.name.as_short()) {
        context.catalog.check_redeclaration(&existing.spec, &spec)?;
        context.catalog.check_queue_not_in_doubt(&spec.vhost, &spec.name)?;
        // If another client's declaration is still waiting for some node, this one must wait too.
        if context.catalog.is_queue_visible(existing.address) {
            channel.endpoint.call(existing.address, QueueCall::Count, &mut context.outbox);
            channel.wait(QueueDeclare::ID, nowait, Operation::DeclareQueue(spec));
            return Ok(());
        }
    }
    create_queue(spec, nowait, channel, connection, context);
    Ok(())
}

pub(super) fn create_queue(
    spec: Arc<QueueSpec>,
    nowait: bool,
    channel: &mut ChannelState,
    connection: &ConnectionState,
    context: &mut Context,
) {
    channel.endpoint.change_catalog(Command::DeclareQueue(spec.clone()), connection.actor(), &mut context.outbox);
    channel.wait(QueueDeclare::ID, nowait, Operation::DeclareQueue(spec));
}

pub(super) fn declare_exchange(
    method: ExchangeDeclare<'_>,
    channel: &mut ChannelState,
    connection: &mut ConnectionState,
    context: &mut Context,
) -> Result<(), Exception> {
    let ExchangeDeclare { exchange, kind, durable, auto_delete, internal, nowait, .. } = method;
    let vhost = context.catalog.vhost(&connection.vhost)?;
    let name = without_line_breaks(exchange);
    Resource::exchange(&connection.vhost, name.as_short()).check_not_default()?;
    if method.passive {
        connection.grants.check_any(Resource::exchange(&connection.vhost, name.as_short()))?;
        vhost.exchange(name.as_short())?;
        channel.answer(nowait, &ExchangeDeclareOk {}, connection);
        return Ok(());
    }
    let kind = ExchangeKind::named(kind)?;
    let arguments = method.arguments.sorted();
    let spec = ExchangeSpec { vhost: connection.vhost.clone(), name, kind, durable, auto_delete, internal, arguments };
    connection.grants.check(Action::Configure, spec.resource())?;
    if let Some(existing) = vhost.find_exchange(spec.name.as_short()) {
        existing.spec.check_equivalent(&spec)?;
        context.catalog.check_exchange_not_in_doubt(&spec.vhost, &spec.name)?;
        // If another client's declaration is still waiting for some node, this one must wait too.
        if context.catalog.is_exchange_visible(existing) {
            channel.answer(nowait, &ExchangeDeclareOk {}, connection);
            return Ok(());
        }
    } else {
        connection.grants.check_forwarding(spec.resource(), spec.alternate()?)?;
    }
    channel.endpoint.change_catalog(Command::DeclareExchange(spec), connection.actor(), &mut context.outbox);
    channel.wait(ExchangeDeclare::ID, nowait, Operation::Answer(Method::ExchangeDeclareOk(ExchangeDeclareOk {})));
    Ok(())
}

pub(super) fn delete_exchange(
    ExchangeDelete { exchange, if_unused, nowait }: ExchangeDelete<'_>,
    channel: &mut ChannelState,
    connection: &ConnectionState,
    context: &mut Context,
) -> Result<(), Exception> {
    let name = without_line_breaks(exchange);
    connection.grants.check_exchange_deletion(Resource::exchange(&connection.vhost, name.as_short()))?;
    let command = Command::DeleteExchange { vhost: connection.vhost.clone(), name, if_unused };
    channel.endpoint.change_catalog(command, connection.actor(), &mut context.outbox);
    channel.wait(ExchangeDelete::ID, nowait, Operation::Answer(Method::ExchangeDeleteOk(ExchangeDeleteOk {})));
    Ok(())
}

pub(super) fn bind_exchange(
    ExchangeBind { destination, source, routing_key, nowait, arguments }: ExchangeBind<'_>,
    channel: &mut ChannelState,
    connection: &ConnectionState,
    context: &mut Context,
) -> Result<(), Exception> {
    let destination = Destination::Exchange(without_line_breaks(destination));
    let binding = permitted_binding(source, destination, routing_key, arguments, connection, context)?;
    let command = Command::Bind { vhost: connection.vhost.clone(), binding };
    channel.endpoint.change_catalog(command, connection.actor(), &mut context.outbox);
    channel.wait(ExchangeBind::ID, nowait, Operation::Answer(Method::ExchangeBindOk(ExchangeBindOk {})));
    Ok(())
}

pub(super) fn unbind_exchange(
    ExchangeUnbind { destination, source, routing_key, nowait, arguments }: ExchangeUnbind<'_>,
    channel: &mut ChannelState,
    connection: &ConnectionState,
    context: &mut Context,
) -> Result<(), Exception> {
    let destination = Destination::Exchange(without_line_breaks(destination));
    let binding = permitted_binding(source, destination, routing_key, arguments, connection, context)?;
    let command = Command::Unbind { vhost: connection.vhost.clone(), binding };
    channel.endpoint.change_catalog(command, connection.actor(), &mut context.outbox);
    channel.wait(ExchangeUnbind::ID, nowait, Operation::Answer(Method::ExchangeUnbindOk(ExchangeUnbindOk {})));
    Ok(())
}

fn permitted_binding(
    source: ShortStr<'_>,
    destination: Destination,
    routing_key: ShortStr<'_>,
    arguments: Table<'_>,
    connection: &ConnectionState,
    context: &Context,
) -> Result<Arc<Binding>, Exception> {
    let source = without_line_breaks(source);
    let binding = Binding { source, destination, routing_key: routing_key.into(), arguments: arguments.sorted() };
    connection.grants.check_binding(&connection.user, context.catalog.vhost(&connection.vhost)?, &binding)?;
    Ok(Arc::new(binding))
}

/// RabbitMQ drops line breaks from names, which often come from a file or a shell with one attached.
fn without_line_breaks(name: ShortStr<'_>) -> Name {
    let kept: Vec<u8> = name.as_bytes().iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect();
    ShortStr::new(&kept).unwrap_or_default().into()
}
