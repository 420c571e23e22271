//! From the protocol header to `connection.open-ok`.

use std::sync::Arc;

use super::{
    affinity::Affinity,
    context::Context,
    events,
    lifecycle::Permits,
    limits::{FRAME_MAX_MIN, OFFER},
    login::{self, Login, Refusal},
    pool::{Pool, Reservation},
    report::ClientProperties,
    state::ConnectionState,
    throttle::Throttle,
};
use crate::{
    amqp::{
        Exception, LongStr, Method, ReplyCode, Value,
        method::{ConnectionOpen, ConnectionOpenOk, ConnectionStart, ConnectionStartOk, ConnectionTuneOk},
    },
    catalog::Limit,
    model::Name,
};

#[derive(Default)]
pub(super) struct Handshake {
    step: Step,
    /// The client has shown a certificate with this name.
    pub(super) certified_name: Option<Name>,
    pub(super) client_properties: Arc<ClientProperties>,
    /// This login waits for the check of its password.
    login: Option<Box<Login>>,
}

/// The client must send this next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Step {
    #[default]
    Header,
    StartOk,
    TuneOk,
    Open,
}

/// This is what a step of the handshake means for the rest of the connection.
pub(super) enum Progress {
    UnderWay,
    Refused(Refusal),
    Tuned { heartbeat_seconds: u16 },
    Opened(Permits),
}

impl Handshake {
    #[inline]
    pub(super) fn awaits_header(&self) -> bool {
        self.step == Step::Header
    }

    #[inline]
    pub(super) fn awaits_login(&self) -> bool {
        self.login.is_some()
    }

    /// Answers a valid protocol header.
    pub(super) fn greet(&mut self, state: &mut ConnectionState, context: &Context) {
        let properties = context.settings.identity.properties();
        let start = ConnectionStart {
            version_major: 0,
            version_minor: 9,
            server_properties: properties.as_table(),
            mechanisms: LongStr(login::mechanisms(self.certified_name.as_ref(), state, context)),
            locales: LongStr(b"en_US"),
        };
        state.send(0, &start);
        self.step = Step::StartOk;
    }

