"""Three nodes with backlogs grow to five and rebalance under confirmed load, also while nodes die."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from cluster import SETTLE_S, Cluster
from growing import GroupWatcher, grow, spread
from ledger import Ledger
from operating import QUORUM, Operator
from storage import LITTLE_MEMORY
from waiting import time_limit, until

QUEUES = int(os.environ.get("REBALANCE_QUEUES", "40"))
MESSAGES = int(os.environ.get("REBALANCE_MESSAGES", "2000"))
CASE_S = 900


@pytest.fixture
def cluster() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="shardmq-") as folder:
        nodes = Cluster(Path(folder), peer_timeout=None, flags=LITTLE_MEMORY)
        try:
            with time_limit(CASE_S):
                yield nodes.start()
        finally:
            nodes.finish()


@pytest.mark.parametrize("victim", ["nobody", "a target", "the catalog leader"])
def test_rebalancing(cluster: Cluster, victim: str) -> None:
    operator, bodies = Operator(cluster), [b"%04d" % number * 256 for number in range(MESSAGES)]
    backlogs = [operator.declare(1 + number % 3, f"backlog{number}", QUORUM) for number in range(QUEUES)]
    for queue in backlogs:
        cluster.broker(1).store([queue], bodies)

    with Ledger(cluster) as ledger:
        grow(cluster, 4, 5)
        leader = next(id for id, leads in operator.nodes(1, "catalog_leader").items() if leads)
        asked = cluster.others(leader, 4, 5)[0]
        api, start = operator.api(asked), time.monotonic()
        with GroupWatcher(api) as watcher:
            api.post("rebalance/queues", {})
            if victim != "nobody":
                until(lambda: api.get("cluster")["rebalance"]["replicas_moved"] > 0, SETTLE_S)
                id = 4 if victim == "a target" else leader
                ledger.take_down(id)
                ledger.carry_on_without([id], start)
                status, findings = cluster[id].folder.check()
                assert status == 0, findings
                cluster.start(id)
            until(lambda: not api.get("cluster")["rebalance"]["active"], CASE_S)
        seconds, moved = time.monotonic() - start, api.get("cluster")["rebalance"]
        assert min(watcher.voters) == 3 and max(watcher.moves) <= 4
        assert spread(operator.nodes(asked, "replicas")) <= 1 and spread(operator.nodes(asked, "leaders")) <= 1
        pause = ledger.carry_on_without([] if victim == "nobody" else [id], start)

    size = len(bodies) * len(bodies[0])
    for id, count in operator.nodes(asked, "replicas").items():
        size_max = 1.25 * count * size + (16 << 20)
        until(lambda id=id, size_max=size_max: cluster[id].folder.message_bytes() < size_max, SETTLE_S)
    cluster.kill()
    cluster.start()
    for queue in backlogs:
        cluster.broker(5).expect_bodies(queue, bodies)
    print(
        f"\n{victim} died: {moved['replicas_moved']} replicas and {moved['leaders_moved']} leaders moved in "
        f"{seconds:.1f} s, longest pause in confirms {pause:.2f} s"
    )
