//! Every way in which a connection ends.
//!
//! The socket and the connection end separately. The connection lasts until each queue has answered, so that no
//! mail ever arrives for a connection that is gone.

use std::{fmt, time::Duration};

use super::{Connection, Context, Fault, Interest, Phase};
use crate::{
    amqp::{
        Frame, FrameError, FrameKind, MethodId, ReplyCode, ShortStr,
        method::{ConnectionClose, ConnectionCloseOk},
    },
    mail::QueueCall,
    model::{ChannelAddress, Timestamp},
};

/// How long a client has to answer the broker's close.
const ANSWER_LIMIT: Duration = Duration::from_secs(3);
/// How long a client that asked to close has to read what is left.
const FINAL_READ_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Ending {
    cleanup: Cleanup,
    socket: Socket,
    hang_up_at: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cleanup {
    NotBegun,
    ClosingChannels,
    DeletingQueues { remaining: usize },
    Done,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Socket {
    /// The client gets its close-ok after the cleanup, so that it can rely on the cleanup.
    OwedCloseOk,
    AwaitingCloseOk,
    Finishing,
    Gone,
}

impl Ending {
    pub(super) fn interest(&self) -> Interest {
        match self.socket {
            // The socket is read during the cleanup too, to notice a client that gives up.
            Socket::OwedCloseOk | Socket::AwaitingCloseOk => Interest::Read,
            Socket::Finishing => Interest::Finish,
            Socket::Gone => Interest::HangUp,
        }
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        (self.socket != Socket::Gone).then_some(self.hang_up_at)
    }

    pub(super) fn awaits_close_ok(&self) -> bool {
        self.socket == Socket::AwaitingCloseOk
    }
}

impl Connection {
    /// Whether nothing is left of the connection, on this shard or on any other.
    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ending(Ending { cleanup: Cleanup::Done, socket: Socket::Gone, .. }))
    }

    /// The peer closed the socket, or the socket failed. What the client had sent is still carried out.
    pub fn disconnected(&mut self, now: Timestamp) {
        if let Phase::Running = self.phase {
            tracing::info!(peer = %self.state.addresses.peer, "client disconnected without closing its connection");
        }
        self.hang_up(now);
    }

    pub fn force_close(&mut self, reason: &str, now: Timestamp) {
        let exception = ReplyCode::ConnectionForced.because(reason);
        match self.phase {
            Phase::Running => self.send_close(&exception.into(), now),
            Phase::Handshake { .. } => self.hang_up(now),
            Phase::Ending(_) => {}
        }
    }

    pub(super) fn close_for_client(&mut self, now: Timestamp) {
        self.end(Socket::OwedCloseOk, now + FINAL_READ_LIMIT);
    }

    /// Closes the connection with a reply code. What the client sent after the fault is not carried out.
    pub(super) fn fail(&mut self, fault: Fault, now: Timestamp) {
        for channel in self.channels.values_mut() {
            channel.drop_held_frames(&mut self.state);
        }
        if matches!(self.phase, Phase::Ending(Ending { socket: Socket::AwaitingCloseOk | Socket::Finishing, .. })) {
            return;
        }
        self.log_cause(&fault.exception);
        if self.interest() != Interest::HangUp {
            self.send_close(&fault, now);
        }
    }

    /// The client's close-ok could not be found in what follows, so it is not waited for.
    pub(super) fn lose_framing(&mut self, error: FrameError, now: Timestamp) {
        self.fail(error.into(), now);
        self.end(Socket::Finishing, now + ANSWER_LIMIT);
    }

    pub(super) fn finish_because(&mut self, cause: impl fmt::Display, now: Timestamp) {
        self.log_cause(cause);
        self.end(Socket::Finishing, now + ANSWER_LIMIT);
    }

    pub fn drop_because(&mut self, cause: impl fmt::Display, now: Timestamp) {
        self.log_cause(cause);
        self.hang_up(now);
    }

    pub(super) fn hang_up(&mut self, now: Timestamp) {
        self.state.output.discard();
        self.state.is_disconnected = true;
        self.abandon_login();
        self.end(Socket::Gone, now);
    }

    /// After the broker's close, only the answer counts, or a close that crossed it.
    pub(super) fn await_close_ok(&mut self, frame: Frame<'_>, now: Timestamp) {
        if (frame.kind, frame.channel) == (FrameKind::Method, 0)
            && matches!(MethodId::of(frame.payload), ConnectionCloseOk::ID | ConnectionClose::ID)
        {
            self.end(Socket::Finishing, now + ANSWER_LIMIT);
        }
    }

    /// An exclusive queue has answered the request to delete itself.
    pub(super) fn queue_deleted(&mut self) {
        if let Phase::Ending(Ending { cleanup: Cleanup::DeletingQueues { remaining }, .. }) = &mut self.phase {
            *remaining -= 1;
        }
    }

    pub(super) fn advance_ending(&mut self, context: &mut Context) {
        let Phase::Ending(ending) = &mut self.phase else { return };
        if ending.cleanup == Cleanup::NotBegun {
            ending.cleanup = Cleanup::ClosingChannels;
            for channel in self.channels.values_mut() {
                channel.abandon();
            }
            self.advance_channels(context);
        }
        let Phase::Ending(ending) = &mut self.phase else { return };
        if ending.cleanup == Cleanup::ClosingChannels && self.channels.is_empty() && self.login.is_none() {
            let from = ChannelAddress { connection: self.state.id, number: 0 };
            let mut remaining = 0;
            for queue in context.catalog.queues_owned_by(self.state.id) {
                let call = QueueCall::Delete { if_unused: false, if_empty: false };
                context.outbox.call(from, queue, call);
                remaining += 1;
            }
            ending.cleanup = Cleanup::DeletingQueues { remaining };
        }
        if ending.cleanup == (Cleanup::DeletingQueues { remaining: 0 }) {
            ending.cleanup = Cleanup::Done;
            if ending.socket == Socket::OwedCloseOk {
                self.state.send(0, &ConnectionCloseOk {});
                self.end(Socket::Finishing, context.now + FINAL_READ_LIMIT);
            }
        }
    }

    fn send_close(&mut self, Fault { exception, method }: &Fault, now: Timestamp) {
        let text = exception.to_string();
        let close = ConnectionClose {
            reply_code: exception.code() as u16,
            reply_text: ShortStr::truncated(&text),
            class_id: method.class,
            method_id: method.method,
        };
        self.state.send(0, &close);
        self.end(Socket::AwaitingCloseOk, now + ANSWER_LIMIT);
    }

    fn end(&mut self, socket: Socket, hang_up_at: Timestamp) {
        self.state.refuses_deliveries = true;
        // Publishes that wait for a lease outlast the socket, so their connection counts against the limits meanwhile.
        if !self.channels.values().any(|channel| channel.awaits_lease()) {
            self.permits = None;
        }
        if socket != Socket::OwedCloseOk {
            self.state.output.close();
        }
        let cleanup = match &self.phase {
            Phase::Ending(ending) if ending.cleanup != Cleanup::ClosingChannels => ending.cleanup,
            // A channel may wait for something that no longer matters, so each is advanced again.
            _ => Cleanup::NotBegun,
        };
        self.phase = Phase::Ending(Ending { cleanup, socket, hang_up_at });
    }

    /// The cause may quote a client, so it is logged as a string, which the log's format escapes.
    fn log_cause(&self, cause: impl fmt::Display) {
        tracing::warn!(peer = %self.state.addresses.peer, cause = cause.to_string(), "closing connection");
    }
}
