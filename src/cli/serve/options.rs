//! The settings of `serve`. Each field here is a flag, a variable and a key of the configuration file.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    num::NonZeroU16,
    ops::RangeInclusive,
    path::PathBuf,
};

use anyhow::Context;
use bytesize::ByteSize;
use clap::{ArgGroup, Args, ValueEnum, builder::NonEmptyStringValueParser};
use ipnet::IpNet;

use super::{
    cluster::ClusterOptions,
    values::{
        MEMORY_LIMIT_MIN, parse_address, parse_cpu_range, parse_memory_limit, parse_message_size, parse_name,
        parse_network, parse_size, parse_timeout,
    },
};
use crate::{
    cli::{io_choice::IoChoice, logging::LogFormat},
    model::Name,
    protocol::amqp091::{DEFAULT_BODY_SIZE_MAX, Identity, Settings},
    server::{Config, DefaultUser, Listen, TlsFiles, memory_size},
    store::SyncMode,
};

const DEFAULT_PORT: u16 = 5672;
const DEFAULT_TLS_PORT: u16 = 5671;
const DEFAULT_HTTP_PORT: u16 = 15672;
const DEFAULT_HTTPS_PORT: u16 = 15671;
const SHARDS_MAX: u16 = 1024;
/// A large message is in memory several times while it is received, journalled and delivered.
const MEMORY_PER_MESSAGE_BYTE: u64 = 8;

#[derive(Args)]
pub(super) struct Options {
    /// Address to take AMQP connections on, such as 0.0.0.0:5672; may be repeated
    /// [default: port 5672 on 127.0.0.1 and ::1]
    #[arg(long, value_name = "ADDR", value_parser = |text: &str| parse_address(text, DEFAULT_PORT))]
    listen: Vec<SocketAddr>,

    /// Address for the HTTP API, the console and the metrics, or `off` [default: 127.0.0.1:15672, if it is free]
    #[arg(long, value_name = "ADDR", value_parser = parse_http)]
    http: Option<HttpChoice>,

    /// Number of shards, each a thread that owns some of the queues [default: one for each CPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=i64::from(SHARDS_MAX)))]
    shards: Option<u16>,

    /// CPUs to pin the shards to, such as 0-3,8 [default: all that the process may use]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_cpu_range)]
    cpus: Vec<RangeInclusive<usize>>,

    /// How the shards wait for their sockets
    #[arg(long, value_name = "DRIVER", default_value = "auto")]
    io: IoChoice,

    /// Keep each connection on the shard that accepted it; by default it moves to its queue's shard, or to a less busy one
    #[arg(long)]
    pin_connections: bool,

    /// Folder for the broker's data; it is created if need be
    #[arg(long, value_name = "DIR", default_value = "./shardmq-data")]
    data_dir: PathBuf,

    /// When a persistent message is confirmed
    #[arg(long, value_name = "MODE", default_value = "always")]
    sync: SyncChoice,

    /// Memory to stay within, such as 2GiB; backlogs move to disk long before it
    /// [default: 40% of the RAM or of the cgroup's limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory_limit)]
    memory_limit: Option<ByteSize>,

    /// Block publishers while the data folder's disk has less free space than this
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = parse_size)]
    disk_free_min: ByteSize,

    /// Refuse a message whose body is larger than this, which may be up to 128MiB
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = parse_message_size)]
    max_message_size: ByteSize,

    /// Close a channel that leaves a delivery unacknowledged for this long, such as 90s or 2h
    #[arg(long, value_name = "DURATION", default_value_t = Settings::default().consumer_timeout.into(), value_parser = parse_timeout)]
    consumer_timeout: humantime::Duration,

    /// JSON file of vhosts, users, policies, exchanges, queues and so on to add, as RabbitMQ exports it, or a folder of them
    #[arg(long, value_name = "PATH")]
    definitions: Option<PathBuf>,

    /// Administrator to create in place of guest, on a first start
    #[arg(long, value_name = "NAME", requires = "default_password", value_parser = parse_name)]
    default_user: Option<Name>,

    /// That user's password; SHARDMQ_DEFAULT_PASSWORD or the file keeps it out of the process list
    #[arg(long, value_name = "PASSWORD", requires = "default_user", value_parser = NonEmptyStringValueParser::new())]
    default_password: Option<String>,

    /// Vhost to create in place of /, on a first start
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    default_vhost: Option<Name>,

    /// Addresses or networks of proxies, such as 10.0.0.0/24; their connections must begin with a PROXY protocol header
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_network)]
    proxy_protocol_from: Vec<IpNet>,

    #[command(flatten)]
    tls: TlsOptions,

    #[command(flatten)]
    cluster: ClusterOptions,

    /// Product name to announce to clients; some, such as Celery, work properly only with rabbitmq
    #[arg(long, value_name = "PRODUCT", default_value = "rabbitmq")]
    announce: Product,

    /// Format of the log on standard error; RUST_LOG sets its level
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub(super) log_format: LogFormat,
}

