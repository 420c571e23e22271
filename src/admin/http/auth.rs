//! Authenticates requests, and checks what a user's tags allow.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use axum::http::{HeaderMap, StatusCode, header, uri::Authority};
use base64::{Engine, prelude::BASE64_STANDARD};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::json;

use super::{ApiError, ApiResult, Call, Peer, call::found};
use crate::{
    admin::{Handles, Operator},
    amqp::ShortStr,
    catalog::{Catalog, GUEST, User},
    mail::Credentials,
    model::Name,
};

const TOKEN_LIFE: Duration = Duration::from_hours(12);
/// A login beyond this limit revokes the user's oldest token.
const TOKENS_PER_USER_MAX: usize = 100;
const LOGIN_ENDED: &str = "the login has ended; log in again";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// No login is needed, so that a load balancer can probe.
    Anybody,
    /// A user with the monitoring tag, or a local program that sends no login.
    Scraper,
    Management,
    Policymaker,
    Monitoring,
    Administrator,
}

#[derive(Default)]
pub(super) struct Logins {
    /// The console's bearer tokens. A browser does not send a token automatically, as it would a cookie, so no other
    /// site can use one.
    tokens: Mutex<HashMap<String, (Arc<User>, Instant)>>,
}

impl Role {
    pub(super) fn admits(self, user: &User) -> bool {
        let tags: &[&str] = match self {
            Self::Anybody => return true,
            Self::Management => &["management", "policymaker", "monitoring"],
            Self::Policymaker => &["policymaker"],
            Self::Monitoring | Self::Scraper => &["monitoring"],
            Self::Administrator => &[],
        };
        user.has_tag("administrator") || tags.iter().any(|tag| user.has_tag(tag))
    }

    pub(super) fn check(self, user: &User) -> Result<(), ApiError> {
        let tag = match self {
            _ if self.admits(user) => return Ok(()),
            Self::Anybody | Self::Management => "management",
            Self::Policymaker => "policymaker",
            Self::Monitoring | Self::Scraper => "monitoring",
            Self::Administrator => "administrator",
        };
        Err(ApiError::not_authorised(format_args!("the user '{}' lacks the tag '{tag}', which this needs", user.name)))
    }
}

impl Logins {
    /// Returns a user with no name and no tags if the role needs no login. The caller must check any other user's tags.
    pub(super) async fn admit(
        &self,
        role: Role,
        headers: &HeaderMap,
        peer: Peer,
        operator: &Operator,
    ) -> Result<Arc<User>, ApiError> {
        let handles = &*operator.handles;
        let (catalog, is_local) = (&*handles.catalog(), is_local(headers, peer));
        let user = match credentials(headers) {
            _ if role == Role::Anybody => return Ok(Arc::default()),
            None if role == Role::Scraper && is_local => return Ok(Arc::default()),
            _ if !catalog.has_users() => catalog.check_joined().map(|()| None)?,
            Some((scheme, login)) if scheme.eq_ignore_ascii_case("basic") => {
                let user = Self::check_password(login, peer, is_local, handles).await;
                operator.traffic().logins.record(user.is_some());
                user
            }
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => self.check_token(token, catalog),
            _ => None,
        };
        if let Some((scheme, login)) = credentials(headers).filter(|_| user.is_none()) {
            // An unknown name may be a password in the wrong field, and a token has no name.
            let name = split_login(login).filter(|_| scheme.eq_ignore_ascii_case("basic")).map(|(name, _)| name);
            let known = name.filter(|name| catalog.user(name.as_short()).is_some()).unwrap_or_default();
            handles.audit().record([super::audit::failed_login(&known, scheme, peer)]);
        }
        user.ok_or_else(|| unknown_login(why_refused(headers, is_local)))
    }

    async fn check_password(login: &str, Peer(peer): Peer, is_local: bool, handles: &dyn Handles) -> Option<Arc<User>> {
        let (name, password) = split_login(login)?;
        let (name, password) = (name.as_short(), Arc::new(password));
        let user = handles.catalog().user(name).filter(|_| name != GUEST || is_local).cloned();
        if user.as_ref().is_some_and(|user| user.remembers(&password)) {
            return user;
        }
        let credentials = Credentials {
            source: peer.ip(),
            name: name.into(),
            user: user.clone(),
            password: Arc::downgrade(&password),
        };
        let is_verified = handles.check_password(credentials).await.ok()?;
        user.filter(|_| is_verified)
    }

