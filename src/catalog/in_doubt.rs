//! What a failed commit was about. The file may have it either way, so no `-ok` may rest on what is in memory.

use super::{
    Catalog, Change, Command, Record, SharedMap,
    record::{exchange_key, queue_key},
};
use crate::model::{Error, ErrorKind, Name};

impl Catalog {
    pub fn mark_in_doubt(&mut self, changes: &[Change]) {
        for Change::Save(record) | Change::Erase(record) in changes {
            self.doubtful_keys.insert(record.key().into(), ());
        }
    }

    /// Call it after any commit that worked.
    pub fn clear_in_doubt(&mut self) {
        self.doubtful_keys = SharedMap::default();
    }

    pub fn has_in_doubt(&self) -> bool {
        !self.doubtful_keys.is_empty()
    }

    /// Whether the command needs a commit even if it changes nothing.
    pub fn depends_on_in_doubt(&self, command: &Command) -> bool {
        match command {
            Command::DeclareExchange(spec) => self.doubts_key(|| exchange_key(&spec.vhost, &spec.name)),
            Command::DeleteExchange { vhost, name, .. } => self.doubts_key(|| exchange_key(vhost, name)),
            Command::DeclareQueue(spec) => self.doubts_key(|| queue_key(&spec.vhost, &spec.name)),
            Command::DeleteQueue(address) => self.has_in_doubt() && address.is_durable(),
            Command::Bind { vhost, binding } | Command::Unbind { vhost, binding } => {
                self.doubts_key(|| Record::Binding { vhost: vhost.clone(), binding: binding.clone() }.key())
            }
            Command::All(commands) => commands.iter().any(|command| self.depends_on_in_doubt(command)),
            // These always change something.
            Command::Put(_) | Command::Remove(_) | Command::Cluster(_) => false,
        }
    }

    /// For an answer that a shard gives from its snapshot.
    pub fn check_exchange_is_sure(&self, vhost: &Name, name: &Name) -> Result<(), Error> {
        if self.doubts_key(|| exchange_key(vhost, name)) { Err(not_stored()) } else { Ok(()) }
    }

    /// For an answer that a shard gives from its snapshot.
    pub fn check_queue_is_sure(&self, vhost: &Name, name: &Name) -> Result<(), Error> {
        if self.doubts_key(|| queue_key(vhost, name)) { Err(not_stored()) } else { Ok(()) }
    }

    fn doubts_key(&self, key: impl FnOnce() -> Vec<u8>) -> bool {
        self.has_in_doubt() && self.doubtful_keys.get(&key()[..]).is_some()
    }
}

fn not_stored() -> Error {
    ErrorKind::Unavailable.because("cannot store the change: the disk has not taken the last one yet")
}
