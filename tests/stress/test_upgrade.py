"""Upgrades three nodes of the last release one at a time, under the confirmed load of `tests/interop/ledger.py`.

RELEASED_BIN names that release's binary; `run` builds it from the git history.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from pika import spec

from bad_disks import FREE_MIN, MIB, blocked_publisher, expect_late, give_small_disks, wait_for_alarms
from client import numbered
from cluster import SETTLE_S, Cluster
from features import QUORUM
from ledger import PADDING, PREFETCH, Ledger
from operating import Operator
from server import BINARY
from waiting import time_limit, until

CASE_S = 300
PAUSE_MAX_S = 3
RISEN = "the cluster's feature level has risen"  # in the log
LENGTH = 5
#: The release applies this to a quorum queue. Saved today, it would skip that type, which has no `queue-mode`.
POLICY = {"pattern": "^capped$", "definition": {"queue-mode": "lazy", "max-length": LENGTH}}
OVERHEARD_BYTES = 100 * len(PADDING)


class DrainedLedger(Ledger):
    def check_order(self, queue: str, messages: list[tuple[int, int]]) -> None:
        """What is on its way to a drained consumer goes back unmarked, so others get it after later messages."""
        in_order, last = [], {}
        for serial, number in messages:
            if number > last.get(serial, 0):
                in_order.append((serial, number))
                last[serial] = number
        assert len(messages) - len(in_order) <= (PREFETCH * len(self.cluster.nodes) if queue in self.busy else 0)
        super().check_order(queue, in_order)


@pytest.fixture
def cluster() -> Iterator[Cluster]:
    """Three nodes of the release, not yet started."""
    with tempfile.TemporaryDirectory(prefix="shardmq-") as folder:
        cluster = Cluster(Path(folder), peer_timeout=None, proxied=True)
        for node in cluster:
            node.binary = Path(os.environ["RELEASED_BIN"])
        try:
            with time_limit(CASE_S):
                yield cluster
        finally:
            cluster.finish()


def has_risen(cluster: Cluster) -> list[bool]:
    return [any(entry.get("message") == RISEN for entry in node.log) for node in cluster]


def links_show_bodies(ledger: Ledger) -> bool:
    """Listens to the links while every node's clients get on with every queue."""
    proxies = ledger.cluster.proxies.values()
    for proxy in proxies:
        proxy.overheard = bytearray()
    ledger.progress()
    overheard = b"".join(bytes(proxy.overheard) for proxy in proxies)
    assert len(overheard) > OVERHEARD_BYTES
    return PADDING in overheard


def kept_of_ten(cluster: Cluster, id: int) -> list[bytes]:
    broker = cluster.broker(id)
    broker.store(["capped"], numbered(10))
    bodies = broker.bodies("capped")
    broker.disconnect()
    return bodies


def upgrade(ledger: Ledger, id: int) -> None:
    """Takes the steps of docs/deployment.md."""
    cluster, operator = ledger.cluster, Operator(ledger.cluster)
    operator.wait_until_whole()
    clients = ledger.clients([id])
    operator.commands(id).run("cluster", "drain", str(id), "--yes")
    for client in clients:
        client.join(SETTLE_S)
        assert "Connection.Close" in str(client.failure), f"the drain has ended a client with {client.failure!r}"
        client.doomed, client.failure = True, None
    cluster.stop(id)
    ledger.progress(cluster.others(id))
    assert not any(has_risen(cluster)), "the level has risen while a node of the release was a member"
    cluster[id].binary = BINARY
    cluster.start(id)
    until(lambda: operator.check(id, "ready-to-serve-clients")[0] == 200, SETTLE_S)
    ledger.attach(id)
    ledger.wait_until_replicated()


def test_a_rolling_upgrade_loses_nothing_and_has_no_outage(cluster: Cluster) -> None:
    operator = Operator(cluster.start())
    operator.api(1).put("queues/%2F/capped", {"durable": True, "arguments": QUORUM})
    operator.api(1).put("policies/%2F/cap", POLICY)
    newest = numbered(10)[-LENGTH:]
    assert kept_of_ten(cluster, 1) == newest

    with DrainedLedger(cluster) as ledger:
        since = time.monotonic()
        assert links_show_bodies(ledger), "the release's links should be plain"
        for id in cluster.nodes:
            upgrade(ledger, id)
            assert kept_of_ten(cluster, id) == newest
        until(lambda: all(has_risen(cluster)), SETTLE_S)
        until(lambda: not links_show_bodies(ledger), SETTLE_S)
        operator.wait_until_whole()
        assert not links_show_bodies(ledger)
        assert [kept_of_ten(cluster, id) for id in cluster.nodes] == [newest] * 3

    assert not any(publisher.nacked for publisher in ledger.publishers)
    pause = max(publisher.longest_pause(since) for publisher in ledger.publishers)
    confirms = sum(sum(publisher.counts()) for publisher in ledger.publishers)
    print(f"\nupgrade: {confirms} confirmed, none lost or nacked, longest pause {pause:.2f} s")
    assert pause <= PAUSE_MAX_S

    cluster.restart()
    assert kept_of_ten(cluster, 1) == newest
    operator.api(1).put("policies/%2F/cap", POLICY)
    assert kept_of_ten(cluster, 1) == numbered(10), "a policy that is saved again follows the new rule"


@pytest.mark.parametrize("upgraded", [(1,), (2, 3)])
def test_a_full_disk_blocks_the_publishers_of_both_releases(cluster: Cluster, upgraded: tuple[int, ...]) -> None:
    disks = give_small_disks(cluster)
    for id in upgraded:
        cluster[id].binary = BINARY
    operator = Operator(cluster.start())
    queue = operator.declare(1, "quorum", QUORUM)
    cluster.wait_until_replicated(queue)
    cluster.broker(3).store([queue], numbered(5))

    disks[1].fill(leaving=FREE_MIN - MIB)
    wait_for_alarms(operator, 1, on=upgraded[0])
    until(lambda: all(operator.check(id, "alarms")[0] == 503 for id in cluster.nodes), SETTLE_S)
    publishers = [blocked_publisher(broker, queue) for broker in cluster.brokers()]
    assert cluster.broker(3).bodies(queue) == numbered(5)

    disks[1].clear()
    for publisher in publishers:
        expect_late(publisher, spec.Connection.Unblocked)
        expect_late(publisher, spec.Basic.Ack)
