//! Keeps the commands of a start from harming, or failing on, what the catalog already has.

use std::collections::HashSet;

use super::{Catalog, Command, Record, Vhost};
use crate::model::{Error, Name};

/// Finds the commands of a start that must give way to an existing queue or exchange.
#[derive(Default)]
pub struct Conflicts {
    /// These exchanges differ from their declarations. Each comes with its vhost.
    kept_exchanges: HashSet<(Name, Name)>,
}

impl Conflicts {
    /// Takes the commands in order. A binding that suits the declared type of its exchange may not suit the kept one.
    pub fn find(&mut self, command: &Command, catalog: &Catalog) -> Option<Error> {
        if let Command::Bind { vhost, binding } = command
            && self.kept_exchanges.contains(&(vhost.clone(), binding.source.clone()))
        {
            return catalog.vhost(vhost).ok()?.find_exchange(binding.source.as_short())?.check_binding(binding).err();
        }
        let conflict = catalog.conflict_with(command)?;
        if let Command::DeclareExchange(spec) = command {
            self.kept_exchanges.insert((spec.vhost.clone(), spec.name.clone()));
        }
        Some(conflict)
    }
}

impl Catalog {
    /// Leaves out the [`Conflicts`], and the removal of a vhost that has been used. A node plans its commands before it
    /// has the cluster's catalog, and one refusal would undo them all.
    pub fn spare_existing(&self, command: Command) -> Command {
        let Command::All(mut commands) = command else { return command };
        let (mut trial, mut conflicts) = (self.clone(), Conflicts::default());
        commands.retain(|command| match command {
            // A vhost's default queue type decides what the declarations after it mean.
            Command::Put(Record::Vhost(_)) => trial.apply(command, &mut Vec::new()).is_ok(),
            Command::Remove(Record::Vhost(spec)) => self.vhost(&spec.name).is_ok_and(is_unused),
            _ => conflicts.find(command, &trial).inspect(|conflict| warn_of_conflict(conflict.detail())).is_none(),
        });
        Command::All(commands)
    }

    /// Returns how a declaration differs from the existing queue or exchange of its name.
    pub fn conflict_with(&self, command: &Command) -> Option<Error> {
        match command {
            Command::DeclareQueue(spec) => {
                let vhost = self.vhost(&spec.vhost).ok()?;
                let existing = vhost.find_queue(spec.name.as_short())?;
                self.check_redeclaration(&existing.spec, &vhost.with_default_type(spec.clone())).err()
            }
            Command::DeclareExchange(spec) => {
                self.vhost(&spec.vhost).ok()?.find_exchange(spec.name.as_short())?.spec.check_equivalent(spec).err()
            }
            _ => None,
        }
    }
}

fn warn_of_conflict(conflict: &str) {
    let definition = format!("conflict, so the existing one is kept: {conflict}");
    tracing::warn!(definition, "this part of the definitions has no effect");
}

fn is_unused(vhost: &Vhost) -> bool {
    vhost.records().all(|record| matches!(record, Record::Vhost(_) | Record::VhostNotes { .. }))
}
