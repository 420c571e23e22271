//! Sends requests to a broker's HTTP API, and explains their failures.

use std::{io::Read, path::Path, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value as Json;
use ureq::http::{self, HeaderValue, Method, StatusCode, header};

use super::{address::Address, output};
use crate::client::{ConnectionFactory, tls_files};

/// Dots are encoded too, so that a name such as `..` is not treated as a relative path segment.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// A much longer timeout would overflow the clock.
const TIMEOUT_MAX: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Clone)]
pub(super) struct Api {
    address: Address,
    flags: Flags,
    timeout: Duration,
}

/// The names of the flags that gave the address, for use in errors.
#[derive(Clone)]
pub(super) struct Flags {
    pub(super) url: &'static str,
    pub(super) ca_file: &'static str,
}

#[derive(Clone)]
pub(super) struct Request<'a> {
    api: &'a Api,
    path: Vec<String>,
    query: Vec<String>,
    reason: Option<HeaderValue>,
    timeout: Option<Duration>,
}

/// A response other than success.
#[derive(Debug, thiserror::Error)]
#[error("{explanation}")]
pub(super) struct Refusal {
    pub(super) status: StatusCode,
    pub(super) body: Json,
    explanation: String,
}

impl Api {
    pub(super) fn new(url: &str, ca_file: Option<&Path>, flags: Flags, timeout: Duration) -> anyhow::Result<Self> {
        let address = Address::parse(url, ca_file).with_context(|| format!("cannot use {}", flags.url))?;
        Ok(Self { address, flags, timeout: timeout.min(TIMEOUT_MAX) })
    }

    pub(super) fn root(&self) -> &str {
        &self.address.root
    }

    pub(super) fn at(&self, route: &str) -> Request<'_> {
        Request { api: self, path: vec![route.into()], query: Vec::new(), reason: None, timeout: Some(self.timeout) }
    }

    pub(super) fn is_shardmq(&self) -> anyhow::Result<bool> {
        Ok(self.at("overview").get()?["shardmq_version"].is_string())
    }

    pub(super) fn require_shardmq(&self, feature: &str) -> anyhow::Result<()> {
        ensure!(self.is_shardmq()?, "only shardmq has {feature}, and {} is another broker", self.root());
        Ok(())
    }

    /// Finds the node's AMQP port. It has TLS if the API has, so that the password is no less safe.
    pub(super) fn amqp_listener(&self) -> anyhow::Result<ConnectionFactory> {
        let protocol = if self.root().starts_with("https:") { "amqp/ssl" } else { "amqp" };
        let overview = self.at("overview").get()?;
        let listener = output::items(&overview["listeners"]).iter().find(|listener| listener["protocol"] == protocol);
        let port = listener.and_then(|listener| u16::try_from(listener["port"].as_u64()?).ok()).with_context(|| {
            format!("{} shows this user no {protocol} listener\nhelp: give the address with --amqp-url", self.root())
        })?;
        Ok(self.address.amqp.clone().port(port).timeout(self.timeout))
    }

    fn explain_failure(&self, error: &ureq::Error) -> anyhow::Error {
        let Flags { url, ca_file } = self.flags;
        let cause = match error {
            ureq::Error::Io(error) => error.to_string(),
            error => error.to_string(),
        };
        let help = match error {
            ureq::Error::Timeout(ureq::Timeout::Global) => "--timeout allows it more time".into(),
            _ if tls_files::is_version_1(&cause) => tls_files::version_1_help(tls_files::SOME_KEY_FILE),
            _ if cause.contains("certificate") => format!("check the host's name, and give its authority in {ca_file}"),
            _ => format!("is the broker running, with its HTTP API at that address? Set another with {url}"),
        };
        anyhow!("no answer from {}: {cause}\nhelp: {help}", self.root())
    }

    fn explain_refusal(&self, status: StatusCode, body: Json) -> Refusal {
        let (Address { root, user, .. }, url) = (&self.address, self.flags.url);
        let reason = match body["reason"].as_str() {
            // These are RabbitMQ's codes, and shardmq keeps those that clients match on.
            Some("Not_Authorized") => "the user name or password is wrong".into(),
            Some("vhost_or_user_not_found") => "the vhost or the user does not exist".into(),
            _ => output::text(body.get("reason").unwrap_or(&status.to_string().into())),
        };
        let explanation = match status {
            StatusCode::UNAUTHORIZED => format!(
                "{root} refused user {user:?}: {reason}\n\
                 help: check the login in {url}, and that the user has the tags and permissions for this"
            ),
            _ if body.is_object() && reason != "Not Found" => reason + &output::bullets(&body["problems"]),
            _ if status.is_server_error() => format!("{root} answered {status}\nhelp: look in the broker's log"),
            _ => format!("{root} answered {status}\nhelp: check that {url} names a broker's HTTP API"),
        };
        Refusal { status, body, explanation }
    }
}

