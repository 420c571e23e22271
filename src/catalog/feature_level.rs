//! What the cluster's feature level allows.
//!
//! The first release ignores the arguments of work queues. It stores them unchecked, and a redeclaration need not repeat
//! them. At its level every node does the same, because all must decide alike.

use std::sync::Arc;

use super::{Catalog, Cluster, Command, QueueSpec, policy::WORK_QUEUE_KEYS};
use crate::model::{Error, ErrorKind, FeatureLevel, NodeId};

impl Cluster {
    /// Refuses what needs a higher level than the cluster has, and names the nodes that hold the level back.
    /// `supported_by` gives the level that another member supports, unless it is out of reach.
    pub fn check_feature_level(
        &self,
        needed: FeatureLevel,
        supported_by: impl Fn(NodeId) -> Option<FeatureLevel>,
    ) -> Result<(), Error> {
        if needed <= self.feature_level {
            return Ok(());
        }
        let mut reasons = Vec::new();
        for &node in self.membership.members.keys().filter(|node| **node != self.own.node()) {
            match supported_by(node) {
                None => reasons.push(format!("node {node} is out of reach")),
                Some(level) if level < needed => reasons.push(format!("node {node} runs an older release")),
                Some(_) => {}
            }
        }
        if reasons.is_empty() {
            reasons.push("it is about to rise, so try again".into());
        }
        Err(ErrorKind::PreconditionFailed.because(format_args!(
            "this needs feature level {}, and the cluster is at level {}: {}",
            needed.0,
            self.feature_level.0,
            reasons.join(", ")
        )))
    }
}

impl Catalog {
    /// Like [`Command::feature_level`], but a new work queue also needs the level at which its arguments take effect.
    pub fn level_needed_for(&self, command: &Command) -> FeatureLevel {
        match command {
            Command::All(commands) => {
                commands.iter().map(|it| self.level_needed_for(it)).max().unwrap_or(FeatureLevel::INITIAL)
            }
            Command::DeclareQueue(spec) if spec.has_work_queue_arguments() && self.existing_queue(spec).is_none() => {
                FeatureLevel::SAFE_DEFAULTS
            }
            _ => command.feature_level(),
        }
    }

    /// The arguments that the queues already have take effect, as far as the level has them.
    pub fn set_feature_level(&mut self, level: FeatureLevel) {
        let Some(cluster) = self.cluster.as_mut().filter(|cluster| cluster.feature_level != level) else { return };
        cluster.feature_level = level;
        for name in Vec::from_iter(self.vhosts.keys().cloned()) {
            let Some(vhost) = self.vhosts.get_mut(&name) else { continue };
            for queue in vhost.update_rules(level, |queue| queue.spec.has_work_queue_arguments()) {
                self.queues.insert(queue.address, queue);
            }
        }
        self.rules_revision += 1;
    }

    /// Refuses a declaration with a bad argument, or with arguments that do not go together.
    pub fn check_queue_arguments(&self, spec: &Arc<QueueSpec>) -> Result<(), Error> {
        spec.as_of(self.level_of_checks(self.existing_queue(spec))).check_arguments()
    }

    pub fn check_redeclaration(&self, existing: &Arc<QueueSpec>, received: &Arc<QueueSpec>) -> Result<(), Error> {
        let level = self.level_of_checks(Some(existing));
        existing.as_of(level).check_equivalent(&received.as_of(level))
    }

    /// The clients of a queue that was stored with invalid arguments go on declaring it as they always have.
    fn level_of_checks(&self, existing: Option<&Arc<QueueSpec>>) -> FeatureLevel {
        if existing.is_some_and(|spec| spec.has_work_queue_arguments() && spec.check_arguments().is_err()) {
            return FeatureLevel::INITIAL;
        }
        self.feature_level()
    }

    fn existing_queue(&self, like: &QueueSpec) -> Option<&Arc<QueueSpec>> {
        Some(&self.vhost(&like.vhost).ok()?.find_queue(like.name.as_short())?.spec)
    }
}

impl QueueSpec {
    /// Leaves out the arguments that have no effect at this level.
    pub(super) fn as_of(self: &Arc<Self>, level: FeatureLevel) -> Arc<Self> {
        if level >= FeatureLevel::SAFE_DEFAULTS || !self.has_work_queue_arguments() {
            return self.clone();
        }
        Arc::new(Self { arguments: self.arguments.as_table().without(is_work_queue_argument), ..Self::clone(self) })
    }

    fn has_work_queue_arguments(&self) -> bool {
        self.arguments.as_table().iter().any(|(name, _)| is_work_queue_argument(name.as_bytes()))
    }
}

fn is_work_queue_argument(name: &[u8]) -> bool {
    name.strip_prefix(b"x-").is_some_and(|key| WORK_QUEUE_KEYS.iter().any(|known| key == known.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        amqp::{TableBuf, Value},
        catalog::{DEFAULT_VHOST, GroupBy},
        model::ReplicaId,
    };

    fn declare(catalog: &mut Catalog, name: &str, argument: Option<(&'static str, &str)>) -> Result<(), Error> {
        let arguments =
            argument.map_or_else(TableBuf::default, |(key, text)| TableBuf::default().with(key, Value::text(text)));
        let (vhost, name) = (DEFAULT_VHOST.into(), name.into());
        let spec = Arc::new(QueueSpec { vhost, name, durable: true, auto_delete: false, owner: None, arguments });
        catalog.check_queue_arguments(&spec)?;
        catalog.apply(&Command::DeclareQueue(spec), &mut Vec::new())
    }

    fn groupings(catalog: &Catalog) -> Vec<GroupBy> {
        catalog.queues.values().filter_map(|queue| queue.rules.settings.group_by.clone()).collect()
    }

    #[test]
    fn arguments_that_the_first_release_ignores_count_only_once_the_level_has_risen() {
        let (valid, invalid) = (Some(("x-group-by", "routing-key")), Some(("x-ack-timeout", "soon")));
        let catalog = &mut Catalog::of_node(ReplicaId::new(1, 1), 1, 1);
        for (name, argument) in [("valid", valid), ("valid", None), ("invalid", invalid)] {
            declare(catalog, name, argument).unwrap();
        }
        assert_eq!(groupings(catalog), []);

        catalog.set_feature_level(FeatureLevel::SAFE_DEFAULTS);
        assert_eq!(groupings(catalog), [GroupBy::RoutingKey]);
        for (name, argument) in [("valid", valid), ("invalid", invalid), ("invalid", None)] {
            declare(catalog, name, argument).unwrap();
        }
        assert!(declare(catalog, "valid", None).is_err());
        assert!(declare(catalog, "new", invalid).is_err());
    }
}
