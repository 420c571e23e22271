"""What a cluster holds for clients that do not read, and for queues that have no leader.

The cases count messages, which does not depend on the machine. `tests/stress/run overload` measures the memory.
"""

import socket
import time

import pytest
from pika import spec

from cluster import LOCAL, SETTLE_S
from features import QUORUM
from operating import Operator
from storage import PERSISTENT
from waiting import QUIET_S, until

MIB = 1 << 20
#: A node's only shard may then have 8 MiB of deliveries in flight, and the budgets for leaderless queues are as large.
FLAGS = "--memory-limit", "64MiB"
SOCKET_BUFFERS = 5 * MIB


@pytest.fixture
def cluster(new_cluster):
    return new_cluster(flags=FLAGS, shards=(1,)).start()


def stalled_wire(broker):
    wire = broker.wire()
    wire.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
    return wire


def consume_in_bulk(wire, queue, tags):
    for tag in tags:
        wire.send(spec.Basic.Consume(queue=queue, consumer_tag=str(tag), nowait=True))
    wire.flush()


def takes_connections(broker):
    wire = broker.wire(handshake=False)
    wire.log_in()
    wire.send(spec.Connection.TuneOk(2047, wire.frame_max, 0), channel=0)
    wire.send(spec.Connection.Open("/"), channel=0)
    return wire.next().is_a(spec.Connection.OpenOk)


def test_consumers_of_one_connection_share_a_window_at_the_host(cluster):
    host, count, size = cluster.broker(1), 600, 30_000
    queue, wire = host.queue(LOCAL), stalled_wire(cluster.broker(2))
    consume_in_bulk(wire, queue, range(300))
    until(lambda: host.consumers(queue) == 300, SETTLE_S)
    host.store([queue], [bytes(size)] * count)
    assert (count - host.ready(queue)) * size < SOCKET_BUFFERS + 2 * MIB
    assert len(wire.deliveries(count)) == count


def test_subscribing_again_gives_no_new_window(cluster):
    host, count, size = cluster.broker(1), 600, 30_000
    queue, wire = host.queue(LOCAL), stalled_wire(cluster.broker(2))
    host.store([queue], [bytes(size)] * count)
    for tag in range(100):
        consume_in_bulk(wire, queue, [tag])
        wire.send(spec.Basic.Cancel(consumer_tag=str(tag), nowait=True))
    consume_in_bulk(wire, queue, ["last", "but one"])
    until(lambda: host.consumers(queue) == 2, SETTLE_S)
    assert (count - host.ready(queue)) * size < SOCKET_BUFFERS + 2 * MIB
    assert len(wire.deliveries(count)) == count


def test_large_messages_wait_at_the_host_for_gets_that_are_not_read(cluster):
    host, channels = cluster.broker(1), range(2, 26)
    queue, wire = host.queue(LOCAL), stalled_wire(cluster.broker(2))
    host.store([queue], [bytes(MIB)] * len(channels))
    for channel in channels:
        wire.open_channel(channel)
    for channel in channels:
        wire.send(spec.Basic.Get(queue=queue), channel)
    wire.flush()
    until(lambda: len(channels) - host.ready(queue) >= 8, SETTLE_S)
    # A further message would need only a load from the disk.
    time.sleep(QUIET_S)
    assert (len(channels) - host.ready(queue)) * MIB <= SOCKET_BUFFERS + 9 * MIB
    assert [len(wire.next().body) for _ in channels] == [MIB] * len(channels)


def test_publishes_beyond_the_budget_for_leaderless_queues_fail(cluster):
    """Half of the publishers use confirms."""
    arguments, size = {**QUORUM, **LOCAL, "x-quorum-initial-group-size": 1}, 200_000
    broker, owner = cluster.broker(1), cluster.broker(3)
    queues = [owner.queue(arguments) for _ in range(10)]
    confirming, others = [broker.confirming_wire() for _ in range(40)], [broker.wire() for _ in range(40)]
    cluster.kill(3)
    until(lambda: 3 not in cluster[1].links(), SETTLE_S)
    for number, wire in enumerate(wire for pair in zip(confirming, others) for wire in pair):
        wire.publish("", queues[number // 2 % len(queues)], bytes(size), delivery_mode=PERSISTENT)
        wire.flush()
    cluster[1].wait_for_log(seconds=SETTLE_S, message="dropping messages")
    cluster.start(3)
    acks = sum(wire.poll(SETTLE_S).is_a(spec.Basic.Ack) for wire in confirming)
    for wire in others:
        wire.close()
    stored = sum(broker.ready(queue) for queue in queues)
    assert acks <= stored and acks < len(confirming)
    assert 4 * MIB < stored * size < 9 * MIB


def test_traces_take_no_room_in_the_budget_for_leaderless_queues(cluster):
    """The publishes fill three quarters of the budget, and their traces would take half of it."""
    arguments, size = {**QUORUM, **LOCAL, "x-quorum-initial-group-size": 1}, 200_000
    broker, owner = cluster.broker(1), cluster.broker(3)
    queue, traces = owner.queue(arguments), owner.queue(arguments, "amq.rabbitmq.trace", "publish.#")
    Operator(cluster).api(1).put("vhosts/{v}/tracing")
    wires = [broker.confirming_wire() for _ in range(30)]
    cluster.kill(3)
    until(lambda: 3 not in cluster[1].links(), SETTLE_S)
    for wire in wires:
        wire.publish("", queue, bytes(size), delivery_mode=PERSISTENT)
        wire.flush()
    cluster[1].wait_for_log(seconds=SETTLE_S, message="dropping trace messages")
    cluster.start(3)
    assert [wire.poll(SETTLE_S).is_a(spec.Basic.Ack) for wire in wires] == [True] * len(wires)
    until(lambda: broker.ready(traces), SETTLE_S)


def lose_lease(cluster):
    cluster.kill(2, 3)
    cluster[1].wait_until_lease_ends(cluster.broker(1).wire())


def test_a_large_header_is_read_while_held_publishes_leave_little_room(cluster):
    """The header decides whether its publish may go on without a lease."""
    broker = cluster.broker(1)
    local, replicated = broker.queue(LOCAL), broker.queue(QUORUM)
    publisher, crowd = broker.confirming_wire(), [broker.wire() for _ in range(100)]
    lose_lease(cluster)
    for wire in crowd:
        wire.publish("", replicated, bytes(200_000))
        wire.flush()
    publisher.publish("", local, b"", headers={"large": "x" * 120_000})
    frames = publisher.take_outgoing()
    publisher.sock.sendall(frames[:-1000])
    publisher.expect_silence()
    publisher.sock.sendall(frames[-1000:])
    publisher.expect(spec.Basic.Ack)


def test_closed_connections_with_held_publishes_keep_new_ones_out_and_lose_nothing(cluster):
    broker = cluster.broker(1)
    queue, sent = broker.queue(QUORUM), 0
    cluster.wait_until_replicated(queue)
    lose_lease(cluster)
    with pytest.raises(AssertionError, match="publishes of closed connections"):
        while sent < 2000:
            wire = broker.wire()
            wire.publish("", queue, bytes(6000), delivery_mode=PERSISTENT)
            wire.flush()
            wire.sock.close()
            sent += 1
    assert 700 < sent < 2000
    cluster.start(2, 3)
    until(lambda: broker.ready(queue) == sent, SETTLE_S)
    until(lambda: takes_connections(broker), SETTLE_S)
