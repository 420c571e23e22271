//! Serves the console's files, which are part of the binary.

use axum::{
    http::{Method, Uri, header},
    response::IntoResponse,
};
use rust_embed::Embed;

use super::{ApiError, ApiResult};

#[derive(Embed)]
#[folder = "src/admin/console"]
struct Files;

pub(super) async fn file(method: Method, uri: Uri) -> ApiResult {
    let name = if uri.path() == "/" { Some("index.html") } else { uri.path().strip_prefix("/console/") };
    let file = name.filter(|_| method.is_safe()).and_then(Files::get).ok_or_else(ApiError::not_found)?;
    Ok(([(header::CONTENT_TYPE, file.metadata.mimetype().to_owned())], file.data).into_response())
}
