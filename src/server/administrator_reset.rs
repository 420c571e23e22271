//! Gives a user a new password and the tag `administrator`, for an operator who can no longer log in.
//!
//! The reset waits in a file of the data folder until the next start. A node's catalog is a Raft log that must not be
//! edited, so the node has to propose the change itself, when it joins its cluster.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, fchown},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, bail};

use super::DataDir;
use crate::{
    audit::{Actor, AuditEvent, Class},
    catalog::{Catalog, Command, PasswordHash, Record, User},
    model::Name,
    store::Disk,
};

const FILE: &str = "administrator-reset";
const ADMINISTRATOR: &str = "administrator";

/// Replaces any earlier reset that still waits.
pub fn order_administrator_reset(folder: &DataDir, name: Name, password: &str) -> anyhow::Result<()> {
    let user = User::new(name, PasswordHash::of(password.as_bytes()), Vec::new());
    write(folder, &Record::User(Arc::new(user)).encode())
        .with_context(|| format!("cannot write to {}", folder.path().display()))
}

/// Returns the command for the reset that waits, if one does. An existing user keeps its other tags.
pub(super) fn command(folder: &Path, catalog: &Catalog) -> anyhow::Result<Option<Command>> {
    let Some(reset) = read(folder)? else { return Ok(None) };
    let mut tags = catalog.user(reset.name.as_short()).map(|user| user.tags.clone()).unwrap_or_default();
    if !tags.iter().any(|tag| tag == ADMINISTRATOR) {
        tags.push(ADMINISTRATOR.into());
    }
    Ok(Some(Command::Put(Record::User(Arc::new(User::new(reset.name.clone(), reset.password.clone(), tags))))))
}

/// Describes the reset that waits, if one does.
pub(super) fn event(folder: &DataDir) -> anyhow::Result<Option<AuditEvent>> {
    let event = AuditEvent::new("user.reset", Class::Administration, &Actor::default()).unpublished();
    Ok(read(folder.path())?.map(|reset| event.name("name", &reset.name)))
}

/// Call it before anybody can change the user again, or a later start would undo that change.
pub(super) fn remove(folder: &DataDir) -> anyhow::Result<()> {
    let path = folder.path().join(FILE);
    fs::remove_file(&path).and_then(|()| folder.sync_folder("")).with_context(|| {
        format!("cannot remove {}, so the next start would reset the administrator again", path.display())
    })
}

fn read(folder: &Path) -> anyhow::Result<Option<Arc<User>>> {
    let path = folder.join(FILE);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    match Record::decode(&bytes) {
        Ok(Record::User(user)) => Ok(Some(user)),
        _ => bail!("{} is damaged\nhelp: run `shardmq users reset-administrator` again, or remove it", path.display()),
    }
}

fn write(folder: &DataDir, bytes: &[u8]) -> io::Result<()> {
    let path = folder.path().join(FILE);
    let unfinished = path.with_extension("unfinished");
    // What has that name may be a link to another file, or readable by others. If it stays, the next step fails.
    fs::remove_file(&unfinished).ok();
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&unfinished)?;
    // The command is often run as root, and the broker's own user must be able to read the file.
    if file.metadata()?.uid() == 0 {
        fchown(&file, Some(fs::metadata(folder.path())?.uid()), None)?;
    }
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(unfinished, path)?;
    folder.sync_folder("")
}
