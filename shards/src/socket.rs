//! A non-blocking connection.

use std::{
    io::{self, ErrorKind, IoSlice},
    net::{Shutdown, TcpStream},
    sync::Arc,
};

use glommio::io::PollableFd;

use crate::{
    reactor::Signals,
    watch::{Interest, Watch},
};

/// A socket that returned this much probably has more by the next turn. Reading it again takes one system call, and a
/// trip through glommio's reactor takes six.
const BUSY_READ_MIN: usize = 4 << 10;

/// An unbuffered TCP stream: an idle one holds no buffer, and has no timer.
///
/// A call that cannot proceed fails with `WouldBlock`, and the [`Reactor`](crate::Reactor) reports the
/// socket's token when it is worth another try.
pub struct Socket {
    /// Both watches are dropped before the descriptor is closed.
    input: Watch,
    output: Watch,
    stream: PollableFd<socket2::Socket>,
}

impl Socket {
    pub(crate) fn new(stream: TcpStream, token: u64, signals: &Arc<Signals>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let [input, output] = [Interest::Read, Interest::Write].map(|it| Watch::new(it, Some(token), signals.clone()));
        input.report();
        Ok(Self { input, output, stream: PollableFd::new(stream.into())? })
    }

    /// Releases the stream for another shard to register. glommio only polls the socket, so it has buffered no input.
    pub fn detach(self) -> TcpStream {
        self.stream.into_inner().into()
    }

    /// Reports the token in the next turn, for a reader that paused and now resumes.
    pub fn mark_ready(&self) {
        self.input.report();
    }

    /// Sends the end of the stream; reading goes on.
    pub fn finish_writing(&mut self) -> io::Result<()> {
        self.stream.get_ref().shutdown(Shutdown::Write)
    }
}

impl io::Read for Socket {
    /// One read is enough for a turn: the token is reported again if there is more.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.input.is_waiting() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let read = self.stream.get_ref().read(buffer);
        match read {
            Ok(size) if size >= BUSY_READ_MIN.min(buffer.len()) => self.mark_ready(),
            _ => self.input.begin(&self.stream),
        }
        read
    }
}

impl io::Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let written = self.stream.get_ref().send_vectored_with_flags(slices, libc::MSG_NOSIGNAL);
        if written.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            self.output.begin(&self.stream);
        }
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
