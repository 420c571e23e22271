//! Finds out who the client is.

use std::sync::Arc;

use super::{context::Context, events, state::ConnectionState};
use crate::{
    amqp::{Exception, ReplyCode, ShortStr, Table, method::ConnectionStartOk},
    catalog::{GUEST, User},
    mail::{Credentials, LoginRequest},
    model::{ChannelAddress, Name},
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

pub(super) struct Refusal {
    pub(super) exception: Exception,
    /// The client wants a `connection.close` with the exception.
    pub(super) is_announced: bool,
}

impl Login {
    /// Asks for a check of the password, unless the login needs none.
    pub(super) fn begin(
        start: &ConnectionStartOk<'_>,
        certified_name: Option<&Name>,
        wants_refusal: bool,
        state: &ConnectionState,
        context: &mut Context,
    ) -> Result<Self, Exception> {
        let (name, password) = match (start.mechanism.as_bytes(), certified_name) {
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
        let user = reachable_user(name, state, context);
        let mut login = Self {
            mechanism: start.mechanism.into(),
            name: name.into(),
            user: user.clone(),
            password: None,
            wants_refusal,
        };
        if let Some(password) = password.filter(|password| !user.as_ref().is_some_and(|user| user.remembers(password)))
        {
            let password = Arc::new(password.to_vec());
            let from = ChannelAddress { connection: state.id, number: 0 };
            let source = state.addresses.peer.ip();
            let credentials =
                Credentials { source, name: login.name.clone(), user, password: Arc::downgrade(&password) };
            context.outbox.check_login(LoginRequest { from, credentials });
            login.password = Some(password);
        }
        Ok(login)
    }

    pub(super) fn awaits_check(&self) -> bool {
        self.password.is_some()
    }

    pub(super) fn forget_password(&mut self) {
        self.password = None;
    }

    pub(super) fn finish(
        self,
        is_verified: bool,
        state: &ConnectionState,
        context: &mut Context,
    ) -> Result<Arc<User>, Refusal> {
        if let Some(user) = self.user.filter(|_| is_verified) {
            return Ok(user);
        }
        // An unknown name may be a password in the wrong field, so the error does not repeat it.
        let is_guest = self.name.as_short() == GUEST;
        let hint = if is_guest { ", or guest is not connecting from loopback" } else { "" };
        events::login_failed(
            &self.name,
            &self.mechanism,
            &format!("the user or password is wrong{hint}"),
            state,
            context,
        );
        let exception = ReplyCode::AccessRefused.because(format_args!(
            "Login was refused using authentication mechanism {}: the user or password is wrong{hint}",
            self.mechanism
        ));
        Err(Refusal { exception, is_announced: self.wants_refusal })
    }
}

/// Some clients pick EXTERNAL whenever it is offered, even with a password, so it is offered only if it would work.
pub(super) fn mechanisms(certified_name: Option<&Name>, state: &ConnectionState, context: &Context) -> &'static [u8] {
    match certified_name.and_then(|name| reachable_user(name.as_short(), state, context)) {
        Some(_) => b"PLAIN AMQPLAIN EXTERNAL",
        None => b"PLAIN AMQPLAIN",
    }
}

/// Returns the user with this name, if that user may connect from the client's address.
fn reachable_user(name: ShortStr<'_>, state: &ConnectionState, context: &Context) -> Option<Arc<User>> {
    let may_connect = name != GUEST || state.addresses.peer.ip().to_canonical().is_loopback();
    context.catalog.user(name).filter(|_| may_connect).cloned()
}
