//! Lets a command remove its unfinished files when it is told to stop.

use std::{
    io::{self, IsTerminal},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub(super) struct Interruption(Arc<AtomicBool>);

impl Interruption {
    /// From here on the signals end the process only through [`check`](Self::check).
    pub(super) fn watch() -> io::Result<Self> {
        let has_come = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(SIGINT, has_come.clone())?;
        signal_hook::flag::register(SIGTERM, has_come.clone())?;
        // `nohup` takes standard error off the terminal, and a command under it must go on ignoring this signal.
        if io::stderr().is_terminal() {
            signal_hook::flag::register(SIGHUP, has_come.clone())?;
        }
        Ok(Self(has_come))
    }

    pub(super) fn check(&self) -> io::Result<()> {
        if self.0.load(Relaxed) { Err(io::Error::other("interrupted")) } else { Ok(()) }
    }
}
