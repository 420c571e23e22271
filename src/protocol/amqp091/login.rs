//! Finds out who the client is.

use std::sync::Arc;

use super::{Connection, Context, Fault, Phase};
use crate::{
    amqp::{Exception, MethodId, ReplyCode, ShortStr, Table, method::ConnectionStartOk},
    catalog::{GUEST, Grants, User},
    mail::{Credentials, LoginRequest},
    model::{ChannelAddress, Name, Timestamp},
};

/// A login that is not decided yet.
pub(super) struct Login {
    mechanism: Name,
    name: Name,
    user: Option<Arc<User>>,
    /// The password is kept here until it has been checked. The request has only a weak reference.
    password: Option<Arc<Vec<u8>>>,
    /// The client wants a `connection.close` if it is refused. Other clients expect the socket just to close.
    wants_refusal: bool,
}

impl Connection {
    /// The client has shown a certificate with this name. Call it before any input.
    pub fn certify(&mut self, name: Name) {
        self.certified_name = Some(name);
    }

    /// Checks the connection again after a change to the vhosts, users or permissions.
    pub fn review_access(&mut self, context: &mut Context) {
        if self.is_in_handshake() {
            return;
        }
        let state = &mut self.state;
        let Some(vhost) = context.catalog.vhost(&state.vhost).ok().filter(|vhost| vhost.id == state.vhost_id) else {
            let reason = format!("vhost '{}' is deleted", state.vhost);
            return self.revoke_access(&reason, context.now);
        };
        let user = match context.catalog.same_user(&state.user) {
            Ok(user) => user,
            Err(refusal) => return self.revoke_access(refusal.detail(), context.now),
        };
        let grants = vhost.grants_of(&user.name).cloned().unwrap_or_else(|_| Arc::new(Grants::none(&user.name)));
        if Arc::ptr_eq(user, &state.user) && Arc::ptr_eq(&grants, &state.grants) {
            return;
        }
        state.user = user.clone();
        state.grants = grants;
        if let Phase::Running = self.phase {
            for channel in self.channels.values_mut() {
                channel.review_access(state, context);
            }
            self.advance_channels(context);
        }
    }

    /// The grants are removed because held frames are carried out after the close too, and those that wait for a lease
    /// may be newer than the change.
    fn revoke_access(&mut self, reason: &str, now: Timestamp) {
        self.state.grants = Arc::new(Grants::none(&self.state.user.name));
        self.force_close(reason, now);
    }

    /// Some clients pick EXTERNAL whenever it is offered, even with a password, so it is offered only if it would work.
    pub(super) fn mechanisms(&self, context: &Context) -> &'static [u8] {
        match self.certified_name.as_ref().and_then(|name| self.reachable_user(name.as_short(), context)) {
            Some(_) => b"PLAIN AMQPLAIN EXTERNAL",
            None => b"PLAIN AMQPLAIN",
        }
    }

    /// Gives the user with this name, if that user may connect from the client's address.
    fn reachable_user(&self, name: ShortStr<'_>, context: &Context) -> Option<Arc<User>> {
        let may_connect = name != GUEST || self.state.addresses.peer.ip().to_canonical().is_loopback();
        context.catalog.user(name).filter(|_| may_connect).cloned()
    }

    pub(super) fn log_in(
        &mut self,
        start: &ConnectionStartOk<'_>,
        wants_refusal: bool,
        context: &mut Context,
    ) -> Result<(), Exception> {
        let (name, password) = match (start.mechanism.as_bytes(), &self.certified_name) {
            (b"EXTERNAL", Some(name)) => (name.as_bytes(), None),
            (b"PLAIN", _) => {
                let mut fields = start.response.0.splitn(3, |byte| *byte == 0).skip(1);
                (fields.next().unwrap_or_default(), Some(fields.next().unwrap_or_default()))
            }
            (b"AMQPLAIN", _) => {
                let fields = Table::parse(start.response.0).unwrap_or_default();
                let field = |name| fields.get(name).and_then(|value| value.as_text()).unwrap_or_default();
                (field("LOGIN"), Some(field("PASSWORD")))
            }
            (b"EXTERNAL", None) => {
                return Err(ReplyCode::AccessRefused.because("EXTERNAL needs a client certificate with a common name"));
            }
            _ => {
                let refusal = format_args!("unknown authentication mechanism '{}'", start.mechanism);
                return Err(ReplyCode::CommandInvalid.because(refusal));
            }
        };
        let name = ShortStr::new(name).unwrap_or_default();
        let user = self.reachable_user(name, context);
        let login = Login {
            mechanism: start.mechanism.into(),
            name: name.into(),
            user: user.clone(),
            password: None,
            wants_refusal,
        };
        match password.filter(|password| !user.as_ref().is_some_and(|user| user.remembers(password))) {
            None => self.finish_login(login, true, context.now),
            Some(password) => {
                let from = ChannelAddress { connection: self.state.id, number: 0 };
                let (source, password) = (self.state.addresses.peer.ip(), Arc::new(password.to_vec()));
                let credentials =
                    Credentials { source, name: login.name.clone(), user, password: Arc::downgrade(&password) };
                context.outbox.check_login(LoginRequest { from, credentials });
                self.login = Some(Box::new(Login { password: Some(password), ..login }));
            }
        }
        Ok(())
    }

    /// Frees what the client has sent at once, since the connection lasts until its request has an answer.
    pub(super) fn abandon_login(&mut self) {
        if let Some(login) = &mut self.login {
            login.password = None;
            self.client_properties = Arc::default();
        }
    }

    pub(super) fn finish_login(&mut self, login: Login, is_verified: bool, now: Timestamp) {
        let Phase::Handshake { .. } = self.phase else { return };
        if let Some(user) = login.user.filter(|_| is_verified) {
            return self.admit(user);
        }
        // An unknown name may be a password in the wrong field, so the error does not repeat it.
        let is_guest = login.name.as_short() == GUEST;
        let hint = if is_guest { ", or guest is not connecting from loopback" } else { "" };
        let exception = ReplyCode::AccessRefused.because(format_args!(
            "Login was refused using authentication mechanism {}: the user or password is wrong{hint}",
            login.mechanism
        ));
        if login.wants_refusal {
            self.fail(Fault { exception, method: MethodId::default() }, now);
        } else {
            self.finish_because(exception, now);
        }
    }
}
