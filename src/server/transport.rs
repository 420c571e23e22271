//! Moves bytes between a socket and its connection.

use std::{
    io::{self, ErrorKind, IoSlice, Read, Write},
    net::TcpStream,
};

use shardmq_shards::{Reactor, Socket};
use smallvec::SmallVec;

use super::tls::Tls;
use crate::{
    mail::PublishCounts,
    model::{ConnectionId, LARGE_BODY_MIN, Name},
    protocol::amqp091::{Interest, LoginBudget, Output, Reservation},
};

const SLICES_MAX: usize = 64;
/// One socket is read for at most this much in a turn. Large reads are cheaper, but the shard's other clients wait
/// meanwhile.
const READ_SIZE: usize = 256 << 10;
/// This limit applies to messages of at least [`QUICK_MESSAGE_MIN`] bytes, which are few enough to be handled quickly.
pub(super) const READ_SIZE_MAX: usize = 512 << 10;
const QUICK_MESSAGE_MIN: usize = 512;
/// With a wide fanout, reads shrink until the deliveries of one have about this size, and so stay in the cache.
const COPIES_SIZE_MAX: usize = 1 << 20;
const READ_SIZE_MIN: usize = 16 << 10;
/// This leaves room for a whole TLS record beside the bytes of one read.
const TLS_READ_SIZE_MIN: usize = 64 << 10;

pub(super) struct Transport {
    socket: Socket,
    tls: Option<Box<Tls>>,
    /// The connection has not yet been given the name in the client's certificate.
    owes_client_name: bool,
    /// The connection may not be open yet, so reads are small, and each counts against the login budget.
    pub(super) is_in_handshake: bool,
    /// This is the last interest that was applied.
    state: Interest,
    read_size: usize,
    has_large_messages: bool,
    descriptor: Reservation,
}

/// A connection that no shard has yet.
pub(super) struct Detached {
    pub(super) stream: TcpStream,
    pub(super) tls: Option<Box<Tls>>,
    pub(super) descriptor: Reservation,
}

impl Transport {
    pub(super) fn attach(
        Detached { stream, tls, descriptor }: Detached,
        id: ConnectionId,
        reactor: &Reactor,
    ) -> io::Result<Self> {
        let owes_client_name = tls.as_ref().is_some_and(|tls| tls.is_handshaking());
        let socket = reactor.register(stream, id.0)?;
        Ok(Self {
            socket,
            owes_client_name,
            is_in_handshake: false,
            tls,
            state: Interest::Read,
            read_size: READ_SIZE,
            has_large_messages: false,
            descriptor,
        })
    }

    pub(super) fn detach(self) -> Detached {
        Detached { stream: self.socket.detach(), tls: self.tls, descriptor: self.descriptor }
    }

