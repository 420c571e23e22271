"""Finds the process behind a URL on this machine."""

import contextlib
import ipaddress
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
LISTENING = "0A"
#: These pass connections on, so their CPU time is not the broker's.
FORWARDERS = {"docker-proxy", "rootlesskit", "rootlessport", "pasta", "slirp4netns", "kubectl", "ssh", "socat"}


def find_process(url: str) -> tuple[int, str] | None:
    """Returns the id and the name of the process that listens there, if it is on loopback and this user may see it."""
    try:
        parts = urlsplit(url)
        port = parts.port or (5671 if parts.scheme == "amqps" else 5672)
        hosts = {ipaddress.ip_address(it[4][0]) for it in socket.getaddrinfo(parts.hostname or "localhost", port)}
    except (OSError, ValueError):
        # `shardmq perf` reports a bad URL.
        return None
    if not all(host.is_loopback for host in hosts):
        return None
    sockets = {f"socket:[{inode}]" for host, inode in listeners(port) if host in hosts or host.is_unspecified}
    for process in Path("/proc").glob("[0-9]*") if sockets else []:
        with contextlib.suppress(OSError):
            if not sockets.isdisjoint(open_files(process)):
                name = (process / "comm").read_text().strip()
                return None if name in FORWARDERS else (int(process.name), name)
    return None


def listeners(port: int) -> Iterator[tuple[Address, str]]:
    """Gives the address and the inode of each socket that listens on the port."""
    for table in filter(Path.exists, [Path("/proc/net/tcp"), Path("/proc/net/tcp6")]):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            host, _, own_port = fields[1].partition(":")
            if fields[3] == LISTENING and int(own_port, 16) == port:
                # The kernel prints each four bytes of the address as a number in the host's byte order.
                words = (int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
                yield ipaddress.ip_address(b"".join(words)), fields[9]


def open_files(process: Path) -> Iterator[str]:
    for descriptor in (process / "fd").iterdir():
        # A file may be closed during the listing.
        with contextlib.suppress(FileNotFoundError):
            yield str(descriptor.readlink())
