"""A node whose disk is full, failing or hung counts as one node that is down, and no more."""

import pytest
from pika import spec

from bad_disks import (
    FREE_MIN,
    MIB,
    VOLUME_SIZE,
    blocked_publisher,
    disks_that_can_hang,
    expect_late,
    give_small_disks,
    wait_for_alarms,
    wait_until_it_leads_nothing,
)
from client import numbered
from cluster import SETTLE_S
from management import message
from operating import QUORUM, Operator
from storage import bulky
from waiting import until


@pytest.fixture
def small_disks(new_cluster):
    """A cluster that is not yet started, and each node's disk."""
    cluster = new_cluster(shards=(1, 1, 2))
    return cluster, give_small_disks(cluster)


@pytest.fixture
def hanging_disks(new_cluster, tmp_path):
    cluster = new_cluster(shards=(1, 1, 2))
    with disks_that_can_hang(cluster, tmp_path) as flags:
        yield cluster.start(), flags


def test_a_node_that_is_low_on_space_blocks_only_the_publishes_that_need_it(small_disks):
    cluster, disks = small_disks
    operator = Operator(cluster.start())
    quorum, stuck = operator.declare(1, "quorum", QUORUM), operator.declare(1, "stuck")
    free = operator.declare(2, "free")
    source = operator.declare(2, "source", {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": stuck})
    cluster.wait_until_replicated(quorum)
    disks[1].fill(leaving=FREE_MIN - 4 * MIB)

    wait_for_alarms(operator, 1, on=2)
    wait_until_it_leads_nothing(operator, 1, on=2)
    assert operator.check(1, "ready-to-serve-clients") == (503, {"status": "failed", "reason": "low on disk"})
    assert operator.check(2, "ready-to-serve-clients")[0] == 200
    operator.expect(2, f"queues/{{v}}/{quorum}", online=operator.names(2, 3))
    assert "low on disk" in operator.commands(2).run("cluster", "status").stdout
    alarms = operator.metric(2, "shardmq_cluster_member_disk_alarm", "member")
    assert alarms == dict(zip(operator.names(1, 2, 3), [1, 0, 0], strict=True))

    brokers = cluster.brokers()
    for broker in brokers:
        broker.store([quorum, free], [b"not on the full disk"])
    assert operator.api(1).post("exchanges/{v}/amq.default/publish", message(free)) == {"routed": True}
    assert operator.api(2).send("POST", "exchanges/{v}/amq.default/publish", message(stuck)).status_code == 503
    journals = list(disks[1].path.glob("journal/*"))
    assert journals and not any(b"not on the full disk" in path.read_bytes() for path in journals)
    for name in "abcd":
        operator.api(1).put(f"queues/{{v}}/{name}", {"durable": True})
        assert operator.api(2).get(f"queues/{{v}}/{name}")["node"] != operator.name(1)

    # The dead letter waits in its queue, while the worker's publish goes through for the sake of its ack.
    publishers, worker = [blocked_publisher(broker, stuck) for broker in brokers[:2]], brokers[2].confirming_wire()
    brokers[1].store([source], [b"dead"])
    worker.send(spec.Basic.Reject(worker.get(source).method.delivery_tag, requeue=False))
    delivery = worker.get(free)
    worker.publish("", stuck, b"result")
    worker.ack(delivery)
    worker.expect(spec.Connection.Blocked)
    expect_late(worker, spec.Basic.Ack)
    operator.expect(2, f"queues/{{v}}/{free}", messages=3)
    assert brokers[1].bodies(stuck) == [b"result"]

    disks[1].clear()
    for publisher in publishers:
        expect_late(publisher, spec.Connection.Unblocked)
        expect_late(publisher, spec.Basic.Ack)
    until(lambda: brokers[1].ready(stuck) == 3, SETTLE_S)
    assert sorted(brokers[1].bodies(stuck)) == [b"dead", b"held", b"held"]
    operator.wait_until_whole()
    assert operator.check(1, "ready-to-serve-clients")[0] == 200


def test_a_queue_without_a_healthy_majority_takes_no_publish_and_can_be_emptied(small_disks):
    cluster, disks = small_disks
    operator = Operator(cluster.start())
    queue, broker = operator.declare(1, "quorum", QUORUM), cluster.broker(1)
    cluster.wait_until_replicated(queue)
    disks[3].fill(leaving=FREE_MIN - 4 * MIB)
    wait_for_alarms(operator, 3)
    broker.store([queue], numbered(10))

    # The follower that was left behind is now needed, so it catches up although it is low on space.
    cluster.kill(2)
    disks[1].fill(leaving=FREE_MIN - 4 * MIB)
    wait_for_alarms(operator, 1, 3)
    publisher, consumer = blocked_publisher(broker, queue), broker.wire()
    assert operator.check(1, "ready-to-serve-clients")[0] == 200
    for body in numbered(10)[:4]:
        assert (delivery := consumer.get(queue)).body == body
        consumer.ack(delivery)
    assert consumer.call(spec.Queue.Purge(queue=queue), spec.Queue.PurgeOk).method.message_count == 6
    publisher.expect_silence()
    consumer.call(spec.Queue.Delete(queue=queue), spec.Queue.DeleteOk)
    expect_late(publisher, spec.Connection.Unblocked)


def test_catching_up_stops_at_the_minimum_and_frees_space_as_the_backlog_is_consumed(small_disks):
    cluster, disks = small_disks
    for id in 1, 2:
        del cluster[id].command
    operator = Operator(cluster.start())
    queue, broker = operator.declare(1, "quorum", QUORUM), cluster.broker(1)
    cluster.wait_until_replicated(queue)
    cluster.stop(3)
    bodies = bulky(2 * VOLUME_SIZE // 3 // (256 << 10), 256 << 10)
    broker.store([queue], bodies)

    cluster.start(3)
    wait_for_alarms(operator, 3)
    broker.store([queue], bodies[:80])
    assert disks[3].free() > FREE_MIN // 2
    broker.expect_bodies(queue, bodies + bodies[:80])
    wait_for_alarms(operator)
    operator.wait_until_whole()
    assert "No space left" not in cluster[3].output


@pytest.mark.parametrize("fault", ["hung", "failing"])
def test_a_node_whose_disk_takes_no_writes_gives_up_its_leads_and_comes_back(hanging_disks, fault):
    cluster, flags = hanging_disks
    operator = Operator(cluster)
    queue, publisher = operator.declare(1, "quorum", QUORUM), cluster.broker(2).confirming_wire()
    cluster.wait_until_replicated(queue)
    if fault == "hung":
        flags[1].touch()
    else:
        cluster[1].limit_file_size(1)
    for body in numbered(10):
        publisher.publish("", queue, body)
    publisher.flush()

    wait_for_alarms(operator, 1, on=2)
    wait_until_it_leads_nothing(operator, 1, on=2)
    assert all(event.is_a(spec.Basic.Ack) for event, _ in publisher.confirms(10))
    assert operator.check(1, "ready-to-serve-clients")[0] == 503
    assert operator.nodes(2, "critical_to_catalog") == {1: False, 2: True, 3: True}
    cluster.broker(3).store([queue], [b"last"])

    flags[1].unlink(missing_ok=True)
    cluster[1].limit_file_size()
    until(lambda: operator.check(1, "ready-to-serve-clients")[0] == 200, SETTLE_S)
    until(lambda: cluster[1].holds(b"last"), SETTLE_S)
    cluster.broker(1).expect_bodies(queue, [*numbered(10), b"last"])
