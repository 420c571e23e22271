//! What the catalog is given at start-up: the definitions file, and a first user.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, ensure};

use super::{Config, DefaultUser};
use crate::{
    admin::{Definitions, Import},
    catalog::{Catalog, Change, Command, DEFAULT_VHOST, GUEST, PasswordHash, Permission, Record, User, Vhost},
    model::Name,
};

pub(super) fn read_definitions(path: &Path) -> anyhow::Result<Definitions> {
    let definitions = fs::read(path).map_err(Into::into).and_then(|bytes| Definitions::parse(&bytes));
    definitions.with_context(|| format!("cannot read the definitions in {}", path.display()))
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
pub(super) fn seed(catalog: &mut Catalog, definitions: Option<Definitions>, config: &Config) -> anyhow::Result<Seeded> {
    let mut seeded = Seeded::default();
    let is_first_start = !catalog.has_users();
    for (policy, reach) in catalog.vhosts().flat_map(Vhost::policies_with_reach) {
        if let Some(warning) = policy.legacy_warning(reach) {
            tracing::warn!(vhost = ?policy.vhost, policy = ?policy.name, warning, "an earlier release stored this policy");
        }
    }
    match &config.default_user {
        Some(DefaultUser { name, password }) if is_first_start => {
            add_administrator(name, PasswordHash::of(password.as_bytes()), catalog, &mut seeded)?;
        }
        Some(DefaultUser { name, .. }) if catalog.user(name.as_short()).is_none() => {
            tracing::warn!(user = ?name, "--default-user counts only on a first start, and this folder has users");
        }
        _ => {}
    }
    if let Some((definitions, path)) = definitions.zip(config.definitions.as_ref()) {
        let import = definitions.dry_run(catalog, None);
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
        add_guest(catalog, &mut seeded)?;
    }
    Ok(seeded)
}

pub(super) fn add_guest(catalog: &mut Catalog, seeded: &mut Seeded) -> anyhow::Result<()> {
    add_administrator(&GUEST.into(), PasswordHash::of_public(GUEST.as_bytes()), catalog, seeded)
}

fn add_administrator(
    name: &Name,
    password: PasswordHash,
    catalog: &mut Catalog,
    seeded: &mut Seeded,
) -> anyhow::Result<()> {
    let administrator = User::new(name.clone(), password, vec!["administrator".into()]);
    let vhost = catalog.vhost(&DEFAULT_VHOST.into()).map(|vhost| vhost.name.clone());
    seeded.apply(Command::Put(Record::User(Arc::new(administrator))), catalog)?;
    if let Ok(vhost) = vhost {
        seeded.apply(Command::Put(Record::Permission(Permission::full(vhost, name.clone()))), catalog)?;
    }
    Ok(())
}
