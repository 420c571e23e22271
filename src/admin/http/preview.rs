//! Says what a change to a policy or an exchange would affect, by applying its command to a copy of the catalog.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use serde::Serialize;
use serde_json::{Value as Json, json};

use super::{
    ApiError, ApiResult, Call,
    call::{found, off_thread},
    policies,
};
use crate::{
    admin::operator::QueueStatus,
    catalog::{Catalog, Command, Destination, Overflow, Policy, PolicyKind, Reach, Record, Resource, Vhost},
    model::{Error, Name},
};

/// A list in an answer has this many items at most. Its `count` is that of all.
const LISTED_MAX: usize = 100;

/// The queues and exchanges of a vhost, each with the name of the policy that it has.
type Assignments = Vec<(Destination, Option<Name>)>;

/// What new settings do to a queue's present messages.
#[derive(Default, Serialize)]
struct Loss {
    name: String,
    /// A length limit removes this many ready messages at once.
    over_limit: u64,
    /// A limit in bytes decides, so the count takes each message to be of average size.
    is_estimate: bool,
    /// Those messages go to an exchange that exists, and are not simply dropped.
    is_dead_lettered: bool,
    /// The queue has no consumer, and gets a new or shorter `expires`. It would be deleted with these messages.
    expiring: u64,
}

pub(super) async fn policy(call: Call, kind: PolicyKind) -> ApiResult {
    saving_effects(&call, kind).await.map_err(ApiError::of_validation)
}

async fn saving_effects(call: &Call, kind: PolicyKind) -> ApiResult {
    let policy = policies::checked(call, call.fields()?, kind)?;
    let put = |policy| call.catalog.fit_to_level(Command::Put(Record::TypedPolicy(policy)));
    let after = applied(call, put(policy.clone())).await?;
    // With the highest priority, the policy reaches all that it matches.
    let Policy { vhost, name, pattern, scope, definition, .. } = &*policy;
    let (vhost, name, pattern, definition) = (vhost.clone(), name.clone(), pattern.clone(), definition.clone());
    let unrivalled = Policy { vhost, name, kind, pattern, scope: *scope, priority: i64::MAX, definition };
    let unrivalled = applied(call, put(Arc::new(unrivalled))).await?;

    let mut answer = policy_effects(call, &policy, &after, &unrivalled).await?;
    answer["warnings"] = policies::warnings(&policy, Reach::ByType).into();
    found(answer)
}

pub(super) async fn policy_removal(call: Call, kind: PolicyKind) -> ApiResult {
    let policy = policies::find(&call, kind)?.ok_or_else(ApiError::not_found)?;
    let after = applied(&call, Command::Remove(Record::Policy(policy.clone()))).await?;
    found(policy_effects(&call, &policy, &after, &after).await?)
}

pub(super) async fn exchange_removal(call: Call) -> ApiResult {
    let ((before, grants), name) = (call.vhost_and_grants()?, call.exchange_name("name"));
    grants.check_exchange_deletion(Resource::exchange(&before.name, name.as_short()))?;
    call.exchange()?;
    let command = Command::DeleteExchange { vhost: before.name.clone(), name: name.clone(), if_unused: false };
    let catalog = applied(&call, command).await?;
    let after = catalog.vhost(&before.name)?;

    let goes = |name: &Name| before.has_exchange(name) && !after.has_exchange(name);
    let deleted: Vec<_> = before.exchanges().filter(|it| goes(&it.spec.name)).collect();
    let binding_count = |vhost: &Vhost| vhost.exchanges().map(|it| it.bindings().count()).sum::<usize>();
    let destinations = deleted.iter().flat_map(|it| it.bindings()).map(|binding| &binding.destination);
    let (queues, exchanges): (Vec<_>, Vec<_>) = destinations.partition(|it| matches!(it, Destination::Queue(_)));
    let sources = before.bindings_to(&Destination::Exchange(name.clone())).map(|binding| &binding.source);
    let dead_lettering = after.queues().filter(|it| it.rules.settings.dead_letter_exchange.as_ref().is_some_and(goes));
    let alternating = after.exchanges().filter(|it| it.alternate.as_ref().is_some_and(goes));
    let held = call.operator.queues(deleted.iter().filter_map(|it| it.delay_queue.as_ref()).collect()).await;
    let delayed = held.iter().map(|it| it.is_running().then(|| it.report.held_by_exchange())).sum::<Option<u64>>();
    found(json!({
        "bindings": binding_count(before) - binding_count(after),
        "unbound_queues": names(queues.into_iter().map(Destination::name)),
        "unbound_exchanges": names(exchanges.into_iter().map(Destination::name).chain(sources).filter(|it| !goes(it))),
        "auto_deleted": names(deleted.iter().map(|it| &it.spec.name).filter(|it| **it != name)),
        "dead_letter_exchange_of": names(dead_lettering.map(|it| &it.spec.name)),
        "alternate_exchange_of": names(alternating.map(|it| &it.spec.name)),
        "messages_delayed": delayed,
    }))
}

async fn applied(call: &Call, command: Command) -> Result<Catalog, Error> {
    let mut catalog = Catalog::clone(&call.catalog);
    off_thread(move || catalog.apply(&command, &mut Vec::new()).map(|()| catalog)).await
}

