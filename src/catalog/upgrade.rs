//! Fits an operator's commands to a catalog that was stored, or is still shared, with an earlier release.

use std::sync::Arc;

use super::{Catalog, Command, Policy, Reach, Record, Resource};

impl Catalog {
    /// A policy for which the reach makes no difference needs no new record, so a cluster takes it during an upgrade too.
    pub fn fit_to_level(&self, command: Command) -> Command {
        if command.feature_level() <= self.feature_level() {
            return command;
        }
        match command {
            Command::All(commands) => Command::All(commands.into_iter().map(|it| self.fit_to_level(it)).collect()),
            Command::Put(Record::TypedPolicy(policy)) if means_the_same_with_either_reach(&policy) => {
                Command::Put(Record::Policy(policy))
            }
            command => command,
        }
    }

    /// For a definitions file that is loaded at each start. Starting a new release with the old file must neither
    /// change the reach of a stored policy, nor fail while other nodes have not been upgraded.
    pub fn fit_start_up(&self, command: Command) -> Command {
        let nothing = Command::All(Vec::new());
        match command {
            Command::All(commands) => Command::All(commands.into_iter().map(|it| self.fit_start_up(it)).collect()),
            Command::Put(Record::TypedPolicy(policy))
                if !means_the_same_with_either_reach(&policy) && self.has_with_legacy_reach(&policy) =>
            {
                tracing::warn!(
                    vhost = ?policy.vhost,
                    policy = ?policy.name,
                    "this policy stays as an earlier release stored it, until it is changed or saved through the API"
                );
                nothing
            }
            command => match self.fit_to_level(command) {
                Command::Put(record) | Command::Remove(record) if record.feature_level() > self.feature_level() => {
                    tracing::warn!(
                        definition = describe(&record),
                        "ignoring a definition until a start at which every node has been upgraded"
                    );
                    nothing
                }
                command => command,
            },
        }
    }

    /// The earlier release stored a policy without its unsupported keys.
    fn has_with_legacy_reach(&self, policy: &Policy) -> bool {
        let supported = policy.definition.as_table().without(|key| !str::from_utf8(key).is_ok_and(Policy::has_key));
        let is_same = |stored: &Arc<Policy>| {
            stored.kind == policy.kind
                && stored.name == policy.name
                && stored.pattern == policy.pattern
                && stored.scope == policy.scope
                && stored.priority == policy.priority
                && stored.definition == supported
        };
        self.vhost(&policy.vhost).is_ok_and(|vhost| {
            vhost.policies_with_reach().any(|(stored, reach)| reach == Reach::Legacy && is_same(stored))
        })
    }
}

fn describe(record: &Record) -> String {
    match record {
        Record::TypedPolicy(policy) => Resource::policy(&policy.vhost, policy.name.as_short()).to_string(),
        Record::VhostProtection(vhost) => format!("the protection of vhost '{vhost}'"),
        other => format!("{other:?}"),
    }
}

fn means_the_same_with_either_reach(policy: &Policy) -> bool {
    policy.skipped_types().next().is_none() && policy.unsupported_keys().next().is_none()
}
