//! Lists, declares, purges and deletes queues.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use serde_json::{Value as Json, json};

use super::{
    ApiError, ApiResult, Call, connections, figures,
    history::Subject,
    listing::{Row, field_of},
    queue_warnings,
};
use crate::{
    admin::{
        Operator,
        definitions::{entries, export},
        json::{joined, of_table},
        operator::QueueStatus,
    },
    audit::AuditEvent,
    catalog::{Action, Command, QueueEntry, Resource, Vhost},
    mail::QueueCall,
    model::ShardId,
    queue::{QueueReport, WorkReport},
};

struct QueueRow(Arc<Operator>, QueueStatus);

pub(super) async fn list(call: Call) -> ApiResult {
    let shard: Option<ShardId> = call.option("shard")?;
    let queues = call.vhosts()?.into_iter().flat_map(Vhost::queues);
    let queues = queues.filter(|queue| shard.is_none_or(|shard| shard == queue.address.shard())).collect();
    // A shard's number means something only on its own node.
    let reports = match shard {
        Some(_) => call.operator.own_queues(queues).await,
        None => call.operator.queues(queues).await,
    };
    call.list(reports.into_iter().map(|queue| QueueRow(call.operator.clone(), queue)).collect()).await
}

pub(super) async fn show(call: Call) -> ApiResult {
    let queue = call.queue()?;
    let mut reports = call.operator.queues(vec![queue]).await;
    call.operator.load_heads(&mut reports).await;
    let report = reports.pop().ok_or_else(ApiError::not_found)?;
    let connections = if report.report.consumers > 0 || queue.spec.owner.is_some() {
        call.operator.connections().await
    } else {
        Vec::new()
    };
    let consumers = connections::consumers_among(&call, &connections, |_, _, it| it.queue == queue.address).await;
    let tag_where =
        |field: &str, value: Json| consumers.iter().find(|it| it[field] == value).map(|it| &it["consumer_tag"]);
    let mut details = json!({
        "exclusive_consumer_tag": tag_where("exclusive", json!(true)),
        "single_active_consumer_tag": tag_where("activity_status", json!("single_active")),
        "consumer_details": consumers,
        "deliveries": [],
        "incoming": [],
    });
    if let Some(owner) = connections.iter().find(|connection| Some(connection.id) == queue.spec.owner) {
        details["owner_pid_details"] = connections::connection_details(owner);
    }
    let row = joined(QueueRow(call.operator.clone(), report).json(), details);
    call.show(Some(call.with_samples(row, &Subject::queue(queue))?))
}

pub(super) async fn declare(call: Call) -> ApiResult {
    let ((vhost, grants), mut fields) = (call.vhost_and_grants()?, call.fields()?);
    fields.entry("durable").or_insert(json!(false));
    let spec = vhost.with_default_type(Arc::new(entries::queue(fields)?));
    spec.resource().check_new_name()?;
    grants.check(Action::Configure, spec.resource())?;
    call.catalog.check_queue_arguments(&spec)?;
    let existed = vhost.find_queue(spec.name.as_short()).is_some();
    if !existed {
        grants.check_forwarding(spec.resource(), spec.settings().dead_letter_exchange)?;
    }
    let answer = call.put(Command::DeclareQueue(spec.clone()), existed).await?;
    call.operator.traffic().churn.queues_declared += 1;
    // As for a client, the declaration counts as a use, and starts the time that `x-expires` allows.
    if let Some(queue) = call.operator.handles.catalog().vhost(&spec.vhost)?.find_queue(spec.name.as_short()) {
        call.operator.client().call(queue, QueueCall::Count).await.ok();
    }
    Ok(answer)
}

pub(super) async fn delete(call: Call) -> ApiResult {
    let question = QueueCall::Delete { if_unused: call.flag("if-unused"), if_empty: call.flag("if-empty") };
    let queue = call.queue_for(Action::Configure)?;
    call.call_audited(queue, question, |reply, queue, by| reply.deletion_event(queue, by)).await
}

