//! `shardmq vhosts limits` and `shardmq users limits`, and the quotas in a file that goes to RabbitMQ.

use anyhow::Context as _;
use bytesize::ByteSize;
use clap::Args;
use serde_json::{Value as Json, json};

use super::{context::Context, output};
use crate::catalog::Limit;

#[derive(Clone, Copy)]
pub(in crate::cli) enum Setting {
    Lifted,
    AtMost(i64),
}

#[derive(Args)]
pub(in crate::cli) struct VhostLimits {
    vhost: String,
    /// The most connections that it may have, or `none`
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_connections: Option<Setting>,
    /// The most queues that it may have, or `none`
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_queues: Option<Setting>,
    #[command(flatten)]
    rates: Rates,
    /// Block its publishers while its queues hold this much, such as 10GiB, or `none`
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_message_bytes: Option<Setting>,
}

#[derive(Args)]
pub(in crate::cli) struct UserLimits {
    user: String,
    /// The most connections that it may have, or `none`
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_connections: Option<Setting>,
    /// The most channels that it may have, over all its connections, or `none`
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_channels: Option<Setting>,
    #[command(flatten)]
    rates: Rates,
}

#[derive(Args)]
struct Rates {
    /// Slow its publishers to this many messages a second, or `none`
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_publish_rate: Option<Setting>,
    /// Slow its publishers to this much a second, such as 5MiB, or `none`
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_publish_bytes_rate: Option<Setting>,
}

impl VhostLimits {
    pub(super) fn run(self, context: &Context) -> anyhow::Result<()> {
        context.global("vhost", "vhosts", &self.vhost).get()?;
        let settings = [
            (Limit::VhostConnections, self.max_connections),
            (Limit::VhostQueues, self.max_queues),
            (Limit::VhostPublishRate, self.rates.max_publish_rate),
            (Limit::VhostPublishBytesRate, self.rates.max_publish_bytes_rate),
            (Limit::VhostMessageBytes, self.max_message_bytes),
        ];
        change_and_show("vhost-limits", &self.vhost, &settings, context)
    }
}

impl UserLimits {
    pub(super) fn run(self, context: &Context) -> anyhow::Result<()> {
        context.global("user", "users", &self.user).get()?;
        let settings = [
            (Limit::UserConnections, self.max_connections),
            (Limit::UserChannels, self.max_channels),
            (Limit::UserPublishRate, self.rates.max_publish_rate),
            (Limit::UserPublishBytesRate, self.rates.max_publish_bytes_rate),
        ];
        change_and_show("user-limits", &self.user, &settings, context)
    }
}

fn change_and_show(
    route: &str,
    of: &str,
    settings: &[(Limit, Option<Setting>)],
    context: &Context,
) -> anyhow::Result<()> {
    let limits = context.api.at(route).join([of]);
    for (limit, setting) in settings {
        let one = limits.join([limit.name()]);
        let changed = match setting {
            Some(Setting::AtMost(value)) => one.put(&json!({ "value": value })).map(drop),
            Some(Setting::Lifted) => one.delete(),
            None => Ok(()),
        };
        changed.with_context(|| format!("cannot set {}", limit.name()))?;
    }
    let now = limits.get()?;
    let values = || settings.iter().map(|(limit, _)| (limit, now[0]["value"][limit.name()].as_u64()));
    // RabbitMQ has no quotas, so one that is not set is left out.
    let shown = values().filter(|(limit, value)| value.is_some() || !limit.is_quota());
    context.print(&Json::from_iter(shown.map(|(limit, value)| (limit.name(), value))), || {
        let line = |(limit, value): (&Limit, Option<u64>)| {
            let text = match value {
                None => "none".into(),
                Some(size) if limit.counts_bytes() => format!("{size} ({})", ByteSize(size)),
                Some(count) => count.to_string(),
            };
            format!("{:24}{text}\n", limit.name())
        };
        values().map(line).collect()
    })
}

/// RabbitMQ would stop its import at the first quota, so they are removed for it. Returns a description of each.
pub(super) fn skip_quotas_for_rabbitmq(definitions: &mut Json, context: &Context) -> anyhow::Result<Vec<String>> {
    let mut found = Vec::new();
    let places = [("users", "limits", "user", "name"), ("parameters", "value", "vhost", "vhost")];
    for (list, field, holder, name_field) in places {
        for (index, entry) in output::items(&definitions[list]).iter().enumerate() {
            let quotas = Limit::OF_VHOSTS.iter().filter(|it| it.is_quota() && !entry[field][it.name()].is_null());
            // The export of one vhost does not name it.
            let of = entry[name_field].as_str().or(context.scope.as_deref()).unwrap_or_default();
            found.extend(quotas.map(|quota| (format!("/{list}/{index}/{field}"), quota.name(), holder, of.to_owned())));
        }
    }
    if found.is_empty() || context.api.is_shardmq()? {
        return Ok(Vec::new());
    }
    let remove = |(pointer, quota, holder, of): (String, &str, &str, String)| {
        if let Some(Json::Object(limits)) = definitions.pointer_mut(&pointer) {
            limits.remove(quota);
        }
        format!("{quota} of {holder} '{of}', because RabbitMQ has no quotas")
    };
    Ok(found.into_iter().map(remove).collect())
}

fn parse_count(text: &str) -> Result<Setting, &'static str> {
    setting(text, text.parse().ok()).ok_or("give a whole number, or `none`")
}

fn parse_size(text: &str) -> Result<Setting, &'static str> {
    setting(text, text.parse().ok().map(|ByteSize(size)| size)).ok_or("give a size such as 512MiB, or `none`")
}

fn setting(text: &str, number: Option<u64>) -> Option<Setting> {
    if text == "none" { Some(Setting::Lifted) } else { number?.try_into().ok().map(Setting::AtMost) }
}
