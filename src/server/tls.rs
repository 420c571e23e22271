//! TLS over a non-blocking socket.

use std::{
    io::{self, ErrorKind, IoSlice, Read, Write},
    sync::Arc,
};

use rustls::{ServerConfig, ServerConnection};
use shardmq_shards::Socket;
use x509_cert::{Certificate, der::Decode};

use crate::{
    amqp::ShortStr,
    client::tls_files::{SOME_KEY_FILE, explain},
    model::Name,
};

pub(super) struct Tls {
    connection: ServerConnection,
    peer_has_closed: bool,
    received: usize,
}

impl Tls {
    pub(super) fn new(config: Arc<ServerConfig>) -> io::Result<Self> {
        Ok(Self {
            connection: ServerConnection::new(config).map_err(io::Error::other)?,
            peer_has_closed: false,
            received: 0,
        })
    }

    pub(super) fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    /// Returns the common name in the client's certificate, which has been verified.
    pub(super) fn client_name(&self) -> Option<Name> {
        let certificate = Certificate::from_der(self.connection.peer_certificates()?.first()?).ok()?;
        let name = certificate.tbs_certificate().subject().common_name().ok()??;
        ShortStr::new(name.value().as_bytes()).map(Name::from)
    }

    /// Returns how many bytes were read from the socket since the last call.
    pub(super) fn take_received(&mut self) -> usize {
        std::mem::take(&mut self.received)
    }

    /// Reads at most `size_max` bytes from the socket, and decrypts them. A protocol error is `InvalidData`.
    pub(super) fn read(&mut self, socket: &mut Socket, buffer: &mut [u8], size_max: usize) -> io::Result<usize> {
        // The plaintext gets the larger part, because a record may have arrived mostly with the previous read.
        let (plain, encrypted) = buffer.split_at_mut(buffer.len() / 3 * 2);
        let size_max = size_max.min(encrypted.len());
        let size = if self.peer_has_closed { 0 } else { socket.read(&mut encrypted[..size_max])? };
        self.received = self.received.wrapping_add(size);
        if size == 0 {
            return Ok(0);
        }
        let (mut encrypted, mut filled) = (&encrypted[..size], 0);
        while !encrypted.is_empty() && !self.peer_has_closed {
            self.connection.read_tls(&mut encrypted)?;
            let state = self.connection.process_new_packets().map_err(|error| {
                // This sends the alert that says why, if the socket has room.
                let _ = self.flush(socket);
                io::Error::new(ErrorKind::InvalidData, explain(&error, SOME_KEY_FILE))
            })?;
            let end = filled + state.plaintext_bytes_to_read();
            self.connection.reader().read_exact(plain.get_mut(filled..end).ok_or(ErrorKind::InvalidData)?)?;
            filled = end;
            self.peer_has_closed = state.peer_has_closed();
        }
        if self.peer_has_closed {
            socket.mark_ready();
        }
        if filled == 0 { Err(ErrorKind::WouldBlock.into()) } else { Ok(filled) }
    }

    /// Accepts more plaintext only once all earlier output has gone to the socket.
    pub(super) fn write(&mut self, socket: &mut Socket, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush(socket)?;
        self.connection.writer().write_vectored(slices)
    }

    pub(super) fn flush(&mut self, socket: &mut Socket) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(socket)?;
        }
        Ok(())
    }

    /// Queues the notice that nothing more will be written.
    pub(super) fn finish(&mut self) {
        self.connection.send_close_notify();
    }
}
