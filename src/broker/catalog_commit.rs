//! One round of the catalog's writer: the next catalog, and the mail that follows its publication.
//!
//! A durable change is on the disk before any shard can see it. So no message is ever confirmed into a queue
//! that a crash would make the broker forget.

use crate::{
    audit::{AuditEvent, events_of},
    catalog::{Catalog, Change, Command},
    mail::{CatalogRequest, Event, Outbox, Reply, Request},
    model::{Error, ErrorKind, ShardId},
    store::StoreError,
};

/// Publish the catalog first, and then send the mail.
pub struct CatalogCommit {
    pub catalog: Catalog,
    pub mail: Outbox,
    /// This says why the durable changes were refused, if they were.
    pub failure: Option<StoreError>,
}

impl CatalogCommit {
    /// `commit` stores the changes that led to a catalog. It is called if there are any. It is also called to
    /// rewrite the keys that a failed commit has left in doubt, if a request depends on them or there is no request.
    pub fn new(
        earlier: &Catalog,
        requests: Vec<CatalogRequest>,
        shard_count: usize,
        commit: impl FnOnce(&Catalog, &[Change]) -> Result<(), StoreError>,
    ) -> Self {
        let mut catalog = earlier.clone();
        let mut changes = Vec::new();
        let mut results: Vec<_> = requests.iter().map(|request| apply(&mut catalog, request, &mut changes)).collect();
        let resolves_in_doubt =
            requests.is_empty() || requests.iter().any(|request| earlier.depends_on_in_doubt(&request.command));
        let committed = (!changes.is_empty() || resolves_in_doubt).then(|| commit(&catalog, &changes));
        if let Some(Ok(())) = committed {
            catalog.clear_in_doubt();
        }
        let failure = committed.and_then(Result::err);
        if let Some(error) = &failure {
            let refusal = ErrorKind::Unavailable.because(format_args!("cannot store the change: {error}"));
            catalog = earlier.clone();
            catalog.mark_in_doubt(&changes);
            results = requests.iter().map(|it| apply_without_disk(&mut catalog, it, &refusal)).collect();
        }

        let mut mail = Outbox::off_shard(shard_count);
        if catalog.access_revision != earlier.access_revision {
            for shard in 0..shard_count {
                mail.wake(shard as ShardId);
            }
        }
        for queue in catalog.queues_to_reconfigure(earlier) {
            mail.request(queue.shard(), Request::Reconfigure(queue));
        }
        for (request, result) in requests.into_iter().zip(results) {
            if let Command::DeleteQueue(queue) = request.command {
                mail.wake(queue.shard());
            }
            let result = result.map(|events| mail.audit_all(events));
            if let Some((channel, reply)) = request.then {
                let reply = result.map_or_else(Reply::Refused, |()| reply);
                mail.event_at(request.reply_shard, channel, Event::Reply(reply));
            }
        }
        Self { catalog, mail, failure }
    }
}

fn apply(catalog: &mut Catalog, request: &CatalogRequest, changes: &mut Vec<Change>) -> Result<Vec<AuditEvent>, Error> {
    catalog.check_keeps_administrator(&request.command)?;
    let before = catalog.clone();
    catalog.apply(&request.command, changes)?;
    Ok(events_of(&request.command, &request.by, &before, catalog))
}

/// Refuses what would have to be stored. A queue that its shard has deleted goes all the same, and is erased
/// by the next commit that works.
fn apply_without_disk(
    catalog: &mut Catalog,
    request: &CatalogRequest,
    refusal: &Error,
) -> Result<Vec<AuditEvent>, Error> {
    let command = &request.command;
    let mut changed = catalog.clone();
    let mut changes = Vec::new();
    let events = apply(&mut changed, request, &mut changes)?;
    let needs_disk = !changes.is_empty() || catalog.depends_on_in_doubt(command);
    if !needs_disk || matches!(command, Command::DeleteQueue(_)) {
        *catalog = changed;
    }
    if needs_disk { Err(refusal.clone()) } else { Ok(events) }
}
