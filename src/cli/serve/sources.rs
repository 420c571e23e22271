//! Combines flags, variables and a file, in that order of precedence.
//!
//! The winning value of each setting is written out as flags, and clap parses them together. So a clap struct is the
//! only declaration, and its defaults, parsers and `requires` hold for all three sources.

use std::{env, path::PathBuf};

use anyhow::anyhow;
use clap::{
    Arg, ArgMatches, Args, Command, arg,
    builder::Resettable,
    error::{ContextKind, ContextValue, ErrorKind},
    parser::ValueSource,
    value_parser,
};

use super::{
    file, rabbitmq_variables,
    setting::{self, SuppliedSetting},
};

const PREFIX: &str = "SHARDMQ_";
const CONFIG_VARIABLE: &str = "SHARDMQ_CONFIG";
const TYPO_DISTANCE_MAX: usize = 2;
const HELP: &str = "\
Each setting is also a variable, and a key of the --config file. The first of these wins:
  --memory-limit 2GiB
  SHARDMQ_MEMORY_LIMIT=2GiB
  memory-limit = \"2GiB\"";

pub(super) fn add_flags<T: Args>(command: Command) -> Command {
    let config =
        arg!(--config <FILE> "TOML file of settings").env(CONFIG_VARIABLE).value_parser(value_parser!(PathBuf));
    without_requirements(T::augment_args(command.arg(config))).after_help(HELP)
}

/// Takes the matches of a command that [`add_flags`] made.
pub(super) fn combine<T: Args>(flags: &ArgMatches) -> anyhow::Result<T> {
    let strict = declaration::<T>();
    let lenient = without_requirements(strict.clone());
    let mut in_file = match flags.get_one::<PathBuf>("config") {
        Some(path) => file::read(path, &lenient)?,
        None => Vec::new(),
    };

    let mut winners = Vec::new();
    for setting in lenient.get_arguments() {
        if let Some(supplied) = from_flag(setting, flags) {
            winners.push(supplied);
        } else if let Some(supplied) = from_variable(setting) {
            supplied.check(&lenient)?;
            winners.push(supplied);
        } else {
            winners.extend(in_file.extract_if(.., |supplied| supplied.setting == setting));
        }
    }
    rabbitmq_variables::fill_in(&mut winners, &lenient)?;

    let words = winners.iter().map(SuppliedSetting::flags).collect::<anyhow::Result<Vec<_>>>()?.concat();
    let matches = strict.clone().try_get_matches_from(words).map_err(|error| explain(&error, &winners, &strict))?;
    Ok(T::from_arg_matches(&matches)?)
}

/// Other variables with the prefix are not errors, because Kubernetes sets SHARDMQ_PORT and more for a service of that
/// name.
pub(super) fn warn_of_misspelt_variables<T: Args>() {
    let known: Vec<_> = declaration::<T>().get_arguments().map(variable).chain([CONFIG_VARIABLE.into()]).collect();
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with(PREFIX) && !known.contains(name)) {
        // Two edits would turn SHARDMQ_IO into any short name.
        let distance_max = |known: &str| TYPO_DISTANCE_MAX.min(known.len() - PREFIX.len() - 1);
        if let Some(likely) = known.iter().find(|known| strsim::osa_distance(&name, known) <= distance_max(known)) {
            tracing::warn!(variable = name, likely, "ignoring a variable that looks like a misspelt setting");
        }
    }
}

fn declaration<T: Args>() -> Command {
    T::augment_args(Command::new("serve").no_binary_name(true))
}

/// Drops `requires`, so that one source can be checked alone: a required setting may come from another source.
fn without_requirements(command: Command) -> Command {
    command.mut_args(|setting| setting.requires(Resettable::Reset))
}

fn variable(setting: &Arg) -> String {
    format!("{PREFIX}{}", setting::name(setting).to_uppercase().replace('-', "_"))
}

fn from_flag<'a>(setting: &'a Arg, flags: &ArgMatches) -> Option<SuppliedSetting<'a>> {
    let id = setting.get_id().as_str();
    let values = flags.get_raw(id).filter(|_| flags.value_source(id) == Some(ValueSource::CommandLine))?;
    Some(SuppliedSetting {
        setting,
        origin: format!("--{}", setting::name(setting)),
        values: values.map(Into::into).collect(),
    })
}

fn from_variable(setting: &Arg) -> Option<SuppliedSetting<'_>> {
    let origin = variable(setting);
    let values = setting::split(setting, env::var_os(&origin)?);
    Some(SuppliedSetting { setting, origin, values })
}

/// Clap says which setting is missing but not which one requires it, so each setting is tried alone.
fn explain(error: &clap::Error, winners: &[SuppliedSetting], strict: &Command) -> anyhow::Error {
    let missing = missing_flags(error);
    let blame = |supplied: &SuppliedSetting| {
        let alone = strict.clone().try_get_matches_from(supplied.flags().ok()?).err()?;
        let wanted = missing_flags(&alone).iter().find(|flag| missing.contains(flag))?;
        Some(anyhow!("{}: this also needs {wanted}, as a flag, a variable or a key", supplied.origin))
    };
    winners.iter().find_map(blame).unwrap_or_else(|| anyhow!("{}", error.to_string().trim_start_matches("error: ")))
}

fn missing_flags(error: &clap::Error) -> &[String] {
    match (error.kind(), error.get(ContextKind::InvalidArg)) {
        (ErrorKind::MissingRequiredArgument, Some(ContextValue::Strings(flags))) => flags,
        _ => &[],
    }
}
