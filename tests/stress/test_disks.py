"""How soon a cluster deals with a bad disk, and that it leaves a disk alone that is only slow."""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bad_disks import (
    FREE_MIN,
    MIB,
    disks_that_can_hang,
    give_small_disks,
    wait_for_alarms,
    wait_until_it_leads_nothing,
)
from cluster import Cluster
from operating import QUORUM, Operator, Publisher
from preloading import preload
from waiting import time_limit

CASE_S = 120
HANDOVER_MAX_S = 5
#: This outlasts the time after which a hang raises the alarm, and the leader steps down.
WATCH_S = 5
SLOW_DISK_RATE = 20_000_000


@pytest.fixture
def cluster() -> Iterator[Cluster]:
    """It is not yet started."""
    with tempfile.TemporaryDirectory(prefix="shardmq-") as folder:
        cluster = Cluster(Path(folder), shards=(1, 1, 2))
        try:
            with time_limit(CASE_S):
                yield cluster
        finally:
            cluster.finish()


def alarms_in_logs(cluster: Cluster) -> list[str]:
    return [entry["reason"] for node in cluster for entry in node.log if entry.get("message") == "blocking publishers"]


@pytest.mark.parametrize("fault", ["low", "full", "failing", "hung"])
def test_a_node_gives_up_its_leads_in_time(cluster: Cluster, tmp_path: Path, fault: str) -> None:
    disks = give_small_disks(cluster)
    with disks_that_can_hang(cluster, tmp_path) as flags:
        operator = Operator(cluster.start())
        queues = [operator.declare(1, f"quorum{number}", QUORUM) for number in range(20)]
        operator.wait_until_whole()
        spoil = {
            "low": lambda: disks[1].fill(leaving=FREE_MIN - MIB),
            "full": lambda: disks[1].fill(leaving=0),
            "failing": lambda: cluster[1].limit_file_size(1),
            "hung": flags[1].touch,
        }
        with Publisher([cluster[2], cluster[3]], queues) as publisher:
            spoil[fault]()
            start = time.monotonic()
            wait_until_it_leads_nothing(operator, 1, on=2)
            seconds = time.monotonic() - start
            assert operator.check(1, "ready-to-serve-clients")[0] == 503
            publisher.wait_for_more()
        publisher.check_nothing_is_lost(cluster.broker(3))
        cluster.kill(1)
    print(f"\n{fault}: {len(queues)} queues and the catalog had other leaders after {seconds:.2f} s")
    assert seconds <= HANDOVER_MAX_S


def test_disks_that_hang_together_keep_their_leads(cluster: Cluster, tmp_path: Path) -> None:
    with disks_that_can_hang(cluster, tmp_path) as flags:
        operator = Operator(cluster.start())
        operator.declare(1, "quorum", QUORUM)
        operator.wait_until_whole()
        for flag in flags.values():
            flag.touch()
        wait_for_alarms(operator, 1, 2, 3)
        time.sleep(WATCH_S)
        assert operator.nodes(2, "leaders") == {1: 1, 2: 0, 3: 0}
    wait_for_alarms(operator)
    time.sleep(WATCH_S)
    assert operator.nodes(2, "leaders") == {1: 1, 2: 0, 3: 0}


def test_a_burst_on_a_slow_disk_raises_no_alarm(cluster: Cluster, tmp_path: Path) -> None:
    cluster[1].env = {**preload("slow_disk", tmp_path), "SLOW_DISK_RATE": str(SLOW_DISK_RATE)}
    queue = Operator(cluster.start()).declare(1, "classic")
    brokers = [cluster.broker(1) for _ in range(8)]
    with ThreadPoolExecutor(len(brokers)) as pool:
        list(pool.map(lambda broker: broker.store([queue], [bytes(12 * MIB)]), brokers))
    assert alarms_in_logs(cluster) == []


def test_a_process_that_is_paused_during_a_sync_raises_no_alarm(cluster: Cluster, tmp_path: Path) -> None:
    with disks_that_can_hang(cluster, tmp_path) as flags:
        cluster.start()
        flags[1].touch()
        time.sleep(1)  # by then the node is in its next sync of the folder
        cluster[1].freeze()
    time.sleep(WATCH_S)
    cluster[1].thaw()
    time.sleep(WATCH_S)
    assert alarms_in_logs(cluster) == []
