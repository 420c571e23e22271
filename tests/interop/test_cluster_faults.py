"""Quorum queues under confirmed load while nodes die, freeze and are cut off. `ledger.py` has what is checked."""

import pytest

from cluster import WATCHFUL
from ledger import Ledger


def test_each_node_is_killed_in_turn(cluster):
    with Ledger(cluster) as ledger:
        for id in cluster.nodes:
            ledger.kill(id)


def test_all_nodes_are_killed_at_once(cluster):
    with Ledger(cluster) as ledger:
        for _ in range(2):
            ledger.kill(*cluster.nodes)


def test_a_majority_is_killed_and_the_clients_of_the_last_node_carry_on(cluster):
    with Ledger(cluster) as ledger:
        ledger.kill(1, 2)


def test_a_node_is_frozen(new_cluster):
    with Ledger(new_cluster(peer_timeout=WATCHFUL).start()) as ledger:
        ledger.freeze(1)


@pytest.mark.parametrize(("how", "ids"), [("reset", [1, 2, 3]), ("stall", [1, 3])], ids=["reset", "stall"])
def test_a_node_that_is_cut_off_confirms_nothing_and_rejoins(new_cluster, how, ids):
    with Ledger(new_cluster(peer_timeout=WATCHFUL, proxied=True).start()) as ledger:
        for id in ids:
            ledger.isolate(id, how=how)


def test_five_nodes_outlive_any_one(new_cluster):
    """A queue has three replicas, so some of the clients are on nodes that hold none."""
    with Ledger(new_cluster(5, shards=[1, 2]).start()) as ledger:
        for id in 1, 4:
            ledger.kill(id)
