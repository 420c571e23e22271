//! A file that comes as the body of a request, or as part of a form.

use std::convert::Infallible;

use anyhow::Context;
use axum::http::header;
use bytes::Bytes;
use futures_util::stream;
use multer::Multipart;

use super::Call;

const FIELD: &str = "file";

/// Returns the form's field `file`, or the whole body if that is no form.
pub(super) async fn file(call: &Call) -> anyhow::Result<Bytes> {
    let content_type = call.headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let boundary = match multer::parse_boundary(content_type) {
        Err(multer::Error::NoMultipart | multer::Error::DecodeContentType(_)) => return Ok(call.body.clone()),
        boundary => boundary.context("cannot read the form")?,
    };
    let mut form = Multipart::new(stream::iter([Ok::<_, Infallible>(call.body.clone())]), boundary);
    let mut found = None;
    while let Some(field) = form.next_field().await.context("cannot read the form")? {
        if field.name() == Some(FIELD) {
            anyhow::ensure!(found.is_none(), "the form has the field '{FIELD}' twice; send one file at a time");
            found = Some(field.bytes().await.context("cannot read the form")?);
        }
    }
    found.with_context(|| format!("the form has no field '{FIELD}'"))
}
