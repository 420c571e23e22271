//! The variables of RabbitMQ's container image, which count where no setting of shardmq's own is given.

use std::{env, ffi::OsString};

use anyhow::ensure;
use clap::Command;

use super::setting::{self, SuppliedSetting};
use crate::{catalog::GUEST, server::Config};

const USER: (&str, &str) = ("RABBITMQ_DEFAULT_USER", "default-user");
const PASSWORD: (&str, &str) = ("RABBITMQ_DEFAULT_PASS", "default-password");
const VHOST: (&str, &str) = ("RABBITMQ_DEFAULT_VHOST", "default-vhost");

/// Adds the settings that `supplied` lacks.
pub(super) fn fill_in<'a>(supplied: &mut Vec<SuppliedSetting<'a>>, command: &'a Command) -> anyhow::Result<()> {
    let is_missing = |name: &str| supplied.iter().all(|it| setting::name(it.setting) != name);
    // In the image, each half of the login is "guest" unless it is set. That never completes a login of our own.
    let names_login = [USER, PASSWORD].iter().all(|(_, name)| is_missing(name))
        && [USER, PASSWORD].iter().any(|(variable, _)| value_of(variable).is_some());
    // With definitions, RabbitMQ creates no first user. So there, a name alone has never been an open account.
    let omits_login = names_login && value_of(PASSWORD.0).is_none() && !is_missing("definitions");
    let missing: Vec<_> = [USER, PASSWORD, VHOST].into_iter().filter(|(_, name)| is_missing(name)).collect();
    for (variable, name) in missing {
        let value = value_of(variable);
        // Ignoring the file could give an administrator the password "guest".
        ensure!(
            value.is_some() || value_of(&format!("{variable}_FILE")).is_none(),
            "{variable}_FILE is not read, as in RabbitMQ's image\nhelp: set {variable}, or put {name} in a --config file"
        );
        let is_of_login = variable != VHOST.0;
        if is_of_login && omits_login {
            continue;
        }
        let Some(value) = value.or_else(|| (is_of_login && names_login).then(|| GUEST.into())) else { continue };
        let setting = command.get_arguments().find(|it| setting::name(it) == name).expect("serve has this setting");
        let from_image = SuppliedSetting { setting, origin: variable.into(), values: vec![value] };
        from_image.check(command)?;
        supplied.push(from_image);
    }
    Ok(())
}

pub(super) fn warn_of_unused_user(config: &Config) {
    if config.default_user.is_none() && value_of(USER.0).is_some() {
        tracing::warn!("ignoring {}: with --definitions, it needs {} too", USER.0, PASSWORD.0);
    }
}

/// As in the image, an empty variable counts as not set.
fn value_of(variable: &str) -> Option<OsString> {
    env::var_os(variable).filter(|value| !value.is_empty())
}