pub(super) async fn purge(call: Call) -> ApiResult {
    call.call_audited(call.queue_for(Action::Read)?, QueueCall::Purge, |reply, queue, by| reply.purge_event(queue, by))
        .await
}

/// It has a route of its own, because an older node or a RabbitMQ would ignore an option and purge everything.
pub(super) async fn purge_parked(call: Call) -> ApiResult {
    let (queue, client) = (call.queue_for(Action::Read)?, call.operator.client());
    if !client.may_ask_for_parked() {
        return Err(ApiError::bad_request("parked messages can be purged alone once every node is upgraded"));
    }
    call.call_audited(queue, QueueCall::PurgeParked, |_, queue, by| {
        Some(AuditEvent::queue_purged(queue, by).flag("parked", true))
    })
    .await
}

pub(super) async fn pause(call: Call) -> ApiResult {
    call.change(Command::Put(call.queue_for(Action::Configure)?.pause_record())).await
}

pub(super) async fn resume(call: Call) -> ApiResult {
    call.change(Command::Remove(call.queue_for(Action::Configure)?.pause_record())).await
}

impl Call {
    /// The path's queue, to look at.
    pub(super) fn queue(&self) -> Result<&QueueEntry, ApiError> {
        let queue = self.vhost()?.find_queue(self.name("name").as_short());
        queue.filter(|queue| !queue.spec.is_reply_queue()).ok_or_else(ApiError::not_found)
    }

    /// The path's queue, to work on. An exclusive one is its connection's alone.
    pub(super) fn queue_for(&self, action: Action) -> Result<&QueueEntry, ApiError> {
        let (vhost, grants) = self.vhost_and_grants()?;
        grants.check(action, Resource::queue(&vhost.name, self.name("name").as_short()))?;
        let queue = self.queue()?;
        if queue.spec.owner.is_some() { Err(queue.spec.locked().into()) } else { Ok(queue) }
    }
}

impl Row for QueueRow {
    fn json(&self) -> Json {
        let Self(operator, status @ QueueStatus { entry: QueueEntry { spec, rules, .. }, .. }) = self;
        let [policy, operator_policy] = rules.policies.each_ref().map(|it| it.as_ref().map(|it| it.name.to_string()));
        let mut own = json!({
            "type": export::queue_type(spec.is_quorum()),
            "exclusive": spec.owner.is_some(),
            "paused": status.entry.is_paused(),
            "policy": policy,
            "operator_policy": operator_policy,
            "effective_policy_definition": of_table(rules.definition().as_table()),
            "warnings": queue_warnings::of(status, &operator.handles.catalog()),
            "internal": false,
            "internal_owner": false,
        });
        if spec.is_quorum() {
            own["delivery_limit"] = rules.settings.delivery_limit.map_or(json!("unlimited"), Json::from);
        }
        // Zeros would say that a queue which is out of reach is empty.
        let contents = status.is_running().then(|| contents(status));
        [export::queue(spec), location(operator, status)].into_iter().chain(contents).fold(own, joined)
    }

    fn field(&self, path: &str) -> Json {
        let Self(operator, status @ QueueStatus { entry, report, .. }) = self;
        let flows = |name| figures::OF_QUEUES.iter().find(|(own, _)| *own == name).map(|(_, flows)| *flows);
        let rate = path.strip_prefix("message_stats.").and_then(|path| flows(path.strip_suffix("_details.rate")?));
        match path {
            "name" => entry.spec.name.to_string().into(),
            "vhost" => entry.spec.vhost.to_string().into(),
            "node" => operator.name_of(status.node).into(),
            "shard" => status.shard.into(),
            "messages" => report.messages().into(),
            "messages_ready" => report.ready.into(),
            "messages_unacknowledged" => report.unacked.into(),
            "messages_delayed" => report.work.delayed.into(),
            "messages_parked" => report.undelivered.parked.into(),
            "consumers" => report.consumers.into(),
            _ if let Some(flows) = rate => report.flows.rate(flows).into(),
            _ => field_of(&self.json(), path).clone(),
        }
    }
}

