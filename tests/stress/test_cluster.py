"""Three nodes under confirmed load through CLUSTER_ROUNDS of each fault, with the default --peer-timeout.

`tests/interop/ledger.py` has the load, and the promises that are checked after each round.
"""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pytest

from cluster import CLUSTER_CASE_S, Cluster
from ledger import Ledger
from storage import LITTLE_MEMORY
from waiting import time_limit

ROUNDS = int(os.environ.get("CLUSTER_ROUNDS", "10"))
SEED = int(os.environ.get("CLUSTER_SEED", "1"))
PAUSE_MAX_S = 3
TURMOIL_STEPS = 10

#: Each strikes the node with this id, and gives the longest pause in the other nodes' confirms.
FAULTS: dict[str, Callable[[Ledger, int], float]] = {
    "kill": lambda ledger, id: ledger.kill(id),
    "freeze": lambda ledger, id: ledger.freeze(id),
    "reset": lambda ledger, id: ledger.isolate(id, how="reset"),
    "stall": lambda ledger, id: ledger.isolate(id, how="stall"),
}


def rounds(strike: Callable[[Ledger, int], float | None], **options: object) -> tuple[list[float], int]:
    """Each has new queues, so that the node it strikes leads two. Gives the pauses and the number of confirms."""
    pauses, confirms = [], 0
    with tempfile.TemporaryDirectory(prefix="shardmq-") as folder:
        cluster = Cluster(Path(folder), peer_timeout=None, **options)
        try:
            for id in [*cluster.start().nodes] * ROUNDS:
                with time_limit(CLUSTER_CASE_S), Ledger(cluster) as ledger:
                    pauses.append(strike(ledger, id))
                confirms += sum(sum(publisher.counts()) for publisher in ledger.publishers)
        except BaseException:
            print(cluster.tails())
            raise
        finally:
            cluster.finish()
    return pauses, confirms


@pytest.mark.parametrize("fault", FAULTS)
def test_confirms_resume_in_time(fault: str) -> None:
    pauses, confirms = rounds(FAULTS[fault], proxied=fault in ("reset", "stall"))
    print(
        f"\n{fault}: {len(pauses)} times, {confirms} confirmed and none lost, "
        f"longest pause {max(pauses):.2f} s, median {statistics.median(pauses):.2f} s"
    )
    assert max(pauses) <= PAUSE_MAX_S


@pytest.mark.parametrize("count", [2, 3])
def test_deaths_at_the_same_moment(count: int) -> None:
    pauses, confirms = rounds(lambda ledger, id: ledger.kill(*[*ledger.cluster.others(id), id][:count]))
    print(f"\n{count} deaths at once: {len(pauses)} times, {confirms} confirmed and none lost")


def turmoil(ledger: Ledger, id: int, dice: random.Random) -> None:
    """Faults that overlap, and may begin with the loss of this node's folder. None waits for the last to be mended."""
    cluster = ledger.cluster
    if dice.random() < 0.5:
        ledger.take_down(id)
        cluster[id].wipe()
    for _ in range(TURMOIL_STEPS):
        node, other = dice.sample(list(cluster), 2)
        fault = dice.choice(["kill", "freeze", "reset", "stall", "mend", "mend"])
        if node.ended:
            node.shards = dice.randint(1, 3)
            node.start()
        elif fault == "kill":
            ledger.take_down(node.id)
        elif fault == "freeze":
            node.freeze()
        elif fault == "mend":
            cluster.open_proxies()
            node.thaw()
        else:
            cluster.sever(node.id, other.id, fault)
        time.sleep(2 * dice.random() ** 3)

    cluster.open_proxies()
    for node in cluster:
        node.spawn() if node.ended else node.thaw()
    for node in cluster:
        node.wait_until_joined()
    ledger.attach(*(id for id in cluster.nodes if not ledger.clients([id])))
    ledger.recover(cluster.nodes)


def test_turmoil() -> None:
    dice = random.Random(SEED)
    pauses, confirms = rounds(lambda ledger, id: turmoil(ledger, id, dice), proxied=True, flags=LITTLE_MEMORY)
    print(f"\nturmoil: {len(pauses) * TURMOIL_STEPS} steps, {confirms} confirmed and none lost")
