//! Counts and rates under RabbitMQ's names.

use serde_json::{Value as Json, json};

use crate::{
    admin::operator::QueueStatus,
    model::{
        Flow::{self, *},
        Reading,
    },
    queue::{DropCounts, DropReason},
};

pub(super) type Figures = [(&'static str, &'static [Flow])];

pub(super) const DELIVERIES: &[Flow] = &[Deliver, DeliverNoAck, Get, GetNoAck];
pub(super) const OF_CLIENTS: &Figures = &[
    ("confirm", &[Confirm]),
    ("return_unroutable", &[ReturnUnroutable]),
    ("drop_unroutable", &[DropUnroutable]),
    ("publish", &[Publish]),
    ("deliver", &[Deliver]),
    ("deliver_no_ack", &[DeliverNoAck]),
    ("get", &[Get]),
    ("get_no_ack", &[GetNoAck]),
    ("get_empty", &[GetEmpty]),
    ("deliver_get", DELIVERIES),
    ("redeliver", &[Redeliver]),
    ("ack", &[Ack]),
];
pub(super) const OF_QUEUES: &Figures = OF_CLIENTS.split_at(3).1;
pub(super) const OF_EXCHANGES: &Figures = &[
    ("publish_in", &[Publish]),
    ("publish_out", &[Route]),
    ("drop_unroutable", &[DropUnroutable]),
    ("return_unroutable", &[ReturnUnroutable]),
];
pub(super) const OF_SOCKETS: &Figures = &[("recv_oct", &[BytesIn]), ("send_oct", &[BytesOut])];

pub(super) fn flows(figures: &Figures, reading: &Reading) -> Json {
    figures.iter().flat_map(|(name, flows)| with_rate(name, reading.count(flows), reading.rate(flows))).collect()
}

/// Formats values that have no rate. They get a rate of zero, because typed clients need the field.
pub(super) fn levels<'a>(figures: impl IntoIterator<Item = (&'a str, u64)>) -> Json {
    figures.into_iter().flat_map(|(name, figure)| with_rate(name, figure, 0.0)).collect()
}

pub(super) fn depths<'a>(queues: impl IntoIterator<Item = &'a QueueStatus>) -> Json {
    let (mut ready, mut unacked, mut delayed, mut parked) = (0, 0, 0, 0);
    for QueueStatus { report, .. } in queues {
        ready += report.ready;
        unacked += report.unacked;
        delayed += report.work.delayed;
        parked += report.undelivered.parked;
    }
    levels([
        ("messages", ready + unacked + delayed),
        ("messages_ready", ready),
        ("messages_unacknowledged", unacked),
        ("messages_delayed", delayed),
        ("messages_parked", parked),
    ])
}

/// Leaves out the reasons that have not occurred.
pub(super) fn drops(counts: &DropCounts) -> Json {
    let by_reason = DropReason::ALL.into_iter().map(|reason| (reason.name(), counts.of(reason)));
    by_reason.filter(|(_, count)| *count > 0).collect()
}

/// Returns placeholders for the fields that only make sense in Erlang.
pub(super) fn of_erlang_process() -> Json {
    let settings = ["fullsweep_after", "max_heap_size", "min_bin_vheap_size", "min_heap_size", "minor_gcs"];
    let mut fields = levels([("reductions", 0)]);
    fields["garbage_collection"] = settings.into_iter().map(|name| (name, 0)).collect();
    fields
}

fn with_rate(name: &str, count: u64, rate: f64) -> [(String, Json); 2] {
    [(name.into(), count.into()), (format!("{name}_details"), json!({ "rate": (rate * 10.0).round() / 10.0 }))]
}
