//! Listening sockets, served by a plain thread so that no shard is special.

use std::{
    io,
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    thread::{self, JoinHandle},
    time::Duration,
};

use socket2::{Domain, Socket, Type};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// A bound port.
pub struct Listener {
    socket: Socket,
    address: SocketAddr,
}

/// Accepts connections until it is dropped.
pub struct Acceptor {
    socket: Socket,
    thread: Option<JoinHandle<()>>,
}

impl Listener {
    /// Fails when the port is taken. glommio's own `bind` sets `SO_REUSEPORT`, with which a second
    /// broker would silently get half of the connections.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let address = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok(Self { socket, address })
    }

    /// Returns the bound address, with the real port in place of port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn accept_with(self, accepted: impl FnMut(TcpStream, SocketAddr) + Send + 'static) -> io::Result<Acceptor> {
        let socket = self.socket.try_clone()?;
        let thread = thread::Builder::new().name("acceptor".into()).spawn(move || self.run(accepted))?;
        Ok(Acceptor { socket, thread: Some(thread) })
    }

    fn run(self, mut accepted: impl FnMut(TcpStream, SocketAddr)) {
        let mut failing = false;
        loop {
            match self.socket.accept() {
                Ok((socket, peer)) => {
                    failing = false;
                    if let Some(peer) = peer.as_socket() {
                        accepted(socket.into(), peer);
                    }
                }
                // `accept` fails this way once the socket has been shut down.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                Err(error) if matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::ConnectionAborted) => {
                }
                Err(error) => {
                    if !failing {
                        failing = true;
                        tracing::warn!(listen = %self.address, %error, "cannot accept connections; retrying");
                    }
                    thread::sleep(RETRY_DELAY);
                }
            }
        }
    }
}

impl From<Listener> for TcpListener {
    fn from(listener: Listener) -> Self {
        listener.socket.into()
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if self.socket.shutdown(Shutdown::Both).is_ok()
            && let Some(thread) = self.thread.take()
        {
            let _ = thread.join();
        }
    }
}