#[derive(Clone, Copy)]
enum HttpChoice {
    Off,
    At(SocketAddr),
}

fn parse_http(text: &str) -> Result<HttpChoice, String> {
    Ok(if text == "off" { HttpChoice::Off } else { HttpChoice::At(parse_address(text, DEFAULT_HTTP_PORT)?) })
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
#[command(group = ArgGroup::new("tls_port").multiple(true))]
struct TlsOptions {
    /// Address to take AMQP over TLS on, such as 0.0.0.0:5671; may be repeated
    #[arg(long, value_name = "ADDR", group = "tls_port", requires_all = ["tls_cert", "tls_key"], value_parser = |text: &str| parse_address(text, DEFAULT_TLS_PORT))]
    tls_listen: Vec<SocketAddr>,

    /// Address for what --http serves, over TLS, such as 0.0.0.0:15671
    #[arg(long, value_name = "ADDR", group = "tls_port", requires_all = ["tls_cert", "tls_key"], value_parser = |text: &str| parse_address(text, DEFAULT_HTTPS_PORT))]
    https: Option<SocketAddr>,

    /// PEM file with the broker's certificate chain; SIGHUP reads the TLS files again
    #[arg(long, value_name = "FILE", requires = "tls_port")]
    tls_cert: Option<PathBuf>,

    /// PEM file with that certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_port")]
    tls_key: Option<PathBuf>,

    /// PEM file with the authorities whose client certificates may log in with EXTERNAL
    #[arg(long, value_name = "FILE", requires = "tls_port")]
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
            is_for_peers: false,
        })
    }
}

impl Options {
    pub(super) fn config(&self) -> anyhow::Result<Config> {
        let mut listen: Vec<_> =
            self.listen.iter().map(|&address| Listen { address, optional: false, tls: false }).collect();
        if listen.is_empty() {
            listen.push(Listen { address: (Ipv4Addr::LOCALHOST, DEFAULT_PORT).into(), optional: false, tls: false });
            listen.push(Listen { address: (Ipv6Addr::LOCALHOST, DEFAULT_PORT).into(), optional: true, tls: false });
        }
        listen.extend(self.tls.tls_listen.iter().map(|&address| Listen { address, optional: false, tls: true }));
        let http = match self.http {
            None => {
                Some(Listen { address: (Ipv4Addr::LOCALHOST, DEFAULT_HTTP_PORT).into(), optional: true, tls: false })
            }
            Some(HttpChoice::At(address)) => Some(Listen { address, optional: false, tls: false }),
            Some(HttpChoice::Off) => None,
        };
        let https = self.tls.https.map(|address| Listen { address, optional: false, tls: true });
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
        let body_size_max = self.max_message_size.0 as usize;
        let advised = ByteSize(self.max_message_size.0 * MEMORY_PER_MESSAGE_BYTE);
        if body_size_max > DEFAULT_BODY_SIZE_MAX && memory_limit < advised {
            tracing::warn!(%memory_limit, %advised, "messages of --max-message-size may take more than the memory limit");
        }
        Ok(Config {
            listen,
            http: http.into_iter().chain(https).collect(),
            shards: NonZeroU16::new(shards).context("no CPU is usable")?,
            cpus,
            driver: self.io.driver(),
            connections: Settings {
                identity,
                consumer_timeout: self.consumer_timeout.into(),
                move_after: Settings::default().move_after.filter(|_| !self.pin_connections),
                body_size_max,
            },
            tls: self.tls.files(),
            definitions: self.definitions.clone(),
            default_user: self
                .default_user
                .clone()
                .zip(self.default_password.clone())
                .map(|(name, password)| DefaultUser { name, password }),
            default_vhost: self.default_vhost.clone(),
            proxies: self.proxy_protocol_from.iter().copied().collect(),
            data_dir: self.data_dir.clone(),
            sync,
            memory_limit: memory_limit.0,
            disk_free_min: self.disk_free_min.0,
            cluster: self.cluster.config()?,
        })
    }

    fn cpus(&self) -> anyhow::Result<Vec<usize>> {
        if self.cpus.is_empty() {
            return shardmq_shards::usable_cpus().context("cannot find the usable CPUs");
        }
        let mut cpus = Vec::new();
        for cpu in self.cpus.iter().cloned().flatten() {
            if !cpus.contains(&cpu) {
                cpus.push(cpu);
            }
        }
        Ok(cpus)
    }
}
