//! Reads the configuration file. Errors give the line number and key, but never quote a line, which may hold a
//! password.

use std::{
    any::TypeId,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail, ensure};
use clap::{Arg, Command};
use toml::de::{DeTable, DeValue};

use super::setting::{self, SuppliedSetting};

/// The Jaro-Winkler similarity that a suggestion needs, where 1 means equal.
const SIMILARITY_MIN: f64 = 0.8;

/// Checks every key against `command`, including those that a flag or a variable will override.
pub(super) fn read<'a>(path: &Path, command: &'a Command) -> anyhow::Result<Vec<SuppliedSetting<'a>>> {
    let bytes = fs::read(path).with_context(|| format!("cannot read the configuration file {}", path.display()))?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let place = |offset: usize| format!("{}, line {}", path.display(), 1 + text[..offset].matches('\n').count());

    let table = DeTable::parse(&text).map_err(|error| {
        let offset = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
        let key = key_on_line(&text, offset, command).map(|key| format!(", {key}")).unwrap_or_default();
        anyhow!("{}{key}: not valid TOML: {}", place(offset), error.message())
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);

    let folder = path.parent().unwrap_or(path);
    let mut settings: Vec<SuppliedSetting> = Vec::new();
    for (key, value) in entries {
        let (place, key, value) = (place(key.span().start), key.get_ref(), value.get_ref());
        ensure!(!value.is_table(), "{place}: {key:?} is a table, but every key belongs at the top of the file");
        let setting =
            find(key, command).with_context(|| format!("{place}: unknown key {key:?}\n{}", help(key, command)))?;
        let origin = format!("{place}, {key}");
        ensure!(settings.iter().all(|earlier| earlier.setting != setting), "{origin}: it is set twice");
        let supplied =
            SuppliedSetting { values: values(setting, value, folder).context(origin.clone())?, setting, origin };
        supplied.check(command)?;
        settings.push(supplied);
    }
    Ok(settings)
}

fn find<'a>(key: &str, command: &'a Command) -> Option<&'a Arg> {
    command.get_arguments().find(|setting| setting::name(setting) == key.replace('_', "-"))
}

fn key_on_line<'a>(text: &'a str, offset: usize, command: &Command) -> Option<&'a str> {
    let line = &text[text[..offset].rfind('\n').map_or(0, |newline| newline + 1)..];
    line.split(['=', ':', '\n']).next().map(str::trim).filter(|key| find(key, command).is_some())
}

fn help(unknown: &str, command: &Command) -> String {
    let plain = unknown.to_lowercase().replace('_', "-");
    let plain = plain.trim_start_matches("shardmq").trim_start_matches('-');
    let scores = command.get_arguments().map(setting::name).map(|name| (strsim::jaro_winkler(plain, name), name));
    match scores.filter(|(score, _)| *score >= SIMILARITY_MIN).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, likely)) => format!("help: did you mean {likely}?"),
        None => "help: the keys are the flags that `shardmq serve --help` lists, except --config".into(),
    }
}

fn values(setting: &Arg, value: &DeValue, folder: &Path) -> anyhow::Result<Vec<OsString>> {
    let items = match value {
        DeValue::Array(items) if setting::is_list(setting) => items.iter().map(|item| item.get_ref()).collect(),
        single => vec![single],
    };
    let mut values = Vec::new();
    for item in items {
        values.extend(setting::split(setting, text_of(setting, item)?.into()));
    }
    if holds::<PathBuf>(setting) {
        for path in values.iter_mut().filter(|path| !path.is_empty()) {
            ensure!(!Path::new(path).starts_with("~"), "only a shell knows ~; write the whole path");
            *path = folder.join(&path).into();
        }
    }
    Ok(values)
}

/// Returns the value as it would be written after the flag.
fn text_of(setting: &Arg, value: &DeValue) -> anyhow::Result<String> {
    match value {
        DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => bail!("save the file as UTF-8"),
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Boolean(is_on) if setting::is_switch(setting) => Ok(is_on.to_string()),
        // As a password or a path, 1_000 or 0x10 would silently become other characters.
        DeValue::Integer(number) if !holds::<String>(setting) && !holds::<PathBuf>(setting) => {
            Ok(i128::from_str_radix(number.as_str(), number.radix())?.to_string())
        }
        _ if setting::is_switch(setting) => bail!("expected true or false"),
        _ => bail!("expected text in quotes, not a TOML {}", value.type_str()),
    }
}

fn holds<T: 'static>(setting: &Arg) -> bool {
    setting.get_value_parser().type_id() == TypeId::of::<T>()
}
