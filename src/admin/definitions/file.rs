//! A definitions file, split into its lists.

use std::{collections::BTreeMap, mem};

use anyhow::{Context, ensure};
use serde_json::value::RawValue;

use super::ignored::repeated_keys;
use crate::admin::json::{self, Object};

/// These keys say where a file comes from, and define nothing.
const PROVENANCE_KEYS: [&str; 8] = [
    "explanation",
    "original_cluster_name",
    "original_vhost_name",
    "product_name",
    "product_version",
    "rabbit_version",
    "rabbitmq_definition_format",
    "rabbitmq_version",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum List {
    Vhosts,
    Users,
    Permissions,
    TopicPermissions,
    GlobalParameters,
    Policies,
    Exchanges,
    Queues,
    Bindings,
    Parameters,
}

pub struct Definitions {
    /// The lists, in the order of [`List::ALL`]. Each entry is parsed only when it is used, which saves much memory.
    pub(super) lists: Vec<(List, Vec<Box<RawValue>>)>,
    /// The other top-level fields. A single-vhost export describes its vhost there.
    pub(super) others: Object,
    pub(super) repeated_keys: Vec<String>,
    /// A file has a name if it is one of several.
    pub(super) name: Option<String>,
}

impl List {
    /// Each list comes after those that it depends on. Limits come last, so that they cannot refuse the file's own
    /// queues.
    pub(super) const ALL: [Self; 10] = [
        Self::Vhosts,
        Self::Users,
        Self::Permissions,
        Self::TopicPermissions,
        Self::GlobalParameters,
        Self::Policies,
        Self::Exchanges,
        Self::Queues,
        Self::Bindings,
        Self::Parameters,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Vhosts => "vhosts",
            Self::Users => "users",
            Self::Permissions => "permissions",
            Self::TopicPermissions => "topic_permissions",
            Self::GlobalParameters => "global_parameters",
            Self::Policies => "policies",
            Self::Exchanges => "exchanges",
            Self::Queues => "queues",
            Self::Bindings => "bindings",
            Self::Parameters => "parameters",
        }
    }

    /// Whether the list is broker-wide, rather than part of one vhost's contents.
    pub(super) fn is_global(self) -> bool {
        matches!(self, Self::Vhosts | Self::Users | Self::Permissions | Self::TopicPermissions | Self::GlobalParameters)
    }

    /// Returns the fields of an entry that an import reads. The import reports any other field.
    pub(super) fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Vhosts => &[
                "name",
                "description",
                "tags",
                "default_queue_type",
                "defaultqueuetype",
                "protected_from_deletion",
                "tracing",
                "limits",
                "metadata",
            ],
            Self::Users => &["name", "password", "password_hash", "hashing_algorithm", "tags", "limits"],
            Self::Permissions => &["vhost", "user", "configure", "write", "read"],
            Self::TopicPermissions => &["vhost", "user", "exchange", "write", "read"],
            Self::GlobalParameters => &["name", "value"],
            Self::Policies => &["vhost", "name", "pattern", "definition", "priority", "apply-to", "legacy_reach"],
            Self::Exchanges => &["vhost", "name", "type", "durable", "auto_delete", "internal", "arguments"],
            Self::Queues => &["vhost", "name", "type", "durable", "auto_delete", "arguments"],
            Self::Bindings => &["vhost", "source", "destination", "destination_type", "routing_key", "arguments"],
            Self::Parameters => &["vhost", "name", "component", "value", "legacy_reach"],
        }
    }
}

impl Definitions {
    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let text = json::decode_text(bytes)?;
        ensure!(!text.trim().is_empty(), "it is empty");
        let whole: &RawValue = serde_json::from_str(&text).context("it is not valid JSON")?;
        let mut fields: BTreeMap<String, &RawValue> =
            serde_json::from_str(whole.get()).ok().context("it is not a JSON object")?;
        let mut lists = Vec::new();
        for list in List::ALL {
            let entries = serde_json::from_str(fields.remove(list.name()).map_or("[]", RawValue::get)).ok();
            lists.push((list, entries.with_context(|| format!("\"{}\" is not a list", list.name()))?));
        }
        let mut others = Object::new();
        for (name, value) in fields {
            if !PROVENANCE_KEYS.contains(&name.as_str()) {
                others.insert(name, serde_json::from_str(value.get())?);
            }
        }
        Ok(Self { lists, others, repeated_keys: repeated_keys(&text)?, name: None })
    }

    /// Makes each message about the file give this name.
    pub fn named(self, name: String) -> Self {
        Self { name: Some(name), ..self }
    }

    /// Describes a part of the file, for messages.
    pub(super) fn locate(&self, part: &str) -> String {
        self.name.as_ref().map_or_else(|| part.into(), |name| format!("{part} ({name})"))
    }

    pub(super) fn take_entries(&mut self, list: List) -> Vec<Box<RawValue>> {
        self.lists.iter_mut().find(|(own, _)| *own == list).map(|(_, entries)| mem::take(entries)).unwrap_or_default()
    }
}
