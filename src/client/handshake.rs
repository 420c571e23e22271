//! Opens a socket and makes one call at a time on it, until it is ready for the driver.

use std::{io, sync::Arc, time::Duration};

use bytes::{Buf, Bytes, BytesMut};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    ConnectionFactory, Error, Result,
    error::short_str,
    tls_files::{SOME_KEY_FILE, explain},
};
use crate::amqp::{
    Frame, FrameKind, LongStr, Method, MethodId, Outgoing, PROTOCOL_HEADER, ShortStr, TableBuf, Value, method::*,
};

const FRAME_MAX: u32 = 131_072;
pub(super) const FRAME_MAX_MIN: u32 = 4096;
const CAPABILITIES: [&str; 6] = [
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "exchange_exchange_bindings",
    "publisher_confirms",
];

pub(super) trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<Any: AsyncRead + AsyncWrite + Send + Unpin> Transport for Any {}

/// An open AMQP connection with no channel.
pub(super) struct RawConnection {
    pub(super) stream: Box<dyn Transport>,
    pub(super) input: BytesMut,
    pub(super) tuning: ConnectionTuneOk,
    /// Whether the broker offers extensions. Any other would take one for an ordinary publish.
    pub(super) can_extend: bool,
}

impl RawConnection {
    pub(super) async fn open(factory: &ConnectionFactory) -> Result<Self> {
        let opening = async { Self::over(connect(factory).await?, factory).await };
        tokio::time::timeout(factory.timeout, opening).await.unwrap_or(Err(Error::Timeout("the broker's handshake")))
    }

    pub(super) async fn over(stream: Box<dyn Transport>, factory: &ConnectionFactory) -> Result<Self> {
        let tuning = ConnectionTuneOk { frame_max: FRAME_MAX, ..Default::default() };
        let mut raw = Self { stream, input: BytesMut::new(), tuning, can_extend: false };
        raw.handshake(factory).await.map(|()| raw)
    }

    async fn handshake(&mut self, factory: &ConnectionFactory) -> Result<()> {
        let greeting = self.call(&PROTOCOL_HEADER, ConnectionStart::ID).await?;
        if let Ok(Method::ConnectionStart(start)) = Method::decode(&greeting)
            && let Some(Value::Table(capabilities)) = start.server_properties.get("capabilities")
        {
            self.can_extend = matches!(capabilities.get("shardmq.extend"), Some(Value::Bool(true)));
        }
        let (mechanism, response) = match &factory.login {
            Some((user, password)) => ("PLAIN", format!("\0{user}\0{password}")),
            None => ("EXTERNAL", String::new()),
        };
        let properties = client_properties(factory);
        let start = encoded(
            0,
            &ConnectionStartOk {
                client_properties: properties.as_table(),
                mechanism: ShortStr::truncated(mechanism),
                response: LongStr(response.as_bytes()),
                locale: ShortStr::truncated("en_US"),
            },
        );
        let tune = self.call(&start, ConnectionTune::ID).await?;
        let Ok(Method::ConnectionTune(offer)) = Method::decode(&tune) else { unreachable!("`call` has checked it") };
        let seconds = |interval: Duration| interval.as_millis().div_ceil(1000).try_into().unwrap_or(u16::MAX);
        self.tuning = ConnectionTuneOk {
            // Zero means no limit.
            channel_max: if offer.channel_max == 0 { u16::MAX } else { offer.channel_max },
            frame_max: if offer.frame_max == 0 { FRAME_MAX } else { offer.frame_max.min(FRAME_MAX) },
            heartbeat: factory.heartbeat.map_or(offer.heartbeat, seconds),
        };
        if self.tuning.frame_max < FRAME_MAX_MIN {
            return Err(Error::Protocol(format!("a frame_max of {} is too small", offer.frame_max)));
        }
        let open =
            [encoded(0, &self.tuning), encoded(0, &ConnectionOpen { vhost: short_str("vhost", &factory.vhost)? })];
        self.call(&open.concat(), ConnectionOpenOk::ID).await.map(drop)
    }

