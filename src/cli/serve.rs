//! `shardmq serve`

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    num::NonZeroU16,
    ops::RangeInclusive,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueEnum, builder::NonEmptyStringValueParser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ},
    iterator::Signals,
};

use super::logging::{self, LogFormat};
use crate::{
    amqp::ShortStr,
    model::Name,
    server::{Config, DefaultUser, Listen, Server, TlsFiles, memory_size},
    session::{Identity, Settings},
    store::SyncMode,
};

const DEFAULT_PORT: u16 = 5672;
const DEFAULT_TLS_PORT: u16 = 5671;
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
const SHARDS_MAX: u16 = 1024;
/// The broker needs about this much with no message at all.
const MEMORY_LIMIT_MIN: ByteSize = ByteSize::mib(16);

#[derive(Args)]
pub(super) struct Serve {
    /// Address to take AMQP connections on, such as 0.0.0.0:5672; may be repeated
    /// [default: port 5672 on 127.0.0.1 and ::1]
    #[arg(long, value_name = "ADDR", value_parser = |text: &str| parse_address(text, DEFAULT_PORT))]
    listen: Vec<SocketAddr>,

    /// Number of shards, each a thread that owns some of the queues [default: one for each CPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=i64::from(SHARDS_MAX)))]
    shards: Option<u16>,

    /// CPUs to pin the shards to, such as 0-3,8 [default: all that the process may use]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_cpu_range)]
    cpus: Vec<RangeInclusive<usize>>,

    /// Folder for the broker's data; it is created if need be
    #[arg(long, value_name = "DIR", default_value = "./shardmq-data")]
    data_dir: PathBuf,

    /// When a persistent message is confirmed
    #[arg(long, value_name = "MODE", default_value = "always")]
    sync: SyncChoice,

    /// Memory to stay within, such as 2GiB; backlogs move to disk long before it
    /// [default: 40% of the RAM or of the cgroup's limit]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<ByteSize>,

    /// Block publishers while the data folder's disk has less free space than this
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    disk_free_min: ByteSize,

    /// Close a channel that leaves a delivery unacknowledged for this long, such as 90s or 2h
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = parse_timeout)]
    consumer_timeout: Duration,

    /// JSON file of vhosts, users, permissions, exchanges, queues and bindings to add, as RabbitMQ exports it
    #[arg(long, value_name = "FILE")]
    definitions: Option<PathBuf>,

    /// Administrator to create in place of guest, on a first start
    #[arg(long, value_name = "NAME", env = "SHARDMQ_DEFAULT_USER", requires = "default_password", value_parser = parse_name)]
    default_user: Option<Name>,

    /// That user's password; the environment keeps it out of the process list
    #[arg(long, value_name = "PASSWORD", env = "SHARDMQ_DEFAULT_PASSWORD", hide_env_values = true, requires = "default_user", value_parser = NonEmptyStringValueParser::new())]
    default_password: Option<String>,

    #[command(flatten)]
    tls: TlsOptions,

    /// Product name to announce to clients; some, such as Celery, work properly only with rabbitmq
    #[arg(long, value_name = "PRODUCT", default_value = "rabbitmq")]
    announce: Product,

    /// Format of the log on standard error; RUST_LOG sets its level
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum Product {
    Rabbitmq,
    Shardmq,
}

#[derive(Clone, Copy, ValueEnum)]
enum SyncChoice {
    /// Once it is on the disk, so it survives a power cut
    Always,
    /// Once the operating system has it; it is on the disk within 200 ms
    Interval,
}

#[derive(Args)]
struct TlsOptions {
    /// Address to take AMQP over TLS on, such as 0.0.0.0:5671; may be repeated
    #[arg(long, value_name = "ADDR", requires_all = ["tls_cert", "tls_key"], value_parser = |text: &str| parse_address(text, DEFAULT_TLS_PORT))]
    tls_listen: Vec<SocketAddr>,

    /// PEM file with the broker's certificate chain; SIGHUP reads the TLS files again
    #[arg(long, value_name = "FILE", requires = "tls_listen")]
    tls_cert: Option<PathBuf>,

    /// PEM file with that certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_listen")]
    tls_key: Option<PathBuf>,

    /// PEM file with the authorities whose client certificates may log in with EXTERNAL
    #[arg(long, value_name = "FILE", requires = "tls_listen")]
    tls_client_ca: Option<PathBuf>,

    /// Refuse TLS clients that have no certificate
    #[arg(long, requires = "tls_client_ca")]
    tls_require_client_cert: bool,
}

impl TlsOptions {
    fn files(&self) -> Option<TlsFiles> {
        Some(TlsFiles {
            certificate: self.tls_cert.clone()?,
            key: self.tls_key.clone()?,
            client_authorities: self.tls_client_ca.clone(),
            requires_client_certificate: self.tls_require_client_cert,
        })
    }
}

