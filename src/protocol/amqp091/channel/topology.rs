//! Declares, purges and deletes.
//!
//! What the shard's snapshot can answer is answered here. Only a change goes to the catalog's writer, which
//! checks it again, because another connection may have come first.

use std::sync::Arc;

use super::{
    Channel, ConnectionState, Context, Operation,
    direct_reply::{PSEUDO_QUEUE, is_reply_address},
    wire_count,
};
use crate::{
    amqp::{Exception, Method, MethodId, ReplyCode, ShortStr, method::*},
    catalog::{Action, Command, ExchangeSpec, QueueEntry, QueueSpec, Resource},
    mail::QueueCall,
    model::Name,
    routing::ExchangeKind,
};

impl Channel {
    pub(super) fn declare_exchange(
        &mut self,
        method: ExchangeDeclare<'_>,
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let ExchangeDeclare { exchange, kind, durable, auto_delete, internal, nowait, .. } = method;
        let vhost = context.catalog.vhost(&link.vhost)?;
        let name = without_line_breaks(exchange);
        Resource::exchange(&link.vhost, name.as_short()).check_not_default()?;
        if method.passive {
            link.grants.check_any(Resource::exchange(&link.vhost, name.as_short()))?;
            vhost.exchange(name.as_short())?;
        } else {
            let kind = ExchangeKind::named(kind)?;
            let arguments = method.arguments.sorted();
            let spec =
                ExchangeSpec { vhost: link.vhost.clone(), name, kind, durable, auto_delete, internal, arguments };
            link.grants.check(Action::Configure, spec.resource())?;
            let existing = vhost.find_exchange(spec.name.as_short());
            if let Some(existing) = existing {
                existing.spec.check_equivalent(&spec)?;
                context.catalog.check_exchange_not_in_doubt(&spec.vhost, &spec.name)?;
            } else {
                link.grants.check_forwarding(spec.resource(), spec.alternate()?)?;
            }
            // If another client's declaration is still waiting for some node, this one must wait too.
            if !existing.is_some_and(|existing| context.catalog.is_exchange_visible(existing)) {
                let answer = Method::ExchangeDeclareOk(ExchangeDeclareOk {});
                self.await_change(Command::DeclareExchange(spec), ExchangeDeclare::ID, nowait, answer, context);
                return Ok(());
            }
        }
        self.answer(nowait, &ExchangeDeclareOk {}, link);
        Ok(())
    }

    pub(super) fn delete_exchange(
        &mut self,
        ExchangeDelete { exchange, if_unused, nowait }: ExchangeDelete<'_>,
        link: &ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let name = without_line_breaks(exchange);
        link.grants.check_exchange_deletion(Resource::exchange(&link.vhost, name.as_short()))?;
        let command = Command::DeleteExchange { vhost: link.vhost.clone(), name, if_unused };
        self.await_change(command, ExchangeDelete::ID, nowait, Method::ExchangeDeleteOk(ExchangeDeleteOk {}), context);
        Ok(())
    }

    pub(super) fn declare_queue(
        &mut self,
        method: QueueDeclare<'_>,
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let mut name = without_line_breaks(method.queue);
        let vhost = context.catalog.vhost(&link.vhost)?;
        if method.queue == PSEUDO_QUEUE || is_reply_address(method.queue) {
            // A replier asks whether the requester is still there.
            if method.queue != PSEUDO_QUEUE {
                vhost.queue(method.queue)?;
            }
            self.answer(
                method.nowait,
                &QueueDeclareOk { queue: method.queue, message_count: 0, consumer_count: 1 },
                link,
            );
            return Ok(());
        }
        if method.passive {
            link.grants.check_any(Resource::queue(&link.vhost, name.as_short()))?;
            let queue = vhost.queue(name.as_short())?.clone();
            queue.spec.check_access(link.id)?;
            self.ask(queue.address, QueueCall::Count, context);
            self.wait(QueueDeclare::ID, method.nowait, Operation::InspectQueue(queue));
            return Ok(());
        }
        if name.as_bytes().is_empty() {
            name = context.generate_name("amq.gen-");
        } else {
            Resource::queue(&link.vhost, name.as_short()).check_new_name()?;
        }
        let spec = QueueSpec {
            vhost: link.vhost.clone(),
            name,
            durable: method.durable,
            auto_delete: method.auto_delete,
            owner: method.exclusive.then_some(link.id),
            arguments: method.arguments.sorted(),
        };
        link.grants.check(Action::Configure, spec.resource())?;
        let vhost = context.catalog.vhost(&link.vhost)?;
        let spec = vhost.with_default_type(Arc::new(spec));
        spec.check_arguments()?;
        if method.queue.is_empty() && spec.is_quorum() {
            return Err(ReplyCode::PreconditionFailed.because("a quorum queue (x-queue-type) cannot be server-named"));
        }
        if vhost.find_queue(spec.name.as_short()).is_none() {
            link.grants.check_forwarding(spec.resource(), spec.settings().dead_letter_exchange)?;
        }
        context.traffic.churn.queues_declared += 1;
        self.inspect_or_create(spec, method.nowait, context)
    }

