//! Moves bytes between a socket and its session.

use std::io::{self, ErrorKind, IoSlice, Read, Write};

use shardmq_shards::Socket;
use smallvec::SmallVec;

use crate::session::{Output, Wish};

const SLICES_MAX: usize = 64;

pub(super) struct Connection {
    socket: Socket,
    /// The last wish that was carried out.
    state: Wish,
}

impl Connection {
    pub(super) fn new(socket: Socket) -> Self {
        Self { socket, state: Wish::Read }
    }

    /// Gives what has arrived, which may be nothing. The end of the stream is an error.
    pub(super) fn read<'a>(&mut self, buffer: &'a mut [u8], wish: Wish) -> io::Result<&'a [u8]> {
        if wish == Wish::Pause {
            self.state = Wish::Pause;
            return Ok(&[]);
        }
        match self.socket.read(buffer) {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Ok(size) => Ok(&buffer[..size]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(&[]),
            Err(error) => Err(error),
        }
    }

    /// Writes until the output is empty or the socket is full, and gives the number of bytes.
    pub(super) fn write(&mut self, output: &mut Output) -> io::Result<usize> {
        let size_before = output.len();
        while !output.is_empty() {
            let slices: SmallVec<[IoSlice<'_>; SLICES_MAX]> = output.slices().take(SLICES_MAX).collect();
            let result = self.socket.write_vectored(&slices);
            drop(slices);
            match result {
                Ok(size) => output.consume(size),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(size_before - output.len())
    }

    pub(super) fn follow(&mut self, wish: Wish, is_flushed: bool) {
        let wish = if wish == Wish::Finish && !is_flushed { Wish::Read } else { wish };
        if wish != self.state && self.state == Wish::Pause {
            self.socket.mark_ready();
        }
        if wish != self.state && wish == Wish::Finish {
            // If this fails the peer is gone, which the next read reports.
            let _ = self.socket.finish_writing();
        }
        self.state = wish;
    }
}
