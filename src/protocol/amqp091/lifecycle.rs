//! A connection's phases, and every way in which it ends.
//!
//! The socket and the connection end separately. The connection lasts until each queue has answered, so that no
//! mail ever arrives for a connection that is gone.

use std::{fmt, time::Duration};

use super::{channels::Channels, context::Context, errors::Fault, pool::Reservation, state::ConnectionState};
use crate::{
    amqp::{
        Frame, FrameKind, MethodId, ShortStr,
        method::{ConnectionClose, ConnectionCloseOk},
    },
    audit::AuditEvent,
    catalog::Permit,
    mail::QueueCall,
    model::{ChannelAddress, Timestamp},
};

/// A client has this long to answer the broker's close.
const ANSWER_LIMIT: Duration = Duration::from_secs(3);
/// A client that asked to close has this long to read what is left.
const FINAL_READ_LIMIT: Duration = Duration::from_secs(30);
/// Its publishes may wait for a quota for this long, which leaves time to carry them out and answer it.
const QUOTA_WAIT_MAX: Duration = Duration::from_secs(20);

/// An open connection counts against the limits of the broker, its vhost and its user.
pub(super) type Permits = (Reservation, [Permit; 2]);

/// What a connection wants done with its socket.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interest {
    Read,
    Pause,
    /// End the stream once the output is written, and read on until the peer ends its own. Closing with
    /// unread input would reset the connection, and the peer might never see why.
    Finish,
    HangUp,
}

pub(super) struct Lifecycle {
    pub(super) phase: Phase,
    /// The connection has finished its handshake, though it may have ended since.
    has_opened: bool,
    permits: Option<Permits>,
}

pub(super) enum Phase {
    Handshake { deadline: Timestamp },
    Running,
    Ending(Ending),
}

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

impl Lifecycle {
    pub(super) fn new(handshake_deadline: Timestamp) -> Self {
        Self { phase: Phase::Handshake { deadline: handshake_deadline }, has_opened: false, permits: None }
    }

    pub(super) fn open(&mut self, permits: Permits) {
        self.permits = Some(permits);
        self.phase = Phase::Running;
        self.has_opened = true;
    }

    pub(super) fn has_opened(&self) -> bool {
        self.has_opened
    }

