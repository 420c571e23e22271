"""`x-dedup-window` confirms a repeated publish without storing it again."""

import time

import pika
import pytest
from pika import spec

from features import LONG_MS, confirming, dead_letter_to, each_queue_type, publish_all, reject
from storage import PERSISTENT

pytestmark = pytest.mark.shardmq_only("RabbitMQ has no de-duplication")
DEDUP = {"x-dedup-window": LONG_MS}


def publish(broker, queue, keys, **properties):
    """Each body is its key."""
    properties = {"delivery_mode": PERSISTENT} | properties
    publish_all(broker, (("", queue, key.encode(), {"message_id": key} | properties) for key in keys))


@each_queue_type
def test_repeat_is_confirmed_and_not_stored_even_after_the_first_is_consumed(broker, kind):
    queue = broker.queue(kind | DEDUP)
    publish(broker, queue, "abab")
    assert broker.bodies(queue) == [b"a", b"b"]
    publish(broker, queue, "bca")
    publish(broker, queue, "a", delivery_mode=1)
    for message_id in None, None, "", "":
        broker.publish("", queue, b"no key", message_id=message_id)
    assert broker.bodies(queue) == [b"c"] + [b"no key"] * 4


def test_key_can_be_a_header(broker):
    queue = broker.queue(DEDUP | {"x-dedup-header": "order"})
    for body, order in (b"7", 7), (b"text", "7"), (b"8", 8), (b"none", None), (b"none", None):
        broker.publish("", queue, body, message_id="same", headers={"order": order})
    assert broker.bodies(queue) == [b"7", b"8", b"none", b"none"]


@each_queue_type
def test_key_lasts_a_window_and_is_not_renewed(broker, kind):
    queue, start = broker.queue(kind | {"x-dedup-window": 200}), time.monotonic()
    publish(broker, queue, "a")
    first_confirmed = time.monotonic()
    while True:
        was_past_two_windows = time.monotonic() - first_confirmed > 0.4
        broker.publish("", queue, b"", message_id="a", delivery_mode=PERSISTENT)
        if broker.ready(queue) == 2:
            break
        assert not was_past_two_windows
    assert time.monotonic() - start >= 0.2


@each_queue_type
def test_refused_publish_leaves_no_key_and_a_delayed_one_does(broker, kind):
    queue = broker.queue(kind | DEDUP | {"x-max-length": 1, "x-overflow": "reject-publish"})
    publish(broker, queue, "aa")
    with pytest.raises(pika.exceptions.NackError):
        broker.publish("", queue, b"b", message_id="b")
    assert broker.bodies(queue) == [b"a"]
    publish(broker, queue, "cc", headers={"x-deliver-after": LONG_MS})
    publish(broker, queue, "cb")
    assert broker.bodies(queue) == [b"b"]
    assert broker.ch.queue_purge(queue).method.message_count == 1


def test_dead_letter_is_no_duplicate(broker):
    dead = broker.queue(DEDUP)
    queue = broker.queue(dead_letter_to(dead))
    publish(broker, dead, "a")
    publish(broker, queue, "aa")
    reject(broker, queue)
    reject(broker, queue)
    broker.until(lambda: broker.ready(dead) == 3)


def test_restart_keeps_the_keys_of_stored_messages_only(new_broker, ending):
    broker = new_broker()
    queue = broker.queue(DEDUP)
    publish(broker, queue, "ab")
    publish(broker, queue, "cd", delivery_mode=1)
    publish(broker, queue, "d")
    for shards in 3, 2:
        broker.restart(ending, shards)
    publish(broker, queue, "abcd")
    assert broker.bodies(queue) == [b"a", b"b", b"d", b"c"]


def test_new_keys_are_nacked_once_they_have_used_their_memory(new_broker):
    keys_max = 8192
    broker = new_broker("--memory-limit", "16MiB", shards=8)
    queue, wire = broker.queue(DEDUP), confirming(broker)
    for number in range(keys_max + 10):
        wire.publish("", queue, b"", message_id=str(number), delivery_mode=PERSISTENT)
    answers = list(wire.confirms(keys_max + 10))
    assert sum(len(numbers) for event, numbers in answers if event.is_a(spec.Basic.Nack)) == 10
    broker.server.wait_for_log(reason="dedup_keys_full")
    broker.restart()
    publish(broker, queue, ["0", str(keys_max - 1)])
    assert broker.ready(queue) == keys_max
    broker.ch.queue_delete(queue)
    publish(broker, broker.queue(DEDUP), "a")
