"""Rates and failover times of three nodes in separate network namespaces, with and without delay and loss."""

import json
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from cluster import CLUSTER_CASE_S
from ledger import Ledger
from namespaces import NamespacedCluster
from server import BINARY
from waiting import time_limit, until

DELAY_MS = float(os.environ.get("NETWORK_DELAY_MS", "5"))
LOSS_PERCENT = float(os.environ.get("NETWORK_LOSS_PERCENT", "0.1"))
SHARDS = int(os.environ.get("NETWORK_SHARDS", "1"))
LOAD_S = 4

#: Each has the delay of a packet in milliseconds, and the percentage of packets that are lost.
NETWORKS = {"direct": (0, 0), "delayed": (DELAY_MS, 0), "lossy": (DELAY_MS, LOSS_PERCENT)}
LOADS = {
    "16 B, 5,000 in flight": ["--confirm", "5000"],
    "1 KiB, 1,000 in flight": ["--confirm", "1000", "--size", "1KiB"],
    "16 B, one by one": ["--confirm", "1"],
}
FAULTS: dict[str, Callable[[Ledger, int], float]] = {
    "kill": lambda ledger, id: ledger.kill(id),
    "freeze": lambda ledger, id: ledger.freeze(id),
    "partition": lambda ledger, id: ledger.isolate(id, how="stall"),
}


@pytest.fixture
def cluster(network: str, tmp_path: Path) -> Iterator[NamespacedCluster]:
    delay_ms, loss_percent = NETWORKS[network]
    print(f"\n{network}: {delay_ms:g} ms each way, {loss_percent:g}% of packets lost")
    cluster = NamespacedCluster(tmp_path, delay_ms, loss_percent, peer_timeout=None, shards=(SHARDS,))
    try:
        yield cluster.start()
    finally:
        cluster.finish()


def measure(cluster: NamespacedCluster, options: list[str]) -> tuple[dict, bool]:
    """Gives the report of `shardmq perf` on node 1, and whether that node led the queue."""
    command = [BINARY, "perf", "--quorum", "--persistent", "--prefetch", "10000", "--duration", f"{LOAD_S}s", *options]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    env = {**os.environ, "AMQP_URL": cluster[1].url}
    with subprocess.Popen([*command, "--json", "--start-on-input"], env=env, text=True, **pipes) as perf:
        try:
            until(lambda: [it for it in cluster.api().get("queues") if len(it.get("online", ())) == 3])
            (leader,) = until(lambda: [it["id"] for it in cluster.api().get("cluster")["nodes"] if it["leaders"]])
            output, errors = perf.communicate("\n")
        finally:
            perf.kill()
    assert perf.returncode == 0, errors
    return json.loads(output), leader == 1


@pytest.mark.parametrize("network", NETWORKS)
def test_rates(cluster: NamespacedCluster) -> None:
    for name, options in LOADS.items():
        with time_limit(CLUSTER_CASE_S):
            report, is_at_leader = measure(cluster, options)
        print(
            f"  {name}, through {'the leader' if is_at_leader else 'a follower'}: "
            f"{report['confirmed'] / report['seconds']:,.0f} confirms/s, "
            f"median latency {report['latency_us']['p50'] / 1000:.1f} ms"
        )
        assert report["ok"] and report["confirmed"] == report["published"] > 0


@pytest.mark.parametrize("network", ["direct", "lossy"])
def test_failover(cluster: NamespacedCluster) -> None:
    """Each round has new queues, so that the node it strikes leads two."""
    for name, strike in FAULTS.items():
        pauses, confirms = [], 0
        for id in cluster.nodes:
            with time_limit(CLUSTER_CASE_S), Ledger(cluster) as ledger:
                pauses.append(strike(ledger, id))
            confirms += sum(sum(publisher.counts()) for publisher in ledger.publishers)
        print(
            f"  {name}: {len(pauses)} times, {confirms} confirmed and none lost, "
            f"longest pause {max(pauses):.2f} s, median {statistics.median(pauses):.2f} s"
        )
