//! Makes a backup's calls to one queue, wherever that is served now.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    admin::Operator,
    catalog::QueueEntry,
    mail::{BackupCall, BackupReply, QueueCall, Reply},
};

/// This outlasts a proxy's wait for a leader, so only a hung node or disk reaches it.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(20);
/// A queue may refuse calls for a moment while it changes its type or its node.
const REFUSAL_TIME_MAX: Duration = Duration::from_secs(3);
/// The catalog shows a deletion within this time, unless the queue still has dead letters to send.
const DELETION_TIME_MAX: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// Why a queue has not answered.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Absence {
    Deleted,
    /// The queue serves nobody, but the catalog still has it.
    Deleting,
}

/// Follows the queue by its id, and leaves its latest entry in `queue`. Fails if the queue is out of reach.
pub(super) async fn call(
    operator: &Arc<Operator>,
    queue: &mut QueueEntry,
    call: BackupCall,
) -> anyhow::Result<Result<BackupReply, Absence>> {
    let start = Instant::now();
    loop {
        let Some(current) = operator.handles.catalog().queue(queue.address).cloned() else {
            return Ok(Err(Absence::Deleted));
        };
        *queue = current;
        let mut client = operator.client();
        let reply = timeout(ANSWER_TIME_MAX, client.call_at(queue.address, QueueCall::Backup(call))).await.ok();
        let reply = reply.with_context(|| {
            format!(
                "{} is out of reach: it has not answered for {} s",
                queue.spec.resource(),
                ANSWER_TIME_MAX.as_secs()
            )
        })?;
        match reply {
            Ok(Reply::Backup(reply)) => return Ok(Ok(*reply)),
            Ok(_) if start.elapsed() >= DELETION_TIME_MAX => return Ok(Err(Absence::Deleting)),
            Err(refusal) if start.elapsed() >= REFUSAL_TIME_MAX => bail!("a queue is out of reach: {refusal}"),
            Ok(_) | Err(_) => sleep(RETRY_DELAY).await,
        }
    }
}
