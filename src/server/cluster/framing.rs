//! Frames packets on a link: the size (u32), the port (u16), and the bytes. An empty packet is a heartbeat.
//!
//! From protocol version 2 on, the bytes of a large packet come in pieces. Between two pieces come any number of the
//! controller's packets, each as its size and its bytes, and then the size 0.

use std::{convert::Infallible, io, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter},
    time::{error::Elapsed, timeout},
};

use super::backlog::BacklogReceiver;
use crate::{
    mail::{Packet, Port},
    model::FeatureLevel,
};

const BUFFER_SIZE: usize = 64 << 10;
/// On a slow link, a lease would run out behind a whole large packet.
const PIECE_SIZE: usize = 256 << 10;
/// At most this much is allocated up front, so that even an authenticated peer's announced size cannot exhaust memory.
const RESERVED_MAX: usize = 4 << 20;
const CONTROLLER: u16 = u16::MAX;
const OPERATOR: u16 = u16::MAX - 1;

fn piece_size(port: u16, version: FeatureLevel) -> usize {
    if port == CONTROLLER || version < FeatureLevel::SAFE_DEFAULTS { usize::MAX } else { PIECE_SIZE }
}

pub(super) async fn write(
    stream: impl AsyncWrite + Unpin,
    version: FeatureLevel,
    packets: &BacklogReceiver,
    heartbeat: Duration,
) -> io::Result<Infallible> {
    let mut stream = BufWriter::with_capacity(BUFFER_SIZE, stream);
    let size_of = |bytes: &[u8]| u32::try_from(bytes.len()).map_err(io::Error::other);
    loop {
        let (port, bytes) = match timeout(heartbeat, packets.next()).await {
            Ok(Some(Packet { port: Port::Shard(shard), bytes, .. })) => (shard, bytes),
            Ok(Some(Packet { port: Port::Controller, bytes, .. })) => (CONTROLLER, bytes),
            Ok(Some(Packet { port: Port::Operator, bytes, .. })) => (OPERATOR, bytes),
            Ok(None) => return Err(io::Error::other("this node has ended it")),
            Err(_) => (CONTROLLER, Vec::new()),
        };
        stream.write_u32_le(size_of(&bytes)?).await?;
        stream.write_u16_le(port).await?;
        for (index, piece) in bytes.chunks(piece_size(port, version)).enumerate() {
            if index > 0 {
                while let Some(urgent) = packets.next_for_controller() {
                    stream.write_u32_le(size_of(&urgent.bytes)?).await?;
                    stream.write_all(&urgent.bytes).await?;
                }
                stream.write_u32_le(0).await?;
            }
            stream.write_all(piece).await?;
        }
        if packets.is_empty() {
            stream.flush().await?;
        }
    }
}

pub(super) async fn read(
    stream: impl AsyncRead + Unpin,
    version: FeatureLevel,
    silence_max: Duration,
    deliver: impl Fn(Port, Vec<u8>),
) -> io::Result<Infallible> {
    let mut reader = Reader { stream: BufReader::with_capacity(BUFFER_SIZE, stream), silence_max };
    loop {
        let (size, port) = reader.head().await?;
        let mut bytes = Vec::with_capacity(size.min(RESERVED_MAX));
        while bytes.len() < size {
            while !bytes.is_empty()
                && let urgent_size @ 1.. = reader.size().await?
            {
                let mut urgent = Vec::with_capacity(urgent_size.min(RESERVED_MAX));
                reader.append(urgent_size, &mut urgent).await?;
                deliver(Port::Controller, urgent);
            }
            reader.append(piece_size(port, version).min(size - bytes.len()), &mut bytes).await?;
        }
        match port {
            _ if size == 0 => {}
            CONTROLLER => deliver(Port::Controller, bytes),
            OPERATOR => deliver(Port::Operator, bytes),
            shard => deliver(Port::Shard(shard), bytes),
        }
    }
}

struct Reader<Stream> {
    stream: BufReader<Stream>,
    silence_max: Duration,
}

impl<Stream: AsyncRead + Unpin> Reader<Stream> {
    async fn head(&mut self) -> io::Result<(usize, u16)> {
        let head = async { Ok((self.stream.read_u32_le().await? as usize, self.stream.read_u16_le().await?)) };
        timeout(self.silence_max, head).await.map_err(silent_for(self.silence_max))?
    }

    async fn size(&mut self) -> io::Result<usize> {
        let size =
            timeout(self.silence_max, self.stream.read_u32_le()).await.map_err(silent_for(self.silence_max))??;
        Ok(size as usize)
    }

    async fn append(&mut self, size: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
        let mut rest = (&mut self.stream).take(size as u64);
        while rest.limit() > 0 {
            if timeout(self.silence_max, rest.read_buf(bytes)).await.map_err(silent_for(self.silence_max))?? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}

fn silent_for(time: Duration) -> impl FnOnce(Elapsed) -> io::Error {
    move |_| io::Error::new(io::ErrorKind::TimedOut, format!("it has been silent for {time:?}"))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::{super::backlog::backlog, *};

    const PATIENCE: Duration = Duration::from_secs(60);

    /// Returns the packets in the order of arrival, when the controller's is sent during a large one.
    fn arrivals(version: FeatureLevel, large: &[u8]) -> Vec<(Port, Vec<u8>)> {
        let packet = |port, bytes: &[u8]| Packet { node: 1, link: 1, port, is_expendable: false, bytes: bytes.into() };
        let (near, far) = tokio::io::duplex(4096);
        let (sender, receiver) = backlog(usize::MAX);
        let arrived = RefCell::new(Vec::new());
        sender.send(packet(Port::Shard(3), large));
        let send_late = async {
            while !receiver.is_empty() {
                tokio::task::yield_now().await;
            }
            sender.send(packet(Port::Controller, b"lease"));
            while arrived.borrow().len() < 2 {
                tokio::task::yield_now().await;
            }
        };
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            tokio::select! {
                () = send_late => {}
                Err(error) = write(near, version, &receiver, PATIENCE) => panic!("{error}"),
                Err(error) = read(far, version, PATIENCE, |port, bytes| arrived.borrow_mut().push((port, bytes))) => {
                    panic!("{error}")
                }
            }
        });
        arrived.take()
    }

    #[test]
    fn the_controllers_packets_interrupt_a_large_one_unless_the_peer_is_too_old() {
        for size in [2 * PIECE_SIZE, 2 * PIECE_SIZE + 1] {
            let large: Vec<_> = (0..size).map(|index| (index % 251) as u8).collect();
            let mut in_order = [(Port::Shard(3), large.clone()), (Port::Controller, b"lease".to_vec())];
            assert!(arrivals(FeatureLevel(1), &large) == in_order);
            in_order.reverse();
            assert!(arrivals(FeatureLevel::CURRENT, &large) == in_order);
        }
    }
}
