//! Filters, sorts and pages a list, and picks its columns.

use std::{cmp::Ordering, convert::Infallible, iter};

use axum::{
    body::Body,
    http::{StatusCode, header},
    response::IntoResponse,
};
use futures_util::{StreamExt, stream};
use serde_json::{Value as Json, json};

use super::{
    ApiError, ApiResult, Call,
    call::{found, off_thread},
};
use crate::{amqp::ShortStr, catalog::Pattern};

const PAGE_SIZE_MAX: usize = 500;
/// Rows become JSON only as the client takes them, this many at a time.
const ROWS_PER_CHUNK: usize = 64;

pub(super) trait Row: Send + 'static {
    fn json(&self) -> Json;

    /// `path` may have dots. Long lists override this to return common fields without building the whole row.
    fn field(&self, path: &str) -> Json {
        field_of(&self.json(), path).clone()
    }

    /// The `name` filter also keeps a row if it matches one of these.
    fn other_names(&self) -> Vec<String> {
        Vec::new()
    }
}

impl Row for Json {
    fn json(&self) -> Json {
        self.clone()
    }

    fn field(&self, path: &str) -> Json {
        field_of(self, path).clone()
    }
}

pub(super) fn field_of<'a>(row: &'a Json, path: &str) -> &'a Json {
    path.split('.').fold(row, |json, name| &json[name])
}

impl Call {
    pub(super) async fn list<Item: Row>(&self, rows: Vec<Item>) -> ApiResult {
        let (total_count, filter, is_reversed) = (rows.len(), self.filter()?, self.flag("sort_reverse"));
        let (order, columns): (Option<String>, Option<String>) = (self.option("sort")?, self.option("columns")?);
        let mut rows = off_thread(move || select(rows, filter.as_ref(), order.as_deref(), is_reversed)).await;

        let (mut start, mut end) = ("[".to_owned(), "]");
        if let Some((page, page_size)) = self.page()? {
            let (filtered_count, skipped) = (rows.len(), (page - 1).saturating_mul(page_size));
            if page > 1 && skipped >= filtered_count {
                let reason =
                    format_args!("Page out of range, page: {page} page size: {page_size}, len: {filtered_count}");
                return Err(ApiError::new(StatusCode::BAD_REQUEST, "page_out_of_range", reason));
            }
            rows = rows.into_iter().skip(skipped).take(page_size).collect();
            let head = json!({
                "filtered_count": filtered_count,
                "item_count": rows.len(),
                "page": page,
                "page_count": filtered_count.div_ceil(page_size),
                "page_size": page_size,
                "total_count": total_count,
            });
            start = format!("{},\"items\":[", head.to_string().trim_end_matches('}'));
            end = "]}";
        }

        let mut rows = rows.into_iter().enumerate();
        let chunks = iter::from_fn(move || {
            let text = |(index, row): (usize, Item)| {
                format!("{}{}", if index == 0 { "" } else { "," }, pick(row.json(), columns.as_deref()))
            };
            Some(rows.by_ref().take(ROWS_PER_CHUNK).map(text).collect::<String>()).filter(|chunk| !chunk.is_empty())
        });
        let body = stream::iter(iter::once(start).chain(chunks).chain([end.into()])).then(|chunk| async {
            tokio::task::yield_now().await;
            Ok::<_, Infallible>(chunk)
        });
        Ok(([(header::CONTENT_TYPE, "application/json")], Body::from_stream(body)).into_response())
    }

    /// Responds with one object, or with 404 if there is none.
    pub(super) fn show(&self, row: Option<Json>) -> ApiResult {
        found(pick(row.ok_or_else(ApiError::not_found)?, self.option::<String>("columns")?.as_deref()))
    }

    fn filter(&self) -> Result<Option<Pattern>, ApiError> {
        let Some(name) = self.option::<String>("name")? else { return Ok(None) };
        let pattern = if self.flag("use_regex") { name.as_str().into() } else { Pattern::escape(&name) };
        let pattern = format!("(?i){pattern}");
        Pattern::check_limits(&pattern)?;
        Ok(Some(Pattern::new(&pattern)?))
    }

    fn page(&self) -> Result<Option<(usize, usize)>, ApiError> {
        match (self.option("page")?, self.option("page_size")?.unwrap_or(100)) {
            (None, _) => Ok(None),
            (Some(page @ 1..), size @ 1..=PAGE_SIZE_MAX) => Ok(Some((page, size))),
            _ => {
                let reason = format_args!("page starts at 1, and page_size goes from 1 to {PAGE_SIZE_MAX}");
                Err(ApiError::new(StatusCode::BAD_REQUEST, "invalid_pagination_parameters", reason))
            }
        }
    }
}

fn select<Item: Row>(rows: Vec<Item>, filter: Option<&Pattern>, order: Option<&str>, is_reversed: bool) -> Vec<Item> {
    let keys = rows.iter().enumerate().filter_map(|(index, row)| {
        let name = row.field("name");
        let is_kept = filter.is_none_or(|filter| {
            let matches = |name: &str| filter.matches(ShortStr::truncated(name));
            matches(name.as_str().unwrap_or_default()) || row.other_names().iter().any(|name| matches(name))
        });
        is_kept.then(|| ([order.map_or(Json::Null, |path| row.field(path)), row.field("vhost"), name], index))
    });
    let mut keys: Vec<_> = keys.collect();
    keys.sort_by(|(a, _), (b, _)| {
        a.iter().zip(b).fold(Ordering::Equal, |order, (a, b)| order.then_with(|| compare(a, b)))
    });
    if is_reversed {
        keys.reverse();
    }
    let mut rows: Vec<_> = rows.into_iter().map(Some).collect();
    keys.into_iter().filter_map(|(_, index)| rows[index].take()).collect()
}

fn compare(a: &Json, b: &Json) -> Ordering {
    let number = |json: &Json| json.as_f64().or(json.as_bool().map(f64::from)).unwrap_or(f64::NEG_INFINITY);
    number(a).total_cmp(&number(b)).then_with(|| a.as_str().cmp(&b.as_str()))
}

fn pick(row: Json, columns: Option<&str>) -> Json {
    match columns {
        Some(columns) => pick_paths(row, &columns.split(',').map(str::trim).collect::<Vec<_>>()),
        None => row,
    }
}

fn pick_paths(json: Json, paths: &[&str]) -> Json {
    let Json::Object(fields) = json else { return json };
    let picked = fields.into_iter().filter_map(|(name, value)| {
        if paths.contains(&name.as_str()) {
            return Some((name, value));
        }
        let inner: Vec<_> = paths.iter().filter_map(|path| path.strip_prefix(&name)?.strip_prefix('.')).collect();
        (!inner.is_empty()).then(|| (name, pick_paths(value, &inner)))
    });
    picked.collect()
}
