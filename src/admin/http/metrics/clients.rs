//! Connections and channels, in total and one by one.

use super::{
    Readings,
    page::{Labels, Page},
};
use crate::{
    admin::http::{connections, figures::DELIVERIES},
    model::Flow::{self, *},
    protocol::amqp091::{ChannelReport, ConnectionReport},
};

const FLOWS: [(&str, &[Flow], &str); 14] = [
    ("received", &[Publish], "Messages published"),
    ("received_confirm", &[PublishToConfirm], "Messages published in confirm mode"),
    ("confirmed", &[Confirm], "Messages confirmed to publishers"),
    ("routed", &[Route], "Messages routed, once for each queue"),
    ("unroutable_dropped", &[DropUnroutable], "Messages dropped for want of a queue"),
    ("unroutable_returned", &[ReturnUnroutable], "Messages returned for want of a queue"),
    ("delivered", DELIVERIES, "Messages handed to clients"),
    ("delivered_consume_manual_ack", &[Deliver], "Messages delivered to consumers that acknowledge"),
    ("delivered_consume_auto_ack", &[DeliverNoAck], "Messages delivered to consumers that do not acknowledge"),
    ("delivered_get_manual_ack", &[Get], "Messages got, to be acknowledged"),
    ("delivered_get_auto_ack", &[GetNoAck], "Messages got, not to be acknowledged"),
    ("get_empty", &[GetEmpty], "Gets that found no message"),
    ("redelivered", &[Redeliver], "Messages handed to clients again"),
    ("acknowledged", &[Ack], "Messages acknowledged"),
];

/// Channels and queues both have these counters.
pub(super) const DELIVERY_COUNTERS: [(&str, Flow, &str); 7] = [
    ("get_ack_total", Get, "Messages got, to be acknowledged"),
    ("get_total", GetNoAck, "Messages got, not to be acknowledged"),
    ("get_empty_total", GetEmpty, "Gets that found no message"),
    ("messages_delivered_ack_total", Deliver, "Messages delivered to consumers that acknowledge"),
    ("messages_delivered_total", DeliverNoAck, "Messages delivered to consumers that do not acknowledge"),
    ("messages_redelivered_total", Redeliver, "Messages handed to clients again"),
    ("messages_acked_total", Ack, "Messages acknowledged"),
];

/// Channels and exchanges both have these counters.
pub(super) const UNROUTABLE_COUNTERS: [(&str, Flow, &str); 2] = [
    ("messages_unroutable_dropped_total", DropUnroutable, "Messages dropped for want of a queue"),
    ("messages_unroutable_returned_total", ReturnUnroutable, "Messages returned for want of a queue"),
];

pub(super) fn add_totals(page: &mut Page, Readings { connections, totals, .. }: &Readings) {
    let channels = || connections.iter().flat_map(|connection| &connection.channels);
    let consumers = channels().map(|channel| channel.consumers.len() as u64).sum();
    page.figure("connections", "Open connections", connections.len() as u64);
    page.figure("channels", "Open channels", channels().count() as u64);
    page.figure("consumers", "Consumers", consumers);

    let protocol = || vec![("protocol", "amqp091".into())];
    let publishers = channels().filter(|channel| channel.flows.count(&[Publish]) > 0).count();
    page.series("rabbitmq_global_publishers", "Open channels that have published", [(protocol(), publishers as f64)]);
    page.series("rabbitmq_global_consumers", "Consumers", [(protocol(), consumers as f64)]);
    for (name, flows, help) in FLOWS {
        page.series(
            &format!("rabbitmq_global_messages_{name}_total"),
            help,
            [(protocol(), totals.flows.count(flows) as f64)],
        );
    }
    page.histograms("rabbitmq_message_size_bytes", "Sizes of published bodies", 1.0, [(protocol(), totals.body_sizes)]);
}

pub(super) fn add_unroutable_totals(page: &mut Page, readings: &Readings) {
    for (name, flow, help) in UNROUTABLE_COUNTERS {
        page.figure(&format!("channel_{name}"), help, readings.totals.flows.count(&[flow]));
    }
}

pub(super) fn add_connection_bytes(page: &mut Page, readings: &Readings) {
    let mut add = |name, help, flow| add_by_connection(page, readings, name, help, |it| it.flows.count(&[flow]));
    add("connection_incoming_bytes_total", "Bytes received", BytesIn);
    add("connection_outgoing_bytes_total", "Bytes sent", BytesOut);
}

pub(super) fn add_connection_channels(page: &mut Page, readings: &Readings) {
    add_by_connection(page, readings, "connection_channels", "Open channels", |it| it.channels.len() as u64);
}

pub(super) fn add_channel_state(page: &mut Page, readings: &Readings) {
    let mut add = |name, help, read: fn(&ChannelReport) -> u64| add_by_channel(page, readings, name, help, read);
    add("channel_consumers", "Consumers", |it| it.consumers.len() as u64);
    add("channel_messages_unacked", "Messages that wait for an acknowledgement", |it| it.unacked);
    add("channel_messages_unconfirmed", "Publishes that wait for a confirm", |it| it.unconfirmed);
    add("channel_messages_uncommitted", "Publishes in the open transaction", |it| it.uncommitted);
    add("channel_acks_uncommitted", "Acknowledgements in the open transaction", |it| it.uncommitted_acks);
    add("consumer_prefetch", "The prefetch of each new consumer", |it| it.prefetch.into());
    add("channel_prefetch", "The prefetch of the whole channel", |it| it.global_prefetch.into());
}

pub(super) fn add_channel_publishes(page: &mut Page, readings: &Readings) {
    let counters = [
        ("messages_published_total", Publish, "Messages published"),
        ("messages_confirmed_total", Confirm, "Messages confirmed to publishers"),
    ];
    add_channel_counters(page, readings, &counters);
    add_channel_counters(page, readings, &UNROUTABLE_COUNTERS);
}

pub(super) fn add_channel_deliveries(page: &mut Page, readings: &Readings) {
    add_channel_counters(page, readings, &DELIVERY_COUNTERS);
}

fn add_channel_counters(page: &mut Page, readings: &Readings, counters: &[(&str, Flow, &str)]) {
    for (name, flow, help) in counters {
        add_by_channel(page, readings, &format!("channel_{name}"), help, |it| it.flows.count(&[*flow]));
    }
}

fn add_by_channel(page: &mut Page, readings: &Readings, name: &str, help: &str, read: impl Fn(&ChannelReport) -> u64) {
    let each = connections::channels_of(&readings.connections)
        .map(|(connection, channel)| (labels(connections::channel_name(connection, channel)), read(channel) as f64));
    page.figures(name, help, each);
}

fn add_by_connection(
    page: &mut Page,
    readings: &Readings,
    name: &str,
    help: &str,
    read: impl Fn(&ConnectionReport) -> u64,
) {
    page.figures(name, help, readings.connections.iter().map(|it| (labels(connections::name(it)), read(it) as f64)));
}

/// RabbitMQ calls this label `channel` even for a connection.
fn labels(name: String) -> Labels {
    vec![("channel", name)]
}
