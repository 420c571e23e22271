"""Frames mean the same however TCP cuts or joins them, and however channels interleave."""

import itertools
import time

import pytest
from pika import spec

from wire import BODY, HEARTBEAT, PROTOCOL_HEADER

pytestmark = pytest.mark.no_cluster_run

GAP_S = 0.001  # makes it likely that the broker reads two writes apart; nothing fails if it does not


def test_whole_session_may_arrive_one_byte_at_a_time(broker):
    queue, wire = broker.queue(), broker.wire(handshake=False)
    wire.outgoing += PROTOCOL_HEADER
    wire.start_ok(capabilities=())
    wire.send(spec.Connection.TuneOk(2047, 131072, 0), channel=0)
    wire.send(spec.Connection.Open(broker.params.virtual_host), channel=0)
    wire.send(spec.Channel.Open())
    wire.publish("", queue, b"\xce slow \xce", headers={"n": 1})
    for octet in wire.take_outgoing():
        wire.sock.sendall(bytes([octet]))
        time.sleep(GAP_S)
    _, properties, body = broker.get(queue)
    assert (properties.headers, body) == ({"n": 1}, b"\xce slow \xce")


def test_publish_may_be_cut_at_every_byte(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.consume(queue, no_ack=True)
    wire.publish("", queue, b"in two parts", message_id="id")
    data = wire.take_outgoing()
    for cut in range(1, len(data)):
        wire.sock.sendall(data[:cut])
        time.sleep(GAP_S)
        wire.sock.sendall(data[cut:])
        event = wire.expect(spec.Basic.Deliver)
        assert (event.properties.message_id, event.body) == ("id", b"in two parts")


def test_messages_of_several_channels_may_be_interleaved(broker):
    wire = broker.wire()
    queues = {channel: broker.queue() for channel in (2, 3, 4)}
    for channel in queues:
        wire.open_channel(channel)
    for channel, queue in queues.items():
        wire.send(spec.Basic.Publish(routing_key=queue), channel)
    for channel in queues:
        wire.header(6, channel)
    for part, channel in itertools.product(b"abc", queues):
        wire.frame(BODY, channel, b"%c%d" % (part, channel))
        wire.frame(HEARTBEAT, 0, b"")
        wire.barrier(channel=1)
    assert [broker.get(queue)[2] for queue in queues.values()] == [b"a2b2c2", b"a3b3c3", b"a4b4c4"]


def test_body_may_come_in_frames_of_any_size(broker):
    queue, wire = broker.queue(), broker.wire()
    parts = [bytes([n]) * size for n, size in enumerate((1, 0, 5000, 1, 131064, 2))]
    wire.send(spec.Basic.Publish(routing_key=queue))
    wire.header(sum(map(len, parts)))
    for part in parts:
        wire.frame(BODY, 1, part)
    wire.flush()
    assert broker.get(queue)[2] == b"".join(parts)


def test_message_cut_off_by_the_end_of_the_connection_is_dropped(broker):
    queue, wire = broker.queue(), broker.wire()
    wire.consume(queue)
    wire.send(spec.Basic.Publish(routing_key=queue))
    wire.header(10)
    wire.frame(BODY, 1, b"half")
    wire.flush()
    wire.sock.close()
    broker.until(lambda: broker.consumers(queue) == 0)
    assert broker.bodies(queue) == []
