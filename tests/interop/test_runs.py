"""Publishes and acknowledgements that arrive together are handled in runs, but each keeps its own meaning."""

import random

import pytest
from pika import spec

from waiting import until

ALIKE = 5


def publish_around(wire, queue, **odd_properties):
    """Sends one write in which the middle message alone has these properties. Gives the bodies."""
    bodies = [b"%d" % number for number in range(2 * ALIKE + 1)]
    for number, body in enumerate(bodies):
        wire.publish("", queue, body, **(odd_properties if number == ALIKE else {}))
    return bodies


def confirming(broker):
    wire = broker.wire()
    wire.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    return wire


def test_priority_counts_among_alike_messages(broker):
    queue, wire = broker.queue({"x-max-priority": 9}), confirming(broker)
    bodies = publish_around(wire, queue, priority=7)
    list(wire.confirms(len(bodies)))
    assert broker.bodies(queue) == [bodies.pop(ALIKE), *bodies]


def test_expiration_counts_among_alike_messages(broker):
    queue, wire = broker.queue(), confirming(broker)
    bodies = publish_around(wire, queue, expiration="0")
    list(wire.confirms(len(bodies)))
    consumer = broker.wire()
    consumer.qos(ALIKE)
    consumer.consume(queue)
    assert [event.body for event in consumer.deliveries(ALIKE)] == bodies[:ALIKE]
    until(lambda: broker.ready(queue) == ALIKE)
    assert broker.bodies(queue) == bodies[ALIKE + 1 :]


@pytest.mark.parametrize("header", ["CC", "BCC"])
def test_copy_goes_out_only_for_its_own_message(broker, header):
    queue, copied, wire = broker.queue(), broker.queue(), confirming(broker)
    wire.publish("", queue, b"first", headers={header: [copied]})
    bodies = publish_around(wire, queue, headers={header: [copied]})
    list(wire.confirms(len(bodies) + 1))
    assert broker.bodies(copied) == [b"first", bodies[ALIKE]]
    wire.consume(queue, no_ack=True)
    events = wire.deliveries(len(bodies) + 1)
    assert [event.body for event in events] == [b"first", *bodies]
    assert not any("BCC" in (event.properties.headers or {}) for event in events)


def test_false_user_id_is_refused_among_alike_messages(broker):
    queue, wire = broker.queue(), broker.wire()
    bodies = publish_around(wire, queue, user_id="somebody else")
    wire.expect_channel_error(406, "user_id")
    assert broker.bodies(queue) == bodies[:ALIKE]


def test_headers_exchange_routes_each_of_alike_messages(broker):
    exchange, wire = broker.exchange("headers"), confirming(broker)
    queues = {kind: broker.queue() for kind in "ab"}
    for kind, queue in queues.items():
        wire.call(spec.Queue.Bind(queue=queue, exchange=exchange, arguments={"kind": kind}), spec.Queue.BindOk)
    for number, kind in enumerate("aabab"):
        wire.publish(exchange, "", b"%d" % number, headers={"kind": kind})
    list(wire.confirms(5))
    assert [broker.bodies(queue) for queue in queues.values()] == [[b"0", b"1", b"3"], [b"2", b"4"]]


def test_full_queue_refuses_exactly_the_messages_beyond_its_limit(broker):
    queue, wire = broker.queue({"x-max-length": ALIKE, "x-overflow": "reject-publish"}), confirming(broker)
    bodies = publish_around(wire, queue)
    refused = [
        number for event, numbers in wire.confirms(len(bodies)) if event.is_a(spec.Basic.Nack) for number in numbers
    ]
    stored = broker.bodies(queue)
    assert stored[:ALIKE] == bodies[:ALIKE] and refused
    assert stored == [body for number, body in enumerate(bodies, 1) if number not in refused]


def test_messages_of_mixed_sizes_and_modes_arrive_whole_and_in_order(broker):
    generator, exchange, wire = random.Random(1), broker.exchange("direct"), confirming(broker)
    alone, shared = broker.queue(bind=exchange, key="one"), broker.queue(bind=exchange, key="both")
    wire.call(spec.Queue.Bind(queue=alone, exchange=exchange, routing_key="both"), spec.Queue.BindOk)
    sent = []
    for _ in range(60):
        key, mode = generator.choice(["one", "one", "both"]), generator.choice([1, 2])
        size = generator.choice([0, 1, 300, 1990, 2040, 2100, 9000])
        for _ in range(generator.randrange(1, 20)):
            sent.append((key, mode, generator.randbytes(size)))
            wire.publish(exchange, key, sent[-1][2], delivery_mode=mode)
    list(wire.confirms(len(sent)))
    for queue, expected in (alone, sent), (shared, [message for message in sent if message[0] == "both"]):
        wire.consume(queue, no_ack=True)
        events = wire.deliveries(len(expected))
        assert [(it.method.routing_key, it.properties.delivery_mode, it.body) for it in events] == expected


@pytest.mark.parametrize(
    ("acked", "unknown"),
    [([1, 2, 3], None), ([3, 4, 6, 7, 1], None), ([4, 1, 2, 3, 4, 5], 4), ([7, 8, 9], 9)],
)
def test_each_ack_of_a_row_settles_its_own_delivery(broker, acked, unknown):
    queue, wire = broker.queue(), broker.wire()
    for tag in range(1, 9):
        broker.publish("", queue, b"%d" % tag)
    wire.consume(queue)
    wire.deliveries(8)
    for tag in acked:
        wire.send(spec.Basic.Ack(tag))
    if unknown:
        wire.expect_channel_error(406, f"unknown delivery tag {unknown}")
        acked = acked[: len(acked) - acked[::-1].index(unknown) - 1]
    else:
        wire.close_channel()
    assert broker.bodies(queue) == [b"%d" % tag for tag in range(1, 9) if tag not in acked]
