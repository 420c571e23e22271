//! Errors, as `{error, reason}`.

use std::fmt::Display;

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::json;

use crate::model::{Error, ErrorKind};

pub(super) type ApiResult = Result<Response, ApiError>;

pub(super) struct ApiError {
    pub(super) status: StatusCode,
    error: &'static str,
    reason: String,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, error: &'static str, reason: impl Display) -> Self {
        Self { status, error, reason: reason.to_string() }
    }

    pub(super) fn bad_request(reason: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", reason)
    }

    /// RabbitMQ answers 401, not 403, even to an authenticated user.
    pub(super) fn not_authorised(reason: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "not_authorised", reason)
    }

    /// The object that the path names does not exist. Tools match on these exact words.
    pub(super) fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "Object Not Found", "Not Found")
    }

    /// Tools match on these first words to tell a bad policy or parameter from other bad requests.
    pub(super) fn of_validation(self) -> Self {
        match self.status {
            StatusCode::BAD_REQUEST => Self { reason: format!("Validation failed: {}", self.reason), ..self },
            _ => self,
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(json!({ "error": self.error, "reason": self.reason }))).into_response()
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::AccessRefused => Self::not_authorised(error.detail()),
            ErrorKind::NotFound => Self::new(StatusCode::NOT_FOUND, "not_found", error.detail()),
            ErrorKind::Unavailable => Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", error.detail()),
            _ => Self::bad_request(error.detail()),
        }
    }
}

/// An `anyhow` error describes what is wrong with a request's body.
impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        Self::bad_request(format_args!("{error:#}"))
    }
}
