//! Keeps operators from locking everyone out of the HTTP API.

use std::collections::HashMap;

use super::{Catalog, Command, PasswordHash, Record, User};
use crate::model::{Error, ErrorKind, Name};

impl Catalog {
    /// Refuses a command after which no administrator could log in, unless none can now. Only the end result counts, so
    /// an import may replace one administrator with another in any order.
    pub fn check_keeps_administrator(&self, command: &Command) -> Result<(), Error> {
        let mut changed = HashMap::new();
        collect_changed_users(command, &mut changed);
        if changed.is_empty() || changed.values().any(|is_administrator| *is_administrator) {
            return Ok(());
        }
        let administrators = || self.users().filter(|user| can_administer(user)).map(|user| &user.name);
        if administrators().any(|name| !changed.contains_key(name)) {
            return Ok(());
        }
        let Some(name) = administrators().min() else { return Ok(()) };
        Err(ErrorKind::PreconditionFailed.because(format_args!(
            "this would leave no administrator who can log in: user '{name}' must keep its password and the tag \
             administrator until another user has both"
        )))
    }
}

/// The HTTP API takes no certificates, so an administrator needs a password.
fn can_administer(user: &User) -> bool {
    user.has_tag("administrator") && user.password != PasswordHash::None
}

/// Notes for each user that the command touches whether it can administer afterwards.
fn collect_changed_users<'a>(command: &'a Command, changed: &mut HashMap<&'a Name, bool>) {
    match command {
        Command::Put(Record::User(user)) => {
            changed.insert(&user.name, can_administer(user));
        }
        Command::Remove(Record::User(user)) => {
            changed.insert(&user.name, false);
        }
        Command::All(commands) => commands.iter().for_each(|command| collect_changed_users(command, changed)),
        _ => {}
    }
}
