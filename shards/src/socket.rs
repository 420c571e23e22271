//! A connection that never makes its shard wait.

use std::{
    io::{self, IoSlice},
    net::{Shutdown, TcpStream},
    os::fd::{FromRawFd, IntoRawFd},
    pin::Pin,
    task::{Context, Poll, Waker},
};

use futures_lite::{AsyncRead, AsyncWrite};

/// An unbuffered TCP stream: an idle one holds no buffer, and has no timer.
///
/// A call that cannot proceed fails with `WouldBlock`, and the [`Reactor`](crate::Reactor) reports the
/// socket's token when it is worth another try.
pub struct Socket {
    stream: glommio::net::TcpStream,
    waker: Waker,
}

impl Socket {
    pub(crate) fn new(stream: TcpStream, waker: Waker) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        waker.wake_by_ref();
        Ok(Self { stream: socket2::Socket::from(stream).into(), waker })
    }

    /// For another shard to register. glommio only ever watches the socket, so no byte is left behind in it.
    #[allow(unsafe_code, reason = "glommio's safe way, `into_accepted`, leaks the descriptor if it is dropped")]
    pub fn detach(self) -> TcpStream {
        // SAFETY: `into_raw_fd` gives up the open descriptor, so this is its only owner.
        unsafe { TcpStream::from_raw_fd(self.stream.into_raw_fd()) }
    }

    /// Has the token reported in the next turn, for a reader that paused and now resumes.
    pub fn mark_ready(&self) {
        self.waker.wake_by_ref();
    }

    /// Sends the end of the stream; reading goes on.
    pub fn finish_writing(&mut self) -> io::Result<()> {
        let shutdown = self.stream.poll_shutdown(&mut Context::from_waker(&self.waker), Shutdown::Write);
        unblocked(shutdown.map_err(io::Error::from))
    }

    fn poll_read(&mut self, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_read(&mut Context::from_waker(&self.waker), buffer)
    }
}

impl io::Read for Socket {
    /// One read is enough for a turn: the token is reported again if there is more.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = unblocked(self.poll_read(buffer))?;
        // After a short read glommio watches the socket, but for nobody. The empty read attaches the waker
        // without a system call.
        if size == buffer.len() || (size > 0 && self.poll_read(&mut []).is_ready()) {
            self.mark_ready();
        }
        Ok(size)
    }
}

impl io::Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        unblocked(Pin::new(&mut self.stream).poll_write_vectored(&mut Context::from_waker(&self.waker), slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn unblocked<T>(poll: Poll<io::Result<T>>) -> io::Result<T> {
    match poll {
        Poll::Ready(result) => result,
        Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
    }
}
