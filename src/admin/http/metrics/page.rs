//! Writes Prometheus's text format.

use prometheus::{
    TextEncoder,
    proto::{self, LabelPair, Metric, MetricFamily, MetricType},
};

use crate::{
    amqp::ShortStr,
    catalog::QueueSpec,
    model::{Bounds, Histogram, Name},
};

pub(super) type Labels = Vec<(&'static str, String)>;

pub(super) struct Page {
    /// RabbitMQ's names for the same figure differ between routes only in this.
    prefix: &'static str,
    pub(super) text: String,
}

impl Page {
    pub(super) fn new(prefix: &'static str) -> Self {
        Self { prefix, text: String::new() }
    }

    /// Adds one of RabbitMQ's metrics that has no labels. The name gets the page's prefix.
    pub(super) fn figure(&mut self, name: &str, help: &str, figure: u64) {
        self.figures(name, help, [(Labels::new(), figure as f64)]);
    }

    /// Adds one of RabbitMQ's metrics. The name gets the page's prefix.
    pub(super) fn figures(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, f64)>) {
        self.series(&format!("{}{name}", self.prefix), help, values);
    }

    /// A name that ends in `_total` makes a counter, and any other a gauge.
    pub(super) fn series(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, f64)>) {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        let metrics = values.into_iter().map(|(labels, value)| {
            let (mut metric, mut counter, mut gauge) =
                (labelled(labels), proto::Counter::default(), proto::Gauge::default());
            counter.set_value(value);
            gauge.set_value(value);
            metric.set_counter(counter);
            metric.set_gauge(gauge);
            metric
        });
        self.family(name, help, kind, metrics.collect());
    }

    /// The bounds and sums are divided by `unit`.
    pub(super) fn histograms<Buckets: Bounds>(
        &mut self,
        name: &str,
        help: &str,
        unit: f64,
        values: impl IntoIterator<Item = (Labels, Histogram<Buckets>)>,
    ) {
        let bucket = |(bound, count)| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound as f64 / unit);
            bucket.set_cumulative_count(count);
            bucket
        };
        let metrics = values.into_iter().map(|(labels, value)| {
            let (mut metric, mut histogram) = (labelled(labels), proto::Histogram::default());
            histogram.set_sample_count(value.count());
            histogram.set_sample_sum(value.sum as f64 / unit);
            histogram.set_bucket(value.buckets().map(bucket).collect());
            metric.set_histogram(histogram);
            metric
        });
        self.family(name, help, MetricType::HISTOGRAM, metrics.collect());
    }

    fn family(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        if metrics.is_empty() {
            return;
        }
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics);
        TextEncoder.encode_utf8(&[family], &mut self.text).expect("it has a name and metrics");
    }
}

pub(super) fn exchange_labels(vhost: &Name, exchange: ShortStr<'_>) -> Labels {
    vec![("vhost", vhost.to_string()), ("exchange", exchange.to_string())]
}

pub(super) fn queue_labels(queue: &QueueSpec) -> Labels {
    vec![("vhost", queue.vhost.to_string()), ("queue", queue.name.to_string())]
}

fn labelled(labels: Labels) -> Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    Metric::from_label(labels.into_iter().map(pair).collect())
}