    #[inline]
    pub(super) fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ending(Ending { cleanup: Cleanup::Done, socket: Socket::Gone, .. }))
    }

    pub(super) fn close_for_client(&mut self, state: &mut ConnectionState, channels: &Channels, now: Timestamp) {
        state.quota_deadline = now + QUOTA_WAIT_MAX;
        self.end(Socket::OwedCloseOk, now + FINAL_READ_LIMIT, state, channels);
    }

    /// Closes the connection with a reply code. What the client sent after the fault is not carried out.
    pub(super) fn fail(&mut self, fault: Fault, state: &mut ConnectionState, channels: &mut Channels, now: Timestamp) {
        channels.drop_held_frames(state);
        let socket = if let Phase::Ending(ending) = &self.phase { Some(ending.socket) } else { None };
        if matches!(socket, Some(Socket::AwaitingCloseOk | Socket::Finishing)) {
            return;
        }
        log_cause(&fault.exception, state);
        if socket != Some(Socket::Gone) {
            self.send_close(&fault, state, channels, now);
        }
    }

    pub(super) fn send_close(
        &mut self,
        Fault { exception, method }: &Fault,
        state: &mut ConnectionState,
        channels: &Channels,
        now: Timestamp,
    ) {
        let text = exception.to_string();
        let close = ConnectionClose {
            reply_code: exception.code() as u16,
            reply_text: ShortStr::truncated(&text),
            class_id: method.class,
            method_id: method.method,
        };
        state.send(0, &close);
        self.end(Socket::AwaitingCloseOk, now + ANSWER_LIMIT, state, channels);
    }

    /// Ends the stream once the output is written, and waits for no close-ok.
    pub(super) fn finish(&mut self, state: &mut ConnectionState, channels: &Channels, now: Timestamp) {
        self.end(Socket::Finishing, now + ANSWER_LIMIT, state, channels);
    }

    pub(super) fn hang_up(&mut self, state: &mut ConnectionState, channels: &Channels, now: Timestamp) {
        state.output.discard();
        state.is_disconnected = true;
        self.end(Socket::Gone, now, state, channels);
    }

    /// After the broker's close, only the answer counts, or a close that crossed it.
    pub(super) fn await_close_ok(
        &mut self,
        frame: Frame<'_>,
        state: &mut ConnectionState,
        channels: &Channels,
        now: Timestamp,
    ) {
        if (frame.kind, frame.channel) == (FrameKind::Method, 0)
            && matches!(MethodId::of(frame.payload), ConnectionCloseOk::ID | ConnectionClose::ID)
        {
            self.finish(state, channels, now);
        }
    }

    /// An exclusive queue has answered the request to delete itself.
    pub(super) fn queue_deleted(&mut self) {
        if let Phase::Ending(Ending { cleanup: Cleanup::DeletingQueues { remaining }, .. }) = &mut self.phase {
            *remaining -= 1;
        }
    }

    /// Abandons the channels of a connection that has begun to end. Returns whether they must now be advanced.
    #[inline]
    pub(super) fn begin_cleanup(&mut self, channels: &mut Channels) -> bool {
        let Phase::Ending(Ending { cleanup: cleanup @ Cleanup::NotBegun, .. }) = &mut self.phase else { return false };
        *cleanup = Cleanup::ClosingChannels;
        channels.abandon();
        true
    }

    /// Deletes the exclusive queues once the channels are gone, and then sends the close-ok if one is owed.
    #[inline]
    pub(super) fn continue_cleanup(
        &mut self,
        awaits_login: bool,
        state: &mut ConnectionState,
        channels: &Channels,
        context: &mut Context,
    ) {
        let Phase::Ending(ending) = &mut self.phase else { return };
        if ending.cleanup == Cleanup::ClosingChannels && channels.is_empty() && !awaits_login {
            let from = ChannelAddress { connection: state.id, number: 0 };
            let mut remaining = 0;
            for queue in context.catalog.queues_owned_by(state.id) {
                let call = QueueCall::Delete { if_unused: false, if_empty: false };
                context.outbox.call(from, queue, call);
                let event =
                    context.catalog.queue(queue).and_then(|it| AuditEvent::queue_deleted(&it.spec, &state.actor()));
                context.outbox.audit_all(event.map(|event| event.text("reason", "exclusive")));
                remaining += 1;
            }
            ending.cleanup = Cleanup::DeletingQueues { remaining };
        }
        if ending.cleanup == (Cleanup::DeletingQueues { remaining: 0 }) {
            ending.cleanup = Cleanup::Done;
            if ending.socket == Socket::OwedCloseOk {
                state.send(0, &ConnectionCloseOk {});
                self.end(Socket::Finishing, context.now + FINAL_READ_LIMIT, state, channels);
            }
        }
    }

    fn end(&mut self, socket: Socket, hang_up_at: Timestamp, state: &mut ConnectionState, channels: &Channels) {
        state.refuses_deliveries = true;
        // Publishes that wait for a lease outlast the socket, so their connection counts against the limits meanwhile.
        if !channels.any_awaits_lease() {
            self.permits = None;
        }
        if socket != Socket::OwedCloseOk {
            state.output.close();
            // The broker may be about to stop. A wait would also hold the deliveries and the exclusive queues.
            state.quota_deadline = Timestamp::default();
        }
        let cleanup = match &self.phase {
            Phase::Ending(ending) if ending.cleanup != Cleanup::ClosingChannels => ending.cleanup,
            // A channel may wait for something that no longer matters, so each is advanced again.
            _ => Cleanup::NotBegun,
        };
        self.phase = Phase::Ending(Ending { cleanup, socket, hang_up_at });
    }
}

/// The cause may quote a client, so it is logged as a string, which the log's format escapes.
pub(super) fn log_cause(cause: impl fmt::Display, state: &ConnectionState) {
    tracing::warn!(peer = %state.addresses.peer, cause = cause.to_string(), "closing connection");
}