impl Request<'_> {
    pub(super) fn join<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Self {
        let mut longer = self.clone();
        longer.path.extend(segments.into_iter().map(encode));
        longer
    }

    pub(super) fn query(mut self, name: &str, value: impl ToString) -> Self {
        self.query.push(format!("{name}={}", encode(&value.to_string())));
        self
    }

    /// Sets the reason that the client is given when this request closes its connection.
    pub(super) fn reason(self, reason: HeaderValue) -> Self {
        Self { reason: Some(reason), ..self }
    }

    /// Removes the timeout, for work whose duration grows with its size.
    pub(super) fn without_timeout(self) -> Self {
        Self { timeout: None, ..self }
    }

    pub(super) fn get(&self) -> anyhow::Result<Json> {
        let (_, body) = self.send(Method::GET, None)?;
        ensure!(!body.is_null(), "{} answered with nothing", self.api.root());
        Ok(body)
    }

    pub(super) fn list(&self) -> anyhow::Result<Vec<Json>> {
        let Json::Array(items) = self.get()? else { bail!("{} did not answer with a list", self.api.root()) };
        Ok(items)
    }

    /// Returns whether the object was created.
    pub(super) fn put(&self, body: &Json) -> anyhow::Result<bool> {
        Ok(self.send(Method::PUT, Some(body))?.0 == StatusCode::CREATED)
    }

    pub(super) fn post(&self, body: &Json) -> anyhow::Result<Json> {
        Ok(self.send(Method::POST, Some(body))?.1)
    }

    pub(super) fn delete(&self) -> anyhow::Result<()> {
        self.send(Method::DELETE, None).map(drop)
    }

    /// Returns the body of a response to GET as it arrives. The timeout covers only the wait for its start.
    pub(super) fn download(&self) -> anyhow::Result<impl Read + Send + use<>> {
        let agent = &self.api.address.agent;
        let request = agent.configure_request(self.build(Method::GET, None)?);
        let request = request.timeout_connect(self.timeout).timeout_recv_response(self.timeout).build();
        let response = agent.run(request).map_err(|error| self.api.explain_failure(&error))?;
        let (status, body) = (response.status(), response.into_body().into_reader());
        if !status.is_success() {
            return Err(self.api.explain_refusal(status, serde_json::from_reader(body).unwrap_or_default()).into());
        }
        Ok(body)
    }

    fn build(&self, method: Method, body: Option<&Json>) -> anyhow::Result<http::Request<String>> {
        // With an empty name, the path would address the whole collection.
        ensure!(!self.path.contains(&String::new()), "a name cannot be empty");
        let Address { root, authorization, .. } = &self.api.address;
        let query = if self.query.is_empty() { String::new() } else { format!("?{}", self.query.join("&")) };
        let mut request = http::Request::builder()
            .method(method)
            .uri(format!("{root}/api/{}{query}", self.path.join("/")))
            .header(header::AUTHORIZATION, authorization)
            .header(header::CONTENT_TYPE, "application/json");
        if let Some(reason) = &self.reason {
            request = request.header("x-reason", reason);
        }
        Ok(request.body(body.map(Json::to_string).unwrap_or_default())?)
    }

    fn send(&self, method: Method, body: Option<&Json>) -> anyhow::Result<(StatusCode, Json)> {
        let (agent, request) = (&self.api.address.agent, self.build(method, body)?);
        let (status, bytes) = agent
            .run(agent.configure_request(request).timeout_global(self.timeout).build())
            .and_then(|mut response| Ok((response.status(), response.body_mut().with_config().read_to_vec()?)))
            .map_err(|error| self.api.explain_failure(&error))?;
        match serde_json::from_slice(&bytes) {
            Ok(body) if status.is_success() => Ok((status, body)),
            Err(_) if status.is_success() && bytes.is_empty() => Ok((status, Json::Null)),
            body => Err(self.api.explain_refusal(status, body.unwrap_or_default()).into()),
        }
    }
}

/// Turns a refusal with one of these statuses into `None`.
pub(super) fn none_on_status<T>(statuses: &[StatusCode], result: anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    match result {
        Err(error) if error.downcast_ref().is_some_and(|refusal: &Refusal| statuses.contains(&refusal.status)) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

fn encode(text: &str) -> String {
    utf8_percent_encode(text, ENCODED).to_string()
}
