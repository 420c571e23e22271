//! `shardmq serve`

mod cluster;
mod file;
mod options;
mod rabbitmq_variables;
mod setting;
mod sources;
mod sweeper;
mod values;

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use clap::{ArgMatches, Args, Command, FromArgMatches, error::ErrorKind};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ},
    iterator::Signals,
};

use self::options::Options;
use super::logging;
use crate::server::Server;

const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

/// Holds only the command line. The environment and the file are merged in later, to give [`Options`].
pub(super) struct Serve {
    flags: ArgMatches,
}

impl Serve {
    pub(super) fn run(self) -> anyhow::Result<()> {
        // A bad setting exits with 2 wherever it was given, as a bad flag does.
        let options: Options = sources::combine(&self.flags)
            .unwrap_or_else(|error| clap::Error::raw(ErrorKind::InvalidValue, format!("{error:#}\n")).exit());
        logging::start(options.log_format)?;
        sources::warn_of_misspelt_variables::<Options>();
        let config = options.config()?;
        rabbitmq_variables::warn_of_unused_user(&config);
        raise_file_limit();
        let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).context("cannot watch for signals")?;
        // With this handler, a file that reaches `ulimit -f` causes an ordinary write error instead of killing the
        // process.
        signal_hook::flag::register(SIGXFSZ, Arc::default()).context("cannot watch for signals")?;

        // This thread starts first, because nothing may fail once the server has taken over the data folder.
        sweeper::spawn(config.cluster.as_ref().map_or(u64::MAX, |_| config.memory_limit / 2))
            .context("cannot start a thread")?;
        let stop_waiting = signals.handle();
        let server = Server::start(&config, move || stop_waiting.close())?;
        let [listen, tls_listen, http, https] = ["amqp", "amqp/ssl", "http", "https"].map(|protocol| {
            server.addresses(protocol).map(|address| address.to_string()).reduce(|all, next| all + "," + &next)
        });
        tracing::info!(
            listen,
            tls_listen,
            http,
            https,
            shards = config.shards,
            version = env!("CARGO_PKG_VERSION"),
            "ready"
        );
        notify(NotifyState::Ready);
        sweeper::sweep_now();

        for _ in signals.forever().take_while(|signal| *signal == SIGHUP) {
            match server.reload_certificates() {
                Some(Ok(())) => tracing::info!("reloaded the TLS certificates"),
                Some(Err(error)) => tracing::error!(error = format!("{error:#}"), "keeping the old TLS certificates"),
                None => tracing::info!("ignoring SIGHUP: there are no TLS certificates to reload"),
            }
        }
        tracing::info!("stopping");
        notify(NotifyState::Stopping);
        server.stop(SHUTDOWN_GRACE)
    }
}

impl Args for Serve {
    fn augment_args(command: Command) -> Command {
        sources::add_flags::<Options>(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Serve {
    fn from_arg_matches(flags: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self { flags: flags.clone() })
    }

    fn update_from_arg_matches(&mut self, flags: &ArgMatches) -> Result<(), clap::Error> {
        self.flags = flags.clone();
        Ok(())
    }
}

/// Tells systemd, if it started this process.
fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot reach the service manager at NOTIFY_SOCKET");
    }
}

/// Each connection takes a descriptor, and the usual soft limit of 1,024 exists only for `select`.
pub(super) fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
