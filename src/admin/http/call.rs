//! An authorised request, and the helpers that handlers use on it.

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
    ApiError, ApiResult, OnLogin, Peer, Shared,
    audit::RequestAudit,
    auth::{self, Role},
};
use crate::{
    admin::{
        Operator, exact_json,
        json::{self, Object},
        json_reader,
    },
    audit::Actor,
    catalog::{Catalog, Command, Grants, Vhost},
    model::Name,
};

const BODY_TIME_MAX: Duration = Duration::from_secs(120);
/// Browsers resolve `.` and `..` in a path even if they are escaped. With this header, a client adds two dots to each
/// name that has nothing but dots.
const PADDED_DOTS: &str = "x-padded-dots";

#[derive(Clone)]
pub(super) struct Call {
    pub(super) shared: Arc<Shared>,
    pub(super) operator: Arc<Operator>,
    /// The catalog as it was once the whole request had arrived.
    pub(super) catalog: Arc<Catalog>,
    pub(super) user: Arc<crate::catalog::User>,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
    pub(super) peer: Peer,
    role: Role,
    path: HashMap<String, String>,
    query: Vec<(String, String)>,
}

impl Call {
    /// The body is read only once the user is known.
    pub(super) async fn admit(
        request: Request,
        role: Role,
        body_size_max: usize,
        shared: Arc<Shared>,
        mut audit: Option<&mut RequestAudit>,
    ) -> Result<Self, ApiError> {
        let (mut parts, body) = request.into_parts();
        let (operator, peer) = (shared.operator.clone(), *parts.extensions.get::<Peer>().expect("the server adds it"));
        let user = shared.logins.admit(role, &parts.headers, peer, &operator).await?;
        if !user.name.as_bytes().is_empty() {
            if let Some(audit) = &mut audit {
                audit.set_actor(Actor { user: user.name.clone(), peer: Some(peer.0) });
            }
            role.check(&user)?;
            parts.extensions.get::<OnLogin>().expect("the server adds it").0();
        }
        let path = parts.extract::<Path<HashMap<String, String>>>().await;
        let Path(mut path) = path.map_err(|_| ApiError::bad_request("a name in the path is not valid UTF-8"))?;
        let Query(query) = Query::<Vec<_>>::try_from_uri(&parts.uri).map_err(ApiError::bad_request)?;
        if parts.headers.contains_key(PADDED_DOTS) {
            path.values_mut().for_each(remove_padding);
        }
        // A binding's key is escaped once more than a name, so it may be longer.
        for (_, name) in path.iter().filter(|(label, _)| *label != "key") {
            json::short(name)?;
        }

        let too_large = || {
            let reason = format_args!("the body is larger than the {} MiB that this route takes", body_size_max >> 20);
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", reason)
        };
        let announced =
            parts.headers.get(header::CONTENT_LENGTH).and_then(|size| size.to_str().ok()?.parse::<usize>().ok());
        if announced.is_some_and(|size| size > body_size_max) {
            return Err(too_large());
        }
        // Routes that need no login take no body, so anonymous clients cannot fill the memory with half-sent ones.
        let body = if matches!(role, Role::Anybody | Role::Scraper) { Body::empty() } else { body };
        let body = tokio::time::timeout(BODY_TIME_MAX, axum::body::to_bytes(body, body_size_max)).await;
        let body = body.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long"))?;
        let body = body.map_err(|_| too_large())?;
        if let Some(audit) = audit {
            audit.describe(&path, &query, &body);
        }
        let call = Self {
            catalog: operator.handles.catalog(),
            shared,
            operator,
            user,
            headers: parts.headers,
            body,
            peer,
            role,
            path,
            query,
        };
        // The login is checked again, because the client may have taken a long time to send the body.
        if matches!(role, Role::Anybody | Role::Scraper) { Ok(call) } else { call.renewed() }
    }

    /// Returns the same request with the current catalog, if its user is still authorised. Work that has waited, or
    /// that runs for long, should call this.
    pub(super) fn renewed(&self) -> Result<Self, ApiError> {
        let catalog = self.operator.handles.catalog();
        let user = auth::renew(&self.user, &catalog)?;
        self.role.check(&user)?;
        Ok(Self { catalog, user, ..self.clone() })
    }

    pub(super) fn actor(&self) -> Actor {
        Actor { user: self.user.name.clone(), peer: Some(self.peer.0) }
    }

    /// Returns the path parameter with this label, if the route has one.
    pub(super) fn part(&self, label: &str) -> Option<&str> {
        self.path.get(label).map(String::as_str)
    }

    pub(super) fn name(&self, label: &str) -> Name {
        self.part(label).unwrap_or_default().into()
    }

    /// Paths call the default exchange `amq.default`.
    pub(super) fn exchange_name(&self, label: &str) -> Name {
        self.part(label).filter(|name| *name != "amq.default").unwrap_or_default().into()
    }

