//! Counts what an import would do, by comparing the commands of its dry run with the catalog.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

use serde::Serialize;

use super::{Import, file::List};
use crate::catalog::{Catalog, Command, PolicyKind, Record, Resource};

/// This stands for the limits and protection that a file gives a vhost outside the lists.
const VHOST_SETTINGS: &str = "vhost_settings";

#[derive(Default, Serialize)]
pub struct Preview {
    /// The key is the name of a list in the file.
    counts: BTreeMap<&'static str, Counts>,
    /// Names each existing object that would change.
    changed: Vec<String>,
}

#[derive(Default, Serialize)]
struct Counts {
    new: usize,
    changed: usize,
    same: usize,
    ignored: usize,
    conflicting: usize,
    invalid: usize,
}

/// How much a dry run has produced so far. Its growth during an entry tells what became of that entry.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    commands: usize,
    problems: usize,
    conflicts: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    New,
    Changed,
    Same,
}

/// The encoded records by key, as the commands so far would leave them.
struct Records(HashMap<Vec<u8>, Vec<u8>>);

impl Import {
    pub(super) fn progress(&self) -> Progress {
        Progress { commands: self.commands.len(), problems: self.problems.len(), conflicts: self.conflicts }
    }

    /// Notes that the dry run has read `count` entries since `start`. It reads several at once only to skip them.
    pub(super) fn note_entries(&mut self, list: List, count: usize, start: Progress) {
        self.entries.extend(std::iter::repeat_n((list, start..self.progress()), count));
    }

    /// `catalog` must be the one that the dry run started from.
    pub fn preview(&self, catalog: &Catalog) -> Preview {
        let (mut preview, mut records, mut done) = (Preview::default(), Records::of(catalog), 0);
        for (list, Range { start, end }) in &self.entries {
            preview.add_vhost_settings(&self.commands[done..start.commands], &mut records);
            done = end.commands;
            let counts = preview.counts.entry(list.name()).or_default();
            if end.conflicts > start.conflicts {
                counts.conflicting += 1;
            } else if end.problems > start.problems {
                counts.invalid += 1;
            } else {
                preview.add(list.name(), &self.commands[start.commands..end.commands], &mut records);
            }
        }
        preview.add_vhost_settings(&self.commands[done..], &mut records);
        preview
    }
}

impl Preview {
    /// An entry's first command is for the object itself, and the others are for its details.
    fn add(&mut self, kind: &'static str, commands: &[Command], records: &mut Records) {
        let counts = self.counts.entry(kind).or_default();
        let effects = Vec::from_iter(commands.iter().map(|command| records.apply(command)));
        match effects.first() {
            None => counts.ignored += 1,
            Some(Effect::New) => counts.new += 1,
            _ if effects.iter().all(|effect| *effect == Effect::Same) => counts.same += 1,
            _ => {
                counts.changed += 1;
                self.changed.extend(describe(&commands[0]));
            }
        }
    }

    fn add_vhost_settings(&mut self, commands: &[Command], records: &mut Records) {
        for command in commands.chunks(1) {
            self.add(VHOST_SETTINGS, command, records);
        }
    }
}

impl Records {
    /// The catalog's own list leaves out what it need not store, such as transient queues and default settings.
    fn of(catalog: &Catalog) -> Self {
        let mut records = Vec::from_iter(catalog.records());
        for vhost in catalog.vhosts() {
            records.push(Record::Vhost(vhost.spec()));
            records.push(Record::VhostNotes { vhost: vhost.name.clone(), notes: vhost.notes.clone() });
            records.extend(vhost.queues().map(|queue| Record::Queue { id: 0, spec: queue.spec.clone() }));
            for exchange in vhost.exchanges() {
                records.push(Record::Exchange(exchange.spec.clone()));
                let bindings = exchange.bindings().cloned();
                records.extend(bindings.map(|binding| Record::Binding { vhost: vhost.name.clone(), binding }));
            }
        }
        Self(records.into_iter().map(|record| (record.key(), record.encode())).collect())
    }

    fn apply(&mut self, command: &Command) -> Effect {
        match command {
            Command::Put(record) => match self.0.insert(record.key(), record.encode()) {
                None => Effect::New,
                Some(before) if before == record.encode() => Effect::Same,
                Some(_) => Effect::Changed,
            },
            Command::Remove(record) => self.0.remove(&record.key()).map_or(Effect::Same, |_| Effect::Changed),
            Command::DeclareExchange(spec) => self.declare(&Record::Exchange(spec.clone())),
            Command::DeclareQueue(spec) => self.declare(&Record::Queue { id: 0, spec: spec.clone() }),
            Command::Bind { vhost, binding } => {
                self.declare(&Record::Binding { vhost: vhost.clone(), binding: binding.clone() })
            }
            _ => Effect::Changed,
        }
    }

    /// A declaration never changes what exists.
    fn declare(&mut self, record: &Record) -> Effect {
        self.0.insert(record.key(), Vec::new()).map_or(Effect::New, |_| Effect::Same)
    }
}

fn describe(command: &Command) -> Option<String> {
    let (Command::Put(record) | Command::Remove(record)) = command else { return None };
    Some(match record {
        Record::Vhost(spec) => format!("vhost '{}'", spec.name),
        Record::User(user) => format!("user '{}'", user.name),
        Record::Permission(it) => format!("permissions of user '{}' in vhost '{}'", it.user, it.vhost),
        Record::TopicPermission(it) => {
            format!("topic permissions of user '{}' for exchange '{}' in vhost '{}'", it.user, it.exchange, it.vhost)
        }
        Record::Policy(policy) | Record::TypedPolicy(policy) => {
            let kind = if policy.kind == PolicyKind::Operator { "operator " } else { "" };
            format!("{kind}{}", Resource::policy(&policy.vhost, policy.name.as_short()))
        }
        Record::Limit { of, .. } => format!("limits of vhost '{of}'"),
        Record::Parameter { name, .. } => format!("global parameter '{name}'"),
        _ => return None,
    })
}
