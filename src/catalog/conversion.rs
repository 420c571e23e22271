//! Converts a durable classic queue to a quorum queue. It keeps its id, and so its messages.
//!
//! The queue's arguments record the conversion, so whatever copies a definition copies that too.

use std::sync::Arc;

use super::{Catalog, Change, PolicyKind, QueueEntry, QueueSpec, Rules, policy::queue_keys};
use crate::{
    amqp::Value,
    model::{Error, ErrorKind, Name, QueueAddress, QueueKind},
};

pub(super) const CONVERTED_FROM: &str = "x-converted-from";

impl QueueSpec {
    /// Whether this quorum queue was a classic one. It then treats its clients and their messages as it did before.
    pub fn is_converted(&self) -> bool {
        self.is_quorum() && self.arguments.as_table().get(CONVERTED_FROM) == Some(Value::text("classic"))
    }

    fn converted(&self) -> Self {
        let others =
            self.arguments.as_table().without(|key| key == b"x-queue-type" || key == CONVERTED_FROM.as_bytes());
        let arguments = others.with("x-queue-type", Value::text("quorum")).with(CONVERTED_FROM, Value::text("classic"));
        Self { arguments: arguments.as_table().sorted(), ..self.clone() }
    }
}

impl Catalog {
    /// Refuses a queue that cannot be converted as it is. A quorum queue needs no change, and passes.
    pub fn check_convertible(&self, queue: &QueueEntry) -> Result<(), Error> {
        let spec = &queue.spec;
        if spec.is_quorum() {
            return Ok(());
        }
        let obstacle = if spec.owner.is_some() {
            "it is exclusive, and a quorum queue cannot be".into()
        } else if spec.auto_delete {
            "it is auto-delete, and a quorum queue cannot be".into()
        } else if !spec.durable {
            "it is transient, and a quorum queue is always durable".into()
        } else if spec.resource().is_reserved() {
            "it is server-named, and a quorum queue cannot be".into()
        } else {
            let rules = self.vhost(&spec.vhost)?.policies.rules_for(&spec.converted(), queue.is_paused());
            let Some(changes) = describe_changes(&queue.rules, &rules) else { return Ok(()) };
            changes
        };
        Err(ErrorKind::PreconditionFailed.because(format_args!("cannot convert {}: {obstacle}", spec.resource())))
    }

    /// Lists the queues that have been converted since `earlier`, each with the address that it had before.
    pub fn converted_since(&self, earlier: &Self) -> Vec<(QueueAddress, &QueueEntry)> {
        let new = self.converted.keys().filter(|address| earlier.converted.get(address).is_none());
        let mut queues: Vec<_> = new.filter_map(|address| Some((*address, self.queue(*address)?))).collect();
        queues.sort_unstable_by_key(|(address, _)| *address);
        queues
    }

    /// Brings addresses up to date that were found in an earlier catalog.
    #[inline]
    pub fn refresh_addresses(&self, addresses: &mut [QueueAddress]) {
        if self.converted.is_empty() {
            return;
        }
        for address in addresses {
            if let Some(queue) = self.queue(*address) {
                *address = queue.address;
            }
        }
    }

    pub(super) fn convert_queue(&mut self, vhost: &Name, name: &Name, changes: &mut Vec<Change>) -> Result<(), Error> {
        let earlier = self.vhost(vhost)?.queue(name.as_short())?.clone();
        self.check_convertible(&earlier)?;
        if earlier.spec.is_quorum() {
            return Ok(());
        }
        let (id, spec) = (earlier.address.id(), Arc::new(earlier.spec.converted()));
        let address = match &mut self.cluster {
            None => spec.address(earlier.address.shard(), id),
            Some(cluster) => cluster.place_converted(id, &spec),
        };
        let level = self.feature_level();
        let queue = self.vhost_mut(vhost)?.replace_queue(address, &spec, level, changes);
        // A map keeps the key that it has, which is the earlier address.
        self.queues.remove(&address);
        self.queues.insert(address, queue);
        self.converted.insert(earlier.address, ());
        self.rules_revision += 1;
        Ok(())
    }

    /// Notes the conversions that a snapshot has brought, for a catalog that replaces `earlier`.
    pub(super) fn keep_conversions_of(&mut self, earlier: &Self) {
        let classic = earlier.queue_addresses().filter(|address| address.kind() == QueueKind::Durable);
        for address in classic.chain(earlier.converted.keys().copied()) {
            if self.queue(address).is_some_and(|queue| queue.address.kind() == QueueKind::Quorum) {
                self.converted.insert(address, ());
            }
        }
    }
}

/// Returns `None` if the policies of both set the same values. Keys that have no effect do not count.
fn describe_changes(before: &Rules, after: &Rules) -> Option<String> {
    let (old, new) = (before.definition(), after.definition());
    let shown = |value: Option<Value<'_>>| value.map_or("unset".into(), |value| value.to_string());
    let mut settings = Vec::new();
    for key in queue_keys() {
        let (old, new) = (old.as_table().get(key), new.as_table().get(key));
        let is_same = old.zip(new).map_or(old.is_none() && new.is_none(), |(old, new)| old.is_equivalent(new));
        if !is_same {
            settings.push(format!("{key} from {} to {}", shown(old), shown(new)));
        }
    }
    if settings.is_empty() {
        return None;
    }
    let mut policies = Vec::new();
    for (kind, noun) in [(PolicyKind::User, "policy"), (PolicyKind::Operator, "operator policy")] {
        let name = |rules: &Rules| rules.policies[kind as usize].as_ref().map(|policy| format!("'{}'", policy.name));
        let [old, new] = [before, after].map(|rules| name(rules).unwrap_or("none".into()));
        if old != new {
            policies.push(format!("its {noun} would go from {old} to {new}"));
        }
    }
    Some(format!(
        "{}, which changes {}; first give quorum queues of this name a policy with the same settings",
        policies.join(" and "),
        settings.join(", ")
    ))
}
