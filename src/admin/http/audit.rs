//! Records each request that may change something, whatever its route and however it ends.

use std::{collections::HashMap, sync::Arc};

use axum::{
    extract::Request,
    http::{Method, StatusCode, Uri},
};
use serde_json::Value as Json;

use super::{ApiResult, Call, Peer, auth::Role, call::done};
use crate::{
    admin::{
        AuditTrail,
        json::{self, Fields, Object},
    },
    amqp::{ShortStr, TableBuf, Value},
    audit::{Actor, AuditEvent, Class},
    catalog::{QueueEntry, QueueSpec},
    mail::{QueueCall, Reply},
    model::Name,
};

/// These routes take a POST or a DELETE, but are no administrative changes.
const UNAUDITED_ENDINGS: [&str; 4] = ["/api/login", "/publish", "/explain", "/preview"];
/// Only these fields of a body are recorded, since any other may hold a secret. The longest comes last, as it may be cut.
const RECORDED_FIELDS: [&str; 7] = ["ackmode", "address", "count", "node", "parked", "to", "ids"];
/// A larger body is not searched for options. It holds definitions, which have events of their own.
const BODY_SIZE_MAX: usize = 64 << 10;

/// The request is recorded when this is dropped, because a change may be made although its client has left.
pub(super) struct RequestAudit {
    trail: Arc<AuditTrail>,
    route: Arc<str>,
    role: Role,
    method: Method,
    uri: Uri,
    /// A request without a login is recorded only as a failed login.
    by: Option<Actor>,
    names: Vec<(&'static str, Name)>,
    options: TableBuf,
    status: Option<StatusCode>,
}

impl RequestAudit {
    /// Returns `None` for a request that changes nothing. `route` is the pattern of its path.
    pub(super) fn begin(request: &Request, route: &Arc<str>, role: Role, trail: &Arc<AuditTrail>) -> Option<Self> {
        if request.method().is_safe() || UNAUDITED_ENDINGS.iter().any(|ending| route.ends_with(ending)) {
            return None;
        }
        Some(Self {
            trail: trail.clone(),
            route: route.clone(),
            role,
            method: request.method().clone(),
            uri: request.uri().clone(),
            by: None,
            names: Vec::new(),
            options: TableBuf::default(),
            status: None,
        })
    }

    pub(super) fn set_actor(&mut self, by: Actor) {
        self.by = Some(by);
    }

    /// Of the query, only flags are recorded, since any other value may be text from a message.
    pub(super) fn describe(&mut self, path: &HashMap<String, String>, query: &[(String, String)], body: &[u8]) {
        for (header, label) in [("vhost", "vhost"), ("name", "name"), ("name", "user")] {
            if let Some(name) = path.get(label).filter(|_| self.names.iter().all(|(taken, _)| *taken != header)) {
                self.names.push((header, name.as_str().into()));
            }
        }
        for (name, _) in query.iter().filter(|(_, value)| value.eq_ignore_ascii_case("true")) {
            self.options.push(ShortStr::truncated(name), Value::Bool(true));
        }
        if body.len() <= BODY_SIZE_MAX
            && let Ok(text) = json::decode_text(body)
            && let Ok(mut fields) = serde_json::from_str::<Object>(&text)
        {
            for name in RECORDED_FIELDS {
                let field = fields.remove_entry(name).map(|field| Fields::try_from(Json::from_iter([field])));
                if let Some(Ok(Fields(table))) = field
                    && let Some((name, value)) = table.as_table().iter().next()
                {
                    self.options.push(name, value);
                }
            }
        }
    }

    pub(super) fn finish(mut self, status: StatusCode) {
        self.status = Some(status);
    }
}

impl Drop for RequestAudit {
    fn drop(&mut self) {
        let Some(by) = &self.by else { return };
        let class = match self.role {
            _ if self.status.is_some_and(|status| status.is_client_error()) => Class::Refusal,
            Role::Administrator | Role::Policymaker => Class::Administration,
            _ => Class::Topology,
        };
        let mut event = AuditEvent::new("http.request", class, by).unpublished();
        event = self.names.iter().fold(event, |event, (header, name)| event.name(header, name));
        event = event.text("method", self.method.as_str()).text("path", self.uri.path());
        if self.options.size() > 0 {
            event = event.table("options", self.options.as_table());
        }
        event = match self.status {
            Some(status) => event.number("status", status.as_u16()),
            None => event.text("error", "the request ended before its response, and may have taken effect"),
        };
        self.trail.record_one(event, Some(format!("{} {}", self.method, self.route).into()));
    }
}

impl Call {
    /// Purges or deletes a queue. That runs in a task of its own, so that it is recorded even if the client leaves.
    pub(super) async fn call_audited(
        &self,
        queue: &QueueEntry,
        call: QueueCall,
        describe: fn(&Reply, &QueueSpec, &Actor) -> Option<AuditEvent>,
    ) -> ApiResult {
        let (operator, queue, by) = (self.operator.clone(), queue.clone(), self.actor());
        let task = tokio::spawn(async move {
            let reply = operator.client().call(&queue, call).await?;
            operator.handles.audit().record(describe(&reply, &queue.spec, &by));
            done()
        });
        task.await.expect("the task does not panic")
    }
}

/// `user` is empty unless the client has named one that exists.
pub(super) fn failed_login(user: &Name, scheme: &str, Peer(peer): Peer) -> AuditEvent {
    let (mechanism, error) = if scheme.eq_ignore_ascii_case("basic") {
        ("HTTP Basic", "the user or password is wrong, or guest is not connecting from loopback")
    } else {
        ("HTTP Bearer", "the token is unknown or has expired")
    };
    AuditEvent::new("user.authentication.failure", Class::Refusal, &Actor { user: user.clone(), peer: Some(peer) })
        .name("name", user)
        .text("protocol", "http")
        .text("auth_mechanism", mechanism)
        .text("peer_host", &peer.ip().to_string())
        .number("peer_port", peer.port())
        .text("error", error)
}