    /// Returns the input that has arrived, which may be empty. The end of the stream is an error.
    pub(super) fn read<'a>(
        &mut self,
        buffer: &'a mut [u8],
        interest: Interest,
        size_max: usize,
    ) -> io::Result<&'a [u8]> {
        // A connection that has just left for another shard is unknown here, but its input must travel with the socket.
        if matches!(interest, Interest::Pause | Interest::HangUp) {
            self.state = Interest::Pause;
            return Ok(&[]);
        }
        let size_max = self.read_size.min(size_max);
        let buffer = &mut buffer[..if self.tls.is_some() { size_max.max(TLS_READ_SIZE_MIN) } else { size_max }];
        let step = if self.is_in_handshake { LoginBudget::READ_SIZE.min(buffer.len()) } else { buffer.len() };
        let read = match &mut self.tls {
            Some(tls) => tls.read(&mut self.socket, buffer, step),
            None => self.socket.read(&mut buffer[..step]),
        };
        match unless_blocked(read)? {
            Some(0) => Err(ErrorKind::UnexpectedEof.into()),
            size => Ok(&buffer[..size.unwrap_or(0)]),
        }
    }

    /// Returns how many bytes the socket supplied for a read that gave `size`. With TLS that includes overhead and
    /// partial records.
    pub(super) fn take_received(&mut self, size: usize) -> usize {
        self.tls.as_mut().map_or(size, |tls| tls.take_received())
    }

    /// Adapts the reads to the last one, which had `size` bytes and these publishes.
    pub(super) fn fit_reads(&mut self, size: usize, PublishCounts { messages, copies }: PublishCounts) {
        let (messages, copies) = (messages as usize, copies as usize);
        let message_size = size.checked_div(messages).unwrap_or(size);
        let size_max = if messages > 0 && message_size >= QUICK_MESSAGE_MIN { READ_SIZE_MAX } else { READ_SIZE };
        self.has_large_messages = message_size >= LARGE_BODY_MIN && messages > 0;
        self.read_size = match (COPIES_SIZE_MAX * messages).checked_div(copies) {
            Some(size) if !self.has_large_messages => size.clamp(READ_SIZE_MIN, size_max),
            _ => size_max,
        };
    }

    /// Returns whether the last read had bodies that are shared, not copied.
    pub(super) fn has_large_messages(&self) -> bool {
        self.has_large_messages
    }

    /// Returns the name in the client's certificate once, as soon as it is known.
    pub(super) fn take_client_name(&mut self) -> Option<Name> {
        let tls = self.tls.as_ref().filter(|tls| self.owes_client_name && !tls.is_handshaking())?;
        self.owes_client_name = false;
        tls.client_name()
    }

    /// Writes until the output is empty or the socket is full. Returns the number of bytes that left the output.
    pub(super) fn write(&mut self, output: &mut Output) -> io::Result<usize> {
        let size_before = output.len();
        while !output.is_empty() {
            let slices: SmallVec<[IoSlice<'_>; SLICES_MAX]> = output.slices().take(SLICES_MAX).collect();
            let written = match &mut self.tls {
                Some(tls) => tls.write(&mut self.socket, &slices),
                None => self.socket.write_vectored(&slices),
            };
            drop(slices);
            let Some(size @ 1..) = unless_blocked(written)? else { return Ok(size_before - output.len()) };
            output.consume(size);
        }
        unless_blocked(self.flush())?;
        Ok(size_before)
    }

    pub(super) fn follow(&mut self, mut interest: Interest, output_is_empty: bool) {
        if interest == Interest::Finish && self.state != Interest::Finish {
            let has_finished = if output_is_empty { self.finish_writing() } else { false };
            if !has_finished {
                interest = Interest::Read;
            }
        }
        if interest != self.state && self.state == Interest::Pause {
            self.socket.mark_ready();
        }
        self.state = interest;
    }

    /// Shuts down the write side, and returns whether that is done. If the peer is gone, the next read reports it.
    fn finish_writing(&mut self) -> bool {
        if let Some(tls) = &mut self.tls {
            tls.finish();
        }
        self.flush().and_then(|()| self.socket.finish_writing()).is_ok()
    }

    fn flush(&mut self) -> io::Result<()> {
        self.tls.as_mut().map_or(Ok(()), |tls| tls.flush(&mut self.socket))
    }
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use shardmq_shards::{Shards, usable_cpus};

    use super::*;

    #[test]
    fn input_for_a_connection_that_is_not_here_stays_in_the_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        client.write_all(b"frames").unwrap();
        let (stream, _) = listener.accept().unwrap();
        stream.peek(&mut [0]).unwrap();

        let (report, reads) = flume::unbounded();
        let task = async move |reactor: Reactor| {
            let detached = Detached { stream, tls: None, descriptor: Reservation::default() };
            let mut transport = Transport::attach(detached, ConnectionId(1), &reactor).unwrap();
            for interest in [Interest::HangUp, Interest::Read] {
                report.send(transport.read(&mut [0; 64], interest, 64).unwrap().to_vec()).unwrap();
            }
        };
        Shards::start(&usable_cpus().unwrap(), None, [task]).unwrap().join();
        assert_eq!(reads.iter().collect::<Vec<_>>(), [&b""[..], b"frames"]);
    }
}
