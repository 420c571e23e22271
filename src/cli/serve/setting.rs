//! One setting as the user gave it, and its equivalent flags.

use std::{error::Error as _, ffi::OsString};

use anyhow::{Context, anyhow, bail, ensure};
use clap::{
    Arg, ArgAction, Command,
    builder::{BoolishValueParser, TypedValueParser},
};

pub(super) struct SuppliedSetting<'a> {
    pub setting: &'a Arg,
    /// Where the user wrote the setting. Errors start with this.
    pub origin: String,
    pub values: Vec<OsString>,
}

impl SuppliedSetting<'_> {
    /// Validates the values with `command`. No error quotes them, because one may be a password.
    pub fn check(&self, command: &Command) -> anyhow::Result<()> {
        let empty = self.values.iter().filter(|value| value.is_empty()).count();
        ensure!(
            empty < self.values.len(),
            "{}: the value is empty; leave the setting out to get its default",
            self.origin
        );
        ensure!(empty == 0, "{}: an item of the list is empty; is there a comma too many?", self.origin);
        let Err(error) = command.clone().try_get_matches_from(self.flags()?) else { return Ok(()) };
        let choices: Vec<_> = self.setting.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
        match error.source() {
            Some(cause) => bail!("{}: {cause}", self.origin),
            None if choices.is_empty() => bail!("{}: {}", self.origin, error.kind()),
            None => bail!("{}: expected one of: {}", self.origin, choices.join(", ")),
        }
    }

    pub fn flags(&self) -> anyhow::Result<Vec<OsString>> {
        let flag = format!("--{}", name(self.setting));
        let mut flags = Vec::new();
        for value in &self.values {
            if is_switch(self.setting) {
                let is_on = BoolishValueParser::new().parse_ref(&Command::default(), None, value);
                let is_on = is_on.map_err(|_| anyhow!("expected true or false")).context(self.origin.clone())?;
                if is_on {
                    flags.push(flag.clone().into());
                }
            } else {
                flags.push([flag.as_ref(), "=".as_ref(), value.as_os_str()].into_iter().collect());
            }
        }
        Ok(flags)
    }
}

/// The flag without its dashes, which is also the key in a file.
pub(super) fn name(setting: &Arg) -> &str {
    setting.get_long().expect("every setting has a long flag")
}

pub(super) fn is_switch(setting: &Arg) -> bool {
    matches!(setting.get_action(), ArgAction::SetTrue)
}

pub(super) fn is_list(setting: &Arg) -> bool {
    matches!(setting.get_action(), ArgAction::Append)
}

/// Splits the text of a variable or a TOML string into values. A list is separated by commas.
pub(super) fn split(setting: &Arg, text: OsString) -> Vec<OsString> {
    match text.to_str() {
        Some(text) if is_list(setting) => text.split(',').map(|value| value.trim().into()).collect(),
        _ => vec![text],
    }
}
