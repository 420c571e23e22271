//! Frames packets on a link: the size (u32), the port (u16), and the bytes. An empty packet is a heartbeat.

use std::{convert::Infallible, io, time::Duration};

use flume::{Receiver, RecvError};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter},
    time::timeout,
};

use crate::mail::{Packet, Port};

const BUFFER_SIZE: usize = 64 << 10;
/// At most this much is allocated up front, so that even an authenticated peer's announced size cannot exhaust memory.
const RESERVED_MAX: usize = 4 << 20;
const CONTROLLER: u16 = u16::MAX;
const OPERATOR: u16 = u16::MAX - 1;

/// The packets that wait for a link. The controller's go first, since a lease would run out behind a backlog of
/// messages.
pub(super) struct Backlog {
    pub(super) controller: Receiver<Packet>,
    pub(super) others: Receiver<Packet>,
}

impl Backlog {
    async fn next(&self) -> Result<Packet, RecvError> {
        if let Ok(packet) = self.controller.try_recv().or_else(|_| self.others.try_recv()) {
            return Ok(packet);
        }
        tokio::select! {
            packet = self.controller.recv_async() => packet,
            packet = self.others.recv_async() => packet,
        }
    }

    fn is_empty(&self) -> bool {
        self.controller.is_empty() && self.others.is_empty()
    }
}

pub(super) async fn write(
    stream: impl AsyncWrite + Unpin,
    packets: &Backlog,
    heartbeat: Duration,
) -> io::Result<Infallible> {
    let mut stream = BufWriter::with_capacity(BUFFER_SIZE, stream);
    loop {
        let (port, bytes) = match timeout(heartbeat, packets.next()).await {
            Ok(Ok(Packet { port: Port::Shard(shard), bytes, .. })) => (shard, bytes),
            Ok(Ok(Packet { port: Port::Controller, bytes, .. })) => (CONTROLLER, bytes),
            Ok(Ok(Packet { port: Port::Operator, bytes, .. })) => (OPERATOR, bytes),
            Ok(Err(_)) => return Err(io::Error::other("this node has ended it")),
            Err(_) => (CONTROLLER, Vec::new()),
        };
        stream.write_u32_le(bytes.len().try_into().map_err(io::Error::other)?).await?;
        stream.write_u16_le(port).await?;
        stream.write_all(&bytes).await?;
        if packets.is_empty() {
            stream.flush().await?;
        }
    }
}

pub(super) async fn read(
    stream: impl AsyncRead + Unpin,
    silence_max: Duration,
    deliver: impl Fn(Port, Vec<u8>),
) -> io::Result<Infallible> {
    let mut stream = BufReader::with_capacity(BUFFER_SIZE, stream);
    let silent = |_| io::Error::new(io::ErrorKind::TimedOut, format!("it has been silent for {silence_max:?}"));
    loop {
        let head = async { io::Result::Ok((stream.read_u32_le().await? as usize, stream.read_u16_le().await?)) };
        let (size, port) = timeout(silence_max, head).await.map_err(silent)??;
        let mut bytes = Vec::with_capacity(size.min(RESERVED_MAX));
        let mut rest = (&mut stream).take(size as u64);
        while bytes.len() < size {
            if timeout(silence_max, rest.read_buf(&mut bytes)).await.map_err(silent)?? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        match port {
            _ if size == 0 => {}
            CONTROLLER => deliver(Port::Controller, bytes),
            OPERATOR => deliver(Port::Operator, bytes),
            shard => deliver(Port::Shard(shard), bytes),
        }
    }
}