async fn policy_effects(call: &Call, policy: &Policy, after: &Catalog, unrivalled: &Catalog) -> Result<Json, ApiError> {
    let (before, after, unrivalled) = (call.vhost()?, after.vhost(&policy.vhost)?, unrivalled.vhost(&policy.vhost)?);
    let is_this = |name: &Option<Name>| name.as_ref() == Some(&policy.name);
    let (mut applies, mut outranked, mut released) = (Vec::new(), Vec::new(), Vec::new());
    for (object, new) in assignments(after, policy.kind) {
        let old = policy_of(before, &object, policy.kind);
        if is_this(&new) {
            applies.push((object, old.filter(|old| *old != policy.name)));
        } else if is_this(&old) {
            released.push((object, new));
        } else if is_this(&policy_of(unrivalled, &object, policy.kind)) {
            outranked.push((object, new));
        }
    }

    let changed = after.queues().filter(|queue| {
        before.find_queue(queue.spec.name.as_short()).is_some_and(|it| it.rules.settings != queue.rules.settings)
    });
    let may_lose = changed.filter(|it| it.rules.settings.has_length_limit() || it.rules.settings.expires.is_some());
    let statuses = call.operator.queues(may_lose.collect()).await;
    let (running, unreachable): (Vec<_>, Vec<_>) = statuses.iter().partition(|status| status.is_running());
    let mut losses: Vec<_> = running.into_iter().map(|status| Loss::of(status, before)).collect();
    losses.retain(|loss| loss.over_limit > 0 || loss.expiring > 0);
    losses.sort_by_key(|loss| (Reverse(loss.over_limit.max(loss.expiring)), loss.name.clone()));
    Ok(json!({
        "applies": objects(applies),
        "outranked": objects(outranked),
        "released": objects(released),
        "messages_over_limit": losses.iter().map(|loss| loss.over_limit).sum::<u64>(),
        "messages_expiring": losses.iter().map(|loss| loss.expiring).sum::<u64>(),
        "is_estimate": losses.iter().any(|loss| loss.is_estimate),
        "losses": { "count": losses.len(), "items": losses[..losses.len().min(LISTED_MAX)] },
        "unreachable": names(unreachable.into_iter().map(|status| &status.entry.spec.name)),
    }))
}

impl Loss {
    /// The status has the queue's present figures, and its entry the new settings.
    fn of(QueueStatus { entry, report, .. }: &QueueStatus, before: &Vhost) -> Self {
        let settings = &entry.rules.settings;
        let mut loss = Self { name: entry.spec.name.to_string(), ..Self::default() };
        if settings.overflow == Overflow::DropHead {
            let by_count = settings.max_length.map_or(0, |limit| report.ready.saturating_sub(limit));
            let excess_bytes = settings.max_length_bytes.map_or(0, |limit| report.ready_bytes.saturating_sub(limit));
            let by_size =
                (u128::from(excess_bytes) * u128::from(report.ready)).div_ceil(report.ready_bytes.max(1).into());
            loss.over_limit = by_count.max(by_size as u64);
            loss.is_estimate = excess_bytes > 0;
            loss.is_dead_lettered = settings.dead_letter_exchange.as_ref().is_some_and(|it| before.has_exchange(it));
        }
        let old_expiry = before.find_queue(entry.spec.name.as_short()).and_then(|it| it.rules.settings.expires);
        if report.consumers == 0 && settings.expires.is_some_and(|new| old_expiry.is_none_or(|old| new < old)) {
            loss.expiring = report.messages() - loss.over_limit;
        }
        loss
    }
}

fn assignments(vhost: &Vhost, kind: PolicyKind) -> Assignments {
    let queues = vhost.queues().map(|queue| Destination::Queue(queue.spec.name.clone()));
    let exchanges = vhost.exchanges().map(|exchange| Destination::Exchange(exchange.spec.name.clone()));
    queues.chain(exchanges).map(|object| (object.clone(), policy_of(vhost, &object, kind))).collect()
}

fn policy_of(vhost: &Vhost, object: &Destination, kind: PolicyKind) -> Option<Name> {
    let policy = match object {
        Destination::Queue(name) => &vhost.find_queue(name.as_short())?.rules.policies[kind as usize],
        Destination::Exchange(name) => &vhost.find_exchange(name.as_short())?.policy,
    };
    policy.as_ref().filter(|policy| policy.kind == kind).map(|policy| policy.name.clone())
}

/// Lists queues and then exchanges, each with the other policy that is involved, if there is one.
fn objects(mut all: Assignments) -> Json {
    let is_exchange = |object: &Destination| matches!(object, Destination::Exchange(_));
    all.sort_by_key(|(object, _)| (is_exchange(object), object.name().clone()));
    let items = all.iter().take(LISTED_MAX).map(|(object, other)| {
        json!({
            "name": object.name().to_string(),
            "type": if is_exchange(object) { "exchange" } else { "queue" },
            "other_policy": other.as_ref().map(ToString::to_string),
        })
    });
    let exchanges = all.iter().filter(|(object, _)| is_exchange(object)).count();
    json!({ "count": all.len(), "queues": all.len() - exchanges, "exchanges": exchanges, "items": items.collect::<Json>() })
}

fn names<'a>(all: impl Iterator<Item = &'a Name>) -> Json {
    let all: BTreeSet<_> = all.collect();
    json!({ "count": all.len(), "items": all.iter().take(LISTED_MAX).map(ToString::to_string).collect::<Json>() })
}