    fn check_token(&self, token: &str, catalog: &Catalog) -> Option<Arc<User>> {
        let (then, _) = self.tokens().get(token).filter(|(_, issued)| issued.elapsed() < TOKEN_LIFE)?.clone();
        renew(&then, catalog).ok()
    }

    fn tokens(&self) -> MutexGuard<'_, HashMap<String, (Arc<User>, Instant)>> {
        self.tokens.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns the current version of a logged-in user. It fails if the user was deleted or its password has changed.
pub(super) fn renew(then: &User, catalog: &Catalog) -> Result<Arc<User>, ApiError> {
    let user = catalog.same_user(then).ok().filter(|user| user.password == then.password);
    user.cloned().ok_or_else(|| unknown_login(LOGIN_ENDED))
}

/// The answer does not depend on the user's name, so it shows nobody which users exist.
fn why_refused(headers: &HeaderMap, is_local: bool) -> &'static str {
    match credentials(headers).map(|(scheme, _)| scheme.to_ascii_lowercase()).as_deref() {
        Some("basic") if is_local => "the user name or password is wrong",
        Some("basic") => "the user name or password is wrong, or the user is guest, who may log in only from loopback",
        Some("bearer") => LOGIN_ENDED,
        _ => "this needs a user name and password, sent with Basic authentication",
    }
}

/// RabbitMQ spells this code with a z, and the one for a missing permission with an s.
fn unknown_login(reason: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "not_authorized", reason)
}

pub(super) async fn log_in(call: Call) -> ApiResult {
    if credentials(&call.headers).is_some_and(|(scheme, _)| !scheme.eq_ignore_ascii_case("basic")) {
        return Err(ApiError::not_authorised("a new token takes the password"));
    }
    let (mut tokens, token) = (call.shared.logins.tokens(), Alphanumeric.sample_string(&mut rand::rng(), 40));
    let own = || tokens.values().filter(|(user, _)| user.name == call.user.name).map(|(_, issued)| *issued);
    let oldest = own().min().filter(|_| own().count() >= TOKENS_PER_USER_MAX);
    tokens.retain(|_, (_, issued)| issued.elapsed() < TOKEN_LIFE && Some(*issued) != oldest);
    tokens.insert(token.clone(), (call.user.clone(), Instant::now()));
    found(json!({ "token": token }))
}

pub(super) async fn log_out(call: Call) -> ApiResult {
    call.shared.logins.tokens().remove(credentials(&call.headers).unwrap_or_default().1);
    super::call::done()
}

pub(super) async fn whoami(call: Call) -> ApiResult {
    let mut user = json!({ "name": call.user.name.to_string(), "tags": call.user.tags, "is_internal_user": true });
    if call.catalog.cluster.is_some() {
        user["cluster_node"] = call.operator.own_name().into();
    }
    found(user)
}

/// Login pages ask this first, to learn whether to offer single sign-on.
pub(super) async fn settings(_: Call) -> ApiResult {
    found(json!({ "oauth_enabled": false }))
}

/// Returns the name and the password of a Basic login.
fn split_login(login: &str) -> Option<(Name, Vec<u8>)> {
    let login = BASE64_STANDARD.decode(login).ok()?;
    let colon = login.iter().position(|byte| *byte == b':')?;
    Some((ShortStr::new(&login[..colon])?.into(), login[colon + 1..].to_vec()))
}

fn credentials(headers: &HeaderMap) -> Option<(&str, &str)> {
    let text = headers.get(header::AUTHORIZATION)?.to_str().unwrap_or_default();
    Some(text.split_once(' ').map_or((text, ""), |(scheme, rest)| (scheme, rest.trim())))
}

/// Whether the request comes directly from a program on this machine. That excludes a proxy, and a browser on a site
/// whose name resolves to loopback (DNS rebinding).
fn is_local(headers: &HeaderMap, Peer(peer): Peer) -> bool {
    let has_any = |names: &[&str]| names.iter().any(|name| headers.contains_key(*name));
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let names_no_site = host.is_some_and(|host| {
        host.host().eq_ignore_ascii_case("localhost") || host.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    });
    let is_browser = headers.get(header::USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"))
        || has_any(&["origin", "referer", "sec-fetch-site"]);
    peer.ip().to_canonical().is_loopback()
        && !has_any(&["forwarded", "x-forwarded-for"])
        && (names_no_site || !is_browser)
}
