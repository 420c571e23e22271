//! A connection that never makes its shard wait.

use std::{
    io::{self, ErrorKind, IoSlice},
    net::{Shutdown, TcpStream},
    task::{Context, Poll, Waker},
};

use glommio::io::{PollState, PollableFd};

/// A socket that gave this much probably has more by the next turn. Asking it takes one system call, and a trip
/// through glommio's reactor takes six.
const BUSY_READ_MIN: usize = 4 << 10;

/// An unbuffered TCP stream: an idle one holds no buffer, and has no timer.
///
/// A call that cannot proceed fails with `WouldBlock`, and the [`Reactor`](crate::Reactor) reports the
/// socket's token when it is worth another try.
pub struct Socket {
    /// Some while the reactor watches for input. Both watches are dropped before the descriptor is closed.
    input: Option<PollState>,
    room: PollState,
    stream: PollableFd<socket2::Socket>,
    waker: Waker,
}

impl Socket {
    pub(crate) fn new(stream: TcpStream, waker: Waker) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        waker.wake_by_ref();
        Ok(Self { input: None, room: PollState::new(), stream: PollableFd::new(stream.into())?, waker })
    }

    /// For another shard to register. glommio only ever watches the socket, so no byte is left behind in it.
    pub fn detach(self) -> TcpStream {
        self.stream.into_inner().into()
    }

    /// Has the token reported in the next turn, for a reader that paused and now resumes.
    pub fn mark_ready(&self) {
        self.waker.wake_by_ref();
    }

    /// Sends the end of the stream; reading goes on.
    pub fn finish_writing(&mut self) -> io::Result<()> {
        self.stream.get_ref().shutdown(Shutdown::Write)
    }

    /// Returns whether there is some. If not, the token is reported when there is.
    fn watch_for_input(&mut self) -> bool {
        let (context, state) = (&mut Context::from_waker(&self.waker), self.input.get_or_insert_default());
        let has_come = self.stream.poll_readable(context, state).is_ready();
        self.input.take_if(|_| has_come).is_some()
    }

    fn watch_for_room(&mut self) {
        let context = &mut Context::from_waker(&self.waker);
        // An earlier watch may have ended meanwhile, and the room that it saw is used up.
        while let Poll::Ready(Ok(())) = self.stream.poll_writable(context, &mut self.room) {}
    }
}

impl io::Read for Socket {
    /// One read is enough for a turn: the token is reported again if there is more.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.input.is_some() && !self.watch_for_input() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let read = self.stream.get_ref().read(buffer);
        let is_busy = read.as_ref().is_ok_and(|size| *size >= BUSY_READ_MIN.min(buffer.len()));
        if is_busy || self.watch_for_input() {
            self.mark_ready();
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
            self.watch_for_room();
        }
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
