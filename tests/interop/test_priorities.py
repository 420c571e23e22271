"""Priorities of messages."""

from pika import spec

from features import dead_letter_to, take


def publish(broker, queue, **priorities):
    for body, priority in priorities.items():
        broker.publish("", queue, body, priority=priority)


def test_priority_queue_delivers_highest_first_and_not_as_redelivered(broker):
    queue, wire = broker.queue({"x-max-priority": 5}), broker.wire()
    for body, priority in (b"e", None), (b"c", 2), (b"a", 5), (b"f", 0), (b"d", 2), (b"b", 5):
        broker.publish("", queue, body, priority=priority)
    wire.qos(1)
    wire.consume(queue)
    for body in b"a", b"b", b"c", b"d", b"e", b"f":
        event = wire.expect(spec.Basic.Deliver)
        assert (event.body, event.method.redelivered) == (body, False)
        wire.send(spec.Basic.Ack(event.method.delivery_tag))


def test_priority_above_the_maximum_counts_as_the_maximum_and_is_kept(broker):
    queue = broker.queue({"x-max-priority": 3})
    publish(broker, queue, c=2, a=3, b=200)
    assert [(body, p.priority) for _, p, body in broker.messages(queue)] == [(b"a", 3), (b"b", 200), (b"c", 2)]


def test_all_256_levels_are_distinct(broker):
    queue = broker.queue({"x-max-priority": 255})
    publish(broker, queue, f=0, e=1, d=127, c=128, b=254, a=255)
    assert b"".join(broker.bodies(queue)) == b"abcdef"


def test_queue_without_levels_ignores_priorities(broker):
    queue = broker.queue()
    publish(broker, queue, a=0, b=9, c=4)
    assert b"".join(broker.bodies(queue)) == b"abc"


def test_requeued_message_returns_to_its_place_in_its_level(broker):
    queue, wire = broker.queue({"x-max-priority": 5}), broker.wire()
    publish(broker, queue, b=2, c=2, d=1)
    wire.get(queue)
    publish(broker, queue, a=5)
    wire.close_channel()
    broker.until(lambda: broker.ready(queue) == 4)
    assert b"".join(broker.bodies(queue)) == b"abcd"


def test_urgent_message_overtakes_the_backlog_of_a_busy_consumer(broker):
    queue, wire = broker.queue({"x-max-priority": 5}), broker.wire()
    broker.fill([queue], 10)
    wire.qos(1)
    wire.consume(queue)
    [held] = wire.deliveries(1)
    publish(broker, queue, urgent=1)
    wire.ack(held)
    assert wire.expect(spec.Basic.Deliver).body == b"urgent"


def test_count_and_purge_cover_all_levels(broker):
    queue = broker.queue({"x-max-priority": 5})
    publish(broker, queue, a=0, b=3, c=5)
    assert broker.ready(queue) == broker.ch.queue_purge(queue).method.message_count == 3
    assert broker.bodies(queue) == []


def test_queue_ttl_covers_all_levels(broker):
    dead = broker.queue()
    queue = broker.queue({"x-max-priority": 5, "x-message-ttl": 30, **dead_letter_to(dead)})
    publish(broker, queue, a=0, b=3, c=5)
    assert sorted(take(broker, dead, 3)) == [b"a", b"b", b"c"]


def test_overflow_drops_the_head_which_has_the_highest_priority(broker):
    queue = broker.queue({"x-max-priority": 5, "x-max-length": 2})
    publish(broker, queue, low=1, high=5, middle=3)
    assert broker.bodies(queue) == [b"middle", b"low"]