    /// A declare ends with the queue's own counts. If the queue turns out to be dead, it is created anew.
    pub(super) fn inspect_or_create(
        &mut self,
        spec: Arc<QueueSpec>,
        nowait: bool,
        context: &mut Context,
    ) -> Result<(), Exception> {
        match context.catalog.vhost(&spec.vhost)?.find_queue(spec.name.as_short()) {
            Some(existing) => {
                existing.spec.check_equivalent(&spec)?;
                context.catalog.check_queue_not_in_doubt(&spec.vhost, &spec.name)?;
                if !context.catalog.is_queue_visible(existing.address) {
                    // Another client's declaration is still waiting for some node, so this one must wait too.
                    self.create_queue(spec, nowait, context);
                    return Ok(());
                }
                self.ask(existing.address, QueueCall::Count, context);
                self.wait(QueueDeclare::ID, nowait, Operation::DeclareQueue(spec));
            }
            None => self.create_queue(spec, nowait, context),
        }
        Ok(())
    }

    pub(super) fn create_queue(&mut self, spec: Arc<QueueSpec>, nowait: bool, context: &mut Context) {
        self.change_catalog(Command::DeclareQueue(spec.clone()), context);
        self.wait(QueueDeclare::ID, nowait, Operation::DeclareQueue(spec));
    }

    pub(super) fn finish_declare(
        &mut self,
        spec: &QueueSpec,
        messages: u64,
        consumers: u32,
        nowait: bool,
        link: &mut ConnectionState,
    ) {
        self.last_declared = Some(spec.name.clone());
        let (queue, message_count) = (spec.name.as_short(), wire_count(messages));
        self.answer(nowait, &QueueDeclareOk { queue, message_count, consumer_count: consumers }, link);
    }

    pub(super) fn purge_queue(
        &mut self,
        method: QueuePurge<'_>,
        link: &ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let queue = self.readable_queue(method.queue, link, context)?;
        self.ask(queue.address, QueueCall::Purge, context);
        self.wait(QueuePurge::ID, method.nowait, Operation::Purge(queue));
        Ok(())
    }

    pub(super) fn delete_queue(
        &mut self,
        QueueDelete { queue, if_unused, if_empty, nowait }: QueueDelete<'_>,
        link: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let name = self.queue_name(queue)?;
        link.grants.check(Action::Configure, Resource::queue(&link.vhost, name.as_short()))?;
        match context.catalog.vhost(&link.vhost)?.find_queue(name.as_short()) {
            Some(queue) => {
                queue.spec.check_access(link.id)?;
                self.ask(queue.address, QueueCall::Delete { if_unused, if_empty }, context);
                self.wait(QueueDelete::ID, nowait, Operation::DeleteQueue);
            }
            None => {
                context.catalog.check_queue_not_in_doubt(&link.vhost, &name)?;
                self.answer(nowait, &QueueDeleteOk { message_count: 0 }, link);
            }
        }
        Ok(())
    }

    pub(super) fn readable_queue(
        &self,
        name: ShortStr<'_>,
        link: &ConnectionState,
        context: &Context,
    ) -> Result<QueueEntry, Exception> {
        let name = self.queue_name(name)?;
        link.grants.check(Action::Read, Resource::queue(&link.vhost, name.as_short()))?;
        let queue = context.catalog.vhost(&link.vhost)?.queue(name.as_short())?;
        queue.spec.check_access(link.id)?;
        Ok(queue.clone())
    }

    pub(super) fn queue_name(&self, name: ShortStr<'_>) -> Result<Name, Exception> {
        match name.is_empty() {
            true => {
                self.last_declared.clone().ok_or_else(|| ReplyCode::NotFound.because("no previously declared queue"))
            }
            false => Ok(without_line_breaks(name)),
        }
    }

    pub(super) fn await_change(
        &mut self,
        command: Command,
        method: MethodId,
        nowait: bool,
        answer: Method<'static>,
        context: &mut Context,
    ) {
        self.change_catalog(command, context);
        self.wait(method, nowait, Operation::Await { replies: 1, answer });
    }
}

/// RabbitMQ drops line breaks from names, which often come from a file or a shell with one attached.
pub(super) fn without_line_breaks(name: ShortStr<'_>) -> Name {
    let kept: Vec<u8> = name.as_bytes().iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect();
    ShortStr::new(&kept).unwrap_or_default().into()
}