    pub(super) fn handle(
        &mut self,
        method: Method<'_>,
        state: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<Progress, Exception> {
        match (self.step, method) {
            (Step::StartOk, Method::ConnectionStartOk(start)) => self.log_in(&start, state, context),
            (Step::TuneOk, Method::ConnectionTuneOk(tune)) => {
                check_tuning(tune)?;
                state.channel_max = tune.channel_max;
                state.output.set_frame_max(tune.frame_max as usize);
                self.step = Step::Open;
                Ok(Progress::Tuned { heartbeat_seconds: tune.heartbeat })
            }
            (Step::Open, Method::ConnectionOpen(open)) => open_vhost(&open, state, context)
                .inspect_err(|refusal| events::connection_refused(&open.vhost.into(), refusal, state, context))
                .map(Progress::Opened),
            _ => {
                let label = method.label();
                Err(ReplyCode::CommandInvalid.because(format_args!("{label} is out of order in the handshake")))
            }
        }
    }

    /// Call it when the check of the password has been answered.
    pub(super) fn take_login(&mut self) -> Option<Login> {
        self.login.take().map(|login| *login)
    }

    pub(super) fn finish_login(
        &mut self,
        login: Login,
        is_verified: bool,
        state: &mut ConnectionState,
        context: &mut Context,
    ) -> Progress {
        let outcome = login.finish(is_verified, state, context);
        context.traffic.logins.record(outcome.is_ok());
        match outcome {
            Ok(user) => {
                state.user = user;
                events::logged_in(&self.client_properties.mechanism, state, context);
                state.send(0, &OFFER);
                self.step = Step::TuneOk;
                Progress::UnderWay
            }
            Err(refusal) => Progress::Refused(refusal),
        }
    }

    /// Frees what the client has sent at once, since the connection lasts until its request has an answer.
    pub(super) fn abandon_login(&mut self) {
        if let Some(login) = &mut self.login {
            login.forget_password();
            self.client_properties = Arc::default();
        }
    }

    fn log_in(
        &mut self,
        start: &ConnectionStartOk<'_>,
        state: &mut ConnectionState,
        context: &mut Context,
    ) -> Result<Progress, Exception> {
        self.client_properties = Arc::new(ClientProperties {
            properties: start.client_properties.sorted(),
            mechanism: start.mechanism.into(),
        });
        let provided_name = start.client_properties.get("connection_name").and_then(Value::as_text);
        state.provided_name = provided_name.map(|name| String::from_utf8_lossy(name).as_ref().into());
        state.wants_blocked_notices = has_capability(start, "connection.blocked");
        state.wants_cancel_notices = has_capability(start, "consumer_cancel_notify");
        let wants_refusal = has_capability(start, "authentication_failure_close");
        let login = Login::begin(start, self.certified_name.as_ref(), wants_refusal, state, context).inspect_err(
            |refusal| {
                events::login_failed(&Name::default(), &start.mechanism.into(), &refusal.to_string(), state, context);
            },
        )?;
        if !login.awaits_check() {
            return Ok(self.finish_login(login, true, state, context));
        }
        self.login = Some(Box::new(login));
        Ok(Progress::UnderWay)
    }
}

fn open_vhost(open: &ConnectionOpen<'_>, state: &mut ConnectionState, context: &Context) -> Result<Permits, Exception> {
    // The user may have been deleted, or have lost tags, since the login.
    state.user = context.catalog.same_user(&state.user)?.clone();
    let catalog = &context.catalog;
    let user = &state.user.name;
    let vhost = catalog.vhost(&open.vhost.into())?;
    state.grants = vhost.grants_of(user)?.clone();
    let permits = [
        catalog.take_permit(Limit::VhostConnections, &vhost.name)?,
        catalog.take_permit(Limit::UserConnections, user)?,
    ];
    check_disconnected(&context.pools.disconnected)?;
    let of_node = take_connection(&context.pools.connections)?;
    state.vhost = vhost.name.clone();
    state.vhost_id = vhost.id;
    state.throttle = Throttle::of(&vhost.name, &state.user.name, context);
    state.is_traced = vhost.is_traced;
    state.send(0, &ConnectionOpenOk {});
    if context.settings.move_after.is_some() && context.outbox.shard_count() > 1 {
        state.affinity = Affinity::new(context.outbox.shard_count(), context.now);
    }
    tracing::debug!(peer = %state.addresses.peer, user = ?state.user.name, vhost = ?state.vhost, "connected");
    Ok((of_node, permits))
}

/// Clients that publish and disconnect could otherwise fill the memory while a leader or a lease is missing.
fn check_disconnected(disconnected: &Pool) -> Result<(), Exception> {
    if disconnected.used() < disconnected.max() {
        return Ok(());
    }
    Err(ReplyCode::NotAllowed.because(format_args!(
        "connection refused: the limit on publishes of closed connections that wait for other nodes ({} MiB) is \
         reached; it follows --memory-limit",
        disconnected.max() >> 20
    )))
}

fn take_connection(connections: &Pool) -> Result<Reservation, Exception> {
    connections.take_one().ok_or_else(|| {
        ReplyCode::NotAllowed.because(format_args!(
            "connection refused: node connection limit ({}) is reached; it follows the broker's limit on open files",
            connections.max()
        ))
    })
}

fn has_capability(start: &ConnectionStartOk<'_>, name: &str) -> bool {
    matches!(start.client_properties.get("capabilities"), Some(Value::Table(all)) if all.get(name) == Some(Value::Bool(true)))
}

fn check_tuning(tune: ConnectionTuneOk) -> Result<(), Exception> {
    let limits = [
        ("frame_max", tune.frame_max, FRAME_MAX_MIN as u32..=OFFER.frame_max),
        ("channel_max", tune.channel_max.into(), 1..=OFFER.channel_max.into()),
    ];
    match limits.into_iter().find(|(_, value, allowed)| !allowed.contains(value)) {
        Some((name, value, allowed)) => Err(ReplyCode::NotAllowed.because(format_args!(
            "negotiated {name} = {value} is not between {} and {}",
            allowed.start(),
            allowed.end()
        ))),
        None => Ok(()),
    }
}
