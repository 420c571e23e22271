//! The changes that only an operator makes: to vhosts, users, permissions, policies, limits and parameters.

use std::sync::Arc;

use super::{Catalog, Change, DEFAULT_VHOST, Grants, Limit, Pattern, Policy, Reach, Record, Vhost};
use crate::model::{Error, ErrorKind, FeatureLevel, Name, QueueAddress};

impl Catalog {
    /// Lists the queues whose rules have changed, or that have gone, since `earlier`. Their shards must reconfigure
    /// them.
    pub fn queues_to_reconfigure(&self, earlier: &Self) -> Vec<QueueAddress> {
        if self.rules_revision == earlier.rules_revision {
            return Vec::new();
        }
        let changed = self.queues.values().filter(|queue| {
            earlier.queue(queue.address).is_none_or(|before| !Arc::ptr_eq(&before.rules, &queue.rules))
        });
        let gone = earlier.queue_addresses().filter(|address| self.queue(*address).is_none());
        changed.map(|queue| queue.address).chain(gone).collect()
    }

    pub(super) fn put(&mut self, record: &Record, changes: &mut Vec<Change>) -> Result<(), Error> {
        // A node of the first release may have proposed this, and refuses it, so every node must.
        if self.feature_level() < FeatureLevel::SAFE_DEFAULTS && record.level_of_patterns() > self.feature_level() {
            return Err(ErrorKind::PreconditionFailed.because("this pattern can be used once every node is upgraded"));
        }
        match record {
            Record::QueuePause { vhost, queue } => return self.set_paused(vhost, queue, true, changes),
            Record::Policy(policy) => {
                Pattern::check_limits(&policy.pattern).and_then(|()| policy.check(Reach::Legacy))?
            }
            Record::TypedPolicy(policy) => {
                Pattern::check_limits(&policy.pattern).and_then(|()| policy.check(Reach::ByType))?
            }
            Record::Permission(it) => {
                for text in [&it.configure, &it.write, &it.read] {
                    Pattern::check_limits(text)?;
                }
            }
            Record::TopicPermission(it) => {
                for text in [&it.write, &it.read] {
                    Pattern::check_limits(text)?;
                }
            }
            Record::Vhost(spec) if spec.name.as_short() == DEFAULT_VHOST => {
                changes.push(Change::Erase(Record::NoDefaultVhost));
            }
            _ => {}
        }
        match record {
            Record::User(user) => self.put_user(user),
            _ => self.restore(record.clone())?,
        }
        changes.push(Change::Save(record.clone()));
        Ok(())
    }

    pub(super) fn remove(&mut self, record: &Record, changes: &mut Vec<Change>) -> Result<(), Error> {
        match record {
            Record::Vhost(spec) => {
                if let Ok(vhost) = self.vhost(&spec.name) {
                    vhost.check_not_protected()?;
                }
                self.remove_vhost(&spec.name, changes);
            }
            Record::VhostProtection(vhost) => self.vhost_mut(vhost)?.is_protected = false,
            Record::QueuePause { vhost, queue } => return self.set_paused(vhost, queue, false, changes),
            Record::VhostTracing(vhost) => self.set_tracing(vhost, false)?,
            Record::User(user) => self.remove_user(&user.name, changes),
            Record::Permission(permission) => self.grants_mut(&permission.vhost, &permission.user)?.clear(),
            Record::TopicPermission(topic) => self.grants_mut(&topic.vhost, &topic.user)?.clear_topic(&topic.exchange),
            Record::Policy(policy) | Record::TypedPolicy(policy) => self.change_policy(policy, None)?,
            Record::Limit { limit, of, .. } => self.set_limit(*limit, of, None)?,
            Record::Parameter { name, .. } => {
                self.parameters.remove(name);
            }
            _ => return Err(ErrorKind::Unavailable.because("another command deletes this")),
        }
        changes.push(Change::Erase(record.clone()));
        Ok(())
    }

    pub(super) fn set_paused(
        &mut self,
        vhost: &Name,
        name: &Name,
        is_paused: bool,
        changes: &mut Vec<Change>,
    ) -> Result<(), Error> {
        let queue = self.vhost_mut(vhost)?.set_paused(name, is_paused)?;
        if queue.address.is_durable() {
            let record = queue.pause_record();
            changes.push(if is_paused { Change::Save(record) } else { Change::Erase(record) });
        }
        self.queues.insert(queue.address, queue);
        self.rules_revision += 1;
        Ok(())
    }

    pub(super) fn add_vhost(&mut self, name: &Name) {
        self.access_revision += 1;
        self.vhosts.insert(name.clone(), Vhost::new(name.clone(), self.access_revision));
        self.open_quotas(Limit::OF_VHOSTS, name);
    }

    /// The vhost's connections and the shards of its queues notice the removal later, through the revisions.
    pub(super) fn remove_vhost(&mut self, name: &Name, changes: &mut Vec<Change>) {
        let Some(vhost) = self.vhosts.remove(name) else { return };
        for queue in vhost.all_queues() {
            self.forget_queue(queue.address);
        }
        changes.extend(vhost.records().chain(self.close_quotas(Limit::OF_VHOSTS, name)).map(Change::Erase));
        if name.as_short() == DEFAULT_VHOST {
            changes.push(Change::Save(Record::NoDefaultVhost));
        }
        self.access_revision += 1;
        self.rules_revision += 1;
    }

    fn remove_user(&mut self, name: &Name, changes: &mut Vec<Change>) {
        for vhost in self.vhosts.clone().values().filter(|vhost| vhost.grants.get(name).is_some()) {
            let grants = self.vhosts.get_mut(&vhost.name).and_then(|vhost| vhost.grants.remove(name));
            changes.extend(grants.iter().flat_map(|grants| grants.records()).map(Change::Erase));
        }
        changes.extend(self.close_quotas(Limit::OF_USERS, name).into_iter().map(Change::Erase));
        self.users.remove(name);
        self.access_revision += 1;
    }

    pub(super) fn grants_mut(&mut self, vhost: &Name, user: &Name) -> Result<&mut Grants, Error> {
        self.users.get(user).ok_or_else(|| ErrorKind::NotFound.because(format_args!("no user '{user}'")))?;
        self.access_revision += 1;
        Ok(Arc::make_mut(self.vhost_mut(vhost)?.grants.get_or_default(user)))
    }

    /// Patterns are matched here, once, so that no shard ever has to. Without a `reach` the policy is removed.
    pub(super) fn change_policy(&mut self, policy: &Arc<Policy>, reach: Option<Reach>) -> Result<(), Error> {
        let (pattern, level) = (Pattern::new(&policy.pattern)?, self.feature_level());
        let vhost = self.vhost_mut(&policy.vhost)?;
        match reach {
            Some(reach) => vhost.policies.put(policy, reach, pattern.clone()),
            None => vhost.policies.remove(policy),
        }
        let changed = vhost.apply_policies(level, |name, current| {
            current[policy.kind as usize].as_ref().is_some_and(|it| it.name == policy.name)
                || pattern.matches(name.as_short())
        });
        for queue in changed {
            self.queues.insert(queue.address, queue);
        }
        self.rules_revision += 1;
        Ok(())
    }
}