    /// Sends `request`, and returns the payload of the reply.
    pub(super) async fn call(&mut self, request: &[u8], answer: MethodId) -> Result<Bytes> {
        self.send(request).await?;
        loop {
            let (channel, payload) = self.next_method().await?;
            match Method::decode(&payload).map_err(Error::decoding)? {
                _ if MethodId::of(&payload) == answer => return Ok(payload),
                Method::ConnectionBlocked(_) | Method::ConnectionUnblocked(_) => {}
                Method::ChannelClose(close) => {
                    self.send(&encoded(channel, &ChannelCloseOk {})).await?;
                    return Err(Error::ChannelClosed { code: close.reply_code, text: close.reply_text.to_string() });
                }
                Method::ConnectionClose(close) => {
                    // A failure to send this is ignored, because the broker's reason is the more useful error.
                    let _ = self.send(&encoded(0, &ConnectionCloseOk {})).await;
                    return Err(Error::ConnectionClosed { code: close.reply_code, text: close.reply_text.to_string() });
                }
                other => return Err(Error::Protocol(format!("unexpected {}", other.label()))),
            }
        }
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.write_all(bytes).await.map_err(Error::lost)?;
        self.stream.flush().await.map_err(Error::lost)
    }

    async fn next_method(&mut self) -> Result<(u16, Bytes)> {
        loop {
            let mut rest = &self.input[..];
            let frame = Frame::take(&mut rest, FRAME_MAX as usize)
                .map_err(|error| Error::Protocol(format!("{error}; is this the right port, with or without TLS?")))?;
            let Some(Frame { kind, channel, payload }) = frame else {
                read_more(&mut self.stream, &mut self.input).await?;
                continue;
            };
            let (payload, size) = (Bytes::copy_from_slice(payload), self.input.len() - rest.len());
            self.input.advance(size);
            match kind {
                FrameKind::Method => return Ok((channel, payload)),
                FrameKind::Heartbeat => {}
                _ => return Err(Error::Protocol("content where a method was due".into())),
            }
        }
    }
}

/// Returns the number of bytes read. The end of the stream is an error.
pub(super) async fn read_more(stream: &mut (impl AsyncRead + Unpin), input: &mut BytesMut) -> Result<usize> {
    match stream.read_buf(input).await.map_err(Error::lost)? {
        0 => Err(Error::lost(io::Error::new(io::ErrorKind::UnexpectedEof, "the broker closed the socket"))),
        size => Ok(size),
    }
}

pub(super) fn encoded(channel: u16, method: &impl Outgoing) -> Vec<u8> {
    let mut frame = Vec::new();
    method.encode(channel, &mut frame);
    frame
}

async fn connect(factory: &ConnectionFactory) -> Result<Box<dyn Transport>> {
    let (host, port) = (factory.host.as_str(), factory.effective_port());
    let address = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let failure = |cause| Error::Connect { address: address.clone(), cause: Arc::new(cause) };
    let config = factory.tls.as_ref().map(|tls| tls.config()).transpose()?;
    let socket = TcpStream::connect((host, port)).await.map_err(failure)?;
    socket.set_nodelay(true).map_err(failure)?;
    let Some(config) = config else { return Ok(Box::new(socket)) };
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other).map_err(failure)?;
    let stream = tokio_rustls::TlsConnector::from(Arc::new(config)).connect(name, socket).await;
    Ok(Box::new(stream.map_err(|error| failure(io::Error::new(error.kind(), explain(&error, SOME_KEY_FILE))))?))
}

fn client_properties(factory: &ConnectionFactory) -> TableBuf {
    let capabilities: TableBuf =
        CAPABILITIES.map(|name| (ShortStr::truncated(name), Value::Bool(true))).into_iter().collect();
    let mut properties = TableBuf::default()
        .with("capabilities", Value::Table(capabilities.as_table()))
        .with("platform", Value::text("Rust"))
        .with("product", Value::text("shardmq"))
        .with("version", Value::text(env!("CARGO_PKG_VERSION")));
    if let Some(name) = &factory.name {
        properties = properties.with("connection_name", Value::text(name));
    }
    properties
}
