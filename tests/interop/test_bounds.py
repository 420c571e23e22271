"""The broker's own limits, which docs/limits.md lists. tests/stress has the same at full size."""

import contextlib
import os
import resource
import signal
import socket
import time

import pytest
from pika import spec

from management import Api
from storage import LITTLE_MEMORY, PERSISTENT, TRANSIENT, bulky
from waiting import QUIET_S
from wire import BODY, HEARTBEAT

MIB = 1 << 20

pytestmark = pytest.mark.time_limit(30)


@pytest.fixture
def small(new_broker):
    return new_broker(*LITTLE_MEMORY)


def begin_message(wire, queue, size, channel=1):
    wire.send(spec.Basic.Publish(routing_key=queue), channel)
    wire.header(size, channel)
    wire.flush()


def send_body(wire, size, channel=1):
    for start in range(0, size, 1 << 16):
        wire.frame(BODY, channel, bytes(min(1 << 16, size - start)))
    wire.flush()


def hold_half_a_message(broker, queue):
    wire = broker.wire()
    wire.open_channel(2)
    begin_message(wire, queue, 16 * MIB)
    wire.barrier(channel=2)
    return wire


def test_transactions_of_all_connections_share_one_limit(small):
    queue, (first, second) = small.queue(), (small.wire(), small.wire())
    for wire in first, second:
        wire.call(spec.Tx.Select(), spec.Tx.SelectOk)
        for _ in range(20):
            wire.publish("", queue, bytes(MIB))
        wire.send(spec.Exchange.Declare(exchange="amq.direct", passive=True))
        if wire is first:
            wire.expect(spec.Exchange.DeclareOk)
    second.expect_channel_error(406, "open transactions", "32 MiB")
    first.call(spec.Tx.Rollback(), spec.Tx.RollbackOk)
    small.store([queue], [bytes(16 * MIB)], TRANSIENT)


def test_messages_that_one_connection_leaves_half_sent_are_limited(small):
    queue, wire = small.queue(), small.wire()
    for channel in 2, 3:
        wire.open_channel(channel)
    for channel in 3, 2, 1:
        begin_message(wire, queue, 16 * MIB, channel)
        send_body(wire, 12 * MIB, channel)
    wire.expect_channel_error(406, "half-received messages")


def test_large_message_waits_for_room_and_small_ones_do_not(small):
    queue = small.queue()
    holders, late = [hold_half_a_message(small, queue) for _ in range(2)], small.wire()
    late.open_channel(2)
    begin_message(late, queue, MIB)
    late.send(spec.Exchange.Declare(exchange="amq.direct", passive=True), channel=2)
    late.expect_silence()
    small.publish("", queue, bytes(200_000))
    holders[0].sock.close()
    late.expect(spec.Exchange.DeclareOk)
    send_body(late, MIB)
    small.until(lambda: small.ready(queue) == 2)


def test_room_that_is_never_given_back_ends_in_refusals(small):
    queue = small.queue()
    holders, late = [hold_half_a_message(small, queue) for _ in range(2)], small.wire()
    begin_message(late, queue, MIB)
    assert "half-received messages (32 MiB)" in late.poll(10).method.reply_text
    refusals = small.until(lambda: [event for wire in holders if (event := wire.poll(0.05))], 15)
    assert "has not grown" in refusals[0].method.reply_text
    small.publish("", queue, bytes(MIB))


def test_channels_and_consumers_are_limited_and_others_keep_their_allowance(small):
    queue, greedy = small.queue(), small.wire()
    for number in range(30):
        arguments = {"note": "x" * 100_000}
        greedy.send(spec.Basic.Consume(queue=queue, consumer_tag=str(number), nowait=True, arguments=arguments))
    greedy.expect_connection_error(530, "channels and consumers")
    small.until(lambda: small.consumers(queue) == 0)

    greedy, modest = small.wire(), small.wire()
    for channel in range(2, 1001):
        greedy.open_channel(channel)
    with pytest.raises(AssertionError, match="channels and consumers"):
        for channel in range(2, 2048):
            modest.open_channel(channel)
    assert channel > 10


def test_deliveries_pause_at_the_limit_on_unacknowledged_ones(small):
    queue, count, wire = small.queue(), 40_000, small.wire()
    for tag in "ab":
        wire.consume(queue, tag)
    publisher = small.wire()
    publisher.publish("", queue, b"m")
    publisher.outgoing *= count
    publisher.close()
    while "holding back deliveries" not in small.server.output:
        wire.poll(QUIET_S)
    while wire.poll(0.5):
        pass
    assert small.ready(queue) > 0
    assert small.ch.basic_get(queue)[0], "other connections are still served"
    wire.open_channel(2)
    wire.send(spec.Basic.Get(queue=queue), channel=2)
    wire.expect_channel_error(406, "unacknowledged deliveries", channel=2)
    wire.send(spec.Basic.Ack(0, multiple=True))
    wire.expect(spec.Basic.Deliver)


def test_uncommitted_acknowledgement_does_not_escape_the_consumer_timeout(small):
    queue, wire = small.queue({"x-consumer-timeout": 300}), small.wire()
    small.publish("", queue, b"m")
    wire.call(spec.Tx.Select(), spec.Tx.SelectOk)
    wire.ack(wire.get(queue))
    wire.expect_channel_error(406, "timed out")
    assert small.bodies(queue) == [b"m"]


def test_header_larger_than_the_consumers_frames_is_delivered_whole(small):
    queue, wire = small.queue(), small.wire(frame_max=4096)
    small.publish("", queue, b"m", headers={"note": "x" * 10_000})
    wire.frame_max = 1 << 17
    assert wire.get(queue).properties.headers == {"note": "x" * 10_000}


