//! Each exchange and vhost.

use super::{
    Readings,
    clients::UNROUTABLE_COUNTERS,
    page::{Labels, Page, exchange_labels},
};
use crate::{
    catalog::{Exchange, Vhost},
    model::Flow,
};

pub(super) fn add_publishes(page: &mut Page, readings: &Readings) {
    let published = ("messages_published_total", Flow::Publish, "Messages published");
    for (name, flow, help) in [published].into_iter().chain(UNROUTABLE_COUNTERS) {
        let each = readings.exchanges.iter().map(|(labels, flows)| (labels.clone(), flows.count(&[flow]) as f64));
        page.figures(&format!("exchange_{name}"), help, each);
    }
}

pub(super) fn add_vhosts(page: &mut Page, readings: &Readings) {
    let each = readings.vhosts().map(|vhost| (vec![("vhost", vhost.name.to_string())], 1.0));
    page.series("rabbitmq_cluster_vhost_status", "1 for each vhost, since a vhost cannot stop", each);
}

pub(super) fn add_names(page: &mut Page, readings: &Readings) {
    let each = readings.vhosts().flat_map(Vhost::exchanges).map(|exchange| (typed_labels(exchange), 1.0));
    page.series("rabbitmq_cluster_exchange_name", "1 for each exchange", each);
}

pub(super) fn add_bindings(page: &mut Page, readings: &Readings) {
    let exchanges = readings.vhosts().flat_map(Vhost::exchanges);
    let each = exchanges.map(|exchange| (typed_labels(exchange), exchange.bindings().count() as f64));
    page.series("rabbitmq_cluster_exchange_bindings", "Bindings from the exchange", each);
}

fn typed_labels(Exchange { spec, .. }: &Exchange) -> Labels {
    [exchange_labels(&spec.vhost, spec.name.as_short()), vec![("type", spec.kind.name().into())]].concat()
}
