//! Describes a queue's present state as operations, for a replica that needs a snapshot.

use super::messages::Messages;
use crate::{
    log::LogExport,
    mail::encode_to,
    store::{OperationCow, QueueMetadata, Store, priority_of},
};

/// How far another replica has been given this one's messages.
pub struct Export {
    /// The metadata is sent before any message.
    metadata: Option<QueueMetadata>,
    /// The logs are sent from the back of this list.
    logs: Vec<LogExport>,
    /// The ends of the other replica's logs. It needs no message before these.
    pub known: Vec<u64>,
}

impl Export {
    pub(super) fn new(messages: &Messages) -> Self {
        Self {
            metadata: messages.metadata().filter(|metadata| metadata.serial > 0).cloned(),
            logs: messages.levels.all().iter().map(|level| LogExport::new(level.log())).collect(),
            known: Vec::new(),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.logs.is_empty() && self.metadata.is_none()
    }

    pub(super) fn advance(&mut self, messages: &mut Messages, out: &mut Vec<u8>, size: usize, store: &mut Store) {
        if let Some(metadata) = self.metadata.take() {
            encode_to(out, &OperationCow::Metadata(metadata));
        }
        // Until the Raft log has metadata, the other replica may be of a release that reads only format 4.
        let reads_all_operations = messages.metadata_serial() > 0;
        while out.len() < size
            && let Some(export) = self.logs.last_mut()
        {
            let priority = export.priority();
            let known = self.known.iter().copied().find(|end| priority_of(*end) == priority).unwrap_or(0);
            let emit = |operation: OperationCow<'_>| {
                if reads_all_operations {
                    encode_to(out, &operation);
                } else if let Some(older) = operation.for_format_4() {
                    encode_to(out, &older);
                }
            };
            if !messages.levels.with_priority(priority).export(export, known, store, emit) {
                return;
            }
            self.logs.pop_if(|export| export.is_finished());
        }
    }
}