def test_pattern_size_is_limited(new_site):
    site = new_site()
    name, pattern = site.user(), "a" * (64 << 10) + "a"
    for path, body in [
        ("policies/{v}/p", {"pattern": pattern, "definition": {"max-length": 1}}),
        (f"permissions/{{v}}/{name}", {"configure": "", "write": "", "read": pattern}),
        (f"topic-permissions/{{v}}/{name}", {"exchange": "amq.topic", "write": pattern, "read": ""}),
    ]:
        site.api.refused(400, "PUT", path, body, "pattern size")


def test_connections_leave_the_store_its_descriptors(small):
    queue, publisher, pid = small.queue(), small.confirming_wire(), small.server.process.pid
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (100, 100))
    with pytest.raises(AssertionError, match="connection limit"):
        for _ in range(100):
            last = small.wire()
    with contextlib.ExitStack() as silent:
        for _ in range(8):
            silent.enter_context(socket.create_connection((small.params.host, small.params.port)))
        for body in bulky(200):
            publisher.publish("", queue, body, delivery_mode=PERSISTENT)
        assert all(event.is_a(spec.Basic.Ack) for event, _ in publisher.confirms(200))
        assert Api(small.server.http_url).status("GET", "health/checks/below-node-connection-limit") == 503
        last.close()
        # Long before the silent ones reach the handshake's time limit.
        small.wire().barrier()
    assert "disk operation failed" not in small.server.output


def test_figures_are_right_with_no_descriptor_left(small):
    api, pid = Api(small.server.http_url), small.server.process.pid
    api.get("nodes")
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    (node,) = api.get("nodes")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert node["fd_used"] >= node["fd_total"] and node["mem_used"] > MIB


def test_frozen_broker_does_not_blame_its_clients(small):
    queue, pid = small.queue({"x-consumer-timeout": 1000}), small.server.process.pid
    small.publish("", queue, b"m")
    wires = [small.wire(heartbeat=1) for _ in range(20)]
    job = wires[0].get(queue)
    os.kill(pid, signal.SIGSTOP)
    time.sleep(3)
    os.kill(pid, signal.SIGCONT)
    # What clients sent meanwhile may take a moment to be read.
    time.sleep(0.05)
    wires[0].ack(job)
    for wire in wires:
        wire.frame(HEARTBEAT, 0, b"")
        wire.flush()
    for wire in wires:
        wire.barrier()
    assert small.ready(queue) == 0


def test_client_in_a_loop_does_not_flood_the_log(small):
    wire = small.wire()
    for _ in range(400):
        wire.send(spec.Queue.Declare(queue="missing", passive=True))
        wire.expect_channel_error(404)
    assert 100 <= small.server.output.count('"message":"closing channel"') <= 200
    assert small.server.wait_for_log(seconds=15, message="left lines out of the log")["like"] == "closing channel"


def test_consumer_that_reads_nothing_makes_way_for_one_that_waits(small):
    stalled, reading = small.wire(), small.wire()
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    queue = small.queue()
    stalled.consume(queue)
    small.publish("", queue, bytes(16 * MIB))
    reading.consume(queue)
    small.publish("", queue, b"small")
    small.publish("", queue, bytes(MIB))
    assert reading.expect(spec.Basic.Deliver).body == b"small"
    assert len(reading.poll(20).body) >= MIB
    assert "read nothing" in small.server.wait_for_log(message="closing connection", peer=stalled.address)["cause"]


def test_large_and_small_appends_share_a_journal(new_broker):
    broker, bodies = new_broker(shards=1), [b"first", *bulky(2, 3 * MIB), b"last"]
    queue = broker.queue()
    for body in bodies:
        broker.publish("", queue, body, delivery_mode=PERSISTENT)
    broker.restart("kill")
    broker.expect_bodies(queue, bodies)


def test_large_gets_wait_for_each_other_to_be_read(small):
    queue, wire, channels = small.queue(), small.wire(), range(2, 6)
    wire.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    small.store([queue], [bytes(8 * MIB)] * len(channels), TRANSIENT)
    for channel in channels:
        wire.open_channel(channel)
    for channel in channels:
        wire.send(spec.Basic.Get(queue=queue), channel)
    wire.flush()
    small.until(lambda: small.ready(queue) < len(channels))
    time.sleep(QUIET_S)
    assert small.ready(queue) == len(channels) - 1
    assert [wire.expect(spec.Basic.GetOk).channel for _ in channels] == list(channels)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_large_message_in_many_queues_is_stored_once(small, kind):
    exchange, bodies = small.exchange("fanout"), bulky(8, MIB // 4)
    queues = [small.queue({"x-queue-type": kind}, bind=exchange) for _ in range(12)]
    for body in bodies:
        small.publish(exchange, "", body, delivery_mode=PERSISTENT if kind == "classic" else TRANSIENT)
    # These moved out of memory. The rest are written after the restart.
    small.until(lambda: len(small.folder.files("segments/*.segment")) >= len(queues))
    small.end("kill")
    segments = small.folder.files("segments/*.segment")
    messages = {path.stem.partition("-")[2] for path in segments}
    assert len({path.stat().st_ino for path in segments}) <= small.server.shards * len(messages)
    small.start(shards=3)
    small.until(lambda: len(small.folder.files("segments/*.segment")) == len(queues) * len(bodies), 10)
    small.end()
    assert len({path.stat().st_ino for path in small.folder.files("segments/*")}) <= (2 + 3) * len(bodies)
    assert small.folder.check()[0] == 0
    small.start(shards=1)
    for queue in queues[1:-1]:
        small.ch.queue_delete(queue)
    for queue in queues[0], queues[-1]:
        small.expect_bodies(queue, bodies)
    small.until(lambda: not small.folder.files("segments/*"))
