"""The exchanges that pick one queue: x-consistent-hash and x-local-random."""

from collections import Counter

import pika
import pytest
from pika import spec

from features import placement, publish_all

KEYS = [f"key-{n}" for n in range(200)]


def ring(broker, weights=(10, 10, 10, 10), arguments=None):
    exchange = broker.exchange("x-consistent-hash", arguments=arguments)
    return exchange, [broker.queue(bind=exchange, key=str(weight)) for weight in weights]


def test_keys_are_spread_and_each_sticks_to_one_queue(broker):
    exchange, queues = ring(broker)
    first = placement(broker, exchange, queues, KEYS)
    assert all(Counter(first.values())[queue] > 15 for queue in queues)
    assert placement(broker, exchange, queues, KEYS[::-1]) == first


def test_binding_key_is_the_weight(broker):
    exchange, (light, heavy) = ring(broker, (1, 9))
    publish_all(broker, ((exchange, str(n), b"", {}) for n in range(1000)))
    assert 30 < broker.ready(light) < 250
    assert broker.ready(light) + broker.ready(heavy) == 1000


def test_new_queue_takes_keys_without_moving_the_others(broker):
    exchange, queues = ring(broker)
    before = placement(broker, exchange, queues, KEYS)
    new = broker.queue(bind=exchange, key="10")
    after = placement(broker, exchange, [*queues, new], KEYS)
    assert {after[key] for key in KEYS if after[key] != before[key]} == {new}
    broker.ch.queue_unbind(new, exchange, "10")
    assert placement(broker, exchange, queues, KEYS) == before


def test_keys_of_a_deleted_queue_go_to_the_rest(broker):
    exchange, queues = ring(broker)
    broker.ch.queue_delete(queues.pop(1))
    assert set(placement(broker, exchange, queues, KEYS).values()) == set(queues)


@pytest.mark.parametrize("source", ["header", "message_id", "correlation_id", "timestamp"])
def test_header_or_property_may_replace_the_routing_key(broker, source):
    arguments = {"hash-header": "user"} if source == "header" else {"hash-property": source}
    exchange, queues = ring(broker, arguments=arguments)

    def properties(n):
        return {"headers": {"user": str(n)}} if source == "header" else {source: n if source == "timestamp" else str(n)}

    publish_all(broker, ((exchange, key, b"%d" % n, properties(n)) for n in range(1, 61) for key in "ab"))
    counts = [Counter(broker.bodies(queue)) for queue in queues]
    assert all(set(count.values()) == {2} for count in counts)
    assert sum(map(len, counts)) == 60


@pytest.mark.parametrize("arguments", [{"hash-header": "user"}, {"hash-property": "message_id"}], ids=str)
def test_messages_without_the_hashed_value_share_one_queue(broker, arguments):
    exchange, queues = ring(broker, arguments=arguments)
    assert len(set(placement(broker, exchange, queues, KEYS[:20]).values())) == 1


def test_weight_must_be_a_positive_integer(broker):
    exchange, queue, wire = broker.exchange("x-consistent-hash"), broker.queue(), broker.wire()
    for key in "heavy", "0", "-1", "1.5", "":
        wire.send(spec.Queue.Bind(queue=queue, exchange=exchange, routing_key=key))
        wire.expect_channel_error(406, "binding key")


@pytest.mark.parametrize("kind", ["x-consistent-hash", "x-local-random"])
def test_nothing_is_routed_without_bindings(broker, kind):
    with pytest.raises(pika.exceptions.UnroutableError):
        broker.publish(broker.exchange(kind), "key", b"m", mandatory=True)


def test_local_random_gives_each_message_to_one_of_the_queues(broker):
    exchange = broker.exchange("x-local-random")
    queues = [broker.queue(bind=exchange) for _ in range(4)]
    publish_all(broker, [(exchange, "same", b"m", {})] * 200)
    counts = [broker.ready(queue) for queue in queues]
    assert sum(counts) == 200
    assert min(counts) > 10


def test_local_random_binds_only_queues_and_without_a_key(broker):
    exchange, wire = broker.exchange("x-local-random"), broker.wire()
    wire.send(spec.Queue.Bind(queue=broker.queue(), exchange=exchange, routing_key="key"))
    wire.expect_channel_error(406, "key")
    wire.send(spec.Exchange.Bind(destination=broker.exchange("fanout"), source=exchange))
    wire.expect_channel_error(406)
