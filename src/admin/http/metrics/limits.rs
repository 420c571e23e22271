//! The limits of vhosts and users. Only a limit that is set has series.

use super::{Call, page::Page};
use crate::admin::http::limits::{LimitStatus, statuses};

pub(super) fn add_limits(page: &mut Page, call: &Call) {
    let statuses = statuses(&call.catalog, &call.operator.own_limit_use());
    let mut add = |name: &str, help: &str, read: fn(&LimitStatus<'_>) -> Option<u64>| {
        let each = statuses.iter().filter(|status| status.value >= 0).filter_map(|status| {
            let (limit, of) = status.key;
            let labels =
                vec![("scope", limit.holder().into()), ("name", of.to_string()), ("limit", limit.name().into())];
            Some((labels, read(status)? as f64))
        });
        page.series(&format!("shardmq_limit_{name}"), help, each);
    };
    add("max", "The value of a vhost's or a user's limit", |status| status.value.try_into().ok());
    add("used", "What this node uses of the limit; for max-queues, the whole cluster", |status| status.used);
    add("waiting", "Channels and HTTP requests that wait for the quota", |status| {
        status.key.0.is_quota().then_some(status.waiting)
    });
    add("slowed", "1 while the quota slows publishers", |status| {
        status.key.0.is_quota().then_some((status.state == "slowed").into())
    });
    add("blocked", "1 while the quota blocks publishers", |status| {
        status.key.0.is_quota().then_some((status.state == "blocked").into())
    });
}
