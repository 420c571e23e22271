//! Turns a URL into an HTTP client and a login. No error here repeats the URL, which may hold a password.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use ureq::{
    Agent, Proxy,
    tls::{Certificate, TlsConfig},
};
use url::{Host, Url};

use super::terminal;
use crate::{
    client::{ConnectionFactory, Tls, crypto_provider},
    server::read_certificates,
};

const CONNECTING_TIME_MAX: Duration = Duration::from_secs(10);
const FORM: &str = "write it as http://user:password@host:15672, with any / ? # or % in the login percent-encoded";

#[derive(Clone)]
pub(super) struct Address {
    /// The URL without its login and without `/api`, so it is safe to print.
    pub(super) root: String,
    pub(super) user: String,
    pub(super) authorization: String,
    pub(super) agent: Agent,
    /// An AMQP connection to the same host, with the same login and the same trust. It lacks only the port.
    pub(super) amqp: ConnectionFactory,
}

impl Address {
    /// Asks for the password if the URL has a user without one.
    pub(super) fn parse(text: &str, ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let url = match Url::parse(text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => url,
            Ok(_) => bail!("the API's URL must start with http:// or https://\nhelp: {FORM}"),
            Err(error) => bail!("the URL is not valid: {error}\nhelp: {FORM}"),
        };
        // A password such as `12/34` would parse as a port and a path, and the user as the host.
        ensure!(!url[url::Position::BeforePath..].contains('@'), "the URL has an @ after its host\nhelp: {FORM}");
        let is_tls = url.scheme() == "https";
        ensure!(is_tls || ca_file.is_none(), "there is a CA file, but the URL does not start with https://");

        let prefix = url.path().trim_end_matches('/');
        let root = url.origin().ascii_serialization() + prefix.strip_suffix("/api").unwrap_or(prefix);
        let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let (user, password) = match (decode(url.username()), url.password()) {
            (user, Some(password)) => (user, decode(password)),
            (user, None) if user.is_empty() => ("guest".into(), "guest".into()),
            (user, None) => {
                let password = terminal::password(&format!("password of {user:?} at {root}"))?;
                (user, password)
            }
        };
        let authorization = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));

        let mut config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(CONNECTING_TIME_MAX))
            .proxy(if is_loopback(&url) { None } else { Proxy::try_from_env() });
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let mut amqp = ConnectionFactory::new().host(host).login(&user, password);
        if is_tls {
            config = config.tls_config(tls(ca_file)?);
            let authorities = ca_file.map(fs::read).transpose().context("cannot use the CA file")?;
            amqp = amqp.tls(authorities.map_or_else(Tls::new, |pem| Tls::new().authorities(pem)));
        }
        Ok(Self { root, user, authorization, agent: config.build().into(), amqp })
    }
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

fn tls(ca_file: Option<&Path>) -> anyhow::Result<TlsConfig> {
    let authorities = match ca_file {
        Some(path) => read_certificates(path).context("cannot use the CA file")?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let roots = authorities.iter().map(|der| Certificate::from_der(der).to_owned());
    Ok(TlsConfig::builder().unversioned_rustls_crypto_provider(crypto_provider()).root_certs(roots.into()).build())
}
