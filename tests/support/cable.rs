//! A connection that a test can cut, since client libraries always say goodbye.

use std::{
    io,
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
};

/// Relays one client to the broker.
pub struct Cable {
    address: SocketAddr,
    broker_end: TcpStream,
}

impl Cable {
    pub fn to(broker: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let cable = Self { address: listener.local_addr()?, broker_end: TcpStream::connect(broker)? };
        let broker_end = cable.broker_end.try_clone()?;
        thread::spawn(move || {
            let (client_end, _) = listener.accept()?;
            thread::scope(|scope| {
                scope.spawn(|| relay(&client_end, &broker_end));
                relay(&broker_end, &client_end)
            })
        });
        Ok(cable)
    }

    /// Where the client connects.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn cut(self) -> io::Result<()> {
        self.broker_end.shutdown(Shutdown::Both)
    }
}

fn relay(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    let _ = io::copy(&mut from, &mut to);
    to.shutdown(Shutdown::Both)
}
