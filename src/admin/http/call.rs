//! A request from a user who may make it, and what handlers ask of one.

use std::{collections::HashMap, str::FromStr, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{
    RequestPartsExt,
    body::Body,
    extract::{Path, Query, Request},
    http::{HeaderMap, StatusCode, header},
    response::IntoResponse,
};
use bytes::Bytes;
use serde_json::Value as Json;

use super::{
    Answer, OnLogin, Peer, Refusal, Shared,
    auth::{self, Role},
};
use crate::{
    admin::{
        Operator,
        json::{self, Object},
    },
    catalog::{Catalog, Command, Grants, Vhost},
    model::Name,
};

const BODY_TIME_MAX: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(super) struct Call {
    pub(super) shared: Arc<Shared>,
    pub(super) operator: Arc<Operator>,
    /// As it was when the request had arrived.
    pub(super) catalog: Arc<Catalog>,
    pub(super) user: Arc<crate::catalog::User>,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
    role: Role,
    path: HashMap<String, String>,
    query: HashMap<String, String>,
}

impl Call {
    /// The body is read only once the user is known.
    pub(super) async fn admit(
        request: Request,
        role: Role,
        body_size_max: usize,
        shared: Arc<Shared>,
    ) -> Result<Self, Refusal> {
        let (mut parts, body) = request.into_parts();
        let (operator, peer) = (shared.operator.clone(), *parts.extensions.get::<Peer>().expect("the server adds it"));
        let user = shared.logins.admit(role, &parts.headers, peer, &*operator.handles).await?;
        if !user.name.as_bytes().is_empty() {
            parts.extensions.get::<OnLogin>().expect("the server adds it").0();
        }
        let Path(path) = parts.extract::<Path<HashMap<String, String>>>().await.map_err(Refusal::bad_request)?;
        let Query(query) = Query::try_from_uri(&parts.uri).map_err(Refusal::bad_request)?;
        path.values().try_for_each(|name| json::short(name).map(drop))?;

        let too_large = || {
            let reason = format_args!("the body is larger than the {} MiB that this route takes", body_size_max >> 20);
            Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", reason)
        };
        let announced =
            parts.headers.get(header::CONTENT_LENGTH).and_then(|size| size.to_str().ok()?.parse::<usize>().ok());
        if announced.is_some_and(|size| size > body_size_max) {
            return Err(too_large());
        }
        // No route that needs no login takes a body, so strangers cannot fill the memory with half-sent ones.
        let body = if matches!(role, Role::Anybody | Role::Scraper) { Body::empty() } else { body };
        let body = tokio::time::timeout(BODY_TIME_MAX, axum::body::to_bytes(body, body_size_max)).await;
        let body = body.map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long"))?;
        let body = body.map_err(|_| too_large())?;
        let call = Self {
            catalog: operator.handles.catalog(),
            shared,
            operator,
            user,
            headers: parts.headers,
            body,
            role,
            path,
            query,
        };
        // The client decides how long its body takes.
        if matches!(role, Role::Anybody | Role::Scraper) { Ok(call) } else { call.renewed() }
    }

    /// The same request with the present catalog, if its user may still make it. For work that has waited or goes on.
    pub(super) fn renewed(&self) -> Result<Self, Refusal> {
        let catalog = self.operator.handles.catalog();
        let user = auth::renew(&self.user, &catalog)?;
        self.role.check(&user)?;
        Ok(Self { catalog, user, ..self.clone() })
    }

    /// The part of the path with this label, if the route has one.
    pub(super) fn part(&self, label: &str) -> Option<&str> {
        self.path.get(label).map(String::as_str)
    }

    pub(super) fn name(&self, label: &str) -> Name {
        self.part(label).unwrap_or_default().into()
    }

    /// Paths know the default exchange as `amq.default`.
    pub(super) fn exchange_name(&self, label: &str) -> Name {
        self.part(label).filter(|name| *name != "amq.default").unwrap_or_default().into()
    }

    pub(super) fn option<Value: FromStr<Err: std::fmt::Display>>(&self, name: &str) -> Result<Option<Value>, Refusal> {
        let text = self.query.get(name).filter(|text| !text.is_empty());
        text.map(|text| text.parse().map_err(|error| Refusal::bad_request(format_args!("{name} is '{text}': {error}"))))
            .transpose()
    }

    /// Python's clients write `True`.
    pub(super) fn flag(&self, name: &str) -> bool {
        self.query.get(name).is_some_and(|text| text.eq_ignore_ascii_case("true"))
    }

    /// The body's fields, and the parts of the path under their labels.
    pub(super) fn fields(&self) -> Result<Object, Refusal> {
        let text = json::decode_text(&self.body).context("cannot read the body")?;
        let json = if text.trim().is_empty() { "{}" } else { &text };
        match serde_json::from_str(json).context("the body is not JSON")? {
            Json::Object(fields) => Ok(fields
                .into_iter()
                .chain(self.path.iter().map(|(label, name)| (label.clone(), name.as_str().into())))
                .collect()),
            _ => Err(Refusal::bad_request("the body is not a JSON object")),
        }
    }

    pub(super) fn has_role(&self, role: Role) -> bool {
        role.admits(&self.user)
    }

    pub(super) fn may_see(&self, vhost: &Vhost) -> bool {
        self.has_role(Role::Administrator) || vhost.grants_of(&self.user.name).is_ok()
    }

    /// The path's vhost, to look at.
    pub(super) fn vhost(&self) -> Result<&Vhost, Refusal> {
        let vhost = self.catalog.vhost(&self.name("vhost")).map_err(|_| Refusal::not_found())?;
        if self.may_see(vhost) { Ok(vhost) } else { Err(closed_vhost()) }
    }

    /// The path's vhost or, if it has none, all that the user may look at.
    pub(super) fn vhosts(&self) -> Result<Vec<&Vhost>, Refusal> {
        match self.part("vhost") {
            Some(_) => Ok(vec![self.vhost()?]),
            None => Ok(self.catalog.vhosts().filter(|vhost| self.may_see(vhost)).collect()),
        }
    }

    /// The path's vhost, to work in as a client would. No tag replaces the permissions for that.
    pub(super) fn workplace(&self) -> Result<(&Vhost, &Grants), Refusal> {
        self.catalog.check_joined()?;
        let vhost = self.vhost()?;
        Ok((vhost, vhost.grants_of(&self.user.name).map_err(|_| closed_vhost())?))
    }

    /// Goes on with a catalog that the node has a lease on. Permissions must be checked after this.
    pub(super) async fn await_lease(&mut self) -> Result<(), Refusal> {
        if self.operator.has_lease(&self.catalog) {
            return Ok(());
        }
        self.catalog.check_joined()?;
        self.catalog = self.operator.leased_catalog().await?;
        if self.catalog.user(self.user.name.as_short()).is_some_and(|user| Arc::ptr_eq(user, &self.user)) {
            return Ok(());
        }
        let reason = "the user may have changed while this node had no lease on its catalog; try again";
        Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", reason))
    }

    /// Answers 201 or, if the object `existed`, 204.
    pub(super) async fn put(&self, command: Command, existed: bool) -> Answer {
        self.operator.change(command).await?;
        if existed { done() } else { Ok(StatusCode::CREATED.into_response()) }
    }

    pub(super) async fn change(&self, command: Command) -> Answer {
        self.put(command, true).await
    }
}

pub(super) fn found(json: Json) -> Answer {
    Ok(axum::Json(json).into_response())
}

pub(super) fn done() -> Answer {
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// For work that would keep other requests waiting.
pub(super) async fn off_thread<Output: Send + 'static>(work: impl FnOnce() -> Output + Send + 'static) -> Output {
    tokio::task::spawn_blocking(work).await.expect("the work does not panic")
}

fn closed_vhost() -> Refusal {
    Refusal::not_authorised("User not authorised to access virtual host")
}
