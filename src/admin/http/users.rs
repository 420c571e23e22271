//! Lists, adds and deletes users.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::json;

use super::{
    ApiError, ApiResult, Call,
    call::{found, off_thread},
};
use crate::{
    admin::{
        definitions::{entries, export},
        json::{self, Text},
    },
    catalog::{Command, PasswordHash, Record, User},
};

pub(super) async fn list(call: Call) -> ApiResult {
    call.list(call.catalog.users().map(|user| export::user(user, &call.catalog)).collect()).await
}

pub(super) async fn without_permissions(call: Call) -> ApiResult {
    let users = call.catalog.users().filter(|user| call.catalog.vhosts().all(|it| it.grants_of(&user.name).is_err()));
    let rows = users.map(|user| export::user(user, &call.catalog)).collect();
    call.list(rows).await
}

pub(super) async fn show(call: Call) -> ApiResult {
    call.show(Some(export::user(call.named_user()?, &call.catalog)))
}

pub(super) async fn put(call: Call) -> ApiResult {
    let (mut fields, before) = (call.fields()?, call.named_user().ok().cloned());
    fields.insert("name".into(), call.part("user").into());
    let existed = before.is_some();
    call.put(Command::All(off_thread(move || entries::user(fields, before.as_deref())).await?), existed).await
}

pub(super) async fn delete(call: Call) -> ApiResult {
    call.change(Command::Remove(Record::User(call.named_user()?.clone()))).await
}

pub(super) async fn delete_many(call: Call) -> ApiResult {
    #[derive(Deserialize)]
    struct Request {
        users: Vec<Text>,
    }
    let Request { users } = json::read(call.fields()?)?;
    let users = users.iter().filter_map(|name| call.catalog.user(name.0.as_short()).cloned());
    let commands = users.map(|user| Command::Remove(Record::User(user))).collect();
    call.change(Command::All(commands)).await
}

/// The hash is in RabbitMQ's default format, so that it works as a `password_hash` with no `hashing_algorithm`.
pub(super) async fn hash_password(call: Call) -> ApiResult {
    let hash = PasswordHash::sha256(rand::random(), call.name("password").as_bytes());
    found(json!({ "ok": BASE64_STANDARD.encode(hash.as_bytes()) }))
}

impl Call {
    pub(super) fn named_user(&self) -> Result<&Arc<User>, ApiError> {
        self.catalog.user(self.name("user").as_short()).ok_or_else(ApiError::not_found)
    }
}
