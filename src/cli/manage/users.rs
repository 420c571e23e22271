//! `shardmq users`

use std::path::PathBuf;

use anyhow::{Context as _, ensure};
use clap::{Args, Subcommand};
use serde_json::json;
use ureq::http::StatusCode;

use super::{
    Run,
    api::{self, Request},
    context::Context,
    limits::UserLimits,
    listing::Listed,
    output::{self, Column},
    terminal,
};
use crate::{
    amqp::ShortStr,
    server::{DataDir, order_administrator_reset},
};

pub(super) const EXAMPLES: &str = "\
Examples:
  shardmq users add ops --tag administrator
  shardmq users add app < password.txt
  shardmq users grant app --vhost shop --configure '^app\\.'";

const PERMISSIONS: &[Column] = &[("vhost", "vhost"), ("configure", "configure"), ("write", "write"), ("read", "read")];

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// Show what a user may do in each vhost
    Show { user: String },
    /// Create a user. The password is asked for, or read from standard input
    Add {
        user: String,
        /// administrator, monitoring, policymaker, management or impersonator. May be repeated
        #[arg(long = "tag", value_name = "TAG", value_delimiter = ',')]
        tags: Vec<String>,
        /// Give it no password, so that only a client certificate logs in
        #[arg(long)]
        no_password: bool,
    },
    /// Change a user's password. It is asked for, or read from standard input
    Password { user: String },
    /// Replace a user's tags
    Tags {
        user: String,
        /// administrator, monitoring, policymaker, management or impersonator
        #[arg(value_delimiter = ',', required_unless_present = "none")]
        tags: Vec<String>,
        /// Take all its tags away
        #[arg(long, conflicts_with = "tags")]
        none: bool,
    },
    /// Let a user into a vhost, replacing its permissions there
    Grant {
        #[command(flatten)]
        access: Access,
        /// The names that it may declare and delete; '' for none
        #[arg(long, value_name = "REGEX", default_value = ".*")]
        configure: String,
        /// The names that it may publish and bind to; '' for none
        #[arg(long, value_name = "REGEX", default_value = ".*")]
        write: String,
        /// The names that it may consume, purge and bind from; '' for none
        #[arg(long, value_name = "REGEX", default_value = ".*")]
        read: String,
    },
    /// Shut a user out of a vhost
    Revoke(Access),
    /// Show a user's limits, after changing those that are given
    Limits(UserLimits),
    /// Delete a user and its permissions
    Delete { user: String },
    /// Make a user an administrator with a new password, in the data folder of a stopped broker. It needs no login
    ResetAdministrator {
        /// It is created if it does not exist
        user: String,
        /// The data folder of a stopped broker, or of one stopped node of a cluster
        #[arg(long, value_name = "DIR")]
        data_dir: PathBuf,
    },
}

#[derive(Args)]
pub(in crate::cli) struct Access {
    user: String,

    /// The virtual host
    #[arg(long, value_name = "NAME", default_value = "/")]
    vhost: String,
}

impl Listed for Verb {
    const NOUN: &str = "users";
    const COLUMNS: &[Column] = &[("name", "name"), ("tags", "tags"), ("limits", "limits")];
}

impl Run for Verb {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        let named = |name: &str| context.global("user", Self::NOUN, name);
        match self {
            Self::Show { user } => {
                let user = named(&user);
                let tags = user.get()?["tags"].take();
                let permissions = user.request.join(["permissions"]).list()?;
                let table = output::table(PERMISSIONS, &permissions, "no permissions");
                let shown = json!({ "tags": tags, "permissions": permissions });
                context.print(&shown, || format!("Tags  {}\n\n{table}", output::text(&tags)))
            }
            Self::Add { user: name, tags, no_password } => {
                let user = named(&name);
                // The API would silently replace an existing user.
                ensure!(user.find()?.is_none(), "{user} already exists\nhelp: see `shardmq users password` and `tags`");
                let body = if no_password {
                    json!({ "password_hash": "", "tags": tags })
                } else {
                    json!({ "password": terminal::new_password(&name)?, "tags": tags })
                };
                user.put("add", &body)?;
                context.done(&format!("added {user}; `shardmq users grant` lets it into a vhost"))
            }
            Self::Password { user: name } => {
                let user = named(&name);
                let tags = user.get()?["tags"].take();
                let password = terminal::new_password(&name)?;
                // This comes first, because the password may be the one that this command logs in with.
                let open = context.api.at("connections").join(["username", &name]).list()?.len();
                user.put("change", &json!({ "password": password, "tags": tags }))?;
                context.done(&format!("changed the password of {user}{}", note_on_connections(open)))
            }
            Self::Tags { user, tags, none: _ } => {
                let user = named(&user);
                // The existing hash is sent back, because the API clears a password that is omitted.
                let mut body = user.get()?;
                body["tags"] = json!(tags);
                user.put("change", &body)?;
                context.done(&format!("{user} now has the tags {tags:?}"))
            }
            Self::Grant { access, configure, write, read } => {
                let (permissions, description) = access.permissions(context)?;
                let granted = permissions.put(&json!({ "configure": configure, "write": write, "read": read }));
                granted.with_context(|| format!("cannot set the {description}"))?;
                context.done(&format!("set the {description}"))
            }
            Self::Revoke(access) => {
                let (permissions, description) = access.permissions(context)?;
                api::none_on_status(&[StatusCode::NOT_FOUND], permissions.get())?.with_context(|| {
                    format!("there are no {description}\nhelp: `shardmq users show` lists a user's permissions")
                })?;
                context.confirm(&format!("revoke the {description}"))?;
                permissions.delete().with_context(|| format!("cannot revoke the {description}"))?;
                context.done(&format!("revoked the {description}"))
            }
            Self::Limits(limits) => limits.run(context),
            Self::Delete { user } => context.delete(&named(&user), |_| " with its permissions".into()),
            Self::ResetAdministrator { user, data_dir } => {
                let name = ShortStr::new(user.as_bytes()).filter(|name| !name.is_empty());
                let name = name.context("a user's name has 1 to 255 bytes")?;
                ensure!(!user.contains(':'), "a name with a colon cannot log in to the HTTP API");
                let folder = DataDir::open(&data_dir)?;
                order_administrator_reset(&folder, name.into(), &terminal::new_password(&user)?)?;
                context
                    .done(&format!("{} will be an administrator with that password from the next start", named(&user)))
            }
        }
    }
}

impl Access {
    fn permissions<'a>(&self, context: &'a Context) -> anyhow::Result<(Request<'a>, String)> {
        let (user, vhost) =
            (context.global("user", "users", &self.user), context.global("vhost", "vhosts", &self.vhost));
        user.get()?;
        vhost.get()?;
        Ok((
            context.api.at("permissions").join([&*self.vhost, &self.user]),
            format!("permissions of {user} in {vhost}"),
        ))
    }
}

/// A password is checked only at login, so changing it closes no connection.
fn note_on_connections(open: usize) -> String {
    if open == 0 {
        return String::new();
    }
    let connections = output::count(open as u64, "connection");
    format!(", which leaves {connections} open; see `shardmq connections close --user`")
}
