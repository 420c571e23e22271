//! Tracks the keys of a failed commit. Their state on disk is unknown, so no `-ok` may rely on what is in memory.

use super::{
    Catalog, Change, Command, Record, SharedMap,
    record::{exchange_key, queue_key},
};
use crate::model::{Error, ErrorKind, Name};

impl Catalog {
    pub fn mark_in_doubt(&mut self, changes: &[Change]) {
        for Change::Save(record) | Change::Erase(record) in changes {
            self.in_doubt_keys.insert(record.key().into(), ());
        }
    }

    /// Call this after every successful commit.
    pub fn clear_in_doubt(&mut self) {
        self.in_doubt_keys = SharedMap::default();
    }

    pub fn has_in_doubt(&self) -> bool {
        !self.in_doubt_keys.is_empty()
    }

    /// Whether the command needs a commit even if it changes nothing.
    pub fn depends_on_in_doubt(&self, command: &Command) -> bool {
        match command {
            Command::DeclareExchange(spec) => self.is_in_doubt(|| exchange_key(&spec.vhost, &spec.name)),
            Command::DeleteExchange { vhost, name, .. } => self.is_in_doubt(|| exchange_key(vhost, name)),
            Command::DeclareQueue(spec) => self.is_in_doubt(|| queue_key(&spec.vhost, &spec.name)),
            Command::ConvertQueue { vhost, name } => self.is_in_doubt(|| queue_key(vhost, name)),
            Command::DeleteQueue(address) => self.has_in_doubt() && address.is_durable(),
            Command::Bind { vhost, binding } | Command::Unbind { vhost, binding } => {
                self.is_in_doubt(|| Record::Binding { vhost: vhost.clone(), binding: binding.clone() }.key())
            }
            Command::All(commands) => commands.iter().any(|command| self.depends_on_in_doubt(command)),
            // These always change something.
            Command::Put(_) | Command::Remove(_) | Command::Cluster(_) => false,
        }
    }

    /// A shard calls this before it answers from its snapshot that an exchange exists, or does not.
    pub fn check_exchange_not_in_doubt(&self, vhost: &Name, name: &Name) -> Result<(), Error> {
        if self.is_in_doubt(|| exchange_key(vhost, name)) { Err(not_stored()) } else { Ok(()) }
    }

    /// A shard calls this before it answers from its snapshot that a queue exists, or does not.
    pub fn check_queue_not_in_doubt(&self, vhost: &Name, name: &Name) -> Result<(), Error> {
        if self.is_in_doubt(|| queue_key(vhost, name)) { Err(not_stored()) } else { Ok(()) }
    }

    fn is_in_doubt(&self, key: impl FnOnce() -> Vec<u8>) -> bool {
        self.has_in_doubt() && self.in_doubt_keys.get(&key()[..]).is_some()
    }
}

fn not_stored() -> Error {
    ErrorKind::Unavailable.because("cannot store the change: the disk has not taken the last one yet")
}
