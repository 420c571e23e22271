//! A broker's end of a socket, which says only what the test tells it to.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use shardmq::{
    client::{Channel, Connection, ConnectionFactory},
    internals::amqp::{
        ContentHeader, Frame, FrameKind, Method, MethodId, Outgoing, ShortStr, TableBuf, Value, method::*, write_frame,
    },
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::scene::soon;

pub struct Mock(TcpListener);

pub struct Peer(TcpStream);

impl Mock {
    /// Also gives the settings that lead to it.
    pub async fn listen() -> Result<(Self, ConnectionFactory)> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let factory = ConnectionFactory::new().host("127.0.0.1").port(listener.local_addr()?.port());
        Ok((Self(listener), factory))
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.0.local_addr()?)
    }

    /// Returns after the protocol header.
    pub async fn accept(&self) -> Result<Peer> {
        let (mut socket, _) = soon(self.0.accept()).await?;
        socket.set_nodelay(true)?;
        socket.read_exact(&mut [0; 8]).await?;
        Ok(Peer(socket))
    }

    /// Returns after the handshake, with channel 1 open. Like the first release, it names shardmq but offers no extensions.
    pub async fn greet(&self) -> Result<Peer> {
        let mut peer = self.accept().await?;
        let properties = TableBuf::default().with("shardmq_version", Value::text("0.1.0"));
        peer.send(0, &ConnectionStart { server_properties: properties.as_table(), ..Default::default() }).await?;
        peer.answer(ConnectionStartOk::ID, 0, &ConnectionTune::default()).await?;
        peer.expect(ConnectionTuneOk::ID).await?;
        peer.answer(ConnectionOpen::ID, 0, &ConnectionOpenOk::default()).await?;
        peer.answer(ChannelOpen::ID, 1, &ChannelOpenOk::default()).await?;
        Ok(peer)
    }

    /// Returns once a client that reconnects has been through its declarations, of which it has none, and has reopened
    /// its channel.
    pub async fn welcome_back(&self) -> Result<Peer> {
        let mut peer = self.greet().await?;
        peer.answer(ChannelClose::ID, 1, &ChannelCloseOk {}).await?;
        peer.answer(ChannelOpen::ID, 1, &ChannelOpenOk::default()).await?;
        Ok(peer)
    }

    pub async fn connect(&self, factory: ConnectionFactory) -> Result<(Peer, Connection, Channel)> {
        let opening = async {
            let connection = factory.connect().await?;
            Ok((connection.channel().await?, connection))
        };
        let (peer, (channel, connection)) = tokio::try_join!(self.greet(), opening)?;
        Ok((peer, connection, channel))
    }
}

impl Peer {
    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.write_all(bytes).await?)
    }

    pub async fn send(&mut self, channel: u16, method: &impl Outgoing) -> Result<()> {
        self.write(&frame(channel, method)).await
    }

    /// Gives the frame's type and payload.
    pub async fn next_frame(&mut self) -> Result<(u8, Vec<u8>)> {
        let (kind, _channel) = (soon(self.0.read_u8()).await?, self.0.read_u16().await?);
        let mut payload = vec![0; self.0.read_u32().await? as usize];
        self.0.read_exact(&mut payload).await?;
        self.0.read_u8().await?;
        Ok((kind, payload))
    }

    /// Skips content and heartbeats.
    pub async fn next_method(&mut self) -> Result<Vec<u8>> {
        loop {
            let (kind, payload) = self.next_frame().await?;
            if kind == FrameKind::Method as u8 {
                return Ok(payload);
            }
        }
    }

    /// The very next method must be this one. Gives its payload.
    pub async fn expect(&mut self, id: MethodId) -> Result<Vec<u8>> {
        let payload = self.next_method().await?;
        ensure!(MethodId::of(&payload) == id, "unexpected {:?}", Method::decode(&payload));
        Ok(payload)
    }

    pub async fn answer(&mut self, request: MethodId, channel: u16, answer: &impl Outgoing) -> Result<()> {
        self.expect(request).await?;
        self.send(channel, answer).await
    }
}

pub fn frame(channel: u16, method: &impl Outgoing) -> Vec<u8> {
    let mut frame = Vec::new();
    method.encode(channel, &mut frame);
    frame
}

/// A message on channel 1, with no properties.
pub fn message(method: &impl Outgoing, body: &str) -> Vec<u8> {
    let mut frames = frame(1, method);
    write_frame(&mut frames, FrameKind::Header, 1, |out| {
        out.extend(ContentHeader::fixed_part(ContentHeader::BASIC, body.len() as u64));
        out.extend([0, 0]);
    });
    Frame { kind: FrameKind::Body, channel: 1, payload: body.as_bytes() }.encode(&mut frames);
    frames
}

pub const TAG: &str = "tag";

/// A message for the consumer [`TAG`].
pub fn delivery(delivery_tag: u64, body: &str) -> Vec<u8> {
    message(&BasicDeliver { consumer_tag: ShortStr::truncated(TAG), delivery_tag, ..Default::default() }, body)
}
