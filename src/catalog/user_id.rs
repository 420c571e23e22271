//! Tells a user from an earlier one of the same name, so that a deleted user's logins end even if a shard or a node
//! never sees the catalog without that name.

use std::sync::Arc;

use super::{Catalog, Record, User};
use crate::model::{Error, ErrorKind, FeatureLevel, Name};

/// An id is the catalog's access revision when the user was created. Every deletion raises that revision.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum UserId {
    /// Only this process knows the id. The user was loaded from disk, or created at a feature level whose snapshots
    /// carry no ids.
    Local(u64),
    /// Every node has the same id, and snapshots carry it.
    Agreed(u64),
}

impl Default for UserId {
    fn default() -> Self {
        Self::Local(0)
    }
}

impl Catalog {
    /// Returns the current version of the user who logged in as `earlier`.
    pub fn same_user(&self, earlier: &User) -> Result<&Arc<User>, Error> {
        let user = self.users.get(&earlier.name).filter(|user| user.id == earlier.id);
        user.ok_or_else(|| ErrorKind::NotAllowed.because(format_args!("user '{}' is deleted", earlier.name)))
    }

    pub(super) fn restore_user(&mut self, user: &User) {
        let id = self.users.get(&user.name).map_or(UserId::Local(self.access_revision), |before| before.id);
        self.open_quotas(super::Limit::OF_USERS, &user.name);
        self.users.insert(user.name.clone(), Arc::new(user.with_id(id)));
    }

    pub(super) fn put_user(&mut self, user: &User) {
        let is_new = self.users.get(&user.name).is_none();
        self.restore_user(user);
        // Snapshots contain the revision, so it must rise exactly as it does on the node with the oldest release.
        if self.feature_level() < FeatureLevel::SAFE_DEFAULTS {
            return;
        }
        if is_new {
            self.set_user_id(&user.name, UserId::Agreed(self.access_revision));
        } else {
            // Open connections must notice a change of tags.
            self.access_revision += 1;
        }
    }

    pub(super) fn set_user_id(&mut self, name: &Name, id: UserId) {
        if let Some(user) = self.users.get_mut(name) {
            *user = Arc::new(user.with_id(id));
        }
    }

    pub(super) fn user_id_records(&self) -> impl Iterator<Item = Record> {
        self.users().filter_map(|user| match user.id {
            UserId::Agreed(revision) => Some(Record::UserId { user: user.name.clone(), revision }),
            UserId::Local(_) => None,
        })
    }

    /// Carries ids over from `earlier` to the catalog that replaces it from a snapshot. A user without an agreed id
    /// counts as the same one only if the password is unchanged.
    pub(super) fn keep_user_ids_of(&mut self, earlier: &Self) {
        let without_id: Vec<_> = self.users().filter(|user| matches!(user.id, UserId::Local(_))).cloned().collect();
        for user in without_id {
            let id = match earlier.users.get(&user.name) {
                Some(before) if matches!(before.id, UserId::Local(_)) && before.password == user.password => before.id,
                _ => UserId::Local(self.access_revision),
            };
            self.set_user_id(&user.name, id);
        }
    }
}
