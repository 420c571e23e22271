"""A malformed, oversized or out-of-order frame closes its own connection, and the log says why."""

import struct

import pytest
from pika import spec

from wire import BODY, HEADER, HEARTBEAT, METHOD, Wire


def frame(kind, channel, payload, end=b"\xce"):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + end


def payload_of(method):
    return struct.pack(">I", method.INDEX) + b"".join(method.encode())


def method(instance, channel=1):
    return frame(METHOD, channel, payload_of(instance))


def header(body_size, raw_properties=b"\x00\x00", channel=1, class_id=60):
    return frame(HEADER, channel, struct.pack(">HHQ", class_id, 0, body_size) + raw_properties)


def declare_with(raw_table):
    return frame(METHOD, 1, payload_of(spec.Queue.Declare(exclusive=True))[:-4] + raw_table)


def nested_table(depth):
    table = Wire.table({})
    for _ in range(depth):
        table = Wire.table({"n": b"F" + table})
    return table


QOS = payload_of(spec.Basic.Qos())
PUBLISH = method(spec.Basic.Publish(routing_key="nowhere"))

BAD_FRAMES = {
    "unknown frame type": (501, frame(9, 1, b"")),
    "wrong frame end": (501, frame(METHOD, 1, QOS, end=b"\x00")),
    "frame that claims 2 GiB": (501, struct.pack(">BHI", METHOD, 1, 2**31 - 1)),
    "frame over frame_max": (501, struct.pack(">BHI", BODY, 1, 131073)),
    "empty method frame": (501, frame(METHOD, 1, b"")),
    "method cut short": (501, frame(METHOD, 1, QOS[:-1])),
    "bytes after a method": (501, frame(METHOD, 1, QOS + b"extra")),
    "string longer than its frame": (501, frame(METHOD, 1, payload_of(spec.Queue.Purge())[:6] + b"\xffname")),
    "name that is not UTF-8": (501, method(spec.Queue.Declare(queue=b"\xff\xfe", exclusive=True))),
    "header cut short": (501, PUBLISH + frame(HEADER, 1, b"\x00\x3c")),
    "method that only brokers send": (503, method(spec.Basic.QosOk())),
    "connection method on a channel": (503, method(spec.Connection.Close(200, "", 0, 0))),
    "channel method on channel 0": (504, method(spec.Basic.Qos(), channel=0)),
    "second connection.open": (504, method(spec.Connection.Open(), channel=0)),
    "second channel.open": (504, method(spec.Channel.Open())),
    "method on a channel never opened": (504, method(spec.Basic.Qos(), channel=2)),
    "heartbeat on a channel": (505, frame(HEARTBEAT, 1, b"")),
    "content on channel 0": (505, header(0, channel=0)),
    "header without a publish": (505, header(0)),
    "body without a publish": (505, frame(BODY, 1, b"x")),
    "body in place of the header": (505, PUBLISH + frame(BODY, 1, b"x")),
    "method in place of the header": (505, PUBLISH + PUBLISH),
    "method in place of the body": (505, PUBLISH + header(1) + PUBLISH),
    "second header": (505, PUBLISH + header(1) + header(1)),
    "header of another class": (505, PUBLISH + header(0, class_id=50)),
}

# RabbitMQ sets no example here, so any code that the protocol allows for the mistake will do.
UNDIAGNOSED_BY_RABBITMQ = {
    "unknown class": ([501, 503, 540], frame(METHOD, 1, struct.pack(">HH", 255, 10))),
    "unknown method": ([501, 503, 540], frame(METHOD, 1, struct.pack(">HH", 60, 255))),
    "unknown field type": ([501, 502], declare_with(Wire.table({"a": b"Z"}))),
    "table that claims 4 GiB": ([501, 502], declare_with(b"\xff\xff\xff\xff")),
    "string that claims 4 GiB": ([501, 502], declare_with(Wire.table({"a": b"S\xff\xff\xff\xff"}))),
    "array that claims 4 GiB": ([501, 502], declare_with(Wire.table({"a": b"A\xff\xff\xff\xff"}))),
    "tables nested 10,000 deep": ([501, 502], declare_with(nested_table(10_000))),
    "properties cut short": ([501, 502], PUBLISH + header(0, b"\x80\x00\x09short")),
    "body longer than announced": ([501, 505], PUBLISH + header(2) + frame(BODY, 1, b"xyz")),
}


def check_closed(broker, code, data):
    wire = broker.wire()
    wire.outgoing += data
    wire.expect_connection_error(code)
    broker.expect_logged_close(wire)
    assert wire.expect_hang_up() == []
    broker.ch.exchange_declare("amq.direct", passive=True)


@pytest.mark.no_cluster_run
@pytest.mark.parametrize("code, data", BAD_FRAMES.values(), ids=BAD_FRAMES)
def test_bad_frame_closes_the_connection(broker, code, data):
    check_closed(broker, code, data)


@pytest.mark.no_cluster_run
@pytest.mark.shardmq_only("RabbitMQ accepts it, or drops the connection without naming the mistake")
@pytest.mark.parametrize("codes, data", UNDIAGNOSED_BY_RABBITMQ.values(), ids=UNDIAGNOSED_BY_RABBITMQ)
def test_bad_frame_gets_a_reply_code_too(broker, codes, data):
    check_closed(broker, codes, data)


def test_frame_limit_is_the_one_that_the_client_chose(broker):
    wire = broker.wire(frame_max=8192)
    wire.outgoing += PUBLISH + header(8193) + frame(BODY, 1, bytes(8193))
    wire.expect_connection_error(501)
    broker.expect_logged_close(wire)


@pytest.mark.one_shard_too
def test_bad_frame_requeues_what_the_connection_held(broker):
    queue, wire = broker.queue(), broker.wire()
    broker.fill([queue], 1)
    wire.get(queue)
    wire.frame(9, 0, b"")
    wire.expect_connection_error(501)
    assert broker.get(queue)[0].redelivered


@pytest.mark.shardmq_only("RabbitMQ waits for the body first")
def test_claim_of_an_enormous_body_is_refused_at_once(broker):
    wire = broker.wire()
    wire.outgoing += PUBLISH + header(2**64 - 1)
    wire.expect_channel_error(406, "message size")


@pytest.mark.shardmq_only("measures the process")
def test_claimed_body_sizes_reserve_no_memory(broker):
    """The claims add up to 16 GiB; the margin is for allocators that reserve address space in large steps."""
    wire, channels = broker.wire(), range(2, 1026)
    for channel in channels:
        wire.send(spec.Channel.Open(), channel)
    for _ in channels:
        wire.expect(spec.Channel.OpenOk)
    before = broker.server.virtual_bytes()
    for channel in channels:
        wire.send(spec.Basic.Publish(routing_key="nowhere"), channel)
        wire.header(16 << 20, channel)
        wire.frame(BODY, channel, b"x")
    wire.barrier()
    assert broker.server.virtual_bytes() - before < 4 << 30
