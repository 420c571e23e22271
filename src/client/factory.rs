//! Where and how to connect.

use std::{fmt, fs, time::Duration};

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use super::{Connection, Error, Result, Tls, handshake::RawConnection};

/// The settings that connections are made with.
///
/// ```no_run
/// # use shardmq::client::{ConnectionFactory, Result};
/// # async fn connect() -> Result<()> {
/// let factory = ConnectionFactory::new().host("mq.example.com").vhost("shop").login("app", "secret").reconnect();
/// let connection = factory.connect().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct ConnectionFactory {
    pub(super) host: String,
    port: Option<u16>,
    pub(super) vhost: String,
    /// `None` means logging in with the client certificate.
    pub(super) login: Option<(String, String)>,
    pub(super) tls: Option<Tls>,
    pub(super) heartbeat: Option<Duration>,
    pub(super) timeout: Duration,
    pub(super) name: Option<String>,
    pub(super) reconnects: bool,
}

impl ConnectionFactory {
    /// Creates settings for guest/guest in the vhost `/` at localhost.
    pub fn new() -> Self {
        Self {
            host: "localhost".into(),
            port: None,
            vhost: "/".into(),
            login: Some(("guest".into(), "guest".into())),
            tls: None,
            heartbeat: None,
            timeout: Duration::from_secs(30),
            name: None,
            reconnects: false,
        }
    }

    /// Reads `amqp://user:password@host:port/vhost`, or `amqps://` for TLS. What is left out stays as in
    /// [`new`](Self::new); an empty vhost is `/`.
    ///
    /// The query may have `heartbeat` (seconds), `connection_timeout` (milliseconds), `auth_mechanism=external`,
    /// and the paths `cacertfile`, `certfile` and `keyfile`.
    pub fn from_url(url: &str) -> Result<Self> {
        let url = Url::parse(url).map_err(bad_url)?;
        let mut factory = match url.scheme() {
            "amqp" if !url.cannot_be_a_base() => Self::new(),
            "amqps" if !url.cannot_be_a_base() => Self::new().tls(Tls::new()),
            _ => return Err(bad_url("it must start with amqp:// or amqps://")),
        };
        if url.fragment().is_some() {
            return Err(bad_url("write a # as %23"));
        }
        match url.host() {
            Some(Host::Ipv6(address)) => factory.host = address.to_string(),
            Some(host) => factory.host = host.to_string(),
            None => {}
        }
        factory.port = url.port();
        if !url.username().is_empty() {
            factory = factory.login(decode(url.username())?, decode(url.password().unwrap_or_default())?);
        }
        match url.path().strip_prefix('/').unwrap_or_default() {
            "" | "/" => {}
            path if path.contains('/') => return Err(bad_url("write a / in the vhost's name as %2F")),
            path => factory.vhost = decode(path)?,
        }
        factory.with_query(&url)
    }

    fn with_query(mut self, url: &Url) -> Result<Self> {
        let (mut chain, mut key) = (None, None);
        for (name, value) in url.query_pairs() {
            let number = || value.parse().map_err(|_| bad_url(format_args!("{name} must be a whole number")));
            let file =
                || fs::read(&*value).map_err(|error| bad_url(format_args!("cannot read {name} {value}: {error}")));
            match (&*name, self.tls.clone()) {
                ("heartbeat", _) => self.heartbeat = Some(Duration::from_secs(number()?)),
                ("connection_timeout", _) => self.timeout = Duration::from_millis(number()?),
                ("auth_mechanism", _) if value.eq_ignore_ascii_case("external") => self.login = None,
                ("auth_mechanism", _) if value.eq_ignore_ascii_case("plain") => {}
                ("cacertfile", Some(tls)) => self.tls = Some(tls.authorities(file()?)),
                ("certfile", Some(_)) => chain = Some(file()?),
                ("keyfile", Some(_)) => key = Some(file()?),
                ("cacertfile" | "certfile" | "keyfile", None) => {
                    return Err(bad_url(format_args!("{name} needs amqps://")));
                }
                _ => {
                    return Err(bad_url(format_args!("the parameter {name} is not supported, or not with that value")));
                }
            }
        }
        match (chain, key) {
            (Some(chain), Some(key)) => self.tls = self.tls.map(|tls| tls.client_certificate(chain, key)),
            (None, None) => {}
            _ => return Err(bad_url("certfile and keyfile go together")),
        }
        Ok(self)
    }

    /// Sets the broker's host name or address.
    pub fn host(self, host: impl Into<String>) -> Self {
        Self { host: host.into(), ..self }
    }

    /// Sets the port. The default is 5672, or 5671 with TLS.
    pub fn port(self, port: u16) -> Self {
        Self { port: Some(port), ..self }
    }

    /// Sets the virtual host.
    pub fn vhost(self, vhost: impl Into<String>) -> Self {
        Self { vhost: vhost.into(), ..self }
    }

    /// Logs in with a password.
    pub fn login(self, user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { login: Some((user.into(), password.into())), ..self }
    }

    /// Logs in as the user that the [client certificate](Tls::client_certificate) names.
    pub fn login_with_certificate(self) -> Self {
        Self { login: None, ..self }
    }

    /// Connects over TLS.
    pub fn tls(self, tls: Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Sets the heartbeat interval, rounded up to seconds; zero turns heartbeats off. The default is the broker's. A
    /// broker that is silent for two intervals is considered dead.
    pub fn heartbeat(self, interval: Duration) -> Self {
        Self { heartbeat: Some(interval), ..self }
    }

    /// Sets how long connecting, a call or a confirm may take. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Gives the connection a name, for the broker to show.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Makes a broken connection reconnect, at growing intervals of up to 5 s, until it is closed.
    ///
    /// It then redeclares its topology, and reopens its channels with their prefetch, modes and consumers. Calls and
    /// publishes that were pending when it broke fail, as does an open transaction. New ones wait for the connection,
    /// up to the [time-out](Self::timeout).
    ///
    /// A channel can [republish](super::Channel::enable_republishing) its unconfirmed messages instead.
    ///
    /// The client, not the broker, then names each [temporary queue](super::Queue::temporary), so that the name
    /// survives a reconnect.
    pub fn reconnect(self) -> Self {
        Self { reconnects: true, ..self }
    }

    /// Connects and logs in. This first attempt is not repeated, even with [`reconnect`](Self::reconnect).
    pub async fn connect(&self) -> Result<Connection> {
        Ok(Connection::start(RawConnection::open(self).await?, self.clone()))
    }

    /// Connects over an in-memory stream. This exists for the repository's fuzzer.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub async fn connect_over(&self, stream: tokio::io::DuplexStream) -> Result<Connection> {
        Ok(Connection::start(RawConnection::over(Box::new(stream), self).await?, self.clone()))
    }

    pub(super) fn effective_port(&self) -> u16 {
        self.port.unwrap_or(if self.tls.is_some() { 5671 } else { 5672 })
    }
}

impl Default for ConnectionFactory {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ConnectionFactory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("ConnectionFactory");
        fields.field("host", &self.host).field("port", &self.effective_port()).field("vhost", &self.vhost);
        fields.field("user", &self.login.as_ref().map(|(user, _)| user)).finish_non_exhaustive()
    }
}

fn decode(text: &str) -> Result<String> {
    Ok(percent_decode_str(text).decode_utf8().map_err(bad_url)?.into())
}

/// The error omits the URL, which may hold a password.
fn bad_url(cause: impl fmt::Display) -> Error {
    Error::Invalid(format!("invalid AMQP URL: {cause}; the form is amqp://user:password@host:port/vhost"))
}
