//! The HTTP API, the console's files and the metrics. `routes.rs` is the table of contents.

mod audit;
mod auth;
mod availability;
mod backup;
mod bindings;
mod browse;
mod call;
mod chosen;
mod cluster;
mod connections;
mod console;
mod conversion;
mod dead_letters;
mod definitions;
mod delayed;
mod error;
mod events;
mod exchanges;
mod explain;
mod features;
mod figures;
mod filter;
mod health;
mod history;
mod limits;
mod listing;
mod login_counts;
mod memory;
mod messages;
mod metrics;
mod moves;
mod nodes;
mod overview;
mod page;
mod parameters;
mod permissions;
mod policies;
mod preview;
mod publish;
mod publish_outcome;
mod queue_warnings;
mod queues;
mod rebalance;
mod replicas;
mod routes;
mod trace;
mod upload;
mod users;
mod vhosts;

use std::{net::SocketAddr, sync::Arc};

use axum::{
    Router,
    http::{HeaderValue, StatusCode, header},
    middleware::map_response,
    response::{IntoResponse, Response},
};
use tower_http::{csrf::CsrfLayer, normalize_path::NormalizePath};

use self::{
    auth::Logins,
    call::Call,
    error::{ApiError, ApiResult},
};
use super::Operator;

const CONTENT_SECURITY_POLICY: &str = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; \
    base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'";

/// The client's address. Each request must have one among its extensions.
#[derive(Clone, Copy)]
pub struct Peer(pub SocketAddr);

/// A callback for when a request has shown a valid login. Each request must have one among its extensions.
#[derive(Clone)]
pub struct OnLogin(pub Arc<dyn Fn() + Send + Sync>);

struct Shared {
    operator: Arc<Operator>,
    logins: Logins,
}

pub fn service(operator: Arc<Operator>) -> NormalizePath<Router> {
    let from_other_site =
        |_| ApiError::new(StatusCode::FORBIDDEN, "forbidden", "a page of another site sent this").into_response();
    let router = routes::all(operator.node.body_size_max)
        .fallback(console::file)
        .layer(CsrfLayer::new().with_rejection_response(from_other_site))
        .layer(map_response(add_security_headers))
        .with_state(Arc::new(Shared { operator, logins: Logins::default() }));
    NormalizePath::trim_trailing_slash(router)
}

/// Adds headers that keep a browser from running, framing or caching content that users have written.
async fn add_security_headers(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
