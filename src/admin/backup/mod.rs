//! Streams a backup of a running broker or cluster. `docs/backup.md` gives the guarantees.
//!
//! The backup asks each queue for its messages as an operator would, so it follows a change of leader like any client.
//! It pins nothing: a message that is settled meanwhile is simply not there when the cursor arrives.

mod calls;
mod cursor;
mod output;
mod passes;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use futures_util::Stream;
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::{Instant, sleep, timeout},
};

use self::{output::Output, passes::Passes};
use super::Operator;
use crate::{
    catalog::Catalog,
    model::{Error, ErrorKind, FeatureLevel, Name},
    store::Section,
};

const PROGRESS_PERIOD: Duration = Duration::from_secs(1);
/// A backup waits this long for the one before it, whose reader may just have gone.
const TURN_WAIT_MAX: Duration = Duration::from_secs(2);

/// All the steps of one backup use these.
struct Shared {
    operator: Arc<Operator>,
    /// This tells the backup's holds from those of other backups.
    id: u64,
    output: Output,
    /// Only the holder may read more than a little, which bounds the memory whatever the size of the messages.
    large_reads: Mutex<()>,
    /// These count messages.
    written: AtomicU64,
    expected: AtomicU64,
}

/// Starts a backup, and gives its bytes. It ends when they are dropped, or when `is_authorised` says no.
pub(super) async fn start<Check: Fn() -> bool + Send + Sync + 'static>(
    operator: Arc<Operator>,
    user: Name,
    is_authorised: Check,
) -> Result<impl Stream<Item = io::Result<Bytes>> + use<Check>, Error> {
    operator.handles.catalog().check_joined()?;
    let catalog = operator.leased_catalog().await?;
    operator.check_feature_level(&catalog, FeatureLevel::SAFE_DEFAULTS)?;
    let turn = timeout(TURN_WAIT_MAX, operator.backup_turn.clone().lock_owned()).await;
    let turn = turn.map_err(|_| ErrorKind::Unavailable.because("another backup is being made through this node"))?;
    let (output, bytes) = Output::new();
    let (large_reads, written, expected) = Default::default();
    let shared = Shared { operator, id: rand::random(), output, large_reads, written, expected };
    tokio::spawn(run(shared, catalog, turn, user, is_authorised));
    Ok(bytes)
}

async fn run(
    shared: Shared,
    catalog: Arc<Catalog>,
    turn: OwnedMutexGuard<()>,
    user: Name,
    is_authorised: impl Fn() -> bool + Sync,
) {
    tracing::info!(by = ?user, "starting a backup");
    let start = Instant::now();
    let mut passes = Passes::new(&shared, catalog);
    let result = tokio::select! {
        biased;
        result = passes.run() => result,
        result = report_progress(&shared, &is_authorised) => result,
        () = shared.output.closed() => Err(anyhow!("its reader has gone")),
    };
    drop(turn);
    let Err(error) = result else {
        let messages = shared.written.load(Relaxed);
        return tracing::info!(by = ?user, messages, time = ?start.elapsed(), "finished a backup");
    };
    let reason = format!("{error:#}");
    tracing::warn!(by = ?user, reason, "a backup has failed");
    let failure = Section::Failed(reason);
    // The reason is only for a reader that is still there.
    let _ = tokio::join!(shared.output.write(&failure, Bytes::new()), passes.abandon());
}

/// Returns only with an error.
async fn report_progress(shared: &Shared, is_authorised: &(impl Fn() -> bool + Sync)) -> anyhow::Result<()> {
    loop {
        sleep(PROGRESS_PERIOD).await;
        ensure!(is_authorised(), "its user is no longer an administrator");
        if shared.output.is_drained() {
            shared.output.write(&Section::Progress { expected: shared.expected.load(Relaxed) }, Bytes::new()).await?;
        }
    }
}
