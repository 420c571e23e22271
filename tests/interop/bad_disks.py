"""Gives the nodes of a cluster disks that fill up or hang, and waits for what the cluster does about them."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from pika import spec

from cluster import SETTLE_S
from preloading import preload
from storage import PERSISTENT
from waiting import until

MIB = 1 << 20
FREE_MIN = 32 * MIB
VOLUME_SIZE = 64 * MIB
NAMESPACE = ["unshare", "--map-root-user", "--mount"]


class SmallDisk:
    """Gives a node a new, empty tmpfs as its data folder at each start."""

    def __init__(self, node):
        self.node, command = node, node.command
        mount = f'mount -t tmpfs -o size={VOLUME_SIZE},mode=700 tmpfs "$3" && exec "$0" "$@"'
        node.flags = "--disk-free-min", str(FREE_MIN)
        node.command = lambda: [*NAMESPACE, "sh", "-c", mount, *command()]

    @property
    def path(self):
        return Path(f"/proc/{self.node.process.pid}/root{self.node.data_dir}")

    def free(self):
        usage = os.statvfs(self.path)
        return usage.f_bavail * usage.f_frsize

    def fill(self, leaving):
        with open(self.path / "ballast", "wb") as ballast, contextlib.suppress(OSError):
            os.posix_fallocate(ballast.fileno(), 0, self.free() - leaving)

    def clear(self):
        (self.path / "ballast").unlink()


def give_small_disks(cluster):
    """Call it before the cluster starts. Gives each node's disk."""
    if subprocess.run([*NAMESPACE, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs user namespaces")
    return {node.id: SmallDisk(node) for node in cluster}


@contextlib.contextmanager
def disks_that_can_hang(cluster, folder):
    """Enter it before the cluster starts. Gives for each node a file that makes its syncs hang while it exists."""
    library, flags = preload("hanging_disk", folder), {node.id: folder / f"hang{node.id}" for node in cluster}
    for node in cluster:
        node.env = {**library, "HANGING_DISK": str(flags[node.id])}
    try:
        yield flags
    finally:
        for flag in flags.values():
            flag.unlink(missing_ok=True)


def wait_for_alarms(operator, *ids, on=1):
    def alarmed():
        return [id for id, alarm in operator.nodes(on, "disk_alarm").items() if alarm]

    until(lambda: alarmed() == list(ids), SETTLE_S)


def wait_until_it_leads_nothing(operator, id, on):
    def leader():
        return [node for node, leads in operator.nodes(on, "catalog_leader").items() if leads]

    until(lambda: operator.nodes(on, "leaders")[id] == 0 and leader() not in ([], [id]), SETTLE_S)
    operator.expect(on, "cluster", unavailable_queues=0)


def expect_late(wire, kind):
    event = wire.poll(SETTLE_S)
    assert event and event.is_a(kind), event
    return event


def blocked_publisher(broker, queue):
    wire = broker.confirming_wire()
    wire.publish("", queue, b"held", delivery_mode=PERSISTENT)
    wire.expect(spec.Connection.Blocked)
    return wire