/// Its state and node and, for a quorum queue, its replicas.
pub(super) fn location(operator: &Operator, queue: &QueueStatus) -> Json {
    let node = operator.name_of(queue.node);
    let own = json!({ "state": queue.state_name(), "node": node });
    if !queue.entry.spec.is_quorum() {
        return own;
    }
    if !queue.entry.address.is_replicated() {
        return joined(own, json!({ "leader": node, "members": [node], "online": [node] }));
    }
    let voters = queue.replicas.iter().filter(|replica| replica.is_voter);
    let lags = queue.replicas.iter().filter_map(|replica| Some((operator.name_of(replica.node), replica.lag?)));
    let group = json!({
        "leader": queue.is_running().then_some(node),
        "members": voters.map(|replica| operator.name_of(replica.node)).collect::<Json>(),
        "online": queue.online_voters().map(|node| operator.name_of(node)).collect::<Json>(),
        "lag": lags.collect::<Json>(),
    });
    joined(own, group)
}

fn work(report: &WorkReport) -> Json {
    let groups = report.blocked_groups.iter().map(|(group, messages)| json!({ "group": group, "messages": messages }));
    json!({
        "next_due": report.next_due,
        "messages_blocked": report.blocked,
        "blocked_groups": groups.collect::<Json>(),
        "dedup_keys": report.dedup_keys,
    })
}

/// Another node's queue has these figures only once every node is upgraded.
fn activity(report: &QueueReport) -> Json {
    let activity = report.activity.as_ref();
    let utilisation = activity.map(|it| it.utilisation).or((report.consumers == 0).then_some(0.0));
    let mut own = json!({
        "consumer_capacity": utilisation,
        "consumer_utilisation": utilisation,
        "head_message_timestamp": report.head_timestamp(),
    });
    if let Some(since) = activity.and_then(|it| it.idle_since) {
        let time = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(since.0));
        own["idle_since"] = time.to_string().replace('Z', "+00:00").into();
    }
    own
}

fn contents(queue @ QueueStatus { entry, report, .. }: &QueueStatus) -> Json {
    let mut own = json!({
        "shard": queue.shard,
        "consumers": report.consumers,
        "memory": report.memory,
        "messages_paged_out": report.paged_out,
        "messages_ram": report.messages().saturating_sub(report.paged_out),
        "message_bytes": report.ready_bytes + report.unacked_bytes + report.work.delayed_bytes,
        "message_bytes_ready": report.ready_bytes,
        "message_bytes_unacknowledged": report.unacked_bytes,
        "messages_dlx": report.undelivered.dead_letters,
        "messages_dropped": report.undelivered.dropped.total(),
        "messages_dropped_by_reason": figures::drops(&report.undelivered.dropped),
    });
    own["message_stats"] = figures::flows(figures::OF_QUEUES, &report.flows);
    own["message_stats"]["duplicate"] = json!(report.work.duplicates);
    for not_kept in [
        "message_bytes_paged_out",
        "message_bytes_persistent",
        "message_bytes_ram",
        "messages_persistent",
        "messages_ready_ram",
        "messages_unacknowledged_ram",
        "storage_version",
    ] {
        own[not_kept] = json!(0);
    }
    if entry.spec.is_quorum() {
        let not_counted = json!({
            "message_bytes_dlx": 0, "messages_dlx": 0, "messages_ready_high": 0, "messages_ready_normal": 0,
            "messages_ready_returned": 0, "publishers": 0, "open_files": {},
        });
        own = joined(own, not_counted);
    }
    [work(&report.work), activity(report), figures::depths([queue]), figures::of_erlang_process()]
        .into_iter()
        .fold(own, joined)
}