    pub(super) fn option<Value: FromStr<Err: std::fmt::Display>>(&self, name: &str) -> Result<Option<Value>, ApiError> {
        let Some(text) = self.options(name).last().filter(|text| !text.is_empty()) else { return Ok(None) };
        text.parse().map(Some).map_err(|error| {
            ApiError::bad_request(match json_reader::values_of(std::any::type_name::<Value>()) {
                Some(wanted) => format!("the parameter '{name}' must be {wanted}, not '{text}'"),
                None => format!("the parameter '{name}' cannot be '{text}': {error}"),
            })
        })
    }

    /// Returns each value of a query parameter that may be repeated.
    pub(super) fn options(&self, name: &str) -> impl Iterator<Item = &str> {
        self.query.iter().filter(move |(own, _)| own == name).map(|(_, text)| text.as_str())
    }

    /// Returns an option, and hides it from the helpers that would otherwise act on it.
    pub(super) fn take_option(&mut self, name: &str) -> Option<String> {
        self.query.extract_if(.., |(own, _)| own == name).last().map(|(_, text)| text)
    }

    pub(super) fn set_default_option(&mut self, name: &str, value: &str) {
        let given = self.take_option(name).filter(|text| !text.is_empty());
        self.query.push((name.into(), given.unwrap_or_else(|| value.into())));
    }

    /// The comparison ignores case, because Python clients write `True`.
    pub(super) fn flag(&self, name: &str) -> bool {
        self.options(name).last().is_some_and(|text| text.eq_ignore_ascii_case("true"))
    }

    /// Returns the body's fields, plus the path parameters under their labels.
    pub(super) fn fields(&self) -> Result<Object, ApiError> {
        let text = json::decode_text(&self.body).context("cannot read the body")?;
        let json = if text.trim().is_empty() { "{}" } else { &text };
        let parsed: Json = serde_json::from_str(json).context("the body is not JSON")?;
        if parsed.is_object() {
            exact_json::check_request(json)?;
        }
        match parsed {
            Json::Object(fields) => Ok(fields
                .into_iter()
                .chain(self.path.iter().map(|(label, name)| (label.clone(), name.as_str().into())))
                .collect()),
            _ => Err(ApiError::bad_request("the body is not a JSON object")),
        }
    }

    pub(super) fn has_role(&self, role: Role) -> bool {
        role.admits(&self.user)
    }

    pub(super) fn may_see(&self, vhost: &Vhost) -> bool {
        self.has_role(Role::Administrator) || vhost.grants_of(&self.user.name).is_ok()
    }

    /// Returns the path's vhost, if the user may view it.
    pub(super) fn vhost(&self) -> Result<&Vhost, ApiError> {
        let vhost = self.catalog.vhost(&self.name("vhost")).map_err(|_| ApiError::not_found())?;
        if self.may_see(vhost) { Ok(vhost) } else { Err(vhost_not_authorised()) }
    }

    /// Returns the path's vhost or, if the path has none, every vhost that the user may view.
    pub(super) fn vhosts(&self) -> Result<Vec<&Vhost>, ApiError> {
        match self.part("vhost") {
            Some(_) => Ok(vec![self.vhost()?]),
            None => Ok(self.catalog.vhosts().filter(|vhost| self.may_see(vhost)).collect()),
        }
    }

    /// Returns the path's vhost and the user's grants in it, for acting as a client would. No tag replaces those
    /// grants.
    pub(super) fn vhost_and_grants(&self) -> Result<(&Vhost, &Grants), ApiError> {
        self.catalog.check_joined()?;
        let vhost = self.vhost()?;
        Ok((vhost, vhost.grants_of(&self.user.name).map_err(|_| vhost_not_authorised())?))
    }

    /// Waits until the node has a lease on its catalog, and switches to that catalog. Permissions must be checked after
    /// this.
    pub(super) async fn await_lease(&mut self) -> Result<(), ApiError> {
        if self.operator.has_lease(&self.catalog) {
            return Ok(());
        }
        self.catalog.check_joined()?;
        self.catalog = self.operator.leased_catalog().await?;
        if self.catalog.user(self.user.name.as_short()).is_some_and(|user| Arc::ptr_eq(user, &self.user)) {
            return Ok(());
        }
        let reason = "the user may have changed while this node had no lease on its catalog; try again";
        Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", reason))
    }

    /// Answers 201 or, if the object `existed`, 204.
    pub(super) async fn put(&self, command: Command, existed: bool) -> ApiResult {
        self.operator.change(command).await?;
        if existed { done() } else { Ok(StatusCode::CREATED.into_response()) }
    }

    pub(super) async fn change(&self, command: Command) -> ApiResult {
        self.put(command, true).await
    }
}

pub(super) fn found(json: Json) -> ApiResult {
    Ok(axum::Json(json).into_response())
}

pub(super) fn done() -> ApiResult {
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Runs `work` on a blocking thread, so that it does not delay other requests.
pub(super) async fn off_thread<Output: Send + 'static>(work: impl FnOnce() -> Output + Send + 'static) -> Output {
    tokio::task::spawn_blocking(work).await.expect("the work does not panic")
}

fn remove_padding(name: &mut String) {
    if name.len() > 2 && name.bytes().all(|byte| byte == b'.') {
        name.truncate(name.len() - 2);
    }
}

fn vhost_not_authorised() -> ApiError {
    ApiError::not_authorised("User not authorised to access virtual host")
}
