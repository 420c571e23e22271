"""Nodes that are added, removed, drained or moved while something else is amiss."""

import pytest

from cluster import BASE_PORT, SETTLE_S
from growing import grow
from operating import QUORUM, Operator
from waiting import until


def elsewhere(cluster, id):
    return f"{cluster.host}:{BASE_PORT + 100 + id}"


def test_a_removal_that_would_cost_the_majority_is_refused(cluster):
    operator = Operator(cluster)
    queue, shardmq = operator.declare(1, "safe", QUORUM), operator.commands(1)
    cluster.wait_until_replicated(queue)
    cluster.kill(3)
    until(lambda: not operator.nodes(1, "reachable")[3], SETTLE_S)
    shardmq.fails("cluster", "remove", "2", "--yes", saying=["no majority", "remove node 3 first"])
    cluster.broker(2).store([queue], [b"m"])

    for id in "3", "2":
        shardmq("cluster", "remove", id, "--yes")
    assert cluster[2].wait() > 0
    cluster.broker(1).expect_bodies(queue, [b"m"])


def test_a_drain_counts_a_node_that_is_drained_already_as_stopped(cluster):
    operator = Operator(cluster)
    operator.declare(1, "safe", QUORUM)
    operator.wait_until_whole()
    shardmq = operator.commands(1)
    shardmq("cluster", "drain", "2", "--yes")
    shardmq.fails("cluster", "drain", "3", "--yes", status=3, saying=["the catalog and 1 quorum queue without a"])
    assert operator.check(1, "node-is-quorum-critical")[0] == 503
    shardmq("cluster", "resume", "2")
    assert "it can be stopped" in shardmq("cluster", "drain", "3", "--yes")


def test_a_wiped_first_node_that_lists_no_other_joins_the_cluster_that_grew_from_it(new_cluster):
    cluster = new_cluster(1).start()
    queue = Operator(cluster).declare(1, "safe", QUORUM)
    cluster.broker(1).store([queue], [b"m"])
    grow(cluster, 2, 3)
    Operator(cluster).wait_until_whole()
    cluster.kill(1)
    cluster[1].wipe()
    cluster.start(1).broker(1).expect_bodies(queue, [b"m"])


def test_the_leads_spread_as_a_cluster_grows(new_cluster):
    cluster = new_cluster(1).start()
    operator = Operator(cluster)
    for n in range(6):
        operator.declare(1, f"safe{n}", QUORUM)
    grow(cluster, 2, 3)
    until(lambda: operator.nodes(1, "leaders") == {1: 2, 2: 2, 3: 2}, 3 * SETTLE_S)


def test_a_removed_node_comes_back_at_another_address(cluster):
    shardmq = Operator(cluster).commands(2)
    shardmq("cluster", "remove", "1", "--yes")
    assert cluster[1].wait() > 0
    shardmq("cluster", "add", "1", elsewhere(cluster, 1))
    cluster.add(1).peers[1] = elsewhere(cluster, 1)
    cluster.start(1)
    assert Operator(cluster).nodes(1, "address")[1] == elsewhere(cluster, 1)


@pytest.mark.parametrize("id", [1, 3])
def test_a_node_moves_once_the_others_know_where_to(cluster, id):
    operator = Operator(cluster)
    for other in [*cluster.others(id), id]:
        cluster[other].peers[id] = elsewhere(cluster, id)
        cluster.restart(other)
    until(lambda: operator.nodes(2, "address")[id] == elsewhere(cluster, id), SETTLE_S)
    cluster.kill(id)
    cluster[2].wait_for_cause(f"waiting for node {id}", elsewhere(cluster, id))
