//! Hands each frame from the broker to whoever waits for it.

use std::time::Instant;

use bytes::{Bytes, BytesMut};

use super::{Answer, ChannelState, State};
use crate::{
    amqp::{ContentHeader, Frame, FrameKind, Method, MethodId, Outgoing, method::*},
    client::{Error, Event, Received, Result, delivery::DeliveryData},
};

/// This is the largest body that RabbitMQ can be configured to allow.
const BODY_SIZE_MAX: u64 = 512 << 20;

/// A message whose frames did not arrive together.
pub(super) struct Incoming {
    /// The layout is the same as in a [`Received`].
    bytes: Vec<u8>,
    method_end: usize,
    /// Where the body starts, and where it will end.
    body: Option<(usize, usize)>,
}

impl State {
    /// Takes every whole frame off `input`. An error ends the socket.
    pub(in crate::client) fn receive(&mut self, input: &mut BytesMut) -> Result<()> {
        let frame_max = self.tuning.frame_max as usize;
        let buffer = input.split_to(whole_frames_size(input, frame_max)).freeze();
        let mut rest = &buffer[..];
        while let Some(frame) = Frame::take(&mut rest, frame_max).map_err(Error::framing)? {
            if frame.kind == FrameKind::Heartbeat {
                continue;
            }
            if frame.channel == 0 {
                self.handle_connection_frame(frame)?;
                continue;
            }
            let unknown = || Error::Protocol(format!("a frame for channel {}, which is not open", frame.channel));
            let channel = self.channels.get_mut(&frame.channel).ok_or_else(unknown)?;
            let message = match (frame.kind, &channel.incoming) {
                (FrameKind::Method, None) if carries_content(frame.payload) => {
                    let message = take_whole_message(frame, &mut rest, &buffer, frame_max);
                    if message.is_none() {
                        let (bytes, method_end) = (frame.payload.to_vec(), frame.payload.len());
                        channel.incoming = Some(Box::new(Incoming { bytes, method_end, body: None }));
                    }
                    message
                }
                (FrameKind::Method, None) => {
                    channel.handle_method(frame.payload, &mut self.out)?;
                    self.forget_if_unused(frame.channel);
                    continue;
                }
                _ => channel.continue_message(frame)?,
            };
            if let Some(message) = message {
                channel.handle_message(message, self.epoch, &mut self.out)?;
            }
        }
        // A partial frame with an invalid start is reported now, because its end may never arrive.
        Frame::take(&mut &input[..], frame_max).map(drop).map_err(Error::framing)
    }

    fn handle_connection_frame(&mut self, frame: Frame<'_>) -> Result<()> {
        if frame.kind != FrameKind::Method {
            return Err(Error::Protocol("content on channel 0".into()));
        }
        match Method::decode(frame.payload).map_err(Error::decoding)? {
            Method::ConnectionBlocked(blocked) => self.events.emit(&Event::Blocked(blocked.reason.to_string())),
            Method::ConnectionUnblocked(_) => self.events.emit(&Event::Unblocked),
            Method::ConnectionCloseOk(_) if matches!(self.status, super::Status::Closing) => return Err(Error::Closed),
            Method::ConnectionClose(close) => {
                return Err(Error::ConnectionClosed { code: close.reply_code, text: close.reply_text.to_string() });
            }
            other => return Err(unexpected(&other)),
        }
        Ok(())
    }
}

impl ChannelState {
    fn handle_method(&mut self, payload: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let method = Method::decode(payload).map_err(Error::decoding)?;
        match (method, &mut self.confirms) {
            (Method::BasicAck(ack), Some(confirms)) => confirms.settle(ack.delivery_tag, ack.multiple, true)?,
            (Method::BasicNack(nack), Some(confirms)) => confirms.settle(nack.delivery_tag, nack.multiple, false)?,
            (Method::BasicCancel(BasicCancel { consumer_tag, .. }), _) => {
                // If this crossed the client's own cancel, the tag is free only once `cancel-ok` arrives.
                if self.subscriptions.get(consumer_tag.as_bytes()).is_some_and(|it| !it.is_cancelling) {
                    self.end_subscription(consumer_tag.as_bytes(), Err(Error::Cancelled));
                }
            }
            (Method::ChannelFlow(ChannelFlow { active }), _) => ChannelFlowOk { active }.encode(self.number, out),
            (Method::ChannelClose(close), _) => {
                self.closed_by_broker(
                    &Error::ChannelClosed { code: close.reply_code, text: close.reply_text.to_string() },
                    out,
                );
            }
            _ => {
                let id = if let Method::BasicGetEmpty(_) = method { BasicGetOk::ID } else { MethodId::of(payload) };
                let call = self.take_call(id).ok_or_else(|| unexpected(&method))?;
                match method {
                    Method::BasicCancelOk(ok) => self.end_subscription(ok.consumer_tag.as_bytes(), Ok(())),
                    Method::ChannelCloseOk(_) => self.end(&Error::Closed),
                    _ => {}
                }
                // The caller may have been cancelled.
                let _ = call.send(Ok(Answer::Method(Bytes::copy_from_slice(payload))));
            }
        }
        Ok(())
    }

