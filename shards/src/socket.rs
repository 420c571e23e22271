//! A non-blocking connection.

use std::{
    io::{self, ErrorKind, IoSlice},
    net::{Shutdown, TcpStream},
    os::fd::AsRawFd,
    rc::Rc,
};

use rustix::{
    io::Errno,
    net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, send, sendmsg},
};

use crate::registry::{Registration, Registry};

/// An unbuffered TCP stream: an idle one holds no buffer, and has no timer.
///
/// A call that cannot proceed fails with `WouldBlock`, and the [`Reactor`](crate::Reactor) reports the
/// socket's token when it is worth another try.
pub struct Socket {
    /// This is dropped before the descriptor is closed.
    registration: Registration,
    stream: TcpStream,
}

impl Socket {
    pub(crate) fn new(stream: TcpStream, token: u64, registry: &Rc<Registry>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let registration = registry.register(stream.as_raw_fd(), Some(token))?;
        registration.report();
        Ok(Self { registration, stream })
    }

    /// Releases the stream for another shard to register. The reactor only polls it, so it has buffered no input.
    pub fn detach(self) -> TcpStream {
        self.stream
    }

    /// Reports the token in the next turn, for a reader that paused and now resumes.
    pub fn mark_ready(&self) {
        self.registration.report();
    }

    /// Sends the end of the stream; reading goes on.
    pub fn finish_writing(&mut self) -> io::Result<()> {
        self.stream.shutdown(Shutdown::Write)
    }
}

impl io::Read for Socket {
    /// One read is enough for a turn: the token is reported again if there is more.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.registration.awaits_input() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let size_max = buffer.len();
        let read = recv(&self.stream, buffer, RecvFlags::empty()).map(|(size, _)| size);
        match read {
            Err(Errno::AGAIN) => self.registration.await_input(),
            // A short read has taken all the input, so it needs no second call to say so.
            Ok(size) if 0 < size && size < size_max && !self.registration.has_ended() => {
                self.registration.await_input()
            }
            _ => self.mark_ready(),
        }
        Ok(read?)
    }
}

impl io::Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let written = match slices {
            [bytes] => send(&self.stream, bytes, SendFlags::NOSIGNAL),
            _ => sendmsg(&self.stream, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL),
        };
        if written == Err(Errno::AGAIN) {
            self.registration.await_output();
        }
        Ok(written?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
