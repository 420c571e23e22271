//! Parses the value of one setting. The caller adds the setting's name and origin to any error.

use std::{
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    ops::RangeInclusive,
};

use anyhow::{Context, anyhow, bail, ensure};
use bytesize::ByteSize;
use ipnet::IpNet;

use crate::{
    amqp::ShortStr,
    model::{Name, parse_duration},
};

/// The broker needs about this much with no message at all.
pub(super) const MEMORY_LIMIT_MIN: ByteSize = ByteSize::mib(16);
/// A shard copies and checksums a message in one go, and its other clients wait meanwhile.
const MESSAGE_SIZE_MAX: ByteSize = ByteSize::mib(128);

/// Takes an address with or without a port, or a host name with a port.
pub(super) fn parse_address(text: &str, default_port: u16) -> Result<SocketAddr, String> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok((address, default_port).into());
    }
    let expected = format!("expected an address such as 127.0.0.1:{default_port} or [::1]:{default_port}");
    let addresses = text.to_socket_addrs().map_err(|error| format!("{error}; {expected}"))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or(expected)
}

pub(super) fn parse_size(text: &str) -> anyhow::Result<ByteSize> {
    text.trim().parse().map_err(|_| anyhow!("expected a size such as 512MiB or 1.5 GB"))
}

pub(super) fn parse_memory_limit(text: &str) -> anyhow::Result<ByteSize> {
    let limit = parse_size(text)?;
    ensure!(limit >= MEMORY_LIMIT_MIN, "it is {limit}, but must be at least {MEMORY_LIMIT_MIN}");
    Ok(limit)
}

pub(super) fn parse_message_size(text: &str) -> anyhow::Result<ByteSize> {
    let size = parse_size(text)?;
    ensure!(size.0 > 0, "it must be more than zero");
    ensure!(size <= MESSAGE_SIZE_MAX, "it is {} bytes, but may be at most {MESSAGE_SIZE_MAX}", size.0);
    Ok(size)
}

/// Takes one address, or a network with the length of its prefix.
pub(super) fn parse_network(text: &str) -> Result<IpNet, &'static str> {
    let single = text.trim().parse::<IpAddr>().map(|address| address.to_canonical().into());
    single
        .or_else(|_| text.trim().parse())
        .map_err(|_| "expected an address or a network, such as 10.0.0.7 or 10.0.0.0/24")
}

pub(super) fn parse_timeout(text: &str) -> anyhow::Result<humantime::Duration> {
    let timeout = humantime::Duration::from(parse_duration(text)?);
    ensure!(!timeout.is_zero(), "it must be more than zero");
    Ok(timeout)
}

pub(super) fn parse_name(text: &str) -> Result<Name, &'static str> {
    ShortStr::new(text.as_bytes()).filter(|name| !name.is_empty()).map(Name::from).ok_or("expected 1 to 255 bytes")
}

pub(super) fn parse_cpu_range(text: &str) -> anyhow::Result<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => first..=last,
        _ => bail!("expected CPU numbers and ranges, such as 0-3,8"),
    };
    let allowed = shardmq_shards::allowed_cpus().context("cannot find the usable CPUs")?;
    match range.clone().find(|cpu| !allowed.contains(cpu)) {
        Some(cpu) => bail!("it names CPU {cpu}, but this process may use only {allowed:?}"),
        None => Ok(range),
    }
}
