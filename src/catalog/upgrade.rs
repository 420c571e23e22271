//! Adapts an operator's commands to a catalog that an earlier release stored, or still shares during an upgrade.

use std::{collections::HashSet, sync::Arc};

use super::{Catalog, Command, Destination, Policy, Reach, Record, Resource, Vhost};
use crate::model::Name;

impl Catalog {
    /// Uses the old record for a policy whose reach makes no difference, and clears a limit that is to be negative, so
    /// that a cluster accepts them during an upgrade.
    pub fn fit_to_level(&self, command: Command) -> Command {
        if command.feature_level() <= self.feature_level() {
            return command;
        }
        match command {
            Command::All(commands) => Command::All(commands.into_iter().map(|it| self.fit_to_level(it)).collect()),
            Command::Put(Record::TypedPolicy(policy)) if means_the_same_with_either_reach(&policy) => {
                Command::Put(Record::Policy(policy))
            }
            Command::Put(Record::Limit { limit, of, .. }) if !limit.is_quota() => {
                Command::Remove(Record::Limit { limit, of, max: 0 })
            }
            command => command,
        }
    }

    /// Adapts a definitions file that is loaded at each start. Starting a new release with the old file must neither
    /// change the policy of a queue or an exchange, nor fail while other nodes have not been upgraded.
    pub fn fit_start_up(&self, command: Command) -> Command {
        let Command::All(mut commands) = command else { return command };
        commands.retain(|command| match command {
            Command::Put(Record::TypedPolicy(policy)) => !self.keeps_as_stored(policy),
            _ => true,
        });
        self.leave_out_dropped_policies(&mut commands);
        let mut commands = commands.into_iter().map(|command| self.fit_to_level(command)).collect();
        self.leave_out_higher_levels(&mut commands);
        Command::All(commands)
    }

    /// Whether an earlier release stored this same policy. That release left out the unsupported keys.
    fn keeps_as_stored(&self, policy: &Policy) -> bool {
        let Some((stored, Reach::Legacy)) = self.stored_policy(policy) else { return false };
        let supported = policy.definition.as_table().iter().filter(|(key, _)| Policy::has_legacy_key(*key)).collect();
        let is_same = stored.pattern == policy.pattern
            && stored.scope == policy.scope
            && stored.priority == policy.priority
            && stored.definition == supported;
        if is_same && !means_the_same_with_either_reach(policy) {
            tracing::warn!(
                vhost = ?policy.vhost,
                policy = ?policy.name,
                "this policy stays as an earlier release stored it, until it is changed or saved through the API"
            );
        }
        is_same
    }

    /// The earlier release dropped a policy that has only unsupported keys. Adding it now could displace another
    /// policy, and so take away a limit, a dead-letter exchange or an alternate exchange.
    fn leave_out_dropped_policies(&self, commands: &mut Vec<Command>) {
        let changed: Vec<_> = commands.iter().filter_map(policy_of).cloned().collect();
        let is_as_released = |stored: &Arc<Policy>| {
            matches!(self.stored_policy(stored), Some((_, Reach::Legacy)))
                && !changed.iter().any(|policy| has_same_name(policy, stored))
        };
        commands.retain(|command| {
            let Command::Put(Record::TypedPolicy(policy)) = command else { return true };
            let was_kept = policy.definition.as_table().iter().any(|(key, _)| Policy::has_legacy_key(key));
            if was_kept || self.stored_policy(policy).is_some() {
                return true;
            }
            let Some(displaced) = self.displaced_by(policy).into_iter().find(is_as_released) else { return true };
            tracing::warn!(
                vhost = ?policy.vhost,
                policy = ?policy.name,
                displaced = ?displaced.name,
                "ignoring a policy that would displace one of an earlier release, until either is saved through the API"
            );
            false
        });
    }

