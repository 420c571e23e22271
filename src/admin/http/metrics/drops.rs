//! Messages that were dropped or dead-lettered.

use super::{
    Call,
    page::{Page, exchange_labels, queue_labels},
    queues::type_label,
};
use crate::{
    admin::operator::{DropReport, Totals},
    amqp::ShortStr,
    model::Flow,
    queue::{DeadLetterStrategy, DeathKind, DeathReason, DropReason},
};

pub(super) fn add_dropped(page: &mut Page, call: &Call, drops: &DropReport, totals: &Totals) {
    let dropped = totals.flows.count(&[Flow::DropUnroutable]);
    let by_reason = DropReason::ALL.map(|reason| {
        let on_publishing = if reason == DropReason::Unroutable { dropped } else { 0 };
        (vec![("reason", reason.name().into())], (drops.totals.dropped.of(reason) + on_publishing) as f64)
    });
    page.series("shardmq_messages_dropped_total", "Messages that the broker has dropped", by_reason);

    let (mut by_queue, mut unroutable) = (Vec::new(), drops.by_exchange.clone());
    for (queue, counts) in &drops.by_queue {
        if let Some(exchange) = call.catalog.delayed_exchange_of(*queue)
            && let Ok(vhost) = call.catalog.vhost(&exchange.spec.vhost)
        {
            *unroutable.entry((vhost.id, exchange.id)).or_default() += counts.of(DropReason::Unroutable);
            continue;
        }
        let Some(queue) = call.catalog.queue(*queue).filter(|queue| !queue.spec.is_reply_queue()) else { continue };
        for reason in DropReason::ALL.into_iter().filter(|reason| counts.of(*reason) > 0) {
            let mut labels = queue_labels(&queue.spec);
            labels.push(("reason", reason.name().into()));
            by_queue.push((labels, counts.of(reason) as f64));
        }
    }
    page.series("shardmq_queue_messages_dropped_total", "Messages that the queue has dropped", by_queue);

    let mut by_exchange = Vec::new();
    for vhost in call.catalog.vhosts() {
        let named = vhost.exchanges().map(|exchange| (exchange.id, exchange.spec.name.as_short()));
        for (id, name) in named.chain([(0, ShortStr::default())]) {
            if let Some(count) = unroutable.get(&(vhost.id, id)) {
                by_exchange.push((exchange_labels(&vhost.name, name), *count as f64));
            }
        }
    }
    let name = "rabbitmq_detailed_exchange_messages_unroutable_dropped_total";
    page.series(name, "Messages that the exchange has dropped for want of a queue", by_exchange);
}

/// As in RabbitMQ, the strategy `disabled` counts the messages that had no dead-letter exchange to go to.
pub(super) fn add_dead_letters(page: &mut Page, drops: &DropReport) {
    let labels = |is_quorum, strategy: DeadLetterStrategy| {
        vec![type_label(is_quorum), ("dead_letter_strategy", strategy.name().to_owned())]
    };
    for reason in DeathReason::ALL {
        let mut series = Vec::new();
        for is_quorum in [false, true] {
            for strategy in DeadLetterStrategy::ALL {
                let count = drops.totals.deaths.get(&DeathKind { is_quorum, strategy, reason });
                series.push((labels(is_quorum, strategy), count.copied().unwrap_or(0) as f64));
            }
        }
        let name = format!("rabbitmq_global_messages_dead_lettered_{}_total", reason.name());
        page.series(&name, "Messages that queues have given up for this reason", series);
    }
    let confirmed = [(labels(true, DeadLetterStrategy::AtLeastOnce), drops.totals.confirmed as f64)];
    page.series(
        "rabbitmq_global_messages_dead_lettered_confirmed_total",
        "Dead letters that targets have taken",
        confirmed,
    );
}