    #[inline]
    fn handle_message(&mut self, message: Received, epoch: u64, out: &mut Vec<u8>) -> Result<()> {
        let payload = &message.bytes[..message.method_end as usize];
        if let Some(deliver) = BasicDeliver::decode(payload) {
            let BasicDeliver { consumer_tag, delivery_tag: tag, redelivered, .. } = deliver.map_err(Error::decoding)?;
            // RabbitMQ may still deliver just after a cancel. Such a message stays unacknowledged until the channel
            // closes.
            let Some(subscription) = self.subscriptions.get_mut(consumer_tag.as_bytes()) else { return Ok(()) };
            let needs_ack = !subscription.options.auto_ack;
            let timeout = subscription.options.auto_extend.filter(|_| needs_ack);
            let extension = timeout.map(|timeout| self.extensions.add(tag, timeout, Instant::now()));
            let data = DeliveryData { message, tag, redelivered, needs_ack, epoch, _extension: extension };
            if subscription.has_handle {
                subscription.arrived.push_back(data);
                if let Some(waker) = subscription.waker.take() {
                    waker.wake();
                }
            } else {
                self.requeue(&data, out);
            }
            return Ok(());
        }
        match Method::decode(payload).map_err(Error::decoding)? {
            method @ Method::BasicGetOk(BasicGetOk { delivery_tag: tag, redelivered, .. }) => {
                let call = self.take_call(BasicGetOk::ID).ok_or_else(|| unexpected(&method))?;
                let data = DeliveryData { message, tag, redelivered, needs_ack: true, epoch, _extension: None };
                let sent = call.send(Ok(Answer::Message(data)));
                if let Err(Ok(Answer::Message(unwanted))) = sent {
                    self.requeue(&unwanted, out);
                }
            }
            _ => {
                if let Some(confirms) = &mut self.confirms {
                    confirms.record_return(message.identity(), message.encoded_properties());
                }
                self.returns.emit(&message);
            }
        }
        Ok(())
    }

    fn continue_message(&mut self, frame: Frame<'_>) -> Result<Option<Received>> {
        let out_of_order = || Error::Protocol("a message's frames are out of order, or longer than announced".into());
        let incoming = self.incoming.as_mut().ok_or_else(out_of_order)?;
        let (body_start, body_end) = match (frame.kind, incoming.body) {
            (FrameKind::Header, None) => {
                let header = ContentHeader::decode(frame.payload).map_err(Error::decoding)?;
                if header.body_size > BODY_SIZE_MAX {
                    return Err(Error::Protocol(format!("a body of {} bytes is too large", header.body_size)));
                }
                incoming.bytes.extend_from_slice(header.properties);
                let body = (incoming.bytes.len(), incoming.bytes.len() + header.body_size as usize);
                incoming.body = Some(body);
                body
            }
            (FrameKind::Body, Some((start, end))) if incoming.bytes.len() + frame.payload.len() <= end => {
                incoming.bytes.extend_from_slice(frame.payload);
                (start, end)
            }
            _ => return Err(out_of_order()),
        };
        Ok(self.incoming.take_if(|incoming| incoming.bytes.len() == body_end).map(|incoming| {
            let (method_end, body_start) = (incoming.method_end as u32, body_start as u32);
            Received { bytes: incoming.bytes.into(), method_end, properties: method_end..body_start, body_start }
        }))
    }
}

/// Stops before a bad frame, so that the frames before it are still handled.
#[inline]
fn whole_frames_size(input: &[u8], frame_max: usize) -> usize {
    let mut rest = input;
    while let Ok(Some(_)) = Frame::take(&mut rest, frame_max) {}
    input.len() - rest.len()
}

#[inline]
fn carries_content(payload: &[u8]) -> bool {
    matches!(MethodId::of(payload), BasicDeliver::ID | BasicGetOk::ID | BasicReturn::ID)
}

/// Takes a message without copying it, if all of it is in `buffer`.
#[inline]
fn take_whole_message(method: Frame<'_>, rest: &mut &[u8], buffer: &Bytes, frame_max: usize) -> Option<Received> {
    let (properties, body) = ContentHeader::take_with_body(rest, method.channel, frame_max)?;
    let offset = |part: &[u8]| part.as_ptr().addr() - buffer.as_ptr().addr();
    let (start, properties_end) = (offset(method.payload), offset(properties) + properties.len());
    let body_start = if body.is_empty() { properties_end } else { offset(body) };
    Some(Received {
        bytes: buffer.slice(start..body_start + body.len()),
        method_end: method.payload.len() as u32,
        properties: (offset(properties) - start) as u32..(properties_end - start) as u32,
        body_start: (body_start - start) as u32,
    })
}

fn unexpected(method: &Method<'_>) -> Error {
    Error::Protocol(format!("unexpected {}", method.label()))
}