    /// Defers the commands that need a higher feature level. A deferred policy also defers those of no higher priority,
    /// or they would apply to its queues meanwhile. A deferred exchange or queue defers its bindings.
    fn leave_out_higher_levels(&self, commands: &mut Vec<Command>) {
        let is_too_new = |command: &Command| self.level_needed_for(command) > self.feature_level();
        let waiting: Vec<_> = commands.iter().filter(|it| is_too_new(it)).filter_map(policy_of).cloned().collect();
        let is_below_one = |policy: &Arc<Policy>| {
            waiting
                .iter()
                .any(|it| it.vhost == policy.vhost && it.kind == policy.kind && it.priority >= policy.priority)
        };
        let missing: HashSet<_> = commands.iter().filter(|it| is_too_new(it)).filter_map(declared_by).collect();
        let lacks_an_end = |command: &Command| {
            let Command::Bind { vhost, binding } = command else { return false };
            let ends = [Destination::Exchange(binding.source.clone()), binding.destination.clone()];
            ends.into_iter().any(|end| missing.contains(&(vhost.clone(), end)))
        };
        commands.retain(|command| {
            let must_wait =
                is_too_new(command) || policy_of(command).is_some_and(is_below_one) || lacks_an_end(command);
            if must_wait {
                tracing::warn!(
                    definition = describe(command),
                    "ignoring a definition until a start at which every node has been upgraded"
                );
            }
            !must_wait
        });
    }

    fn stored_policy(&self, like: &Policy) -> Option<(&Arc<Policy>, Reach)> {
        self.vhost(&like.vhost).ok()?.policies_with_reach().find(|(stored, _)| has_same_name(stored, like))
    }

    /// Lists the policies that the new one would displace from a queue or an exchange. The list may have duplicates.
    fn displaced_by(&self, policy: &Arc<Policy>) -> Vec<Arc<Policy>> {
        let mut trial = self.clone();
        if trial.change_policy(policy, Some(Reach::ByType)).is_err() {
            return Vec::new();
        }
        match (self.vhost(&policy.vhost), trial.vhost(&policy.vhost)) {
            (Ok(before), Ok(after)) => replaced_policies(before, after, policy),
            _ => Vec::new(),
        }
    }
}

/// Lists the previous policy of each queue and exchange that has `policy` in `after`.
fn replaced_policies(before: &Vhost, after: &Vhost, policy: &Arc<Policy>) -> Vec<Arc<Policy>> {
    let is_new = |present: &Option<Arc<Policy>>| present.as_ref().is_some_and(|it| Arc::ptr_eq(it, policy));
    let kind = policy.kind as usize;
    let mut replaced = Vec::new();
    for queue in after.queues().filter(|queue| is_new(&queue.rules.policies[kind])) {
        replaced.extend(before.find_queue(queue.spec.name.as_short()).and_then(|it| it.rules.policies[kind].clone()));
    }
    for exchange in after.exchanges().filter(|exchange| is_new(&exchange.policy)) {
        replaced.extend(before.find_exchange(exchange.spec.name.as_short()).and_then(|it| it.policy.clone()));
    }
    replaced
}

fn policy_of(command: &Command) -> Option<&Arc<Policy>> {
    match command {
        Command::Put(Record::Policy(policy) | Record::TypedPolicy(policy)) => Some(policy),
        _ => None,
    }
}

/// Gives the exchange or the queue, with its vhost.
fn declared_by(command: &Command) -> Option<(Name, Destination)> {
    match command {
        Command::DeclareExchange(spec) => Some((spec.vhost.clone(), Destination::Exchange(spec.name.clone()))),
        Command::DeclareQueue(spec) => Some((spec.vhost.clone(), Destination::Queue(spec.name.clone()))),
        _ => None,
    }
}

fn has_same_name(one: &Policy, other: &Policy) -> bool {
    one.vhost == other.vhost && one.kind == other.kind && one.name == other.name
}

fn describe(command: &Command) -> String {
    match command {
        Command::Put(Record::Policy(policy) | Record::TypedPolicy(policy)) => {
            Resource::policy(&policy.vhost, policy.name.as_short()).to_string()
        }
        Command::Put(Record::VhostProtection(vhost)) => format!("the protection of vhost '{vhost}'"),
        Command::Put(Record::Limit { limit, of, .. }) => format!("{} of {} '{of}'", limit.name(), limit.holder()),
        Command::Put(Record::VhostTracing(vhost)) => format!("the tracing of vhost '{vhost}'"),
        Command::DeclareExchange(spec) => spec.resource().to_string(),
        Command::DeclareQueue(spec) => spec.resource().to_string(),
        Command::Bind { vhost, binding } => {
            format!("the binding from '{}' to {}", binding.source, binding.destination.resource(vhost))
        }
        other => format!("{other:?}"),
    }
}

fn means_the_same_with_either_reach(policy: &Policy) -> bool {
    policy.skipped_types().next().is_none()
        && policy.definition.as_table().iter().all(|(key, _)| Policy::has_legacy_key(key))
}