impl Serve {
    pub(super) fn run(self) -> anyhow::Result<()> {
        logging::start(self.log_format)?;
        let config = self.config()?;
        raise_file_limit();
        let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).context("cannot watch for signals")?;
        // A file that reaches `ulimit -f` is then a failed write like any other, and not the end of the process.
        signal_hook::flag::register(SIGXFSZ, Arc::default()).context("cannot watch for signals")?;

        let stop_waiting = signals.handle();
        let server = Server::start(&config, move || stop_waiting.close())?;
        let list = |tls| server.addresses(tls).map(|address| address.to_string()).collect::<Vec<_>>().join(",");
        let (listen, tls_listen) = (list(false), config.tls.as_ref().map(|_| list(true)));
        tracing::info!(listen, tls_listen, shards = config.shards, version = env!("CARGO_PKG_VERSION"), "ready");

        for _ in signals.forever().take_while(|signal| *signal == SIGHUP) {
            match server.reload_certificates() {
                Some(Ok(())) => tracing::info!("reloaded the TLS certificates"),
                Some(Err(error)) => tracing::error!(error = format!("{error:#}"), "keeping the old TLS certificates"),
                None => tracing::info!("ignoring SIGHUP: there are no TLS certificates to reload"),
            }
        }
        tracing::info!("stopping");
        server.stop(SHUTDOWN_GRACE)
    }

    fn config(&self) -> anyhow::Result<Config> {
        let mut listen: Vec<_> =
            self.listen.iter().map(|&address| Listen { address, optional: false, tls: false }).collect();
        if listen.is_empty() {
            listen.push(Listen { address: (Ipv4Addr::LOCALHOST, DEFAULT_PORT).into(), optional: false, tls: false });
            listen.push(Listen { address: (Ipv6Addr::LOCALHOST, DEFAULT_PORT).into(), optional: true, tls: false });
        }
        listen.extend(self.tls.tls_listen.iter().map(|&address| Listen { address, optional: false, tls: true }));
        let cpus = self.cpus()?;
        let shards = self.shards.unwrap_or(cpus.len().min(SHARDS_MAX.into()) as u16);
        let identity = match self.announce {
            Product::Rabbitmq => Identity::RabbitMq,
            Product::Shardmq => Identity::Shardmq,
        };
        let sync = match self.sync {
            SyncChoice::Always => SyncMode::Always,
            SyncChoice::Interval => SyncMode::Interval,
        };
        let memory_limit = self.memory_limit.unwrap_or(ByteSize(memory_size() / 5 * 2).max(MEMORY_LIMIT_MIN));
        ensure!(
            memory_limit >= MEMORY_LIMIT_MIN,
            "--memory-limit is {memory_limit}, but must be at least {MEMORY_LIMIT_MIN}"
        );
        Ok(Config {
            listen,
            shards: NonZeroU16::new(shards).context("no CPU is usable")?,
            cpus,
            sessions: Settings { identity, consumer_timeout: self.consumer_timeout },
            tls: self.tls.files(),
            definitions: self.definitions.clone(),
            default_user: self
                .default_user
                .clone()
                .zip(self.default_password.clone())
                .map(|(name, password)| DefaultUser { name, password }),
            data_dir: self.data_dir.clone(),
            sync,
            memory_limit: memory_limit.0,
            disk_free_min: self.disk_free_min.0,
        })
    }

    fn cpus(&self) -> anyhow::Result<Vec<usize>> {
        if self.cpus.is_empty() {
            return shardmq_shards::usable_cpus().context("cannot find the usable CPUs");
        }
        let allowed = shardmq_shards::allowed_cpus().context("cannot find the usable CPUs")?;
        let mut cpus = Vec::new();
        for cpu in self.cpus.iter().cloned().flatten() {
            ensure!(allowed.contains(&cpu), "--cpus names CPU {cpu}, but this process may use only {allowed:?}");
            if !cpus.contains(&cpu) {
                cpus.push(cpu);
            }
        }
        Ok(cpus)
    }
}

/// Takes an address with or without a port, or a host name with a port.
fn parse_address(text: &str, default_port: u16) -> Result<SocketAddr, String> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok((address, default_port).into());
    }
    let expected = "expected an address such as 127.0.0.1:5672 or [::1]:5672";
    let addresses = text.to_socket_addrs().map_err(|error| format!("{error}; {expected}"))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| expected.into())
}

fn parse_timeout(text: &str) -> anyhow::Result<Duration> {
    let timeout = humantime::parse_duration(text)?;
    ensure!(!timeout.is_zero(), "it must be more than zero");
    Ok(timeout)
}

fn parse_name(text: &str) -> Result<Name, &'static str> {
    ShortStr::new(text.as_bytes()).filter(|name| !name.is_empty()).map(Name::from).ok_or("expected 1 to 255 bytes")
}

fn parse_cpu_range(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected CPU numbers and ranges, such as 0-3,8"),
    }
}

/// Each connection takes a descriptor, and the usual soft limit of 1,024 exists only for `select`.
fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
