//! What the catalog is given at start-up: a first vhost, a first user, and the definitions files.

use std::{fs, io, path::Path, sync::Arc};

use anyhow::{Context, ensure};

use super::{Config, DefaultUser};
use crate::{
    admin::{Definitions, Import},
    audit::{Actor, AuditEvent, Class},
    catalog::{
        Catalog, Change, Command, DEFAULT_VHOST, GUEST, PasswordHash, Permission, Record, User, Vhost, VhostSpec,
    },
    model::Name,
};

/// Reads the file that the configuration names, or the JSON files of that folder in the order of their names.
pub(super) fn read_definitions(config: &Config) -> anyhow::Result<Vec<Definitions>> {
    let Some(path) = &config.definitions else { return Ok(Vec::new()) };
    if !path.is_dir() {
        return Ok(vec![read_file(path)?]);
    }
    let entries = fs::read_dir(path).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
    let mut entries = entries.with_context(|| format!("cannot read the folder {}", path.display()))?;
    // Kubernetes keeps its own copies of a mounted folder under hidden names, and so do editors.
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut files = Vec::new();
    for entry in entries {
        let file = entry.path();
        if file.extension().is_some_and(|it| it.eq_ignore_ascii_case("json")) && !file.is_dir() {
            files.push(read_file(&file)?.named(entry.file_name().display().to_string()));
        } else {
            tracing::warn!(path = ?file, "ignoring what is not a .json file in the folder of definitions");
        }
    }
    if files.is_empty() {
        tracing::warn!(folder = ?path, "the folder of definitions has no .json file");
    }
    Ok(files)
}

fn read_file(path: &Path) -> anyhow::Result<Definitions> {
    let definitions = fs::read(path).map_err(Into::into).and_then(|bytes| Definitions::parse(&bytes));
    definitions.with_context(|| format!("cannot read the definitions in {}", path.display()))
}

/// Tells the audit trail of the definitions, if there are any. Each start loads them again, so one event stands for all.
pub(super) fn event(config: &Config) -> Option<AuditEvent> {
    let event = AuditEvent::new("definitions.loaded", Class::Administration, &Actor::default()).unpublished();
    Some(event.text("path", &config.definitions.as_ref()?.to_string_lossy()))
}

#[derive(Default)]
pub(super) struct Seeded {
    /// These changes must be stored.
    pub(super) changes: Vec<Change>,
    /// These commands were applied. `definitions` is the one among them that loads the definitions file.
    pub(super) commands: Vec<Command>,
    pub(super) definitions: Option<Command>,
}

impl Seeded {
    fn apply(&mut self, command: Command, catalog: &mut Catalog) -> anyhow::Result<()> {
        catalog.apply(&command, &mut self.changes)?;
        self.commands.push(command);
        Ok(())
    }
}

/// After an error the catalog may be partly changed, so the caller must drop it.
pub(super) fn seed(catalog: &mut Catalog, definitions: Vec<Definitions>, config: &Config) -> anyhow::Result<Seeded> {
    let mut seeded = Seeded::default();
    let is_first_start = !catalog.has_users();
    for (policy, reach) in catalog.vhosts().flat_map(Vhost::policies_with_reach) {
        if let Some(warning) = policy.legacy_warning(reach) {
            tracing::warn!(vhost = ?policy.vhost, policy = ?policy.name, warning, "an earlier release stored this policy");
        }
    }
    let vhost = config.default_vhost.clone().unwrap_or_else(|| DEFAULT_VHOST.into());
    if config.default_vhost.is_some() && catalog.vhost(&vhost).is_err() {
        if is_first_start {
            replace_default_vhost(&vhost, catalog, &mut seeded)?;
        } else {
            tracing::warn!(?vhost, "--default-vhost counts only on a first start, and this folder has users");
        }
    }
    match &config.default_user {
        Some(DefaultUser { name, password }) if is_first_start => {
            if name.as_short() == GUEST {
                tracing::warn!(
                    "the first user is guest, who may log in only from loopback; name another for remote clients"
                );
            } else if password == GUEST {
                tracing::warn!(user = ?name, "the first user has RabbitMQ's default password, which everybody knows");
            }
            add_administrator(name, PasswordHash::of(password.as_bytes()), &vhost, catalog, &mut seeded)?;
        }
        Some(DefaultUser { name, .. }) if catalog.user(name.as_short()).is_none() => {
            tracing::warn!(user = ?name, "--default-user counts only on a first start, and this folder has users");
        }
        _ => {}
    }
    if let Some(path) = &config.definitions {
        let import = Import::at_start_up(definitions, catalog);
        import.log_built_in();
        let Import { commands, problems, not_honoured: ignored, .. } = import;
        ensure!(
            problems.is_empty(),
            "cannot use the definitions in {}, so nothing was changed:\n{}",
            path.display(),
            problems.join("\n")
        );
        // A cluster node adapts the command later, to the catalog that its cluster has when it joins.
        let command = Command::All(commands);
        seeded.apply(if catalog.cluster.is_none() { catalog.fit_start_up(command) } else { command }, catalog)?;
        seeded.definitions = seeded.commands.last().cloned();
        for definition in ignored {
            tracing::warn!(definition, "this part of the definitions has no effect");
        }
    }
    if !catalog.has_users() {
        add_guest(&vhost, catalog, &mut seeded)?;
    }
    Ok(seeded)
}

fn replace_default_vhost(name: &Name, catalog: &mut Catalog, seeded: &mut Seeded) -> anyhow::Result<()> {
    let record = |name| Record::Vhost(VhostSpec { name, defaults_to_quorum: false });
    let commands = vec![Command::Put(record(name.clone())), Command::Remove(record(DEFAULT_VHOST.into()))];
    seeded.apply(catalog.spare_existing(Command::All(commands)), catalog)
}

pub(super) fn add_guest(vhost: &Name, catalog: &mut Catalog, seeded: &mut Seeded) -> anyhow::Result<()> {
    add_administrator(&GUEST.into(), PasswordHash::of_public(GUEST.as_bytes()), vhost, catalog, seeded)
}

fn add_administrator(
    name: &Name,
    password: PasswordHash,
    vhost: &Name,
    catalog: &mut Catalog,
    seeded: &mut Seeded,
) -> anyhow::Result<()> {
    let administrator = User::new(name.clone(), password, vec!["administrator".into()]);
    let vhost = catalog.vhost(vhost).map(|vhost| vhost.name.clone());
    seeded.apply(Command::Put(Record::User(Arc::new(administrator))), catalog)?;
    if let Ok(vhost) = vhost {
        seeded.apply(Command::Put(Record::Permission(Permission::full(vhost, name.clone()))), catalog)?;
    }
    Ok(())
}
