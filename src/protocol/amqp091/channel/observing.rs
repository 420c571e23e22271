//! Tells the shard's tracer and its list of publishers what a channel does.

use crate::{
    catalog::Catalog,
    endpoint::Deliveries,
    model::{MessageParts, QueueAddress},
    protocol::amqp091::{ConnectionState, Context, Trace, TraceEvent, Tracer},
};

/// The message has gone to the queues in `context.routes`.
#[inline(never)]
pub(super) fn sample_routes(connection: &mut ConnectionState, context: &mut Context) {
    connection.flush_route_sample(context);
    if connection.route_sampler.begin(&context.routes, context.outbox.publishes(), context.now) {
        context.traffic.publishers.note_sampling(connection.id.0, context.now);
    }
}

/// The message is routed to the queues in `context.routes`.
#[cold]
pub(super) fn trace_publish(
    message: &MessageParts<'_>,
    channel: u16,
    connection: &ConnectionState,
    context: &mut Context,
) {
    let trace = describe(TraceEvent::Publish { queues: &context.routes }, *message, channel, connection);
    context.tracer.add(&trace, &context.catalog, context.pools.ingress_max);
}

#[cold]
pub(super) fn trace_deliveries<Data>(
    deliveries: &Deliveries<'_, '_, Data>,
    channel: u16,
    connection: &ConnectionState,
    tracer: &mut Tracer,
    catalog: &Catalog,
    ingress_max: usize,
) {
    let event = TraceEvent::Delivery { queue: deliveries.queue, redelivered: deliveries.redelivered };
    for message in deliveries.messages.peek() {
        tracer.add(&describe(event, message.parts(), channel, connection), catalog, ingress_max);
    }
}

#[cold]
pub(super) fn trace_get(
    message: &MessageParts<'_>,
    queue: QueueAddress,
    redelivered: bool,
    channel: u16,
    connection: &ConnectionState,
    context: &mut Context,
) {
    context.trace(&describe(TraceEvent::Delivery { queue, redelivered }, *message, channel, connection));
}

fn describe<'a>(
    event: TraceEvent<'a>,
    message: MessageParts<'a>,
    channel: u16,
    connection: &'a ConnectionState,
) -> Trace<'a> {
    Trace { event, message, vhost: &connection.vhost, client: connection.client(), channel }
}
