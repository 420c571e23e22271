//! Carries a backup's bytes to its reader, at the reader's pace.

use std::{
    collections::VecDeque,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use futures_util::{Stream, stream};
use tokio::{
    sync::{Mutex, mpsc},
    time::{sleep, timeout},
};

use crate::store::{FrameEncoder, Section};

const PIECE_SIZE: usize = 64 << 10;
const PIECES_MAX: usize = 16;
/// A reader that takes nothing for this long has its backup ended.
const STALL_MAX: Duration = Duration::from_secs(60);
/// The connection gets this long to send the reason for a failure, since an error discards what it has buffered.
const FLUSH_TIME: Duration = Duration::from_millis(200);

pub(super) struct Output {
    pieces: mpsc::Sender<Bytes>,
    frames: Mutex<Frames>,
    is_complete: Arc<AtomicBool>,
}

struct Frames {
    encoder: FrameEncoder,
    /// A write that is cancelled leaves the rest of its frame here, so the next frame still starts in the right place.
    unsent: VecDeque<Bytes>,
}

impl Output {
    /// The stream ends with an error unless the backup is complete, so that any HTTP client notices a failure.
    pub(super) fn new() -> (Self, impl Stream<Item = io::Result<Bytes>> + use<>) {
        let (pieces, receiver) = mpsc::channel(PIECES_MAX);
        let is_complete = Arc::new(AtomicBool::new(false));
        let stream = stream::unfold((receiver, is_complete.clone()), |(mut receiver, is_complete)| async move {
            let item = match receiver.recv().await {
                Some(piece) => Ok(piece),
                None if is_complete.load(Relaxed) => return None,
                None => {
                    sleep(FLUSH_TIME).await;
                    Err(io::Error::other("the backup has failed"))
                }
            };
            Some((item, (receiver, is_complete)))
        });
        let (encoder, header) = FrameEncoder::new();
        let frames = Mutex::new(Frames { encoder, unsent: VecDeque::from([header.into()]) });
        (Self { pieces, frames, is_complete }, stream)
    }

    pub(super) async fn write(&self, section: &Section, data: Bytes) -> anyhow::Result<()> {
        let mut frames = self.frames.lock().await;
        let start = frames.encoder.encode(section, &data);
        frames.unsent.extend([start.into(), data]);
        while !frames.unsent.is_empty() {
            let room = timeout(STALL_MAX, self.pieces.reserve()).await.ok();
            let room = room.with_context(|| format!("its reader has taken nothing for {} s", STALL_MAX.as_secs()))?;
            room.ok().context("its reader has gone")?.send(frames.take_piece());
        }
        if matches!(section, Section::End { .. }) {
            self.is_complete.store(true, Relaxed);
        }
        Ok(())
    }

    /// Whether the reader has taken all that was written.
    pub(super) fn is_drained(&self) -> bool {
        self.pieces.capacity() == PIECES_MAX
    }

    /// Returns once the reader has gone.
    pub(super) async fn closed(&self) {
        self.pieces.closed().await;
    }
}

impl Frames {
    /// The piece is a copy, so that a stalled connection keeps no large message in memory.
    fn take_piece(&mut self) -> Bytes {
        let size = self.unsent.iter().map(Bytes::len).sum::<usize>().min(PIECE_SIZE);
        let mut piece = Vec::with_capacity(size);
        while let Some(front) = self.unsent.front_mut() {
            piece.extend_from_slice(&front.split_to(front.len().min(size - piece.len())));
            if !front.is_empty() {
                break;
            }
            self.unsent.pop_front();
        }
        piece.into()
    }
}
